"""Warnings about truncated, silent, quiet and ultrasonic recordings, in each command."""

import shutil

import numpy as np
import pytest
import soundfile
import soxr

from asc_jax import load_model
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.metering import Meter
from asc_jax.data.corpus import Clip
from asc_jax.inference.input_checks import InputMonitor, generate_bandwidth_warnings
from tests.data import layouts
from tests.data.recordings import (
    RATE_HZ,
    STEREO_WAVEFORM,
    encode_audio,
    mux_audio,
    mux_with_gaps,
    read_samples,
    write_truncated_files,
)
from tests.runs.harness import CLASSES, make_flags, parse_table, run_command

NOISE = np.random.default_rng(0).normal(0, 0.05, 44100)
ONE_LSB_NOISE = np.random.default_rng(0).integers(-1, 2, RATE_HZ).astype(np.int16)


def make_tone(frequency_hz, rate_hz):
    return 0.2 * np.sin(2 * np.pi * frequency_hz / rate_hz * np.arange(len(NOISE))) + NOISE / 3


@pytest.fixture(scope="module")
def defective_dataset(tmp_path_factory):
    """A dataset of class directories, and the expected warning for each file name."""
    directory = tmp_path_factory.mktemp("defective")
    expected_warnings = dict.fromkeys(write_truncated_files(directory / CLASSES[1]), "is truncated")
    soundfile.write(directory / CLASSES[1] / "cancel.wav", np.c_[NOISE, -NOISE], RATE_HZ, "FLOAT")
    soundfile.write(directory / CLASSES[1] / "one_lsb_noise.wav", ONE_LSB_NOISE, RATE_HZ)
    content_with_gap = mux_with_gaps(NOISE, "matroska", "aac", {1: 2})
    (directory / CLASSES[1] / "gap.mkv").write_bytes(content_with_gap)
    (directory / CLASSES[1] / "memo.rec").write_bytes(encode_audio())
    expected_warnings["memo.rec"] = "is skipped for an unsupported suffix"
    expected_warnings["gap.mkv"] = "has a gap with no audio from 1."
    return directory, expected_warnings | dict.fromkeys(
        ["cancel.wav", "one_lsb_noise.wav"], "is silent"
    )


@pytest.mark.parametrize(
    "command", ["inspect", "train", "evaluate", "predict", "timeline", "embed"]
)
def test_every_command_warns_about_each_defective_file(
    command, defective_dataset, get_trained_run, tmp_path, capsys, caplog
):
    directory = shutil.copytree(defective_dataset[0], tmp_path / "data")
    model_flag = f"--model={get_trained_run('sys4')}"
    if command in ("inspect", "train"):
        for class_index, label in enumerate((CLASSES[1], "other")):
            for letter in "abcdef":
                layouts.write_clip(
                    directory, f"{label}/{letter}{class_index}{letter}.wav", class_index
                )
    workdir_flag = f"--workdir={tmp_path / 'run'}"
    arguments_by_command = {
        "inspect": ["inspect", directory],
        "train": [*make_flags("baseline", directory, data__fold_count=2), workdir_flag],
        "evaluate": ["evaluate", model_flag, directory, workdir_flag],
        "predict": ["predict", model_flag, directory],
        "timeline": ["predict", model_flag, directory, "--window_s=1"],
        "embed": ["embed", model_flag, directory, f"--output={tmp_path / 'out.npz'}"],
    }
    capsys.readouterr()
    assert not run_command(*arguments_by_command[command])
    lines = ("".join(capsys.readouterr()) + caplog.text).splitlines()
    for filename, warning in defective_dataset[1].items():
        assert any(f"{filename}'" in line and warning in line for line in lines), filename


@pytest.mark.parametrize(
    ("samples", "has_signal"),
    [
        (ONE_LSB_NOISE, False),
        (np.int32(NOISE * 2**15), False),
        (np.full(RATE_HZ, 0.01), False),
        (np.c_[NOISE, -0.999 * NOISE], False),
        (np.c_[NOISE, -0.5 * NOISE], True),
        (np.c_[NOISE, 0 * NOISE], True),
        (NOISE / 1000, True),
        (np.r_[np.zeros(50_000), 0.01, np.zeros(9)], True),
    ],
)
def test_silence_detection_separates_signal_from_dither_dc_and_cancellation(samples, has_signal):
    meter = Meter()
    read_samples(Samples(samples, RATE_HZ), 44100, meter=meter)
    assert (meter.describe_silence() is None) == has_signal


def test_channel_selection_matches_mono_input(get_trained_run, tmp_path, capsys):
    model = load_model(get_trained_run("sys4"))
    stereo_waveform = np.c_[STEREO_WAVEFORM[:, 0], -STEREO_WAVEFORM[:, 0]]
    mono_prediction = model.predict(stereo_waveform[:, 1], rate_hz=RATE_HZ)
    channel_prediction = model.predict(stereo_waveform, rate_hz=RATE_HZ, channel=2)
    np.testing.assert_array_equal(channel_prediction.probabilities, mono_prediction.probabilities)
    assert channel_prediction.warnings == mono_prediction.warnings
    assert "--channel" in model.predict(stereo_waveform, rate_hz=RATE_HZ).warnings[0]
    timeline = model.timeline(stereo_waveform, rate_hz=RATE_HZ, window_s=2, channel=2)
    np.testing.assert_array_equal(timeline.probabilities, mono_prediction.probabilities)
    np.testing.assert_equal(
        model.embed(stereo_waveform, rate_hz=RATE_HZ, channel=2),
        model.embed(stereo_waveform[:, 1], rate_hz=RATE_HZ),
    )
    soundfile.write(tmp_path / "a.wav", stereo_waveform, RATE_HZ, "FLOAT")
    arguments = ["predict", "--model", get_trained_run("sys4"), tmp_path / "a.wav"]
    capsys.readouterr()
    assert not run_command(*arguments, "--channel=2")
    (row,) = parse_table(capsys.readouterr().out)[1]
    np.testing.assert_allclose(np.float32(row[2:]), mono_prediction.probabilities[0], atol=1e-4)
    assert run_command(*arguments, "--channel=3") == 1


def test_predict_on_bytes_matches_the_file(get_trained_run, tmp_path):
    model = load_model(get_trained_run("sys4"))
    for content in (encode_audio(), mux_audio(STEREO_WAVEFORM, "ipod", "aac")):
        (tmp_path / "a").write_bytes(content)
        expected = model.predict(tmp_path / "a").probabilities
        for audio in (content, bytearray(content), memoryview(content), [content]):
            np.testing.assert_array_equal(model.predict(audio).probabilities, expected)


@pytest.mark.parametrize("gain", [1, 0.1, 0.01, 0.002])
def test_bandwidth_warning_separates_quiet_from_narrowband_audio(gain):
    def get_warning(waveform, rate_hz=44100):
        monitor = InputMonitor(20_000)
        monitor.add_block(np.float32(np.round(gain * waveform * 2**15) / 2**15)[:, None], rate_hz)
        return monitor.get_warning()

    spectrum = np.fft.rfft(NOISE)
    wideband_waveform = np.fft.irfft(8 * spectrum / (1 + np.arange(len(spectrum)) / 300) ** 1.3)
    narrowband_waveform = soxr.resample(wideband_waveform, 44100, 8000)
    assert get_warning(wideband_waveform) is None
    assert "no energy above 4.0 kHz" in get_warning(narrowband_waveform, 8000)
    assert gain < 0.1 or "no energy above" in get_warning(
        soxr.resample(narrowband_waveform, 8000, 44100)
    )


@pytest.mark.parametrize("gain", [1, 1 / 250, 1e-3])
def test_quiet_low_frequency_float_audio_has_no_bandwidth_warning(gain):
    spectrum = np.fft.rfft(NOISE)
    waveform = np.fft.irfft(20 * spectrum / (1 + np.arange(len(spectrum)) / 40) ** 2.5)
    monitor = InputMonitor(20_000)
    monitor.add_block(np.float32(gain * waveform)[:, None], 44100)
    assert "no energy above" not in (monitor.get_warning() or "")


def test_train_warns_about_energy_above_the_nyquist_frequency(tmp_path, capsys, caplog):
    for frequency_hz in (40_000, 60_000):
        (tmp_path / f"bats/{frequency_hz}").mkdir(parents=True)
        for index, name in enumerate("abcd"):
            waveform = np.roll(
                make_tone(frequency_hz + 500 * index, 192_000),
                frequency_hz // 7 * index + frequency_hz,
            )
            soundfile.write(tmp_path / f"bats/{frequency_hz}/{name}.wav", waveform, 192_000)
    flags = make_flags("baseline", tmp_path / "bats", data__fold_count=2)
    assert not run_command(*flags, f"--workdir={tmp_path / 'run'}")
    for text in (
        capsys.readouterr().err + caplog.text,
        (tmp_path / "run/results.json").read_text(),
    ):
        assert "from 22.05 kHz to 96 kHz is discarded" in text
    soundfile.write(tmp_path / "bird.wav", make_tone(3000, 192_000), 192_000)
    audible_clip = Clip("bird", tmp_path / "bird.wav", "bird", rate_hz=192_000)
    assert not list(generate_bandwidth_warnings([audible_clip], 44100))
