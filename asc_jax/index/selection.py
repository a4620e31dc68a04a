"""Active learning: chooses the windows to label, and estimates what the labels have achieved.

Windows are chosen by uncertainty herding: each one maximises the increase in kernel coverage of
the windows about which a ridge classifier is uncertain. Without labels all windows weigh the same,
so the first choices are representative.
"""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax.analysis import intervals
from asc_jax.data.corpus import Clip
from asc_jax.errors import require_range
from asc_jax.index.catalogue import Index, Window
from asc_jax.index.label_table import read_labelled_clips
from asc_jax.progress import logger
from asc_jax.storage.files import to_local_path
from asc_jax.storage.outcomes import RANDOM, REPRESENTATIVE, UNCERTAIN, get_sampling

DEFAULT_RANDOM_FRACTION = 0.1
MAX_SUGGESTION_COUNT = 2000

_POOL_SIZE = 16_384  # windows that are scored for uncertainty
_CANDIDATE_COUNT = 2048  # windows of the pool whose pairwise kernel is computed
_MAX_COVERING_COUNT = 4096  # labelled windows that count towards the coverage
_MAX_WINDOWS_PER_CLIP = 8  # in the classifier's training set
_RIDGE_PENALTY = 0.3
# The margins of a strongly regularised classifier select more informative windows.
_MARGIN_PENALTY, _MARGIN_SCALE = 3.0, 0.1

_MIN_TEST_COUNT, _MAX_TEST_COUNT = 3, 200  # random windows in an estimate of accuracy
_MIN_RECENT_COUNT, _RECENT_FRACTION, _MAX_CONVERGED_CHANGE = 20, 0.25, 0.05


class MatchedLabels(NamedTuple):
    """The labelled windows of an index, in the order of their table."""

    rows: np.ndarray  # [examples]: rows of `Index.vectors`
    labels: np.ndarray  # [examples]: class names
    clip_indices: np.ndarray  # [examples]: counts the table's matched clips
    samplings: Sequence[str]  # per matched clip: its `sampling` cell
    covered_rows: np.ndarray  # every window that overlaps a labelled clip


class Progress(NamedTuple):
    """Estimates for the ridge classifier. None means that there are too few labels."""

    random_count: int  # once there is an `accuracy`, of the latest windows on which it is measured
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    recent_count: int = 0
    changed_fraction: float | None = None  # of all predictions, by the `recent_count` last labels
    has_converged: bool = False


class _RidgeClassifier(NamedTuple):
    classes: np.ndarray
    weights: np.ndarray  # [64, classes]

    def predict_labels(self, vectors: np.ndarray) -> np.ndarray:
        return self.classes[(vectors @ self.weights).argmax(axis=-1)]


def suggest_windows(
    index: Index,
    count: int,
    labels: str | os.PathLike[str] | None = None,
    *,
    random_fraction: float = DEFAULT_RANDOM_FRACTION,
    seed: int = 0,
) -> list[Window]:
    """Chooses the next windows to label: representative ones at first, then uncertain ones.

    Args:
      index: The result of `load_index`.
      count: The number of windows, at most 2,000.
      labels: A table of the clips labelled so far, or any other data source. No window that they
        overlap is returned.
      random_fraction: The fraction of the windows to draw uniformly, for measuring accuracy.
      seed: The seed of all random draws.

    Returns:
      The most informative windows first, with random ones evenly interleaved. There are fewer than
      `count` if the index has no more.
    """
    max_count = MAX_SUGGESTION_COUNT if len(index) > MAX_SUGGESTION_COUNT else np.inf
    require_range("count", count, 1, max_count)
    require_range("random_fraction", random_fraction, 0, 1)
    require_range("seed", seed, 0)
    clips = [] if labels is None else read_labelled_clips(str(to_local_path(labels)))
    matched_labels = match_labels(clips, index.find_rows)
    if warning := describe_unmatched_labels(clips, matched_labels):
        logger.warning("%s", warning)
    sampler = WindowSampler(index, seed, random_fraction)
    return sampler.choose_windows(matched_labels, count)


def describe_unmatched_labels(clips: Sequence[Clip], labels: MatchedLabels) -> str:
    """Returns a warning if `labels` lacks any of the labelled `clips`, or else an empty string."""
    labelled_count = sum(bool(clip.label) for clip in clips)
    if not (unmatched_count := labelled_count - len(labels.samplings)):
        return ""
    return (
        f"{unmatched_count} of {labelled_count} labelled clips are not in the index, and do not "
        "affect the choice. If the recordings have moved, update the index and the table's paths."
    )


def match_labels(clips: Sequence[Clip], find_rows: Callable[..., np.ndarray]) -> MatchedLabels:
    """Finds the windows of the labelled `clips` with `Index.find_rows`, or a cache of it."""
    examples, samplings, covered_rows = list[tuple[int, str, int]](), list[str](), list[int]()
    for clip in clips:
        if (
            clip.label
            and clip.path
            and (rows := find_rows(clip.path, clip.start_s, clip.end_s).tolist())
        ):
            stride = -(-len(rows) // _MAX_WINDOWS_PER_CLIP)
            examples += [(row, clip.label, len(samplings)) for row in rows[::stride]]
            samplings.append(get_sampling(clip.columns).casefold())
            covered_rows += rows
    rows, labels, clip_indices = zip(*examples, strict=True) if examples else ((), (), ())
    arrays = np.array(rows, int), np.array(labels, str), np.array(clip_indices, int)
    return MatchedLabels(*arrays, samplings, np.array(covered_rows, int))


class WindowSampler:
    """Chooses windows from a seeded random sample of an index, in time independent of its size."""

    def __init__(
        self, index: Index, seed: int = 0, random_fraction: float = DEFAULT_RANDOM_FRACTION
    ) -> None:
        self.index, self._seed, self._random_fraction = index, seed, random_fraction
        self._permutation = np.random.default_rng(seed).permutation(len(index))
        self._sample_rows = functools.cache(self._sample_rows_uncached)

    def choose_windows(
        self, labels: MatchedLabels, count: int, excluded_rows: Sequence[int] = ()
    ) -> list[Window]:
        """Returns up to `count` windows that are unlike `labels` and `excluded_rows`."""
        covered_rows = np.concatenate([labels.covered_rows, np.array(excluded_rows, int)])
        pool = self.sample_pool(covered_rows)
        is_random = self._schedule_random_draws(labels.samplings, min(count, len(pool)))
        random_rows, pool = np.split(pool, [is_random.sum()])
        labelled_vectors = self.index.vectors[labels.rows]
        classifier = _fit_classifier(labelled_vectors, labels.labels, _MARGIN_PENALTY)
        covered_rows = np.concatenate([labels.rows, np.array(excluded_rows, int), random_rows])
        rows = np.empty(len(is_random), int)
        rows[is_random] = random_rows
        if suggested_count := len(rows) - len(random_rows):
            rows[~is_random] = self._choose_rows(pool, covered_rows, classifier, suggested_count)
        samplings = np.where(is_random, RANDOM, UNCERTAIN if classifier else REPRESENTATIVE)
        return list(map(self.index.get_window, rows, samplings.tolist(), strict=True))

    def sample_pool(self, excluded_rows: np.ndarray) -> np.ndarray:
        """Returns a uniform sample of the other rows, in a fixed random order."""
        rows = self._sample_rows(_POOL_SIZE * (1 + 2 * len(excluded_rows) // _POOL_SIZE))
        return rows[~np.isin(rows, excluded_rows)][:_POOL_SIZE]

    def _sample_rows_uncached(self, sample_size: int) -> np.ndarray:
        rows = self._permutation[:sample_size]
        recording_indices = self.index.find_recordings(rows)
        available_indices = list(filter(self.index.is_available, np.unique(recording_indices)))
        is_available = np.isin(recording_indices, available_indices)
        return rows[is_available & ~self.index.is_overlapping_tail(rows)]

    def _schedule_random_draws(self, samplings: Sequence[str], count: int) -> np.ndarray:
        """Returns which of the next `count` windows must be random to maintain their fraction."""
        random_count = samplings.count(RANDOM)
        total_count = random_count + samplings.count(REPRESENTATIVE) + samplings.count(UNCERTAIN)
        is_random = np.zeros(count, bool)
        for position in range(count):
            target_count = self._random_fraction * (total_count + position + 1) + 1e-9
            is_random[position] = self._random_fraction == 1 or random_count + 1 <= target_count
            random_count += int(is_random[position])
        return is_random

    def _choose_rows(
        self,
        pool: np.ndarray,
        covered_rows: np.ndarray,
        classifier: _RidgeClassifier | None,
        count: int,
    ) -> np.ndarray:
        vectors, weights = self.index.vectors[pool], np.ones(len(pool))
        if classifier:
            scores = np.sort(vectors @ classifier.weights, axis=1)
            weights = np.exp((scores[:, -2] - scores[:, -1]) / _MARGIN_SCALE, dtype=float)
        if len(pool) > (candidate_count := max(_CANDIDATE_COUNT, 2 * count)):
            # Priority sampling: the adjusted weights give unbiased sums over the pool.
            rng = np.random.default_rng([self._seed, len(covered_rows)])
            priorities = weights / (1 - rng.random(len(pool)))
            *indices, threshold_index = np.argsort(-priorities)[: candidate_count + 1]
            weights = np.maximum(weights[indices], priorities[threshold_index])
            pool, vectors = pool[indices], vectors[indices]
        covered_vectors = self.index.vectors[covered_rows[-_MAX_COVERING_COUNT:]]
        return pool[maximise_coverage(vectors, weights, covered_vectors, count)]


def maximise_coverage(
    vectors: np.ndarray, weights: np.ndarray, covered_vectors: np.ndarray, count: int
) -> list[int]:
    """Greedily selects `count` unit vectors to maximise each one's weighted best kernel value."""
    kernel, weights = np.exp(vectors @ vectors.T - 1), weights.astype(vectors.dtype)
    coverage = np.exp((vectors @ covered_vectors.T).max(axis=1, initial=-np.inf) - 1)

    def compute_gains(rows: np.ndarray | slice) -> np.ndarray:
        return weights[rows] @ np.maximum(kernel[rows] - coverage[rows, None], 0)

    gains, indices = compute_gains(slice(None)).astype(float), list[int]()
    for _ in range(count):
        if indices:  # Only the rows that the last selection covers better change their gain.
            changed_rows = np.flatnonzero(kernel[indices[-1]] > coverage)
            gains -= compute_gains(changed_rows)
            coverage[changed_rows] = kernel[indices[-1], changed_rows]
            gains += compute_gains(changed_rows)
        indices.append(int(gains.argmax()))
        gains[indices[-1]] = -np.inf
    return indices


def predict_label(index: Index, labels: MatchedLabels, rows: np.ndarray) -> str | None:
    """Returns the class of the mean vector of `rows`, or None with fewer than two classes."""
    classifier = _fit_classifier(index.vectors[labels.rows], labels.labels)
    return str(classifier.predict_labels(index.vectors[rows].mean(axis=0))) if classifier else None


def measure_progress(sampler: WindowSampler, labels: MatchedLabels) -> Progress:
    """Estimates accuracy from the random windows, and the effect of the most recent labels."""
    all_vectors, clip_count = sampler.index.vectors, len(labels.samplings)
    vectors, progress = all_vectors[labels.rows], Progress(labels.samplings.count(RANDOM))
    if not (classifier := _fit_classifier(vectors, labels.labels)):
        return progress
    # The earlier half tested a classifier that is now out of date.
    if (test_count := min(progress.random_count // 2, _MAX_TEST_COUNT)) >= _MIN_TEST_COUNT:
        random_indices = np.flatnonzero(np.array(labels.samplings) == RANDOM)[-test_count:]
        test_rows = np.searchsorted(labels.clip_indices, random_indices)
        is_correct = _evaluate_prequentially(vectors, labels.labels, test_rows)
        # The windows are independent draws from the index, so each is a group.
        accuracy, interval = intervals.estimate_accuracy(
            is_correct, intervals.build_design(test_rows)
        )
        progress = Progress(len(test_rows), accuracy, interval)
    recent_count = max(_MIN_RECENT_COUNT, round(_RECENT_FRACTION * clip_count))
    is_earlier = labels.clip_indices < clip_count - recent_count
    earlier_classifier = _fit_classifier(vectors[is_earlier], labels.labels[is_earlier])
    if earlier_classifier is None:
        return progress
    sample = all_vectors[sampler.sample_pool(labels.rows[:0])[:_CANDIDATE_COUNT]]
    is_changed = classifier.predict_labels(sample) != earlier_classifier.predict_labels(sample)
    changed_fraction = float(is_changed.sum() / max(len(sample), 1))
    has_new_class = len(classifier.classes) > len(earlier_classifier.classes)
    has_converged = changed_fraction < _MAX_CONVERGED_CHANGE and not has_new_class
    return progress._replace(
        recent_count=recent_count, changed_fraction=changed_fraction, has_converged=has_converged
    )


def _evaluate_prequentially(
    vectors: np.ndarray, labels: np.ndarray, test_indices: np.ndarray
) -> np.ndarray:
    """Returns whether a classifier of only the preceding examples is correct for each test one."""
    # Leave-one-out would be too pessimistic: later windows are chosen to be far from these.
    targets = labels[:, None] == np.unique(labels)
    gram = _RIDGE_PENALTY * np.eye(vectors.shape[1])
    cross_products, is_correct = np.zeros((vectors.shape[1], targets.shape[1])), []
    for start, index in itertools.pairwise([0, *test_indices]):
        gram += vectors[start:index].T @ vectors[start:index]
        cross_products += vectors[start:index].T @ targets[start:index]
        scores = np.linalg.solve(gram, vectors[index]) @ cross_products
        is_known = cross_products.any(axis=0)
        is_correct.append((targets[index] & is_known)[np.where(is_known, scores, -np.inf).argmax()])
    return np.array(is_correct)


def _fit_classifier(
    vectors: np.ndarray, labels: np.ndarray, penalty: float = _RIDGE_PENALTY
) -> _RidgeClassifier | None:
    """Fits one-versus-rest ridge regression. Returns None with fewer than two classes."""
    if len(classes := np.unique(labels)) < 2:
        return None
    gram = vectors.T @ vectors + penalty * np.eye(vectors.shape[1])
    weights = np.linalg.solve(gram, vectors.T @ (labels[:, None] == classes))
    return _RidgeClassifier(classes, weights.astype(np.float32))
