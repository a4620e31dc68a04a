"""Writes a run's `review.tsv`, which loads as a data set, and preserves a user's edits to it."""

import csv
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asc_jax.analysis.review import LabelReview, rank_labels
from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.storage import runs
from asc_jax.storage.outcomes import SAMPLING_COLUMN, Run, get_sampling
from asc_jax.storage.tables import escape_formula, format_time_cell, write_tsv

type _Row = dict[str, str]

_OPTIONAL_COLUMNS = ("fold", "device", SAMPLING_COLUMN, runs.REVIEW_PATH_COLUMN)


def write_review_tables(run: Run, workdir: Path, output_directory: Path) -> None:
    """Writes the tables that `workdir` lacks. An existing one may contain a user's edits."""
    for file_name, rows in _build_review_tables(run).items():
        if rows and not (workdir / file_name).exists():
            write_tsv(output_directory / file_name, rows)


def back_up_edited_reviews(workdir: Path) -> None:
    """Copies each edited table to `NAME.edited.tsv`, before a new run replaces it."""
    paths = [workdir / name for name in (runs.REVIEW_FILE, runs.EVALUATION_REVIEW_FILE)]
    if not (paths := [path for path in paths if path.is_file()]):
        return
    try:
        original_tables = _build_review_tables(runs.read_run(workdir, finished=False))
    except UserError:
        original_tables = {}
    for path in paths:
        if not _has_expected_rows(path, original_tables.get(path.name, [])):
            infixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            candidates = (path.with_suffix(f".edited{infix}.tsv") for infix in infixes)
            backup_path = next(candidate for candidate in candidates if not candidate.exists())
            shutil.copyfile(path, backup_path)
            logger.info("%s was edited, and is preserved as %s.", path, backup_path.name)


def _has_expected_rows(path: Path, expected_rows: Sequence[_Row]) -> bool:
    """Ignores the columns that `path` lacks, since earlier releases wrote fewer."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as stream:
        try:
            rows = list(csv.DictReader(stream, dialect="excel-tab"))
        except csv.Error:
            return False
    return 0 < len(rows) == len(expected_rows) and all(
        row.items() <= expected_row.items()
        for row, expected_row in zip(rows, expected_rows, strict=True)
    )


def _build_review_tables(run: Run) -> dict[str, list[_Row]]:
    """Returns the rows of each table by file name, with formulas escaped."""
    folds = {(clip.key, fold.number) for fold in run.folds for clip in fold.test.clips}
    # A fold column reproduces the folds only if they partition the clips.
    fold_numbers = dict(folds) if len(run.folds) > 1 and len(dict(folds)) == len(folds) else {}
    test_reviews = rank_labels([fold.test for fold in run.folds], run.classes)
    evaluation_reviews = rank_labels([run.evaluation] if run.evaluation else [], run.classes)
    return {
        runs.REVIEW_FILE: _build_rows(test_reviews, fold_numbers),
        runs.EVALUATION_REVIEW_FILE: _build_rows(evaluation_reviews, {}),
    }


def _build_rows(reviews: Sequence[LabelReview], fold_numbers: Mapping[Any, int]) -> list[_Row]:
    has_times = any(review.clip.has_time_range for review in reviews)
    rows = []
    for clip, error_probability, suggested_label, *probabilities, disagreement in reviews:
        fractions = [error_probability, *probabilities, disagreement]
        if error_probability is None:
            suggested_label, fractions = "", [None, None, None, disagreement]
        score_cells = ("" if fraction is None else f"{fraction:.6g}" for fraction in fractions)
        time_cells = {
            "start_s": format_time_cell(clip.start_s),
            "end_s": format_time_cell(clip.end_s),
        }
        row = {
            "filename": clip.name,
            "label": str(clip.label),
            **(time_cells if has_times else {}),
            "suggested_label": suggested_label,
            **dict(zip(runs.REVIEW_SCORE_COLUMNS, score_cells, strict=True)),
            "group": clip.group,
            "origin": clip.origin,
            "fold": str(fold_numbers.get(clip.key, "")),
            "device": clip.device or "",
            SAMPLING_COLUMN: get_sampling(clip.columns),
            runs.REVIEW_PATH_COLUMN: clip.path or "",
        }
        rows.append({column: escape_formula(cell) for column, cell in row.items()})
    empty_columns = [name for name in _OPTIONAL_COLUMNS if not any(row[name] for row in rows)]
    return [{name: row[name] for name in row if name not in empty_columns} for row in rows]
