"""The epoch loop: data-parallel steps, logging, checkpoints, resuming and a divergence check."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from asc_jax import devices
from asc_jax.errors import UserError
from asc_jax.metrics import accuracy, compute_log_loss
from asc_jax.progress import ProgressBar
from asc_jax.storage import files
from asc_jax.storage.outcomes import EpochMetrics
from asc_jax.storage.store import Checkpointer, Store
from asc_jax.threads import prefetch_items
from asc_jax.training import step
from asc_jax.training.step import Batches, Objective, TrainState, Variables

MetricValues = Mapping[str, Any]
"""An epoch's metrics by name. For an ensemble, each has a leading axis of members."""

_PREFETCH_COUNT = 4  # `Batches` queued on the device, so that it never waits for the host


class Steering(abc.ABC):
    """The training controller: supplies each epoch's batches and evaluates the result.

    Keep all mutable state in `memory`, a pytree of arrays that is saved in each checkpoint.

    Attributes:
      members: The names of the trained models, for the history.
      rate_key: The learning rate's config key, which the error for a non-finite loss names.
      first_memory: The controller state before the first epoch.
    """

    members: Sequence[str]
    rate_key = "the learning rate"
    first_memory: Any = ()

    @abc.abstractmethod
    def batches(self, memory: Any, epoch: int) -> Iterable[Batches]:
        """Supplies the batches and learning rates of one epoch.

        Args:
          memory: The controller state.
          epoch: The epoch's index, from 0. Derive all randomness from it, for exact resuming.

        Returns:
          The `Batches` to train on, in order.
        """

    def review(self, memory: Any, variables: Variables, epoch: int) -> tuple[Any, MetricValues]:
        """Evaluates the model after an epoch, such as on the validation set.

        Args:
          memory: The controller state that the epoch trained with.
          variables: The variables after the epoch. The next step reuses their buffers.
          epoch: The epoch's index, from 0.

        Returns:
          The next controller state, and the metrics to log. A member whose "rate" is 0 has stopped,
          and is not logged.
        """
        return memory, {}

    def is_finished(self, memory: Any) -> bool:
        """Returns whether to stop early.

        Args:
          memory: The controller state.

        Returns:
          True to stop before the next epoch.
        """
        return False


class TrainingResult(NamedTuple):
    """The result of `train`.

    Attributes:
      variables: The variables after the last epoch, as NumPy arrays.
      memory: The final controller state.
      history: One row of metrics per epoch and member.
    """

    variables: Variables
    memory: Any
    history: list[EpochMetrics]


def train(
    objective: Objective,
    variables: Variables,
    steering: Steering,
    *,
    epochs: int,
    checkpoints: Store,
    log: Callable[[EpochMetrics], None] = lambda row: None,
    name: str = "epochs",
) -> TrainingResult:
    """Trains a model, resuming from the latest checkpoint if there is one.

    Each batch is sharded over all devices along its leading axis. Every host must make this call.

    Args:
      objective: The loss and the optimiser.
      variables: The initial Flax collections.
      steering: The training controller.
      epochs: The maximum number of epochs.
      checkpoints: The store for checkpoints, usually `Task.checkpoints`.
      log: Receives each new history row on the primary host, usually `Task.log`.
      name: The name of the checkpoint and of the progress bar.

    Returns:
      The final variables, the controller state and the history.

    Raises:
      UserError: The training or validation loss is not finite.
    """
    state, memory = step.init_train_state(objective, variables), steering.first_memory
    del variables  # frees the device memory
    start_epoch, history = 0, []
    if checkpoint := checkpoints.get_on_all_hosts(name, None):
        start_epoch = int(checkpoint.pop("epochs"))
        history = files.unpack_json(checkpoint.pop("history"))
        leaves = [checkpoint.pop(str(index)) for index in range(len(checkpoint))]
        state, memory = jax.tree.unflatten(jax.tree.structure((state, memory)), leaves)
    state = devices.replicate_arrays(state)
    with (
        ProgressBar(name, total=epochs, initial_count=start_epoch) as progress,
        Checkpointer(checkpoints, name) as checkpointer,
    ):
        for epoch in range(start_epoch, epochs):
            if steering.is_finished(memory):
                break
            state, loss = _train_epoch(objective, state, steering.batches(memory, epoch))
            _require_finite_loss(loss, epoch, steering)
            memory, metrics = devices.fetch_arrays(steering.review(memory, state.variables, epoch))
            _require_finite_loss(metrics.get("tuning_loss", 0), epoch, steering)
            rows = _build_history_rows(objective, steering, epoch, {"loss": loss, **metrics})
            history += rows
            if devices.is_primary_host():
                for row in rows:
                    log(row)
            checkpointer.save_if_due(
                functools.partial(_pack_checkpoint, epoch + 1, history, state, memory),
                is_final=epoch + 1 == epochs or steering.is_finished(memory),
            )
            progress.record_step(_format_mean_metrics(rows))
    return TrainingResult(devices.fetch_arrays(state.variables), memory, history)


def compute_validation_metrics(probabilities: np.ndarray, labels: np.ndarray) -> MetricValues:
    """Returns an epoch's validation loss and accuracy, from `[clips, classes]` probabilities."""
    return {
        "tuning_loss": compute_log_loss(probabilities, labels),
        "tuning_accuracy": accuracy(probabilities.argmax(axis=1), labels),
    }


def _pack_checkpoint(
    epoch_count: int, history: list[EpochMetrics], state: TrainState, memory: Any
) -> files.Tree:
    arrays = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves((state, memory)))}
    return {"epochs": epoch_count, "history": files.pack_json(history)} | arrays


def _train_epoch(
    objective: Objective, state: TrainState, epoch_batches: Iterable[Batches]
) -> tuple[TrainState, np.ndarray]:
    def dispatch_steps(batches: Batches) -> tuple[jax.Array, int]:
        nonlocal state
        device_batches = devices.replicate_arrays(batches)
        state, loss = step.run_steps(objective, state, device_batches, devices.get_batch_sharding())
        return loss, batches.steps

    total_loss, total_step_count = np.zeros((), np.float32), 0
    for loss, step_count in prefetch_items(map(dispatch_steps, epoch_batches), _PREFETCH_COUNT):
        total_loss = total_loss + devices.fetch_arrays(loss)
        total_step_count += step_count
        if not np.isfinite(total_loss).all():
            break
    return state, total_loss / total_step_count


def _require_finite_loss(loss: ArrayLike, epoch: int, steering: Steering) -> None:
    if not np.isfinite(np.asarray(loss)).all():
        raise UserError(
            f"training diverged: the loss is not finite in epoch {epoch + 1}. "
            f"Lower {steering.rate_key}, and restart with --overwrite."
        )


def _build_history_rows(
    objective: Objective, steering: Steering, epoch: int, metrics: MetricValues
) -> list[EpochMetrics]:
    if objective.member_axes is None:
        metrics = {name: np.asarray(value)[None] for name, value in metrics.items()}
    rows: list[Any] = [
        {"member": member, "epoch": epoch + 1}
        | {name: values[index].tolist() for name, values in metrics.items()}
        for index, member in enumerate(steering.members)
    ]
    return [row for row in rows if row.get("rate") != 0]


def _format_mean_metrics(rows: Sequence[EpochMetrics]) -> str:
    fields = [f"loss {np.mean([row['loss'] for row in rows]):.3f}"] if rows else []
    if accuracies := [row["tuning_accuracy"] for row in rows if "tuning_accuracy" in row]:
        fields.append(f"validation accuracy {np.mean(accuracies):.1%}")
    return ", ".join(fields)
