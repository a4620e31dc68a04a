"""The system of `configs/sys1.py` to `sys4.py`: fits the stages in order, and scores clips."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax import devices, schema
from asc_jax.arrays import Array, get_namespace
from asc_jax.errors import UserError, require_range
from asc_jax.models.networks import NETWORKS
from asc_jax.plugins import Registry
from asc_jax.progress import logger
from asc_jax.storage.files import Tree
from asc_jax.systems import log_mel
from asc_jax.systems.contract import Capability, Features, Fitted, Task, WarmStart
from asc_jax.systems.dual_input import encoder, objective, training
from asc_jax.systems.sizes import ScaledHyperparameters, choose
from asc_jax.training.balancing import input_influence
from asc_jax.training.criterion import get_criterion_plugins


class DualInput(log_mel.LogMelSystem):
    """Its arrays are each channel's `encoders`, and the `network` variables stacked by channel."""

    capabilities = Capability.PURE_EXTRACT | Capability.EMBED | Capability.OOD_FEATURES
    member_kind = "channel"
    is_superseded = True
    max_segment_s = log_mel.MAX_SEGMENT_S
    warm_start_keys = (
        *("features", "lda", "ubm", "ivector", "network.kind", "network.inputs"),
        *("network.width", "network.layers", "network.blocks"),
    )

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        super().__init__(config)
        self._network_options = schema.read_section(schema.DualInputNetwork, config.network)
        objective.build_network(self._network_options, 2)  # rejects an unregistered network
        self._scoring_options = {
            "context": config.features.context,
            "stride": self._network_options.score_stride,
        }

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        schema.check_section(schema.DualInputConfig, config)
        require_range("config.lda.outputs", config.lda.outputs, 1, config.features.bands)
        devices.require_divisible_batch_size("config.train.batch_size", config.train.batch_size)
        objective.build_criterion(schema.read_section(schema.DualInputConfig, config))

    @classmethod
    def get_training_plugins(cls, config: ConfigDict) -> dict[Registry[Any], str]:
        plugins = get_criterion_plugins(schema.read_section(schema.DualInputTraining, config.train))
        is_builtin = config.network.kind in objective.BUILTIN_KINDS
        return plugins if is_builtin else plugins | {NETWORKS: config.network.kind}

    @classmethod
    def unread(cls, config: ConfigDict) -> dict[str, list[str]]:
        unused_keys = {
            ("network.kind", "mlp"): "network.blocks",
            ("network.kind", "resnet"): "network.layers network.first_dropout network.dropout",
            ("network.layers", 1): "network.dropout",
            ("network.inputs", "mel"): "train.pretrain_share train.ivector_noise",
            ("network.inputs", "ivector"): (
                "train.pretrain_share train.frame_noise features.context lda"
            ),
            ("balancing.beta", 0.0): "balancing.signed_scale",
        }
        if config.network.kind not in objective.BUILTIN_KINDS:
            unused_keys["network.kind", config.network.kind] = (
                "network.width network.layers network.blocks network.first_dropout "
                "network.dropout network.norm_momentum train.mixed_precision"
            )
        if penalty_name := config.train.get("penalty"):
            unused_section = "penalty" if penalty_name == "balancing" else "balancing"
            unused_keys["train.penalty", penalty_name] = unused_section
        return {
            f"{key} is {value}": keys.split()
            for (key, value), keys in unused_keys.items()
            if config[key] == value
        }

    def fit(self, task: Task) -> Fitted:
        config = schema.read_section(schema.DualInputConfig, self.config)
        encoder_key, network_key = jax.random.split(task.key)

        # 1. Choose the channels and the model sizes, which the first fit and the refit share.
        development_set = task.refit or task.training
        shapes = np.array([clip["log_mel"].shape for clip in development_set.features])
        channel_names = log_mel.CHANNELS if shapes[:, 0].max() > 1 else log_mel.CHANNELS[-1:]
        frame_count = int(shapes[:, 1].sum())
        scaled_hyperparameters = resolve_scaled_hyperparameters(config, frame_count, len(shapes))
        # The first fit stores its arrays here, unless the refit has other initial weights.
        store = task.fold_checkpoints if config.train.warm_refit else None
        if warm_start := task.load_warm_start():
            store = None
            warm_start = _select_channels(warm_start, channel_names)
            component_count, _, rank = warm_start.arrays["encoders"]["mean"]["matrix"].shape
            scaled_hyperparameters = scaled_hyperparameters._replace(
                components=component_count, rank=rank
            )
        if task.tuning:
            message = "Channels: %s. UBM of %d components, rank %d."
            logger.info(
                message,
                ", ".join(channel_names),
                scaled_hyperparameters.components,
                scaled_hyperparameters.rank,
            )

        # 2. Fit each channel's LDA, UBM and i-vector extractor, and encode the clips.
        first_fit = store.get_on_all_hosts("first_fit", None) if store and task.tuned else None
        if initial_arrays := warm_start.arrays if warm_start else first_fit:
            encoders = initial_arrays["encoders"]  # Its network weights require its encoders.
            encodings = encoder.encode_clips(encoders, task.training.features)
        else:
            encoders, encodings = encoder.fit_encoders(
                channel_names,
                task.training,
                front_end=self.front_end,
                options=encoder.EncoderOptions.from_config(
                    config, scaled_hyperparameters, frame_count
                ),
                key=encoder_key,
                cache=task.cache,
            )
        training_inputs = self.build_packed_inputs(encoders, encodings)
        del encodings  # frees the host memory
        validation_set = None
        if task.tuning:
            packed_inputs = self.build_packed_inputs(
                encoders, encoder.encode_clips(encoders, task.tuning.features)
            )
            validation_set = training.LabelledInputs(packed_inputs, task.tuning.labels)

        # 3. Train one network per channel.
        variables, history = training.train_networks(
            config,
            scaled_hyperparameters,
            channel_names,
            training.LabelledInputs(training_inputs, task.training.labels),
            validation_set=validation_set,
            replay_history=task.tuned.history if task.tuned else (),
            first_fit_variables=first_fit["network"] if first_fit else None,
            warm_start=warm_start,
            class_count=task.classes,
            key=network_key,
            checkpoints=task.checkpoints,
            log=task.log,
        )
        mel_input_count = (2 * config.features.context + 1) * training_inputs.frames.shape[-1]
        input_width = mel_input_count + training_inputs.ivectors.shape[-1]
        details = {}
        for kernel in objective.find_first_kernel(variables["params"], input_width).values():
            details = _summarise_first_layer(channel_names, kernel, mel_input_count)
        arrays = {"encoders": encoders, "network": variables}
        if config.network.kind not in objective.BUILTIN_KINDS:
            arrays["empty"] = np.zeros((0, task.classes), np.float32)  # static under `jit`
        if store and task.refit:
            store.stage("first_fit", None, lambda: arrays)
        return Fitted(arrays, channel_names, history, scaled_hyperparameters._asdict(), details)

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        encoders, variables = arrays["encoders"], arrays["network"]
        packed_inputs = self.build_packed_inputs(encoders, encoder.encode_clips(encoders, clips))
        network = self._build_network(arrays)
        return objective.score_clips(network, variables, packed_inputs, **self._scoring_options)

    def pure_score(self, arrays: Tree, features: Features) -> Array:
        encoders, variables = arrays["encoders"], arrays["network"]
        encodings = encoder.pure_encode_clip(encoders, features)
        frames, ivectors = encoder.select_inputs(encoders, encodings, self._network_options.inputs)
        frame_count = log_mel.count_frames(features)
        lengths = get_namespace(frame_count).asarray(frame_count, np.int32).reshape(1)
        stacked_frames = jnp.stack([clip for (clip,) in frames])
        packed_inputs = encoder.PackedInputs(
            stacked_frames, ivectors, np.zeros(1, np.int32), lengths
        )
        network = self._build_network(arrays)
        return objective.pure_score_clip(network, variables, packed_inputs, **self._scoring_options)

    def embed(self, arrays: Tree | None, clips: Sequence[Features]) -> dict[str, Any]:
        if arrays is None:
            raise UserError("i-vectors need a trained extractor: pass --model=RUN, not --config.")
        encoders = arrays["encoders"]
        return encoder.normalise_ivectors(encoders, encoder.encode_clips(encoders, clips))

    def describe(self, features: Features) -> Features:
        # Not the i-vectors: length normalisation removes their distance from the training data.
        return log_mel.compute_statistics(features)

    def build_packed_inputs(
        self, encoders: Tree, encodings: dict[str, encoder.EncodedChannel]
    ) -> encoder.PackedInputs:
        inputs = encoder.select_inputs(encoders, encodings, self._network_options.inputs)
        return encoder.pack_inputs(*inputs)

    def _build_network(self, arrays: Tree) -> objective.FrameClassifier:
        params = arrays["network"]["params"]
        class_count = (arrays["empty"] if "empty" in arrays else params["output"]["bias"]).shape[-1]
        return objective.build_network(self._network_options, class_count)


def resolve_scaled_hyperparameters(
    config: schema.DualInputConfig, frame_count: int, clip_count: int
) -> ScaledHyperparameters:
    """Returns the configured values, with those of `sizes.choose` for keys that are None."""
    config_values = asdict(config.ubm) | asdict(config.ivector) | asdict(config.train)
    defaults = choose(frame_count, clip_count)
    return defaults._replace(
        **{name: value for name in defaults._fields if (value := config_values[name]) is not None}
    )


def _select_channels(warm_start: WarmStart, channel_names: Sequence[str]) -> WarmStart:
    """Returns the weights for `channel_names`. A mono run's "mean" initialises every channel."""
    arrays, members = warm_start.arrays, warm_start.members
    source_names = {name: name if name in members else "mean" for name in channel_names}
    indices = np.array([members.index(name) for name in source_names.values()])
    arrays = {
        "encoders": {name: arrays["encoders"][source_names[name]] for name in channel_names},
        "network": jax.tree.map(lambda array: array[indices], arrays["network"]),
    }
    return warm_start._replace(arrays=arrays, members=tuple(channel_names))


def _summarise_first_layer(
    channel_names: Sequence[str], kernel: Array, mel_input_count: int
) -> dict[str, Any]:
    """Returns the inputs' influences, with which the report shows the balancing cost's effect."""
    influence = np.asarray(input_influence(kernel))
    details = {
        "input_influence": dict(zip(channel_names, influence.tolist(), strict=True)),
        "mel_inputs": mel_input_count,
    }
    if 0 < mel_input_count < influence.shape[1]:
        mel_influence, ivector_influence = np.split(influence, [mel_input_count], axis=1)
        ratios = mel_influence.mean(axis=1) / ivector_influence.mean(axis=1)
        details["mel_to_ivector_ratio"] = dict(zip(channel_names, ratios.tolist(), strict=True))
    return details
