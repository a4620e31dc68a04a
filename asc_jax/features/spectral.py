"""Log mel energies, MFCCs and deltas, with Kaldi's conventions and without random dither.

Waveforms have time on the last axis and full scale at 1. Leading axes are preserved.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from asc_jax.complexity import front_end
from asc_jax.errors import UserError

FULL_SCALE = 32768.0  # Kaldi operates on 16-bit sample values
PREEMPHASIS = 0.97
MIN_FREQUENCY_HZ = 20.0
LIFTER = 22.0
DELTA_CONTEXT_FRAME_COUNT = 4
"""The number of frames on each side that a second-order delta depends on."""


def to_float_waveform(waveform: ArrayLike) -> Array:
    """Converts floats or int16 to float32 with full scale at 1."""
    dtype = getattr(waveform, "dtype", None) or np.asarray(waveform).dtype
    if dtype == np.int16:
        return jnp.asarray(waveform, jnp.float32) / 2**15
    # The full scale of a wider integer type is ambiguous: it often holds 16-bit values.
    if not jnp.issubdtype(dtype, jnp.floating):
        raise UserError(
            f"The waveform must contain floats from -1 to 1, or int16, not {dtype}. "
            "Divide it by its full scale."
        )
    return jnp.asarray(waveform, jnp.float32)


def to_mono_waveform(waveform: ArrayLike) -> Array:
    """Applies `to_float_waveform`, and requires the shape `[samples]`."""
    waveform = to_float_waveform(waveform)
    if waveform.ndim != 1:
        raise UserError(
            f"The waveform's shape is {waveform.shape}, but must be [samples]. "
            "Average the channels, and use jax.vmap for several clips."
        )
    return waveform


def to_sample_count(duration_ms: float, rate_hz: int) -> int:
    """Rounds down, as Kaldi does: 25 ms at 44.1 kHz is 1,102 samples."""
    return int(rate_hz * duration_ms / 1000)


def compute_kaldi_stft(waveform: ArrayLike, window: np.ndarray, *, hop: int) -> Array:
    """Maps `[..., samples]` to complex `[..., frames, bins]`. Incomplete frames are dropped."""
    waveform, window_length = jnp.atleast_1d(to_float_waveform(waveform)), len(window)
    if waveform.shape[-1] < window_length:
        raise UserError(
            f"The waveform's shape is {waveform.shape}, but a window requires {window_length} "
            "samples on the last axis. Move time to the last axis, or repeat a short clip."
        )
    fft_size = _get_fft_size(window_length)
    starts = np.arange(0, waveform.shape[-1] - window_length + 1, hop)
    dc_offsets = _slice_frames(waveform, starts, window_length).mean(axis=-1, keepdims=True)
    # Per-frame pre-emphasis would differ only in a frame's first sample, where the window is 0.
    waveform = waveform - PREEMPHASIS * jnp.roll(waveform, 1, axis=-1)
    frames = _slice_frames(waveform, starts, fft_size) - (1 - PREEMPHASIS) * dc_offsets
    return jnp.fft.rfft(frames * np.pad(window, (0, fft_size - window_length)))


def compute_precise_kaldi_power(waveform: Array, window: np.ndarray, *, hop: int) -> Array:
    """Maps `[samples]` to the power of `compute_kaldi_stft`, with far less rounding error.

    A float32 FFT's error is relative to the complete frame, so it distorts a loud frame's weakest
    bins. Here the transform is one matrix, and both factors are split into a coarse part, whose
    product is exact in float32, and a small remainder.
    """
    window_length = len(window)
    basis = np.eye(window_length) - 1 / window_length  # removes the DC offset
    basis -= PREEMPHASIS * np.roll(basis, 1, axis=1)
    spectra = np.fft.rfft(basis * window, _get_fft_size(window_length))
    matrix = np.hstack([spectra.real, spectra.imag])
    frame_count = (len(waveform) - window_length) // hop + 1
    frames = frame_waveform(waveform, frame_count=frame_count, hop=hop, frame_length=window_length)
    coarse_matrix, coarse_frames = np.round(matrix * 2**8) / 2**8, jnp.round(frames * 2**7) / 2**7

    def multiply_matrices(lhs: Array, rhs: np.ndarray) -> Array:
        return jnp.matmul(lhs, rhs.astype(np.float32), precision="highest")

    remainder = multiply_matrices(frames - coarse_frames, coarse_matrix)
    remainder += multiply_matrices(frames, matrix - coarse_matrix)
    squares = (multiply_matrices(coarse_frames, coarse_matrix) + remainder) ** 2
    return squares[:, : spectra.shape[1]] + squares[:, spectra.shape[1] :]


def compute_log_energies(
    power: Array, band_count: int, rate_hz: int, noise_power: np.ndarray | None = None
) -> Array:
    """Maps `[..., bins]` of power to log mel energies, with `[bins]` of `noise_power` added."""
    filters = make_mel_filters(power.shape[-1], band_count=band_count, rate_hz=rate_hz)
    energies = jnp.matmul(power, filters, precision="highest")
    if noise_power is not None:
        energies += noise_power @ filters
    return jnp.log(jnp.maximum(energies, np.finfo(np.float32).eps))


def frame_waveform(waveform: Array, *, frame_count: int, hop: int, frame_length: int) -> Array:
    """Maps `[..., samples]` to zero-padded `[..., frame_count, frame_length]` without a gather."""
    hops_per_frame = -(-frame_length // hop)
    waveform = jnp.pad(waveform, [(0, 0)] * (waveform.ndim - 1) + [(0, frame_length + hop)])
    samples = waveform[..., : (frame_count + hops_per_frame - 1) * hop]
    hops = samples.reshape(*waveform.shape[:-1], -1, hop)
    slices = [hops[..., offset : offset + frame_count, :] for offset in range(hops_per_frame)]
    slices[-1] = slices[-1][..., : frame_length - (hops_per_frame - 1) * hop]
    return jnp.concatenate(slices, axis=-1)


def compute_stft_magnitudes(
    waveform: Array, window: np.ndarray, *, hop: int, fft_size: int
) -> Array:
    """Maps `[samples]` to `[frames, fft_size // 2 + 1]`, with a finite gradient at 0."""
    waveform = to_mono_waveform(waveform)
    frame_count = (len(waveform) - len(window)) // hop + 1
    frames = frame_waveform(waveform, frame_count=frame_count, hop=hop, frame_length=fft_size)
    spectra = jnp.fft.rfft(frames * np.pad(window, (0, fft_size - len(window))).astype(np.float32))
    return jnp.sqrt(spectra.real**2 + spectra.imag**2 + 1e-20)


def make_mel_filters(bin_count: int, *, band_count: int, rate_hz: int) -> np.ndarray:
    """Returns triangular filters evenly spaced in mel from 20 Hz to Nyquist, `[bins, bands]`."""
    mels = np.log1p(np.linspace(0, rate_hz / 2, bin_count) / 700)
    min_mel = np.log1p(MIN_FREQUENCY_HZ / 700)
    edges, step = np.linspace(min_mel, mels[-1], band_count + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / step).astype(np.float32)


@front_end()
def log_mel(
    wave: ArrayLike,
    *,
    rate_hz: int = 44100,
    window_ms: float = 25.0,
    shift_ms: float = 10.0,
    bands: int = 40,
    noise_floor_lsb: float = 0.0,
    add_mean: bool = False,
) -> Array:
    """Computes a log mel spectrogram. The defaults are those of Jung et al. (2017), section 3.1.

    The framing is Kaldi's: DC removal, pre-emphasis of 0.97, the Povey window, the 16-bit sample
    scale, and no incomplete frames.

    Args:
      wave: Waveforms, `[..., samples]`, as int16 or as floats with full scale at 1.
      rate_hz: The sample rate.
      window_ms: The frame length.
      shift_ms: The hop between frames.
      bands: The number of mel bands, from 20 Hz to the Nyquist frequency.
      noise_floor_lsb: The standard deviation, in 16-bit steps, of the dither whose expected energy
        is added. This masks digital silence and quantisation noise deterministically.
      add_mean: Whether to append the mean of the channels as a last channel. It requires `wave` to
        be `[..., channels, samples]`.

    Returns:
      Natural logarithms of the mel energies, `[..., frames, bands]`.

    Raises:
      UserError: If `wave` has another integer type, or is shorter than one frame.
    """
    window_length, hop = to_sample_count(window_ms, rate_hz), to_sample_count(shift_ms, rate_hz)
    spectra = compute_kaldi_stft(wave, _make_povey_window(window_length), hop=hop)
    if add_mean:  # the STFT is linear, so this is the STFT of the channels' mean
        spectra = jnp.concatenate([spectra, spectra.mean(axis=-3, keepdims=True)], axis=-3)
    noise_power = noise_floor_lsb**2 * _compute_dither_power(window_length)
    return compute_log_energies(spectra.real**2 + spectra.imag**2, bands, rate_hz, noise_power)


@front_end()
def mfcc(log_energies: ArrayLike, *, coefficients: int = 20) -> Array:
    """Computes mel-frequency cepstral coefficients, with Kaldi's DCT and lifter.

    Args:
      log_energies: Log mel energies, `[..., bands]`.
      coefficients: The number of coefficients, including the zeroth.

    Returns:
      The liftered cepstra, `[..., coefficients]`.
    """
    band_count = np.shape(log_energies)[-1]
    order = np.arange(coefficients)
    cosines = np.cos(np.pi / band_count * (np.arange(band_count)[:, None] + 0.5) * order)
    scale = np.sqrt(np.where(order == 0, 1, 2) / band_count)
    lifter = 1 + LIFTER / 2 * np.sin(np.pi * order / LIFTER)
    return jnp.matmul(log_energies, cosines * scale * lifter, precision="highest")


def add_deltas(frames: ArrayLike) -> Array:
    """Appends deltas and delta-deltas. A delta is a regression over two frames on each side.

    Args:
      frames: Features, `[..., frames, n]`. The edge frames are repeated as padding.

    Returns:
      The features, their deltas and their delta-deltas, `[..., frames, 3 * n]`.
    """
    frames = jnp.asarray(frames)
    frame_count = frames.shape[-2]
    indices = np.arange(-DELTA_CONTEXT_FRAME_COUNT, frame_count + DELTA_CONTEXT_FRAME_COUNT)

    def compute_deltas(x: Array) -> Array:
        return (x[..., 3:-1, :] - x[..., 1:-3, :] + 2 * (x[..., 4:, :] - x[..., :-4, :])) / 10

    deltas = compute_deltas(frames[..., indices.clip(0, frame_count - 1), :])
    return jnp.concatenate([frames, deltas[..., 2:-2, :], compute_deltas(deltas)], axis=-1)


def _slice_frames(waveform: Array, starts: np.ndarray, length: int) -> Array:
    """Returns `[..., len(starts), length]`, with zeros beyond the end of the waveform."""
    x = jnp.pad(waveform, [(0, 0)] * (waveform.ndim - 1) + [(0, length)])
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(x, start, length, -1), 0, -2)(starts)


def _make_povey_window(window_length: int) -> np.ndarray:
    return (FULL_SCALE * np.hanning(window_length) ** 0.85).astype(np.float32)


def _get_fft_size(window_length: int) -> int:
    return 1 << (window_length - 1).bit_length()


def _compute_dither_power(window_length: int) -> np.ndarray:
    """Returns the expected power spectrum of white noise whose standard deviation is 1 LSB."""
    window = _make_povey_window(window_length) / FULL_SCALE
    cosines = np.cos(np.linspace(0, np.pi, _get_fft_size(window_length) // 2 + 1))
    lag_0, lag_1 = window @ window, window[1:] @ window[:-1]
    return (1 + PREEMPHASIS**2) * lag_0 - 2 * PREEMPHASIS * lag_1 * cosines
