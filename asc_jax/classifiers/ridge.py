"""Ridge regression on concatenated layer outputs, with an exact and a streaming solver.

Both solvers predict held-out folds for hyperparameter selection, and return weights of shape
`[features + 1, targets]`, whose last row is the intercept. They use BLAS, which requires no
compilation for a new shape.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax.arrays import Array, get_namespace, matmul
from asc_jax.threads import limit_blas_threads, map_with_prefetch, map_without_blas_threads


class RegressionData(NamedTuple):
    vectors: np.ndarray  # [rows, features]
    targets: np.ndarray  # [rows, targets]
    folds: np.ndarray  # [rows]: the fold in which each row is held out, or -1 for none

    def select_rows(self, indices: np.ndarray | slice) -> RegressionData:
        return RegressionData(*(field[indices] for field in self))

    def scale_in_place(self, scaler: WeightedScaler) -> RegressionData:
        """Overwrites `vectors` with `apply_scaler`'s result, in blocks that fit the CPU cache."""

        def scale_block(start: int) -> None:
            block = self.vectors[start : start + 16]
            block[:] = apply_scaler(block, scaler)

        list(map_with_prefetch(scale_block, range(0, len(self.vectors), 16)))
        return self


class WeightedScaler(NamedTuple):
    """The affine map `(x - mean) * gain`, which standardises features and weights their layers."""

    mean: Array  # [features]
    gain: Array  # [features]


def fit_weighted_scaler(
    vectors: np.ndarray, layers: Iterable[tuple[slice, float]]
) -> WeightedScaler:
    """Standardises each feature, and scales each layer's columns to its fraction of variance."""
    mean, gain = vectors.mean(axis=0), np.zeros(vectors.shape[1], np.float32)
    for columns, fraction in layers:
        deviations = vectors[:, columns] - mean[columns]
        std = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / len(vectors))
        # The floor stops a feature that is rarely active in training from dominating at test time.
        min_std = max(0.1 * std.mean(), 1e-3 * np.abs(mean[columns]).mean(), 1e-12)
        scale = np.maximum(std, min_std)
        gain[columns] = np.sqrt(fraction / max(np.square(std / scale).sum(), 1)) / scale
    return WeightedScaler(mean, gain)


def apply_scaler(vectors: Array, scaler: WeightedScaler) -> Array:
    """Scales rows, and clips their norm to 1 so that outliers do not increase the confidence."""
    xp = get_namespace(vectors, *scaler)
    rows = vectors - scaler.mean
    rows *= scaler.gain
    rows /= xp.sqrt(xp.maximum(xp.einsum("...i,...i", rows, rows), 1))[..., None]
    return rows


def compute_scores(vectors: Array, weights: Array) -> Array:
    """Maps `[..., features]` to `[..., targets]`."""
    weights = weights.astype(np.float32)
    return matmul(vectors, weights[:-1]) + weights[-1]


class ExactSolver:
    """Solves the dual problem, with one coefficient per row, from the Gram matrix of the rows."""

    def __init__(self, rows: RegressionData, gram: np.ndarray | None = None) -> None:
        self.rows = rows
        self.gram = rows.vectors @ rows.vectors.T if gram is None else gram

    def predict_held_out(self, penalty: float) -> np.ndarray:
        """Returns each row's scores from a fit without its fold, or 0 if it is never held out."""
        _, targets, folds = self.rows
        scores = np.zeros_like(targets)
        for fold in np.unique(folds[folds >= 0]):
            is_training = folds != fold
            kernel = self.gram.compress(is_training, axis=1) + 1
            coefficients = _solve_ridge(kernel[is_training], targets[is_training], penalty)
            scores[~is_training] = kernel[~is_training] @ coefficients
        return scores

    def fit_weights(self, penalty: float) -> np.ndarray:
        coefficients = _solve_ridge(self.gram + 1, self.rows.targets, penalty)
        return np.vstack([self.rows.vectors.T @ coefficients, coefficients.sum(axis=0)])


class PcaBasis(NamedTuple):
    """The leading principal components of each layer."""

    columns: Sequence[slice]
    components: Sequence[np.ndarray]  # per layer, [features, rank]

    def project_rows(self, rows: RegressionData) -> RegressionData:
        """Projects the rows onto the components, and appends a column of ones."""
        blocks = [rows.vectors[:, columns] @ axes for columns, axes in zip(*self, strict=True)]
        return rows._replace(vectors=np.hstack([*blocks, np.ones_like(rows.vectors[:, :1])]))

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """Converts weights for projected rows to weights for the original features."""
        ranks = [axes.shape[1] for axes in self.components]
        *blocks, intercept = np.split(weights, np.cumsum(ranks))
        return np.vstack([*map(np.matmul, self.components, blocks, strict=True), intercept])


def fit_pca_basis(vectors: np.ndarray, layer_columns: Sequence[slice], rank: int) -> PcaBasis:
    """Fits about `rank` components in total. Only the widest layers are reduced, to equal ranks."""
    from sklearn.utils.extmath import randomized_svd

    widths = np.array([columns.stop - columns.start for columns in layer_columns])
    max_rank = max(n for n in range(1, rank + 1) if n == 1 or np.minimum(widths, n).sum() <= rank)

    def fit_components(columns: slice) -> np.ndarray:
        layer = np.ascontiguousarray(vectors[:, columns])
        if layer.shape[1] <= max_rank:
            return np.eye(layer.shape[1], dtype=np.float32)
        return randomized_svd(layer.T @ layer, max_rank, n_iter=1, random_state=0)[2].T

    return PcaBasis(layer_columns, map_without_blas_threads(fit_components, layer_columns))


class NormalEquations(NamedTuple):
    """The sufficient statistics of projected rows X and their targets Y."""

    gram: np.ndarray  # X'X, [rank, rank]
    cross_products: np.ndarray  # X'Y, [rank, targets]


def accumulate_normal_equations(sums: dict[int, NormalEquations], rows: RegressionData) -> None:
    """Adds projected `rows` to their folds' entries in `sums`."""
    for fold in np.unique(rows.folds).tolist():
        vectors, targets, _ = rows.select_rows(rows.folds == fold)
        equations = NormalEquations(vectors.T @ vectors, vectors.T @ targets)
        for total, increment in zip(sums.setdefault(fold, equations), equations, strict=True):
            if total is not increment:
                total += increment


def sum_normal_equations(terms: Iterable[NormalEquations]) -> NormalEquations:
    """Returns the normal equations of the union of disjoint rows, in new arrays."""
    first_term, *other_terms = terms
    total = NormalEquations(*map(np.copy, first_term))
    for term in other_terms:
        for array, increment in zip(total, term, strict=True):
            array += increment
    return total


class StreamingSolver:
    """Solves the primal problem from per-fold normal equations. `rows` is a validation sample."""

    def __init__(
        self, rows: RegressionData, sums: dict[int, NormalEquations], basis: PcaBasis
    ) -> None:
        self.rows, self._sums, self._basis = rows, sums, basis

    def predict_held_out(self, penalty: float) -> np.ndarray:
        vectors, targets, folds = self.rows
        scores = np.zeros_like(targets)
        for fold in np.unique(folds[folds >= 0]):
            scores[folds == fold] = vectors[folds == fold] @ self._solve_without_fold(fold, penalty)
        return scores

    def fit_weights(self, penalty: float) -> np.ndarray:
        return self._basis.expand_weights(self._solve_without_fold(None, penalty))

    def _solve_without_fold(self, excluded_fold: int | None, penalty: float) -> np.ndarray:
        equations = [sums for fold, sums in self._sums.items() if fold != excluded_fold]
        return _solve_ridge(*sum_normal_equations(equations), penalty)


def _solve_ridge(gram: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """Solves `(gram + penalty * I) x = targets`, and overwrites `gram`."""
    import scipy.linalg  # It is slow to import, and prediction does not need it.

    gram[np.diag_indices_from(gram)] += penalty
    with limit_blas_threads():
        # Unlike `cho_factor`, this does not copy the matrix.
        solve = scipy.linalg.get_lapack_funcs("posv", [gram])
        _, solution, status = solve(gram.T, targets, lower=True, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(f"The ridge's matrix is indefinite with penalty={penalty}.")
    return solution
