"""Reads the clock time at which a recording starts, from its metadata or its file name.

Neither the order of day and month nor a time zone is ever inferred. A time without a stated offset
from UTC stays a naive `datetime`.
"""

import contextlib
import functools
import re
import zoneinfo
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import NamedTuple

import soundfile

from asc_jax.data.audio import headers
from asc_jax.errors import UserError

TIME_FORMAT_SOURCE = "time_format"

_FILE_NAME_SOURCE = "file name"
_MAX_CHUNK_BYTES = 2**16
_MIN_YEAR, _MAX_YEAR = 1970, 2099
# Time zones differ by multiples of 15 minutes, and names may omit the seconds.
_OFFSET_STEP_S, _MAX_OFFSET_S, _TOLERANCE_S = 900, 14 * 3600, 60

_OFFSET = re.compile(r"(?i)(?:UTC|GMT|Z)?(?:([+-])(\d\d?)(?::?([ 0-5]\d))?)?")
_WAV_SIGNATURE = re.compile(rb"(?s)(RIFF|RF64|BW64)....WAVE")
_GUANO_TIMESTAMP = re.compile(r"(?m)^\s*Timestamp\s*:\s*(\d{4}-\d\d-\d\d[T ]\d\d:\d\d[^\s\0]*)")
_AUDIOMOTH_COMMENT = re.compile(
    r"Recorded at (\d\d:\d\d:\d\d \d\d/\d\d/\d{4})(?: \((UTC[^)]*)\))?.{0,40} AudioMoth|"
    r"Recorded at (\d\d:\d\d:\d\d \d\d/\d\d/\d{4}) \((UTC[^)]*)\) during deployment"
)
_BEXT_TIME_SLICE = slice(320, 338)  # OriginationDate and OriginationTime
_BEXT_TIME = re.compile(r"(\d{4})\D(\d\d)\D(\d\d)(\d\d)\D(\d\d)\D(\d\d)")
_NAME_TIME = re.compile(
    r"""(?<!\d)
    (?: (?P<compact_date>(?:19|20)\d{6})
      | (?<!\d\d[-_.]\d\d[-_.])  # not the year of 06-05-2024
        (?P<separated_date>(?:19|20)\d\d(?P<separator>[-_.])\d\d(?P=separator)\d\d) )
    (?P<delimiter>T|[-_ $]{1,3}|\ at\ |(?=\d{6}))
    (?P<hour>\d\d)[-_.:h]?(?P<minute>\d\d)(?:[-_.:m]?(?P<second>\d\d)s?)?(?!\d)
    (?:\s?(?P<meridiem>[AP]M)(?![a-z]))?
    (?:[_ ]?(?P<offset>(?:Z|UTC|GMT)(?![a-z])(?:[+-]\d\d?(?::?\d\d)?)?|[+-]\d\d:?\d\d)(?!\d))?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_DIRECTIVE_PATTERNS = {
    **dict.fromkeys("ymdHIMS", r"\d\d"),
    "Y": r"\d{4}",
    "j": r"\d{3}",
    "b": "[a-z]{3}",
    "p": "[ap]m",
    "f": r"\d{1,6}",
    "z": r"(?:Z|[+-]\d\d:?\d\d)",
}


class StartTime(NamedTuple):
    """The clock time of a recording's first sample.

    Attributes:
      time: The time. It is naive if neither the file nor the caller states a time zone.
      source: "time_format", "GUANO", "AudioMoth", "file name" or "BWF".
      warning: A message if another source in the file disagrees.
    """

    time: datetime
    source: str
    warning: str = ""


def read_start_time(
    path: Path | str, *, time_format: str | None = None, recorder_time_zone: str | None = None
) -> StartTime | None:
    """Reads the time at which a recording starts.

    The sources, by precedence, are GUANO metadata, AudioMoth's comment, a year-first date and time
    in the file name, and the origination time of BWF, which editors often set on export.

    Args:
      path: The audio file.
      time_format: The `strptime` format of a time in `path`, such as "%d-%m-%Y_%H%M". A match takes
        precedence over all other sources.
      recorder_time_zone: The time zone of a time that states none: "UTC", "UTC+2" or a name such
        as "Europe/Helsinki".

    Returns:
      The start time, or None if the file has none.

    Raises:
      UserError: If an argument is invalid, or the time is skipped or repeated in its time zone.
    """
    path, zone = Path(path), parse_time_zone(recorder_time_zone, "recorder_time_zone")
    times = {source: time for source, time in _read_times(path) if time}
    if time_format and (time := _parse_formatted_path(path, time_format)):
        times = {TIME_FORMAT_SOURCE: time}
    times = {source: time for source, time in times.items() if _MIN_YEAR <= time.year <= _MAX_YEAR}
    if not times:
        return None
    (source, time), *alternatives = times.items()
    warning = next(
        (
            f"'{path}' starts at {time} according to its {source}, but at {other_time} according "
            f"to its {other_source}. The first is used."
            for other_source, other_time in alternatives
            if not _are_consistent(time, other_time)
        ),
        "",
    )
    if zone and not time.tzinfo:
        time = time.replace(tzinfo=zone)
        if time.utcoffset() != time.replace(fold=1).utcoffset():
            raise UserError(
                f"'{path}' starts at {time:%Y-%m-%d %H:%M}, which daylight saving time skips or "
                f"repeats in {zone}. Most recorders keep one offset: pass that as "
                "recorder_time_zone, as in UTC+2."
            )
    return StartTime(time, source, warning)


def parse_time_zone(text: str | None, parameter: str) -> tzinfo | None:
    """Parses a fixed offset or an IANA name. An error names `parameter`."""
    if text is None:
        return None
    if offset := _parse_offset(text.strip()):
        return offset
    try:
        return zoneinfo.ZoneInfo(text)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        raise UserError(
            f"{parameter} is {text!r}, which is not a time zone. Pass UTC, an offset such as "
            "UTC+2 or UTC-03:30, or a name such as Europe/Helsinki."
        ) from None


def _parse_offset(text: str) -> timezone | None:
    if not (text and (match := _OFFSET.fullmatch(text))):
        return None
    offset = timedelta(hours=int(match[2] or 0), minutes=int(match[3] or 0))
    if offset.total_seconds() > _MAX_OFFSET_S:
        return None
    return timezone(-offset if match[1] == "-" else offset)


def _read_times(path: Path) -> Iterator[tuple[str, datetime | None]]:
    """Yields each source's time, in order of precedence."""
    parsers = {
        "GUANO": _parse_guano,
        "AudioMoth": _parse_audiomoth_comment,
        _FILE_NAME_SOURCE: _parse_file_name,
        "BWF": _parse_bext,
    }
    for source, parse_time in parsers.items():
        # Decoding reports an unreadable file. A `ValueError` is an impossible date.
        with contextlib.suppress(OSError, ValueError, soundfile.SoundFileError):
            if source == _FILE_NAME_SOURCE or path.is_file():  # Reading would consume a pipe.
                yield source, parse_time(path)


def _read_wav_chunk(path: Path, chunk_id: bytes) -> str:
    with path.open("rb") as file:
        if not _WAV_SIGNATURE.match(file.read(12)):
            return ""
        layout = headers.ChunkLayout("little", data_id=chunk_id)
        if not (chunk := headers.find_chunk(file, layout, path.stat().st_size)):
            return ""
        offset, byte_count = chunk
        return headers.read_at(file, offset, min(byte_count, _MAX_CHUNK_BYTES)).decode("latin-1")


def _parse_guano(path: Path) -> datetime | None:
    match = _GUANO_TIMESTAMP.search(_read_wav_chunk(path, b"guan"))
    if not match:
        return None
    # Wildlife Acoustics recorders write one-digit offsets, such as -4:00.
    return datetime.fromisoformat(re.sub(r"([+-])(\d:\d\d)$", r"\g<1>0\2", match[1]))


def _parse_audiomoth_comment(path: Path) -> datetime | None:
    # A slice has no name, whose suffix `.raw` would make soundfile require a sample rate.
    with path.open("rb") as file, soundfile.SoundFile(headers.FileSlice(file)) as sound_file:
        match = _AUDIOMOTH_COMMENT.search(sound_file.comment)
    if not match:
        return None
    time = datetime.strptime(match[1] or match[3], "%H:%M:%S %d/%m/%Y")
    return time.replace(tzinfo=_parse_offset(match[2] or match[4] or ""))


def _parse_bext(path: Path) -> datetime | None:
    match = _BEXT_TIME.fullmatch(_read_wav_chunk(path, b"bext")[_BEXT_TIME_SLICE])
    return datetime.strptime("".join(match.groups()), "%Y%m%d%H%M%S") if match else None


def _parse_file_name(path: Path) -> datetime | None:
    if not (match := _NAME_TIME.search(path.stem)):
        return None
    digits = re.sub(r"\D", "", match["compact_date"] or match["separated_date"])
    digits += match["hour"] + match["minute"] + (match["second"] or "00")
    if meridiem := match["meridiem"]:
        time = datetime.strptime(digits + meridiem, "%Y%m%d%I%M%S%p")
    else:
        time = datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}")
    offset_text = match["offset"] or ""
    # Outside ISO 8601, -0700 may be an end time or a counter.
    if offset_text.startswith("-") and match["delimiter"].upper() != "T":
        return time
    return time.replace(tzinfo=_parse_offset(offset_text))


def _parse_formatted_path(path: Path, time_format: str) -> datetime | None:
    """Searches as many trailing components of `path` as `time_format` has."""
    text = "/".join(path.absolute().parts[-1 - time_format.count("/") :])
    for match in _compile_time_format(time_format).finditer(text):
        with contextlib.suppress(ValueError):
            return datetime.strptime(match[0], time_format)
    return None


@functools.cache
def _compile_time_format(time_format: str) -> re.Pattern[str]:
    """Returns a pattern that locates a time, since `strptime` matches only an entire string."""
    directives = re.findall("%(.?)", time_format)
    required_alternatives = ({"Y", "y"}, {"m", "b", "j"}, {"d", "j"}, {"H", "p"}, {"H", "I"})
    if len(set(directives) & _DIRECTIVE_PATTERNS.keys()) < len(directives) or any(
        names.isdisjoint(directives) for names in required_alternatives
    ):
        raise UserError(
            f"time_format is {time_format!r}. It needs a year, a month, a day and an hour, as in "
            f"%y%m%d_%H%M%S, and may use each of %{', %'.join(_DIRECTIVE_PATTERNS)} once."
        )
    pattern = re.sub("%(.)", lambda match: _DIRECTIVE_PATTERNS[match[1]], re.escape(time_format))
    return re.compile(rf"(?<!\d){pattern}(?!\d)", re.IGNORECASE)


def _are_consistent(first_time: datetime, second_time: datetime) -> bool:
    """Returns whether two times can be equal, allowing any time zone for a naive time."""
    if bool(first_time.tzinfo) == bool(second_time.tzinfo):
        return abs((first_time - second_time).total_seconds()) < _TOLERANCE_S
    difference = first_time.replace(tzinfo=None) - second_time.replace(tzinfo=None)
    difference_s = abs(difference.total_seconds()) + _TOLERANCE_S
    return difference_s < _MAX_OFFSET_S + _OFFSET_STEP_S and (
        difference_s % _OFFSET_STEP_S < 2 * _TOLERANCE_S
    )
