"""The Python interface to a saved model."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from asc_jax import threads
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.live import ChunkDecoder
from asc_jax.data.audio.reading import MAX_CHANNEL_COUNT
from asc_jax.data.corpus import Clip
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.data.sources.layouts import is_table_file, read_clip_table
from asc_jax.errors import UserError
from asc_jax.inference import predictions
from asc_jax.inference.embedding import embed_clips
from asc_jax.inference.ensemble import SingleEnsemble, build_ensemble
from asc_jax.inference.export import ExportResult, export_onnx
from asc_jax.inference.input_checks import LevelShiftDetector
from asc_jax.inference.predictions import ClipPrediction, Prediction, PredictionEvent
from asc_jax.inference.predictor import Predictor, require_valid_window
from asc_jax.storage.files import to_local_path
from asc_jax.storage.models import SavedModel, read_model


class Model:
    """A trained model, as `load_model` returns it. It is thread-safe, and writes no cache.

    An `audio` argument is a path, a directory, the bytes of a file, a binary file object or an
    array, or a list of those. An array is `[samples]` or `[samples, channels]`, of floats from -1
    to 1 or of integers.

    Attributes:
      classes: The class names, in the order of the probabilities.
      folds: The numbers of the folds whose models are averaged.
      notices: Caveats that apply to every prediction, such as training on synthetic data.
    """

    def __init__(self, saved_model: SavedModel, fold: int | None = None) -> None:
        if fold is not None and fold not in saved_model.folds:
            raise UserError(f"the model has no fold {fold}. Use one of {list(saved_model.folds)}.")
        self.classes = list(saved_model.classes)
        self.notices = list(saved_model.notices)
        self.folds = list(saved_model.folds) if fold is None else [fold]
        self.ensemble = build_ensemble(saved_model)
        self.predictor = Predictor(self.ensemble, self.folds)
        self._fold = fold

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.ensemble.saved_model, self._fold)

    @property
    def rate_hz(self) -> int:
        """The default sample rate of the input to `apply`, which needs no resampling."""
        return self.ensemble.rate_hz

    def apply(self, wave: ArrayLike, *, rate_hz: int | None = None) -> jax.Array:
        """Computes `predict` as a pure JAX function, for use under `jit`, `vmap` and `grad`.

        Args:
          wave: One waveform, `[samples]` or `[samples, channels]`, of floats from -1 to 1.
          rate_hz: Its sample rate, a static value from 4,000 to 192,000. The default is
            `Model.rate_hz`.

        Returns:
          The probabilities, `[classes]`.
        """
        threads.require_unforked_process()
        waveform, rate_hz = jnp.asarray(wave), self.ensemble.resolve_input_rate(rate_hz)
        waveform = waveform[:, None] if waveform.ndim == 1 else waveform
        shape, is_float = waveform.shape, jnp.issubdtype(waveform.dtype, jnp.floating)
        has_valid_shape = len(shape) == 2 and 1 <= shape[1] <= min(shape[0], MAX_CHANNEL_COUNT)
        if not (has_valid_shape and is_float):
            raise UserError(
                "wave must be one clip as floats, [samples] or [samples, channels], but is "
                f"{waveform.dtype}{list(np.shape(wave))}. Use jax.vmap for a batch."
            )
        inputs = self.ensemble.pure_extract(waveform.astype(jnp.float32), rate_hz)
        return self.ensemble.pure_predict(inputs, self.folds)

    def predict(
        self, audio: Any, *, rate_hz: int | None = None, channel: int | None = None
    ) -> Prediction:
        """Classifies each clip.

        Args:
          audio: One clip or several.
          rate_hz: The sample rate of any arrays in `audio`.
          channel: The only channel to use, counted from 1. The default is all channels.

        Returns:
          A `Prediction` with one row per clip.

        Raises:
          UserError: If a clip cannot be read.
        """
        batches = self.predictor.predict_clips(to_clips(audio, rate_hz), channel)
        return self._collect_predictions(batches)

    def timeline(
        self,
        audio: Any,
        *,
        window_s: float,
        hop_s: float | None = None,
        rate_hz: int | None = None,
        channel: int | None = None,
    ) -> Prediction:
        """Classifies sliding windows of each recording.

        Args:
          audio: One recording or several.
          window_s: The length of a window.
          hop_s: The time between the starts of windows. The default is `window_s`.
          rate_hz: The sample rate of any arrays in `audio`.
          channel: The only channel to use, counted from 1. The default is all channels.

        Returns:
          A `Prediction` with one row per window, and `start_s` and `end_s` set.
        """
        clips, predictor = to_clips(audio, rate_hz), self.predictor
        timelines = (predictor.predict_windows(clip, window_s, hop_s, channel) for clip in clips)
        return self._collect_predictions(itertools.chain.from_iterable(timelines))

    def stream(
        self,
        chunks: Iterable[ArrayLike],
        *,
        rate_hz: int,
        window_s: float,
        hop_s: float | None = None,
        channel: int | None = None,
    ) -> Iterator[ClipPrediction]:
        """Classifies the windows of `timeline` for live audio, each as soon as it is complete.

        Args:
          chunks: Arrays of any length, `[samples]` or `[samples, channels]`. It may be infinite.
          rate_hz: The sample rate of `chunks`.
          window_s: The length of a window.
          hop_s: The time between the starts of windows. The default is `window_s`.
          channel: The only channel to use, counted from 1. The default is all channels.

        Returns:
          A lazy iterator with one `ClipPrediction` per window.
        """
        require_valid_window(window_s, hop_s)

        def generate_predictions() -> Iterator[ClipPrediction]:
            decoder = ChunkDecoder(chunks, rate_hz, max_channel_count=MAX_CHANNEL_COUNT)
            clip = Clip(decoder.name, decoder)
            batches = self.predictor.predict_windows(clip, window_s, hop_s, channel, is_live=True)
            yield from predictions.select_predictions(predictions.flatten_batches(batches))

        return generate_predictions()

    def embed(
        self,
        audio: Any,
        *,
        window_s: float | None = None,
        rate_hz: int | None = None,
        channel: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Computes each clip's embeddings. Learned ones, such as i-vectors, use the first fold.

        Args:
          audio: One clip or several, or the path of a table of clips.
          window_s: The length of a window. By default, each clip gets one row.
          rate_hz: The sample rate of any arrays in `audio`.
          channel: The only channel to use, counted from 1. The default is all channels.

        Returns:
          "filename", `[rows]`, and a `[rows, width]` array for each layer or channel. For windows
          and segments, also "start_s" and "end_s", `[rows]`.
        """
        if not isinstance(self.ensemble, SingleEnsemble):
            raise UserError("a fused model has no embedding. Use one of the runs that it fuses.")
        arrays = self.ensemble.saved_model.folds[self.folds[0]].arrays
        system = self.ensemble.get_fold_system(self.folds[0])
        clips = to_clips(audio, rate_hz, allow_tables=True)
        return embed_clips(system, arrays, clips, channel, window_s)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        window_s: float | None = None,
        rate_hz: int | None = None,
        batch_axis: bool = False,
    ) -> ExportResult:
        """Writes `apply` as an ONNX file, if ONNX Runtime reproduces the model's predictions.

        Args:
          path: The output file. An existing file is replaced only if it is an earlier export.
          window_s: The length of the mono input. The default is the median training clip length.
          rate_hz: The sample rate of the input, from 4,000 to 192,000, which the file resamples.
            The default is `Model.rate_hz`.
          batch_axis: Whether the input and the outputs have a leading axis of any size.

        Returns:
          The window length, the output names, and the largest error in the check.
        """
        path = to_local_path(path)
        return export_onnx(self.ensemble, self.folds, path, window_s, rate_hz, batch_axis)

    def _collect_predictions(self, batches: Iterable[Sequence[PredictionEvent]]) -> Prediction:
        rows, warnings = [], []
        level_shift = LevelShiftDetector(self.predictor.level_summary)
        for event in predictions.flatten_batches(batches):
            warnings.append(event.integrity_warning)
            if isinstance(event, ClipPrediction):
                rows.append(event)
                warnings.append(event.warning)
                level_shift.add_prediction(event)
        decisions = [row.familiar for row in rows]
        has_decisions = self.ensemble.has_ood_detector and set(decisions) != {None}
        is_in_distribution = np.array([decision is not False for decision in decisions], bool)
        return Prediction(
            labels=[row.label for row in rows],
            probabilities=np.reshape([row.probabilities for row in rows], (-1, len(self.classes))),
            classes=list(self.classes),
            names=[row.name for row in rows],
            warnings=list(filter(None, [*warnings, level_shift.get_warning()])),
            start_s=[row.start_s for row in rows],
            end_s=[row.end_s for row in rows],
            familiar=is_in_distribution if has_decisions else None,
            ood_scores=np.array([row.ood_score for row in rows], float) if has_decisions else None,
        )


def load_model(path: str | os.PathLike[str], *, fold: int | None = None) -> Model:
    """Loads a trained model.

    Args:
      path: A run's directory, or the `model` directory in it.
      fold: The number of the only fold model to use. The default averages all folds.

    Returns:
      The model.
    """
    return Model(read_model(to_local_path(path)), fold)


def to_clips(audio: Any, rate_hz: int | None, *, allow_tables: bool = False) -> list[Clip]:
    """Converts any `audio` argument of `Model` to a list of clips."""
    is_single_clip = (
        isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview)
        or hasattr(audio, "read")
        or (hasattr(audio, "ndim") and np.asarray(audio).dtype.kind not in "OU")  # not of paths
    )
    sources = audio if isinstance(audio, Iterable) and not is_single_clip else [audio]
    clips: list[Clip] = []
    for index, source in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            is_table = allow_tables and is_table_file(Path(source))
            clips += read_clip_table(Path(source)) if is_table else find_audio([source])
        elif isinstance(source, bytes | bytearray | memoryview):
            clips.append(Clip(f"file {index}", io.BytesIO(source)))
        elif hasattr(source, "read"):
            clips.append(Clip(str(getattr(source, "name", f"file {index}")), source))
        elif not getattr(source, "ndim", 0):
            raise UserError(
                "audio must be a path, bytes, a file object or an array, "
                f"not {type(source).__name__}."
            )
        elif rate_hz is None:
            raise UserError("audio is an array, which has no sample rate. Pass rate_hz.")
        else:
            clips.append(Clip(f"array {index}", Samples(source, rate_hz)))
    return clips
