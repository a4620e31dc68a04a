"""A small convolutional network within the complexity limits of DCASE 2024 and 2025."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.models import layers
from asc_jax.models.layers import BatchNormRelu

_MOMENTUM = 0.9
_FREQUENCY_REGION_COUNT = 4


class Mobile(nn.Module):
    """A low-complexity convolutional network for acoustic scenes.

    Maps log mel spectrograms, `[batch, frames, bands]` of any size, to logits, `[batch, classes]`.
    The first stage projects patches of 2 frames by 4 bands. Each later stage halves the resolution
    in time and in frequency. With `training=True`, a call requires a "dropout" key and updates the
    "batch_stats" collection.

    Attributes:
      classes: The number of classes.
      maps: The number of feature maps in each stage.
      blocks: The number of residual convolutions in each stage.
      dropout: The dropout rate before the output layer.
      fast_gradients: Whether to use hand-written gradients, which are faster on a CPU but support
        reverse mode only.
    """

    classes: int
    maps: Sequence[int] = (16, 32, 64)
    blocks: Sequence[int] = (0, 1, 2)
    dropout: float = 0.2
    fast_gradients: bool = True

    @nn.compact
    def __call__(self, log_mel: Array, training: bool = False) -> Array:
        def apply_norm_relu(x: Array, name: str) -> Array:
            norm = BatchNormRelu(training, _MOMENTUM, self.fast_gradients, name=f"{name}_norm")
            return norm(x.reshape(-1, x.shape[-1])).reshape(x.shape)

        options = {"mixed_precision": False, "fast_gradients": self.fast_gradients}
        # The second feature map is invariant to the microphone's frequency response.
        x = jnp.stack([log_mel / 2, log_mel - log_mel.mean(axis=1, keepdims=True)], axis=-1)
        for stage, (map_count, block_count) in enumerate(zip(self.maps, self.blocks, strict=True)):
            x = _extract_patches(_sum_frame_pairs(x), 1, 2) if stage else _extract_patches(x, 2, 4)
            name = f"join_{stage}"
            x = apply_norm_relu(layers.make_dense(map_count, name, **options)(x), name)
            for block in range(block_count):
                name = f"cross_{stage}_{block}"
                x = x + apply_norm_relu(_CrossConvolution(self.fast_gradients, name=name)(x), name)
        x = _pool_statistics(x)
        x = nn.BatchNorm(not training, momentum=_MOMENTUM, use_bias=False, use_scale=False)(x)
        x = nn.Dropout(self.dropout, deterministic=not training)(x)
        return nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name="output")(x)


class _CrossConvolution(nn.Module):
    """A 3 by 3 convolution without its corners. The kernel is `[5 * maps, maps]`."""

    fast_gradients: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = 5 * x.shape[-1], x.shape[-1]
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape)

        def convolve_as_matmul(x: Array, kernel: Array) -> Array:
            return layers.apply_kernel(_gather_neighbours(x), kernel, self.fast_gradients)

        return layers.convolve_by_platform(
            x, kernel, cpu=convolve_as_matmul, accelerator=_apply_lax_convolution
        )


def _apply_lax_convolution(x: Array, kernel: Array) -> Array:
    kernel = kernel.astype(x.dtype)
    centre, previous_frame, next_frame, lower_band, upper_band = jnp.split(kernel, 5)
    zero = jnp.zeros_like(centre)
    rows = [zero, previous_frame, zero], [lower_band, centre, upper_band], [zero, next_frame, zero]
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, jnp.array(rows), (1, 1), "SAME", dimension_numbers=axes)


def _extract_patches(x: Array, frame_count: int, band_count: int) -> Array:
    """Returns zero-padded, disjoint patches, on which a dense layer is a strided convolution."""
    padding = (0, -x.shape[1] % frame_count), (0, -x.shape[2] % band_count)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    row_count, column_count = x.shape[1] // frame_count, x.shape[2] // band_count
    x = x.reshape(len(x), row_count, frame_count, column_count, band_count * x.shape[3])
    return x.swapaxes(2, 3).reshape(len(x), row_count, column_count, -1)


def _sum_frame_pairs(x: Array) -> Array:
    """Halves the time resolution. Concatenating the pairs instead would require a transposition."""
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])
    return x.reshape(len(x), -1, 2, *x.shape[2:]).sum(axis=2)


def _gather_neighbours(x: Array) -> Array:
    """Concatenates each position's features with those of its four neighbours."""
    padded_x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    frames, bands = padded_x[:, :, 1:-1], padded_x[:, 1:-1]
    neighbours = frames[:, :-2], frames[:, 2:], bands[:, :, :-2], bands[:, :, 2:]
    return jnp.concatenate([x, *neighbours], axis=-1)


def _pool_statistics(x: Array) -> Array:
    """Returns each feature map's mean and standard deviation over time, per frequency region."""
    mean = x.mean(axis=1)
    std = jnp.sqrt(jnp.square(x - mean[:, None]).mean(axis=1) + 1e-4)
    statistics, band_count = jnp.concatenate([mean, std], axis=-1), x.shape[2]
    edges = np.linspace(0, band_count, min(_FREQUENCY_REGION_COUNT, band_count) + 1).astype(int)
    regions = jnp.split(statistics, edges[1:-1], 1)
    return jnp.concatenate([region.mean(axis=1) for region in regions], axis=-1)
