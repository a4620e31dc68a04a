"""The modules of transfer learning: a pretrained network with pooled layers, and a new head."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.models import ast, soundnet, whisper, yamnet
from asc_jax.models.transformer import get_layer_names

type Variables = Mapping[str, Any]

_FREQUENCY_REGION_COUNT = 2


class ClassifierHead(nn.Module):
    """A dense output layer, after a hidden layer unless `hidden_width` is 0."""

    class_count: int
    hidden_width: int = 256
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps standardised embeddings, `[..., width]`, to logits. Dropout needs a key."""
        dense = functools.partial(nn.Dense, precision="highest")
        dropout = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))
        if self.hidden_width:
            x = nn.relu(dense(self.hidden_width, name="hidden")(dropout(x)))
        return dense(self.class_count, kernel_init=nn.initializers.zeros, name="output")(dropout(x))


@dataclass(frozen=True)
class Encoder(abc.ABC):
    """A backbone with pooled layers, in two parts so that its input can be augmented.

    It is hashable, and so can be a static argument of `jax.jit`.
    """

    module: Any
    layer_names: tuple[str, ...]  # the layer outputs to pool
    pooling: str  # "mean" or "mean_std"
    frozen_names: tuple[str, ...] = ()  # the subtrees of "params" that get no gradient

    backbone_name: ClassVar[str]
    takes_spectrogram: ClassVar[bool] = True
    remat_by_default: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def parameter_depths(self) -> dict[str, int]:
        """The layer index, from 0 at the input, of each subtree of "params"."""

    @property
    @abc.abstractmethod
    def length_limits(self) -> tuple[int, float]:
        """The minimum and the maximum number of samples in a segment."""

    @abc.abstractmethod
    def compute_input(self, variables: Variables, waveform: Array) -> Array:
        """Maps `[samples]` to `[frames, bands]`, without reading the collection "params"."""

    @abc.abstractmethod
    def compute_layers(self, variables: Variables, frames: Array) -> dict[str, Array]:
        """Maps `[frames, bands]` to layer outputs: `[steps, bands, maps]`, or `[maps]`."""

    def compute_rate_factors(self, layer_decay: float, frozen_fraction: float) -> dict[str, float]:
        """Returns the learning-rate factor of each subtree of "params": 1 for the last layer."""
        last_depth = max(self.parameter_depths.values())
        frozen_count = int(frozen_fraction * (last_depth + 1))
        return {
            name: layer_decay ** (last_depth - depth) if depth >= frozen_count else 0.0
            for name, depth in self.parameter_depths.items()
        }

    def configure_gradient(self, frozen_names: tuple[str, ...], remat: bool | None) -> Self:
        """Returns an encoder with equal outputs. None for `remat` selects `remat_by_default`."""
        remat = self.remat_by_default if remat is None else remat
        module = self.module.clone(remat=remat) if hasattr(self.module, "remat") else self.module
        return replace(self, module=module, frozen_names=frozen_names)

    def embed_inputs(self, variables: Variables, inputs: Array) -> Array:
        """Maps `[batch, frames, bands]` to the concatenated statistics, `[batch, width]`."""
        # This also removes the backward pass of the first layers, if they are frozen.
        params = variables["params"]
        params = params | jax.lax.stop_gradient({name: params[name] for name in self.frozen_names})
        return self._embed_inputs({**variables, "params": params}, inputs)

    def get_statistic_widths(self, variables: Variables) -> list[int]:
        """Returns the width of each layer's statistics, in the order of an embedding."""
        waveform = jax.ShapeDtypeStruct(self.length_limits[:1], np.float32)
        frames = jax.eval_shape(self.compute_input, variables, waveform)
        return [spec.size for spec in jax.eval_shape(self._pool_layers, variables, frames)]

    def _embed_inputs(self, variables: Variables, inputs: Array) -> Array:
        return jnp.concatenate(jax.vmap(self._pool_layers, (None, 0))(variables, inputs), axis=1)

    def _pool_layers(self, variables: Variables, frames: Array) -> list[Array]:
        outputs = self.compute_layers(variables, frames)
        statistics = (_pool_layer(outputs[name], self.pooling) for name in self.layer_names)
        return [vector for vectors in statistics for vector in vectors]


def _assign_depths(layer_names: Sequence[str], output_names: Sequence[str] = ()) -> dict[str, int]:
    """Numbers `layer_names` from 0. The subtrees in `output_names` belong to the last layer."""
    depths = {name: depth for depth, name in enumerate(layer_names)}
    return depths | dict.fromkeys(output_names, len(layer_names) - 1)


class _SoundNetEncoder(Encoder):
    backbone_name, takes_spectrogram = "soundnet", False
    length_limits = soundnet.SHORTEST, np.inf
    parameter_depths = _assign_depths(tuple(soundnet.LAYERS))

    def compute_input(self, variables: Variables, waveform: Array) -> Array:
        return waveform[:, None]

    def compute_layers(self, variables: Variables, frames: Array) -> dict[str, Array]:
        outputs = self.module.apply(variables, frames[:, 0])
        return {name: output[:, None] for name, output in outputs.items()}

    def _embed_inputs(self, variables: Variables, inputs: Array) -> Array:
        if (self.layer_names, self.pooling) == (("conv7",), "mean"):  # It has a faster gradient.
            return self.module.apply(variables, inputs[..., 0], method="mean_conv7")
        return super()._embed_inputs(variables, inputs)


class _YamnetEncoder(Encoder):
    backbone_name = "yamnet"
    length_limits = yamnet.RATE_HZ, np.inf
    parameter_depths = _assign_depths(("stem", *yamnet.BLOCKS), ["logits"])

    def compute_input(self, variables: Variables, waveform: Array) -> Array:
        mel = self.module.apply(variables, yamnet.compute_spectrogram(waveform), method="mel")
        return yamnet.to_log_mel(mel)

    def compute_layers(self, variables: Variables, frames: Array) -> dict[str, Array]:
        outputs = self.module.apply(variables, yamnet.extract_patches(frames), method="encode")
        blocks = {name: jax.lax.collapse(outputs[name], 0, 2) for name in yamnet.BLOCKS}
        return blocks | {"logits": outputs["logits"].mean(axis=0)}


class _WhisperEncoder(Encoder):
    backbone_name, remat_by_default = "whisper", True

    @property
    def parameter_depths(self) -> dict[str, int]:
        _, *block_names = get_layer_names(self.module.layers)
        depths = _assign_depths(("positions", *block_names), ["final_norm"])
        return depths | {"conv1": 0, "conv2": 0}

    @property
    def length_limits(self) -> tuple[int, float]:
        return 2 * whisper.STRIDE, self.module.positions * whisper.STRIDE

    def compute_input(self, variables: Variables, waveform: Array) -> Array:
        return whisper.compute_log_mel(waveform, band_count=self.module.bands)

    def compute_layers(self, variables: Variables, frames: Array) -> dict[str, Array]:
        outputs = self.module.apply(variables, frames, method="encode")
        return {name: output[:, None] for name, output in outputs.items()}


class _AstEncoder(Encoder):
    backbone_name, remat_by_default = "ast", True

    @property
    def parameter_depths(self) -> dict[str, int]:
        head_names = ["logits_norm", "logits"] if self.module.class_count else []
        return _assign_depths(self.module.layer_names, ["final_norm", *head_names])

    @property
    def length_limits(self) -> tuple[int, float]:
        min_frame_count = self.module.patch_size + self.module.frame_stride  # two time steps
        frame_counts = min(min_frame_count, self.module.frame_count), self.module.frame_count
        return ast.count_samples(frame_counts[0]), ast.count_samples(frame_counts[1])

    def compute_input(self, variables: Variables, waveform: Array) -> Array:
        return self.module.compute_log_mel(waveform, frame_count=ast.count_frames(len(waveform)))

    def compute_layers(self, variables: Variables, frames: Array) -> dict[str, Array]:
        outputs = self.module.apply(variables, frames, method="encode")
        shape = self.module.row_count, -1, self.module.width
        return outputs | {
            name: outputs[name][ast.CLASS_TOKEN_COUNT :].reshape(shape).swapaxes(0, 1)
            for name in self.module.layer_names
        }


ENCODERS: dict[str, type[Encoder]] = {
    encoder.backbone_name: encoder
    for encoder in (_AstEncoder, _SoundNetEncoder, _WhisperEncoder, _YamnetEncoder)
}


def _pool_layer(output: Array, pooling: str) -> list[Array]:
    """Pools `[steps, bands, maps]` over time, and then averages each region of adjacent bands."""
    if output.ndim == 1:
        return [output]

    def average_regions(values: Array) -> Array:
        regions = jnp.array_split(values, min(_FREQUENCY_REGION_COUNT, len(values)))
        return jnp.concatenate([region.mean(axis=0) for region in regions])

    mean = output.mean(axis=0)
    if pooling == "mean":
        return [average_regions(mean)]
    std = jnp.sqrt(jnp.square(output - mean).mean(axis=0) + 1e-4)
    return [average_regions(mean), average_regions(std)]
