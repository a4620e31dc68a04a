"""Decodes every format except WAV and AIFF, including video containers, with PyAV.

Timestamps do not identify a packet's first sample: Matroska rounds them, and MP3 has none. Seeking
therefore uses an index that one pass over the file builds. Timestamps only locate gaps, measured
from the start of the container's earliest track.
"""

import bisect
import contextlib
import dataclasses
import errno
import functools
import itertools
import operator
import re
import threading
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import av
import numpy as np

from asc_jax.data.audio import timestamps
from asc_jax.data.audio.decoders import AudioError, to_float
from asc_jax.data.audio.headers import BinaryFile, FileSlice, has_corrupt_ogg_page, is_one_ogg_page
from asc_jax.data.audio.timestamps import TimedFrame
from asc_jax.data.audio.windows import iterate_slices

Frame = av.AudioFrame

SEEK_POINT_INTERVAL_S = 1
MIN_SEEK_S = 10
"""A segment that starts before this time is decoded from the start of the file."""
MIN_NOISE_CODEC_SEEK_S = 60
"""`MIN_SEEK_S` for codecs with noise substitution, whose random noise differs after a seek."""

_BATCH_SAMPLES = 2**16
_DEMUXERS = (
    "wav,w64,aiff,au,caf,nistsphere,ircam,voc,flac,ogg,mp3,aac,loas,amr,ac3,eac3,ape,wv,tta,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts,mxf"
)
"""The FFmpeg demuxers that are allowed. Those that open other files are excluded."""
# FFmpeg may read only the open file: playlist formats and all protocols are disabled.
_CONTAINER_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# An MPEG stream declares a track's format only in its packets, and FFmpeg probes only its start.
# With "nobuffer", a search of the entire file keeps no packets in memory.
_FULL_PROBE_OPTIONS = {
    "analyzeduration": str(48 * 3600 * 10**6),
    "probesize": str(2**62),
    "fflags": "+nobuffer",
}
_PLAYLIST_SIGNATURE = re.compile(rb"#EXT|ffconcat|\[playlist]|<\?xml|<MPD|<asx|v=0|FILE ")
_BYTE_SEEK_FORMATS = {"mp3", "aac", "flac", "ac3", "eac3", "amr", "mpegts"}
_DURATION_TOLERANCE_S = dict.fromkeys(
    ("flac", "mp3", "au", "nistsphere", "wv", "tta", "ape", "mov"), 0.05
)
_DURATION_TOLERANCE_S["ogg"] = 0.2  # its duration includes Opus's pre-skip
"""The formats that declare a duration, and by how much it may exceed that of an intact file."""
_NOISE_CODECS = {"aac", "ac3", "eac3"}
_TAG_PACKET_FORMATS = {"mp3", "ogg"}
_BROADCAST_FORMATS = {"mpegts", "mpeg", "ogg"}
_TIMESTAMPED_FORMATS = {"mov", "matroska", "flv", "asf", "avi", "mxf", "flac", *_BROADCAST_FORMATS}
"""For the other formats FFmpeg estimates timestamps, which cannot show a gap."""


class _SeekPoint(NamedTuple):
    position: int  # the packet's first decoded sample, excluding gaps
    offset: int  # in bytes
    checksum: int
    pts: int


@dataclasses.dataclass
class _SeekIndex:
    """The result of one pass over a file. `sample_count` is assigned last."""

    seek_points: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 4), np.int64))
    jumps: Sequence[timestamps.Jump] = ()
    sample_count: int | None = None  # including gaps
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@functools.lru_cache(maxsize=2**14)
def _get_cached_seek_index(file_key: Hashable) -> _SeekIndex:
    return _SeekIndex()


class _Clock:
    """Converts a track's timestamps to samples from the start of the container."""

    def __init__(
        self, container: av.container.InputContainer, stream: av.AudioStream, format_name: str
    ) -> None:
        rate_hz = stream.cctx.sample_rate
        time_base = stream.time_base if format_name in _TIMESTAMPED_FORMATS else None
        self._samples_per_tick = float(time_base or 0) * rate_hz
        self._origin: float | None = (container.start_time or 0) / av.time_base * rate_hz
        self._first_byte_offset: int | None = None
        # FFmpeg times the first page of Vorbis or FLAC from 0, wherever the stream starts. The
        # origin is therefore the video's start or, without video, follows from the second page.
        if format_name == "ogg":
            video_starts = (
                float((video.start_time or 0) * video.time_base) * rate_hz
                for video in container.streams.video
                if not video.disposition & video.disposition.attached_pic
            )
            self._origin = min(video_starts, default=None)

    def get_timestamp(self, pts: int | None, position: int, byte_offset: int) -> int | None:
        """Returns None if the time of the frame at the decoded sample `position` is unknown."""
        if pts is None or not self._samples_per_tick:
            return None
        if self._origin is None:
            self._first_byte_offset = self._first_byte_offset or byte_offset
            if byte_offset == self._first_byte_offset:
                return None
            self._origin = pts * self._samples_per_tick - position
        return round(pts * self._samples_per_tick - self._origin)


class ContainerDecoder:
    """Decodes the default audio track at its initial sample rate and channel layout."""

    is_integer_pcm = False
    sample_count: int | None = None

    def __init__(
        self, file: BinaryFile, name: str, is_truncated: bool, file_key: Hashable | None
    ) -> None:
        """`file_key` changes whenever the file does. If it is None, no seek index is cached."""
        self.name, self.is_truncated = name, is_truncated
        self._file, self._file_key = file, file_key
        self.jumps: Sequence[timestamps.Jump] = ()
        self._options = _CONTAINER_OPTIONS
        self._open_container()
        codec = self._codec
        self.rate_hz, self.channel_count = codec.sample_rate, codec.channels
        self._layout = codec.layout
        self._format = self._container.format.name.partition(",")[0]
        self._min_seek_s = MIN_NOISE_CODEC_SEEK_S if codec.name in _NOISE_CODECS else MIN_SEEK_S
        is_estimate = self._container.duration_estimation_method == "bitrate"
        is_declared = self._format in _DURATION_TOLERANCE_S and not is_estimate
        self.declared_duration_s = self._to_seconds(self._stream.duration) if is_declared else 0.0
        # FFmpeg miscomputes the end of single-page Vorbis, so the declared duration is used.
        if codec.name == "vorbis" and self.declared_duration_s and is_one_ogg_page(FileSlice(file)):
            self.sample_count = round(self.declared_duration_s * self.rate_hz)

    def close(self) -> None:
        self._container.close()

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        try:
            position, frames = 0, None
            if self.sample_count:
                stop = min(stop or self.sample_count, self.sample_count)
            if self._file_key and start > self._min_seek_s * self.rate_hz:
                seek_index = self._get_seek_index()
                stop = min(stop or 2**63, seek_index.sample_count or 0)
                self.jumps = seek_index.jumps
                target_position = timestamps.convert_time_to_position(self.jumps, start)
                position, frames = self._seek_frames(target_position, seek_index.seek_points)
            if frames is None:
                self.jumps = jumps = list[timestamps.Jump]()
                frames = self._decode_all_frames(jumps)
            blocks = self._convert_frames(frames, stop and stop - position)
            blocks = timestamps.insert_gaps(blocks, self.jumps, position)
            position += timestamps.count_zeros(self.jumps, position)
            for block in blocks:
                block, position = block[max(0, start - position) :], position + len(block)
                if stop is not None and position > stop:
                    block = block[: max(0, len(block) - (position - stop))]
                for chunk in iterate_slices(block, block_size):
                    yield np.require(chunk, requirements="W")
                if stop is not None and position >= stop:
                    return
        except av.FFmpegError as error:
            raise AudioError(self.name, "is corrupt, and cannot be decoded.") from error

    def _open_container(self) -> None:
        self._file.seek(0)
        try:
            self._container = av.open(self._file, "r", container_options=self._options)
        except (av.FFmpegError, OSError) as error:
            _reraise_io_error(error)
            raise AudioError(self.name, self._describe_open_failure()) from error
        all_tracks = self._container.streams.audio
        tracks = [track for track in all_tracks if track.cctx and track.cctx.sample_rate]
        if not (tracks := [track for track in tracks if track.cctx.channels]):
            may_start_late = self._container.format.name in ("mpegts", "mpeg")
            self.close()
            if may_start_late and self._options is _CONTAINER_OPTIONS:
                self._options = _CONTAINER_OPTIONS | _FULL_PROBE_OPTIONS
                self._open_container()
                return
            cause = "is corrupt, or its audio codec is not supported."
            raise AudioError(self.name, cause if all_tracks else "has no audio track.")
        self._stream = max(
            tracks, key=lambda track: bool(track.disposition & track.disposition.default)
        )
        self._codec: Any = self._stream.cctx
        self._may_chain = self._codec.name == "vorbis"
        if self._codec.name == "flac":
            self._codec.options = {"err_detect": "crccheck+explode"}
        if self._codec.name == "alac" and self._container.format.name == "caf":
            # The last packet already excludes the padding that FFmpeg would trim.
            self._codec.options = {"flags2": "+skip_manual"}
        for stream in self._container.streams:
            if stream.index != self._stream.index:
                stream.discard = av.stream.Discard.all

    def _describe_open_failure(self) -> str:
        self._file.seek(0)
        head = self._file.read(64)
        if _PLAYLIST_SIGNATURE.match(head.lstrip(b"\xef\xbb\xbf\r\n ")):
            return "is a playlist or other text file. Pass the audio files themselves."
        if self.is_truncated or head[4:8] == b"ftyp":
            return "is truncated or corrupt, and the remainder cannot be decoded."
        return "is not a recording in a supported format, or is truncated or corrupt."

    def _reopen_container(self) -> None:
        self.close()
        self._open_container()

    def _to_seconds(self, timestamp: int | None) -> float:
        return float((timestamp or 0) * (self._stream.time_base or 0))

    def _demux_packets(self) -> Iterator[av.Packet | None]:
        """Yields packets until the end or unrecoverable corruption, then None to flush."""
        try:
            yield from (packet for packet in self._container.demux(self._stream) if packet.size)
        except (av.FFmpegError, OSError) as error:
            _reraise_io_error(error)
            self.is_truncated = True
        except IndexError:  # PyAV raises this at the end of a file in which a track starts late
            pass
        yield None

    def _decode_packet(self, packet: av.Packet | None) -> list[Frame] | None:
        try:
            if packet is not None and self._may_chain and packet.has_sidedata("new_extradata"):
                # FFmpeg's decoder would reuse the previous codebooks, and output loud noise.
                self._codec = av.CodecContext.create("vorbis", "r")
                self._codec.extradata = bytes(packet.get_sidedata("new_extradata"))
            if packet is not None and self.sample_count:
                packet = av.Packet(bytes(packet))  # drops FFmpeg's side data for trimming
            return self._codec.decode(packet)
        except av.FFmpegError:
            return None

    def _decode_all_frames(self, jumps: list[timestamps.Jump]) -> Iterator[Frame]:
        """Decodes from the start, appends to `jumps`, and caches the seek index."""
        seek_index = _SeekIndex()
        yield from timestamps.detect_jumps(
            self._decode_timed_frames(seek_index),
            jumps,
            rate_hz=self.rate_hz,
            clock_may_restart=self._format in _BROADCAST_FORMATS,
        )
        gap_size = sum(jump.size for jump in jumps if jump.is_filled)
        sample_count = (seek_index.sample_count or 0) + gap_size
        if self._file_key and sample_count > self._min_seek_s * self.rate_hz:
            cached_index = _get_cached_seek_index(self._file_key)
            cached_index.seek_points, cached_index.jumps = seek_index.seek_points, jumps
            cached_index.sample_count = sample_count

    def _decode_timed_frames(self, seek_index: _SeekIndex) -> Iterator[TimedFrame[Frame]]:
        """Skips corrupt packets, as a player does. Finally fills `seek_index`, excluding gaps."""
        clock = _Clock(self._container, self._stream, self._format)
        seek_points: list[_SeekPoint] = []
        position = next_seek_position = offset = 0
        has_failed, is_seekable, last_packet = False, True, None
        for packet in self._demux_packets():
            if packet is not None and (packet_offset := packet.pos or 0) > offset:
                if position and packet.has_sidedata("new_extradata"):
                    # A seek would miss the header of a chained stream.
                    is_seekable, seek_points = False, []
                if is_seekable and position >= next_seek_position:
                    checksum, pts = zlib.crc32(packet), packet.pts or 0
                    seek_points.append(_SeekPoint(position, packet_offset, checksum, pts))
                    next_seek_position = position + SEEK_POINT_INTERVAL_S * self.rate_hz
                offset = packet_offset
            # AVI stores a track's start, and FFmpeg estimates later times from the packets' sizes.
            has_pts = self._format != "avi" or last_packet is None
            last_packet = packet or last_packet
            frames = self._decode_packet(packet)
            has_failed = has_failed or (frames is None and position > 0)
            for frame in frames or ():
                timestamp = clock.get_timestamp(frame.pts if has_pts else None, position, offset)
                timed_frame = TimedFrame(frame, position, timestamp)
                if frame.sample_rate == self.rate_hz:
                    position += frame.samples
                else:
                    is_seekable = False
                    position += -(-frame.samples * self.rate_hz // max(1, frame.sample_rate))
                yield timed_frame
        if not self.is_truncated:
            self.is_truncated = self._is_incomplete(position, last_packet, has_failed)
        seek_index.seek_points = np.array(seek_points, np.int64).reshape(-1, 4)
        seek_index.sample_count = position

    def _is_incomplete(self, sample_count: int, packet: av.Packet | None, has_failed: bool) -> bool:
        """Returns whether audio is missing. `packet` is the last one that was read."""
        decoded_s = sample_count / self.rate_hz
        declared_count = round(self.declared_duration_s * self.rate_hz)
        if self._format == "mov" and packet:  # this format allows gaps between packets
            end_pts = (packet.pts or 0) + (packet.duration or 0) - (self._stream.start_time or 0)
            decoded_s, has_failed = self._to_seconds(end_pts), has_failed or packet.is_corrupt
        elif self._format in _TAG_PACKET_FORMATS or sample_count == declared_count:
            has_failed = False
        is_short = self.declared_duration_s - decoded_s > _DURATION_TOLERANCE_S.get(self._format, 0)
        if is_short and self._format == "ogg":  # A gap and a lost page have the same timestamps.
            return has_corrupt_ogg_page(FileSlice(self._file))
        return has_failed or is_short

    def _get_seek_index(self) -> _SeekIndex:
        seek_index = _get_cached_seek_index(self._file_key)
        with seek_index.lock:
            if seek_index.sample_count is None:
                for _ in self._decode_all_frames([]):
                    pass
                self._reopen_container()
        return _get_cached_seek_index(self._file_key)

    def _seek_frames(self, start: int, rows: np.ndarray) -> tuple[int, Iterator[Frame] | None]:
        """Returns the position of the seek point before `start` and its frames, or `(0, None)`."""
        index = bisect.bisect_right(rows[:, 0], start) - 1
        # The decoder needs a pre-roll, since a packet depends on the preceding packets.
        for pre_roll_index in (index - step for step in (2, 16) if index > step):
            pre_roll, target = map(_SeekPoint._make, rows[[pre_roll_index, index]].tolist())
            with contextlib.suppress(av.FFmpegError, OSError):
                if packets := self._seek_packets(pre_roll, target):
                    frame_lists = filter(None, map(self._decode_packet, packets))
                    return target.position, itertools.chain.from_iterable(frame_lists)
            self._reopen_container()
        return 0, None

    def _seek_packets(
        self, pre_roll: _SeekPoint, target: _SeekPoint
    ) -> Iterator[av.Packet | None] | None:
        if self._format in _BYTE_SEEK_FORMATS:
            self._container.seek(pre_roll.offset, stream=self._stream, unsupported_byte_offset=True)
        else:
            self._container.seek(pre_roll.pts, stream=self._stream)
        packets, pre_roll_count = self._demux_packets(), 0
        for packet in packets:
            if packet is not None and (packet.pos or 0) >= target.offset:
                is_target = (packet.pos, zlib.crc32(packet)) == (target.offset, target.checksum)
                has_pre_roll = pre_roll_count >= SEEK_POINT_INTERVAL_S * self.rate_hz / 2
                return itertools.chain([packet], packets) if is_target and has_pre_roll else None
            pre_roll_count += sum(frame.samples for frame in self._decode_packet(packet) or ())
        return None

    def _convert_frames(
        self, frames: Iterable[Frame], required_count: int | None
    ) -> Iterator[np.ndarray]:
        """Converts frames in batches, since per-frame Python overhead would exceed decoding."""
        batch_size = min(_BATCH_SAMPLES, required_count or _BATCH_SAMPLES)
        get_format = operator.attrgetter("sample_rate", "layout", "format.name")
        for (rate_hz, layout, sample_format), frame_run in itertools.groupby(frames, get_format):
            batches = _batch_frames(frame_run, batch_size)
            has_changed = (rate_hz, layout.nb_channels) != (self.rate_hz, self.channel_count)
            if has_changed or "64" in sample_format:
                resample = av.AudioResampler("flt", self._layout, self.rate_hz).resample
                frame_lists = map(resample, itertools.chain(batches, [None]))
                batches = itertools.chain.from_iterable(frame_lists)
            for batch in batches:
                yield to_float(batch.to_ndarray().T.reshape(-1, self.channel_count))


def _reraise_io_error(error: av.FFmpegError | OSError) -> None:
    """Re-raises the file object's I/O errors. `EINVAL`, an invalid seek, indicates corruption."""
    if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
        raise error


def _batch_frames(frames: Iterable[Frame], batch_size: int) -> Iterator[Frame]:
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        if queue.samples >= batch_size and (batch := queue.read()):
            yield batch
    if batch := queue.read():
        yield batch
