"""Linear discriminant analysis (LDA) of frames."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_MIN_VARIANCE = 1e-4  # keeps the projection of a constant input, such as digital silence, finite


class Lda(NamedTuple):
    """A fitted linear projection.

    Attributes:
      mean: The mean training frame, `[inputs]`.
      projection: The matrix that is applied to centred frames, `[inputs, outputs]`.
    """

    mean: Array
    projection: Array


def fit_lda(
    frames: Array, labels: Array, *, classes: int, outputs: int = 10, shrinkage: float = 1e-3
) -> Lda:
    """Fits the LDA of Jung et al. (2017), section 3.1.

    LDA has at most `classes - 1` discriminant directions. Any further outputs are the leading
    principal components of the residual that the discriminants cannot predict.

    Args:
      frames: Training features, `[frames, inputs]`.
      labels: Class indices, `[frames]`. A label of -1 marks padding.
      classes: The number of classes.
      outputs: The number of output dimensions.
      shrinkage: The fraction of the mean variance to add to the diagonal of the within-class
        covariance.

    Returns:
      A projection whose outputs have mean 0 and variance 1 on `frames`.
    """
    with jax.default_matmul_precision("highest"):
        one_hot = jax.nn.one_hot(labels, classes)
        counts, mask = one_hot.sum(axis=0), one_hot.sum(axis=1)
        mean = mask @ frames / counts.sum()
        centred_frames = (frames - mean) * mask[:, None]
        class_sums = one_hot.T @ centred_frames
        identity = jnp.eye(frames.shape[1])
        covariance = centred_frames.T @ centred_frames / counts.sum() + _MIN_VARIANCE * identity
        between_class = class_sums.T @ (class_sums / jnp.maximum(counts, 1)[:, None]) / counts.sum()
        ridge = shrinkage * jnp.diag(covariance).mean() * identity
        within_class = covariance - between_class + ridge

        whitener = jnp.linalg.inv(jnp.linalg.cholesky(within_class)).T
        rank = min(outputs, classes - 1)
        lda_axes = whitener @ _compute_eigenvectors(whitener.T @ between_class @ whitener, rank)
        cross_covariance = lda_axes.T @ covariance
        regression = jnp.linalg.solve(cross_covariance @ lda_axes, cross_covariance)
        residual = identity - lda_axes @ regression
        residual_covariance = residual.T @ covariance @ residual
        pca_axes = residual @ _compute_eigenvectors(residual_covariance, outputs - rank)

        projection = jnp.concatenate([lda_axes, pca_axes], axis=1)
        output_std = jnp.sqrt(jnp.einsum("io,ij,jo->o", projection, covariance, projection))
    # An eigenvector's sign is arbitrary. Fixing it makes the result independent of the device.
    signs = jnp.sign(projection[jnp.abs(projection).argmax(axis=0), jnp.arange(outputs)])
    return Lda(mean, projection * signs / output_std)


def project(lda: Lda, frames: Array) -> Array:
    """Centres and projects frames.

    Args:
      lda: The result of `fit_lda`.
      frames: Features, `[..., inputs]`.

    Returns:
      The projected features, `[..., outputs]`.
    """
    return jnp.matmul(frames - lda.mean, lda.projection, precision="highest")


def _compute_eigenvectors(matrix: Array, rank: int) -> Array:
    """Returns the `rank` leading eigenvectors of a symmetric matrix, as columns."""
    return jnp.linalg.eigh(matrix).eigenvectors[:, ::-1][:, :rank]
