"""YAMNet, a MobileNet that Google trained on 521 AudioSet classes, with every block's output."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.complexity import front_end
from asc_jax.errors import UserError
from asc_jax.features.spectral import compute_stft_magnitudes, to_mono_waveform

RATE_HZ = 16_000
WINDOW_SAMPLES, HOP_SAMPLES, FFT_SIZE = 400, 160, 512
BAND_COUNT = 64
PATCH_FRAME_COUNT = 96
PATCH_SAMPLES = WINDOW_SAMPLES + (PATCH_FRAME_COUNT - 1) * HOP_SAMPLES
CLASS_COUNT = 521
STEM_WIDTH = 32
_MAP_COUNTS = (64, 128, 128, 256, 256, *6 * (512,), 1024, 1024)
_STRIDES = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)
BLOCKS = {f"block{index + 1}": (_MAP_COUNTS[index], _STRIDES[index]) for index in range(13)}
"""Each block's number of feature maps, and its stride."""
OUTPUT_WIDTHS = {name: width for name, (width, _) in BLOCKS.items()} | {"logits": CLASS_COUNT}

_LOG_OFFSET = 0.001


def compute_spectrogram(waveform: Array, *, rate_hz: int = RATE_HZ) -> Array:
    """Maps `[samples]` to magnitudes, `[frames, bins]`, at intervals of 10 ms and 31.25 Hz."""
    # `rate_hz` is a multiple of 16 kHz. The lowest 257 bins are YAMNet's at any such rate, so
    # features that need the band above 8 kHz can share the transform.
    hop, size = (rate_hz // RATE_HZ * length for length in (HOP_SAMPLES, FFT_SIZE))
    return compute_stft_magnitudes(waveform, make_window_function(rate_hz), hop=hop, fft_size=size)


def make_window_function(rate_hz: int) -> np.ndarray:
    """Returns a periodic Hann window of 25 ms, whose sum is independent of `rate_hz`."""
    factor = rate_hz // RATE_HZ
    return np.hanning(factor * WINDOW_SAMPLES + 1)[:-1] / factor


def extract_patches(frames: Array) -> Array:
    """Maps `[frames, ...]` to `[patches, 96, ...]`, one per second. The last is end-aligned."""
    last_start = len(frames) - PATCH_FRAME_COUNT
    starts = np.arange(0, len(frames), RATE_HZ // HOP_SAMPLES).clip(max=last_start)
    return jnp.stack([frames[start : start + PATCH_FRAME_COUNT] for start in starts])


def to_log_mel(mel: Array) -> Array:
    """Maps mel magnitudes to the input of `Yamnet.encode`."""
    return jnp.log(mel + _LOG_OFFSET)


class _DepthwiseConvolution(nn.Module):
    """A 3 by 3 depthwise convolution and ReLU6. A single input map is broadcast to all filters."""

    map_count: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.he_normal(), (3, 3, self.map_count))
        bias = self.param("bias", nn.initializers.zeros, (self.map_count,))
        # On a CPU, nine shifted products are several times as fast as XLA's grouped convolution.
        # Accelerators and ONNX Runtime use the grouped convolution.
        branches = {"cpu": self._sum_shifted_products, "default": self._convolve_groups}
        return nn.relu6(jax.lax.platform_dependent(x, kernel, bias, **branches))

    @property
    def _padding(self) -> tuple[int, int]:
        """TensorFlow's "same" padding, which pads only the end of an even size at stride 2."""
        return 2 - self.stride, 1

    @nn.nowrap
    def _sum_shifted_products(self, x: Array, kernel: Array, bias: Array) -> Array:
        height, width = (size - self.stride + 1 for size in x.shape[1:3])
        x, output = jnp.pad(x, [(0, 0), self._padding, self._padding, (0, 0)]), bias
        for i, j in np.ndindex(3, 3):
            shifted_x = x[:, i : i + height, j : j + width]
            output = output + shifted_x[:, :: self.stride, :: self.stride] * kernel[i, j]
        return output

    @nn.nowrap
    def _convolve_groups(self, x: Array, kernel: Array, bias: Array) -> Array:
        output = jax.lax.conv_general_dilated(
            x,
            kernel[:, :, None],
            (self.stride, self.stride),
            (self._padding, self._padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1],
            precision="highest",
        )
        return output + bias


class _SeparableBlock(nn.Module):
    map_count: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = _DepthwiseConvolution(x.shape[-1], self.stride, name="depthwise")(x)
        return nn.relu6(nn.Dense(self.map_count, precision="highest", name="pointwise")(x))


class Yamnet(nn.Module):
    """YAMNet, with batch normalisation folded into the kernels.

    A call maps one mono waveform at 16 kHz, `[samples]` of at least 0.975 s, to the dict of layer
    outputs that `taps` returns, for one patch per second.

    Attributes:
      remat: Whether the backward pass recomputes each block's activations, to save memory.
    """

    remat: bool = False

    def __call__(self, wave: Array) -> dict[str, Array]:
        wave = to_mono_waveform(wave)
        if len(wave) < PATCH_SAMPLES:
            raise UserError(
                f"wave has {len(wave)} samples, but a patch requires {PATCH_SAMPLES}. "
                "Repeat the clip to that length."
            )
        return self.taps(extract_patches(self.mel(compute_spectrogram(wave))))

    @front_end()
    def mel(self, spectra: Array) -> Array:
        """Applies YAMNet's mel filter bank, which covers 125 Hz to 7.5 kHz.

        Args:
          spectra: STFT magnitudes at intervals of 31.25 Hz, `[..., bins]` with at least 257 bins.

        Returns:
          Mel magnitudes, `[..., 64]`.
        """
        filters: Any = self.get_variable("constants", "mel")
        return jnp.matmul(spectra[..., : len(filters)], filters, precision="highest")

    def taps(self, mel: Array) -> dict[str, Array]:
        """Runs the network on spectrogram patches.

        Args:
          mel: Mel magnitudes, `[patches, 96, 64]`.

        Returns:
          The layer outputs by name. "block1" to "block13" are `[patches, steps, bands, maps]`.
          "logits" is `[patches, 521]`, and its sigmoid is YAMNet's scores.
        """
        return self.encode(to_log_mel(mel))

    @nn.compact
    def encode(self, log_mel: Array, block_counts: Sequence[int] = ()) -> dict[str, Array]:
        """Computes `taps` from the logarithm of the mel magnitudes.

        Args:
          log_mel: `log(mel + 0.001)`, `[patches, 96, 64]`.
          block_counts: The number of blocks to compute for each patch, in descending order. By
            default, all of them.

        Returns:
          The outputs of `taps`. Each has rows for only the patches that reach its layer.
        """
        x = _DepthwiseConvolution(STEM_WIDTH, 2, name="stem")(log_mel[..., None])
        block_type, outputs = nn.remat(_SeparableBlock) if self.remat else _SeparableBlock, {}
        for index, (name, (map_count, stride)) in enumerate(BLOCKS.items()):
            x = x[: len(log_mel) - sum(count <= index for count in block_counts)]
            x = outputs[name] = block_type(map_count, stride, name=name)(x)
        logits = nn.Dense(CLASS_COUNT, precision="highest", name="logits")(x.mean(axis=(1, 2)))
        return outputs | {"logits": logits}
