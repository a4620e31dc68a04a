import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from asc_jax.analysis.intervals import build_design, estimate_accuracy, estimate_difference
from benchmarks.interval_coverage import measure_coverage


@pytest.mark.parametrize(
    ("group_sizes", "accuracies", "options"),
    [
        ([2] * 200, (0.8, 0.75), {}),
        ([20] * 60, (0.8, 0.75), {"clustering": 0.9}),
        ([1, 3, 8, 30] * 15, (0.8, 0.8), {}),
        ([2] * 200, (0.95, 0.92), {}),
        ([10] * 60, (0.8, 0.75), {"seed_count": 3, "seed_std": 0.1}),
    ],
)
def test_intervals_have_nominal_coverage(group_sizes, accuracies, options):
    coverage = measure_coverage(group_sizes, accuracies, **options)
    np.testing.assert_allclose(coverage, 0.95, atol=0.025)


@pytest.mark.parametrize(
    ("group_sizes", "accuracies"), [([20] * 5, (0.8, 0.75)), ([2] * 200, (0.99, 0.98))]
)
def test_intervals_maintain_coverage_with_few_groups_or_errors(group_sizes, accuracies):
    assert measure_coverage(group_sizes, accuracies).min() > 0.93


def test_estimate_accuracy_matches_wilson_interval_for_independent_clips():
    estimate = estimate_accuracy(np.arange(1620) < 1144, build_design(np.arange(1620)))
    expected = stats.binomtest(1144, 1620).proportion_ci(method="wilson")
    np.testing.assert_allclose(estimate.interval, expected, atol=1e-4)


def test_estimate_difference_matches_paired_t_interval_for_independent_clips():
    first_values, second_values = np.random.default_rng(0).uniform(size=(2, 30))
    estimate = estimate_difference(first_values, second_values, build_design(np.arange(30)))
    expected = stats.ttest_rel(first_values, second_values).confidence_interval()
    np.testing.assert_allclose(estimate.interval, expected)


def test_estimate_accuracy_matches_cluster_bootstrap_for_many_groups():
    rng = np.random.default_rng(0)
    is_correct = rng.random((300, 10)) < rng.beta(2, 1, (300, 1))
    estimate = estimate_accuracy(is_correct.ravel(), build_design(np.repeat(np.arange(300), 10)))
    bootstrap_means = rng.choice(is_correct.mean(axis=1), (4000, 300)).mean(axis=1)
    expected = np.quantile(bootstrap_means, [0.025, 0.975])
    np.testing.assert_allclose(estimate.interval, expected, atol=0.003)


def test_build_design_weights_folds_equally():
    design = build_design(np.arange(4), np.array([1, 2, 2, 2]))
    assert estimate_accuracy(np.array([True, False, False, False]), design).mean == 0.5


def test_estimates_have_no_interval_for_single_group():
    is_correct, design = np.array([True, False]), build_design(np.zeros(2))
    assert estimate_accuracy(is_correct, design) == (0.5, None)
    assert estimate_difference(is_correct, ~is_correct, design) == (0, None)


@given(st.lists(st.booleans(), min_size=2, max_size=30), st.integers(1, 6))
def test_estimate_accuracy_is_not_narrowed_by_duplicates_within_groups(is_correct, repeat_count):
    groups = np.arange(len(is_correct))
    estimate = estimate_accuracy(np.array(is_correct), build_design(groups))
    estimate_with_duplicates = estimate_accuracy(
        np.repeat(is_correct, repeat_count), build_design(groups.repeat(repeat_count))
    )
    lower, upper = estimate.interval
    assert 0 <= lower <= estimate.mean <= upper <= 1
    assert np.ptp(estimate_with_duplicates.interval) >= upper - lower - 1e-9 > 0


def test_estimate_difference_has_positive_width_for_identical_predictions():
    is_correct = np.arange(50) < 40
    lower, upper = estimate_difference(is_correct, is_correct, build_design(np.arange(50))).interval
    assert lower < 0 < upper
