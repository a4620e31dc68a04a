"""Distinguishes a program's predictions from manual annotations and tables."""

import contextlib
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from asc_jax.data.corpus import DataOptions, Listing, Problem
from asc_jax.data.sources import annotations, tables, time_ranges
from asc_jax.data.sources.file_lookup import format_paths
from asc_jax.data.sources.normalisation import get_column_key
from asc_jax.data.sources.table_files import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Table, read_text
from asc_jax.errors import UserError
from asc_jax.storage import labels

_SCORE_COLUMN = re.compile(
    "(?:det|detection|class|max|top1)?(?:confidence|conf|score|probability|prob|logit)"
    "|confidencescore|top1dist"
)
_SCORE_HEADER_PATTERN = re.compile(rb"conf|score|prob|logit|top1|scenelabel")
_LABEL_KEYS = set(map(get_column_key, annotations.LABEL_COLUMNS))
_SPLIT_COLUMNS = tables.DEFAULT_COLUMNS["group"] + tables.DEFAULT_COLUMNS["fold"]
_SPLIT_KEYS = set(map(get_column_key, _SPLIT_COLUMNS))
_USE_ANNOTATIONS_REMEDY = "To use the predictions, set --config.data.label_source=annotations."
_SEGMENT_LINE = re.compile(r"(\d+\.\d{6})\t(\d+\.\d{6})\t([^\t]+)")


def find_predictions(
    root: Path, names: Sequence[str], formats: Mapping[str, str], options: DataOptions
) -> dict[str, str]:
    """Returns the format of each file among `names` that holds uncorrected predictions."""
    # `formats` lists the annotation files. Unreadable files are left for their reader to report.
    predicted_formats = {}
    for name in names:
        with contextlib.suppress(UserError, OSError):
            if formats.get(name) == annotations.AUDACITY:
                if _is_predicted_audacity_file(root / name):
                    predicted_formats[name] = annotations.AUDACITY
            elif name in formats or _is_candidate_table(root, name):
                table, _ = tables.open_table(root / name, options)
                if tables.find_probability_columns(table):
                    predicted_formats[name] = tables.PREDICTIONS
                elif _is_detector_table(table, options):
                    predicted_formats[name] = formats.get(name, annotations.DETECTIONS)
    return predicted_formats


def describe_unused_files(names: Collection[str], listing: Listing) -> list[Problem]:
    message = (
        f"Predictions that a program wrote are not used as labels: {format_paths(names)}. "
        f"The data is read as {listing.layout}. {_USE_ANNOTATIONS_REMEDY}"
    )
    return [Problem("unused_predictions", message)] if names else []


def describe_used_files(names: Collection[str]) -> list[Problem]:
    message = (
        "The labels are predictions that a program wrote, so the score measures agreement with "
        f"that program, not accuracy: {format_paths(names)}."
    )
    return [Problem("predicted_labels", message)]


def are_corrections(
    root: Path, listing: Listing, class_listing: Listing, predicted_formats: Mapping[str, str]
) -> bool:
    """Returns whether the manual `listing` corrects predictions for clips in class directories."""
    # A predicted or corrected label that names a directory shows that they are classes, not sites.
    if not predicted_formats or listing.layout != annotations.AUDACITY:
        return False
    paths = {clip.path for clip in class_listing.clips}
    if any(clip.path not in paths for clip in listing.clips):
        return False
    predicted_labels = (
        region.label
        for name, file_format in predicted_formats.items()
        if file_format == annotations.AUDACITY
        for region in annotations.read_audacity(root / name, name)
    )
    classes = {clip.label for clip in class_listing.clips}
    manual_labels = (clip.label for clip in listing.clips)
    return not classes.isdisjoint(itertools.chain(manual_labels, predicted_labels))


def check_legacy_segments(
    paths: Sequence[Path], listing: Listing, class_listing: Listing
) -> list[Problem]:
    """Reports label files that contradict the directories and may be predictions of 0.3.0."""
    label_by_path = {clip.path: clip.label for clip in class_listing.clips}
    conflicts = [clip for clip in listing.clips if clip.label != label_by_path.get(clip.path)]
    if not conflicts or not all(map(_has_segments_format, paths)):
        return []
    message = (
        f"{conflicts[0].location} is '{conflicts[0].label}', which is not its "
        "directory's name. The label files may be uncorrected predictions of asc-jax 0.3.0, "
        "which wrote no checksum. If so, set --config.data.label_source=directories. If they were "
        "created or reviewed manually, set --config.data.label_source=annotations."
    )
    # With other labels, the directories are more likely to be recording sites than classes.
    is_fatal = {clip.label for clip in listing.clips} <= set(label_by_path.values())
    return [Problem("unclear_layout", message, is_fatal)]


def _has_segments_format(path: Path) -> bool:
    """Returns whether a label file could be a `--segments` output without a checksum."""
    # Such a file has adjacent regions from time 0, six decimals and no label twice in succession.
    # Version 0.3.0 wrote them, and Audacity exports a corrected file in the same format.
    matches = [_SEGMENT_LINE.fullmatch(line) for line in read_text(path).splitlines()]
    rows = [match.groups() for match in matches if match]
    is_valid = len(rows) == len(matches) > 0 and float(rows[0][0]) == 0
    pairs = itertools.pairwise(rows)
    is_boundary = (row[1] == next_row[0] and row[2] != next_row[2] for row, next_row in pairs)
    return is_valid and all(is_boundary)


def _is_predicted_audacity_file(path: Path) -> bool:
    lines = filter(None, map(str.strip, read_text(path).split("\n")))
    return all(annotations.split_score(line)[1] for line in lines) or labels.is_unedited(path)


def _is_candidate_table(root: Path, name: str) -> bool:
    """Tests only the first bytes, which avoids parsing every table under `root`."""
    if name.lower().endswith(TABLE_SUFFIXES):
        return bool(_SCORE_HEADER_PATTERN.search(annotations.read_alphanumeric_head(root / name)))
    return "/" not in name and name.lower().endswith(WORKBOOK_SUFFIXES)


def _is_detector_table(table: Table, options: DataOptions) -> bool:
    """Returns whether every row has a detector's score. A manually added row has none."""
    keys = table.column_keys
    label_index = annotations.find_label_column(table, options)
    if label_index is None or not any(table.get_column(label_index)):
        # Raven's energy detector writes regions without a label.
        return annotations.is_raven_table(table) and any(
            key == "occupancy" or _SCORE_COLUMN.fullmatch(key) for key in keys
        )
    is_birdnet = {"commonname", "confidence"} <= set(keys)
    if is_birdnet and keys[label_index] == "annotation":  # a manual review in Raven
        return False
    if options.label_column and keys[label_index] not in _LABEL_KEYS:
        return False
    if not _SPLIT_KEYS.isdisjoint(keys):  # a curated data set; detectors write no folds or groups
        return False
    has_times = any(key.startswith(("start", "begin", "onset", "offset")) for key in keys)
    for index, key in enumerate(keys):
        if _SCORE_COLUMN.fullmatch(key):
            scores = [_parse_score(cell) for cell in table.get_column(index)]
            # Manual confidence ratings are integers, or multiples of 0.05 for entire files.
            steps = [score * (1 if has_times else 20) for score in scores]
            if all(map(math.isfinite, steps)) and (
                is_birdnet or any(abs(step - round(step)) > 1e-9 for step in steps)
            ):
                return True
    return False


def _parse_score(text: str) -> float:
    """Returns the magnitude of a score, or NaN."""
    return time_ranges.parse_number(text.replace(",", ".").strip("-%"), ".")
