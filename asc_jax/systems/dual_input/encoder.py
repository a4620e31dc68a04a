"""Encodes log mel frames as the networks' two inputs: LDA-projected frames and i-vectors.

An encoder is one channel's tree of `lda`, MFCC `scaler`, `ubm`, total variability `matrix`,
i-vector `centre` and `ivector_scaler`. `encoders` maps channel names to encoders.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import batched
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax import devices, schema, shapes
from asc_jax.arrays import Array, get_namespace
from asc_jax.features import gmm, ivector, lda
from asc_jax.features.context import gather_context
from asc_jax.progress import track_progress
from asc_jax.storage.files import Tree
from asc_jax.storage.store import Store
from asc_jax.storage.weights import hash_tree
from asc_jax.systems import frames, log_mel
from asc_jax.systems.contract import Examples, Features
from asc_jax.systems.extraction import ClipFeatures
from asc_jax.systems.sizes import ScaledHyperparameters
from asc_jax.threads import limit_blas_threads, map_with_prefetch

MAX_BLOCK_CLIP_COUNT = 512
MAX_FRAME_COUNT = 1e5
"""A longer clip's statistics are scaled to this many frames, for float32 conditioning."""

type ReusableClips = Sequence[np.ndarray] | frames.TileCache
"""The clips' `[frames, bands]` in one channel, for any number of passes."""


class EncoderOptions(NamedTuple):
    """The settings that determine an encoder, and so its cache key."""

    cepstrum_count: int
    lda_output_count: int
    lda_shrinkage: float
    component_count: int
    ubm_iteration_count: int
    variance_floor: float
    frame_fraction: float  # of all frames, to fit the LDA and the UBM on
    rank: int
    ivector_iteration_count: int

    @classmethod
    def from_config(
        cls,
        config: schema.DualInputConfig,
        scaled_hyperparameters: ScaledHyperparameters,
        frame_count: int,
    ) -> Self:
        return cls(
            cepstrum_count=config.features.cepstra,
            lda_output_count=config.lda.outputs,
            lda_shrinkage=config.lda.shrinkage,
            component_count=scaled_hyperparameters.components,
            ubm_iteration_count=config.ubm.iterations,
            variance_floor=scaled_hyperparameters.variance_floor,
            frame_fraction=min(1.0, config.ubm.max_frames / frame_count),
            rank=scaled_hyperparameters.rank,
            ivector_iteration_count=config.ivector.iterations,
        )


class EncodedChannel(NamedTuple):
    projected_frames: list[Array]  # `[frames, lda_outputs]` per clip
    raw_ivectors: Array  # [clips, rank], before centring and length normalisation


class PackedInputs(NamedTuple):
    """The network inputs of many clips, on the device. A disabled input has width 0."""

    frames: Array  # [channels, total_frames, lda_outputs], the clips concatenated
    ivectors: Array  # [channels, clips, rank]
    starts: Array  # [clips], indices into `frames`
    lengths: Array  # [clips], 0 for padding


CHANNEL_AXES = PackedInputs(frames=0, ivectors=0, starts=None, lengths=None)
"""The `in_axes` that vmap a function of one channel's inputs over all channels."""


# Fitting.


def fit_encoders(
    channel_names: Sequence[str],
    examples: Examples,
    *,
    front_end: schema.FrontEnd,
    options: EncoderOptions,
    key: Array,
    cache: Store,
) -> tuple[Tree, dict[str, EncodedChannel]]:
    """Returns each channel's encoder, and its encoding of `examples`."""
    labels, encoders, encodings = examples.labels, {}, {}
    for name in channel_names:
        read_clips = functools.partial(_read_channel, examples.features, name)
        clips = frames.TileCache(read_clips, len(labels), f"{name} channel")
        channel_key = jax.random.fold_in(key, log_mel.CHANNELS.index(name))
        ubm_key, matrix_key = jax.random.split(channel_key)
        seed = jax.random.key_data(channel_key).tolist()
        # The cache key omits the network's settings, so Systems 1 to 4 share these stages.
        cache_key = [astuple(front_end), options, name, seed, examples.digests, labels.tolist()]
        fit_stage = functools.partial(fit_frame_models, options, clips, labels, ubm_key)
        encoder = cache.stage("ubm", cache_key, fit_stage)

        # The UBM differs slightly between devices, and a matrix is valid for one UBM only.
        ubm_digest = hashlib.sha256(encoder["ubm"]["means"].tobytes()).hexdigest()
        fit_stage = functools.partial(fit_matrix, options, encoder, clips, len(labels), matrix_key)
        encoder |= cache.stage("extractor", [cache_key, ubm_digest], fit_stage)

        encodings[name] = _encode_with_cache(encoder, name, examples.features, clips)
        raw_ivectors = np.asarray(encodings[name].raw_ivectors)
        encoder["centre"] = raw_ivectors.mean(axis=0)
        unit_ivectors = ivector.normalise(raw_ivectors, encoder["centre"])
        encoders[name] = encoder | {"ivector_scaler": frames.fit_scaler(unit_ivectors)}
    return encoders, encodings


def fit_frame_models(
    options: EncoderOptions, clips: frames.Clips, labels: np.ndarray, key: Array
) -> Tree:
    """Fits the `lda`, the MFCC `scaler` and the `ubm` on a bounded sample of the frames."""
    sample = frames.sample_frames(
        clips, labels, fraction=options.frame_fraction, cepstrum_count=options.cepstrum_count
    )
    projection = _fit_lda(
        sample.log_mel,
        sample.labels,
        classes=int(labels.max()) + 1,
        outputs=options.lda_output_count,
        shrinkage=options.lda_shrinkage,
    )
    ubm = frames.fit_gmm(
        key,
        sample.cepstral_features,
        sample.labels >= 0,
        component_count=options.component_count,
        iteration_count=options.ubm_iteration_count,
        variance_floor=options.variance_floor,
    )
    return {"lda": projection._asdict(), "scaler": sample.scaler, "ubm": ubm._asdict()}


def fit_matrix(
    options: EncoderOptions, encoder: Tree, clips: ReusableClips, clip_count: int, key: Array
) -> Tree:
    """Fits the total variability `matrix` by EM, given an encoder's frame models."""
    component_count, width = encoder["ubm"]["means"].shape

    def compute_blocks() -> Iterator[ivector.ClipStatistics]:
        blocks = iterate_statistics(encoder, clips, choose_block_size(clip_count))
        return (statistics for _, statistics in blocks)

    # Statistics that exceed the device memory are recomputed in each iteration.
    is_cacheable = 4 * clip_count * component_count * width <= devices.get_cache_limit_bytes()
    cached_blocks = list(compute_blocks()) if is_cacheable else None
    matrix = _init_matrix(key, components=component_count, width=width, rank=options.rank)
    for _ in track_progress(range(options.ivector_iteration_count), "total variability"):
        matrix = run_em_iteration(matrix, cached_blocks or compute_blocks())
    return {"matrix": matrix}


def choose_block_size(clip_count: int) -> int:
    """Returns an equal block size that minimises the block count: each reads the entire matrix."""
    block_count = -(-clip_count // (MAX_BLOCK_CLIP_COUNT * jax.device_count()))
    return -(-clip_count // block_count)


def run_em_iteration(matrix: Array, blocks: Iterable[ivector.ClipStatistics]) -> Array:
    with limit_blas_threads():
        extractor, accumulator = _build_extractor(matrix), None
        for block in blocks:
            accumulator = jax.block_until_ready(_accumulate_block(extractor, block, accumulator))
        return jax.block_until_ready(_update_matrix(accumulator))


@functools.partial(jax.jit, donate_argnames="accumulator")
def _accumulate_block(
    extractor: ivector.Extractor,
    block: ivector.ClipStatistics,
    accumulator: ivector.Accumulator | None,
) -> ivector.Accumulator:
    block_sums = devices.sum_over_devices(ivector.accumulate)(extractor, block)
    return block_sums if accumulator is None else jax.tree.map(jnp.add, accumulator, block_sums)


def _read_channel(
    clips: Sequence[Features], channel_name: str, indices: range | None = None
) -> Iterator[np.ndarray]:
    features = map_with_prefetch(
        clips.__getitem__, range(len(clips)) if indices is None else indices
    )
    return log_mel.select_channel(features, channel_name)


# Encoding.


def encode_clips(encoders: Tree, clips: Sequence[Features]) -> dict[str, EncodedChannel]:
    return {
        name: _encode_with_cache(encoders[name], name, clips, _read_channel(clips, name))
        for name in log_mel.CHANNELS
        if name in encoders
    }


def _encode_with_cache(
    encoder: Tree, channel_name: str, clips: Sequence[Features], energies: frames.Clips
) -> EncodedChannel:
    """Returns `encode_channel(encoder, energies)`, with cached i-vectors if `clips` are cached."""
    if not isinstance(clips, ClipFeatures):
        return encode_channel(encoder, energies)
    projected_frames: list[Array] = []

    def extract_ivectors() -> Tree:
        encoding = encode_channel(encoder, energies)
        projected_frames.extend(encoding.projected_frames)
        return {"ivectors": encoding.raw_ivectors}

    key = [channel_name, hash_tree({name: encoder[name] for name in ("scaler", "ubm", "matrix")})]
    raw_ivectors = clips.memoise_stage("ivectors", key, extract_ivectors)["ivectors"]
    if not projected_frames:  # They are too large to cache, and cheap to recompute.
        project_tiles = functools.partial(_project_tiles, devices.replicate_arrays(encoder["lda"]))
        outputs = frames.map_tiles(lambda tiles, _: (project_tiles(tiles), None), energies)
        projected_frames = [clip_frames for clip_frames, _ in outputs]
    return EncodedChannel(projected_frames, raw_ivectors)


def encode_channel(encoder: Tree, clips: frames.Clips) -> EncodedChannel:
    extractor = _build_extractor(encoder["matrix"])
    projected_frames: list[Array] = []
    raw_ivectors = []
    for block_frames, statistics in iterate_statistics(encoder, clips, 32):
        projected_frames += block_frames
        padded_ivectors = devices.fetch_arrays(extract_block(extractor, statistics))
        raw_ivectors.append(padded_ivectors[: len(block_frames)])
    return EncodedChannel(projected_frames, np.concatenate(raw_ivectors))


def pure_encode_clip(encoders: Tree, clip: Features) -> dict[str, EncodedChannel]:
    """Computes `encode_clips` for one clip as pure JAX, in a single tile."""
    mask = log_mel.mask_frames(clip)

    def encode_tile(encoder: Tree, energies: Array) -> EncodedChannel:
        tile = frames.slice_tiles(energies, 0, len(energies))
        projected_frames, sums = encode_tiles(encoder, tile[None], mask[None])
        scaled_sums = _compute_statistics_scale(mask.sum()) * sums[0]
        counts, first_order = ivector.whiten_statistics(gmm.Gmm(**encoder["ubm"]), scaled_sums)
        statistics = ivector.ClipStatistics(counts[None], first_order[None])
        raw_ivectors = ivector.extract(ivector.extractor(encoder["matrix"]), statistics)
        return EncodedChannel([projected_frames[0]], raw_ivectors)

    return {
        name: encode_tile(encoders[name], next(log_mel.select_channel([clip], name)))
        for name in log_mel.CHANNELS
        if name in encoders
    }


def iterate_statistics(
    encoder: Tree, clips: frames.Clips, min_block_size: int
) -> Iterator[tuple[list[np.ndarray], ivector.ClipStatistics]]:
    """Yields each block's projected frames and its padded, sharded Baum-Welch statistics."""
    group_count = -(-min_block_size // frames.get_group_size())
    block_size = group_count * frames.get_group_size()
    models = devices.replicate_arrays({name: encoder[name] for name in ("lda", "scaler", "ubm")})
    outputs = frames.map_tiles(functools.partial(encode_tiles, models), clips)
    for block in batched(outputs, block_size, strict=False):
        projected_frames = [clip_frames for clip_frames, _ in block]
        group_sums = [sums for _, sums in block if sums is not None]
        # Padding groups get a scale of 0, so any sums can fill them.
        group_sums += group_sums[:1] * (group_count - len(group_sums))
        scales = np.array([_compute_statistics_scale(len(clip)) for clip in projected_frames], "f4")
        scales = devices.shard_arrays(shapes.pad_axis(scales, block_size))
        yield projected_frames, _whiten_block(gmm.Gmm(**models["ubm"]), group_sums, scales)


@jax.jit
def encode_tiles(encoder: Tree, tiles: Array, mask: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the LDA projection of each frame, and the UBM's posterior sums for each tile."""
    ubm = gmm.Gmm(**encoder["ubm"])
    cepstra = frames.compute_cepstral_features(tiles, ubm.means.shape[1] // 3)
    cepstra = frames.standardise_rows(encoder["scaler"], cepstra)
    sums = jax.vmap(functools.partial(gmm.compute_posterior_sums, ubm, order=1))(cepstra, mask)
    return _project_tiles(encoder["lda"], tiles), sums


@jax.jit
def _project_tiles(projection: Tree, tiles: Array) -> jax.Array:
    return lda.project(lda.Lda(**projection), frames.trim_margins(tiles))


@jax.jit
def _whiten_block(ubm: gmm.Gmm, group_sums: list[Array], scales: Array) -> ivector.ClipStatistics:
    scaled_sums = jnp.concatenate(group_sums) * scales[:, None, None]
    statistics = jax.vmap(ivector.whiten_statistics, (None, 0))(ubm, scaled_sums)
    return jax.lax.with_sharding_constraint(statistics, devices.get_batch_sharding())


def _compute_statistics_scale(frame_count: int | Array) -> Array:
    return get_namespace(frame_count).minimum(1.0, MAX_FRAME_COUNT / frame_count)


def _build_extractor(matrix: Array) -> ivector.Extractor:
    matrix = devices.replicate_arrays(matrix)
    return ivector.Extractor(matrix, _compute_gram_matrices(matrix))


# Returning the entire `Extractor` from jit would copy the matrix.
_compute_gram_matrices = jax.jit(lambda matrix: ivector.extractor(matrix).gram_matrices)
_fit_lda = jax.jit(lda.fit_lda, static_argnames=("classes", "outputs"))
_init_matrix = jax.jit(ivector.initial_matrix, static_argnames=("components", "width", "rank"))
_update_matrix = jax.jit(ivector.update_matrix)
extract_block = jax.jit(ivector.extract)


# The dual input: Jung et al. (2017), section 2.1.


def normalise_ivectors(encoders: Tree, encodings: dict[str, EncodedChannel]) -> dict[str, Array]:
    """Returns each channel's centred, unit-length i-vectors."""
    return {
        name: ivector.normalise(encoding.raw_ivectors, encoders[name]["centre"])
        for name, encoding in encodings.items()
    }


def select_inputs(
    encoders: Tree, encodings: dict[str, EncodedChannel], input_kind: str
) -> tuple[list[list[Array]], Array]:
    """Returns frames by channel and clip, and standardised i-vectors, for `network.inputs`."""
    channel_frames = [encoding.projected_frames for encoding in encodings.values()]
    channel_ivectors = [
        frames.standardise_rows(encoders[name]["ivector_scaler"], unit_ivectors)
        for name, unit_ivectors in normalise_ivectors(encoders, encodings).items()
    ]
    ivectors = get_namespace(*channel_ivectors).stack(channel_ivectors)
    if input_kind == "ivector":
        channel_frames = [[clip[:, :0] for clip in clips] for clips in channel_frames]
    return channel_frames, ivectors[..., :0] if input_kind == "mel" else ivectors


def pack_inputs(channel_frames: Sequence[Sequence[Array]], ivectors: Array) -> PackedInputs:
    """Copies the result of `select_inputs` to every device, padded to a bucket size."""
    lengths = np.array([len(clip) for clip in channel_frames[0]], np.int32)
    frame_count, width = int(lengths.sum()), channel_frames[0][0].shape[1]
    padded_shape = len(channel_frames), shapes.get_bucket_size(frame_count, 2**16), width
    padded_frames = np.zeros(padded_shape, np.float32)
    for destination, clips in zip(padded_frames, channel_frames, strict=True):
        np.concatenate(clips, out=destination[:frame_count])
    lengths = shapes.pad_axis(lengths, shapes.get_bucket_size(len(lengths), 128))
    starts = lengths.cumsum(dtype=np.int32) - lengths
    padded_ivectors = shapes.pad_axis(np.asarray(ivectors), len(lengths), axis=1)
    return devices.replicate_arrays(PackedInputs(padded_frames, padded_ivectors, starts, lengths))


def gather_inputs(
    packed_inputs: PackedInputs, clip_indices: Array, frame_indices: Array, *, context: int
) -> tuple[Array, Array]:
    """Returns one channel's spliced frames and their i-vectors. `frame_indices` are per clip."""
    first_indices = packed_inputs.starts[clip_indices]
    last_indices = first_indices + packed_inputs.lengths[clip_indices] - 1
    spliced_frames = gather_context(
        packed_inputs.frames,
        first_indices + frame_indices,
        first_indices,
        last_indices,
        context=context,
    )
    return spliced_frames, packed_inputs.ivectors[clip_indices]
