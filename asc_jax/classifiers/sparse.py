"""Sparse representation classification, SRC (Wright et al. 2009; Singh et al. 2018, section IV)."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array
from asc_jax.classifiers.batching import Layers
from asc_jax.classifiers.calibration import LayerHyperparameters, calibrate_settings
from asc_jax.classifiers.lasso import sparse_codes
from asc_jax.errors import Range, UserError

MAX_CLIP_COUNT = 10_000


class Options(NamedTuple):
    """The hyperparameters of SRC, which are the keys of `config.src`.

    Attributes:
      sparsity: The weight of the L1 penalty on the codes.
      iterations: The number of ADMM iterations of each lasso.
    """

    sparsity: Annotated[float, Range(1e-4, 1)] = 0.01
    iterations: Annotated[int, Range(1, 1e5)] = 200


class Model(NamedTuple):
    """One layer's dictionary.

    Attributes:
      atoms: The training vectors, `[training clips, width]`.
      membership: Their one-hot labels as booleans, `[training clips, classes]`.
    """

    atoms: Array
    membership: Array

    @property
    def row_fields(self) -> tuple[str, ...]:
        return ("atoms", "membership")


def residuals(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Codes each vector with all atoms, and reconstructs it from each class's atoms alone.

    Args:
      model: One layer's dictionary.
      vectors: Unit vectors, `[clips, width]`.
      options: The hyperparameters.

    Returns:
      The squared reconstruction errors, `[clips, classes]`.
    """
    codes = sparse_codes(vectors, model.atoms, **options._asdict())

    def compute_residual(class_mask: jax.Array) -> jax.Array:
        reconstruction = jnp.matmul(codes * class_mask, model.atoms, precision="highest")
        return jnp.square(vectors - reconstruction).sum(axis=-1)

    return jax.lax.map(compute_residual, model.membership.T).T


def class_scores(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Maps unit vectors, `[clips, width]`, to the negative of `residuals`, `[clips, classes]`."""
    return -residuals(model, vectors, options)


def tune(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> list[LayerHyperparameters]:
    """Fits each layer's "temperature". The arguments are `svm.tune`'s."""
    settings: list[LayerHyperparameters] = [{} for _ in layers]
    return calibrate_settings(fit, class_scores, layers, labels, folds, settings, options)


def fit(
    layers: Layers, labels: np.ndarray, settings: Sequence[LayerHyperparameters], options: Options
) -> list[Model]:
    """Returns each layer's training vectors as its dictionary."""
    if len(labels) > MAX_CLIP_COUNT:
        raise UserError(
            f"SRC uses each training clip as an atom and takes at most {MAX_CLIP_COUNT:,} clips, "
            f"but there are {len(labels):,}. Use the config layerwise or layerwise_dlsi."
        )
    one_hot = labels[:, None] == np.arange(labels.max() + 1)
    return [Model(layer, one_hot) for layer in layers]
