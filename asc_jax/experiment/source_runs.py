"""Finished runs that a new run learns from: a teacher, or the weights of a warm start.

Such a source must not have been trained on the new run's test set, or it would leak it.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from ml_collections import ConfigDict

from asc_jax.data.corpus import Clip, Corpus, format_names
from asc_jax.data.leakage import AudioSignatures, collect_signatures, find_leakage, merge_signatures
from asc_jax.errors import UserError
from asc_jax.experiment import protocol
from asc_jax.experiment.protocol import RunContext, Split
from asc_jax.inference.ensemble import SingleEnsemble
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.models import FoldModel, SavedModel, read_model
from asc_jax.storage.outcomes import EpochMetrics
from asc_jax.storage.runs import read_run
from asc_jax.storage.store import Store
from asc_jax.storage.weights import hash_tree
from asc_jax.systems import extraction
from asc_jax.systems.contract import System, WarmStart
from asc_jax.systems.fitting import FitResult

EMPTY_CORPUS = Corpus((), (), (), layout="", grouping="", fold_description="")


class SourceRun(abc.ABC):
    """The model of the finished run at the path `name`, with the new run's data."""

    role: ClassVar[str]  # for messages

    def __init__(
        self, name: str, config: ConfigDict, corpus: Corpus, evaluation: Corpus | None
    ) -> None:
        self.name, self.saved_model = name, read_model(files.to_local_path(name))
        # By fold; empty if the source was refitted on those clips.
        self._validation_digests = _read_validation_digests(name, self.saved_model)
        self.options = protocol.get_data_options(config)
        self.corpus, self.evaluation = corpus, evaluation or EMPTY_CORPUS

    @property
    def digest(self) -> str:
        """A hash of the source's configs and parameters."""
        return files.hash_json(list(map(_summarise_model, self.saved_model.walk_models())))

    @abc.abstractmethod
    def extend_context(self, context: RunContext, split: Split, checkpoints: Store) -> RunContext:
        """Returns `context` with the callback through which the fits of `split` use this run."""

    def collect_inherited_signatures(self, split: Split) -> list[AudioSignatures]:
        """Returns the audio that later leakage checks count as the new model's training audio."""
        return [self.get_training_signatures(split)]

    def select_folds(self, split: Split) -> list[int]:
        """Returns the source's fold with the number of `split`, or else all its folds."""
        folds = self.saved_model.folds
        return [split.fold_number] if split.fold_number in folds else list(folds)

    def get_training_signatures(self, split: Split) -> AudioSignatures:
        folds = self.saved_model.folds
        return merge_signatures(folds[number] for number in self.select_folds(split))

    def reject_test_leakage(self, splits: Sequence[Split]) -> None:
        """Raises if the source leaks more of a test clip than the development set."""
        for split in splits:
            if not self._is_within_development_set(split):
                description = f"test clips of fold {split.fold_number}"
                self._reject_leakage(split, self.corpus, split.test, description)
                clips = self.evaluation.clips
                self._reject_leakage(split, self.evaluation, clips, "evaluation clips")

    def has_seen_validation_clips(self, split: Split) -> bool:
        """False if they are unseen, or were the source's validation set and it had no refit."""
        digests = {clip.digest for clip in split.validation}
        has_same_validation_set = self._validation_digests.get(split.fold_number) == digests
        if has_same_validation_set and self._is_within_development_set(split):
            return False
        return bool(self._find_leakage(split, self.corpus, split.validation).any())

    def select_model(
        self, split: Split, is_refit: bool, checkpoints: Store
    ) -> tuple[SavedModel, list[int]]:
        """Returns a model and its folds. For the first fit, they exclude the validation set."""
        fold_numbers = self.select_folds(split)
        if is_refit or not self.has_seen_validation_clips(split):
            return self.saved_model, fold_numbers
        logger.info("The %s was trained on the validation set. Retraining it without.", self.role)
        try:
            model = _retrain_model(self.saved_model, fold_numbers[0], split, checkpoints)
        except UserError as error:
            raise UserError(
                f"the {self.role} {self.name} was trained on the validation set, and retraining "
                f"its config without that set failed: {error}"
            ) from error
        return model, fold_numbers[:1]

    def _is_within_development_set(self, split: Split) -> bool:
        """Returns whether the development set of `split` has all the source's training audio."""
        # Format 1 has no fingerprints, without which the segments of a file are indistinguishable.
        for model in self.saved_model.walk_models():
            if any(model.folds[number].fingerprints is None for number in self.select_folds(split)):
                return False
        source = self.get_training_signatures(split)
        development_set = collect_signatures(split.training + split.validation)
        return bool(
            np.isin(source.landmarks[:, 0], development_set.landmarks[:, 0]).all()
            and np.isin(source.trained_on, development_set.trained_on).all()
            and {row.tobytes() for row in source.fingerprints}
            <= {row.tobytes() for row in development_set.fingerprints}
        )

    def _reject_leakage(
        self, split: Split, corpus: Corpus, clips: Sequence[Clip], description: str
    ) -> None:
        prefixes = ("", "duplicates of ", "the groups of ")
        group_remedy = " If different recording sites share these group names, rename them."
        for prefix, mask in zip(prefixes, self._find_leakage(split, corpus, clips), strict=True):
            if names := [clip.name for clip in compress(clips, mask)]:
                raise UserError(
                    f"the {self.role} {self.name} was trained on {prefix}{len(names):,} of the "
                    f"{description}: {format_names(names)}. This leakage would inflate the score.\n"
                    "Train it on other recordings, or on the same folds without "
                    "config.protocol.single_model or tune_on=test."
                    + (group_remedy if prefix == prefixes[-1] else "")
                )

    def _find_leakage(self, split: Split, corpus: Corpus, clips: Sequence[Clip]) -> np.ndarray:
        """Returns `[3, clips]` booleans: whether the source has seen the file, audio and group."""
        if not clips:
            return np.zeros((3, 0), bool)
        signatures = self.get_training_signatures(split)
        # The new data may put the source's files in groups that the source's data lacked.
        file_digests = set(signatures.trained_on.tolist())
        audible_clips = (clip for clip in self.corpus.clips if not clip.is_silent)
        if common_clips := [clip for clip in audible_clips if clip.file_digest in file_digests]:
            signatures = merge_signatures([signatures, collect_signatures(common_clips)])
        return np.array(find_leakage(signatures, corpus._replace(clips=tuple(clips)), self.options))


class InitialRun(SourceRun):
    """The run that `config.init_from` names."""

    role = "init_from run"

    def select_folds(self, split: Split) -> list[int]:
        """Returns one fold, because the weights of several cannot be combined."""
        return super().select_folds(split)[:1]

    def extend_context(self, context: RunContext, split: Split, checkpoints: Store) -> RunContext:
        source_checkpoints = Store(checkpoints.directory / "init_from")
        load_weights = functools.partial(self._load_weights, split, source_checkpoints)
        return context._replace(load_warm_start=load_weights)

    def _load_weights(
        self, split: Split, checkpoints: Store, classes: Sequence[str], is_refit: bool
    ) -> WarmStart:
        """Returns the weights for the refit, or for the first fit, without the validation set."""
        model, (fold_number,) = self.select_model(split, is_refit, checkpoints)
        fold = model.folds[fold_number]
        source_classes = [model.classes[index] for index in fold.classes]
        return WarmStart(fold.arrays, fold.members, source_classes == list(classes))


def load_initial_run(
    system: System, corpus: Corpus = EMPTY_CORPUS, evaluation: Corpus | None = None
) -> InitialRun | None:
    """Loads the run that `config.init_from` names. Returns None if that key is absent or empty."""
    config = system.config
    if not (name := config.get("init_from")):
        return None
    if not system.warm_start_keys:
        raise UserError(
            f"config.init_from is {name!r}, but config.system={config.system!r} has no warm start. "
            "Remove config.init_from."
        )
    run = InitialRun(name, config, corpus, evaluation)
    source_values = files.flatten_keys(run.saved_model.config)
    values = files.unpack_json(files.pack_json(config.to_dict()))  # Saved tuples are lists.
    for key, value in {"system": "", **files.flatten_keys(values)}.items():
        is_required = {key, key.partition(".")[0]} & {"system", *system.warm_start_keys}
        if is_required and source_values.get(key, value) != value:
            raise UserError(
                f"the {run.role} {name} has config.{key}={source_values[key]!r}, so its weights "
                f"do not fit this run's {value!r}. Use the same value, or another run."
            )
    if hash_tree(run.saved_model.assets) != hash_tree(system.assets):
        raise UserError(
            f"the {run.role} {name} has different pretrained weights. "
            "Use the same config.backbone.weights, or another run."
        )
    return run


def fit_from_sources(
    optional_sources: Iterable[SourceRun | None],
    context: RunContext,
    split: Split,
    checkpoints: Store,
    log_metrics: Callable[[EpochMetrics], None] = lambda metrics: None,
) -> tuple[FoldModel, FitResult]:
    """Runs `protocol.fit_fold`, with a teacher's targets and a warm start if there are any."""
    context, signatures = protocol.fit_input_conditioning(context, split), []
    for source in filter(None, optional_sources):
        context = source.extend_context(context, split, checkpoints)
        signatures += source.collect_inherited_signatures(split)
    model, result = protocol.fit_fold(context, split, checkpoints, log_metrics)
    if signatures:
        model = model._replace(**merge_signatures([model, *signatures]).to_model_fields())
    return model, result


def _retrain_model(
    model: SavedModel, fold_number: int, split: Split, checkpoints: Store
) -> SavedModel:
    """Fits the config of `model` on `split.training`. A fused model keeps its fusion weights."""
    if model.parts:
        parts = []
        for index, part in enumerate(model.parts):
            part_checkpoints = Store(checkpoints.directory / f"part-{index}")
            parts.append(_retrain_model(part, fold_number, split, part_checkpoints))
        return model._replace(parts=tuple(parts))
    system, split = SingleEnsemble(model).system, split._replace(refit=None, test=[])
    # A warm start permits classes that the source lacks.
    new_classes = {str(clip.label) for clip in split.training}.difference(model.classes)
    model = model._replace(classes=(*model.classes, *sorted(new_classes)))
    with extraction.open_shared_cache(system.config) as cache:
        context = RunContext(system, model.classes, cache)
        protocol.require_clip_limit(system, [split])
        protocol.fill_feature_cache(context, [split])
        fold_model, _ = protocol.fit_fold(context, split, checkpoints)
    return model._replace(folds={fold_number: fold_model})


def _read_validation_digests(run_path: str, saved_model: SavedModel) -> dict[int, set[str]]:
    sections = [model.config["protocol"] for model in saved_model.walk_models() if not model.parts]
    if any(section["refit"] or section["single_model"] for section in sections):
        return {}
    try:
        folds = read_run(files.to_local_path(run_path)).folds
    except UserError:  # a model directory without its run
        return {}
    clips_by_fold = {fold.number: fold.tuning.clips for fold in folds if fold.tuning}
    return {number: {clip.digest for clip in clips} for number, clips in clips_by_fold.items()}


def _summarise_model(model: SavedModel) -> list[Any]:
    """Returns the config and a hash of the parameters, as JSON."""
    folds = {
        number: [fold.arrays, fold.fusion, fold.temperatures]
        for number, fold in model.folds.items()
    }
    return [model.config, hash_tree({"folds": folds, "assets": model.assets})]
