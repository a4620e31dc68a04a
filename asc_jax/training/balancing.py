"""The balancing cost of Jung et al. (2017), section 2.2."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

DEFAULT_LAYER = "first"


def input_influence(kernel: ArrayLike) -> Array:
    """Computes each input's mean absolute weight: Jung et al. (2017), equation 2.

    Args:
      kernel: A dense layer's weights, `[..., inputs, hidden]`.

    Returns:
      The influence of each input on the layer, `[..., inputs]`.
    """
    return jnp.abs(kernel).mean(axis=-1)


def balancing_cost(
    kernel: ArrayLike,
    initial_kernel: ArrayLike,
    alpha: float = 1000.0,
    beta: float = 100.0,
    *,
    signed: bool = False,
) -> Array:
    """Computes the first-layer penalty of Jung et al. (2017), equations 1 to 5.

    Args:
      kernel: First-layer weights, `[inputs, hidden]`.
      initial_kernel: The same weights at initialisation.
      alpha: Weight of BF1, the population variance of `input_influence` (equation 3).
      beta: Weight of BF2, the decrease in mean absolute weight since initialisation (equation 5).
      signed: Whether BF2 uses the signed mean weight, as equation 4 is printed. That mean is near 0
        at any scale of the weights.

    Returns:
      `alpha * BF1 + beta * BF2`, a differentiable scalar to add to a loss.
    """

    def compute_scale(weights: ArrayLike) -> Array:
        return jnp.mean(jnp.asarray(weights) if signed else input_influence(weights))

    shrinkage = jax.nn.relu(compute_scale(initial_kernel) - compute_scale(kernel))
    return alpha * input_influence(kernel).var() + beta * shrinkage


def compute_balancing_penalty(
    params: Mapping[str, Any],
    initial_params: Mapping[str, Any],
    *,
    alpha: float = 1000.0,
    beta: float = 100.0,
    signed_scale: bool = False,
    layer: str = DEFAULT_LAYER,
) -> Array:
    """Computes the built-in penalty "balancing": `balancing_cost` of one layer of a network.

    Args:
      params: The network's parameters.
      initial_params: The same parameters before the first step.
      alpha: As in `balancing_cost`.
      beta: As in `balancing_cost`.
      signed_scale: The argument `signed` of `balancing_cost`.
      layer: The layer's path in `params`, joined by slashes. Its "kernel" is `[..., hidden]`.

    Returns:
      A differentiable scalar.
    """

    def get_kernel(tree: Any) -> Array:
        kernel = functools.reduce(operator.getitem, layer.split("/"), tree)["kernel"]
        return kernel.reshape(-1, kernel.shape[-1])

    kernels = get_kernel(params), get_kernel(initial_params)
    return balancing_cost(*kernels, alpha, beta, signed=signed_scale)
