import functools
from unittest import mock

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import SVC, LinearSVC

from asc_jax.classifiers import nystroem, svm
from asc_jax.classifiers.batching import score_layers
from asc_jax.errors import UserError
from tests.classifiers.blobs import make_blobs

compute_decisions = jax.jit(svm.compute_decisions, static_argnums=2)


def make_reference_svc(vectors, kernel, parameter, penalty):
    """Returns the equivalent `SVC`, with C and gamma converted to scikit-learn's units."""
    if kernel == "rbf":
        gamma = parameter / (2 * vectors.var(axis=0).sum())
        gram, kernel_options = rbf_kernel(vectors, gamma=gamma), {"gamma": gamma}
    else:
        gram, kernel_options = polynomial_kernel(vectors, None, parameter, 1, 0), {"gamma": 1}
        kernel_options["degree"] = parameter
    penalty /= 1 - gram.mean()
    return SVC(kernel=kernel, C=penalty, tol=1e-6, decision_function_shape="ovo", **kernel_options)


def normalise_float64(vectors):
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(("kernel", "parameter"), [("poly", 5), ("linear", 1), ("rbf", 0.5)])
def test_decisions_match_scikit_learn(kernel, parameter, class_count):
    vectors, labels = make_blobs([12] * class_count, noise_std=1.0)
    test_vectors, _ = make_blobs([30 // class_count] * class_count, noise_std=1.0, seed=1)
    options = svm.Options(kernel=kernel)
    setting = {"gamma" if kernel == "rbf" else "degree": parameter, "C": 3.0}
    (model,) = svm.fit([vectors], labels, [setting], options)
    reference_svc = make_reference_svc(normalise_float64(vectors), kernel, parameter, 3.0).fit(
        vectors, labels
    )

    decisions = np.asarray(compute_decisions(model, test_vectors, options))
    pair_decisions = (
        decisions[:, 1, 0] if class_count == 2 else decisions[:, *np.triu_indices(class_count, 1)]
    )
    np.testing.assert_allclose(
        pair_decisions, reference_svc.decision_function(test_vectors), atol=5e-3
    )
    scores = svm.worst_margins(decisions)
    is_confident = scores.max(axis=1) > 0.01
    assert is_confident.mean() > 0.8
    np.testing.assert_array_equal(
        scores.argmax(axis=1)[is_confident], reference_svc.predict(test_vectors)[is_confident]
    )


def test_decisions_are_accurate_when_float32_products_round_to_one():
    vectors, labels = make_blobs([20, 20], offset=3000.0, noise_std=1.0)
    assert (vectors @ vectors.T).min() > 1 - 2e-6
    options = svm.Options()
    (model,) = svm.fit([vectors], labels, [{"degree": 7, "C": 10.0}], options)
    gram = (normalise_float64(vectors) @ normalise_float64(vectors).T) ** 7 - 1
    gram /= -gram.mean()
    expected = SVC(kernel="precomputed", C=10.0).fit(gram, labels).decision_function(gram)
    np.testing.assert_allclose(
        compute_decisions(model, vectors, options)[:, 1, 0], expected, atol=1e-2
    )


@pytest.mark.parametrize("degree", [3, 4])
def test_polynomial_kernel_matches_closed_form_at_all_angles(degree):
    cosines = np.linspace(-1, 1, 9, dtype=np.float32)
    actual = svm.compute_kernel_minus_one(2 - 2 * cosines, np.float32(degree), "poly")
    np.testing.assert_allclose(actual, cosines**degree - 1, atol=1e-6)


def test_grid_scores_match_scikit_learn_cross_validation():
    narrow_layer, labels = make_blobs([16] * 3, 6, noise_std=1.0)
    wide_layer, _ = make_blobs([16] * 3, 12, noise_std=1.0)
    folds = np.arange(48) % 3
    options = svm.Options(degrees=(3, 8), penalties=(1000.0, 1.0, 100.0))
    grid_scores = svm.compute_grid_scores([narrow_layer, wide_layer], labels, folds, options)
    for layer, scores in zip((narrow_layer, wide_layer), grid_scores, strict=True):
        grid = [(degree, penalty) for degree in (3, 8) for penalty in (1.0, 100.0, 1000.0)]
        for (degree, penalty), actual in zip(grid, scores, strict=True):
            reference_svc = make_reference_svc(normalise_float64(layer), "poly", degree, penalty)
            ab, ac, bc = cross_val_predict(
                reference_svc, layer, labels, cv=PredefinedSplit(folds), method="decision_function"
            ).T
            expected = np.stack([np.minimum(ab, ac), np.minimum(-ab, bc), np.minimum(-ac, -bc)], 1)
            np.testing.assert_allclose(actual, expected, atol=2e-2, rtol=1e-2)


def test_grid_scores_match_separate_fits_when_only_some_classes_overlap(monkeypatch):
    rng = np.random.default_rng(0)
    labels, folds = rng.permutation(np.arange(90) % 5), np.arange(90) % 2
    centres = np.eye(6)[[0, 1, 2, 1, 3]] + 0.1 * np.eye(6)[[4, 4, 4, 5, 4]]  # 1 and 3 overlap
    vectors = normalise_float64(centres[labels] + rng.normal(0, 0.1, (90, 6))).astype("f")
    options, fitted_classes, fit_svc = (
        svm.Options(degrees=(3,), penalties=(0.1, 10, 30)),
        [],
        svm._fit_svc,
    )

    def record_classes(gram, labels, *arguments):
        fitted_classes.append(np.unique(labels).tolist())
        return fit_svc(gram, labels, *arguments)

    monkeypatch.setattr(svm, "_fit_svc", record_classes)
    (scores,) = svm.compute_grid_scores([vectors], labels, folds, options)
    assert fitted_classes == 2 * [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [1, 3]]
    for penalty, actual in zip(options.penalties, scores, strict=True):
        reference_svc = make_reference_svc(normalise_float64(vectors), "poly", 3, penalty)
        decisions = np.zeros((90, 5, 5))
        for mask in (folds == 0, folds == 1):
            reference_svc.fit(vectors[~mask], labels[~mask])
            indices = np.flatnonzero(mask)[:, None], *np.triu_indices(5, 1)
            decisions[indices] = reference_svc.decision_function(vectors[mask])
        expected = svm.worst_margins(decisions - decisions.swapaxes(1, 2))
        np.testing.assert_allclose(actual, expected, atol=2e-2, rtol=1e-2)


def test_find_unimodal_minimum_is_exact_in_few_evaluations():
    for index_count in range(1, 40):
        for expected_index in range(index_count):
            compute_loss = functools.cache(
                lambda index, best=expected_index: abs(index - best - 0.2)
            )
            assert svm.find_unimodal_minimum(compute_loss, index_count) == expected_index
            assert compute_loss.cache_info().currsize <= 1 + np.log(index_count) / np.log(1.618)


def test_fibonacci_search_matches_exhaustive_search_with_fewer_kernels():
    vectors, _ = make_blobs([60], 3, offset=0.0, noise_std=100.0)
    labels, folds = (vectors[:, 0] * vectors[:, 1] > 0).astype(int), np.arange(60) % 4
    options = svm.Options(kernel="rbf", gammas=(64.0, 0.01, 2.0, 512.0, 0.1, 16.0, 0.001))
    results = []
    for exhaustive_classes in (2, 1):
        with mock.patch.object(svm, "compute_scaled_gram", wraps=svm.compute_scaled_gram) as spy:
            options = options._replace(exhaustive_classes=exhaustive_classes)
            results.append((*svm.tune([vectors], labels, folds, options), spy.call_count))
    (expected, exhaustive_count), (actual, search_count) = results
    assert actual == pytest.approx(expected, rel=1e-2)
    assert (exhaustive_count, search_count) == (7, 4)


def test_tune_selects_degree_that_separates_classes():
    vectors, _ = make_blobs([60], 3, offset=0.0, noise_std=100.0)
    # No odd degree fits this even function.
    labels = (vectors[:, 0] * vectors[:, 1] > 0).astype(int)
    (setting,) = svm.tune([vectors], labels, np.arange(60) % 4, svm.Options(degrees=(1, 2, 3)))
    assert setting["degree"] == 2


def test_tune_calibrates_on_full_set_after_subsampled_search():
    vectors, labels = make_blobs([30, 30], noise_std=1.5)
    folds, options = np.arange(60) % 3, svm.Options(degrees=(3,), penalties=(1.0,))
    (full_setting,) = svm.tune([vectors], labels, folds, options)
    (sample_setting,) = svm.tune([vectors], labels, folds, options._replace(search_clips=12))
    assert sample_setting["temperature"] == pytest.approx(full_setting["temperature"], rel=0.1)


def make_overlapping_classes(clip_count, seed):
    """Returns two linearly inseparable classes, on which a large C converges slowly."""
    labels = np.arange(clip_count) % 2
    values = np.random.default_rng(seed).normal(size=(clip_count, 8))
    values[:, 0] += 1.5 * labels
    return normalise_float64(values).astype(np.float32), labels


def test_fit_reduces_c_until_convergence(recwarn):
    vectors, labels = make_overlapping_classes(300, 0)
    test_vectors, _ = make_overlapping_classes(50, 1)
    options = svm.Options(kernel="linear", iterations=2000)
    (model,) = svm.fit([vectors], labels, [{"degree": 1, "C": 1e4}], options)
    assert model.penalty in (1, 10) and not recwarn
    reference_svc = make_reference_svc(
        normalise_float64(vectors), "linear", 1, float(model.penalty)
    )
    expected = reference_svc.fit(vectors, labels).decision_function(test_vectors)
    np.testing.assert_allclose(
        compute_decisions(model, test_vectors, options)[:, 1, 0], expected, atol=1e-2
    )


def test_grid_scores_skip_unconverged_fits():
    vectors, labels = make_overlapping_classes(300, 0)
    options = svm.Options(kernel="linear", penalties=(1.0, 1e4), iterations=2000)
    ((small_c_scores, large_c_scores),) = svm.compute_grid_scores(
        [vectors], labels, np.arange(300) % 3, options
    )
    np.testing.assert_array_equal(large_c_scores, small_c_scores)
    assert (small_c_scores.argmax(axis=1) == labels).mean() > 0.7


def test_iteration_limit_scales_with_clip_count():
    vectors, labels = make_overlapping_classes(3000, 0)
    gram = np.float64(vectors @ vectors.T)
    iteration_count = SVC(kernel="precomputed", C=0.1).fit(gram, labels).n_iter_[0]
    assert svm.fit_converged_svc(gram, labels, 0.1, iteration_count // 2).C == 0.1


def test_fit_raises_if_no_c_converges():
    vectors, labels = make_overlapping_classes(60, 0)
    with pytest.raises(UserError, match=r"Raise config\.svm\.iterations"):
        svm.fit([vectors], labels, [{"degree": 3, "C": 1.0}], svm.Options(iterations=5))


def test_linear_svm_matches_liblinear():
    vectors, labels = make_blobs([20] * 3, offset=0.0, noise_std=2.0)
    targets = np.where(labels[:, None] == np.arange(3), 1.0, -1.0)
    actual = nystroem.fit_linear_svm(vectors.reshape(2, 30, -1), targets.reshape(2, 30, 3), 5.0)
    reference_svc = LinearSVC(C=5.0, fit_intercept=False, tol=1e-8).fit(vectors, labels)
    np.testing.assert_allclose(actual, reference_svc.coef_.T, atol=2e-3)


def test_nystroem_features_preserve_kernel_distances():
    vectors, _ = make_blobs([40])
    gram = rbf_kernel(vectors, gamma=20) - 1
    features = gram @ nystroem.fit_nystroem_projection(gram)
    distances = np.square(features[:, None] - features).sum(axis=-1)
    np.testing.assert_allclose(distances, -2 * gram, atol=5e-3)


def test_nystroem_fits_nonlinear_boundary_with_bounded_model_size():
    vectors, _ = make_blobs([900], 3, offset=0.0, noise_std=100.0)
    labels = (vectors[:, 0] * vectors[:, 1] > 0).astype(int)
    options = svm.Options(kernel="rbf", landmarks=40)
    models = nystroem.fit([vectors[:600]], labels[:600], [{"gamma": 2.0, "C": 10.0}], options)
    scores = score_layers(nystroem.class_scores, models, [vectors[600:]], options)
    assert len(models[0].vectors) <= 40
    assert (scores[0].argmax(axis=1) == labels[600:]).mean() > 0.95
