"""Gradient steps for any loss, written for one model and vmapped over an ensemble.

Optax is slow to import and prediction does not need it, so this module and the systems import it
inside the functions that use it.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from asc_jax.arrays import Array

if TYPE_CHECKING:
    import optax

# Aliases are evaluated lazily, so `inspect.signature` works without importing Optax.
type Optimiser = optax.GradientTransformation
type OptimiserState = optax.OptState

Variables = dict[str, Any]
"""Flax collections. The optimiser updates "params", and the loss others, such as "batch_stats"."""


def _get_prebuilt_batch(data: tuple[Any, Array], step_index: Array) -> tuple[Any, Array]:
    return data


class Objective(NamedTuple):
    """The static parts of training. Each new value triggers a compilation, so cache it.

    Attributes:
      loss: Maps `(variables, batch, key)` to the scalar loss and a dict of updated collections.
      optimiser: An Optax transformation. `Batches.rate` scales its updates.
      draw: Maps `(Batches.data, step_index)` to that step's `(batch, key)`, on the device. By
        default `Batches.data` is already that pair.
      member_axes: The `in_axes` of `Batches.data`, to train an ensemble with `vmap`. Variables and
        learning rates then have a leading axis of members.
    """

    loss: Callable[[Variables, Any, Array], tuple[Array, Variables]]
    optimiser: Optimiser
    draw: Callable[[Any, Array], tuple[Any, Array]] = _get_prebuilt_batch
    member_axes: Any = None


class Batches(NamedTuple):
    """The input of consecutive training steps that run in one device call.

    Attributes:
      data: The argument of `Objective.draw`. By default, one step's `(batch, key)`.
      rate: The learning rate, which scales the optimiser's updates; or a dict with one rate for
        each subtree of "params".
      steps: The number of steps.
    """

    data: Any
    rate: Any = 1.0
    steps: int = 1


class TrainState(NamedTuple):
    """The state that a training step updates.

    Attributes:
      variables: The model's Flax collections.
      optimiser_state: The state of `Objective.optimiser`.
    """

    variables: Variables
    optimiser_state: OptimiserState


@functools.partial(jax.jit, static_argnames="objective")
def init_train_state(objective: Objective, variables: Variables) -> TrainState:
    init_optimiser = objective.optimiser.init
    if objective.member_axes is not None:
        init_optimiser = jax.vmap(init_optimiser)
    return TrainState(jax.tree.map(jnp.copy, variables), init_optimiser(variables["params"]))


def step(
    objective: Objective, state: TrainState, batch: Any, key: Array, rate: Any = 1.0
) -> tuple[TrainState, Array]:
    """Applies one gradient update to one model.

    Args:
      objective: The loss and the optimiser.
      state: The state before the update, at first from `init_train_state`.
      batch: The batch to pass to `objective.loss`.
      key: The PRNG key to pass to `objective.loss`.
      rate: The learning rate, as in `Batches.rate`. 0 leaves all variables unchanged.

    Returns:
      The updated state, and the scalar loss before the update.
    """
    import optax

    variables, params = state.variables, state.variables["params"]

    def compute_loss(params: Any) -> tuple[Array, Variables]:
        return objective.loss(variables | {"params": params}, batch, key)

    (loss, collections), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
    updates, optimiser_state = objective.optimiser.update(gradients, state.optimiser_state, params)
    params = optax.apply_updates(params, jax.tree.map(optax.tree.scale, rate, updates))
    is_active = sum(jax.tree.leaves(rate)) > 0
    collections = {
        name: optax.tree.where(is_active, collection, variables[name])
        for name, collection in collections.items()
    }
    return TrainState(variables | collections | {"params": params}, optimiser_state), loss


@functools.partial(jax.jit, static_argnames=("objective", "sharding"), donate_argnames="state")
def run_steps(
    objective: Objective,
    state: TrainState,
    batches: Batches,
    sharding: jax.sharding.Sharding | None = None,
) -> tuple[TrainState, Array]:
    """Returns the state after `batches`, and their summed loss. `sharding` splits each batch."""

    def train_member(state: TrainState, data: Any, rate: Any) -> tuple[TrainState, Array]:
        def run_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, total_loss = carry
            batch, key = objective.draw(data, index)
            if sharding is not None:
                batch = jax.lax.with_sharding_constraint(batch, sharding)
            state, loss = step(objective, state, batch, key, rate)
            return state, total_loss + loss

        if objective.draw is _get_prebuilt_batch:  # a loop of one step would only copy the state
            return run_step(0, (state, 0.0))
        return jax.lax.fori_loop(0, batches.steps, run_step, (state, jnp.zeros(())))

    if objective.member_axes is None:
        return train_member(state, batches.data, batches.rate)
    return jax.vmap(train_member, (0, objective.member_axes, 0))(state, batches.data, batches.rate)
