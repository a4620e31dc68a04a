"""`predict` on stdin preserves its rows across a restart, SIGKILL, SIGHUP or an error."""

import io
import os
import re
import signal
import subprocess
import sys
import types

import numpy as np
import pytest

from asc_jax.cli import timelines
from asc_jax.data.sources.annotations import read_audacity
from asc_jax.storage.commit import lock_output
from tests.data import layouts
from tests.data.recordings import RATE_HZ, encode_audio
from tests.runs.harness import CLASSES, LAUNCH_SCRIPT, parse_table, run_command

OUTPUT_FLAGS = ["--output=live.tsv", "--segments=live.txt"]
RAW_FLAGS = ["--raw_format=FLOAT_LE", f"--raw_rate_hz={RATE_HZ}", "--raw_channels=2"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def make_waveform(class_index, window_count):
    return np.float32(
        layouts.generate_tone(class_index, 0, RATE_HZ, channel_count=2, duration_s=window_count / 2)
    )


@pytest.fixture
def predict_arguments(get_trained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["predict", f"--model={get_trained_run('baseline')}", "--fold=1", "-", "--window_s=0.5"]


@pytest.fixture
def run_live_predict(predict_arguments, monkeypatch):
    """A function that runs `predict -` in this process, with the bytes `content` as stdin."""

    def run_predict(content, *flags):
        monkeypatch.setattr("asc_jax.cli.stdin.prepare_pipe", lambda: None)
        monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=io.BytesIO(content)))
        return run_command(*predict_arguments, *flags)

    return run_predict


def assert_recording(stem, class_index, window_count):
    _, rows = parse_table(stem.with_suffix(".tsv").read_text())
    label = CLASSES[class_index]
    assert [row[1:3] for row in rows] == [[label, str(index / 2)] for index in range(window_count)]
    regions = read_audacity(stem.with_suffix(".txt"), "")
    assert [region[2:5] for region in regions] == [(0, window_count / 2, label)]


def test_restart_preserves_the_outputs_of_previous_recordings(run_live_predict, tmp_path, capsys):
    for class_index in range(3):
        content = encode_audio(make_waveform(class_index, 2 + class_index))
        assert run_live_predict(content, *OUTPUT_FLAGS) == 0
    assert "live-3.tsv, live-3.txt" in capsys.readouterr().err
    for class_index, stem in enumerate(["live", "live-2", "live-3"]):
        assert_recording(tmp_path / stem, class_index, 2 + class_index)
    assert len(list(tmp_path.iterdir())) == 6


def test_restart_preserves_edited_labels_and_plots(run_live_predict, tmp_path):
    (tmp_path / "stream.txt").write_text("0\t1\tcorrected\n")
    (tmp_path / "1-stream-2.svg").write_text("an earlier plot")
    assert run_live_predict(encode_audio(make_waveform(0, 2)), "--segments=.", "--plots=.") == 0
    names = ["1-stream-2.svg", "1-stream-3.svg", "stream-3.txt", "stream.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert (tmp_path / "stream.txt").read_text() == "0\t1\tcorrected\n"


def test_restart_preserves_the_partial_table_of_an_active_recording(run_live_predict, tmp_path):
    run_live_predict(encode_audio(make_waveform(0, 2)), "--output=live.tsv")
    partial_path = (tmp_path / "live.tsv").rename(tmp_path / "live.tsv.partial")
    with lock_output(tmp_path / "live.tsv"):
        assert run_live_predict(encode_audio(make_waveform(1, 2)), *OUTPUT_FLAGS) == 0
    assert partial_path.exists() and not (tmp_path / "live.tsv").exists()
    assert_recording(tmp_path / "live-2", 1, 2)


def test_file_predictions_do_not_replace_a_live_table(
    run_live_predict, predict_arguments, tmp_path, capsys
):
    run_live_predict(encode_audio(make_waveform(0, 2)), *OUTPUT_FLAGS)
    layouts.write_clip(tmp_path, "a.wav", 1)
    assert run_command(*predict_arguments[:2], "a.wav", "--output=live.tsv") == 1
    assert "cannot be recomputed" in capsys.readouterr().err
    assert_recording(tmp_path / "live", 0, 2)


def test_stream_error_preserves_completed_rows(run_live_predict, tmp_path):
    waveform = make_waveform(1, 3)
    assert (
        run_live_predict(encode_audio(waveform) + encode_audio(waveform[:, 0]), *OUTPUT_FLAGS) == 1
    )
    assert_recording(tmp_path / "live", 1, 3)


def test_non_finite_windows_are_reported_and_recording_continues(
    run_live_predict, tmp_path, capsys
):
    waveform = make_waveform(2, 4)
    waveform[[RATE_HZ // 2, RATE_HZ + 1], 0] = np.nan, np.inf
    assert run_live_predict(waveform.tobytes(), *OUTPUT_FLAGS, *RAW_FLAGS) == 0
    warning_times = re.findall(r"at (\S+) s has samples that are NaN", capsys.readouterr().err)
    assert warning_times == ["0.5", "1"]
    assert_recording(tmp_path / "live", 2, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "For raw PCM, set its format"),
        (RAW_FLAGS[:2], "needs all three"),
        ([*RAW_FLAGS, "--raw_format=S24_LE"], "choose from U8"),
        ([*RAW_FLAGS, "--raw_rate_hz=16"], "--raw_rate_hz is 16"),
        ([*RAW_FLAGS, "--raw_channels=0"], "--raw_channels is 0"),
    ],
)
def test_raw_pcm_requires_valid_format_flags(run_live_predict, tmp_path, capsys, flags, message):
    assert run_live_predict(make_waveform(0, 2).tobytes(), *OUTPUT_FLAGS, *flags) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def start_recording(predict_arguments, **options):
    """Starts a recording of class 0, whose third window has a NaN and so prints a warning."""
    command = [sys.executable, LAUNCH_SCRIPT, *predict_arguments, *OUTPUT_FLAGS, *RAW_FLAGS]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, **options)
    waveform = make_waveform(0, 3)
    waveform[-1] = np.nan
    process.stdin.write(waveform.tobytes())
    process.stdin.flush()
    return process


@posix_only
def test_restart_after_sigkill_recovers_rows_and_segments(
    predict_arguments, run_live_predict, tmp_path
):
    with start_recording(predict_arguments, stderr=subprocess.PIPE) as process:
        assert any(b"NaN" in line for line in process.stderr)
        process.kill()
    assert run_live_predict(encode_audio(make_waveform(1, 2)), *OUTPUT_FLAGS) == 0
    assert len(parse_table((tmp_path / "live.tsv").read_text())[1]) == 3
    (region,) = read_audacity(tmp_path / "live.txt", "")
    assert region.end_s in (1, 1.5)  # The kill may precede the last window's update.
    assert_recording(tmp_path / "live-2", 1, 2)


@posix_only
def test_sighup_drains_the_pipe_and_finalises_outputs(predict_arguments, tmp_path):
    controller, terminal = os.openpty()
    with start_recording(predict_arguments, stderr=terminal) as process:
        os.close(terminal)
        with os.fdopen(controller, "rb") as messages:
            assert any(b"NaN" in line for line in messages)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.stdin.write(make_waveform(0, 1).tobytes())
        process.stdin.flush()
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert_recording(tmp_path / "live", 0, 4)


def test_plot_rows_are_averaged_to_a_bounded_count(monkeypatch):
    monkeypatch.setattr(timelines, "_MAX_PLOT_ROW_COUNT", 8)
    probabilities, rows = np.random.default_rng(0).random((100, 3)), timelines._PlotRows(3)
    for index, row in enumerate(probabilities):
        rows.add_window(index, index + 1, row)
    start_s, end_s, means = rows.get_windows()
    assert start_s.tolist() == list(range(0, 100, 16)) and end_s[-1] == 100
    np.testing.assert_allclose(
        means, [probabilities[start : start + 16].mean(0) for start in range(0, 100, 16)]
    )
