"""Array operations that accept both NumPy and JAX arrays."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = Any
"""A NumPy array, a JAX array or a tracer."""
Blocks = Iterable[np.ndarray]
"""The consecutive `[samples, channels]` blocks of one clip."""


def get_namespace(*arrays: Array) -> Any:
    """Returns `jax.numpy` if any argument is a JAX array, else NumPy, which avoids compilation."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def matmul(left: Array, right: Array) -> Array:
    """Returns `left @ right` in full precision on every device, matching NumPy."""
    if get_namespace(left, right) is np:
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def compute_detached_max(array: Array) -> Array:
    """Returns the maximum over the last axis with `keepdims`, and stops its gradient."""
    # Callers use it for a rescaling that cancels. The gradient of `max` tests entries for equality,
    # and is 0 / 0 if XLA recomputes them with different rounding.
    maximum = array.max(axis=-1, keepdims=True)
    return jax.lax.stop_gradient(maximum) if isinstance(maximum, jax.Array) else maximum
