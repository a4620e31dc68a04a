"""Pooling in bounded memory: a clip is split into windows, and their summaries are merged."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np

from asc_jax import devices
from asc_jax.arrays import Array, Blocks, get_namespace
from asc_jax.backbones.batching import Batches, Deferred, Step, batchable, is_batchable
from asc_jax.data.audio.windows import split_blocks, to_mono
from asc_jax.errors import require_choice
from asc_jax.features.pooling import (
    COMBINED_POOLING,
    POOLINGS,
    Summary,
    finalise_summary,
    merge_summaries,
)
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import hash_tree

type WindowSplitter = Callable[[Iterable[Any]], Iterator[tuple[Any, Any]]]
"""Maps blocks to waveforms of a few fixed lengths, each with its range of valid samples."""
type WindowPooler = Callable[[Tree, Any, Any, str], Summary]
"""Pure JAX: maps variables, a waveform, its range and a pooling to a summary of all layers."""


def windows(blocks: Blocks, size: int, hop: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields mono windows of up to `size` samples every `hop`, and whether each is the last."""
    return split_blocks(map(to_mono, blocks), size, hop)


def to_bucket(waveform: np.ndarray, bucket_sizes: Sequence[int]) -> np.ndarray:
    """Zero-pads `waveform` to the first of `bucket_sizes` that is at least its length."""
    is_traced = isinstance(waveform, jax.Array)  # so its length is already fixed
    if is_traced or (len(waveform) in bucket_sizes and waveform.dtype == np.float32):
        return waveform
    size = next(size for size in bucket_sizes if size >= len(waveform))
    # On a CPU, JAX copies an argument unless it is aligned to 64 bytes.
    buffer = np.empty(size + 16, np.float32)
    aligned_buffer = buffer[-buffer.ctypes.data % 64 // 4 :][:size]
    aligned_buffer[: len(waveform)], aligned_buffer[len(waveform) :] = waveform, 0
    return aligned_buffer


def join(summaries: Iterable[Summary], layer_widths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Merges the windows' summaries in float64, and returns a vector for each layer."""
    return merge_layer_summaries(map(_to_float64, summaries), layer_widths)


def merge_layer_summaries(
    summaries: Iterable[Summary], layer_widths: Mapping[str, int]
) -> dict[str, Array]:
    """Merges NumPy or JAX summaries of concatenated layers, and splits the result by layer."""
    clip_summary = functools.reduce(_merge_pair, summaries)
    ends = list(itertools.accumulate(layer_widths.values()))
    statistics = finalise_summary(clip_summary).astype(np.float32).reshape(-1, ends[-1])
    return {
        name: statistics[:, end - width : end].flatten()
        for (name, width), end in zip(layer_widths.items(), ends, strict=True)
    }


def _to_float64(summary: Summary) -> Summary:
    return jax.tree.map(lambda field: np.asarray(field, np.float64), summary)


def _merge_pair(left: Summary, right: Summary) -> Summary:
    return merge_summaries(
        jax.tree.map(lambda *pair: get_namespace(*pair).stack(pair), left, right)
    )


class WindowedBackbone:
    """Derives a backbone's `pool` and `pure_pool` from `split_windows` and `pool_window`."""

    rate_hz: int
    weights: Tree
    bytes_per_sample: int  # see `Step`
    min_sample_count = 0
    split_windows: WindowSplitter
    pool_window: WindowPooler

    def __init__(self, module: Any, variables: Tree, layer_widths: Mapping[str, int]) -> None:
        self.module, self.variables, self.taps = module, variables, layer_widths
        self.device_variables = devices.PerDeviceCopies(variables)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        name = type(self).__name__
        return {"name": name, "rate_hz": self.rate_hz, "weights": hash_tree(self.weights)}

    @batchable
    def pool(
        self, blocks: Blocks, pooling: str, *, batches: Batches
    ) -> Deferred[dict[str, np.ndarray]]:
        if pooling != COMBINED_POOLING:
            require_choice("pooling", pooling, POOLINGS)
        step = self.make_step(self.pool_window, pooling)
        accumulator: list[Summary] = []

        def accumulate_summary(summary: Summary) -> None:
            accumulator[:] = [functools.reduce(_merge_pair, accumulator, _to_float64(summary))]

        for window in self.split_windows(blocks):
            batches.add(step, accumulate_summary, *window)
        return lambda: merge_layer_summaries(accumulator, self.taps)

    def pure_pool(self, wave: jax.Array, pooling: str) -> dict[str, jax.Array]:
        return pool_waveform(
            self.split_windows, self.pool_window, self.variables, wave, self.taps, pooling
        )

    def make_step(self, function: Callable[..., Any], *options: Any) -> Step:
        """Returns the step of a `function` that applies this backbone's network."""
        weights = self.device_variables
        return Step(function, self.bytes_per_sample, options, weights, self.min_sample_count)


def pool_waveform(
    split_windows: WindowSplitter,
    pool_window: WindowPooler,
    variables: Tree,
    waveform: jax.Array,
    layer_widths: Mapping[str, int],
    pooling: str,
) -> dict[str, jax.Array]:
    """Pools each layer over all windows of a `[samples, channels]` waveform, in pure JAX."""
    summaries = [pool_window(variables, *window, pooling) for window in split_windows([waveform])]
    return merge_layer_summaries(summaries, layer_widths)


def is_windowed(backbone: object) -> TypeGuard[WindowedBackbone]:
    """Returns whether `backbone.pool` runs `pool_window`, which an override of it may not."""
    return isinstance(backbone, WindowedBackbone) and is_batchable(backbone.pool)
