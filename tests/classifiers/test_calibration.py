import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.special import softmax
from sklearn import preprocessing

from asc_jax.classifiers import calibration, normalise


def test_select_setting_recovers_temperature_of_informative_candidate():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2, 4000, 4)).astype(np.float32)
    labels = (scores[1] / 0.4 + rng.gumbel(size=(4000, 4))).argmax(axis=1)
    setting = calibration.select_setting([{"C": 1}, {"C": 2}], scores, labels)
    assert setting == {"C": 2, "temperature": pytest.approx(0.4, rel=0.05)}


def test_temperature_matches_platt_target_for_eight_correct_clips():
    labels = np.arange(8) % 2
    scores = np.eye(2, dtype=np.float32)[labels][None]
    temperature = calibration.select_setting([{}], scores, labels)["temperature"]
    actual = calibration.probabilities(scores, np.array([temperature]))
    np.testing.assert_allclose(actual.max(axis=-1), 0.9, atol=1e-3)


def test_select_setting_defaults_to_first_candidate_without_held_out_clips():
    setting = calibration.select_setting(
        [{"C": 1}, {"C": 2}], np.zeros((2, 0, 2), "f4"), np.zeros(0, int)
    )
    assert setting == {"C": 1, "temperature": 1}


def test_probabilities_match_softmax_without_overflow():
    scores, temperatures = np.float32([[[1, 2, 4]], [[900, 0, -900]]]), np.float32([2, 1e-3])
    expected = softmax(scores / temperatures[:, None, None], axis=-1)
    np.testing.assert_allclose(calibration.probabilities(scores, temperatures), expected, atol=1e-6)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1), st.integers(2, 5))
def test_inner_folds_preserve_groups_and_train_on_every_class(clips, fold_count):
    labels, groups = np.array(clips).T
    folds = calibration.assign_inner_folds(labels, groups, fold_count, seed=0)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(fold_count))


def test_inner_folds_are_stratified():
    labels = np.arange(48) % 3
    folds = calibration.assign_inner_folds(labels, np.arange(48) % 24, 4, seed=1)
    assert np.bincount(labels * 4 + folds).tolist() == [4] * 12


def test_sample_stratified_preserves_proportions_and_rare_strata():
    strata = np.repeat([0, 1, 2], [599, 400, 1])
    assert np.bincount(strata[calibration.sample_stratified(strata, 100)]).tolist() == [59, 40, 1]
    np.testing.assert_array_equal(calibration.sample_stratified(strata, 5000), np.arange(1000))


def test_normalise_l2_handles_extreme_and_zero_rows():
    actual = normalise.normalise_l2(np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0]]))
    np.testing.assert_allclose(actual, [[0.6, -0.8], [0.6, 0.8], [0.5**0.5] * 2], rtol=1e-6)


def test_standardisation_matches_scikit_learn_for_any_duration():
    rng = np.random.default_rng(0)
    vectors = rng.uniform(1, 2, (30, 5))
    expected = preprocessing.normalize(preprocessing.scale(preprocessing.normalize(vectors)))
    sums = np.float32(vectors * rng.uniform(1, 1000, (30, 1)))
    actual = normalise.normalise(sums, normalise.fit_scaler(sums))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
