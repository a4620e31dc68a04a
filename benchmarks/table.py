"""Builds the results table. Each benchmark module runs in a separate process."""

import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, Timing, get_peak_memory_gb, time_function

MODULES = (
    "soundnet",
    "whisper",
    "ast",
    "yamnet",
    "scenes",
    "mobile",
    "export",
    "kaldi",
    "networks",
    "classifiers",
)
GPU_MODULES = ("soundnet", "ast", "yamnet", "mobile", "networks")
PAGE_PATH = Path(__file__).parents[1] / "docs" / "speed.md"
HEADER = [
    "| benchmark | baseline | asc-jax, s | baseline, s | ratio | target | compile time, s | peak memory, GB | % of matmul FLOP/s | agreement |",  # noqa: E501
    "| --- " * 10 + "|",
]


def measure_matmul_rate() -> tuple[str, float]:
    """Returns the platform, and the FLOP/s of a large float32 matrix product on it."""
    matrix = jnp.ones((4096, 4096))
    timing = time_function(lambda: jnp.matmul(matrix, matrix, precision="highest"))
    return jax.default_backend(), 2 * 4096**3 / timing.median_s


def measure_module(name: str, matmul_rate: float) -> list[str]:
    lines = []
    for row in importlib.import_module(f"benchmarks.{name}").measure_rows():
        lines.append(format_row(row, matmul_rate, get_peak_memory_gb()))
        print(lines[-1], flush=True)
    return lines


def format_row(row: Row, matmul_rate: float, peak_gb: float) -> str:
    def format_timing(timing: Timing) -> str:
        return f"{timing.median_s:.3g}" + (f" ± {timing.range_s / 2:.1g}" if timing.range_s else "")

    speedup = row.baseline_timing.median_s / row.timing.median_s if row.baseline_timing else None
    is_below_target = speedup is not None and row.target is not None and speedup < row.target
    cells = (
        row.title,
        row.baseline,
        format_timing(row.timing),
        format_timing(row.baseline_timing) if row.baseline_timing else "absent",
        f"{speedup:.2f}" if speedup else "",
        f"{row.target:g}{', missed' * is_below_target}" if row.target else "",
        f"{max(0, row.timing.first_s - row.timing.median_s):.1f}",
        f"{peak_gb:.1f}",
        f"{row.flops / row.timing.median_s / matmul_rate:.0%}" if row.flops else "",
        row.agreement,
    )
    return f"| {' | '.join(cells)} |"


def main(names: list[str]) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        platform, matmul_rate = pool.submit(measure_matmul_rate).result()
        lines = [
            f"A large float32 matrix product ran at {matmul_rate / 1e9:,.0f} GFLOP/s.",
            "",
            *HEADER,
        ]
        print("\n".join(lines), flush=True)
        for name in names or (MODULES if platform == "cpu" else GPU_MODULES):
            lines += pool.submit(measure_module, name, matmul_rate).result()
    if not names:
        pattern = re.compile(rf"(<!-- {platform} -->\n).*?(<!-- end -->)", re.DOTALL)
        text = pattern.sub(
            lambda match: match[1] + "\n".join(lines) + "\n" + match[2], PAGE_PATH.read_text()
        )
        PAGE_PATH.write_text(text)
