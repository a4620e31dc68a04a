"""A model that uses the absolute level warns about audio at a different level."""

import numpy as np
import pytest
import soundfile

from asc_jax import load_model
from asc_jax.inference.input_checks import (
    COUNT_COLUMN,
    MEAN_COLUMN,
    InputMonitor,
    LevelShiftDetector,
    merge_level_summaries,
)
from asc_jax.inference.model import Model
from asc_jax.inference.predictions import ClipPrediction
from asc_jax.storage.models import read_model
from tests.data import layouts
from tests.runs.harness import run_command, train_system

CLIPS = [layouts.generate_tone(seed % 3, seed) for seed in range(6)]
TONE_DB = 10 * np.log10(0.3**2 / 2)


@pytest.fixture(scope="module")
def level_run(clip_table, evaluation_table, tmp_path_factory):
    """A `baseline` run with `keep_level=True`."""
    workdir = tmp_path_factory.mktemp("keep_level")
    train_system(
        "baseline", clip_table, workdir, keep_level=True, data__evaluation=evaluation_table
    )
    return workdir


def collect_warnings(model, gain_db):
    return model.predict([clip * 10 ** (gain_db / 20) for clip in CLIPS], rate_hz=16000).warnings


def test_level_ignores_dc_offset_and_zero_padding():
    monitor = InputMonitor()
    monitor.add_block(CLIPS[0] + np.float32(0.2), 16000)
    monitor.add_block(np.zeros((50_000, 1), np.float32), 16000)
    assert monitor.compute_level_db() == pytest.approx(TONE_DB, abs=0.05)


@pytest.mark.parametrize("is_fused", [False, True])
def test_gain_mismatch_warns_per_clip_and_in_summary(
    get_trained_run, level_run, tmp_path, is_fused
):
    run = tmp_path if is_fused else level_run
    if is_fused:
        run_command("fuse", get_trained_run("layerwise"), level_run, "--workdir", run)
    model = load_model(run)
    np.testing.assert_allclose(model.predictor.level_summary[:, MEAN_COLUMN], TONE_DB, atol=0.1)
    assert collect_warnings(model, 3) == []
    for gain_db, direction in ((15, "louder"), (-15, "quieter")):
        *clip_warnings, summary_warning = collect_warnings(model, gain_db)
        assert len(clip_warnings) == len(CLIPS)
        assert all(f"far {direction}" in warning for warning in clip_warnings)
        assert f"on average 15 dB {direction}" in summary_warning


def test_no_warning_without_stored_levels_or_with_level_normalisation(get_trained_run, level_run):
    saved_model = read_model(level_run)
    legacy_model = saved_model._replace(
        folds={number: fold._replace(levels=None) for number, fold in saved_model.folds.items()}
    )
    assert (
        collect_warnings(Model(legacy_model), 15)
        == collect_warnings(load_model(get_trained_run("layerwise")), 15)
        == []
    )


@pytest.mark.parametrize("flags", [[], ["--window_s=0.5"]])
def test_predict_command_prints_level_warnings(level_run, tmp_path, capsys, flags):
    soundfile.write(tmp_path / "quiet.wav", np.concatenate(CLIPS) / 10, 16000)
    assert run_command("predict", "--model", level_run, tmp_path, *flags) == 0
    stderr = capsys.readouterr().err
    assert stderr.count("-33 dBFS, far quieter") == 1
    assert stderr.count("on average 20 dB quieter") == len(flags)


@pytest.mark.parametrize(("class_count", "expects_warning"), [(1, False), (9, True)])
def test_level_shift_warning_requires_several_classes(class_count, expects_warning):
    detector = LevelShiftDetector(np.tile([30, -60, -45, -30, 7**2], (9, 1)))
    for index in range(90):
        detector.add_prediction(
            ClipPrediction("", probabilities=np.eye(9)[index % class_count], level_db=-35)
        )
    assert bool(detector.get_warning()) == expects_warning


def test_merged_levels_ignore_folds_that_lack_the_class():
    fold_levels = np.array([[4, -50, -40, -30, 9], [0, 0, 0, 0, 0]], np.float32)
    merged_levels = merge_level_summaries([fold_levels, None, 0 * fold_levels])
    assert merged_levels[0].tolist() == fold_levels[0].tolist()
    assert not merged_levels[1, COUNT_COLUMN]
