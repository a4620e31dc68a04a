"""Compares `scenes` with `whisper`: training all folds, and predicting an hour of audio.

The data is the table that ASC_JAX_TEST_SCENES names, or else synthetic clips with the dimensions of
the TUT sample. The models differ, so their outputs are not compared.
"""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from asc_jax import load_model
from benchmarks import commands
from benchmarks.corpora import write_corpus
from benchmarks.harness import Row, time_functions, time_once
from benchmarks.yamnet import get_weights_path

CLIP_COUNT, CLIPS_PER_HOUR = 597, 360
MONO_OPTIONS = {"channel_count": 1, "subtype": "PCM_16"}


def measure_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table_path = os.environ.get("ASC_JAX_TEST_SCENES") or write_corpus(
            directory / "clips", [10.0] * CLIP_COUNT, **MONO_OPTIONS
        )
        flags = {"scenes": [f"--config.backbone.weights={get_weights_path()}"], "whisper": []}

        def train_config(name: str) -> None:
            path_flags = [
                f"--config.data.source={table_path}",
                f"--workdir={directory / name}",
                "--overwrite",
            ]
            commands.run_command(
                [f"--config={name}", *flags[name], *path_flags], f"{directory_name}/{name} cache"
            )

        for cache_state, target in (("an empty", 1.0), ("a filled", 5.0)):
            timing, baseline_timing = (
                time_once(functools.partial(train_config, name)) for name in flags
            )
            title = f"`scenes`, the command that trains all folds, with {cache_state} cache"
            yield Row(title, "`whisper`", timing, baseline_timing, target, "")

        hour_directory = (
            write_corpus(directory / "hour", [10.0] * CLIPS_PER_HOUR, **MONO_OPTIONS).parent
            / "audio"
        )
        predictors = {
            name: functools.partial(load_model(directory / name).predict, hour_directory)
            for name in flags
        }
        title = "`scenes`, `predict` on an hour in clips of 10 s"
        yield Row(title, "`whisper`", *time_functions(predictors, repeat_count=2).values(), 3.0, "")
