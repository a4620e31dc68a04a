import csv

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.analysis.review import count_probable_errors, rank_labels
from asc_jax.report.review import write_review_tables
from asc_jax.storage.outcomes import ScoredClip, Scores
from asc_jax.storage.tables import unescape_formula
from tests.report.simulated import SPECIAL_LABELS, make_run

CLASSES = tuple("abcdefghij")


def make_scores(labels, probabilities, groups=None, classes=CLASSES, **clip_fields):
    groups = range(len(labels)) if groups is None else groups
    clips = tuple(
        ScoredClip(f"={row}", classes[label], f"g{group}", f"digest{row}", **clip_fields)
        for row, (label, group) in enumerate(zip(labels, groups, strict=True))
    )
    probabilities = np.array(probabilities, np.float32)
    return Scores(clips, probabilities[None], probabilities, probabilities.argmax(axis=-1))


def rank_clip_indices(scores, classes=CLASSES):
    return [int(review.clip.name[1:]) for review in rank_labels([scores], classes)]


def simulate_probabilities(rng, true_labels, groups):
    """Returns probabilities with about 70% accuracy and errors that are correlated by group."""
    shape = len(true_labels), 10
    logits = rng.normal(size=shape) + rng.normal(size=shape)[groups]
    weights = np.exp(1.5 * (logits + 3 * np.eye(10)[true_labels]))
    return weights / weights.sum(axis=1, keepdims=True)


@given(st.integers(0, 2**16), st.integers(1, 30))
def test_rank_labels_sorts_singleton_groups_by_label_probability(seed, clip_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=clip_count)
    probabilities = rng.dirichlet(np.ones(10), clip_count)
    expected = 1 - np.sort(probabilities[np.arange(clip_count), labels])
    reviews = rank_labels([make_scores(labels, probabilities)], CLASSES)
    assert [review.error_probability for review in reviews] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("has_single_class_groups", "has_group_level_noise", "min_recall_gain"),
    [(True, False, 0.05), (True, True, 0), (False, False, -0.02)],
)
def test_rank_labels_recall_matches_or_exceeds_probability_baseline(
    has_single_class_groups, has_group_level_noise, min_recall_gain
):
    rng = np.random.default_rng(0)
    groups = np.arange(4000) // 4
    true_labels = groups % 10 if has_single_class_groups else rng.integers(10, size=4000)
    noise_indices = groups if has_group_level_noise else np.arange(4000)
    is_mislabelled = (rng.random(4000) < 0.05)[noise_indices]
    labels = (true_labels + is_mislabelled * rng.integers(1, 10, size=4000)[noise_indices]) % 10
    probabilities = simulate_probabilities(rng, true_labels, groups)
    baseline_ranking = np.argsort(probabilities[np.arange(4000), labels])
    ranking = rank_clip_indices(make_scores(labels, probabilities, groups))
    recall, baseline_recall = (
        is_mislabelled[indices[:400]].sum() / is_mislabelled.sum()
        for indices in (ranking, baseline_ranking)
    )
    assert recall >= max(0.7, baseline_recall + min_recall_gain)


def test_rank_labels_averages_clip_over_folds():
    folds = [make_scores([0, 1], rows) for rows in ([[0.9, 0.1], [0.4, 0.6]], [[0.1, 0.9]] * 2)]
    reviews = rank_labels(folds, "ab")
    label_pairs = [(review.clip.label, review.suggested_label) for review in reviews]
    assert label_pairs == [("a", "b"), ("b", "a")]
    assert [review.label_probability for review in reviews] == pytest.approx([0.5, 0.75])


def test_rank_labels_ranks_class_absent_from_training_last():
    scores = make_scores([2, 0, 1], [[0.5, 0.5, 0], [1, 0, 0], [1, 0, 0]])
    assert rank_clip_indices(scores, classes="abc") == [2, 1, 0]
    assert rank_labels([scores], "abc")[-1].error_probability is None


def test_write_review_tables_escapes_spreadsheet_formulas(tmp_path):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(6), 6)
    scores = make_scores(
        range(6), probabilities, classes=SPECIAL_LABELS, end_s=2.5, origin="@a\tb, line 2"
    )
    run = make_run(classes=SPECIAL_LABELS, fold_count=1)
    run = run._replace(folds=(run.folds[0]._replace(test=scores),))
    write_review_tables(run, tmp_path, tmp_path)
    with (tmp_path / "review.tsv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream, dialect="excel-tab"))
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    actual = [(unescape_formula(row["filename"]), unescape_formula(row["label"])) for row in rows]
    ranking = np.argsort(probabilities.diagonal())
    assert actual == [(f"={index}", SPECIAL_LABELS[index]) for index in ranking]
    assert {(row["start_s"], row["end_s"]) for row in rows} == {("", "2.5")}


@pytest.mark.parametrize("class_count", [2, 15, 200])
def test_only_a_label_far_below_chance_counts_as_a_probable_error(class_count):
    classes = tuple(map(str, range(class_count)))
    label_probabilities = np.array([1, 0.1, 0.03, 0.003, 1e-5])[:, None] / class_count
    probabilities = np.where(
        np.arange(class_count), (1 - label_probabilities) / (class_count - 1), label_probabilities
    )
    reviews = rank_labels([make_scores([0] * 5, probabilities, classes=classes)], classes)
    assert count_probable_errors(reviews, class_count) == 2
