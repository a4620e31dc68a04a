"""Reads audio from files, file objects and arrays, as resampled blocks of bounded size."""

import contextlib
import io
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Protocol, cast

import numpy as np
import soundfile
import soxr

from asc_jax.data.audio import headers
from asc_jax.data.audio.decoders import ArrayDecoder, AudioError, Decoder, Samples, open_pcm
from asc_jax.data.audio.headers import FileSlice
from asc_jax.data.audio.metering import Meter
from asc_jax.data.audio.timestamps import Jump, describe_jumps
from asc_jax.data.audio.windows import to_mono, windows
from asc_jax.errors import UserError, require_range
from asc_jax.storage import files

MAX_DURATION_HOURS = 48
MIN_RATE_HZ, MAX_RATE_HZ = 1_000, 768_000
MAX_CHANNEL_COUNT = 64
MAX_AMPLITUDE = 1_000  # headroom for float recorders

_MAX_BLOCK_SIZE = 2**20
# Annotations often round up the end of the last segment.
_END_TOLERANCE_S = 0.05

AudioSource = str | os.PathLike[str] | IO[bytes] | Samples | Decoder


class AudioInfo(NamedTuple):
    rate_hz: int
    channel_count: int
    duration_s: float

    def contains_segment(self, start_s: float | None, end_s: float | None) -> bool:
        has_start = round((start_s or 0) * self.rate_hz) < round(self.duration_s * self.rate_hz)
        return has_start and (end_s or 0) <= self.duration_s + _END_TOLERANCE_S


class AudioWindow(NamedTuple):
    """Decoded audio, with its time range in the file."""

    start_s: float
    end_s: float
    samples: Samples


class BlockConsumer(Protocol):
    def get_sample_ranges(self, rate_hz: int, sample_count: int) -> Iterator[tuple[int, int]]:
        """Returns the required sample ranges, for a file that supports exact seeks."""

    def add_block(self, block: np.ndarray, position: int, rate_hz: int) -> None: ...


def read_sample_rate(source: AudioSource) -> int:
    with _open_decoder(source) as decoder:
        return decoder.rate_hz


def probe_audio(source: AudioSource) -> AudioInfo:
    """Returns the sample rate, channel count and duration, decoding only if the header lacks it."""
    with _open_decoder(source) as decoder:
        sample_count = decoder.sample_count or sum(map(len, _read_validated_blocks(decoder)))
        return AudioInfo(decoder.rate_hz, decoder.channel_count, sample_count / decoder.rate_hz)


def verify_audio(
    source: AudioSource, consumer: BlockConsumer | None = None, jumps: list[Jump] | None = None
) -> tuple[AudioInfo, bool]:
    """Returns `probe_audio(source)` and whether it is truncated. Raises any decoding error."""
    # Passes the samples to `consumer`, and appends the timestamp discontinuities to `jumps`.
    with _open_decoder(source) as decoder:
        rate_hz = decoder.rate_hz
        known_length = decoder.sample_count if decoder.is_integer_pcm else None
        sample_ranges: Iterable[tuple[int, int | None]] = [(0, None)]
        if known_length:
            sample_ranges = consumer.get_sample_ranges(rate_hz, known_length) if consumer else ()
        position = 0
        for position, stop in sample_ranges:
            for block in _read_validated_blocks(decoder, position, stop):
                if consumer:
                    consumer.add_block(block, position, rate_hz)
                position += len(block)
        if jumps is not None:
            jumps += decoder.jumps
        duration_s = (known_length or position) / rate_hz
        return AudioInfo(rate_hz, decoder.channel_count, duration_s), decoder.is_truncated


def read_blocks(
    source: AudioSource,
    *,
    rate_hz: int,
    start_s: float | None = None,
    end_s: float | None = None,
    channel: int | None = None,
    meter: Meter | None = None,
    transform: Callable[[Iterator[np.ndarray], int], Iterator[np.ndarray]] | None = None,
) -> Iterator[np.ndarray]:
    """Decodes and resamples audio incrementally, in bounded memory.

    Each block is yielded as soon as it is decoded, so `source` may be a live stream.

    Args:
      source: A path, a seekable binary file, `Samples` or a `Decoder`.
      rate_hz: The output sample rate.
      start_s: The start of the segment to read. None for the start of the audio.
      end_s: The end of the segment to read. None for the end of the audio.
      channel: The only channel to return, counted from 1. None for all channels.
      meter: Receives each block at the stored sample rate.
      transform: `transform(blocks, stored_rate_hz)` maps the blocks before resampling.

    Yields:
      At least one non-empty float32 block, `[samples, channels]`, with full scale at 1.

    Raises:
      UserError: If the audio is unreadable or exceeds a limit, or lacks the segment or channel.
    """
    with _open_decoder(source) as decoder:
        stored_rate_hz = decoder.rate_hz
        start, stop = to_sample_range(start_s, end_s, stored_rate_hz)
        if start < 0 or (decoder.sample_count and start >= decoder.sample_count):
            raise AudioError(decoder.name, f"has no audio at {start_s:g} s.", "stretch")
        if channel is not None and channel not in range(1, decoder.channel_count + 1):
            cause = f"has no channel {channel!r}: it has {decoder.channel_count}, counted from 1."
            raise AudioError(decoder.name, cause, "channel")

        def read_stored_blocks() -> Iterator[np.ndarray]:
            position, max_value_count = start, _MAX_BLOCK_SIZE / max(1, rate_hz / stored_rate_hz)
            for block in _read_validated_blocks(decoder, start, stop, max_value_count):
                if channel is not None:
                    block = block[:, [int(channel) - 1]]
                if meter:
                    meter.add_block(block, stored_rate_hz)
                position += len(block)
                yield block
            if meter and decoder.is_truncated and position != stop:
                meter.truncated_at_s = position / stored_rate_hz
            if meter:
                meter.gap_warning = describe_jumps(decoder.jumps, stored_rate_hz, start, stop)

        blocks = read_stored_blocks()
        if transform:
            blocks = transform(blocks, stored_rate_hz)
        if rate_hz != stored_rate_hz:
            blocks = _resample_blocks(blocks, stored_rate_hz, rate_hz)
        yield from blocks


def load_audio(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    rate_hz: int | None = None,
    start_s: float | None = None,
    end_s: float | None = None,
) -> tuple[np.ndarray, int]:
    """Decodes an audio file, or a segment of it, into memory.

    Args:
      path: A path or a seekable binary file, in any supported format.
      rate_hz: The sample rate to resample to. None keeps the file's.
      start_s: The start of the segment to read. None for the start of the file.
      end_s: The end of the segment to read. None for the end of the file.

    Returns:
      The float32 waveform, `[samples, channels]` with full scale at 1, and its sample rate.

    Raises:
      UserError: If the audio is unreadable, exceeds a limit, or lacks the segment.
    """
    require_range("rate_hz", rate_hz, MIN_RATE_HZ, MAX_RATE_HZ)
    if end_s is not None and not (start_s or 0) < end_s < np.inf:
        raise UserError(f"end_s is {end_s}; it must be finite, and above start_s ({start_s or 0}).")
    source = files.to_local_path(path) if isinstance(path, str | os.PathLike) else path
    rate_hz = rate_hz or read_sample_rate(source)
    return read_waveform(source, rate_hz, start_s=start_s, end_s=end_s), rate_hz


def read_waveform(source: AudioSource, rate_hz: int, **options: Any) -> np.ndarray:
    """Concatenates the blocks of `read_blocks`. The audio must fit in memory."""
    return np.concatenate(list(read_blocks(source, rate_hz=rate_hz, **options)))


def read_windows(
    source: AudioSource,
    window_s: float,
    *,
    hop_s: float | None = None,
    downmix: bool = False,
    **options: Any,
) -> Iterator[AudioWindow]:
    """Yields `read_blocks` as windows at the stored rate. The last is end-aligned."""
    rate_hz, offset_s = read_sample_rate(source), options.get("start_s") or 0
    blocks = read_blocks(source, rate_hz=rate_hz, **options)
    if downmix:
        blocks = (to_mono(block)[:, None] for block in blocks)
    size, hop = round(window_s * rate_hz), round((hop_s or window_s) * rate_hz)
    for start, samples in windows(blocks, window=size, hop=hop):
        start_s, end_s = (offset_s + index / rate_hz for index in (start, start + len(samples)))
        yield AudioWindow(start_s, end_s, Samples(samples, rate_hz))


def to_sample_range(
    start_s: float | None, end_s: float | None, rate_hz: int
) -> tuple[int, int | None]:
    """Returns the `(start, stop)` sample indices of a segment. `stop` is None if `end_s` is."""
    start = round((start_s or 0) * rate_hz)
    return start, None if end_s is None else max(start + 1, round(end_s * rate_hz))


def zero_invalid_samples(window: np.ndarray) -> str | None:
    """Zeroes NaN, infinite and out-of-range samples in place. Returns a warning, or None."""
    is_invalid = ~(np.abs(window) <= MAX_AMPLITUDE)
    if not (invalid_count := np.count_nonzero(is_invalid)):
        return None
    window[is_invalid] = 0
    return (
        f"has samples that are NaN, infinite or over {MAX_AMPLITUDE:,} times full scale "
        f"({invalid_count:,} of {window.size:,}). They are replaced by zeros."
    )


def _read_validated_blocks(
    decoder: Decoder,
    start: int = 0,
    stop: int | None = None,
    max_value_count: float = _MAX_BLOCK_SIZE,
) -> Iterator[np.ndarray]:
    """Yields blocks of at most `max_value_count` values, and rejects invalid or empty audio."""
    position = start
    for block in decoder.read_blocks(
        start, stop, max(1, int(max_value_count / decoder.channel_count))
    ):
        peak = _measure_peak(decoder, block, is_first=position == start)
        if not np.isfinite(peak):
            raise AudioError(decoder.name, "has NaN or infinite samples.", "non_finite")
        if peak > MAX_AMPLITUDE:
            cause = f"has samples as large as {peak:.3g}; scale floats to the range -1 to 1."
            raise AudioError(decoder.name, cause, "non_finite")
        position += len(block)
        _require_valid_duration(decoder, position / decoder.rate_hz)
        yield block
    if position > start:
        return
    if start:
        raise AudioError(decoder.name, f"has no audio at {start / decoder.rate_hz:g} s.", "stretch")
    cause = "is truncated or corrupt, and therefore empty" if decoder.is_truncated else "is empty"
    raise AudioError(decoder.name, f"{cause}: it has no samples.", "empty")


def _measure_peak(decoder: Decoder, block: np.ndarray, *, is_first: bool) -> float:
    """Returns the amplitude to compare with `MAX_AMPLITUDE`."""
    # Invalid samples do not end a live source, whose consumer calls `zero_invalid_samples`. It is
    # rejected only if its first block has an incorrect scale, so a quantile ignores outliers.
    if decoder.declared_duration_s != np.inf:
        return 0 if decoder.is_integer_pcm else np.maximum(block.max(), -block.min())
    if not is_first:
        return 0
    return float(np.quantile(np.abs(np.where(np.isfinite(block), block, 0)), 0.9, method="lower"))


def _resample_blocks(
    blocks: Iterator[np.ndarray], input_rate_hz: int, rate_hz: int
) -> Iterator[np.ndarray]:
    block = next(blocks)
    resampler = soxr.ResampleStream(input_rate_hz, rate_hz, block.shape[1], dtype="float32")
    has_output = False
    for block in itertools.chain([block], blocks):  # noqa: B020
        if len(output := resampler.resample_chunk(block)):
            has_output = True
            yield output
    if len(output := resampler.resample_chunk(block[:0], last=True)):
        yield output
    elif not has_output:
        yield block.mean(axis=0, keepdims=True)


@contextlib.contextmanager
def _open_decoder(source: AudioSource) -> Iterator[Decoder]:
    with contextlib.ExitStack() as stack:
        decoder: Decoder
        if isinstance(source, Samples):
            decoder = ArrayDecoder(source, max_channel_count=MAX_CHANNEL_COUNT)
        elif hasattr(source, "declared_duration_s"):
            decoder = cast(Decoder, source)
        else:
            decoder = stack.enter_context(_open_file(source))
        _require_within_limits(decoder)
        yield decoder


def _require_within_limits(decoder: Decoder) -> None:
    if not MIN_RATE_HZ <= decoder.rate_hz <= MAX_RATE_HZ:
        cause = f"has a sample rate of {decoder.rate_hz:,} Hz; the limits are "
        raise AudioError(decoder.name, f"{cause}{MIN_RATE_HZ:,} and {MAX_RATE_HZ:,} Hz.", "limit")
    if decoder.channel_count > MAX_CHANNEL_COUNT:
        cause = f"has {decoder.channel_count} channels; the limit is {MAX_CHANNEL_COUNT}."
        raise AudioError(decoder.name, cause, "limit")
    _require_valid_duration(decoder, decoder.declared_duration_s)


def _require_valid_duration(decoder: Decoder, duration_s: float) -> None:
    if duration_s > MAX_DURATION_HOURS * 3600 and decoder.declared_duration_s != np.inf:
        cause = (
            f"is longer than the limit of {MAX_DURATION_HOURS} hours; split it into shorter files."
        )
        raise AudioError(decoder.name, cause, "limit")


@contextlib.contextmanager
def _open_file(source: Any) -> Iterator[Decoder]:
    """Yields the decoder for a path or file object, and converts I/O errors to `AudioError`."""
    is_path = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_path else str(getattr(source, "name", "<file object>"))
    try:
        with contextlib.ExitStack() as stack:
            file: Any = _open_path(name) if is_path else _open_file_object(source, name)
            yield _select_decoder(stack, stack.enter_context(file), name, is_path)
    except soundfile.SoundFileError as error:
        raise AudioError(name, "is corrupt, and cannot be decoded.") from error
    except (FileNotFoundError, NotADirectoryError) as error:
        raise AudioError(name, "does not exist.", "missing") from error
    except OSError as error:
        raise AudioError(name, f"cannot be read: {error.strerror or error}.") from error


def _select_decoder(
    stack: contextlib.ExitStack, file: headers.BinaryFile, name: str, is_path: bool
) -> Decoder:
    if not (file_size := file.seek(0, io.SEEK_END)):
        raise AudioError(name, "is empty: it has no bytes.", "empty")
    extent = headers.find_sample_extent(file, file_size)
    if extent and extent.is_concatenated:
        raise AudioError(name, "is a concatenation of several files; pass each file separately.")
    is_wav_or_aiff = extent and extent.layout.size_bytes == 4
    if extent and is_wav_or_aiff and (decoder := open_pcm(stack, file, name, extent, is_path)):
        return decoder
    from asc_jax.data.audio.containers import ContainerDecoder

    is_truncated = extent.is_truncated if extent else headers.is_truncated(file, file_size)
    file_key = None
    if is_path:
        status = os.fstat(file.fileno())
        file_key = status.st_dev, files.get_stat_signature(status)
        # A file object without a name, whose suffix would bias FFmpeg's format detection.
        file = stack.enter_context(io.FileIO(file.fileno(), closefd=False))
    if extent and extent.patch:
        file = FileSlice(file, patch=extent.patch)
    container_decoder = ContainerDecoder(file, name, is_truncated, file_key)
    return stack.enter_context(contextlib.closing(container_decoder))


def _open_path(name: str) -> IO[bytes]:
    # Opening a named pipe would block indefinitely.
    if not stat.S_ISREG(os.stat(name).st_mode):  # noqa: PTH116
        raise AudioError(name, "is not a regular file.")
    return open(name, "rb")  # noqa: PTH123


def _open_file_object(file: Any, name: str) -> FileSlice:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        kind = type(file).__name__
        raise UserError(f"Audio must be a path, a binary file or an array and rate_hz, not {kind}.")
    if getattr(file, "closed", False):
        raise AudioError(name, "is closed.")
    if not getattr(file, "seekable", lambda: hasattr(file, "seek"))():
        raise AudioError(name, "cannot seek; pass io.BytesIO(file.read()).")
    return FileSlice(file)
