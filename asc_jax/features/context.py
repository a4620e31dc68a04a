"""Frame splicing: each frame is concatenated with its neighbours."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gather_context(
    frames: ArrayLike,
    centre_indices: ArrayLike,
    min_indices: ArrayLike,
    max_indices: ArrayLike,
    *,
    context: int = 22,
) -> Array:
    """Splices the frames at `centre_indices`, within the index bounds of each one's clip."""
    offsets = jnp.arange(-context, context + 1)[:, None]
    indices = jnp.clip(offsets + centre_indices, min_indices, max_indices).T
    return jnp.asarray(frames)[indices].reshape(len(indices), -1)


def splice(frames: ArrayLike, *, context: int = 22) -> Array:
    """Concatenates each frame with its neighbours, as in Jung et al. (2017), section 3.1.

    Args:
      frames: One clip's features, `[frames, n]`. The edge frames are repeated as padding.
      context: The number of neighbouring frames on each side.

    Returns:
      The spliced frames, `[frames, (2 * context + 1) * n]`, with the earliest neighbour first.
    """
    frame_count = jnp.shape(frames)[0]
    return gather_context(frames, jnp.arange(frame_count), 0, frame_count - 1, context=context)
