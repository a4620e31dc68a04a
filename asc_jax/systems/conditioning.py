"""Conditions a model's input to match its training audio: silence, bandwidth, level and length.

Each step has a streaming form for NumPy blocks and a form with static shapes for JAX. The JAX form
moves digital silence to the end of the waveform, and returns the number of samples before it.
"""

import collections
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import soxr

from asc_jax import threads
from asc_jax.arrays import Array, Blocks, get_namespace, matmul
from asc_jax.complexity import front_end
from asc_jax.data.audio import metering
from asc_jax.data.audio.reading import read_blocks
from asc_jax.data.audio.windows import split_blocks
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError
from asc_jax.features import level
from asc_jax.features.spectral import frame_waveform
from asc_jax.storage.files import Tree

MIN_SILENCE_S = 0.5
"""A run of zeros of this length or more, in all channels, is digital silence."""
ZERO_THRESHOLD = 2.0**-24
"""Half the quantisation step of 24-bit PCM. Decoders and resamplers output less instead of 0."""

# As fractions of the bandwidth. Resamplers differ from each other above the stopband edge.
_PASSBAND_EDGE, _STOPBAND_EDGE, _STOPBAND_DB = 0.88, 0.94, 100
_FADE_DIVISOR = 3  # of the kernel's length: 9 ms at a bandwidth of 4 kHz
_MIN_CUTOFF_HZ, _CUTOFF_STEP_HZ = 3000, 500
_MAX_BANDWIDTH_FRACTION = 0.9  # of the Nyquist frequency; wider training audio is not filtered
_MIN_SEGMENT_S = 0.1
_SAMPLED_CLIP_COUNT, _MIN_CLIPS_PER_CLASS = 48, 3
_FILTER_BLOCK_SAMPLES = 64
_ZERO_BLOCK_SAMPLES = 2**18
_RESAMPLER_RADIUS = 112  # of soxr's impulse response, in samples at the lower rate
_MAX_RESAMPLER_SIZE = 2**20
_RESAMPLER_NOISE_THRESHOLD = 2.0**-20  # above soxr's rounding noise next to full-scale audio
_NOISE_FRAME_SAMPLES = 32

AudioReader = Callable[..., Blocks]
"""`read_blocks` bound to one clip. It takes `rate_hz` and `transform`."""


class Conditioning(NamedTuple):
    """The input conditioning of one fold, fitted on its training audio and saved with its model.

    Attributes:
      segment_s: The length of the segments over which features are pooled and the level is
        measured.
      bandwidth_hz: The bandwidth of the training audio, to which the input is low-pass filtered.
        0 disables the filter.
      normalise_level: Whether to remove the DC offset and normalise the RMS level.
    """

    segment_s: float
    bandwidth_hz: float
    normalise_level: bool

    @property
    def cutoff_hz(self) -> float:
        """The frequency at which the low-pass filter halves the amplitude."""
        return (_PASSBAND_EDGE + _STOPBAND_EDGE) / 2 * self.bandwidth_hz

    @classmethod
    def from_tree(cls, tree: Tree) -> Self:
        return cls(**{name: np.asarray(value).item() for name, value in tree.items()})


def fit_conditioning(
    clips: Sequence[Clip], *, rate_hz: int, max_segment_s: float, normalise_level: bool
) -> Conditioning:
    """Measures a sample of each class of the labelled training `clips`."""
    clips_by_class = collections.defaultdict(list)
    non_silent_clips = [clip for clip in clips if not clip.is_silent] or clips
    # Sorting by hash is random, but selects nearly the same clips in every fold.
    for clip in sorted(non_silent_clips, key=lambda clip: clip.digest):
        clips_by_class[clip.label].append(clip)
    clip_count = max(_MIN_CLIPS_PER_CLASS, _SAMPLED_CLIP_COUNT // len(clips_by_class))

    def measure_clip_with_cache(clip: Clip) -> tuple[float, np.ndarray]:
        measure_clip = _measure_file if isinstance(clip.path, Path) else _measure_clip
        return measure_clip(clip, rate_hz, max_segment_s)

    durations_s, spectra, rates_hz = [], [], []
    for class_clips in clips_by_class.values():
        measurements = threads.map_with_prefetch(measure_clip_with_cache, class_clips[:clip_count])
        class_durations_s, class_spectra = zip(*measurements, strict=True)
        durations_s += class_durations_s
        spectra.append(np.quantile(class_spectra, 0.5, axis=0, method="higher"))
        class_rates_hz = [clip.rate_hz or rate_hz for clip in class_clips]
        rates_hz.append(np.quantile(class_rates_hz, 0.75, method="higher"))
    # The maximum over classes keeps every band that some class uses.
    bandwidth_hz = _select_bandwidth_hz(np.max(spectra, axis=0), float(max(rates_hz)), rate_hz)
    segment_s = _select_segment_s(durations_s, max_segment_s)
    return Conditioning(segment_s, bandwidth_hz, normalise_level)


def make_reader(clip: Clip, **options: Any) -> AudioReader:
    """Binds `read_blocks` to a clip and to any further `options`."""
    return functools.partial(
        read_blocks, clip.path, start_s=clip.start_s, end_s=clip.end_s, **options
    )


def read_input(reader: AudioReader, conditioning: Conditioning | None, rate_hz: int) -> Blocks:
    """Reads one clip at `rate_hz`, in bounded memory, and applies `conditioning` if given."""
    if conditioning is None:
        return reader(rate_hz=rate_hz)
    blocks: Blocks = _read_without_silence(reader, rate_hz)
    if conditioning.bandwidth_hz:
        kernel = _design_filter(conditioning, rate_hz)
        blocks = _filter_blocks(_fade_blocks(blocks, len(kernel) // _FADE_DIVISOR), kernel)
    if conditioning.normalise_level:
        blocks = _normalise_blocks(blocks, round(conditioning.segment_s * rate_hz))
    return blocks


@front_end()
def condition_waveform(
    waveform: Array, conditioning: Conditioning, rate_hz: int, input_rate_hz: int | None = None
) -> tuple[Array, Array]:
    """Computes `read_input` of `[samples, channels]` in pure JAX, and counts the valid samples."""
    input_rate_hz = input_rate_hz or rate_hz
    min_length = _count_silence_samples(input_rate_hz)
    waveform, sample_count = jax.lax.cond(
        _may_have_silence(waveform, min_length),
        functools.partial(_move_silence_to_end, min_length=min_length),
        lambda waveform: (waveform, jnp.int32(len(waveform))),
        waveform,
    )
    if input_rate_hz != rate_hz:
        waveform = _restore_zeros(resample_waveform(waveform, input_rate_hz, rate_hz))
        sample_count = jnp.maximum(_scale_sample_count(sample_count, input_rate_hz, rate_hz), 1)
    elif not (conditioning.bandwidth_hz or conditioning.normalise_level):
        return waveform, sample_count
    indices = jnp.arange(len(waveform))
    mask = (indices < sample_count).astype(np.float32)[:, None]
    if conditioning.bandwidth_hz:
        kernel = _design_filter(conditioning, rate_hz)
        fade_size = len(kernel) // _FADE_DIVISOR
        fades = _compute_fade(indices, fade_size) * _compute_fade(
            sample_count - 1 - indices, fade_size
        )
        waveform = _filter_waveform(waveform * fades, kernel)
    if conditioning.normalise_level:
        waveform = _normalise_waveform(waveform, mask, round(conditioning.segment_s * rate_hz))
    return waveform * mask, sample_count


@front_end()
def resample_waveform(waveform: Array, input_rate_hz: int, rate_hz: int) -> Array:
    """Resamples `[samples, channels]` in pure JAX, with the impulse response of `read_blocks`."""
    if input_rate_hz == rate_hz:
        return waveform
    matrix, hop = measure_resampler(input_rate_hz, rate_hz)
    output_count = max(1, _scale_sample_count(len(waveform), input_rate_hz, rate_hz))
    outputs = _multiply_frames(waveform, matrix, hop, output_count)
    radius = (len(matrix) - hop) // 2
    onset_matrix = _measure_onset(input_rate_hz, rate_hz, radius)[:output_count, : len(waveform)]
    if not (onset_size := len(onset_matrix)):
        return outputs
    onset = outputs[:onset_size] + matmul(onset_matrix, waveform[:radius])
    return jnp.concatenate([onset, outputs[onset_size:]])


@functools.cache
def measure_resampler(input_rate_hz: int, rate_hz: int) -> tuple[np.ndarray, int]:
    """Returns soxr's polyphase filter as a matrix and a hop for `_multiply_frames`."""
    input_period, output_period = Fraction(input_rate_hz, rate_hz).as_integer_ratio()
    radius = math.ceil(_RESAMPLER_RADIUS * max(1, input_rate_hz / rate_hz))
    period_count = -(-_FILTER_BLOCK_SAMPLES // output_period)
    hop, column_count = period_count * input_period, period_count * output_period
    if (hop + 2 * radius) * column_count > _MAX_RESAMPLER_SIZE:
        raise UserError(
            f"rate_hz is {input_rate_hz}, whose ratio to the model's {rate_hz} Hz requires a "
            "resampling filter of over 4 MB. Use a standard rate, such as 16000, 44100 or 48000."
        )
    # One impulse for each phase, with `margin` periods of zeros on both sides.
    margin = period_count + math.ceil(radius / input_period)
    impulses = np.pad(
        np.eye(input_period, dtype=np.float32), [(margin * input_period,) * 2, (0, 0)]
    )
    responses = soxr.resample(impulses, input_rate_hz, rate_hz)
    periods, phases = np.divmod(np.arange(-radius, hop + radius)[:, None], input_period)
    return responses[(margin - periods) * output_period + np.arange(column_count), phases], hop


@functools.cache
def _measure_onset(input_rate_hz: int, rate_hz: int, radius: int) -> np.ndarray:
    """Returns soxr's deviation from a time-invariant filter at the start, `[outputs, radius]`."""
    # Between its stages, soxr drops any ringing that precedes the first sample.
    input_period, output_period = Fraction(input_rate_hz, rate_hz).as_integer_ratio()
    margin, impulses = math.ceil(radius / input_period), np.eye(2 * radius, radius, dtype="f")
    delayed_impulses = np.pad(impulses, [(margin * input_period, 0), (0, 0)])
    deviations = soxr.resample(impulses, input_rate_hz, rate_hz)
    deviations -= soxr.resample(delayed_impulses, input_rate_hz, rate_hz)[margin * output_period :]
    (rows,) = _find_nonzero(deviations, _RESAMPLER_NOISE_THRESHOLD).nonzero()
    return deviations[: rows.max(initial=-1) + 1]


def _scale_sample_count(sample_count: Array, input_rate_hz: int, rate_hz: int) -> Array:
    """Scales `sample_count` and rounds it, as soxr does, without overflowing an int32."""
    input_period, output_period = Fraction(input_rate_hz, rate_hz).as_integer_ratio()
    period_count, remainder = divmod(sample_count, input_period)
    remainder_count = (remainder * output_period + input_period // 2) // input_period
    return period_count * output_period + remainder_count


def _read_without_silence(reader: AudioReader, rate_hz: int) -> Iterator[np.ndarray]:
    """Removes silence at the stored rate, because resampling makes its edges nonzero."""
    is_resampled = False

    def transform_blocks(blocks: Blocks, stored_rate_hz: int) -> Iterator[np.ndarray]:
        nonlocal is_resampled
        is_resampled = stored_rate_hz != rate_hz
        return remove_silence(blocks, stored_rate_hz)

    blocks = iter(reader(rate_hz=rate_hz, transform=transform_blocks))
    blocks = itertools.chain([next(blocks)], blocks)  # The first block sets `is_resampled`.
    if not is_resampled:
        yield from blocks
        return
    for block, _ in split_blocks(blocks, _ZERO_BLOCK_SAMPLES, _ZERO_BLOCK_SAMPLES):
        may_have_noise = _may_have_silence(block, _NOISE_FRAME_SAMPLES, _RESAMPLER_NOISE_THRESHOLD)
        yield _restore_zeros(block) if may_have_noise else block


def _restore_zeros(waveform: Array) -> Array:
    """Zeroes each complete frame of `[samples, channels]` that has only a resampler's noise."""
    # That noise extends into a run of zeros by a length that depends on the resampler's blocks,
    # and `level.levelled` would count it as signal.
    xp, padding = get_namespace(waveform), (0, -len(waveform) % _NOISE_FRAME_SAMPLES)
    is_signal = _find_nonzero(waveform, _RESAMPLER_NOISE_THRESHOLD).astype(np.float32)
    frames = xp.pad(is_signal, padding, constant_values=1).reshape(-1, _NOISE_FRAME_SAMPLES)
    mask = xp.broadcast_to(frames.max(axis=1, keepdims=True), frames.shape)
    return waveform * mask.reshape(-1, 1)[: len(waveform)]


def remove_silence(blocks: Blocks, rate_hz: int) -> Iterator[np.ndarray]:
    """Removes digital silence, unless the entire clip is silent."""
    min_length = _count_silence_samples(rate_hz)
    trailing_zeros, sample_count, has_signal = None, 0, False
    for block in blocks:
        sample_count += len(block)
        if trailing_zeros is not None and len(trailing_zeros):
            block = np.concatenate([trailing_zeros, block])
        is_nonzero = _find_nonzero(block)
        end = len(block) - int(is_nonzero[::-1].argmax()) if is_nonzero.any() else 0
        # The next block may continue this run, and `min_length` samples suffice to detect it.
        trailing_zeros = block[end:][-min_length:]
        if end:
            has_signal = True
            samples, is_nonzero = block[:end], is_nonzero[:end]
            if _may_have_silence(samples, min_length):
                samples = samples[~_find_silence(is_nonzero, min_length)]
            yield samples
    assert trailing_zeros is not None
    if 0 < len(trailing_zeros) < min_length:
        yield trailing_zeros
    elif not has_signal:
        for start in range(0, sample_count, _ZERO_BLOCK_SAMPLES):
            shape = min(_ZERO_BLOCK_SAMPLES, sample_count - start), trailing_zeros.shape[1]
            yield np.zeros(shape, np.float32)


def _move_silence_to_end(waveform: Array, *, min_length: int) -> tuple[Array, Array]:
    """Returns a stable partition of `waveform`, and the number of samples before the silence."""
    is_valid = ~_find_silence(_find_nonzero(waveform), min_length)
    is_valid |= ~is_valid.any()
    # An `arange` instead of the second sum would be stored in an export, at 4 bytes a sample.
    valid_counts, silent_counts = (jnp.cumsum(x, dtype=np.int32) for x in (is_valid, ~is_valid))
    destinations = jnp.where(is_valid, valid_counts, valid_counts[-1] + silent_counts) - 1
    values = waveform * is_valid[:, None]
    return values.at[destinations].set(values, mode="promise_in_bounds"), valid_counts[-1]


def _may_have_silence(waveform: Array, min_length: int, threshold: float = ZERO_THRESHOLD) -> Array:
    """Tests a necessary condition: a run of `min_length` zeros covers two strided samples."""
    is_nonzero = _find_nonzero(waveform[:: min_length // 2], threshold)
    return (~is_nonzero[1:] & ~is_nonzero[:-1]).sum() > 0


def _count_silence_samples(rate_hz: int) -> int:
    return max(2, int(MIN_SILENCE_S * rate_hz))


def _find_nonzero(waveform: Array, threshold: float = ZERO_THRESHOLD) -> Array:
    """Returns a `[samples]` mask of the samples that exceed `threshold` in any channel."""
    # NumPy's `any` is slow along a short axis.
    return functools.reduce(lambda left, right: left | right, (abs(waveform) > threshold).T)


def _find_silence(is_nonzero: Array, min_length: int) -> Array:
    """Returns a `[samples]` mask of the samples in a run of at least `min_length` zeros."""
    xp = get_namespace(is_nonzero)
    if len(is_nonzero) < min_length:
        return xp.zeros_like(is_nonzero)
    is_run_start = ~_compute_sliding_any(is_nonzero, min_length)
    return _compute_sliding_any(is_run_start, min_length, padding=min_length - 1)


def _compute_sliding_any(flags: Array, size: int, *, padding: int = 0) -> Array:
    """Returns `any` of each window of `size` flags, with `padding` false values at both ends."""
    xp = get_namespace(flags)
    counts = xp.cumsum(xp.pad(flags.astype(np.int32), (padding + 1, padding)), dtype=np.int32)
    return counts[size:] > counts[:-size]


@functools.cache
def _design_filter(conditioning: Conditioning, rate_hz: int) -> np.ndarray:
    """Returns a linear-phase low-pass kernel of odd length, by Kaiser's window method."""
    transition = (_STOPBAND_EDGE - _PASSBAND_EDGE) * conditioning.bandwidth_hz / rate_hz
    radius = math.ceil((_STOPBAND_DB - 7.95) / (2.285 * 2 * np.pi * transition) / 2)
    cutoff = 2 * conditioning.cutoff_hz / rate_hz
    window = np.kaiser(2 * radius + 1, 0.1102 * (_STOPBAND_DB - 8.7))
    return (cutoff * np.sinc(cutoff * np.arange(-radius, radius + 1)) * window).astype(np.float32)


def _fade_blocks(blocks: Blocks, fade_size: int) -> Iterator[np.ndarray]:
    """Fades `fade_size` samples at each end. A discontinuity would add energy in the stopband."""
    tail, offset = None, 0
    for block in blocks:
        indices, offset = np.arange(offset, offset + len(block)), offset + len(block)
        samples = block * _compute_fade(indices, fade_size) if indices[0] < fade_size else block
        samples = samples if tail is None else np.concatenate([tail, samples])
        tail = samples[-fade_size:]
        yield samples[:-fade_size]
    assert tail is not None
    yield tail * _compute_fade(np.arange(len(tail))[::-1], fade_size)


def _compute_fade(indices: Array, fade_size: int) -> Array:
    """Returns a `[samples, 1]` smoothstep from 0, before index 0, to 1 at index `fade_size`."""
    x = get_namespace(indices).clip((indices.astype(np.float32) + 0.5) / fade_size, 0, 1)[:, None]
    return x * x * (3 - 2 * x)


def _filter_blocks(blocks: Blocks, kernel: np.ndarray) -> Iterator[np.ndarray]:
    """Convolves by overlap-save. The output has the input's length and no delay."""
    iterator = iter(blocks)
    first_block = next(iterator)
    padding = np.zeros((len(kernel) // 2, first_block.shape[1]), np.float32)
    fft_size = 1 << (16 * len(kernel)).bit_length()
    response = np.fft.rfft(kernel, fft_size)
    padded_blocks = itertools.chain([padding, first_block], iterator, [padding])
    for samples, _ in split_blocks(padded_blocks, fft_size, fft_size - len(kernel) + 1):
        outputs = np.fft.irfft(np.fft.rfft(samples.T, fft_size) * response, fft_size)
        # Rounding in the FFT would replace zeros, which `level.levelled` ignores.
        is_nonzero = _compute_sliding_any(_find_nonzero(samples, 0), len(kernel))
        yield (outputs[:, len(kernel) - 1 : len(samples)] * is_nonzero).T


def _filter_waveform(waveform: Array, kernel: np.ndarray) -> Array:
    """Computes `_filter_blocks` as a product with a Toeplitz matrix, which ONNX can express."""
    hop = _FILTER_BLOCK_SAMPLES
    matrix = np.stack([np.pad(kernel, (shift, hop - 1 - shift)) for shift in range(hop)], axis=1)
    return _multiply_frames(waveform, matrix, hop, len(waveform))


def _multiply_frames(waveform: Array, matrix: np.ndarray, hop: int, output_count: int) -> Array:
    """Maps each `hop` samples, with equal context on both sides, to `matrix.shape[1]` samples."""
    radius, frame_count = (len(matrix) - hop) // 2, -(-output_count // matrix.shape[1])
    channels = jnp.pad(waveform.T, ((0, 0), (radius, radius)))
    frames = frame_waveform(channels, frame_count=frame_count, hop=hop, frame_length=len(matrix))
    return matmul(frames, matrix).reshape(len(channels), -1)[:, :output_count].T


def _normalise_blocks(blocks: Blocks, segment_size: int) -> Iterator[np.ndarray]:
    """Scales each segment of `segment_size` samples after reading the moments of the next one."""

    def measure_segment(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        channels = np.ascontiguousarray(samples.T)
        return channels, _sum_moments(channels, np.ones(len(samples), np.float32))

    segments = (
        measure_segment(samples) for samples, _ in split_blocks(blocks, segment_size, segment_size)
    )
    previous_moments = zero_moments = np.zeros((1, 1), np.float32)
    pairs = itertools.pairwise(itertools.chain(segments, [(zero_moments, zero_moments)]))
    for (channels, moments), (_, next_moments) in pairs:
        # A clip of one segment has a constant gain, which needs no interpolation.
        is_constant = previous_moments is next_moments
        positions = (
            np.arange(1 if is_constant else channels.shape[1], dtype=np.float32) / segment_size
        )
        yield _scale_segment(channels, positions, previous_moments, moments, next_moments).T
        previous_moments = moments


def _normalise_waveform(waveform: Array, mask: Array, segment_size: int) -> Array:
    sample_count, channel_count = waveform.shape
    length = min(segment_size, sample_count)
    padded_input = jnp.pad(jnp.hstack([waveform, mask]), ((0, -sample_count % length), (0, 0)))
    segments = padded_input.reshape(-1, length, channel_count + 1).transpose(0, 2, 1)
    moments = jnp.pad(_sum_moments(segments[:, :-1], segments[:, -1:]), ((1, 1), (0, 0), (0, 0)))
    positions = jnp.arange(length, dtype=np.float32) / segment_size
    outputs = _scale_segment(segments[:, :-1], positions, moments[:-2], moments[1:-1], moments[2:])
    return outputs.transpose(0, 2, 1).reshape(-1, channel_count)[:sample_count]


def _sum_moments(channels: Array, mask: Array) -> Array:
    """Maps `[..., channels, samples]` to `[..., 2 + channels, 1]`: count, energy and sums."""
    # The energy is that of the mono mix, so that the mix gets the same gain. For channels that
    # cancel, it is at least a tenth of the mean energy per channel.
    xp = get_namespace(channels)
    sample_count = (mask * xp.ones_like(channels[..., :1, :])).sum(axis=-1, keepdims=True)
    sums = (channels * mask).sum(axis=-1, keepdims=True)
    deviations = (channels - sums / xp.maximum(sample_count, 1)) * mask
    mix_energy = xp.square(deviations.mean(axis=-2, keepdims=True)).sum(axis=-1, keepdims=True)
    channel_energy = xp.square(deviations).sum(axis=-1, keepdims=True).mean(axis=-2, keepdims=True)
    energy = xp.maximum(mix_energy, 0.1 * channel_energy)
    return xp.concatenate([sample_count, energy, sums], axis=-2)


def _scale_segment(
    channels: Array,
    positions: Array,
    previous_moments: Array,
    current_moments: Array,
    next_moments: Array,
) -> Array:
    """Removes the offset and sets the RMS, from moments interpolated between segment centres."""
    # A piecewise constant gain would add a click at each boundary. `positions` range from 0 to 1.
    xp = get_namespace(channels)
    previous_weights, next_weights = xp.maximum(0.5 - positions, 0), xp.maximum(positions - 0.5, 0)
    moments = (
        previous_weights * previous_moments
        + (1 - previous_weights - next_weights) * current_moments
        + next_weights * next_moments
    )
    means = moments[..., 1:, :] / xp.maximum(moments[..., :1, :], 0.5)
    power, offsets = means[..., :1, :], means[..., 1:, :]
    return (channels - offsets) * (level.USUAL / xp.sqrt(xp.maximum(power, level.MIN_RMS**2)))


def _measure_clip(clip: Clip, rate_hz: int, max_duration_s: float) -> tuple[float, np.ndarray]:
    """Returns the duration without silence, up to `max_duration_s`, and that part's spectrum."""
    blocks = make_reader(clip)(rate_hz=rate_hz, transform=remove_silence)
    size = math.ceil(max_duration_s * rate_hz)
    samples, _ = next(split_blocks(blocks, size, size))
    return len(samples) / rate_hz, metering.compute_spectrum(samples)


# The other folds reuse these results.
_measure_file: Callable[..., tuple[float, np.ndarray]] = functools.lru_cache(4096)(_measure_clip)


def _select_segment_s(durations_s: Sequence[float], max_segment_s: float) -> float:
    """Returns the duration of at least half of the clips, or else a power of 2 for all folds."""
    rounded_durations_s = np.round(durations_s, 2).tolist()
    duration_s = statistics.mode(rounded_durations_s)
    if 2 * rounded_durations_s.count(duration_s) < len(durations_s):
        duration_s = 2.0 ** math.floor(math.log2(np.median(durations_s)))
    return min(max(duration_s, _MIN_SEGMENT_S), max_segment_s)


def _select_bandwidth_hz(spectrum: np.ndarray, stored_rate_hz: float, rate_hz: int) -> float:
    """Returns the stored audio's Nyquist frequency, or a lower cutoff detected in `spectrum`."""
    bandwidth_hz = stored_rate_hz / 2
    if metering.is_low_pass_filtered(spectrum):
        cutoff_hz = metering.find_max_frequency_hz(spectrum, rate_hz)
        cutoff_hz = _CUTOFF_STEP_HZ * round(cutoff_hz / _CUTOFF_STEP_HZ)
        if cutoff_hz < _MAX_BANDWIDTH_FRACTION * bandwidth_hz:
            bandwidth_hz = min(bandwidth_hz, max(cutoff_hz, _MIN_CUTOFF_HZ))
    return float(bandwidth_hz) if bandwidth_hz < _MAX_BANDWIDTH_FRACTION * rate_hz / 2 else 0.0
