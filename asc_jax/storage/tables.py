"""Writes tab-separated tables, escaping text that a spreadsheet would evaluate as a formula."""

import contextlib
import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from asc_jax.storage import commit, files

CLOCK_TIME_COLUMN, OOD_SCORE_COLUMN = "clock_time", "ood_score"

# Text that already resembles an escaped formula is escaped again, so the round trip is exact.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def escape_formula(text: str) -> str:
    """Prefixes `text` with an apostrophe if a spreadsheet would evaluate it."""
    return "'" + text if _FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    """Inverts `escape_formula`. Other text is unchanged, even with a leading apostrophe."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def format_time_cell(time_s: float | None) -> str:
    """Rounds to microseconds. None is a blank cell."""
    return "" if time_s is None else str(round(float(time_s), 6))


@contextlib.contextmanager
def open_table_for_writing(path: Path) -> Iterator[TextIO]:
    """Opens a text file for an atomic write that preserves file names that are not UTF-8."""
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as stream,
    ):
        yield stream


def open_output_table(path: Path | None) -> contextlib.AbstractContextManager[TextIO]:
    """Opens a file, a pipe or a device that a user has named. None is standard output."""
    if path is None:
        return contextlib.nullcontext(sys.stdout)
    if commit.is_stream(path):
        return path.open("a", encoding="utf-8", newline="")
    return open_table_for_writing(path.resolve())  # A symbolic link is preserved.


def write_tsv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes the keys of the first row as a header, followed by the values of all `rows`."""
    with open_table_for_writing(path) as stream:
        write_row = make_row_writer(stream)
        write_row(rows[0])
        for row in rows:
            write_row(row.values())


def make_row_writer(stream: TextIO) -> Callable[[Iterable[object]], object]:
    """Returns a function that writes one row. Callers apply `escape_formula` to user text."""
    return csv.writer(stream, dialect="excel-tab", lineterminator="\n").writerow


class PredictionWriter:
    """Writes a prediction table in DCASE's format: the header immediately, then a row per call."""

    def __init__(
        self,
        stream: TextIO,
        classes: Sequence[str],
        *,
        has_times: bool,
        extra_columns: Sequence[str] = (),
    ) -> None:
        self._write_cells = make_row_writer(stream)
        self._has_times = has_times
        columns = ["filename", "scene_label", *["start_s", "end_s"] * has_times, *extra_columns]
        self._write_cells([*columns, *map(escape_formula, classes)])

    def write_row(
        self,
        filename: str,
        label: str,
        probabilities: np.ndarray,
        start_s: float | None = None,
        end_s: float | None = None,
        extra_cells: Sequence[str] = (),
    ) -> None:
        """Writes the predicted `label` with its `[classes]` `probabilities`."""
        times_s = (start_s, end_s) if self._has_times else ()
        self._write_cells(
            [
                escape_formula(filename),
                escape_formula(label),
                *map(format_time_cell, times_s),
                *extra_cells,
                *(f"{probability:.8g}" for probability in np.asarray(probabilities).tolist()),
            ]
        )
