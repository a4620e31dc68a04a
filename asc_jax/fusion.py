"""Late fusion of the probabilities of ensemble members: channels, layers or runs.

`fuse` and `majority_vote` return NumPy arrays for NumPy inputs. All functions support `jit` and
`vmap`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array, compute_detached_max, get_namespace

_STEP_COUNT = 300
_PROBABILITY_FLOOR = 1e-6  # bounds the loss of a clip that every member misclassifies


class Fusion(NamedTuple):
    """The parameters of a weighted mean of probabilities.

    Attributes:
      weights: The members' weights, `[members]`, which sum to 1.
      temperature: A scalar. A value below 1 sharpens the distribution, and one above 1 flattens it.
    """

    weights: Array
    temperature: Array


def equal(members: int) -> Fusion:
    """Returns equal weights: Jung et al.'s score ensemble, Singh et al.'s "maximum likelihood"."""
    return Fusion(np.full(members, 1 / members, np.float32), np.ones((), np.float32))


def fuse(probabilities: Array, fusion: Fusion) -> Array:
    """Computes the weighted mean, raises it to the power of 1 / temperature, and renormalises it.

    Args:
      probabilities: The members' probabilities, `[members, clips, classes]`.
      fusion: The weights and the temperature, such as those of `learn`.

    Returns:
      The fused probabilities, `[clips, classes]`. A mean probability of 0 remains 0.
    """
    xp = get_namespace(probabilities, *fusion)
    # In this form, equal weights and a temperature of 1 multiply by exactly 1.
    weights = xp.asarray(fusion.weights)
    weights = weights / weights.max()
    mean = (weights[:, None, None] * probabilities).sum(axis=0) / weights.sum()
    is_positive = mean > 1e-30
    ratios = xp.where(is_positive, mean, 1) / xp.where(is_positive, compute_detached_max(mean), 1)
    scores = mean * xp.exp((1 / fusion.temperature - 1) * xp.log(ratios))
    return scores * (mean.sum(-1, keepdims=True) / scores.sum(-1, keepdims=True))


def majority_vote(probabilities: Array) -> Array:
    """Selects the class that most members rank first, as in Singh et al. (2018), section III.

    Args:
      probabilities: The members' probabilities, `[members, clips, classes]`.

    Returns:
      Class indices, `[clips]`. A tie is broken by the sum of the probabilities.
    """
    xp = get_namespace(probabilities)
    votes = (probabilities.argmax(-1)[..., None] == xp.arange(probabilities.shape[-1])).sum(axis=0)
    has_max_votes = votes == votes.max(-1, keepdims=True)
    return xp.where(has_max_votes, probabilities.sum(axis=0), -1).argmax(-1)


@jax.jit
def learn(
    probabilities: Array,
    labels: Array,
    *,
    weight_spread: float = 1.0,
    temperature_spread: float = 0.5,
) -> Fusion:
    """Fits the maximum a posteriori weights and temperature on held-out predictions.

    The log weights and the log temperature have normal priors centred on equal weights and a
    temperature of 1, which dominate when there are few clips. As in Platt scaling, the target of
    the true class is `(clips + 1) / (clips + 2)`, so a small set without errors does not produce
    probabilities of 1.

    Args:
      probabilities: The members' held-out probabilities, `[members, clips, classes]`.
      labels: True class indices, `[clips]`.
      weight_spread: The standard deviation of the prior on each log weight.
      temperature_spread: The standard deviation of the prior on the log temperature.

    Returns:
      The parameters that `fuse` takes.
    """
    import optax

    member_count, clip_count, class_count = probabilities.shape
    smoothing = 1 / (clip_count + 2)
    one_hot = jax.nn.one_hot(labels, class_count)

    # `params` contains the log temperature, followed by the log weights.
    def to_fusion(params: Array) -> Fusion:
        return Fusion(jax.nn.softmax(params[1:]), jnp.exp(params[0]))

    def compute_loss(params: Array) -> Array:
        predictions = fuse(probabilities, to_fusion(params))
        log_correct = jnp.log((predictions * one_hot).sum(-1) + _PROBABILITY_FLOOR)
        log_incorrect = jnp.log((predictions * (1 - one_hot)).sum(-1) + _PROBABILITY_FLOOR)
        penalty = (params[0] / temperature_spread) ** 2 + ((params[1:] / weight_spread) ** 2).sum()
        return penalty / 2 - ((1 - smoothing) * log_correct + smoothing * log_incorrect).sum()

    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, _STEP_COUNT), b2=0.99, eps=1e-3)

    def run_step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        params, state = carry
        updates, state = optimiser.update(jax.grad(compute_loss)(params), state)
        return params + updates, state

    params = jnp.zeros(member_count + 1)
    params, _ = jax.lax.fori_loop(0, _STEP_COUNT, run_step, (params, optimiser.init(params)))
    return to_fusion(params)
