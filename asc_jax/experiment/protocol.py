"""The cross-validation protocol: how each fold is split, fitted, calibrated and scored."""

import collections
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax import devices, fusion
from asc_jax.classifiers import calibration
from asc_jax.data.corpus import Clip, Corpus, DataOptions, format_names
from asc_jax.data.folds import compute_group_indices, split_validation_set
from asc_jax.data.leakage import AudioSignatures, collect_signatures, find_leakage
from asc_jax.errors import UserError
from asc_jax.inference import ensemble, ood
from asc_jax.inference.input_checks import estimate_bandwidth_hz, summarise_levels
from asc_jax.storage import files
from asc_jax.storage.models import ALL_CLIPS_FOLD, FoldModel
from asc_jax.storage.outcomes import EpochMetrics, FoldOutcome, Scores
from asc_jax.storage.store import Store
from asc_jax.systems import extraction
from asc_jax.systems.conditioning import fit_conditioning
from asc_jax.systems.contract import Examples, System, Task, Taught, WarmStart
from asc_jax.systems.extraction import AugmentedClipFeatures, ClipFeatures, TruncatedClipFeatures
from asc_jax.systems.fitting import FitResult, fit_and_refit

_VALIDATION_METRICS = ("tuning_loss", "tuning_accuracy")


class Split(NamedTuple):
    """The clips of one fold. All splits are determined before any training."""

    fold_number: int  # counted from 1, or `ALL_CLIPS_FOLD`
    training: list[Clip]
    validation: list[Clip]  # empty if each class has one distinct clip
    refit: list[Clip] | None  # the development set, if the model is refitted on it
    test: list[Clip]

    @property
    def title(self) -> str:
        return "All clips" if self.fold_number == ALL_CLIPS_FOLD else f"Fold {self.fold_number}"


class RunContext(NamedTuple):
    """The state that all folds of a run share."""

    system: System
    classes: tuple[str, ...]
    cache: Store
    # Maps a fold's classes, and whether it is the refit, to the weights of `config.init_from`.
    load_warm_start: Callable[[Sequence[str], bool], WarmStart] | None = None
    # Maps the same to the targets of `config.teacher`.
    compute_targets: Callable[[Sequence[str], bool], Taught] | None = None


def get_data_options(config: ConfigDict) -> DataOptions:
    fields = (name for name in DataOptions._fields if name in config.data)
    return DataOptions(**{name: config.data[name] for name in fields})


def is_tuned_on_test_set(config: ConfigDict) -> bool:
    return bool(config.protocol.tune_on == "test")


def is_conditioned(system: System) -> bool:
    """Unless `config.condition_input` is set, only the papers' protocol disables conditioning."""
    is_enabled = system.config.get("condition_input")
    is_enabled = not is_tuned_on_test_set(system.config) if is_enabled is None else is_enabled
    return bool(is_enabled and system.max_segment_s)


def plan_splits(corpus: Corpus, config: ConfigDict) -> list[Split]:
    """Returns the selected folds, and a split of all clips for `config.protocol.single_model`."""
    if not corpus.folds:
        return [_draw_all_clips_split(corpus, config)]
    all_numbers = range(1, len(corpus.folds) + 1)
    selected_numbers = config.data.folds or all_numbers
    if any(number not in all_numbers for number in selected_numbers):
        raise UserError(
            f"config.data.folds is {config.data.folds}, but the data has folds 1 to "
            f"{len(all_numbers)}. Select folds in that range."
        )
    if config.protocol.single_model and config.data.train_list:
        raise UserError(
            "config.protocol.single_model trains on every clip, and so would ignore "
            "config.data.train_list. Unset one of them."
        )
    splits = []
    for number, fold in enumerate(corpus.folds, 1):
        if number not in selected_numbers:
            continue
        clips, test_clips = ([corpus.clips[index] for index in indices] for indices in fold)
        if not is_tuned_on_test_set(config):
            splits.append(draw_validation_split(number, clips, test_clips, config))
            continue
        training_labels = {clip.label for clip in clips}
        if not (validation_clips := [clip for clip in test_clips if clip.label in training_labels]):
            raise UserError(
                f"the test set of fold {number} has no class of its training set. "
                "Exclude it with config.data.folds."
            )
        splits.append(Split(number, clips, validation_clips, None, test_clips))
    if config.protocol.single_model:
        splits.append(_draw_all_clips_split(corpus, config))
    return splits


def _draw_all_clips_split(corpus: Corpus, config: ConfigDict) -> Split:
    """Returns a split whose final fit uses every clip, regardless of `config.protocol.refit`."""
    split = draw_validation_split(ALL_CLIPS_FOLD, clips := list(corpus.clips), [], config)
    return split._replace(refit=clips) if split.validation else split


def draw_validation_split(
    fold_number: int, clips: list[Clip], test_clips: list[Clip], config: ConfigDict
) -> Split:
    """Divides the development set, `clips`, into a training set and a validation set."""
    data = config.data
    subsets = split_validation_set(clips, fraction=data.tuning_share, seed=data.split_seed)
    training, validation = ([clips[index] for index in subset] for subset in subsets)
    refit_clips = clips if config.protocol.refit and validation else None
    return Split(fold_number, training, validation, refit_clips, test_clips)


def generate_split_warnings(splits: Sequence[Split]) -> Iterator[str]:
    for split in splits:
        missing_labels = {str(clip.label) for clip in split.training}
        missing_labels -= {str(clip.label) for clip in split.validation}
        if not split.validation:
            yield (
                f"{split.title}: each class has one training clip, so there is no validation set, "
                "and the probabilities are not calibrated."
            )
        elif missing_labels and split.fold_number != ALL_CLIPS_FOLD:
            yield (
                f"{split.title} has no validation clip of {format_names(sorted(missing_labels))}, "
                "so model selection uses only the other classes. Add recordings of these classes."
            )


def require_clip_limit(system: System, splits: Sequence[Split]) -> None:
    clip_count = max(len(split.refit or split.training) for split in splits)
    if system.max_clips is not None and clip_count > system.max_clips:
        raise UserError(
            f"{system.config.name} supports at most {system.max_clips:,} training clips, but this "
            f"data has {clip_count:,}. Choose another config."
        )


def check_evaluation_set(
    corpus: Corpus, classes: Sequence[str], training_audio: AudioSignatures, options: DataOptions
) -> Corpus:
    """Rejects training audio and unknown labels. Marks the clips of training groups, and warns."""
    leakage = find_leakage(training_audio, corpus, options)
    is_leaked = leakage.has_seen_file | leakage.has_seen_audio
    if names := [clip.name for clip in compress(corpus.clips, is_leaked)]:
        message = (
            f"{len(names)} of the clips to evaluate are also training audio: "
            f"{format_names(names)}. This leakage would inflate the score. Remove them."
        )
        if duplicate_count := int((leakage.has_seen_audio & ~leakage.has_seen_file).sum()):
            message += (
                f"\n{duplicate_count} of them match by audio content only. "
                "If these are not duplicates, set --config.data.find_copies=False."
            )
        raise UserError(message)
    if unknown_labels := [label for label in corpus.classes if label not in classes]:
        raise UserError(
            "the clips to evaluate have labels that the model lacks: "
            f"{format_names(unknown_labels)}. Its classes are {format_names(classes, 20)}."
        )
    if not (has_seen_group := leakage.has_seen_group).any():
        return corpus
    groups = sorted({clip.group for clip in compress(corpus.clips, has_seen_group)})
    warning = (
        f"The evaluation set shares groups with the training data: {format_names(groups)}. "
        f"If they are the same recording sites, its score is inflated: {has_seen_group.sum():,} of "
        f"its {len(corpus.clips):,} clips come from them."
    )
    pairs = zip(corpus.clips, has_seen_group.tolist(), strict=True)
    clips = tuple(clip._replace(has_seen_group=flag) for clip, flag in pairs)
    return corpus._replace(clips=clips, warnings=(*corpus.warnings, warning))


def fit_input_conditioning(context: RunContext, split: Split) -> RunContext:
    """Returns `context` with input conditioning that is fitted on `split.training` alone."""
    system = context.system
    if system.conditioning or not is_conditioned(system):
        return context
    conditioning = fit_conditioning(
        split.training,
        rate_hz=system.rate_hz,
        max_segment_s=system.max_segment_s,
        normalise_level=not (system.normalises_level or system.config.get("keep_level")),
    )
    return context._replace(system=system.with_conditioning(conditioning))


def fill_feature_cache(
    context: RunContext, splits: Sequence[Split], extra_clips: Sequence[Clip] = ()
) -> None:
    """Caches the features of all clips, and of the augmented copies of the training clips."""
    splits_by_conditioning = collections.defaultdict(list)
    for split in splits:
        conditioning = fit_input_conditioning(context, split).system.conditioning
        splits_by_conditioning[conditioning].append(split)
    for conditioning, matching_splits in splits_by_conditioning.items():
        system, all_clips, augmented_clips = context.system.with_conditioning(conditioning), [], []
        for split in matching_splits:
            all_clips += split.training + split.validation + split.test
            for clips in (split.training, split.refit or []):
                indices = extraction.select_augmented_indices(system, clips)
                augmented_clips += [clips[index] for index in indices]
        all_clips += extra_clips
        for cls, clips in ((ClipFeatures, all_clips), (AugmentedClipFeatures, augmented_clips)):
            unique_clips = list({clip.digest: clip for clip in clips}.values())
            cls(system, unique_clips, context.cache).fill_cache()


def fit_fold(
    context: RunContext,
    split: Split,
    checkpoints: Store,
    log_metrics: Callable[[EpochMetrics], None] = lambda metrics: None,
) -> tuple[FoldModel, FitResult]:
    """Fits one fold's system, OOD detector, calibration and fusion, without `split.test`."""
    context = fit_input_conditioning(context, split)
    system, _, _, load_weights, compute_targets = context
    classes = sorted({str(clip.label) for clip in split.training})
    class_indices = np.array([context.classes.index(name) for name in classes])

    def convert_metrics(metrics: EpochMetrics) -> EpochMetrics:
        metrics = _expand_class_metrics(class_indices, len(context.classes), metrics)
        return metrics if split.validation else _remove_validation_metrics(metrics)

    def make_training_set(clips: Sequence[Clip], is_refit: bool) -> Examples:
        callback = partial(compute_targets, classes, is_refit) if compute_targets else None
        return _make_examples(context, clips, classes)._replace(taught=callback)

    # `System.fit` requires a validation set. Scores on a substitute calibrate and report nothing.
    validation_set = _make_examples(context, split.validation or split.training, classes)
    task = Task(
        training=make_training_set(split.training, is_refit=False),
        tuning=validation_set._replace(views=(), augmented_indices=()),
        refit=make_training_set(split.refit, is_refit=True) if split.refit else None,
        classes=len(classes),
        key=jax.random.fold_in(jax.random.key(system.config.seed), split.fold_number),
        # Cache keys use the digests of the audio, which conditioning does not change.
        cache=context.cache._replace(namespace=f"{context.cache.namespace} {system.conditioning}"),
        checkpoints=checkpoints,
        is_tuned_on_test_set=is_tuned_on_test_set(system.config)
        and split.fold_number != ALL_CLIPS_FOLD,
        log=lambda metrics: log_metrics(convert_metrics(metrics)),
        warm_start_loader=partial(load_weights, classes) if load_weights else None,
    )
    result = fit_and_refit(system, task, ood.make_threshold_calibrator(system, task))

    fit, clips = result.last_fit, split.refit or split.training
    clip_s = float(np.median([clip.duration_s for clip in split.training]))
    detector = _fit_ood_detector(context, clips, task.refit or task.training, result, clip_s)
    # A single-class validation set would calibrate the model to always predict that class.
    can_calibrate = (
        not task.is_tuned_on_test_set and len({clip.label for clip in split.validation}) > 1
    )
    temperatures, parameters = None, fusion.equal(len(fit.members))
    details: dict[str, Any] = {}
    if can_calibrate:
        temperatures, parameters, details = _calibrate_fold(system, result, validation_set.labels)
    model = FoldModel(
        arrays=devices.fetch_arrays(fit.arrays),
        members=tuple(fit.members),
        classes=class_indices,
        fusion=parameters,
        band_hz=estimate_bandwidth_hz(split.training, system.rate_hz),
        temperatures=temperatures,
        levels=summarise_levels(clips, context.classes) if system.keeps_level else None,
        familiarity=detector and detector._asdict(),
        clip_s=np.array(clip_s),
        conditioning=system.conditioning and system.conditioning._asdict(),
        **collect_signatures(split.training + split.validation).to_model_fields(),
    )
    # "classes" labels any per-class list among the system's details.
    details = {**fit.details, "classes": classes, **details}
    history = list(map(convert_metrics, fit.history))
    return model, result._replace(last_fit=fit._replace(history=history, details=details))


def score_fold(
    context: RunContext,
    split: Split,
    model: FoldModel,
    result: FitResult,
    corpus: Corpus,
    evaluation: Corpus | None,
) -> FoldOutcome:
    """Scores the test, validation and evaluation sets with the outputs of `fit_fold`."""
    system = fit_input_conditioning(context, split).system

    def score_clips(clips: Sequence[Clip], members: np.ndarray | None = None) -> Scores:
        if not clips:
            members = np.zeros((len(model.members), 0, len(model.classes)), np.float32)
        if members is None:
            members = system.score(model.arrays, ClipFeatures(system, clips, context.cache))
        rule = system.config.fusion.rule
        scores = ensemble.fuse_members(model, members, len(context.classes), rule)
        return scores._replace(clips=ensemble.to_scored_clips(clips))

    return FoldOutcome(
        number=split.fold_number,
        member_names=model.members,
        test=score_clips(split.test),
        tuning=score_clips(split.validation, result.validation_probabilities),
        evaluation=score_clips(evaluation.clips) if evaluation else None,
        training_digest=_hash_development_set(corpus, split.fold_number),
        history=list(result.last_fit.history),
        chosen=dict(result.last_fit.chosen),
        details=dict(result.last_fit.details),
    )


def _make_examples(context: RunContext, clips: Sequence[Clip], classes: list[str]) -> Examples:
    class_indices = {name: index for index, name in enumerate(classes)}
    return Examples(
        features=ClipFeatures(context.system, clips, context.cache),
        labels=np.array([class_indices[str(clip.label)] for clip in clips], np.int32),
        groups=compute_group_indices(clips),
        digests=tuple(clip.digest for clip in clips),
        devices=tuple(clip.device for clip in clips),
        views=AugmentedClipFeatures(context.system, clips, context.cache),
        augmented_indices=extraction.select_augmented_indices(context.system, clips),
    )


def _fit_ood_detector(
    context: RunContext, clips: Sequence[Clip], examples: Examples, result: FitResult, clip_s: float
) -> ood.OodDetector | None:
    system = context.system
    if not ood.has_min_clip_counts(examples.labels):
        return None

    def extract_features(indices: Sequence[int], duration_s: float) -> TruncatedClipFeatures:
        sampled_clips = [clips[index] for index in indices]
        return TruncatedClipFeatures(system, sampled_clips, context.cache, duration_s)

    # Below its maximum, `segment_s` is the clips' length after silence removal.
    if system.conditioning and system.conditioning.segment_s < system.max_segment_s:
        clip_s = system.conditioning.segment_s
    short_clips = ood.ShortClips(clip_s, extract_features)
    return ood.fit_detector(system, result.last_fit.arrays, examples, result.ood_scale, short_clips)


def _calibrate_fold(
    system: System, result: FitResult, validation_labels: np.ndarray
) -> tuple[np.ndarray | None, fusion.Fusion, dict[str, Any]]:
    """Returns the members' temperatures, the fusion parameters, and both as JSON details."""
    member_names, probabilities = result.last_fit.members, result.validation_probabilities
    temperatures, parameters, details = None, fusion.equal(len(member_names)), {}
    if not system.calibrated:
        settings = [
            calibration.select_setting([{}], log_scores[None], validation_labels)
            for log_scores in calibration.to_log_scores(probabilities)
        ]
        temperatures = np.array([setting["temperature"] for setting in settings], np.float32)
        details["temperatures"] = dict(zip(member_names, temperatures.tolist(), strict=True))
    if system.config.fusion.rule == "learned":
        probabilities = ensemble.calibrate_members(probabilities, temperatures)
        parameters = devices.fetch_arrays(fusion.learn(probabilities, validation_labels))
        details |= ensemble.describe_fusion(parameters, member_names)
    return temperatures, parameters, details


def _hash_development_set(corpus: Corpus, fold_number: int) -> str:
    if fold_number == ALL_CLIPS_FOLD:
        return ""
    clips = (corpus.clips[index] for index in corpus.folds[fold_number - 1].train)
    return files.hash_json(sorted((clip.digest, clip.label) for clip in clips))


def _expand_class_metrics(
    class_indices: np.ndarray, class_count: int, metrics: EpochMetrics
) -> EpochMetrics:
    """Pads the per-class "duplication" fractions with zeros for the classes that a fold lacks."""
    if "duplication" not in metrics:
        return metrics
    fractions = np.zeros(class_count)
    fractions[class_indices] = metrics["duplication"]
    return {**metrics, "duplication": fractions.tolist()}


def _remove_validation_metrics(metrics: EpochMetrics) -> EpochMetrics:
    items = ((key, value) for key, value in metrics.items() if key not in _VALIDATION_METRICS)
    return cast(EpochMetrics, dict(items))
