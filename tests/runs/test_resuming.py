import errno
import shutil
import signal
import time

import numpy as np
import pytest

from asc_jax import UserError
from asc_jax.storage import files, store, workdirs
from tests.runs.harness import (
    inject_write_error,
    make_flags,
    read_fitted_arrays,
    read_predictions,
    run_command,
    spawn_training,
    train_system,
)


def test_repeatedly_interrupted_run_equals_uninterrupted_run(
    get_trained_run, clip_table, tmp_path, monkeypatch
):
    uninterrupted_run = get_trained_run("sys4")
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "CHECKPOINT_INTERVAL_S", 0)
    failure_points = [("/ubm/", 2), ("/ubm/", 2), ("/epochs/", 2), ("/refit/epochs/", 3),
                      ("/fold-2/checkpoints/", 2), ("/model/", 2)]  # fmt: skip
    for index, (path_fragment, occurrence) in enumerate(failure_points):
        error = OSError(errno.ENOSPC, "No space left") if index % 2 else KeyboardInterrupt()
        with monkeypatch.context() as patch:
            inject_write_error(patch, path_fragment, occurrence, error)
            status = run_command(
                *make_flags("sys4", clip_table), "--workdir", tmp_path / "run", "--overwrite"
            )
        assert status == (1 if index % 2 else 130)
        assert not workdirs.is_finished(tmp_path / "run")
    train_system("sys4", clip_table, tmp_path / "run")
    np.testing.assert_equal(
        read_fitted_arrays(tmp_path / "run"), read_fitted_arrays(uninterrupted_run)
    )
    for name in ("predictions.tsv", "metrics.jsonl"):
        assert (tmp_path / "run" / name).read_text() == (uninterrupted_run / name).read_text()


def test_second_process_is_rejected_until_the_first_is_killed(
    get_trained_run, clip_table, tmp_path
):
    process = spawn_training(*make_flags("sys4", clip_table), "--workdir", tmp_path)
    while process.poll() is None and not list(
        tmp_path.glob("unfinished/fold-1/checkpoints/**/*.npz")
    ):
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(UserError, match="another process is working"):
            train_system("sys4", clip_table, tmp_path)
    finally:
        process.kill()
        process.communicate()
    train_system("sys4", clip_table, tmp_path)
    np.testing.assert_equal(read_predictions(tmp_path), read_predictions(get_trained_run("sys4")))


def test_per_fold_jobs_equal_a_single_job(get_trained_run, clip_table, tmp_path):
    source = shutil.copytree(clip_table.parent, tmp_path / "clips") / clip_table.name
    run, original_text = tmp_path / "run", source.read_text()
    assert train_system("sys4", source, run, job=2) is None
    with pytest.raises(UserError, match=r"config\.train\.epochs \(was 3, now 4\)"):
        train_system("sys4", source, run, job=1, train__epochs=4)
    source.write_text(original_text.replace("=1+1", "other"))
    with pytest.raises(UserError, match="differs in the labels"):
        train_system("sys4", source, run, job=1)
    source.write_text(original_text)
    (run / "unfinished/fold-2/model.npz").write_bytes(b"")
    assert train_system("sys4", source, run, job=1) is None
    assert len(train_system("sys4", source, run, job=2)["folds"]) == 2
    np.testing.assert_equal(read_predictions(run), read_predictions(get_trained_run("sys4")))


def stat_cache_entries():
    paths = sorted((files.get_cache_directory() / "stages").rglob("*.npz"))
    return {path: path.stat().st_mtime_ns for path in paths}


def test_cache_is_shared_between_systems_repaired_and_keyed_by_config(
    clip_table, tmp_path, monkeypatch
):
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    train_system("sys3", clip_table, tmp_path / "first", data__folds=1)
    entries = stat_cache_entries()
    assert {path.parent.name for path in entries} == {"features", "ubm", "extractor", "ivectors"}
    train_system("sys4", clip_table, tmp_path / "shared", data__folds=1)
    assert stat_cache_entries() == entries

    for index, path in enumerate(entries):
        content = path.read_bytes()
        middle_index = len(content) // 2
        path.write_bytes(
            content[:middle_index] + (b"\xff" * 64 + content[middle_index + 64 :]) * (index % 2)
        )
    train_system("sys3", clip_table, tmp_path / "repaired", data__folds=1)
    np.testing.assert_equal(
        read_predictions(tmp_path / "repaired"), read_predictions(tmp_path / "first")
    )
    train_system("sys3", clip_table, tmp_path / "other", data__folds=1, features__noise_floor_lsb=2)
    assert len(stat_cache_entries()) == 2 * len(entries)
