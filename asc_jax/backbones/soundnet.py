"""SoundNet on clips of any length, in bounded memory and with a few compiled shapes."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from asc_jax import schema
from asc_jax.arrays import Array
from asc_jax.backbones import streaming
from asc_jax.features.pooling import Summary, concatenate_summaries
from asc_jax.models import soundnet
from asc_jax.models.soundnet import CONTEXT_SAMPLES, OUTPUT_WIDTHS, STRIDE, SoundNet
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import read_soundnet

RANDOM_NOTICE = "Control experiment: SoundNet has random weights here, not its pretrained ones."

# Each size is an integer number of tiles. At 44.1 kHz they cover 1, 3, 5, 10, 18 and 30 s.
BUCKET_SIZES = tuple(1024 * column_count - 1027 for column_count in (48, 128, 224, 448, 800, 1312))
HOP_SAMPLES = (BUCKET_SIZES[-1] - sum(CONTEXT_SAMPLES)) // STRIDE * STRIDE


def pool_window(variables: Tree, waveform: Array, sample_range: Array, pooling: str) -> Summary:
    """Summarises all layers of one window from `split_windows`."""
    summaries: Any = SoundNet().apply(
        variables, waveform, *sample_range, pooling=pooling, method="pooled"
    )
    return concatenate_summaries([summaries[name] for name in OUTPUT_WIDTHS])


def split_windows(blocks: Iterable[Array]) -> Iterator[tuple[Array, np.ndarray]]:
    """Yields padded waveforms, each with its valid length and the start and stop of the pooling."""
    # Windows overlap by the receptive field, so every output equals that of the complete clip.
    start = 0
    for window, is_last in streaming.windows(blocks, BUCKET_SIZES[-1], HOP_SAMPLES):
        waveform = repeat_to_length(window, soundnet.SHORTEST)
        stop = 1024 * STRIDE if is_last else CONTEXT_SAMPLES[0] + HOP_SAMPLES
        sample_range = np.array([len(waveform), start, stop], np.int32)
        yield streaming.to_bucket(waveform, BUCKET_SIZES), sample_range
        start = CONTEXT_SAMPLES[0]


def generate_random_weights() -> Tree:
    """Returns untrained variables: He-normal kernels and identity batch normalisation."""
    rng = np.random.default_rng(0)
    variables: Tree = {"params": {}, "batch_stats": {}}
    for name, (input_count, map_count, kernel_size, _) in soundnet.LAYERS.items():
        zeros, ones = np.zeros(map_count, np.float32), np.ones(map_count, np.float32)
        scale = (2 / kernel_size / input_count) ** 0.5
        kernel = rng.standard_normal((kernel_size, input_count, map_count), np.float32) * scale
        variables["params"][name] = {"kernel": kernel, "bias": zeros, "gamma": ones, "beta": zeros}
        variables["batch_stats"][name] = {"mean": zeros, "var": ones}
    return variables


class SoundNetBackbone(streaming.WindowedBackbone):
    bytes_per_sample = 128
    split_windows, pool_window = staticmethod(split_windows), staticmethod(pool_window)

    def __init__(self, config: ConfigDict, weights: Tree | None = None) -> None:
        schema.check_section(schema.SoundNetOptions, config, "config.backbone")
        is_random = config.weights == "random"
        if weights is None:
            weights = generate_random_weights() if is_random else read_soundnet(config.weights)
        self.rate_hz, self.weights = config.rate_hz, weights
        self.notices = (RANDOM_NOTICE,) if is_random else ()
        super().__init__(SoundNet(), weights, OUTPUT_WIDTHS)
