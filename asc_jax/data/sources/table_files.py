"""Reads delimited text files and workbooks into tables of strings."""

import csv
import datetime
import io
import itertools
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import python_calamine as calamine

from asc_jax.data.corpus import group_by_key
from asc_jax.data.sources.normalisation import get_column_key, normalise_number
from asc_jax.errors import UserError
from asc_jax.storage.tables import unescape_formula

MAX_SIZE_MB = 256
MAX_ROW_COUNT = 2_000_000
MAX_CELL_COUNT = 50_000_000
TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_ROW_COUNT = 50
_ENCODING_REMEDY = 'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'

_Row = tuple[int, list[str]]
"""A line number, and the row's stripped cells."""

_SHEET_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


class Table(NamedTuple):
    name: str  # for messages
    header: list[str]
    rows: list[list[str]]
    origins: list[str]  # of each row: "clips.csv, line 41"
    title_rows: Sequence[list[str]] = ()  # above the header
    delimiter: str = "\t"

    def get_column(self, index: int) -> list[str]:
        return [unescape_formula(row[index]) if index < len(row) else "" for row in self.rows]

    @property
    def column_keys(self) -> list[str]:
        return [get_column_key(name) for name in self.header]

    def get_optional_column(self, *names: str) -> list[str]:
        """Returns the cells of `find_column(*names)`, or blank cells if there is no such column."""
        index = self.find_column(*names)
        return [""] * len(self.rows) if index is None else self.get_column(index)

    def hide_columns(self, indices: Collection[int]) -> Table:
        """Clears the names of these columns, so that `find_column` ignores them."""
        header = ["" if index in indices else name for index, name in enumerate(self.header)]
        return self._replace(header=header)

    def find_column(self, *names: str) -> int | None:
        """Returns the index of the first of `names` that is in the header, or None."""
        keys = self.column_keys
        for key in map(get_column_key, filter(None, names)):
            if keys.count(key) > 1:
                message = f"{self.name} has two columns named '{self.header[keys.index(key)]}'"
                raise UserError(f"{message}, and their values differ. Rename or delete one.")
            if key in keys:
                return keys.index(key)
        return None


def read_rows(path: Path, delimiter: str) -> list[_Row]:
    """Returns the non-blank rows."""
    return list(_parse_rows(read_text(path), delimiter, path.name, strict=True))


def read_table(path: Path, known_columns: Collection[str], name: str = "") -> Table:
    """Reads a text table with the header row and delimiter that match most `known_columns`."""
    text, name = read_text(path), name or path.name

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = _parse_rows(text[: 2**16], delimiter, name, strict=False)
        return _find_header(rows, known_columns)[0]

    delimiter = max(_DELIMITERS, key=score_delimiter)
    rows = list(_parse_rows(text, delimiter, name, strict=True))
    return build_table(name, rows, known_columns, "line")._replace(delimiter=delimiter)


def build_table(
    name: str, rows: list[_Row], known_columns: Collection[str], row_noun: str
) -> Table:
    """Finds the header among `rows`. `row_noun` is "line" or "row", for messages."""
    if not rows:
        raise UserError(f"{name} is empty.")
    header_index = _find_header(rows, known_columns)[1]
    *title_rows, header = (cells for _, cells in rows[: header_index + 1])
    require_table_size(name, len(rows), len(header))
    # Concatenated tables repeat the header and its byte-order mark.
    header_with_bom = ["\ufeff" + header[0], *header[1:]]
    rows = [row for row in rows[header_index:] if row[1] not in (header, header_with_bom)]
    origins = [f"{name}, {row_noun} {line_number}" for line_number, _ in rows]
    table = Table(name, header, [cells for _, cells in rows], origins, title_rows)
    return _hide_redundant_columns(table)


def _hide_redundant_columns(table: Table) -> Table:
    """Hides each column that is empty or equal to an earlier column of that name."""
    indices_by_key = group_by_key(range(len(table.header)), table.column_keys.__getitem__)
    redundant_indices: set[int] = set()
    for key, indices in indices_by_key.items():
        if key and len(indices) > 1:
            columns = {i: tuple(map(normalise_number, table.get_column(i))) for i in indices}
            index_by_cells = {cells: i for i, cells in reversed(columns.items()) if any(cells)}
            redundant_indices |= set(indices).difference(index_by_cells.values() or indices[:1])
    return table.hide_columns(redundant_indices)


def require_table_size(name: str, row_count: int, column_count: int) -> None:
    if row_count > MAX_ROW_COUNT or row_count * column_count > MAX_CELL_COUNT:
        raise UserError(
            f"{name} spans {row_count:,} rows and {column_count:,} columns, which is over the "
            f"limit of {MAX_ROW_COUNT:,} rows and {MAX_CELL_COUNT:,} cells for a table."
        )


def _require_byte_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_SIZE_MB * 2**20:
        raise UserError(f"{name} is over the limit of {MAX_SIZE_MB} MB for a table.")


def read_text(path: Path) -> str:
    try:
        _require_byte_size(path.name, path.stat().st_size)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"'{path}' cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path.name} is not UTF-8 text. {_ENCODING_REMEDY}") from error
    if "\0" in text:
        raise UserError(f"{path.name} is not UTF-8 text. {_ENCODING_REMEDY}")
    if text.count("\n") > MAX_ROW_COUNT:
        raise UserError(f"{path.name} is over the limit of {MAX_ROW_COUNT:,} lines for a table.")
    return text


def _find_header(rows: Iterable[_Row], names: Collection[str]) -> tuple[tuple[int, int], int]:
    """Returns the score and the index of the most likely header row."""
    known_keys = set(map(get_column_key, names))
    scores = []
    for line_number, cells in itertools.islice(rows, _HEADER_SEARCH_ROW_COUNT):
        match_count = len(known_keys.intersection(map(get_column_key, cells)))
        scores.append((match_count, -line_number if match_count else len(cells)))
    return (max(scores), scores.index(max(scores))) if scores else ((0, 0), 0)


def _parse_rows(text: str, delimiter: str, name: str, *, strict: bool) -> Iterator[_Row]:
    stream, line_number = io.StringIO(text), 1
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        message = f"{name}, line {line_number} cannot be read ({error}). Check its quotation marks."
        raise UserError(message) from error


def read_sheets(path: Path) -> dict[str, list[_Row]]:
    """Returns the non-blank rows of each non-empty worksheet, as strings."""
    try:
        _require_workbook_size(path)
        # For a file object, calamine detects the format from the content, not the suffix.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                sheet.name: _read_sheet_rows(path.name, workbook, sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
    except UserError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        raise UserError(
            f"{path.name} cannot be read as a workbook ({error}). "
            'Save it as .xlsx with no password, or as "CSV UTF-8".'
        ) from error
    return {name: rows for name, rows in sheets.items() if rows}


def _require_workbook_size(path: Path) -> None:
    """Calamine allocates every cell up to the last used one, and aborts if memory runs out."""
    _require_byte_size(path.name, path.stat().st_size)
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size_bytes = sum(entry.file_size for entry in archive.infolist())
        _require_byte_size(f"{path.name}, decompressed,", size_bytes)
        for entry in archive.infolist():
            with archive.open(entry) as file:
                dimension = _SHEET_DIMENSION.search(file.read(2**12))
            if dimension:
                letters = enumerate(reversed(dimension[1]))
                column_count = sum((code - 64) * 26**exponent for exponent, code in letters)
                require_table_size(path.name, int(dimension[2]), column_count)


def _read_sheet_rows(name: str, workbook: calamine.CalamineWorkbook, sheet_name: str) -> list[_Row]:
    try:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:
        sheet, merged_ranges = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False), []
    last_row, last_column = sheet.end or (0, 0)
    require_table_size(name, last_row + 1, last_column + 1)
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A vertically merged cell applies to each of its rows.
    for (top, left), (bottom, _) in merged_ranges:
        for row in grid[top + 1 : bottom + 1] if left <= last_column else ():
            row[left] = grid[top][left]
    rows = ((row_number, list(map(_format_cell, row))) for row_number, row in enumerate(grid, 1))
    return [row for row in rows if any(row[1])]


def _format_cell(value: object) -> str:
    if isinstance(value, calamine.CellError):
        return value.value
    if isinstance(value, float):
        # A spreadsheet stores 1 as 1.0, and displays 15 digits.
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes:.0f}:{seconds:09.6f}"
    return str(value).strip()
