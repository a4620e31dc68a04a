"""Assigns clock times to the predictions for long recordings, and writes the activity report."""

import itertools
import os
from array import array
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path

import numpy as np

from asc_jax.analysis.activity import Activity, RecordingTimeline, Spans, summarise_activity
from asc_jax.data.audio.start_times import TIME_FORMAT_SOURCE, parse_time_zone, read_start_time
from asc_jax.data.corpus import Clip, format_names
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.errors import UserError
from asc_jax.inference.input_checks import LevelShiftDetector
from asc_jax.inference.model import Model
from asc_jax.inference.predictions import ClipPrediction, PredictionEvent, TimelineEnd
from asc_jax.inference.predictor import require_valid_window
from asc_jax.progress import logger, track_progress
from asc_jax.storage import commit, files

ACTIVITY_PAGE = commit.FileType.from_signature(
    "activity report", rb'(?s)<!doctype html>.{0,20000}<h1 id="asc-jax-activity">'
)

_MAX_LISTED_WARNING_COUNT = 100


def write_activity_report(
    model: Model,
    audio: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    path: str | os.PathLike[str],
    *,
    window_s: float,
    hop_s: float | None = None,
    channel: int | None = None,
    time_format: str | None = None,
    recorder_time_zone: str | None = None,
    time_zone: str | None = None,
) -> Activity:
    """Classifies the windows of recordings, and writes the page of `predict --report`.

    Args:
      model: The model, from `load_model`.
      audio: One or more audio files or directories. The page lists any that are unreadable.
      path: The HTML file. An existing file is replaced only if it is an earlier report.
      window_s: The length of a window.
      hop_s: The time between the starts of windows. The default is `window_s`.
      channel: The only channel to use, counted from 1. The default is all channels.
      time_format: The format of the start times in the paths, as in `read_start_time`.
      recorder_time_zone: The time zone of start times that state none.
      time_zone: The time zone to display. The default is that of the earliest recording.

    Returns:
      The seconds of each class by hour and by recording, and the gaps.

    Raises:
      UserError: If no recording is readable, or the start times have no common time zone.
    """
    require_valid_window(window_s, hop_s)
    commit.require_replaceable_path(path := files.to_local_path(path), ACTIVITY_PAGE, "path")
    clips = find_audio([audio] if isinstance(audio, str | os.PathLike) else audio)
    clock = RecordingClock(clips, time_format, recorder_time_zone, time_zone)
    recorder = ActivityRecorder(model, clock, window_s, hop_s)
    timelines = (model.predictor.predict_windows(clip, window_s, hop_s, channel) for clip in clips)
    events = itertools.chain.from_iterable(itertools.chain.from_iterable(timelines))
    for event in track_progress(events, "windows", total=None):
        recorder.add_event(event)
    return recorder.write_report(path)


class RecordingClock:
    """The start times of `clips`, which are read before any audio is decoded."""

    def __init__(
        self,
        clips: Sequence[Clip],
        time_format: str | None,
        recorder_time_zone: str | None,
        time_zone: str | None,
    ) -> None:
        self._time_zone = parse_time_zone(time_zone, "time_zone")
        self.start_times: dict[str, datetime] = {}
        self.source_counts, self.warnings = Counter[str](), list[str]()
        for clip in clips:
            if start_time := read_start_time(
                clip.file_path, time_format=time_format, recorder_time_zone=recorder_time_zone
            ):
                self.start_times[clip.name] = start_time.time
                self.source_counts[start_time.source] += 1
                self.warnings += filter(None, [start_time.warning])
        if self._time_zone:
            self._require_time_zones(f"cannot be converted to {time_zone}")
        if time_format and not self.source_counts[TIME_FORMAT_SOURCE]:
            raise UserError(
                f"time_format is {time_format!r}, which matches no path, such as '{clips[0].name}'."
            )
        self.notices = []
        if names := [clip.name for clip in clips if clip.name not in self.start_times]:
            self.notices.append(
                f"{len(names):,} of {len(clips):,} recordings have no start time: "
                f"{format_names(names, 3)}. If their names contain one, state the order of its "
                "fields, as in --time_format=%y%m%d_%H%M%S or --time_format=%d-%m-%Y_%H%M."
            )
        if self.warnings:
            self.notices.append(
                f"Recordings with conflicting start times: {len(self.warnings):,}. "
                f"{self.warnings[0]} To use the file names, pass --time_format."
            )
        for notice in self.notices:
            logger.warning("%s", notice)

    def get_clock_time(self, name: str, offset_s: float) -> datetime | None:
        """Returns the time at `offset_s` in the recording `name`, if that has a start time."""
        if (start_time := self.start_times.get(name)) is None:
            return None
        offset = timedelta(seconds=offset_s)
        if start_time.tzinfo is None:
            return start_time + offset
        # Arithmetic in UTC is correct across a change to or from daylight saving time.
        return (start_time.astimezone(UTC) + offset).astimezone(
            self._time_zone or start_time.tzinfo
        )

    def select_common_time_zone(self) -> tzinfo | None:
        """Returns the zone in which to display all recordings, or None if all times are naive."""
        if not any(time.tzinfo for time in self.start_times.values()):
            return None
        self._require_time_zones("cannot be compared with those that have a time zone")
        return self._time_zone or min(self.start_times.values()).tzinfo

    def _require_time_zones(self, error_suffix: str) -> None:
        if names := [name for name, time in self.start_times.items() if not time.tzinfo]:
            raise UserError(
                f"the start times of {format_names(names, 3)} state no time zone, so they "
                f"{error_suffix}. Pass the zone of the recorder's clock, as in "
                "--recorder_time_zone=UTC or --recorder_time_zone=UTC+2."
            )


class ActivityRecorder:
    """Collects the windows of `Predictor.predict_windows`, at 24 bytes each."""

    def __init__(
        self, model: Model, clock: RecordingClock, window_s: float, hop_s: float | None
    ) -> None:
        self._model, self._clock, self._time_zone = model, clock, clock.select_common_time_zone()
        self._window_description = f"{window_s:g} s long, every {hop_s or window_s:g} s"
        self._class_indices = {name: index for index, name in enumerate(model.classes)}
        self._level_shift_detector = LevelShiftDetector(model.predictor.level_summary)
        self._timelines: list[RecordingTimeline] = []
        self._window_values = array("d")  # of the current recording: start, end and category
        self._errors: dict[str, str] = {}  # by recording
        self._warnings: dict[str, str] = {}  # one for each recording
        self._has_ood_decisions = False

    def add_event(self, event: PredictionEvent) -> None:
        if event.error is not None:
            self._errors.setdefault(event.name, str(event.error))
        if event.integrity_warning:
            self._warnings[event.name] = event.integrity_warning
        if isinstance(event, TimelineEnd):
            self._finish_recording(event.name)
        elif event.error is None:
            assert event.start_s is not None and event.end_s is not None
            self._window_values.extend((event.start_s, event.end_s, self._get_category(event)))
            self._has_ood_decisions |= event.familiar is not None
            self._level_shift_detector.add_prediction(event)
            if event.warning:
                self._warnings.setdefault(event.name, event.warning)

    def write_report(self, path: Path) -> Activity:
        from asc_jax.report.activity import write_activity_page  # `predict` rarely needs Jinja.

        if not self._timelines:
            raise UserError(next(iter(self._errors.values()), "audio is empty. Pass a recording."))
        # `path` may have been created or replaced during prediction.
        commit.require_replaceable_path(path, ACTIVITY_PAGE, "the report")
        activity = summarise_activity(self._timelines, self._model.classes, self._time_zone)
        warnings = [*self._errors.values(), *self._clock.warnings, *self._warnings.values()]
        if (omitted_count := len(warnings) - _MAX_LISTED_WARNING_COUNT) > 0:
            warnings[_MAX_LISTED_WARNING_COUNT:] = [f"(And {omitted_count:,} more.)"]
        sources = (f"{name} ({count:,})" for name, count in self._clock.source_counts.items())
        write_activity_page(
            path,
            activity,
            self._timelines,
            notices=self._list_notices(activity),
            has_ood_decisions=self._has_ood_decisions,
            details={
                "Model": self._model.ensemble.saved_model.config["name"],
                "Windows": self._window_description,
                "Start times": ", ".join(sources) or "none",
            },
            warnings=warnings,
        )
        return activity

    def _get_category(self, window: ClipPrediction) -> int:
        """Returns an index into `Activity.categories`."""
        if window.level_db is None:
            return len(self._class_indices) + 1
        if window.familiar is False:
            return len(self._class_indices)
        return self._class_indices[window.label]

    def _finish_recording(self, name: str) -> None:
        if self._window_values:
            start_s, end_s, categories = np.reshape(self._window_values, (-1, 3)).T
            windows = Spans(start_s, end_s, categories.astype(int))
            start_time = self._clock.start_times.get(name)
            self._timelines.append(RecordingTimeline(name, start_time, windows))
        self._window_values = array("d")

    def _list_notices(self, activity: Activity) -> list[str]:
        notices = [*self._model.notices, *self._clock.notices]
        notices += filter(None, [self._level_shift_detector.get_warning()])
        if self._errors:
            notices.append(
                f"Recordings that could not be read completely: {len(self._errors):,}. "
                "Their audio is missing from this page: see the warnings below."
            )
        if activity.overlap_s:
            notices.append(
                f"Recordings overlap in time by {activity.overlap_s:,.0f} s, and are pooled. "
                "If they come from several recorders, write one report for each."
            )
        return notices
