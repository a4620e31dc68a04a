import functools

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.classifiers import batching, calibration, dlsi, nystroem, sparse, svm
from tests.classifiers.blobs import make_blobs

SETTING = {"degree": 3, "C": 10.0, "shared_cosine": 0.95}
OPTIONS = {
    svm: svm.Options(),
    nystroem: svm.Options(landmarks=20),
    sparse: sparse.Options(),
    dlsi: dlsi.Options(atoms=6),
}
parametrize_classifiers = pytest.mark.parametrize(
    "classifier", OPTIONS, ids=lambda module: module.__name__
)


@functools.cache
def fit_classifier(classifier):
    layers = [make_blobs([10] * 3, width)[0] for width in (6, 12)]
    models = classifier.fit(layers, make_blobs([10] * 3)[1], [SETTING] * 2, OPTIONS[classifier])
    return models, [make_blobs([25] * 3, width, seed=1)[0] for width in (6, 12)]


def export_for_accelerators(function, *arrays):
    exported_function = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arrays)
    assert exported_function.platforms == ("cuda", "tpu")
    return exported_function


@parametrize_classifiers
def test_score_layers_matches_unbatched_scores_for_any_clip_subset(classifier):
    (models, layers), options = fit_classifier(classifier), OPTIONS[classifier]
    batch_scores = batching.score_layers(classifier.class_scores, models, layers, options)
    layer_scores = jax.jit(classifier.class_scores, static_argnums=2)(models[0], layers[0], options)
    np.testing.assert_allclose(batch_scores[0], layer_scores, atol=2e-3)
    subset_scores = batching.score_layers(
        classifier.class_scores, models, [x[70:] for x in layers], options
    )
    np.testing.assert_allclose(subset_scores, batch_scores[:, 70:], atol=1e-3)


def test_score_layers_compiles_twice_for_all_clip_counts():
    (models, layers), traced_shapes = fit_classifier(svm), []

    def record_trace(model, vectors, options):
        traced_shapes.append(vectors.shape)
        return svm.class_scores(model, vectors, options)

    for clip_count in (0, 1, 2, 9, 40, 65, 75):
        scores = batching.score_layers(
            record_trace, models, [x[:clip_count] for x in layers], svm.Options()
        )
        assert scores.shape == (2, clip_count, 3)
    assert len(traced_shapes) == 2


@parametrize_classifiers
def test_scoring_lowers_for_cuda_and_tpu(classifier):
    models, layers = fit_classifier(classifier)
    function = functools.partial(classifier.class_scores, options=OPTIONS[classifier])
    assert export_for_accelerators(function, models[0], layers[0]).out_avals[0].shape == (75, 3)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (jax.vmap(svm.compute_squared_distances), [np.ones((2, 8, 4), "f4")] * 2),
        (calibration.fit_temperature, [np.ones((8, 3), "f4"), np.ones(8, "i4"), np.ones(8, "?")]),
        (
            nystroem.fit_linear_svm,
            [np.ones((2, 8, 4), "f4"), np.ones((2, 8, 3), "f4"), np.float32(1)],
        ),
        (functools.partial(dlsi.learn, options=dlsi.Options()), [np.ones((3, 8, 4), "f4")] * 2),
    ],
)
def test_fitting_lowers_for_cuda_and_tpu(function, arrays):
    assert export_for_accelerators(function, *arrays).out_avals[0].dtype == np.float32


@given(st.lists(st.integers(1, 4096), min_size=1, max_size=20), st.integers(64, 8192))
def test_split_layer_batches_partitions_layers_within_memory_limit(widths, row_count):
    batch_widths = [widths[batch] for batch in batching.split_layer_batches(widths, row_count)]
    assert [width for layer_widths in batch_widths for width in layer_widths] == widths
    assert all(
        len(layer_widths) == 1
        or len(layer_widths) * row_count * max(row_count, *layer_widths) <= 2**24
        for layer_widths in batch_widths
    )
