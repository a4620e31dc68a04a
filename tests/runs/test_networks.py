"""End-to-end runs of the `mobile` config and of custom networks."""

import json
import runpy
import sys

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest

from asc_jax import UserError, load_model
from asc_jax.models import register_network
from asc_jax.systems import network_training
from tests.data import layouts
from tests.runs.harness import ROOT, read_predictions, read_results, run_command, train_system

EXAMPLE_PATH = ROOT / "examples/own_network.py"
WAVEFORMS = [
    layouts.generate_tone(class_index, 7, 32000, duration_s=1.37)[:, 0] for class_index in range(3)
]


@pytest.fixture(scope="module")
def mobile_run(tmp_path_factory, clip_table):
    workdir = tmp_path_factory.mktemp("mobile")
    flags = [f"--config.data.source={clip_table}", "--config.data.folds=1", f"--workdir={workdir}"]
    overrides = ["train.epochs=3", "train.batch_size=8", "protocol.refit=False"]
    exit_status = run_command(
        "--config=mobile", *flags, *(f"--config.{override}" for override in overrides), report=True
    )
    assert exit_status == 0
    return workdir


def test_mobile_trains_and_is_stored_as_float16(mobile_run):
    results = read_results(mobile_run)
    assert results["accuracy"] > 0.9
    leaves = jax.tree.leaves(
        load_model(mobile_run).ensemble.saved_model.folds[1].arrays["variables"]
    )
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float16)}
    parameter_count = sum(leaf.size for leaf in leaves)
    assert (results["complexity"]["parameters"], results["complexity"]["parameter_bytes"]) == (
        parameter_count,
        2 * parameter_count,
    )
    rows = [json.loads(line) for line in (mobile_run / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows] == [1, 2, 3] and "tuning_accuracy" in rows[0]


def test_mobile_is_gain_invariant(mobile_run):
    model = load_model(mobile_run)
    mixture = (WAVEFORMS[0] + WAVEFORMS[1]) * (np.arange(len(WAVEFORMS[0])) > 5000)
    prediction = model.predict([gain * mixture for gain in (1, 0.01, 5)], rate_hz=32000)
    log_probabilities = np.log(prediction.probabilities)
    np.testing.assert_allclose(log_probabilities, log_probabilities[[0, 0, 0]], atol=0.02)
    assert len(set(prediction.familiar)) == 1


def test_mobile_apply_is_differentiable_and_matches_onnx_export(mobile_run, tmp_path):
    model = load_model(mobile_run)
    expected = model.predict(WAVEFORMS, rate_hz=32000).probabilities
    np.testing.assert_allclose(
        jax.jit(jax.vmap(model.apply))(np.stack(WAVEFORMS)), expected, atol=1e-3
    )
    gradient = jax.jit(jax.grad(lambda waveform: jax.numpy.log(model.apply(waveform)[0])))(
        WAVEFORMS[1]
    )
    assert np.isfinite(gradient).all() and gradient.any()
    model.export(tmp_path / "a.onnx", window_s=1.37)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    actual = [session.run(None, {"wave": waveform})[0] for waveform in WAVEFORMS]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_example_network_trains_reports_macs_and_exports(clip_table, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(clip_table), str(tmp_path)])
    results = runpy.run_path(str(EXAMPLE_PATH), run_name="__main__")["results"]
    # A 0.5 s clip has 14 frames of 64 bands.
    convolution_macs = 9 * (7 * 32 * 8 + 4 * 16 * 8 * 16 + 2 * 8 * 16 * 32)
    assert results["complexity"]["macs_per_second"] == 2 * (convolution_macs + 8 * 32 * 3)
    assert results["accuracy"] > 0.9
    session = onnxruntime.InferenceSession(tmp_path / "plain.onnx")
    assert session.run(None, {"wave": WAVEFORMS[2][:16000]})[0].argmax() == 2


def test_training_converges_on_a_dataset_larger_than_the_pool(clip_table, tmp_path, monkeypatch):
    monkeypatch.setattr(network_training, "MAX_POOL_BYTES", 2 * 16 * 50)
    assert train_system("mobile", clip_table, tmp_path, train__epochs=6)["accuracy"] > 0.9


class UnpooledNetwork(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, log_mel, training):
        return nn.Dense(self.classes)(log_mel)


class NonstandardNetwork(nn.Module):
    """Uses `deterministic`, a custom RNG stream, slashes in parameter names, and bfloat16."""

    classes: int

    @nn.compact
    def __call__(self, log_mel, mask=None, *, deterministic):
        x = nn.WeightNorm(nn.Dense(8))(log_mel.mean(axis=1))
        x = nn.Dropout(0.1, rng_collection="paths")(x, deterministic)
        self.sow("intermediates", "hidden", x)
        return nn.Dense(self.classes, param_dtype=jax.numpy.bfloat16)(x)


def test_network_with_nonstandard_flax_conventions_trains_and_reloads(clip_table, tmp_path):
    register_network("nonstandard", NonstandardNetwork)
    results = train_system(
        "mobile", clip_table, tmp_path, network__name="nonstandard", data__folds=1
    )
    names, _, probabilities = read_predictions(tmp_path)
    prediction = load_model(tmp_path).predict([clip_table.parent / name for name in names])
    np.testing.assert_allclose(prediction.probabilities, probabilities, atol=1e-3)
    assert results["accuracy"] > 0.9


def test_train_rejects_logits_of_invalid_shape(clip_table, tmp_path):
    register_network("unpooled", UnpooledNetwork)
    with pytest.raises(UserError, match=r"output shape is \[2, 14, 3\].\n.*logits of \[2, 3\]"):
        train_system("mobile", clip_table, tmp_path, network__name="unpooled")


def test_distillation_override_without_a_teacher_is_rejected(capsys):
    assert run_command("--config=mobile", "--config.distil.temperature=3") == 1
    assert "config.teacher is not set" in capsys.readouterr().err
