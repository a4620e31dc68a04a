"""Scores features with a saved model: fuses the members of each fold, and averages the folds."""

import abc
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax import fusion
from asc_jax.arrays import Array, get_namespace
from asc_jax.backbones.batching import gather_batched, run_batched, to_batchable
from asc_jax.classifiers import calibration
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError, require_range
from asc_jax.inference import ood
from asc_jax.inference.shared_features import FeatureGroup, group_systems
from asc_jax.storage.models import FoldModel, SavedModel
from asc_jax.storage.outcomes import ScoredClip, Scores
from asc_jax.storage.store import Store
from asc_jax.systems.conditioning import AudioReader, Conditioning, measure_resampler
from asc_jax.systems.contract import Capability, Features, System
from asc_jax.systems.extraction import ClipFeatures, map_feature_batches, read_system_input
from asc_jax.systems.registry import build_system

_DEFAULT_CLIP_S = 10.0
_INPUT_RATE_RANGE_HZ = (4000, 192_000)


class SystemInput(NamedTuple):
    """The features of one clip under one input conditioning."""

    features: Features
    duration_s: Array  # after silence removal


type EnsembleInput = Sequence[SystemInput]
"""The features of one clip for each of `Ensemble.systems`."""


class Ensemble(abc.ABC):
    """A saved model with its systems built. `pure_*` methods are pure JAX, for one clip."""

    saved_model: SavedModel
    systems: list[System]  # each system under each distinct input conditioning
    member_kind: str
    has_ood_detector: bool
    min_ood_duration_s: float  # of the shortest clip that gets an OOD decision
    median_clip_s: float | None  # of the training clips; format 1 does not store it

    @property
    def nominal_clip_s(self) -> float:
        return self.median_clip_s or _DEFAULT_CLIP_S

    @property
    def rate_hz(self) -> int:
        if len({system.rate_hz for system in self.systems}) > 1:
            rates = [f"{system.config.name} at {system.rate_hz} Hz" for system in self.systems]
            raise UserError(
                "Model.apply and export require one sample rate, but the fused models are "
                f"{', '.join(dict.fromkeys(rates))}. Pass rate_hz, the rate of your input."
            )
        return self.systems[0].rate_hz

    def resolve_input_rate(self, rate_hz: int | None) -> int:
        """Validates the sample rate for `pure_extract`. The default is that of the systems."""
        if rate_hz is None:
            return self.rate_hz
        require_range("rate_hz", rate_hz, *_INPUT_RATE_RANGE_HZ)
        if rate_hz % 1:
            raise UserError(f"rate_hz is {rate_hz}, but must be an integer.")
        for system_rate_hz in {system.rate_hz for system in self.systems} - {rate_hz}:
            measure_resampler(int(rate_hz), system_rate_hz)
        return int(rate_hz)

    @functools.cached_property
    def _feature_groups(self) -> list[FeatureGroup]:
        return group_systems(self.systems)

    @to_batchable
    async def extract_input(self, reader: AudioReader) -> EnsembleInput:
        """Decodes one clip and extracts its features."""
        calls = ((_extract_input, group.extractor, reader) for group in self._feature_groups)
        return self._distribute_features(await gather_batched(calls))

    def load_cached_inputs(
        self, clips: Sequence[Clip], get_cache: Callable[[System], Store]
    ) -> Iterator[EnsembleInput]:
        """Fills the feature caches, and yields the result of `extract_input` for each clip."""
        sequences = [ClipFeatures(system, clips, get_cache(system)) for system in self.systems]
        for sequence in sequences:
            sequence.fill_cache()
        return (
            [SystemInput(features, np.float32(clip.duration_s)) for features in clip_features]
            for clip, *clip_features in zip(clips, *sequences, strict=True)
        )

    def list_member_names(self, fold_numbers: Iterable[int]) -> list[str]:
        """Returns the members of all those folds in order, with repetitions."""
        return [name for number in fold_numbers for name in self.saved_model.folds[number].members]

    def score_clips(self, inputs: Iterable[EnsembleInput], fold_numbers: Sequence[int]) -> Scores:
        """Scores any number of clips. Members that have the same name are averaged over folds."""
        names = np.array(self.list_member_names(fold_numbers))

        def compute_outputs(batch: list[EnsembleInput]) -> dict[str, Any]:
            scores, _ = self.score_batch(batch, fold_numbers, detect_ood=False)
            members = [scores.members[names == name].mean(axis=0) for name in dict.fromkeys(names)]
            return scores._asdict() | {"members": np.stack(members, axis=1)}

        outputs = map_feature_batches(compute_outputs, inputs)
        members = np.ascontiguousarray(outputs["members"].swapaxes(0, 1))
        return Scores((), members, outputs["probabilities"], outputs["predicted"])

    def score_batch(
        self, batch: Sequence[EnsembleInput], fold_numbers: Sequence[int], *, detect_ood: bool
    ) -> tuple[Scores, np.ndarray | None]:
        """Returns the folds' mean scores, and their mean OOD distances (see `ood`) or None."""
        model, fold_scores, fold_distances = self.saved_model, [], []
        rule = model.config["fusion"]["rule"]
        outputs = self._score_members(batch, fold_numbers, detect_ood and self.has_ood_detector)
        for number, (members, distances) in zip(fold_numbers, outputs, strict=True):
            fold_scores.append(fuse_members(model.folds[number], members, len(model.classes), rule))
            fold_distances.append(distances)
        return average_scores(fold_scores, rule), _average_distances(fold_distances)

    def pure_extract(self, waveform: jax.Array, rate_hz: int) -> EnsembleInput:
        """Extracts the features of a `[samples, channels]` waveform at `rate_hz`."""
        return self._distribute_features(
            [group.extractor.jitted_extract(waveform, rate_hz) for group in self._feature_groups]
        )

    def pure_predict(self, inputs: EnsembleInput, fold_numbers: Sequence[int]) -> jax.Array:
        """Returns the folds' mean probabilities, `[classes]`."""
        return jnp.stack([self.pure_score(inputs, number) for number in fold_numbers]).mean(axis=0)

    def pure_score(self, inputs: EnsembleInput, fold_number: int) -> jax.Array:
        """Returns one fold's probabilities, `[classes]`."""
        members, model = self._pure_score_members(inputs, fold_number), self.saved_model
        fold = model.folds[fold_number]
        return _compute_fusion(fold, members[:, None], len(model.classes))[1][0]

    def _distribute_features(self, outputs: Sequence[tuple[Features, Array]]) -> EnsembleInput:
        """Maps the features and duration of each feature group to the input of each system."""
        inputs = {
            index: SystemInput(group.select_features(features, index), duration_s)
            for group, (features, duration_s) in zip(self._feature_groups, outputs, strict=True)
            for index in group.system_indices
        }
        return [inputs[index] for index in range(len(self.systems))]

    @abc.abstractmethod
    def pure_compute_distance(self, inputs: EnsembleInput, folds: Sequence[int]) -> Array | None:
        """Returns the OOD distance that `score_batch` would."""

    @abc.abstractmethod
    def _score_members(
        self, batch: Sequence[EnsembleInput], fold_numbers: Sequence[int], detect_ood: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yields each fold's `[members, clips, classes]` probabilities and `[clips]` distances."""

    @abc.abstractmethod
    def _pure_score_members(self, inputs: EnsembleInput, fold_number: int) -> jax.Array:
        """Returns one fold's probabilities, `[members, classes]`."""


class SingleEnsemble(Ensemble):
    """The fold models of one system, whose members are its channels or layers."""

    def __init__(self, saved_model: SavedModel) -> None:
        self.saved_model, self.system = saved_model, _build_saved_system(saved_model)
        self.member_kind = self.system.member_kind
        folds = saved_model.folds
        self.median_clip_s = _compute_median(fold.clip_s for fold in folds.values())
        self._detectors, conditionings = {}, []
        for number, fold in folds.items():
            if fold.familiarity:
                self._detectors[number] = ood.OodDetector(**fold.familiarity)
            tree = fold.conditioning
            conditionings.append(Conditioning.from_tree(tree) if tree else None)
        self.has_ood_detector = len(self._detectors) == len(folds)
        durations_s = map(ood.get_min_duration_s, self._detectors.values())
        self.min_ood_duration_s = min(durations_s, default=np.inf)
        # Folds with equal conditioning, as is typical, share a system and its features.
        unique_conditionings = list(dict.fromkeys(conditionings))
        self.systems = list(map(self.system.with_conditioning, unique_conditionings))
        indices = map(unique_conditionings.index, conditionings)
        self._system_indices = dict(zip(folds, indices, strict=True))

    def get_fold_system(self, fold_number: int) -> System:
        """Returns the system with that fold's input conditioning."""
        return self.systems[self._system_indices[fold_number]]

    def pure_compute_distance(self, inputs: EnsembleInput, folds: Sequence[int]) -> Array | None:
        if not self.has_ood_detector:
            return None
        distances = []
        for number in folds:
            system, detector = self.get_fold_system(number), self._detectors[number]
            features, duration_s = inputs[self._system_indices[number]]
            if Capability.OOD_FEATURES in system.capabilities:
                embedding = ood.compute_descriptors(system, [features])
            else:
                embedding = system.pure_embed(self.saved_model.folds[number].arrays, features)
            distances.append(ood.compute_distances(detector, embedding, duration_s[None])[0])
        return _average_distances(distances)

    def _score_members(
        self, batch: Sequence[EnsembleInput], fold_numbers: Sequence[int], detect_ood: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        descriptors: dict[int, ood.Embedding] = {}  # by system: they depend on no fold's arrays
        for number in fold_numbers:
            index, arrays = self._system_indices[number], self.saved_model.folds[number].arrays
            system, features = self.systems[index], [inputs[index].features for inputs in batch]
            if not detect_ood:
                yield system.score(arrays, features), None
                continue
            if Capability.OOD_FEATURES in system.capabilities:
                if index not in descriptors:
                    descriptors[index] = ood.compute_descriptors(system, features)
                members, embedding = system.score(arrays, features), descriptors[index]
            else:
                members, embedding = jax.device_get(system.score_and_embed(arrays, features))
            durations_s = np.array([inputs[index].duration_s for inputs in batch])
            yield members, ood.compute_distances(self._detectors[number], embedding, durations_s)

    def _pure_score_members(self, inputs: EnsembleInput, fold_number: int) -> jax.Array:
        index, fold = self._system_indices[fold_number], self.saved_model.folds[fold_number]
        return self.systems[index].jitted_score(fold.arrays, inputs[index].features)


class FusedEnsemble(Ensemble):
    """The model of the `fuse` command, whose members are the models of other runs."""

    member_kind = "run"

    def __init__(self, saved_model: SavedModel) -> None:
        self.saved_model = saved_model
        parts = [build_ensemble(part) for part in saved_model.parts]
        self.systems, self._parts = [], []
        for part in parts:
            start = len(self.systems)
            self.systems += part.systems
            self._parts.append((part, slice(start, len(self.systems))))  # into an `EnsembleInput`
        self.median_clip_s = _compute_median(part.median_clip_s for part in parts)
        self.has_ood_detector = any(part.has_ood_detector for part in parts)
        self.min_ood_duration_s = min(part.min_ood_duration_s for part in parts)

    def pure_compute_distance(self, inputs: EnsembleInput, folds: Sequence[int]) -> Array | None:
        distances = [part.pure_compute_distance(inputs[span], folds) for part, span in self._parts]
        return _average_distances(distances)

    def _score_members(
        self, batch: Sequence[EnsembleInput], fold_numbers: Sequence[int], detect_ood: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        for number in fold_numbers:
            outputs = [
                part.score_batch([clip[span] for clip in batch], [number], detect_ood=detect_ood)
                for part, span in self._parts
            ]
            members = np.stack([scores.probabilities for scores, _ in outputs])
            yield members, _average_distances([distances for _, distances in outputs])

    def _pure_score_members(self, inputs: EnsembleInput, fold_number: int) -> jax.Array:
        return jnp.stack([part.pure_score(inputs[span], fold_number) for part, span in self._parts])


def build_ensemble(saved_model: SavedModel) -> Ensemble:
    return FusedEnsemble(saved_model) if saved_model.parts else SingleEnsemble(saved_model)


def calibrate_members(members: Array, temperatures: np.ndarray | None) -> Array:
    """Applies each member's temperature to `[members, clips, classes]` probabilities."""
    if temperatures is None:
        return members
    return calibration.probabilities(calibration.to_log_scores(members), temperatures)


def fuse_members(fold: FoldModel, members: np.ndarray, class_count: int, rule: str) -> Scores:
    """Fuses `[members, clips, fold classes]`. A class that `fold` lacks has probability 0."""
    return _make_scores(*_compute_fusion(fold, np.asarray(members), class_count), rule)


def average_scores(fold_scores: Sequence[Scores], rule: str) -> Scores:
    """Averages several folds' scores for the same clips. Under "vote", each member has one vote."""
    members = np.concatenate([scores.members for scores in fold_scores])
    probabilities = np.mean([scores.probabilities for scores in fold_scores], axis=0)
    return _make_scores(members, probabilities, rule)._replace(clips=fold_scores[0].clips)


def describe_fusion(parameters: fusion.Fusion, member_names: Sequence[str]) -> dict[str, Any]:
    """Returns learned fusion `parameters` as an entry of `FoldOutcome.details`."""
    weights = dict(zip(member_names, parameters.weights.tolist(), strict=True))
    return {"fusion": {"weights": weights, "temperature": float(parameters.temperature)}}


def to_scored_clips(clips: Sequence[Clip]) -> tuple[ScoredClip, ...]:
    # Only directories are resolved: a symlink's target may lack the suffix that a browser needs.
    resolve_directory = functools.cache(Path.resolve)
    return tuple(
        ScoredClip(*(getattr(clip, name) for name in ScoredClip._fields))._replace(
            path=str(resolve_directory(clip.file_path.parent) / clip.file_path.name)
        )
        for clip in clips
    )


@to_batchable
async def _extract_input(system: System, reader: AudioReader) -> SystemInput:
    sample_count = 0

    def count_samples() -> Iterator[np.ndarray]:
        nonlocal sample_count
        for block in read_system_input(system, reader):
            sample_count += len(block)
            yield block

    features = await run_batched(system.extract, count_samples())
    return SystemInput(features, np.float32(sample_count / system.rate_hz))


def _build_saved_system(saved_model: SavedModel) -> System:
    try:
        return build_system(ConfigDict(saved_model.config), saved_model.assets)
    except (KeyError, AttributeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"] != ConfigDict.__module__:
            raise
        raise UserError(f"the config in model.json lacks a key: {error}. Restore it.") from error


def _compute_median(values: Iterable[Array | float | None]) -> float | None:
    """Returns the median of the `values` that are set, or None if there are none."""
    numbers = [float(value) for value in values if value]
    return float(np.median(numbers)) if numbers else None


def _average_distances(distances: Sequence[Array | None]) -> Array | None:
    """Averages over the folds or parts that make an OOD decision. With none, a clip gets 0."""
    if not (arrays := [array for array in distances if array is not None]):
        return None
    xp = get_namespace(*arrays)
    return sum(arrays) / xp.maximum(sum(xp.sign(array) for array in arrays), 1)


def _compute_fusion(fold: FoldModel, members: Array, class_count: int) -> tuple[Array, Array]:
    """Returns the calibrated `members` over all `class_count` classes, and their fusion."""
    columns = np.full(class_count, len(fold.classes))
    columns[fold.classes] = np.arange(len(fold.classes))
    members = calibrate_members(members.astype(np.float32), fold.temperatures)
    members = get_namespace(members).pad(members, ((0, 0), (0, 0), (0, 1)))[..., columns]
    return members, fusion.fuse(members, fold.fusion)


def _make_scores(members: np.ndarray, probabilities: np.ndarray, rule: str) -> Scores:
    predictions = fusion.majority_vote(members) if rule == "vote" else probabilities.argmax(axis=-1)
    return Scores((), members, probabilities, np.asarray(predictions))
