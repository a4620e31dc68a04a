"""SoundNet's convolutions for CPUs: overlap-save in layers 1 and 2, matrix products in the others.

The network is then 1.7 times as fast as with direct convolutions on 30 s clips, and equally fast on
5 s clips. Layers 1 and 2 account for 78% of the arithmetic and nearly all memory traffic, so they
run in tiles that fit in the cache. A tile is `[position, maps, column]`. Each column covers 1,024
consecutive samples, so that pooling and filtering are vectorised across the columns.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from asc_jax.arrays import matmul

COLUMN_SAMPLES = 1024

type OutputReducer[T] = Callable[[str, Array, Array], T]
"""Takes a layer output's name, its `[position, maps, column]` values and their time step indices,
`[position, 1, column]`."""


def run_first_layers[T](
    waveform: Array,
    conv1: tuple[Array, Array],
    conv2: tuple[Array, Array],
    lengths: tuple[Array | int, Array | int],
    tile_columns: int,
    reduce_output: OutputReducer[T],
) -> tuple[dict[str, T], Array]:
    """Returns the reduced outputs of layers 1 and 2 per tile, and a padded pool2, `[steps, 32]`."""
    # The kernels, `[64, 16]` and `[32, 16, 32]`, include batch normalisation and the input gain.
    (conv1_kernel, conv1_bias), (conv2_kernel, conv2_bias) = conv1, conv2
    sample_count, pool1_step_count = lengths  # both without padding
    min_column_count = (len(waveform) + 2) // COLUMN_SAMPLES + 2
    tile_count = max(1, min_column_count // tile_columns)
    column_count = -(-min_column_count // tile_count)
    tile_size = column_count * COLUMN_SAMPLES
    # Conv2 has a look-ahead of 16 steps, so pool1's columns start 16 steps after conv2's. The
    # first tile starts one column before the waveform.
    left_padding = COLUMN_SAMPLES - 16 * 16 + 32
    right_padding = tile_count * tile_size + 64 - left_padding - len(waveform)
    zeros = functools.partial(jnp.zeros, dtype=waveform.dtype)
    # XLA's `pad` takes twice as long as `concatenate`.
    waveform = jnp.concatenate([zeros(left_padding), waveform, zeros(right_padding)])
    conv1_spectra = _transform_kernel(_to_block_kernel(conv1_kernel), 16)
    conv2_spectra = _transform_kernel(conv2_kernel.reshape(16, 32, 32), 48)

    def run_tile(carry: Array, index: Array) -> tuple[Array, Any]:
        column_indices = index * column_count - 1 + jnp.arange(column_count)
        pool1_indices = 64 * column_indices + jnp.arange(-16, 80)[:, None, None]
        conv2_indices = 32 * column_indices + jnp.arange(32)[:, None, None]
        samples = lax.dynamic_slice(waveform, (index * tile_size,), (tile_size + 64,))
        mask = jnp.arange(tile_size + 64) < left_padding + sample_count - index * tile_size
        new_steps = _compute_pool1(jnp.where(mask, samples, 0), conv1_spectra, conv1_bias)
        overlap = jnp.concatenate([carry, new_steps[32:, :, :-1]], axis=-1)
        pool1 = jnp.concatenate([overlap, new_steps])
        pool1 = jnp.where((pool1_indices >= 0) & (pool1_indices < pool1_step_count), pool1, 0)
        x = _filter_windows(pool1, conv2_spectra, 32).reshape(32, 32, -1) + conv2_bias[:, None]
        activations = jnp.maximum(x, 0)
        outputs = {
            "pool1": reduce_output("pool1", pool1[16:80], pool1_indices[16:80]),
            "p-conv2": reduce_output("p-conv2", x, conv2_indices),
            "conv2": reduce_output("conv2", activations, conv2_indices),
        }
        return new_steps[32:, :, -1:], (outputs, activations.reshape(4, 8, 32, -1).max(1))

    _, (outputs, pool2) = lax.scan(run_tile, zeros((32, 16, 1)), jnp.arange(tile_count))
    return outputs, concatenate_tiles(pool2)


def concatenate_tiles(tiles: Array) -> Array:
    """Maps `[tile, position, maps, column]` to `[steps, maps]`, without the leading column."""
    _, position_count, map_count, _ = tiles.shape
    return tiles.transpose(0, 3, 1, 2).reshape(-1, map_count)[position_count:]


def convolve_as_matmul(x: Array, kernel: Array) -> Array:
    """Convolves `[steps, inputs]` with `[kernel_size, inputs, outputs]` at a stride of 2."""
    padding, step_count = len(kernel) // 2, len(x) // 2 + 1
    pairs = jnp.pad(x, ((padding, padding + len(x) % 2), (0, 0))).reshape(-1, 2 * x.shape[1])
    patches = jnp.concatenate([pairs[lag : lag + step_count] for lag in range(padding)], axis=1)
    # XLA's GPU compiler fails if it fuses this concatenation into the kernel's gradient.
    return matmul(lax.optimization_barrier(patches), kernel.reshape(-1, kernel.shape[2]))


def _to_block_kernel(kernel: Array) -> Array:
    """Returns conv1 as a filter from blocks of 8 samples to 4 steps of 16 maps: `[9, 8, 64]`."""
    phases = [jnp.pad(kernel, ((2 * phase, 8 - 2 * phase), (0, 0))) for phase in range(4)]
    return jnp.concatenate(phases, axis=1).reshape(9, 8, 64)


# Conv1's output is 8 times the size of the waveform: recomputing it is faster than storing it.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _compute_pool1(samples: Array, kernel_spectra: Array, bias: Array) -> Array:
    """Maps `[columns * 1024 + 64]` samples to pool1, `[64, 16, columns]`."""
    half_windows = samples[:-64].reshape(-1, 16, 64), samples[64:].reshape(-1, 16, 64)
    x = _filter_windows(jnp.concatenate(half_windows, axis=-1).T, kernel_spectra, 8)
    maxima = x.reshape(4, 8, 16, 16, -1).max(1).transpose(2, 0, 1, 3).reshape(64, 16, -1)
    return jnp.maximum(maxima + bias[:, None], 0)


@functools.cache
def _make_fourier_basis(size: int) -> np.ndarray:
    """Returns orthonormal rows in cosine and sine pairs, at half-integer frequencies."""
    angle = np.outer(np.arange(size // 2) + 0.5, np.arange(size)) * 2 * np.pi / size
    basis = np.stack([np.cos(angle), np.sin(angle)], axis=1) * np.sqrt(2 / size)
    return basis.reshape(size, size).astype(np.float32)


def _transform_kernel(kernel: Array, size: int) -> Array:
    """Maps `[lags, in, out]` to a real matrix per frequency, `[size / 2, 2 * out, 2 * in]`."""
    basis = _make_fourier_basis(size)[:, : len(kernel)] * (size / 2) ** 0.5
    spectra = matmul(basis, kernel.reshape(len(kernel), -1)).reshape(-1, 2, *kernel.shape[1:]).mT
    cosine, sine = spectra[:, 0], spectra[:, 1]
    return jnp.block([[cosine, sine], [-sine, cosine]])


def _filter_windows(windows: Array, kernel_spectra: Array, step_count: int) -> Array:
    """Maps `[size * in, ...]` to `[step_count, out * ...]` by overlap-save, in three products."""
    frequency_count, _, input_width = kernel_spectra.shape
    size = 2 * frequency_count
    basis = _make_fourier_basis(size)
    spectra = matmul(basis, windows.reshape(size, -1)).reshape(frequency_count, input_width, -1)
    return matmul(basis.T[:step_count], matmul(kernel_spectra, spectra).reshape(size, -1))
