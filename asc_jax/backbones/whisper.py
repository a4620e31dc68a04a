"""Whisper's encoder on clips of any length, without padding to 30 s. Long clips use windows."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax.arrays import Array
from asc_jax.backbones import streaming
from asc_jax.features.pooling import Summary, summarise
from asc_jax.models.transformer import get_layer_names
from asc_jax.models.whisper import RATE_HZ, STRIDE, build_encoder, count_steps
from asc_jax.storage.files import Tree
from asc_jax.storage.hub_checkpoints import read_whisper

BUCKET_SIZES = tuple(STRIDE * step_count for step_count in (64, 128, 256, 512, 1024, 1500))
# Consecutive windows overlap, so that the end of a clip is never encoded without context.
OVERLAP_SAMPLES = RATE_HZ


def pool_window(variables: Tree, waveform: Array, sample_range: Array, pooling: str) -> Summary:
    """Summarises all layers of one window from `split_windows`."""
    length, start = sample_range
    layers: Any = build_encoder(variables).apply(variables, waveform, length)
    values = jnp.concatenate(list(layers.values()), axis=1)
    step_indices = jnp.arange(len(values))[:, None]
    mask = (step_indices >= start // STRIDE) & (step_indices < count_steps(length))
    return summarise(values, mask, pooling)


def split_windows(blocks: Iterable[Array]) -> Iterator[tuple[Array, np.ndarray]]:
    """Yields padded waveforms, each with its valid length and the start of the pooling."""
    start, size = 0, BUCKET_SIZES[-1]
    for window, _ in streaming.windows(blocks, size, size - OVERLAP_SAMPLES):
        yield streaming.to_bucket(window, BUCKET_SIZES), np.array([len(window), start], np.int32)
        start = OVERLAP_SAMPLES


class WhisperBackbone(streaming.WindowedBackbone):
    bytes_per_sample = 512
    split_windows, pool_window = staticmethod(split_windows), staticmethod(pool_window)
    rate_hz = RATE_HZ
    notices = ()

    def __init__(self, config: ConfigDict, weights: Tree | None = None) -> None:
        self.weights = read_whisper(config.weights) if weights is None else weights
        encoder = build_encoder(self.weights)
        layer_widths = dict.fromkeys(get_layer_names(encoder.layers), encoder.width)
        super().__init__(encoder, self.weights, layer_widths)
