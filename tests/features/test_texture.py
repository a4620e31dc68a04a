import jax
import numpy as np

from asc_jax.features import texture

_compute_texture = jax.jit(texture.texture)


def compute_texture(log_power):
    """Returns the statistics of `log_power`, which has 50 frames per second."""
    return jax.device_get(_compute_texture(np.exp(log_power).repeat(2, axis=0)))


def test_texture_matches_numpy():
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(200, 64)) + rng.normal(size=(200, 1)) + rng.normal(size=64)
    outputs = compute_texture(frames)
    assert {name: len(values) for name, values in outputs.items()} == texture.OUTPUT_WIDTHS
    quantiles = np.quantile(frames, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0, method="higher")
    np.testing.assert_allclose(outputs["spectrum"], quantiles[2] - quantiles[2].mean(), atol=1e-2)
    distances = np.abs(quantiles[[0, 1, 3, 4]] - quantiles[2]).ravel()
    np.testing.assert_allclose(np.exp(outputs["spread"]), distances + 0.05, atol=1e-2)
    matrix = np.corrcoef(frames.reshape(200, 16, 4).mean(2).T)
    np.testing.assert_allclose(outputs["correlation"], matrix[np.triu_indices(16, 1)], atol=1e-2)


def test_texture_detects_modulation_octave_and_onset_asymmetry():
    sawtooth = -(np.arange(200)[:, None] % 10) * np.full(64, 0.2)  # 5 Hz
    outputs = compute_texture(sawtooth)
    assert set(outputs["modulation"].reshape(16, 7).argmax(axis=1)) == {4}  # 3.1 to 6.3 Hz
    assert (outputs["change"][64:128] > 0.9).all()
    assert (compute_texture(sawtooth[::-1])["change"][64:128] < -0.9).all()
