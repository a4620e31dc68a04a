"""Writes tables of windows, and edits the labels of a table on disk."""

import contextlib
import csv
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from asc_jax.data.checks import find_label_problems
from asc_jax.data.corpus import Clip, DataOptions
from asc_jax.data.sources import tables
from asc_jax.data.sources.layouts import read_source
from asc_jax.data.sources.merging import split_list
from asc_jax.data.sources.normalisation import get_label_key, normalise_text
from asc_jax.data.sources.table_files import WORKBOOK_SUFFIXES, Table, read_rows
from asc_jax.data.sources.time_ranges import detect_decimal_mark
from asc_jax.errors import UserError
from asc_jax.index.catalogue import Window
from asc_jax.storage import commit, files
from asc_jax.storage.outcomes import SAMPLING_COLUMN
from asc_jax.storage.tables import (
    escape_formula,
    format_time_cell,
    make_row_writer,
    open_output_table,
    open_table_for_writing,
)

MAX_LABEL_LENGTH = 100
REVIEWED_COLUMN, _SUGGESTED_LABEL_COLUMN = "reviewed", "suggested_label"

_LABEL_COLUMNS = ("filename", "start_s", "end_s", "label", SAMPLING_COLUMN)
_WINDOW_COLUMNS = (*_LABEL_COLUMNS, "relevance", "tags")
_LOCK_TIMEOUT_S = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # or a lone surrogate


def _is_unlabelled_window_table(path: Path) -> bool:
    with contextlib.suppress(UserError, ValueError):
        header, *rows = (cells for _, cells in read_rows(path, "\t"))
        label_index = _WINDOW_COLUMNS.index("label")
        has_labels = any(len(row) != len(header) or row[label_index] for row in rows)
        return tuple(header) == _WINDOW_COLUMNS and not has_labels
    return False


WINDOW_TABLE = commit.FileType("table of windows without labels", _is_unlabelled_window_table, True)


def write_windows(path: str | os.PathLike[str], windows: Iterable[Window]) -> None:
    """Writes a table of clips with an empty `label` column. Once that is filled, it is a data set.

    Args:
      path: The output file. It replaces only an earlier such table that has no labels.
      windows: The result of `search_index` or `suggest_windows`.
    """
    commit.require_replaceable_path(path := files.to_local_path(path), WINDOW_TABLE, "path")
    with open_output_table(path) as stream:
        print_windows(windows, stream)


def print_windows(windows: Iterable[Window], stream: TextIO) -> None:
    write_row = make_row_writer(stream)
    write_row(_WINDOW_COLUMNS)
    for path, start_s, end_s, tags, sampling, relevance in windows:
        score = "" if relevance is None else f"{relevance:.4f}"
        tag_text = escape_formula("; ".join(tags))
        write_row([path, *map(format_time_cell, (start_s, end_s)), "", sampling, score, tag_text])


def read_labelled_clips(source: str) -> list[Clip]:
    """Returns the labelled clips of any data source. A table may have no rows."""
    sources = [source] if os.path.lexists(source) else split_list(source)
    sources = [name for name in sources if not _is_empty_table(files.to_local_path(name))]
    if not sources:
        return []
    quoted_sources = ",".join('"' + name.replace('"', '""') + '"' for name in sources)
    clips = read_source(quoted_sources, DataOptions()).get_valid_clips(require_label_column=True)
    return [clip for clip in clips if clip.label]


def _is_empty_table(path: Path) -> bool:
    return path.is_file() and not (path.stat().st_size and _has_rows(path))


def _has_rows(path: Path) -> bool:
    table, _ = tables.open_table(path, DataOptions())
    return bool(table.rows) or table.find_column(*tables.DEFAULT_COLUMNS["file"]) is None


class LabelTable:
    """A table of clips whose every edit is on disk when the method returns.

    The delimiter, title rows and other columns of an existing table are preserved. Read and edit it
    within `acquire_lock`, which loads any changes that another program has made.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if path.is_dir() or path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise UserError(f"labels is {path}, which is not a text file. Specify a .tsv or .csv.")
        self.clips: list[Clip] = []  # one per row
        self.resolve_path = functools.cache(Path.resolve)
        self._signature: tuple[int, ...] | None = None
        self._reload_table()

    @property
    def is_review(self) -> bool:
        """Whether this is a run's `review.tsv`."""
        return self._table.find_column(_SUGGESTED_LABEL_COLUMN) is not None

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        import filelock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"), _LOCK_TIMEOUT_S):
            if self._read_signature() != self._signature:
                self._reload_table()
            yield

    def get_suggested_label(self, row_index: int) -> str | None:
        return self._table.get_optional_column(_SUGGESTED_LABEL_COLUMN)[row_index] or None

    def parse_label(self, text: str) -> str:
        """Returns the spelling of an equivalent existing class, or else the normalised `text`."""
        label = normalise_text(text)
        classes = sorted({clip.label for clip in self.clips if clip.label})
        key = get_label_key(label).casefold()
        if matches := [name for name in classes if get_label_key(name).casefold() == key]:
            return label if label in matches else matches[0]
        if not 0 < len(label) <= MAX_LABEL_LENGTH or _CONTROL_CHARACTER.search(label):
            raise UserError(f"A label must have 1 to {MAX_LABEL_LENGTH} printable characters.")
        # Training would reject a table with JSON, a spreadsheet error or a list of classes.
        rows = [[f"{i}.wav", escape_formula(name)] for i, name in enumerate([*classes, label])]
        table = Table(
            "", ["filename", "label"], rows, [f"A table with the label {label!r}"] * len(rows)
        )
        listing = tables.list_clips(table, self.path.parent, DataOptions())
        listing.get_valid_clips(require_label_column=True)
        if any(problem.is_fatal for _, problem in find_label_problems(listing.clips)):
            raise UserError(
                f"With the label {label!r}, one class name is a list of other class names, which "
                "training rejects. Use a label without a separator."
            )
        return label

    def append_row(self, clip: Clip) -> None:
        table = self._add_columns(SAMPLING_COLUMN, "start_s", "end_s")
        time_cells = self._table.get_optional_column("start_s")
        time_cells = [*time_cells, *self._table.get_optional_column("end_s")]
        decimal_mark = detect_decimal_mark(time_cells) or "."
        cells = {
            "file": escape_formula(clip.name),
            "label": escape_formula(clip.label or ""),
            "start_s": str(clip.start_s).replace(".", decimal_mark),
            "end_s": str(clip.end_s).replace(".", decimal_mark),
            **dict(clip.columns),
        }
        # A blank group or fold is an error, and windows of one recording belong in one split.
        # The file cell is copied too, since without a group column it defines the group.
        path = self.resolve_path(clip.file_path)
        paths = [self.resolve_path(row_clip.file_path) for row_clip in self.clips]
        sibling_index = paths.index(path) if path in paths else None
        for role, default in (("file", cells["file"]), ("group", cells["file"]), ("fold", "train")):
            if (index := _find_column(table, role)) is not None and self.clips:
                sibling_row = None if sibling_index is None else table.rows[sibling_index]
                cells[role] = "".join(sibling_row[index : index + 1]) if sibling_row else default
        self._write_rows([*table.rows, _set_cells(table, [], cells)], [*self.clips, clip], table)

    def update_row(self, row_index: int, label: str | None, **cells: str) -> None:
        """Sets the label and other cells of a row. Absent columns are added."""
        table, clips = self._add_columns(*cells), list(self.clips)
        rows, clip = list(table.rows), clips[row_index]
        label_cell = {"label": escape_formula(label or "")}
        rows[row_index] = _set_cells(table, rows[row_index], cells | label_cell)
        columns = tuple(pair for pair in (dict(clip.columns) | cells).items() if pair[1])
        clips[row_index] = clip._replace(label=label, columns=columns)
        self._write_rows(rows, clips, table)

    def delete_row(self, row_index: int) -> None:
        rows, clips = list(self._table.rows), list(self.clips)
        del rows[row_index], clips[row_index]
        self._write_rows(rows, clips, self._table)

    def _add_columns(self, *names: str) -> Table:
        new_names = [name for name in names if self._table.find_column(name) is None]
        return self._table._replace(header=[*self._table.header, *new_names])

    def _write_rows(self, rows: list[list[str]], clips: list[Clip], table: Table) -> None:
        with open_table_for_writing(self.path) as stream:
            writer = csv.writer(stream, delimiter=table.delimiter, lineterminator="\n")
            padded_rows = (_set_cells(table, row, {}) for row in rows)
            writer.writerows([*table.title_rows, table.header, *padded_rows])
        self._table, self.clips = table._replace(rows=rows), clips
        self._signature = self._read_signature()

    def _read_signature(self) -> tuple[int, ...] | None:
        return files.get_stat_signature(self.path.stat()) if self.path.exists() else None

    def _reload_table(self) -> None:
        signature, clips = self._read_signature(), list[Clip]()
        if signature and self.path.stat().st_size:
            table, _ = tables.open_table(self.path, DataOptions())
        else:
            delimiter = "," if self.path.suffix.lower() == ".csv" else "\t"
            table = Table(self.path.name, list(_LABEL_COLUMNS), [], [], delimiter=delimiter)
        if table.rows or None in (_find_column(table, "file"), _find_column(table, "label")):
            listing = tables.list_clips(table, self.path.parent, DataOptions())
            clips = list(listing.get_valid_clips(require_label_column=True))
        _require_standard_times(table, clips)
        self._table, self.clips, self._signature = table, clips, signature


def _find_column(table: Table, role: str) -> int | None:
    return table.find_column(*tables.DEFAULT_COLUMNS.get(role, (role,)))


def _set_cells(table: Table, row: Sequence[str], cells: dict[str, str]) -> list[str]:
    """Returns a copy of `row` with a cell for every column, and with `cells` set by role."""
    new_row = [*row, *[""] * (len(table.header) - len(row))]
    for role, cell in cells.items():
        if (index := _find_column(table, role)) is not None:
            new_row[index] = cell
    return new_row


def _require_standard_times(table: Table, clips: Sequence[Clip]) -> None:
    has_times = any(clip.start_s is not None or clip.end_s is not None for clip in clips)
    if has_times and None in (table.find_column("start_s"), table.find_column("end_s")):
        raise UserError(
            f"{table.name} has time columns other than start_s and end_s, to which labels cannot "
            "be added. Rename them and convert them to seconds, or specify a new table."
        )
