"""The `scenes` system: a gated pair of ridge classifiers on the features of `scene_features`.

The unaugmented classifier is trained on the recorded clips, and may exploit the frequency response
of their microphone. The robust classifier is also trained on copies with random impulse responses,
and so cannot. A gate, trained to distinguish clips from augmented copies, mixes their outputs.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax import schema
from asc_jax.arrays import Array, Blocks, get_namespace
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.backbones.segments import LayerPooling
from asc_jax.backbones.yamnet import YamnetBackbone
from asc_jax.classifiers import calibration, ridge
from asc_jax.classifiers.ridge import NormalEquations, RegressionData, WeightedScaler
from asc_jax.data.audio.windows import to_mono, windows
from asc_jax.errors import UserError
from asc_jax.features import microphones
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree
from asc_jax.storage.store import Store
from asc_jax.storage.weights import get_yamnet_class_names
from asc_jax.systems import scene_features
from asc_jax.systems.contract import Capability, Examples, Features, Fitted, Task
from asc_jax.systems.fitting import prepare_cross_validation
from asc_jax.systems.scene_features import Layer
from asc_jax.systems.segment_system import SegmentSystem
from asc_jax.threads import map_with_prefetch

MAX_EXACT_ROW_COUNT = 5000  # larger training sets are projected and streamed
PROJECTION_RANK = 2560
_CHUNK_ROW_COUNT = 2048
_SCORING_BATCH_SIZE = 512
_PENALTIES = (0.03, 1.0)  # per clip. Cross-validation cannot resolve a finer grid.
_DEFAULT_TEMPERATURE = 0.15
_ANALYSIS_CLIP_COUNT, _ANALYSIS_PENALTY, _SOUND_COUNT_PER_CLASS = 1000, 0.3, 8

# Keys of saved models and results.
_UNAUGMENTED, _ROBUST, _GATE, _ALL_LAYERS = "familiar", "robust", "gate", "all taps"

type Solver = ridge.ExactSolver | ridge.StreamingSolver
type Settings = dict[str, calibration.LayerHyperparameters]


class Scenes(SegmentSystem):
    """Its arrays are a "scaler", the "weights" of all classifiers, and their "temperatures"."""

    capabilities = Capability.PURE_EXTRACT | Capability.EMBED | Capability.OOD_FEATURES
    member_kind = "classifier"
    calibrated = True
    most_viewed = 5000

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        self._backbone = backbone = self._load_backbone(config, assets)
        super().__init__(config, backbone.weights)
        self._is_yamnet = isinstance(backbone, YamnetBackbone)
        if isinstance(backbone, YamnetBackbone):
            features = scene_features.define_yamnet_features(backbone, self.keeps_level)
        else:
            name = config.backbone.name
            features = scene_features.define_backbone_features(backbone, name, self.keeps_level)
        function, self._layers, self.rate_hz, self.feature_dtype, self._layer_pooling = features
        # The texture and YAMNet's patch need at least one second.
        repeat_to_one_second = functools.partial(repeat_to_length, min_length=self.rate_hz)
        self.segment_function = function.prepend_transform(repeat_to_one_second)
        self.layer_columns = {name: layer.columns for name, layer in self._layers.items()}
        self.notices = backbone.notices
        self.views, self.max_segment_s = config.scenes.views, config.scenes.segment_s

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        schema.check_section(schema.ScenesOptions, config.scenes, "config.scenes")
        if config.protocol.tune_on == "test":
            raise UserError(
                "config.protocol.tune_on=test applies only to the papers' systems, not to scenes. "
                "Use config.protocol.tune_on=tuning."
            )

    @property
    def feature_key(self) -> dict[str, Any]:
        settings = {"scenes_segment_samples": self.segment_samples, "keeps_level": self.keeps_level}
        return {"backbone": dict(self._backbone.identity), **settings}

    @property
    def layer_pooling(self) -> LayerPooling | None:
        # A shorter segment is repeated first, so other systems' backbones get a different input.
        return self._layer_pooling if self.segment_samples >= self.rate_hz else None

    @to_batchable
    async def extract(self, blocks: Blocks) -> Features:
        return await run_batched(super().extract, self._mix_channels(blocks))

    @to_batchable
    async def extract_views(self, blocks: Blocks, rng: np.random.Generator) -> list[Features]:
        sampled_microphones = [microphones.generate(rng) for _ in range(self.views)]
        responses = microphones.compute_impulse_responses(sampled_microphones, self.rate_hz)
        blocks, size = self._mix_channels(blocks), self.segment_samples
        segments = (
            (index, 1, repeat_to_length(segment, size), responses[index])
            for segment, copy_indices in _assign_segments(blocks, size, self.views)
            for index in copy_indices
        )
        means = await run_batched(self.segment_function.compute_means, segments, self.views)
        return list(map(self.to_features, means))

    def fit(self, task: Task) -> Fitted:
        folds, settings, details = prepare_cross_validation(task, self.config.scenes.inner_folds)
        training_set = TrainingSet(task.training, folds, task.classes, self.views, self._layers)
        arrays, settings = fit_classifiers(training_set, settings, task.fold_checkpoints)
        if task.refit is None:
            details |= self._analyse_features(training_set, WeightedScaler(**arrays["scaler"]))
        return Fitted(arrays, (_ALL_LAYERS,), chosen=settings, details=details)

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        vectors = map_with_prefetch(lambda index: clips[index]["pooled"], range(len(clips)))
        probabilities = [
            compute_probabilities(arrays, np.stack(batch, dtype=np.float32))
            for batch in itertools.batched(vectors, _SCORING_BATCH_SIZE, strict=False)
        ]
        return np.concatenate(probabilities)[None]

    def pure_score(self, arrays: Tree, features: Features) -> jax.Array:
        return compute_probabilities(arrays, features["pooled"][None])

    def _mix_channels(self, blocks: Blocks) -> Blocks:
        """YAMNet's features are mono, and mixing first halves the copying into segments."""
        return (to_mono(block)[:, None] for block in blocks) if self._is_yamnet else blocks

    def _analyse_features(self, training_set: TrainingSet, scaler: WeightedScaler) -> Tree:
        """Returns the report's accuracy per layer and the backbone's typical classes per label."""
        labels = training_set.examples.labels
        indices = calibration.sample_stratified(labels, _ANALYSIS_CLIP_COUNT)
        rows = training_set.load_rows(indices, include_augmented=False)
        details: dict[str, Any] = {}
        layer_name = f"{self.config.backbone.name} logits"
        names = getattr(self._backbone, "class_names", ())
        if self._is_yamnet:
            layer_name, names = scene_features.AUDIOSET_LOGITS, get_yamnet_class_names(self.assets)
        if names:
            logits = rows.vectors[:, self.layer_columns[layer_name]][:, : len(names)]  # the means
            details["sounds"] = find_discriminative_sounds(logits, labels[indices], names)
        details["taps"] = _compute_layer_accuracies(rows.scale_in_place(scaler), self._layers)
        return details


def _assign_segments(
    blocks: Blocks, size: int, copy_count: int
) -> Iterator[tuple[np.ndarray, range]]:
    """Yields each segment with the indices of the augmented copies that include it."""
    # A copy includes every second segment. At equal cost, twice as many impulse responses improve
    # accuracy more than complete clips do.
    for index, (_, segment) in enumerate(windows(blocks, window=size, hop=size)):
        yield segment, range(index % 2, copy_count, 2)
    if index == 0:
        yield segment, range(1, copy_count, 2)


class TrainingSet(NamedTuple):
    examples: Examples
    folds: np.ndarray  # [clips]: the inner fold that holds each clip out, or -1
    class_count: int
    copy_count: int  # augmented copies per clip in `examples.augmented_indices`
    layers: Mapping[str, Layer]

    def load_rows(self, indices: np.ndarray, *, include_augmented: bool) -> RegressionData:
        """Returns unscaled rows: first the clips at `indices`, then their augmented copies."""
        examples, clip_indices = self.examples, indices.tolist()
        rows = list(map_with_prefetch(examples.features.__getitem__, clip_indices))
        if include_augmented:
            augmented_indices = indices[np.isin(indices, examples.augmented_indices)].tolist()
            copy_lists = map_with_prefetch(examples.views.__getitem__, augmented_indices)
            for index, copies in zip(augmented_indices, copy_lists, strict=True):
                rows += copies
                clip_indices += [index] * len(copies)
        targets = np.full((len(rows), self.class_count + 1), -1 / self.class_count, np.float32)
        targets[np.arange(len(rows)), examples.labels[clip_indices]] += 1
        # The last column is the gate's target: 1 for a clip, and -1 for an augmented copy.
        targets[:, -1] = np.where(np.arange(len(rows)) < len(indices), 1, -1)
        vectors = np.stack([features["pooled"] for features in rows], dtype=np.float32)
        return RegressionData(vectors, targets, self.folds[clip_indices])


def fit_classifiers(
    training_set: TrainingSet, settings: Settings | None, checkpoints: Store | None = None
) -> tuple[Tree, Settings]:
    """Returns the arrays and the settings, which are cross-validated if `settings` is None."""
    row_counts = {_UNAUGMENTED: 1, _ROBUST: 1 + training_set.copy_count}  # per clip
    if settings is not None:  # No row is held out, so the folds need no separate statistics.
        training_set = training_set._replace(folds=np.full_like(training_set.folds, -1))
    if len(training_set.folds) * row_counts[_ROBUST] <= MAX_EXACT_ROW_COUNT:
        scaler, solvers = _make_exact_solvers(training_set)
    else:
        scaler, solvers = _make_streaming_solvers(training_set, checkpoints, settings is not None)
    if settings is None:
        settings = {}
        for name, solver in solvers.items():
            settings |= _select_settings(name, solver, row_counts[name])
    weights = [
        solver.fit_weights(settings[name]["penalty"] * row_counts[name])
        for name, solver in solvers.items()
    ]
    arrays = {
        "scaler": scaler._asdict(),
        # Without augmented copies the gate's target is constant, so that column is dropped.
        "weights": np.hstack([weights[0][:, :-1], *weights[1:]]).astype(np.float16),
        "temperatures": {name: np.float32(settings[name]["temperature"]) for name in settings},
    }
    return arrays, settings


def compute_probabilities(arrays: Tree, vectors: Array) -> Array:
    """Maps `[clips, features]` to `[clips, classes]`, in NumPy or JAX."""
    scaled_vectors = ridge.apply_scaler(vectors, WeightedScaler(**arrays["scaler"]))
    scores = ridge.compute_scores(scaled_vectors, arrays["weights"])
    xp, temperatures = get_namespace(scores), arrays["temperatures"]

    def apply_softmax(logits: Array, name: str) -> Array:
        return calibration.probabilities(logits[None], xp.reshape(temperatures[name], 1))[0]

    if _ROBUST not in temperatures:
        return apply_softmax(scores, _UNAUGMENTED)
    class_count = scores.shape[1] // 2
    gate_weights = apply_softmax(_to_binary_logits(scores[:, -1:]), _GATE)
    probabilities = gate_weights[:, :1] * apply_softmax(scores[:, :class_count], _UNAUGMENTED)
    return probabilities + gate_weights[:, 1:] * apply_softmax(scores[:, class_count:-1], _ROBUST)


def _to_binary_logits(gate_scores: Array) -> Array:
    """Maps `[rows, 1]` to the logits of two classes: recorded clip and augmented copy."""
    return gate_scores * np.array([0.5, -0.5], np.float32)


def _select_settings(name: str, solver: Solver, rows_per_clip: int) -> Settings:
    _, targets, folds = solver.rows
    is_held_out, is_augmented = folds >= 0, targets[:, -1] < 0
    if not is_held_out.any():
        default = {"temperature": _DEFAULT_TEMPERATURE}
        gate_settings = {_GATE: default} if name == _ROBUST else {}
        return {name: {"penalty": _PENALTIES[0], **default}, **gate_settings}
    scores = np.stack([solver.predict_held_out(penalty * rows_per_clip) for penalty in _PENALTIES])
    # Each classifier is validated on the type of row that the gate will route to it.
    mask = is_held_out
    if name == _ROBUST and is_augmented[is_held_out].any():
        mask = is_held_out & is_augmented
    candidates = [{"penalty": penalty} for penalty in _PENALTIES]
    labels = targets[mask, :-1].argmax(axis=1)
    settings = {name: calibration.select_setting(candidates, scores[:, mask, :-1], labels)}
    if name == _ROBUST:
        gate_scores = scores[_PENALTIES.index(settings[name]["penalty"]), is_held_out, -1:]
        logits, labels = _to_binary_logits(gate_scores), is_augmented[is_held_out].astype(int)
        settings[_GATE] = calibration.select_setting([{}], logits[None], labels)
    return settings


def _load_scaled_rows(
    training_set: TrainingSet, indices: np.ndarray
) -> tuple[WeightedScaler, RegressionData]:
    rows = training_set.load_rows(indices, include_augmented=True)
    scaler = ridge.fit_weighted_scaler(rows.vectors, training_set.layers.values())
    return scaler, rows.scale_in_place(scaler)


def _make_exact_solvers(training_set: TrainingSet) -> tuple[WeightedScaler, dict[str, Solver]]:
    clip_count = len(training_set.folds)
    scaler, rows = _load_scaled_rows(training_set, np.arange(clip_count))
    robust_solver = ridge.ExactSolver(rows)
    clip_gram = robust_solver.gram[:clip_count, :clip_count]
    solvers: dict[str, Solver] = {
        _UNAUGMENTED: ridge.ExactSolver(rows.select_rows(slice(clip_count)), clip_gram)
    }
    return scaler, solvers | ({_ROBUST: robust_solver} if training_set.copy_count else {})


class _Statistics(NamedTuple):
    """The projection of the rows, and the normal equations of the rows that have been added."""

    scaler: WeightedScaler
    basis: ridge.PcaBasis
    clip_sums: dict[int, NormalEquations]  # by inner fold
    copy_sums: dict[int, NormalEquations]

    def add_rows(self, rows: RegressionData, clip_count: int) -> None:
        """Accumulates projected rows: `clip_count` clips, followed by their augmented copies."""
        ridge.accumulate_normal_equations(self.clip_sums, rows.select_rows(slice(clip_count)))
        ridge.accumulate_normal_equations(self.copy_sums, rows.select_rows(slice(clip_count, None)))

    def to_tree(self) -> Tree:
        """Merges the inner folds into fold -1. Only the selection of settings needs them."""
        totals = [
            {"-1": ridge.sum_normal_equations(sums.values())._asdict()} if sums else {}
            for sums in (self.clip_sums, self.copy_sums)
        ]
        components = {str(index): axes for index, axes in enumerate(self.basis.components)}
        tree = {"scaler": self.scaler._asdict(), "components": components}
        return tree | {"clips": totals[0], "copies": totals[1]}

    @classmethod
    def from_tree(cls, tree: Tree, columns: Sequence[slice]) -> Self:
        basis = ridge.PcaBasis(columns, [tree["components"][str(i)] for i in range(len(columns))])
        clip_sums, copy_sums = (
            {int(fold): NormalEquations(**sums) for fold, sums in tree[name].items()}
            for name in ("clips", "copies")
        )
        return cls(WeightedScaler(**tree["scaler"]), basis, clip_sums, copy_sums)


def _make_streaming_solvers(
    training_set: TrainingSet, checkpoints: Store | None, has_settings: bool
) -> tuple[WeightedScaler, dict[str, Solver]]:
    """Accumulates normal equations in one pass. A refit adds its new clips to the first fit's."""
    examples, folds, _, copy_count, layers = training_set
    columns, digests = [layer.columns for layer in layers.values()], np.array(examples.digests, "S")
    checkpoint = checkpoints.get("statistics", None) if checkpoints and has_settings else None
    indices = np.flatnonzero(np.isin(digests, checkpoint["digests"] if checkpoint else digests[:0]))
    # The counts differ if a new clip is a duplicate of one in the first fit.
    if checkpoint and 0 < len(indices) == len(checkpoint["digests"]):
        statistics = _Statistics.from_tree(checkpoint, columns)
        sample = RegressionData(np.empty(0), np.empty(0), np.empty(0))  # no row is validated
    else:
        indices = _sample_clips(training_set)
        scaler, sample = _load_scaled_rows(training_set, indices)
        basis = ridge.fit_pca_basis(sample.vectors, columns, PROJECTION_RANK)
        statistics, sample = _Statistics(scaler, basis, {}, {}), basis.project_rows(sample)
        statistics.add_rows(sample, len(indices))
    scaler, basis, clip_sums, copy_sums = statistics
    for chunk in _split_chunks(training_set, np.setdiff1d(np.arange(len(folds)), indices)):
        rows = training_set.load_rows(chunk, include_augmented=True)
        statistics.add_rows(basis.project_rows(rows.scale_in_place(scaler)), len(chunk))
    if checkpoints and not has_settings:
        checkpoints.put("statistics", None, statistics.to_tree() | {"digests": digests})

    solvers: dict[str, Solver] = {}
    if len(folds) <= MAX_EXACT_ROW_COUNT:
        rows = training_set.load_rows(np.arange(len(folds)), include_augmented=False)
        solvers[_UNAUGMENTED] = ridge.ExactSolver(rows.scale_in_place(scaler))
    else:
        clip_rows = sample.select_rows(slice(len(indices)))
        solvers[_UNAUGMENTED] = ridge.StreamingSolver(clip_rows, clip_sums, basis)
    if copy_count:
        for fold, equations in clip_sums.items():
            terms = [equations, copy_sums[fold]] if fold in copy_sums else [equations]
            copy_sums[fold] = ridge.sum_normal_equations(terms)
        solvers[_ROBUST] = ridge.StreamingSolver(sample, copy_sums, basis)
    return scaler, solvers


def _sample_clips(training_set: TrainingSet) -> np.ndarray:
    """Returns the clips whose rows determine the projection and the settings."""
    examples, folds, _, copy_count, _ = training_set
    candidates = np.array(examples.augmented_indices if copy_count else range(len(folds)))
    sample_size = MAX_EXACT_ROW_COUNT // (1 + copy_count)
    return candidates[calibration.sample_stratified(examples.labels[candidates], sample_size)]


def _split_chunks(training_set: TrainingSet, indices: np.ndarray) -> list[np.ndarray]:
    """Returns chunks of `indices`, sorted by fold so that each updates few normal equations."""
    order = indices[np.argsort(training_set.folds[indices], kind="stable")]
    is_augmented = np.isin(order, training_set.examples.augmented_indices)
    row_ends = np.cumsum(1 + training_set.copy_count * is_augmented)
    chunks = np.split(order, np.flatnonzero(np.diff(row_ends // _CHUNK_ROW_COUNT)) + 1)
    return chunks if len(indices) else []


def _compute_layer_accuracies(
    rows: RegressionData, layers: Mapping[str, Layer]
) -> dict[str, float]:
    """Returns the cross-validated accuracy of each layer alone and of all, if a row is held out."""
    is_held_out = rows.folds >= 0
    if not is_held_out.any():
        return {}
    labels, accuracies = rows.targets[is_held_out, :-1].argmax(axis=1), {}
    total_gram = np.zeros((len(rows.folds),) * 2, np.float32)

    def compute_accuracy(gram: np.ndarray) -> float:
        scores = ridge.ExactSolver(rows, gram).predict_held_out(_ANALYSIS_PENALTY)
        return float((scores[is_held_out, :-1].argmax(axis=1) == labels).mean())

    for name, layer in layers.items():
        vectors = rows.vectors[:, layer.columns]
        gram = vectors @ vectors.T
        total_gram += gram
        accuracies[name] = compute_accuracy(gram / np.float32(layer.variance_fraction))
    return accuracies | {_ALL_LAYERS: compute_accuracy(total_gram)}


def find_discriminative_sounds(
    logits: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> list[dict[str, float]]:
    """Returns for each label the sounds whose scores most exceed their mean on the other labels."""
    # A difference of square roots counts weak sounds. Unlike a ratio, it ignores absent ones.
    scores = np.exp(-np.logaddexp(0, -logits) / 2)
    means = np.stack([scores[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    class_margins = means - (means.sum(axis=0) - means) / max(len(means) - 1, 1)
    return [
        {
            names[index]: float(margins[index])
            for index in np.argsort(-margins)[:_SOUND_COUNT_PER_CLASS]
            if margins[index] > 0
        }
        for margins in class_margins
    ]
