"""SVMs for large training sets: a linear SVM on Nystroem features of the kernels in `svm`.

Time and memory are linear in the number of clips, and the model's size is constant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array, matmul
from asc_jax.classifiers import svm
from asc_jax.classifiers.batching import Layers
from asc_jax.classifiers.calibration import (
    LayerHyperparameters,
    calibrate_settings,
    sample_stratified,
)
from asc_jax.classifiers.svm import Options
from asc_jax.shapes import pad_axis

_BLOCK_SIZE = 512  # clips
_ITERATION_COUNT = 100


class Model(NamedTuple):
    """One layer's one-vs-rest SVMs, as linear functions of the kernel values at the landmarks.

    Attributes:
      centre: The mean of the landmarks, `[width]`.
      vectors: The landmarks minus `centre`, `[landmarks, width]`.
      weights: The coefficients of the kernel values, `[landmarks, classes]`.
      intercepts: The biases, `[classes]`.
      parameter: The kernel's degree or gamma, a scalar.
    """

    centre: Array
    vectors: Array
    weights: Array
    intercepts: Array
    parameter: Array

    @property
    def row_fields(self) -> tuple[str, ...]:
        return ("vectors", "weights")


def class_scores(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Maps unit vectors, `[clips, width]`, to one-vs-rest decision values, `[clips, classes]`."""
    distances = svm.compute_squared_distances(vectors - model.centre, model.vectors)
    similarities = svm.compute_kernel_minus_one(distances, model.parameter, options.kernel)
    return matmul(similarities, model.weights) + model.intercepts


def tune(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> list[LayerHyperparameters]:
    """Selects hyperparameters with exact SVMs on a sample, then calibrates the linear SVMs."""
    settings = svm.search_grid(layers, labels, folds, options)
    return calibrate_settings(fit, class_scores, layers, labels, folds, settings, options)


def fit(
    layers: Layers, labels: np.ndarray, settings: Sequence[LayerHyperparameters], options: Options
) -> list[Model]:
    """Fits each layer's linear SVM, with a stratified sample of the clips as landmarks."""
    pairs = zip(layers, settings, strict=True)
    return [_fit_layer(layer, labels, setting, options) for layer, setting in pairs]


def fit_nystroem_projection(gram: np.ndarray) -> np.ndarray:
    """Returns the map from kernel values at the landmarks to features, given their Gram matrix."""
    from sklearn.kernel_approximation import Nystroem

    centring_matrix = np.eye(len(gram)) - 1 / len(gram)
    # Centring makes a kernel minus 1 positive semi-definite. The ridge term bounds rounding errors.
    gram = centring_matrix @ gram @ centring_matrix + 1e-3 * np.eye(len(gram))
    transformer = Nystroem("precomputed", n_components=len(gram), random_state=0).fit(gram)
    return (centring_matrix @ transformer.normalization_.T).astype(np.float32)


@jax.jit
def fit_linear_svm(
    features: jax.Array,  # [blocks, clips, width]
    targets: jax.Array,  # [blocks, clips, classes]: y is 1 or -1, and 0 in padding
    penalty: float,
) -> jax.Array:
    """Returns the `[width, classes]` weights that minimise |w|^2 / 2 + C sum(relu(1 - y x.w)^2)."""
    # Each iteration is a Newton step with Nesterov momentum. The Hessian is that of all clips,
    # which is an upper bound. The floor on its eigenvalues preserves the bound under rounding.
    hessian = jnp.einsum("bci,bcj->ij", features, features, precision="highest")
    eigenvalues, eigenvectors = jnp.linalg.eigh(hessian)
    step_sizes = 1 / (1 + 2 * penalty * (jnp.maximum(eigenvalues, 0) + 1e-6 * eigenvalues[-1]))

    def run_iteration(index: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights, previous_weights = state
        lookahead = weights + index / (index + 3) * (weights - previous_weights)

        def add_block_gradient(gradient: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            x, y = block
            signed_slack = y * jax.nn.relu(1 - y * matmul(x, lookahead.T))
            return gradient - 2 * penalty * matmul(signed_slack.T, x), None

        gradient, _ = jax.lax.scan(add_block_gradient, lookahead, (features, targets))
        update = matmul(matmul(gradient, eigenvectors) * step_sizes, eigenvectors.T)
        return lookahead - update, weights

    zeros = jnp.zeros((targets.shape[-1], features.shape[-1]))
    return jax.lax.fori_loop(0, _ITERATION_COUNT, run_iteration, (zeros, zeros))[0].T


def _fit_layer(
    layer: np.ndarray, labels: np.ndarray, setting: LayerHyperparameters, options: Options
) -> Model:
    landmarks = layer[sample_stratified(labels, options.landmarks)]
    (distances,) = svm.compute_distance_matrices([landmarks])
    gram, parameter, variance = svm.compute_scaled_gram(
        distances, len(landmarks), setting, options.kernel
    )
    projection, centre = fit_nystroem_projection(gram), svm.compute_centroid(landmarks)
    # The features are centred. The last one is a constant 1, whose weight is the intercept.
    offsets = np.append(-gram.mean(axis=0) @ projection, np.float32(1))
    projection = np.pad(projection / variance, ((0, 0), (0, 1)))
    feature_map = Model(centre, landmarks - centre, projection, offsets, parameter)
    one_hot = labels[:, None] == np.arange(labels.max() + 1)
    targets = _split_blocks(np.where(one_hot, 1, -1).astype(np.float32))
    features = _compute_features(feature_map, _split_blocks(layer), targets, options)
    weights = np.asarray(fit_linear_svm(features, targets, setting["C"]))
    return feature_map._replace(weights=projection @ weights, intercepts=offsets @ weights)


@jax.jit(static_argnames="options")
def _compute_features(
    feature_map: Model, vectors: Array, targets: Array, options: Options
) -> Array:
    """Returns each block's Nystroem features, which are zero in the padding rows."""

    def map_block(block: tuple[Array, Array]) -> Array:
        return class_scores(feature_map, block[0], options) * jnp.abs(block[1][:, :1])

    return jax.lax.map(map_block, (vectors, targets))


def _split_blocks(rows: np.ndarray) -> np.ndarray:
    rows = pad_axis(rows, -(-len(rows) // _BLOCK_SIZE) * _BLOCK_SIZE)
    return rows.reshape(-1, _BLOCK_SIZE, rows.shape[1])
