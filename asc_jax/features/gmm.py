"""A Gaussian mixture model (GMM) with diagonal covariances, trained by EM.

Likelihoods and statistics are each one matrix product with `[1, x, x^2]`. In float32, this is
accurate only for frames with a mean near 0 and a variance near 1: standardise them first.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from asc_jax import devices


class Gmm(NamedTuple):
    """The parameters of a Gaussian mixture with diagonal covariances.

    Attributes:
      weights: Mixture weights that sum to 1, `[components]`.
      means: Component means, `[components, n]`.
      variances: The diagonals of the covariance matrices, `[components, n]`.
    """

    weights: Array
    means: Array
    variances: Array


class Statistics(NamedTuple):
    """Sufficient statistics: sums over frames, weighted by each component's posterior.

    Attributes:
      counts: Zeroth-order statistics, `[components]`.
      first_order: First-order statistics, the weighted sums of the frames, `[components, n]`.
      second_order: Second-order statistics, the weighted sums of their squares, `[components, n]`.
    """

    counts: Array
    first_order: Array
    second_order: Array


def initial_gmm(key: Array, frames: Array, mask: Array, *, components: int) -> Gmm:
    """Initialises a mixture for EM.

    Args:
      key: A JAX random key.
      frames: Standardised features, `[frames, n]`.
      mask: False for padding frames, `[frames]`.
      components: The number of mixture components.

    Returns:
      A mixture with equal weights, the variance of `frames`, and means near random frames.
    """
    sample_key, jitter_key = jax.random.split(key)
    variance = jnp.var(frames, axis=0, where=mask[:, None]) + 1e-6
    means = jax.random.choice(sample_key, frames, (components,), p=mask / mask.sum())
    # Without jitter, identical frames would produce components that EM cannot separate.
    means = means + 0.05 * jnp.sqrt(variance) * jax.random.normal(jitter_key, means.shape)
    return Gmm(jnp.full(components, 1 / components), means, jnp.broadcast_to(variance, means.shape))


def log_likelihood(gmm: Gmm, frames: Array) -> Array:
    """Computes the log density of each frame.

    Args:
      gmm: The mixture.
      frames: Standardised features, `[..., n]`.

    Returns:
      Natural logarithms of the densities, `[...]`.
    """
    log_joint = jnp.matmul(_stack_powers(frames), _compute_coefficients(gmm), precision="highest")
    return jax.nn.logsumexp(log_joint, axis=-1)


def statistics(gmm: Gmm, frames: Array, mask: Array | None = None) -> Statistics:
    """Runs the E step of EM.

    Args:
      gmm: The current mixture.
      frames: Standardised features, `[frames, n]`.
      mask: False for the frames to exclude, `[frames]`. By default, all frames are included.

    Returns:
      The sufficient statistics. Those of disjoint sets of frames can be summed.
    """
    width = frames.shape[1]
    sums = compute_posterior_sums(gmm, frames, mask, order=2).T
    return Statistics(sums[:, 0], sums[:, 1 : 1 + width], sums[:, 1 + width :])


def compute_posterior_sums(gmm: Gmm, frames: Array, mask: Array | None, *, order: int) -> Array:
    """Returns posterior-weighted sums of `[1, x, x^2]` up to `order`, with components last."""
    frame_count, width = frames.shape
    mask = jnp.ones(frame_count, bool) if mask is None else mask
    coefficients = _compute_coefficients(gmm)

    def add_block(sums: Array, block: tuple[Array, Array]) -> Array:
        powers = _stack_powers(block[0])
        log_joint = jnp.matmul(powers, coefficients, precision="highest")
        joint_densities = jnp.exp(log_joint - log_joint.max(axis=1, keepdims=True))
        # Normalising the smaller factor avoids a pass over the posteriors.
        scaled_powers = powers[:, : len(sums)] * (block[1] / joint_densities.sum(axis=1))[:, None]
        return sums + jnp.matmul(scaled_powers.T, joint_densities, precision="highest")

    def add_nonempty_block(sums: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        return jax.lax.cond(block[1].any(), add_block, lambda sums, _: sums, sums, block), None

    # The posteriors of one block of frames are in memory at a time.
    frame_bytes = 4 * max(len(gmm.weights), 1024)
    block_size = min(devices.get_batch_size(frame_bytes, min_size=1024), frame_count)
    padding = -frame_count % block_size
    blocks = (
        jnp.pad(frames, ((0, padding), (0, 0))).reshape(-1, block_size, width),
        jnp.pad(mask, (0, padding)).reshape(-1, block_size),
    )
    zeros = jnp.zeros_like(coefficients[: 1 + order * width])
    if frame_count == block_size:
        # XLA would otherwise fuse a later transposition into the product, which is much slower.
        return jax.lax.optimization_barrier(add_block(zeros, (frames, mask)))
    return jax.lax.scan(add_nonempty_block, zeros, blocks)[0]


def update(sums: Statistics, *, variance_floor: float = 1e-3, min_count: float = 3.0) -> Gmm:
    """Runs the M step of EM.

    Args:
      sums: The statistics of the E step.
      variance_floor: The minimum variance, as a fraction of the data's variance in each dimension.
      min_count: The minimum occupancy of a component, in frames. Each component below it is
        replaced by splitting a different component of high occupancy and variance.

    Returns:
      The updated mixture.
    """
    total = sums.counts.sum()
    data_variance = (
        sums.second_order.sum(axis=0) / total - (sums.first_order.sum(axis=0) / total) ** 2
    )
    counts = jnp.maximum(sums.counts, 1e-10)
    means = sums.first_order / counts[:, None]
    variances = sums.second_order / counts[:, None] - means**2
    variances = jnp.maximum(variances, variance_floor * jnp.maximum(data_variance, 1e-2))

    is_underused = counts < min_count
    # A component of identical frames, such as digital silence, does not benefit from a split.
    split_priority = jnp.where(is_underused, 0, counts * variances.mean(axis=1))
    split_indices = jnp.argsort(-split_priority)[jnp.cumsum(is_underused) - 1]
    is_replaced = is_underused & (counts[split_indices] >= 2 * min_count)
    is_split = jnp.zeros_like(is_replaced).at[split_indices].max(is_replaced)
    source_indices = jnp.where(is_replaced, split_indices, jnp.arange(len(counts)))
    offset_sign = is_replaced.astype(means.dtype) - is_split
    weights = counts[source_indices] / (1 + jnp.abs(offset_sign))
    means = means[source_indices] + 0.2 * offset_sign[:, None] * jnp.sqrt(variances[source_indices])
    return Gmm(weights / weights.sum(), means, variances[source_indices])


def train_gmm(
    gmm: Gmm,
    frames: Array,
    mask: Array | None = None,
    *,
    iterations: int = 20,
    variance_floor: float = 1e-3,
) -> Gmm:
    """Trains a mixture by EM.

    Args:
      gmm: The initial mixture, such as that of `initial_gmm`.
      frames: Standardised features, `[frames, n]`.
      mask: False for the frames to exclude, `[frames]`. By default, all frames are included.
      iterations: The number of EM iterations.
      variance_floor: The minimum variance, as a fraction of the data's variance in each dimension.

    Returns:
      The trained mixture.
    """

    def run_iteration(_: int, gmm: Gmm) -> Gmm:
        return update(statistics(gmm, frames, mask), variance_floor=variance_floor)

    return jax.lax.fori_loop(0, iterations, run_iteration, gmm)


def _stack_powers(frames: Array) -> Array:
    return jnp.concatenate([jnp.ones_like(frames[..., :1]), frames, frames**2], axis=-1)


def _compute_coefficients(gmm: Gmm) -> Array:
    """Returns the `[1 + 2 * n, components]` map from `[1, x, x^2]` to log joint densities."""
    linear_term = gmm.means / gmm.variances
    log_normaliser = (jnp.log(2 * jnp.pi * gmm.variances) + gmm.means * linear_term).sum(axis=1)
    constant_term = jnp.log(gmm.weights) - log_normaliser / 2
    return jnp.concatenate([constant_term[:, None], linear_term, -0.5 / gmm.variances], axis=1).T
