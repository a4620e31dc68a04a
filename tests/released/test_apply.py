"""`Model.apply`, on the released model of each system."""

import jax
import numpy as np
import pytest
import soxr

from asc_jax import UserError, load_model
from tests.released import make_archive
from tests.released.archives import PREDICTIONS
from tests.runs.harness import run_command


def get_pure_run_names(version):
    return [name for name in PREDICTIONS[version] if name != "own_backbone"]


@pytest.fixture
def format_1_directory(get_release_directory):
    return get_release_directory(1)


def make_waveforms(model, duration_s, channel_count):
    clips = [
        make_archive.generate_waveform(pitch, pitch, duration_s, channel_count) for pitch in (0, 2)
    ]
    clips[1][: len(clips[1]) // 3] = 0
    return np.stack(
        [soxr.resample(clip, make_archive.RATE_HZ, model.rate_hz) for clip in clips]
    ).astype("f4")


@pytest.mark.parametrize("run_name", get_pure_run_names(1))
def test_apply_matches_predict_and_its_finite_difference_gradient(format_1_directory, run_name):
    model = load_model(format_1_directory / run_name)
    clips = make_waveforms(model, 0.931, 2)
    # Noise fills the empty bands, where the logarithm is too nonlinear for finite differences.
    clips[0] += np.random.default_rng(0).normal(0, 0.01, clips[0].shape)

    def compute_log_odds(waveform):
        probabilities = model.apply(waveform)
        return jax.numpy.log(probabilities.min() / probabilities.max()), probabilities

    gradients, actual = jax.jit(jax.vmap(jax.grad(compute_log_odds, has_aux=True)))(clips)
    expected = model.predict(list(clips), rate_hz=model.rate_hz).probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.isfinite(gradients).all()
    gradient = np.asarray(gradients[0], float)
    step = 1e-3 * gradient / np.linalg.norm(gradient)
    forward_probabilities, backward_probabilities = model.predict(
        [clips[0] + step, clips[0] - step], rate_hz=model.rate_hz
    )[1]
    finite_difference = np.log(
        forward_probabilities.min()
        / forward_probabilities.max()
        * backward_probabilities.max()
        / backward_probabilities.min()
    )
    assert finite_difference > 0
    assert finite_difference == pytest.approx(2e-3 * np.linalg.norm(gradient), rel=0.1)


@pytest.mark.parametrize("run_name", get_pure_run_names(2))
def test_apply_equals_predict_on_a_quiet_wideband_clip_with_silence(
    get_release_directory, run_name
):
    model = load_model(get_release_directory(2) / run_name)
    waveform = 0.1 * make_archive.generate_waveform(0.5, 0, 1.3, rate_hz=model.rate_hz).astype("f4")
    waveform[: round(0.6 * model.rate_hz)] = 0
    expected = model.predict(waveform, rate_hz=model.rate_hz).probabilities[0]
    np.testing.assert_allclose(jax.jit(model.apply)(waveform), expected, atol=1e-3)


@pytest.mark.parametrize("run_name", ["sys1", "single", "nystroem"])
def test_apply_equals_predict_on_a_mono_clip_shorter_than_a_frame(format_1_directory, run_name):
    model = load_model(format_1_directory / run_name)
    waveform = make_waveforms(model, 0.01, 1)[0, :, 0]
    expected = model.predict(waveform, rate_hz=model.rate_hz).probabilities[0]
    np.testing.assert_allclose(model.apply(waveform), expected, atol=1e-3)


def test_apply_rejects_impure_backbone_mixed_rates_and_invalid_input(format_1_directory, tmp_path):
    waveform = np.zeros(9000, "f4")
    with pytest.raises(UserError, match="'random_projection' has only pool"):
        load_model(format_1_directory / "own_backbone").apply(waveform)
    exit_status = run_command(
        "fuse", format_1_directory / "sys1", format_1_directory / "whisper", "--workdir", tmp_path
    )
    assert exit_status == 0
    with pytest.raises(UserError, match="sys1 at 44100 Hz, whisper at 16000 Hz"):
        load_model(tmp_path).apply(waveform)
    model = load_model(tmp_path)
    clip = make_archive.generate_waveform(0.5, 0, 0.6, rate_hz=16_000).astype("f4")
    expected = model.predict(clip, rate_hz=16_000).probabilities[0]
    np.testing.assert_allclose(model.apply(clip, rate_hz=16_000), expected, atol=1e-3)
    for invalid_waveform in (waveform.reshape(2, -1), waveform.astype("i2"), waveform[:0]):
        with pytest.raises(UserError, match="one clip as floats"):
            load_model(format_1_directory / "sys1").apply(invalid_waveform)
