"""Baseline implementations' threading variants and ONNX utilities, for the backbone benchmarks."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from asc_jax.backbones import Backbone
from asc_jax.backbones.batching import map_batched
from asc_jax.threads import WORKER_COUNT
from benchmarks.harness import Row, Timing, is_gpu, require_agreement

# Reused between calls, as in feature extraction: a new thread first has to allocate memory.
THREAD_POOL = ThreadPoolExecutor(WORKER_COUNT)

ClipOutputs = list[dict[str, np.ndarray]]
OnnxFunction = Callable[[np.ndarray], dict[str, np.ndarray]]
Workload = Callable[[], ClipOutputs]


def make_noise(clip_count: int, sample_count: int, std: float) -> np.ndarray:
    return std * np.random.default_rng(0).standard_normal((clip_count, sample_count), np.float32)


def pool_waveforms(backbone: Backbone, waveforms: np.ndarray) -> ClipOutputs:
    return list(map_batched(backbone.pool, ([waveform[:, None]] for waveform in waveforms), "sum"))


def make_threading_variants(
    make_function: Callable[[int], OnnxFunction], inputs: np.ndarray
) -> dict[str, Workload]:
    """Returns workloads that run one input on all cores, or one input per core."""
    run_on_all_cores, run_on_one_core = make_function(WORKER_COUNT), make_function(1)
    return {
        "all cores": lambda: list(map(run_on_all_cores, inputs)),
        "per core": lambda: list(THREAD_POOL.map(run_on_one_core, inputs)),
    }


def make_torch_variants(
    pool_batch: Callable[[np.ndarray], ClipOutputs], waveforms: np.ndarray, cpu_batch_size: int
) -> dict[str, Workload]:
    """Returns workloads that call `pool_batch` from one thread, or from one thread per core."""
    import torch

    def run_variant(batch_size: int, is_threaded: bool) -> ClipOutputs:
        def run_batch(batch: np.ndarray) -> ClipOutputs:
            torch.set_num_threads(1 if is_threaded else WORKER_COUNT)
            with torch.cuda.stream(torch.cuda.Stream() if is_threaded and is_gpu() else None):
                return pool_batch(batch)

        batches = np.split(waveforms, len(waveforms) // batch_size)
        results = (THREAD_POOL.map if is_threaded else map)(run_batch, batches)
        return [clip for outputs in results for clip in outputs]

    variants = (
        [(16, False), (64, False), (16, True)] if is_gpu() else [(cpu_batch_size, False), (1, True)]
    )
    return {str(variant): functools.partial(run_variant, *variant) for variant in variants}


def compare_with_fastest_baseline(
    title: str,
    baseline: str,
    target_speedup: float | None,
    timings: dict[str, Timing],
    flops: float,
) -> Row:
    """Compares the first of `timings`, which is asc-jax's, with the fastest of the others."""
    jax_timing, *baseline_timings = timings.values()
    baseline_timing = min(baseline_timings, key=lambda timing: timing.median_s, default=None)
    agreement = ""
    if baseline_timing:
        difference = max(
            np.abs(a[name] - b[name]).max() / np.abs(b[name]).max()
            for a, b in zip(jax_timing.output, baseline_timing.output, strict=True)
            for name in a
        )
        agreement = require_agreement("largest relative difference", difference, 1e-3)
    return Row(title, baseline, jax_timing, baseline_timing, target_speedup, agreement, flops)


def make_onnx_factory(
    build_model: Callable[[], bytes], output_names: Iterable[str]
) -> Callable[[int], OnnxFunction] | None:
    """Returns a function from a thread count to a session, or None without ONNX Runtime."""
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
        return None
    import onnxruntime

    model = build_model()

    def make_session(thread_count: int) -> OnnxFunction:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        # Threads that busy-wait after a run would slow down the next timed function.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda array: dict(
            zip(output_names, session.run(None, {"input": array}), strict=True)
        )

    return make_session


def serialise_onnx(nodes: list, arrays: dict, shape: list[int], widths: Mapping[str, int]) -> bytes:
    """Returns a serialised model from "input" to the sum of each layer output."""
    from onnx import TensorProto, helper, numpy_helper

    make_info = functools.partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    graph = helper.make_graph(
        nodes,
        "pooled_layers",
        [make_info("input", shape=shape)],
        [make_info(f"{name}.sum", shape=[width]) for name, width in widths.items()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
