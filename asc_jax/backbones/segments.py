"""Features that do not depend on a clip's length: means over segments of a fixed length.

Zero padding affects most of SoundNet's deep layers, and Whisper adds a positional encoding. Values
pooled over a complete clip can therefore depend more on its length than on its content.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from asc_jax.arrays import Array, Blocks, get_namespace
from asc_jax.backbones import batching
from asc_jax.backbones.batching import Batches, Callback, Deferred, Step
from asc_jax.backbones.registry import Backbone
from asc_jax.backbones.streaming import (
    WindowPooler,
    WindowSplitter,
    is_windowed,
    pool_waveform,
)
from asc_jax.data.audio.windows import windows
from asc_jax.errors import UserError
from asc_jax.features import microphones
from asc_jax.features.level import levelled
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree


class SegmentFunction(NamedTuple):
    """A function from one `[samples, channels]` segment to a vector, in two equivalent forms."""

    # NumPy, batched across clips: `enqueue(batches, callback, segment, *response)`. An optional
    # impulse `response` is applied with `microphones.record`, after any prepended transforms.
    enqueue: Callable[..., None]
    apply: Callable[[jax.Array], jax.Array]  # pure JAX

    @classmethod
    def from_step(cls, step: Step, variables: Tree | None = None) -> Self:
        """Derives both forms from `step`. `variables` are the source of `step.weights`."""
        convolving_step = step._replace(preprocess=microphones.record)

        def enqueue_step(batches: Batches, callback: Callback, *inputs: np.ndarray) -> None:
            batches.add(convolving_step if inputs[1:] else step, callback, *inputs)

        return cls(enqueue_step, lambda segment: step.function(variables, segment, *step.options))

    @classmethod
    def from_callable(cls, function: Callable[[Any], Any]) -> Self:
        """Uses `function` as both forms, without batching."""

        def call_function(_: Batches, callback: Callback, *inputs: np.ndarray) -> None:
            callback(function(microphones.record(*inputs) if inputs[1:] else inputs[0]))

        return cls(call_function, function)

    def prepend_transform(self, transform: Callable[[Any], Any]) -> Self:
        """Returns the function of `transform(segment)`, which must accept NumPy and JAX arrays."""
        return type(self)(
            lambda batches, callback, segment, *response: self.enqueue(
                batches, callback, transform(segment), *response
            ),
            lambda segment: self.apply(transform(segment)),
        )

    def concatenate_outputs(self, other_function: Self) -> Self:
        """Returns the function whose output is that of `self`, followed by `other_function`'s."""

        def enqueue_both(batches: Batches, callback: Callback, *inputs: np.ndarray) -> None:
            outputs: dict[int, np.ndarray] = {}

            def store_output(index: int, output: np.ndarray) -> None:
                outputs[index] = output
                if len(outputs) == 2:
                    callback(np.concatenate([outputs[0], outputs[1]]))

            self.enqueue(batches, functools.partial(store_output, 0), *inputs)
            other_function.enqueue(batches, functools.partial(store_output, 1), *inputs)

        return type(self)(
            enqueue_both,
            lambda segment: jnp.concatenate([self.apply(segment), other_function.apply(segment)]),
        )

    @batching.to_batchable
    async def compute_mean(self, blocks: Blocks, size: int) -> np.ndarray:
        """Computes `mean` of this function over one clip."""
        segments = (
            (0, weight, repeat_to_length(samples, size))
            for _, weight, samples in split_segments(blocks, size)
        )
        return (await batching.run_batched(self.compute_means, segments, 1))[0]

    @batching.batchable
    def compute_means(
        self,
        segments: Iterable[tuple[int, int, *tuple[np.ndarray, ...]]],
        mean_count: int,
        *,
        batches: Batches,
    ) -> Deferred[list[np.ndarray]]:
        """Computes `mean_count` weighted means from `(mean index, weight, segment, *response)`."""
        totals, total_weights = [np.zeros(())] * mean_count, [0] * mean_count

        def accumulate_output(index: int, weight: int, output: ArrayLike) -> None:
            totals[index] = totals[index] + weight * np.asarray(output, np.float64)
            total_weights[index] += weight

        for index, weight, *inputs in segments:
            self.enqueue(batches, functools.partial(accumulate_output, index, weight), *inputs)
        return lambda: [
            (total / weight).astype(np.float32)
            for total, weight in zip(totals, total_weights, strict=True)
        ]


class LayerPooling(NamedTuple):
    """Describes a feature vector that starts with the output of `make_pooling_function`."""

    backbone: Backbone
    backbone_name: str
    pooling: str
    keep_level: bool
    suffix: tuple[SegmentFunction, int] | None = None  # computes any further values; their count


def mean(pool: Callable[[np.ndarray], ArrayLike], blocks: Blocks, size: int) -> np.ndarray:
    """Averages a function over a clip's segments, in bounded memory.

    A clip shorter than `size` is repeated to fill one segment. The last segment ends with the clip,
    so it may overlap the previous one. Each is weighted by the number of new samples in it.

    Args:
      pool: Maps one `[size, channels]` segment to an array.
      blocks: The clip's consecutive `[samples, channels]` blocks.
      size: The segment length in samples.

    Returns:
      The float32 weighted mean, with the shape of one output of `pool`.
    """
    return SegmentFunction.from_callable(pool).compute_mean(blocks, size)


def pure_mean(
    pool: Callable[[jax.Array], jax.Array],
    wave: jax.Array,
    size: int,
    sample_count: jax.Array | None = None,
) -> jax.Array:
    """Computes `mean` as a pure JAX function.

    Args:
      pool: A pure JAX function that maps one `[size, channels]` segment to an array.
      wave: The waveform of a complete clip, `[samples, channels]`.
      size: The segment length in samples.
      sample_count: The number of valid samples, which may be traced. By default, all.

    Returns:
      The weighted mean, with the shape of one output of `pool`.
    """
    if sample_count is not None:
        starts, weights = locate_segments(sample_count, len(wave), size)
        outputs = jax.lax.map(
            lambda start: pool(_slice_or_repeat(wave, start, size, sample_count)), starts
        )
        return jnp.tensordot(weights / weights.sum(), outputs, 1, precision="highest")
    # An array with no channels has the same segment boundaries, and uses no memory.
    starts, weights, _ = zip(*split_segments([np.empty((len(wave), 0))], size), strict=True)
    if len(starts) == 1:
        return pool(repeat_to_length(wave, size)[:size])
    outputs = jax.lax.map(
        lambda start: pool(jax.lax.dynamic_slice_in_dim(wave, start, size)), np.array(starts)
    )
    return jnp.average(outputs, axis=0, weights=np.array(weights, np.float32))


def locate_segments(length: Array, max_length: int, size: int) -> tuple[Array, Array]:
    """Returns the starts and weights of `mean`'s segments. Those beyond `length` have weight 0."""
    xp, min_tail_length = get_namespace(length), size // 1000
    # The shapes depend only on `max_length`, so `length` may be traced.
    offsets = np.arange(0, max(max_length - min_tail_length, 1), size, dtype=np.int32)
    new_sample_counts = xp.minimum(length - offsets, size)
    is_valid = (new_sample_counts > min_tail_length) | (offsets == 0)
    weights = xp.where(is_valid, new_sample_counts, 0).astype(np.float32)
    return xp.maximum(xp.minimum(offsets, length - size), 0), weights


def _slice_or_repeat(waveform: Array, start: Array, size: int, length: Array) -> Array:
    """Computes `gather_wrapped_rows`, as a faster slice if the segment does not wrap around."""
    gather_rows = functools.partial(gather_wrapped_rows, waveform, start, size, length)
    if len(waveform) < size:
        return gather_rows()
    slice_rows = functools.partial(jax.lax.dynamic_slice_in_dim, waveform, start, size)
    return jax.lax.cond(length < size, gather_rows, slice_rows)


def gather_wrapped_rows(values: Array, start: Array, size: int, length: Array) -> Array:
    """Returns `size` rows from `start`, wrapping around after the first `length` rows."""
    return values.take((start + get_namespace(values).arange(size)) % length, axis=0, mode="clip")


async def pool_clip(backbone: Backbone, pooling: str, blocks: Blocks) -> np.ndarray:
    """Pools each layer output over a complete clip, without segments, and concatenates them."""
    layers = await batching.run_batched(backbone.pool, blocks, pooling)
    return np.concatenate([layers[name] for name in backbone.taps], dtype=np.float32)


def make_pooling_function(
    backbone: Backbone, backbone_name: str, pooling: str, *, keep_level: bool
) -> SegmentFunction:
    """Returns the function that pools a segment's layer outputs and concatenates them."""

    def pool_segment(segment: np.ndarray) -> np.ndarray:
        layers = backbone.pool([segment if keep_level else levelled(segment)], pooling)
        return np.concatenate([layers[name] for name in backbone.taps], dtype=np.float32)

    def pool_segment_in_jax(segment: jax.Array) -> jax.Array:
        if not hasattr(backbone, "pure_pool"):
            raise UserError(
                f"config.backbone.name={backbone_name!r} has only pool, which runs outside JAX, "
                "but Model.apply and export require pure_pool. Use Model.predict, or a backbone "
                "that implements pure_pool."
            )
        layers = backbone.pure_pool(segment if keep_level else levelled(segment), pooling)
        return jnp.concatenate([layers[name] for name in backbone.taps])

    function = SegmentFunction.from_callable(pool_segment)
    if is_windowed(backbone):
        # One step also normalises the level on the device.
        window_functions = backbone.split_windows, backbone.pool_window
        options = *window_functions, tuple(backbone.taps.items()), pooling, keep_level
        function = SegmentFunction.from_step(backbone.make_step(_pool_layers, *options))
    return function._replace(apply=pool_segment_in_jax)


def _pool_layers(
    variables: Tree,
    segment: jax.Array,
    split_windows: WindowSplitter,
    pool_window: WindowPooler,
    layer_widths: tuple[tuple[str, int], ...],
    pooling: str,
    keep_level: bool,
) -> jax.Array:
    waveform = segment if keep_level else levelled(segment)
    layers = pool_waveform(
        split_windows, pool_window, variables, waveform, dict(layer_widths), pooling
    )
    return jnp.concatenate(list(layers.values()))


def split_segments(blocks: Blocks, size: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yields each segment's start index, its number of new samples, and its samples."""
    previous_end = 0
    for start, samples in windows(blocks, window=size, hop=size):
        yield start, start + len(samples) - previous_end, samples
        previous_end = start + len(samples)
