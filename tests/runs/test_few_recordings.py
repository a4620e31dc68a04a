"""Training on data that is too small for cross-validation, and every reader of such a run."""

import numpy as np
import pytest
import soundfile

from asc_jax import Classifier, load_model
from asc_jax.analysis.results import compute_validation_metrics
from asc_jax.storage.models import read_model
from asc_jax.storage.runs import read_run
from tests.data import layouts
from tests.runs import harness
from tests.runs.conftest import build_once
from tests.runs.harness import CLASSES, run_command, train_system

EXPECTED_NOTICE = "Accuracy was not measured"


def write_annotated_recording(directory):
    """Writes one recording with twelve regions, as Audacity labels."""
    directory.mkdir()
    tones = [layouts.generate_tone(index % 3, index) for index in range(12)]
    soundfile.write(directory / "night.wav", np.concatenate(tones), 16000)
    rows = [(index / 2, (index + 1) / 2, CLASSES[index % 3]) for index in range(12)]
    layouts.write_rows(directory / "night.txt", rows, "\t")
    return directory


def write_clip_table(directory, clips_per_class):
    rows = [("filename", "label", "group")]
    for class_index, index in np.ndindex(3, clips_per_class):
        layouts.write_clip(directory, name := f"{class_index}-{index}.wav", class_index)
        rows.append((name, CLASSES[class_index], name))
    return layouts.write_rows(directory / "clips.csv", rows, ",")


def predict_new_tones(workdir):
    tones = [layouts.generate_tone(class_index, 99) for class_index in range(3)]
    return load_model(workdir).predict(tones, rate_hz=16000).labels


@pytest.fixture(scope="session")
def unmeasured_run(shared_tmp_path):
    def train_run(workdir):
        source = write_annotated_recording(workdir.with_name("one_recording"))
        train_system("baseline", source, workdir, report=True, protocol__refit=False)

    return build_once(shared_tmp_path / "unmeasured", train_run)


def test_one_recording_trains_on_all_regions_and_reports_no_accuracy(unmeasured_run):
    results = harness.read_results(unmeasured_run)
    assert (results["accuracy"], results["tuning_accuracy"], results["folds"]) == (None, None, [])
    assert EXPECTED_NOTICE in results["notices"][0]
    page = (unmeasured_run / "report.html").read_text()
    assert f"<b>{EXPECTED_NOTICE}.</b>" in page and 'id="accuracy"' not in page
    assert list(read_model(unmeasured_run).folds) == [0]
    assert predict_new_tones(unmeasured_run) == list(CLASSES)


@pytest.mark.parametrize("config_name", ["baseline", "mobile"])
def test_one_clip_per_class_trains_a_model(config_name, tmp_path, capsys):
    flags = harness.make_flags(config_name, write_clip_table(tmp_path, 1), data__folds=1)
    assert run_command(*flags, "--workdir", tmp_path / "run") == 0
    output = capsys.readouterr().out
    assert EXPECTED_NOTICE in output and "%" not in output
    assert predict_new_tones(tmp_path / "run") == list(CLASSES)


def test_two_clips_per_class_are_tested_but_have_no_validation_score(tmp_path):
    table = write_clip_table(tmp_path, 2)
    results = train_system("mobile", table, tmp_path / "run", data__fold_count=2)
    assert (results["clips"], results["notices"], results["tuning_accuracy"]) == (6, [], None)
    run = read_run(tmp_path / "run")
    assert compute_validation_metrics(run) is None
    assert all(fold.history and "tuning_accuracy" not in fold.history[-1] for fold in run.folds)


def test_predict_and_evaluate_succeed_and_propagate_the_notice(
    unmeasured_run, evaluation_table, tmp_path, capsys
):
    assert run_command("predict", "--model", unmeasured_run, evaluation_table.parent) == 0
    assert EXPECTED_NOTICE in capsys.readouterr().err
    arguments = "--model", unmeasured_run, evaluation_table, "--workdir", tmp_path
    assert run_command("evaluate", *arguments) == 0
    assert harness.read_results(tmp_path)["accuracy"] == 1


def test_commands_that_require_a_test_set_report_its_absence(
    unmeasured_run, get_trained_run, tmp_path, capsys
):
    runs, workdir = (get_trained_run("baseline"), unmeasured_run), ("--workdir", tmp_path)
    sweep_flags = harness.make_flags("baseline", unmeasured_run.with_name("one_recording"))
    for arguments in (
        ("compare", *runs, *workdir),
        ("compare", *runs, "--choose", *workdir),
        ("compare", *runs, "--labels", runs[0], *workdir),
        ("fuse", *runs, *workdir),
        ("robustness", unmeasured_run),
        ("sweep", *sweep_flags, "--seeds=2", *workdir),
    ):
        capsys.readouterr()
        assert run_command(*arguments) == 1
        assert "not measured" in capsys.readouterr().err, arguments
    assert list(tmp_path.iterdir()) == []


def test_fuse_averages_unmeasured_runs(unmeasured_run, evaluation_table, tmp_path):
    source = unmeasured_run.with_name("one_recording")
    results = train_system("mobile", source, tmp_path / "a", data__evaluation=evaluation_table)
    assert results["accuracy"] is None and results["evaluation"]["accuracy"] is not None
    runs = unmeasured_run, tmp_path / "a", tmp_path / "fused"
    assert run_command("fuse", *runs[:2], "--workdir", runs[2]) == 0
    *parts, actual = (load_model(run).predict(source).probabilities for run in runs)
    np.testing.assert_allclose(actual, np.mean(parts, axis=0), atol=1e-5)
    assert EXPECTED_NOTICE in harness.read_results(runs[2])["notices"][0]


@pytest.mark.parametrize("clip_count, groups", [(3, None), (12, ["night"] * 12)])
def test_classifier_fits_and_warns(clip_count, groups):
    labels = np.arange(clip_count + 3) % 3
    tones = [layouts.generate_tone(label, seed) for seed, label in enumerate(labels)]
    model = Classifier("baseline", 16000, {"gmm.components": 2, "gmm.iterations": 3})
    with pytest.warns(UserWarning, match=EXPECTED_NOTICE):
        model.fit(tones[:-3], labels[:-3], groups=groups)
    assert model.predict(tones[-3:]).tolist() == [0, 1, 2]
    assert EXPECTED_NOTICE in model.model_.notices[0]
