"""Whisper's audio encoder (Radford et al. 2022) and its log mel front end, for unpadded clips."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.complexity import front_end
from asc_jax.errors import UserError
from asc_jax.features.spectral import to_mono_waveform
from asc_jax.models.transformer import (
    PRECISION,
    TransformerBlock,
    apply_gelu,
    get_layer_names,
    make_layer_norm,
)

RATE_HZ = 16_000
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
STRIDE = 2 * HOP_SAMPLES  # samples per time step of the encoder

_NORM_EPSILON = 1e-5


def count_frames(sample_count: Array | int) -> Array:
    return jnp.maximum(sample_count // HOP_SAMPLES, 1)


def count_steps(sample_count: Array | int) -> Array:
    """Returns the number of encoder time steps for `sample_count` input samples."""
    return (count_frames(sample_count) + 1) // 2


@functools.cache
def make_mel_filters(band_count: int) -> np.ndarray:
    """Returns triangular filters of equal area on Slaney's mel scale, `[201, band_count]`."""
    log_step = np.log(6.4) / 27
    mel = np.linspace(0, 15 + np.log(RATE_HZ / 2 / 1000) / log_step, band_count + 2)
    edges_hz = np.where(mel < 15, mel * 200 / 3, 1000 * np.exp(log_step * (mel - 15)))
    lower_hz, centre_hz, upper_hz = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
    bins_hz = np.fft.rfftfreq(WINDOW_SAMPLES, 1 / RATE_HZ)[:, None]
    lower_slopes = (bins_hz - lower_hz) / (centre_hz - lower_hz)
    triangles = np.minimum(lower_slopes, (upper_hz - bins_hz) / (upper_hz - centre_hz)).clip(0)
    return (triangles * 2 / (upper_hz - lower_hz)).astype(np.float32)


@front_end()
def compute_log_mel(
    waveform: Array, length: Array | int | None = None, *, band_count: int = 80
) -> Array:
    """Maps `[samples]` at 16 kHz to `[frames, bands]`, zero from frame `count_frames(length)`."""
    waveform = to_mono_waveform(waveform)
    length = len(waveform) if length is None else length
    frame_count = max(len(waveform) // HOP_SAMPLES, 1)
    # The first `length` samples are reflected at both ends.
    period = jnp.maximum(2 * (length - 1), 1)
    phase = (jnp.arange((frame_count + 2) * HOP_SAMPLES) - WINDOW_SAMPLES // 2) % period
    hops = waveform[jnp.minimum(phase, period - phase)].reshape(-1, HOP_SAMPLES)
    frames = jnp.concatenate([hops[:-2], hops[1:-1], hops[2:, : WINDOW_SAMPLES % HOP_SAMPLES]], 1)
    spectra = jnp.fft.rfft(frames * np.hanning(WINDOW_SAMPLES + 1)[:-1].astype(np.float32))
    power = spectra.real**2 + spectra.imag**2
    energies = jnp.matmul(power, make_mel_filters(band_count), precision=PRECISION)
    log_energies = jnp.log10(jnp.maximum(energies, 1e-10))
    mask = jnp.arange(frame_count)[:, None] < count_frames(length)
    floor = jnp.where(mask, log_energies, -jnp.inf).max() - 8
    return jnp.where(mask, (jnp.maximum(log_energies, floor) + 4) / 4, 0)


class WhisperEncoder(nn.Module):
    """Whisper's audio encoder (Radford et al. 2022). The defaults are those of whisper-tiny.

    A call maps one mono waveform at 16 kHz, `[samples]` of at most 30 s, to a dict of layer
    outputs, each `[steps, width]`: "embedding", "layer1", "layer2" and so on. The last is taken
    after the final normalisation. Use `jax.vmap` for a batch. The optional second argument,
    `length`, is the number of samples before any padding. Padding changes no output, and the time
    steps that it adds are zero.

    Attributes:
      layers: The number of transformer blocks.
      width: The embedding size.
      heads: The number of attention heads.
      hidden: The width of each block's hidden feed-forward layer.
      bands: The number of mel bands.
      positions: The number of position embeddings, which is the maximum number of time steps.
      remat: Whether the backward pass recomputes each block's activations, to save memory.
    """

    layers: int = 4
    width: int = 384
    heads: int = 6
    hidden: int = 1536
    bands: int = 80
    positions: int = 1500
    remat: bool = False

    def __call__(self, wave: Array, length: Array | int | None = None) -> dict[str, Array]:
        wave = to_mono_waveform(wave)
        length = len(wave) if length is None else length
        spectrogram = compute_log_mel(wave, length, band_count=self.bands)
        if len(spectrogram) > 2 * self.positions:
            raise UserError(
                f"wave has {len(wave)} samples, but the encoder takes at most "
                f"{self.positions * STRIDE} samples. Split it into segments."
            )
        return self.encode(spectrogram, length)

    @nn.compact
    def encode(self, spectrogram: Array, length: Array | int | None = None) -> dict[str, Array]:
        """Maps the `[frames, bands]` spectrogram of `length` samples to the layer outputs."""
        length = len(spectrogram) * HOP_SAMPLES if length is None else length
        convolution = functools.partial(nn.Conv, self.width, 3, padding=1, precision=PRECISION)
        x = apply_gelu(convolution(name="conv1")(spectrogram))
        x = jnp.where(jnp.arange(len(x))[:, None] < count_frames(length), x, 0)
        x = apply_gelu(convolution(strides=2, name="conv2")(x))
        positions = self.param("positions", nn.initializers.normal(), (self.positions, self.width))
        mask = jnp.arange(len(x)) < count_steps(length)
        names, outputs = get_layer_names(self.layers), [x + positions[: len(x)]]
        block_type = nn.remat(TransformerBlock) if self.remat else TransformerBlock
        for name in names[1:]:
            block = block_type(self.heads, self.hidden, _NORM_EPSILON, name=name)
            outputs.append(block(outputs[-1], mask))
        outputs[-1] = make_layer_norm(_NORM_EPSILON, "final_norm")(outputs[-1])
        return dict(zip(names, (jnp.where(mask[:, None], x, 0) for x in outputs), strict=True))


def build_encoder(variables: dict[str, Any]) -> WhisperEncoder:
    """Returns the encoder whose sizes match `variables`."""
    params = variables["params"]
    position_count, width = params["positions"].shape
    return WhisperEncoder(
        layers=sum(name.startswith("layer") for name in params),
        width=width,
        heads=params["layer1"]["attention"]["query"]["kernel"].shape[1],
        hidden=params["layer1"]["expand"]["kernel"].shape[1],
        bands=params["conv1"]["kernel"].shape[1],
        positions=position_count,
    )
