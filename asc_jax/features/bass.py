"""High-resolution spectrograms below 500 Hz, and statistics of their spectral lines.

Engines, fans and room modes produce tonal components in this range. They are often only a few hertz
apart, which mel bands do not resolve.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.complexity import front_end
from asc_jax.features.spectral import compute_stft_magnitudes
from asc_jax.features.texture import POWER_FLOOR
from asc_jax.shapes import repeat_to_length

MAX_FREQUENCIES_HZ = (500, 250, 125)
"""Each spectrogram's upper limit. With 64 bands, the windows last 0.13, 0.26 and 0.51 s."""
FRAME_COUNT, BAND_COUNT = 96, 64
_DECIMATED_RATE_HZ = 2000
_LAGS = (2, 8)
_SMOOTHING_RADIUS = 3  # in bands
OUTPUT_WIDTHS = {
    "lines": 2 * len(MAX_FREQUENCIES_HZ) * BAND_COUNT,
    "wavering": (1 + len(_LAGS)) * len(MAX_FREQUENCIES_HZ) * BAND_COUNT,
}


@front_end()
def pictures(wave: Array, *, rate_hz: int) -> Array:
    """Computes three low-frequency spectrograms, up to 500, 250 and 125 Hz.

    Args:
      wave: A mono waveform with a root mean square of 1, `[samples]`.
      rate_hz: Its sample rate.

    Returns:
      Log power, `[3, 96 frames, 64 bands]`. The frames span the waveform at any duration. White
      noise has a power of 1.
    """
    factor = max(1, round(rate_hz / _DECIMATED_RATE_HZ))
    # The anti-aliasing filter attenuates 500 Hz by 6 dB, and all that aliases below it by 40 dB.
    window, sample_count = np.hanning(4 * factor).astype(np.float32), len(wave) // factor
    # Each quarter of the window multiplies all hops, which avoids a copy of overlapping frames.
    hops = jnp.pad(wave, (0, 3 * factor))[: (sample_count + 3) * factor].reshape(-1, factor)
    quarters = (window * factor**0.5 / window.sum()).reshape(4, factor)
    products = jnp.matmul(quarters, hops.T, precision="highest")
    terms = (products[index, index : index + sample_count] for index in range(4))
    samples = functools.reduce(jnp.add, terms)
    fft_sizes = (BAND_COUNT * _DECIMATED_RATE_HZ // max_hz for max_hz in MAX_FREQUENCIES_HZ)
    return jnp.stack([_compute_spectrogram(samples, fft_size) for fft_size in fft_sizes])


@front_end()
def hum(pictures: Array) -> dict[str, Array]:
    """Computes statistics of the spectral lines in low-frequency spectrograms.

    Args:
      pictures: The log power spectrograms that `pictures` returns, `[3, 96, 64]`.

    Returns:
      Two vectors. "lines", `[384]`, is each band's mean level relative to all bands and to its
      neighbours. "wavering", `[576]`, is each band's log variance over time, and its log mean
      squared difference at lags of 2 and 8 frames.
    """
    level, radius = pictures.mean(axis=1), _SMOOTHING_RADIUS
    padded_level = jnp.concatenate([level[:, :1]] * radius + [level] + [level[:, -1:]] * radius, 1)
    weights = (np.hanning(2 * radius + 3)[1:-1] / (radius + 1)).tolist()
    local_mean = sum(weights[i] * padded_level[:, i : i + BAND_COUNT] for i in range(len(weights)))
    deltas = [pictures - level[:, None], *(pictures[:, lag:] - pictures[:, :-lag] for lag in _LAGS)]
    relative_levels = jnp.stack([level - level.mean(axis=1, keepdims=True), level - local_mean])
    variances = jnp.stack([(delta**2).mean(axis=1) for delta in deltas])
    return {"lines": relative_levels.ravel(), "wavering": jnp.log(variances + 1e-3).ravel()}


def _compute_spectrogram(samples: Array, fft_size: int) -> Array:
    window, samples = np.hanning(fft_size + 1)[:-1], repeat_to_length(samples, fft_size)
    spectra = compute_stft_magnitudes(samples, window, hop=fft_size // 8, fft_size=fft_size)
    # Each output frame is the mean of the STFT frames that it overlaps.
    edges = np.linspace(0, len(spectra), FRAME_COUNT + 1)[:, None]
    overlaps = np.diff(np.clip(edges - np.arange(len(spectra)), 0, 1), axis=0)
    weights = (overlaps * FRAME_COUNT / len(spectra) / np.square(window).sum()).astype(np.float32)
    power = jnp.matmul(weights, spectra[:, 1 : 1 + BAND_COUNT] ** 2, precision="highest")
    return jnp.log(power + POWER_FLOOR)
