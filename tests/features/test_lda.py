import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

from asc_jax.features import lda

fit_lda = jax.jit(lda.fit_lda, static_argnames=("classes", "outputs"))


def make_frames(class_count):
    rng = np.random.default_rng(class_count)
    labels = rng.integers(class_count, size=3000)
    noise = rng.normal(size=(3000, 16)) @ rng.normal(size=(16, 16)) + rng.normal(size=(3000, 16))
    return (15 + noise + rng.normal(size=(class_count, 16))[labels]).astype(np.float32), labels


def test_fit_lda_matches_scikit_learn():
    frames, labels = make_frames(15)
    actual = lda.project(fit_lda(frames, labels, classes=15, shrinkage=0.0), frames)
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(frames, labels).transform(frames)
    for column in range(10):
        assert abs(np.corrcoef(actual[:, column], expected[:, column])[0, 1]) > 0.999


@pytest.mark.parametrize("class_count", [2, 4])
def test_fit_lda_adds_principal_components_of_residual_for_few_classes(class_count):
    frames, labels = make_frames(class_count)
    actual = np.asarray(
        lda.project(fit_lda(frames, labels, classes=class_count, shrinkage=0.0), frames)
    )
    np.testing.assert_allclose(np.cov(actual.T), np.eye(10), atol=5e-3)
    np.testing.assert_allclose(actual.mean(axis=0), 0, atol=1e-3)
    discriminants = LinearDiscriminantAnalysis().fit_transform(frames, labels)
    residual = frames - LinearRegression().fit(discriminants, frames).predict(discriminants)
    principal_components = PCA(11 - class_count).fit_transform(residual)
    assert subspace_angles(actual[:, class_count - 1 :], principal_components).max() < 0.01


def test_fit_lda_ignores_padding():
    frames, labels = make_frames(4)
    padded_model = fit_lda(
        np.pad(frames, ((0, 99), (0, 0))), np.append(labels, [-1] * 99), classes=4
    )
    np.testing.assert_allclose(
        padded_model.projection, fit_lda(frames, labels, classes=4).projection, atol=1e-3
    )


def test_project_maps_constant_frames_to_zero():
    frames = np.full((3000, 16), 3, np.float32)
    model = fit_lda(frames, np.arange(3000) % 4, classes=4)
    np.testing.assert_allclose(lda.project(model, frames), 0, atol=1e-3)
