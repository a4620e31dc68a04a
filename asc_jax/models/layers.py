"""Dense, batch normalisation and dropout layers shared by the networks.

Each is equivalent to the corresponding Flax layer, and shortens a training step on a CPU by 10% to
25%. `fast_gradients=True` selects the hand-written gradients of the module `fast_gradients`.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from asc_jax.models.fast_gradients import BATCH_NORM_EPSILON, multiply_matrices, normalise_batch

FIRST_LAYER_NAME = "first"
"""The name of the first hidden layer, to whose kernel the balancing cost applies."""


def make_dense(
    width: int, name: str, *, mixed_precision: bool, fast_gradients: bool, zero_init: bool = False
) -> nn.Dense:
    """Returns a dense layer without a bias, which the next batch normalisation would cancel."""

    def compute_dot(x: Array, kernel: Array, *_: object, **__: object) -> Array:
        return apply_kernel(x, kernel, fast_gradients, mixed_precision)

    initialiser = nn.initializers.zeros if zero_init else nn.initializers.glorot_uniform()
    return nn.Dense(
        width, use_bias=False, kernel_init=initialiser, dot_general=compute_dot, name=name
    )


def apply_kernel(
    x: Array, kernel: Array, fast_gradients: bool, mixed_precision: bool = False
) -> Array:
    """Returns `x @ kernel`. `mixed_precision` casts the operands to bfloat16; sums stay float32."""
    multiply_operands = multiply_matrices if fast_gradients else multiply_matrices.fun
    dtype = jnp.bfloat16 if mixed_precision else x.dtype
    rows = multiply_operands(dtype, x.reshape(-1, x.shape[-1]), kernel)
    return rows.reshape(*x.shape[:-1], kernel.shape[1])


class BatchNormRelu(nn.Module):
    """Batch normalisation of `[batch, units]`, followed by ReLU."""

    training: bool
    momentum: float
    fast_gradients: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        if self.training:
            normalise = normalise_batch if self.fast_gradients else normalise_batch.fun
            x, mean, variance = normalise(x, scale, bias)
            if not self.is_initializing():
                running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
                running_variance.value += (1 - self.momentum) * (variance - running_variance.value)
            return jax.nn.relu(x)
        gain = scale * jax.lax.rsqrt(running_variance.value + BATCH_NORM_EPSILON)
        return jax.nn.relu((x - running_mean.value) * gain + bias)


def convolve_by_platform[T](
    *arrays: Array, cpu: Callable[..., T], accelerator: Callable[..., T]
) -> T:
    """Calls one of two equivalent implementations of a convolution, depending on the platform."""
    if jax.default_backend() == "cpu":
        return cpu(*arrays)  # also tracing `accelerator` would increase the start-up time
    # Exports and MAC counts always use `cpu`, so that they do not depend on the hardware.
    return jax.lax.platform_dependent(*arrays, cpu=cpu, onnx=cpu, default=accelerator)


def apply_dropout(key: Array, x: Array, rate: float) -> Array:
    """Applies dropout with 8 random bits per unit instead of 32. `rate` is rounded to 1/256."""
    random_bits = jax.random.bits(key, (*x.shape[:-1], -(-x.shape[-1] // 4)), jnp.uint32)
    random_bytes = jax.lax.bitcast_convert_type(random_bits, jnp.uint8).reshape(*x.shape[:-1], -1)
    cutoff = min(round(256 * rate), 255)
    return jnp.where(random_bytes[..., : x.shape[-1]] >= cutoff, x * (256 / (256 - cutoff)), 0)
