"""Regroups a stream of `[samples, channels]` blocks, in one pass and bounded memory."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from asc_jax.errors import require_range


def to_mono(block: Any) -> Any:
    """Averages the channels of a NumPy or JAX array. `mean` is ten times slower on this axis."""
    if block.shape[1] == 1:
        return block[:, 0]
    return functools.reduce(operator.add, block.T) / np.float32(block.shape[1])


def split_blocks(
    blocks: Iterable[np.ndarray], size: int, hop: int
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields `(segment, is_last)` of `size` samples every `hop`, where `hop <= size`."""
    # The last segment extends to the end of the clip. It may be shorter, but is never empty.
    buffered_blocks: list[np.ndarray] = []
    buffered_count = 0
    for block in blocks:
        buffered_blocks.append(block)
        buffered_count += len(block)
        while buffered_count > size:
            waveform = concatenate_blocks(buffered_blocks)
            yield waveform[:size], False
            buffered_blocks, buffered_count = [waveform[hop:]], buffered_count - hop
    if not buffered_count:
        raise ValueError("blocks is empty; a clip requires at least one sample.")
    yield concatenate_blocks(buffered_blocks), True


def concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def iterate_slices(samples: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (samples[start : start + size] for start in range(0, len(samples), size))


def windows(
    blocks: Iterable[np.ndarray], *, window: int, hop: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Regroups a stream of audio blocks into windows of equal length.

    A final window that ends with the recording covers the remainder, unless the remainder is under
    a thousandth of a window, as codec padding is. A recording shorter than `window` is yielded
    as one shorter window.

    Args:
      blocks: Consecutive `[samples, channels]` arrays.
      window: The window length in samples.
      hop: The distance between window starts in samples.

    Yields:
      The index of each window's first sample, and the `[window, channels]` array.
    """
    require_range("window (in samples)", window, 1)
    require_range("hop (in samples)", hop, 1)
    buffered_blocks: list[np.ndarray] = []
    sample_count = start = covered_count = 0
    for block in blocks:
        buffered_blocks.append(block)
        sample_count += len(block)
        if start + window > sample_count and start <= sample_count:
            continue
        samples = concatenate_blocks(buffered_blocks)
        offset = sample_count - len(samples)
        while start + window <= sample_count:
            yield start, samples[start - offset : start - offset + window].copy()
            covered_count, start = start + window, start + hop
        buffered_blocks = [samples[-window:]]
    if sample_count - covered_count > (window // 1000 if covered_count else 0):
        tail = np.concatenate(buffered_blocks)[-window:]
        yield sample_count - len(tail), tail
