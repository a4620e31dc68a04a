"""Trains the networks of Systems 1 to 4, with Jung et al.'s schedule and data duplication.

`train_networks` sets up `training.loop.train`, which repeats two calls for each epoch:

1. `_Controller.batches` duplicates clips and sets the learning rate. The loop then minimises
   `objective.cost` on those batches.
2. `_Controller.review` scores the validation set. Its errors set the next epoch's duplication
   proportions, and its loss drives the learning-rate schedule.

The refit has no validation set, and replays the first fit's learning rates and proportions. Given
`first_fit_variables`, it continues from them, without pre-training and with shorter epochs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax import schema, shapes
from asc_jax.arrays import Array
from asc_jax.storage.outcomes import EpochMetrics
from asc_jax.storage.store import Store
from asc_jax.systems.contract import WarmStart
from asc_jax.systems.dual_input import objective
from asc_jax.systems.dual_input.encoder import PackedInputs
from asc_jax.systems.sizes import ScaledHyperparameters
from asc_jax.training import loop, schedule
from asc_jax.training.criterion import drop_initial_params
from asc_jax.training.duplication import duplication_proportions
from asc_jax.training.step import Batches, Variables

_WARM_REFIT_STEP_FRACTION = 0.5


class LabelledInputs(NamedTuple):
    packed_inputs: PackedInputs
    labels: np.ndarray  # [clips], without padding


def train_networks(
    config: schema.DualInputConfig,
    scaled_hyperparameters: ScaledHyperparameters,
    channel_names: Sequence[str],
    training_set: LabelledInputs,
    *,
    validation_set: LabelledInputs | None = None,
    replay_history: Sequence[EpochMetrics] = (),
    first_fit_variables: Variables | None = None,
    warm_start: WarmStart | None = None,
    class_count: int,
    key: Array,
    checkpoints: Store,
    log: Callable[[EpochMetrics], None] = lambda row: None,
) -> tuple[Variables, list[EpochMetrics]]:
    """Returns one network per channel, and the history. Pass a validation set or a history."""
    train, packed_inputs = config.train, training_set.packed_inputs
    init_key, epochs_key = jax.random.split(key)
    hyperparameters = objective.Hyperparameters.from_config(config, class_count)
    input_width = (2 * config.features.context + 1) * packed_inputs.frames.shape[-1]
    input_width += packed_inputs.ivectors.shape[-1]

    # An epoch samples `train.frame_share` of all frames. System 1 first trains without i-vectors.
    frame_count = np.asarray(packed_inputs.lengths).sum()
    step_count = max(train.min_steps, math.ceil(train.frame_share * frame_count / train.batch_size))
    pretrain_fraction = train.pretrain_share if config.network.inputs == "both" else 0
    pretrain_epoch_count = min(math.ceil(pretrain_fraction * train.epochs), train.epochs - 1)
    if first_fit_variables:
        replay_history = _skip_epochs(replay_history, pretrain_epoch_count)
        step_count, pretrain_epoch_count = math.ceil(_WARM_REFIT_STEP_FRACTION * step_count), 0
    controller = _Controller(
        config=config,
        scaled_hyperparameters=scaled_hyperparameters,
        members=channel_names,
        network=hyperparameters.network,
        training_set=training_set,
        validation_set=validation_set,
        replay_history=replay_history,
        steps_per_epoch=step_count,
        pretrain_epoch_count=pretrain_epoch_count,
        key=epochs_key,
        first_memory=_ControllerState(
            schedule.init_plateau_state(scaled_hyperparameters.rate, len(channel_names)),
            proportions=np.zeros((len(channel_names), class_count), np.float32),
        ),
    )

    init_keys = jax.random.split(init_key, len(channel_names))
    variables = first_fit_variables or objective.init_variables(
        hyperparameters.network, init_keys, input_width
    )
    if warm_start:
        network = objective.build_network(config.network, class_count + 1)
        specs = jax.eval_shape(lambda: objective.init_variables(network, init_keys, input_width))
        variables = warm_start.transfer_variables(warm_start.arrays["network"], variables, specs)
    first_layer = next(iter(objective.find_first_kernel(variables["params"], input_width)), None)
    criterion = objective.build_criterion(config, first_layer)
    variables, _, history = loop.train(
        objective.build_objective(hyperparameters._replace(criterion=criterion)),
        criterion.add_initial_params(variables),
        controller,
        epochs=train.epochs if validation_set else replay_history[-1]["epoch"],
        checkpoints=checkpoints,
        log=log,
    )
    return drop_initial_params(variables), history


def _skip_epochs(history: Sequence[EpochMetrics], epoch_count: int) -> list[EpochMetrics]:
    """Returns the rows after the first `epoch_count` epochs, renumbered from 1."""
    rows = (row for row in history if row["epoch"] > epoch_count)
    return [{**row, "epoch": row["epoch"] - epoch_count} for row in rows]


class _ControllerState(NamedTuple):
    """The settings of the next epoch."""

    plateau: schedule.PlateauState  # holds each channel's learning rate
    proportions: Array  # [channels, classes], the fraction of each class to duplicate


@dataclass(kw_only=True)
class _Controller(loop.Steering):
    config: schema.DualInputConfig
    scaled_hyperparameters: ScaledHyperparameters
    members: Sequence[str]
    network: objective.FrameClassifier
    training_set: LabelledInputs
    validation_set: LabelledInputs | None
    replay_history: Sequence[EpochMetrics]
    steps_per_epoch: int
    pretrain_epoch_count: int
    key: Array
    first_memory: _ControllerState

    rate_key = "config.train.rate"

    def batches(self, memory: _ControllerState, epoch: int) -> list[Batches]:
        packed_inputs, labels = self.training_set
        labels = shapes.pad_axis(labels, len(packed_inputs.lengths), value=-1)
        keys = jax.random.split(jax.random.fold_in(self.key, epoch), len(self.members))
        # Data duplication: `duplication.clip_copies` doubles the weight of some clips per class.
        key_data, clip_weights = objective.plan_epoch_sampling(keys, labels, memory.proportions)
        data = objective.EpochData(
            packed_inputs,
            labels,
            key_data,
            clip_weights,
            ivector_gain=np.float32(epoch >= self.pretrain_epoch_count),
            ivector_noise_std=np.float32(self.scaled_hyperparameters.ivector_noise),
            frame_noise_std=np.float32(self.scaled_hyperparameters.frame_noise),
        )
        return [Batches(data, np.float32(memory.plateau.learning_rate), self.steps_per_epoch)]

    def review(
        self, memory: _ControllerState, variables: Variables, epoch: int
    ) -> tuple[_ControllerState, loop.MetricValues]:
        train, (plateau, proportions) = self.config.train, memory
        metrics = {"rate": plateau.learning_rate}
        if train.duplication:
            metrics["duplication"] = proportions
        if self.validation_set is None:
            return self._replay_epoch(memory, epoch + 1), metrics

        # Evaluate each channel on the validation set.
        (packed_inputs, labels), is_pretraining = (
            self.validation_set,
            epoch < self.pretrain_epoch_count,
        )
        probabilities = objective.score_clips(
            self.network,
            drop_initial_params(variables),
            packed_inputs._replace(ivectors=jnp.zeros_like(packed_inputs.ivectors))
            if is_pretraining
            else packed_inputs,
            context=self.config.features.context,
            stride=self.config.network.score_stride,
        )
        predictions = probabilities.argmax(axis=-1)
        loss = -np.log(probabilities[:, np.arange(len(labels)), labels] + 1e-7).mean(axis=1)
        accuracy = (predictions == labels).mean(axis=-1, dtype=np.float32)

        # Duplicate each class in proportion to its errors (equations 6 and 7). A validation set
        # with a single class cannot rank the classes.
        if train.duplication and np.ptp(labels):
            proportions = duplication_proportions(
                labels=labels, predictions=predictions, class_count=self.network.classes
            )

        # Decay the learning rate when the validation loss plateaus.
        if not is_pretraining:
            plateau = schedule.update_plateau_state(
                plateau,
                loss,
                patience=train.patience,
                divisor=train.rate_divisor,
                max_decay_count=train.rate_drops,
                stop_converged=train.stop_converged,
            )
        metrics |= {"tuning_loss": loss, "tuning_accuracy": accuracy}
        return _ControllerState(plateau, proportions), metrics

    def is_finished(self, memory: _ControllerState) -> bool:
        return not np.any(memory.plateau.learning_rate)

    def _replay_epoch(self, memory: _ControllerState, epoch: int) -> _ControllerState:
        """Returns the first fit's settings for `epoch`. A channel without a row had stopped."""
        rates = np.zeros_like(memory.plateau.learning_rate)
        proportions = np.zeros_like(memory.proportions)
        for row in self.replay_history:
            if row["epoch"] == epoch + 1:  # the history counts from 1
                index = self.members.index(row["member"])
                rates[index], proportions[index] = row["rate"], row.get("duplication", 0)
        return _ControllerState(memory.plateau._replace(learning_rate=rates), proportions)
