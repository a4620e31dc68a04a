import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.features.level import levelled

NOISE = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)


@given(st.floats(-75, 20), st.floats(-2, 2))
def test_level_normalisation_is_invariant_to_gain_and_dc_offset(gain_db, offset):
    waveform = np.float32(10 ** (gain_db / 20)) * (NOISE + np.float32(offset))
    expected = 0.05 * (NOISE - NOISE.mean()) / NOISE.std()
    np.testing.assert_allclose(levelled(waveform), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(levelled)(waveform), expected, atol=1e-5)


def test_level_normalisation_ignores_zero_padding_and_limits_gain():
    assert levelled(np.pad(NOISE[:, 0], 9000))[9000:-9000].std() == pytest.approx(0.05, rel=0.01)
    assert levelled(NOISE * 2.0**-20).std() == pytest.approx(0.05 / 32, rel=0.02)
    assert not levelled(0 * NOISE).any()
