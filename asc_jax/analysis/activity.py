"""Aggregates the predicted windows of many recordings by clock time."""

from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

import numpy as np

OOD_CATEGORY, SILENCE_CATEGORY = "(out-of-distribution)", "(digital silence)"
HOUR_S = 3600

_MIN_GAP_S = 2  # Start times have a resolution of 1 s.
_OFFSET_STEP_S = 900  # Offsets from UTC, and the times at which they change, are multiples of this.
_EPOCH = datetime(1970, 1, 1)


class Spans(NamedTuple):
    """Time ranges with one category each. All arrays are `[spans]`."""

    start_s: np.ndarray
    end_s: np.ndarray
    categories: np.ndarray  # indices into `Activity.categories`


class RecordingTimeline(NamedTuple):
    """The windows of one recording, in seconds from its start and in time order."""

    name: str
    start_time: datetime | None
    windows: Spans


class Gap(NamedTuple):
    """A period that no recording covers.

    Attributes:
      start_time: The end of the preceding audio.
      duration_s: The time until the next recording starts.
    """

    start_time: datetime
    duration_s: float


class OodSegment(NamedTuple):
    """Consecutive out-of-distribution windows of one recording.

    Attributes:
      name: The recording's name.
      start_s: The start within the recording.
      duration_s: The segment's duration in seconds.
      start_time: The clock time of `start_s`, if the recording has a start time.
    """

    name: str
    start_s: float
    duration_s: float
    start_time: datetime | None


class Activity(NamedTuple):
    """The analysed time of each category. An overlap of windows is split at its midpoint.

    Attributes:
      categories: The model's classes, then "(out-of-distribution)" and "(digital silence)".
      recordings: The names of the recordings.
      recording_durations_s: Seconds by recording and category, `[recordings, categories]`.
      hours: The clock hours that have audio, as ascending `datetime64[h]`, `[hours]`.
      hourly_durations_s: Seconds by hour and category, `[hours, categories]`.
      time_zone: The zone of all clock times, or None for the recorder's unspecified zone.
      gaps: The gaps of at least 2 s between recordings, in time order.
      overlap_s: The audio that is simultaneous with an earlier recording's.
      ood_segments: The out-of-distribution segments, longest first.
      untimed_recordings: The recordings that `hourly_durations_s` omits for lack of a start time.
    """

    categories: list[str]
    recordings: list[str]
    recording_durations_s: np.ndarray
    hours: np.ndarray
    hourly_durations_s: np.ndarray
    time_zone: tzinfo | None
    gaps: list[Gap]
    overlap_s: float
    ood_segments: list[OodSegment]
    untimed_recordings: list[str]


def summarise_activity(
    timelines: Sequence[RecordingTimeline], classes: Sequence[str], time_zone: tzinfo | None
) -> Activity:
    """Aggregates `timelines`, whose start times are naive if and only if `time_zone` is None."""
    categories = [*classes, OOD_CATEGORY, SILENCE_CATEGORY]
    recording_durations_s = [
        np.bincount(spans.categories, spans.end_s - spans.start_s, len(categories))
        for spans in (remove_overlaps(timeline.windows) for timeline in timelines)
    ]
    clock_spans = convert_to_clock_spans(timelines, time_zone)
    hours, hourly_durations_s = sum_durations_by_bin(clock_spans, HOUR_S, len(categories))
    ood_segments = [
        segment
        for timeline in timelines
        for segment in _find_ood_segments(timeline, len(classes), time_zone)
    ]
    return Activity(
        categories,
        [timeline.name for timeline in timelines],
        np.reshape(recording_durations_s, (-1, len(categories))),
        hours.astype("datetime64[h]"),
        hourly_durations_s,
        time_zone,
        *_find_gaps(timelines, time_zone),
        sorted(ood_segments, key=lambda segment: -segment.duration_s),
        [timeline.name for timeline in timelines if not timeline.start_time],
    )


def remove_overlaps(windows: Spans) -> Spans:
    """Ends each window in the middle of its overlap with the next."""
    start_s, end_s = windows.start_s.copy(), windows.end_s.copy()
    midpoints_s = (end_s[:-1] + start_s[1:]) / 2
    start_s[1:], end_s[:-1] = (
        np.maximum(start_s[1:], midpoints_s),
        np.minimum(end_s[:-1], midpoints_s),
    )
    return Spans(start_s, end_s, windows.categories)


def concatenate_timelines(
    timelines: Sequence[RecordingTimeline], offsets_s: Sequence[float]
) -> Spans:
    """Returns the windows of all `timelines` without overlaps, each shifted by its offset."""
    parts = [Spans(np.zeros(0), np.zeros(0), np.zeros(0, int))]
    for timeline, offset_s in zip(timelines, offsets_s, strict=True):
        start_s, end_s, categories = remove_overlaps(timeline.windows)
        parts.append(Spans(start_s + offset_s, end_s + offset_s, categories))
    return Spans(*map(np.concatenate, zip(*parts, strict=True)))


def convert_to_clock_spans(
    timelines: Sequence[RecordingTimeline], time_zone: tzinfo | None
) -> Spans:
    """Returns the windows that have a clock time, in seconds from 1970 on the local clock."""
    offsets_s = [
        _convert_to_timestamp(timeline.start_time) for timeline in timelines if timeline.start_time
    ]
    spans = concatenate_timelines(
        [timeline for timeline in timelines if timeline.start_time], offsets_s
    )
    if time_zone is None:
        return spans
    spans, offset_bins = _split_spans(spans, _OFFSET_STEP_S)
    unique_bins, bin_indices = np.unique(offset_bins, return_inverse=True)
    times = (
        convert_to_datetime(offset_bin * _OFFSET_STEP_S, time_zone)
        for offset_bin in unique_bins.tolist()
    )
    utc_offsets_s = np.array([(time.utcoffset() or timedelta()).total_seconds() for time in times])
    shifts_s = utc_offsets_s[bin_indices]
    return Spans(spans.start_s + shifts_s, spans.end_s + shifts_s, spans.categories)


def sum_durations_by_bin(
    spans: Spans, width_s: int, category_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the non-empty bins, and their seconds, `[bins, categories]`."""
    spans, bins = _split_spans(spans, width_s)
    unique_bins, rows = np.unique(bins, return_inverse=True)
    durations_s = np.zeros((len(unique_bins), category_count))
    np.add.at(durations_s, (rows, spans.categories), spans.end_s - spans.start_s)
    return unique_bins, durations_s


def _split_spans(spans: Spans, width_s: int) -> tuple[Spans, np.ndarray]:
    """Splits `spans` at the multiples of `width_s`, and also returns the bin of each part."""
    first_bins = (spans.start_s // width_s).astype(int)
    part_counts = np.ceil(spans.end_s / width_s).astype(int) - first_bins
    rows = np.repeat(np.arange(len(first_bins)), part_counts)
    bins = first_bins[rows] + np.arange(len(rows)) - (np.cumsum(part_counts) - part_counts)[rows]
    start_s = np.maximum(spans.start_s[rows], bins * width_s)
    end_s = np.minimum(spans.end_s[rows], (bins + 1) * width_s)
    return Spans(start_s, end_s, spans.categories[rows]), bins


def _find_gaps(
    timelines: Sequence[RecordingTimeline], time_zone: tzinfo | None
) -> tuple[list[Gap], float]:
    """Returns the gaps between the recordings, and their total overlap in seconds."""
    extents = sorted(
        (_convert_to_timestamp(start_time), float(windows.end_s[-1]))
        for _, start_time, windows in timelines
        if start_time
    )
    gaps, overlap_s, covered_until_s = [], 0.0, extents[0][0] if extents else 0.0
    for start_s, duration_s in extents:
        gap_s = start_s - covered_until_s
        if gap_s >= _MIN_GAP_S:
            gaps.append(Gap(convert_to_datetime(covered_until_s, time_zone), gap_s))
        elif -gap_s >= _MIN_GAP_S:
            overlap_s += min(-gap_s, duration_s)
        covered_until_s = max(covered_until_s, start_s + duration_s)
    return gaps, overlap_s


def _find_ood_segments(
    timeline: RecordingTimeline, ood_category: int, time_zone: tzinfo | None
) -> list[OodSegment]:
    spans, start_time = remove_overlaps(timeline.windows), timeline.start_time
    edges = np.flatnonzero(np.diff(spans.categories == ood_category, prepend=False, append=False))
    times_s = zip(
        spans.start_s[edges[::2]].tolist(), spans.end_s[edges[1::2] - 1].tolist(), strict=True
    )
    return [
        OodSegment(
            timeline.name,
            start_s,
            end_s - start_s,
            start_time
            and convert_to_datetime(_convert_to_timestamp(start_time) + start_s, time_zone),
        )
        for start_s, end_s in times_s
    ]


def _convert_to_timestamp(time: datetime) -> float:
    """Unlike `datetime.timestamp`, does not apply the system time zone to a naive time."""
    return time.timestamp() if time.tzinfo else (time - _EPOCH).total_seconds()


def convert_to_datetime(timestamp: float, time_zone: tzinfo | None) -> datetime:
    if time_zone is None:
        return _EPOCH + timedelta(seconds=timestamp)
    return datetime.fromtimestamp(timestamp, time_zone)
