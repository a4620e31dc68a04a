"""`selftest` passes on correct devices and fails on a faulty one, using two CPU devices."""

import os
import subprocess
import sys

import jax
import pytest

from asc_jax import UserError, experiment, settings
from asc_jax.experiment import selftest
from asc_jax.systems.registry import SYSTEMS
from tests.runs.harness import ROOT

FAULT_INJECTION_SCRIPT = """
import sys
import jax
from asc_jax import devices
from asc_jax.cli.main import main

def sum_with_fault(function, sum_over_devices=devices.sum_over_devices):
    def compute_with_fault(replicated, shard):
        offset = float(sys.argv[1]) * (jax.lax.axis_index("data") == 1)
        return jax.tree.map(lambda leaf: leaf + offset, function(replicated, shard))

    return sum_over_devices(compute_with_fault)

devices.sum_over_devices = sum_with_fault
sys.exit(main(["selftest", "baseline"]))
"""


@pytest.mark.parametrize("offset, status, result", [(0, 0, "pass"), (100, 1, "FAIL")])
def test_selftest_detects_an_incorrect_sum_on_the_second_device(offset, status, result):
    process = subprocess.run(
        [sys.executable, "-c", FAULT_INJECTION_SCRIPT, str(offset)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == status, process.stdout + process.stderr
    rows = {
        name: cells for name, *cells in filter(None, map(str.split, process.stdout.split("\n")))
    }
    assert rows["jax"] == [jax.__version__]
    assert rows["devices"] == ["2", "x", "cpu"]
    assert rows["baseline"][0] == result
    assert (float(rows["baseline"][-1]) > selftest.PROBABILITY_TOLERANCE) == bool(offset)


def test_selftest_rejects_a_single_cpu_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    with pytest.raises(UserError, match="no accelerator"):
        experiment.run_selftest()


def test_selftest_covers_every_built_in_system_with_valid_overrides():
    systems = set()
    for name, overrides in selftest.SELFTEST_OVERRIDES.items():
        config = settings.load_config(name)
        assert set(overrides) <= set(settings.list_keys(config))
        systems.add(config.system)
    assert systems == set(SYSTEMS.builtin_targets)
