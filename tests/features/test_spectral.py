from concurrent.futures import ThreadPoolExecutor

import jax
import kaldi_native_fbank as knf
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.data.audio import read_blocks
from asc_jax.features import spectral
from asc_jax.features.context import gather_context, splice
from asc_jax.schema import FrontEnd
from asc_jax.systems import log_mel

FRONT_END = FrontEnd(44100, 25.0, 10.0, 40, 0.0)


def compute_kaldi_features(waveform, rate_hz, *, is_mfcc=False):
    options = knf.MfccOptions() if is_mfcc else knf.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = rate_hz, 0
    options.mel_opts.num_bins, options.use_energy = 40, False
    if is_mfcc:
        options.num_ceps = 20
    extractor = (knf.OnlineMfcc if is_mfcc else knf.OnlineFbank)(options)
    extractor.accept_waveform(rate_hz, (32768 * waveform).tolist())
    extractor.input_finished()
    return np.array([extractor.get_frame(i) for i in range(extractor.num_frames_ready)])


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


@pytest.mark.parametrize("rate_hz", [8000, 16000, 44100, 48000])
def test_log_mel_and_mfcc_match_kaldi_on_noise(rate_hz):
    waveform = make_noise(rate_hz // 3) + 0.05
    actual = spectral.log_mel(waveform, rate_hz=rate_hz)
    np.testing.assert_allclose(actual, compute_kaldi_features(waveform, rate_hz), atol=1e-3)
    np.testing.assert_allclose(
        spectral.mfcc(actual), compute_kaldi_features(waveform, rate_hz, is_mfcc=True), atol=5e-3
    )


@pytest.mark.parametrize(
    "name",
    [
        "esc10/001 - Dog bark/1-100032-A.ogg",
        "esc10/002 - Rain/1-17367-A.ogg",
        "dcase-samples/tram-paris-280-8508-a.wav",
        "dcase-samples/park-paris-100-2825-9-s6.wav",
    ],
)
def test_log_mel_and_mfcc_match_kaldi_on_real_clips(real_data, name):
    # Kaldi reads 16-bit files. Without quantisation, the bands above an Ogg file's cut-off are at
    # -110 dB, where both implementations compute only float32 rounding errors.
    samples = np.concatenate(list(read_blocks(real_data / name, rate_hz=44100)))
    samples = np.round(32768 * samples) / 32768
    actual = log_mel.extract_log_mel(FRONT_END, [samples])["log_mel"][-1]
    waveform = samples.mean(axis=1)
    np.testing.assert_allclose(actual, compute_kaldi_features(waveform, 44100), atol=1e-2)
    np.testing.assert_allclose(
        spectral.mfcc(actual), compute_kaldi_features(waveform, 44100, is_mfcc=True), atol=3e-2
    )


def test_add_mean_equals_log_mel_of_mean_waveform():
    waveform = make_noise(2, 5000)
    expected = [spectral.log_mel(signal) for signal in (*waveform, waveform.mean(axis=0))]
    np.testing.assert_allclose(spectral.log_mel(waveform, add_mean=True), expected, atol=1e-3)


def test_noise_floor_equals_mean_dither_energy():
    dither = make_noise(441_000) * 30 / 32768
    expected = np.log(np.exp(compute_kaldi_features(dither, 44100)).mean(axis=0))
    noise_floor = spectral.log_mel(np.zeros(1102), noise_floor_lsb=3)[0]
    np.testing.assert_allclose(noise_floor, expected, atol=0.1)


def test_log_mel_gradient_with_respect_to_gain():
    gradient = jax.grad(lambda gain: spectral.log_mel(gain * make_noise(3000)).mean())(0.5)
    assert gradient == pytest.approx(2 / 0.5, rel=1e-4)


@given(st.integers(1, 140_000), st.integers(500, 70_000), st.sampled_from([1, 2, 5]))
def test_streaming_matches_kaldi_for_any_block_size(length, block_size, channel_count):
    samples = make_noise(length, channel_count, seed=length)
    blocks = (samples[start : start + block_size] for start in range(0, length, block_size))
    energies = log_mel.extract_log_mel(FRONT_END, blocks)["log_mel"]
    assert len(energies) == (3 if channel_count == 2 else 1)
    repeated_waveform = np.resize(samples.mean(axis=1), max(length, 1102))
    expected = compute_kaldi_features(repeated_waveform, 44100)
    # Repeating a very short clip leaves bands that contain only rounding errors.
    is_above_noise = expected > max(expected.max() - 18, 0)
    np.testing.assert_allclose(energies[-1][is_above_noise], expected[is_above_noise], atol=2e-2)


def test_concurrent_extraction_is_deterministic():
    blocks = [make_noise(22050, 2)]
    expected = log_mel.extract_log_mel(FRONT_END, blocks)["log_mel"]
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(lambda _: log_mel.extract_log_mel(FRONT_END, blocks), range(1500)):
            assert np.array_equal(actual["log_mel"], expected)


def test_identical_stereo_channels_equal_mono():
    waveform = make_noise(50_000, 1)
    stereo_waveform = np.repeat(waveform, 2, axis=1)
    stereo_energies = log_mel.extract_log_mel(FRONT_END, [stereo_waveform])["log_mel"]
    np.testing.assert_allclose(
        stereo_energies, log_mel.extract_log_mel(FRONT_END, [waveform])["log_mel"], atol=1e-4
    )


def test_add_deltas_differentiates_parabola():
    times = np.arange(20.0)[:, None]
    values, deltas, delta_deltas = np.asarray(spectral.add_deltas(times**2)).T
    np.testing.assert_allclose(values, times[:, 0] ** 2)
    np.testing.assert_allclose(deltas[2:-2], 2 * times[2:-2, 0], rtol=1e-5)
    np.testing.assert_allclose(delta_deltas[4:-4], 2, rtol=1e-4)
    assert deltas[0] == pytest.approx((1 * 1 + 2 * 4) / 10)


def test_context_repeats_edge_frames_within_clip():
    frames = np.arange(6.0)[:, None]
    assert splice(frames[:3], context=1).tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 2]]
    centre_indices, min_indices, max_indices = np.array([[2, 3], [0, 3], [2, 5]])
    spliced_frames = gather_context(frames, centre_indices, min_indices, max_indices, context=2)
    assert spliced_frames.tolist() == [[0, 1, 2, 2, 2], [3, 3, 3, 4, 5]]
    assert splice(np.zeros((7, 10))).shape == (7, 450)
