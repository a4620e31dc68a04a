"""The residual network of System 4."""

import functools

import flax.linen as nn
from jax import Array

from asc_jax.models.layers import FIRST_LAYER_NAME, BatchNormRelu, make_dense


class ResNet(nn.Module):
    """The fully connected residual network of Jung et al. (2017), sections 2.4 and 3.2.

    Maps `[batch, inputs]` to logits, `[batch, classes]`, through `2 * blocks + 2` hidden layers. A
    residual block (equation 8) has two layers with full pre-activation, and is initialised to the
    identity. With `training=True`, a call updates the "batch_stats" collection.

    Attributes:
      classes: The number of classes.
      width: The number of units in each hidden layer.
      blocks: The number of residual blocks.
      norm_momentum: The momentum of batch normalisation's running statistics.
      mixed_precision: Whether the hidden layers multiply in bfloat16. Weights and sums stay
        float32.
      fast_gradients: Whether to use hand-written gradients, which are faster on a CPU but support
        reverse mode only.
    """

    classes: int
    width: int = 512
    blocks: int = 20
    norm_momentum: float = 0.9
    mixed_precision: bool = False
    fast_gradients: bool = False

    @nn.compact
    def __call__(self, x: Array, training: bool = False) -> Array:
        dense = functools.partial(
            make_dense,
            self.width,
            mixed_precision=self.mixed_precision,
            fast_gradients=self.fast_gradients,
        )
        norm_relu = functools.partial(
            BatchNormRelu, training, self.norm_momentum, self.fast_gradients
        )
        x = activations = norm_relu(name="first_norm")(dense(FIRST_LAYER_NAME)(x))
        # The loop is unrolled: a scan compiles faster, but copies every kernel and gradient in
        # each training step.
        for index in range(self.blocks):
            activations = dense(f"inner_{index}")(activations)
            activations = norm_relu(name=f"inner_norm_{index}")(activations)
            x += dense(f"outer_{index}", zero_init=True)(activations)
            activations = norm_relu(name=f"sum_norm_{index}")(x)
        activations = norm_relu(name="last_norm")(dense("last")(activations))
        return nn.Dense(self.classes, name="output")(activations)
