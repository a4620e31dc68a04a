"""`predict` preserves previous outputs and user files, and resumes after an interruption."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from asc_jax.cli import prediction_table
from asc_jax.inference import predictor
from asc_jax.storage.commit import TIMELINE_PLOT_ID, lock_output
from asc_jax.storage.models import read_model, write_model
from asc_jax.storage.source_hash import hash_source
from tests.data import layouts
from tests.runs.harness import run_command

TIMELINE_FLAGS = ("--window_s=0.1", "--hop_s=0.07")


@pytest.fixture
def run_predict_command(get_trained_run, tmp_path, monkeypatch):
    """A function that runs `predict` on 7 clips, and returns the exit status and the row count."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predictor, "_MAX_BATCH_CLIP_COUNT", 3)
    monkeypatch.setattr("asc_jax.devices.get_memory_limit_bytes", lambda: None)
    monkeypatch.setattr("asc_jax.report.figures.plot_timeline", write_fake_plot)
    for index in range(7):
        layouts.write_clip(tmp_path, f"in/é{index}.wav", index % 3)
    score = predictor.Predictor._score_batch

    def run_predict(*flags, max_batch_count=None, model=None, audio="in", output="out.tsv"):
        batch_sizes = []

        def score_and_count(self, batch):
            if len(batch_sizes) == max_batch_count:
                raise KeyboardInterrupt
            batch_sizes.append(len(batch))
            return score(self, batch)

        model = model or get_trained_run("baseline")
        with monkeypatch.context() as patch:
            patch.setattr(predictor.Predictor, "_score_batch", score_and_count)
            status = run_command("predict", "--model", model, audio, "--output", output, *flags)
        return status, sum(batch_sizes)

    return run_predict


def write_fake_plot(path, name, classes, *arrays, notices):
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        f'Matplotlib <g id="{TIMELINE_PLOT_ID}"> {[array.tolist() for array in arrays]}'
    )


def read_outputs(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.suffix != ".wav"
    }


@pytest.mark.parametrize("flags", [(), TIMELINE_FLAGS])
def test_failure_preserves_the_previous_table(run_predict_command, tmp_path, flags, capsys):
    run_predict_command(*flags)
    previous_outputs = read_outputs(tmp_path)
    assert run_predict_command(*flags, audio="mistyped")[0] == 1
    assert run_predict_command(*flags, audio="mistyped", output="new.tsv")[0] == 1
    assert read_outputs(tmp_path) == previous_outputs

    (tmp_path / "in/é3.wav").write_text("not audio")
    for _ in range(2):
        assert run_predict_command(*flags)[0] == 1
        assert "The new rows are in out.tsv.partial" in capsys.readouterr().err
    assert previous_outputs.items() <= read_outputs(tmp_path).items()
    assert "é6" in (tmp_path / "out.tsv.partial").read_text()

    layouts.write_clip(tmp_path, "in/é3.wav", 0)
    assert run_predict_command(*flags)[0] == 0
    assert list(read_outputs(tmp_path).keys() - previous_outputs.keys()) == []


@pytest.mark.parametrize("flags", [(), (*TIMELINE_FLAGS, "--segments=labels")])
@pytest.mark.parametrize("truncated_pattern", [None, "*.partial", ".*.resume"])
def test_resumed_predict_equals_uninterrupted_predict(
    run_predict_command, get_trained_run, tmp_path, flags, truncated_pattern
):
    _, row_count = run_predict_command(*flags)
    expected_outputs = read_outputs(tmp_path)
    for name in expected_outputs:
        (tmp_path / name).unlink()
    max_batch_count = 5 if flags else 2
    status, completed_count = run_predict_command(*flags, max_batch_count=max_batch_count)
    assert status == 130 and not (tmp_path / "out.tsv").exists()
    partial_path = tmp_path / "out.tsv.partial"
    assert len(partial_path.read_text().splitlines()) == 1 + completed_count
    if truncated_pattern == "*.partial":
        os.truncate(partial_path, partial_path.stat().st_size - 20)
    elif truncated_pattern:
        with next(tmp_path.glob(truncated_pattern)).open("a") as journal:
            journal.write('["half a li')
    assert run_predict_command(*flags, audio="mistyped")[0] == 1
    model_copy = shutil.copytree(get_trained_run("baseline") / "model", f"{tmp_path}-model")
    assert run_predict_command(*flags, model=model_copy) == (0, row_count - completed_count)
    assert read_outputs(tmp_path) == expected_outputs


@pytest.mark.parametrize("change", ["file", "later file", "option", "model"])
def test_resume_recomputes_stale_rows(run_predict_command, get_trained_run, tmp_path, change):
    run_predict_command(max_batch_count=2)
    if "file" in change:
        name = "in/é1.wav" if change == "file" else "in/é5.wav"
        file_status = (tmp_path / name).stat()
        layouts.write_clip(tmp_path, name, 0)
        os.utime(name, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    flags = ["--fold=1"] * (change == "option")
    model, saved_model = Path(f"{tmp_path}-model"), read_model(get_trained_run("baseline"))
    if change == "model":
        saved_model.folds[1].arrays["temperature"] *= 2
    write_model(model, saved_model)
    assert run_predict_command(*flags, model=model) == (0, 4 if change == "later file" else 7)
    run_predict_command(*flags, model=model, output="fresh.tsv")
    outputs_by_name = read_outputs(tmp_path)
    assert outputs_by_name == dict.fromkeys(["out.tsv", "fresh.tsv"], outputs_by_name["fresh.tsv"])


@pytest.mark.parametrize("was_interrupted", [False, True])
def test_user_file_with_partial_suffix_is_preserved(run_predict_command, tmp_path, was_interrupted):
    if was_interrupted:
        run_predict_command(max_batch_count=1)
    (tmp_path / "out.tsv.partial").write_text("user content")
    run_predict_command(max_batch_count=1 if was_interrupted else 2)
    assert run_predict_command() == (0, 1)
    assert sorted(read_outputs(tmp_path)) == ["out.tsv", "out.tsv.partial"]
    assert (tmp_path / "out.tsv.partial").read_text() == "user content"


def test_symlinked_output_is_replaced_atomically_at_its_target(run_predict_command, tmp_path):
    run_predict_command(output="real.tsv")
    previous_table = read_outputs(tmp_path)["real.tsv"]
    (tmp_path / "out.tsv").symlink_to("real.tsv")
    run_predict_command("--fold=1", max_batch_count=1)
    assert read_outputs(tmp_path)["real.tsv"] == previous_table
    run_predict_command("--fold=1")
    assert (tmp_path / "out.tsv").is_symlink()
    assert read_outputs(tmp_path)["real.tsv"] != previous_table


@pytest.mark.parametrize(
    "columns, cells",
    [("fold", ["1", "2"]), ("start_s\tend_s", ["0\t1", "0\t1"]), ("fold\ttake", ["0\t1", "2\t1"])],
)
def test_label_table_with_numeric_columns_is_preserved(
    run_predict_command, tmp_path, columns, cells
):
    text = f"filename\tscene_label\t{columns}\na.wav\tpark\t{cells[0]}\nb.wav\tbus\t{cells[1]}\n"
    (tmp_path / "out.tsv").write_text(text)
    assert run_predict_command() == (1, 0)
    assert (tmp_path / "out.tsv").read_text() == text


def test_prediction_table_with_optional_columns_is_replaced(run_predict_command):
    for _ in range(2):
        assert run_predict_command("--ood_score", "--window_s=0.25")[0] == 0


def test_concurrent_writer_is_rejected(run_predict_command, tmp_path, capsys):
    with lock_output(tmp_path / "out.tsv"):
        assert run_predict_command() == (1, 0)
    assert "another process is writing" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out_plots/1-é0.svg", "labels/é0.txt"])
def test_edited_plot_or_label_file_is_preserved(run_predict_command, tmp_path, name):
    flags = (*TIMELINE_FLAGS, "--segments=labels")
    run_predict_command(*flags)
    assert run_predict_command(*flags)[0] == 0
    (tmp_path / name).write_text("0.000000\t0.500000\tcorrected\n")
    previous_outputs = read_outputs(tmp_path)
    assert run_predict_command(*flags) == (1, 0)
    assert read_outputs(tmp_path) == previous_outputs


def test_failure_within_a_recording_preserves_its_previous_plot(run_predict_command, tmp_path):
    waveform = layouts.generate_tone(0, 0, duration_s=70)
    soundfile.write("long.wav", waveform, 16000, "FLOAT")
    flags = ("--window_s=20", "--segments=long.txt")
    run_predict_command(*flags, audio="long.wav")
    previous_outputs = read_outputs(tmp_path)
    soundfile.write("long.wav", np.r_[waveform, [[np.nan]]], 16000, "FLOAT")
    assert run_predict_command(*flags, audio="long.wav") == (1, 3)
    assert previous_outputs.items() <= read_outputs(tmp_path).items()


def test_journal_source_modules_exist():
    """A stale path has no hash, which silently disables resuming."""
    assert hash_source(prediction_table._SOURCE_MODULES, require_unmodified=False)
