"""Compares SVM selection with GridSearchCV, and sparse coding with scikit-learn's sparse_encode."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.decomposition import sparse_encode
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import SVC

from asc_jax.classifiers import dlsi, sparse, svm
from asc_jax.classifiers.batching import split_layer_batches
from asc_jax.classifiers.lasso import sparse_codes
from asc_jax.classifiers.normalise import normalise_l2
from asc_jax.shapes import stack_padded
from asc_jax.threads import WORKER_COUNT
from benchmarks.harness import Row, require_agreement, time_functions

WIDTHS = (16, 32, 32, 32, 64, 64, 128, 128, 256, 256, 256, 512, 512, 1024, 1024)  # SoundNet's
CLASS_COUNT = 10
CLIP_COUNT = 320  # a fold of ESC-10

Workload = Callable[[], list[np.ndarray]]


def measure_rows() -> Iterator[Row]:
    yield measure_selection()
    layers, labels = make_pooled_layers(CLIP_COUNT + 80)
    training_layers = [x[:CLIP_COUNT] for x in layers]
    test_layers = [x[CLIP_COUNT:] for x in layers]
    yield measure_coding("SRC", [x[None] for x in training_layers], test_layers, sparse.Options())
    settings = [{"shared_cosine": 1.0}] * len(layers)
    models = dlsi.fit(training_layers, labels[:CLIP_COUNT], settings, dlsi.Options())
    yield measure_coding(
        "DLSI", [model.atoms for model in models], [x[:32] for x in test_layers], dlsi.Options()
    )
    # Idle workers would keep this process alive for five minutes.
    get_reusable_executor().shutdown()


def make_pooled_layers(
    clip_count: int, widths: Sequence[int] = WIDTHS
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns positive, low-rank, nearly parallel unit vectors in overlapping classes."""
    rng = np.random.default_rng(0)
    clusters = np.arange(clip_count) % (4 * CLASS_COUNT)
    factor_scales = 1 / np.sqrt(np.arange(1, 25))
    centres = rng.normal(size=(4 * CLASS_COUNT, 24))
    factors = centres[clusters] + 0.7 * rng.normal(size=(clip_count, 24))
    factors = np.float32(factors * factor_scales / np.linalg.norm(factor_scales))
    layers = []
    for width in widths:
        activations = factors @ rng.standard_normal((24, width), np.float32)
        activations += 0.1 * rng.standard_normal(activations.shape, np.float32)
        layers.append(normalise_l2(0.7 + np.maximum(activations, 0)))
    return layers, clusters % CLASS_COUNT


def measure_selection() -> Row:
    layers, labels = make_pooled_layers(CLIP_COUNT)
    folds = np.random.default_rng(0).permutation(CLIP_COUNT) % 4
    options = svm.Options(degrees=(3, 8, 16))  # a subset of the grid, since the baseline is slow
    batches = split_layer_batches(WIDTHS, CLIP_COUNT)

    def run_asc_jax() -> list[list[dict[str, float]]]:
        return [svm.tune(layers[batch], labels, folds, options) for batch in batches]

    # asc-jax's C is for a kernel of unit variance. The baseline's is converted before the timing.
    grids = [
        [
            {"degree": [degree], "C": np.divide(options.penalties, variance)}
            for degree in options.degrees
            for variance in [1 - polynomial_kernel(np.float64(layer), None, degree, 1, 0).mean()]
        ]
        for layer in layers
    ]
    svc = SVC(kernel="poly", gamma=1, max_iter=options.iterations)

    def run_baseline() -> list[np.ndarray]:
        searches = (
            GridSearchCV(svc, grid, cv=PredefinedSplit(folds), n_jobs=WORKER_COUNT, refit=False)
            for grid in grids
        )
        pairs = zip(searches, layers, strict=True)
        return [search.fit(x, labels).cv_results_["mean_test_score"] for search, x in pairs]

    timings = time_functions({"asc-jax": run_asc_jax, "baseline": run_baseline}, repeat_count=2)
    scores = np.concatenate(
        [svm.compute_grid_scores(layers[batch], labels, folds, options) for batch in batches]
    )
    difference = np.abs((scores.argmax(-1) == labels).mean(-1) - timings["baseline"].output).mean()
    data_size = f"{len(layers)} layers, {CLIP_COUNT} clips"
    return Row(
        f"SVM selection, {data_size}, {scores.shape[1]} settings, 4 folds",
        f"scikit-learn GridSearchCV, {WORKER_COUNT} jobs",
        timings["asc-jax"],
        timings["baseline"],
        4.0,
        require_agreement("mean difference in accuracy", difference, 0.01),
    )


def measure_coding(
    name: str,
    dictionaries: list[np.ndarray],
    layers: list[np.ndarray],
    options: sparse.Options | dlsi.Options,
) -> Row:
    """Times the sparse coding of each layer with each of its `[dictionaries, atoms, width]`."""

    def encode_vectors(vectors: jax.Array, atoms: jax.Array) -> jax.Array:
        sparsity, iterations = options.sparsity, options.iterations
        return sparse_codes(vectors, atoms, sparsity=sparsity, iterations=iterations)

    encode_layers = jax.jit(jax.vmap(jax.vmap(encode_vectors, (None, 0))))

    def run_asc_jax() -> list[np.ndarray]:
        batches = split_layer_batches(WIDTHS, CLIP_COUNT)
        batch_codes = [
            encode_layers(stack_padded(layers[batch]), stack_padded(dictionaries[batch]))
            for batch in batches
        ]
        return [codes for layer_codes in batch_codes for codes in np.asarray(layer_codes)]

    def compute_objective(codes: list[np.ndarray]) -> float:
        return sum(
            np.square(y - np.float64(x) @ d).sum() / 2 + options.sparsity * np.abs(x).sum()
            for x, d, y in zip(codes, dictionaries, layers, strict=True)
        )

    with warnings.catch_warnings(action="ignore"):
        timings = time_functions(
            {
                "asc-jax": run_asc_jax,
                **make_baseline_workloads(dictionaries, layers, options.sparsity),
            },
            repeat_count=2,
        )
    timing = timings.pop("asc-jax")
    # Coordinate descent can stop far from the optimum, so a solver counts only if its cost matches.
    costs = {
        solver: compute_objective(result.output) / compute_objective(timing.output)
        for solver, result in timings.items()
    }
    _, solver = min((timings[key].median_s, key) for key in timings if costs[key] < 1.002)
    size = "{} x {} atoms".format(*dictionaries[0].shape)
    return Row(
        f"{name} coding, {len(layers)} layers, {len(layers[0])} clips, {size}",
        f"scikit-learn sparse_encode, {solver}",
        timing,
        timings[solver],
        2.0,
        require_agreement("relative difference in objective", abs(costs[solver] - 1), 2e-3),
    )


def make_baseline_workloads(
    dictionaries: list[np.ndarray], layers: list[np.ndarray], sparsity: float
) -> dict[str, Workload]:
    """Returns scikit-learn's two lasso solvers, each parallelised over the layers."""
    from sklearn.utils.parallel import Parallel, delayed

    def encode_vectors(vectors: np.ndarray, atoms: np.ndarray, algorithm: str) -> np.ndarray:
        vectors = np.float64(vectors)  # LARS drops nearly parallel atoms in float32
        options = {"algorithm": algorithm, "alpha": sparsity}
        return np.stack([sparse_encode(vectors, np.float64(d), **options) for d in atoms])

    def make_workload(algorithm: str) -> Workload:
        pairs = list(zip(layers, dictionaries, strict=True))
        return lambda: Parallel(WORKER_COUNT)(
            delayed(encode_vectors)(y, d, algorithm) for y, d in pairs
        )

    return {algorithm: make_workload(algorithm) for algorithm in ("lasso_lars", "lasso_cd")}
