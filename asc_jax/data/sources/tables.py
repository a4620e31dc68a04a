"""Lists the clips in a table, and restricts training to the files in `data.train_list`."""

import contextlib
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from asc_jax.data.corpus import Clip, DataOptions, Fold, Listing, Problem, format_names
from asc_jax.data.sources import normalisation, table_files, time_ranges
from asc_jax.data.sources.file_lookup import PathResolver, has_audio_suffix
from asc_jax.data.sources.normalisation import get_column_key, get_group_key, normalise_text
from asc_jax.data.sources.split_columns import SITE_COLUMN_PATTERN, parse_fold_column
from asc_jax.data.sources.table_files import Table
from asc_jax.data.sources.time_ranges import AmbiguousTimesError, find_time_columns, parse_number
from asc_jax.errors import UserError
from asc_jax.storage import runs
from asc_jax.storage.files import to_local_path
from asc_jax.storage.tables import CLOCK_TIME_COLUMN, OOD_SCORE_COLUMN, unescape_formula

DEFAULT_COLUMNS: dict[str, tuple[str, ...]] = {
    "file": ("filename", "file", "path", "filepath", "fname", "audio", "audio_file", "clip"),
    "label": ("label", "scene_label", "class", "class_name", "category", "scene", "species"),
    "group": ("group", "group_id", "identifier"),
    "fold": ("fold", "split"),
    "device": ("device", "source_label"),
}
PREDICTIONS = "table of predictions"

_CONFIGURABLE_ROLES = ("file", "label", "group", "fold", "start", "end")
_HEADER_HINTS = ("start_s", "end_s", "Selection", "Begin Time (s)", "End Time (s)", "Begin File")
_REVIEW_COLUMNS = ("suggested_label", *runs.REVIEW_SCORE_COLUMNS, "origin", runs.REVIEW_PATH_COLUMN)
_JSON_PREFIX = re.compile(r"""(?:\[\s*)?\{\s*["']""")
_FORMULA_ERROR = re.compile(r"#(?:N/A|(?:REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?)")

_ColumnMap = Mapping[str, Sequence[str]]


class TableSchema(NamedTuple):
    """How a public data set's table, or one built from annotations, differs from a user's."""

    columns: _ColumnMap = MappingProxyType({})
    has_fold_directories: bool = False
    filter_column: str = ""  # a boolean column that selects rows
    site_column: str = ""  # an additional candidate group column


_NO_SCHEMA = TableSchema()


def read_clips(
    path: Path, options: DataOptions, schema: TableSchema = _NO_SCHEMA, root: Path | None = None
) -> Listing:
    """Lists the clips in a table file. Paths are relative to `root`, or else to the table."""
    table, problems = open_table(path, options, schema)
    return list_clips(table, root or path.parent, options, schema).prepend_problems(problems)


def open_table(
    path: Path, options: DataOptions, schema: TableSchema = _NO_SCHEMA, name: str = ""
) -> tuple[Table, list[Problem]]:
    """Reads a text table, or a workbook's sheet of clips with a warning about other sheets."""
    names = _get_column_names(options, schema)
    known_columns = [*_HEADER_HINTS, *filter(None, itertools.chain(*names.values()))]
    if path.suffix.lower() not in table_files.WORKBOOK_SUFFIXES:
        return table_files.read_table(path, known_columns, name), []
    sheets = table_files.read_sheets(path)
    if len(sheets) < 2:
        rows = next(iter(sheets.values()), [])
        return table_files.build_table(path.name, rows, known_columns, "row"), []
    tables = {
        sheet: table_files.build_table(f"{path.name}, sheet '{sheet}'", rows, known_columns, "row")
        for sheet, rows in sheets.items()
    }
    if options.sheet:
        matches = [name for name in tables if get_group_key(name) == get_group_key(options.sheet)]
    else:
        file_keys = {"begintimes", *map(get_column_key, names["file"])}
        label_keys = set(map(get_column_key, names["label"]))
        matches = [name for name in tables if file_keys & {*tables[name].column_keys}]
        matches = [name for name in matches if label_keys & {*tables[name].column_keys}] or matches
    if len(matches) != 1:
        raise UserError(
            f"{path.name} has the sheets {format_names(matches or tables, 12)}. Select the sheet "
            "of clips with --config.data.sheet=NAME, or put all clips on one sheet."
        )
    table = tables[matches[0]]
    other_sheets = format_names(
        sheet
        for sheet, rows in sheets.items()
        if sheet != matches[0] and any(has_audio_suffix(cell) for _, row in rows for cell in row)
    )
    message = f"Only {table.name} is read; audio is also named in {other_sheets}."
    return table, [Problem("unread_sheet", message)] if other_sheets and not options.sheet else []


def list_clips(
    table: Table, root: Path, options: DataOptions, schema: TableSchema = _NO_SCHEMA
) -> Listing:
    """Lists a table's clips, with the problems of its rows. Paths are relative to `root`."""
    table = _filter_rows(table, schema.filter_column)
    problems = check_row_lengths(table)
    if class_indices := find_probability_columns(table):
        # A class can have any name, such as `group`.
        table = table.hide_columns(class_indices)
        root = _find_working_directory(table, root)
    names = _get_column_names(options, schema)
    lookups = ((role, table.find_column(*names[role])) for role in DEFAULT_COLUMNS)
    indices = {role: index for role, index in lookups if index is not None}
    if "file" not in indices:
        raise UserError(_describe_missing_column(table, "file", options.file_column or "filename"))
    if not table.rows:
        raise UserError(f"{table.name} lists no clips.")
    cells = {role: table.get_column(index) for role, index in indices.items()}
    problems += _check_columns(table, indices, options) + _check_cells(table, cells)
    clips = _build_clips(table, cells, root, schema, problems)
    used_indices = {indices[role] for role in ("file", "label") if role in indices}
    if review_indices := _find_review_columns(table):
        clips = _locate_reviewed_files(clips, table, root)
        used_indices |= review_indices
    if not options.whole_files:
        try:
            columns = find_time_columns(table, options, set(indices.values()))
            clips, time_problems = time_ranges.apply_time_columns(clips, table, columns, options)
            problems += time_problems
            used_indices |= {column.position for column in (columns.start, columns.end) if column}
        except AmbiguousTimesError as error:
            message = f"{error} {time_ranges.WHOLE_FILES_REMEDY}"
            problems.append(Problem("unclear_times", message, is_fatal=True))
    clips = _attach_extra_columns(clips, table, used_indices)
    folds, description = parse_fold_column(clips, cells.get("fold", ()), problems)
    layout = PREDICTIONS if class_indices else "table of clips"
    listing = Listing(clips, layout, folds=folds, fold_description=description, problems=problems)
    listing = listing._replace(path_hint=f"Paths are relative to {root.absolute()}.")
    listing = listing._replace(fold_cells=cells.get("fold", ()))
    if review_indices:
        listing = listing._replace(review_labels=frozenset(clip.label or "" for clip in clips))
    if "group" in indices:
        return listing._replace(grouping=f"column '{table.header[indices['group']]}'")
    # A site column that defines the folds also groups the validation split.
    reserved_indices = {index for role, index in indices.items() if role != "fold"}
    return listing._replace(site_columns=_find_site_columns(table, reserved_indices, schema))


def check_row_lengths(table: Table) -> list[Problem]:
    width = len(table.header)
    remedy = "Name every column, and quote each cell that contains the delimiter."
    return [
        Problem("extra_cells", f"{origin} has more cells than the header.", True, remedy)
        for origin, row in zip(table.origins, table.rows, strict=True)
        if any(row[width:])
    ]


def _get_column_names(options: DataOptions, schema: TableSchema) -> _ColumnMap:
    names = {**DEFAULT_COLUMNS, **schema.columns}
    overrides = {role: getattr(options, f"{role}_column") for role in _CONFIGURABLE_ROLES}
    return names | {role: (name, *names.get(role, ())) for role, name in overrides.items() if name}


def _filter_rows(table: Table, column: str) -> Table:
    if (index := table.find_column(column)) is None:
        return table
    mask = [cell.lower() in ("true", "1") for cell in table.get_column(index)]
    rows, origins = itertools.compress(table.rows, mask), itertools.compress(table.origins, mask)
    return table._replace(rows=list(rows), origins=list(origins))


def find_probability_columns(table: Table) -> list[int]:
    """Returns the index of each class's column, if the table has the columns of `predict`."""
    keys = table.column_keys
    if not {"filename", "scenelabel"} <= set(keys) or not table.rows:
        return []
    time_keys = ("starts", "ends") if {"starts", "ends"} <= set(keys) else ()
    optional_keys = {*map(get_column_key, (CLOCK_TIME_COLUMN, OOD_SCORE_COLUMN))} & set(keys)
    other_keys = ("filename", "scenelabel", *time_keys, *optional_keys)
    other_indices = set(map(keys.index, other_keys))
    indices = [index for index, key in enumerate(keys) if key and index not in other_indices]
    class_keys = {keys[index] for index in indices}
    if class_keys.issuperset(map(get_column_key, set(table.get_column(keys.index("scenelabel"))))):
        return indices
    # `--unknown` and corrections add labels that are not classes.
    totals = (
        sum(parse_number(row[i].replace(",", "."), ".") for i in indices if i < len(row))
        for row in table.rows
    )
    return indices if len(indices) > 1 and all(abs(total - 1) < 0.01 for total in totals) else []


def _find_working_directory(table: Table, directory: Path) -> Path:
    """`predict` writes paths relative to its working directory, which may be above the table."""
    name, resolver = table.get_column(table.find_column("filename") or 0)[0], PathResolver()
    candidates = (directory, *directory.absolute().parents)
    for path in candidates:
        with contextlib.suppress(OSError):
            if resolver.resolve_name(path, name).is_file():
                return path
    return directory


def _find_review_columns(table: Table) -> set[int]:
    """Returns the columns that only a run's `review.tsv` has, if `table` derives from one."""
    keys, review_keys = table.column_keys, set(map(get_column_key, _REVIEW_COLUMNS))
    if get_column_key(runs.REVIEW_PATH_COLUMN) not in keys and not {"doubt", "origin"} <= set(keys):
        return set()
    return {index for index, key in enumerate(keys) if key in review_keys}


def _locate_reviewed_files(clips: list[Clip], table: Table, root: Path) -> list[Clip]:
    """Finds the files of `review.tsv`, whose names are relative to the data set of its run."""

    @functools.cache
    def read_run_paths() -> dict[str, str | None]:
        # The run also finds audio that moved with it, and that of a table without the column.
        with contextlib.suppress(UserError):
            return {clip.name: clip.path for clip in runs.list_scored_clips(runs.read_run(root))}
        return {}

    @functools.cache
    def find_file(name: str, stored_path: str, default_path: Path) -> Path:
        path = stored_path if os.path.lexists(stored_path) else read_run_paths().get(name)
        return Path(path) if path and os.path.lexists(path) else default_path

    stored_paths = table.get_optional_column(runs.REVIEW_PATH_COLUMN)
    return [
        clip._replace(path=find_file(clip.name, stored_path, clip.file_path))
        for clip, stored_path in zip(clips, stored_paths, strict=True)
    ]


def _find_site_columns(table: Table, reserved_indices: set[int], schema: TableSchema) -> _ColumnMap:
    """Returns the cells of each column whose name starts with a word such as `site`."""
    return {
        name: normalisation.canonicalise_groups(table.get_column(index))
        for index, name in enumerate(table.header)
        if index not in reserved_indices
        and (SITE_COLUMN_PATTERN.match(get_column_key(name)) or name == schema.site_column != "")
    }


def _describe_missing_column(table: Table, role: str, name: str) -> str:
    return (
        f"{table.name} has no {role} column '{name}'; its header has "
        f"{format_names(table.header, 12)}. Name the column in the header, or choose one with "
        f"--config.data.{role}_column=NAME."
    )


def _check_columns(table: Table, roles: Collection[str], options: DataOptions) -> list[Problem]:
    problems = [
        Problem("absent_column", _describe_missing_column(table, role, column), is_fatal=True)
        for role in _CONFIGURABLE_ROLES
        if (column := getattr(options, f"{role}_column"))
        and table.find_column(column) is None
        and (role != "label" or role in roles)
    ]
    if "label" not in roles:
        message = _describe_missing_column(table, "label", options.label_column or "label")
        problems.append(Problem("no_labels", message, is_fatal=True))
    return problems


def _check_cells(table: Table, cells: _ColumnMap) -> list[Problem]:
    """Detects JSON labels and spreadsheet error values."""
    for origin, label in zip(table.origins, cells.get("label", ()), strict=False):
        if _JSON_PREFIX.match(label):
            raise UserError(
                f"{origin} has JSON as its label, as Label Studio exports regions and choices. "
                "Use one row per clip, with the columns filename, start, end and label."
            )
    return [
        Problem("formula_error", f"{origin} has the spreadsheet error {cell} as its {role}.", True)
        for role, column in cells.items()
        for origin, cell in zip(table.origins, column, strict=True)
        if cell.startswith("#") and _FORMULA_ERROR.fullmatch(cell)
    ]


def _build_clips(
    table: Table, cells: _ColumnMap, root: Path, schema: TableSchema, problems: list[Problem]
) -> list[Clip]:
    blank_cells, resolver = [""] * len(table.rows), PathResolver()
    labels = normalisation.canonicalise_labels(cells.get("label", blank_cells))
    groups = normalisation.canonicalise_groups(cells.get("group", blank_cells))
    devices = normalisation.canonicalise_labels(cells.get("device", blank_cells))
    folds = cells.get("fold", blank_cells) if schema.has_fold_directories else blank_cells
    clips = []
    for origin, name, label, group, device, fold in zip(
        table.origins, cells["file"], labels, groups, devices, folds, strict=True
    ):
        path = resolver.resolve_name(root / f"fold{get_group_key(fold)}" if fold else root, name)
        clips.append(clip := Clip(name, path, label or None, group, device or None, origin=origin))
        if not name:
            problems.append(Problem("blank_file", f"{origin} has no file name.", is_fatal=True))
        if not group and "group" in cells:
            remedy = "Set a group for each clip; a unique name makes a group of one clip."
            problems.append(Problem("blank_group", f"{clip.location} has no group.", True, remedy))
    return clips


def _attach_extra_columns(clips: list[Clip], table: Table, used_indices: set[int]) -> list[Clip]:
    """Sets `Clip.columns`. Equal cells and rows share one object, since there can be millions."""
    names = list(map(normalise_text, table.hide_columns(used_indices).header))
    if not any(names):
        return clips
    extra_names = list(filter(None, names))
    intern_cell = functools.cache(lambda name, cell: (name, normalise_text(unescape_formula(cell))))
    intern_row = functools.cache(
        lambda *cells: tuple(
            intern_cell(*pair) for pair in zip(extra_names, cells, strict=False) if pair[1]
        )
    )
    return [
        clip._replace(columns=intern_row(*itertools.compress(row, names)))
        for clip, row in zip(clips, table.rows, strict=True)
    ]


def apply_train_list(listing: Listing, options: DataOptions) -> Listing:
    """Restricts each predefined fold's development set to the files in `options.train_list`."""
    if not listing.folds:
        raise UserError(
            "config.data.train_list requires predefined folds, such as a fold column of 'train' "
            "and 'test'. Otherwise, pass a table of the selected clips as the source."
        )
    origins = _read_train_list(path := to_local_path(options.train_list), options)
    names = [_normalise_path(clip.name) for clip in listing.clips]
    train_names = {names[index] for fold in listing.folds for index in fold.train.tolist()}
    if invalid_names := [name for name in origins if name not in train_names]:
        cause = f"is not in the data, whose files have names such as '{listing.clips[0].name}'."
        if (name := invalid_names[0]) in names:
            cause = "is in no fold's training set. A train list can only exclude training clips."
        if len(invalid_names) > 1:
            cause += f" In total, {len(invalid_names):,} of the listed files cannot be used."
        raise UserError(f"{origins[name]}: '{name}' {cause}")
    is_listed = np.array([name in origins for name in names])
    folds = tuple(Fold(fold.train[is_listed[fold.train]], fold.test) for fold in listing.folds)
    suffix = f"; training on the {len(origins):,} files in {path.name}"
    return listing._replace(folds=folds, fold_description=listing.fold_description + suffix)


def _read_train_list(path: Path, options: DataOptions) -> dict[str, str]:
    """Returns the origin of each listed file name."""
    if not path.is_file():
        raise UserError(f"config.data.train_list is '{path}', which is not a file.")
    table, _ = open_table(path, DataOptions(file_column=options.file_column))
    if (column := table.find_column(options.file_column, *DEFAULT_COLUMNS["file"])) is None:
        raise UserError(
            f"{table.name} needs a header with the column 'filename'; "
            f"it has {format_names(table.header, 12)}."
        )
    if not table.rows:
        raise UserError(f"{table.name} lists no clips.")
    return dict(zip(map(_normalise_path, table.get_column(column)), table.origins, strict=True))


def _normalise_path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
