"""A new head on a pretrained network: trained alone first, and then together with the network.

With SoundNet's conv7 this is the comparison system of Singh et al. (2018), section IV-A.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax import devices, schema
from asc_jax.arrays import Array
from asc_jax.backbones import load_backbone, segments
from asc_jax.backbones.batching import Step, map_batched, run_batched, to_batchable
from asc_jax.data.audio.windows import to_mono
from asc_jax.errors import UserError, require_choice
from asc_jax.features import microphones
from asc_jax.models.transfer import ENCODERS, ClassifierHead, Encoder
from asc_jax.plugins import Registry
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Capability, Features, Fitted, System, Task
from asc_jax.systems.end_to_end_training import (
    BestEpoch,
    Controller,
    Stage,
    build_objective,
    prepare_batch,
)
from asc_jax.training import loop
from asc_jax.training.criterion import Criterion, get_criterion_plugins
from asc_jax.training.step import Variables

MAX_SAMPLE_COUNT = 61 * 60 * 44_100
"""Fine-tuning holds a clip's entire waveform. This limit is 61 minutes at 44.1 kHz, or 646 MB."""
MAX_CACHED_BYTES = 2**29
"""The limit on each set's features in memory. Further clips are read again in every epoch."""

_HEAD_INPUT_VARIANCE = 1024  # summed over the inputs, so that one learning rate suits any width
_FINE_TUNING_KEYS = (
    *("train.backbone_learning_rate", "train.layer_decay", "train.frozen_fraction"),
    *("train.frozen_epochs", "train.accumulation_steps", "train.rematerialise", "augment"),
)
_SPECTROGRAM_KEYS = ("augment.freq_mixstyle", "augment.mask_frames", "augment.mask_bands")


class EndToEnd(System):
    """Its arrays are the `head`, the embedding's `centre` and `scale`, and any fine-tuned backbone.

    The backbone's parameters are stored under its name, such as `soundnet`.
    """

    capabilities = Capability.PURE_EXTRACT | Capability.EMBED
    is_superseded = True
    warm_start_keys = (
        *("backbone.name", "backbone.rate_hz", "end_to_end.fine_tune"),
        *("end_to_end.hidden_units", "end_to_end.layers", "end_to_end.pooling"),
    )

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        self.backbone = cast(Any, load_backbone(config.backbone, assets))
        super().__init__(config, self.backbone.weights)
        self.rate_hz, self.notices = self.backbone.rate_hz, self.backbone.notices
        self._options = options = schema.read_section(schema.EndToEndOptions, config.end_to_end)
        self._backbone_name = config.backbone.name
        for name in options.layers:
            require_choice("config.end_to_end.layers", name, self.backbone.taps)
        layer_names = tuple(dict.fromkeys(options.layers or self.backbone.taps))
        encoder_type = ENCODERS[self._backbone_name]
        self.encoder = encoder_type(self.backbone.module, layer_names, options.pooling)
        if assets is None and options.fine_tune:
            _require_trainable_layer(self.encoder, config.train.get("frozen_fraction", 0))
        self.max_segment_s = min(options.segment_s, self.encoder.length_limits[1] / self.rate_hz)
        self._member_name, self.member_kind = self._backbone_name, "network"
        if len(layer_names) == 1:
            self._member_name, self.member_kind = layer_names[0], "layer"

    @property
    def segment_samples(self) -> int:
        return max(self.encoder.length_limits[0], super().segment_samples)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        if config.backbone.name not in ENCODERS:
            raise UserError(
                f"config.backbone.name is {config.backbone.name!r}, which cannot be fine-tuned. "
                f"Choose a built-in Flax backbone ({', '.join(ENCODERS)}), or train a classifier "
                "on its frozen layers with --config=scenes."
            )
        schema.check_section(schema.EndToEndConfig, config)
        sections = schema.read_section(schema.EndToEndConfig, config)
        Criterion.from_config(train := sections.train, sections.penalty)
        if train.batch_size % train.accumulation_steps:
            raise UserError(
                f"config.train.accumulation_steps is {train.accumulation_steps}; "
                f"it must divide config.train.batch_size={train.batch_size}."
            )

    @classmethod
    def get_training_plugins(cls, config: ConfigDict) -> dict[Registry[Any], str]:
        return get_criterion_plugins(schema.read_section(schema.EndToEndTraining, config.train))

    @classmethod
    def unread(cls, config: ConfigDict) -> dict[str, Sequence[str]]:
        if not config.end_to_end.fine_tune:
            return {"end_to_end.fine_tune is False": _FINE_TUNING_KEYS}
        if config.backbone.name == "soundnet":
            return {"backbone.name is soundnet": [*_SPECTROGRAM_KEYS, "train.rematerialise"]}
        return {}

    @property
    def feature_key(self) -> dict[str, Any] | None:
        if self._options.fine_tune:  # At SoundNet's rate, a waveform is too large for the cache.
            return {"waveform_rate_hz": self.rate_hz} if self.encoder.takes_spectrogram else None
        pooling = {self.encoder.pooling: self.encoder.layer_names}
        return {"backbone": self.backbone.identity, "segment": self.segment_samples, **pooling}

    @to_batchable
    async def extract(self, blocks: Iterable[np.ndarray]) -> Features:
        if not self._options.fine_tune:
            variables = self.backbone.device_variables
            return {self._member_name: await self._embed_blocks(variables, blocks)}
        buffer = bytearray()  # grows in place, whereas concatenation would hold the waveform twice
        for block in blocks:
            buffer += to_mono(block).tobytes()
            if len(buffer) > 4 * MAX_SAMPLE_COUNT:
                raise UserError(
                    "config.end_to_end.fine_tune=True limits a clip to "
                    f"{MAX_SAMPLE_COUNT / self.rate_hz / 60:.0f} minutes. Split longer clips with "
                    "the columns start_s and end_s, or predict with --window_s."
                )
        return {"waveform": np.frombuffer(buffer, np.float32)}

    def pure_extract(self, wave: jax.Array, sample_count: Array | None = None) -> Features:
        features = {"waveform": to_mono(wave), "sample_count": sample_count}
        if self._options.fine_tune:
            return features
        return {self._member_name: self._pure_embed_waveform(self.backbone.variables, features)}

    def fit(self, task: Task) -> Fitted:
        config = schema.read_section(schema.EndToEndConfig, self.config)
        clips, is_fine_tuned = task.training.features, self._options.fine_tune
        clips = _CachedClips(clips) if is_fine_tuned else clips
        warm_start = task.load_warm_start()
        embeddings = self.embed(warm_start.arrays if warm_start else None, clips)[self._member_name]
        head = ClassifierHead(task.classes, self._options.hidden_units, self._options.dropout)
        initial_params = {"head": head.init(task.key, embeddings[0])["params"]}
        if is_fine_tuned:
            initial_params[self._backbone_name] = self.backbone.variables["params"]
        scaler = _fit_scaler(embeddings, self._statistic_widths)
        if warm_start:  # Its head is valid only for the inputs of its scaler.
            scaler = {name: warm_start.arrays[name] for name in scaler}
            reference_head = head.clone(class_count=task.classes + 1)
            specs = jax.eval_shape(reference_head.init, task.key, embeddings[0])["params"]
            head_params = warm_start.transfer_variables(
                warm_start.arrays["head"], initial_params["head"], specs
            )
            initial_params = {name: warm_start.arrays[name] for name in initial_params}
            initial_params["head"] = head_params
        criterion = Criterion.from_config(config.train, config.penalty)
        constants = criterion.add_initial_params({"params": initial_params})
        constants |= {"backbone": self._backbone_constants, **scaler}

        # The head trains first, because a random head's gradients would degrade the backbone.
        objective = build_objective(head, criterion, config.train.label_smoothing)
        stage = Stage("frozen", objective, lambda index, *_: embeddings[index])
        variables = constants | {"params": {"head": initial_params["head"]}}
        result = self._train_stage(task, config.train, stage, variables)
        if is_fine_tuned:
            stage = self._define_fine_tuning(config, head, criterion, clips)
            variables = constants | {"params": initial_params | result.variables["params"]}
            result = self._train_stage(task, config.train, stage, variables)
        variables, best_epoch, history = result
        params = best_epoch.params if task.tuning else variables["params"]
        epoch_count = int(best_epoch.epoch_count) if task.tuning else len(history)
        return Fitted(params | scaler, (self._member_name,), history, {"epochs": epoch_count})

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        return self.score_and_embed(arrays, clips)[0]

    def score_and_embed(
        self, arrays: Tree, clips: Sequence[Features]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        head_arrays = {name: arrays[name] for name in ("head", "centre", "scale")}
        embeddings = self.embed(arrays, clips)
        head_inputs = [{self._member_name: vector} for vector in embeddings[self._member_name]]
        return super().score(head_arrays, head_inputs), embeddings

    def pure_score(self, arrays: Tree, features: Features) -> jax.Array:
        head = ClassifierHead(len(arrays["head"]["output"]["bias"]), self._options.hidden_units)
        embedding = self.pure_embed(arrays, features)[self._member_name][0]
        head_input = (embedding - arrays["centre"]) / arrays["scale"]
        logits: Any = head.apply({"params": arrays["head"]}, head_input)
        return jax.nn.softmax(logits)[None]

    def embed(self, arrays: Tree | None, clips: Sequence[Features]) -> dict[str, np.ndarray]:
        variables = self.backbone.device_variables
        if self._options.fine_tune and arrays is not None:
            variables = devices.PerDeviceCopies(self._get_backbone_variables(arrays))

        @to_batchable
        async def embed_clip(index: int) -> Array:
            if not self._options.fine_tune:
                return clips[index][self._member_name]
            return await self._embed_blocks(variables, [clips[index]["waveform"][:, None]])

        embeddings = map_batched(embed_clip, range(len(clips)))
        row_dtype = np.dtype((np.float32, sum(self._statistic_widths)))
        return {self._member_name: np.fromiter(embeddings, row_dtype, len(clips))}

    def pure_embed(self, arrays: Tree, features: Features) -> Features:
        if self._member_name in features:
            return {self._member_name: features[self._member_name][None]}
        variables = self._get_backbone_variables(arrays)
        return {self._member_name: self._pure_embed_waveform(variables, features)[None]}

    def _define_fine_tuning(
        self,
        config: schema.EndToEndConfig,
        head: ClassifierHead,
        criterion: Criterion,
        clips: Sequence[Features],
    ) -> Stage:
        train, size = config.train, self.segment_samples

        def read_segment(index: int, position: float, seed: int) -> Array:
            waveform, rng = clips[index]["waveform"], np.random.default_rng(seed)
            start = int(position * (max(len(waveform) - size, 0) + 1))
            segment = repeat_to_length(waveform[start : start + size], size)
            if rng.random() >= config.augment.microphones:
                return segment
            response = microphones.impulse_response(microphones.generate(rng), rate_hz=self.rate_hz)
            return microphones.record(segment, response)

        rate_factors = self.encoder.compute_rate_factors(train.layer_decay, train.frozen_fraction)
        frozen_names = tuple(name for name, factor in rate_factors.items() if not factor)
        encoder = self.encoder.configure_gradient(frozen_names, train.rematerialise)
        objective = build_objective(
            head, criterion, train.label_smoothing, encoder, train.accumulation_steps
        )
        transform_batch = functools.partial(
            prepare_batch, self.encoder, config.augment, self._backbone_constants
        )
        return Stage(
            name="fine-tuned",
            objective=objective,
            read_input=read_segment,
            transform_batch=transform_batch,
            rate_factors={self._backbone_name: rate_factors},
            microbatch_count=train.accumulation_steps,
        )

    def _train_stage(
        self, task: Task, train: schema.EndToEndTraining, stage: Stage, variables: Variables
    ) -> loop.TrainingResult:
        """Only the final stage is validated and logged. The refit stops at its best epoch."""
        is_frozen = stage.name == "frozen"
        is_final = is_frozen != self._options.fine_tune
        validation_set = task.tuning if is_final else None
        if validation_set:
            validation_set = validation_set._replace(features=_CachedClips(validation_set.features))
        epoch_count = train.epochs if is_final else train.frozen_epochs or train.epochs
        controller = Controller(
            system=self,
            train=train,
            stage=stage,
            epoch_count=epoch_count,
            targets=np.eye(task.classes, dtype=np.float32)[task.training.labels],
            validation_set=validation_set,
            seed=[*jax.random.key_data(task.key).tolist(), not task.tuning, is_frozen],
            members=(self._member_name,),
            first_memory=BestEpoch(variables["params"]) if validation_set else (),
        )
        return loop.train(
            stage.objective,
            variables,
            controller,
            epochs=task.tuned.chosen["epochs"] if is_final and task.tuned else epoch_count,
            checkpoints=task.checkpoints,
            log=task.log if is_final else lambda row: None,
            name=f"{stage.name} epochs",
        )

    async def _embed_blocks(
        self, variables: devices.PerDeviceCopies, blocks: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Returns the mean embedding of the segments of `segment_samples`."""
        embed_step = Step(
            _embed_segment, self.backbone.bytes_per_sample, (self.encoder,), variables
        )
        compute_mean = segments.SegmentFunction.from_step(embed_step).compute_mean
        return await run_batched(compute_mean, map(to_mono, blocks), self.segment_samples)

    def _pure_embed_waveform(self, variables: Tree, features: Features) -> jax.Array:
        waveform, sample_count = features["waveform"], features.get("sample_count")
        return _embed_waveform(
            variables, waveform, sample_count, self.encoder, self.segment_samples
        )

    def _get_backbone_variables(self, arrays: Tree) -> Variables:
        return self._backbone_constants | {"params": arrays[self._backbone_name]}

    @property
    def _backbone_constants(self) -> Variables:
        """The collections that fine-tuning does not change, such as batch statistics."""
        return {name: tree for name, tree in self.backbone.variables.items() if name != "params"}

    @functools.cached_property
    def _statistic_widths(self) -> list[int]:
        return self.encoder.get_statistic_widths(self.backbone.variables)


def _embed_segment(variables: Variables, segment: Array, encoder: Encoder) -> jax.Array:
    return encoder.embed_inputs(variables, encoder.compute_input(variables, segment)[None])[0]


# With `jit`, all folds share one trace, and an export merges the calls for the head and for OOD.
@jax.jit(static_argnames=("encoder", "segment_size"))
def _embed_waveform(
    variables: Variables,
    waveform: Array,
    sample_count: Array | None,
    encoder: Encoder,
    segment_size: int,
) -> jax.Array:
    embed_segment = functools.partial(_embed_segment, variables, encoder=encoder)
    return segments.pure_mean(embed_segment, waveform, segment_size, sample_count)


def _fit_scaler(embeddings: np.ndarray, statistic_widths: Sequence[int]) -> Tree:
    """Standardises the columns, and gives each layer's statistic the same total variance."""
    scales = []
    for variance in np.split(embeddings.var(axis=0), np.cumsum(statistic_widths)[:-1]):
        divisor = (len(variance) * len(statistic_widths) / _HEAD_INPUT_VARIANCE) ** 0.5
        # The variance floor limits the gain on nearly constant feature maps.
        scales.append(np.sqrt(variance + 0.1 * variance.mean() + 1e-8) * divisor)
    return {"centre": embeddings.mean(axis=0), "scale": np.concatenate(scales)}


class _CachedClips(Sequence):
    """Caches lazy clips up to `MAX_CACHED_BYTES`, because decoding costs as much as a step."""

    def __init__(self, clips: Sequence[Features]) -> None:
        self._clips, self._free_bytes = clips, MAX_CACHED_BYTES
        self._cache: dict[int, Features] = {}

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: Any) -> Any:
        if index in self._cache:
            return self._cache[index]
        clip = self._clips[index]
        size_bytes = sum(array.nbytes for array in clip.values())
        if size_bytes <= self._free_bytes:
            self._cache[index], self._free_bytes = clip, self._free_bytes - size_bytes
        return clip


def _require_trainable_layer(encoder: Encoder, frozen_fraction: float) -> None:
    rate_factors = encoder.compute_rate_factors(1, frozen_fraction)
    if all(rate_factors.get(name) == 0 for name in encoder.layer_names):
        raise UserError(
            f"config.train.frozen_fraction is {frozen_fraction}, which freezes every layer of "
            "config.end_to_end.layers. Lower it, or set config.end_to_end.fine_tune=False."
        )
