"""The outputs of a run are consistent, and no fitted array depends on the test set."""

import json
import shutil

import numpy as np
import pytest
from sklearn import metrics

from asc_jax import load_model
from asc_jax.inference.model import Model
from asc_jax.storage.models import read_model
from asc_jax.storage.outcomes import OPTIMISTIC_NOTICE
from asc_jax.storage.runs import read_run
from asc_jax.systems import build_system
from tests.data import layouts
from tests.runs.harness import (
    CLASSES,
    make_config,
    make_flags,
    read_fitted_arrays,
    read_predictions,
    read_results,
    run_command,
    train_system,
)


@pytest.mark.parametrize("config_name", ["sys4", "layerwise", "baseline"])
def test_results_predictions_and_saved_model_are_consistent(
    get_trained_run, clip_table, config_name
):
    workdir = get_trained_run(config_name)
    results = read_results(workdir)
    names, labels, probabilities = read_predictions(workdir)
    true_labels = [CLASSES[int(name[len("audio/")])] for name in names]
    assert results["classes"] == list(CLASSES)
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(true_labels, labels))
    assert results["log_loss"] == pytest.approx(
        metrics.log_loss(true_labels, probabilities), abs=1e-4
    )
    assert results["accuracy"] > 0.9
    for fold, rows in ((1, slice(18)), (2, slice(18, 36))):
        prediction = load_model(workdir, fold=fold).predict(
            [clip_table.parent / name for name in names[rows]]
        )
        np.testing.assert_allclose(prediction.probabilities, probabilities[rows], atol=1e-5)


def test_run_directory_has_config_metrics_report_and_evaluation(get_trained_run, evaluation_table):
    workdir = get_trained_run("sys4")
    config = json.loads((workdir / "config.json").read_text())
    assert (config["chosen"]["1"]["components"], config["chosen"]["1"]["rank"]) == (8, 3)
    assert config["ubm"]["components"] is None
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert len(rows) == 2 * 2 * 3 * 3  # folds, phases, channels, epochs
    assert {row["member"] for row in rows} == {"left", "right", "mean"}
    assert not (workdir / "unfinished").exists()
    assert "<b>x</b>" not in (workdir / "report.html").read_text()
    scores = read_run(workdir).evaluation
    prediction = load_model(workdir).predict(
        [evaluation_table.parent / clip.name for clip in scores.clips]
    )
    np.testing.assert_allclose(prediction.probabilities, scores.probabilities, atol=1e-5)


@pytest.mark.parametrize("config_name", ["sys3", "layerwise", "baseline"])
def test_fitted_arrays_are_independent_of_the_test_set(
    config_name, clip_table, tmp_path, monkeypatch
):
    modified_table = shutil.copytree(clip_table.parent, tmp_path / "changed") / clip_table.name
    rows = [line.split(",") for line in modified_table.read_text().splitlines()]
    for index, row in enumerate(rows):
        if row[2] == "1":
            row[1] = CLASSES[index // 2 % 3]
            layouts.write_clip(modified_table.parent, row[0], 1, rate_hz=8000, duration_s=1.3)
    layouts.write_rows(modified_table, rows, ",")
    for workdir, source in (("before", clip_table), ("after", modified_table)):
        monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / f"cache-{workdir}"))
        train_system(config_name, source, tmp_path / workdir, data__folds=1, fusion__rule="learned")
    original_arrays, modified_arrays = (
        read_fitted_arrays(tmp_path / workdir) for workdir in ("before", "after")
    )
    np.testing.assert_equal(original_arrays, modified_arrays)
    assert read_predictions(tmp_path / "before")[1] != read_predictions(tmp_path / "after")[1]


def test_fold_result_depends_on_the_seed_and_not_on_other_folds(
    get_trained_run, clip_table, tmp_path, monkeypatch
):
    all_probabilities = read_predictions(get_trained_run("sys4"))[2]
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    train_system("sys4", clip_table, tmp_path / "same", data__folds=2)
    train_system("sys4", clip_table, tmp_path / "other", data__folds=2, seed=1)
    np.testing.assert_array_equal(read_predictions(tmp_path / "same")[2], all_probabilities[18:])
    assert np.abs(read_predictions(tmp_path / "other")[2] - all_probabilities[18:]).max() > 1e-3


@pytest.mark.parametrize("is_warm", [True, False])
def test_refit_keeps_the_encoders_only_if_it_is_warm(is_warm, clip_table, tmp_path):
    def train_fold(name, **overrides):
        train_system("sys4", clip_table, tmp_path / name, data__folds=1, **overrides)
        arrays = read_model(tmp_path / name).folds[1].arrays
        return arrays["encoders"]["mean"]["matrix"], arrays["network"]["params"]["output"]["kernel"]

    first_matrix, first_kernel = train_fold("first", protocol__refit=False)
    matrix, kernel = train_fold("refit", train__warm_refit=is_warm)
    assert np.array_equal(matrix, first_matrix) == is_warm
    assert not np.array_equal(kernel, first_kernel)


def test_validation_set_has_complete_groups_disjoint_from_the_test_set(get_trained_run):
    for fold in read_run(get_trained_run("sys4")).folds:
        validation_groups, test_groups = (
            {clip.group for clip in scores.clips} for scores in (fold.tuning, fold.test)
        )
        assert len(fold.tuning.clips) == 2 * len(validation_groups) > 0
        assert not validation_groups & test_groups


def test_paper_protocol_outputs_contain_the_optimistic_notice(clip_table, tmp_path, capsys):
    arguments = make_flags("sys4", clip_table, protocol__tune_on="test", data__folds=1)
    assert run_command(*arguments, "--workdir", tmp_path, report=True) == 0
    (fold,) = read_run(tmp_path).folds
    assert fold.tuning.clips == fold.test.clips
    assert OPTIMISTIC_NOTICE in capsys.readouterr().out
    for name in ("results.json", "report.html", "model/model.json"):
        assert OPTIMISTIC_NOTICE in (tmp_path / name).read_text()


def test_single_model_trains_on_all_clips(get_trained_run, clip_table, tmp_path):
    train_system("baseline", clip_table, tmp_path, protocol__single_model=True)
    (fold_model,) = load_model(tmp_path).ensemble.saved_model.folds.values()
    assert len(fold_model.trained_on) == 36
    np.testing.assert_equal(
        read_predictions(tmp_path), read_predictions(get_trained_run("baseline"))
    )


def test_class_absent_from_training_has_zero_probability(clip_table, tmp_path):
    modified_table = shutil.copytree(clip_table.parent, tmp_path / "clips") / clip_table.name
    modified_table.write_text(modified_table.read_text().replace("=1+1,2,", "=1+1,1,"))
    train_system("sys3", modified_table, tmp_path / "run", data__folds=1)
    assert not read_predictions(tmp_path / "run")[2][:, 1].any()


@pytest.mark.parametrize("inputs, input_count", [("mel", 450), ("ivector", 3)])
def test_network_trains_on_a_single_input_type(clip_table, tmp_path, inputs, input_count):
    train_system(
        "sys1", clip_table, tmp_path, data__folds=1, network__inputs=inputs, protocol__refit=False
    )
    assert len(read_run(tmp_path).folds[0].details["input_influence"]["left"]) == input_count


def test_calibration_fits_the_validation_set_and_preserves_labels(get_trained_run, clip_table):
    fold, saved_model = (
        read_run(get_trained_run("sys4")).folds[0],
        read_model(get_trained_run("sys4")),
    )
    true_labels = [CLASSES.index(clip.label) for clip in fold.tuning.clips]
    # Platt's target probability for n correctly classified clips.
    assert (fold.tuning.members.argmax(axis=-1) == true_labels).all()
    confidence = fold.tuning.members.max(axis=-1).mean(axis=-1)
    np.testing.assert_allclose(confidence, 1 - 1 / (len(true_labels) + 2), atol=0.06)
    uncalibrated_model = Model(
        saved_model._replace(folds={1: saved_model.folds[1]._replace(temperatures=None)})
    )
    probabilities = uncalibrated_model.predict(
        [clip_table.parent / clip.name for clip in fold.test.clips]
    ).probabilities
    assert probabilities.argmax(axis=1).tolist() == fold.test.predicted.tolist()
    assert np.abs(probabilities - fold.test.probabilities).max() > 0.02


@pytest.mark.parametrize(
    "overrides, is_level_dependent",
    [({}, False), ({"keep_level": True}, True), ({"protocol__tune_on": "test"}, True)],
)
def test_features_are_gain_invariant_unless_the_level_is_preserved(overrides, is_level_dependent):
    system = build_system(make_config("layerwise", "", layerwise__segment_s=0.2, **overrides))
    waveform = layouts.generate_tone(1, 0) / 30
    low_gain_features, high_gain_features = (
        system.extract([gain * waveform])["pooled"] for gain in (0.3, 5.6)
    )
    assert (
        np.allclose(
            low_gain_features, high_gain_features, atol=1e-4 * np.abs(high_gain_features).max()
        )
        != is_level_dependent
    )


def test_paper_protocol_reports_sum_fusion_instead_of_learned_weights(clip_table, tmp_path):
    overrides = {"protocol__tune_on": "test", "fusion__rule": "learned", "data__folds": 1}
    results = train_system("layerwise", clip_table, tmp_path, report=True, **overrides)
    assert results["fusion_rule"] == "sum"
    assert "learned weights" not in (tmp_path / "report.html").read_text()
