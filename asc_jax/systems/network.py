"""A Flax module on windows of log mel frames. A clip's logits are the mean over its windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from ml_collections import ConfigDict

from asc_jax import devices, schema, shapes
from asc_jax.arrays import Array, get_namespace, matmul
from asc_jax.backbones.segments import gather_wrapped_rows
from asc_jax.classifiers.calibration import sample_stratified
from asc_jax.errors import UserError
from asc_jax.features import level
from asc_jax.features.spectral import make_mel_filters
from asc_jax.models.networks import NETWORKS, NetworkAdapter
from asc_jax.plugins import Registry
from asc_jax.storage.files import Tree
from asc_jax.systems import log_mel, network_training
from asc_jax.systems.contract import Capability, Examples, Features, Fitted, Task
from asc_jax.threads import map_with_prefetch
from asc_jax.training import loop
from asc_jax.training.criterion import Criterion, drop_initial_params, get_criterion_plugins
from asc_jax.training.step import Objective, Variables

_BYTES_PER_INPUT_VALUE = 32  # an estimate of a small network's activation memory
_BAND_GROUP_COUNT = 20
_REFERENCE_LOG_POWER = 15.0  # of a band at 35 dB below full scale
# The per-epoch validation metrics use a subset of the clips, and the first windows of each.
_MAX_VALIDATION_CLIP_COUNT, _MAX_VALIDATION_WINDOW_COUNT = 500, 8


class Network(log_mel.LogMelSystem):
    """Its arrays are the module's `variables`, and `empty`, whose shape is static under `jit`."""

    capabilities = Capability.PURE_EXTRACT | Capability.OOD_FEATURES
    member_kind = "network"
    is_mono = True
    normalises_level = True
    warm_start_keys = ("features", "keep_level", "network.name")

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        super().__init__(config, assets)
        self.max_segment_s = config.network.window_s
        factory = NETWORKS.load_component(config.network.name)
        self.get_module = functools.partial(NetworkAdapter, config.network.name, factory)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        schema.check_section(schema.NetworkConfig, config)
        NETWORKS.load_component(config.network.name)
        sections = schema.read_section(schema.NetworkConfig, config)
        Criterion.from_config(sections.train, sections.penalty)
        if config.protocol.tune_on == "test":
            raise UserError(
                "config.protocol.tune_on=test is only for the papers' systems. "
                "Set config.protocol.tune_on=tuning to train a network."
            )

    @classmethod
    def unread(cls, config: ConfigDict) -> dict[str, list[str]]:
        if not config.teacher:
            return {"teacher is not set": ["distil"]}
        if config.distil.mixtures or config.distil.unlabelled:
            return {}
        unused_keys = ["distil.unlabelled_share", *["teacher"] * (config.distil.weight == 0)]
        return {"distil.mixtures is 0, with no distil.unlabelled": unused_keys}

    @classmethod
    def get_training_plugins(cls, config: ConfigDict) -> dict[Registry[Any], str]:
        train = schema.read_section(schema.NetworkTraining, config.train)
        return {NETWORKS: config.network.name, **get_criterion_plugins(train)}

    def fit(self, task: Task) -> Fitted:
        config = schema.read_section(schema.NetworkConfig, self.config)
        train, band_count = config.train, config.features.bands
        devices.require_divisible_batch_size("config.train.batch_size", train.batch_size)
        sources = network_training.build_clip_sources(task.training, task.classes, config.distil)
        frame_counts = [network_training.read_frame_counts(source.features) for source in sources]

        # A window longer than the median clip would mostly hold repetitions, at a higher cost.
        max_window_size = round(1000 * config.network.window_s / config.features.shift_ms)
        window_size = max(1, min(max_window_size, int(np.median(frame_counts[0]))))
        window_size = task.tuned.chosen["frames"] if task.tuned else window_size
        shape_array = np.zeros((0, window_size, band_count, task.classes), np.float32)
        variables = self._init_variables(task, np.zeros((2, window_size, band_count), np.float32))

        # An epoch samples as many labelled windows as the labelled clips contain.
        window_count = np.maximum(frame_counts[0] / window_size, 1).sum()
        window_count /= max(sources[0].sample_fraction, 0.1)
        step_count = max(train.min_steps, round(window_count / train.batch_size))
        sampler = network_training.ClipSampler(
            sources, np.concatenate(frame_counts), (window_size, band_count)
        )
        controller = network_training.Controller(
            config=config,
            sampler=sampler,
            steps_per_epoch=step_count,
            key=task.key,
            microphone_seed=self.config.seed,
            evaluate_variables=self._make_evaluator(task.tuning, shape_array),
        )
        variables, _, history = loop.train(
            build_objective(self, task.classes, window_size),
            Criterion.from_config(train, config.penalty).add_initial_params(variables),
            controller,
            epochs=train.epochs,
            checkpoints=task.checkpoints,
            log=task.log,
        )
        arrays = _pack_arrays(variables, shape_array, config.network.dtype)
        selected_sizes = {"frames": window_size, "steps": step_count * train.epochs}
        return Fitted(arrays, tuple(controller.members), history, selected_sizes)

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        _, window_size, band_count, class_count = arrays["empty"].shape
        batch_size = devices.get_batch_size(_BYTES_PER_INPUT_VALUE * window_size * band_count)
        compute_logits = functools.partial(self._jitted_logits, jax.device_put(arrays))
        clip_features = map_with_prefetch(clips.__getitem__, range(len(clips)))
        windows = enumerate(_split_windows(features, window_size)[:1] for features in clip_features)
        logit_sums, window_counts = np.zeros((len(clips), class_count)), np.zeros((len(clips), 1))
        for clip_index, logits in shapes.map_padded(compute_logits, windows, min(batch_size, 256)):
            logit_sums[clip_index] += logits.sum(axis=0, dtype=np.float64)
            window_counts[clip_index] += len(logits)
        return scipy.special.softmax(logit_sums / window_counts, axis=1).astype(np.float32)[None]

    def pure_score(self, arrays: Tree, features: Features) -> jax.Array:
        windows, is_valid = _split_windows(features, arrays["empty"].shape[1])
        logits = self._compute_logits(arrays, windows).mean(axis=0, where=is_valid[:, None])
        return jax.nn.softmax(logits)[None]

    def describe(self, features: Features) -> Features:
        # Averaged over groups of bands, or the OOD detector would be larger than a small network.
        band_count = self.front_end.bands
        groups = np.eye(min(band_count, _BAND_GROUP_COUNT), dtype=np.float32)
        membership = groups[np.arange(band_count) * len(groups) // band_count]
        frames = self.prepare_input(features["log_mel"], log_mel.mask_frames(features)[:, None])
        statistics = log_mel.compute_statistics(features | {"log_mel": frames})
        weights = membership / membership.sum(axis=0)
        return {name: matmul(values, weights) for name, values in statistics.items()}

    def prepare_input(self, windows: Array, mask: Array | None = None) -> Array:
        """Normalises the front end's `[batch, frames, bands]` for the module."""
        if self.conditioning and self.conditioning.bandwidth_hz:
            # The stopband holds only rounding errors, which the logarithm amplifies.
            is_passband = self._find_passband(self.conditioning.cutoff_hz)
            fill_value = _REFERENCE_LOG_POWER if self.keeps_level else -99
            windows = get_namespace(windows).where(is_passband, windows, fill_value)
        if self.keeps_level:
            return windows - _REFERENCE_LOG_POWER
        return level.levelled_frames(windows, where=mask)

    def _find_passband(self, cutoff_hz: float) -> np.ndarray:
        """Returns whether each mel band's centre is below `cutoff_hz`."""
        frequencies_hz, band_count = np.linspace(0, self.rate_hz / 2, 2049), self.front_end.bands
        filters = make_mel_filters(len(frequencies_hz), band_count=band_count, rate_hz=self.rate_hz)
        return frequencies_hz[filters.argmax(axis=0)] < cutoff_hz

    @functools.cached_property
    def _jitted_logits(self) -> Callable[[Tree, Array], jax.Array]:
        return jax.jit(self._compute_logits)

    def _compute_logits(self, arrays: Tree, windows: Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            module = self.get_module(arrays["empty"].shape[-1])
            return module.apply(arrays["variables"], self.prepare_input(windows))

    def _init_variables(self, task: Task, inputs: np.ndarray) -> Variables:
        variables = _jit_module_init(self, task.classes)(task.key, inputs)
        if warm_start := task.load_warm_start():
            specs = jax.eval_shape(self.get_module(task.classes + 1).init, task.key, inputs)
            return warm_start.transfer_variables(warm_start.arrays["variables"], variables, specs)
        return variables

    def _make_evaluator(
        self, validation_set: Examples | None, shape_array: np.ndarray
    ) -> Callable[[Variables], loop.MetricValues]:
        """Returns a function that computes the validation metrics of a module's variables."""
        if validation_set is None:
            return lambda variables: {}
        indices = sample_stratified(validation_set.labels, _MAX_VALIDATION_CLIP_COUNT)
        labels = validation_set.labels[indices]
        max_frame_count = _MAX_VALIDATION_WINDOW_COUNT * shape_array.shape[1]

        @functools.cache
        def load_clips() -> list[Features]:
            clips = (validation_set.features[index]["log_mel"] for index in indices.tolist())
            return [{"log_mel": energies[:, :max_frame_count].copy()} for energies in clips]

        def evaluate_variables(variables: Variables) -> loop.MetricValues:
            arrays = _pack_arrays(variables, shape_array, self.config.network.dtype)
            (probabilities,) = self.score(arrays, load_clips())
            return loop.compute_validation_metrics(probabilities, labels)

        return evaluate_variables


@functools.lru_cache(1)
def build_objective(system: Network, class_count: int, window_size: int) -> Objective:
    """Returns the training step, cached so that all folds share one compilation."""
    network = system.get_module(class_count)
    config = schema.read_section(schema.NetworkConfig, system.config)
    return network_training.build_objective(network, system.prepare_input, config, window_size)


@functools.lru_cache(1)
def _jit_module_init(system: Network, class_count: int) -> Callable[[Array, Array], Variables]:
    return jax.jit(system.get_module(class_count).init)


def _pack_arrays(variables: Variables, shape_array: np.ndarray, dtype: str) -> Tree:
    """Returns the arrays to store. `shape_array` is `[0, frames, bands, classes]`."""
    with np.errstate(over="ignore"):
        variables = jax.tree.map(
            lambda array: array.astype(dtype) if array.dtype.kind == "f" else array,
            devices.fetch_arrays(drop_initial_params(variables)),
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables)):
        raise UserError(
            f"the network's variables overflow config.network.dtype={dtype}. Lower "
            "config.train.learning_rate, or set config.network.dtype=float32."
        )
    return {"variables": variables, "empty": shape_array}


def _split_windows(features: Features, window_size: int) -> tuple[Array, Array]:
    """Returns a minimal set of evenly spaced windows covering the valid frames, and their mask."""
    frames, frame_count = features["log_mel"][0], log_mel.count_frames(features)
    xp, window_count = get_namespace(frame_count), (frame_count + window_size - 1) // window_size
    indices = np.arange(-(-len(frames) // window_size), dtype=np.int32)
    starts = indices * xp.maximum(frame_count - window_size, 0) // xp.maximum(window_count - 1, 1)
    # `gather_wrapped_rows` repeats a short clip to fill one window.
    return gather_wrapped_rows(
        frames, starts[:, None], window_size, frame_count
    ), indices < window_count
