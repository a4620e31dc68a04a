"""`check_system` accepts every built-in system, and detects each contract violation."""

import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asc_jax import UserError, experiment, load_model
from asc_jax.storage.runs import read_run
from asc_jax.systems import register_system
from asc_jax.systems.registry import SYSTEMS
from tests.runs.harness import (
    CLASSES,
    ROOT,
    make_config,
    read_predictions,
    run_command,
    skip_reporting,
)

EXAMPLE_PATH = ROOT / "examples/own_system.py"
EXAMPLE_GLOBALS = runpy.run_path(str(EXAMPLE_PATH))
BandRegression = EXAMPLE_GLOBALS["BandRegression"]
_HEAD_OVERRIDES = {"end_to_end__segment_s": 0.2, "end_to_end__fine_tune": False, "train__epochs": 2}
_AUGMENTATION_KEYS = [
    f"augment__{name}" for name in ("mixup", "freq_mixstyle", "mask_frames", "mask_bands")
]
CONFIGS_BY_SYSTEM = {
    "dual_input": ("sys3", {}),
    "layerwise": ("layerwise", {"layerwise__segment_s": 0.5}),
    "end_to_end": ("soundnet_end_to_end", {"backbone__weights": "random", **_HEAD_OVERRIDES}),
    "baseline": ("baseline", {}),
    "network": ("mobile", dict.fromkeys(_AUGMENTATION_KEYS, 1)),
    "scenes": ("scenes", {"scenes__segment_s": 1, "scenes__views": 2}),
}


@pytest.mark.parametrize("system", SYSTEMS.builtin_targets)
def test_check_system_accepts_built_in_system(system, request):
    config_name, overrides = CONFIGS_BY_SYSTEM[system]
    if system == "scenes":
        overrides["backbone__weights"] = (
            request.getfixturevalue("real_data") / "weights/yamnet.tflite"
        )
    config = make_config(config_name, "", **overrides)
    assert config.system == system
    experiment.check_system(config)


def register_example_system(system_class):
    """Registers a variant of the example system, and returns a config that selects it."""
    register_system(system_class.__name__, system_class)
    config = EXAMPLE_GLOBALS["get_config"]()
    config.update(system=system_class.__name__, epochs=4)
    return config


def test_check_system_accepts_the_example_system():
    experiment.check_system(register_example_system(BandRegression))


class LeakingSystem(BandRegression):
    def extract(self, blocks):
        features = super().extract(blocks)
        self.extracted_values = {
            *getattr(self, "extracted_values", ()),
            float(features["bands"][0]),
        }
        return features

    def fit(self, task):
        fit_result = super().fit(task)
        return fit_result._replace(
            arrays=fit_result.arrays | {"mean": np.mean(sorted(self.extracted_values))}
        )


class NonResumableSystem(BandRegression):
    fit_count = 0

    def fit(self, task):
        self.fit_count += 1
        fit_result = super().fit(task)
        return fit_result._replace(arrays=fit_result.arrays | {"fit_count": self.fit_count})


class BatchDependentSystem(BandRegression):
    def score(self, arrays, clips):
        scores = super().score(arrays, clips)
        scores = scores / scores.mean(axis=1, keepdims=True)
        return scores / scores.sum(axis=-1, keepdims=True)


class UnsavedStateSystem(BandRegression):
    gain = 0.0

    def fit(self, task):
        self.gain = 1.0
        return super().fit(task)

    def pure_score(self, arrays, features):
        return super().pure_score(arrays | {"params": self.gain * arrays["params"]}, features)


class InconsistentExtractSystem(BandRegression):
    def pure_extract(self, waveform):
        return super().pure_extract(30 * waveform[::-1] ** 2)


@pytest.mark.parametrize(
    "system_class, message",
    [
        (LeakingSystem, "the test set affects"),
        (NonResumableSystem, "resumed fit differs"),
        (BatchDependentSystem, "depends on the rest of its batch"),
        (UnsavedStateSystem, "reloaded model differs"),
        (InconsistentExtractSystem, "apply differs"),
    ],
)
def test_check_system_rejects_contract_violation(system_class, message):
    with pytest.raises(AssertionError, match=message):
        experiment.check_system(register_example_system(system_class))


def test_example_system_trains_resumes_predicts_and_reports(clip_table, tmp_path, monkeypatch):
    """Interrupts both a run that overwrites a finished run, and a new run."""
    flags = [f"--config={EXAMPLE_PATH}", f"--config.data.source={clip_table}", "--config.epochs=6"]
    assert run_command(*flags, "--workdir", tmp_path / "old", report=True) == 0
    original_files = {
        path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()
    }
    open_file = Path.open

    def open_until_fourth_row(path, mode="r", **options):
        if path.name == "metrics.jsonl" and path.exists() and mode == "a":
            with open_file(path) as rows:
                if len(rows.readlines()) == 3:
                    raise KeyboardInterrupt
        return open_file(path, mode, **options)

    for name, metrics_directory in (("old", "old/unfinished"), ("new", "new")):
        arguments = [*flags, "--workdir", tmp_path / name, "--overwrite"]
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_until_fourth_row)
            assert run_command(*arguments) == 130
        rows = list(
            map(
                json.loads,
                (tmp_path / metrics_directory / "metrics.jsonl").read_text().splitlines(),
            )
        )
        assert [(row["fold"], row["epoch"]) for row in rows] == [(1, 1), (1, 2), (1, 3)]
    assert all(path.read_bytes() == content for path, content in original_files.items())
    assert run_command(*arguments, report=True) == 0
    np.testing.assert_equal(*(read_predictions(tmp_path / name) for name in ("old", "new")))

    accumulator = EventAccumulator(str(tmp_path / "new/tensorboard/fold-2")).Reload()
    history = read_run(tmp_path / "new").folds[1].history
    losses = [row["loss"] for row in history if row["phase"] == "refit"]
    assert [event.value for event in accumulator.Scalars("loss/refit/bands")] == pytest.approx(
        losses
    )
    assert "Training curves" in (tmp_path / "new/report.html").read_text()
    model = pickle.loads(pickle.dumps(load_model(tmp_path / "new")))
    assert model.predict(clip_table.parent / "audio/2-0.wav").labels == [CLASSES[2]]


def test_task_has_augmented_copies_and_devices_for_training_clips_only(clip_table, tmp_path):
    tasks = []

    class AugmentingSystem(BandRegression):
        views = 2

        def extract_views(self, blocks, rng):
            waveform = np.concatenate(list(blocks))
            return [self.extract([gain * waveform]) | {"draw": rng.random(())} for gain in (2, 4)]

        def fit(self, task):
            tasks.append((task, list(task.training.views), list(task.training.features)))
            return super().fit(task)

    config = register_example_system(AugmentingSystem)
    rows = clip_table.read_text().replace("audio/", f"{clip_table.parent}/audio/").splitlines()
    (tmp_path / "t.csv").write_text(
        "\n".join([f"{rows[0]},device", *(f"{row},x" for row in rows[1:])])
    )
    config.data.source, config.data.folds = str(tmp_path / "t.csv"), (1,)
    with skip_reporting():
        experiment.run(config, tmp_path / "run")
    (initial_task, *_), (refit_task, augmented_copies, features) = tasks
    assert not len(initial_task.tuning.views) and refit_task.tuning is None
    assert refit_task.training.devices == ("x",) * 18
    all_copies = [features for clip_copies in augmented_copies for features in clip_copies]
    assert len({float(features["draw"]) for features in all_copies}) == 36
    for (doubled_copy, quadrupled_copy), clip_features in zip(
        augmented_copies, features, strict=True
    ):
        log_power_increases = [
            (augmented_copy["bands"] - clip_features["bands"])[:40]
            for augmented_copy in (doubled_copy, quadrupled_copy)
        ]
        np.testing.assert_allclose(log_power_increases, np.log([[4] * 40, [16] * 40]), atol=1e-3)


def test_register_system_rejects_non_subclass_and_duplicate_name():
    with pytest.raises(UserError, match="subclass"):
        register_system("custom", dict)
    with pytest.raises(UserError, match="is reserved for a built-in"):
        register_system("baseline", BandRegression)
