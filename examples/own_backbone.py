"""A custom backbone, registered from outside the package. This file is also its config.

    asc-jax --config=examples/own_backbone.py --workdir=RUN
    python examples/own_backbone.py predict --model=RUN AUDIO

A saved model contains the backbone's name and weights but not its code, so `predict` must run in a
process that has registered it. An installed package registers it through an entry point.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax.backbones import register_backbone, streaming
from asc_jax.configs import layerwise
from asc_jax.features.pooling import Summary, summarise
from asc_jax.threads import ONE_THREAD

FRAME_LENGTH = 512
WINDOW_LENGTH = 64 * FRAME_LENGTH


class RandomProjection:
    """Has two layer outputs: a log spectrogram, and a random ReLU projection of it."""

    rate_hz = 16_000
    notices = ()

    def __init__(self, config: ConfigDict, weights: dict[str, Any] | None = None) -> None:
        if weights is None:
            shape = FRAME_LENGTH // 2 + 1, config.width
            weights = {"kernel": np.random.default_rng(0).normal(0, 0.05, shape).astype("float32")}
        kernel = weights["kernel"]
        self.weights = weights
        self.taps = {"spectrum": kernel.shape[0], "projection": kernel.shape[1]}
        self.identity = {
            "name": config.name,
            "kernel": hashlib.sha256(kernel.tobytes()).hexdigest(),
        }

    def pool(self, blocks: Iterable[np.ndarray], pooling: str) -> dict[str, np.ndarray]:
        # Fixed-size windows bound the memory use, and compile once.
        summaries = (
            summarise_window(
                self.weights["kernel"],
                streaming.to_bucket(waveform, [WINDOW_LENGTH]),
                len(waveform),
                pooling,
            )
            for waveform, _ in streaming.windows(blocks, WINDOW_LENGTH, WINDOW_LENGTH)
        )
        return streaming.join(summaries, self.taps)


# An FFT requires these compiler options if several threads call it concurrently.
@jax.jit(static_argnums=3, compiler_options=ONE_THREAD)
def summarise_window(kernel: jax.Array, waveform: jax.Array, length: int, pooling: str) -> Summary:
    frames = waveform.reshape(-1, FRAME_LENGTH) * jnp.hanning(FRAME_LENGTH)
    spectrum = jnp.log1p(100 * jnp.abs(jnp.fft.rfft(frames)))
    outputs = jnp.concatenate([spectrum, jax.nn.relu(spectrum @ kernel)], axis=1)
    return summarise(outputs, jnp.arange(0, WINDOW_LENGTH, FRAME_LENGTH)[:, None] < length, pooling)


register_backbone("random_projection", RandomProjection)


def get_config() -> ConfigDict:
    config = layerwise.get_config()
    config.name = "own_backbone"
    config.backbone = ConfigDict({"name": "random_projection", "width": 128})
    config.layerwise.pooling = "mean_std"
    return config.lock()


if __name__ == "__main__":
    from asc_jax.cli.main import run

    run()
