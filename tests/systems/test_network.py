"""The network system's parts: `Mobile`, the sampler, the schedules, losses and optimisers."""

import jax
import numpy as np
import pytest
import scipy.signal

from asc_jax import UserError, schema
from asc_jax.complexity import count_macs
from asc_jax.models import mobile, register_network
from asc_jax.models.mobile import Mobile
from asc_jax.models.networks import NetworkAdapter
from asc_jax.systems import build_system, network_training
from asc_jax.training import step
from tests.runs import harness


def test_mobile_mac_count_matches_a_manual_count():
    # Per layer: positions x kernel x inputs x outputs, for 40 frames of 192 bands.
    expected_count = (
        20 * 48 * (2 * 4) * 2 * 16
        + 10 * 24 * 2 * 16 * 32
        + 10 * 24 * 5 * 32 * 32
        + 5 * 12 * 2 * 32 * 64
        + 2 * (5 * 12 * 5 * 64 * 64)
        + 4 * 2 * 64 * 10
    )
    network, inputs = Mobile(10), jax.ShapeDtypeStruct((1, 40, 192), np.float32)
    variables = jax.eval_shape(network.init, jax.random.key(0), inputs)
    assert count_macs(network.apply, variables, inputs) == expected_count == 4_428_800


@pytest.mark.parametrize("class_count, frame_count", [(10, 30), (15, 40), (20, 40)])
def test_mobile_is_within_the_dcase_size_and_mac_limits(class_count, frame_count):
    network, inputs = Mobile(class_count), jax.ShapeDtypeStruct((1, frame_count, 192), np.float32)
    variables = jax.eval_shape(network.init, jax.random.key(0), inputs)
    assert 2 * sum(leaf.size for leaf in jax.tree.leaves(variables)) <= 128_000
    assert count_macs(network.apply, variables, inputs) / (frame_count * 0.032) <= 30e6


def test_patch_and_neighbour_products_equal_scipy_correlations():
    rng = np.random.default_rng(0)
    inputs, kernel = rng.normal(size=(1, 6, 8, 1)), rng.normal(size=(2, 4))
    expected = scipy.signal.correlate2d(inputs[0, ..., 0], kernel, "valid")[::2, ::4]
    patches = mobile._extract_patches(inputs, 2, 4)[0]
    np.testing.assert_allclose(patches @ kernel.ravel(), expected, atol=1e-5)
    cross_kernel = np.array([[0, 2, 0], [4, 1, 5], [0, 3, 0]])
    expected = scipy.signal.correlate2d(inputs[0, ..., 0], cross_kernel, "same")
    neighbours = mobile._gather_neighbours(inputs)[0]
    np.testing.assert_allclose(neighbours @ np.arange(1, 6), expected, atol=1e-5)


@pytest.mark.parametrize("max_pool_bytes", [2**30, 4 * 60])
def test_clip_sampler_samples_evenly_in_bounded_pools(monkeypatch, max_pool_bytes):
    monkeypatch.setattr(network_training, "MAX_POOL_BYTES", max_pool_bytes)
    lengths = np.random.default_rng(0).integers(1, 12, 40)
    # Each clip's frames and target equal its index.
    clips = [
        {"log_mel": np.full((1, length, 2), index, np.float32)}
        for index, length in enumerate(lengths)
    ]
    targets = np.arange(40.0)[:, None]
    sources = [
        network_training.ClipSource(clips[rows], targets[rows], 0.5) for rows in np.s_[:10, 10:]
    ]
    sampler, sampled_indices = network_training.ClipSampler(sources, lengths, (4, 2)), []
    for pool, batches in sampler.sample_epoch(np.random.default_rng(0), 240, 1):
        assert pool.frames.nbytes <= max_pool_bytes + 4 * 11
        rows = batches[:, 0]
        clip_indices = np.array(pool.targets)[rows, 0].astype(int)
        np.testing.assert_array_equal(np.array(pool.means)[rows], clip_indices)
        np.testing.assert_array_equal(np.array(pool.lengths)[rows], lengths[clip_indices].clip(4))
        sampled_indices += clip_indices.tolist()
    assert np.bincount(sampled_indices).tolist() == [12] * 10 + [4] * 30


@pytest.mark.parametrize(
    "schedule, expected_rates",
    [
        ("cosine", [0, 1, 2, 1 + 0.5**0.5, 0]),
        ("linear", [0, 1, 2, 1.5, 0]),
        ("constant", [0, 1, 2, 2, 2]),
    ],
)
def test_learning_rates_follow_the_warmup_and_the_schedule(schedule, expected_rates):
    train = schema.NetworkTraining(schedule=schedule, learning_rate=2.0, warmup_share=0.2)
    rates = network_training.compute_learning_rates(train, np.array([0, 0.1, 0.2, 0.4, 1]))
    np.testing.assert_allclose(rates, expected_rates, atol=1e-5)
    train = schema.NetworkTraining(schedule=schedule, learning_rate=2.0, warmup_share=0.0)
    assert network_training.compute_learning_rates(train, np.array([1e-4])) == pytest.approx(
        [2], abs=1e-3
    )


@pytest.mark.parametrize(
    "optimiser, loss_name, initial_loss",  # the initial logits are 0
    [
        ("muon", "cross_entropy", np.log(3)),
        ("adamw", "focal", 4 / 9 * np.log(3)),
        ("lion", "sigmoid", 3 * np.log(2)),
        ("sgd", "cross_entropy", np.log(3)),
    ],
)
def test_optimiser_halves_the_loss(optimiser, loss_name, initial_loss):
    overrides = {"train__optimiser": optimiser, "train__loss": loss_name}
    config = schema.read_section(
        schema.NetworkConfig, harness.make_config("mobile", "", **overrides)
    )
    network, key, targets = harness.TinyNetwork(3), jax.random.key(0), np.eye(3)[np.arange(12) % 3]
    inputs = np.random.default_rng(0).normal(size=(12, 4, 3)) + 2 * targets[:, None]
    adapter = NetworkAdapter("tiny", harness.TinyNetwork, 3)
    objective = network_training.build_objective(adapter, lambda windows: windows, config, 4)
    state, losses = step.init_train_state(objective, network.init(key, inputs, True)), []
    run_step = jax.jit(lambda state: step.step(objective, state, (inputs, targets), key, 0.05))
    for _ in range(30):
        state, loss = run_step(state)
        losses.append(loss)
    assert losses[0] == pytest.approx(initial_loss, abs=1e-5) and losses[-1] < initial_loss / 2


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"network__name": "big"}, "choose from mobile.*\n.*register_network"),
        ({"train__optimiser": "adam"}, "choose from muon, adamw"),
        ({"augment__microphones": 2}, "from 0 to 1"),
        ({"protocol__tune_on": "test"}, "for the papers' systems"),
    ],
)
def test_build_system_rejects_invalid_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        build_system(harness.make_config("mobile", "", **overrides))


def test_register_network_rejects_instances_and_built_in_names():
    with pytest.raises(UserError, match="not an instance"):
        register_network("custom", Mobile(3))
    with pytest.raises(UserError, match="is reserved for a built-in"):
        register_network("mobile", harness.TinyNetwork)
