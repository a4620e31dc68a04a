"""Frame-level computation on many clips' log mel spectrograms: tiling, sampling and GMM fitting.

All functions use a few fixed shapes and bounded memory, and distribute their work over all devices.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax import devices, shapes
from asc_jax.arrays import Array
from asc_jax.features import gmm, spectral
from asc_jax.features.spectral import DELTA_CONTEXT_FRAME_COUNT
from asc_jax.progress import ProgressBar, track_progress
from asc_jax.systems.log_mel import TILE_FRAME_COUNT
from asc_jax.threads import prefetch_items

_TILE_BYTES = 2**20
_MIN_TILE_COUNT = 16

type TileFunction = Callable[[Array, Array], tuple[Array, Array | None]]
"""Maps `[tiles, frames, bands]` with margins for deltas, and a mask of the valid frames, to values
per frame and optional sums per tile."""


def get_group_size() -> int:
    """Returns the number of tiles per batch, which is also the number of clips per group."""
    # The cost of `_accumulate_by_clip` is quadratic in it, so it does not grow with the devices.
    device_count = jax.device_count()
    batch_size = devices.get_batch_size(_TILE_BYTES, min_size=_MIN_TILE_COUNT)
    return device_count * -(-batch_size // device_count)


def slice_tiles(energies: Array, starts: np.ndarray | int, frame_count: int) -> Array:
    """Returns `frame_count` frames from each start, with margins for deltas. Edge frames repeat."""
    offsets = np.arange(-DELTA_CONTEXT_FRAME_COUNT, frame_count + DELTA_CONTEXT_FRAME_COUNT)
    return energies.take(np.add.outer(starts, offsets), axis=0, mode="clip")


def compute_cepstral_features(tiles: Array, cepstrum_count: int) -> Array:
    """Returns MFCCs with deltas, `[..., frames, 3 * cepstrum_count]`, without the margins."""
    return trim_margins(spectral.add_deltas(spectral.mfcc(tiles, coefficients=cepstrum_count)))


def trim_margins(tiles: Array) -> Array:
    return tiles[..., DELTA_CONTEXT_FRAME_COUNT:-DELTA_CONTEXT_FRAME_COUNT, :]


class _ClipPart(NamedTuple):
    """The frames from `start` to `stop` of a clip of `frame_count` frames."""

    start: int
    stop: int
    frame_count: int


class _TileBatch(NamedTuple):
    """Tiles of one group of clips, sharded over the devices."""

    tiles: jax.Array  # [tiles, frames with margins, bands]
    mask: jax.Array  # [tiles, frames]
    clip_indices: jax.Array  # [tiles], within the group
    parts: list[tuple[_ClipPart, slice]]  # each with its rows of `tiles`
    ends_group: bool


class TileCache:
    """Clips for several passes. The tiles of the leading groups stay on the devices."""

    def __init__(
        self, read_clips: Callable[[range], Iterable[np.ndarray]], clip_count: int, label: str
    ) -> None:
        self._read_clips, self._clip_count, self._label = read_clips, clip_count, label
        self._free_bytes = devices.get_cache_limit_bytes() // 8
        self._cached_batches: list[_TileBatch] = []

    def iterate_batches(self) -> Iterator[_TileBatch]:
        with ProgressBar(self._label, total=self._clip_count) as progress_bar:
            for batch in itertools.chain(self._cached_batches, self._upload_uncached_clips()):
                yield batch
                for part, _ in batch.parts:
                    if part.start == 0:
                        progress_bar.record_step()

    def _upload_uncached_clips(self) -> Iterator[_TileBatch]:
        group_count = sum(batch.ends_group for batch in self._cached_batches)
        indices = range(group_count * get_group_size(), self._clip_count)
        group: list[_TileBatch] = []
        for batch in _upload_tiles(self._read_clips(indices)):
            self._free_bytes -= batch.tiles.nbytes + batch.mask.nbytes
            group = [*group, batch] if self._free_bytes >= 0 else []
            if batch.ends_group:
                self._cached_batches += group
                group = []
            yield batch


type Clips = Iterable[np.ndarray] | TileCache
"""Each clip's `[frames, bands]`."""


def _iterate_batches(clips: Clips) -> Iterator[_TileBatch]:
    return clips.iterate_batches() if isinstance(clips, TileCache) else _upload_tiles(clips)


def _upload_tiles(clips: Iterable[np.ndarray]) -> Iterator[_TileBatch]:
    def upload_batch(batch: shapes.PaddedBatch[_ClipPart], *, ends_group: bool) -> _TileBatch:
        tiles, mask, clip_indices = devices.shard_arrays(batch.pad_rows())
        return _TileBatch(tiles, mask, clip_indices, batch.entries, ends_group)

    remaining_clips, size = iter(clips), get_group_size()
    for first_clip in remaining_clips:
        batch = shapes.PaddedBatch[_ClipPart](size)
        group = itertools.chain([first_clip], itertools.islice(remaining_clips, size - 1))
        for clip_index, energies in enumerate(group):
            start = 0
            while start < len(energies):
                if batch.row_count == size:
                    yield upload_batch(batch, ends_group=False)
                    batch = shapes.PaddedBatch[_ClipPart](size)
                start = _add_tiles(batch, clip_index, energies, start)
        yield upload_batch(batch, ends_group=True)


def _add_tiles(
    batch: shapes.PaddedBatch[_ClipPart], clip_index: int, energies: np.ndarray, start: int
) -> int:
    """Adds as many tiles as fit from frame `start`, and returns the index of the next frame."""
    stop = min(len(energies), start + TILE_FRAME_COUNT * (batch.size - batch.row_count))
    starts = np.arange(start, stop, TILE_FRAME_COUNT)
    tiles = slice_tiles(energies, starts, TILE_FRAME_COUNT).astype(np.float32, copy=False)
    mask = np.add.outer(starts, np.arange(TILE_FRAME_COUNT)) < stop
    clip_indices = np.full(len(starts), clip_index, np.int32)
    batch.add_rows(_ClipPart(start, stop, len(energies)), (tiles, mask, clip_indices))
    return stop


def map_tiles(
    function: TileFunction, clips: Clips
) -> Iterator[tuple[np.ndarray, jax.Array | None]]:
    """Yields each clip's values per frame and, for the last clip of a group, the group's sums."""
    totals = None  # [group size, ...], on the devices, with zeros for absent clips

    def dispatch_batch(batch: _TileBatch) -> tuple[_TileBatch, Array, jax.Array | None]:
        nonlocal totals
        values, sums = function(batch.tiles, batch.mask)
        totals = None if sums is None else _accumulate_by_clip(totals, sums, batch.clip_indices)
        group_sums, totals = (totals, None) if batch.ends_group else (None, totals)
        return batch, values, group_sums

    results = prefetch_items(map(dispatch_batch, _iterate_batches(clips)), prefetch_count=2)
    clip_parts = []
    for batch, device_values, group_sums in results:
        values = devices.fetch_arrays(device_values)
        for (start, stop, frame_count), rows in batch.parts:
            clip_parts.append(values[rows].reshape(-1, *values.shape[2:])[: stop - start])
            if stop == frame_count:
                ends_batch = rows == batch.parts[-1][1]
                yield np.concatenate(clip_parts), group_sums if ends_batch else None
                clip_parts = []


@jax.jit(donate_argnames="totals")
def _accumulate_by_clip(totals: Array | None, sums: Array, clip_indices: Array) -> jax.Array:
    # A matrix product is deterministic, unlike a scatter-add on a GPU.
    membership = jax.nn.one_hot(clip_indices, len(clip_indices), axis=0)
    clip_sums = jnp.tensordot(membership, sums, 1, precision="highest")
    totals = clip_sums if totals is None else totals + clip_sums
    return jax.lax.with_sharding_constraint(totals, devices.get_batch_sharding())


class FrameSample(NamedTuple):
    """Frames sampled from many clips, padded to one of a few sizes."""

    log_mel: np.ndarray  # [frames, bands]
    cepstral_features: np.ndarray  # [frames, 3 * cepstra], standardised
    labels: np.ndarray  # [frames], -1 for padding
    scaler: dict[str, np.ndarray]  # the "mean" and "scale" that standardised `cepstral_features`


def sample_frames(
    clips: Clips, labels: np.ndarray, *, fraction: float, cepstrum_count: int
) -> FrameSample:
    """Samples an evenly spaced `fraction` of each clip's frames, and at least one."""
    fraction, sample_counts = min(fraction, 1), []
    # Rounding adds at most two frames per part of a clip.
    max_count = int(get_group_size() * min(fraction * TILE_FRAME_COUNT + 2, TILE_FRAME_COUNT))
    padded_count = shapes.get_bucket_size(max_count, 512)

    def dispatch_batch(batch: _TileBatch) -> tuple[jax.Array, int]:
        part_indices = []
        for part, rows in batch.parts:
            sample_count = max(1, round(fraction * part.frame_count))
            part_indices.append(rows.start * TILE_FRAME_COUNT + _locate_samples(part, sample_count))
            if part.start == 0:
                sample_counts.append(sample_count)
        indices = np.concatenate(part_indices, dtype=np.int32)
        padded_indices = devices.replicate_arrays(shapes.pad_axis(indices, padded_count))
        values = _prepend_cepstra(batch.tiles, cepstrum_count=cepstrum_count)
        return _take_frames(values, padded_indices), len(indices)

    results = prefetch_items(map(dispatch_batch, _iterate_batches(clips)), prefetch_count=2)
    # A view would retain the padding.
    samples = [devices.fetch_arrays(values)[:count].copy() for values, count in results]
    features = np.concatenate([sample[:, : 3 * cepstrum_count] for sample in samples])
    energies = [sample[:, 3 * cepstrum_count :] for sample in samples]
    device_count = jax.device_count()
    scaler = fit_scaler(features)
    size = device_count * shapes.get_bucket_size(-(-len(features) // device_count), 4096)
    return FrameSample(
        shapes.pad_axis(np.concatenate(energies), size),
        shapes.pad_axis(standardise_rows(scaler, features), size),
        shapes.pad_axis(np.repeat(labels, sample_counts).astype(np.int32), size, value=-1),
        scaler,
    )


def _locate_samples(part: _ClipPart, sample_count: int) -> np.ndarray:
    """Returns the offsets in `part` of the centres of its clip's `sample_count` equal intervals."""
    start, stop, frame_count = part
    intervals = np.arange(
        start * sample_count // frame_count, stop * sample_count // frame_count + 1
    )
    centres = (2 * intervals + 1) * frame_count // (2 * sample_count)
    return centres[(start <= centres) & (centres < stop)] - start


@jax.jit(static_argnames="cepstrum_count")
def _prepend_cepstra(tiles: Array, *, cepstrum_count: int) -> jax.Array:
    features = [compute_cepstral_features(tiles, cepstrum_count), trim_margins(tiles)]
    return jnp.concatenate(features, axis=-1)


@jax.jit
def _take_frames(values: Array, indices: Array) -> jax.Array:
    return values.reshape(-1, values.shape[-1]).take(indices, axis=0, mode="clip")


def fit_scaler(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each column's mean and standard deviation, which is positive even for a constant."""
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    variance = np.square(rows - mean).mean(axis=0, dtype=np.float64)
    return {"mean": mean, "scale": np.sqrt(variance + 1e-6).astype(np.float32)}


def standardise_rows(scaler: dict[str, Array], rows: Array) -> Array:
    return (rows - scaler["mean"]) / scaler["scale"]


def fit_gmm(
    key: jax.Array,
    frames: np.ndarray,
    mask: np.ndarray,
    *,
    component_count: int,
    iteration_count: int,
    variance_floor: float,
) -> gmm.Gmm:
    """Runs EM from a random initialisation on the `frames` where `mask` is true."""
    initial_model = _initialise_gmm(key, frames, mask, components=component_count)
    shards, model = devices.shard_arrays((frames, mask)), devices.replicate_arrays(initial_model)
    for _ in track_progress(range(iteration_count), "GMM"):
        model = jax.block_until_ready(_run_em_iteration(model, shards, variance_floor))
    return devices.fetch_arrays(model)


@jax.jit
def _run_em_iteration(
    model: gmm.Gmm, shards: tuple[Array, Array], variance_floor: float
) -> gmm.Gmm:
    run_e_step = devices.sum_over_devices(lambda model, shard: gmm.statistics(model, *shard))
    return gmm.update(run_e_step(model, shards), variance_floor=variance_floor)


_initialise_gmm = jax.jit(gmm.initial_gmm, static_argnames="components")
