from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.backbones import streaming
from asc_jax.features.pooling import POOLINGS, pool, summarise
from tests.backbones import reference


@pytest.mark.parametrize(
    ("pooling", "expected"), [("sum", [4, -6]), ("max", [3, -1]), ("mean_std", [2, -3, 1, 2])]
)
def test_pool_ignores_masked_steps(pooling, expected):
    values = jnp.array([[1.0, -1], [jnp.nan, 9], [3, -5]])
    np.testing.assert_allclose(pool(values, pooling, mask=jnp.array([True, False, True])), expected)


def test_pool_gradient_is_finite_for_constant_input():
    gradient = jax.grad(lambda values: pool(values, "mean_std").sum())(jnp.zeros((4, 2)))
    np.testing.assert_allclose(gradient, 0.25)


@given(st.lists(st.integers(0, 20), max_size=4), st.sampled_from(POOLINGS))
def test_join_matches_direct_pooling_with_a_large_mean(split_indices, pooling):
    values = np.random.default_rng(0).normal(1000, 1, (20, 5)).astype(np.float32)
    boundaries, step_indices = [0, *sorted(split_indices), 20], np.arange(20)[:, None]
    masks = [(step_indices >= start) & (step_indices < end) for start, end in pairwise(boundaries)]
    actual = streaming.join((summarise(values, mask, pooling) for mask in masks), {"a": 2, "b": 3})
    expected = reference.pool_layers({"a": values[:, :2], "b": values[:, 2:]}, pooling)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)


@given(st.integers(1, 60), st.lists(st.integers(0, 60), max_size=5), st.integers(1, 10))
def test_windows_are_independent_of_block_boundaries(sample_count, split_indices, hop):
    waveform = np.arange(sample_count, dtype=np.float32)
    blocks = np.split(np.stack([waveform - 1, waveform + 1], axis=1), sorted(split_indices))
    windows = list(streaming.windows(blocks, 10, hop))
    for index, (window, is_last) in enumerate(windows):
        np.testing.assert_array_equal(window, waveform[index * hop : index * hop + 10])
        assert is_last == (window[-1] == waveform[-1]) == (index == len(windows) - 1)
