"""`predict --report`, `--clock_time` and `--ood_score`."""

import numpy as np
import pytest
import soundfile

from asc_jax import load_model
from asc_jax.experiment import write_activity_report
from asc_jax.inference.predictor import Predictor
from tests.data import layouts
from tests.runs.harness import CLASSES, parse_table, run_command


@pytest.fixture
def audio_directory(tmp_path):
    """Two recordings of four 0.5 s windows. The first crosses midnight, and one is silent."""
    (directory := tmp_path / "audio").mkdir()
    tones = [layouts.generate_tone(class_index, 7) for class_index in range(3)]
    for name, windows in {
        "20240506_235959.wav": [tones[0], tones[0], tones[1], tones[2]],
        "20240507_020000.wav": [tones[2], tones[2], tones[2], 0 * tones[2]],
    }.items():
        soundfile.write(directory / name, np.concatenate(windows), 16000)
    return directory


@pytest.fixture
def run_predict(get_trained_run, audio_directory):
    def run_with_flags(*flags, config_name="baseline"):
        model_flags = "--model", get_trained_run(config_name), "--window_s=0.5"
        return run_command("predict", *model_flags, audio_directory, *flags)

    return run_with_flags


def test_python_call_returns_hourly_durations_and_writes_the_same_page(
    get_trained_run, run_predict, audio_directory, tmp_path
):
    model, path = load_model(get_trained_run("baseline")), tmp_path / "python.html"
    activity = write_activity_report(model, audio_directory, path, window_s=0.5)
    assert activity.categories[:3] == list(CLASSES)
    assert list(map(str, activity.hours)) == ["2024-05-06T23", "2024-05-07T00", "2024-05-07T02"]
    expected = [[1, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0], [0, 0, 1.5, 0, 0.5]]
    assert activity.hourly_durations_s.tolist() == expected
    assert [gap.duration_s for gap in activity.gaps] == [7199]
    assert run_predict("--report", tmp_path / "cli.html", "--output", tmp_path / "week.tsv") == 0
    assert (tmp_path / "cli.html").read_text() == path.read_text()
    assert not (tmp_path / "week_plots").exists()


def test_columns_are_opt_in_and_the_table_remains_readable(
    get_trained_run, run_predict, audio_directory, tmp_path
):
    path, zones = tmp_path / "week.tsv", ("--recorder_time_zone=UTC", "--time_zone=Asia/Kolkata")
    flags = "--output", path, "--report", tmp_path / "week.html"
    assert run_predict(*flags, "--clock_time", "--ood_score", *zones, config_name="sys4") == 0
    header, rows = parse_table(path.read_text())
    assert header[4:] == ["clock_time", "ood_score", *CLASSES]
    assert [row[4] for row in rows[:2]] == [
        "2024-05-07T05:29:59+05:30",
        "2024-05-07T05:29:59.500+05:30",
    ]
    timeline = load_model(get_trained_run("sys4")).timeline(audio_directory, window_s=0.5)
    np.testing.assert_allclose([float(row[5] or "nan") for row in rows], timeline.ood_scores, 1e-6)
    np.testing.assert_array_equal(timeline.ood_scores > 1, ~timeline.familiar)
    assert layouts.inspect_source(path).corpus.layout == "table of predictions"
    assert run_predict(*flags, config_name="sys4") == 0
    assert parse_table(path.read_text()) == (
        header[:4] + header[6:],
        [row[:4] + row[6:] for row in rows],
    )


def test_resumed_report_equals_an_uninterrupted_one(run_predict, tmp_path, monkeypatch, capsys):
    def make_flags(stem):
        paths = "--output", tmp_path / f"{stem}.tsv", "--report", tmp_path / f"{stem}.html"
        return *paths, "--clock_time"

    def interrupt_second_file(predictor, clip, *arguments, **options):
        if "20240507" in clip.name:
            raise KeyboardInterrupt
        return predict_windows(predictor, clip, *arguments, **options)

    predict_windows = Predictor.predict_windows
    assert run_predict(*make_flags("expected")) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "predict_windows", interrupt_second_file)
        assert run_predict(*make_flags("actual")) == 130
    assert not (tmp_path / "actual.html").exists()
    assert run_predict(*make_flags("actual")) == 0
    assert "Resuming after 4 finished rows" in capsys.readouterr().err
    for suffix in (".tsv", ".html"):
        actual, expected = (tmp_path / f"{stem}{suffix}" for stem in ("actual", "expected"))
        assert actual.read_bytes() == expected.read_bytes()


def test_ambiguous_names_and_unreadable_files_are_reported(run_predict, audio_directory, tmp_path):
    for index, path in enumerate(sorted(audio_directory.iterdir())):
        path.rename(audio_directory / f"0{index + 6}-05-2024_1200.wav")
    (audio_directory / "corrupt.wav").write_text("not audio")
    report = tmp_path / "week.html"
    assert run_predict("--report", report) == 1
    page = report.read_text()
    assert "3 of 3 recordings have no start time" in page and 'class="calendar"' not in page
    assert "could not be read completely: 1" in page and "Class fractions over time" in page
    assert run_predict("--report", report, "--time_format=%d-%m-%Y_%H%M") == 1
    assert "2024-05-06 to 2024-05-07" in report.read_text()


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "cannot be compared with those that have a time zone"),
        (["--time_zone=UTC"], "cannot be converted to UTC"),
        (["--time_zone=Mars"], "not a time zone"),
        (["--time_format=%d.%m.%Y %H"], "matches no path"),
        (["--output=week.html"], "as is another output"),
        (["--report=notes.html"], "is not an earlier activity report"),
    ],
)
def test_invalid_flags_are_rejected_before_any_prediction(
    flags, message, run_predict, audio_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.html").write_text("<!doctype html>notes")
    layouts.write_clip(audio_directory, "20240508_000000Z.wav", 0)
    assert run_predict("--report=week.html", *flags) == 1
    output = capsys.readouterr()
    assert message in output.err and "filename" not in output.out
