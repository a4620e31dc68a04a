"""Warns of input that is silent, or that differs from the training audio in bandwidth or level.

Scenes span 50 dB, so a change of gain leaves most clips within the range of the training set. A
clip's level is therefore compared with that of its predicted class, as is the mean of many clips.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax import threads
from asc_jax.data.audio import metering
from asc_jax.data.audio.reading import AudioSource, read_blocks, read_sample_rate, read_waveform
from asc_jax.data.audio.windows import to_mono
from asc_jax.data.corpus import Clip, format_names
from asc_jax.inference.predictions import ClipPrediction

COUNT_COLUMN, MIN_COLUMN, MEAN_COLUMN, MAX_COLUMN, VARIANCE_COLUMN = range(5)
"""The columns of a level summary, which is in dBFS and has one row per class."""

MIN_BANDWIDTH_FRACTION = 0.6  # of the training audio's bandwidth
_MAX_DISCARDED_FRACTION = 1 / 3  # of a class's power, above the model's Nyquist frequency
_BANDWIDTH_CLIP_COUNT, _BANDWIDTH_DURATION_S = 24, 10
_LEVEL_CLIP_COUNT, _MIN_LEVEL_CLIPS_PER_CLASS, _LEVEL_DURATION_S = 480, 8, 30
_MIN_LEVEL_SHIFT_CLIP_COUNT = 5


class LevelThresholds(NamedTuple):
    """Warning thresholds, which `python -m benchmarks.levels --choose` tunes on validation sets."""

    clip_db: float = 9  # of one clip, beyond the minimum or maximum level of its class
    mean_db: float = 7  # of the mean difference between many clips and their class means
    standard_deviations: float = 4  # of that mean difference, relative to its sampling error


DEFAULT_THRESHOLDS = LevelThresholds()


class InputMonitor(metering.Meter):
    """Measures the duration, level and bandwidth of one clip while it is decoded."""

    def __init__(self, training_bandwidth_hz: float = 0.0) -> None:
        super().__init__()
        self.duration_s = 0.0
        self._moments = np.zeros(3)  # the count, sum and energy of the non-zero samples
        self._training_bandwidth_hz = training_bandwidth_hz
        self._min_bandwidth_hz = MIN_BANDWIDTH_FRACTION * training_bandwidth_hz
        self._bandwidth_hz = 0.0
        self._is_band_limited = False  # by the sample rate or a filter, and not by a low level

    def add_block(self, block: np.ndarray, rate_hz: int) -> None:
        super().add_block(block, rate_hz)
        self.duration_s += len(block) / rate_hz
        waveform = to_mono(block)
        energy = np.einsum("s,s", waveform, waveform)
        self._moments += np.count_nonzero(waveform != 0), waveform.sum(), energy
        if rate_hz / 2 < self._min_bandwidth_hz:
            self._bandwidth_hz, self._is_band_limited = rate_hz / 2, True
        elif self._bandwidth_hz < self._min_bandwidth_hz:
            spectrum = metering.compute_spectrum(block)
            if (max_hz := metering.find_max_frequency_hz(spectrum, rate_hz)) > self._bandwidth_hz:
                self._bandwidth_hz = max_hz
                self._is_band_limited = metering.is_low_pass_filtered(spectrum)

    def compute_level_db(self) -> float | None:
        """Returns the power in dBFS without DC offset or zero padding, or None for silence."""
        if not self.is_audible:
            return None
        sample_count, sample_sum, energy = self._moments
        power = energy / sample_count - (sample_sum / sample_count) ** 2
        return float(10 * np.log10(max(power, metering.NOISE_FLOOR_POWER / 12)))

    def get_warning(self) -> str | None:
        """Returns a warning about silence or bandwidth, to follow the clip's name."""
        if silence_warning := self.describe_silence():
            if self.has_cancelling_channels:
                return f"{silence_warning} Select one with --channel=1, or channel=1 in Python."
            return f"{silence_warning} Its prediction is not meaningful."
        if self._is_band_limited and self._bandwidth_hz < self._min_bandwidth_hz:
            return (
                f"has no energy above {self._bandwidth_hz / 1000:.1f} kHz, but the bandwidth of "
                f"the model's training audio is {self._training_bandwidth_hz / 1000:.1f} kHz."
            )
        return None


class LevelShiftDetector:
    """Detects a mean level difference between many clips and their predicted classes."""

    def __init__(self, level_summary: np.ndarray | None) -> None:
        self._summary = np.zeros((0, 5)) if level_summary is None else level_summary
        self._class_counts, self._total_shift_db = np.zeros(len(self._summary)), 0.0

    def add_prediction(self, prediction: ClipPrediction) -> None:
        if prediction.level_db is None or not len(self._summary):
            return
        class_levels = self._summary[class_index := prediction.probabilities.argmax()]
        if class_levels[COUNT_COLUMN]:
            self._class_counts[class_index] += 1
            self._total_shift_db += prediction.level_db - float(class_levels[MEAN_COLUMN])

    def get_warning(self, thresholds: LevelThresholds = DEFAULT_THRESHOLDS) -> str | None:
        if (clip_count := self._class_counts.sum()) < _MIN_LEVEL_SHIFT_CLIP_COUNT:
            return None
        # All clips of a class may come from one site, so each class counts as a single sample.
        summary, class_fractions = self._summary, self._class_counts / clip_count
        variance = np.average(summary[:, VARIANCE_COLUMN], weights=summary[:, COUNT_COLUMN])
        standard_error_db = np.sqrt(variance * np.square(class_fractions).sum())
        limit_db = max(thresholds.mean_db, thresholds.standard_deviations * standard_error_db)
        if abs(shift_db := self._total_shift_db / clip_count) <= limit_db:
            return None
        return (
            f"This audio is on average {abs(shift_db):.0f} dB "
            f"{'louder' if shift_db > 0 else 'quieter'} than the training audio of its predicted "
            "classes, so the labels may be incorrect. This model depends on the absolute level: "
            "record at the gain of its training audio, or retrain with --config.keep_level=False."
        )


def get_integrity_warning(name: str, meter: metering.Meter) -> str | None:
    """Returns a warning if `meter` detected truncation or gaps in the recording `name`."""
    end_s = meter.truncated_at_s
    problems = [None if end_s is None else metering.describe_truncation(end_s), meter.gap_warning]
    return " ".join(f"'{name}' {problem}" for problem in problems if problem) or None


def get_level_warning(
    level_db: float | None,
    class_levels: np.ndarray,
    label: str,
    thresholds: LevelThresholds = DEFAULT_THRESHOLDS,
) -> str | None:
    """Returns a warning if `level_db` is an outlier for `class_levels`, the row of `label`."""
    if level_db is None or not class_levels[COUNT_COLUMN]:
        return None
    min_db, max_db = class_levels[MIN_COLUMN], class_levels[MAX_COLUMN]
    if min_db - thresholds.clip_db <= level_db <= max_db + thresholds.clip_db:
        return None
    direction = "louder" if level_db > class_levels[MEAN_COLUMN] else "quieter"
    return (
        f"has a level of {level_db:.0f} dBFS, far {direction} than the training audio of '{label}' "
        f"({min_db:.0f} to {max_db:.0f} dBFS). This model depends on the absolute level, so a "
        "different gain may change the label."
    )


def estimate_bandwidth_hz(clips: Sequence[Clip], rate_hz: int) -> float:
    """Returns the lower quartile of the bandwidths of a sample of `clips`, read at `rate_hz`."""
    sampled_clips = _subsample_clips(clips, _BANDWIDTH_CLIP_COUNT)
    spectra = (metering.compute_spectrum(_read_excerpt(clip, rate_hz)) for clip in sampled_clips)
    bandwidths_hz = [metering.find_max_frequency_hz(spectrum, rate_hz) for spectrum in spectra]
    return float(np.quantile(bandwidths_hz, 0.25))


def generate_bandwidth_warnings(clips: Sequence[Clip], rate_hz: int) -> Iterator[str]:
    """Yields a warning if resampling to `rate_hz` discards a large fraction of a class's power."""
    clips_by_class = collections.defaultdict(list)
    for clip in clips:
        if clip.rate_hz > rate_hz:
            clips_by_class[str(clip.label)].append(clip)

    def measure_discarded_fraction(clip: Clip) -> float:
        excerpt = _read_excerpt(clip, clip.rate_hz)
        return metering.compute_power_fraction_above(excerpt, clip.rate_hz, rate_hz / 2)

    count_per_class = max(3, _BANDWIDTH_CLIP_COUNT // max(1, len(clips_by_class)))
    fractions = {}
    for label, class_clips in clips_by_class.items():
        sampled_clips = _subsample_clips(class_clips, count_per_class)
        fractions[label] = np.mean([measure_discarded_fraction(clip) for clip in sampled_clips])
    if labels := sorted(label for label in fractions if fractions[label] > _MAX_DISCARDED_FRACTION):
        max_hz = max(clip.rate_hz for label in labels for clip in clips_by_class[label]) / 2
        yield (
            f"This system resamples to {rate_hz} Hz, so the band from {rate_hz / 2000:g} kHz to "
            f"{max_hz / 1000:g} kHz is discarded. It holds up to {max(fractions.values()):.0%} of "
            f"the power of {format_names(labels)}. Use a higher sample rate, or slow down the "
            "recordings."
        )


def summarise_levels(clips: Sequence[Clip], classes: Sequence[str]) -> np.ndarray:
    """Returns the level summary, `[classes, 5]`, of a sample of each class."""
    count_per_class = max(_MIN_LEVEL_CLIPS_PER_CLASS, _LEVEL_CLIP_COUNT // len(classes))
    clips_by_class = collections.defaultdict(list)
    # Digest order selects nearly the same clips in every fold, so their levels are cached.
    for clip in sorted(clips, key=lambda clip: clip.digest):
        clips_by_class[str(clip.label)].append(clip)
    summary = np.zeros((len(classes), 5), np.float32)
    for row, label in zip(summary, classes, strict=True):
        sampled_clips = clips_by_class[label][:count_per_class]
        measurements = threads.map_with_prefetch(_get_level_db, sampled_clips)
        if levels := [level for level in measurements if level is not None]:
            row[:] = len(levels), min(levels), np.mean(levels), max(levels), np.var(levels)
    return summary


def merge_level_summaries(summaries: Iterable[np.ndarray | None]) -> np.ndarray | None:
    """Merges the summaries of several folds or runs. Returns None if all of them are None."""
    if not (arrays := [summary for summary in summaries if summary is not None]):
        return None
    levels = np.stack(arrays)
    counts = levels[..., COUNT_COLUMN]
    summary = (levels * counts[..., None]).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)[:, None]
    summary[:, MIN_COLUMN] = levels[..., MIN_COLUMN].min(axis=0, where=counts > 0, initial=999)
    summary[:, MAX_COLUMN] = levels[..., MAX_COLUMN].max(axis=0, where=counts > 0, initial=-999)
    return summary


def _subsample_clips(clips: Sequence[Clip], max_count: int) -> Sequence[Clip]:
    return clips[:: -(-len(clips) // max_count)]


def _read_excerpt(clip: Clip, rate_hz: int) -> np.ndarray:
    start_s = clip.start_s or 0
    end_s = min(clip.end_s or np.inf, start_s + _BANDWIDTH_DURATION_S)
    return read_waveform(clip.path, rate_hz, start_s=start_s, end_s=end_s)


def _get_level_db(clip: Clip) -> float | None:
    measure_level = _measure_level_db_cached if isinstance(clip.path, Path) else _measure_level_db
    start_s = clip.start_s or 0
    end_s = min(clip.end_s or np.inf, start_s + _LEVEL_DURATION_S)
    return measure_level(clip.path, start_s, end_s, clip.digest)  # type: ignore[arg-type]


def _measure_level_db(
    source: AudioSource, start_s: float, end_s: float, digest: str
) -> float | None:
    """Measures a time range of `source`. `digest` is only part of the cache key."""
    monitor, rate_hz = InputMonitor(), read_sample_rate(source)
    for _ in read_blocks(source, rate_hz=rate_hz, start_s=start_s, end_s=end_s, meter=monitor):
        pass
    return monitor.compute_level_db()


_measure_level_db_cached = functools.lru_cache(4096)(_measure_level_db)
