"""The per-recording outputs of `predict --window_s`: timeline plots and segment files."""

import argparse
import contextlib
import itertools
import os
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax.cli import stdin
from asc_jax.cli.prediction_table import is_live_table
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError
from asc_jax.inference import segments
from asc_jax.inference.model import Model
from asc_jax.inference.predictions import ClipPrediction, PredictionEvent, TimelineEnd
from asc_jax.progress import logger
from asc_jax.storage import commit, labels, upgrade

_MAX_PLOT_ROW_COUNT = 2**14
_TIMELINE_PLOT = commit.FileType.from_signature(
    "timeline plot",
    rb'(?s)(?=.*Matplotlib)(.*<g id="%b"|%b)'
    % (commit.TIMELINE_PLOT_ID.encode(), upgrade.TIMELINE_PLOT_SIGNATURE),
)


class OutputPaths(NamedTuple):
    """The paths of one recording's outputs. None disables an output, or means standard output."""

    table: Path | None
    segments: Path | None
    plot: Path | None


def choose_output_paths(flags: argparse.Namespace, clips: Sequence[Clip]) -> list[OutputPaths]:
    """Returns the output paths for each of `clips`."""
    plot_directory = flags.plots
    if not (plot_directory or flags.report) and flags.output and not commit.is_stream(flags.output):
        plot_directory = flags.output.with_name(f"{flags.output.stem}_plots")
    label_paths = _get_label_paths(flags.segments, clips) if flags.segments else [None] * len(clips)
    return [
        OutputPaths(
            flags.output,
            label_path,
            plot_directory and plot_directory / f"{clip_number}-{Path(clip.name).stem[:50]}.svg",
        )
        for clip_number, (clip, label_path) in enumerate(zip(clips, label_paths, strict=True), 1)
    ]


def choose_live_output_paths(flags: argparse.Namespace) -> OutputPaths:
    """Returns the paths in `flags`, or the first unused ones with a suffix `-2`, `-3`, ..."""
    # A live recording cannot be recomputed, so it never replaces an earlier one.
    label_path = flags.segments
    requested_paths = OutputPaths(
        flags.output,
        label_path / "stream.txt" if label_path and label_path.is_dir() else label_path,
        flags.plots and flags.plots / "1-stream.svg",
    )
    for suffix_number in itertools.count(1):
        paths = OutputPaths(*(_add_suffix(path, suffix_number) for path in requested_paths))
        has_partial_table = paths.table is not None and _recover_partial_table(paths.table)
        if not (has_partial_table or any(map(_has_content, paths))):
            break
    if suffix_number > 1:
        path_list = ", ".join(str(path) for path in paths if path)
        logger.info("Earlier outputs are preserved. Writing this recording to %s.", path_list)
    return paths


def require_replaceable_paths(paths: OutputPaths) -> None:
    commit.require_replaceable_path(paths.plot, _TIMELINE_PLOT, "a file in --plots")
    commit.require_replaceable_path(paths.segments, labels.LABEL_FILE, "--segments")
    if paths.segments and paths.table and paths.segments.resolve() == paths.table.resolve():
        raise UserError(f"--output and --segments are both {paths.segments}. Change one.")


class TimelineWriter:
    """Writes one recording's plot and segments. A recording that fails replaces no file."""

    def __init__(
        self,
        model: Model,
        paths: OutputPaths,
        flags: argparse.Namespace,
        stack: contextlib.ExitStack,
    ) -> None:
        self._notices, self._paths, self._stack = model.notices, paths, stack
        self._ood_label = flags.unknown  # may also be one of the model's classes
        self._classes = list(dict.fromkeys([*model.classes, *filter(None, [flags.unknown])]))
        self._plot_rows = _PlotRows(len(self._classes))
        self._segmenter = segments.Segmenter(self._classes, flags.smoothing_s)
        self._final_segments: list[segments.Segment] = []
        self._live_label_file: labels.IncrementalLabelFile | None = None
        self._window_count, self._has_failed = 0, False

    def add_event(self, event: PredictionEvent) -> None:
        self._has_failed |= event.error is not None
        if isinstance(event, TimelineEnd):
            if self._window_count:
                self._write_files(event.name)
        elif not event.error:
            assert event.start_s is not None and event.end_s is not None
            self._window_count += 1
            window = event.start_s, event.end_s, self._get_probabilities(event)
            if self._paths.plot:
                self._plot_rows.add_window(*window)
            if path := self._paths.segments:
                is_live = event.name == stdin.CLIP_NAME
                self._add_segments(path, self._segmenter.add_window(*window), is_live=is_live)

    def _get_probabilities(self, prediction: ClipPrediction) -> list[float]:
        """Returns probabilities over `_classes`, which are one-hot for a relabelled OOD window."""
        if self._ood_label and prediction.familiar is False:
            return [float(name == self._ood_label) for name in self._classes]
        padding = [0.0] * (len(self._classes) - len(prediction.probabilities))
        return [*prediction.probabilities, *padding]

    def _add_segments(
        self, path: Path, final_segments: list[segments.Segment], *, is_live: bool
    ) -> None:
        # A live recording's file is updated after every window, so SIGKILL loses no segment.
        if is_live and self._window_count == 1 and not commit.is_stream(path):
            self._live_label_file = labels.IncrementalLabelFile(path)
            self._stack.callback(self._live_label_file.close)
        if self._live_label_file:
            self._live_label_file.update_segments(
                final_segments, self._segmenter.get_pending_segments()
            )
        else:
            self._final_segments += final_segments

    def _write_files(self, recording_name: str) -> None:
        if (path := self._paths.segments) and not (self._has_failed and path.is_file()):
            if not self._live_label_file:
                pending_segments = self._segmenter.get_pending_segments()
                labels.write_labels(path, self._final_segments + pending_segments)
            logger.info("Segments: %s", path)
        if (path := self._paths.plot) and not (self._has_failed and path.is_file()):
            from asc_jax.report.figures import plot_timeline

            windows = self._plot_rows.get_windows()
            plot_timeline(path, recording_name, self._classes, *windows, notices=self._notices)
            logger.info("Plot: %s", path)


class _PlotRows:
    """A timeline in at most `_MAX_PLOT_ROW_COUNT` rows. Averages adjacent rows when full."""

    def __init__(self, class_count: int) -> None:
        self._column_count, self._windows_per_row = 3 + class_count, 1
        self._values = array("d")  # per row: start, end, window count and sums of probabilities

    def add_window(self, start_s: float, end_s: float, probabilities: Sequence[float]) -> None:
        row = np.array([start_s, end_s, 1, *probabilities])
        if self._values and self._values[2 - self._column_count] < self._windows_per_row:
            row = _merge_rows(np.array(self._values[-self._column_count :]), row)
            del self._values[-self._column_count :]
        self._values.extend(row)
        if len(self._values) > _MAX_PLOT_ROW_COUNT * self._column_count:
            rows = np.array(self._values).reshape(-1, self._column_count)
            self._values = array("d", np.r_[_merge_rows(rows[:-1:2], rows[1::2]).ravel(), row])
            self._windows_per_row *= 2

    def get_windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows' start times, end times and mean probabilities."""
        rows = np.array(self._values).reshape(-1, self._column_count)
        return rows[:, 0], rows[:, 1], rows[:, 3:] / rows[:, 2:3]


def _merge_rows(first_rows: np.ndarray, second_rows: np.ndarray) -> np.ndarray:
    sums = first_rows[..., 2:] + second_rows[..., 2:]
    return np.concatenate([first_rows[..., :1], second_rows[..., 1:2], sums], axis=-1)


def _get_label_paths(segments_path: Path, clips: Sequence[Clip]) -> list[Path]:
    """Returns one label file per clip. In a directory, they mirror the recordings' layout."""
    has_multiple_clips = len(clips) > 1
    is_text_file = segments_path.suffix.lower() == ".txt"
    if not (segments_path.is_dir() or (has_multiple_clips and not is_text_file)):
        if has_multiple_clips:
            raise UserError(
                f"--segments is the file {segments_path}, but each of the {len(clips)} recordings "
                f"needs one. Specify a directory, as in --segments={segments_path.with_suffix('')}."
            )
        return [segments_path]
    audio_paths = [Path(os.path.abspath(clip.file_path)) for clip in clips]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in audio_paths])
    stems = {path: str(path.with_suffix("")).casefold() for path in audio_paths}
    stem_counts = Counter(stems.values())
    label_paths = (
        Path(f"{path}.txt") if stem_counts[stems[path]] > 1 else path.with_suffix(".txt")
        for path in audio_paths
    )
    return [segments_path / path.relative_to(root) for path in label_paths]


def _add_suffix(path: Path | None, suffix_number: int) -> Path | None:
    if path is None or suffix_number == 1 or path.is_dir() or commit.is_stream(path):
        return path
    return path.with_stem(f"{path.stem}-{suffix_number}")


def _has_content(path: Path | None) -> bool:
    return bool(path and path.is_file() and path.stat().st_size and not commit.is_stream(path))


def _recover_partial_table(table_path: Path) -> bool:
    """Returns whether the table has a partial file. Renames it if a killed recording left it."""
    table_path = table_path.resolve()
    partial_path = table_path.with_name(f"{table_path.name}.partial")
    if commit.is_stream(table_path) or not os.path.lexists(partial_path):
        return False
    with contextlib.suppress(UserError), commit.lock_output(table_path):  # A writer has the lock.
        if is_live_table(partial_path) and not _has_content(table_path):
            partial_path.replace(table_path)
            logger.info("Recovered %s from an interrupted recording.", table_path)
    return True
