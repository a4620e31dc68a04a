"""Parses file headers, to locate the samples and to detect truncation.

A recorder that crashes, writes to a pipe or exceeds 4 GiB leaves an incorrect size in a WAV, AIFF,
W64 or CAF header. Players read such files to the end, whereas decoders stop at the declared size.
For the other containers, FFmpeg stops at a truncation without reporting it.
"""

import io
import re
import threading
import zlib
from collections.abc import Buffer
from typing import IO, Literal, NamedTuple

type BinaryFile = IO[bytes] | FileSlice

type _Patch = tuple[int, bytes]

_FILE_POSITION_LOCK = threading.RLock()  # reentrant, since slices can be nested

_MAX_CHUNK_COUNT = 1000
_TOLERANCE_BYTES = 1024
_PADDING_BYTES = 2**16
_TAIL_BYTES = 2**20
_CHUNK_ID = re.compile(rb"[ -~]{4}")
_TAG_SIGNATURE = re.compile(rb"ID3[\2-\4]\0|APETAGEX")
METADATA_SIGNATURE = re.compile(
    rb"LIST|list|id3 |ID3 |bext|iXML|axml|cue |smpl|JUNK|PAD |_PMX|guan|wamd|RIFF"
    rb"|COMM|MARK|NAME|ANNO|COMT|APPL|" + _TAG_SIGNATURE.pattern
)

_OGG_PAGE_BYTES = 2**16
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class FileSlice(io.RawIOBase):
    """A file of the bytes `start` to `stop`, overlaid with `patch`, an offset and its bytes."""

    # A slice has its own position and restores that of `file`, so threads may share a file.

    def __init__(
        self, file: BinaryFile, start: int = 0, stop: int | None = None, patch: _Patch | None = None
    ) -> None:
        self._file, self._start, self._patch, self._position = file, start, patch or (0, b""), 0
        with _FILE_POSITION_LOCK:
            saved_position = file.tell()
            file.seek(0, io.SEEK_END)
            self._size = (file.tell() if stop is None else stop) - start
            file.seek(saved_position)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = min(max(0, offset + (0, self._position, self._size)[whence]), 2**63 - 1)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        buffer, start = memoryview(buffer).cast("B"), self._position
        if start >= self._size:
            return 0
        with _FILE_POSITION_LOCK:
            saved_position = self._file.tell()
            self._file.seek(self._start + start)
            data = self._file.read(min(len(buffer), self._size - start))
            self._file.seek(saved_position)
        buffer[: len(data)] = data
        self._position += len(data)
        offset, patch = self._patch
        for position in range(max(offset, start), min(offset + len(patch), self._position)):
            buffer[position - start] = patch[position - offset]
        return len(data)


def read_at(file: BinaryFile, position: int, byte_count: int) -> bytes:
    file.seek(position)
    return file.read(byte_count)


class ChunkLayout(NamedTuple):
    """A format's chunk structure: an ID, a size, the content and padding."""

    byte_order: Literal["little", "big"]
    first_chunk_offset: int = 12
    data_id: bytes = b"data"
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    included_header_bytes: int = 0  # the header bytes that a chunk's declared size includes

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + self.size_bytes

    def parse_size(self, chunk_header: bytes) -> int:
        declared_size = int.from_bytes(
            chunk_header[self.id_bytes : self.header_bytes], self.byte_order
        )
        return max(0, declared_size - self.included_header_bytes)


_CHUNK_LAYOUTS = {
    re.compile(rb"(RIFF|RF64|BW64)....WAVE", re.DOTALL): ChunkLayout("little"),
    re.compile(rb"RIFX....WAVE", re.DOTALL): ChunkLayout("big"),
    re.compile(rb"FORM....AIF[FC]", re.DOTALL): ChunkLayout("big", data_id=b"SSND"),
    re.compile(rb"riff"): ChunkLayout("little", 40, b"data", 16, 8, 8, included_header_bytes=24),
    re.compile(rb"caff"): ChunkLayout("big", 8, size_bytes=8, alignment=1),
}


class SampleExtent(NamedTuple):
    """The byte range of the samples, from `start` to `stop`."""

    layout: ChunkLayout
    start: int
    stop: int
    is_truncated: bool
    patch: _Patch | None  # corrects the size field of the header
    is_concatenated: bool = False  # another file is appended


def find_sample_extent(file: BinaryFile, file_size: int) -> SampleExtent | None:
    """Returns None for other formats, and for a file without a data chunk."""
    head = read_at(file, 0, 36)
    layout = next((_CHUNK_LAYOUTS[magic] for magic in _CHUNK_LAYOUTS if magic.match(head)), None)
    if layout is None or (chunk := find_chunk(file, layout, file_size)) is None:
        return None
    offset, declared_size = chunk
    field_offset, field_width = offset - layout.size_bytes, layout.size_bytes
    if head[12:16] == b"ds64":
        field_offset, field_width, declared_size = 28, 8, int.from_bytes(head[28:36], "little")
    start, declared_end, modulus = offset, offset + declared_size, 2 ** (8 * field_width)
    if layout.data_id == b"SSND":
        start = min(file_size, offset + 8 + int.from_bytes(read_at(file, offset, 4)))
    is_unbounded = declared_end <= start or _is_placeholder(declared_size, field_width)
    if not is_unbounded and declared_end >= file_size:
        return SampleExtent(layout, start, file_size, declared_end > file_size + 1, None)
    # A size of 32 bits wraps around.
    for stop in reversed(range(max(start, declared_end), file_size + 1, modulus)):
        is_at_end = stop > start and file_size - stop < _TOLERANCE_BYTES
        if is_at_end or _has_metadata_at(file, layout, stop, file_size):
            break
    else:
        stop = _find_data_end(file, layout, start if is_unbounded else declared_end, file_size)
    if is_unbounded or stop > declared_end:
        size = min(stop - offset + layout.included_header_bytes, modulus - 1)
        patch = field_offset, size.to_bytes(field_width, layout.byte_order)
        return SampleExtent(layout, start, stop, False, patch)
    next_header = file_size - stop > _TOLERANCE_BYTES and re.search(
        rb"(?s)(RIFF....WAVE|FORM....AIF)", read_at(file, stop, _TOLERANCE_BYTES)
    )
    return SampleExtent(layout, start, max(start, stop), False, None, bool(next_header))


def find_chunk(file: BinaryFile, layout: ChunkLayout, file_size: int) -> tuple[int, int] | None:
    """Returns the content offset and declared size of the chunk `layout.data_id`, or None."""
    position = layout.first_chunk_offset
    for _ in range(_MAX_CHUNK_COUNT):
        if position + layout.header_bytes > file_size:
            break
        chunk_header = read_at(file, position, layout.header_bytes)
        position, declared_size = position + len(chunk_header), layout.parse_size(chunk_header)
        if chunk_header.startswith(layout.data_id):
            return position, declared_size
        position += declared_size + -declared_size % layout.alignment
    return None


def _is_placeholder(declared_size: int, field_width: int) -> bool:
    """Returns whether a size is near the signed or unsigned maximum, as streaming writers use."""
    if field_width == 8:
        return declared_size >= 2**62
    return 0x7F000000 - 2**10 <= declared_size <= 2**31 + 2**10 or declared_size >= 2**32 - 2**16


def _has_metadata_at(file: BinaryFile, layout: ChunkLayout, position: int, file_size: int) -> bool:
    """Returns whether only padding, chunks and tags follow. Samples can resemble one chunk."""
    for chunk_index in range(_MAX_CHUNK_COUNT):
        padding = read_at(file, position, _PADDING_BYTES)
        position += len(padding) - len(padding.lstrip(b"\0"))
        chunk_header = read_at(file, position, layout.header_bytes)
        if chunk_index and file_size - position < layout.header_bytes:
            return True
        if METADATA_SIGNATURE.match(chunk_header) or (
            chunk_header[:3] == b"TAG" and file_size - position == 128
        ):
            return True
        position += layout.header_bytes + layout.parse_size(chunk_header)
        if not _CHUNK_ID.match(chunk_header) or position > file_size:
            break
    return False


def _find_data_end(file: BinaryFile, layout: ChunkLayout, min_offset: int, file_size: int) -> int:
    """Returns the offset of the trailing chunks and tags, or the file size if there are none."""
    tail_offset = max(min_offset, file_size - _TAIL_BYTES)
    tail = read_at(file, tail_offset, file_size - tail_offset)
    stop = len(tail) - 128 * (tail[-128:-125] == b"TAG")
    for match in reversed(list(METADATA_SIGNATURE.finditer(tail))):
        offset = match.start()
        content_offset = offset + layout.header_bytes
        end = content_offset + layout.parse_size(tail[offset:content_offset])
        if 0 <= stop - end < layout.alignment or _TAG_SIGNATURE.match(match[0]):
            stop = offset
    # A few bytes between the declared end and a tag are not samples.
    is_padding = tail_offset + stop - min_offset < _TOLERANCE_BYTES and stop < len(tail)
    return min_offset if is_padding else tail_offset + stop


def is_truncated(file: BinaryFile, file_size: int) -> bool:
    head = read_at(file, 0, 256)
    if head.startswith(b"OggS"):
        tail = read_at(file, max(0, file_size - _OGG_PAGE_BYTES), _OGG_PAGE_BYTES)
        return not _has_final_ogg_page(tail)
    return _parse_declared_size(head) > file_size + 1


def is_one_ogg_page(file: BinaryFile) -> bool:
    """Returns whether one page holds all the audio. Header pages have a granule position of 0."""
    data = read_at(file, 0, 2 * _OGG_PAGE_BYTES)
    granule_positions = re.findall(rb"(?s)OggS\0.(.{8})", data)
    return len(data) < 2 * _OGG_PAGE_BYTES and sum(map(any, granule_positions)) == 1


def has_corrupt_ogg_page(file: BinaryFile) -> bool:
    """Returns whether a page fails its checksum, or is missing after the start of the audio."""
    next_numbers: dict[bytes, int] = {}
    file.seek(0)
    while (header := file.read(27)).startswith(b"OggS") and len(header) == 27:
        sizes = file.read(header[26])
        page = header[:22] + bytes(4) + header[26:] + sizes + file.read(sum(sizes))
        serial_number, page_number = header[14:18], int.from_bytes(header[18:22], "little")
        if _compute_ogg_checksum(page) != header[22:26]:
            return True
        # A capture of a broadcast skips pages after the headers, whose granule position is 0.
        if any(header[6:14]) or serial_number in next_numbers:
            if next_numbers.get(serial_number, page_number) != page_number:
                return True
            next_numbers[serial_number] = page_number + 1
        if header[5] & 4:
            next_numbers.pop(serial_number, None)
    return bool(next_numbers)


def _compute_ogg_checksum(page: bytes) -> bytes:
    """Ogg's CRC-32 is zlib's with the opposite bit order, and without its two inversions."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_REVERSED_BITS)


def _has_final_ogg_page(tail: bytes) -> bool:
    """Returns whether the last page is complete and has the end-of-stream flag."""
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < 27 or not page.startswith(b"OggS"):
        return False
    body_offset = 27 + page[26]
    return bool(page[5] & 4) and len(page) >= body_offset + sum(page[27:body_offset])


def _parse_declared_size(head: bytes) -> int:
    """Returns the file size in a Matroska, WebM, AVI or WMA header, or 0 if it was streamed."""
    if head[:4] == b"\x1a\x45\xdf\xa3" and (offset := head.find(_MATROSKA_SEGMENT, 0, -12)) > 0:
        # An EBML integer has one extra byte per leading zero bit, and all ones mean "unknown".
        width = 9 - head[offset + 4].bit_length()
        unknown_size = 2 ** (7 * width) - 1
        declared_size = int.from_bytes(head[offset + 4 : offset + 4 + width]) & unknown_size
        return 0 if declared_size == unknown_size else offset + 4 + width + declared_size
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        return (int.from_bytes(head[4:8], "little") + 8) % 2**32
    if head.startswith(b"\x30\x26\xb2\x75") and (offset := head.find(_ASF_PROPERTIES)) > 0:
        return int.from_bytes(head[offset + 40 : offset + 48], "little")
    return 0
