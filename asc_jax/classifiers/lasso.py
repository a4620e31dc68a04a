"""Sparse coding: the lasso for a batch of vectors and one dictionary."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from asc_jax.arrays import matmul

_RELAXATION = 1.8


def lasso_cost(
    vectors: jax.Array, atoms: jax.Array, codes: jax.Array, *, sparsity: float
) -> jax.Array:
    """Returns |y - x D|^2 / 2 + sparsity |x|_1 for each vector y and its code x, `[clips]`."""
    squared_error = jnp.square(vectors - matmul(codes, atoms)).sum(axis=-1)
    return squared_error / 2 + sparsity * jnp.abs(codes).sum(axis=-1)


@jax.jit(static_argnames="iterations")
def sparse_codes(
    vectors: jax.Array, atoms: jax.Array, *, sparsity: float, iterations: int = 200
) -> jax.Array:
    """Finds, for each vector y, the code x that minimises |y - x D|^2 / 2 + sparsity |x|_1.

    The solver is over-relaxed ADMM (Boyd et al. 2011, section 6.4). Unlike gradient methods, it
    does not slow down on nearly parallel atoms.

    Args:
      vectors: The vectors y, `[clips, width]`.
      atoms: The dictionary D, `[atoms, width]`, with rows of norm about 1. A zero row gets zero
        coefficients.
      sparsity: The weight of the L1 penalty.
      iterations: The number of ADMM iterations. It is fixed, so that a clip's code does not depend
        on the other clips.

    Returns:
      The codes, `[clips, atoms]`.
    """
    # A code starts with small coefficients on all atoms, which take about atoms x threshold
    # iterations to exceed the threshold. A large dictionary therefore uses a lower threshold,
    # which is a larger rho.
    threshold = 30 / jnp.maximum(atoms.any(axis=1).sum(), 600)
    offset, project = _make_ridge_solver(vectors, atoms, sparsity / threshold)

    def apply_soft_threshold(values: jax.Array) -> jax.Array:
        return values - jnp.clip(values, -threshold, threshold)

    # `state` is the code plus the dual variable. Soft thresholding recovers the code.
    def run_iteration(_: int, state: jax.Array) -> jax.Array:
        codes = apply_soft_threshold(state)
        return state + _RELAXATION * (offset + project(2 * codes - state) - codes)

    state = jax.lax.fori_loop(0, iterations, run_iteration, jnp.zeros_like(offset))
    return apply_soft_threshold(state)


def _make_ridge_solver(
    vectors: jax.Array, atoms: jax.Array, rho: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Returns `(offset, project)`: `offset + project(v)` minimises |y - x D|^2 + rho |x - v|^2."""
    atom_count, width = atoms.shape
    factor = atoms if atom_count <= width else atoms.T
    eigenvalues, eigenvectors = _decompose_symmetric(matmul(factor, factor.T))
    inverse = matmul(eigenvectors / (jnp.maximum(eigenvalues, 0) + rho), eigenvectors.T)
    pseudoinverse = matmul(atoms.T, inverse) if atom_count <= width else matmul(inverse, atoms.T)
    offset = matmul(vectors, pseudoinverse)
    if atom_count > 2 * width:
        return offset, lambda codes: codes - matmul(matmul(codes, atoms), pseudoinverse)
    projector = jnp.eye(atom_count) - matmul(atoms, pseudoinverse)
    return offset, lambda codes: matmul(codes, projector)


def _decompose_symmetric(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    def compute_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        return tuple(jnp.linalg.eigh(matrix))

    # On a CPU, batched LAPACK calls from several threads can deadlock jaxlib's thread pool.
    sequential_eigh = jax.custom_batching.sequential_vmap(compute_eigh)
    return jax.lax.platform_dependent(matrix, cpu=sequential_eigh, default=compute_eigh)
