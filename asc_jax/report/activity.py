"""Writes the activity report: classes by hour and day, their fractions over time, and gaps.

The charts are HTML and SVG without a fixed width, so they stay legible on a narrow screen. Their
size depends on the limits below, and not on the number of windows.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax.analysis import activity as analysis
from asc_jax.analysis.activity import HOUR_S, Activity, RecordingTimeline, Spans
from asc_jax.report import formatting
from asc_jax.report.formatting import sanitise_text

_DAY_S = 24 * HOUR_S
_MAX_CALENDAR_ROW_COUNT = 42
_MAX_EMPTY_ROW_COUNT = 2  # Longer runs of rows without audio are collapsed.
_MAX_CLASS_CALENDAR_COUNT = 24
_MAX_COLUMN_COUNT, _MAX_SPARSE_COLUMN_COUNT, _MAX_TICK_COUNT = 200, 60, 7
_MAX_DRAWN_GAP_S, _COLLAPSED_GAP_COLUMN_COUNT = 7 * _DAY_S, 4
_MAX_LISTED_ROW_COUNT, _MAX_LISTED_RECORDING_COUNT = 20, 200
_DAY_COUNTS = (1, 2, 7, 14, 28, 91, 364, 3640, 36400)
_BIN_WIDTHS_S = (
    *(1, 5, 10, 30, 60, 300, 600, 1800),
    *(hour_count * HOUR_S for hour_count in (1, 2, 3, 6, 12)),
    *(day_count * _DAY_S for day_count in _DAY_COUNTS),
)
# Okabe and Ito's palette, extended with colours of Paul Tol's.
_CLASS_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#f0e442", "#332288", "#999933", "#882255", "#99ddcc", "#8c613c"),
)
_OTHER_COLOUR, _OOD_COLOUR, _SILENCE_COLOUR = "#a9b3be", "#1c2530", "#66717e"


class _Series(NamedTuple):
    """A legend entry: one category, or all classes that have no colour."""

    name: str
    colour: str
    categories: list[int]


class _CalendarRow(NamedTuple):
    label: str
    durations_s: np.ndarray | None  # [24, categories], or None for collapsed days without audio


class _FractionChart(NamedTuple):
    column_count: int
    bin_width_s: int
    paths: list[tuple[_Series, str]]  # SVG path data, for a height of 1000
    ticks: list[tuple[float, str]]  # positions in percent, with labels
    has_collapsed_gaps: bool


def write_activity_page(
    path: Path,
    activity: Activity,
    timelines: Sequence[RecordingTimeline],
    *,
    notices: Sequence[str],
    has_ood_decisions: bool,
    details: dict[str, str],  # by heading
    warnings: Sequence[str],
) -> None:
    totals_s = activity.recording_durations_s.sum(axis=0)
    series = _choose_series(activity.categories, totals_s)
    ranking = [index for index in np.argsort(-totals_s, kind="stable").tolist() if totals_s[index]]
    ood_category = len(activity.categories) - 2
    calendar, days_per_row = _build_calendar(activity)
    formatting.write_page(
        path,
        "activity.html",
        activity=activity,
        notices=notices,
        details=details,
        warnings=warnings,
        totals_s=totals_s,
        ranking=ranking,
        absent_classes=list(itertools.compress(activity.categories[:-2], totals_s == 0)),
        ood_category=ood_category if has_ood_decisions else None,
        series=series,
        colours={category: entry.colour for entry in series for category in entry.categories},
        calendar=calendar,
        days_per_row=days_per_row,
        calendar_categories=ranking[:_MAX_CLASS_CALENDAR_COUNT],
        compute_max_fraction=lambda category: _compute_max_fraction(calendar, category),
        fraction_chart=_build_fraction_chart(activity, timelines, series),
        longest_gaps=sorted(activity.gaps, key=lambda gap: -gap.duration_s)[:_MAX_LISTED_ROW_COUNT],
        max_listed_row_count=_MAX_LISTED_ROW_COUNT,
        max_listed_recording_count=_MAX_LISTED_RECORDING_COUNT,
        format_time=lambda time: f"{time:%a %Y-%m-%d %H:%M:%S}",
        format_offset=_format_offset,
    )


def _choose_series(categories: Sequence[str], totals_s: np.ndarray) -> list[_Series]:
    """Assigns a colour to each frequent class, and omits the categories without audio."""
    class_count, colour_count = len(categories) - 2, len(_CLASS_COLOURS)
    order = np.argsort(-totals_s[:class_count], kind="stable").tolist()
    series = [
        _Series(sanitise_text(categories[index], 60), colour, [index])
        for index, colour in zip(order, _CLASS_COLOURS, strict=False)
    ]
    series.append(_Series("(other classes)", _OTHER_COLOUR, order[colour_count:]))
    series.append(_Series(categories[-2], _OOD_COLOUR, [class_count]))
    series.append(_Series(categories[-1], _SILENCE_COLOUR, [class_count + 1]))
    return [entry for entry in series if totals_s[entry.categories].any()]


def _build_calendar(activity: Activity) -> tuple[list[_CalendarRow], int]:
    """Returns the rows of the hour-by-day tables, and the number of days in each row."""
    if not len(activity.hours):
        return [], 1
    days, hours = np.divmod(activity.hours.astype(int), 24)
    first_day = int(days[0])
    days_per_row = next(
        day_count
        for day_count in _DAY_COUNTS
        if np.minimum(np.diff((days - first_day) // day_count), _MAX_EMPTY_ROW_COUNT + 1).sum()
        < _MAX_CALENDAR_ROW_COUNT
    )
    row_numbers = (days - first_day) // days_per_row
    is_weekday_shown = days_per_row == 1 and days[-1] - first_day < 364
    date_format = "%a %d %b" if is_weekday_shown else "%Y-%m-%d"
    rows, next_number = [], 0
    for number in np.unique(row_numbers).tolist():
        if number - next_number > _MAX_EMPTY_ROW_COUNT:
            day_count = (number - next_number) * days_per_row
            rows.append(_CalendarRow(f"{day_count:,} days without audio", None))
            next_number = number
        for row_number in range(next_number, number + 1):
            durations_s, mask = np.zeros((24, len(activity.categories))), row_numbers == row_number
            np.add.at(durations_s, hours[mask], activity.hourly_durations_s[mask])
            start_s = (first_day + row_number * days_per_row) * _DAY_S
            rows.append(_CalendarRow(_format_clock(start_s, date_format), durations_s))
        next_number = number + 1
    if len(rows) > 1:
        durations_s = np.zeros((24, len(activity.categories)))
        np.add.at(durations_s, hours, activity.hourly_durations_s)
        rows.append(_CalendarRow("all days", durations_s))
    return rows, days_per_row


def _compute_max_fraction(calendar: Sequence[_CalendarRow], category: int) -> float:
    cells_s = np.concatenate([row.durations_s for row in calendar if row.durations_s is not None])
    cells_s = cells_s[cells_s.any(axis=1)]
    return float((cells_s[:, category] / cells_s.sum(axis=1)).max())


def _build_fraction_chart(
    activity: Activity, timelines: Sequence[RecordingTimeline], series: Sequence[_Series]
) -> _FractionChart:
    """Stacks the series by clock time or, without start times, by position in the input."""
    if has_clock := bool(len(activity.hours)):
        spans = analysis.convert_to_clock_spans(timelines, activity.time_zone)
    else:
        ends_s = np.cumsum([timeline.windows.end_s[-1] for timeline in timelines]).tolist()
        spans = analysis.concatenate_timelines(timelines, [0, *ends_s[:-1]])
    width_s = _choose_bin_width_s(spans)
    bins, durations_s = analysis.sum_durations_by_bin(spans, width_s, len(activity.categories))
    columns = _assign_columns(bins, width_s)
    fractions = np.stack([durations_s[:, entry.categories].sum(axis=1) for entry in series])
    y_positions = np.rint(1000 * (1 - fractions.cumsum(axis=0) / fractions.sum(axis=0))).astype(int)
    heights = -np.diff(y_positions, axis=0, prepend=1000)
    paths = [
        (entry, "".join(f"M{x} {y}h1v{height}h-1z" for x, y, height in rectangles if height))
        for entry, top_row, height_row in zip(series, y_positions, heights, strict=True)
        for rectangles in [zip(columns, top_row, height_row, strict=True)]
    ]
    column_count = int(columns[-1]) + 1
    ticks = _build_ticks(bins, columns, width_s, has_clock=has_clock)
    return _FractionChart(column_count, width_s, paths, ticks, column_count <= bins[-1] - bins[0])


def _choose_bin_width_s(spans: Spans) -> int:
    """Returns the finest resolution that is no finer than a window, and fits the chart."""
    times_s = np.unique([spans.start_s, np.maximum(spans.start_s, spans.end_s - 1e-3)])
    min_width_s = np.median(spans.end_s - spans.start_s)
    for width_s in _BIN_WIDTHS_S:
        columns = np.unique(_assign_columns((times_s // width_s).astype(int), width_s))
        # Isolated columns, as from a recorder with a duty cycle, must be wider to be legible.
        max_column_count = np.clip(2 * len(columns), _MAX_SPARSE_COLUMN_COUNT, _MAX_COLUMN_COUNT)
        if width_s >= min_width_s and columns[-1] < max_column_count:
            break
    return width_s


def _assign_columns(bins: np.ndarray, width_s: int) -> np.ndarray:
    """Returns the chart column of each ascending bin. A reset clock must not compress the rest."""
    steps = np.diff(bins, prepend=bins[0])
    is_collapsed = (steps > _COLLAPSED_GAP_COLUMN_COUNT) & (steps * width_s > _MAX_DRAWN_GAP_S)
    return np.where(is_collapsed, _COLLAPSED_GAP_COLUMN_COUNT, steps).cumsum()


def _build_ticks(
    bins: np.ndarray, columns: np.ndarray, width_s: int, *, has_clock: bool
) -> list[tuple[float, str]]:
    column_count = int(columns[-1]) + 1
    step_s = next(
        (
            step_s
            for step_s in _BIN_WIDTHS_S
            if step_s % width_s == 0 and step_s * (_MAX_TICK_COUNT + 0.5) >= column_count * width_s
        ),
        _BIN_WIDTHS_S[-1],
    )
    time_format = "%d %b %Y" if (bins[-1] - bins[0]) * width_s > 364 * _DAY_S else "%d %b"
    if step_s < _DAY_S:
        time_format += " %H:%M" if step_s >= 60 else " %H:%M:%S"
    ticks, next_column = [], 0
    for column in range(column_count):
        index = np.searchsorted(columns, column, side="right") - 1
        time_s = int(bins[index] + column - columns[index]) * width_s
        if time_s % step_s == 0 and column >= next_column:
            label = _format_clock(time_s, time_format) if has_clock else _format_offset(time_s)
            ticks.append((100 * column / column_count, label))
            next_column = column + step_s // width_s
    return ticks or [(0, _format_clock(int(bins[0]) * width_s, time_format))]


def _format_clock(time_s: int, time_format: str) -> str:
    return analysis.convert_to_datetime(time_s, None).strftime(time_format)


def _format_offset(time_s: float) -> str:
    minutes, seconds = divmod(int(time_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
