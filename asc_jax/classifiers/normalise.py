"""L2 normalisation of pooled vectors, with optional standardisation or recentring."""

from typing import NamedTuple

import numpy as np

from asc_jax.arrays import Array, compute_detached_max, get_namespace


class Scaler(NamedTuple):
    """The affine map `(x - mean) / deviation` on unit vectors.

    Attributes:
      mean: The new origin, `[width]`.
      deviation: Each feature's divisor, `[width]`.
    """

    mean: np.ndarray
    deviation: np.ndarray


def normalise_l2(vectors: Array) -> Array:
    """Scales each row to unit norm. A zero row becomes the unit vector with equal entries."""
    xp = get_namespace(vectors)
    maxima = compute_detached_max(xp.abs(vectors))
    # Dividing by the maximum first prevents float32 overflow for sums over hours of audio.
    output = xp.asarray(vectors / xp.where(maxima > 0, maxima, 1), np.float32)
    output += maxima == 0
    output /= xp.linalg.norm(output, axis=-1, keepdims=True)
    return output


def fit_scaler(vectors: np.ndarray) -> Scaler:
    """Fits the standardisation of each feature of the L2-normalised `[clips, width]` vectors."""
    unit_vectors = normalise_l2(vectors)
    mean = unit_vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    std = (unit_vectors - mean).std(axis=0)
    # The floor prevents a feature that is rarely active in training from dominating at test time.
    return Scaler(mean, np.maximum(std, max(0.1 * std.mean(), 1e-6)))


def fit_origin(vectors: np.ndarray) -> Scaler:
    """Moves the origin towards the mean unit vector, which increases the angles between vectors.

    Sparse coding cannot distinguish nearly parallel atoms. The new origin is offset from the mean
    by the clips' median distance from it. At the mean itself, two classes would point in opposite
    directions, which a code with a negative sign confuses.

    Args:
      vectors: The pooled training vectors, `[clips, width]`.

    Returns:
      A scaler for `normalise`, with a `deviation` of 1.
    """
    unit_vectors = normalise_l2(vectors)
    mean = unit_vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    median_distance = max(np.median(np.linalg.norm(unit_vectors - mean, axis=1)), 1e-5)
    fraction = 1 - median_distance / max(np.linalg.norm(mean), median_distance)
    return Scaler((fraction * mean).astype(np.float32), np.ones_like(mean))


def normalise(vectors: Array, scaler: Scaler | None = None) -> Array:
    """Applies the L2 normalisation of Singh et al. (2018), section IV.

    Args:
      vectors: Pooled vectors, `[..., width]`.
      scaler: An optional map between two normalisations. The first makes sum pooling independent
        of the clip's duration.

    Returns:
      Float32 unit vectors, `[..., width]`.
    """
    vectors = normalise_l2(vectors)
    return vectors if scaler is None else normalise_l2((vectors - scaler.mean) / scaler.deviation)
