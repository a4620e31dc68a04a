"""Log mel spectrograms of clips of any length, and the base class of the systems that use them."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax import shapes
from asc_jax.arrays import Array, Blocks, get_namespace
from asc_jax.backbones.batching import Batches, Deferred, Step, batchable, run_batched, to_batchable
from asc_jax.backbones.segments import gather_wrapped_rows
from asc_jax.data.audio.windows import split_blocks, to_mono
from asc_jax.features import spectral
from asc_jax.schema import FrontEnd, read_section
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Features, System

CHANNELS = ("left", "right", "mean")
TILE_FRAME_COUNT = 100
"""The maximum frames per tile: one second of audio, whose spectra fit in the CPU cache."""
MAX_SEGMENT_S = 10.0
"""The maximum segment for level normalisation in the papers' systems: a DCASE 2017 clip."""
_BYTES_PER_SAMPLE = 192


class LogMelSystem(System):
    """A system whose features are the log mel spectrogram that `config.features` specifies."""

    is_mono = False  # if True, the channels are averaged first

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        super().__init__(config, assets)
        self.front_end = read_section(FrontEnd, config.features)
        self.rate_hz = self.front_end.rate_hz

    @property
    def feature_key(self) -> dict[str, Any]:
        return {"log_mel": asdict(self.front_end), "is_mono": self.is_mono}

    @to_batchable
    async def extract(self, blocks: Blocks) -> Features:
        return await run_batched(extract_log_mel, self.front_end, map(self._mix_channels, blocks))

    def pure_extract(self, wave: Array, sample_count: Array | None = None) -> Features:
        return compute_log_mel(self.front_end, self._mix_channels(wave), sample_count)

    def _mix_channels(self, block: Array) -> Array:
        return to_mono(block)[:, None] if self.is_mono else block


@batchable
def extract_log_mel(front_end: FrontEnd, blocks: Blocks, *, batches: Batches) -> Deferred[Features]:
    """Returns "log_mel", `[channels, frames, bands]`: `CHANNELS` for stereo, else the mean only."""
    step, is_stereo = Step(_compute_energies, _BYTES_PER_SAMPLE, (front_end,)), False
    tiles: list[np.ndarray] = []

    def append_tile(frame_count: int, tile: np.ndarray) -> None:
        tiles.append(tile[:, :frame_count])

    for samples, frame_count in _split_tiles(front_end, blocks):
        batches.add(step, functools.partial(append_tile, frame_count), samples)
        # A recording with two identical channels is mono.
        is_stereo = is_stereo or (samples.shape[1] == 2 and not np.array_equal(*samples.T))
    channels = slice(None if is_stereo else 1)
    return lambda: {"log_mel": np.concatenate([tile[channels] for tile in tiles], axis=1)}


def compute_log_mel(
    front_end: FrontEnd, waveform: Array, sample_count: Array | None = None
) -> Features:
    """Computes `extract_log_mel` of a `[samples, channels]` waveform as a pure JAX function."""
    frame_length, hop = _get_frame_sizes(front_end)
    waveform = shapes.repeat_to_length(_downmix_multichannel(waveform), frame_length)
    if sample_count is None:
        return {"log_mel": _compute_energies(None, waveform, front_end)}
    # Only `sample_count` samples and `frame_count` frames are valid. The last valid frame repeats.
    first_frame = gather_wrapped_rows(waveform, 0, frame_length, sample_count)
    waveform = jnp.concatenate([first_frame, waveform[frame_length:]])
    energies = _compute_energies(None, waveform, front_end)
    frame_count = 1 + jnp.maximum(sample_count - frame_length, 0) // hop
    indices = jnp.minimum(np.arange(energies.shape[1]), frame_count - 1)
    return {"log_mel": energies.take(indices, axis=1, mode="clip"), "frame_count": frame_count}


def count_frames(features: Features) -> Array | int:
    """Returns the number of valid frames from `extract_log_mel` or `compute_log_mel`."""
    return features.get("frame_count", features["log_mel"].shape[1])


def mask_frames(features: Features) -> Array:
    """Returns a `[frames]` mask of the valid frames."""
    return np.arange(features["log_mel"].shape[1]) < count_frames(features)


def compute_statistics(features: Features) -> Features:
    """Returns each band's mean and log mean absolute deviation and differences, in NumPy or JAX."""
    frames, frame_count = features["log_mel"][-1], count_frames(features)
    xp, weights = get_namespace(frames), mask_frames(features).astype(np.float32) / frame_count
    mean = (weights[:, None] * frames).sum(axis=0)
    # These keys order the columns of saved OOD detectors, so they must not change.
    differences = {"spread": frames - mean}
    for lag in (1, 8):
        differences[f"change {lag}"] = frames - gather_wrapped_rows(
            frames, -lag, len(frames), frame_count
        )
    return {"mean": mean} | {
        name: xp.log((weights[:, None] * xp.abs(difference)).sum(axis=0) + 0.01)
        for name, difference in differences.items()
    }


def select_channel(clips: Iterable[Features], channel: str) -> Iterator[np.ndarray]:
    """Yields each clip's `[frames, bands]` in one of `CHANNELS`. All three are equal for mono."""
    for features in clips:
        energies = features["log_mel"]
        yield energies[min(CHANNELS.index(channel), len(energies) - 1)]


def _get_frame_sizes(front_end: FrontEnd) -> tuple[int, int]:
    """Returns the frame length and the hop in samples."""
    frame_length = spectral.to_sample_count(front_end.window_ms, front_end.rate_hz)
    return frame_length, spectral.to_sample_count(front_end.shift_ms, front_end.rate_hz)


def _downmix_multichannel(block: Array) -> Array:
    """Averages more than two channels, because it is unknown which are left and right."""
    return block if block.shape[1] <= 2 else to_mono(block)[:, None]


def _split_tiles(front_end: FrontEnd, blocks: Blocks) -> Iterator[tuple[np.ndarray, int]]:
    """Yields `[samples, channels]` tiles of one length, each with its number of valid frames."""
    frame_length, hop = _get_frame_sizes(front_end)
    max_frame_count = min(TILE_FRAME_COUNT, -(-front_end.rate_hz // hop))
    tile_length = frame_length + (max_frame_count - 1) * hop
    tiles = split_blocks(map(_downmix_multichannel, blocks), tile_length, max_frame_count * hop)
    for index, (samples, is_last) in enumerate(tiles):
        if index == 0:
            samples = shapes.repeat_to_length(samples, frame_length)
        if len(samples) >= frame_length:
            frame_count = 1 + (len(samples) - frame_length) // hop
            yield shapes.pad_axis(samples, tile_length) if is_last else samples, frame_count


def _compute_energies(_weights: None, waveform: Array, front_end: FrontEnd) -> Array:
    # XLA would fuse a transpose into the framing, which then runs 20% slower.
    channels = jnp.stack(jnp.unstack(waveform, axis=1))
    return spectral.log_mel(channels, add_mean=len(channels) == 2, **asdict(front_end))
