"""Small configs, a synthetic dataset, and helpers that run commands and read their outputs."""

import contextlib
import csv
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np

from asc_jax import experiment, settings
from asc_jax.cli.main import main
from asc_jax.experiment import outputs
from asc_jax.inference import model_complexity
from asc_jax.models import register_network
from asc_jax.storage.models import read_model
from asc_jax.storage.tables import unescape_formula
from asc_jax.systems.registry import find_unused_keys
from tests.data import layouts

ROOT = Path(__file__).parents[2]
LAUNCH_SCRIPT = str(ROOT / "launch.py")
_TRAINING_SCRIPT = f"""
import sys
sys.path.append({str(ROOT)!r})
from asc_jax.cli.main import run
from tests.runs import harness
with harness.skip_reporting():
    run()
"""
CLASSES = ("$x_$ <b>x</b>", "=1+1", "cafe/restaurant")
_DUAL_INPUT_OVERRIDES = {
    "network.width": 16, "network.layers": 2, "network.blocks": 2,
    "train.epochs": 3, "train.min_steps": 16,
    "train.batch_size": 32, "ubm.iterations": 3, "ivector.iterations": 2, "ivector.rank": 3,
}  # fmt: skip
# Tests that keep these sizes share their compiled programs.
_SMALL_OVERRIDES = {
    **dict.fromkeys(["sys1", "sys2", "sys3", "sys4"], _DUAL_INPUT_OVERRIDES),
    "baseline": {"gmm.components": 2, "gmm.iterations": 3},
    "layerwise": {
        "backbone.weights": "random", "layerwise.layers": "pool1,conv3", "svm.degrees": "3",
    },
    "mobile": {
        "network.name": "tiny", "features.bands": 16, "augment.mask_bands": 2,
        "train.optimiser": "adamw", "train.learning_rate": 0.05,
        "train.epochs": 3, "train.min_steps": 10, "train.batch_size": 8,
    },
}  # fmt: skip


class TinyNetwork(nn.Module):
    """A minimal network with dropout and batch statistics, which compiles quickly."""

    classes: int

    @nn.compact
    def __call__(self, log_mel, training):
        x = nn.BatchNorm(not training, momentum=0.8)(log_mel.mean(axis=1))
        x = nn.Dropout(0.1, deterministic=not training)(x)
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros)(x)


register_network("tiny", TinyNetwork)


def make_overrides(config_name, source, **overrides):
    """Returns the small defaults that remain in use, plus `overrides`, where `__` means a dot."""
    defaults = _SMALL_OVERRIDES.get(config_name, {})
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    texts = {
        key: str(value) for key, value in (defaults | {"data.source": source} | overrides).items()
    }
    config = settings.load_config(config_name)
    valid_texts = {key: texts[key] for key in settings.list_keys(config) if key in texts}
    unused_keys = find_unused_keys(settings.apply_overrides(config, valid_texts), defaults)
    return {key: text for key, text in texts.items() if key not in unused_keys}


def make_flags(config_name, source, **overrides):
    texts = make_overrides(config_name, source, **overrides)
    return [f"--config={config_name}", *(f"--config.{key}={text}" for key, text in texts.items())]


@contextlib.contextmanager
def skip_reporting():
    """Disables the HTML report, the MAC count and the model timing at the end of a run."""
    with (
        mock.patch.object(outputs, "write_report"),
        mock.patch.object(outputs, "time_model", return_value=None),
        mock.patch.object(model_complexity, "count_macs", return_value=0),
    ):
        yield


def make_config(config_name, source, **overrides):
    texts = make_overrides(config_name, source, **overrides)
    return settings.apply_overrides(settings.load_config(config_name), texts)


def train_system(config_name, source, workdir, *, job=None, report=False, **overrides):
    """Trains a small config, under `skip_reporting` unless `report` is set."""
    with contextlib.nullcontext() if report else skip_reporting():
        return experiment.run(make_config(config_name, source, **overrides), workdir, job=job)


def run_command(*arguments, report=False):
    """Returns the exit status of an in-process command. `report` is as in `train_system`."""
    with contextlib.nullcontext() if report else skip_reporting():
        return main([str(argument) for argument in arguments])


def spawn_command(*arguments, **environment):
    """Starts `launch.py` in a new process, with additional environment variables."""
    return _spawn_python(LAUNCH_SCRIPT, *arguments, **environment)


def spawn_training(*arguments, **environment):
    """Like `spawn_command`, but under `skip_reporting` and with `TinyNetwork` registered."""
    return _spawn_python("-c", _TRAINING_SCRIPT, *arguments, **environment)


def _spawn_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def write_dataset(directory, *, prefix="", channel_count=2, clips_per_class=12):
    """Writes three classes in two folds, with two clips per group, and returns the table's path."""
    rows = [("filename", "label", "fold", "group")]
    for class_index, label in enumerate(CLASSES):
        for index in range(clips_per_class):
            name = f"audio/{prefix}{class_index}-{index}.wav"
            layouts.write_clip(directory, name, class_index, channel_count=channel_count)
            rows.append((name, label, 1 + index // 2 % 2, f"{prefix}{class_index}-{index // 2}"))
    return layouts.write_rows(directory / "clips.csv", rows, ",")


def parse_table(text):
    """Returns the header and the rows of a tab-separated table."""
    header, *rows = csv.reader(text.splitlines(), delimiter="\t")
    return list(map(unescape_formula, header)), [list(map(unescape_formula, row)) for row in rows]


def read_predictions(workdir):
    """Returns the file names, predicted labels and probabilities in a run's `predictions.tsv`."""
    _, rows = parse_table((workdir / "predictions.tsv").read_text())
    names, labels, *columns = zip(*rows, strict=True)
    return list(names), list(labels), np.array(columns, float).T


def read_fitted_arrays(workdir):
    return jax.tree.leaves(read_model(workdir).folds)


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())


def replace_in_file(path, old_text, new_text):
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def inject_write_error(monkeypatch, path_fragment, occurrence, error):
    """Raises `error` within the `occurrence`-th `.npz` write whose path has `path_fragment`."""
    matched_paths, open_member = set(), zipfile.ZipFile.open

    def open_or_raise(archive, name, mode="r", *arguments, **options):
        if mode == "w" and path_fragment in archive.filename:
            matched_paths.add(archive.filename)
            if len(matched_paths) >= occurrence and archive.namelist():
                raise error
        return open_member(archive, name, mode, *arguments, **options)

    monkeypatch.setattr(zipfile.ZipFile, "open", open_or_raise)
