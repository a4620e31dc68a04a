"""Trains a module on random windows: the loss, the optimiser, the schedule and the batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import scipy.special

from asc_jax import devices, schema, shapes
from asc_jax.arrays import Array
from asc_jax.classifiers.calibration import to_log_scores
from asc_jax.models.networks import NetworkAdapter
from asc_jax.systems.contract import Examples, Features
from asc_jax.threads import map_with_prefetch
from asc_jax.training import augment, loop
from asc_jax.training.criterion import Criterion, drop_initial_params
from asc_jax.training.step import Batches, Objective, Variables

if TYPE_CHECKING:
    import optax

STEPS_PER_CALL = 8
"""The steps in one device call, which share one learning rate."""
MAX_POOL_BYTES = 2**32
"""The limit per device. A larger training set is read again in every epoch, one pool at a time."""
_MICROPHONE_COUNT = 2048


class ClipPool(NamedTuple):
    """Training clips on the device."""

    frames: Array  # [total_frames, bands], float16: the concatenated clips, each minus its mean
    starts: Array  # [clips], indices into `frames`
    lengths: Array  # [clips], at least one window
    means: Array  # [clips]
    targets: Array  # [clips, classes]


class StepData(NamedTuple):
    """The data of consecutive steps."""

    pool: ClipPool
    clip_indices: Array  # [steps, batch], into `pool`
    seeds: Array  # [steps]
    microphone_responses: Array  # [microphones, bands]


# The training step.


def build_objective(
    network: NetworkAdapter,
    prepare_input: Callable[[Array], Array],
    config: schema.NetworkConfig,
    window_frame_count: int,
) -> Objective:
    """Returns the training step of `network`, whose variables need `add_initial_params`."""
    import optax

    criterion = Criterion.from_config(config.train, config.penalty)

    def sample_batch(data: StepData, step_index: Array) -> tuple[tuple[Array, Array], Array]:
        pool, indices = data.pool, data.clip_indices[step_index]
        key = jax.random.key(data.seeds[step_index])
        crop_key, augment_key, dropout_key = jax.random.split(key, 3)
        starts, lengths = pool.starts[indices], pool.lengths[indices]
        windows = augment.crop(crop_key, pool.frames, starts, lengths, size=window_frame_count)
        windows += pool.means[indices][:, None, None]
        windows, targets = augment.augment_batch(
            config.augment, augment_key, windows, pool.targets[indices], data.microphone_responses
        )
        return (prepare_input(windows), targets), dropout_key

    def compute_cost(
        variables: Variables, batch: tuple[Array, Array], key: Array
    ) -> tuple[Array, Variables]:
        windows, targets = batch
        penalty, variables = criterion.compute_penalty(variables), drop_initial_params(variables)
        mutable_names = [name for name in variables if name != "params"]
        logits, updated_collections = network.apply(
            variables, windows, training=True, rngs={"dropout": key}, mutable=mutable_names
        )
        targets = optax.smooth_labels(targets, config.train.label_smoothing)
        return criterion.compute_losses(logits, targets).mean() + penalty, updated_collections

    return Objective(compute_cost, _build_optimiser(config.train), sample_batch)


def _build_optimiser(train: schema.NetworkTraining) -> optax.GradientTransformation:
    import optax

    def mask_kernels(params: Variables) -> Variables:  # no decay on biases and normalisation scales
        return jax.tree.map(lambda array: array.ndim > 1, params)

    def get_muon_axes(array: Array) -> optax.contrib.MuonDimensionNumbers | None:
        # Muon treats a kernel as a matrix from all its input axes. Adam updates the 1-D arrays.
        input_axes = tuple(range(array.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(input_axes, -1) if input_axes else None

    match train.optimiser:
        case "muon":
            return optax.contrib.muon(
                1.0,
                weight_decay=train.weight_decay,
                consistent_rms=0.2,
                muon_weight_dimension_numbers=functools.partial(jax.tree.map, get_muon_axes),
            )
        case "adamw":
            return optax.adamw(1.0, weight_decay=train.weight_decay, mask=mask_kernels)
        case "lion":
            return optax.lion(1.0, weight_decay=train.weight_decay, mask=mask_kernels)
        case "sgd":
            return optax.chain(
                optax.trace(0.9, nesterov=True),
                optax.add_decayed_weights(train.weight_decay, mask_kernels),
                optax.scale(-1.0),
            )


def compute_learning_rates(train: schema.NetworkTraining, progress: np.ndarray) -> np.ndarray:
    """Returns the learning rate at each value of `progress`, from 0 to 1 over all epochs."""
    import optax

    warmup_fraction: Any = train.warmup_share  # Optax annotates durations as int, but takes floats
    peak_rate, decay_fraction = train.learning_rate, 1 - warmup_fraction
    warmup = optax.linear_schedule(0.0, peak_rate, warmup_fraction)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak_rate, decay_fraction),
        "linear": optax.linear_schedule(peak_rate, 0.0, decay_fraction),
        "constant": optax.constant_schedule(peak_rate),
    }[train.schedule]
    schedule = optax.join_schedules([warmup, decay], [warmup_fraction])
    return np.asarray(schedule(progress), np.float32)


@functools.lru_cache(1)
def _generate_microphone_responses(seed: int, front_end: schema.FrontEnd) -> np.ndarray:
    rng, rate_hz = np.random.default_rng(seed), front_end.rate_hz
    return augment.microphone_curves(rng, _MICROPHONE_COUNT, rate_hz=rate_hz, bands=front_end.bands)


# The batches of an epoch.


class ClipSource(NamedTuple):
    """Labelled clips, or unlabelled clips with a teacher's targets."""

    features: Sequence[Features]
    targets: np.ndarray  # [clips, classes]
    sample_fraction: float  # of all training windows


def build_clip_sources(
    examples: Examples, class_count: int, distil: schema.Distillation
) -> list[ClipSource]:
    """Returns the labelled clips and any unlabelled ones, with targets that a teacher softens."""
    targets = np.eye(class_count, dtype=np.float32)[examples.labels]
    if examples.taught is None:
        return [ClipSource(examples.features, targets, 1.0)]
    teacher = examples.taught()
    soft_targets, unlabelled_targets = (
        scipy.special.softmax(to_log_scores(probabilities) / distil.temperature, axis=1)
        for probabilities in (teacher.probabilities, teacher.unlabelled_probabilities)
    )
    targets += distil.weight * (soft_targets - targets)
    unlabelled_fraction = distil.unlabelled_share if len(unlabelled_targets) else 0.0
    sources = (
        ClipSource(examples.features, targets, 1 - unlabelled_fraction),
        ClipSource(teacher.unlabelled, unlabelled_targets, unlabelled_fraction),
    )
    return [source for source in sources if source.sample_fraction]


def read_frame_counts(clips: Sequence[Features]) -> np.ndarray:
    counts = map_with_prefetch(lambda index: clips[index]["log_mel"].shape[1], range(len(clips)))
    return np.fromiter(counts, int, len(clips))


class ClipSampler:
    """Samples the clips of each source equally often, to within one, in pools that fit a device."""

    def __init__(
        self, sources: Sequence[ClipSource], frame_counts: np.ndarray, window_shape: tuple[int, int]
    ) -> None:
        self._sources, (self._window_frame_count, self._band_count) = sources, window_shape
        self._lengths = np.maximum(frame_counts, self._window_frame_count)
        self._clips = [(source, row) for source in sources for row in range(len(source.targets))]
        device_bytes = devices.get_cache_limit_bytes() // devices.get_mesh().size
        max_frame_count = min(MAX_POOL_BYTES, device_bytes) // (2 * self._band_count)
        self._max_frame_count = max(max_frame_count, self._lengths.max())
        is_cacheable = self._lengths.sum() <= self._max_frame_count
        self._cached_pool = self._load_pool(np.arange(len(self._clips))) if is_cacheable else None

    def sample_epoch(
        self, rng: np.random.Generator, step_count: int, batch_size: int
    ) -> Iterator[tuple[ClipPool, np.ndarray]]:
        """Yields each pool with the clip indices of its steps, `[steps, batch_size]`."""
        counts = np.concatenate(
            [self._sample_counts(rng, source, step_count * batch_size) for source in self._sources]
        )
        partitions = (
            [np.arange(len(counts))] if self._cached_pool else self._partition_clips(rng, counts)
        )
        for clip_indices in partitions:
            pool_indices = np.arange(len(clip_indices), dtype=np.int32)
            pool_indices = rng.permutation(np.repeat(pool_indices, counts[clip_indices]))
            shape = max(1, round(len(pool_indices) / batch_size)), batch_size
            yield self._cached_pool or self._load_pool(clip_indices), np.resize(pool_indices, shape)

    @staticmethod
    def _sample_counts(
        rng: np.random.Generator, source: ClipSource, window_count: int
    ) -> np.ndarray:
        """Returns how often each clip of `source` is among the epoch's `window_count` windows."""
        source_window_count = round(source.sample_fraction * window_count)
        quotient, remainder = divmod(source_window_count, len(source.targets))
        return quotient + (rng.permutation(len(source.targets)) < remainder)

    def _partition_clips(self, rng: np.random.Generator, counts: np.ndarray) -> list[np.ndarray]:
        """Splits the sampled clips, in random order, into pools of about equal size."""
        clip_indices = rng.permutation(np.flatnonzero(counts))
        ends = np.cumsum(self._lengths[clip_indices])
        pool_count = -(-ends[-1] // self._max_frame_count)
        pool_ids = (ends - 1) * pool_count // ends[-1]
        return np.split(clip_indices, np.flatnonzero(np.diff(pool_ids)) + 1)

    def _load_pool(self, clip_indices: np.ndarray) -> ClipPool:
        lengths = self._lengths[clip_indices]
        starts, frame_count = np.cumsum(lengths) - lengths, int(lengths.sum())
        size_limit = max(frame_count, self._max_frame_count)
        padded_size = min(shapes.get_bucket_size(frame_count, 4096), size_limit)
        frames, means = np.zeros((padded_size, self._band_count), np.float16), np.zeros(len(starts))

        def load_clip(index: int) -> np.ndarray:
            source, row = self._clips[clip_indices[index]]
            (energies,) = source.features[row]["log_mel"]
            energies = shapes.repeat_to_length(energies, self._window_frame_count)
            means[index] = mean = energies.mean()
            frames[starts[index] : starts[index] + len(energies)] = energies - mean
            return source.targets[row]

        targets = np.stack(list(map_with_prefetch(load_clip, range(len(starts)))))
        columns = [column.astype(np.int32) for column in (starts, lengths)]
        columns += [column.astype(np.float32) for column in (means, targets)]
        row_count = shapes.get_bucket_size(len(starts), 64)
        pool = ClipPool(frames, *(shapes.pad_axis(column, row_count) for column in columns))
        return devices.replicate_arrays(pool)


@dataclass(kw_only=True)
class Controller(loop.Steering):
    """Runs a fixed schedule. The validation metrics are logged, and select nothing."""

    config: schema.NetworkConfig
    sampler: ClipSampler
    steps_per_epoch: int
    key: Array
    microphone_seed: int
    evaluate_variables: Callable[[Variables], loop.MetricValues]

    rate_key = "config.train.learning_rate"

    def __post_init__(self) -> None:
        self.members = (self.config.network.name,)
        responses = self.config.augment.microphones and _generate_microphone_responses(
            self.microphone_seed, self.config.features
        )
        self._microphone_responses = devices.replicate_arrays(responses)

    def batches(self, memory: Any, epoch: int) -> Iterator[Batches]:
        train, step_offset = self.config.train, 0
        rng = np.random.default_rng([*jax.random.key_data(self.key).tolist(), epoch])
        for pool, indices in self.sampler.sample_epoch(rng, self.steps_per_epoch, train.batch_size):
            starts = np.arange(0, len(indices), STEPS_PER_CALL)
            ends = np.minimum(starts + STEPS_PER_CALL, len(indices))
            elapsed_epochs = epoch + (step_offset + (starts + ends) / 2) / self.steps_per_epoch
            rates = compute_learning_rates(train, elapsed_epochs / train.epochs)
            for start, end, rate in zip(starts.tolist(), ends.tolist(), rates, strict=True):
                seeds = rng.integers(2**31, size=STEPS_PER_CALL, dtype=np.int32)
                padded_indices = shapes.pad_axis(indices[start:end], STEPS_PER_CALL)
                data = StepData(pool, padded_indices, seeds, self._microphone_responses)
                yield Batches(data, rate, end - start)
            step_offset += len(indices)

    def review(
        self, memory: Any, variables: Variables, epoch: int
    ) -> tuple[Any, loop.MetricValues]:
        train = self.config.train
        rate = compute_learning_rates(train, np.array(epoch + 0.5) / train.epochs)
        return memory, {"rate": rate, **self.evaluate_variables(variables)}
