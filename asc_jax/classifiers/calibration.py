"""Inner cross-validation: folds, subsampling, hyperparameter selection and temperature scaling."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array, compute_detached_max, get_namespace
from asc_jax.classifiers.batching import MIN_BUCKET_ROW_COUNT, Layers, Scorer, score_layers
from asc_jax.shapes import get_bucket_size, pad_axis

LayerHyperparameters = dict[str, float]
"""One layer's hyperparameters, by name."""

_TARGET_CLIP_COUNT = 1000  # held-out clips, which suffice to fit one temperature


def assign_inner_folds(
    labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Returns each clip's stratified group fold, from 0, or -1 if the clip is never held out."""
    _, first_clips, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first_clips)), labels[first_clips]))
    folds = (np.argsort(order) % fold_count)[group_indices]
    # Every training set must contain every class, so a class in a single fold is never held out.
    for label in np.unique(labels):
        if np.ptp(folds[labels == label]) == 0:
            folds[np.isin(group_indices, group_indices[labels == label])] = -1
    return folds


def subsample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced elements of `indices`, in order."""
    sample_count = min(max_count, len(indices))
    return indices[np.arange(sample_count) * len(indices) // max(sample_count, 1)]


def sample_stratified(strata: np.ndarray, sample_count: int) -> np.ndarray:
    """Returns about `sample_count` sorted indices, in proportion and at least one per stratum."""
    samples = [
        subsample_indices(indices, max(1, len(indices) * sample_count // len(strata)))
        for indices in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata))
    ]
    return np.sort(np.concatenate(samples))


def probabilities(scores: Array, temperatures: Array) -> Array:
    """Converts class scores to probabilities, by a softmax with one temperature per layer.

    Args:
      scores: Class scores, `[layers, clips, classes]`.
      temperatures: Each layer's "temperature" from a classifier's `tune`, `[layers]`.

    Returns:
      Probabilities, `[layers, clips, classes]`, as a NumPy array if both inputs are NumPy arrays.
    """
    logits = (scores - compute_detached_max(scores)) / temperatures[:, None, None]
    exponentials = get_namespace(logits).exp(logits)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def to_log_scores(probabilities: Array) -> Array:
    """Returns scores whose softmax at a temperature of 1 is `probabilities`, for recalibration."""
    return get_namespace(probabilities).log(probabilities + 1e-30)


def fit_temperature(
    scores: jax.Array, labels: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the temperature that minimises the log loss of `[clips, classes]`, and that loss."""
    clip_count, class_count = mask.sum(), scores.shape[-1]
    # As in Platt scaling, the target of the true class is (n + 1) / (n + 2) for n clips, so that a
    # small set without errors does not produce probabilities of 1. For n = 0 the temperature is 1.
    smoothing = 1 / (clip_count + 2)
    # With clips on the last axis, each iteration is a few long vector operations.
    scores = (scores - scores.max(axis=-1, keepdims=True)).T
    one_hot = labels == jnp.arange(class_count)[:, None]
    targets = jnp.where(one_hot, 1 - smoothing, smoothing / (class_count - 1))
    target_scores = (targets * scores).sum(axis=0)

    def bisect_interval(iteration: int, log_scale: jax.Array) -> jax.Array:
        exponentials = jnp.exp(jnp.exp(log_scale) * scores)
        mean_scores = (exponentials * scores).sum(axis=0) / exponentials.sum(axis=0)
        slope = (mask * (mean_scores - target_scores)).sum()
        return log_scale - jnp.sign(slope) * 4 * 0.5**iteration

    # The loss is convex in `scale`, the inverse temperature, which is searched from e^-8 to e^8.
    scale = jnp.exp(jax.lax.fori_loop(0, 14, bisect_interval, jnp.zeros(())))
    losses = jnp.log(jnp.exp(scale * scores).sum(axis=0)) - scale * target_scores
    return 1 / scale, (mask * losses).sum() / jnp.maximum(clip_count, 1)


_fit_temperatures = jax.jit(jax.vmap(fit_temperature, (0, None, None)))


def select_setting(
    candidates: Sequence[LayerHyperparameters], scores: np.ndarray, labels: np.ndarray
) -> LayerHyperparameters:
    """Returns the first candidate with the lowest calibrated log loss, and its "temperature"."""
    return find_best_setting(candidates, scores, labels)[0]


def find_best_setting(
    candidates: Sequence[LayerHyperparameters], scores: np.ndarray, labels: np.ndarray
) -> tuple[LayerHyperparameters, float]:
    """Returns the result of `select_setting`, and its log loss."""
    row_count = get_bucket_size(len(labels), MIN_BUCKET_ROW_COUNT)
    mask = np.arange(row_count) < len(labels)
    scores = pad_axis(scores, row_count, axis=1)  # held out, [candidates, clips, classes]
    results = _fit_temperatures(scores, pad_axis(labels, row_count), mask)
    temperatures, losses = jax.device_get(results)
    best_index = losses.argmin()
    setting = {**candidates[best_index], "temperature": float(temperatures[best_index])}
    return setting, float(losses[best_index])


def cross_validate(
    fit_and_score: Callable[[Layers, np.ndarray, Layers], np.ndarray],
    layers: Layers,
    labels: np.ndarray,
    folds: np.ndarray,
    candidates: Sequence[Sequence[LayerHyperparameters]],
) -> list[LayerHyperparameters]:
    """Selects among each layer's `candidates` by their scores on the held-out folds."""
    # `scores`, like each result of `fit_and_score`, is [candidates, layers, clips, classes].
    scores = np.zeros((len(candidates[0]), len(layers), 0, labels.max() + 1), np.float32)
    true_labels = labels[:0]
    for fold in np.unique(folds[folds >= 0]):
        is_training = folds != fold
        indices = subsample_indices(np.flatnonzero(~is_training), 2 * _TARGET_CLIP_COUNT)
        fold_scores = fit_and_score(
            [x[is_training] for x in layers], labels[is_training], [x[indices] for x in layers]
        )
        scores = np.append(scores, fold_scores, axis=2)
        true_labels = np.append(true_labels, labels[indices])
        if len(true_labels) >= _TARGET_CLIP_COUNT:
            break
    return [select_setting(grid, scores[:, i], true_labels) for i, grid in enumerate(candidates)]


def calibrate_settings(
    fit: Callable[..., Sequence[Any]],
    scorer: Scorer,
    layers: Layers,
    labels: np.ndarray,
    folds: np.ndarray,
    settings: Sequence[LayerHyperparameters],
    options: Hashable,
) -> list[LayerHyperparameters]:
    """Returns `settings` with each layer's "temperature", fitted by cross-validation."""

    def fit_and_score(layers: Layers, labels: np.ndarray, held_out_layers: Layers) -> np.ndarray:
        models = fit(layers, labels, settings, options)
        return score_layers(scorer, models, held_out_layers, options)[None]

    return cross_validate(fit_and_score, layers, labels, folds, [[setting] for setting in settings])
