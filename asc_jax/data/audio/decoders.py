"""The `Decoder` protocol, and its implementations for arrays and for WAV and AIFF files."""

import contextlib
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple, Protocol

import numpy as np
import soundfile
from numpy.typing import ArrayLike

from asc_jax.data.audio.headers import BinaryFile, FileSlice, SampleExtent
from asc_jax.data.audio.timestamps import Jump
from asc_jax.data.audio.windows import iterate_slices
from asc_jax.errors import UserError

SAMPLE_BYTES = {
    **dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1),
    **{"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8},
}
# libsndfile opens these by name and releases the GIL. For some other suffixes it guesses a format.
_NATIVE_SUFFIXES = (".wav", ".wave", ".bwf", ".rf64", ".aif", ".aiff", ".aifc")


class AudioError(UserError):
    """Unusable audio. `cause` is a predicate to follow `name`, and `kind` is a stable code."""

    def __init__(self, name: str, cause: str, kind: str = "unreadable") -> None:
        super().__init__(f"'{name}' {cause}")
        self.cause, self.kind = cause, kind


class Decoder(Protocol):
    name: str
    rate_hz: int
    channel_count: int
    sample_count: int | None  # None if it is unknown before decoding
    declared_duration_s: float  # from the header, or 0; infinite for a live source
    is_integer_pcm: bool  # any bytes then decode to finite samples
    is_truncated: bool  # final once `read_blocks` has reached the end

    @property
    def jumps(self) -> Sequence[Jump]:
        """The timestamp discontinuities, at least as far as `read_blocks` has read."""

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        """Yields samples `start` to `stop` as float32 `[1 to block_size, channels]`."""


class Samples(NamedTuple):
    """In-memory `[samples]` or `[samples, channels]`: floats from -1 to 1, or PCM integers."""

    array: ArrayLike
    rate_hz: float


def validate_samples(samples: Samples, *, max_channel_count: int) -> tuple[np.ndarray, int]:
    """Returns the array as `[samples, channels]`, without copying, and its integer rate."""
    rate_hz = samples.rate_hz
    if not isinstance(rate_hz, Real) or not float(rate_hz).is_integer():
        raise UserError(f"rate_hz is {rate_hz!r}; an array requires an integer sample rate in Hz.")
    try:
        array = np.asarray(samples.array)
    except ValueError as error:
        raise UserError("The array's rows differ in length; pass one clip per array.") from error
    if array.dtype.kind != "f" and not (array.dtype.kind in "iu" and array.itemsize <= 4):
        raise UserError(
            f"The array's dtype is {array.dtype}, whose full scale is unknown. Pass floats from "
            "-1 to 1, or integers of 8, 16 or 32 bits."
        )
    if array.ndim == 1 or (array.ndim == 2 and (1 in array.shape or not array.size)):
        array = array.reshape(-1, 1)
    elif array.ndim != 2 or array.shape[1] > min(max_channel_count, len(array) - 1):
        raise UserError(
            f"The array's shape, {array.shape}, is ambiguous. Pass one clip as [samples] or "
            f"[samples, channels], with at most {max_channel_count} channels; "
            "transpose [channels, samples]."
        )
    return array, int(rate_hz)


def to_float(block: np.ndarray) -> np.ndarray:
    """Returns a float32 copy, with integers scaled as in a WAV file."""
    with np.errstate(over="ignore"):
        samples = block.astype(np.float32, order="C")
    if block.dtype.kind != "f":
        samples /= 2 ** (8 * block.itemsize - 1)
    return samples - 1 if block.dtype.kind == "u" else samples


class ArrayDecoder:
    name, is_integer_pcm, is_truncated, jumps = "<array>", False, False, ()

    def __init__(self, samples: Samples, *, max_channel_count: int) -> None:
        self._array, self.rate_hz = validate_samples(samples, max_channel_count=max_channel_count)
        self.sample_count: int | None = len(self._array)
        self.channel_count = self._array.shape[1]
        self.declared_duration_s = len(self._array) / max(1, self.rate_hz)

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        return map(to_float, iterate_slices(self._array[start:stop], block_size))


class RawFormat(NamedTuple):
    """The format of headerless PCM, in the order of `soundfile.SoundFile`'s parameters."""

    rate_hz: int
    channel_count: int
    subtype: str
    endian: str = "LITTLE"

    @classmethod
    def from_sound_file(cls, sound_file: soundfile.SoundFile, byte_order: str) -> RawFormat:
        endian = byte_order.upper() if sound_file.endian == "FILE" else sound_file.endian
        return cls(sound_file.samplerate, sound_file.channels, sound_file.subtype, endian)

    def open_samples(self, file: BinaryFile) -> _SequentialSoundFile:
        return _SequentialSoundFile(file, "r", *self, "RAW")


class _SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Stops soundfile from seeking before and after each read."""
        return False


class PcmDecoder:
    """Decodes WAV and AIFF with libsndfile, which is ten times as fast as FFmpeg."""

    jumps = ()

    def __init__(self, name: str, sound_file: _SequentialSoundFile, is_truncated: bool) -> None:
        self.name, self.is_truncated, self._sound_file = name, is_truncated, sound_file
        self.rate_hz, self.channel_count = sound_file.samplerate, sound_file.channels
        self.sample_count: int | None = sound_file.frames
        self.declared_duration_s = sound_file.frames / self.rate_hz
        self.is_integer_pcm = sound_file.subtype.startswith("PCM")

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        sound_file, subtype = self._sound_file, self._sound_file.subtype
        # NumPy converts 16-bit samples several times as fast as libsndfile.
        dtype = "int16" if subtype == "PCM_16" else "float32"
        stop = sound_file.frames if stop is None else min(stop, sound_file.frames)
        should_seek = start and soundfile.SoundFile.seekable(sound_file)
        position = sound_file.seek(start) if should_seek else 0
        while position < stop:
            read_count = min(block_size, (start if position < start else stop) - position)
            block = np.empty((read_count, self.channel_count), dtype)
            block = block[: sound_file.buffer_read_into(block, dtype)]
            # libsndfile treats a file object's read error as the end of the file. For these
            # subtypes, `open_pcm` checked the length against the file size.
            if len(block) < read_count and subtype in SAMPLE_BYTES:
                raise OSError("a read returned fewer bytes than the file size implies")
            if not len(block):
                return
            position += len(block)
            if position > start:
                yield to_float(block) if dtype == "int16" else block


def open_pcm(
    stack: contextlib.ExitStack, file: BinaryFile, name: str, extent: SampleExtent, is_path: bool
) -> PcmDecoder | None:
    """Returns None if libsndfile does not support the encoding."""
    can_open_by_name = is_path and name.isprintable() and name.lower().endswith(_NATIVE_SUFFIXES)
    source = name if can_open_by_name and not extent.patch else FileSlice(file, patch=extent.patch)
    try:
        sound_file = stack.enter_context(_SequentialSoundFile(source))
    except soundfile.SoundFileError:
        return None
    if (subtype := sound_file.subtype).startswith("MPEG"):
        return None
    frame_bytes = SAMPLE_BYTES.get(subtype, 0) * sound_file.channels
    if frame_bytes and sound_file.frames != (extent.stop - extent.start) // frame_bytes:
        data = FileSlice(file, extent.start, extent.stop)
        raw_format = RawFormat.from_sound_file(sound_file, extent.layout.byte_order)
        sound_file = stack.enter_context(raw_format.open_samples(data))
    return PcmDecoder(name, sound_file, extent.is_truncated)
