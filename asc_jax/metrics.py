"""Classification metrics. A `confusion` matrix is indexed `[true, predicted]`.

All functions return NumPy arrays for NumPy arrays or lists, and support `jit` and `vmap`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asc_jax.arrays import Array, get_namespace

MIN_PROBABILITY = 2.0**-52  # scikit-learn's floor for float64


class Reliability(NamedTuple):
    """The data of a reliability diagram. Every field is 0 in an empty bin.

    Attributes:
      clips: The number of clips in each bin of the highest probability, `[bins]`.
      confidence: Their mean highest probability, `[bins]`.
      accuracy: The fraction of them that is classified correctly, `[bins]`.
    """

    clips: Array
    confidence: Array
    accuracy: Array


def confusion_matrix(*, labels: Array, predictions: Array, class_count: int) -> Array:
    """Counts clips by true and predicted class, in scikit-learn's order of axes.

    Args:
      labels: True class indices, `[clips]`.
      predictions: Predicted class indices, `[..., clips]`.
      class_count: The number of classes. A clip with an index outside them is not counted.

    Returns:
      Counts, `[..., true, predicted]`.
    """
    xp = get_namespace(labels, predictions)
    labels, predictions = (_to_one_hot(xp.asarray(x), class_count) for x in (labels, predictions))
    return (labels.mT @ predictions).astype(xp.int32)


def accuracy(predicted: Array, labels: Array) -> Array:
    """Computes the fraction of clips that are classified correctly.

    Args:
      predicted: Predicted class indices, `[..., clips]`.
      labels: True class indices, `[clips]`.

    Returns:
      Accuracies from 0 to 1, `[...]`.
    """
    return (_to_array(predicted) == _to_array(labels)).mean(axis=-1)


def compute_recall(confusion: Array) -> Array:
    """Returns each class's recall, `[classes]`, which is 0 for a class without clips."""
    confusion = _to_array(confusion)
    return _divide_by_count(confusion.diagonal(), confusion.sum(axis=1))


def compute_precision(confusion: Array) -> Array:
    """Returns each class's precision, `[classes]`, which is 0 for a class never predicted."""
    confusion = _to_array(confusion)
    return _divide_by_count(confusion.diagonal(), confusion.sum(axis=0))


def compute_f_measure(confusion: Array) -> Array:
    """Returns the harmonic mean of precision and recall, `[classes]`."""
    confusion = _to_array(confusion)
    return _divide_by_count(2 * confusion.diagonal(), confusion.sum(axis=0) + confusion.sum(axis=1))


def compute_macro_accuracy(confusion: Array) -> Array:
    """Returns the mean recall of the classes that have clips."""
    confusion = _to_array(confusion)
    return compute_recall(confusion).sum() / (confusion.sum(axis=1) > 0).sum()


def log_losses(probabilities: Array, labels: Array) -> Array:
    """Computes each clip's log loss (cross-entropy).

    Args:
      probabilities: Predicted probabilities, `[clips, classes]`.
      labels: True class indices, `[clips]`.

    Returns:
      The negative natural logarithm of the true class's probability, `[clips]`. That probability
      is clipped to at least 2^-52, as in scikit-learn.
    """
    probabilities, labels = _to_array(probabilities), _to_array(labels)
    xp = get_namespace(probabilities, labels)
    likelihoods = xp.take_along_axis(probabilities, labels[:, None], axis=-1)[:, 0]
    return -xp.log(xp.clip(likelihoods, MIN_PROBABILITY, 1))


def compute_log_loss(probabilities: Array, labels: Array) -> Array:
    return log_losses(probabilities, labels).mean()


def reliability(probabilities: Array, labels: Array, *, bins: int = 10) -> Reliability:
    """Computes accuracy as a function of confidence, a clip's highest probability.

    Args:
      probabilities: Predicted probabilities, `[clips, classes]`.
      labels: True class indices, `[clips]`.
      bins: The number of confidence bins, of equal width from 0 to 1.

    Returns:
      The clip count, mean confidence and accuracy of each bin.
    """
    probabilities, labels = _to_array(probabilities), _to_array(labels)
    xp = get_namespace(probabilities, labels)
    confidence = probabilities.max(axis=-1)
    bin_mask = _to_one_hot(xp.clip(xp.ceil(confidence * bins) - 1, 0, bins - 1), bins)
    clip_counts = bin_mask.sum(axis=0)
    is_correct = probabilities.argmax(axis=-1) == labels
    return Reliability(
        clip_counts,
        _divide_by_count((bin_mask * confidence[:, None]).sum(axis=0, dtype=float), clip_counts),
        _divide_by_count((bin_mask * is_correct[:, None]).sum(axis=0), clip_counts),
    )


def compute_calibration_error(bins: Reliability) -> Array:
    """Returns the expected calibration error: the clip-weighted mean of |confidence - accuracy|."""
    bins = Reliability(*map(_to_array, bins))
    return (bins.clips * abs(bins.confidence - bins.accuracy)).sum() / bins.clips.sum()


def _to_array(values: Array) -> Array:
    return get_namespace(*values).asarray(values) if isinstance(values, Sequence) else values


def _to_one_hot(indices: Array, class_count: int) -> Array:
    xp = get_namespace(indices)
    return (indices[..., None] == xp.arange(class_count)).astype(xp.float32)


def _divide_by_count(totals: Array, counts: Array) -> Array:
    return totals / get_namespace(counts).maximum(counts, 1)
