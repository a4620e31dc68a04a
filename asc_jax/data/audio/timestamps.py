"""Detects gaps in a container's timestamps, and fills them with zeros.

A position counts decoded samples only. A time, in seconds or in samples, includes the gaps.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

MAX_TOTAL_GAP_S = 12 * 3600
"""The maximum silence inserted in one file, which bounds the cost of corrupt timestamps."""
MAX_RESTARTABLE_GAP_S = 3600
"""The longest gap in a broadcast format, where a clock may restart at any value."""

# Smaller offsets are rounding, jitter or codec priming. They count once their sum exceeds both.
_TOLERANCE_S, _TOLERANCE_SAMPLES = 0.1, 2048
# An offset that ends within the lookahead is jitter or a corrupt timestamp.
_LOOKAHEAD_S, _LOOKAHEAD_FRAME_COUNT = 10, 1000
_MIN_BACKWARD_JUMP_S = 1
_MAX_LISTED_JUMP_COUNT = 3


class Jump(NamedTuple):
    """A discontinuity in the timestamps, in samples."""

    position: int
    size: int  # negative if the timestamps go backward
    is_filled: bool  # whether `size` zeros are inserted before `position`


class TimedFrame[T](NamedTuple):
    frame: T
    position: int
    timestamp: int | None  # in samples from the start of the container


def detect_jumps[T](
    frames: Iterable[TimedFrame[T]], jumps: list[Jump], *, rate_hz: int, clock_may_restart: bool
) -> Iterator[T]:
    """Yields each frame, after appending to `jumps` any discontinuity that precedes it."""
    # A forward jump within the limits is filled. After any other jump the audio continues without a
    # gap, so no sample is dropped. If `clock_may_restart`, a backward jump is normal, as between
    # chained Ogg streams, and is not appended.
    source = iter(frames)
    pending_frames: collections.deque[TimedFrame[T]] = collections.deque()
    tolerance = max(_TOLERANCE_S * rate_hz, _TOLERANCE_SAMPLES)
    max_gap = (MAX_RESTARTABLE_GAP_S if clock_may_restart else MAX_TOTAL_GAP_S) * rate_hz
    total_jump, remaining_zeros = 0, MAX_TOTAL_GAP_S * rate_hz

    def get_offset(item: TimedFrame[T]) -> int:
        return 0 if item.timestamp is None else item.timestamp - item.position - total_jump

    def is_within_tolerance(offset: int) -> bool:
        return -_MIN_BACKWARD_JUMP_S * rate_hz <= offset <= tolerance

    def iterate_lookahead(end_position: int) -> Iterator[TimedFrame[T]]:
        yield from pending_frames
        while len(pending_frames) < _LOOKAHEAD_FRAME_COUNT and (item := next(source, None)):
            pending_frames.append(item)
            yield item
            if item.position >= end_position:
                return

    while item := pending_frames.popleft() if pending_frames else next(source, None):
        size = get_offset(item)
        if not is_within_tolerance(size):
            for next_frame in iterate_lookahead(item.position + _LOOKAHEAD_S * rate_hz):
                if next_frame.timestamp is not None:
                    offset = get_offset(next_frame)
                    size = max(0, min(size, offset)) if size > 0 else min(0, max(size, offset))
                    if is_within_tolerance(size):
                        break
            else:
                is_filled = 0 < size <= min(max_gap, remaining_zeros)
                if size > 0 or not clock_may_restart:
                    jumps.append(Jump(item.position, size, is_filled))
                total_jump += size
                remaining_zeros -= size * is_filled
        yield item.frame


def insert_gaps(
    blocks: Iterable[np.ndarray], jumps: Sequence[Jump], position: int
) -> Iterator[np.ndarray]:
    """Yields `blocks`, which start at `position`, with zeros for each later filled jump."""
    # `jumps` may grow while `blocks` is read. A gap is a read-only broadcast that takes no memory.
    index = sum(jump.position < position for jump in jumps)
    for block in blocks:
        while index < len(jumps) and (offset := jumps[index].position - position) < len(block):
            if jumps[index].is_filled:
                yield block[:offset]
                yield np.broadcast_to(np.float32(0), (jumps[index].size, block.shape[1]))
                block, position = block[offset:], position + offset
            index += 1
        yield block
        position += len(block)


def count_zeros(jumps: Iterable[Jump], position: int) -> int:
    """Returns the number of zeros in the gaps that `insert_gaps` skips from `position`."""
    return sum(jump.size for jump in jumps if jump.is_filled and jump.position < position)


def get_jump_times(jumps: Sequence[Jump]) -> list[int]:
    """Returns the time of each jump, in samples."""
    zero_counts = itertools.accumulate((jump.size * jump.is_filled for jump in jumps), initial=0)
    return [jump.position + count for jump, count in zip(jumps, zero_counts, strict=False)]


def convert_time_to_position(jumps: Sequence[Jump], time: int) -> int:
    """Returns the position of the first decoded sample at or after `time`, in samples."""
    starts = zip(jumps, get_jump_times(jumps), strict=True)
    gap_sizes = (min(max(0, time - start), jump.size) for jump, start in starts if jump.is_filled)
    return time - sum(gap_sizes)


def describe_jumps(
    jumps: Sequence[Jump], rate_hz: int, start: int = 0, stop: int | None = None
) -> str:
    """Describes the jumps from sample `start` to `stop` as a predicate, or returns ""."""
    gaps, shifts = [], []
    for jump, jump_start in zip(jumps, get_jump_times(jumps), strict=True):
        jump_end = jump_start + jump.size * jump.is_filled
        if jump_end > start and (stop is None or jump_start < stop):
            if jump.is_filled:
                gaps.append(f"from {jump_start / rate_hz:.2f} to {jump_end / rate_hz:.2f} s")
            else:
                shifts.append(f"by {jump.size / rate_hz:+.2f} s at {jump_start / rate_hz:.2f} s")
    clauses = []
    if gaps:
        clauses.append(f"has a gap with no audio {_format_list(gaps)}, which is read as silence")
    if shifts:
        clauses.append(
            f"has timestamps that jump {_format_list(shifts)}, which is ignored, so "
            "later times differ from the container's"
        )
    return f"{', and '.join(clauses)}." if clauses else ""


def _format_list(items: Sequence[str]) -> str:
    omitted_count = len(items[_MAX_LISTED_JUMP_COUNT:])
    suffix = f" (and {omitted_count:,} more)" if omitted_count else ""
    return ", ".join(items[:_MAX_LISTED_JUMP_COUNT]) + suffix
