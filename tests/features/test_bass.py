import jax
import numpy as np
import pytest
from scipy import ndimage, signal

from asc_jax.features import bass

compute_spectrograms = jax.jit(bass.pictures, static_argnames="rate_hz")


@pytest.mark.parametrize(("rate_hz", "duration_s"), [(8000, 1), (32_000, 5), (22_050, 12)])
def test_spectrograms_have_unit_noise_power_and_resolve_close_tones(rate_hz, duration_s):
    time_s = np.arange(rate_hz * duration_s) / rate_hz
    noise = np.random.default_rng(0).normal(size=len(time_s))
    assert np.exp(compute_spectrograms(noise, rate_hz=rate_hz)[2]).mean() == pytest.approx(
        1, abs=0.25
    )
    tones = np.sin(2 * np.pi * 49 * time_s) + np.sin(2 * np.pi * 57 * time_s)
    spectrograms = compute_spectrograms(tones, rate_hz=rate_hz)
    assert spectrograms.shape == (3, 96, 64)
    peak_indices, _ = signal.find_peaks(spectrograms[2].mean(axis=0), height=0)
    np.testing.assert_allclose((peak_indices + 1) * 125 / 64, [49, 57], atol=1)


def test_spectrograms_span_waveform_and_suppress_aliasing():
    time_s = np.arange(160_000) / 32_000
    delayed_power, in_band_power, aliased_power = (
        np.exp(compute_spectrograms(waveform, rate_hz=32_000)[0]).sum(axis=1)
        for waveform in np.sin(2 * np.pi * np.outer([200, 200, 1800], time_s))
        * [time_s > 3.75, time_s >= 0, time_s >= 0]
    )
    assert np.argmax(delayed_power > in_band_power / 2) == pytest.approx(72, abs=1.5)
    assert aliased_power.max() < 1e-4 * in_band_power.min()


def test_line_statistics_match_scipy():
    spectrograms = np.random.default_rng(0).normal(size=(3, 96, 64)).cumsum(axis=1)
    outputs = jax.jit(bass.hum)(spectrograms)
    assert {name: len(values) for name, values in outputs.items()} == bass.OUTPUT_WIDTHS
    level, weights = spectrograms.mean(axis=1), signal.windows.hann(9)
    local_mean = ndimage.convolve1d(level, weights / weights.sum(), mode="nearest")
    np.testing.assert_allclose(outputs["lines"][192:], (level - local_mean).ravel(), atol=1e-4)
    np.testing.assert_allclose(
        np.exp(outputs["wavering"][:192]), spectrograms.var(1).ravel() + 1e-3, 1e-4
    )
    # A random walk's increments over 2 and 8 frames have variances of 2 and 8.
    np.testing.assert_allclose(np.exp(outputs["wavering"]).reshape(3, -1)[1:].mean(1), [2, 8], 0.1)
