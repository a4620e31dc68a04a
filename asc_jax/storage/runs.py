"""Reads and writes a run's scores: `scores.npz`, prediction tables and submission files."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asc_jax.errors import UserError, require_supported_format
from asc_jax.storage import files, upgrade
from asc_jax.storage.commit import RESULTS_FILE, get_readable_directory, get_run_directory
from asc_jax.storage.files import Tree
from asc_jax.storage.outcomes import FoldOutcome, Run, ScoredClip, Scores
from asc_jax.storage.tables import (
    PredictionWriter,
    escape_formula,
    make_row_writer,
    open_table_for_writing,
)

FORMAT_VERSION = 2
SCORES_FILE = "scores.npz"
METRICS_FILE = "metrics.jsonl"
REVIEW_FILE = "review.tsv"
EVALUATION_REVIEW_FILE = "evaluation_review.tsv"
REVIEW_SCORE_COLUMNS = ("doubt", "label_probability", "suggested_probability", "group_dissent")
REVIEW_PATH_COLUMN = "resolved_path"

_SPLITS = ("test", "tuning", "evaluation")
_TAU_AUDIO_PREFIX = "audio/"  # TAU's file lists include it, and DCASE task 1 submissions omit it.


def write_outcome(path: Path, outcome: FoldOutcome) -> None:
    files.write_tree(path, {"format": FORMAT_VERSION, **_pack_outcome(outcome)})


def read_outcome(path: Path) -> FoldOutcome:
    """Raises `UserError` if the file is missing, corrupt or of a newer format."""
    with _open_versioned_tree(path) as tree:
        return _unpack_outcome(tree, str)


def write_run(workdir: Path, run: Run) -> None:
    """Writes the scores, the predictions, the training metrics and any submission files."""
    header = {"config": run.config, "classes": run.classes, "facts": run.metadata}
    header["folder"] = str(get_run_directory(workdir))
    tree: Tree = {
        "format": FORMAT_VERSION,
        "about": files.pack_json(_to_strict_json(header)),
        "folds": {str(index): _pack_outcome(fold) for index, fold in enumerate(run.folds)},
    }
    if run.evaluation is not None:
        tree["evaluation"] = _pack_scores(run.evaluation)
    files.write_tree(workdir / SCORES_FILE, tree)

    test_scores = [fold.test for fold in run.folds]
    evaluation_scores = [] if run.evaluation is None else [run.evaluation]
    _write_predictions(workdir / "predictions.tsv", run.classes, test_scores or evaluation_scores)
    if evaluation_scores:
        _write_predictions(workdir / "evaluation_predictions.tsv", run.classes, evaluation_scores)
    elif len(test_scores) == 1 and run.folds[0].tuning is None:
        evaluation_scores = test_scores  # The run evaluated a saved model.
    if evaluation_scores:
        _write_submissions(workdir / "submission", run.classes, evaluation_scores[0])
    with open_table_for_writing(workdir / METRICS_FILE) as stream:
        for fold in run.folds:
            for row in _to_strict_json(fold.history):
                stream.write(json.dumps({"fold": fold.number, **row}) + "\n")


def read_run(workdir: Path | str, *, finished: bool = True) -> Run:
    """Reads the scores of a run, which this or any earlier version wrote.

    Args:
      workdir: The run's directory.
      finished: Whether to require `results.json`, which a run writes last.

    Returns:
      The config, the classes, and the per-clip probabilities of each fold.

    Raises:
      UserError: If the run is missing, unfinished, corrupt or of a newer format.
    """
    workdir = files.to_local_path(workdir)
    if not workdir.is_dir():
        raise UserError(f"{workdir} is not a directory. Specify the --workdir of a finished run.")
    workdir = get_readable_directory(workdir)
    if finished and not (workdir / RESULTS_FILE).is_file():
        raise UserError(
            f"{workdir} contains no finished run: it has no {RESULTS_FILE}. "
            "If the run was interrupted, repeat its command to finish it."
        )
    with _open_versioned_tree(workdir / SCORES_FILE) as tree:
        header = upgrade.upgrade_run_header(files.unpack_json(tree["about"]))
        resolve_path = _make_path_resolver(header["folder"], get_run_directory(workdir))
        folds = tree.get("folds", {})
        return Run(
            header["config"],
            tuple(header["classes"]),
            tuple(_unpack_outcome(folds[str(index)], resolve_path) for index in range(len(folds))),
            _unpack_scores(tree["evaluation"], resolve_path) if "evaluation" in tree else None,
            header["facts"],
        )


def list_scored_clips(run: Run) -> list[ScoredClip]:
    """Returns the clips of every test set and of the evaluation set."""
    score_sets = [*(fold.test for fold in run.folds), *filter(None, [run.evaluation])]
    return [clip for scores in score_sets for clip in scores.clips]


def get_data_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `data` of a stored config, or of a fusion's first part, since all share the data."""
    parts = config.get("parts")
    return get_data_section(next(iter(parts.values()))) if parts else config.get("data", {})


def _make_path_resolver(original_workdir: str | None, workdir: Path) -> Callable[[str], str]:
    """Returns a function that finds a missing audio file if it was moved along with the run."""
    if original_workdir in (None, str(workdir)):
        return str

    @functools.cache
    def resolve_path(path: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            moved_path = os.path.normpath(workdir / os.path.relpath(path, original_workdir))
            if Path(moved_path).exists() and not os.access(path, os.R_OK):
                return moved_path
        return path

    return resolve_path


@contextlib.contextmanager
def _open_versioned_tree(path: Path) -> Iterator[Tree]:
    """Yields the tree at `path`, and converts read errors within the block to `UserError`."""
    with files.convert_read_errors(f"{path} is missing or corrupt. Restore it, or repeat the run."):
        tree = files.read_tree(path)
        require_supported_format(path, int(tree["format"]), FORMAT_VERSION)
        yield tree


def _write_predictions(path: Path, classes: Sequence[str], score_sets: Sequence[Scores]) -> None:
    has_times = any(clip.has_time_range for scores in score_sets for clip in scores.clips)
    with open_table_for_writing(path) as stream:
        writer = PredictionWriter(stream, classes, has_times=has_times)
        for scores in score_sets:
            rows = zip(scores.clips, scores.predicted, scores.probabilities, strict=True)
            for clip, class_index, probabilities in rows:
                label = classes[class_index]
                writer.write_row(clip.name, label, probabilities, clip.start_s, clip.end_s)


def _write_submissions(directory: Path, classes: Sequence[str], scores: Scores) -> None:
    _write_predictions(directory / "dcase_probabilities.csv", classes, [scores])
    if all(clip.name.startswith(_TAU_AUDIO_PREFIX) for clip in scores.clips):
        clips = tuple(
            clip._replace(name=clip.name.removeprefix(_TAU_AUDIO_PREFIX)) for clip in scores.clips
        )
        _write_predictions(directory / "output.csv", classes, [scores._replace(clips=clips)])
    with open_table_for_writing(directory / "dcase_labels.txt") as stream:
        write_row = make_row_writer(stream)
        for clip, class_index in zip(scores.clips, scores.predicted, strict=True):
            write_row([escape_formula(clip.name), escape_formula(classes[class_index])])


def _pack_outcome(outcome: FoldOutcome) -> Tree:
    fields = outcome._asdict()
    splits = {name: fields.pop(name) for name in _SPLITS}
    tree = {name: _pack_scores(scores) for name, scores in splits.items() if scores is not None}
    return {"about": files.pack_json(_to_strict_json(fields)), **tree}


def _unpack_outcome(tree: Tree, resolve_path: Callable[[str], str]) -> FoldOutcome:
    fields = files.unpack_json(tree["about"])
    fields["member_names"] = tuple(fields["member_names"])
    for split in _SPLITS:
        fields[split] = _unpack_scores(tree[split], resolve_path) if split in tree else None
    return FoldOutcome(**fields)


def _pack_scores(scores: Scores) -> Tree:
    """Packs `scores`, storing each distinct cell of the user's columns once."""
    cell_indices: dict[tuple[str, str], int] = {}
    rows = [
        [*clip[:-1], [cell_indices.setdefault(cell, len(cell_indices)) for cell in clip.columns]]
        for clip in scores.clips
    ]
    clip_table = {"rows": rows, "cells": list(cell_indices)}
    return {**scores._asdict(), "clips": files.pack_json(clip_table)}


def _unpack_scores(tree: Tree, resolve_path: Callable[[str], str]) -> Scores:
    clip_table = upgrade.upgrade_clip_table(files.unpack_json(tree["clips"]))
    cells, clips = list(map(tuple, clip_table["cells"])), []
    for *fields, path, origin, cell_indices in clip_table["rows"]:
        columns = tuple(cells[index] for index in cell_indices)
        clips.append(ScoredClip._make([*fields, path and resolve_path(path), origin, columns]))
    return Scores(tuple(clips), tree["members"], tree["probabilities"], tree["predicted"])


def _to_strict_json(value: Any) -> Any:
    """Returns `value` with NumPy values as Python's, and None for NaN and infinities."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda name: None)
