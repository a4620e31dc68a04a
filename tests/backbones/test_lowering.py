"""The jitted steps lower for accelerators in float32, with matmuls at the highest precision."""

import functools

import jax
import numpy as np
import pytest

from asc_jax import devices, get_config
from asc_jax.backbones import ast, batching, soundnet, whisper, yamnet
from asc_jax.models.ast import Ast
from asc_jax.models.transfer import ClassifierHead
from asc_jax.models.whisper import WhisperEncoder
from asc_jax.storage.weights import unpack_yamnet_variables
from asc_jax.systems import build_system
from asc_jax.systems.end_to_end_training import Batch, build_objective
from asc_jax.training import step
from asc_jax.training.criterion import Criterion


@pytest.fixture(autouse=True)
def mock_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: 2**36)


def assert_lowers(function, *arguments, **static_arguments):
    export_function = jax.export.export(function, platforms=("cuda", "tpu"))
    mlir = export_function(*arguments, **static_arguments).mlir_module()
    lines = mlir.splitlines()
    contraction_lines = [
        line for line in lines if ".dot_general " in line or ".convolution(" in line
    ]
    assert contraction_lines
    assert all("HIGHEST" in line for line in contraction_lines)
    assert "f64" not in mlir
    assert "callback" not in mlir
    return mlir


def assert_step_lowers(function, variables, window, pooling):
    batch = (np.stack([array, array]) for array in window)
    return assert_lowers(batching.run_step, function, (pooling,), variables, *batch)


def test_soundnet_pooling_lowers_for_accelerators():
    window = next(soundnet.split_windows([np.zeros((500_000, 1), np.float32)]))
    mlir = assert_step_lowers(
        soundnet.pool_window, soundnet.generate_random_weights(), window, "mean_std"
    )
    assert mlir.count(".convolution(") == 2 * 7  # platforms times layers


def test_yamnet_pooling_lowers_for_accelerators():
    window = next(yamnet.split_windows([np.zeros((16_000, 1), np.float32)]))
    variables = unpack_yamnet_variables(yamnet.generate_random_weights())
    mlir = assert_step_lowers(yamnet.pool_window, variables, window, "sum")
    assert mlir.count(".convolution(") == 2 * 14


def test_ast_pooling_lowers_for_accelerators():
    module = Ast(layer_count=1)
    window = next(ast.split_windows(module, [np.zeros((80_000, 1), np.float32)]))
    variables = jax.eval_shape(module.init, jax.random.key(0), window[0])
    assert_step_lowers(functools.partial(ast.pool_window, module), variables, window, "mean_std")


def test_whisper_pooling_lowers_for_accelerators():
    window = next(whisper.split_windows([np.zeros((80_000, 1), np.float32)]))
    variables = jax.eval_shape(WhisperEncoder(layers=1).init, jax.random.key(0), window[0])
    assert_step_lowers(whisper.pool_window, variables, window, "max")


@pytest.mark.parametrize("config_name", ["soundnet_end_to_end", "finetune"])
def test_fine_tuning_step_lowers_for_accelerators(config_name):
    system = build_system(get_config(config_name, {"backbone.weights": "random"}))
    encoder, backbone_variables = system.encoder, dict(system.backbone.variables)
    head = ClassifierHead(3, dropout=0.3)
    mean = np.ones(sum(encoder.get_statistic_widths(backbone_variables)), "f")
    params = {encoder.backbone_name: backbone_variables.pop("params")}
    params["head"] = jax.eval_shape(head.init, jax.random.key(0), mean)["params"]
    variables = {"params": params, "backbone": backbone_variables, "centre": mean, "scale": mean}
    seeds = np.zeros(2 * jax.device_count(), np.int32)
    frames = jax.eval_shape(encoder.compute_input, backbone_variables, np.zeros(16_000, "f"))
    inputs, targets = np.zeros((len(seeds), *frames.shape), "f"), np.zeros((len(seeds), 3), "f")
    objective = build_objective(head, Criterion(), 0.1, encoder)
    assert_lowers(
        step.run_steps,
        objective,
        step.init_train_state.eval_shape(objective, variables),
        step.Batches((Batch(inputs, targets, seeds.astype("f"), seeds), None), 1e-3),
        sharding=devices.get_batch_sharding(),
    )
