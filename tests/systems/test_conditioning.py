"""Each conditioning step matches an independent reference, and its NumPy and JAX forms agree."""

import functools
import itertools

import jax
import numpy as np
import pytest
import scipy.signal
import scipy.stats
import soxr
from hypothesis import given, strategies as st

from asc_jax.backbones import segments
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import read_blocks
from asc_jax.data.corpus import Clip
from asc_jax.features.level import levelled
from asc_jax.systems.conditioning import (
    Conditioning,
    condition_waveform,
    fit_conditioning,
    read_input,
    remove_silence,
)


def make_noise(sample_count, *, channel_count=1, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, (sample_count, channel_count)).astype("f")


def run_conditioning(waveform, conditioning, rate_hz):
    reader = functools.partial(read_blocks, Samples(waveform, rate_hz))
    return np.concatenate(list(read_input(reader, conditioning, rate_hz)))


@given(
    runs=st.lists(st.tuples(st.booleans(), st.integers(1, 25)), min_size=1, max_size=8),
    block_size=st.integers(1, 40),
)
def test_remove_silence_removes_only_zero_runs_of_half_a_second(runs, block_size):
    is_zero = np.concatenate([np.full(length, flag) for flag, length in runs])
    waveform = make_noise(len(is_zero), channel_count=2) * ~is_zero[:, None]
    waveform[::3, 0] = 0
    parts = [list(run) for _, run in itertools.groupby(waveform, lambda sample: sample.any())]
    expected = [part for part in parts if np.any(part) or len(part) < 10] or parts
    blocks = np.split(waveform, range(block_size, len(waveform), block_size))
    actual = np.concatenate(list(remove_silence(blocks, rate_hz=20)))
    np.testing.assert_array_equal(actual, np.concatenate(expected))


@pytest.mark.parametrize(
    "conditioning",
    [Conditioning(0.7, 0, False), Conditioning(0.7, 3000, True), Conditioning(10, 0, True)],
)
def test_condition_waveform_matches_read_input(conditioning):
    rate_hz, sample_count = 8000, 40_001
    apply_conditioning = jax.jit(
        lambda waveform: condition_waveform(waveform, conditioning, rate_hz)
    )
    envelope = np.geomspace(0.01, 3, sample_count, dtype="f")[:, None]
    zero_ranges = [(0, 0), (0, 4000), (9000, 12_999), (9000, 30_000), (7, None), (0, None)]
    for start, end in zero_ranges:
        waveform = envelope * make_noise(sample_count, channel_count=2) + np.float32(0.002)
        waveform[start:end] = 0
        expected = run_conditioning(waveform, conditioning, rate_hz)
        actual, valid_count = apply_conditioning(waveform)
        assert valid_count == len(expected)
        np.testing.assert_allclose(actual[:valid_count], expected, atol=2e-5)
        assert not actual[valid_count:].any()


@pytest.mark.parametrize(("input_rate_hz", "gain"), [(8000, 1), (44_100, 1), (48_000, 6)])
def test_short_silence_has_equal_level_after_either_resampler(input_rate_hz, gain):
    conditioning, waveform = Conditioning(1, 0, False), gain * make_noise(input_rate_hz // 2)
    waveform[input_rate_hz // 10 : 4 * input_rate_hz // 10] = 0
    reader = functools.partial(read_blocks, Samples(waveform, input_rate_hz))
    streamed_waveform = np.concatenate(list(read_input(reader, conditioning, 32_000)))
    pure_waveform, _ = jax.jit(condition_waveform, static_argnums=(1, 2, 3))(
        waveform, conditioning, 32_000, input_rate_hz
    )
    expected = soxr.resample(waveform, input_rate_hz, 32_000)
    np.testing.assert_allclose(streamed_waveform, expected, atol=1e-6)
    # The filter rings for up to 14 ms at each end of the silence.
    assert not streamed_waveform[3200 + 448 : 12_800 - 448].any()
    np.testing.assert_allclose(levelled(pure_waveform), levelled(streamed_waveform), atol=1e-5)


def test_low_pass_filter_has_zero_delay_and_attenuates_the_stopband():
    time_s = np.arange(100_000)[:, None] / 44_100
    passband_tone, stopband_tone = (
        np.sin(2 * np.pi * frequency_hz * time_s) / 2 for frequency_hz in (3400, 3800)
    )
    actual = run_conditioning(
        np.float32(passband_tone + stopband_tone), Conditioning(10, 4000, False), 44_100
    )
    np.testing.assert_allclose(actual[1000:-1000], passband_tone[1000:-1000], atol=2e-5)


@pytest.mark.parametrize("gain", [0.01, 1, 6])
def test_normalisation_gain_is_constant_for_one_segment(gain):
    waveform = make_noise(8000) * np.linspace(0, 1, 8000, dtype="f")[:, None] + np.float32(0.01)
    actual = run_conditioning(np.float32(gain) * waveform, Conditioning(1, 0, True), 8000)
    np.testing.assert_allclose(actual, 0.05 * scipy.stats.zscore(waveform), atol=1e-6)


def test_normalisation_gain_is_continuous_across_segments():
    tone = np.sin(2 * np.pi * np.arange(80_000)[:, None] / 80)
    waveform = np.float32(tone * np.geomspace(0.001, 0.5, len(tone))[:, None])
    actual = run_conditioning(waveform, Conditioning(1, 0, True), 8000)
    np.testing.assert_allclose(actual.reshape(10, -1).std(axis=1), 0.05, rtol=0.15)
    assert np.abs(np.diff(actual[:, 0], 2)).max() < 1.5 * np.abs(actual).max() * (np.pi / 40) ** 2


def test_normalisation_gain_is_equal_for_stereo_and_mono_mix():
    waveform, conditioning = make_noise(8000, channel_count=2), Conditioning(1, 0, True)
    expected = run_conditioning(waveform.mean(axis=1), conditioning, 8000)[:, 0]
    np.testing.assert_allclose(
        run_conditioning(waveform, conditioning, 8000).mean(1), expected, atol=1e-6
    )


@pytest.mark.parametrize("sample_count", [1, 999, 2000, 2002, 2003, 6500, 7000])
def test_pure_mean_ignores_samples_beyond_sample_count(sample_count):
    def pool_segment(segment):
        return (segment**2 * np.linspace(0, 1, 2000, dtype="f")[:, None]).sum(axis=0)

    waveform = make_noise(7000)
    expected = segments.mean(pool_segment, [waveform[:sample_count]], 2000)
    actual = segments.pure_mean(
        pool_segment, jax.numpy.array(waveform), 2000, jax.numpy.int32(sample_count)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def fit_waveforms(waveforms, stored_rate_hz=32_000):
    clips = [
        Clip(str(index), Samples(waveform, stored_rate_hz), "ab"[index % 2], rate_hz=stored_rate_hz)
        for index, waveform in enumerate(waveforms)
    ]
    return fit_conditioning(clips, rate_hz=32_000, max_segment_s=5, normalise_level=True)


@pytest.mark.parametrize(
    ("durations_s", "padding_s", "expected_s"),
    [
        ([1] * 6, 0, 1),
        ([1] * 6, 9, 1),
        ([2.5] * 4 + [0.3, 9], 0, 2.5),
        ([6, 7, 8, 9, 10, 11], 0, 5),
        ([1.1, 2.2, 2.7, 3.3, 3.9, 9], 0, 2),
    ],
)
def test_fit_conditioning_selects_segment_length_from_durations(durations_s, padding_s, expected_s):
    waveforms = [make_noise(round(32_000 * duration_s)) for duration_s in durations_s]
    padded_waveforms = [
        np.pad(waveform, ((0, 32_000 * padding_s), (0, 0))) for waveform in waveforms
    ]
    assert fit_waveforms(padded_waveforms) == Conditioning(expected_s, 0, True)


def test_fit_conditioning_detects_bandwidth_before_upsampling():
    wideband_clips = [make_noise(32_000, seed=seed) for seed in range(8)]
    narrowband_clips = [soxr.resample(waveform, 32_000, 8000) for waveform in wideband_clips]
    upsampled_clips = [
        np.round(soxr.resample(waveform, 8000, 32_000) * 2**15) / 2**15
        for waveform in narrowband_clips
    ]
    assert fit_waveforms(narrowband_clips, 8000).bandwidth_hz == 4000
    assert fit_waveforms(upsampled_clips).bandwidth_hz == 4000
    assert fit_waveforms([*upsampled_clips[:7], wideband_clips[7]]).bandwidth_hz == 4000
    mixed_bandwidth_clips = [
        (wideband_clips if index % 2 else upsampled_clips)[index] for index in range(8)
    ]
    assert fit_waveforms(mixed_bandwidth_clips).bandwidth_hz == 0


@pytest.mark.parametrize("gain", [1, 0.01])
def test_fit_conditioning_keeps_full_bandwidth_for_low_frequency_noise(gain):
    waveforms = [
        scipy.signal.lfilter([gain / 50], [1, -0.98], make_noise(32_000, seed=seed), axis=0)
        for seed in range(4)
    ]
    assert fit_waveforms(waveforms).bandwidth_hz == 0


def test_gradient_matches_finite_difference_under_vmap():
    conditioning, weights = Conditioning(0.5, 3000, True), make_noise(12_000, seed=1)
    waveforms = np.stack([make_noise(12_000)] * 2)
    waveforms[1, 2000:7000] = 0

    def compute_projection(waveform):
        return (condition_waveform(waveform, conditioning, 8000)[0] * weights).sum()

    gradients = np.asarray(jax.jit(jax.vmap(jax.grad(compute_projection)))(waveforms))
    assert not gradients[1, 2000:7000].any()
    for waveform, gradient in zip(waveforms, gradients, strict=True):
        perturbation = 0.01 * gradient / np.linalg.norm(gradient)
        difference = run_conditioning(waveform + perturbation, conditioning, 8000)
        difference -= run_conditioning(waveform - perturbation, conditioning, 8000)
        expected = (difference * weights[: len(difference)]).sum()
        assert 0.02 * np.linalg.norm(gradient) == pytest.approx(expected, rel=0.01)
