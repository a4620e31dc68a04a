"""Decodes unbounded live audio: chunks of samples, or the bytes of a pipe.

These decoders are read once, from the start, and yield samples as soon as they arrive.
"""

import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import soundfile
from numpy.typing import ArrayLike

from asc_jax.data.audio import decoders, headers
from asc_jax.data.audio.decoders import AudioError, RawFormat, Samples, validate_samples
from asc_jax.data.audio.headers import METADATA_SIGNATURE, find_sample_extent
from asc_jax.data.audio.windows import iterate_slices

MAX_HEADER_BYTES = 2**24
RAW_SUBTYPES = {
    "U8": "PCM_U8",
    "S16_LE": "PCM_16",
    "S24_3LE": "PCM_24",
    "S32_LE": "PCM_32",
    "FLOAT_LE": "FLOAT",
    "FLOAT64_LE": "DOUBLE",
}
"""libsndfile's subtype for each sample format of ALSA, as `arecord -f` names it."""
RAW_FLAGS_EXAMPLE = "--raw_format=S16_LE --raw_rate_hz=16000 --raw_channels=1"

_READ_BYTES = 2**16
_WAV_SIGNATURE = re.compile(rb"(?s)(RIFF|RIFX|RF64|BW64)....WAVE")
_MAGIC_BYTES = 12


class _LiveDecoder:
    sample_count: int | None = None
    declared_duration_s, is_integer_pcm, is_truncated, jumps = math.inf, False, False, ()
    _incoming_chunks: Iterator[np.ndarray]

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        for chunk in self._incoming_chunks:
            yield from map(decoders.to_float, iterate_slices(chunk, block_size))


class ChunkDecoder(_LiveDecoder):
    """Decodes `[samples]` or `[samples, channels]` arrays. Blocks until one is non-empty."""

    name = "stream"

    def __init__(self, chunks: Iterable[Any], rate_hz: int, *, max_channel_count: int) -> None:
        # Iterating over one array would treat its rows as chunks, and its channels as samples.
        arrays: Iterable[Any] = [chunks] if hasattr(chunks, "ndim") else chunks
        self.channel_count, self._max_channel_count = 0, max_channel_count
        _, self.rate_hz = validate_samples(Samples(np.zeros(1), rate_hz), max_channel_count=1)
        blocks = filter(len, map(self._validate_chunk, arrays))
        self._incoming_chunks = itertools.chain(list(itertools.islice(blocks, 1)), blocks)
        self.channel_count = self.channel_count or 1

    def _validate_chunk(self, chunk: ArrayLike) -> np.ndarray:
        array = np.asarray(chunk)
        if array.ndim not in (1, 2):
            kind = f"of shape {array.shape}" if array.ndim else type(chunk).__name__
            cause = f"has a chunk that is {kind}. Pass arrays, [samples] or [samples, channels]."
            raise AudioError(self.name, cause)
        if not array.size:
            return array.ravel()
        validate_samples(Samples(array[:1].ravel(), self.rate_hz), max_channel_count=1)
        array = array.reshape(len(array), -1)
        self.channel_count = self.channel_count or array.shape[1]
        if array.shape[1] != self.channel_count or self.channel_count > self._max_channel_count:
            raise AudioError(
                self.name,
                f"has a chunk of shape {array.shape}. Pass each as [samples, channels], with the "
                f"same channels, at most {self._max_channel_count}; "
                "transpose [channels, samples].",
            )
        return array


class PipeDecoder(_LiveDecoder):
    """Decodes WAV of any declared length, or PCM in `raw_format`. Blocks for the first bytes."""

    def __init__(
        self, read_bytes: Callable[[int], bytes], name: str, raw_format: RawFormat | None = None
    ) -> None:
        """`read_bytes(n)` returns up to `n` bytes as soon as any arrive, and none at the end."""
        self.name, self._read_bytes, self._buffer = name, read_bytes, b""
        if not self._fill_buffer(_MAGIC_BYTES) and not self._buffer:
            raise AudioError(self.name, "is empty: it has no bytes.", "empty")
        if raw_format is None:
            self._format, declared_size = self._read_header()
            byte_chunks = self._read_sample_bytes(declared_size)
        elif _WAV_SIGNATURE.match(self._buffer):
            raise AudioError(self.name, "starts with a WAV header. Omit the --raw_* flags.")
        else:
            self._format, byte_chunks = raw_format, self._read_to_end()
        self.rate_hz, self.channel_count = self._format.rate_hz, self._format.channel_count
        self._incoming_chunks = self._decode_bytes(byte_chunks)

    def _fill_buffer(self, byte_count: int) -> bool:
        """Reads until `byte_count` bytes are buffered. Returns False if the pipe ends first."""
        while len(self._buffer) < byte_count and (data := self._read_bytes(_READ_BYTES)):
            self._buffer += data
        return len(self._buffer) >= byte_count

    def _consume_bytes(self, byte_count: int) -> bytes:
        data, self._buffer = self._buffer[:byte_count], self._buffer[byte_count:]
        return data

    def _read_header(self) -> tuple[RawFormat, int]:
        """Consumes a WAV header. Returns its format and declared data size."""
        if not _WAV_SIGNATURE.match(self._buffer):
            remedy = f"For raw PCM, set its format, as in {RAW_FLAGS_EXAMPLE}."
            raise AudioError(self.name, f"is not WAV. {remedy} Or use `ffmpeg ... -f wav -`.")
        while not (extent := find_sample_extent(io.BytesIO(self._buffer), len(self._buffer))):
            if len(self._buffer) > MAX_HEADER_BYTES:
                raise AudioError(self.name, f"has no samples in {MAX_HEADER_BYTES:,} bytes.")
            if not self._fill_buffer(len(self._buffer) + 1):
                raise AudioError(self.name, "ends inside its header.", "empty")
        head, byte_order = self._consume_bytes(extent.start), extent.layout.byte_order
        size_field = head[28:36] if head[12:16] == b"ds64" else head[-4:]
        try:
            with soundfile.SoundFile(io.BytesIO(_make_minimal_wav(head, extent.layout))) as file:
                raw_format = RawFormat.from_sound_file(file, byte_order)
        except soundfile.SoundFileError as error:
            cause = "has a corrupt header, or compressed samples. Send PCM or floats."
            raise AudioError(self.name, cause) from error
        if (subtype := raw_format.subtype) not in decoders.SAMPLE_BYTES:
            raise AudioError(self.name, f"is compressed as {subtype}. Send PCM or floats.")
        return raw_format, int.from_bytes(size_field, byte_order)

    def _read_sample_bytes(self, declared_size: int) -> Iterator[bytes]:
        """Yields the sample bytes. `declared_size` applies only if metadata or a header follows."""
        while True:
            padding = declared_size % 2
            while declared_size and self._fill_buffer(1):
                declared_size -= len(data := self._consume_bytes(declared_size))
                yield data
            self._fill_buffer(padding + 4)
            if not any(METADATA_SIGNATURE.match(self._buffer, offset) for offset in {0, padding}):
                break
            while not (match := _WAV_SIGNATURE.search(self._buffer)):
                self._buffer = self._buffer[-_MAGIC_BYTES:]
                if not self._fill_buffer(len(self._buffer) + 1):
                    return
            self._consume_bytes(match.start())
            next_format, declared_size = self._read_header()
            if next_format != self._format:
                raise AudioError(self.name, "changes to another format. Use one format per stream.")
        yield from self._read_to_end()

    def _read_to_end(self) -> Iterator[bytes]:
        while self._fill_buffer(1):
            yield self._consume_bytes(len(self._buffer))

    def _decode_bytes(self, byte_chunks: Iterator[bytes]) -> Iterator[np.ndarray]:
        frame_bytes = decoders.SAMPLE_BYTES[self._format.subtype] * self.channel_count
        remainder = b""
        for byte_chunk in byte_chunks:
            data = remainder + byte_chunk
            frame_count = len(data) // frame_bytes
            remainder = data[frame_count * frame_bytes :]
            if frame_count:
                with self._format.open_samples(io.BytesIO(data)) as file:
                    block = file.read(frame_count, dtype="float32", always_2d=True)
                yield block


def _make_minimal_wav(head: bytes, layout: headers.ChunkLayout) -> bytes:
    """Returns a valid WAV file in the format of `head`, whose sizes can break libsndfile."""

    def encode_chunk(name: bytes, content: bytes) -> bytes:
        size_field = len(content).to_bytes(4, layout.byte_order)
        return name + size_field + content + bytes(len(content) % 2)

    format_chunk = headers.find_chunk(io.BytesIO(head), layout._replace(data_id=b"fmt "), len(head))
    start, size = format_chunk or (0, 0)
    body = encode_chunk(b"fmt ", head[start : start + size])
    body += encode_chunk(b"data", bytes(_READ_BYTES))
    return encode_chunk(b"RIFF" if layout.byte_order == "little" else b"RIFX", b"WAVE" + body)
