"""Smooths a timeline of windows into segments with one label each, by the Viterbi algorithm."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from asc_jax.errors import UserError, require_range

_MAX_PENDING_SEGMENT_COUNT = 1000  # beyond this, all paths but the best are pruned


class Segment(NamedTuple):
    """A time range of a recording with one label.

    Attributes:
      start_s: The start time.
      end_s: The end time.
      label: The class name.
    """

    start_s: float
    end_s: float
    label: str


def smooth(
    start_s: ArrayLike,
    end_s: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[str],
    *,
    smoothing_s: float | None = None,
) -> list[Segment]:
    """Finds the segments that maximise the expected correctly labelled time, less a penalty.

    Each instant is assigned to the window with the nearest centre, so overlapping windows locate a
    label change more precisely, and no time is counted twice.

    Args:
      start_s: The start of each window of one recording, `[windows]`, in time order.
      end_s: The end of each window, `[windows]`.
      probabilities: `[windows, classes]`.
      classes: The class name of each column of `probabilities`.
      smoothing_s: The penalty for each label change, in seconds. Larger values give fewer segments.
        The default is 7.5 for windows of 10 s or more, and less for shorter ones.

    Returns:
      Contiguous segments that cover the windows, in time order.
    """
    require_valid_smoothing(smoothing_s)
    starts, ends, rows = (np.asarray(array, float) for array in (start_s, end_s, probabilities))
    if not starts.size:
        return []
    if rows.shape != (*starts.shape, len(classes)) or ends.shape != starts.shape:
        raise UserError(
            f"start_s, end_s and probabilities have shapes {starts.shape}, {ends.shape} and "
            f"{rows.shape}. Pass [windows], [windows] and [windows, {len(classes)}]."
        )
    centres, lengths = (starts + ends) / 2, ends - starts
    if not ((np.diff(centres) > 0).all() and (lengths > 0).all() and np.isfinite(rows).all()):
        raise UserError(
            "start_s and end_s must be the non-empty windows of one recording, in time order, and "
            "probabilities must be finite."
        )
    if smoothing_s is None:
        smoothing_s = _get_default_smoothing_s(float(lengths.max()))
    segmenter = Segmenter(classes, smoothing_s)
    windows = zip(starts.tolist(), ends.tolist(), rows, strict=True)
    final_segments = [segment for window in windows for segment in segmenter.add_window(*window)]
    return final_segments + segmenter.get_pending_segments()


def require_valid_smoothing(smoothing_s: float | None) -> None:
    require_range("smoothing_s", smoothing_s, 0, 1e6)


type _Path = tuple[tuple[float, int], ...]  # the start time and class index of each segment


class Segmenter:
    """Computes `smooth` one window at a time, in bounded memory: the online Viterbi algorithm."""

    def __init__(self, classes: Sequence[str], smoothing_s: float | None = None) -> None:
        self._classes, self._smoothing_s = classes, smoothing_s
        self._scores = np.zeros(len(classes))
        self._paths: list[_Path] = []  # the best path that ends in each class
        # The latest window is not yet in the paths, because its interval ends halfway to the next.
        self._interval_start_s = self._start_s = self._end_s = 0.0
        self._probabilities = np.zeros(len(classes))

    def add_window(self, start_s: float, end_s: float, probabilities: ArrayLike) -> list[Segment]:
        """Adds the next window in time order, and returns the segments that became final."""
        if self._paths:
            boundary_s = ((self._start_s + self._end_s) / 2 + (start_s + end_s) / 2) / 2
            self._scores, self._paths = self._extend_paths(boundary_s)
            self._interval_start_s = boundary_s
        else:
            self._interval_start_s = start_s
            self._paths = [((start_s, index),) for index in range(len(self._classes))]
        self._start_s, self._end_s = start_s, end_s
        self._probabilities = np.asarray(probabilities, float)
        final_segments = []
        # A segment is final once all paths agree on it and on the start of the next.
        while len(self._paths[0]) >= 2 and len({path[:2] for path in self._paths}) == 1:
            (onset_s, class_index), (offset_s, _) = self._paths[0][:2]
            final_segments.append(Segment(onset_s, offset_s, self._classes[class_index]))
            self._paths = [path[1:] for path in self._paths]
        return final_segments

    def get_pending_segments(self) -> list[Segment]:
        """Returns the segments that follow the final ones, if no further window is added."""
        if not self._paths:
            return []
        scores, paths = self._extend_paths(self._end_s)
        pairs = itertools.pairwise([*paths[scores.argmax()], (self._end_s, 0)])
        return [Segment(start, end, self._classes[index]) for (start, index), (end, _) in pairs]

    def _extend_paths(self, interval_end_s: float) -> tuple[np.ndarray, list[_Path]]:
        """Returns the scores and paths after the latest window."""
        window_s, best_index = self._end_s - self._start_s, int(self._scores.argmax())
        default_s = _get_default_smoothing_s(window_s)
        penalty_s = default_s if self._smoothing_s is None else self._smoothing_s
        # Every label change has the same penalty, so a path can only branch from the best one.
        branch_score, best_path = self._scores[best_index] - penalty_s, self._paths[best_index]
        is_branch = (self._scores < branch_score) | (len(best_path) > _MAX_PENDING_SEGMENT_COUNT)
        is_branch[best_index] = False
        paths = [
            (*best_path, (self._interval_start_s, index)) if is_branch[index] else path
            for index, path in enumerate(self._paths)
        ]
        weight_s = min(interval_end_s - self._interval_start_s, window_s)
        scores = np.where(is_branch, branch_score, self._scores) + weight_s * self._probabilities
        return scores, paths


def _get_default_smoothing_s(window_s: float) -> float:
    # For 10 s windows, this removes any single outlier and preserves two confident windows. Short
    # windows imply finer resolution, but a series of them is less confident than one long window,
    # so the penalty is sublinear in `window_s`.
    return 7.5 * min(1.0, window_s / 10) ** (2 / 3)
