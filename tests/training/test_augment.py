"""The log mel augmentations, against their defining properties."""

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.features import level, microphones, spectral
from asc_jax.training import augment

KEY = jax.random.key(0)
BATCH = np.random.default_rng(0).normal(size=(200, 12, 9)).astype(np.float32)


def test_crop_stays_within_each_clip_and_reaches_both_ends():
    frames = np.arange(30.0)[:, None]
    starts, lengths = np.tile([0, 4, 11], 100), np.tile([4, 7, 19], 100)
    crops = np.array(augment.crop(KEY, frames, starts, lengths, size=4))[..., 0]
    np.testing.assert_array_equal(np.diff(crops), 1)
    offsets = [set(crops[clip_index::3, 0]) for clip_index in range(3)]
    assert offsets == [{0}, {4, 5, 6, 7}, set(range(11, 27))]


def test_mixup_uses_the_same_weights_for_examples_and_targets():
    mixed_batch, targets = augment.mixup(KEY, BATCH, np.eye(200), alpha=1)
    np.testing.assert_allclose(mixed_batch, np.einsum("ij,jtb->itb", targets, BATCH), atol=1e-5)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    # Beta(1, 1) is uniform, so the larger weight is uniform from 0.5 to 1.
    assert np.diag(targets).min() >= 0.5 and np.diag(targets).mean() == pytest.approx(0.75, 0.05)


@given(st.sampled_from([1, 2]), st.sampled_from([0, 3, 40]))
def test_mask_sets_one_contiguous_range_to_the_mean(axis, max_width):
    masked_batch = np.array(augment.mask(KEY, BATCH, axis=axis, widest=max_width))
    is_changed = masked_batch != BATCH
    masks = is_changed.all(axis=3 - axis)
    np.testing.assert_array_equal(masks, is_changed.any(axis=3 - axis))
    assert set(masks.sum(axis=1)) == set(range(min(max_width, BATCH.shape[axis]) + 1))
    assert (np.diff(masks, axis=1, prepend=False, append=False).sum(axis=1) <= 2).all()
    means = np.broadcast_to(BATCH.mean((1, 2), keepdims=True), BATCH.shape)
    np.testing.assert_allclose(masked_batch[is_changed], means[is_changed], atol=1e-6)


def test_freq_mixstyle_interpolates_only_the_band_statistics():
    mixed_batch = np.array(augment.freq_mixstyle(KEY, BATCH, share=0.5, alpha=1))
    assert (mixed_batch != BATCH).any((1, 2)).mean() == pytest.approx(0.5, abs=0.1)
    batches = BATCH, mixed_batch
    z_scores = [(batch - batch.mean(1)[:, None]) / batch.std(1)[:, None] for batch in batches]
    np.testing.assert_allclose(*z_scores, atol=1e-4)
    statistics, mixed_statistics = (np.hstack([batch.mean(1), batch.std(1)]) for batch in batches)
    directions = np.roll(statistics, 1, axis=0) - statistics
    weights = ((mixed_statistics - statistics) * directions).sum(1) / (directions**2).sum(1)
    expected = statistics + weights[:, None] * directions
    np.testing.assert_allclose(mixed_statistics, expected, atol=1e-4)
    assert weights.min() > -1e-4 and weights.max() < 1


def test_microphone_curves_match_convolution_of_the_waveform():
    waveform = np.random.default_rng(1).normal(0, 0.1, 160_000).astype(np.float32)
    (response,) = augment.microphone_curves(np.random.default_rng(3), 1, rate_hz=16_000, bands=40)
    microphone = microphones.generate(np.random.default_rng(3))
    impulse_response = microphones.impulse_response(microphone, rate_hz=16_000)
    input_spectrum, output_spectrum = (
        spectral.log_mel(signal, rate_hz=16_000, window_ms=96)[:900].mean(0)
        for signal in (waveform, np.convolve(waveform, impulse_response))
    )
    assert np.ptp(response) > 2
    np.testing.assert_allclose(output_spectrum - input_spectrum, response, atol=0.35)


def test_through_microphones_adds_one_response_to_a_fraction_of_the_examples():
    responses = np.arange(1.0, 28).reshape(3, 9)
    offsets = np.round(augment.through_microphones(KEY, BATCH, responses, share=0.7) - BATCH)
    assert not np.ptp(offsets, axis=1).any()
    assert {tuple(row) for row in offsets[:, 0].tolist()} == {(0,) * 9, *map(tuple, responses)}
    assert offsets[:, 0, 0].astype(bool).mean() == pytest.approx(0.7, abs=0.1)


@given(st.floats(0.01, 30))
def test_levelled_frames_is_gain_invariant_despite_digital_silence(gain):
    waveform = np.random.default_rng(0).normal(0, 0.01, 8000) * (np.arange(8000) < 5000)
    frames, scaled_frames = (
        level.levelled_frames(np.array(spectral.log_mel(signal.astype("f"), rate_hz=8000)))
        for signal in (waveform, gain * waveform)
    )
    np.testing.assert_allclose(frames, scaled_frames, atol=0.03)
    assert frames.mean() == pytest.approx(0, abs=1e-4)
