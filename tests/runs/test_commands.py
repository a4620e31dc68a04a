import json
import subprocess
import sys

import numpy as np
import pytest

from asc_jax import load_model
from asc_jax.storage.outcomes import OPTIMISTIC_NOTICE, SYNTHETIC_NOTICE
from asc_jax.storage.runs import read_run
from tests.data import layouts
from tests.runs.harness import (
    CLASSES,
    ROOT,
    make_flags,
    parse_table,
    read_predictions,
    read_results,
    run_command,
    spawn_command,
    train_system,
    write_dataset,
)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--config=sys9"], "no config 'sys9'"),
        (["--config=sys1", "--config.train.epoch=3"], "Did you mean config.train.epochs?"),
        (["--config=sys1", "--config.trian.epochs=3"], "config.trian.epochs is not a key"),
        (["--config=sys1", "--config.train.epochs=2.5"], "takes an integer"),
        (["--config=sys1", "--config.train.epochs", "0"], "config.train.epochs is 0"),
        (["--config=sys1", "--config.train.rate=nan"], "takes a finite number"),
        (["--config=sys1", "--config.train.epochs"], "needs a value"),
        (["--config=sys1", "--config.network.kind=cnn"], "choose from mlp, resnet"),
        (["--config=sys1", "--config.data.folds=7"], "has folds 1 to 1"),
        (["--config=sys1", "--config.data.source=absent.csv"], "absent.csv"),
        (["--config=sys1", "--epochs=3"], "--epochs=3"),
        (["--config=sys1", "--require_device=tpu"], "is tpu, but JAX uses the cpu"),
        (["--config=layerwise", "--config.backbone.weights=absent"], "sound8.npy"),
        (["predict", "--model=absent", "a.wav"], "absent contains no model"),
        (["download", "esc11"], "choose from"),
        (["perdict"], "perdict"),
    ],
)
def test_invalid_arguments_print_an_error_and_write_no_files(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert run_command(*arguments) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]
    assert not list(tmp_path.iterdir())


def test_train_rejects_unreadable_clips_unless_skip_bad_files_is_set(tmp_path, capsys):
    clip_table = write_dataset(tmp_path)
    (tmp_path / "audio/0-1.wav").unlink()
    (tmp_path / "audio/1-1.wav").write_text("not audio")
    arguments = [*make_flags("baseline", clip_table), "--workdir", tmp_path / "run"]
    assert run_command(*arguments) == 1
    stderr = capsys.readouterr().err
    assert "0-1.wav" in stderr and "1-1.wav" in stderr
    assert run_command(*arguments, "--config.data.skip_bad_files=True") == 0
    assert len(read_results(tmp_path / "run")["left_out"]) == 2


def test_train_replaces_a_run_only_with_overwrite(clip_table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = make_flags("baseline", clip_table, data__folds=1)
    assert run_command(*arguments) == run_command(*arguments) == 0
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["baseline", "baseline-2"]
    (tmp_path / "runs/baseline/notes.txt").write_text("user content")
    rerun_arguments = [*arguments, "--workdir=runs/baseline", "--config.seed=4"]
    assert run_command(*rerun_arguments) == 1
    assert "contains a finished run" in capsys.readouterr().err
    assert run_command(*rerun_arguments, "--overwrite") == 0
    assert read_run(tmp_path / "runs/baseline").config["seed"] == 4
    assert (tmp_path / "runs/baseline/notes.txt").read_text() == "user content"
    (tmp_path / "config.json").write_text("another program's")
    assert run_command(*arguments, "--workdir=.", "--overwrite") == 1
    assert (tmp_path / "config.json").read_text() == "another program's"


def test_demo_outputs_contain_the_synthetic_data_notice(tmp_path, capsys):
    assert run_command("--config=baseline", "--workdir", tmp_path, report=True) == 0
    assert SYNTHETIC_NOTICE in capsys.readouterr().out
    assert 0.4 < read_results(tmp_path)["accuracy"] < 1
    for name in ("results.json", "report.html", "model/model.json"):
        assert SYNTHETIC_NOTICE in (tmp_path / name).read_text()
    assert all("synthetic" in name for name in read_predictions(tmp_path)[0])


def test_inspect_writes_clip_class_and_fold_counts(clip_table, tmp_path):
    assert run_command("inspect", clip_table, "--output", tmp_path / "i.json") == 0
    summary = json.loads((tmp_path / "i.json").read_text())
    assert (summary["clips"], summary["classes"]) == (36, list(CLASSES))
    assert summary["folds"] == [{"train": 18, "test": 18}] * 2


def assert_review_lists_all_clips(workdir, clip_table):
    """Asserts that each clip has a row in `review.tsv` and a path for the report's audio player."""
    names = sorted(row.split(",")[0] for row in clip_table.read_text().splitlines()[1:])
    _, rows = parse_table((workdir / "review.tsv").read_text())
    assert sorted(row[0] for row in rows) == names
    paths = [clip.path for fold in read_run(workdir).folds for clip in fold.test.clips]
    assert sorted(paths) == [str(clip_table.resolve().parent / name) for name in names]


def test_evaluate_matches_the_evaluation_during_training(
    get_trained_run, clip_table, evaluation_table, tmp_path, capsys
):
    evaluate_arguments = ("evaluate", "--model", get_trained_run("sys4"))
    exit_status = run_command(
        *evaluate_arguments, evaluation_table, "--workdir", tmp_path / "new", report=True
    )
    assert exit_status == 0
    expected = read_run(get_trained_run("sys4")).evaluation.probabilities
    np.testing.assert_allclose(read_predictions(tmp_path / "new")[2], expected, atol=1e-6)
    assert_review_lists_all_clips(tmp_path / "new", evaluation_table)
    assert (get_trained_run("sys4") / "evaluation_review.tsv").is_file()
    assert run_command(*evaluate_arguments, clip_table, "--workdir", tmp_path / "seen") == 1
    assert "36 of the clips to evaluate are also training audio" in capsys.readouterr().err


def test_evaluate_writes_submission_files_for_unlabelled_clips(get_trained_run, tmp_path):
    rows = [["filename"], ["a.wav"], ["b.wav"]]
    layouts.write_clip(tmp_path, "a.wav", 2)
    layouts.write_clip(tmp_path, "b.wav", 0)
    source = layouts.write_rows(tmp_path / "test.csv", rows)
    exit_status = run_command(
        "evaluate", "--model", get_trained_run("sys4"), source, "--workdir", tmp_path / "e"
    )
    assert exit_status == 0
    expected = f"a.wav\t{CLASSES[2]}\nb.wav\t{CLASSES[0]}\n"
    assert (tmp_path / "e/submission/dcase_labels.txt").read_text() == expected


@pytest.mark.parametrize("weights", ["equal", "learned"])
def test_fused_run_supports_predict_fuse_and_compare(
    get_trained_run, clip_table, tmp_path, weights
):
    component_runs, fused_run = (
        [get_trained_run("sys4"), get_trained_run("layerwise")],
        tmp_path / "fused",
    )
    exit_status = run_command(
        "fuse", *component_runs, "--weights", weights, "--workdir", fused_run, report=True
    )
    assert exit_status == 0
    names, _, probabilities = read_predictions(fused_run)
    mean_probabilities = np.mean([read_predictions(run)[2] for run in component_runs], axis=0)
    assert np.allclose(probabilities, mean_probabilities, atol=1e-6) == (weights == "equal")
    prediction = load_model(fused_run, fold=2).predict(
        [clip_table.parent / name for name in names[18:]]
    )
    np.testing.assert_allclose(prediction.probabilities, probabilities[18:], atol=1e-5)
    exit_status = run_command(
        "fuse", fused_run, get_trained_run("baseline"), "--workdir", tmp_path / "twice"
    )
    assert exit_status == 0
    assert load_model(tmp_path / "twice").predict(clip_table.parent / names[0]).labels == [
        CLASSES[0]
    ]
    exit_status = run_command(
        "compare", fused_run, *component_runs, "--workdir", tmp_path / "compared"
    )
    assert exit_status == 0
    assert_review_lists_all_clips(fused_run, clip_table)


def test_fuse_propagates_notices_and_rejects_mismatched_splits(
    get_trained_run, clip_table, tmp_path, capsys
):
    train_system("baseline", clip_table, tmp_path / "paper", protocol__tune_on="test")
    fuse_arguments = ("fuse", get_trained_run("baseline"))
    assert run_command(*fuse_arguments, tmp_path / "paper", "--workdir", tmp_path / "a") == 0
    run = read_run(tmp_path / "a")
    assert OPTIMISTIC_NOTICE in run.metadata["notices"]
    assert "their weights are equal" in capsys.readouterr().out
    np.testing.assert_allclose(run.folds[0].test.probabilities, run.folds[0].test.members.mean(0))
    train_system("baseline", clip_table, tmp_path / "half", data__folds=1)
    assert run_command(*fuse_arguments, tmp_path / "half", "--workdir", tmp_path / "b") == 1
    assert "fold" in capsys.readouterr().err.partition("have different splits")[2]


@pytest.mark.parametrize(
    "paper, layout, config_name, published_accuracy",
    [
        ("jung2017", "tut2017", "sys1", "95.9 / 70.6"),
        ("singh2018", "tut2016", "layerwise", "about 93"),
    ],
)
def test_reproduce_runs_on_the_dataset_layout_of_the_paper(
    paper, layout, config_name, published_accuracy, tmp_path, capsys
):
    source = layouts.write_dataset(layout, tmp_path / "data")
    overrides = {"train__epochs": 1, "data__folds": 1, "protocol__refit": False}
    if config_name == "layerwise":
        overrides |= {"end_to_end__segment_s": 0.2, "dlsi__epochs": 1}
    arguments = [
        "reproduce",
        paper,
        source,
        *make_flags(config_name, source, **overrides)[1:],
        *["--config.network.blocks=2"] * (config_name == "sys1"),
        "--workdir",
        tmp_path,
    ]
    assert run_command(*arguments) == 0
    stdout = capsys.readouterr().out
    assert published_accuracy in stdout and OPTIMISTIC_NOTICE in stdout
    assert run_command(*arguments, "--config.seed=1") == 1
    assert "config.seed (was 0, now 1)" in capsys.readouterr().err


def test_cache_clear_preserves_downloads_and_unrelated_directories(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path))
    for name in ("stages", "datasets", "unrelated"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(bytes(300_000))
    assert run_command("cache", "--clear") == 0
    assert "0.3 MB  stages" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["datasets", "unrelated"]


def test_import_has_no_side_effects(tmp_path, monkeypatch):
    script = """
import importlib, os, pkgutil, sys
import asc_jax
assert "jax" not in sys.modules
import absl.flags, jax
from jax._src import xla_bridge
initial_config = dict(jax.config.values)
asc_jax.training.balancing.balancing_cost, asc_jax.training.duplication.duplication_proportions
for module in pkgutil.walk_packages(asc_jax.__path__, "asc_jax."):
    importlib.import_module(module.name)
assert {key: jax.config.values[key] for key in initial_config} == initial_config
assert not absl.flags.FLAGS.is_parsed() and not xla_bridge.backends_are_initialized()
"""
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-c", script, "--unknown"], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())


def test_stdout_is_utf8_regardless_of_the_terminal_encoding(clip_table, tmp_path):
    text = (
        clip_table.read_text()
        .replace("=1+1", "公園")
        .replace("audio/", f"{clip_table.parent}/audio/")
    )
    (tmp_path / "clips.csv").write_text(text, encoding="utf-8")
    process = spawn_command("inspect", tmp_path / "clips.csv", PYTHONIOENCODING="cp1252")
    assert "12  公園" in process.communicate()[0] and process.returncode == 0


def test_src_rejects_a_large_training_set_before_extraction(
    clip_table, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("asc_jax.classifiers.sparse.MAX_CLIP_COUNT", 17)
    arguments = make_flags("layerwise", clip_table, layerwise__classifier="src")
    assert run_command(*arguments, "--workdir", tmp_path / "run") == 1
    assert "at most 17 training clips, but this data has 18" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["inspect", "predict", "embed"])
def test_output_flag_replaces_only_a_file_of_the_same_format(
    command, get_trained_run, clip_table, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    model_flags = [] if command == "inspect" else ["--model", get_trained_run("layerwise")]
    arguments = [command, *model_flags, clip_table.parent, "--output=~/out"]
    assert run_command(*arguments) == run_command(*arguments) == 0
    label_table = "filename\tscene_label\tidentifier\na.wav\tpark\tlyon-1\n"
    (tmp_path / "out").write_text(label_table)
    assert run_command(*arguments) == 1
    assert (tmp_path / "out").read_text() == label_table
