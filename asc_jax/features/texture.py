"""Sound texture statistics of a spectrogram, which require no pretrained model.

Scenes differ less in their events than in the spectrum, dynamics and modulation of the background.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.complexity import front_end
from asc_jax.features.spectral import make_mel_filters

BAND_COUNT = 64
POWER_FLOOR = 1e-5
"""The power of white noise 50 dB below the waveform. It masks empty bands and rounding errors."""
_ENVELOPE_COUNT = 16  # each is the mean of 4 adjacent bands
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_OCTAVE_EDGES_HZ = 25 / 2.0 ** np.arange(7)[::-1]
_LAGS = (1, 4, 16)
_FRAME_RATE_HZ = 50
OUTPUT_WIDTHS = {
    "spectrum": BAND_COUNT,
    "spread": (len(_QUANTILES) - 1) * BAND_COUNT,
    "modulation": len(_OCTAVE_EDGES_HZ) * _ENVELOPE_COUNT,
    "correlation": _ENVELOPE_COUNT * (_ENVELOPE_COUNT - 1) // 2,
    "change": 2 * len(_LAGS) * BAND_COUNT,
}


@front_end()
def band_power(magnitudes: Array, *, rate_hz: int) -> Array:
    """Computes the mean power in 64 mel bands, from 20 Hz to the Nyquist frequency.

    Args:
      magnitudes: STFT magnitudes, `[frames, bins]`.
      rate_hz: The waveform's sample rate.

    Returns:
      The band powers, `[frames, 64]`.
    """
    filters = make_mel_filters(magnitudes.shape[-1], band_count=BAND_COUNT, rate_hz=rate_hz)
    return jnp.matmul(magnitudes**2, filters / filters.sum(0).clip(1e-6), precision="highest")


def compute_log_frames(power: Array, frame_count: int) -> Array:
    """Average-pools `[frames, bands]` to `frame_count` frames, and takes the logarithm."""
    pool_size = len(power) // frame_count
    power = power[: frame_count * pool_size].reshape(frame_count, pool_size, -1).mean(axis=1)
    return jnp.log(power + POWER_FLOOR)


@front_end()
def texture(power: Array) -> dict[str, Array]:
    """Computes texture statistics of the log band power.

    Args:
      power: At least 1 s of `band_power` at 100 frames per second, `[frames, 64]`, relative to the
        power of white noise at the waveform's level.

    Returns:
      Five vectors. "spectrum", `[64]`, is each band's median relative to the mean over bands.
      "spread", `[256]`, is the log distance of four quantiles from the median. "modulation",
      `[112]`, is the log modulation spectrum of 16 envelopes in 7 octaves. "correlation", `[120]`,
      is the correlation of each pair of envelopes. "change", `[384]`, is the log power and the
      skewness of each band's differences at three lags.
    """
    frames = compute_log_frames(power, len(power) // 2)
    sorted_bands = jnp.sort(frames.T, axis=1)
    p5, p25, median, p75, p95 = (sorted_bands[:, int(q * len(frames))] for q in _QUANTILES)
    distances = jnp.concatenate([median - p5, median - p25, p75 - median, p95 - median])
    envelopes = (frames - frames.mean(axis=0)).reshape(len(frames), _ENVELOPE_COUNT, -1).mean(2)
    return {
        "spectrum": median - median.mean(),
        "spread": jnp.log(distances + 0.05),
        "modulation": _compute_modulation_spectrum(envelopes),
        "correlation": _compute_correlations(envelopes),
        "change": jnp.concatenate([_compute_delta_moments(frames, lag) for lag in _LAGS]),
    }


def _compute_modulation_spectrum(envelopes: Array) -> Array:
    """Returns each envelope's log power in octaves of modulation frequency, up to 25 Hz."""
    spectra = jnp.fft.rfft(envelopes.T * np.hanning(len(envelopes)).astype(np.float32))
    octaves = np.searchsorted(_OCTAVE_EDGES_HZ, np.fft.rfftfreq(len(envelopes)) * _FRAME_RATE_HZ)
    one_hot = octaves[:, None] == np.arange(len(_OCTAVE_EDGES_HZ))
    weights = (one_hot / one_hot.sum(0).clip(1) / len(envelopes)).astype(np.float32)
    power = jnp.matmul(spectra.real**2 + spectra.imag**2, weights, precision="highest")
    return jnp.log(power + 1e-3).reshape(-1)


def _compute_correlations(envelopes: Array) -> Array:
    unit_vectors = envelopes / jnp.sqrt((envelopes**2 + 1e-3).sum(axis=0))
    matrix = jnp.matmul(unit_vectors.T, unit_vectors, precision="highest")
    return jnp.concatenate([matrix[row, row + 1 :] for row in range(_ENVELOPE_COUNT - 1)])


def _compute_delta_moments(frames: Array, lag: int) -> Array:
    """Returns the log power and the tanh of the skewness of each band's differences at `lag`."""
    deltas = frames[lag:] - frames[:-lag]
    power = (deltas**2).mean(axis=0) + 1e-3
    return jnp.concatenate([jnp.log(power), jnp.tanh((deltas**3).mean(axis=0) / power**1.5)])
