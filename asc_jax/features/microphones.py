"""Synthetic microphones for data augmentation: random frequency and impulse responses.

>>> response = impulse_response(generate(np.random.default_rng(0)), rate_hz=16_000)
>>> augmented_waveform = record(waveform, response)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asc_jax.arrays import Array, get_namespace

RESPONSE_S = 0.064
_AUDIBLE_RANGE_HZ = (20.0, 20_000.0)
_MIN_FILTER_GAIN_DB = -60.0
_ECHO_COUNT = 64


class Microphone(NamedTuple):
    """The parameters of a frequency response, independent of the sample rate.

    Attributes:
      high_pass_hz: The cut-off frequency of a Butterworth high-pass filter.
      high_pass_order: That filter's order.
      low_pass_hz: The cut-off frequency of a Butterworth low-pass filter.
      low_pass_order: That filter's order.
      equaliser_db: Gains at a few frequencies from 20 Hz to 20 kHz, evenly spaced in octaves.
      ripple_db: Gains at many frequencies, evenly spaced in mel. They model the resonances of the
        capsule and its housing.
      echoes_s: The delays of reflections from the housing and from nearby surfaces, `[echoes]`.
      echo_gains: The reflections' amplitudes relative to the direct path, `[echoes]`.
    """

    high_pass_hz: float
    high_pass_order: float
    low_pass_hz: float
    low_pass_order: float
    equaliser_db: np.ndarray
    ripple_db: np.ndarray
    echoes_s: np.ndarray = np.zeros(0)
    echo_gains: np.ndarray = np.zeros(0)


def generate(rng: np.random.Generator) -> Microphone:
    """Samples a random microphone.

    Args:
      rng: The random number generator.

    Returns:
      A microphone whose response ranges from nearly flat to telephone bandwidth.
    """
    echoes_s = rng.exponential(0.001 * 16 ** rng.random(), _ECHO_COUNT).clip(0, RESPONSE_S / 2)
    echoes_db = rng.uniform(-30, 0)
    return Microphone(
        high_pass_hz=16 * 25 ** rng.random(),
        high_pass_order=rng.uniform(1, 3),
        low_pass_hz=4000 * 8 ** rng.random(),
        low_pass_order=rng.uniform(1, 6),
        equaliser_db=rng.normal(0, 5, 8),
        ripple_db=rng.normal(0, rng.uniform(0, 5), 90),
        echoes_s=echoes_s,
        echo_gains=rng.normal(0, 10 ** (echoes_db / 20) / _ECHO_COUNT**0.5, _ECHO_COUNT),
    )


def compute_gain_db(microphone: Microphone, frequencies_hz: np.ndarray) -> np.ndarray:
    """Returns the magnitude response at `frequencies_hz`, without the echoes."""
    frequencies_hz = np.maximum(frequencies_hz, 1.0)

    def interpolate_gains(gains_db: np.ndarray, offset_hz: float) -> np.ndarray:
        low, high = np.log(np.add(_AUDIBLE_RANGE_HZ, offset_hz))
        knots = np.linspace(low, high, len(gains_db))
        return np.interp(np.log(frequencies_hz + offset_hz), knots, gains_db)

    high_pass = 1 + (microphone.high_pass_hz / frequencies_hz) ** (2 * microphone.high_pass_order)
    low_pass = 1 + (frequencies_hz / microphone.low_pass_hz) ** (2 * microphone.low_pass_order)
    gain_db = np.maximum(-10 * np.log10(high_pass * low_pass), _MIN_FILTER_GAIN_DB)
    gain_db = gain_db + interpolate_gains(microphone.equaliser_db, 0)
    return gain_db + interpolate_gains(microphone.ripple_db, 700)


def impulse_response(microphone: Microphone, *, rate_hz: int) -> np.ndarray:
    """Computes a microphone's minimum-phase impulse response, and adds its echoes.

    Args:
      microphone: The microphone, such as one from `generate`.
      rate_hz: The sample rate of the response.

    Returns:
      The float32 response, `[samples]`, which lasts `RESPONSE_S` (64 ms).
    """
    return compute_impulse_responses([microphone], rate_hz)[0]


def compute_impulse_responses(microphones: Sequence[Microphone], rate_hz: int) -> np.ndarray:
    """Returns each `impulse_response`, `[microphones, samples]`. Batched FFTs are vectorised."""
    import scipy.fft  # It is slow to import, and prediction does not need it.

    length = round(RESPONSE_S * rate_hz)
    nyquist_bin = scipy.fft.next_fast_len(2 * length, real=True)
    frequencies_hz = np.linspace(0, rate_hz / 2, nyquist_bin + 1, dtype=np.float32)
    log_gains = np.empty((len(microphones), nyquist_bin + 1), np.float32)
    echo_responses = np.zeros((len(microphones), 2 * nyquist_bin), np.float32)
    for index, microphone in enumerate(microphones):
        log_gains[index] = compute_gain_db(microphone, frequencies_hz) * (np.log(10) / 20)
        delays = np.rint(np.append(0, microphone.echoes_s) * rate_hz).astype(int)
        echoes = np.bincount(delays, np.append(1, microphone.echo_gains))[: 2 * nyquist_bin]
        echo_responses[index, : len(echoes)] = echoes
    # Folding the real cepstrum onto positive quefrencies yields the minimum phase.
    cepstra = scipy.fft.irfft(log_gains)
    cepstra[:, 1:nyquist_bin] *= 2
    cepstra[:, nyquist_bin + 1 :] = 0
    phases = np.ascontiguousarray(scipy.fft.rfft(cepstra).imag)
    # Unlike the complex exponential, these real functions are vectorised.
    spectra = np.exp(log_gains) * (np.cos(phases) + 1j * np.sin(phases))
    return scipy.fft.irfft(spectra * scipy.fft.rfft(echo_responses))[:, :length]


def record(wave: Array, response: Array) -> Array:
    """Convolves a waveform with an impulse response, and restores its power.

    Args:
      wave: The waveform, `[samples]` or `[samples, channels]`.
      response: An impulse response at the waveform's sample rate, `[response samples]`.

    Returns:
      A float32 waveform with the shape and power of `wave`: a JAX array if either argument is one,
      and otherwise a NumPy array.
    """
    xp = get_namespace(wave, response)
    channels = xp.atleast_2d(wave.T).astype(np.float32)
    output = _convolve_channels(channels, response.astype(np.float32))
    input_energy, output_energy = xp.square(channels).sum(), xp.square(output).sum()
    gain = xp.sqrt(input_energy / xp.where(output_energy > 0, output_energy, 1))
    return (output * gain).T.reshape(wave.shape)


def _convolve_channels(channels: Array, response: Array) -> Array:
    """Returns the first `samples` of the convolution of `[channels, samples]`, by overlap-save."""
    xp, (channel_count, sample_count) = get_namespace(channels, response), channels.shape
    overlap = len(response) - 1
    fft_size = 8 << overlap.bit_length()
    hop = fft_size - overlap
    hops = xp.pad(channels, ((0, 0), (hop, -sample_count % hop))).reshape(channel_count, -1, hop)
    frames = xp.concatenate([hops[:, :-1, hop - overlap :], hops[:, 1:]], axis=-1)
    outputs = xp.fft.irfft(xp.fft.rfft(frames) * xp.fft.rfft(response, fft_size))
    return outputs[..., overlap:].reshape(channel_count, -1)[:, :sample_count]
