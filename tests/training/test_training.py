"""Training and scoring the networks of Systems 1 to 4, on synthetic inputs."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from asc_jax import schema
from asc_jax.errors import UserError
from asc_jax.models.mlp import Mlp
from asc_jax.models.resnet import ResNet
from asc_jax.storage.store import Store
from asc_jax.systems.contract import WarmStart
from asc_jax.systems.dual_input import encoder, objective, training
from asc_jax.systems.sizes import ScaledHyperparameters
from asc_jax.training import balancing, step

NETWORK = Mlp(3, width=32, layers=2)
CONFIG = schema.DualInputConfig(
    schema.DualInputFeatures(context=2),
    schema.LdaOptions(),
    schema.UbmOptions(),
    schema.IvectorOptions(),
    schema.DualInputNetwork(width=32, layers=2, score_stride=1),
    schema.BalancingOptions(),
    schema.DualInputTraining(
        epochs=4, pretrain_share=0, frame_share=1, min_steps=60, batch_size=64
    ),
)
SCALED_HYPERPARAMETERS = ScaledHyperparameters(8, 6, 0.1, rate=0.05, ivector_noise=0, frame_noise=0)
MEL_INPUT_COUNT = 20


def make_inputs(channel_count=1, *, seed=0, ivector_signal=1.0):
    """Returns 60 clips whose frames are weakly, and i-vectors strongly, class-dependent."""
    rng, labels = np.random.default_rng(seed), np.arange(60) % 3
    frames = [
        [rng.normal(0.1 * label, 1, (20 + label, 4)).astype("f4") for label in labels]
        for _ in range(channel_count)
    ]
    class_means = ivector_signal * np.tile(np.eye(3), 2)[labels]
    ivectors = class_means + rng.normal(0, 0.4, (channel_count, 60, 6))
    return training.LabelledInputs(encoder.pack_inputs(frames, ivectors.astype("f4")), labels)


def make_config(**train_overrides):
    return replace(CONFIG, train=replace(CONFIG.train, **train_overrides))


def train_networks(
    directory,
    config=CONFIG,
    scaled_hyperparameters=SCALED_HYPERPARAMETERS,
    training_set=None,
    **options,
):
    return training.train_networks(
        config,
        scaled_hyperparameters,
        ["mean"],
        training_set or make_inputs(),
        class_count=3,
        key=jax.random.key(0),
        checkpoints=Store(directory),
        **(options or {"validation_set": make_inputs(seed=1)}),
    )


def select_channel(tree, channel_index):
    return jax.tree.map(lambda leaf: leaf[channel_index], tree)


def assert_trees_close(actual, expected, **tolerances):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, **tolerances)


def test_balancing_cost_equalises_mel_and_ivector_influence(tmp_path):
    def measure_influence_ratio(alpha, beta):
        config = make_config(epochs=12, stop_converged=False)
        config = replace(config, balancing=schema.BalancingOptions(alpha, beta))
        variables, history = train_networks(tmp_path / str(alpha), config)
        assert history[11]["tuning_accuracy"] > 0.9
        influence = balancing.input_influence(variables["params"]["first"]["kernel"][0])
        return float(influence[:MEL_INPUT_COUNT].mean() / influence[MEL_INPUT_COUNT:].mean())

    assert measure_influence_ratio(alpha=0, beta=0) < 0.7
    assert 0.95 < measure_influence_ratio(alpha=1000, beta=100) < 1.05


@pytest.mark.parametrize("network", [NETWORK, ResNet(3, width=16, blocks=2)])
def test_vmapped_steps_match_per_channel_steps(network):
    config = replace(CONFIG, balancing=schema.BalancingOptions(alpha=10, beta=1))
    criterion = objective.build_criterion(config)
    hyperparameters = objective.Hyperparameters(network, criterion, context=2, batch_size=64)
    vmapped_objective = objective.build_objective(hyperparameters)
    packed_inputs, labels = make_inputs(3)
    labels = np.pad(labels, (0, len(packed_inputs.lengths) - 60), constant_values=-1)
    keys, rates = jax.random.split(jax.random.key(0), 3), np.array([0.05, 0.01, 0], "f4")
    variables = criterion.add_initial_params(objective.init_variables(network, keys, 26))
    initial_state = jax.device_get(step.init_train_state(vmapped_objective, variables))
    sampling = objective.plan_epoch_sampling(keys, labels, np.eye(3, dtype="f4"))
    batches = step.Batches(
        objective.EpochData(packed_inputs, labels, *sampling, 1.0, 1.0, 1.0), rates, 4
    )
    state, loss = step.run_steps(vmapped_objective, jax.tree.map(np.array, initial_state), batches)

    for index in range(3):
        channel_inputs = packed_inputs._replace(
            frames=packed_inputs.frames[index], ivectors=packed_inputs.ivectors[index]
        )
        channel_sampling = select_channel(sampling, index)
        data = objective.EpochData(channel_inputs, labels, *channel_sampling, 1.0, 1.0, 1.0)
        expected = step.run_steps(
            vmapped_objective._replace(member_axes=None),
            select_channel(initial_state, index),
            step.Batches(data, rates[index], 4),
        )
        assert_trees_close(select_channel((state, loss), index), expected, atol=1e-4)
    frozen_variables = select_channel(initial_state.variables, 2)  # its learning rate is 0
    assert_trees_close(select_channel(state.variables, 2), frozen_variables, rtol=0)


def test_step_applies_nesterov_momentum_and_decays_only_kernels():
    network, key = Mlp(3, 8, 1, 0.0), jax.random.key(1)
    sgd_objective = objective.build_objective(objective.Hyperparameters(network, weight_decay=0.5))
    sgd_objective = sgd_objective._replace(member_axes=None)
    inputs, labels = np.random.default_rng(0).normal(size=(9, 4)), np.arange(9) % 3
    variables = network.init(jax.random.key(0), inputs)

    def compute_loss(params):
        logits, _ = network.apply(
            variables | {"params": params}, inputs, True, rngs={"dropout": key}, mutable=True
        )
        return -jax.nn.log_softmax(logits)[np.arange(9), labels].mean()

    gradients = jax.jit(jax.grad(compute_loss))(variables["params"])
    state = step.init_train_state(sgd_objective, variables)
    state, _ = jax.jit(step.step, static_argnums=0)(
        sgd_objective, state, (inputs, labels), key, 0.1
    )
    for layer, name, decay in [("first", "kernel", 0.5), ("norm_0", "scale", 0)]:
        initial_value = variables["params"][layer][name]
        expected = initial_value - 0.1 * 1.9 * (gradients[layer][name] + decay * initial_value)
        np.testing.assert_allclose(state.variables["params"][layer][name], expected, atol=1e-5)


def test_pretraining_is_independent_of_the_ivectors(tmp_path):
    config = make_config(epochs=3, pretrain_share=1)
    scaled_hyperparameters = SCALED_HYPERPARAMETERS._replace(ivector_noise=1)

    def run_pretraining(training_signal, validation_signal):
        directory = tmp_path / str(training_signal)
        inputs = make_inputs(ivector_signal=training_signal)
        validation_set = make_inputs(seed=1, ivector_signal=validation_signal)
        _, history = train_networks(
            directory, config, scaled_hyperparameters, inputs, validation_set=validation_set
        )
        history = history[:2]  # the last epoch always uses the i-vectors
        variables, _ = train_networks(
            directory / "replay", config, scaled_hyperparameters, inputs, replay_history=history
        )
        return variables, history

    expected_variables, expected_history = run_pretraining(1, 1)
    variables, history = run_pretraining(-5, 3)
    assert_trees_close(variables, expected_variables, rtol=0)
    assert history == expected_history


def test_replayed_history_reproduces_the_network(tmp_path):
    config = make_config(epochs=30, duplication=True, patience=1, rate_drops=1)
    inputs, validation_set = (make_inputs(seed=seed, ivector_signal=0.3) for seed in (0, 1))
    expected_variables, history = train_networks(
        tmp_path, config, training_set=inputs, validation_set=validation_set
    )
    proportion_sums = [sum(row["duplication"]) for row in history]
    assert 2 < len(history) < 30
    np.testing.assert_allclose(proportion_sums, [0] + [1] * (len(history) - 1), rtol=1e-5)
    variables, _ = train_networks(
        tmp_path / "replay", config, training_set=inputs, replay_history=history
    )
    assert_trees_close(variables, expected_variables, rtol=0)


def test_warm_refit_equals_training_from_the_same_weights_with_half_the_steps(tmp_path):
    config = make_config(epochs=6, pretrain_share=0.3, patience=1, stop_converged=False)
    inputs, validation_set = (make_inputs(seed=seed, ivector_signal=0.3) for seed in (0, 1))
    first_variables, history = train_networks(
        tmp_path, config, training_set=inputs, validation_set=validation_set
    )
    variables, refit_history = train_networks(
        tmp_path / "refit", config, replay_history=history, first_fit_variables=first_variables
    )
    assert [row["rate"] for row in refit_history] == [row["rate"] for row in history[2:]]
    assert len({row["rate"] for row in refit_history}) > 1
    expected_variables, _ = train_networks(
        tmp_path / "expected",
        make_config(min_steps=30),
        replay_history=refit_history,
        warm_start=WarmStart({"network": first_variables}, ("mean",), has_same_classes=True),
    )
    assert_trees_close(variables, expected_variables, rtol=0)


def test_train_networks_rejects_a_non_finite_loss(tmp_path):
    with pytest.raises(UserError, match=r"not finite in epoch 1.*config\.train\.rate"):
        train_networks(tmp_path, scaled_hyperparameters=SCALED_HYPERPARAMETERS._replace(rate=1e9))


def test_score_clips_averages_the_frame_probabilities_of_each_clip():
    packed_inputs, keys = make_inputs(2).packed_inputs, jax.random.split(jax.random.key(0))
    variables = jax.vmap(lambda key: NETWORK.init(key, np.zeros((1, 26))))(keys)
    probabilities = objective.score_clips(NETWORK, variables, packed_inputs, context=2, stride=1)
    frames = np.pad(packed_inputs.frames[1, 41:63], ((2, 2), (0, 0)), mode="edge")
    inputs = [
        np.append(frames[start : start + 5], packed_inputs.ivectors[1, 2]) for start in range(22)
    ]
    logits = NETWORK.apply(select_channel(variables, 1), np.array(inputs))
    np.testing.assert_allclose(probabilities[1, 2], jax.nn.softmax(logits).mean(axis=0), atol=1e-6)
