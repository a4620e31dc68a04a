"""Hashes and analyses each clip's file in one pass, and caches the results for unchanged files."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax.data import fingerprints
from asc_jax.data.audio import metering, reading, timestamps
from asc_jax.data.audio.decoders import AudioError
from asc_jax.data.audio.metering import PCM16_STEP, Meter
from asc_jax.data.audio.reading import to_sample_range
from asc_jax.data.audio.windows import concatenate_blocks, to_mono
from asc_jax.data.corpus import FILE_DIGEST_LENGTH, Clip, Problem
from asc_jax.data.fingerprints import find_first_above
from asc_jax.errors import UserError
from asc_jax.progress import track_progress
from asc_jax.storage import files, source_hash
from asc_jax.threads import map_with_prefetch

_SOURCE_MODULES = ("data/audio", "data/file_checks", "data/fingerprints")
"""The code whose digest is part of the cache key."""
_FILES_PER_TASK = 32  # the overhead of a task equals the cost of checking a short clip
# A more recently written file could change again without a change in its timestamps.
_MIN_FILE_AGE_NS = 3 * 10**9


_verified_signatures: set[int] = set()
"""Hashes of the `(file signature, digest)` pairs that this process has verified."""

_TimeRange = tuple[float | None, float | None]  # `start_s` and `end_s`

_RangesByPath = Mapping[str, Collection[_TimeRange]]

_MIN_PADDING_S = 0.05  # recorded audio has no run of zeros this long
_DITHER_AMPLITUDE = 2.5 * PCM16_STEP
_CLIPS_PER_BATCH = 32  # for a single clip, NumPy's overhead would dominate


class _FileMetadata(NamedTuple):
    signature: str  # empty if the entry must not be cached
    digest: str
    rate_hz: int
    channel_count: int
    duration_s: float
    is_truncated: bool
    analyses: dict[str, _ClipAnalysis]  # keyed by `_format_time_range`
    jumps: list[timestamps.Jump]


def check_files(
    clips: Sequence[Clip], *, path_hint: str = ""
) -> tuple[list[Clip], dict[int, Problem]]:
    """Returns the clips with their metadata set, and the problems by clip index."""
    paths = [str(clip.path) for clip in clips]
    ranges_by_path: dict[str, set[_TimeRange]] = {}
    for clip, path in zip(clips, paths, strict=True):
        ranges_by_path.setdefault(path, set()).add((clip.start_s, clip.end_s))
    results = _get_file_metadata(ranges_by_path)
    checked_clips, problems = [], {}
    for index, (clip, path) in enumerate(zip(clips, paths, strict=True)):
        if isinstance(result := results[path], Problem):
            message = f"{clip.location} {result.message}"
            remedy = path_hint if result.kind == "missing" else ""
            problems[index] = Problem(result.kind, message, True, remedy)
        elif not reading.AudioInfo(*result[2:5]).contains_segment(clip.start_s, clip.end_s):
            cause = f"is {result.duration_s:g} s long, and the segment extends past its end."
            problems[index] = Problem("stretch", f"{clip.location} {cause}", is_fatal=True)
        else:
            clip = _apply_metadata(clip, result)
            if result.is_truncated:
                cause = metering.describe_truncation(result.duration_s)
                problems[index] = Problem("truncated", f"{clip.location} {cause}")
        checked_clips.append(clip)
    return checked_clips, problems


def compute_segment_digest(digest: str, start_s: float, end_s: float) -> str:
    """Returns a segment's digest, from the `digest` of its file or of any clip in that file."""
    return digest[:FILE_DIGEST_LENGTH] + files.hash_json([start_s, end_s])[:16]


def _apply_metadata(clip: Clip, metadata: _FileMetadata) -> Clip:
    start_s = clip.start_s or 0.0
    end_s = min(clip.end_s or metadata.duration_s, metadata.duration_s)
    digest = metadata.digest
    if (start_s, end_s) != (0, metadata.duration_s):
        digest = compute_segment_digest(digest, start_s, end_s)
    analysis = metadata.analyses[_format_time_range((clip.start_s, clip.end_s))]
    fingerprint_hex, landmarks_hex, silence_warning, is_silent, is_padded = analysis
    jumps = [timestamps.Jump(*jump) for jump in metadata.jumps]
    sample_range = to_sample_range(clip.start_s, clip.end_s, metadata.rate_hz)
    return clip._replace(
        gap_warning=timestamps.describe_jumps(jumps, metadata.rate_hz, *sample_range),
        digest=digest,
        rate_hz=metadata.rate_hz,
        channel_count=metadata.channel_count,
        duration_s=end_s - start_s,
        fingerprint=bytes.fromhex(fingerprint_hex),
        landmarks=bytes.fromhex(landmarks_hex),
        silence_warning=silence_warning,
        is_silent=is_silent,
        is_padded=is_padded,
    )


@contextlib.contextmanager
def require_unchanged(clip: Clip) -> Iterator[None]:
    """Raises `UserError` after the block if the clip's file no longer matches its digest."""
    if not isinstance(clip.path, Path):
        yield
        return
    path = str(clip.path)
    signature, is_cacheable = _get_file_signature(path)
    yield
    pair = signature, clip.file_digest
    has_same_digest = hash(pair) in _verified_signatures or compute_file_digest(path) == pair[1]
    if not has_same_digest or _get_file_signature(path)[0] != signature:
        raise UserError(f"{clip.location} has changed since it was checked. Repeat the command.")
    if is_cacheable:  # a long file is then hashed once for all its segments
        _verified_signatures.add(hash(pair))


def _format_time_range(time_range: _TimeRange) -> str:
    return "" if time_range == (None, None) else repr(time_range)


def _get_file_metadata(ranges_by_path: _RangesByPath) -> dict[str, _Result]:
    first_path = Path(next(iter(ranges_by_path))).absolute()
    key = files.hash_json([str(first_path), source_hash.get_library_versions()])
    cache_path = files.get_cache_directory() / "checks" / f"{key}.npz"
    code_digest = source_hash.hash_source(_SOURCE_MODULES)
    cache = _read_metadata_cache(cache_path, code_digest)
    results: dict[str, _Result] = {}
    for path, time_ranges in ranges_by_path.items() if cache else ():
        metadata = cache.get(_get_file_signature(path)[0])
        if metadata and metadata.analyses.keys() >= set(map(_format_time_range, time_ranges)):
            results[path] = metadata
    cache_misses = [item for item in ranges_by_path.items() if item[0] not in results]
    batches = map(dict, itertools.batched(cache_misses, _FILES_PER_TASK, strict=False))
    items = (item for batch in map_with_prefetch(_analyse_files, batches) for item in batch.items())
    new_results = dict(track_progress(items, "Checking files", total=len(cache_misses)))
    results |= new_results
    cache_entries = _get_cache_entries(results)
    _verified_signatures.update(hash(entry[:2]) for entry in cache_entries)
    if code_digest and _get_cache_entries(new_results):
        with contextlib.suppress(OSError):  # the cache is optional
            files.write_tree(cache_path, {code_digest: files.pack_json(cache_entries)})
    return results


def _get_cache_entries(results: dict[str, _Result]) -> list[_FileMetadata]:
    return [item for item in results.values() if isinstance(item, _FileMetadata) and item.signature]


def _read_metadata_cache(path: Path, code_digest: str | None) -> dict[str, _FileMetadata]:
    """Returns the entries by file signature, if the code with `code_digest` wrote them."""
    try:
        rows = files.unpack_json(files.read_tree(path)[code_digest or ""])
    except files.READ_ERRORS:
        return {}
    return {row[0]: _FileMetadata(*row) for row in rows}


def _get_file_signature(path: str) -> tuple[str, bool]:
    """Returns a string that changes with the file, and whether its mtime permits caching."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return "", False
    age_ns = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)
    return f"{path} {files.get_stat_signature(status)}", age_ns >= _MIN_FILE_AGE_NS


def _analyse_files(ranges_by_path: _RangesByPath, *, may_retry: bool = True) -> dict[str, _Result]:
    """Retries a file that changes while it is read, as cloud storage may download it on access."""
    batcher = _AnalysisBatcher()
    results: dict[str, _Result] = {}
    for path, time_ranges in ranges_by_path.items():
        signature, is_cacheable = _get_file_signature(path)
        jumps: list[timestamps.Jump] = []
        try:
            with contextlib.closing(_FileAnalyser(path, time_ranges, batcher)) as consumer:
                audio_info, is_truncated = reading.verify_audio(path, consumer, jumps)
            cache_key, digest = signature * is_cacheable, compute_file_digest(path)
            results[path] = _FileMetadata(cache_key, digest, *audio_info, is_truncated, {}, jumps)
        except AudioError as error:
            results[path] = Problem(error.kind, error.cause)
        if _get_file_signature(path)[0] != signature:
            results[path] = Problem("changing", "is being modified. Retry when it is complete.")
    for path, result in results.items():
        if isinstance(result, _FileMetadata):
            for time_range in ranges_by_path[path]:
                analysis = batcher.get_analysis(path, time_range)
                result.analyses[_format_time_range(time_range)] = analysis
        elif result.kind == "changing" and may_retry:
            results[path] = _analyse_files({path: ranges_by_path[path]}, may_retry=False)[path]
    return results


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").hexdigest()[:FILE_DIGEST_LENGTH]


type _Result = _FileMetadata | Problem


class _ClipAnalysis(NamedTuple):
    """The JSON-serialisable form of the `Clip` fields with these names."""

    fingerprint: str  # in hexadecimal
    landmarks: str  # in hexadecimal
    silence_warning: str
    is_silent: bool
    is_padded: bool


class _AnalysisBatcher:
    """Collects the analyses of many clips, and computes their fingerprints in batches."""

    def __init__(self) -> None:
        self._analyses: dict[tuple[str, _TimeRange], _ClipAnalysis] = {}
        self._pending_clips: dict[tuple[str, _TimeRange], _ClipAccumulator] = {}

    def add_clip(self, path: str, accumulator: _ClipAccumulator) -> None:
        key, warning = (path, accumulator.time_range), accumulator.meter.describe_silence() or ""
        is_silent = not accumulator.chunks
        self._analyses[key] = _ClipAnalysis("", "", warning, is_silent, accumulator.is_padded())
        if accumulator.chunks and accumulator.meter.is_audible:
            self._pending_clips[key] = accumulator
        if len(self._pending_clips) >= _CLIPS_PER_BATCH:
            self._flush_batch()

    def get_analysis(self, path: str, time_range: _TimeRange) -> _ClipAnalysis:
        self._flush_batch()
        return self._analyses.get((path, time_range), _ClipAnalysis("", "", "", False, False))

    def _flush_batch(self) -> None:
        if not self._pending_clips:
            return
        clips = self._pending_clips.values()
        waveforms = [(concatenate_blocks(clip.chunks), clip.rate_hz) for clip in clips]
        rows = fingerprints.compute_fingerprints(waveforms)
        sequences = fingerprints.finalise_landmarks([clip.extractor for clip in clips])
        for key, row, sequence in zip(self._pending_clips, rows, sequences, strict=True):
            analysis = self._analyses[key]
            self._analyses[key] = analysis._replace(fingerprint=row.hex(), landmarks=sequence.hex())
        self._pending_clips.clear()


class _FileAnalyser:
    """A `BlockConsumer` that passes a file's blocks to the accumulator of each of its clips."""

    def __init__(self, path: str, ranges: Iterable[_TimeRange], batcher: _AnalysisBatcher) -> None:
        self._path, self._batcher = path, batcher
        self._pending_ranges = sorted(ranges, key=lambda bounds: bounds[0] or 0, reverse=True)
        self._accumulators: list[_ClipAccumulator] = []

    def get_sample_ranges(self, rate_hz: int, sample_count: int) -> Iterator[tuple[int, int]]:
        """Returns the union of the clips' sample ranges, in order."""
        sample_ranges: list[tuple[int, int]] = []
        for time_range in reversed(self._pending_ranges):
            start, stop = to_sample_range(*time_range, rate_hz)
            stop = min(stop or sample_count, sample_count)
            if sample_ranges and start <= sample_ranges[-1][1]:
                sample_ranges[-1] = sample_ranges[-1][0], max(sample_ranges[-1][1], stop)
            elif start < stop:
                sample_ranges.append((start, stop))
        return iter(sample_ranges)

    def add_block(self, block: np.ndarray, position: int, rate_hz: int) -> None:
        end = position + len(block)
        while self._pending_ranges and round((self._pending_ranges[-1][0] or 0) * rate_hz) < end:
            self._accumulators.append(_ClipAccumulator(self._pending_ranges.pop(), rate_hz))
        accumulators, self._accumulators = self._accumulators, []
        for accumulator in accumulators:
            stop = end if accumulator.stop is None else min(accumulator.stop, end)
            segment = block[max(accumulator.start - position, 0) : max(stop - position, 0)]
            if len(segment):
                accumulator.add_block(segment)
            if stop == accumulator.stop:
                self._batcher.add_clip(self._path, accumulator)
            else:
                self._accumulators.append(accumulator)

    def close(self) -> None:
        while self._accumulators:
            self._batcher.add_clip(self._path, self._accumulators.pop())


class _ClipAccumulator:
    """Accumulates one clip's first audible seconds, landmarks, and leading and trailing zeros."""

    def __init__(self, time_range: _TimeRange, rate_hz: int) -> None:
        self.time_range, self.meter, self.rate_hz = time_range, Meter(), rate_hz
        self.start, self.stop = to_sample_range(*time_range, rate_hz)
        self.chunks: list[np.ndarray] = []  # empty until a sample exceeds dither
        self.extractor = fingerprints.LandmarkExtractor(rate_hz)
        self._remaining_count = fingerprints.FINGERPRINT_DURATION_S * rate_hz
        self._min_padding_count = round(_MIN_PADDING_S * rate_hz)
        self._sample_count = self._leading_zero_count = self._trailing_zero_count = 0

    def add_block(self, block: np.ndarray) -> None:
        self.meter.add_block(block, self.rate_hz)
        if self._leading_zero_count == self._sample_count:
            self._leading_zero_count += _count_leading_zeros(block, self._min_padding_count)
        zero_count = _count_leading_zeros(block[::-1], self._min_padding_count)
        preceding_zero_count = self._trailing_zero_count if zero_count == len(block) else 0
        self._trailing_zero_count = preceding_zero_count + zero_count
        self._sample_count += len(block)
        samples = to_mono(block)
        self.extractor.add_samples(samples)
        if not self._remaining_count:
            return
        start = 0 if self.chunks else find_first_above(block.ravel(), _DITHER_AMPLITUDE)
        start //= block.shape[1]
        if len(chunk := samples[start : start + self._remaining_count]):
            # An array view would retain the entire block until the batch is flushed.
            self.chunks.append(chunk.copy() if len(samples) > 3 * len(chunk) else chunk)
            self._remaining_count -= len(chunk)

    def is_padded(self) -> bool:
        zero_count = max(self._leading_zero_count, self._trailing_zero_count)
        return self.meter.is_audible and zero_count >= self._min_padding_count


def _count_leading_zeros(block: np.ndarray, max_count: int) -> int:
    """Counts the leading samples that are zero within codec error, up to `max_count`."""
    return find_first_above(block[:max_count].reshape(-1), PCM16_STEP / 4) // block.shape[1]
