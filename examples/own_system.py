"""A custom system, registered from outside the package. This file is also its config.

    asc-jax --config=examples/own_system.py --workdir=RUN
    python examples/own_system.py predict --model=RUN AUDIO

It is a logistic regression on the mean and standard deviation of each log mel band.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from asc_jax.backbones import segments
from asc_jax.configs import base
from asc_jax.features import pooling, spectral
from asc_jax.systems import Fitted, System, Task, register_system
from asc_jax.threads import ONE_THREAD
from asc_jax.training import loop, step

RATE_HZ = SEGMENT_SAMPLES = 16_000


def compute_band_statistics(segment: jax.Array) -> jax.Array:
    return pooling.pool(spectral.log_mel(segment.mean(axis=1), rate_hz=RATE_HZ), "mean_std")


def compute_logits(variables: dict[str, Any], x: jax.Array) -> jax.Array:
    return (x - variables["mean"]) / variables["scale"] @ variables["params"]


def compute_loss(variables: dict[str, Any], batch: Any, key: None) -> tuple[jax.Array, dict]:
    x, labels = batch
    logits = compute_logits(variables, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), {}


class FullBatchController(loop.Steering):
    members = ("bands",)

    def __init__(self, x: np.ndarray, labels: np.ndarray) -> None:
        self.batch = x, labels

    def batches(self, memory: Any, epoch: int) -> Iterator[step.Batches]:
        yield step.Batches((self.batch, None))


class BandRegression(System):
    rate_hz = RATE_HZ
    # An FFT requires these compiler options if several threads call it concurrently.
    extract_segment = staticmethod(jax.jit(compute_band_statistics, compiler_options=ONE_THREAD))

    def extract(self, blocks: Iterable[np.ndarray]) -> dict[str, Any]:
        return {"bands": segments.mean(self.extract_segment, blocks, SEGMENT_SAMPLES)}

    def pure_extract(self, wave: jax.Array) -> dict[str, Any]:
        return {"bands": segments.pure_mean(compute_band_statistics, wave, SEGMENT_SAMPLES)}

    def fit(self, task: Task) -> Fitted:
        x = np.stack([clip["bands"] for clip in task.training.features])
        weights = np.zeros((x.shape[1], task.classes), np.float32)
        variables, _, history = loop.train(
            step.Objective(compute_loss, optax.adam(self.config.rate)),
            {"params": weights, "mean": x.mean(axis=0), "scale": x.std(axis=0) + 1e-3},
            FullBatchController(x, task.training.labels),
            epochs=self.config.epochs,
            checkpoints=task.checkpoints,
            log=task.log,
        )
        return Fitted(variables, FullBatchController.members, history)

    def pure_score(self, arrays: dict[str, Any], features: dict[str, Any]) -> jax.Array:
        return jax.nn.softmax(compute_logits(arrays, features["bands"]))[None]


register_system("band_regression", BandRegression)


def get_config() -> ConfigDict:
    config = base.get_config().unlock()
    config.update(name="own_system", system="band_regression", epochs=50, rate=0.02)
    return config.lock()


if __name__ == "__main__":
    from asc_jax.cli.main import run

    run()
