"""Locking a run directory where filelock deletes its lock files, as it does on Windows."""

import errno
import subprocess
import sys

import pytest

from asc_jax import UserError
from asc_jax.storage import workdirs
from tests.runs.harness import ROOT, inject_write_error, make_flags, run_command

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


@pytest.fixture(autouse=True)
def unsupported_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_interrupted_run_resumes_without_flock(clip_table, tmp_path, monkeypatch, capsys, flags):
    arguments = [*make_flags("baseline", clip_table), "--workdir", tmp_path]
    with monkeypatch.context() as patch:
        inject_write_error(patch, "/fold-2/", 1, KeyboardInterrupt())
        assert run_command(*arguments) == 130
    assert not list(tmp_path.rglob("*.lock"))
    assert "Fold 1: done" in capsys.readouterr().err
    assert run_command(*arguments, *flags) == 0
    stderr = capsys.readouterr().err
    assert "Fold 1: done" not in stderr and "Fold 2: done" in stderr
    assert workdirs.is_finished(tmp_path)


def test_fold_lock_is_held_until_its_process_is_killed(tmp_path, monkeypatch):
    script = """
import errno, fcntl, pathlib, sys
from unittest import mock
from asc_jax.storage import workdirs
fcntl.flock = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
with workdirs.acquire_workdir(pathlib.Path(sys.argv[1]), {"seed": 0}, [1], overwrite=False):
    print(flush=True)
    input()
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        assert process.stdout.readline() == b"\n"
        with (
            pytest.raises(UserError, match="another process"),
            workdirs.acquire_workdir(tmp_path, {"seed": 0}, [1], overwrite=False),
        ):
            pass
        process.kill()
    with workdirs.acquire_workdir(tmp_path, {"seed": 0}, [1], overwrite=False):
        assert (tmp_path / "unfinished/fold-1.lock").exists()


def test_unrelated_directory_is_rejected_even_with_overwrite(tmp_path):
    (tmp_path / "unfinished").mkdir()
    for _ in range(2):
        with (
            pytest.raises(UserError, match="not a run's"),
            workdirs.acquire_workdir(tmp_path, {"seed": 0}, [1], overwrite=True),
        ):
            pass
