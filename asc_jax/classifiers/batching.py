"""Scores layers of different widths as zero-padded batches, to bound memory and compilations."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from asc_jax import devices
from asc_jax.shapes import apply_padded, get_bucket_size, stack_padded

Layers = Sequence[np.ndarray]
"""Each layer's unit vectors, `[clips, width]`. The widths may differ."""
Scorer = Callable[[Any, jax.Array, Any], jax.Array]
"""A classifier's `class_scores(model, vectors, options)`."""

MIN_BUCKET_ROW_COUNT = 64  # all smaller training sets use one compiled shape

_MAX_BATCH_ELEMENT_COUNT = 2**24
_SMALL_BLOCK_SIZE, _MIN_LARGE_BLOCK_SIZE = 8, 64  # clips per call
_BYTES_PER_CLIP = 2**20


def split_layer_batches(widths: Sequence[int], row_count: int) -> list[slice]:
    """Groups consecutive layers of similar width whose Gram matrices fit in memory together."""
    starts = [0]
    for index in range(1, len(widths)):
        batch_widths = widths[starts[-1] : index + 1]
        element_count = len(batch_widths) * row_count * (row_count + max(batch_widths))
        if max(batch_widths) > 4 * min(batch_widths) or element_count > _MAX_BATCH_ELEMENT_COUNT:
            starts.append(index)
    return list(map(slice, starts, [*starts[1:], len(widths)], strict=True))


def score_layers(
    scorer: Scorer, models: Sequence[Any], layers: Layers, options: Hashable
) -> np.ndarray:
    """Applies a classifier to each layer, in compiled batches.

    Args:
      scorer: The classifier's `class_scores(model, vectors, options)`.
      models: One model per layer. A model's `row_fields` names the fields that have one row per
        training vector. Padding them with zero rows must not change any score.
      layers: Each layer's unit vectors, `[clips, width]`. The widths may differ.
      options: The classifier's `Options`.

    Returns:
      Class scores, `[layers, clips, classes]`.
    """
    row_counts = [len(getattr(model, name)) for model in models for name in model.row_fields]
    row_count = get_bucket_size(max(row_counts, default=0), MIN_BUCKET_ROW_COUNT)
    block_size = _SMALL_BLOCK_SIZE
    if len(layers[0]) > _SMALL_BLOCK_SIZE:
        block_size = devices.get_batch_size(_BYTES_PER_CLIP, min_size=_MIN_LARGE_BLOCK_SIZE)

    def score_layer_batch(batch: slice) -> np.ndarray:
        batch_models = jax.device_put(_stack_models(models[batch], row_count))

        def score_block(*blocks: np.ndarray) -> jax.Array:
            return _score_batch(scorer, batch_models, stack_padded(blocks), options)

        return apply_padded(score_block, layers[batch], block_size, output_axis=1)

    batches = split_layer_batches([layer.shape[1] for layer in layers], row_count)
    return np.concatenate([score_layer_batch(batch) for batch in batches])


def _stack_models(models: Sequence[Any], row_count: int) -> Any:
    return models[0]._make(
        stack_padded(arrays, row_count if name in models[0].row_fields else None)
        for name, arrays in zip(models[0]._fields, zip(*models, strict=True), strict=True)
    )


@jax.jit(static_argnames=("scorer", "options"))
def _score_batch(scorer: Scorer, models: Any, vectors: jax.Array, options: Hashable) -> jax.Array:
    return jax.vmap(lambda model, layer: scorer(model, layer, options))(models, vectors)
