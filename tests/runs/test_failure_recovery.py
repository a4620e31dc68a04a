"""A failure preserves completed outputs and user files, and reports its cause."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from asc_jax import UserError, experiment, load_model, settings
from asc_jax.experiment import protocol
from asc_jax.storage import commit
from asc_jax.storage.runs import read_run
from asc_jax.systems.baseline import Baseline
from tests.runs.harness import (
    CLASSES,
    ROOT,
    make_flags,
    read_predictions,
    run_command,
    spawn_command,
    train_system,
)


def test_file_modified_during_extraction_is_not_cached(
    get_trained_run, clip_table, tmp_path, monkeypatch
):
    expected = read_predictions(get_trained_run("baseline"))
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    source = shutil.copytree(clip_table.parent, tmp_path / "clips") / clip_table.name
    extract = protocol.fill_feature_cache

    def swap_and_extract(*arguments):
        shutil.copy(source.parent / "audio/2-0.wav", source.parent / "audio/0-0.wav")
        extract(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"0-0\.wav' has changed"):
        patch.setattr(protocol, "fill_feature_cache", swap_and_extract)
        train_system("baseline", source, tmp_path / "run")
    shutil.copy(clip_table.parent / "audio/0-0.wav", source.parent / "audio")
    train_system("baseline", source, tmp_path / "run")
    np.testing.assert_equal(read_predictions(tmp_path / "run"), expected)


def test_overwrite_preserves_user_files_and_on_failure_the_old_run(
    get_trained_run, clip_table, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(get_trained_run("sys4"), tmp_path / "run")
    user_files = [run / "figures/custom.svg", run / "model/notes.txt", run / "model/fold-1.npz.bak"]
    for path in user_files:
        path.write_text("user content")
    arguments = [
        *make_flags("baseline", clip_table, data__folds=1),
        "--workdir",
        run,
        "--overwrite",
    ]

    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 9 TB")

    with monkeypatch.context() as patch:
        patch.setattr(Baseline, "score", raise_out_of_memory)
        assert run_command(*arguments) == 1
    assert "stage 'GMM': RESOURCE_EXHAUSTED: allocating 9 TB" in capsys.readouterr().err
    assert load_model(run).folds == [1, 2] and read_run(run).metadata["name"] == "sys4"
    assert run_command(*arguments, report=True) == 0
    assert all(path.read_text() == "user content" for path in user_files)
    stale_outputs = (
        "model/fold-2.npz",
        "figures/training.svg",
        "submission",
        "tensorboard",
        "unfinished",
    )
    assert not [name for name in stale_outputs if (run / name).exists()]


def test_directory_commit_is_atomic_at_every_interruption_point(tmp_path, monkeypatch):
    def commit_run(run, text, *names):
        with commit.commit_directory(run, commit.RUN_OUTPUTS) as staging_directory:
            for name in ("results.json", *names):
                (staging_directory / name).parent.mkdir(exist_ok=True)
                (staging_directory / name).write_text(text)

    def read_files(directory):
        paths = [*directory.glob("*.json"), *directory.glob("model/[!.]*")]
        return {path.name: path.read_text() for path in paths}

    def make_interruptible(function):
        def call_or_interrupt(*arguments, **options):
            if next(step_indices) >= failing_step:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call_or_interrupt

    old_files = dict.fromkeys(["results.json", "a", "b"], "old")
    new_files = dict.fromkeys(["results.json", "a", "c"], "new")
    commit_step = 2  # Writing the manifest takes two steps, and the commit is the next rename.
    for failing_step in itertools.count():
        run, step_indices = tmp_path / str(failing_step), itertools.count()
        commit_run(run, "old", "model/a", "model/b")
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, make_interruptible(getattr(os, name)))
            try:
                commit_run(run, "new", "model/a", "model/c")
                break
            except KeyboardInterrupt:
                pass
        readable_files = read_files(commit.get_readable_directory(run))
        assert readable_files == (new_files if failing_step > commit_step else old_files)
        assert not (run / "results.json").exists() or read_files(run) in (old_files, new_files)
        commit.finish_commit(run, commit.RUN_OUTPUTS)
        assert read_files(run) == readable_files
    assert failing_step > 10


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket"])
def test_bucket_url_is_rejected_as_a_directory(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_command("--config=baseline", "--workdir", url) == 1
    with pytest.raises(UserError, match="Mount a bucket"):
        experiment.run(settings.load_config("baseline"), Path(url))
    monkeypatch.setenv("ASC_JAX_CACHE", url)
    assert run_command("--config=baseline") == 1
    assert capsys.readouterr().err.count("Mount a bucket") == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "modify_index, key",
    [
        (lambda index: index["config"]["features"].update(shift_ms=10.0), "features.shift_ms"),
        (lambda index: index["config"]["features"].pop("bands"), "features.bands"),
        (lambda index: index["classes"].reverse(), "classes"),
        (lambda index: index.pop("folds"), "folds"),
        (lambda index: index.pop("checksums"), "checksums"),
    ],
)
def test_load_model_reports_the_modified_key_of_model_json(
    get_trained_run, tmp_path, modify_index, key
):
    path = shutil.copytree(get_trained_run("baseline") / "model", tmp_path / "model") / "model.json"
    index = json.loads(path.read_text())
    path.write_text(json.dumps(index, sort_keys=True))
    assert load_model(path.parent).classes == list(CLASSES)
    modify_index(index)
    path.write_text(json.dumps(index))
    with pytest.raises(UserError, match=rf"model\.json .*{key}"):
        load_model(path.parent)


def test_truncated_compilation_cache_entries_are_replaced(
    get_trained_run, clip_table, tmp_path, monkeypatch
):
    arguments = (
        "predict",
        "--model",
        get_trained_run("baseline"),
        clip_table.parent / "audio/0-0.wav",
    )
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    expected_output = spawn_command(*arguments, ASC_JAX_CACHE=str(tmp_path)).communicate()
    entries = list(filter(Path.is_file, tmp_path.glob("compiled/*")))
    for path in entries:
        os.truncate(path, 50)
    assert spawn_command(*arguments, ASC_JAX_CACHE=str(tmp_path)).communicate() == expected_output
    assert entries and all(path.stat().st_size > 50 for path in entries)


def test_predict_in_forked_process_raises_and_recommends_spawn(
    get_trained_run, clip_table, monkeypatch
):
    script = """
import multiprocessing, sys, asc_jax
model = asc_jax.load_model(sys.argv[1])
def predict_file(path):
    return model.predict(path)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(predict_file, sys.argv[2:])
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [
        sys.executable,
        "-c",
        script,
        get_trained_run("baseline"),
        clip_table.parent / "audio/0-0.wav",
    ]
    stderr = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert "UserError" in stderr and 'get_context("spawn")' in stderr


def test_disk_full_error_reports_the_directory(clip_table, tmp_path, monkeypatch, capsys):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(np, "save", raise_disk_full)
    assert run_command(*make_flags("baseline", clip_table), "--workdir", tmp_path / "run") == 1
    assert f"contains {tmp_path}/cache/stages/features is full" in capsys.readouterr().err
