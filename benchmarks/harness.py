"""Timing utilities. A benchmark module defines `measure_rows()`, which yields `Row` values."""

import importlib.util
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    median_s: float
    range_s: float  # slowest minus fastest
    first_s: float  # the warm-up call, which includes compilation
    output: Any


class Row(NamedTuple):
    title: str
    baseline: str
    timing: Timing
    baseline_timing: Timing | None  # None if the baseline is not installed
    target: float | None  # the target speed-up over the baseline
    agreement: str  # a description of the measured difference between the outputs
    flops: float | None = None  # of the matrix products in one asc-jax call


def time_functions(
    functions: Mapping[str, Callable[[], Any]], *, repeat_count: int = 5
) -> dict[str, Timing]:
    """Warms up each function, then interleaves the timed calls to cancel out drift."""
    durations_s: dict[str, list[float]] = {name: [] for name in functions}
    outputs = {}
    for _ in range(1 + repeat_count):
        for name, function in functions.items():
            start = time.perf_counter()
            outputs[name] = jax.block_until_ready(function())
            durations_s[name].append(time.perf_counter() - start)
    return {
        name: Timing(statistics.median(warm_s), max(warm_s) - min(warm_s), first_s, outputs[name])
        for name, (first_s, *warm_s) in durations_s.items()
    }


def time_function(function: Callable[[], Any], *, repeat_count: int = 5) -> Timing:
    return time_functions({"": function}, repeat_count=repeat_count)[""]


def get_peak_memory_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def is_gpu() -> bool:
    return jax.default_backend() == "gpu"


def get_torch_device() -> str | None:
    """Returns the PyTorch device that matches JAX's backend, or None if it is unavailable."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    torch.backends.cudnn.allow_tf32 = False
    if jax.default_backend() == "cpu":
        return "cpu"
    return "cuda" if is_gpu() and torch.cuda.is_available() else None


def time_once(function: Callable[[], Any]) -> Timing:
    """Times one call of a slow function that needs no warm-up."""
    start = time.perf_counter()
    output = function()
    duration_s = time.perf_counter() - start
    return Timing(duration_s, 0, duration_s, output)


def require_agreement(quantity: str, difference: float, tolerance: float) -> str:
    """Raises if `difference` exceeds `tolerance`, and otherwise returns its description."""
    if not difference <= tolerance:
        raise AssertionError(f"{quantity}: {difference:.2g} exceeds the limit of {tolerance:.2g}")
    return f"{quantity} {difference:.1g}"
