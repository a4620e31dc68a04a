"""Computes i-vectors from waveform arrays, using only the pure functions.

python examples/ivectors_from_arrays.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.features import gmm, ivector, spectral


@functools.partial(jax.jit, static_argnames=("rate_hz", "component_count", "rank"))
def train_ivectors(
    key: jax.Array, waveforms: jax.Array, *, rate_hz: int, component_count: int = 4, rank: int = 3
) -> jax.Array:
    """Trains a UBM and an extractor, and maps `[clips, samples]` to `[clips, rank]`."""
    ubm_key, matrix_key = jax.random.split(key)
    frames = spectral.add_deltas(spectral.mfcc(spectral.log_mel(waveforms, rate_hz=rate_hz)))
    frames = jax.nn.standardize(frames, axis=(0, 1))
    rows = frames.reshape(-1, frames.shape[-1])
    initial_ubm = gmm.initial_gmm(
        ubm_key, rows, jnp.ones(len(rows), bool), components=component_count
    )
    ubm = gmm.train_gmm(initial_ubm, rows)

    statistics = jax.vmap(functools.partial(ivector.clip_statistics, ubm))(frames)
    matrix = ivector.initial_matrix(matrix_key, components=component_count, width=60, rank=rank)
    extractor = ivector.extractor(ivector.train_matrix(matrix, statistics))
    ivectors = ivector.extract(extractor, statistics)
    return ivector.normalise(ivectors, ivectors.mean(axis=0))


def compute_neighbour_accuracy() -> float:
    """Returns the nearest-neighbour accuracy on white noise against low-pass filtered noise."""
    labels = np.arange(40) % 2
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.1, (40, 16000))
    waveforms = noise + 0.1 * labels[:, None] * np.roll(noise, 1, axis=1)
    ivectors = train_ivectors(jax.random.key(0), waveforms, rate_hz=16000)
    neighbour_indices = (ivectors @ ivectors.T - 2 * np.eye(40)).argmax(axis=1)
    return float((labels[neighbour_indices] == labels).mean())


if __name__ == "__main__":
    print(f"{compute_neighbour_accuracy():.0%} of clips have a nearest neighbour of the same class")
