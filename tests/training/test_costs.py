"""The balancing cost, data duplication and the plateau schedule, against worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.metrics import confusion_matrix
from asc_jax.systems.dual_input import objective
from asc_jax.training import schedule
from asc_jax.training.balancing import balancing_cost
from asc_jax.training.duplication import clip_copies, duplication_proportions

# The inputs' influences are 2, 1 and 3, with mean 2 and variance 2/3.
KERNEL = np.array([[1.0, -3.0], [-0.5, 1.5], [4.0, -2.0]])


def test_balancing_cost_matches_worked_values():
    assert balancing_cost(KERNEL, KERNEL, alpha=3, beta=10) == pytest.approx(2)
    assert balancing_cost(KERNEL, KERNEL / 2, alpha=3, beta=10) == pytest.approx(2)
    assert balancing_cost(KERNEL, 2 * KERNEL, alpha=3, beta=10) == pytest.approx(2 + 10 * (4 - 2))
    assert balancing_cost(KERNEL, 2 * KERNEL) == pytest.approx(2000 / 3 + 200)
    signed_cost = balancing_cost(KERNEL, 2 * KERNEL, alpha=0, beta=6, signed=True)
    assert signed_cost == pytest.approx(6 * (2 / 6 - 1 / 6), rel=1e-5)


def test_balancing_cost_gradient_matches_the_analytic_gradient():
    # BF1 contributes 2 * (influence - 2) / 3 * sign / 2, and BF2 contributes -sign / 6.
    gradient = jax.grad(balancing_cost)(KERNEL, 2 * KERNEL, alpha=3, beta=12)
    np.testing.assert_allclose(gradient, np.array([[0, 0], [1, -1], [1, -1]]) - 2 * np.sign(KERNEL))


@given(st.integers(0, 1000))
def test_balancing_cost_is_invariant_to_signs_and_input_order_under_vmap(seed):
    rng = np.random.default_rng(seed)
    kernel = rng.normal(size=(5, 4))
    kernels = np.stack([kernel, rng.permutation(kernel) * rng.choice([-1, 1], (5, 4))])
    costs = jax.vmap(balancing_cost, (0, None))(kernels, np.ones((5, 4)))
    expected = 1000 * np.abs(kernel).mean(1).var() + 100 * max(0, 1 - np.abs(kernel).mean())
    np.testing.assert_allclose(costs, expected, rtol=1e-4)


def test_duplication_proportions_count_errors_by_true_class():
    labels, predictions = [0, 0, 1, 1, 1, 2], [0, 1, 0, 2, 2, 2]
    proportions = duplication_proportions(labels=labels, predictions=predictions, class_count=3)
    np.testing.assert_allclose(proportions, [1 / 4, 3 / 4, 0])
    compute_proportions = jax.jit(duplication_proportions, static_argnames="class_count")
    labels = np.array(labels)
    proportions = compute_proportions(labels=labels, predictions=labels, class_count=3)
    np.testing.assert_array_equal(proportions, 0)


@given(st.integers(0, 1000))
def test_duplication_proportions_equal_each_channels_error_histogram(seed):
    labels, *predictions = np.random.default_rng(seed).integers(0, 4, (3, 30))
    proportions = duplication_proportions(
        labels=labels, predictions=np.stack(predictions), class_count=5
    )
    counts = np.array([np.bincount(labels[row != labels], minlength=5) for row in predictions])
    np.testing.assert_allclose(proportions, counts / counts.sum(1, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize(
    "call_function",
    [
        lambda: duplication_proportions(np.eye(3)),
        lambda: duplication_proportions(confusion=np.eye(3)),
        lambda: confusion_matrix(np.arange(3), np.arange(3), 3),
        lambda: confusion_matrix(predicted=np.arange(3), labels=np.arange(3), classes=3),
    ],
)
def test_calls_that_assume_a_transposed_confusion_matrix_raise_type_error(call_function):
    with pytest.raises(TypeError, match="argument"):
        call_function()


@given(st.integers(0, 1000))
def test_clip_copies_duplicates_the_exact_proportion_of_each_class(seed):
    labels = np.random.default_rng(seed).permutation([0] * 10 + [1] * 20 + [2] * 5 + [-1] * 5)
    samples = [
        np.asarray(jax.jit(clip_copies)(key, labels, np.array([0.3, 0.7, 0])))
        for key in jax.random.split(jax.random.key(seed))
    ]
    for multiplicities in samples:
        assert [multiplicities[labels == label].sum() for label in (0, 1, 2, -1)] == [13, 34, 5, 0]
        assert set(multiplicities[labels >= 0]) == {1, 2}
    assert (samples[0] != samples[1]).any()


def test_sample_frame_indices_follows_the_weights_and_stays_within_each_clip():
    weights, lengths = np.array([1, 2, 0, 1, 0]), jnp.array([1, 50, 0, 3, 0])
    clip_indices, frame_indices = objective.sample_frame_indices(
        jax.random.key(0), weights, lengths, batch_size=20_000
    )
    np.testing.assert_allclose(np.bincount(clip_indices, minlength=5) / 5000, weights, atol=0.05)
    sampled_frames = [set(frame_indices[clip_indices == index].tolist()) for index in (0, 3)]
    assert sampled_frames == [{0}, {0, 1, 2}]


def test_oversampling_applies_only_to_classes_under_a_quarter_of_the_largest():
    labels = jnp.repeat(np.arange(4), np.array([400, 100, 99, 4]))
    factors = objective.compute_oversampling_factors(labels, 4)
    assert [set(factors[labels == label].tolist()) for label in range(4)] == [{1}, {1}, {2}, {25}]


def test_plateau_schedule_decays_per_channel_and_stops_at_the_fifth_plateau():
    state, rates = schedule.init_plateau_state(0.01, 2), []
    for epoch in range(17):
        state = schedule.update_plateau_state(state, np.array([1.0, 1 / (epoch + 1)]))
        rates.append(state.learning_rate)
    stalled_channel_rates, improving_channel_rates = np.transpose(rates)
    expected_rates = np.repeat(0.01 / 5.0 ** np.arange(5), 3)
    np.testing.assert_allclose(stalled_channel_rates[:15], expected_rates, rtol=1e-5)
    assert stalled_channel_rates[15:].tolist() == [0, 0]
    np.testing.assert_allclose(improving_channel_rates, 0.01)


@pytest.mark.parametrize(
    ("losses", "expected_decay_counts"),
    [
        ([5, 6, 6, 6, 6, 1], [0, 0, 1, 1, np.inf, np.inf]),
        ([5, 4.99, 4.98, 4.97, 4.96], [0, 0, 1, 1, np.inf]),
        ([5, 4.97, 4.94, 4.91, 4.88], [0, 0, 0, 0, 0]),
        ([-1e-7] * 5, [0, 0, 1, 1, np.inf]),
        ([5, 6, 6, 6, 4, 6, 6, 6, 6], [0, 0, 1, 1, 1, 1, 2, 2, np.inf]),
    ],
)
def test_plateau_schedule_stops_when_a_decay_gives_no_lower_loss(losses, expected_decay_counts):
    state, rates = schedule.init_plateau_state(1.0, 1), []
    for loss in losses:
        state = schedule.update_plateau_state(
            state, np.array([loss], np.float32), patience=2, stop_converged=True
        )
        rates.append(state.learning_rate[0])
    np.testing.assert_allclose(rates, 0.2 ** np.array(expected_decay_counts), rtol=1e-6)
