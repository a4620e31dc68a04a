"""Streams batches of predictions for clips, and for the windows of recordings and live audio."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax import devices
from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.data.audio.metering import Meter
from asc_jax.data.audio.reading import read_windows, zero_invalid_samples
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError, require_range
from asc_jax.inference import input_checks
from asc_jax.inference.ensemble import Ensemble, EnsembleInput
from asc_jax.inference.predictions import ClipPrediction, PredictionEvent, TimelineEnd
from asc_jax.systems.conditioning import make_reader
from asc_jax.systems.extraction import group_into_batches

MAX_WINDOW_S = 600

# These limits trade throughput against how often rows are printed and saved.
_MAX_BATCH_CLIP_COUNT = 32
_MAX_BATCH_DURATION_S = 600
_BYTES_PER_SECOND = 2**18  # of audio; both limits scale up with an accelerator's memory


class _PendingClip(NamedTuple):
    """A clip or window that has not been scored yet."""

    prediction: ClipPrediction
    inputs: EnsembleInput = ()
    duration_s: float = 0.0


class Predictor:
    """Predicts with the models of `fold_numbers`, and checks the input audio."""

    # The rounding of a score can depend on its batch. Batch boundaries depend only on the audio, so
    # a job that resumes after any batch is bit-identical to an uninterrupted one. On an
    # accelerator, where feature extraction is batched too, they agree within rounding.

    def __init__(self, ensemble: Ensemble, fold_numbers: Sequence[int]) -> None:
        self._ensemble, self._fold_numbers = ensemble, fold_numbers
        folds = [ensemble.saved_model.folds[number] for number in fold_numbers]
        self._bandwidth_hz = min(fold.band_hz for fold in folds)
        self.level_summary = input_checks.merge_level_summaries(fold.levels for fold in folds)

    def predict_clips(
        self, clips: Iterable[Clip], channel: int | None = None
    ) -> Iterator[list[ClipPrediction]]:
        """Yields the predictions in order. That of an unreadable clip has `error` set."""
        requests = ((ClipPrediction(clip.name), clip) for clip in clips)
        pending_clips = map_batched(self._extract_clip, requests, channel)
        return map(self._score_batch, _group_clips(pending_clips))

    def predict_windows(
        self,
        clip: Clip,
        window_s: float,
        hop_s: float | None = None,
        channel: int | None = None,
        *,
        skip_count: int = 0,
        is_live: bool = False,
    ) -> Iterator[Sequence[PredictionEvent]]:
        """Yields the windows of `clip` after the first `skip_count`, then `[TimelineEnd]`."""
        require_valid_window(window_s, hop_s)
        read_error, meter = None, Meter()

        def generate_requests() -> Iterator[tuple[ClipPrediction, Clip]]:
            nonlocal read_error
            # A `Meter` rejects non-finite samples, which live audio may contain.
            windows = read_windows(
                clip.path, window_s, hop_s=hop_s, channel=channel, meter=None if is_live else meter
            )
            try:
                for start_s, end_s, samples in itertools.islice(windows, skip_count, None):
                    prediction = ClipPrediction(clip.name, start_s=start_s, end_s=end_s)
                    if is_live:
                        warning = zero_invalid_samples(np.asarray(samples.array))
                        prediction = _add_warning(prediction, warning)
                        prediction = prediction._replace(integrity_warning=prediction.warning)
                    yield prediction, Clip(clip.name, samples)
            except UserError as error:
                read_error = error

        # Live audio has no prefetch and no batching: a window is consumed before the next is read.
        prefetch_s = devices.get_batch_size(_BYTES_PER_SECOND, min_size=MAX_WINDOW_S)
        prefetch_count = 0 if is_live else int(prefetch_s / window_s)
        requests = generate_requests()
        pending_clips = map_batched(self._extract_clip, requests, max_pending_count=prefetch_count)
        yield from map(self._score_batch, _group_clips(pending_clips, is_live=is_live))
        integrity_warning = input_checks.get_integrity_warning(clip.name, meter)
        yield [TimelineEnd(clip.name, read_error, integrity_warning)]

    @to_batchable
    async def _extract_clip(
        self, request: tuple[ClipPrediction, Clip], channel: int | None = None
    ) -> _PendingClip:
        (prediction, clip), monitor = request, input_checks.InputMonitor(self._bandwidth_hz)
        try:
            reader = make_reader(clip, channel=channel, meter=monitor)
            inputs = await run_batched(self._ensemble.extract_input, reader)
        except UserError as error:
            return _PendingClip(prediction._replace(error=error))
        integrity_warning = input_checks.get_integrity_warning(prediction.name, monitor)
        prediction = _add_warning(prediction, monitor.get_warning())._replace(
            integrity_warning=prediction.integrity_warning or integrity_warning,
            level_db=monitor.compute_level_db(),
        )
        return _PendingClip(prediction, inputs, monitor.duration_s)

    def _score_batch(self, batch: list[_PendingClip]) -> list[ClipPrediction]:
        predictions = [clip.prediction for clip in batch]
        valid_indices = [index for index, clip in enumerate(batch) if not clip.prediction.error]
        if not valid_indices:
            return predictions
        inputs = [batch[index].inputs for index in valid_indices]
        scores, distances = self._ensemble.score_batch(inputs, self._fold_numbers, detect_ood=True)
        for row, index in enumerate(valid_indices):
            distance = 0 if distances is None else distances[row]
            class_index = scores.predicted[row]
            prediction = predictions[index]._replace(
                label=self._ensemble.saved_model.classes[class_index],
                probabilities=np.asarray(scores.probabilities[row]),
                familiar=bool(distance <= 1) if distance else None,
                ood_score=float(distance) or None,
            )
            if self.level_summary is not None:
                warning = input_checks.get_level_warning(
                    prediction.level_db, self.level_summary[class_index], prediction.label
                )
                prediction = _add_warning(prediction, warning)
            predictions[index] = prediction
        return predictions


def require_valid_window(window_s: float, hop_s: float | None) -> None:
    require_range("window_s", window_s, 0.01, MAX_WINDOW_S)
    require_range("hop_s", hop_s, 0.01, 1e6)


def _add_warning(prediction: ClipPrediction, warning: str | None) -> ClipPrediction:
    """Sets `warning`, prefixed with the clip's name and time, unless there is one already."""
    if prediction.warning or not warning:
        return prediction
    time_text = "" if prediction.start_s is None else f" at {prediction.start_s:.10g} s"
    return prediction._replace(warning=f"'{prediction.name}'{time_text} {warning}")


def _group_clips(
    clips: Iterable[_PendingClip], *, is_live: bool = False
) -> Iterator[list[_PendingClip]]:
    max_duration_s = devices.get_batch_size(_BYTES_PER_SECOND, min_size=_MAX_BATCH_DURATION_S)
    max_count = 1 if is_live else _MAX_BATCH_CLIP_COUNT * max_duration_s // _MAX_BATCH_DURATION_S
    return group_into_batches(
        clips,
        lambda clip: clip.inputs,
        lambda clip: clip.duration_s,
        max_count=max_count,
        max_duration_s=max_duration_s,
    )
