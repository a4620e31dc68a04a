"""Exports a model as one ONNX file, from waveform to probabilities, and verifies it first."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from asc_jax import __version__
from asc_jax.backbones.registry import BACKBONES
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import read_blocks
from asc_jax.errors import UserError, require_range
from asc_jax.inference.ensemble import Ensemble
from asc_jax.inference.input_checks import MIN_BANDWIDTH_FRACTION
from asc_jax.models.networks import NETWORKS
from asc_jax.plugins import Registry
from asc_jax.progress import logger
from asc_jax.storage import commit, files
from asc_jax.storage.models import SavedModel
from asc_jax.systems.contract import Capability
from asc_jax.systems.registry import SYSTEMS

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT_NAME = "wave"
OUTPUT_NAMES = ("probabilities", "familiar", "distance")
"""The last is removed after verification, which needs it: a boolean could match by chance."""
ONNX_FILE = commit.FileType.from_signature("export", rb"(?s)\x08.\x12\x07asc-jax")
"""An exported file starts with the ONNX IR version, and then the producer name."""
CONVERSION_ERROR_STATUS = 3
REGISTRIES: tuple[Registry[Any], ...] = (SYSTEMS, BACKBONES, NETWORKS)

_WINDOW_RANGE_S = (0.1, 60.0)
_PROBABILITY_TOLERANCE = 1e-3
_MAX_WEIGHT_BYTES = 2 * 10**9  # A protocol buffer holds up to 2 GiB.
_REQUIRED_PACKAGES = ("jax2onnx", "onnx", "onnx_ir", "onnxruntime", "cloudpickle")


class InputSpec(NamedTuple):
    """The input of an exported file."""

    sample_count: int
    rate_hz: int
    has_batch_axis: bool


class ConversionJob(NamedTuple):
    """The input of the converter subprocess."""

    saved_model: SavedModel
    fold_numbers: Sequence[int]
    input_spec: InputSpec
    plugins: list[dict[str, Any]]  # the user's components by name, for each of `REGISTRIES`


class ExportResult(NamedTuple):
    """Describes a file that `Model.export` wrote.

    Attributes:
      window_s: The length of the file's input.
      output_names: "probabilities", and "familiar" if the file detects out-of-distribution audio.
      max_difference: The largest absolute difference from the probabilities of `Model.predict`, on
        generated test signals.
    """

    window_s: float
    output_names: list[str]
    max_difference: float


class _ConversionError(Exception):
    """The model cannot be converted, or the converted model fails verification."""


def export_onnx(
    ensemble: Ensemble,
    fold_numbers: Sequence[int],
    path: Path,
    window_s: float | None,
    rate_hz: int | None,
    has_batch_axis: bool,
) -> ExportResult:
    """Implements `Model.export`."""
    require_export_support(window_s)
    commit.require_replaceable_path(path, ONNX_FILE, "path")
    window_s = window_s or float(np.clip(round(ensemble.nominal_clip_s, 1), *_WINDOW_RANGE_S))
    saved_model, rate_hz = ensemble.saved_model, ensemble.resolve_input_rate(rate_hz)
    bandwidth_hz = min(saved_model.folds[number].band_hz for number in fold_numbers)
    if rate_hz / 2 < MIN_BANDWIDTH_FRACTION * bandwidth_hz:
        logger.warning(
            "rate_hz=%d leaves no energy above %.1f kHz, but the bandwidth of the model's training "
            "audio is %.1f kHz. Accuracy may fall: train on audio at this rate.",
            *(rate_hz, rate_hz / 2000, bandwidth_hz / 1000),
        )
    _require_size_limit(saved_model, fold_numbers)
    input_spec = InputSpec(sample_count := round(window_s * rate_hz), rate_hz, has_batch_axis)
    window_s, waveforms = sample_count / rate_hz, list(_generate_signals(sample_count, rate_hz))
    verify_file = functools.partial(_verify_onnx, ensemble, fold_numbers, input_spec)
    try:
        _require_pure_extract(ensemble, input_spec)
        proto = _convert_in_subprocess(saved_model, fold_numbers, input_spec)
        max_difference = verify_file(proto.SerializeToString(), waveforms)
        del proto.graph.output[2:]
        _add_metadata(proto, saved_model, rate_hz, window_s)
        content = proto.SerializeToString()
        verify_file(content, waveforms[:1])
    except _ConversionError as error:
        name = saved_model.config["name"]
        raise UserError(f"{name} cannot be exported, so no file was written: {error}") from None
    commit.require_replaceable_path(path, ONNX_FILE, "path")
    with files.write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_bytes(content)
    return ExportResult(window_s, [output.name for output in proto.graph.output], max_difference)


def require_export_support(window_s: float | None) -> None:
    require_range("window_s", window_s, *_WINDOW_RANGE_S)
    for package in _REQUIRED_PACKAGES:
        if importlib.util.find_spec(package) is None:
            raise UserError(
                f"export requires {package}. Install the 'export' extra: pip install '.[export]'."
            )


def _require_size_limit(saved_model: SavedModel, fold_numbers: Sequence[int]) -> None:
    trees = [
        [model.assets, *(model.folds[number].arrays for number in fold_numbers)]
        for model in saved_model.walk_models()
    ]
    arrays = {id(array): np.asarray(array) for array in jax.tree.leaves(trees)}
    if (byte_count := sum(array.nbytes for array in arrays.values())) > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"the model's weights take {byte_count / 1e9:.1f} GB, but an ONNX file is limited to "
            "2 GB. Export one fold, with --fold=N or load_model(path, fold=N)."
        )


def _require_pure_extract(ensemble: Ensemble, input_spec: InputSpec) -> None:
    """Traces each system that lacks the capability, since its error names the cause."""
    waveform_spec = jax.ShapeDtypeStruct((input_spec.sample_count, 1), np.float32)
    for system in ensemble.systems:
        if Capability.PURE_EXTRACT not in system.capabilities:
            try:
                jax.eval_shape(system.jitted_extract, waveform_spec)
            except UserError as error:
                raise _ConversionError(str(error)) from error


def _convert_in_subprocess(
    saved_model: SavedModel, fold_numbers: Sequence[int], input_spec: InputSpec
) -> ModelProto:
    import cloudpickle
    import onnx

    names = {value for value in jax.tree.leaves(saved_model.config) if isinstance(value, str)}
    plugins = [
        {name: plugin for name, plugin in registry.registered_components.items() if name in names}
        for registry in REGISTRIES
    ]
    try:
        job = cloudpickle.dumps(ConversionJob(saved_model, fold_numbers, input_spec, plugins))
    except (TypeError, PicklingError) as error:
        raise _ConversionError(f"its code cannot be pickled for a subprocess ({error}).") from error
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with tempfile.TemporaryDirectory(prefix="asc-jax-") as directory:
        output_path = Path(directory) / "result"
        process = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.converter", output_path],
            input=job,
            capture_output=True,
            env=os.environ | {"PYTHONPATH": python_path, "JAX_PLATFORMS": "cpu"},
        )
        if process.returncode == CONVERSION_ERROR_STATUS:
            raise _ConversionError(output_path.read_bytes().decode())
        if status := process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise _ConversionError(f"the converter exited with status {status}. {last_line}")
        return onnx.load_from_string(output_path.read_bytes())


def _add_metadata(proto: ModelProto, model: SavedModel, rate_hz: int, window_s: float) -> None:
    import onnx

    proto.producer_name, proto.producer_version = "asc-jax", __version__
    metadata = {"classes": model.classes, "rate_hz": rate_hz, "window_s": window_s}
    metadata["notices"] = model.notices
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})


def _verify_onnx(
    ensemble: Ensemble,
    fold_numbers: Sequence[int],
    input_spec: InputSpec,
    content: bytes,
    waveforms: list[np.ndarray],
) -> float:
    """Compares ONNX Runtime with the code of `predict`. Returns the largest probability error."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        if input_spec.has_batch_axis:
            all_outputs = list(
                zip(*session.run(None, {INPUT_NAME: np.stack(waveforms)}), strict=True)
            )
        else:
            all_outputs = [session.run(None, {INPUT_NAME: waveform}) for waveform in waveforms]
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise _ConversionError(f"ONNX Runtime rejects it. {str(error)[:300]}") from error
    differences = []
    for waveform, outputs in zip(waveforms, all_outputs, strict=True):
        reader = functools.partial(read_blocks, Samples(waveform, input_spec.rate_hz))
        batch = [ensemble.extract_input(reader)]
        scores, distances = ensemble.score_batch(batch, fold_numbers, detect_ood=True)
        distance = np.nan if distances is None else distances[0]
        differences.append(_compare_outputs(outputs, scores.probabilities[0], distance))
    return max(differences)


def _compare_outputs(
    outputs: Sequence[Any], expected_probabilities: np.ndarray, expected_distance: float
) -> float:
    """Raises if any output is out of tolerance. Returns the largest probability error."""
    shapes = [output.shape for output in outputs]
    if shapes != (expected_shapes := [expected_probabilities.shape, (), ()][: len(outputs)]):
        raise _ConversionError(f"the ONNX outputs have shapes {shapes}, not {expected_shapes}.")
    difference = float(np.abs(outputs[0] - expected_probabilities).max())
    # A confident model's probabilities are all near 0 or 1, so the relative error is checked too.
    is_close = np.allclose(outputs[0], expected_probabilities, rtol=0.05, atol=1e-9)
    if not (difference <= _PROBABILITY_TOLERANCE and is_close):
        raise _ConversionError(f"the ONNX probabilities differ by {difference:.2g}.")
    if len(outputs) > 1:
        is_borderline = abs(expected_distance - 1) < 0.01
        has_same_decision = bool(outputs[1]) == (expected_distance <= 1) or is_borderline
        if not (has_same_decision and np.allclose(outputs[2:], expected_distance, rtol=0.01)):
            raise _ConversionError("the ONNX out-of-distribution outputs differ from the model's.")
    return difference


def _generate_signals(sample_count: int, rate_hz: int) -> Iterator[np.ndarray]:
    """Yields brown noise, a modulated sawtooth, noise bursts, a chirp with a gap, and silence."""
    rng, time_s = np.random.default_rng(0), np.arange(sample_count) / rate_hz
    noise = rng.normal(size=(4, sample_count))
    brown_spectrum = np.fft.rfft(noise[0]) / (10 + np.arange(sample_count // 2 + 1))
    brown_noise = np.fft.irfft(brown_spectrum, sample_count)
    sawtooth = (220 * time_s % 1 - 0.5) * (1.2 + np.sin(7 * time_s)) + 0.1 * noise[1]
    bursts = noise[2] * (np.exp(-40 * (time_s % 0.31)) + 0.02)
    chirp = np.sin(2 * np.pi * 900 * (time_s % 2) ** 2) + 0.3 * noise[3]
    chirp *= abs(time_s / time_s[-1] - 0.55) > 0.3
    for signal, rms in ((brown_noise, 0.01), (sawtooth, 0.1), (bursts, 0.003), (chirp, 0.03)):
        yield (rms / signal.std() * signal).astype(np.float32)
    yield np.zeros(sample_count, np.float32)
