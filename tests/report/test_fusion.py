import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, special

from asc_jax import fusion, metrics
from asc_jax.fusion import Fusion


def make_random_scores(seed, member_count=3, clip_count=8, class_count=4):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(class_count), (member_count, clip_count)).astype("f4")


@given(st.integers(0, 99), st.integers(1, 49), st.integers(2, 50))
def test_fuse_with_equal_weights_equals_mean(seed, member_count, class_count):
    scores = make_random_scores(seed, member_count, 5, class_count)
    actual = fusion.fuse(scores, fusion.equal(member_count))
    np.testing.assert_array_equal(actual, scores.mean(axis=0))


def test_fuse_matches_closed_form_with_weights_and_temperature():
    scores = np.array([[[0.8, 0.2, 0.0]], [[0.0, 1.0, 0.0]]])
    probabilities = fusion.fuse(scores, Fusion(np.array([0.75, 0.25]), 0.5))
    np.testing.assert_allclose(probabilities, [[0.36 / 0.52, 0.16 / 0.52, 0]])


def test_fuse_and_majority_vote_under_jit_and_vmap_match_numpy():
    batch = np.stack([make_random_scores(seed) for seed in range(3)])
    parameters = Fusion(np.array([0.2, 0.3, 0.5]), np.array(1.7))
    probabilities = jax.jit(jax.vmap(fusion.fuse, (0, None)))(batch, parameters)
    expected = [fusion.fuse(scores, parameters) for scores in batch]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    votes = jax.jit(jax.vmap(fusion.majority_vote))(batch)
    np.testing.assert_array_equal(votes, [fusion.majority_vote(scores) for scores in batch])


def test_fuse_gradient_matches_finite_differences_with_zero_probability_class():
    scores = np.pad(make_random_scores(0), ((0, 0), (0, 0), (0, 1)))

    def sum_first_class(parameters):
        return fusion.fuse(scores, Fusion(parameters[1:], parameters[0]))[:, 0].sum()

    parameters = np.array([1.0, 0.2, 0.3, 0.5])
    expected = optimize.approx_fprime(parameters, sum_first_class, 1e-7)
    actual = jax.jit(jax.grad(sum_first_class))(jnp.asarray(parameters))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_majority_vote_uses_summed_scores_only_to_break_ties():
    majority_scores = np.array([[[0.4, 0.3, 0.3]], [[0.4, 0.3, 0.3]], [[0.0, 0.0, 1.0]]])
    assert fusion.majority_vote(majority_scores).tolist() == [0]
    # Class 0 has the highest sum but no vote.
    tied_scores = np.array([[[0.45, 0.55, 0.0]], [[0.4, 0.0, 0.6]]])
    assert fusion.majority_vote(tied_scores).tolist() == [2]


def test_learn_recovers_temperature_and_downweights_uninformative_member():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)
    scores = special.softmax([logits / 2, rng.normal(size=logits.shape)], axis=-1)
    parameters = fusion.learn(scores, labels)
    assert parameters.weights[0] > 0.95
    assert parameters.temperature == pytest.approx(0.5, abs=0.05)
    assert metrics.compute_log_loss(fusion.fuse(scores, parameters), labels) == pytest.approx(
        metrics.compute_log_loss(special.softmax(logits, axis=-1), labels), abs=0.005
    )


@pytest.mark.parametrize("clip_count", [10, 60])
@pytest.mark.parametrize("margin", [1.0, 3.0, 200.0])
def test_learn_is_regularised_on_small_separable_sets(clip_count, margin):
    labels = np.arange(clip_count) % 10
    margins = margin * np.linspace(0.8, 1.2, 15)[:, None, None]
    scores = special.softmax(margins * np.eye(10)[labels], axis=-1).astype("f4")
    parameters = fusion.learn(scores, labels)
    assert 0.15 < parameters.temperature < 2
    assert parameters.weights.max() / parameters.weights.min() < 2


def test_learn_is_finite_with_zero_probability_class():
    scores = np.pad(make_random_scores(0, 15, 10, 9), ((0, 0), (0, 0), (0, 1)))
    probabilities = np.asarray(fusion.fuse(scores, fusion.learn(scores, np.arange(10))))
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-6)
    assert not probabilities[:, 9].any()
