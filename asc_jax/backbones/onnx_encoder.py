"""Any ONNX audio encoder as a backbone. ONNX Runtime runs it on the CPU, one window at a time."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax import schema, threads
from asc_jax.arrays import Blocks
from asc_jax.backbones import streaming
from asc_jax.backbones.segments import split_segments
from asc_jax.data.audio.windows import to_mono
from asc_jax.errors import UserError
from asc_jax.features.pooling import Summary, concatenate_summaries, summarise, weight_summary
from asc_jax.models import whisper
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree, pack_json, unpack_json
from asc_jax.storage.weights import hash_tree

MAX_FEATURE_COUNT = 65_536  # per output
_AUDIO, _LENGTH = "audio", "length"  # values in `config.backbone.inputs`
_WHISPER_BAND_COUNT, _WHISPER_FRAME_COUNT = 80, 3000
_VARIANCE_EPSILON = 1e-7  # of wav2vec 2.0's feature extractor
_FLOAT_DTYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(double)": "f8"}
_INPUT_DTYPES = _FLOAT_DTYPES | {"tensor(int64)": "i8", "tensor(int32)": "i4", "tensor(bool)": "?"}

_compute_whisper_log_mel = jax.jit(
    whisper.compute_log_mel, static_argnames="band_count", compiler_options=threads.ONE_THREAD
)


class OnnxBackbone:
    """Its weights are those of `onnx_graphs.read_graph`, and the "layout" of its outputs."""

    notices = ()
    non_parameter_keys = ("graph", "layout")

    def __init__(self, config: ConfigDict, weights: Tree | None = None) -> None:
        self._options = options = _read_options(config)
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise UserError(
                "config.backbone.name='onnx' requires onnx and onnxruntime. "
                "Install the 'onnx' extra: pip install '.[onnx]'."
            )
        from asc_jax.storage import onnx_graphs

        output_names = list(map(str, options.outputs))  # a flag's numeric name is parsed as one
        self.weights = weights or onnx_graphs.read_graph(options.weights, output_names)
        self._session = _create_session(onnx_graphs.serialise_graph(self.weights), options.weights)
        self._audio_input, self._other_inputs = _assign_inputs(self._session, options.inputs)
        self.rate_hz = options.rate_hz or whisper.RATE_HZ
        self._sample_axis, fixed_length = _find_sample_axis(self._audio_input, options.front_end)
        self._max_length = fixed_length or round(options.window_s * self.rate_hz)
        self._min_length = min(self.rate_hz, self._max_length // 2)
        if fixed_length or options.fixed_length:
            self._min_length = self._max_length
        if weights is None:
            self.weights["layout"] = pack_json(self._probe_outputs())
        self._layout = unpack_json(self.weights["layout"])
        self.taps = {name: feature_count for name, (_, feature_count) in self._layout.items()}

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        options = vars(self._options) | {"weights": hash_tree(self.weights)}
        return unpack_json(pack_json(options))

    def pool(self, blocks: Blocks, pooling: str) -> dict[str, np.ndarray]:
        def summarise_window(new_sample_count: int, samples: np.ndarray) -> Summary:
            waveform = repeat_to_length(to_mono(samples), self._min_length)
            outputs = zip(self._run_graph(waveform), self._layout.values(), strict=True)
            summaries = [_summarise_output(output, axis, pooling) for output, (axis, _) in outputs]
            # Repeated and overlapping samples count once. Only a sum depends on the weights' scale.
            scale = len(waveform) if pooling == "sum" else 1
            return weight_summary(concatenate_summaries(summaries), new_sample_count / scale)

        windows = split_segments(blocks, self._max_length)
        return streaming.join((summarise_window(*window[1:]) for window in windows), self.taps)

    def _run_graph(self, waveform: np.ndarray) -> list[np.ndarray]:
        """Returns the outputs for one mono `[samples]` waveform."""
        audio_input, front_end = self._audio_input, self._options.front_end
        if front_end == "standardise":
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + _VARIANCE_EPSILON)
        if front_end == "whisper":
            band_count = _get_fixed_sizes(audio_input)[1] or _WHISPER_BAND_COUNT
            audio = np.asarray(_compute_whisper_log_mel(waveform, band_count=band_count)).T[None]
        else:
            axes = range(len(audio_input.shape))
            audio = waveform.reshape([-1 if axis == self._sample_axis else 1 for axis in axes])
        length = audio.shape[self._sample_axis]
        inputs = {audio_input.name: np.ascontiguousarray(audio, _INPUT_DTYPES[audio_input.type])}
        for node, value in self._other_inputs:
            sizes = enumerate(_get_fixed_sizes(node))
            shape = [size or (length if axis else 1) for axis, size in sizes]
            fill_value = length if value == _LENGTH else float(value)
            inputs[node.name] = np.full(shape, fill_value).astype(_INPUT_DTYPES[node.type])
        try:
            return self._session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            shapes = {name: list(array.shape) for name, array in inputs.items()}
            raise UserError(
                f"The ONNX graph fails on inputs of the shapes {shapes}: {str(error)[:300]}\n"
                "Check config.backbone.front_end and config.backbone.inputs. If the graph takes "
                "only one length, set config.backbone.window_s to it, and "
                "config.backbone.fixed_length=True."
            ) from error

    def _probe_outputs(self) -> dict[str, tuple[int | None, int]]:
        """Returns each layer's feature axis and its size, from the shortest and longest inputs."""
        names = [output.name for output in self._session.get_outputs()]
        default_axis = -1 if self._options.front_end == "whisper" else None
        axes: Sequence[int | None] = self._options.feature_axes or [default_axis]
        if len(axes) not in (1, len(names)):
            raise UserError(
                f"config.backbone.feature_axes is {axes}; specify one axis, or one for each of "
                f"{', '.join(names)}."
            )
        noise = np.random.default_rng(0).normal(0, 0.05, self._max_length).astype(np.float32)
        probes = [self._run_graph(noise[:size]) for size in {self._min_length, self._max_length}]
        layout = {}
        for index, name in enumerate(names):
            # A layer's name becomes a key in a tree, and in dotted keys.
            layer_name = re.sub(r"\W+", "_", name).strip("_") or "output"
            if layer_name in layout:
                raise UserError(
                    f"config.backbone.outputs has two outputs with the layer name {layer_name!r}. "
                    "List each output once."
                )
            outputs = [probe[index] for probe in probes]
            layout[layer_name] = _find_feature_axis(name, outputs, axes[index % len(axes)])
        return layout


def _read_options(config: ConfigDict) -> schema.OnnxOptions:
    schema.check_section(schema.OnnxOptions, config, "config.backbone")
    options = schema.read_section(schema.OnnxOptions, config)
    if options.front_end == "whisper":
        if options.rate_hz not in (None, whisper.RATE_HZ):
            raise UserError(
                f"config.backbone.rate_hz is {options.rate_hz}, but config.backbone.front_end="
                f"whisper requires {whisper.RATE_HZ}. Remove the override."
            )
    elif options.rate_hz is None:
        raise UserError(
            "config.backbone.name='onnx' requires the encoder's sample rate, which an ONNX file "
            "does not state. Set it, as in --config.backbone.rate_hz=16000."
        )
    return options


def _create_session(content: bytes, source: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # The clips already run in parallel. Errors are raised, so they need not also be logged.
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise UserError(
            f"ONNX Runtime rejects the graph of config.backbone.weights='{source}': "
            f"{str(error)[:300]}\nExport it with standard operators, or upgrade onnxruntime."
        ) from error


def _get_fixed_sizes(node: Any) -> list[int | None]:
    """Returns an input's shape, with None for each dynamic axis."""
    return [size if isinstance(size, int) and size > 0 else None for size in node.shape]


def _assign_inputs(session: Any, entries: Sequence[str]) -> tuple[Any, list[tuple[Any, str]]]:
    """Returns the audio input, and every other input with its value."""
    nodes = {node.name: node for node in session.get_inputs()}
    values = dict(str(entry).rpartition("=")[::2] for entry in entries)
    if "attention_mask" in nodes:
        values.setdefault("attention_mask", "1")
    if _AUDIO not in values.values():
        float_names = {name for name, node in nodes.items() if node.type in _FLOAT_DTYPES}
        values |= dict.fromkeys(float_names - values.keys(), _AUDIO)
    audio_names = [name for name in nodes if values.get(name) == _AUDIO]
    value_pattern = rf"{_AUDIO}|{_LENGTH}|-?\d+(\.\d+)?"
    if not (
        values.keys() == nodes.keys()
        and all(re.fullmatch(value_pattern, value) for value in values.values())
        and all(node.type in _INPUT_DTYPES for node in nodes.values())
        and [nodes[name].type in _FLOAT_DTYPES for name in audio_names] == [True]
    ):
        descriptions = ", ".join(f"{name} {node.type}{node.shape}" for name, node in nodes.items())
        raise UserError(
            f"config.backbone.inputs is {tuple(entries)}, but the graph's inputs are "
            f"{descriptions}.\nList NAME={_AUDIO} for one floating-point input, and NAME={_LENGTH} "
            "or NAME=NUMBER for each other one, which must be a float, int32, int64 or bool tensor."
        )
    audio_input = nodes.pop(audio_names[0])
    return audio_input, [(node, values[name]) for name, node in nodes.items()]


def _find_sample_axis(audio_input: Any, front_end: str) -> tuple[int, int | None]:
    """Returns the input's time axis, and its length in samples if that is fixed."""
    sizes = _get_fixed_sizes(audio_input)
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if front_end != "whisper" and axes and not any(sizes[axis] for axis in axes[:-1]):
        return axes[-1], sizes[axes[-1]]
    if front_end == "whisper" and len(sizes) == 3 and sizes[0] in (None, 1) and 1 in axes:
        return 2, (sizes[2] or _WHISPER_FRAME_COUNT) * whisper.HOP_SAMPLES
    raise UserError(
        f"config.backbone.front_end is {front_end!r}, but the graph's input {audio_input.name!r} "
        f"has the shape {audio_input.shape}. 'none' and 'standardise' feed one mono waveform, such "
        "as [batch, samples], and 'whisper' feeds [batch, bands, frames]. Export any other front "
        "end as part of the graph."
    )


def _find_feature_axis(name: str, outputs: list[Any], axis: int | None) -> tuple[int | None, int]:
    """Returns the axis of an output's features, or None for a single feature, and their count."""
    if not all(
        isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size
        for output in outputs
    ):
        raise UserError(
            f"The output {name!r} is empty, or is not a floating-point tensor. "
            "List other outputs in config.backbone.outputs."
        )
    shapes = sorted({output.shape for output in outputs})
    is_constant = [len(set(sizes)) == 1 for sizes in zip(*shapes, strict=False)]
    constant_axes = np.flatnonzero(is_constant).tolist()
    candidates = [index for index in constant_axes if shapes[0][index] > 1]
    if axis is None and not candidates:
        return None, 1
    if axis is None and len(candidates) == 1:
        axis = candidates[0]
    if axis not in [*constant_axes, *(index - len(is_constant) for index in constant_axes)]:
        raise UserError(
            f"The output {name!r} has the shape {' or '.join(str(list(shape)) for shape in shapes)}"
            f". Set config.backbone.feature_axes to the axis of its features, one of {candidates}. "
            "All other axes are pooled."
        )
    if (feature_count := shapes[0][axis]) > MAX_FEATURE_COUNT:
        raise UserError(
            f"The output {name!r} has {feature_count:,} features, and the limit is "
            f"{MAX_FEATURE_COUNT:,}. Change config.backbone.outputs or feature_axes."
        )
    return axis, feature_count


def _summarise_output(output: np.ndarray, feature_axis: int | None, pooling: str) -> Summary:
    """Pools all axes but `feature_axis` in NumPy: JAX would compile again for each length."""
    values = output[..., None] if feature_axis is None else np.moveaxis(output, feature_axis, -1)
    values = values.reshape(-1, values.shape[-1]).astype(np.float64)
    return summarise(values, np.ones((len(values), 1), bool), pooling)
