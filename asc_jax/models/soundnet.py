"""SoundNet (Aytar et al. 2016) up to conv7, with the 15 layer outputs of Singh et al. (2018).

`_run_direct_convolutions` defines the network, and accelerators run it. CPUs and exported models
run an equivalent, faster implementation, whose convolutions are in `soundnet_overlap_save`.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from asc_jax.errors import UserError
from asc_jax.features.pooling import Summary, merge_summaries, summarise
from asc_jax.features.spectral import to_float_waveform, to_mono_waveform
from asc_jax.models import layers, soundnet_overlap_save as overlap_save
from asc_jax.models.soundnet_overlap_save import OutputReducer


class LayerSpec(NamedTuple):
    """A convolution of stride 2, padded by half its kernel on each side, and its max pooling."""

    input_width: int
    output_width: int
    kernel_size: int
    pool_size: int = 1


LAYERS = {
    "conv1": LayerSpec(1, 16, 64, pool_size=8),
    "conv2": LayerSpec(16, 32, 32, pool_size=8),
    "conv3": LayerSpec(32, 64, 16),
    "conv4": LayerSpec(64, 128, 8),
    "conv5": LayerSpec(128, 256, 4, pool_size=4),
    "conv6": LayerSpec(256, 512, 4),
    "conv7": LayerSpec(512, 1024, 4),
}
OUTPUT_WIDTHS = {
    name: LAYERS[f"conv{name[-1]}"].output_width
    for name in (
        *("pool1", "p-conv2", "conv2", "pool2", "p-conv3", "conv3", "p-conv4", "conv4"),
        *("p-conv5", "conv5", "pool5", "p-conv6", "conv6", "p-conv7", "conv7"),
    )
}
"""The number of feature maps in each layer output. "p-conv" outputs are taken before ReLU."""
INPUT_GAIN = 256.0  # the network was trained on waveforms from -256 to 256
EPSILON = 1e-5
SHORTEST = 4574  # the minimum input length in samples; below it, pool5 is empty
STRIDE = 32768  # samples per time step of conv7
CONTEXT_SAMPLES = (2 * STRIDE, 4096)  # bounds on the receptive field before and after a time step


def count_output_steps(sample_count: Array | int) -> dict[str, Array | int]:
    """Returns the number of time steps in each layer output for `sample_count` input samples."""
    step_counts, length = {}, sample_count
    for name, layer in LAYERS.items():
        length = step_counts[name] = step_counts[f"p-{name}"] = length // 2 + 1
        length = step_counts[f"pool{name[-1]}"] = length // layer.pool_size
    return {name: step_counts[name] for name in OUTPUT_WIDTHS}


def _compute_output_strides() -> dict[str, Array | int]:
    base_counts, step_counts = count_output_steps(0), count_output_steps(STRIDE)
    return {name: STRIDE // (step_counts[name] - base_counts[name]) for name in OUTPUT_WIDTHS}


class _FoldedWeights(NamedTuple):
    """Weights whose pre-activation output is `convolve(x, kernel) * scale + shift`."""

    kernel: Array
    scale: Array
    shift: Array


class _LayerParameters(nn.Module):
    """Declares a layer's variables, and merges its bias and batch normalisation."""

    layer: LayerSpec

    @nn.compact
    def __call__(self) -> _FoldedWeights:
        input_width, width, kernel_size, _ = self.layer
        shape = kernel_size, input_width, width
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (width,))
        gamma = self.param("gamma", nn.initializers.ones, (width,))
        beta = self.param("beta", nn.initializers.zeros, (width,))
        mean = self.variable("batch_stats", "mean", jnp.zeros, width).value
        variance = self.variable("batch_stats", "var", jnp.ones, width).value
        scale = gamma * lax.rsqrt(variance + EPSILON)
        return _FoldedWeights(kernel, scale, (bias - mean) * scale + beta)


class SoundNet(nn.Module):
    """SoundNet (Aytar et al. 2016), with the 15 layer outputs of Singh et al. (2018).

    A call maps one mono waveform, `[samples]` with full scale at 1, to a dict of layer outputs,
    each `[steps, maps]`. Use `jax.vmap` for a batch. The optional second argument, `length`, is
    the number of samples before any padding, at least `SHORTEST` (4,574). Padding changes no
    output, and the time steps that it adds are zero. Batch normalisation always uses the stored
    statistics.

    Attributes:
      tile_columns: The tile size of layers 1 and 2 on a CPU, in units of 1,024 samples. It affects
        only speed.
    """

    # On one thread, XLA uses a much slower kernel for products of 32 columns or fewer.
    tile_columns: int = 64

    def setup(self) -> None:
        self.layers = [_LayerParameters(layer, name=name) for name, layer in LAYERS.items()]

    def __call__(self, wave: Array, length: Array | int | None = None) -> dict[str, Array]:
        wave = to_mono_waveform(wave)
        length = len(wave) if length is None else length
        step_counts, padded_step_counts = count_output_steps(length), count_output_steps(len(wave))

        def mask_padding(name: str, values: Array, step_indices: Array) -> Array:
            return jnp.where(step_indices < step_counts[name], values, 0)

        def merge_tiles(name: str, tiles: Array) -> Array:
            return overlap_save.concatenate_tiles(tiles)[: padded_step_counts[name], :, None]

        outputs = self._compute_outputs(wave, length, mask_padding, merge_tiles)
        return {name: outputs[name][..., 0] for name in OUTPUT_WIDTHS}

    def pooled(
        self, wave: Array, length: Array, start: Array, stop: Array, *, pooling: str
    ) -> dict[str, Summary]:
        """Summarises each layer output over a time range.

        Args:
          wave: A mono waveform, `[samples]`.
          length: The number of samples before any padding.
          start: The index of the range's first sample, a multiple of `STRIDE` (32,768).
          stop: The index after the range's last sample, a multiple of `STRIDE`.
          pooling: "sum", "max" or "mean_std".

        Returns:
          The pooling statistics of each layer output, by name.
        """
        step_counts, strides = count_output_steps(length), _compute_output_strides()

        def summarise_range(name: str, values: Array, step_indices: Array) -> Summary:
            stop_index = jnp.minimum(step_counts[name], stop // strides[name])
            mask = (step_indices >= start // strides[name]) & (step_indices < stop_index)
            return summarise(values, mask, pooling, axes=(0, 2))

        return self._compute_outputs(
            wave, length, summarise_range, lambda _, tiles: merge_summaries(tiles)
        )

    def mean_conv7(self, waves: Array) -> Array:
        """Averages conv7 over time for a batch of waveforms.

        It equals a `vmap` of the module, with a faster gradient on a CPU: layers 1 and 2 process
        the clips sequentially, to stay in the cache, and the other layers process them together,
        to share the large kernels.

        Args:
          waves: Mono waveforms without padding, `[clips, samples]`.

        Returns:
          The mean activations, `[clips, 1024]`.
        """
        weights, waves = [layer() for layer in self.layers], to_float_waveform(waves)
        length = waves.shape[1]
        clips_per_tile = self.tile_columns * overlap_save.COLUMN_SAMPLES // length

        def compute_pool2(waveform: Array) -> Array:
            return _run_tiled(weights, waveform, length, lambda *_: None, self.tile_columns)[1]

        def to_mean(name: str, values: Array, step_indices: Array) -> Array:
            return values.mean((0, 2))

        def run_on_cpu(waves: Array) -> Array:
            batch_size = clips_per_tile if clips_per_tile > 1 else None
            pool2 = lax.map(compute_pool2, waves, batch_size=batch_size)
            return jax.vmap(lambda x: _run_from_pool2(weights, x, length, to_mean)["conv7"])(pool2)

        run_on_accelerator = jax.vmap(
            lambda x: _run_direct_convolutions(weights, x, length, to_mean)["conv7"]
        )
        return layers.convolve_by_platform(waves, cpu=run_on_cpu, accelerator=run_on_accelerator)

    def _compute_outputs[T](
        self,
        waveform: Array,
        length: Array | int,
        reduce_output: OutputReducer[T],
        merge_tiles: Callable[[str, T], T],
    ) -> dict[str, T]:
        """Returns `reduce_output` of each layer output. `merge_tiles` combines per-tile results."""
        weights = [layer() for layer in self.layers]

        def run_on_cpu(waveform: Array) -> dict[str, T]:
            tiles, pool2 = _run_tiled(weights, waveform, length, reduce_output, self.tile_columns)
            outputs = {name: merge_tiles(name, values) for name, values in tiles.items()}
            return outputs | _run_from_pool2(weights, pool2, length, reduce_output)

        def run_on_accelerator(waveform: Array) -> dict[str, T]:
            return _run_direct_convolutions(weights, waveform, length, reduce_output)

        return layers.convolve_by_platform(waveform, cpu=run_on_cpu, accelerator=run_on_accelerator)


def _run_direct_convolutions[T](
    weights: list[_FoldedWeights], waveform: Array, length: Array | int, reduce: OutputReducer[T]
) -> dict[str, T]:
    """Runs all layers as direct convolutions."""
    x = jnp.where(jnp.arange(len(waveform)) < length, INPUT_GAIN * waveform, 0)[:, None]
    return _run_layers(weights, x, length, reduce, _apply_lax_convolution)


def _apply_lax_convolution(x: Array, kernel: Array) -> Array:
    """Convolves `[steps, inputs]` with `[kernel_size, inputs, outputs]` at a stride of 2."""
    return lax.conv_general_dilated(
        x[None],
        kernel,
        window_strides=(2,),
        padding=[(len(kernel) // 2, len(kernel) // 2)],
        dimension_numbers=("NWC", "WIO", "NWC"),
        precision=lax.Precision.HIGHEST,
    )[0]


def _run_layers[T](
    weights: list[_FoldedWeights],
    x: Array,
    length: Array | int,
    reduce_output: OutputReducer[T],
    convolve: Callable[[Array, Array], Array],
) -> dict[str, T]:
    """Runs the last `len(weights)` layers on `[steps, maps]`, and reduces each layer output."""
    step_counts, outputs = count_output_steps(length), {}
    first_index = len(LAYERS) - len(weights)

    def record_output(name: str, values: Array) -> Array:
        if name not in OUTPUT_WIDTHS:
            return values
        step_indices = jnp.arange(len(values))[:, None]
        outputs[name] = reduce_output(name, values[..., None], step_indices[..., None])
        return jnp.where(step_indices < step_counts[name], values, 0)

    x = record_output(f"pool{first_index}", x)
    for name, (kernel, scale, shift) in zip(list(LAYERS)[first_index:], weights, strict=True):
        x = convolve(x, kernel) * scale + shift
        record_output(f"p-{name}", x)
        x = record_output(name, jnp.maximum(x, 0))
        if (pool_size := LAYERS[name].pool_size) > 1:
            x = x[: len(x) - len(x) % pool_size].reshape(-1, pool_size, x.shape[1]).max(1)
            x = record_output(f"pool{name[-1]}", x)
    return outputs


def _run_tiled[T](
    weights: list[_FoldedWeights],
    waveform: Array,
    length: Array | int,
    reduce_output: OutputReducer[T],
    tile_columns: int,
) -> tuple[dict[str, T], Array]:
    """Runs layers 1 and 2 on a CPU. Returns their reduced outputs per tile, and pool2."""
    if len(waveform) < SHORTEST:
        raise UserError(
            f"The waveform has {len(waveform)} samples, but SoundNet requires at least {SHORTEST}. "
            "Repeat the clip to that length."
        )
    conv1, conv2 = weights[:2]
    tiles, pool2 = overlap_save.run_first_layers(
        waveform,
        conv1=(conv1.kernel[:, 0] * (INPUT_GAIN * conv1.scale), conv1.shift),
        conv2=(conv2.kernel * conv2.scale, conv2.shift),
        lengths=(length, count_output_steps(length)["pool1"]),
        tile_columns=tile_columns,
        reduce_output=reduce_output,
    )
    return tiles, pool2[: count_output_steps(len(waveform))["pool2"]]


def _run_from_pool2[T](
    weights: list[_FoldedWeights], pool2: Array, length: Array | int, reduce: OutputReducer[T]
) -> dict[str, T]:
    """Runs layers 3 to 7 on a CPU."""
    return _run_layers(weights[2:], pool2, length, reduce, overlap_save.convolve_as_matmul)
