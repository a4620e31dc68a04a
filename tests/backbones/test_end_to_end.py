"""The end-to-end SoundNet system, on a small task of pure tones."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from asc_jax.backbones.soundnet import generate_random_weights
from asc_jax.errors import UserError
from asc_jax.storage import files
from asc_jax.systems import WarmStart, build_system, end_to_end
from asc_jax.training import register_loss, register_penalty, step
from tests.backbones import reference
from tests.backbones.tone_task import (
    build_tone_system,
    make_tone,
    make_tone_task,
)
from tests.systems.helpers import FitOutputs, make_task

pytestmark = pytest.mark.usefixtures("reduced_step_counts")


@pytest.fixture(scope="module")
def fine_tuning_run(tmp_path_factory):
    system = build_tone_system()
    task = make_tone_task(system, tmp_path_factory.mktemp("fit"), refit=True)
    return system, task, FitOutputs(system, task)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_extract_averages_conv7_over_segments():
    system = build_tone_system(fine_tune=False)
    size = system.segment_samples
    envelope = np.linspace(0, 1, 2 * size + 100, dtype=np.float32)
    waveform = reference.make_noise(len(envelope)) * envelope

    def embed_segment(segment):
        return reference.run_soundnet(system.assets, segment)["conv7"].mean(0)

    segments = waveform[:size], waveform[size : 2 * size], waveform[-size:]
    expected = np.average(list(map(embed_segment, segments)), axis=0, weights=[size, size, 100])
    features = system.extract(np.array_split(waveform[:, None], 5))
    reference.assert_layers_close(features, {"conv7": expected})
    expected = embed_segment(np.resize(waveform[-7:], size))
    reference.assert_layers_close(system.extract([waveform[-7:, None]]), {"conv7": expected})


def test_fine_tuning_updates_every_layer_and_preserves_the_assets(fine_tuning_run):
    system, task, outputs = fine_tuning_run
    assert system.feature_key is None
    assert_trees_equal(system.assets, generate_random_weights())
    for name, layer in outputs.arrays["soundnet"].items():
        assert (layer["kernel"] != system.assets["params"][name]["kernel"]).any()
    np.testing.assert_array_equal(outputs.validation_probabilities[0].argmax(1), task.tuning.labels)
    common_keys = {"phase", "member", "epoch", "loss", "rate"}
    assert {row["phase"]: set(row) for row in outputs.history} == {
        "tuning": common_keys | {"tuning_loss", "tuning_accuracy"},
        "refit": common_keys,
    }


def test_reloaded_model_scores_clips_of_any_length_independently(fine_tuning_run, tmp_path):
    system, _, outputs = fine_tuning_run
    files.write_tree(tmp_path / "model.npz", {"arrays": outputs.arrays, "assets": system.assets})
    tree = files.read_tree(tmp_path / "model.npz")
    reloaded_system = build_system(system.config, tree["assets"])
    waveforms = [make_tone(2, 1500), make_tone(1, 100_000), np.zeros((1, 2), np.float32)]
    clips = [reloaded_system.extract([waveform]) for waveform in waveforms]
    batch_scores = system.score(outputs.arrays, clips)
    clip_scores = [reloaded_system.score(tree["arrays"], [clip]) for clip in clips]
    assert_trees_equal(batch_scores, np.hstack(clip_scores))
    np.testing.assert_allclose(batch_scores.sum(-1), 1, rtol=1e-5)
    assert list(batch_scores[0, :2].argmax(1)) == [2, 1]


def test_resumed_fit_equals_uninterrupted_fit(fine_tuning_run, tmp_path, monkeypatch):
    system, _, expected = fine_tuning_run
    run_steps, calls = step.run_steps, []

    def run_steps_with_interrupt(*arguments):
        calls.append(arguments[0])
        if len(calls) == 2 * 16 + 3:
            raise KeyboardInterrupt
        return run_steps(*arguments)

    monkeypatch.setattr(step, "run_steps", run_steps_with_interrupt)
    monkeypatch.setattr(end_to_end, "MAX_CACHED_BYTES", 20_000)
    task = make_tone_task(system, tmp_path, refit=True)
    with pytest.raises(KeyboardInterrupt):
        FitOutputs(system, task)
    outputs = FitOutputs(system, task)
    assert_trees_equal(outputs.arrays, expected.arrays)
    assert outputs.history == expected.history
    assert len(calls) == (32 + 2 * 2) + 1 + (32 + 3 * expected.chosen["epochs"])


def test_config_without_the_newer_keys_trains_identically(fine_tuning_run, tmp_path):
    system, _, expected = fine_tuning_run
    config = copy.deepcopy(system.config).unlock()
    del config.augment, config.end_to_end.layers, config.end_to_end.pooling
    del config.train.layer_decay, config.train.frozen_fraction, config.train.frozen_epochs
    del config.train.accumulation_steps, config.train.rematerialise
    outputs = FitOutputs(build_system(config), make_tone_task(system, tmp_path))
    assert_trees_equal(outputs.validation_probabilities, expected.validation_probabilities)


def test_fit_selects_the_epoch_with_the_lowest_validation_loss(tmp_path):
    system = build_tone_system(fine_tune=False, epochs=4, learning_rate=1e-4)
    task = make_tone_task(system, tmp_path / "correct", refit=True)
    assert FitOutputs(system, task).chosen == {"epochs": 4}
    task = make_tone_task(system, tmp_path / "mislabelled", refit=True)
    mislabelled_set = task.tuning._replace(labels=(task.tuning.labels + 1) % 3)
    outputs = FitOutputs(system, task._replace(tuning=mislabelled_set))
    assert outputs.chosen == {"epochs": 1}
    assert [row["phase"] for row in outputs.history] == ["tuning"] * 4 + ["refit"]
    likelihoods = outputs.validation_probabilities[0, np.arange(6), mislabelled_set.labels]
    assert -np.log(likelihoods).mean() == pytest.approx(outputs.history[0]["tuning_loss"])
    assert set(outputs.arrays) == {"head", "centre", "scale"}


def test_fit_on_four_devices_matches_one_device(fine_tuning_run, tmp_path):
    _, _, outputs = fine_tuning_run
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.backbones.tone_task", tmp_path]
    stdout = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    assert stdout.strip() == b"4"
    probabilities = np.load(tmp_path / "scores.npy")
    np.testing.assert_allclose(probabilities, outputs.validation_probabilities, atol=1e-3)


def test_invalid_settings_divergence_and_long_clips_raise_user_errors(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"config\.train\.epochs is 0"):
        build_tone_system(epochs=0)
    diverging_system = build_tone_system(fine_tune=False, learning_rate=1e38)
    with pytest.raises(UserError, match="not finite in epoch 1"):
        FitOutputs(diverging_system, make_tone_task(diverging_system, tmp_path))
    monkeypatch.setattr(end_to_end, "MAX_SAMPLE_COUNT", 100)
    with pytest.raises(UserError, match="--window_s"):
        build_tone_system().extract([make_tone(0, 101)])


def test_fine_tuning_uses_the_warm_start_and_the_registered_objective(fine_tuning_run, tmp_path):
    """With a constant loss, only the arrays that the penalty depends on leave the warm start."""
    _, task, source = fine_tuning_run

    def compute_penalty(params, initial_params):
        assert set(params) == set(initial_params) == {"head", "soundnet"}  # in both stages
        return params["head"]["output"]["bias"].sum()

    register_loss("constant", lambda logits, targets: targets.sum(axis=1))
    register_penalty("bias_sum", compute_penalty)
    warm_start = WarmStart(source.arrays, source.members, has_same_classes=False)
    task = make_task(tmp_path, task.training, task.tuning, warm_start_loader=lambda _: warm_start)
    arrays = build_tone_system(loss="constant", penalty="bias_sum").fit(task).arrays
    for name in ("soundnet", "centre", "scale"):
        assert_trees_equal(arrays[name], source.arrays[name])
    assert_trees_equal(arrays["head"]["hidden"], source.arrays["head"]["hidden"])
    output_layer = arrays["head"]["output"]
    assert (output_layer["kernel"] == 0).all() and (output_layer["bias"] < 0).all()
