"""Runs with a custom objective, a custom Linen or NNX network, or a warm start."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx

from asc_jax import Classifier, UserError, load_dataset, load_model, read_run
from asc_jax.analysis import compare_runs
from asc_jax.models import register_network
from asc_jax.models.networks import NetworkAdapter
from asc_jax.storage import store
from asc_jax.storage.models import read_model
from asc_jax.training import criterion, register_loss, register_penalty
from tests.data import layouts
from tests.runs import harness
from tests.runs.harness import CLASSES, read_predictions, run_command, train_system

SINGLE_FIT = {"data__folds": 1, "protocol__refit": False}


class NnxNetwork(nnx.Module):
    """Has dropout, batch statistics and a list of layers."""

    def __init__(self, *, classes, bands, rngs):
        self.layers = nnx.List(
            [nnx.Linear(bands, 8, use_bias=False, rngs=rngs), nnx.Linear(8, classes, rngs=rngs)]
        )
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x, training):
        x = self.norm(self.layers[0](x.mean(axis=1) if x.ndim == 3 else x))
        return self.layers[1](self.dropout(x, deterministic=not training))


class LinenClassifier(nn.Module):
    """Has no batch statistics, and no layer named "first" or "output"."""

    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(8)(x)))
        return nn.Dense(self.classes)(x)


register_network("nnx", NnxNetwork)
register_network("linen", LinenClassifier)


def read_variables(workdir, fold_number=1):
    return read_model(workdir).folds[fold_number].arrays["variables"]


def write_table(clip_table, path, labels):
    """Copies the rows of `clip_table` whose label is a key of `labels`, with that key's value."""
    header, *rows = (line.split(",") for line in clip_table.read_text().splitlines())
    rows = [
        [clip_table.parent / name, labels[label], *cells]
        for name, label, *cells in rows
        if label in labels
    ]
    return layouts.write_rows(path, [header, *rows], ",")


def test_config_file_penalty_is_compared_and_its_edit_prevents_resuming(
    get_trained_run, clip_table, tmp_path, capsys, monkeypatch
):
    config_path = shutil.copy(harness.ROOT / "examples/own_penalty.py", tmp_path / "config.py")
    _, *flags = harness.make_flags("sys4", clip_table, protocol__refit=False)
    flags.append(f"--config={config_path}")
    assert run_command(*flags, f"--workdir={tmp_path}/a") == 0
    assert run_command(*flags, f"--workdir={tmp_path}/b", "--config.seed=1") == 0
    assert run_command(*flags, f"--workdir={tmp_path}/c", "--config.seed=2", "--job=1") == 0
    harness.replace_in_file(config_path, ".var()", ".std()")
    assert run_command(*flags, f"--workdir={tmp_path}/c", "--config.seed=2") == 1
    assert "differs in the penalty 'norm_variance'" in capsys.readouterr().err
    assert run_command(*flags, f"--workdir={tmp_path}/c", "--config.seed=2", "--overwrite") == 0

    monkeypatch.setattr(criterion.PENALTIES, "registered_components", {})
    runs = {name: read_run(tmp_path / name) for name in "abc"}
    systems = compare_runs(runs | {"built-in": read_run(get_trained_run("sys4"))})["systems"]
    assert [system["runs"] for system in systems] == [["a", "b"], ["c"], ["built-in"]]
    assert "penalty=norm_variance" in systems[0]["name"] and "penalty_hash=" in systems[0]["name"]
    names, labels, _ = read_predictions(tmp_path / "a")
    assert load_model(tmp_path / "a").predict(clip_table.parent / names[0]).labels == labels[:1]
    assert run_command(*flags, "--config.balancing.alpha=1") == 1
    assert "since config.train.penalty is norm_variance" in capsys.readouterr().err


@pytest.mark.parametrize("config_name", ["mobile", "sys3"])
def test_training_minimises_the_registered_loss_plus_the_penalty(clip_table, tmp_path, config_name):
    """The loss has a constant value, so only the penalty moves the bias: to 1, from 0."""

    def compute_penalty(params, initial_params, *, layer):
        return jnp.square(params[layer]["bias"] - initial_params[layer]["bias"] - 1).sum()

    register_loss("constant", lambda logits, targets: 7 * targets.sum(axis=1))
    register_penalty("bias", compute_penalty)
    layer = "output" if config_name == "sys3" else "Dense_0"
    overrides = {"train__loss": "constant", "train__penalty": "bias", "penalty__layer": layer}
    train_system(config_name, clip_table, tmp_path, train__epochs=6, **overrides, **SINGLE_FIT)
    arrays = read_model(tmp_path).folds[1].arrays
    variables = arrays["network" if config_name == "sys3" else "variables"]
    assert set(variables) == {"params", "batch_stats"}
    np.testing.assert_allclose(variables["params"][layer]["bias"], 1, atol=0.1)
    assert read_run(tmp_path).folds[0].history[-1]["loss"] == pytest.approx(7, abs=0.05)


def test_nnx_adapter_matches_the_stateful_module():
    key, inputs = jax.random.key(0), np.random.default_rng(0).normal(3, 1, (64, 5))
    module = NnxNetwork(classes=3, bands=5, rngs=nnx.Rngs(key))
    adapter = NetworkAdapter("nnx", NnxNetwork, 3)
    variables = adapter.init(key, inputs)
    options = {"training": True, "mutable": ["batch_stats"]}
    (first_logits, statistics), (repeated_logits, _), (other_logits, _) = (
        adapter.apply(variables, inputs, rngs={"dropout": jax.random.key(seed)}, **options)
        for seed in (1, 1, 2)
    )
    assert (first_logits == repeated_logits).all() and (first_logits != other_logits).any()
    module(inputs, training=True)
    module.eval()
    logits = adapter.apply(variables | statistics, inputs)
    np.testing.assert_allclose(logits, module(inputs, training=False), atol=1e-5)


@pytest.mark.parametrize(
    "config_name, key", [("mobile", "network__name"), ("sys3", "network__kind")]
)
def test_nnx_network_trains_resumes_is_counted_and_exports(
    clip_table, tmp_path, monkeypatch, config_name, key
):
    overrides = {key: "nnx", **SINGLE_FIT}
    results = train_system(config_name, clip_table, tmp_path / "complete", report=True, **overrides)
    assert results["accuracy"] > 0.9 and results["complexity"]["macs_per_second"] > 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "CHECKPOINT_INTERVAL_S", 0)
        harness.inject_write_error(patch, "/epochs/", 2, KeyboardInterrupt())
        train_system(config_name, clip_table, tmp_path / "resumed", **overrides)
    assert list(tmp_path.glob("resumed/unfinished/**/epochs/*.npz"))
    train_system(config_name, clip_table, tmp_path / "resumed", **overrides)
    np.testing.assert_equal(
        *(read_predictions(tmp_path / name) for name in ("resumed", "complete"))
    )
    if config_name != "mobile":
        assert results["mel_to_ivector_ratio"] == pytest.approx(1, abs=0.1)  # It was balanced.
        return
    assert results["complexity"]["parameters"] == 16 * 8 + 4 * 8 + 8 * 3 + 3
    assert results["complexity"]["macs_per_second"] == 2 * (16 * 8 + 8 * 3)
    assert (read_variables(tmp_path / "resumed")["batch_stats"]["norm"]["var"] != 1).all()
    model = load_model(tmp_path / "resumed")
    model.export(tmp_path / "model.onnx", window_s=0.5)
    waveform = layouts.generate_tone(2, 7, 32000, duration_s=0.5)[:, 0]
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"wave": waveform})
    expected = model.predict(waveform, rate_hz=32000).probabilities[0]
    np.testing.assert_allclose(outputs[0], expected, atol=1e-3)


def test_linen_network_without_statistics_trains_on_the_dual_input(clip_table, tmp_path):
    results = train_system("sys3", clip_table, tmp_path, network__kind="linen", **SINGLE_FIT)
    assert results["accuracy"] > 0.9
    names, _, probabilities = read_predictions(tmp_path)
    prediction = load_model(tmp_path).predict(clip_table.parent / names[0])
    np.testing.assert_allclose(prediction.probabilities, probabilities[:1], atol=1e-3)


def test_incompatible_module_error_states_the_expected_signature():
    class Network(nnx.Module):
        def __init__(self, output_count, rngs): ...

    signature = r"cls\(classes=3, bands=5, rngs=rngs\) in NNX.*\[2, 4, 5\] to logits of \[2, 3\]"
    with pytest.raises(UserError, match=f"network 'mine' failed.*'classes'.*\n.*{signature}"):
        NetworkAdapter("mine", Network, 3).init(jax.random.key(0), np.zeros((2, 4, 5)))
    with pytest.raises(UserError, match="not an instance"):
        register_network("mine", Network(3, None))


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory, clip_table):
    workdir = tmp_path_factory.mktemp("initial")
    train_system("mobile", clip_table, workdir, network__name="nnx", data__folds=1)
    return workdir


@pytest.fixture(scope="module")
def other_table(tmp_path_factory):
    return harness.write_dataset(tmp_path_factory.mktemp("other"), prefix="other")


def train_without_updates(source, workdir, initial_run, **overrides):
    overrides = {"network__name": "nnx", "train__learning_rate": 0, "data__folds": 1} | overrides
    return train_system("mobile", source, workdir, init_from=initial_run, **overrides)


def test_warm_start_copies_all_weights_without_validation_leakage_in_the_first_fit(
    clip_table, initial_run, tmp_path
):
    rotated_labels = dict(zip(CLASSES, np.roll(CLASSES, 1), strict=True))
    source = write_table(clip_table, tmp_path / "rotated.csv", rotated_labels)
    results = train_without_updates(source, tmp_path / "run", initial_run)
    np.testing.assert_equal(read_variables(tmp_path / "run"), read_variables(initial_run))
    # The first fit started from a source that was retrained, and so on the rotated labels.
    assert results["accuracy"] < 0.1 and results["tuning_accuracy"] > 0.9


@pytest.mark.parametrize("new_labels", [["a", "b"], ["a", "b", "c"]])
def test_warm_start_replaces_the_output_layer_for_other_classes(
    clip_table, initial_run, tmp_path, new_labels
):
    source = write_table(
        clip_table, tmp_path / "t.csv", dict(zip(CLASSES, new_labels, strict=False))
    )
    train_without_updates(source, tmp_path / "run", initial_run)
    layers, initial_layers = (
        read_variables(workdir)["params"]["layers"] for workdir in (tmp_path / "run", initial_run)
    )
    np.testing.assert_equal(layers["0"], initial_layers["0"])
    assert layers["1"]["bias"].tolist() == [0] * len(new_labels)
    assert initial_layers["1"]["bias"].any()


def test_warm_start_of_system_4_reuses_the_encoders(get_trained_run, other_table, tmp_path):
    source_run = get_trained_run("sys4")
    overrides = {"init_from": source_run, "train__rate": 1e-9, **SINGLE_FIT}
    train_system("sys4", other_table, tmp_path, **overrides)
    fold, source_fold = (read_model(workdir).folds[1] for workdir in (tmp_path, source_run))
    np.testing.assert_equal(fold.arrays["encoders"], source_fold.arrays["encoders"])
    params = (model.arrays["network"]["params"] for model in (fold, source_fold))
    jax.tree.map(lambda *arrays: np.testing.assert_allclose(*arrays, atol=1e-5), *params)
    assert set(source_fold.trained_on) < set(fold.trained_on)  # for later leakage checks


def test_warm_start_from_a_run_trained_on_test_clips_is_rejected(clip_table, initial_run, tmp_path):
    with pytest.raises(UserError, match=r"trained on 18 of the test clips of fold 2") as error:
        train_without_updates(clip_table, tmp_path / "run", initial_run, data__folds=2)
    assert f"the init_from run {initial_run}" in str(error.value)
    assert not (tmp_path / "run").exists()


def test_incompatible_warm_start_is_rejected(get_trained_run, clip_table, initial_run, tmp_path):
    with pytest.raises(UserError, match=r"has config\.features\.bands=16, .* this run's 20"):
        train_without_updates(clip_table, tmp_path, initial_run, features__bands=20)
    with pytest.raises(UserError, match=r"has config\.system='dual_input'"):
        train_without_updates(clip_table, tmp_path, get_trained_run("sys4"))
    flags = harness.make_flags("mobile", clip_table, init_from=initial_run)
    assert run_command(*flags, f"--workdir={initial_run}", "--overwrite") == 1
    assert read_variables(initial_run)


def test_classifier_starts_from_a_run(other_table, initial_run):
    overrides = harness.make_overrides(
        "mobile", "", network__name="nnx", train__learning_rate=0, init_from=initial_run
    )
    del overrides["data.source"]
    paths, labels, *_ = zip(*load_dataset(other_table), strict=True)
    model = Classifier("mobile", overrides=overrides).fit(paths, labels).model_
    variables = model.ensemble.saved_model.folds[0].arrays["variables"]
    np.testing.assert_equal(variables, read_variables(initial_run))
