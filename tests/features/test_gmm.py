import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.mixture import GaussianMixture

from asc_jax.features import gmm
from asc_jax.systems.frames import fit_gmm

RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(8, 6))
FRAMES = (CENTRES[RNG.integers(8, size=3000)] + RNG.normal(0, 0.6, (3000, 6))).astype("f4")
MASK = np.ones(3000, bool)
INITIAL_GMM = gmm.initial_gmm(jax.random.key(0), FRAMES, MASK, components=8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_matches_scikit_learn():
    weights, means, variances = (np.asarray(array, float) for array in INITIAL_GMM)
    reference = GaussianMixture(
        8, covariance_type="diag", tol=0, reg_covar=0, max_iter=15,
        weights_init=weights, means_init=means, precisions_init=1 / variances,
    ).fit(FRAMES.astype(float))  # fmt: skip
    train_gmm_result = gmm.train_gmm(INITIAL_GMM, FRAMES, iterations=15)
    fit_gmm_result = fit_gmm(
        jax.random.key(0), FRAMES, MASK, component_count=8, iteration_count=15, variance_floor=1e-3
    )
    for actual in (train_gmm_result, fit_gmm_result):
        np.testing.assert_allclose(actual.weights, reference.weights_, atol=1e-4)
        np.testing.assert_allclose(actual.means, reference.means_, atol=1e-3)
        np.testing.assert_allclose(actual.variances, reference.covariances_, atol=1e-3)
    np.testing.assert_allclose(
        gmm.log_likelihood(train_gmm_result, FRAMES), reference.score_samples(FRAMES), atol=1e-3
    )


@given(st.integers(0, 1000))
def test_statistics_of_disjoint_masks_sum_to_moments(seed):
    mask = np.random.default_rng(seed).random(3000) < 0.3
    masked_sums, complement_sums = (
        jax.jit(gmm.statistics)(INITIAL_GMM, FRAMES, frame_mask) for frame_mask in (mask, ~mask)
    )
    assert float(masked_sums.counts.sum()) == pytest.approx(mask.sum(), rel=1e-5)
    np.testing.assert_allclose(
        masked_sums.first_order.sum(axis=0), FRAMES[mask].sum(axis=0), atol=1e-2
    )
    np.testing.assert_allclose(
        (masked_sums.second_order + complement_sums.second_order).sum(0),
        (FRAMES**2).sum(0),
        rtol=1e-4,
    )


def test_update_replaces_empty_component_by_splitting_largest():
    counts = np.array([30.0, 0.0, 70.0])
    means = np.array([[-1.0], [9.0], [2.0]])
    sums = gmm.Statistics(counts, counts[:, None] * means, counts[:, None] * (means**2 + 4))
    model = gmm.update(jax.device_put(sums))
    np.testing.assert_allclose(model.weights, [0.3, 0.35, 0.35], rtol=1e-5)
    np.testing.assert_allclose(model.means[:, 0], [-1, 2.4, 1.6], rtol=1e-5)


def test_train_gmm_applies_variance_floor_to_identical_frames():
    frames = np.where(np.arange(3000)[:, None] < 1500, 5, FRAMES)
    model = gmm.train_gmm(INITIAL_GMM, frames, variance_floor=0.01)
    np.testing.assert_allclose(model.variances.min(axis=0), 0.01 * frames.var(axis=0), rtol=1e-3)
