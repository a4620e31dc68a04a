"""JAX initialisation by the command line."""

import os
import subprocess
import sys

import pytest

from asc_jax import UserError
from asc_jax.cli import runtime
from tests.runs.harness import spawn_command

DETERMINISM_FLAG = "--xla_gpu_deterministic_ops"


def test_xla_flags_accepts_a_flag_file(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text("\n--xla_force_host_platform_device_count=3\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    runtime.enable_deterministic_ops()
    assert f"{DETERMINISM_FLAG}=true" in os.environ["XLA_FLAGS"].split()
    script = "import jax; print(jax.device_count('cpu'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


def test_user_determinism_flag_takes_precedence(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text(f"{DETERMINISM_FLAG}=false")
    for value in (f" {DETERMINISM_FLAG}=false", str(tmp_path / "flags")):
        monkeypatch.setenv("XLA_FLAGS", value)
        runtime.enable_deterministic_ops()
        assert os.environ["XLA_FLAGS"] == value


def test_xla_flags_without_dashes_raise_user_error(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "xla_dump_to=dump")
    with pytest.raises(UserError, match="XLA_FLAGS is 'xla_dump_to=dump'"):
        runtime.enable_deterministic_ops()


@pytest.mark.parametrize(
    "initialize_statement",
    [
        "raise_cuda_error()",
        "xla_bridge.register_backend_factory("
        "'cuda', raise_cuda_error, priority=200, fail_quietly=True)",
    ],
)
def test_require_device_reports_the_gpu_plugin_error(tmp_path, initialize_statement):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/failing.py").write_text(f"""
from jax._src import hardware_utils, xla_bridge

def raise_cuda_error():
    raise RuntimeError("This GPU requires CUDA 13")

def initialize():
    hardware_utils.has_visible_nvidia_gpu = lambda: True
    {initialize_statement}
""")
    arguments = "--config=baseline", "--require_device=gpu", f"--workdir={tmp_path}/run"
    process = spawn_command(*arguments, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    message = process.communicate()[1].partition("is gpu, but JAX uses the cpu.")[2]
    assert process.returncode == 1
    assert "This GPU requires CUDA 13" in message and "'cuda12'" in message
