"""Distributed training matches single-device training, and programs lower for GPU and TPU."""

import contextlib
import functools
import os
import signal
import socket
import time

import jax
import numpy as np
import pytest

from asc_jax.features import gmm, ivector, lda, spectral
from asc_jax.models.mlp import Mlp
from asc_jax.models.resnet import ResNet
from asc_jax.schema import DualInputTraining
from asc_jax.storage.models import read_model
from asc_jax.systems.dual_input import encoder, objective
from asc_jax.training import step
from asc_jax.training.criterion import Criterion
from tests.runs.harness import make_flags, read_predictions, spawn_training, train_system

SHORT_TRAINING = {"data__folds": 1, "train__min_steps": 2, "protocol__refit": False}


@pytest.fixture(scope="module")
def single_device_run(clip_table, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("single_device")
    # A CPU always has full precision, and changing the setting would recompile every program.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        train_system("sys4", clip_table, workdir, **SHORT_TRAINING)
    return workdir


def assert_arrays_match(workdir, expected_workdir):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=5e-3, rtol=5e-3),
        read_model(workdir).folds[1].arrays,
        read_model(expected_workdir).folds[1].arrays,
    )


def assert_runs_match(workdir, expected_workdir):
    assert read_model(workdir).folds[1].arrays["network"]["batch_stats"]
    assert_arrays_match(workdir, expected_workdir)
    actual, expected = (read_predictions(path)[2] for path in (workdir, expected_workdir))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def spawn_host(flags, directory, **environment):
    """Starts training on the CPU, with its workdir and its cache under `directory`."""
    # Compilation dominates these processes, so the level that `make test` sets is lowered further.
    xla_flags = os.environ["XLA_FLAGS"].replace("optimization_level=1", "optimization_level=0")
    environment |= {"XLA_FLAGS": xla_flags, "JAX_PLATFORMS": "cpu", "ASC_JAX_CACHE": str(directory)}
    return spawn_training(*flags, "--workdir", directory / "run", **environment)


def test_training_on_four_devices_matches_one_device(single_device_run, clip_table, tmp_path):
    flags = make_flags("sys4", clip_table, **SHORT_TRAINING)
    process = spawn_host(flags, tmp_path, JAX_NUM_CPU_DEVICES="4")
    stderr = process.communicate()[1]
    assert process.returncode == 0 and "4 x cpu" in stderr, stderr
    assert_runs_match(tmp_path / "run", single_device_run)


@contextlib.contextmanager
def spawn_two_hosts(flags, directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*flags, f"--coordinator={address}", "--processes=2"]
    hosts = [spawn_host([*flags, f"--process_id={index}"], directory) for index in range(2)]
    try:
        yield hosts
    finally:
        for host in reversed(hosts):
            with host:
                host.kill()


def test_failure_on_one_host_terminates_all_hosts(clip_table, tmp_path):
    flags = make_flags("baseline", clip_table, data__folds=1)
    with spawn_two_hosts(flags, tmp_path) as hosts:
        next(line for line in hosts[0].stderr if line.startswith("Fold 1"))
        hosts[0].stderr.close()  # Its next log write fails, between two collective operations.
        assert all(host.wait(timeout=180) for host in hosts)
    assert not (tmp_path / "run/results.json").exists()


def test_two_hosts_resume_after_sigterm(single_device_run, clip_table, tmp_path):
    flags = make_flags("sys4", clip_table, **SHORT_TRAINING)
    # JAX detects a lost host after 100 s, so the second host is killed too, as by a scheduler.
    with spawn_two_hosts(flags, tmp_path) as hosts:
        while hosts[0].poll() is None and not any(tmp_path.glob("run/unfinished/**/epochs/*.npz")):
            time.sleep(0.002)
        hosts[0].terminate()
        assert hosts[0].wait(timeout=60) == -signal.SIGTERM
    assert not (tmp_path / "run/results.json").exists()
    with spawn_two_hosts(flags, tmp_path) as hosts:
        outputs = [host.communicate(timeout=240) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert "2 x cpu on 2 hosts" in outputs[0][1] and "Accuracy" not in outputs[1][0]
    assert_runs_match(tmp_path / "run", single_device_run)


def test_distillation_on_two_hosts_of_two_devices_matches_one_device(
    get_trained_run, clip_table, tmp_path, monkeypatch
):
    overrides = {"teacher": get_trained_run("baseline"), "distil__mixtures": 4, **SHORT_TRAINING}
    train_system("mobile", clip_table, tmp_path / "single_device", **overrides)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    flags = make_flags("mobile", clip_table, **overrides)
    with spawn_two_hosts(flags, tmp_path) as hosts:
        outputs = [host.communicate(timeout=240) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert "4 x cpu on 2 hosts" in outputs[0][1]
    assert_arrays_match(tmp_path / "run", tmp_path / "single_device")


def lower_for_accelerators(function, *arguments):
    """Yields StableHLO for GPU and TPU, and asserts that it has no float64 and no host callback."""
    for platform in ("cuda", "tpu"):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert "f64" not in text and "callback" not in text
        yield text


@pytest.mark.parametrize("network", [Mlp(3, 8), ResNet(3, 8, 2, mixed_precision=True)])
def test_training_lowers_for_accelerators(network):
    criterion = Criterion.from_config(DualInputTraining(), {"alpha": 1, "beta": 1})
    training_objective = objective.build_objective(
        objective.Hyperparameters(network, criterion, context=1)
    )
    keys, clip_indices = jax.random.split(jax.random.key(0)), np.arange(5)
    variables = jax.eval_shape(lambda: objective.init_variables(network, keys, 8))
    variables = criterion.add_initial_params(variables)
    packed_inputs = encoder.PackedInputs(
        np.zeros((2, 50, 2)), np.zeros((2, 5, 2)), clip_indices, clip_indices
    )
    sampling_plan = objective.plan_epoch_sampling(keys, clip_indices, np.ones((2, 3)))
    batches = step.Batches(
        objective.EpochData(packed_inputs, clip_indices, *sampling_plan, 1.0, 1.0, 1.0),
        np.ones(2),
        3,
    )
    state = step.init_train_state.eval_shape(training_objective, variables)
    for text in lower_for_accelerators(
        lambda *arguments: step.run_steps(training_objective, *arguments), state, batches
    ):
        assert "stablehlo.while" in text


def test_features_lower_for_accelerators_at_the_highest_precision():
    def compute_features(waveform, key):
        energies = spectral.log_mel(waveform)
        frames = spectral.add_deltas(spectral.mfcc(energies))
        ubm = gmm.train_gmm(gmm.initial_gmm(key, frames, frames[:, 0] > 0, components=4), frames)
        clip_statistics = jax.vmap(lambda clip_frames: ivector.clip_statistics(ubm, clip_frames))(
            frames[None]
        )
        matrix = ivector.train_matrix(
            ivector.initial_matrix(key, components=4, width=60, rank=3), clip_statistics
        )
        projection = lda.fit_lda(energies, np.arange(len(energies)) % 2, classes=2)
        return lda.project(projection, energies), ivector.extract(
            ivector.extractor(matrix), clip_statistics
        )

    for text in lower_for_accelerators(compute_features, np.zeros(9000), jax.random.key(0)):
        matmul_lines = [line for line in text.splitlines() if "dot_general" in line]
        assert matmul_lines and all("HIGHEST" in line for line in matmul_lines)
