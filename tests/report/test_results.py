import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss

from asc_jax.analysis.results import compute_results
from tests.report.simulated import make_run


def get_labels(scores, run):
    return np.array([run.classes.index(clip.label) for clip in scores.clips])


def test_compute_results_matches_scikit_learn_averaged_over_folds():
    small_run, large_run = make_run(clip_count=14, margin=1), make_run(clip_count=40, margin=1)
    run = small_run._replace(folds=(small_run.folds[0], large_run.folds[1]))
    results = json.loads(json.dumps(compute_results(run), allow_nan=False))

    def compute_expected_metrics(scores):
        labels = get_labels(scores, run)
        return {
            "accuracy": accuracy_score(labels, scores.predicted),
            "macro_accuracy": balanced_accuracy_score(labels, scores.predicted),
            "log_loss": log_loss(labels, scores.probabilities),
        }

    for key in ("accuracy", "macro_accuracy", "log_loss"):
        expected = [compute_expected_metrics(fold.test)[key] for fold in run.folds]
        assert [fold[key] for fold in results["folds"]] == pytest.approx(expected)
        assert results[key] == pytest.approx(np.mean(expected))
    expected = [compute_expected_metrics(fold.tuning)["accuracy"] for fold in run.folds]
    assert results["tuning_accuracy"] == pytest.approx(np.mean(expected))
    assert results["fusion_rules"]["sum"] == results["accuracy"]
    assert results["mel_to_ivector_ratio"] == pytest.approx(0.8)
    assert results["accuracy_interval"][0] < results["accuracy"] < results["accuracy_interval"][1]


def test_compute_results_averages_member_over_folds_that_contain_it():
    stereo_run, mono_run = make_run(margin=1), make_run(members=("mean",), margin=1)
    run = stereo_run._replace(folds=(stereo_run.folds[0], mono_run.folds[1]))
    stereo_accuracies, (mono_accuracy,) = (
        (fold.test.members.argmax(axis=-1) == get_labels(fold.test, run)).mean(axis=-1)
        for fold in run.folds
    )
    expected = dict(zip(("left", "right", "mean"), stereo_accuracies, strict=True))
    expected["mean"] = (expected["mean"] + mono_accuracy) / 2
    assert compute_results(run)["members"] == pytest.approx(expected)


def test_compute_results_reports_device_and_evaluation_accuracies():
    run = make_run(fold_count=1, margin=1, evaluation="labelled")
    results, (fold,) = compute_results(run), run.folds
    is_correct = fold.test.predicted == get_labels(fold.test, run)
    assert results["devices"]["b"]["accuracy"] == is_correct[1::3].mean()
    labels, evaluation = get_labels(run.evaluation, run), results["evaluation"]
    assert evaluation["accuracy"] == np.mean(run.evaluation.predicted == labels)
    assert evaluation["folds"][0]["accuracy"] == np.mean(fold.evaluation.predicted == labels)


@pytest.mark.parametrize("fold_count", [0, 2])
def test_compute_results_reports_only_counts_for_unlabelled_clips(fold_count):
    results = compute_results(make_run(fold_count=fold_count, evaluation="unlabelled"))
    json.dumps(results, allow_nan=False)
    assert (results["accuracy"] is None) == (fold_count == 0)
    assert results["evaluation"]["accuracy"] is None
    assert sum(results["evaluation"]["predicted"].values()) == results["evaluation"]["clips"] == 24
