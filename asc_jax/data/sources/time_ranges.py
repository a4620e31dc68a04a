"""Finds a table's start and end columns, and parses the time range of each row."""

import contextlib
import functools
import heapq
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from asc_jax.data.audio import reading
from asc_jax.data.audio.decoders import AudioError
from asc_jax.data.corpus import Clip, DataOptions, Problem, format_names
from asc_jax.data.sources.normalisation import get_column_key
from asc_jax.data.sources.table_files import Table
from asc_jax.errors import UserError

_UNIT_PATTERNS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|millisecs?|milliseconds?",
    "min": "mins?|minutes?",
    "samples": "samples?|samp",
}
_ROLE_PATTERNS = {
    "start": "start|begin|beginning|beg|onset|from|tmin|xmin|t0",
    "end": "end|ending|stop|finish|until|to|tmax|xmax|t1",
    "offset": "offset",
    "duration": "duration|dur|length|delta",
}
_PREFIXES = "t|time|event|segment|seg|call|clip|annotation|label|region|selection|window|relative"
_ROLE_GROUPS = "|".join(f"(?P<{role}>{words})" for role, words in _ROLE_PATTERNS.items())
_UNIT_GROUPS = "|".join(f"(?P<{unit}>{words})" for unit, words in _UNIT_PATTERNS.items())
_TIME_COLUMN_NAME = re.compile(
    f"(?:{_PREFIXES})?(?:{_ROLE_GROUPS})(?:t|time|timestamp|offset|at|pos|position)?"
    f"(?:in)?(?:{_UNIT_GROUPS}|h?h?m?mss)?"
)
_NON_TIME_NAME = re.compile("freq|hz|date|day|month|year|lat|lon|file$|path|depth|temp")
_UNIT_NAMES = ", ".join(_UNIT_PATTERNS)
_UNIT_PRIORITY = ("s", "ms", "", "samples", "min")
_COLUMN_REMEDY = "Set --config.data.start_column=NAME and --config.data.end_column=NAME."

WHOLE_FILES_REMEDY = "To ignore the times and use entire files, set --config.data.whole_files=True."

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 0.001, "min": 60.0}
_SIMPLE_DECIMAL = re.compile(r"\d{1,15}(\.\d{1,20})?")
_NUMBER = re.compile(r"\+?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([., '\u2019])\d{3}(?:\1\d{3})*([.,]\d+)?")
_CLOCK_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,5}):([0-5]\d)([.,]\d+)?")
_NUMBER_WITH_UNIT = re.compile(r"(.*\d)\s?(?:" + _UNIT_GROUPS + ")")
_DATETIME = re.compile(r"\d[-/.]\d\d?[-/.]\d|\d\s?[ap]\.?m|\d:\d\d\s?(?:z|utc|\+)|\d[ -][a-z]{3}")
_MAX_CELL_LENGTH = 40
_MAX_TIME_S = 1e15  # exceeds any file, and is still finite in samples
_MAX_PROBED_FILE_COUNT = 5

_ProbeFunction = Callable[[Path], reading.AudioInfo | None]


class TimeColumn(NamedTuple):
    position: int  # the column's index; a tuple cannot have a field named `index`
    unit: str  # a key of `_UNIT_PATTERNS`, or empty if the column name has no unit


_ColumnsByRole = dict[str, list[TimeColumn]]


class TimeColumns(NamedTuple):
    start: TimeColumn | None = None
    end: TimeColumn | None = None
    is_end_duration: bool = False


class AmbiguousTimesError(UserError):
    """The values of a time column may not be offsets within the audio file."""


def find_time_columns(table: Table, options: DataOptions, used_indices: set[int]) -> TimeColumns:
    """Uses `options`, then the header. Ignores `used_indices` and empty columns."""
    names = {"start": options.start_column, "end": options.end_column}
    overrides = {role: i for role in names if (i := table.find_column(names[role])) is not None}
    columns, other_names = _classify_columns(table, used_indices | set(overrides.values()))
    for role, index in overrides.items():
        columns[role] = [TimeColumn(index, _parse_column_name(table.header[index])[1])]
    # An offset is the end after an onset, and otherwise the start.
    if any("onset" in table.column_keys[column.position] for column in columns["start"]):
        columns["end"] = columns["end"] or columns["offset"]
    start = _select_column(table, columns["start"] or columns["offset"])
    end = _select_column(table, columns["end"] or (columns["duration"] if start else []))
    if not (start and end):
        if not overrides:
            _reject_ambiguous_columns(table, other_names, has_duration=bool(columns["duration"]))
            _reject_unpaired_column(table, start or end, options)
        return TimeColumns(start, end)
    if _parse_column_name(table.header[end.position])[0] == "duration":
        return TimeColumns(start, end, is_end_duration=True)
    # In a pair such as `start` and `end (ms)`, one unit applies to both.
    start_unit, end_unit = start.unit or end.unit, end.unit or start.unit
    return TimeColumns(start._replace(unit=start_unit), end._replace(unit=end_unit))


def _classify_columns(table: Table, used_indices: set[int]) -> tuple[_ColumnsByRole, list[str]]:
    """Returns the recognised time columns by role, and the names of the other columns."""
    columns: _ColumnsByRole = {role: [] for role in _ROLE_PATTERNS}
    keys, other_names = table.column_keys, []
    # "from" and "to" denote times only if both are present.
    ignored_keys = () if {"from", "to"} <= set(keys) else ("from", "to")
    for index, name in enumerate(table.header):
        if index in used_indices or keys[index] in ignored_keys:
            continue
        role, unit = _parse_column_name(name)
        if not role:
            other_names.append(name)
        elif unit == "s" or any(table.get_column(index)):
            columns[role].append(TimeColumn(index, unit))
    return columns, other_names


def _parse_column_name(name: str) -> tuple[str, str]:
    """Returns the role and the unit in a column name, each empty if absent."""
    if match := _TIME_COLUMN_NAME.fullmatch(get_column_key(name)):
        role = next(role for role in _ROLE_PATTERNS if match[role])
        return role, next((unit for unit in _UNIT_PATTERNS if match[unit]), "")
    last_word = "".join(_split_words(name)[-1:])
    match = re.fullmatch(_UNIT_GROUPS, last_word)
    return "", str(match.lastgroup) if match else ""


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _select_column(table: Table, columns: list[TimeColumn]) -> TimeColumn | None:
    """Prefers seconds. Columns in both minutes and seconds may be components of one timestamp."""
    columns = sorted(columns, key=lambda column: _UNIT_PRIORITY.index(column.unit))
    if len(columns) > 1 and (columns[0].unit == columns[1].unit or columns[-1].unit == "min"):
        names = format_names(table.header[column.position] for column in columns)
        message = f"{table.name} has several columns for one time: {names}."
        raise AmbiguousTimesError(f"{message} {_COLUMN_REMEDY}")
    return columns[0] if columns else None


def _reject_ambiguous_columns(table: Table, names: list[str], *, has_duration: bool) -> None:
    """Rejects names such as `song_start` and `song_end`, which may not be file positions."""
    names = [name for name in names if not _NON_TIME_NAME.search(get_column_key(name))]
    starts, ends = (
        [name for name in names if not words.isdisjoint(_split_words(name))]
        for words in ({"start", "begin", "onset"}, {"end", "stop", "offset", "duration"})
    )
    if starts and (ends or has_duration):
        message = f"{format_names(starts + ends)}, which may be positions in the files."
        raise AmbiguousTimesError(f"{table.name} has {message} {_COLUMN_REMEDY}")


def _reject_unpaired_column(table: Table, column: TimeColumn | None, options: DataOptions) -> None:
    name = table.header[column.position] if column else ""
    if column and get_column_key(name) not in ("starts", "ends") and not options.time_unit:
        raise AmbiguousTimesError(
            f"{table.name} has the column '{name}', but no matching start or end column. If "
            "each clip extends to the start or end of its file, set --config.data.time_unit=s."
        )


def detect_decimal_mark(cells: Iterable[str]) -> str:
    """Returns the decimal mark of the unambiguous `cells`, or "". It disambiguates `1,234`."""
    decimal_marks = {
        match[1]
        for cell in cells
        if (match := re.fullmatch(r"\d+([.,])\d+", cell)) and not _GROUPED_NUMBER.fullmatch(cell)
    }
    return decimal_marks.pop() if len(decimal_marks) == 1 else ""


def parse_number(text: str, decimal_mark: str) -> float:
    """Returns a non-negative number, or NaN: also for `1,234`, unless `decimal_mark` is ","."""
    if (match := _SIMPLE_DECIMAL.fullmatch(text)) and (decimal_mark != "," or not match[1]):
        return float(text)
    text = unicodedata.normalize("NFKC", text).lower()
    if grouped_match := _GROUPED_NUMBER.fullmatch(text):
        separator, fraction = grouped_match.groups()
        if separator in ".," and not fraction and text.count(separator) == 1:
            return float(text.replace(",", ".")) if separator == (decimal_mark or ".") else math.nan
        if not fraction or fraction[0] != separator:
            text = text.replace(separator, "")
    text = text.replace(",", ".")
    return float(text) if len(text) <= _MAX_CELL_LENGTH and _NUMBER.fullmatch(text) else math.nan


def apply_time_columns(
    clips: list[Clip], table: Table, columns: TimeColumns, options: DataOptions
) -> tuple[list[Clip], list[Problem]]:
    """Returns the clips with time ranges, and row problems. May raise `AmbiguousTimesError`."""
    if options.time_unit not in ("", *_UNIT_PATTERNS):
        raise UserError(f"data.time_unit is '{options.time_unit}'; use one of {_UNIT_NAMES}.")
    if not any(pair := (columns.start, columns.end)):
        return clips, []
    names = [table.header[column.position] if column else "blank" for column in pair]
    units = [(column.unit if column else "") or options.time_unit or "s" for column in pair]
    blank_cells = [""] * len(clips)
    starts, ends = (table.get_column(column.position) if column else blank_cells for column in pair)
    decimal_mark = detect_decimal_mark({*starts, *ends})
    probe_file = functools.cache(_probe_readable_audio)
    if not options.time_unit:
        _require_elapsed_times(clips, names[0], starts + ([] if columns.is_end_duration else ends))
    segments, problems = [], []
    for clip, *texts in zip(clips, starts, ends, strict=True):
        start_s, end_s = (
            _parse_seconds(text, unit, decimal_mark, clip.file_path, probe_file) if text else None
            for text, unit in zip(texts, units, strict=True)
        )
        if columns.is_end_duration and end_s is not None:
            end_s = round((start_s or 0) + end_s, 9)
        if (start_s or 0) < _MAX_TIME_S and (end_s is None or (start_s or 0) < end_s < _MAX_TIME_S):
            segments.append(clip._replace(start_s=start_s, end_s=end_s))
            continue
        cells = " and ".join(f"{names[i]} '{texts[i]}'" for i in range(2) if pair[i])
        remedy = "Use non-negative times such as 12.5 or 1:02.5, with the start before the end."
        message = f"{clip.location} has {cells}."
        problems.append(Problem("bad_times", message, True, f"{remedy} {WHOLE_FILES_REMEDY}"))
        segments.append(clip)
    if not options.time_unit:
        _require_times_within_files(segments, probe_file)
    return segments, problems


def _parse_seconds(
    text: str, unit: str, decimal_mark: str, path: Path, probe_file: _ProbeFunction
) -> float:
    if len(text) > _MAX_CELL_LENGTH:
        return math.nan
    if clock_match := _CLOCK_TIME.fullmatch(text):
        hours, minutes, seconds, fraction = clock_match.groups("0")
        integer_s = 3600 * int(hours) + 60 * int(minutes) + int(seconds)
        return round(integer_s + float(fraction.replace(",", ".")), 9)
    if text[-1].isalpha() and (match := _NUMBER_WITH_UNIT.fullmatch(text.lower())):
        text, unit = match[1], str(match.lastgroup)
    if unit == "samples":
        audio_info = probe_file(path)  # an unreadable file is reported when the files are checked
        return parse_number(text, decimal_mark) / (audio_info.rate_hz if audio_info else 1)
    value = parse_number(text, decimal_mark)
    return value if unit == "s" else round(value * _SECONDS_PER_UNIT[unit], 9)


def _require_elapsed_times(clips: list[Clip], name: str, cells: list[str]) -> None:
    """Rejects dates, and times such as `6:30` if all of them could be times of day."""
    ambiguous_time = ""
    for clip, text in zip(itertools.cycle(clips), cells):
        if _SIMPLE_DECIMAL.fullmatch(text):
            continue
        if clock_match := _CLOCK_TIME.fullmatch(text):
            hours, minutes, _, fraction = clock_match.groups()
            if int(hours or minutes) > 24 or (fraction and not hours):
                return
            if int(hours or minutes):
                ambiguous_time = ambiguous_time or f"{clip.location} has the time '{text}'"
        elif _DATETIME.search(text.lower()) and not _NUMBER_WITH_UNIT.fullmatch(text.lower()):
            raise AmbiguousTimesError(
                f"{clip.location} has the time '{text}', which is a date or a time "
                f"of day. The column '{name}' must hold seconds from the start of the file."
            )
    if ambiguous_time:
        raise AmbiguousTimesError(
            f"{ambiguous_time}, which may be a time of day. If it is [hours:]minutes:seconds from "
            "the start of the file, set --config.data.time_unit=s."
        )


def _require_times_within_files(clips: Sequence[Clip], probe_file: _ProbeFunction) -> None:
    """Rejects times that suggest another unit, or positions in a source recording."""
    last_clips = {clip.name: clip for clip in sorted(filter(_get_end_s, clips), key=_get_end_s)}
    clips = heapq.nlargest(_MAX_PROBED_FILE_COUNT, last_clips.values(), key=_get_end_s)
    probes = [(clip, audio) for clip in clips if (audio := probe_file(clip.file_path))]
    is_valid = [audio.contains_segment(clip.start_s, clip.end_s) for clip, audio in probes]
    for (clip, audio), is_inside in zip(probes, is_valid, strict=True):
        duration_s = (clip.end_s or 0) - (clip.start_s or 0)
        has_file_duration = math.isclose(duration_s, audio.duration_s, rel_tol=0.01)
        if not is_inside and (has_file_duration or not any(is_valid)):
            raise AmbiguousTimesError(
                f"{clip.location} is {audio.duration_s:g} s long, but its times reach "
                f"{_get_end_s(clip):g} s. They may refer to its source recording. If they refer "
                f"to this file, set --config.data.time_unit to one of {_UNIT_NAMES}."
            )


def _get_end_s(clip: Clip) -> float:
    return clip.end_s or clip.start_s or 0.0


def _probe_readable_audio(path: Path) -> reading.AudioInfo | None:
    with contextlib.suppress(AudioError):
        return reading.probe_audio(path)
    return None
