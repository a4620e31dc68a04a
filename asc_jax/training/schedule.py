"""Learning-rate decay on plateaus, with early stopping (Lee et al. 2017, cited by Jung et al.)."""

from typing import NamedTuple

import jax.numpy as jnp

from asc_jax.arrays import Array

_CONVERGENCE_TOLERANCE = 0.01  # the relative decrease of the loss that counts as an improvement


class PlateauState(NamedTuple):
    """The schedule's state. Each field is `[channels]`."""

    learning_rate: Array  # 0 once the channel has stopped
    best_loss: Array
    stalled_epoch_count: Array  # since the best loss
    decay_count: Array


def init_plateau_state(learning_rate: float, channel_count: int) -> PlateauState:
    zeros, best_loss = jnp.zeros(channel_count, jnp.int32), jnp.full(channel_count, jnp.inf)
    return PlateauState(jnp.full(channel_count, learning_rate), best_loss, zeros, zeros)


def update_plateau_state(
    state: PlateauState,
    validation_loss: Array,
    *,
    patience: int = 3,
    divisor: float = 5.0,
    max_decay_count: int = 4,
    stop_converged: bool = False,
) -> PlateauState:
    """Divides the learning rate by `divisor` after `patience` epochs without a new best loss."""
    tolerance = _CONVERGENCE_TOLERANCE if stop_converged else 0
    # The minimum matters if rounding makes the loss of a perfect fit negative.
    has_improved = validation_loss < jnp.minimum(state.best_loss, (1 - tolerance) * state.best_loss)
    stalled_epoch_count = jnp.where(has_improved, 0, state.stalled_epoch_count + 1)
    is_plateau = ~has_improved & (stalled_epoch_count % patience == 0)
    # A plateau stops training after the last decay, or after a decay that gave no new best loss.
    has_converged = stop_converged & (stalled_epoch_count > patience)
    is_stopped = has_converged | (state.decay_count >= max_decay_count)
    decayed_rate = jnp.where(is_stopped, 0, state.learning_rate / divisor)
    return PlateauState(
        learning_rate=jnp.where(is_plateau, decayed_rate, state.learning_rate),
        best_loss=jnp.where(has_improved, validation_loss, state.best_loss),
        stalled_epoch_count=stalled_epoch_count,
        decay_count=state.decay_count + is_plateau,
    )
