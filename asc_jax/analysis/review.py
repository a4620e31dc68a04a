"""Ranks clips by the probability of a label error, from out-of-fold predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asc_jax.storage.outcomes import ScoredClip, Scores

_STRONG_LIKELIHOOD_RATIO = 100  # which outweighs a prior of one label error in 100


class LabelReview(NamedTuple):
    clip: ScoredClip
    error_probability: float | None  # None if no model was trained on the label's class
    suggested_label: str  # the most probable class other than the label
    label_probability: float
    suggested_probability: float
    group_disagreement: float | None  # fraction of the group's other clips with a different label


def rank_labels(fold_scores: Sequence[Scores], classes: Sequence[str]) -> list[LabelReview]:
    """Returns one entry per labelled clip, in descending order of `error_probability`."""
    clips, probabilities, has_known_label = _average_over_folds(fold_scores, classes)
    if not clips:
        return []
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices[str(clip.label)] for clip in clips])
    groups = np.unique([clip.group or clip.name for clip in clips], return_inverse=True)[1]
    rows = np.arange(len(clips))

    # Under uniform label noise, the optimal ranking is by the posterior probability of the label.
    # It combines the model's probabilities with the labels in the clip's group.
    weights, disagreement = _compute_group_likelihoods(labels, groups, len(classes))
    weights *= np.maximum(probabilities, np.finfo(np.float32).tiny)
    label_weights = weights[rows, labels]
    weights[rows, labels] = 0
    # Odds preserve the order of probabilities that would round to 1.
    odds = np.where(has_known_label, weights.sum(axis=1) / label_weights, -1)
    suggestions = weights.argmax(axis=1)
    return [
        LabelReview(
            clips[row],
            float(odds[row] / (1 + odds[row])) if has_known_label[row] else None,
            classes[suggestions[row]],
            float(probabilities[row, labels[row]]),
            float(probabilities[row, suggestions[row]]),
            None if np.isnan(disagreement[row]) else float(disagreement[row]),
        )
        for row in np.argsort(-odds, kind="stable").tolist()
    ]


def count_probable_errors(reviews: Sequence[LabelReview], class_count: int) -> int:
    """Counts the labels that are far more likely to be a random error than the true class."""
    # The odds sum over all other classes, so even a model at chance gives `class_count - 1`.
    min_odds = _STRONG_LIKELIHOOD_RATIO * (class_count - 1)
    return sum((review.error_probability or 0) > min_odds / (1 + min_odds) for review in reviews)


def _average_over_folds(
    fold_scores: Sequence[Scores], classes: Sequence[str]
) -> tuple[list[ScoredClip], np.ndarray, np.ndarray]:
    """Returns the unique labelled clips, their mean probabilities, and a mask of valid means."""
    indices: dict[tuple[str, str, str | None], int] = {}
    clips: list[ScoredClip] = []
    for scores in fold_scores:
        for clip in scores.clips:
            if clip.label is not None and indices.setdefault(clip.key, len(clips)) == len(clips):
                clips.append(clip)
    sums, counts = np.zeros((len(clips), len(classes))), np.zeros(len(clips))
    for scores in fold_scores:
        # A class absent from the training set has probability 0, which is no evidence of an error.
        member_scores = scores.members if len(scores.members) else scores.probabilities[None]
        class_indices = np.flatnonzero(member_scores.any(axis=(0, 1))).tolist()
        training_classes = {classes[index] for index in class_indices}
        rows = [row for row, clip in enumerate(scores.clips) if clip.label in training_classes]
        clip_indices = np.array([indices[scores.clips[row].key] for row in rows], int)
        np.add.at(sums, clip_indices, scores.probabilities[rows])
        np.add.at(counts, clip_indices, 1)
    sums /= np.maximum(counts, 1)[:, None]
    return clips, sums, counts > 0


def _compute_group_likelihoods(
    labels: np.ndarray, groups: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns class likelihood ratios given the group, `[clips, classes]`, and its disagreement."""
    counts = np.zeros((groups.max() + 1, class_count))
    np.add.at(counts, (groups, labels), 1)
    priors = np.maximum(counts.sum(axis=0), 1) / len(labels)
    neighbour_counts = counts.sum(axis=1)[groups] - 1  # the other clips in each clip's group
    ratios = counts[groups]
    # Equal labels are no evidence, because an entire recording can be mislabelled.
    ratios[np.arange(len(labels)), labels] = 0
    ratios /= np.maximum(neighbour_counts, 1)[:, None]
    disagreement = ratios.sum(axis=1)
    # Different labels are weighted by the chance-corrected agreement within groups, as in Fleiss's
    # kappa: 1 for single-class recordings, and 0 for sites that contain every class.
    chance_disagreement = 1 - priors[labels].mean()
    kappa = 0.0
    if disagreement.any():
        kappa = max(0.0, 1 - disagreement[neighbour_counts > 0].mean() / chance_disagreement)
    ratios *= kappa / priors
    ratios += 1 - kappa * disagreement[:, None]
    return ratios, np.where(neighbour_counts > 0, disagreement, np.nan)
