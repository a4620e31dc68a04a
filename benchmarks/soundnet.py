"""Compares SoundNet's 15 sum-pooled layer outputs on 30 s clips with PyTorch and ONNX Runtime.

Each baseline is timed with all cores on one call and with one clip per core, and the targets refer
to the faster. ONNX Runtime's default, all cores on one call, also has a separate row.
"""

import functools
import os
from collections.abc import Iterator

import numpy as np

from asc_jax.backbones import load_backbone
from asc_jax.configs import backbone as backbone_config
from asc_jax.models.soundnet import EPSILON, INPUT_GAIN, LAYERS, OUTPUT_WIDTHS, count_output_steps
from asc_jax.storage.files import Tree
from benchmarks import backbone_baselines
from benchmarks.backbone_baselines import ClipOutputs, Workload, make_onnx_factory
from benchmarks.harness import Row, Timing, get_torch_device, is_gpu, time_functions

CLIP_COUNT = 512 if is_gpu() else 12
SAMPLE_COUNT = 30 * 44_100


def measure_rows() -> Iterator[Row]:
    config = backbone_config.get_config("soundnet")
    config.weights = os.environ.get("ASC_JAX_TEST_SOUNDNET") or "random"
    backbone = load_backbone(config)
    waveforms = backbone_baselines.make_noise(CLIP_COUNT, SAMPLE_COUNT, 0.1)
    layers = fold_weights(backbone.weights)

    run_asc_jax = functools.partial(backbone_baselines.pool_waveforms, backbone, waveforms)

    if not is_gpu():
        onnx_timings = time_functions(
            {"asc-jax": run_asc_jax, **make_onnx_workloads(layers, waveforms)}, repeat_count=9
        )
        yield make_row("ONNX Runtime, fastest threading", 1.0, onnx_timings)
        onnx_timings.pop("per core", None)
        yield make_row("ONNX Runtime, all cores on one clip", 1.5, onnx_timings)
    torch_timings = time_functions(
        {"asc-jax": run_asc_jax, **make_torch_workloads(layers, waveforms)}, repeat_count=3
    )
    yield make_row("PyTorch eager", 2.0 if is_gpu() else 4.0, torch_timings)


def make_row(baseline: str, target: float | None, timings: dict[str, Timing]) -> Row:
    title = f"SoundNet, 15 pooled layers, {CLIP_COUNT} clips of 30 s"
    flops = CLIP_COUNT * count_flops(SAMPLE_COUNT)
    return backbone_baselines.compare_with_fastest_baseline(title, baseline, target, timings, flops)


def count_flops(sample_count: int) -> float:
    """Returns the floating-point operations in asc-jax's matrix products for one clip."""
    step_counts = count_output_steps(sample_count)
    # Layers 1 and 2 use 52 and 216 multiplications per output, instead of 64 and 512.
    total = 16 * (sample_count // 2 + 1) * 52 + 32 * step_counts["conv2"] * 216
    for name, layer in list(LAYERS.items())[2:]:
        total += step_counts[name] * layer.kernel_size * layer.input_width * layer.output_width
    return 2.0 * total


def fold_weights(weights: Tree) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns each layer's `[out, in, kernel]` weights and bias, with gain and normalisation."""
    layers = {}
    for name in LAYERS:
        params, stats = weights["params"][name], weights["batch_stats"][name]
        scale = params["gamma"] / np.sqrt(stats["var"] + EPSILON)
        kernel = params["kernel"] * scale * (INPUT_GAIN if name == "conv1" else 1)
        bias = (params["bias"] - stats["mean"]) * scale + params["beta"]
        layers[name] = np.ascontiguousarray(kernel.T), bias
    return layers


def make_torch_workloads(layers: dict, waveforms: np.ndarray) -> dict[str, Workload]:
    if not (device := get_torch_device()):
        return {}
    import torch
    from torch.nn import functional

    torch.backends.cudnn.benchmark = True
    tensors = {
        name: [torch.tensor(array, device=device) for array in layers[name]] for name in layers
    }

    @torch.inference_mode()
    def pool_batch(batch: np.ndarray) -> ClipOutputs:
        x, sums = torch.from_numpy(batch).to(device)[:, None], {}

        def record_output(name: str, values: torch.Tensor) -> torch.Tensor:
            if name in OUTPUT_WIDTHS:
                sums[name] = values.sum(-1)
            return values

        for name, layer in LAYERS.items():
            x = functional.conv1d(x, *tensors[name], stride=2, padding=layer.kernel_size // 2)
            x = record_output(name, record_output(f"p-{name}", x).relu_())
            if layer.pool_size > 1:
                x = record_output(f"pool{name[-1]}", functional.max_pool1d(x, layer.pool_size))
        arrays = {name: values.cpu().numpy() for name, values in sums.items()}
        return [{name: arrays[name][clip] for name in OUTPUT_WIDTHS} for clip in range(len(batch))]

    return backbone_baselines.make_torch_variants(pool_batch, waveforms, 4)


def make_onnx_workloads(layers: dict, waveforms: np.ndarray) -> dict[str, Workload]:
    if not (make_session := make_onnx_factory(lambda: build_onnx_model(layers), OUTPUT_WIDTHS)):
        return {}
    return backbone_baselines.make_threading_variants(make_session, waveforms[:, None, None, None])


def build_onnx_model(layers: dict) -> bytes:
    """Builds the network with 2-D convolutions, for which ONNX Runtime has blocked kernels."""
    from onnx.helper import make_node

    nodes, arrays, x = [], {"axes": np.array([0, 2, 3])}, "input"
    for name, layer in LAYERS.items():
        kernel, arrays[f"{name}.bias"] = layers[name]
        arrays[f"{name}.kernel"] = kernel[:, :, None]
        inputs, pads = [x, f"{name}.kernel", f"{name}.bias"], [0, layer.kernel_size // 2] * 2
        nodes.append(make_node("Conv", inputs, [f"p-{name}"], strides=[1, 2], pads=pads))
        nodes.append(make_node("Relu", [f"p-{name}"], [x := name]))
        if layer.pool_size > 1:
            x, window = f"pool{name[-1]}", [1, layer.pool_size]
            nodes.append(make_node("MaxPool", [name], [x], kernel_shape=window, strides=window))
    nodes += [make_node("ReduceSum", [x, "axes"], [f"{x}.sum"], keepdims=0) for x in OUTPUT_WIDTHS]
    return backbone_baselines.serialise_onnx(nodes, arrays, [1, 1, 1, SAMPLE_COUNT], OUTPUT_WIDTHS)
