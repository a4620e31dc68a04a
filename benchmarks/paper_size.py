"""Measures stage times and peak memory for one fold of synthetic audio at a paper's data set size.

    python -m benchmarks.paper_size DIR sys4|layerwise|large|scenes|mobile [CLIPS]

The cases have the dimensions of DCASE 2017, of DCASE 2016, and, for the last three, of TAU 2022.
The networks train for one epoch without a refit. ASC_JAX_TEST_SOUNDNET is the path of sound8.npy.
"""

import collections
import functools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from asc_jax import experiment, settings
from asc_jax.experiment import outputs, train
from asc_jax.systems import extraction
from asc_jax.systems.dual_input import encoder
from asc_jax.systems.dual_input.system import DualInput
from asc_jax.systems.layerwise import Layerwise
from asc_jax.systems.network import Network
from asc_jax.systems.scenes import Scenes
from asc_jax.training import loop
from benchmarks.corpora import write_corpus
from benchmarks.harness import get_peak_memory_gb
from benchmarks.yamnet import get_weights_path


class Case(NamedTuple):
    clip_count: int  # 75% are training clips
    duration_s: float
    channel_count: int
    config: str
    overrides: dict[str, str]


WEIGHT_OVERRIDES = {"backbone.weights": os.environ.get("ASC_JAX_TEST_SOUNDNET", "random")}
ONE_EPOCH_OVERRIDES = {"train.epochs": "1", "protocol.refit": "False"}
CASES = {
    "sys4": Case(
        4680, 10, 2, "sys4", {"ubm.components": "1024", "ivector.rank": "200"} | ONE_EPOCH_OVERRIDES
    ),
    "layerwise": Case(1170, 30, 2, "layerwise", WEIGHT_OVERRIDES),
    "large": Case(186_720, 1, 1, "layerwise", WEIGHT_OVERRIDES | {"layerwise.segment_s": "1"}),
    "mobile": Case(186_720, 1, 1, "mobile", ONE_EPOCH_OVERRIDES),
    "scenes": Case(186_720, 1, 1, "scenes", {"scenes.segment_s": "1"}),
}
STAGES = (
    ("checking the files", train, "load_corpus"),
    ("features", extraction.ClipFeatures, "fill_cache"),
    ("LDA and UBM", encoder, "fit_frame_models"),
    ("total variability", encoder, "fit_matrix"),
    ("i-vectors", encoder, "encode_channel"),
    ("network", loop, "train"),
    ("scoring", DualInput, "score"),
    ("classifiers", Layerwise, "fit"),
    ("scoring", Layerwise, "score"),
    ("classifiers", Scenes, "fit"),
    ("scoring", Scenes, "score"),
    ("scoring", Network, "score"),
    ("saving and the report", outputs, "write_run_outputs"),
)


def instrument_stages() -> dict[str, float]:
    """Adds a timer to each stage. A nested stage's time is attributed to the outer stage."""
    durations_s: dict[str, float] = collections.defaultdict(float)
    active_stages: list[str] = []

    def add_timer(name: str, function: Any) -> Any:
        @functools.wraps(function)
        def call_with_timer(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            active_stages.append(name)
            result = function(*arguments, **options)
            active_stages.pop()
            durations_s[name] += 0 if active_stages else time.perf_counter() - start
            return result

        return call_with_timer

    for name, target, attribute in STAGES:
        setattr(target, attribute, add_timer(name, getattr(target, attribute)))
    return durations_s


def main(directory: str, name: str, clip_count: str = "") -> None:
    case = CASES[name]
    clip_durations_s = [case.duration_s] * int(clip_count or case.clip_count)
    subtype = "PCM_24" if case.channel_count == 2 else "PCM_16"
    audio_directory = Path(directory, f"{name}-{len(clip_durations_s)}")
    table_path = write_corpus(
        audio_directory, clip_durations_s, channel_count=case.channel_count, subtype=subtype
    )
    overrides = case.overrides | {"data.source": str(table_path), "data.folds": "1"}
    if case.config == "scenes":
        overrides["backbone.weights"] = get_weights_path()
    durations_s, start = instrument_stages(), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=directory) as cache_directory:
        os.environ["ASC_JAX_CACHE"] = cache_directory
        experiment.run(
            settings.apply_overrides(settings.load_config(case.config), overrides),
            Path(cache_directory, "run"),
        )
    for stage, duration_s in (durations_s | {"total": time.perf_counter() - start}).items():
        print(f"{stage}: {duration_s:.1f} s")
    print(f"peak: {get_peak_memory_gb():.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
