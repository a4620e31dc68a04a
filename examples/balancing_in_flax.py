"""Adds the balancing cost to a Flax model that is independent of asc-jax.

    python examples/balancing_in_flax.py

Four of the twenty inputs are highly predictive, so training without the cost relies only on them.
"""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from asc_jax.training.balancing import balancing_cost, input_influence


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(2)(nn.relu(nn.Dense(32, name="first")(x)))


def compute_weight_ratio(alpha: float, beta: float) -> float:
    """Trains, and returns the ratio of first-layer weights on predictive and on weak inputs."""
    labels = np.arange(512) % 2
    class_separation = np.where(np.arange(20) < 4, 2.0, 0.1)
    inputs = np.random.default_rng(0).normal(labels[:, None] * class_separation, 1)
    model = Classifier()
    optimiser = optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.02, momentum=0.9))
    params = model.init(jax.random.key(0), inputs)["params"]
    initial_kernel = params["first"]["kernel"]

    def compute_loss(params: Any) -> jax.Array:
        logits = model.apply({"params": params}, inputs)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss + balancing_cost(params["first"]["kernel"], initial_kernel, alpha, beta)

    @jax.jit
    def run_step(params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimiser.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for _ in range(1000):
        params, state = run_step(params, state)
    influence = input_influence(params["first"]["kernel"])
    return float(influence[:4].mean() / influence[4:].mean())


if __name__ == "__main__":
    print(f"without the cost: {compute_weight_ratio(0, 0):.2f}")
    print(f"with the cost:    {compute_weight_ratio(1000, 100):.2f}")
