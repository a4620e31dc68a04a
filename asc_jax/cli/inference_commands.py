"""The commands that apply or export a saved model: `predict`, `embed` and `export`."""

import argparse
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

from asc_jax.cli import runtime, stdin, timelines
from asc_jax.cli.prediction_table import (
    EventBatch,
    InputCursor,
    PredictionTable,
    require_replaceable_table,
)
from asc_jax.data.corpus import Clip
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.errors import UserError
from asc_jax.experiment.monitoring import ACTIVITY_PAGE, ActivityRecorder, RecordingClock
from asc_jax.inference.embedding import embed_clips
from asc_jax.inference.export import ONNX_FILE, require_export_support
from asc_jax.inference.input_checks import LevelShiftDetector
from asc_jax.inference.model import Model, load_model, to_clips
from asc_jax.inference.predictions import ClipPrediction, PredictionEvent, TimelineEnd
from asc_jax.inference.predictor import require_valid_window
from asc_jax.inference.segments import require_valid_smoothing
from asc_jax.progress import logger, track_progress
from asc_jax.storage import commit, files

_EMBEDDING_FILE = commit.FileType.from_signature("embedding file", rb"(?s)PK.{28}filename\.npy")
_OOD_DESCRIPTION = "out-of-distribution (unlike the model's training audio)"
_NO_DETECTOR_MESSAGE = (
    "has no out-of-distribution detector: an earlier version trained it, its system has no "
    "embedding, or it had too few training clips or groups"
)


def handle_predict(flags: argparse.Namespace) -> int:
    """Returns 1 if a recording is unreadable, and 128 + N if signal N ends a live recording."""
    is_timeline, is_live = flags.window_s is not None, stdin.CLIP_NAME in flags.audio
    _validate_predict_flags(flags, is_timeline=is_timeline, is_live=is_live)
    clips, output_paths = _resolve_paths(flags, is_timeline=is_timeline, is_live=is_live)
    cursor = InputCursor(clips, is_timeline=is_timeline)
    clock = recorder = None
    if flags.report or flags.clock_time:
        clock = RecordingClock(clips, flags.time_format, flags.recorder_time_zone, flags.time_zone)
    model = _load_model(flags)
    _validate_ood_detector(model, flags.unknown, flags.window_s)
    if flags.ood_score and not model.ensemble.has_ood_detector:
        logger.warning("The column ood_score is blank, because the model has no detector.")
    if clock and flags.report:
        recorder = ActivityRecorder(model, clock, flags.window_s, flags.hop_s)

    with contextlib.ExitStack() as stack:
        received_signals = stack.enter_context(stdin.end_input_on_signal()) if is_live else []
        table = PredictionTable(model, flags, cursor, stack, clock, is_live=is_live)
        batches = table.write_batches(_predict_batches(model, flags, clips, cursor))
        events: Iterable[PredictionEvent] = itertools.chain.from_iterable(batches)
        if not is_live:
            label, total = ("windows", None) if is_timeline else ("clips", len(clips))
            events = track_progress(events, label, total=total)
        event_logger = _EventLogger(model, is_live=is_live)
        writers = (timelines.TimelineWriter(model, paths, flags, stack) for paths in output_paths)
        timeline_writer = next(writers, None)
        try:
            for event in events:
                event_logger.log_event(event)
                if recorder:
                    recorder.add_event(event)
                if timeline_writer:
                    timeline_writer.add_event(event)
                if isinstance(event, TimelineEnd):
                    timeline_writer = next(writers, None)
            event_logger.log_level_shift()
        finally:
            if is_live:  # Its rows cannot be recomputed, so they are also committed after an error.
                table.commit_live_rows()
        if failure_count := len(event_logger.failed_names):
            logger.error("%d of %d recordings could not be read.", failure_count, len(clips))
        if event_logger.row_count and not is_live:
            if recorder:  # Committing the rows deletes the journal, from which a retry resumes.
                recorder.write_report(flags.report)
                logger.info("Report: %s", flags.report)
            table.commit_rows(is_complete=not failure_count)
    return 128 + received_signals[0] if received_signals else int(failure_count > 0)


def handle_embed(flags: argparse.Namespace) -> None:
    source_count = sum(value is not None for value in (flags.model, flags.config, flags.index))
    if source_count != 1 or (flags.overrides and flags.config is None):
        raise UserError(
            "embed takes either --model=RUN, --index=INDEX, or --config=NAME with any overrides."
        )
    commit.require_replaceable_path(flags.output, _EMBEDDING_FILE, "--output")
    options = {"window_s": flags.window_s, "channel": flags.channel}
    if flags.model:
        embeddings = _load_model(flags).embed(flags.audio, **options)
    elif flags.index:
        from asc_jax.index import embed_audio, load_index

        runtime.configure_jax(flags)
        embeddings = embed_audio(load_index(flags.index), flags.audio, **options)
    else:
        from asc_jax import settings
        from asc_jax.systems.registry import build_system

        clips = to_clips(flags.audio, None, allow_tables=True)
        runtime.configure_jax(flags)
        config = settings.apply_overrides(settings.load_config(flags.config), flags.overrides)
        system = build_system(config)
        embeddings = embed_clips(system, None, clips, **options)
        for notice in system.notices:
            logger.warning("%s", notice)
    files.write_arrays(flags.output, embeddings)
    logger.info("Wrote %s, with the arrays %s.", flags.output, ", ".join(embeddings))


def handle_export(flags: argparse.Namespace) -> None:
    require_export_support(flags.window_s)
    commit.require_replaceable_path(flags.output, ONNX_FILE, "--output")
    model = _load_model(flags)
    rate_hz = model.ensemble.resolve_input_rate(flags.rate_hz)
    logger.info("Converting to ONNX, and verifying the result against the model.")
    result = model.export(
        flags.output, window_s=flags.window_s, rate_hz=flags.rate_hz, batch_axis=flags.batch_axis
    )
    if "familiar" not in result.output_names:
        reason, min_window_s = "its system has no pure_embed", model.ensemble.min_ood_duration_s
        if not model.ensemble.has_ood_detector:
            reason = "the model has no detector"
        elif result.window_s < min_window_s:
            reason = f"it requires --window_s of at least {min_window_s:.2f}"
        logger.warning("The file has no out-of-distribution output 'familiar': %s.", reason)
    logger.info(
        "Wrote %s (%.1f MB). Input: %g s of mono at %d Hz. Maximum probability error: %.0e.",
        *(flags.output, flags.output.stat().st_size / 1e6, result.window_s, rate_hz),
        result.max_difference,
    )


def _load_model(flags: argparse.Namespace) -> Model:
    """Configures JAX, loads `--model` and logs its notices."""
    runtime.configure_jax(flags)
    runtime.enable_trace_cache()
    model = load_model(flags.model, fold=flags.fold)
    for notice in model.notices:
        logger.warning("%s", notice)
    return model


def _validate_predict_flags(flags: argparse.Namespace, *, is_timeline: bool, is_live: bool) -> None:
    if not is_timeline and (flags.hop_s is not None or flags.plots or flags.segments or is_live):
        raise UserError("--hop_s, --plots, --segments and the input - require --window_s.")
    if flags.report and not is_timeline:
        raise UserError("--report requires --window_s, as in --window_s=10.")
    needs_clock = flags.report or flags.clock_time
    if needs_clock and is_live:
        raise UserError("--report and --clock_time require files, since - has no start time.")
    if (flags.time_format or flags.recorder_time_zone or flags.time_zone) and not needs_clock:
        raise UserError("--time_format and the time zones require --report or --clock_time.")
    if flags.smoothing_s is not None and not flags.segments:
        raise UserError("--smoothing_s requires --segments.")
    if is_live and len(flags.audio) > 1:
        raise UserError("- reads standard input, and cannot be combined with other audio.")
    require_valid_window(flags.window_s, flags.hop_s)
    require_valid_smoothing(flags.smoothing_s)
    if (label := flags.unknown) is not None and not (label.strip() and label.isprintable()):
        raise UserError(f"--unknown is {label!r}. Specify a label, as in --unknown=other.")
    if stdin.parse_raw_format(flags) and not is_live:
        raise UserError("--raw_format, --raw_rate_hz and --raw_channels require the input -.")
    if is_live:
        stdin.prepare_pipe()


def _resolve_paths(
    flags: argparse.Namespace, *, is_timeline: bool, is_live: bool
) -> tuple[Sequence[Clip], list[timelines.OutputPaths]]:
    """Returns the input clips and each timeline's output paths, which must be replaceable."""
    if is_live:
        clips: Sequence[Clip] = [Clip(stdin.CLIP_NAME, Path(stdin.CLIP_NAME))]
        output_paths = [timelines.choose_live_output_paths(flags)]
        flags.output = output_paths[0].table
    else:
        clips = find_audio(flags.audio)
        output_paths = timelines.choose_output_paths(flags, clips) if is_timeline else []
    if flags.output:
        require_replaceable_table(flags.output)
    if flags.report:
        commit.require_replaceable_path(flags.report, ACTIVITY_PAGE, "--report")
        if flags.report.resolve() in (
            path.resolve() for path in (flags.output, flags.segments) if path
        ):
            raise UserError(f"--report is {flags.report}, as is another output. Change one.")
    for paths in output_paths:
        timelines.require_replaceable_paths(paths)
    return clips, output_paths


def _validate_ood_detector(model: Model, ood_label: str | None, window_s: float | None) -> None:
    """Raises `UserError` if the model cannot apply `--unknown` to windows of `window_s`."""
    ensemble = model.ensemble
    if not ensemble.has_ood_detector:
        if ood_label is not None:
            raise UserError(
                f"this model {_NO_DETECTOR_MESSAGE}. For --unknown, train with --config=scenes."
            )
        logger.info("This model %s.", _NO_DETECTOR_MESSAGE)
    elif ood_label and window_s:
        min_duration_s, clip_duration_s = ensemble.min_ood_duration_s, ensemble.median_clip_s or 0
        if window_s < min_duration_s:
            raise UserError(
                f"--unknown requires --window_s of at least {min_duration_s:.3g}, not "
                f"{window_s:g}: this model makes no out-of-distribution decision for shorter audio."
            )
        if not min_duration_s and window_s < 0.75 * clip_duration_s:
            logger.warning(
                "This model has a single out-of-distribution threshold, for clips of %.3g s. "
                "Shorter in-distribution windows often exceed it. Train the model again.",
                clip_duration_s,
            )


def _predict_batches(
    model: Model, flags: argparse.Namespace, clips: Sequence[Clip], cursor: InputCursor
) -> Iterator[EventBatch]:
    """Yields predictions from the position of `cursor` at the first `next`, with `--unknown`."""
    is_live, predictor = stdin.CLIP_NAME in flags.audio, model.predictor
    remaining_clips = [stdin.open_clip(flags)] if is_live else clips[cursor.clip_index :]
    if flags.window_s is None:
        batches: Iterable[EventBatch] = predictor.predict_clips(remaining_clips, flags.channel)
    else:
        options = flags.window_s, flags.hop_s, flags.channel
        batches = itertools.chain.from_iterable(
            predictor.predict_windows(
                clip, *options, skip_count=cursor.window_index, is_live=is_live
            )
            for clip in remaining_clips
        )
    for batch in batches:
        yield [
            event._replace(label=flags.unknown) if flags.unknown and _is_ood(event) else event
            for event in batch
        ]


def _is_ood(event: PredictionEvent) -> TypeGuard[ClipPrediction]:
    return isinstance(event, ClipPrediction) and event.familiar is False


class _MessageCounter:
    """Counts one type of message within a recording, and rate-limits it for live audio."""

    def __init__(self) -> None:
        self.window_count, self.first_window = 0, ClipPrediction("")
        self._next_message_s = -math.inf

    def add_window(self, window: ClipPrediction, start_s: float) -> bool:
        """Counts `window`, and returns whether a message about it is due in a live recording."""
        self.first_window = self.first_window if self.window_count else window
        self.window_count += 1
        if is_due := start_s >= self._next_message_s:
            self._next_message_s = start_s + stdin.MESSAGE_INTERVAL_S
        return is_due


class _EventLogger:
    """Logs errors, warnings and OOD decisions: for each clip, or summarised for each timeline."""

    def __init__(self, model: Model, *, is_live: bool) -> None:
        self.row_count, self.failed_names = 0, set[str]()
        self._is_live, self._has_logged_level_shift = is_live, False
        self._level_shift_detector = LevelShiftDetector(model.predictor.level_summary)
        self._reset_timeline()

    def log_event(self, event: PredictionEvent) -> None:
        if event.error is not None:
            logger.error("%s", event.error)
            self.failed_names.add(event.name)
        if event.integrity_warning:
            logger.warning("%s", event.integrity_warning)
        if isinstance(event, TimelineEnd):
            self._log_timeline_summary(event.name)
            self._reset_timeline()
        elif event.error is None:
            self.row_count += 1
            self._level_shift_detector.add_prediction(event)
            if self._is_live:
                self.log_level_shift()
            if event.start_s is None:
                self._log_clip(event)
            else:
                self._log_window(event, event.start_s)

    def log_level_shift(self) -> None:
        """Warns, at most once, if the input's overall level differs from the training audio's."""
        if not self._has_logged_level_shift and (text := self._level_shift_detector.get_warning()):
            self._has_logged_level_shift = True
            logger.warning("%s", text)

    def _reset_timeline(self) -> None:
        self._window_count = 0
        self._ood_counter, self._warning_counter = _MessageCounter(), _MessageCounter()

    def _log_clip(self, prediction: ClipPrediction) -> None:
        if _is_ood(prediction):
            logger.info("'%s' is %s.", prediction.name, _OOD_DESCRIPTION)
        if prediction.warning:
            logger.warning("%s", prediction.warning)

    def _log_window(self, window: ClipPrediction, start_s: float) -> None:
        self._window_count += 1
        if _is_ood(window) and self._ood_counter.add_window(window, start_s) and self._is_live:
            logger.info("'%s' at %.10g s is %s.", window.name, start_s, _OOD_DESCRIPTION)
        has_warning = window.warning and window.warning != window.integrity_warning
        if has_warning and self._warning_counter.add_window(window, start_s) and self._is_live:
            logger.warning("%s", window.warning)

    def _log_timeline_summary(self, name: str) -> None:
        if ood_count := self._ood_counter.window_count:
            logger.info(
                "In '%s', %d of %d windows are %s. The first is at %.10g s.",
                *(name, ood_count, self._window_count, _OOD_DESCRIPTION),
                self._ood_counter.first_window.start_s,
            )
        if warning_count := self._warning_counter.window_count:
            logger.warning(
                "%s (%d of %d windows have a warning.)",
                *(self._warning_counter.first_window.warning, warning_count, self._window_count),
            )
