import jax
import numpy as np
import pytest

from asc_jax.classifiers.normalise import fit_origin, normalise


@pytest.mark.parametrize("width", [8, 16, 32])
def test_jitted_gradient_matches_reference_normalisation(width):
    """Each row is first divided by its maximum, whose gradient can be 0 / 0 under `jit`."""
    rng = np.random.default_rng(0)
    vectors = np.abs(rng.normal(size=(16, width))).astype(np.float32)
    origin, weights = fit_origin(vectors), rng.normal(size=width).astype(np.float32)

    def normalise_reference(vector):
        offset = vector / jax.numpy.linalg.norm(vector) - origin.mean
        return offset / jax.numpy.linalg.norm(offset)

    def compute_gradients(function):
        return jax.jit(jax.vmap(jax.grad(lambda row: (function(row) * weights).sum())))(vectors)

    actual = compute_gradients(lambda vector: normalise(vector, origin))
    np.testing.assert_allclose(
        actual, compute_gradients(normalise_reference), atol=1e-5, equal_nan=False
    )
