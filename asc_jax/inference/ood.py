"""Out-of-distribution (OOD) detection, for any system that has an embedding.

The score is the Mahalanobis distance to the nearest class mean (Lee et al. 2018), after a random
projection to a fixed width. It is divided by a threshold that is calibrated on held-out groups, so
a clip is in-distribution up to 1, and the distances of several folds or systems can be averaged.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax import devices
from asc_jax.arrays import Array, get_namespace, matmul
from asc_jax.classifiers.calibration import assign_inner_folds, subsample_indices
from asc_jax.errors import UserError
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Capability, Examples, Features, System, Task
from asc_jax.systems.extraction import map_feature_batches
from asc_jax.threads import map_clips, map_with_prefetch, map_without_blas_threads

# The target and the upper bound for the fraction of clips from unseen groups that are flagged.
_FALSE_POSITIVE_RATE, _MAX_FALSE_POSITIVE_RATE = 0.05, 0.1
_MIN_MEDIAN_CLASS_SIZE = 4
_SHORT_DURATIONS_S, _SHORT_CLIP_COUNT, _DURATION_TOLERANCE = (1.0, 2.0, 5.0), 40, 0.95
_PROJECTION_WIDTH = 256
_SAMPLED_CLIP_COUNT, _MIN_SAMPLED_CLIPS_PER_CLASS = 1000, 5
_INNER_FOLD_COUNT = 4
_BLOCK_ROW_COUNT = 16  # so that intermediate arrays fit the CPU cache
# Added to each variance, as a multiple of the mean variance. A few hundred clips estimate the
# principal directions well, but not the low-variance ones.
_VARIANCE_REGULARISATION, _COVARIANCE_REGULARISATION = 0.3, 10.0

type Embedding = Mapping[str, Array]
"""A `[clips, width]` array for each layer or channel."""


class OodDetector(NamedTuple):
    """The saved detector. Its size does not depend on the number of training clips."""

    mean: np.ndarray  # [features]
    scale: np.ndarray  # [features], with random signs
    whitening: np.ndarray  # [width, width]
    centres: np.ndarray  # [classes, width], whitened
    threshold: np.ndarray
    # The defaults load format 2, which has one threshold for all durations.
    durations_s: np.ndarray = np.zeros(1, np.float32)  # ascending, up to the training clip length
    duration_factors: np.ndarray = np.ones(1, np.float32)  # scale `threshold` from each duration on


class ShortClips(NamedTuple):
    """Truncated training clips, which calibrate the threshold for shorter input."""

    full_duration_s: float
    extract_features: Callable[[Sequence[int], float], Sequence[Features]]  # (indices, duration_s)


def compute_distances(
    detector: OodDetector, embedding: Embedding, durations_s: Array = np.inf
) -> Array:
    """Returns `[clips]`, in NumPy or JAX: above 1 is OOD, and 0 is too short for a decision."""
    xp = get_namespace(*embedding.values())
    min_durations_s = _DURATION_TOLERANCE * detector.durations_s
    has_min_duration = xp.asarray(durations_s)[..., None] >= min_durations_s
    # The factors descend, so the largest reciprocal belongs to the longest applicable duration.
    scale = (has_min_duration.astype(np.float32) / detector.duration_factors).max(axis=-1)
    return xp.maximum(_compute_mahalanobis(detector, _concatenate_layers(embedding)), 1e-6) * scale


def get_min_duration_s(detector: OodDetector) -> float:
    return _DURATION_TOLERANCE * float(detector.durations_s[0])


def compute_descriptors(system: System, features: Sequence[Features]) -> Embedding:
    """Stacks the `System.describe` outputs of several clips, in NumPy or JAX."""
    descriptors = [system.describe(clip_features) for clip_features in features]
    stack = get_namespace(*descriptors[0].values()).stack
    return {name: stack([layers[name] for layers in descriptors]) for name in descriptors[0]}


def has_min_clip_counts(labels: np.ndarray) -> bool:
    # A smaller class often comes from one recording, and would make the threshold too low.
    return bool(np.median(np.bincount(labels)) >= _MIN_MEDIAN_CLASS_SIZE)


def fit_detector(
    system: System,
    arrays: Tree,
    examples: Examples,
    threshold_scale: float = 1.0,
    short_clips: ShortClips | None = None,
) -> OodDetector | None:
    """Fits a detector. Returns None without an embedding, or with too few groups to hold out."""
    # Augmented copies count as training audio, but only original clips calibrate the threshold.
    clip_indices = _sample_classes(examples.labels, np.arange(len(examples.labels)))
    augmented_indices = _sample_classes(examples.labels, np.array(examples.augmented_indices, int))
    source_indices = np.append(clip_indices, augmented_indices)

    def load_features(row: int) -> Features:
        if row < len(clip_indices):
            return examples.features[int(source_indices[row])]
        augmented_copies = examples.views[int(source_indices[row])]
        return augmented_copies[row % len(augmented_copies)]

    features = map_with_prefetch(load_features, range(len(source_indices)))
    if not (embedding := _compute_embedding(system, arrays, features)):
        return None
    vectors = _concatenate_layers(embedding)
    labels, groups = examples.labels[source_indices], examples.groups[source_indices]
    layer_widths = [embedding[name].shape[1] for name in sorted(embedding)]
    folds = _assign_folds(labels, groups)
    held_out_rows = np.flatnonzero(folds[: len(clip_indices)] >= 0)
    if len(np.unique(groups[held_out_rows])) < 2:
        return None
    inner_folds = np.unique(folds[held_out_rows])
    row_sets = [np.arange(len(folds)), *(np.flatnonzero(folds != fold) for fold in inner_folds)]
    detector, *inner_detectors = map_without_blas_threads(
        functools.partial(_fit_gaussians, vectors, labels, layer_widths), row_sets
    )

    def calibrate_threshold(rows: np.ndarray, row_vectors: np.ndarray) -> float:
        """Measures each row with the inner detector that was fitted without its group."""
        distances = [
            _compute_mahalanobis(inner_detector, row_vectors[folds[rows] == fold])
            for fold, inner_detector in zip(inner_folds, inner_detectors, strict=True)
        ]
        return _estimate_threshold(np.concatenate(distances), len(np.unique(groups[rows])))

    threshold = calibrate_threshold(held_out_rows, vectors[held_out_rows])
    detector = detector._replace(threshold=np.array(threshold_scale * threshold, np.float32))
    if short_clips is None:
        return detector
    digests = [examples.digests[index] for index in clip_indices]
    rows = _sample_groups(held_out_rows, groups, digests)
    max_duration_s = 0.9 * short_clips.full_duration_s
    durations_s = [duration_s for duration_s in _SHORT_DURATIONS_S if duration_s < max_duration_s]
    factors = []
    for duration_s in durations_s:
        short_features = short_clips.extract_features(clip_indices[rows].tolist(), duration_s)
        features = map_clips(short_features.__getitem__, range(len(rows)))
        short_vectors = _concatenate_layers(_compute_embedding(system, arrays, features))
        factors.append(calibrate_threshold(rows, short_vectors) / threshold)
    return detector._replace(
        durations_s=np.array([*durations_s, short_clips.full_duration_s], np.float32),
        duration_factors=np.maximum.accumulate(np.array([1, *factors[::-1]], np.float32))[::-1],
    )


def make_threshold_calibrator(system: System, task: Task) -> Callable[[Tree], float]:
    """Returns a function from the first fit's arrays to `fit_detector`'s `threshold_scale`."""

    # A learned embedding clusters all its training clips, including those that the detector holds
    # out. The validation set shows by what factor that makes the threshold too low.
    def measure_threshold_scale(arrays: Tree) -> float:
        validation_set = task.tuning
        has_descriptors = Capability.OOD_FEATURES in system.capabilities
        if has_descriptors or task.is_tuned_on_test_set or validation_set is None:
            return 1.0
        if (detector := fit_detector(system, arrays, task.training)) is None:
            return 1.0
        indices = _sample_classes(validation_set.labels, np.arange(len(validation_set.labels)))
        features = map_with_prefetch(validation_set.features.__getitem__, indices.tolist())
        distances = compute_distances(detector, _compute_embedding(system, arrays, features))
        return max(1.0, float(np.quantile(distances, 1 - _FALSE_POSITIVE_RATE)))

    return measure_threshold_scale


def _compute_embedding(system: System, arrays: Tree, features: Iterable[Features]) -> Embedding:
    """Returns an empty mapping if `system` cannot embed the features that it scores."""
    capabilities = system.capabilities
    if Capability.OOD_FEATURES in capabilities:
        return map_feature_batches(lambda batch: compute_descriptors(system, batch), features)
    if Capability.EMBED not in capabilities or Capability.EXTRACT_TO_EMBED in capabilities:
        return {}
    try:
        return map_feature_batches(
            lambda batch: devices.fetch_arrays(system.embed(arrays, batch)), features
        )
    except UserError:  # Some systems have an embedding only under certain settings.
        return {}


def _sample_classes(labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Samples `indices` with one limit per class, so that rare classes are not flagged as OOD."""
    classes = np.unique(labels[indices])
    max_count = max(_MIN_SAMPLED_CLIPS_PER_CLASS, _SAMPLED_CLIP_COUNT // max(1, len(classes)))
    samples = [subsample_indices(indices[labels[indices] == label], max_count) for label in classes]
    return np.concatenate([indices[:0], *samples])


def _sample_groups(indices: np.ndarray, groups: np.ndarray, digests: Sequence[str]) -> np.ndarray:
    """Samples at most one index per group, in digest order so that folds select the same clips."""
    shuffled_indices = np.array(sorted(indices, key=digests.__getitem__))
    first_positions = np.sort(np.unique(groups[shuffled_indices], return_index=True)[1])
    return shuffled_indices[first_positions[:_SHORT_CLIP_COUNT]]


def _assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    folds = assign_inner_folds(labels, groups, _INNER_FOLD_COUNT, seed=0)
    # If no class has a second group, entire classes are held out, which raises the threshold.
    if folds.max() < 0 and np.ptp(groups):
        return np.unique(groups, return_inverse=True)[1] % _INNER_FOLD_COUNT
    return folds


def _fit_gaussians(
    vectors: np.ndarray, labels: np.ndarray, layer_widths: Sequence[int], rows: np.ndarray
) -> OodDetector:
    """Fits class means and a shared covariance to `rows`. Each layer gets equal total variance."""
    blocks = np.array_split(rows, -(-len(rows) // _BLOCK_ROW_COUNT))
    labels, scales = labels[rows], []
    mean = sum(vectors[block].sum(axis=0) for block in blocks) / np.float32(len(rows))
    sums_of_squares = sum(np.square(vectors[block] - mean).sum(axis=0) for block in blocks)
    for variances in np.split(sums_of_squares / len(rows), np.cumsum(layer_widths)[:-1]):
        denominators = variances + _VARIANCE_REGULARISATION * variances.mean() + 1e-12
        scales.append((denominators * max(1.0, (variances / denominators).sum())) ** -0.5)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), vectors.shape[1])
    scale = np.concatenate(scales) * signs
    projections = np.concatenate(
        [_project_vectors((vectors[block] - mean) * scale) for block in blocks], dtype=np.float64
    )
    classes, class_indices = np.unique(labels, return_inverse=True)
    centres = np.stack([projections[labels == label].mean(axis=0) for label in classes])
    residuals = projections - centres[class_indices]
    covariance = residuals.T @ residuals / len(rows)
    # Single-clip classes have no variance, so a fraction of the total variance is the lower bound.
    mean_variance = max(np.diag(covariance).mean(), 1e-3 * np.square(projections).mean(), 1e-12)
    covariance += _COVARIANCE_REGULARISATION * mean_variance * np.eye(len(covariance))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    arrays = mean, scale, whitening, centres @ whitening, 1
    return OodDetector(*(np.asarray(array, np.float32) for array in arrays))


def _compute_mahalanobis(detector: OodDetector, vectors: Array) -> Array:
    """Returns each vector's distance to its nearest class mean, divided by the threshold."""
    xp = get_namespace(vectors)
    projections = _project_vectors((vectors - detector.mean) * detector.scale)
    points, centres = matmul(projections, detector.whitening), xp.asarray(detector.centres)
    similarities = matmul(points, centres.T) - (centres * centres).sum(axis=1) / 2
    offsets = points - centres[similarities.argmax(axis=1)]
    return xp.sqrt((offsets * offsets).sum(axis=1)) / detector.threshold


def _concatenate_layers(embedding: Embedding) -> Array:
    # Saved detectors depend on this column order, and so on the names of the layers.
    arrays = [embedding[name] for name in sorted(embedding)]
    return get_namespace(*arrays).concatenate(arrays, axis=1).astype(np.float32)


def _project_vectors(vectors: Array) -> Array:
    """Sums columns modulo `_PROJECTION_WIDTH`. After random signs, this preserves distances."""
    row_count, width = len(vectors), min(_PROJECTION_WIDTH, vectors.shape[1])
    vectors = get_namespace(vectors).pad(vectors, ((0, 0), (0, -vectors.shape[1] % width)))
    return vectors.reshape(row_count, vectors.shape[1] // width, width).sum(axis=1)


def _estimate_threshold(distances: np.ndarray, group_count: int) -> float:
    """Returns the quantile of held-out `distances`, or a log-normal bound if that is higher."""
    import scipy.special  # It is slow to import, and prediction does not need it.

    # A small sample underestimates the tail, and only groups are independent. The prediction bound
    # targets `_FALSE_POSITIVE_RATE`. The tolerance bound keeps the rate below
    # `_MAX_FALSE_POSITIVE_RATE` with 95% confidence.
    log_distances, quantile = np.log(distances + 1e-6), 1 - _FALSE_POSITIVE_RATE
    degrees_of_freedom, sqrt_count = group_count - 1, np.sqrt(group_count)
    t_quantile = scipy.special.stdtrit(degrees_of_freedom, quantile)
    prediction_factor = t_quantile * np.sqrt(1 + 1 / group_count)
    noncentrality = scipy.special.ndtri(1 - _MAX_FALSE_POSITIVE_RATE) * sqrt_count
    tolerance_factor = scipy.special.nctdtrit(degrees_of_freedom, noncentrality, 0.95) / sqrt_count
    margin = max(prediction_factor, tolerance_factor) * log_distances.std(ddof=1)
    return float(np.exp(max(log_distances.mean() + margin, np.quantile(log_distances, quantile))))
