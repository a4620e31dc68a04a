"""Acoustic fingerprints and landmarks, invariant to format, sample rate, gain and codec delay.

Both encode the group delay of each frequency relative to its neighbours. For noise and events this
differs between recordings, even if their spectral envelopes are equal. A stationary tone has no
group delay, so hum and frequency response contribute nothing.

A fingerprint covers the start of a clip. With too little detail it is a hash of the samples.

A landmark covers a short window around a peak of the energy from 100 to 900 Hz. The audio
determines these positions, so clips that share audio have the same landmarks at any offset.

Saved models store both, so a change to either computation requires a new model format.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FINGERPRINT_BITS = 256
FINGERPRINT_BYTES = FINGERPRINT_BITS // 8 + 1
"""The bits, followed by the maximum Hamming distance of a duplicate."""
FINGERPRINT_DURATION_S = 4
"""The duration that a fingerprint covers, from the first sample above dither."""

_PERIOD_S = 0.4  # so bins are 2.5 Hz apart
_LOWEST_BIN = 16
_BAND_COUNT, _BINS_PER_BAND = 20, 20
_BINS_PER_RANGE = _BAND_COUNT * _BINS_PER_BAND  # 40 to 1,040 Hz, which codecs preserve best
_RANGE_COUNT = 3  # the higher ranges are for high-pass filtered audio
_MIN_RANGE_LEVEL = 10 ** (-30 / 20)
_CODEC_EDGE_S, _CODEC_EDGE_LEVEL = 0.3, 0.2  # upper bounds on codec padding at each end
_MIN_DECIMATED_RATE_HZ = 40_000  # for speed; the frequencies that alias have little energy
_FADE_S = 0.06
_MIN_SPREAD_S = 0.005
_FLATNESS_RANGE = 0.3, 0.6  # spectral flatness: lower for a tonal band, 0.8 for noise
_MIN_MEDIAN_TO_RMS = 0.42  # of the features' magnitudes; 0.67 for noise
_FIRST_LAG = 20  # lower lags follow the temporal envelope, which different clips may share
# White noise has a detail of 0.9, and two clips of it differ in 128 bits with a standard deviation
# of 8. With less detail the bits are correlated. These tolerances are 7 standard deviations from
# chance.
_DETAIL_RANGE, _TOLERANCE_RANGE = (0.38, 0.7), (28, 68)

LANDMARK_BITS = 96
LANDMARK_BYTES = 4 + LANDMARK_BITS // 8
"""The size of a landmark, a row of uint32: its time in ms, followed by its bits."""

_MIN_RATE_HZ = 2000  # of the decimated signal, which is below twice this
_FILTER_S = 0.0072
_WINDOW_S = 0.2
_LANDMARK_BINS = slice(20, 180)  # 100 to 900 Hz
_ENVELOPE_HOP = 8  # in decimated samples
_ENVELOPE_WINDOW_S = 0.024
_PEAK_RADIUS_S = 0.11
_MIN_DETAIL = 0.2
_CHUNK_S = 30  # bounds the decimated signal that is buffered
_LOOP_LANDMARK_COUNT = 16  # a repetition within this many landmarks, about 4 s, is a loop
_LOOP_DISTANCE = 26
_MATMUL_SIZE = 2**18  # multiply-adds; OpenBLAS starts its own threads for larger products


def compute_fingerprints(clips: Sequence[tuple[np.ndarray, int]]) -> list[bytes]:
    """Returns the fingerprint of each pair of float32 `[samples]` and sample rate."""
    features, detail = compute_features(_select_range(_compute_spectra(clips)), FINGERPRINT_BITS)
    tolerance = np.interp(detail, _DETAIL_RANGE, _TOLERANCE_RANGE, left=0).astype(np.uint8)
    rows = np.column_stack([np.packbits(features > 0, axis=1), tolerance])
    pairs = zip(rows, clips, strict=True)
    return [row.tobytes() if row[-1] else _hash_samples(clip[0]) for row, clip in pairs]


def compute_features(spectra: np.ndarray, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Fourier transform of group delay, `[rows, feature_count]`, and its detail."""
    # `spectra` is `[rows, 2, bins]`: the spectra of a waveform and of its product with the time in
    # seconds. `bins` is a multiple of 20. The detail, `[rows]`, is the median feature magnitude, or
    # 0 where a few features dominate, as for a pulse train or a chirp.
    row_count, _, bin_count = spectra.shape
    bands = spectra.reshape(row_count, 2, bin_count // _BINS_PER_BAND, _BINS_PER_BAND)
    group_delay = _compute_group_delay(bands[:, 0], bands[:, 1]).reshape(row_count, bin_count)
    first_lag = bin_count * _FIRST_LAG // _BINS_PER_RANGE
    lags = np.fft.rfft(group_delay)[:, first_lag : first_lag + feature_count // 2]
    features = np.concatenate([lags.real, lags.imag], axis=1)
    detail = np.sort(np.abs(features), axis=1)[:, feature_count // 2]
    return features, detail * (detail > _MIN_MEDIAN_TO_RMS * features.std(axis=1))


def stack_fingerprints(fingerprints: Iterable[bytes]) -> np.ndarray:
    """Returns `[clips, FINGERPRINT_BYTES]`, omitting empty fingerprints."""
    return np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, FINGERPRINT_BYTES)


def find_first_above(samples: np.ndarray, threshold: float) -> int:
    """Returns the index of the first magnitude above `threshold`, or `len(samples)`."""
    if abs(samples[0]) > threshold:
        return 0
    for prefix in (samples[:256], samples):  # the index is usually small
        is_above = np.abs(prefix) > threshold
        if is_above[index := int(is_above.argmax())]:
            return index
    return len(samples)


def _hash_samples(samples: np.ndarray) -> bytes:
    """Returns a fingerprint with a tolerance of 0, which matches only identical samples."""
    return hashlib.sha256(np.ascontiguousarray(samples).data).digest() + b"\0"


def _fold_periods(samples: np.ndarray, rate_hz: float) -> np.ndarray:
    """Sums the periods of `[samples]` and of its product with time, giving `[2, period]`."""
    # The short transforms of these sums sample the spectra of the entire waveform exactly.
    if rate_hz >= _MIN_DECIMATED_RATE_HZ and len(samples) > 1:
        samples, rate_hz = samples[:-1:2] + samples[1::2], rate_hz / 2
    samples = _trim_quiet_edges(samples, round(_CODEC_EDGE_S * rate_hz))
    sample_count, period = len(samples), round(_PERIOD_S * rate_hz)
    frames = np.zeros((-(-sample_count // period), period), np.float32)
    waveform = frames.reshape(-1)[:sample_count]
    np.subtract(samples, np.einsum("t->", samples) / sample_count, out=waveform)
    fade = _make_fade_in(min(round(_FADE_S * rate_hz), sample_count // 4))
    waveform[: len(fade)] *= fade
    waveform[sample_count - len(fade) :] *= fade[::-1]
    starts_s = (np.arange(len(frames), dtype=np.float32) * period - sample_count / 2) / rate_hz
    sums = np.empty((2, period), np.float32)
    frames.sum(axis=0, out=sums[0])
    np.einsum("f,fp->p", starts_s, frames, out=sums[1])
    sums[1] += _make_times_s(period, rate_hz) * sums[0]
    return sums


def _compute_spectra(clips: Sequence[tuple[np.ndarray, int]]) -> np.ndarray:
    """Returns `[clips, 2, bins]`, the input of `compute_features`."""
    spectra = np.zeros((len(clips), 2, _RANGE_COUNT * _BINS_PER_RANGE), np.complex64)
    for rate_hz in {rate_hz for _, rate_hz in clips}:
        indices = [index for index, clip in enumerate(clips) if clip[1] == rate_hz]
        # NumPy transforms four rows at once three times as fast, and a few still fit the cache.
        for batch_indices in (indices[start : start + 4] for start in range(0, len(indices), 4)):
            sums = np.concatenate([_fold_periods(*clips[index]) for index in batch_indices])
            bins = np.fft.rfft(sums, norm="forward")[:, _LOWEST_BIN:][:, : spectra.shape[2]]
            spectra[batch_indices, :, : bins.shape[1]] = bins.reshape(len(batch_indices), 2, -1)
    return spectra


def _select_range(spectra: np.ndarray) -> np.ndarray:
    """Returns each clip's lowest frequency range with energy: `[clips, 2, _BINS_PER_RANGE]`."""
    ranges = spectra.reshape(len(spectra), 2, _RANGE_COUNT, _BINS_PER_RANGE)
    medians = np.sort(np.abs(ranges[:, 0]), axis=-1)[..., _BINS_PER_RANGE // 2]
    has_energy = medians >= _MIN_RANGE_LEVEL * medians.max(axis=1, keepdims=True)
    return ranges[np.arange(len(spectra)), :, has_energy.argmax(axis=1)]


def _compute_group_delay(spectrum: np.ndarray, ramp_spectrum: np.ndarray) -> np.ndarray:
    """Returns `[clips, bands, bins]` from -1/2 to 1/2, near 0 for bins with little energy."""
    magnitude = np.abs(spectrum)
    power = magnitude**2
    band_power = power.mean(axis=-1, keepdims=True) + 1e-30
    # Time is measured from each band's energy centroid, in units of its standard deviation.
    centroid_s = (ramp_spectrum * spectrum.conj()).real.mean(axis=-1, keepdims=True) / band_power
    ramp_spectrum = ramp_spectrum - spectrum * centroid_s
    ramp_power = np.abs(ramp_spectrum) ** 2
    variance = ramp_power.mean(axis=-1, keepdims=True) / band_power + _MIN_SPREAD_S**2
    # Codecs distort the weak bins of a band, and quantisation distorts the weak bands. The last
    # term masks the spectral leakage of a pure tone.
    quantiles = np.sort(band_power, axis=1)
    upper_quartile, max_power = quantiles[:, [-quantiles.shape[1] // 4]], quantiles[:, [-1]]
    floor = 4 * band_power + 0.1 * upper_quartile + 1e-7 * max_power
    # The amplitude modulation of a hum is similar in many clips, so tonal bands get no weight.
    flatness = magnitude.mean(axis=-1, keepdims=True) ** 2 / band_power
    weight = np.interp(flatness, _FLATNESS_RANGE, (0, 1)).astype(np.float32)
    group_delay = (ramp_spectrum * spectrum.conj()).real * (weight / np.sqrt(variance))
    return group_delay / (power + ramp_power / variance + floor)


def _trim_quiet_edges(samples: np.ndarray, edge_length: int) -> np.ndarray:
    """Trims quiet edges, so that the fades align in a delayed or padded duplicate."""
    head, tail = samples[:edge_length], samples[-edge_length:]
    start = find_first_above(head, _CODEC_EDGE_LEVEL * np.abs(head).max())
    tail_length = find_first_above(tail[::-1], _CODEC_EDGE_LEVEL * np.abs(tail).max())
    return samples[min(start, len(samples) - 1) : max(len(samples) - tail_length, start + 1)]


@functools.lru_cache(16)
def _make_times_s(sample_count: int, rate_hz: float) -> np.ndarray:
    return np.arange(sample_count, dtype=np.float32) / rate_hz


@functools.lru_cache(16)
def _make_fade_in(length: int) -> np.ndarray:
    return np.sin(np.linspace(0, np.pi / 2, length, dtype=np.float32)) ** 2


class _FilterBank(NamedTuple):
    """The filters for one input sample rate."""

    rate_hz: float  # after decimation
    factor: int
    band_filter: np.ndarray  # see `_make_filter_matrix`
    envelope_filter: np.ndarray
    windows: np.ndarray  # [2, samples]: a Hann window, and that multiplied by the time


class LandmarkExtractor:
    """Computes the landmarks of one clip from consecutive blocks, in bounded working memory."""

    def __init__(self, rate_hz: int) -> None:
        self._filter_bank = _make_filter_bank(rate_hz)
        self._input = np.zeros(0, np.float32)  # not yet decimated
        self._signal = np.zeros(0, np.float32)  # decimated, not yet searched for peaks
        self._signal_start = 0
        self.chunks: list[bytes] = []  # the landmarks of the signal searched so far

    def add_samples(self, samples: np.ndarray) -> None:
        """Appends mono float32 `[samples]`."""
        if self._filter_bank.rate_hz < _MIN_RATE_HZ:
            return
        if len(self._input):
            samples = np.concatenate([self._input, samples])
        decimated_samples = _decimate_signal(samples, self._filter_bank.band_filter)
        self._input = samples[len(decimated_samples) * self._filter_bank.factor :].copy()
        self._signal = np.concatenate([self._signal, decimated_samples])
        if len(self._signal) >= _CHUNK_S * self._filter_bank.rate_hz:
            _flush_extractors([self])

    def consume_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Consumes the buffered signal. Returns its peaks' times in ms and `[peaks, 2, bins]`."""
        filters, signal = self._filter_bank, self._signal
        radius = round(_PEAK_RADIUS_S * filters.rate_hz / _ENVELOPE_HOP)
        filter_length = len(filters.envelope_filter)
        envelope_size = (len(signal) - filter_length) // _ENVELOPE_HOP + 1
        if envelope_size <= 2 * radius:
            bin_count = _LANDMARK_BINS.stop - _LANDMARK_BINS.start
            return np.zeros(0), np.zeros((0, 2, bin_count), np.complex64)
        energy = np.zeros(len(signal) + 2 * filter_length, np.float32)
        np.square(signal, out=energy[: len(signal)])
        envelope = _decimate_signal(energy, filters.envelope_filter)[:envelope_size]
        centres = _find_peaks(envelope, radius) * _ENVELOPE_HOP + filter_length // 2
        times_ms = (self._signal_start + centres) * (1000 / filters.rate_hz)
        window_length = filters.windows.shape[1]
        frames = sliding_window_view(signal, window_length)[centres - window_length // 2, None]
        consumed_count = (envelope_size - 2 * radius) * _ENVELOPE_HOP
        self._signal = signal[consumed_count:]
        self._signal_start += consumed_count
        return times_ms, np.fft.rfft(frames * filters.windows, norm="forward")[..., _LANDMARK_BINS]


def finalise_landmarks(extractors: Sequence[LandmarkExtractor]) -> list[bytes]:
    """Returns each clip's landmarks in time order, as the bytes of their rows."""
    _flush_extractors(extractors)
    clips = (b"".join(extractor.chunks) for extractor in extractors)
    return [_remove_loops(parse_landmarks(clip)).tobytes() for clip in clips]


def parse_landmarks(data: bytes) -> np.ndarray:
    """Returns a read-only view of `data` as uint32 `[landmarks, 4]`."""
    return np.frombuffer(data, np.uint32).reshape(-1, LANDMARK_BYTES // 4)


def _flush_extractors(extractors: Sequence[LandmarkExtractor]) -> None:
    """Processes a batch, since NumPy's overhead would dominate for one short clip."""
    times_ms, spectra = zip(*(extractor.consume_windows() for extractor in extractors), strict=True)
    features, detail = compute_features(np.concatenate(spectra), LANDMARK_BITS)
    words = np.packbits(features > 0, axis=1).view(np.uint32)
    landmarks = np.column_stack([np.concatenate(times_ms).astype(np.uint32), words])
    start = 0
    for extractor, clip_times_ms in zip(extractors, times_ms, strict=True):
        rows = slice(start, start := start + len(clip_times_ms))
        extractor.chunks.append(landmarks[rows][detail[rows] >= _MIN_DETAIL].tobytes())


def _find_peaks(envelope: np.ndarray, radius: int) -> np.ndarray:
    """Returns the indices whose value exceeds all others within `radius`, excluding the margins."""
    maxima, width = envelope, 1  # maxima[i] covers envelope[i : i + width]
    while width < radius:
        step = min(width, radius - width)
        maxima, width = np.maximum(maxima[:-step], maxima[step:]), width + step
    neighbours = np.maximum(maxima[: -radius - 1], maxima[radius + 1 :])
    return np.flatnonzero(envelope[radius:-radius] > neighbours) + radius


def _remove_loops(landmarks: np.ndarray) -> np.ndarray:
    """Drops landmarks that repeat: a periodic signal identifies no recording."""
    if (landmark_count := len(landmarks)) < 2:
        return landmarks
    words = landmarks[:, 1:]
    lags = np.arange(1, min(landmark_count, _LOOP_LANDMARK_COUNT + 1))
    next_indices = np.arange(landmark_count)[:, None] + lags
    different_bits = words[:, None] ^ words.take(next_indices, 0, mode="clip")
    distances = np.einsum("lnw->ln", np.bitwise_count(different_bits))
    is_match = (distances <= _LOOP_DISTANCE) & (next_indices < landmark_count)
    is_repeated = is_match.any(axis=1)
    is_repeated[next_indices[is_match]] = True
    return landmarks[~is_repeated]


def _decimate_signal(samples: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies the filter of `_make_filter_matrix` without padding, omitting the last outputs."""
    # As a matrix product this is ten times as fast as soxr, and needs no setup for each clip.
    block_size, column_count = matrix.shape
    blocks = samples[: len(samples) // block_size * block_size].reshape(-1, block_size)
    stack_size = max(1, _MATMUL_SIZE // matrix.size)
    stacked_count = len(blocks) // stack_size * stack_size
    stacks = blocks[:stacked_count].reshape(-1, stack_size, block_size) @ matrix
    products = np.concatenate([stacks.reshape(-1, column_count), blocks[stacked_count:] @ matrix])
    return (products[:-1, : column_count // 2] + products[1:, column_count // 2 :]).ravel()


def _make_filter_matrix(coefficients: np.ndarray, factor: int) -> np.ndarray:
    """Returns the matrix that maps an input block to the previous and current output blocks."""
    # Output `i` is the inner product of `coefficients` and the samples from `i * factor` onward.
    length = len(coefficients)
    columns = [np.pad(coefficients, (shift, length - shift)) for shift in range(0, length, factor)]
    return np.hstack(np.split(np.stack(columns, axis=1), 2)).astype(np.float32)


@functools.lru_cache(16)
def _make_filter_bank(input_rate_hz: int) -> _FilterBank:
    # FFT bins have the same frequencies at every rate only for an integer window length.
    max_factor = max(1, input_rate_hz // _MIN_RATE_HZ)
    factor = min(
        range(max_factor, max_factor // 2, -1),
        key=lambda factor: round(abs(math.remainder(_WINDOW_S * input_rate_hz / factor, 1)), 1),
    )
    rate_hz = input_rate_hz / factor

    # Zeros pad the filter to a multiple of 16 phases, for which BLAS is twice as fast.
    phase_count = 16 * math.ceil(_FILTER_S * rate_hz / 16)
    times_s = _make_centred_times(phase_count * factor, input_rate_hz)
    kaiser = np.i0(8 * np.sqrt(np.maximum(1 - (2 * times_s / _FILTER_S) ** 2, 0))) - 1
    # A band-pass whose gain rises with frequency, to attenuate the rumble in most scenes.
    band_filter = kaiser * np.sinc(500 * times_s) * np.sin(2 * np.pi * 600 * times_s)

    phase_count = math.ceil(_ENVELOPE_WINDOW_S * rate_hz / _ENVELOPE_HOP)
    times_s = _make_centred_times(phase_count * _ENVELOPE_HOP, rate_hz)
    envelope_filter = np.maximum(np.cos(np.pi * times_s / _ENVELOPE_WINDOW_S), 0) ** 2

    times_s = _make_centred_times(round(_WINDOW_S * rate_hz), rate_hz)
    hann = np.cos(np.pi * times_s / _WINDOW_S) ** 2
    return _FilterBank(
        rate_hz,
        factor,
        _make_filter_matrix(band_filter / np.abs(band_filter).sum(), factor),
        _make_filter_matrix(envelope_filter, _ENVELOPE_HOP),
        np.stack([hann, hann * times_s]).astype(np.float32),
    )


def _make_centred_times(sample_count: int, rate_hz: float) -> np.ndarray:
    return (np.arange(sample_count) - (sample_count - 1) / 2) / rate_hz
