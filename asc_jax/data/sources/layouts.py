"""Detects the layout of a data source, and dispatches to its reader."""

import difflib
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from asc_jax.data.corpus import Clip, DataOptions, Listing, Problem, format_names
from asc_jax.data.sources import annotations, class_directories, dcase, file_lookup, predictions
from asc_jax.data.sources.annotations import DETECTIONS
from asc_jax.data.sources.file_lookup import format_paths, has_audio_suffix
from asc_jax.data.sources.merging import merge_listings, split_list
from asc_jax.data.sources.public_datasets import CATALOGUE, download_dataset
from asc_jax.data.sources.synthetic import DATASET_SPECS, list_scenes
from asc_jax.data.sources.table_files import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from asc_jax.data.sources.tables import PREDICTIONS, TableSchema, list_clips, open_table, read_clips
from asc_jax.errors import UserError
from asc_jax.storage.files import to_local_path

_TABLE_SUFFIXES = TABLE_SUFFIXES + WORKBOOK_SUFFIXES
_ESC50_COLUMNS = {"label": ("category",), "group": ("src_file",)}
_URBANSOUND8K_COLUMNS = {"file": ("slice_file_name",), "label": ("class",), "group": ("fsID",)}


def read_source(source: str, options: DataOptions, *, allow_predictions: bool = True) -> Listing:
    """Lists the clips of one source, or of several that are separated by commas."""
    # With `allow_predictions`, a directory with no other labels takes them from a program's output.
    sources = [source] if os.path.lexists(to_local_path(source)) else split_list(source)
    listings = {
        name: _read_single_source(name, options, allow_predictions) for name in sources or [source]
    }
    if len(listings) == 1:
        return next(iter(listings.values()))
    if names := [name for name in listings if name in DATASET_SPECS]:
        raise UserError(f"'{names[0]}' is synthetic, and cannot be merged. Pass it alone.")
    return merge_listings(listings, infer_from_names=options.find_cuts)


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in _TABLE_SUFFIXES and path.is_file()


def read_clip_table(path: Path) -> Sequence[Clip]:
    """Returns the clips of a table whose labels are optional."""
    return _read_file(path, DataOptions()).get_valid_clips(require_label_column=False)


def _read_single_source(source: str, options: DataOptions, allow_predictions: bool) -> Listing:
    """A path takes precedence over a public data set's name."""
    if source in DATASET_SPECS:
        return list_scenes(source, options.split_seed)
    path = file_lookup.PathResolver().resolve_path(to_local_path(source))
    if source and path.is_dir():
        root = file_lookup.find_dataset_root(path, annotations.detect_annotation_format)
        read_listing = functools.partial(_read_directory, root, options, allow_predictions)
        return file_lookup.report_skipped_audio(path, read_listing)
    if path.is_file():
        return _read_file(path, options)
    if source == "esc10":
        return _read_esc(download_dataset(source) / "meta/esc50.csv", options, "esc10")
    if source in CATALOGUE:
        return _read_directory(download_dataset(source), options, allow_predictions)
    names = [*DATASET_SPECS, *CATALOGUE]
    matches = difflib.get_close_matches(source.casefold(), names, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"The data sets are {', '.join(names)}."
    raise UserError(f"'{source}' does not exist, and is not the name of a data set. {hint}")


def _read_file(path: Path, options: DataOptions) -> Listing:
    if has_audio_suffix(path.name):
        raise UserError(f"'{path}' is one audio file; pass a directory or a table of clips.")
    if path.name.endswith((".zip", ".tar", ".gz", ".tgz", ".7z")):
        raise UserError(f"'{path}' is an archive; extract it and pass the directory.")
    if path.suffix.lower() in (".json", ".jsonl"):
        raise UserError(
            f"'{path}' is JSON, as Label Studio exports; pass a table with one row per clip, and "
            "the columns filename, start, end and label."
        )
    if dcase.is_meta_file(path):
        return dcase.read_dcase(path.parent, options)
    if path.name == "esc50.csv":
        return _read_esc(path, options)
    if path.name == "UrbanSound8K.csv":
        schema = TableSchema(_URBANSOUND8K_COLUMNS, has_fold_directories=True)
        # Its times refer to the source recordings, not to the listed files.
        options = options._replace(whole_files=True)
        listing = read_clips(path, options, schema, _find_audio_directory(path))
        return listing._replace(layout="UrbanSound8K")
    recordings = annotations.RecordingIndex(path.parent)
    if annotations.detect_annotation_format(path) == annotations.AUDACITY:
        return annotations.read_annotations(recordings, {path.name: annotations.AUDACITY}, options)
    table, problems = open_table(path, options)
    if annotations.is_raven_table(table):
        return annotations.read_annotations(recordings, {path.name: annotations.RAVEN}, options)
    return list_clips(table, path.parent, options).prepend_problems(problems)


def _read_esc(table_path: Path, options: DataOptions, filter_column: str = "") -> Listing:
    schema = TableSchema(_ESC50_COLUMNS, filter_column=filter_column)
    listing = read_clips(table_path, options, schema, _find_audio_directory(table_path))
    return listing._replace(layout="ESC-10" if filter_column else "ESC-50")


def _find_audio_directory(table_path: Path) -> Path:
    """Returns a public data set's audio directory. Some mirrors put the table at the root."""
    directory = table_path.absolute().parent
    if directory.name in ("meta", "metadata"):
        return directory.parent / "audio"
    return directory / "audio" if (directory / "audio").is_dir() else directory


def _read_directory(root: Path, options: DataOptions, allow_predictions: bool) -> Listing:
    for name in ("meta/esc50.csv", "metadata/UrbanSound8K.csv", "esc50.csv", "UrbanSound8K.csv"):
        if (root / name).is_file():
            return _read_file(root / name, options)
    if (root / dcase.SETUP_DIRECTORY).is_dir():
        return dcase.read_dcase(root, options)
    names = file_lookup.list_files(root)
    prefers_directories = options.label_source == "directories"
    if prefers_directories and (listing := class_directories.find_class_listing(root, names)):
        return listing
    return _DirectoryReader(root, names, options).read_listing(allow_predictions)


class _DirectoryReader:
    """Takes labels from a table, annotations, class directories or predictions, in that order."""

    def __init__(self, root: Path, names: list[str], options: DataOptions) -> None:
        self.root, self.options = root, options
        self.audio_names = list(filter(has_audio_suffix, names))
        self.recordings = annotations.RecordingIndex(root, self.audio_names)
        candidate_names = [] if options.whole_files else names
        # Each `*formats` attribute maps a file name to its format.
        self.formats = annotations.find_annotations(self.recordings, candidate_names)
        self.predicted_formats = predictions.find_predictions(root, names, self.formats, options)
        self.manual_formats = _exclude_keys(self.formats, self.predicted_formats)
        recognised_names = self.formats | self.predicted_formats
        self.unrecognised_names = [name for name in names if name not in recognised_names]

    def read_listing(self, allow_predictions: bool) -> Listing:
        root, predicted_formats = self.root, self.predicted_formats
        listings, errors = self._read_clip_tables(self.unrecognised_names)
        if listings:
            return self._select_table(listings, self.formats)
        if errors and not self.audio_names:
            raise UserError(errors[0])
        prefix = "A table in the audio directory is not used: "
        problems = [Problem("unused_table", prefix + error) for error in errors]
        class_listing = None
        if predicted_formats or self.formats:
            class_listing = class_directories.find_class_listing(root, self.audio_names)
        is_fallback = allow_predictions and not (self.manual_formats or class_listing)
        use_predictions = is_fallback or self.options.label_source == "annotations"
        if use_predictions and (listing := self._read_predictions()):
            return listing.prepend_problems(problems)
        if self.manual_formats:
            listing = self._read_manual_annotations(class_listing)
        elif not (listing := class_listing):
            listing = class_directories.read_class_directories(root, self.audio_names)
        problems += predictions.describe_unused_files(predicted_formats, listing)
        return listing.prepend_problems(problems)

    def _read_clip_tables(self, names: list[str]) -> tuple[dict[str, Listing], list[str]]:
        """Returns the labelled clip tables directly in `root`, and the other tables' errors."""
        listings, errors = {}, []
        for name in names:
            if "/" in name or not (name.lower().endswith(_TABLE_SUFFIXES) or name == "meta.txt"):
                continue
            try:
                listing = _read_file(self.root / name, self.options)
            except UserError as error:
                errors.append(str(error))
                continue
            if problems := [problem for problem in listing.problems if problem.kind == "no_labels"]:
                errors.append(problems[0].message)
            else:
                listings[name] = listing
        return listings, errors

    def _select_table(self, listings: dict[str, Listing], formats: dict[str, str]) -> Listing:
        """Returns the only table's clips, with a warning for each overridden source of labels."""
        if len(listings) > 1:
            names = format_names(listings)
            raise UserError(f"'{self.root}' has several tables of clips, {names}; pass only one.")
        ((name, listing),) = listings.items()
        problems = []
        if self._has_subdirectories():
            message = (
                f"The table {name} has sibling audio directories. The labels come from the table; "
                "to use the directories as classes, set --config.data.label_source=directories."
            )
            problems.append(Problem("table_beside_folders", message))
        if formats:
            message = f"The labels come from {name}, and not from {format_paths(formats)}."
            problems.append(Problem("unused_annotations", message))
        problems += self._check_unlisted_audio(listing, f"{name} does not list")
        return listing.prepend_problems(problems)

    def _read_predictions(self) -> Listing | None:
        """Reads predictions as labels. Detectors write several formats, so one is selected."""
        formats = self.predicted_formats
        if self.options.label_source != "annotations":
            # `predict --output` into a directory of unlabelled audio must leave it unlabelled.
            formats = {name: formats[name] for name in formats if formats[name] != PREDICTIONS}
        table_names = [name for name in formats if formats[name] in (DETECTIONS, PREDICTIONS)]
        if len(table_names) == 1 and (listings := self._read_clip_tables(table_names)[0]):
            listing = self._select_table(listings, self.manual_formats)
            return listing.prepend_problems(predictions.describe_used_files(listings))
        formats = _exclude_keys(formats, table_names) or dict.fromkeys(table_names, DETECTIONS)
        if not formats or self.options.whole_files:
            return None
        all_formats = dict(sorted((self.manual_formats | formats).items()))
        listing = annotations.read_annotations(self.recordings, all_formats, self.options)
        problems = predictions.describe_used_files(formats) + self._check_unlisted_audio(listing)
        return listing.prepend_problems(problems)

    def _read_manual_annotations(self, class_listing: Listing | None) -> Listing:
        """Reads the annotations that are not predictions, and checks the class directories."""
        root, options, formats = self.root, self.options, self.predicted_formats
        listing = annotations.read_annotations(self.recordings, self.manual_formats, options)
        if class_listing and predictions.are_corrections(root, listing, class_listing, formats):
            return class_directories.replace_with_regions(class_listing, listing.clips)._replace(
                layout=f"{class_listing.layout} and {listing.layout}",
                problems=[*class_listing.problems, *listing.problems],
            )
        problems = self._check_unlisted_audio(listing)
        if options.label_source == "annotations" or options.time_unit:
            return listing.prepend_problems(problems)
        annotated_count = len({clip.path for clip in listing.clips})
        if self._has_subdirectories() and 2 * annotated_count < len(self.audio_names):
            message = (
                f"Few recordings in '{root}' are annotated: {format_paths(self.manual_formats)}. "
                "If the directories are the classes, set --config.data.label_source=directories. "
                "To use only the annotated regions, set --config.data.time_unit=s."
            )
            problems.insert(0, Problem("unclear_layout", message, is_fatal=True))
        elif class_listing and not formats:
            paths = [root / name for name in self.formats]
            problems += predictions.check_legacy_segments(paths, listing, class_listing)
        return listing.prepend_problems(problems)

    def _has_subdirectories(self) -> bool:
        return len({name.partition("/")[0] for name in self.audio_names if "/" in name}) > 1

    def _check_unlisted_audio(
        self, listing: Listing, prefix: str = "No region in"
    ) -> list[Problem]:
        paths = {str(clip.path) for clip in listing.clips}
        names = [name for name in self.audio_names if str(self.root / name) not in paths]
        message = f"{prefix} {len(names):,} audio files: {format_paths(names)}."
        return [Problem("unlisted", message)] if names else []


def _exclude_keys(mapping: dict[str, str], keys: Collection[str]) -> dict[str, str]:
    return {key: value for key, value in mapping.items() if key not in keys}
