"""The total variability model and its i-vectors (Dehak et al. 2011).

The universal background model (UBM) has diagonal covariances. A clip's component means are
`ubm.means + sqrt(ubm.variances) * (matrix @ w)` with `w ~ N(0, I)`, and its i-vector is the
posterior mean of `w`. A packed symmetric matrix is its upper triangle, in row-major order.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from asc_jax.arrays import Array
from asc_jax.features import gmm

_RIDGE_PENALTY = 1e-3  # keeps the M step non-singular for a component with zero occupancy


class ClipStatistics(NamedTuple):
    """Baum-Welch statistics, centred and whitened by the UBM. A clip with zero counts is padding.

    Attributes:
      counts: Zeroth-order statistics, `[clips, components]`.
      first_order: First-order statistics, `[clips, components, n]`.
    """

    counts: Array
    first_order: Array


class Extractor(NamedTuple):
    """A total variability matrix, with the terms that are the same for every clip.

    Attributes:
      matrix: The total variability matrix T, `[components, n, rank]`.
      gram_matrices: Each component's packed T'T, `[components, rank * (rank + 1) / 2]`.
    """

    matrix: Array
    gram_matrices: Array


class Accumulator(NamedTuple):
    """The statistics of the E step. Those of disjoint blocks of clips can be summed."""

    weighted_moments: Array  # [components, packed]: counts times E[w w']
    projections: Array  # [rank, components, n]: first-order statistics times E[w]
    moments: Array  # [packed]: E[w w']
    clip_count: Array


def clip_statistics(ubm: gmm.Gmm, frames: Array, mask: Array | None = None) -> ClipStatistics:
    """Computes the Baum-Welch statistics of one clip. Use `jax.vmap` for a batch.

    Args:
      ubm: The universal background model.
      frames: The clip's standardised features, `[frames, n]`.
      mask: False for the frames to exclude, `[frames]`. By default, all frames are included.

    Returns:
      Statistics without a clip axis: `[components]` and `[components, n]`. Those of a clip's
      segments sum to those of the clip.
    """
    return whiten_statistics(ubm, gmm.compute_posterior_sums(ubm, frames, mask, order=1))


def whiten_statistics(ubm: gmm.Gmm, sums: Array) -> ClipStatistics:
    """Centres and whitens one clip's `gmm.compute_posterior_sums` of order 1."""
    centred_sums = sums[1:].T - sums[0, :, None] * ubm.means
    return ClipStatistics(sums[0], centred_sums / ubm.variances**0.5)


def initial_matrix(key: Array, *, components: int, width: int, rank: int) -> Array:
    """Initialises a total variability matrix for EM.

    Args:
      key: A JAX random key.
      components: The number of UBM components.
      width: The number of features per frame.
      rank: The i-vector dimension.

    Returns:
      A normally distributed matrix, `[components, width, rank]`.
    """
    return jax.random.normal(key, (components, width, rank)) / np.sqrt(10 * rank)


def extractor(matrix: Array) -> Extractor:
    """Precomputes the terms of i-vector extraction that are the same for every clip.

    Args:
      matrix: The total variability matrix, `[components, n, rank]`.

    Returns:
      The model that `extract` takes.
    """

    def compute_gram(block: Array) -> Array:
        return _pack_triangle(jnp.matmul(block.T, block, precision="highest"))

    return Extractor(matrix, _map_rows(compute_gram, matrix))


def extract(model: Extractor, clips: ClipStatistics) -> Array:
    """Extracts i-vectors: the posterior means of the latent factors (Dehak et al. 2011).

    Args:
      model: The result of `extractor`.
      clips: Baum-Welch statistics with a clip axis.

    Returns:
      Unnormalised i-vectors, `[clips, rank]`.
    """

    def compute_mean(data_precision: Array, linear_term: Array) -> Array:
        return cho_solve((_compute_cholesky(data_precision, 1.0), True), linear_term)

    return _map_rows(compute_mean, *_compute_posterior_terms(model, clips))


def accumulate(model: Extractor, clips: ClipStatistics) -> Accumulator:
    """Runs the E step on a block of clips."""

    def compute_moments(data_precision: Array, linear_term: Array) -> tuple[Array, Array]:
        factor = _compute_cholesky(data_precision, 1.0)
        inverse_factor = solve_triangular(factor, jnp.eye(len(factor)), lower=True)
        covariance = inverse_factor.T @ inverse_factor
        mean = covariance @ linear_term
        return mean, _pack_triangle(covariance + jnp.outer(mean, mean))

    mask = clips.counts.sum(axis=1) > 0
    with jax.default_matmul_precision("highest"):
        means, moments = _map_rows(compute_moments, *_compute_posterior_terms(model, clips))
        return Accumulator(
            weighted_moments=clips.counts.T @ moments,
            projections=jnp.einsum("br,bcn->rcn", means, clips.first_order),
            moments=mask @ moments,
            clip_count=mask.sum(),
        )


def update_matrix(sums: Accumulator) -> Array:
    """Runs the M step, then the minimum-divergence step, which sets E[w w'] to the identity."""

    def solve_block(moments: Array, projections: Array) -> Array:
        return cho_solve((_compute_cholesky(moments, _RIDGE_PENALTY), True), projections).T

    matrix = _map_rows(solve_block, sums.weighted_moments, sums.projections.swapaxes(0, 1))
    factor = _compute_cholesky(sums.moments / sums.clip_count, 0)
    return jnp.matmul(matrix, factor, precision="highest")


def train_matrix(matrix: Array, clips: ClipStatistics, *, iterations: int = 10) -> Array:
    """Trains the total variability matrix by EM with a minimum-divergence step.

    If the statistics do not fit in memory, sum `accumulate` over blocks of clips, and pass the sum
    to `update_matrix`, once per iteration.

    Args:
      matrix: The initial matrix, such as that of `initial_matrix`, `[components, n, rank]`.
      clips: The training clips' Baum-Welch statistics, with a clip axis.
      iterations: The number of EM iterations.

    Returns:
      The trained matrix, `[components, n, rank]`.
    """
    return jax.lax.fori_loop(
        0, iterations, lambda _, matrix: update_matrix(accumulate(extractor(matrix), clips)), matrix
    )


def normalise(ivectors: Array, centre: Array) -> Array:
    """Applies centring and length normalisation.

    Args:
      ivectors: Unnormalised i-vectors, `[..., rank]`.
      centre: The mean i-vector of the training set, `[rank]`.

    Returns:
      Unit vectors, `[..., rank]`. An i-vector equal to `centre` maps to zero.
    """
    offsets = ivectors - centre
    return offsets / ((offsets**2).sum(axis=-1, keepdims=True) + 1e-8) ** 0.5


def _compute_posterior_terms(model: Extractor, clips: ClipStatistics) -> tuple[Array, Array]:
    """Returns each clip's packed precision minus the identity, and its precision times its mean."""
    rank = model.matrix.shape[-1]
    with jax.default_matmul_precision("highest"):
        linear_terms = clips.first_order.reshape(len(clips.first_order), -1) @ model.matrix.reshape(
            -1, rank
        )
        return clips.counts @ model.gram_matrices, linear_terms


def _map_rows[T](function: Callable[..., T], *arrays: Array) -> T:
    """Maps `function` over the leading axis: sequentially on a CPU, and with `vmap` elsewhere."""

    # A single matrix fits in a CPU's cache. Also, jaxlib's batched LAPACK calls wait on their own
    # thread pool, and deadlock when the number of concurrent calls reaches the number of cores.
    def map_rows_sequentially(*arrays: Array) -> T:
        return jax.lax.map(lambda rows: function(*rows), arrays)

    return jax.lax.platform_dependent(
        *arrays, cpu=map_rows_sequentially, default=jax.vmap(function)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_cholesky(packed_triangle: Array, diagonal_offset: float) -> Array:
    """Returns the Cholesky factor of a packed matrix plus `diagonal_offset` times the identity."""
    matrix = _unpack_triangle(packed_triangle)
    # The transpose is in LAPACK's memory layout.
    return jnp.linalg.cholesky(
        (matrix + diagonal_offset * jnp.eye(len(matrix))).T, symmetrize_input=False
    )


@_compute_cholesky.defjvp
def _compute_cholesky_jvp(
    diagonal_offset: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # The factorisation reads one triangle of its input, but its derivative reads both.
    def factor_symmetric_matrix(packed_triangle: Array) -> Array:
        matrix = jnp.triu(_unpack_triangle(packed_triangle))
        return jnp.linalg.cholesky(
            matrix + jnp.triu(matrix, 1).T + diagonal_offset * jnp.eye(len(matrix))
        )

    return jax.jvp(factor_symmetric_matrix, primals, tangents)


def _pack_triangle(matrix: Array) -> Array:
    return matrix.ravel()[np.flatnonzero(np.tri(len(matrix)).T)]


def _unpack_triangle(packed_triangle: Array) -> Array:
    """Returns a matrix with this upper triangle. The entries below its diagonal are undefined."""
    rank = math.isqrt(2 * len(packed_triangle))
    starts = np.arange(rank, 0, -1).cumsum() - rank
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(packed_triangle, start, rank))(
        starts
    )
