import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn import calibration, metrics as sklearn_metrics

from asc_jax import metrics


def make_probabilities_and_labels(seed, clip_count, class_count):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(class_count), clip_count)
    return probabilities, rng.integers(class_count, size=clip_count)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 999), st.integers(2, 80), st.integers(2, 50))
def test_metrics_match_scikit_learn(seed, clip_count, class_count):
    probabilities, labels = make_probabilities_and_labels(seed, clip_count, class_count)
    probabilities[0] = np.eye(class_count)[labels[0] - 1]  # The true class has probability 0.
    predictions, classes = probabilities.argmax(axis=-1), np.arange(class_count)
    confusion = metrics.confusion_matrix(
        labels=labels, predictions=predictions, class_count=class_count
    )
    assert (
        sklearn_metrics.confusion_matrix(labels, predictions, labels=classes) == confusion
    ).all()
    precision, recall, f_measure, _ = sklearn_metrics.precision_recall_fscore_support(
        labels, predictions, labels=classes, average=None
    )
    np.testing.assert_allclose(metrics.compute_precision(confusion), precision)
    np.testing.assert_allclose(metrics.compute_recall(confusion), recall)
    np.testing.assert_allclose(metrics.compute_f_measure(confusion), f_measure)
    expected_accuracy = sklearn_metrics.accuracy_score(labels, predictions)
    assert metrics.accuracy(predictions, labels) == expected_accuracy
    assert metrics.compute_macro_accuracy(confusion) == pytest.approx(
        sklearn_metrics.balanced_accuracy_score(labels, predictions)
    )
    assert metrics.compute_log_loss(probabilities, labels) == pytest.approx(
        sklearn_metrics.log_loss(labels, probabilities, labels=classes)
    )


def test_reliability_matches_scikit_learn():
    probabilities, labels = make_probabilities_and_labels(0, 500, 4)
    bins = metrics.reliability(probabilities, labels)
    is_correct = probabilities.argmax(axis=-1) == labels
    expected = calibration.calibration_curve(
        is_correct, probabilities.max(axis=-1), n_bins=10, strategy="uniform"
    )
    has_clips = bins.clips > 0
    actual = [bins.accuracy[has_clips], bins.confidence[has_clips]]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_calibration_error_matches_closed_form():
    probabilities = np.array([[1.0, 0.0], [0.75, 0.25], [0.75, 0.25]])
    bins = metrics.reliability(probabilities, np.array([0, 0, 1]))
    assert metrics.compute_calibration_error(bins) == pytest.approx(2 / 3 * 0.25)


def test_metrics_under_jit_and_vmap_match_numpy():
    def compute_metrics(probabilities, labels):
        confusion = metrics.confusion_matrix(
            labels=labels, predictions=probabilities.argmax(axis=-1), class_count=3
        )
        return (
            metrics.compute_macro_accuracy(confusion),
            metrics.compute_log_loss(probabilities, labels),
            metrics.compute_calibration_error(metrics.reliability(probabilities, labels)),
        )

    datasets = [make_probabilities_and_labels(seed, 20, 3) for seed in range(2)]
    actual = jax.jit(jax.vmap(compute_metrics))(*map(np.stack, zip(*datasets, strict=True)))
    expected = [compute_metrics(*dataset) for dataset in datasets]
    np.testing.assert_allclose(np.transpose(actual), expected, rtol=1e-5)


def test_metrics_accept_lists():
    probabilities, labels, confusion = [[0.75, 0.25], [0.5, 0.5]], [0, 1], [[2, 1], [0, 3]]
    assert metrics.accuracy([0, 1, 1], [0, 1, 2]) == pytest.approx(2 / 3)
    for function, arguments in [
        (metrics.compute_recall, [confusion]),
        (metrics.compute_precision, [confusion]),
        (metrics.compute_f_measure, [confusion]),
        (metrics.compute_macro_accuracy, [confusion]),
        (metrics.compute_log_loss, [probabilities, labels]),
        (metrics.reliability, [probabilities, labels]),
    ]:
        np.testing.assert_array_equal(function(*arguments), function(*map(np.array, arguments)))
