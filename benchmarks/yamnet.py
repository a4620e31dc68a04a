"""Compares YAMNet's 14 sum-pooled outputs on 10 s clips with PyTorch, ONNX Runtime and LiteRT.

Each baseline is timed with all cores on one call and with one clip per core, and the faster is
reported. ONNX Runtime's spectrogram is computed by SciPy, which is faster than its STFT node.
"""

import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from asc_jax.backbones import load_backbone, pretrained
from asc_jax.configs import backbone as backbone_config
from asc_jax.models import yamnet
from asc_jax.models.yamnet import (
    BLOCKS,
    FFT_SIZE,
    HOP_SAMPLES,
    OUTPUT_WIDTHS,
    PATCH_SAMPLES,
    RATE_HZ,
    WINDOW_SAMPLES,
)
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import download_weights
from benchmarks import backbone_baselines
from benchmarks.backbone_baselines import THREAD_POOL, ClipOutputs, Workload, make_onnx_factory
from benchmarks.harness import Row, get_torch_device, is_gpu, require_agreement, time_functions

CLIP_COUNT, DURATION_S = 2048 if is_gpu() else 24, 10
TITLE = f"YAMNet, 14 pooled layers, {CLIP_COUNT} clips of {DURATION_S} s"
FLOPS = CLIP_COUNT * DURATION_S * 2 * 69e6
HANN_WINDOW = yamnet.make_window_function(RATE_HZ).astype(np.float32)


def get_weights_path() -> str:
    """Returns the weights file in the test data if it exists, or else the published file."""
    local_path = Path(os.environ.get("ASC_JAX_TEST_DATA", ""), "weights/yamnet.tflite")
    return str(local_path if local_path.is_file() else download_weights("yamnet"))


def measure_rows() -> Iterator[Row]:
    config = backbone_config.get_config("yamnet")
    config.weights = get_weights_path()
    backbone = load_backbone(config)
    waveforms = backbone_baselines.make_noise(CLIP_COUNT, DURATION_S * RATE_HZ, 0.05)

    run_asc_jax = functools.partial(backbone_baselines.pool_waveforms, backbone, waveforms)

    baselines = {"PyTorch eager, channels last": (make_torch_workloads, 2.0)}
    if not is_gpu():
        baselines = {"ONNX Runtime, fastest threading": (make_onnx_workloads, 1.2), **baselines}
    for baseline, (make_workloads, target) in baselines.items():
        functions = {"asc-jax": run_asc_jax, **make_workloads(backbone.variables, waveforms)}
        yield backbone_baselines.compare_with_fastest_baseline(
            TITLE,
            baseline,
            target,
            time_functions(functions, repeat_count=3 if is_gpu() else 9),
            FLOPS,
        )
    if not is_gpu() and importlib.util.find_spec("ai_edge_litert"):
        yield measure_litert(config.weights, run_asc_jax, waveforms)


def list_convolutions(params: Tree) -> Iterator[tuple[str, np.ndarray, np.ndarray, int, int]]:
    """Yields each layer's name, `[out, in, height, width]` kernel, bias, stride and group count."""

    def to_depthwise(layer: Tree) -> tuple[np.ndarray, np.ndarray]:
        return layer["kernel"].transpose(2, 0, 1)[:, None].copy(), layer["bias"]

    yield "stem", *to_depthwise(params["stem"]), 2, 1
    for name, (_, stride) in BLOCKS.items():
        depthwise, pointwise = params[name]["depthwise"], params[name]["pointwise"]
        yield f"{name}.depthwise", *to_depthwise(depthwise), stride, len(depthwise["bias"])
        yield name, pointwise["kernel"].T[..., None, None].copy(), pointwise["bias"], 1, 1


def make_torch_workloads(variables: Tree, waveforms: np.ndarray) -> dict[str, Workload]:
    if not (device := get_torch_device()):
        return {}
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    layout = {"memory_format": torch.channels_last}

    def to_tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=device)

    layers = [
        (name, to_tensor(kernel).contiguous(**layout), to_tensor(bias), *sizes)
        for name, kernel, bias, *sizes in list_convolutions(variables["params"])
    ]
    window, mel = to_tensor(HANN_WINDOW), to_tensor(variables["constants"]["mel"])
    kernel, bias = (to_tensor(variables["params"]["logits"][key]) for key in ("kernel", "bias"))

    @torch.inference_mode()
    def pool_batch(batch: np.ndarray) -> ClipOutputs:
        patches = torch.from_numpy(batch).to(device).reshape(-1, RATE_HZ)[:, :PATCH_SAMPLES]
        spectra = torch.fft.rfft(patches.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES) * window, FFT_SIZE)
        magnitudes = (spectra.real.square() + spectra.imag.square()).sqrt_()
        x, sums = (magnitudes @ mel + 0.001).log_()[:, None].contiguous(**layout), {}
        for name, weight, offset, stride, group_count in layers:
            x = functional.pad(x, (0, 1, 0, 1)) if stride == 2 else x
            padding = int(stride == 1 and name not in OUTPUT_WIDTHS)
            x = functional.conv2d(x, weight, offset, stride, padding, groups=group_count).clamp_(
                0, 6
            )
            if name in OUTPUT_WIDTHS:
                activations = x.permute(0, 2, 3, 1).reshape(len(batch), -1, x.shape[1])
                sums[name] = activations.sum(1) / x.shape[3]
        sums["logits"] = (x.mean((2, 3)) @ kernel + bias).reshape(len(batch), DURATION_S, -1).sum(1)
        arrays = {name: values.cpu().numpy() for name, values in sums.items()}
        return [{name: arrays[name][clip] for name in OUTPUT_WIDTHS} for clip in range(len(batch))]

    return backbone_baselines.make_torch_variants(pool_batch, waveforms, 2)


def make_onnx_workloads(variables: Tree, waveforms: np.ndarray) -> dict[str, Workload]:
    if not (make_session := make_onnx_factory(lambda: build_onnx_model(variables), OUTPUT_WIDTHS)):
        return {}

    def make_pipeline(thread_count: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        run_session = make_session(thread_count)

        def pool_clip(waveform: np.ndarray) -> dict[str, np.ndarray]:
            patches = waveform.reshape(-1, RATE_HZ)[:, :PATCH_SAMPLES]
            frames = sliding_window_view(patches, WINDOW_SAMPLES, 1)[:, ::HOP_SAMPLES]
            spectra = scipy.fft.rfft(frames * HANN_WINDOW, FFT_SIZE, workers=thread_count)
            return run_session(np.abs(spectra)[:, None])

        return pool_clip

    return backbone_baselines.make_threading_variants(make_pipeline, waveforms)


def build_onnx_model(variables: Tree) -> bytes:
    from onnx.helper import make_node

    params = variables["params"]
    arrays = {"mel": variables["constants"]["mel"], **params["logits"]}
    arrays |= {"offset": np.float32(0.001), "zero": np.float32(0), "six": np.float32(6)}
    arrays |= {"patches": np.array([0])}
    nodes = [
        make_node("MatMul", ["input", "mel"], ["bands"]),
        make_node("Add", ["bands", "offset"], ["biased_mel"]),
        make_node("Log", ["biased_mel"], [x := "log_mel"]),
    ]
    step_count = yamnet.PATCH_FRAME_COUNT
    for name, kernel, bias, stride, group_count in list_convolutions(params):
        arrays |= {f"{name}.kernel": kernel, f"{name}.bias": bias}
        options = {"strides": [stride] * 2, "group": group_count, "auto_pad": "SAME_UPPER"}
        nodes.append(
            make_node("Conv", [x, f"{name}.kernel", f"{name}.bias"], [f"{name}.in"], **options)
        )
        nodes.append(make_node("Clip", [f"{name}.in", "zero", "six"], [x := name]))
        step_count //= stride
        if name in OUTPUT_WIDTHS:
            # This pooling preserves ONNX Runtime's blocked layout, which ReduceSum would undo.
            arrays[f"{name}.steps"] = np.float32(step_count)
            nodes.append(make_node("GlobalAveragePool", [name], [f"{name}.pooled"]))
            nodes.append(make_node("Flatten", [f"{name}.pooled"], [f"{name}.mean"]))
            nodes.append(
                make_node("Mul", [f"{name}.mean", f"{name}.steps"], [f"{name}.patch_sums"])
            )
    nodes.append(make_node("Gemm", [f"{x}.mean", "kernel", "bias"], ["logits.patch_sums"]))
    nodes += [
        make_node("ReduceSum", [f"{name}.patch_sums", "patches"], [f"{name}.sum"], keepdims=0)
        for name in OUTPUT_WIDTHS
    ]
    return backbone_baselines.serialise_onnx(
        nodes, arrays, [DURATION_S, 1, yamnet.PATCH_FRAME_COUNT, FFT_SIZE // 2 + 1], OUTPUT_WIDTHS
    )


def measure_litert(path: str, run_asc_jax: Workload, waveforms: np.ndarray) -> Row:
    """Compares with LiteRT, which computes in int8 and returns only the scores."""
    from ai_edge_litert.interpreter import Interpreter

    thread_state = threading.local()

    def compute_scores(waveform: np.ndarray) -> np.ndarray:
        if not hasattr(thread_state, "interpreter"):
            thread_state.interpreter = Interpreter(path, num_threads=1)
            thread_state.interpreter.allocate_tensors()
        interpreter, scores = thread_state.interpreter, []
        (model_input,) = interpreter.get_input_details()
        (model_output,) = interpreter.get_output_details()
        for segment in waveform.reshape(-1, RATE_HZ):
            interpreter.set_tensor(model_input["index"], segment[:PATCH_SAMPLES])
            interpreter.invoke()
            scores.append(interpreter.get_tensor(model_output["index"])[0])
        return np.array(scores)

    timing, baseline_timing = time_functions(
        {"asc-jax": run_asc_jax, "": lambda: list(THREAD_POOL.map(compute_scores, waveforms))}
    ).values()
    module, variables = pretrained("yamnet", path)
    actual = jax.nn.sigmoid(jax.jit(module.apply)(variables, waveforms[0])["logits"])
    difference = np.abs(actual - baseline_timing.output[0]).max()
    # LiteRT's logits are quantised in steps of 0.35, which changes a score by up to 0.087.
    agreement = require_agreement("largest difference of a score", difference, 3 * 0.087)
    baseline = "LiteRT in int8, scores alone, a clip per core"
    return Row(TITLE, baseline, timing, baseline_timing, None, agreement)
