"""GPU assignment under Slurm and mpirun. JAX's cluster detection runs with a mocked client."""

import os
from unittest import mock

import jax
import pytest
from jax._src import distributed

from asc_jax import UserError
from asc_jax.cli import runtime

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}


@pytest.fixture
def get_cluster_settings(monkeypatch):
    """A function that joins as a task on the second node, and returns the resulting JAX config."""
    settings = {}
    monkeypatch.setattr(distributed, "_jax", mock.Mock())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda *arguments, **options: distributed.State().initialize(*arguments, **options),
    )

    def join_cluster(tasks_per_node, local_id, **environment):
        step_variables = {
            "JOB_ID": 7,
            "STEP_NODELIST": "localhost",
            "NTASKS": 8,
            "PROCID": 4 + local_id,
        }
        step_variables |= {"STEP_TASKS_PER_NODE": tasks_per_node, "NODEID": 1, "LOCALID": local_id}
        slurm_environment = {f"SLURM_{name}": str(value) for name, value in step_variables.items()}
        with mock.patch.dict(os.environ, slurm_environment | environment, clear=True):
            runtime.initialize_distributed(None, None, None)
        return settings

    return join_cluster


@pytest.mark.parametrize(
    ("tasks_per_node", "local_id", "environment", "expected"),
    [
        ("1(x2)", 0, FOUR_GPUS, "all"),
        ("4,1", 0, {}, "all"),
        ("4(x2)", 3, FOUR_GPUS, "3"),
        ("2(x3),1", 1, FOUR_GPUS, "2,3"),
        ("1,3", 2, FOUR_GPUS, "2"),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, "2,3"),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0"}, "all"),
        ("2(x2)", 1, FOUR_GPUS | {"CUDA_VISIBLE_DEVICES": "2,3"}, "all"),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, "all"),
        ("2(x2)", 1, FOUR_GPUS | {"SLURM_GPUS_PER_TASK": "2"}, "2,3"),  # with --gpu-bind=none
        ("2(x2)", 1, {}, "1"),
        ("1(x2)", 0, FOUR_GPUS | {"JAX_LOCAL_DEVICE_IDS": "1,2"}, "1,2"),
    ],
)
def test_slurm_tasks_are_assigned_disjoint_gpus(
    get_cluster_settings, tasks_per_node, local_id, environment, expected
):
    settings = get_cluster_settings(tasks_per_node, local_id, **environment)
    assert settings.get("jax_cuda_visible_devices", "all") == expected


def test_mpirun_rank_is_assigned_one_gpu(get_cluster_settings):
    mpi_environment = {f"OMPI_COMM_WORLD_{name}": "2" for name in ("RANK", "LOCAL_RANK")}
    mpi_environment |= {
        "OMPI_COMM_WORLD_SIZE": "4",
        "OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1,:1",
    }
    assert (
        get_cluster_settings("1(x2)", 0, **FOUR_GPUS, **mpi_environment)["jax_cuda_visible_devices"]
        == "2"
    )


def test_coordinator_address_requires_a_port():
    with pytest.raises(UserError, match="HOST:PORT"):
        runtime.initialize_distributed("localhost", 2, 0)
