"""YAMNet on clips of any length: one patch per second, with outputs averaged over frequency."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax.arrays import Array, get_namespace
from asc_jax.backbones import streaming
from asc_jax.features.pooling import Summary, concatenate_summaries, summarise
from asc_jax.features.spectral import make_mel_filters
from asc_jax.models import yamnet
from asc_jax.models.yamnet import CLASS_COUNT, OUTPUT_WIDTHS, RATE_HZ, STEM_WIDTH, Yamnet
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import read_yamnet, unpack_yamnet_variables

RANDOM_NOTICE = "Control experiment: YAMNet has random weights here, not its pretrained ones."

BUCKET_SIZES = tuple(RATE_HZ * duration_s for duration_s in (1, 3, 5, 10))


def split_windows(blocks: Iterable[Array]) -> Iterator[tuple[Array, np.ndarray]]:
    """Yields padded waveforms, each with its valid length: an integer number of seconds."""
    context: list[Array] = []
    for window, _ in streaming.windows(blocks, BUCKET_SIZES[-1], BUCKET_SIZES[-1]):
        waveform = window[: len(window) - len(window) % RATE_HZ]
        # The clip's last second covers a remainder, unless that is as short as codec padding.
        if len(window) - len(waveform) > RATE_HZ // 1000 or not (context or len(waveform)):
            xp = get_namespace(window)
            last_second = repeat_to_length(xp.concatenate([*context, window])[-RATE_HZ:], RATE_HZ)
            waveform = xp.concatenate([waveform, last_second])
        if len(waveform):
            yield streaming.to_bucket(waveform, BUCKET_SIZES), np.array(len(waveform), np.int32)
        context = [window[-RATE_HZ:]]


def pool_window(variables: Tree, waveform: Array, length: Array | int, pooling: str) -> Summary:
    """Summarises all layers over the first `length` samples of one window from `split_windows`."""
    layers: Any = Yamnet().apply(variables, waveform)
    patch_mask = (RATE_HZ * jnp.arange(len(waveform) // RATE_HZ) < length)[:, None, None]
    summaries = []
    for name in OUTPUT_WIDTHS:
        values = layers[name][:, None] if name == "logits" else layers[name].mean(axis=2)
        mask = jnp.broadcast_to(patch_mask, (*values.shape[:2], 1))
        summaries.append(summarise(values, mask, pooling, axes=(0, 1)))
    return concatenate_summaries(summaries)


def generate_random_weights() -> Tree:
    """Returns untrained weights from a fixed seed, in the int8 format of `read_yamnet`."""
    rng = np.random.default_rng(2)

    def generate_layer(*shape: int) -> Tree:
        # He initialisation: uniform int8 values have a standard deviation of 73.
        scale = np.full(shape[-1], np.sqrt(2 / np.prod(shape[:-1])) / 73, np.float32)
        kernel, bias = rng.integers(-127, 128, shape, np.int8), rng.normal(0, 0.1, shape[-1])
        return {"kernel": kernel, "scale": scale, "bias": bias.astype(np.float32)}

    params = {"stem": generate_layer(3, 3, STEM_WIDTH), "logits": generate_layer(1024, CLASS_COUNT)}
    input_count = STEM_WIDTH
    for name, (map_count, _) in yamnet.BLOCKS.items():
        params[name] = {
            "depthwise": generate_layer(3, 3, input_count),
            "pointwise": generate_layer(input_count, map_count),
        }
        input_count = map_count
    names = "\n".join(f"<sound {index}>" for index in range(CLASS_COUNT))
    bin_count = yamnet.FFT_SIZE // 2 + 1
    filters = make_mel_filters(bin_count, band_count=yamnet.BAND_COUNT, rate_hz=RATE_HZ)
    return {"params": params, "mel": filters, "sounds": np.frombuffer(names.encode(), np.uint8)}


class YamnetBackbone(streaming.WindowedBackbone):
    bytes_per_sample = 128
    split_windows, pool_window = staticmethod(split_windows), staticmethod(pool_window)
    rate_hz = RATE_HZ
    non_parameter_keys = ("mel", "sounds")  # a filter bank, and class names

    def __init__(self, config: ConfigDict, weights: Tree | None = None) -> None:
        is_random = config.weights == "random"
        if weights is None:
            weights = generate_random_weights() if is_random else read_yamnet(config.weights)
        self.weights, self.notices = weights, (RANDOM_NOTICE,) if is_random else ()
        super().__init__(Yamnet(), unpack_yamnet_variables(weights), OUTPUT_WIDTHS)
