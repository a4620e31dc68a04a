"""One-vs-one kernel SVMs (Singh et al. 2018, section IV). Only fitting imports scikit-learn.

Pooled unit vectors are so similar that their float32 inner products round to nearly 1. Each kernel
is therefore computed from squared distances between centred vectors, and stored minus 1. That
constant does not change an SVM with an intercept.
"""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax import devices
from asc_jax.arrays import Array
from asc_jax.classifiers import calibration
from asc_jax.classifiers.batching import MIN_BUCKET_ROW_COUNT, Layers
from asc_jax.classifiers.calibration import LayerHyperparameters, calibrate_settings
from asc_jax.errors import IfMissing, Range, UserError
from asc_jax.shapes import get_bucket_size, stack_padded
from asc_jax.threads import map_with_prefetch

if TYPE_CHECKING:
    from sklearn.svm import SVC

_MIN_VARIANCE = 1e-10  # below this, vectors differ only by rounding errors
_MIN_PENALTY = 1e-4
_BYTES_PER_WEIGHT = 16  # of the intermediate arrays that score one clip


class Options(NamedTuple):
    """The search space and the limits of the SVMs, which are the keys of `config.svm`.

    Attributes:
      kernel: "poly", "linear" or "rbf".
      degrees: Candidate degrees of the polynomial kernel.
      gammas: Candidate gammas of the RBF kernel, as multiples of 1 over the mean squared distance
        between training vectors.
      penalties: Candidate values of C, for a kernel scaled to unit variance.
      iterations: libsvm's iteration limit for each pair of classes. Above 1,000 clips, it grows in
        proportion to their number.
      search_clips: The approximate maximum number of clips in the grid search.
      exact_clips: The number of training clips above which the layer-wise system uses `nystroem`.
      landmarks: The number of training vectors in the Nystroem approximation.
      exhaustive_classes: The number of classes above which the degrees or gammas are searched by
        Fibonacci search, which assumes one minimum, instead of exhaustively.
    """

    kernel: Literal["poly", "linear", "rbf"] = "poly"
    degrees: Annotated[tuple[int, ...], Range(1, 64)] = tuple(range(3, 17))
    gammas: Annotated[tuple[float, ...], Range(1e-3, 1e3)] = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
    penalties: Annotated[tuple[float, ...], Range(1e-3, 1e6)] = (1.0, 10.0, 100.0, 1000.0)
    iterations: Annotated[int, Range(1, 1e9)] = 20_000
    search_clips: Annotated[int, Range(10, 20_000)] = 1500
    exact_clips: Annotated[int, Range(0, 20_000)] = 8000
    landmarks: Annotated[int, Range(2, 8192)] = 1024
    exhaustive_classes: Annotated[int, Range(0), IfMissing(sys.maxsize)] = 20


class Model(NamedTuple):
    """One layer's SVMs, one for each pair of classes.

    Attributes:
      centre: The mean training vector, `[width]`.
      vectors: The support vectors minus `centre`, `[supports, width]`.
      owners: The support vectors' class indices, `[supports]`.
      weights: Each support vector's dual coefficient in the SVM of its class against each other
        class, `[supports, classes]`.
      intercepts: At `[k, j]`, the bias of the decision value that is positive for class k against
        class j, `[classes, classes]`.
      parameter: The kernel's degree or gamma, a scalar.
      penalty: The C at which the fit converged, a scalar.
    """

    centre: Array
    vectors: Array
    owners: Array
    weights: Array
    intercepts: Array
    parameter: Array
    penalty: Array

    @property
    def row_fields(self) -> tuple[str, ...]:
        return ("vectors", "owners", "weights")


def tune(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> list[LayerHyperparameters]:
    """Selects each layer's hyperparameters by cross-validated log loss.

    Singh et al. (2018), section IV, select the degree. C is also selected here.

    Args:
      layers: Each layer's unit vectors, `[clips, width]`. The widths may differ.
      labels: Class indices, `[clips]`, with every class from 0 up.
      folds: The inner fold in which each clip is held out, or -1 for none, `[clips]`.
      options: The kernel and the candidate values.

    Returns:
      For each layer, a dict of "degree" or "gamma", "C" and "temperature".
    """
    settings = search_grid(layers, labels, folds, options)
    if len(labels) <= options.search_clips:
        return settings
    # The search used a sample, whose SVMs are less confident than those of the full set.
    return calibrate_settings(fit, class_scores, layers, labels, folds, settings, options)


def fit(
    layers: Layers, labels: np.ndarray, settings: Sequence[LayerHyperparameters], options: Options
) -> list[Model]:
    """Fits each layer's SVMs. If libsvm does not converge, C is divided by 10 until it does.

    Args:
      layers: Each layer's unit vectors, `[clips, width]`. The widths may differ.
      labels: Class indices, `[clips]`, with every class from 0 up.
      settings: Each layer's "C", and its "degree" or "gamma", as `tune` returns them.
      options: The kernel and the iteration limit.

    Returns:
      One model per layer.

    Raises:
      UserError: If no C converges within `options.iterations`.
    """

    def fit_layer(job: tuple[np.ndarray, np.ndarray, LayerHyperparameters]) -> Model:
        layer, distances, setting = job
        gram, parameter, variance = compute_scaled_gram(
            distances, len(labels), setting, options.kernel
        )
        svc = fit_converged_svc(gram, labels, setting["C"], options.iterations)
        weights, intercepts = _get_dual_solution(svc, labels)
        centre, support_labels = compute_centroid(layer), labels[svc.support_].astype(np.int32)
        vectors, weights = layer[svc.support_] - centre, weights[svc.support_] / variance
        return Model(
            centre, vectors, support_labels, weights, intercepts, parameter, np.array(svc.C)
        )

    with _suppress_fit_warnings():
        jobs = zip(layers, compute_distance_matrices(layers), settings, strict=True)
        return list(map_with_prefetch(fit_layer, jobs))


def class_scores(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Scores each class by its lowest decision value against any other class, in pure JAX.

    Args:
      model: One layer's SVMs.
      vectors: That layer's unit vectors, `[clips, width]`.
      options: The options that `model` was fitted with.

    Returns:
      Scores, `[clips, classes]`, which `calibration.probabilities` converts to probabilities.
    """
    return worst_margins(compute_decisions(model, vectors, options))


def compute_decisions(model: Model, vectors: jax.Array, options: Options) -> jax.Array:
    """Returns `[clips, classes, classes]`, where `[:, k, j]` is positive for class k against j."""
    distances = compute_squared_distances(model.vectors, vectors - model.centre)
    similarities = compute_kernel_minus_one(distances, model.parameter, options.kernel)

    def compute_clip_decisions(clip_similarities: jax.Array) -> jax.Array:
        terms = model.weights * clip_similarities[:, None]
        class_sums = jax.ops.segment_sum(terms, model.owners, len(model.intercepts))
        return class_sums - class_sums.T + model.intercepts

    # With many classes, the terms of all clips would not fit in a CPU's cache.
    batch_size = devices.get_batch_size(_BYTES_PER_WEIGHT * model.weights.size)
    return jax.lax.map(compute_clip_decisions, similarities.T, batch_size=batch_size)


def worst_margins(table: Array) -> Array:
    """Maps pairwise decision values, `[..., classes, classes]`, to each class's minimum."""
    return table.min(axis=-1, where=~np.eye(table.shape[-1], dtype=bool), initial=np.inf)


def search_grid(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> list[LayerHyperparameters]:
    """Returns each layer's setting with the lowest calibrated log loss on a stratified sample."""
    strata = labels * (folds.max() + 2) + folds
    indices = calibration.sample_stratified(strata, options.search_clips)
    layers, labels, folds = [x[indices] for x in layers], labels[indices], folds[indices]
    kernel_settings, is_held_out = _list_kernel_settings(options), folds >= 0

    def select_setting(
        candidates: list[LayerHyperparameters], scores: np.ndarray
    ) -> tuple[LayerHyperparameters, float]:
        grid = [{**setting, "C": c} for setting in candidates for c in sorted(options.penalties)]
        return calibration.find_best_setting(grid, scores[:, is_held_out], labels[is_held_out])

    if labels.max() < options.exhaustive_classes:
        grid_scores = compute_grid_scores(layers, labels, folds, options)
        return [select_setting(kernel_settings, scores)[0] for scores in grid_scores]

    # The cost of one setting is proportional to the number of pairs of classes.
    def search_layer(distances: np.ndarray) -> LayerHyperparameters:
        sorted_settings = sorted(kernel_settings, key=lambda setting: [*setting.values()])

        @functools.cache
        def evaluate_setting(index: int) -> tuple[LayerHyperparameters, float]:
            setting = sorted_settings[index]
            scores = _score_folds(distances, setting, labels, folds, options, map_with_prefetch)
            return select_setting([setting], scores)

        best_index = find_unimodal_minimum(lambda i: evaluate_setting(i)[1], len(sorted_settings))
        return evaluate_setting(best_index)[0]

    with _suppress_fit_warnings():
        return list(map_with_prefetch(search_layer, compute_distance_matrices(layers)))


def find_unimodal_minimum(compute_loss: Callable[[int], float], index_count: int) -> int:
    """Returns the index of the lowest loss, by Fibonacci search. Memoise `compute_loss`."""
    short_step, long_step, lower_bound = 1, 1, -1
    while short_step + long_step <= index_count:
        short_step, long_step = long_step, short_step + long_step
    # The minimum is strictly between `lower_bound` and that plus both steps.
    while long_step > 1:
        left, right = lower_bound + short_step, lower_bound + long_step
        if right < index_count and compute_loss(right) < compute_loss(left):
            lower_bound = left
        short_step, long_step = long_step - short_step, short_step
    return lower_bound + 1


def compute_grid_scores(
    layers: Layers, labels: np.ndarray, folds: np.ndarray, options: Options
) -> np.ndarray:
    """Returns held-out class scores, `[layers, settings, clips, classes]`. C varies fastest."""
    score_folds = functools.partial(_score_folds, labels=labels, folds=folds, options=options)
    # One distance matrix per layer is reused for every fold and setting.
    jobs = itertools.product(compute_distance_matrices(layers), _list_kernel_settings(options))
    with _suppress_fit_warnings():
        scores = list(map_with_prefetch(lambda job: score_folds(*job), jobs))
    return np.reshape(scores, (len(layers), -1, len(labels), labels.max() + 1))


def _score_folds(
    distances: np.ndarray,
    setting: LayerHyperparameters,
    labels: np.ndarray,
    folds: np.ndarray,
    options: Options,
    map_folds: Callable[..., Iterator[list[np.ndarray]]] = map,
) -> np.ndarray:
    """Returns one kernel's held-out class scores for each C, `[penalties, clips, classes]`."""
    gram, _, _ = compute_scaled_gram(distances, len(labels), setting, options.kernel)
    masks = [folds == fold for fold in np.unique(folds[folds >= 0])]
    results = map_folds(lambda mask: list(_score_held_out(gram, labels, mask, options)), masks)
    scores = np.zeros((len(options.penalties), len(labels), labels.max() + 1), np.float32)
    for mask, fold_scores in zip(masks, results, strict=True):
        scores[:, mask] = fold_scores
    return scores


def _list_kernel_settings(options: Options) -> list[LayerHyperparameters]:
    if options.kernel == "rbf":
        return [{"gamma": gamma} for gamma in options.gammas]
    return [{"degree": degree} for degree in (options.degrees if options.kernel == "poly" else [1])]


def _score_held_out(
    gram: np.ndarray, labels: np.ndarray, is_held_out: np.ndarray, options: Options
) -> Iterator[np.ndarray]:
    """Yields the held-out clips' class scores for each C, in ascending order of C."""
    # libsvm reads one pair of classes at a time, which sorting makes contiguous in memory.
    rows = np.flatnonzero(~is_held_out)[np.argsort(labels[~is_held_out], kind="stable")]
    gram, labels, classes = gram[rows], labels[rows], np.unique(labels)
    held_out_gram, class_count = gram[:, is_held_out], len(classes)
    training_gram = gram.take(rows, axis=1).astype(np.float64)
    weights = np.zeros((len(rows), class_count), np.float32)
    intercepts = np.zeros((class_count, class_count), np.float32)
    for index, penalty in enumerate(sorted(options.penalties)):
        if len(classes):
            is_fitted, fit_svc = np.isin(labels, classes), _fit_svc if index else fit_converged_svc
            fitted_gram = (
                training_gram if is_fitted.all() else training_gram[is_fitted][:, is_fitted]
            )
            svc = fit_svc(fitted_gram, labels[is_fitted], penalty, options.iterations)
            if svc.fit_status_:  # This C repeats the previous scores, so it is never selected.
                classes = classes[:0]
            else:
                solution = _get_dual_solution(svc, labels[is_fitted])
                weights[np.ix_(is_fitted, classes)], intercepts[np.ix_(classes, classes)] = solution
                scores = _compute_margins(held_out_gram, labels, weights, intercepts)
                # If no dual coefficient of a pair reaches C, its margin is hard, and a larger C has
                # no effect. Only the classes of the other pairs are fitted again.
                bounded_rows, other_classes = np.nonzero(weights >= np.float32(penalty))
                classes = np.union1d(labels[bounded_rows], other_classes)
        yield scores


def _compute_margins(
    gram: np.ndarray, labels: np.ndarray, weights: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    """Computes `class_scores` from a `[training clips, clips]` Gram matrix, sorted by `labels`."""
    bounds = np.searchsorted(labels, np.arange(len(intercepts) + 1))
    class_sums = np.stack([weights[a:b].T @ gram[a:b] for a, b in itertools.pairwise(bounds)])
    decisions = class_sums - class_sums.swapaxes(0, 1) + intercepts[:, :, None]
    decisions[np.diag_indices(len(intercepts))] = np.inf
    return decisions.min(axis=1).T


def compute_centroid(vectors: np.ndarray) -> np.ndarray:
    """Returns the mean row, accumulated in float64 on the host."""
    return vectors.mean(axis=0, dtype=np.float64).astype(np.float32)


def compute_squared_distances(x: jax.Array, y: jax.Array) -> jax.Array:
    """Maps `[m, width]` and `[n, width]`, both minus a common centre, to `[m, n]`."""
    inner_products = jnp.matmul(x, y.T, precision="highest")
    squared_norms = jnp.square(x).sum(axis=1)[:, None] + jnp.square(y).sum(axis=1)
    return jnp.maximum(squared_norms - 2 * inner_products, 0)


_compute_layer_distances = jax.jit(jax.vmap(lambda x: compute_squared_distances(x, x)))


def compute_distance_matrices(layers: Layers) -> np.ndarray:
    """Returns each layer's squared distances, `[layers, rows, rows]`, with padding rows last."""
    row_count = get_bucket_size(len(layers[0]), MIN_BUCKET_ROW_COUNT)
    centred_layers = stack_padded([layer - compute_centroid(layer) for layer in layers], row_count)
    return np.asarray(_compute_layer_distances(centred_layers))


@jax.jit(static_argnames="kernel")
def compute_kernel_minus_one(distances: jax.Array, parameter: jax.Array, kernel: str) -> jax.Array:
    """Maps |x - y|^2 to (x.y)^parameter - 1, x.y - 1, or exp(-parameter |x - y|^2) - 1."""
    if kernel == "rbf":
        return jnp.expm1(-parameter * distances)
    if kernel == "linear":
        return -distances / 2
    is_obtuse = distances > 2
    cosine_distances = jnp.where(is_obtuse, 4 - distances, distances) / 2  # 1 - |x.y|
    values = jnp.expm1(parameter * jnp.log1p(-cosine_distances))
    return jnp.where(is_obtuse & (parameter % 2 == 1), -2 - values, values)


def compute_scaled_gram(
    distances: np.ndarray, clip_count: int, setting: LayerHyperparameters, kernel: str
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the unit-variance Gram matrix, the kernel's parameter, and the original variance."""
    value = setting["gamma"] if "gamma" in setting else setting["degree"]
    if kernel == "rbf":
        value /= max(float(distances[:clip_count, :clip_count].mean()), _MIN_VARIANCE)
    parameter = np.asarray(value, np.float32)
    padded_gram = np.asarray(compute_kernel_minus_one(distances, parameter, kernel))
    gram = padded_gram[:clip_count, :clip_count]
    # With unit variance in the kernel's feature space, one range of C fits all layers and kernels.
    variance = max(-float(gram.mean()), _MIN_VARIANCE)
    return gram / variance, parameter, variance


def fit_converged_svc(gram: np.ndarray, labels: np.ndarray, penalty: float, iterations: int) -> SVC:
    """Fits at the first of C, C / 10, ... that converges. An unconverged SVM can be near chance."""
    while (svc := _fit_svc(gram, labels, penalty, iterations)).fit_status_:
        penalty /= 10
        if penalty < _MIN_PENALTY:
            raise UserError(
                f"The SVMs do not converge at any C with svm.iterations={iterations}. "
                "Raise config.svm.iterations."
            )
    return svc


def _fit_svc(gram: np.ndarray, labels: np.ndarray, penalty: float, iterations: int) -> SVC:
    import sklearn.svm

    # The number of iterations that libsvm requires grows with the number of clips.
    max_iter = min(iterations * max(len(labels), 1000) // 1000, 2**31 - 1)
    options = {"kernel": "precomputed", "decision_function_shape": "ovo", "random_state": 0}
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        return sklearn.svm.SVC(C=penalty, max_iter=max_iter, **options).fit(gram, labels)


@contextlib.contextmanager
def _suppress_fit_warnings() -> Iterator[None]:
    """Ignores warnings about small classes and discarded, unconverged fits. Not thread-safe."""
    import sklearn.exceptions
    import sklearn.svm  # before the worker threads start, so that they do not race to import it

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def _get_dual_solution(svc: SVC, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Model.weights` for all training vectors, and `Model.intercepts`."""
    class_count = len(svc.classes_)
    support_weights = np.zeros((len(svc.support_), class_count), np.float32)
    support_weights[labels[svc.support_, None] != svc.classes_] = abs(svc.dual_coef_).T.ravel()
    weights = np.zeros((len(labels), class_count), np.float32)
    weights[svc.support_] = support_weights
    intercepts = np.zeros((class_count, class_count), np.float32)
    # A positive value means the second class of a binary problem, and otherwise a pair's first.
    intercepts[np.triu_indices(class_count, 1)] = (-1 if class_count == 2 else 1) * svc.intercept_
    return weights, intercepts - intercepts.T
