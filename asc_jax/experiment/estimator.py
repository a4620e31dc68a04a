"""Wraps any config as a scikit-learn classifier."""

import copy
import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from asc_jax import settings
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import probe_audio
from asc_jax.data.checks import can_cross_validate
from asc_jax.data.corpus import FILE_DIGEST_LENGTH, Clip
from asc_jax.data.file_checks import check_files
from asc_jax.data.folds import make_folds
from asc_jax.errors import UserError
from asc_jax.experiment import protocol
from asc_jax.experiment.distillation import load_teacher
from asc_jax.experiment.source_runs import fit_from_sources, load_initial_run
from asc_jax.experiment.train import build_validated_system
from asc_jax.inference.model import Model, to_clips
from asc_jax.inference.predictions import Prediction
from asc_jax.storage.files import to_local_path
from asc_jax.storage.models import ALL_CLIPS_FOLD, SavedModel
from asc_jax.storage.outcomes import NO_TEST_SET_NOTICE
from asc_jax.storage.store import Store
from asc_jax.systems.extraction import open_shared_cache
from asc_jax.systems.registry import reject_unused_keys

_SUPPORTED_DATA_KEYS = ("data.split_seed", "data.tuning_share", "protocol.refit")


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of audio. Each sample of `X` is one clip: a path or an array.

    `X` is any iterable of samples, or a table with one column of them. The rows of a 2-D array are
    mono clips. Warnings about clips, such as silence, go to `warnings.warn`.

    Attributes:
      config: The name of a built-in config, the path of a config file, or a `ConfigDict`.
      rate_hz: The sample rate of any arrays in `X`.
      overrides: Config values by dotted key.
      classes_: After `fit`, the sorted labels.
      model_: After `fit`, the `Model`, as `load_model` would return it.
    """

    def __init__(
        self,
        config: str | ConfigDict = "scenes",
        rate_hz: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.config = config
        self.rate_hz = rate_hz
        self.overrides = overrides

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Selects hyperparameters on a validation split, and then refits on all clips.

        If no accuracy could be measured on this data, as with one group or one clip per class, it
        still fits the model. It then warns, and adds the message to `model_.notices`.

        Args:
          X: The training clips.
          y: Their labels, `[clips]`.
          groups: Their recording sites or recordings, `[clips]`. No group is in both the training
            set and the validation set.

        Returns:
          This classifier.
        """
        config, labels = self._build_config(), column_or_1d(y, warn=True)
        samples = _list_samples(X)
        check_consistent_length(samples, labels, groups)
        check_classification_targets(labels)
        classes = np.unique(labels)
        if len(classes) < 2:
            raise UserError("y has one class, but training requires at least two.")
        system, class_names = build_validated_system(config), tuple(sorted(map(str, classes)))
        group_names = [""] * len(labels) if groups is None else column_or_1d(groups)
        clips = _add_digests(to_clips(samples, self.rate_hz))
        clips = [
            clip._replace(label=str(label), group=str(group))
            for clip, label, group in zip(clips, labels, group_names, strict=True)
        ]
        split = protocol.draw_validation_split(ALL_CLIPS_FOLD, clips, [], config)
        protocol.require_clip_limit(system, [split])
        notices, data = system.notices, config.data
        folds = make_folds(clips, fold_count=data.fold_count, seed=data.split_seed)
        if not can_cross_validate(clips, folds):
            warnings.warn(NO_TEST_SET_NOTICE, stacklevel=2)
            notices = (*notices, NO_TEST_SET_NOTICE)
            split = split._replace(refit=clips if split.validation else None)
        sources = load_teacher(config, class_names), load_initial_run(system)
        with open_shared_cache(config) as cache, tempfile.TemporaryDirectory() as directory:
            context = protocol.RunContext(system, class_names, cache)
            protocol.fill_feature_cache(context, [split])
            fold, _ = fit_from_sources(sources, context, split, Store(Path(directory)))
        fold_models = {ALL_CLIPS_FOLD: fold}
        model = SavedModel(config.to_dict(), class_names, notices, system.assets, fold_models)
        self.classes_, self.model_ = classes, Model(model)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predicts the class probabilities of each clip.

        Args:
          X: The clips.

        Returns:
          `[clips, classes]`, in the order of `classes_`.
        """
        prediction = self._predict_clips(X)
        columns = [prediction.classes.index(str(label)) for label in self.classes_]
        return prediction.probabilities[:, columns]

    def predict(self, X: Any) -> np.ndarray:
        """Predicts the label of each clip.

        Args:
          X: The clips.

        Returns:
          Elements of `classes_`, `[clips]`.
        """
        class_names = self._predict_clips(X).labels
        class_indices = {str(label): index for index, label in enumerate(self.classes_)}
        return self.classes_[[class_indices[name] for name in class_names]]

    def _predict_clips(self, X: Any) -> Prediction:
        check_is_fitted(self)
        prediction = self.model_.predict(_list_samples(X), rate_hz=self.rate_hz)
        for message in prediction.warnings:
            warnings.warn(message, stacklevel=3)
        return prediction

    def _build_config(self) -> ConfigDict:
        config = copy.deepcopy(self.config) if isinstance(self.config, ConfigDict) else None
        config = config or settings.load_config(str(self.config))
        overrides = {key: str(value) for key, value in (self.overrides or {}).items()}
        config = settings.apply_overrides(config, overrides)
        for key in overrides:
            if key.startswith(("data.", "protocol.")) and key not in _SUPPORTED_DATA_KEYS:
                raise UserError(
                    f"config.{key} has no effect, because fit takes the data from X. "
                    "Remove it from overrides."
                )
        reject_unused_keys(config, overrides)
        return config


def _list_samples(X: Any) -> list[Any]:
    """Returns the samples of `X`, each of which is one clip."""
    is_single_file = isinstance(X, str | bytes | os.PathLike) or hasattr(X, "read")
    if is_single_file or not isinstance(X, Iterable):
        raise UserError(
            f"X must be a list of clips, but is one {type(X).__name__}. For one clip, pass [X]."
        )
    # Iterating over a DataFrame would yield its column names.
    rows = np.asarray(X) if hasattr(X, "__array__") else X
    samples = [_get_sample(row) for row in rows]
    for sample in samples:
        if isinstance(sample, str | os.PathLike) and to_local_path(sample).is_dir():
            raise UserError(f"each sample of X must be one clip, but '{sample}' is a directory.")
    return samples


def _get_sample(row: Any) -> Any:
    """Returns the only cell of a table's row. A path or a waveform is returned unchanged."""
    is_object_array = isinstance(row, np.ndarray) and row.dtype.kind in "OU"
    if not (is_object_array or isinstance(row, list | tuple)):
        return row
    if len(row) != 1:
        raise UserError(
            f"X must have one column of paths or arrays, but has a row of {len(row)} values. "
            "Select that column, or pass waveforms as numeric NumPy arrays."
        )
    return row[0]


def _add_digests(clips: list[Clip]) -> list[Clip]:
    """Sets each clip's digest, which is its cache key and keeps duplicates in the same split."""
    file_clips = [clip for clip in clips if isinstance(clip.path, Path)]
    file_clips, problems = check_files(file_clips) if file_clips else ([], {})
    for problem in problems.values():
        if problem.is_fatal:
            raise UserError(problem.message)
        warnings.warn(problem.message, stacklevel=3)
    files = iter(file_clips)
    return [
        next(files) if isinstance(clip.path, Path) else _add_array_digest(clip) for clip in clips
    ]


def _add_array_digest(clip: Clip) -> Clip:
    if not isinstance(samples := clip.path, Samples):
        raise UserError("X contains a file object, but fit requires paths or arrays.")
    array = np.ascontiguousarray(samples.array)
    hasher = hashlib.sha256(f"{array.shape} {array.dtype} {samples.rate_hz}".encode())
    hasher.update(array.data)
    digest = hasher.hexdigest()[:FILE_DIGEST_LENGTH]
    return clip._replace(digest=digest, **probe_audio(samples)._asdict())
