"""Batch normalisation and matrix multiplication, with hand-written reverse-mode gradients.

XLA compiles these gradients to faster CPU kernels than those of automatic differentiation. They do
not support forward mode. Each function's `.fun` attribute computes the same output, and is
differentiated automatically.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

BATCH_NORM_EPSILON = 1e-5

type _Arrays = tuple[Array, ...]


@jax.custom_vjp
def normalise_batch(x: Array, scale: Array, bias: Array) -> _Arrays:
    """Returns the normalised batch, its mean and its variance. Only the first has a gradient."""
    return _normalise_forward(x, scale, bias)[0]


def _normalise_forward(x: Array, scale: Array, bias: Array) -> tuple[_Arrays, _Arrays]:
    mean = x.mean(axis=0)
    variance = jnp.maximum((x * x).mean(axis=0) - mean * mean, 0)
    inverse_std = jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
    output = (x - mean) * (inverse_std * scale) + bias
    return (output, mean, variance), (x, mean, inverse_std, scale)


def _normalise_backward(residuals: _Arrays, gradients: _Arrays) -> _Arrays:
    (x, mean, inverse_std, scale), gradient = residuals, gradients[0]
    z_scores = (x - mean) * inverse_std
    # XLA fuses `sum` with the preceding product, into a kernel ten times slower than `matmul`.
    scale_gradient = jnp.matmul(jnp.ones(len(x)), gradient * z_scores, precision="highest")
    bias_gradient = gradient.sum(axis=0)
    gain = scale * inverse_std
    x_gradient = gain * (gradient - (bias_gradient + z_scores * scale_gradient) / len(x))
    return x_gradient, scale_gradient, bias_gradient


normalise_batch.defvjp(_normalise_forward, _normalise_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply_matrices(dtype: DTypeLike, x: Array, kernel: Array) -> Array:
    """Returns `x @ kernel`. Both passes cast their operands to `dtype` and transpose nothing."""
    return _multiply_forward(dtype, x, kernel)[0]


def _multiply_forward(dtype: DTypeLike, x: Array, kernel: Array) -> tuple[Array, _Arrays]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    return _contract_axes(x, 1, kernel, 0), (x, kernel)


def _multiply_backward(dtype: DTypeLike, residuals: _Arrays, gradient: Array) -> _Arrays:
    (x, kernel), gradient = residuals, gradient.astype(dtype)
    return _contract_axes(gradient, 1, kernel, 1), _contract_axes(x, 0, gradient, 0)


multiply_matrices.defvjp(_multiply_forward, _multiply_backward)


def _contract_axes(lhs: Array, lhs_axis: int, rhs: Array, rhs_axis: int) -> Array:
    axes = ((lhs_axis,), (rhs_axis,))
    return jax.lax.dot_general(lhs, rhs, (axes, ((), ())), preferred_element_type=jnp.float32)
