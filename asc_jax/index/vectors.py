"""Reduces a window's features to a sketch, and a sketch to the index's unit vector.

The sketch is a fixed random projection, so it is computed once per window. The basis depends on
the data, and is fitted again whenever the indexed recordings change.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

VECTOR_WIDTH = 64
SKETCH_DTYPE = np.dtype("<f2")

_MAX_LAYER_WIDTH = 128  # in a sketch
_MIN_SINGULAR_VALUE = 1e-3  # relative to the largest; smaller components are rounding error


class Projection(NamedTuple):
    """A CountSketch of each layer: every feature is added, with a random sign, to one column."""

    columns: np.ndarray  # [features]
    signs: np.ndarray  # [features]
    layer_widths: np.ndarray  # [layers], in the sketch
    variance_fractions: np.ndarray  # [layers]


class Basis(NamedTuple):
    """The affine map from sketches to vectors, before normalisation."""

    mean: np.ndarray  # [sketch width]
    matrix: np.ndarray  # [sketch width, VECTOR_WIDTH]


def generate_projection(layers: Iterable[tuple[slice, float]]) -> Projection:
    """Returns a seeded projection for consecutive `(feature columns, variance fraction)` pairs."""
    rng, columns, fractions = np.random.default_rng(0), [], []
    widths: list[int] = []
    for feature_columns, fraction in layers:
        feature_count = feature_columns.stop - feature_columns.start
        width = min(feature_count, _MAX_LAYER_WIDTH)
        columns.append(sum(widths) + rng.permutation(feature_count) % width)
        widths.append(width)
        fractions.append(fraction)
    signs = rng.choice(np.array([-1, 1], np.int8), sum(map(len, columns)))
    return Projection(np.concatenate(columns), signs, np.array(widths), np.array(fractions))


def compute_sketch(features: np.ndarray, projection: Projection) -> np.ndarray:
    return np.bincount(projection.columns, features * projection.signs).astype(SKETCH_DTYPE)


def fit_basis(sketches: np.ndarray, projection: Projection) -> Basis:
    """Standardises `[windows, width]` as `scenes` does, and fits half-whitened components."""
    from sklearn.utils.extmath import randomized_svd

    from asc_jax.classifiers import ridge

    rows, ends = sketches.astype(np.float32), np.cumsum(projection.layer_widths)
    layer_columns = map(slice, ends - projection.layer_widths, ends, strict=True)
    layers = zip(layer_columns, projection.variance_fractions, strict=True)
    scaler = ridge.fit_weighted_scaler(rows, layers)
    rows = ridge.apply_scaler(rows, scaler)
    _, singular_values, components = randomized_svd(rows, VECTOR_WIDTH, random_state=0)
    rank = np.count_nonzero(singular_values > _MIN_SINGULAR_VALUE * singular_values[0])
    matrix = np.zeros((rows.shape[1], VECTOR_WIDTH), np.float32)
    # Without whitening a few components dominate, and full whitening amplifies noise.
    matrix[:, :rank] = scaler.gain[:, None] * components[:rank].T / np.sqrt(singular_values[:rank])
    return Basis(scaler.mean, matrix)


def compute_vectors(sketches: np.ndarray, basis: Basis) -> np.ndarray:
    """Maps `[windows, sketch width]` to float32 unit vectors, `[windows, VECTOR_WIDTH]`."""
    vectors = (sketches - basis.mean) @ basis.matrix
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
