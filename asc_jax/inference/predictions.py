"""The result types of prediction: for one clip or window, and for many."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from asc_jax.errors import UserError
from asc_jax.inference.segments import Segment, smooth


class ClipPrediction(NamedTuple):
    """The prediction for one clip or window, as `Model.stream` yields it.

    Attributes:
      name: The name of the recording.
      label: The predicted class.
      probabilities: `[classes]`, in the order of `Model.classes`. Empty if `error` is set.
      start_s: The start of the window in its recording, or None for a clip.
      end_s: The end of the window, or None for a clip.
      warning: A message if the audio is silent, or differs from the training audio in bandwidth
        or level.
      error: The reason why the audio could not be read. `Model` raises it.
      integrity_warning: A message if the file is truncated or has gaps, or if a live window has
        non-finite samples.
      familiar: True if the audio is in-distribution, False if it is out-of-distribution (OOD), and
        None if the model makes no OOD decision for it.
      level_db: The level in dBFS, or None for silence.
      ood_score: The OOD distance divided by its threshold, so above 1 is OOD. None without a
        decision.
    """

    name: str
    label: str = ""
    probabilities: np.ndarray = np.zeros(0)
    start_s: float | None = None
    end_s: float | None = None
    warning: str | None = None
    error: UserError | None = None
    integrity_warning: str | None = None
    familiar: bool | None = None
    level_db: float | None = None
    ood_score: float | None = None


class TimelineEnd(NamedTuple):
    """Follows the last window of a recording, with any `error` or `integrity_warning`."""

    name: str
    error: UserError | None = None
    integrity_warning: str | None = None


type PredictionEvent = ClipPrediction | TimelineEnd


class Prediction(NamedTuple):
    """The predictions for many clips or windows, from `Model.predict` or `Model.timeline`.

    Attributes:
      labels: The predicted class of each clip.
      probabilities: `[clips, classes]`.
      classes: The class of each column of `probabilities`.
      names: The name of each clip's recording.
      warnings: Messages about audio that is truncated or silent, or that differs from the training
        audio in bandwidth or level.
      start_s: The start of each window in a timeline, and otherwise None for each clip.
      end_s: The end of each window, likewise.
      familiar: `[clips]` booleans, False where a clip is out-of-distribution (OOD). None if the
        model makes no OOD decision for any clip.
      ood_scores: `[clips]` scores, above 1 for an OOD clip and NaN without a decision. None if
        `familiar` is None.
    """

    labels: list[str]
    probabilities: np.ndarray
    classes: list[str]
    names: list[str]
    warnings: list[str]
    start_s: list[float | None]
    end_s: list[float | None]
    familiar: np.ndarray | None = None
    ood_scores: np.ndarray | None = None

    def segments(self, *, smoothing_s: float | None = None) -> list[Segment]:
        """Smooths the timeline of one recording into segments with one label each.

        Args:
          smoothing_s: The penalty for each label change, in seconds: see `segments.smooth`.

        Returns:
          Contiguous segments, in time order.
        """
        if None in self.start_s or len(set(self.names)) > 1:
            raise UserError(
                "Prediction.segments requires the timeline of one recording. "
                "Call Model.timeline with a single file or array."
            )
        start_s, end_s = np.array([self.start_s, self.end_s], float)
        return smooth(start_s, end_s, self.probabilities, self.classes, smoothing_s=smoothing_s)


def select_predictions(events: Iterable[PredictionEvent]) -> Iterator[ClipPrediction]:
    """Yields the events that have probabilities."""
    return (event for event in events if isinstance(event, ClipPrediction) and not event.error)


def flatten_batches[T: PredictionEvent](batches: Iterable[Iterable[T]]) -> Iterator[T]:
    """Yields the events of all `batches`, and raises the `error` of the first that has one."""
    for batch in batches:
        for event in batch:
            if event.error is not None:
                raise event.error
            yield event
