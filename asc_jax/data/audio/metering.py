"""Measures whether audio is audible, and its bandwidth."""

import numpy as np

from asc_jax.data.audio.windows import iterate_slices, to_mono

PCM16_STEP = 2.0**-15
_MIN_MONO_POWER_FRACTION = 1e-3
"""Channels cancel if their mean has less than this fraction of their power."""

_CHUNK_SAMPLES = 4096

FRAME_SAMPLES = 512
NOISE_FLOOR_POWER = 2.0**-30
"""The power of white noise with a standard deviation of one 16-bit step."""

_LOUDEST_FRAME_COUNT = 8
# A filter has this attenuation around its cutoff. A quiet scene reaches the floor gradually.
_MIN_CUTOFF_DB = 22
# Below this bin the compared bands are a few bins wide, and the slope of rumble is as steep.
_MIN_CUTOFF_BIN = 16
_KAISER_WINDOW = np.kaiser(FRAME_SAMPLES, 14) / np.linalg.norm(np.kaiser(FRAME_SAMPLES, 14))


class Meter:
    """Accumulates the properties of a recording while `read_blocks` decodes it.

    Attributes:
      is_audible: Whether the mono downmix varies by more than a 16-bit step.
      has_cancelling_channels: Whether a channel is loud enough that an inaudible downmix is due to
        cancellation.
      truncated_at_s: The time at which a truncated file ends, or None. Set at the end of reading.
      gap_warning: A description of the gaps in the timestamps, to follow the recording's name, or
        "". Set at the end of reading.
    """

    def __init__(self) -> None:
        self.is_audible = False
        self.truncated_at_s: float | None = None
        self.gap_warning = ""
        self._has_nonzero_samples = self.has_cancelling_channels = False

    def add_block(self, block: np.ndarray, rate_hz: int) -> None:
        for chunk in iterate_slices(block, _CHUNK_SAMPLES):
            if self.is_audible:
                return
            # A DC offset counts as silence.
            channels = np.ascontiguousarray(chunk.T)
            peak_to_peak = max(float(channel.max() - channel.min()) for channel in channels)
            self._has_nonzero_samples |= bool(peak_to_peak or chunk[0].any())
            if peak_to_peak > 2.001 * PCM16_STEP:
                mono_waveform = to_mono(chunk)
                self.is_audible = len(channels) == 1 or bool(
                    np.ptp(mono_waveform) > 2.001 * PCM16_STEP
                    and mono_waveform.var() > _MIN_MONO_POWER_FRACTION * channels.var(1).mean()
                )
                self.has_cancelling_channels |= peak_to_peak > 256 * PCM16_STEP

    def describe_silence(self) -> str | None:
        """Returns why the audio is inaudible, as a predicate to follow its name, or None."""
        if self.is_audible:
            return None
        if self.has_cancelling_channels:
            return "is silent after downmixing: its channels cancel."
        if self._has_nonzero_samples:
            return "is silent: its samples vary by no more than a 16-bit step."
        return "is digital silence: all its samples are zero."


def describe_truncation(decoded_s: float) -> str:
    """Returns a predicate to follow the name of a truncated recording."""
    return f"is truncated or corrupt; the {decoded_s:.6g} s that can be decoded are used."


def compute_power_fraction_above(samples: np.ndarray, rate_hz: int, cutoff_hz: float) -> float:
    """Returns the fraction of the power above `cutoff_hz`, excluding the two lowest bins."""
    waveform = np.pad(to_mono(samples), (0, -len(samples) % _CHUNK_SAMPLES))
    frames = waveform.reshape(-1, _CHUNK_SAMPLES) * np.hanning(_CHUNK_SAMPLES).astype(np.float32)
    power = (np.abs(np.fft.rfft(frames)) ** 2).sum(axis=0)
    is_above = np.fft.rfftfreq(_CHUNK_SAMPLES, 1 / rate_hz) > cutoff_hz
    return float(power[is_above].sum() / max(power[2:].sum(), 1e-30))


def compute_spectrum(block: np.ndarray) -> np.ndarray:
    """Returns the mean power spectrum of the loudest frames of `[samples, channels]`."""
    frame_count = len(block) // FRAME_SAMPLES
    if not frame_count:
        return np.zeros(FRAME_SAMPLES // 2 + 1)
    frames = block[: frame_count * FRAME_SAMPLES].reshape(frame_count, FRAME_SAMPLES, -1)
    frames = frames[np.einsum("fsc,fsc->f", frames, frames).argsort()[-_LOUDEST_FRAME_COUNT:]]
    return (np.abs(np.fft.rfft(frames.mT * _KAISER_WINDOW)) ** 2).mean(axis=(0, 1))


def find_max_frequency_hz(spectrum: np.ndarray, rate_hz: int) -> float:
    """Returns the highest frequency whose power exceeds `NOISE_FLOOR_POWER`."""
    return _find_max_bin(spectrum) * rate_hz / FRAME_SAMPLES


def is_low_pass_filtered(spectrum: np.ndarray) -> bool:
    """Returns whether `spectrum` falls to the noise floor as steeply as after a filter."""
    max_bin = _find_max_bin(spectrum)
    passband = spectrum[int(0.75 * max_bin) : int(0.95 * max_bin) + 1]
    stopband = spectrum[int(1.05 * max_bin) + 1 : int(1.3 * max_bin) + 3]
    if max_bin < _MIN_CUTOFF_BIN or not len(stopband):
        return False
    # Float samples have no quantisation noise, so that of 16 bits is the minimum.
    floor = max(float(np.median(stopband)), NOISE_FLOOR_POWER / 12)
    return bool(np.median(passband) > floor * 10 ** (_MIN_CUTOFF_DB / 10))


def _find_max_bin(spectrum: np.ndarray) -> int:
    return int(np.flatnonzero(spectrum > NOISE_FLOOR_POWER).max(initial=0))
