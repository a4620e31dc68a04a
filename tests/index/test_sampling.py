"""A run's scores must not depend on the test clips that `search` or `suggest` chose."""

import numpy as np
import pytest

from asc_jax.analysis.choice import choose
from asc_jax.analysis.comparison import compare_conditions, compare_runs
from asc_jax.analysis.results import compute_results
from tests.report.simulated import make_run


def mark_clips(scores, samplings):
    clips = tuple(
        clip._replace(columns=(("Sampling", samplings[index % len(samplings)]),))
        for index, clip in enumerate(scores.clips)
    )
    return scores._replace(clips=clips)


def make_marked_run(*fold_samplings, **options):
    run = make_run(margin=1, **options)
    pairs = zip(run.folds, fold_samplings, strict=True)
    return run._replace(folds=tuple(f._replace(test=mark_clips(f.test, s)) for f, s in pairs))


def compute_accuracy(scores, classes, stride):
    pairs = list(zip(scores.clips, scores.predicted, strict=True))[::stride]
    return np.mean([clip.label == classes[index] for clip, index in pairs])


def test_scores_use_only_the_random_clips():
    samplings = "random", "uncertain", "Representative", "search"
    runs = {name: make_marked_run(samplings, samplings, name=name) for name in ("a", "b")}
    run = runs["a"]
    expected = np.mean([compute_accuracy(fold.test, run.classes, 4) for fold in run.folds])
    assert expected != pytest.approx(compute_results(make_run(margin=1))["accuracy"])
    results, comparison = compute_results(run), compare_runs(runs)
    robustness = compare_conditions(run, {("none", "none"): [fold.test for fold in run.folds]})
    records = results, comparison["systems"][0], choose(runs)["scored"], *robustness["conditions"]
    assert [record["accuracy"] for record in records] == pytest.approx([expected] * 4)
    for record in (results, comparison, robustness):
        assert record["clips"] == 12
        assert sum("12 of the 48 test clips" in notice for notice in record["notices"]) == 1


def test_fold_without_random_clips_is_omitted():
    run = make_marked_run(["uncertain"], ["random", "uncertain"])
    results = compute_results(run)
    assert [fold["fold"] for fold in results["folds"]] == [2]
    assert results["accuracy"] == pytest.approx(compute_accuracy(run.folds[1].test, run.classes, 2))


def test_accuracy_without_random_clips_is_marked_as_biased():
    results = compute_results(make_marked_run(["search"], ["uncertain"]))
    assert results["clips"] == 48 and "this accuracy is biased" in results["notices"][-1]


def test_evaluation_set_is_restricted_to_random_clips():
    run, samplings = make_run(margin=1, evaluation="labelled"), ("random", "search", "search")
    folds = tuple(f._replace(evaluation=mark_clips(f.evaluation, samplings)) for f in run.folds)
    run = run._replace(folds=folds, evaluation=mark_clips(run.evaluation, samplings))
    results = compute_results(run)
    assert results["clips"] == 48
    assert results["evaluation"]["clips"] == results["evaluation"]["folds"][0]["clips"] == 8
    expected = compute_accuracy(run.evaluation, run.classes, 3)
    assert results["evaluation"]["accuracy"] == pytest.approx(expected)


def test_unknown_sampling_column_values_are_ignored():
    results = compute_results(make_marked_run(["transect", "point"], ["point"]))
    reference = compute_results(make_run(margin=1))
    assert (results["accuracy"], results["notices"]) == (
        reference["accuracy"],
        reference["notices"],
    )
