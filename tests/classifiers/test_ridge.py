import numpy as np
import pytest
from sklearn.linear_model import Ridge

from asc_jax.classifiers import ridge

COLUMNS = [slice(0, 3), slice(3, 20)]


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    vectors, targets = rng.normal(0, 0.2, (60, 20)).astype("f"), rng.normal(1, 1, (60, 3))
    return ridge.RegressionData(vectors, targets.astype("f"), rng.integers(-1, 3, 60))


def make_streaming_solver(rows, rank=20):
    basis, sums = ridge.fit_pca_basis(rows.vectors, COLUMNS, rank), {}
    for row_slice in (slice(25), slice(25, None)):
        ridge.accumulate_normal_equations(sums, basis.project_rows(rows.select_rows(row_slice)))
    return ridge.StreamingSolver(basis.project_rows(rows), sums, basis)


def predict_with_scikit_learn(rows, test_vectors):
    """Fits a ridge regression whose intercept is penalised like the other weights."""
    model = Ridge(0.3, fit_intercept=False).fit(np.insert(rows.vectors, 0, 1, 1), rows.targets)
    return model.predict(np.insert(test_vectors, 0, 1, 1))


@pytest.mark.parametrize("make_solver", [ridge.ExactSolver, make_streaming_solver])
def test_solvers_match_scikit_learn_on_held_out_folds_and_all_rows(rows, make_solver):
    solver = make_solver(rows)
    held_out_scores = solver.predict_held_out(0.3)
    for fold in range(3):
        is_held_out = rows.folds == fold
        expected = predict_with_scikit_learn(
            rows.select_rows(~is_held_out), rows.vectors[is_held_out]
        )
        np.testing.assert_allclose(held_out_scores[is_held_out], expected, atol=1e-4)
    actual = ridge.compute_scores(rows.vectors, solver.fit_weights(0.3))
    np.testing.assert_allclose(actual, predict_with_scikit_learn(rows, rows.vectors), atol=1e-4)


def test_pca_basis_preserves_low_rank_layer(rows):
    mixing_matrix = np.random.default_rng(1).normal(size=(5, 17)).astype("f")
    low_rank_layer = rows.vectors[:, 3:8] @ mixing_matrix
    rows = rows._replace(vectors=np.hstack([rows.vectors[:, :3], low_rank_layer]))
    solver = make_streaming_solver(rows, rank=8)
    assert solver.rows.vectors.shape == (60, 9)
    actual = ridge.compute_scores(rows.vectors, solver.fit_weights(0.3))
    np.testing.assert_allclose(actual, predict_with_scikit_learn(rows, rows.vectors), atol=1e-3)


def test_weighted_scaler_assigns_variance_fractions_and_clips_norms(rows):
    vectors = rows.vectors * np.repeat([1e-4, 1e4], [3, 17]).astype("f")
    vectors[:, 5] = 7
    scaler = ridge.fit_weighted_scaler(vectors, zip(COLUMNS, (0.25, 0.75), strict=True))
    variances = (vectors * scaler.gain).var(axis=0)
    np.testing.assert_allclose(
        [variances[columns].sum() for columns in COLUMNS], [0.25, 0.75], rtol=1e-4
    )
    np.testing.assert_allclose(
        np.linalg.norm(ridge.apply_scaler(50 * vectors, scaler), axis=1), 1, 1e-5
    )
