"""Measures host overhead with a mock device: dispatches, bytes transferred and CPU time.

    python -m benchmarks.host [--float32] [CONFIG...]

The dimensions are TAU 2019's: 14,400 stereo clips of 10 s, 1,024 components and rank 200. Batch
sizes are those of an 80 GB accelerator. The audio is already decoded, and the cache is on disk. The
time is the CPU time of all threads, excluding compilation and the transfers themselves.

The samples have 16-bit values, which are sent as int16. With `--float32` they have other values, as
after resampling or input conditioning, and are sent as float32.

Each stage has a fixed cost and a cost per clip, so the counters are extrapolated linearly from two
small sets. Times are too noisy for that: each is the minimum of three runs on the larger set,
scaled in proportion, which overestimates its small fixed cost.
"""

import argparse
import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import mock_device

CONFIGS = ("sys4", "layerwise", "scenes", "mobile")
CLIP_COUNT, CLIP_S, CLASS_COUNT = 14_400, 10, 10
MEASURED_CLIP_COUNTS = (512, 1024)
MEMORY_BYTES = 60 * 10**9  # JAX preallocates 75% of 80 GB
SIZE_OVERRIDES = {"ubm.components": "1024", "ivector.rank": "200"}

Costs = dict[str, np.ndarray]
"""Each stage's dispatches, bytes sent to the device, bytes received from it, and CPU seconds."""


def read_counters() -> np.ndarray:
    counts = mock_device.counters
    return np.array([counts["dispatches"], counts["sent"], counts["received"], time.process_time()])


@contextlib.contextmanager
def measure_stage(costs: Costs, name: str) -> Iterator[None]:
    initial_counters = read_counters()
    yield
    costs[name] = costs.get(name, 0) + read_counters() - initial_counters


def patch_stage(costs: Costs, name: str, target: Any, attribute: str) -> Any:
    """Returns a patch that adds the cost of each call of a function to a stage."""
    return mock.patch.object(
        target, attribute, measure_stage(costs, name)(getattr(target, attribute))
    )


@functools.cache
def read_mock_audio(rate_hz: int, transform: Any = None, *, is_float32: bool) -> list[np.ndarray]:
    waveform = np.random.default_rng(0).normal(0, 0.1, (CLIP_S * rate_hz, 2)).astype(np.float32)
    return [waveform if is_float32 else np.rint(waveform * 2**15) / 2**15]


def build_benchmark_system(name: str) -> Any:
    from asc_jax import settings
    from asc_jax.systems import build_system

    overrides = {"sys4": SIZE_OVERRIDES, "layerwise": {"backbone.weights": "random"}}.get(name, {})
    if name == "scenes":
        from benchmarks.yamnet import get_weights_path

        overrides = {"backbone.weights": get_weights_path()}
    return build_system(settings.apply_overrides(settings.load_config(name), overrides))


def measure_costs(system: Any, reader: Any, clip_count: int, directory: Path) -> Costs:
    from asc_jax.data.corpus import Clip
    from asc_jax.storage.store import Store
    from asc_jax.systems import Examples, extraction

    costs: Costs = {}
    clips = [Clip(str(index), None, digest=f"{index:032x}") for index in range(clip_count)]
    features = extraction.ClipFeatures(system, clips, Store(directory))
    augmented_count = round(clip_count * min(1, (system.most_viewed or CLIP_COUNT) / CLIP_COUNT))
    with mock.patch.object(extraction, "make_reader", lambda clip: reader):
        with measure_stage(costs, "features"):
            features.fill_cache()
        if system.views:
            with measure_stage(costs, "augmented copies"):
                sample = clips[:augmented_count]
                extraction.AugmentedClipFeatures(system, sample, Store(directory)).fill_cache()
    if system.config.system == "dual_input":
        labels, digests = np.arange(clip_count) % CLASS_COUNT, tuple(clip.digest for clip in clips)
        train_ivectors(system, Examples(features, labels, labels, digests), Store(directory), costs)
    return costs


def train_ivectors(system: Any, examples: Any, cache: Any, costs: Costs) -> None:
    from asc_jax import schema
    from asc_jax.systems import log_mel
    from asc_jax.systems.dual_input import encoder
    from asc_jax.systems.dual_input.system import resolve_scaled_hyperparameters

    frame_count = CLIP_COUNT * examples.features[0]["log_mel"].shape[1]
    config = schema.read_section(schema.DualInputConfig, system.config)
    scaled_hyperparameters = resolve_scaled_hyperparameters(config, frame_count, CLIP_COUNT)
    with (
        patch_stage(costs, "LDA and UBM", encoder, "fit_frame_models"),
        patch_stage(costs, "total variability", encoder, "fit_matrix"),
        patch_stage(costs, "i-vectors", encoder, "encode_channel"),
    ):
        encoder.fit_encoders(
            log_mel.CHANNELS,
            examples,
            front_end=system.front_end,
            options=encoder.EncoderOptions.from_config(config, scaled_hyperparameters, frame_count),
            key=jax.random.key(0),
            cache=cache,
        )


def extrapolate_costs(
    measure_at_size: Callable[[int, Path], Costs], clip_counts: tuple[int, int]
) -> Costs:
    def measure_once(clip_count: int) -> Costs:
        with tempfile.TemporaryDirectory() as directory:
            return measure_at_size(clip_count, Path(directory))

    small_costs = measure_once(clip_counts[0])
    runs = [measure_once(clip_counts[1]) for _ in range(3)]
    factor, costs = (CLIP_COUNT - clip_counts[0]) / (clip_counts[1] - clip_counts[0]), {}
    for name in small_costs:
        large_costs = np.min([run_costs[name] for run_costs in runs], axis=0)
        costs[name] = small_costs[name] + factor * (large_costs - small_costs[name])
        costs[name][-1] = large_costs[-1] * CLIP_COUNT / clip_counts[1]
    return costs


def print_costs(name: str, costs: Costs) -> None:
    total = {"total": sum(costs.values())} if len(costs) > 1 else {}
    for title, (dispatches, upload_bytes, download_bytes, cpu_s) in (costs | total).items():
        transfers = f"{upload_bytes / 1e9:.1f} | {download_bytes / 1e9:.1f}"
        print(f"| `{name}` | {title} | {dispatches:,.0f} | {transfers} | {cpu_s:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--float32", action="store_true")
    arguments = parser.parse_args()
    reader = functools.partial(read_mock_audio, is_float32=arguments.float32)
    mock_device.install_mocks()
    from asc_jax import devices

    devices.get_memory_limit_bytes = lambda: MEMORY_BYTES
    print("| config | stage | dispatches | upload, GB | download, GB | host, s |")
    print("| --- " * 6 + "|")
    for name in arguments.configs:
        measure_at_size = functools.partial(measure_costs, build_benchmark_system(name), reader)
        print_costs(name, extrapolate_costs(measure_at_size, MEASURED_CLIP_COUNTS))


if __name__ == "__main__":
    main()
