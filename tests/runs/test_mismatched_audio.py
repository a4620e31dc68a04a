"""Every built-in system is invariant to gain, digital silence and excess bandwidth."""

import functools
import runpy

import jax
import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr

from asc_jax import UserError, experiment, load_model, settings
from asc_jax.backbones import segments, yamnet
from asc_jax.experiment import protocol, reproduce
from asc_jax.experiment.train import build_validated_system
from asc_jax.storage.models import read_model
from asc_jax.systems import register_system
from tests.data import layouts
from tests.runs.harness import (
    ROOT,
    read_predictions,
    run_command,
    skip_reporting,
    train_system,
    write_dataset,
)

EXAMPLE_GLOBALS = runpy.run_path(str(ROOT / "examples/own_system.py"))
RATE_HZ, TRAINING_RATE_HZ = 32_000, 8000
OVERRIDES = {
    "baseline": {},
    "sys1": {},
    "layerwise": {},
    "mobile": {},
    "scenes": {"scenes__views": 0},
    "soundnet_end_to_end": {
        "backbone__weights": "random",
        "end_to_end__fine_tune": False,
        "train__epochs": 2,
    },
}


def make_scene(class_index, seed, duration_s=0.5, rate_hz=RATE_HZ):
    """Returns a tone in white noise. The classes overlap, so probabilities do not saturate."""
    rng = np.random.default_rng([class_index, seed])
    time_s = np.arange(round(duration_s * rate_hz)) / rate_hz
    frequency_hz = 500 * 2 ** (class_index + rng.uniform(0, 1.2))
    tone = np.sin(2 * np.pi * frequency_hz * time_s)
    return np.float32(0.02 * (tone + rng.normal(size=len(time_s))))


def write_scene_dataset(directory, make_waveform, rate_hz):
    """Writes two classes in two folds, from `make_waveform(class_index, seed, fold)`."""
    rows = [("filename", "label", "fold")]
    for index in range(32):
        class_index, fold = index % 2, 1 + index // 16
        waveform = make_waveform(class_index, index, fold)
        soundfile.write(directory / f"{index}.wav", waveform, rate_hz)
        rows.append((f"{index}.wav", "ab"[class_index], fold))
    return layouts.write_rows(directory / "clips.csv", rows, ",")


@pytest.fixture(scope="module")
def narrowband_table(tmp_path_factory):
    def make_waveform(class_index, seed, fold):
        return soxr.resample(make_scene(class_index, seed), RATE_HZ, TRAINING_RATE_HZ)

    return write_scene_dataset(
        tmp_path_factory.mktemp("narrowband"), make_waveform, TRAINING_RATE_HZ
    )


@pytest.fixture(scope="module")
def get_trained_model(narrowband_table, tmp_path_factory):
    @functools.cache
    def train_model(config_name):
        workdir = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "asc_jax.backbones.yamnet.read_yamnet", lambda _: yamnet.generate_random_weights()
            )
            train_system(
                config_name, narrowband_table, workdir, data__folds=1, **OVERRIDES[config_name]
            )
        return load_model(workdir)

    return train_model


@pytest.fixture(params=OVERRIDES)
def model(request, get_trained_model):
    return get_trained_model(request.param)


def make_test_waveforms(rate_hz=RATE_HZ):
    return [make_scene(seed % 2, seed, rate_hz=rate_hz) for seed in range(100, 108)]


def predict_probabilities(model, waveforms, rate_hz=RATE_HZ):
    return model.predict(list(waveforms), rate_hz=rate_hz).probabilities


def test_prediction_ignores_frequencies_above_the_training_bandwidth(model):
    narrowband_waveforms = [
        soxr.resample(signal, RATE_HZ, TRAINING_RATE_HZ) for signal in make_test_waveforms()
    ]
    expected = model.predict(narrowband_waveforms, rate_hz=TRAINING_RATE_HZ)
    actual = model.predict(make_test_waveforms(), rate_hz=RATE_HZ)
    assert actual.labels == expected.labels
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=0.02)
    np.testing.assert_equal(actual.familiar, expected.familiar)


def test_prediction_ignores_digital_silence(model):
    zeros = np.zeros(RATE_HZ // 2, np.float32)
    padded_waveforms = [
        np.r_[zeros, signal[:5000], zeros, signal[5000:], zeros, zeros]
        for signal in make_test_waveforms()
    ]
    np.testing.assert_allclose(
        predict_probabilities(model, padded_waveforms),
        predict_probabilities(model, make_test_waveforms()),
        atol=1e-4,
    )


@pytest.mark.parametrize("gain_db", [15, -10])
def test_prediction_is_gain_invariant(model, gain_db):
    scaled_waveforms = [
        signal * np.float32(10 ** (gain_db / 20)) for signal in make_test_waveforms()
    ]
    prediction = model.predict(scaled_waveforms, rate_hz=RATE_HZ)
    np.testing.assert_allclose(
        prediction.probabilities, predict_probabilities(model, make_test_waveforms()), atol=2e-3
    )
    assert prediction.warnings == []


def make_windows_with_silence(rate_hz):
    """Returns `[6, samples]` windows of 1.5 s, each with a different range of zeros."""
    windows = np.reshape(make_test_waveforms(rate_hz)[:3] * 6, (6, -1))
    zero_ranges_s = [(0, 0), (0, 0.6), (0.2, 1.3), (0.3, 0.7), (0.01, 1.5), (0, 1.5)]
    for window, (start_s, end_s) in zip(windows, zero_ranges_s, strict=True):
        window[round(start_s * rate_hz) : round(end_s * rate_hz)] = 0
    return windows


def test_predict_stream_and_apply_agree_for_any_silence_position(model):
    rate_hz, jitted_apply = model.rate_hz, jax.jit(model.apply)
    windows = make_windows_with_silence(rate_hz)
    expected = predict_probabilities(model, windows, rate_hz)
    np.testing.assert_allclose([jitted_apply(window) for window in windows], expected, atol=1e-3)
    stream = model.stream(np.array_split(windows.ravel(), 50), rate_hz=rate_hz, window_s=1.5)
    np.testing.assert_allclose([window.probabilities for window in stream], expected, atol=1e-3)


@pytest.mark.parametrize("model", ["sys1", "mobile", "baseline"], indirect=True)
def test_onnx_export_includes_input_conditioning(model, tmp_path):
    model.export(tmp_path / "model.onnx", window_s=1.5)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    windows = make_windows_with_silence(model.rate_hz)
    probabilities, *decisions = zip(
        *(session.run(None, {"wave": window}) for window in windows), strict=True
    )
    expected = model.predict(list(windows), rate_hz=model.rate_hz)
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_equal(np.array(*decisions) if decisions else None, expected.familiar)


def test_short_clips_are_in_distribution_or_have_no_decision(tmp_path, capsys):
    def make_waveform(class_index, seed, fold):
        return make_scene(class_index, seed, duration_s=6)

    clip_table, run = write_scene_dataset(tmp_path, make_waveform, RATE_HZ), tmp_path / "run"
    train_system("mobile", clip_table, run, data__folds=1)
    model = load_model(run)
    for duration_s in (1, 1.5, 2, 4, 6, 15):
        in_distribution_clips = [make_scene(seed % 2, seed, duration_s) for seed in range(100, 130)]
        ood_clip = in_distribution_clips[0] * (
            1.01 + np.sign(np.sin(np.arange(len(in_distribution_clips[0])) / 1500))
        )
        is_in_distribution = model.predict(
            [*in_distribution_clips, ood_clip], rate_hz=RATE_HZ
        ).familiar
        assert is_in_distribution[:-1].mean() >= 0.9 and not is_in_distribution[-1]
    assert model.predict(ood_clip[: RATE_HZ // 2], rate_hz=RATE_HZ).familiar is None
    assert model.export(tmp_path / "model.onnx", window_s=0.5).output_names == ["probabilities"]
    flags = ["--model", run, tmp_path / "0.wav", "--window_s=0.5", "--unknown=other"]
    assert run_command("predict", *flags) == 1
    assert "--unknown requires --window_s of at least 0.95" in capsys.readouterr().err


def test_three_clips_per_class_disable_ood_detection(tmp_path, capsys):
    clip_table = write_dataset(tmp_path, clips_per_class=5)  # Fold 2 has 3 clips per class.
    train_system("mobile", clip_table, tmp_path / "run", data__folds=2)
    clip_path = tmp_path / "audio/0-0.wav"
    assert load_model(tmp_path / "run").predict(clip_path).familiar is None
    assert run_command("predict", "--model", tmp_path / "run", clip_path) == 0
    assert "too few training clips" in capsys.readouterr().err


def test_custom_system_enables_conditioning_with_max_segment_s(narrowband_table, tmp_path):
    class ConditionedSystem(EXAMPLE_GLOBALS["BandRegression"]):
        max_segment_s = 1.0

        def extract(self, blocks):
            return {"bands": segments.mean(self.extract_segment, blocks, self.segment_samples)}

        def pure_extract(self, waveform, sample_count=None):
            segment_samples = self.segment_samples
            return {
                "bands": segments.pure_mean(
                    EXAMPLE_GLOBALS["compute_band_statistics"],
                    waveform,
                    segment_samples,
                    sample_count,
                )
            }

    register_system("conditioned", ConditionedSystem)
    config = EXAMPLE_GLOBALS["get_config"]()
    config.update({"system": "conditioned", "epochs": 4, "data": {"source": str(narrowband_table)}})
    experiment.check_system(config)
    with skip_reporting():
        experiment.run(config, tmp_path)
    model, test_waveforms = load_model(tmp_path), make_test_waveforms()
    perturbed_waveforms = [5 * np.pad(signal, (0, RATE_HZ)) for signal in test_waveforms]
    np.testing.assert_allclose(
        predict_probabilities(model, perturbed_waveforms),
        predict_probabilities(model, test_waveforms),
        atol=1e-3,
    )


def test_conditioning_depends_only_on_the_training_set_of_the_fold(tmp_path):
    def make_waveform(class_index, seed, fold):
        return make_scene(class_index, seed, duration_s=0.5 * fold)

    clip_table, run = write_scene_dataset(tmp_path, make_waveform, RATE_HZ), tmp_path / "run"
    train_system("baseline", clip_table, run)
    saved_folds = read_model(run).folds
    assert [saved_folds[number].conditioning["segment_s"] for number in (1, 2)] == [1, 0.5]
    fade_in_clip = make_scene(0, 0, 2) * np.linspace(0, 1, 2 * RATE_HZ, dtype="f")
    fold_probabilities = [
        predict_probabilities(load_model(run, fold=number), [fade_in_clip]) for number in (1, 2)
    ]
    np.testing.assert_allclose(
        predict_probabilities(load_model(run), [fade_in_clip]),
        np.mean(fold_probabilities, 0),
        atol=1e-6,
    )
    names, _, expected = read_predictions(run)
    for number, rows in ((1, slice(16)), (2, slice(16, None))):
        actual = load_model(run, fold=number).predict([tmp_path / name for name in names[rows]])
        np.testing.assert_allclose(actual.probabilities, expected[rows], atol=1e-3)


def build_system(config_name, **overrides):
    string_overrides = {key.replace("__", "."): str(value) for key, value in overrides.items()}
    return build_validated_system(
        settings.apply_overrides(settings.load_config(config_name), string_overrides)
    )


def test_paper_protocol_and_reproduce_disable_conditioning():
    assert protocol.is_conditioned(build_system("sys3"))
    assert not protocol.is_conditioned(build_system("sys3", protocol__tune_on="test"))
    for paper in reproduce.PAPERS.values():
        for _, config in reproduce._generate_configs(paper, {}):
            assert config.keep_level is True and config.condition_input is False
    with pytest.raises(UserError, match="keep_level=False requires input conditioning"):
        build_system("sys3", protocol__tune_on="test", keep_level=False)


@pytest.mark.parametrize("override", [{"keep_level": True}, {"condition_input": False}])
def test_overrides_preserve_the_absolute_level(tmp_path, override):
    def make_waveform(class_index, seed, fold):
        return make_scene(0, seed) * 10**class_index

    clip_table = write_scene_dataset(tmp_path, make_waveform, RATE_HZ)
    results = train_system("baseline", clip_table, tmp_path / "run", data__folds=1, **override)
    assert results["accuracy"] == 1
