"""The multilayer perceptron of Systems 1 to 3."""

import functools

import flax.linen as nn
from jax import Array

from asc_jax.models.layers import FIRST_LAYER_NAME, BatchNormRelu, apply_dropout, make_dense


class Mlp(nn.Module):
    """The multilayer perceptron of Jung et al. (2017), section 3.2.

    Maps `[batch, inputs]` to logits, `[batch, classes]`. Each hidden layer is a dense layer, batch
    normalisation, ReLU and dropout. With `training=True`, a call requires a "dropout" key and
    updates the "batch_stats" collection.

    Attributes:
      classes: The number of classes.
      width: The number of units in each hidden layer.
      layers: The number of hidden layers.
      first_dropout: The dropout rate after the first hidden layer.
      dropout: The dropout rate after the other hidden layers.
      norm_momentum: The momentum of batch normalisation's running statistics.
      mixed_precision: Whether the hidden layers multiply in bfloat16. Weights and sums stay
        float32.
      fast_gradients: Whether to use hand-written gradients, which are faster on a CPU but support
        reverse mode only.
    """

    classes: int
    width: int = 512
    layers: int = 4
    first_dropout: float = 0.2
    dropout: float = 0.5
    norm_momentum: float = 0.9
    mixed_precision: bool = False
    fast_gradients: bool = False

    @nn.compact
    def __call__(self, x: Array, training: bool = False) -> Array:
        options = {"mixed_precision": self.mixed_precision, "fast_gradients": self.fast_gradients}
        norm = functools.partial(BatchNormRelu, training, self.norm_momentum, self.fast_gradients)
        for index in range(self.layers):
            name = f"hidden_{index}" if index else FIRST_LAYER_NAME
            x = make_dense(self.width, name, **options)(x)
            x = norm(name=f"norm_{index}")(x)
            if training:
                rate = self.dropout if index else self.first_dropout
                x = apply_dropout(self.make_rng("dropout"), x, rate)
        return nn.Dense(self.classes, name="output")(x)
