"""Stochastic data duplication of Jung et al. (2017), section 2.3."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from asc_jax.metrics import confusion_matrix


def duplication_proportions(
    *, labels: ArrayLike, predictions: ArrayLike, class_count: int
) -> Array:
    """Computes each true class's fraction of all errors: Jung et al. (2017), equations 6 and 7.

    Args:
      labels: True class indices, `[clips]`.
      predictions: Predicted class indices, `[..., clips]`.
      class_count: The number of classes.

    Returns:
      Fractions, `[..., class_count]`, which sum to 1, or are all 0 if there is no error.
    """
    confusion = confusion_matrix(labels=labels, predictions=predictions, class_count=class_count)
    error_counts = (confusion * (1 - jnp.eye(class_count))).sum(axis=-1)
    total_count = error_counts.sum(axis=-1, keepdims=True)
    return error_counts / jnp.where(total_count > 0, total_count, 1)


def clip_copies(key: Array, labels: Array, proportions: Array) -> Array:
    """Samples the clips to duplicate in the next epoch: Jung et al. (2017), section 2.3.

    Args:
      key: A PRNG key.
      labels: Class indices, `[clips]`, with -1 for padding.
      proportions: The fraction of each class to duplicate, `[classes]`, rounded to whole clips.

    Returns:
      Each clip's multiplicity, `[clips]`: 2 if it is duplicated, 0 for padding, and otherwise 1.
    """
    order = jnp.lexsort((jax.random.uniform(key, labels.shape), labels))
    sorted_labels = labels[order]
    class_start = jnp.searchsorted(sorted_labels, labels, side="left")
    class_end = jnp.searchsorted(sorted_labels, labels, side="right")
    rank_in_class = jnp.argsort(order) - class_start
    is_duplicated = rank_in_class < jnp.round(proportions[labels] * (class_end - class_start))
    return jnp.where(labels < 0, 0, 1 + is_duplicated)
