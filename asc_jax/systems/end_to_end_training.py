"""Trains one stage of `end_to_end`: the loss, the optimiser, the schedule and the batches."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from asc_jax import devices, schema, threads
from asc_jax.arrays import Array
from asc_jax.models.transfer import ClassifierHead, Encoder
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Examples, System
from asc_jax.training import augment, loop
from asc_jax.training.criterion import INITIAL_PARAMS, Criterion
from asc_jax.training.step import Batches, Objective, Variables

MIN_STEPS_PER_EPOCH = {"frozen": 64, "fine-tuned": 16}
"""By stage. An epoch repeats a small training set to reach it. Frozen steps are cheaper."""


class Batch(NamedTuple):
    inputs: Array  # from `Encoder.compute_input`, [clips, frames, bands]; or [clips, width]
    targets: Array  # [clips, classes]
    weights: Array  # [clips], which sum to 1 and are 0 for padding
    seeds: Array  # [clips], so that a clip's dropout mask is independent of its device


# This is not part of the training step, whose multithreaded FFT could deadlock on a CPU.
@jax.jit(static_argnums=(0, 1), compiler_options=threads.ONE_THREAD)
def prepare_batch(
    encoder: Encoder,
    options: schema.Augmentation,
    constants: Variables,
    waveforms: Array,
    targets: Array,
    seed: Array,
) -> tuple[Array, Array]:
    """Returns the augmented network inputs of `[clips, samples]`, and their targets."""
    inputs = jax.vmap(encoder.compute_input, (None, 0))(constants, waveforms)
    if not encoder.takes_spectrogram:
        options = replace(schema.NO_AUGMENTATION, mixup=options.mixup)
    return augment.augment_batch(options, jax.random.key(seed), inputs, targets)


@functools.cache
def build_objective(
    head: ClassifierHead,
    criterion: Criterion,
    label_smoothing: float,
    encoder: Encoder | None = None,
    accumulation_steps: int = 1,
) -> Objective:
    """Returns Adam on `criterion`. Without `encoder`, the inputs are embeddings."""
    import optax

    def compute_cost(variables: Variables, batch: Batch, key: object) -> tuple[Array, Variables]:
        params, embeddings = variables["params"], batch.inputs
        if encoder is not None:
            # SoundNet loops over clips, and XLA does not shard a loop automatically.
            embeddings = jax.shard_map(
                encoder.embed_inputs,
                mesh=devices.get_mesh(),
                in_specs=(PartitionSpec(), PartitionSpec("data")),
                out_specs=PartitionSpec("data"),
                check_vma=False,
            )(variables["backbone"] | {"params": params[encoder.backbone_name]}, batch.inputs)

        def apply_head(head_input: Array, seed: Array) -> Any:
            rngs = {"dropout": jax.random.key(seed)}
            return head.apply({"params": params["head"]}, head_input, rngs=rngs)

        head_inputs = (embeddings - variables["centre"]) / variables["scale"]
        logits = jax.vmap(apply_head)(head_inputs, batch.seeds)
        targets = optax.smooth_labels(batch.targets, label_smoothing)
        # The penalty receives the same tree in both stages. A frozen backbone is constant.
        all_params = variables.get(INITIAL_PARAMS, {}) | params
        penalty = criterion.compute_penalty(variables | {"params": all_params})
        return jnp.sum(batch.weights * criterion.compute_losses(logits, targets)) + penalty, {}

    optimiser = optax.adam(1.0)
    if accumulation_steps > 1:
        optimiser = optax.MultiSteps(optimiser, accumulation_steps).gradient_transformation()
    return Objective(compute_cost, optimiser)


# The epochs of a stage.


class Stage(NamedTuple):
    """What differs between training the head alone and fine-tuning."""

    name: str
    objective: Objective
    read_input: Callable[[int, float, int], Array]  # (clip index, position from 0 to 1, seed)
    transform_batch: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None
    rate_factors: Mapping[str, Any] = {}  # scale `train.backbone_learning_rate`, by subtree
    microbatch_count: int = 1


class BestEpoch(NamedTuple):
    """The epoch with the lowest validation loss so far."""

    params: Tree
    loss: Array | float = np.inf
    epoch_count: Array | int = 0


@dataclass(kw_only=True)
class Controller(loop.Steering):
    """One stage of one fit. All randomness derives from `seed` and the epoch."""

    system: System
    train: schema.EndToEndTraining
    stage: Stage
    epoch_count: int  # of the learning-rate schedule
    targets: np.ndarray  # [clips, classes]
    validation_set: Examples | None
    seed: list[int]
    members: Sequence[str]
    first_memory: BestEpoch | tuple[()]

    rate_key = "config.train.learning_rate or config.train.backbone_learning_rate"

    def batches(self, memory: Any, epoch: int) -> Iterator[Batches]:
        rng, stage = np.random.default_rng([*self.seed, epoch]), self.stage
        batch_size, clip_count = self.train.batch_size, len(self.targets)
        step_count = max(MIN_STEPS_PER_EPOCH[stage.name], -(-clip_count // batch_size))
        example_count = step_count * batch_size
        permutations = [rng.permutation(clip_count) for _ in range(-(-example_count // clip_count))]
        clip_indices = np.concatenate(permutations)[:example_count]
        positions = rng.random(example_count)
        seeds = rng.integers(2**31, size=example_count, dtype=np.int32)
        examples = zip(clip_indices.tolist(), positions, seeds.tolist(), strict=True)
        inputs = threads.map_with_prefetch(lambda example: stage.read_input(*example), examples)
        rates = self._compute_learning_rates(epoch + (np.arange(step_count) + 0.5) / step_count)
        for index, step_rates in enumerate(zip(*rates, strict=True)):
            rows = slice(index * batch_size, (index + 1) * batch_size)
            batch_inputs = np.stack([next(inputs) for _ in range(batch_size)])
            targets = self.targets[clip_indices[rows]]
            if stage.transform_batch:
                batch_seed = rng.integers(2**31, dtype=np.int32)
                batch_inputs, targets = stage.transform_batch(batch_inputs, targets, batch_seed)
            head_rate, backbone_rate = step_rates
            subtree_rates = jax.tree.map(
                functools.partial(np.multiply, backbone_rate), stage.rate_factors
            )
            for batch in _split_batch(batch_inputs, targets, seeds[rows], stage.microbatch_count):
                yield Batches((batch, None), {"head": head_rate, **subtree_rates})

    def review(
        self, memory: Any, variables: Variables, epoch: int
    ) -> tuple[Any, loop.MetricValues]:
        rate, _ = self._compute_learning_rates(epoch + 0.5)
        if self.validation_set is None:
            return memory, {"rate": rate}
        # Copies, because the next step reuses the buffers.
        params = jax.tree.map(np.array, variables["params"])
        arrays = params | {name: np.array(variables[name]) for name in ("centre", "scale")}
        (probabilities,) = self.system.score(arrays, self.validation_set.features)
        metrics = loop.compute_validation_metrics(probabilities, self.validation_set.labels)
        if (loss := metrics["tuning_loss"]) < memory.loss:
            memory = BestEpoch(params, loss, epoch + 1)
        return memory, {"rate": rate, **metrics}

    def _compute_learning_rates(self, elapsed_epochs: np.ndarray | float) -> tuple[Array, Array]:
        """Returns the cosine decays of the head and, with a one-epoch warm-up, of the backbone."""
        import optax

        decay = np.asarray(optax.cosine_decay_schedule(1.0, self.epoch_count)(elapsed_epochs))
        warmup = np.asarray(optax.linear_schedule(0.0, 1.0, 1)(elapsed_epochs))
        return self.train.learning_rate * decay, self.train.backbone_learning_rate * decay * warmup


def _split_batch(inputs: Array, targets: Array, seeds: Array, part_count: int) -> Iterator[Batch]:
    """Yields microbatches, padded with rows of weight 0 to a multiple of the device count."""
    size = len(inputs) // part_count
    offsets = np.arange(size + -size % devices.get_mesh().size)
    weights = ((offsets < size) / size).astype(np.float32)
    for start in range(0, len(inputs), size):
        rows = start + offsets % size
        yield Batch(inputs[rows], targets[rows], weights, seeds[rows])
