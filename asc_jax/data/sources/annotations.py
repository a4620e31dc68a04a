"""Lists the regions in Audacity label files, Raven selection tables and detector outputs."""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from asc_jax.data.corpus import Clip, DataOptions, Listing, Problem, format_names
from asc_jax.data.sources import file_lookup, normalisation, split_columns, tables, time_ranges
from asc_jax.data.sources.file_lookup import format_paths, has_audio_suffix, read_head, to_printable
from asc_jax.data.sources.normalisation import get_column_key, get_label_key, normalise_number
from asc_jax.data.sources.split_columns import DIRECTORY_COLUMN, SITE_COLUMN_PATTERN
from asc_jax.data.sources.table_files import TABLE_SUFFIXES, Table, read_text, require_table_size
from asc_jax.data.sources.tables import DEFAULT_COLUMNS, check_row_lengths, find_probability_columns
from asc_jax.data.sources.time_ranges import find_time_columns, parse_number
from asc_jax.errors import UserError
from asc_jax.storage.tables import escape_formula, unescape_formula

AUDACITY, RAVEN, DETECTIONS = "Audacity labels", "Raven selections", "tables of detections"

# These patterns are permissive, so that a corrupt label file is rejected rather than ignored.
_TIME = rb'"?-?\d[\d.,:eE+-]{0,40}"?'
_TIME_PAIR = re.compile(rb"(?m)^\W{0,4}%b[ \t;,|]+%b(?:[ \t;,|]|\r?$)" % (_TIME, _TIME))
_TAB_SEPARATED_TIME_PAIR = re.compile(rb"\W{0,9}%b *\t *%b *(?:[\t\r\n]|$)" % (_TIME, _TIME))
_ANNOTATION_NAME_SUFFIX = re.compile(
    r"\.(?:table\.\d+|birdnet|band\.limited)\b.*"
    r"|(?:[._ -](?:labels?|annotations?|segments|selections?|audacity|raven|hawkears|scores))+$"
)
_LAST_SUFFIX = re.compile(r"\.[^\W\d][^.]*$")
_HEAD_BYTES = 2**11

LABEL_COLUMNS: tuple[str, ...] = (
    *DEFAULT_COLUMNS["label"],
    *("annotation", "common name", "species code", "call type", "tags", "tag", "top1match"),
)
_SCORE_SUFFIX = re.compile(r"[\t;] ?-?\d+[.,]\d+(?:e-\d+)?$")


def detect_annotation_format(path: Path, has_recording: bool = False) -> str:
    """Returns `AUDACITY`, `RAVEN` or "", from the first bytes of a file."""
    if path.suffix.lower() not in (".txt", *TABLE_SUFFIXES):
        return ""
    head, letters = read_head(path, _HEAD_BYTES).replace(b"\0", b""), read_alphanumeric_head(path)
    if b"begintimes" in letters and re.search(b"selection|beginfile|beginpath", letters):
        return RAVEN
    has_times = _TAB_SEPARATED_TIME_PAIR.match(head) or (has_recording and _TIME_PAIR.search(head))
    return AUDACITY if has_times and path.suffix.lower() == ".txt" else ""


def read_alphanumeric_head(path: Path) -> bytes:
    """Returns the lowercase ASCII letters and digits among the first bytes of a file."""
    return re.sub(rb"[\W_]", b"", read_head(path, _HEAD_BYTES).lower())


class RecordingIndex:
    """Maps annotation files to the recordings under a directory."""

    def __init__(self, root: Path, names: Sequence[str] | None = None) -> None:
        self.root, self._names, self._resolver = root, names, file_lookup.PathResolver()

    @functools.cached_property
    def _paths_by_key(self) -> dict[tuple[str | None, str], list[str]]:
        """Paths keyed by directory (None for any) and by file name or stem ("" for any)."""
        paths_by_key: dict[tuple[str | None, str], list[str]] = {}
        names = file_lookup.list_files(self.root) if self._names is None else self._names
        for name in filter(has_audio_suffix, names):
            path = PurePosixPath(name)
            for directory in (str(path.parent), None):
                for key in (_normalise_filename(path.name), _normalise_filename(path.stem), ""):
                    paths_by_key.setdefault((directory, key), []).append(name)
        return paths_by_key

    def find_by_name(self, annotation: str) -> list[str]:
        """Returns the recordings named like `annotation`, preferring those in its directory."""
        path = PurePosixPath(annotation)
        stem = _normalise_filename(path.stem)
        stems = filter(None, (stem, _ANNOTATION_NAME_SUFFIX.sub("", stem)))
        keys = itertools.product((str(path.parent), None), stems)
        return next(filter(None, map(self._paths_by_key.get, keys)), [])

    def find_by_prefix(self, annotation: str) -> list[str]:
        """Returns the recordings named like `annotation` without its suffixes: `STEM.anna.txt`."""
        path = PurePosixPath(annotation)
        while not (matches := self.find_by_name(str(path))):
            if not (stem := _LAST_SUFFIX.sub("", path.stem)) or stem == path.stem:
                break
            path = path.with_stem(stem)
        return matches

    def find_in_directory(self, annotation: str) -> list[str]:
        return self._paths_by_key.get((str(PurePosixPath(annotation).parent), ""), [])

    def resolve_path(self, annotation: str, audio_path: str) -> list[str]:
        """Resolves `audio_path`, possibly from another machine, by its longest existing suffix."""
        directory, root = PurePosixPath(annotation).parent, self.root.absolute()
        path = PurePosixPath(audio_path.replace("\\", "/"))
        for start in range(max(0, len(path.parts) - 20), len(path.parts)):
            name = str(directory.joinpath(*path.parts[start:]))
            candidate = self._resolver.resolve_name(self.root, name)
            with contextlib.suppress(OSError):
                if candidate.is_file():
                    if candidate.absolute().is_relative_to(root):
                        candidate = candidate.absolute().relative_to(root)
                    return [candidate.as_posix()]
        key = None, _normalise_filename(path.name)
        return self._paths_by_key.get(key, []) if path.name else []


def find_annotations(recordings: RecordingIndex, names: Sequence[str]) -> dict[str, str]:
    """Returns the format of each annotation file among `names`."""
    formats = {
        name: detect_annotation_format(recordings.root / name, bool(recordings.find_by_name(name)))
        for name in names
        if name.lower().endswith((".txt", *TABLE_SUFFIXES))
    }
    return {name: file_format for name, file_format in formats.items() if file_format}


def read_annotations(
    recordings: RecordingIndex, formats: Mapping[str, str], options: DataOptions
) -> Listing:
    """Lists the regions of the annotation files in `formats` as one table of clips."""
    problems: list[Problem] = []
    regions: list[Region] = []
    file_counts = Counter(PurePosixPath(name).parent for name in formats)
    for name, file_format in formats.items():
        path, title = recordings.root / name, to_printable(name)
        if file_format == AUDACITY:
            rows = read_audacity(path, title)
        else:
            table, table_problems = tables.open_table(path, options, name=title)
            problems += table_problems + check_row_lengths(table)
            read_regions = _read_detections if file_format == DETECTIONS else _read_raven
            rows = read_regions(table, options, problems)
        is_only_file = file_counts[PurePosixPath(name).parent] == 1
        paths = {
            audio_path: _resolve_recording(recordings, name, audio_path, is_only_file)
            for audio_path in {region.audio_path for region in rows}
        }
        if len(set(paths.values())) < len(paths):
            raise UserError(
                f"{title} names recordings that differ only in their directories, which do not "
                f"exist: {format_names(sorted(paths))}. Move them to the table's directory."
            )
        regions += [region._replace(audio_path=paths[region.audio_path]) for region in rows]
    remedy = "A clip requires a duration: extend each point label to a region."
    points = [region for region in regions if region.start_s == region.end_s]
    for point in points:
        message = f"{point.origin} marks a point, and is skipped."
        problems.append(Problem("point_label", message, remedy=remedy))
    title = to_printable(next(iter(formats))) if len(formats) == 1 else f"'{recordings.root}'"
    if points and len(points) == len(regions):
        raise UserError(f"{title} marks only points. {remedy}")
    regions = [region for region in regions if region.start_s != region.end_s]
    table = _tabulate_regions(title, regions, options)
    options = options._replace(file_column="", start_column="", end_column="", time_unit="s")
    schema = tables.TableSchema(site_column=DIRECTORY_COLUMN)
    listing = tables.list_clips(table, recordings.root, options, schema).prepend_problems(problems)
    hint = "A recording must be named like its annotation file, or as in Raven's 'Begin File'."
    return listing._replace(
        clips=[clip._replace(name=to_printable(clip.name)) for clip in listing.clips],
        layout=" and ".join(sorted(set(formats.values()))),
        path_hint=f"{listing.path_hint} {hint}",
    )


def _resolve_recording(
    recordings: RecordingIndex, annotation: str, audio_path: str, is_only_file: bool
) -> str:
    """Returns the recording's path or, if there is none, a name to report as missing."""
    if audio_path:
        matches = recordings.resolve_path(annotation, audio_path)
    elif not (matches := recordings.find_by_prefix(annotation)) and is_only_file:
        siblings = recordings.find_in_directory(annotation)
        matches = siblings if len(siblings) == 1 else []
    if len(matches) > 1:
        raise UserError(
            f"{to_printable(annotation)} matches several recordings: {format_paths(matches)}. "
            "Move it to its recording's directory, where the recording's name must be unique."
        )
    path = PurePosixPath(annotation)
    stem = _ANNOTATION_NAME_SUFFIX.sub("", path.stem)
    default_path = f"{path.parent / stem}{'' if has_audio_suffix(stem) else '.wav'}"
    return matches[0] if matches else audio_path or default_path


def _tabulate_regions(title: str, regions: list[Region], options: DataOptions) -> Table:
    columns: dict[str, list[str]] = {
        "filename": [escape_formula(region.audio_path) for region in regions],
        "start_s": [f"{region.start_s:.9f}" for region in regions],
        "end_s": ["" if region.end_s is None else f"{region.end_s:.9f}" for region in regions],
    }
    if any(region.label is not None for region in regions):
        labels = [escape_formula(region.label or "") for region in regions]
        columns[options.label_column or "label"] = labels
    reserved_keys = set(map(get_column_key, columns))
    column_names = {name for region in regions for name in region.columns}
    require_table_size(title, len(regions), len(column_names))
    name_by_key: dict[str, str] = {}
    extra_columns = {}  # all spellings of a name share one list
    for name in sorted(column_names):
        first_name = name_by_key.setdefault(key := get_column_key(name), name)
        if key not in reserved_keys:
            extra_columns[name] = columns.setdefault(first_name, [""] * len(regions))
    for index, region in enumerate(regions):
        for name in region.columns.keys() & extra_columns.keys():
            extra_columns[name][index] = region.columns[name]
    directories = [PurePosixPath(region.audio_path).parent.parts for region in regions]
    top_directories = [parts[0].casefold() if parts else "" for parts in directories]
    if split_columns.parse_split_names(top_directories) and "split" not in name_by_key:
        columns["split"], directories = top_directories, [parts[1:] for parts in directories]
    if DIRECTORY_COLUMN not in name_by_key and (sites := _find_site_directories(directories)):
        columns[DIRECTORY_COLUMN] = sites
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(title, list(columns), rows, [region.origin for region in regions])


def _find_site_directories(directories: list[tuple[str, ...]]) -> list[str]:
    """Returns each file's directory at the highest level where the directories differ."""
    for level in range(max(map(len, directories), default=0)):
        names = [to_printable("".join(parts[level : level + 1])) for parts in directories]
        if len(set(names)) > 1:
            return names
    return []


def _normalise_filename(name: str) -> str:
    return normalisation.normalise_text(name).casefold()


class Region(NamedTuple):
    origin: str
    audio_path: str  # as listed; empty if the annotation file's name identifies the recording
    start_s: float
    end_s: float | None
    label: str | None  # None if the table has no label column
    columns: dict[str, str]


def read_audacity(path: Path, name: str) -> list[Region]:
    """Parses lines of start, end and label. Quotation marks in a label are literal."""
    rows = []
    for line_number, text in enumerate(read_text(path).split("\n"), 1):
        text = split_score(text.strip().removeprefix("\ufeff"))[0]
        cells = [cell.strip() for cell in text.split("\t")]
        if cells[0].startswith('"'):  # saved again by a spreadsheet
            cells = [cell[1:-1].replace('""', '"') if cell[:1] == '"' else cell for cell in cells]
        # A line that starts with a backslash holds the frequencies of the label above it.
        if any(cells) and not cells[0].startswith("\\"):
            rows.append((f"{name}, line {line_number}", [*cells, "", ""][: max(3, len(cells))]))
    decimal_mark = time_ranges.detect_decimal_mark(cell for _, cells in rows for cell in cells[:2])
    regions = []
    for origin, (start, end, label, *extra_cells) in rows:
        start_s, end_s = parse_number(start, decimal_mark), parse_number(end, decimal_mark)
        if not start_s <= end_s < math.inf or extra_cells:
            raise UserError(
                f"{origin} should be a start, a later end and a label, separated by tabs and with "
                f"times in seconds, as Audacity exports labels. It starts with '{start[:40]}'. To "
                "ignore the label files in a directory, set --config.data.whole_files=True."
            )
        regions.append(Region(origin, "", start_s, end_s, unescape_formula(label), {}))
    return regions


def split_score(line: str) -> tuple[str, str]:
    """Splits off a detector's score: BirdNET's fourth column, or HawkEars' `;` suffix."""
    match = _SCORE_SUFFIX.search(line)
    if match and line.count("\t", 0, match.start()) == 2:
        return line[: match.start()], match[0][1:]
    return line, ""


def find_label_column(table: Table, options: DataOptions) -> int | None:
    """Returns the first label column with any value. Raven adds an empty `Annotation` column."""
    first_index = None
    for name in [options.label_column] if options.label_column else LABEL_COLUMNS:
        if (index := table.find_column(name)) is not None:
            if any(table.get_column(index)):
                return index
            first_index = index if first_index is None else first_index
    return first_index


def _get_labels(table: Table, label_index: int | None) -> Sequence[str | None]:
    return [None] * len(table.rows) if label_index is None else table.get_column(label_index)


def _read_detections(table: Table, options: DataOptions, problems: list[Problem]) -> list[Region]:
    """Reads a detector's table, whose file column and time columns are optional."""
    table = table.hide_columns(find_probability_columns(table))
    names = table.get_optional_column(options.file_column, *DEFAULT_COLUMNS["file"], "IN FILE")
    labels = _get_labels(table, find_label_column(table, options))
    clips = [Clip(name, Path(name), origin=table.origins[i]) for i, name in enumerate(names)]
    columns = find_time_columns(table, options, set())
    options = options._replace(time_unit=options.time_unit or "s")
    clips, time_problems = time_ranges.apply_time_columns(clips, table, columns, options)
    problems += time_problems
    return [
        Region(clip.origin, clip.name, clip.start_s or 0.0, clip.end_s, label, {})
        for clip, label in zip(clips, labels, strict=True)
    ]


def is_raven_table(table: Table) -> bool:
    keys = set(table.column_keys)
    raven_keys = {"selection", "beginfile", "beginpath", "fileoffsets"}
    return {"begintimes", "endtimes"} <= keys and bool(raven_keys & keys)


def _read_raven(table: Table, options: DataOptions, problems: list[Problem]) -> list[Region]:
    """Returns one region per selection, which Raven lists once per view and channel."""
    if not is_raven_table(table):
        raise UserError(
            f"{table.name} requires the columns 'Begin Time (s)' and 'End Time (s)' of a "
            f"Raven selection table; its header has {format_names(table.header, 12)}."
        )
    selections: dict[object, dict[str, Region]] = {}
    selection_ids = list(map(normalise_number, table.get_optional_column("Selection")))
    for index, region in enumerate(_parse_raven_rows(table, options, problems)):
        variants = selections.setdefault((selection_ids[index] or index, *region[1:4]), {})
        variants.setdefault(get_label_key(region.label or ""), region)
    # Raven's column is the first of that name. Clips do not depend on it, so duplicates may differ.
    keys = table.column_keys
    channels = table.get_column(keys.index("channel")) if "channel" in keys else []
    if set(map(normalise_number, channels)) - {"", "1"}:
        message = f"{table.name} has selections on channels above 1; clips include all channels."
        problems.append(Problem("channels", message))
    groups = (variants.values() for variants in selections.values())
    return [region for group in groups for region in group if region.label or len(group) < 2]


def _parse_raven_rows(
    table: Table, options: DataOptions, problems: list[Problem]
) -> Iterator[Region]:
    file_columns = options.file_column, "Begin Path", "Begin File", *DEFAULT_COLUMNS["file"]
    paths = table.get_optional_column(*file_columns)
    labels = _get_labels(table, label_index := find_label_column(table, options))
    # With several files open, Raven's times accumulate across files.
    offset_columns = options.start_column, "File Offset (s)"
    if table.find_column(*offset_columns) is None and len(set(paths)) > 1:
        raise UserError(
            f"{table.name} covers several files, but has no 'File Offset (s)', so its times may "
            "accumulate across files. Add that measurement in Raven. If each time is relative to "
            "the start of its file, set --config.data.start_column='Begin Time (s)'."
        )
    begin_cells, end_cells = map(table.get_optional_column, ("Begin Time (s)", "End Time (s)"))
    offset_cells = table.get_optional_column(*offset_columns, "Begin Time (s)")
    end_paths = table.get_optional_column("End File", "End Path")
    decimal_mark = time_ranges.detect_decimal_mark({*begin_cells, *end_cells, *offset_cells})
    consumed_keys = {"begintimes", "endtimes", "fileoffsets", "beginpath", "beginfile", "view"}
    extra_columns = [
        (index, name)
        for index, name in enumerate(table.header)
        if name and index != label_index and get_column_key(name) not in consumed_keys
    ]
    # These columns are merged by name with those of other tables, which would hide a duplicate.
    table.find_column(options.group_column, *DEFAULT_COLUMNS["group"])
    table.find_column(options.fold_column, *DEFAULT_COLUMNS["fold"])
    table.find_column(*DEFAULT_COLUMNS["device"])
    for name in filter(SITE_COLUMN_PATTERN.fullmatch, table.column_keys):
        table.find_column(name)
    for i, (origin, row) in enumerate(zip(table.origins, table.rows, strict=True)):
        texts = begin_cells[i], end_cells[i], offset_cells[i]
        begin_s, end_s, start_s = (parse_number(text, decimal_mark) for text in texts)
        if not (begin_s <= end_s < math.inf and start_s < math.inf):
            raise UserError(
                f"{origin} has the begin time '{texts[0]}', end time '{texts[1]}' and file offset "
                f"'{texts[2]}'. Use seconds, such as 12.5, with the begin time before the end."
            )
        stop_s: float | None = round(start_s + end_s - begin_s, 9)
        if len({PureWindowsPath(path).name for path in (paths[i], end_paths[i]) if path}) > 1:
            message = f"{origin} continues into the next file; only the first file's part is used."
            problems.append(Problem("crosses_files", message))
            stop_s = None
        columns = {name: row[index] for index, name in extra_columns if index < len(row)}
        yield Region(origin, paths[i], round(start_s, 9), stop_s, labels[i], columns)
