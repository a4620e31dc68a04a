"""Finds clips that share audio: identical bytes, matching fingerprints or matching landmarks.

One index serves fingerprints and landmarks. It hashes a random subset of each row's bits and sorts
the hashes, for a bounded number of rounds, so time and memory grow with the number of rows.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from asc_jax.data import fingerprints
from asc_jax.data.corpus import Clip
from asc_jax.storage import files, source_hash

_SOURCE_MODULES = ("data/duplicates",)
"""The code whose digest is part of the cache key."""
_MAX_FINGERPRINT_ROUND_COUNT = 128
_LANDMARK_ROUND_COUNT = 24
_MAX_NEIGHBOUR_COUNT = 16  # the rows of a larger bucket match each other, so a chain joins them
# Unrelated landmarks differ in 48 of 96 bits, with a standard deviation of 5. A match needs a
# second match at the same time offset, so a chance match or one shared click links no clips.
_MAX_SEED_DISTANCE, _MAX_SUPPORT_DISTANCE = 18, 24
_MAX_OFFSET_ERROR_MS = 10
_SUPPORT_OFFSETS = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
_SEED_BATCH_SIZE = 2**14


def mark_shared_audio(clips: Sequence[Clip], *, match_audio: bool) -> list[Clip]:
    """Sets `duplicate_id` and `overlap_id`. Silent clips share no audio, even with equal bytes."""
    clip_by_digest: dict[str, Clip] = {}
    for clip in clips:
        if clip.digest and not clip.is_silent:
            clip_by_digest.setdefault(clip.digest, clip)
    audible_clips = [clip for clip in clip_by_digest.values() if clip.fingerprint and match_audio]
    id_lists = []
    for roots in _match_clips(audible_clips):
        id_by_digest = {digest: digest for digest in clip_by_digest}
        for index in np.flatnonzero(roots != np.arange(len(audible_clips))).tolist():
            id_by_digest[audible_clips[index].digest] = audible_clips[roots[index]].digest
        component_ids = [id_by_digest.get(clip.digest, "") for clip in clips]
        clip_counts = Counter(component_ids)
        id_lists.append([digest if clip_counts[digest] > 1 else "" for digest in component_ids])
    return [
        clip._replace(duplicate_id=duplicate_id, overlap_id=overlap_id) if overlap_id else clip
        for clip, duplicate_id, overlap_id in zip(clips, *id_lists, strict=True)
    ]


def find_links(clips: Sequence[Clip]) -> list[Hashable]:
    """Returns keys that are equal for clips that share audio, and empty for silent clips."""
    # `overlap_id` is not sufficient: two clips may both match a test clip, and not each other.
    links: list[Hashable] = ["" if clip.is_silent else clip.digest for clip in clips]
    indices = [index for index, clip in enumerate(clips) if clip.overlap_id and clip.fingerprint]
    memberships = {(clips[index].overlap_id, clips[index].group or index) for index in indices}
    group_counts = Counter(overlap_id for overlap_id, _ in memberships)
    indices = [index for index in indices if group_counts[clips[index].overlap_id] > 1]
    _, roots = _match_clips([clips[index] for index in indices])
    for index, root in zip(indices, roots.tolist(), strict=True):
        links[index] = (clips[index].overlap_id, root)
    return links


def match_reference(
    clips: Sequence[Clip], reference_fingerprints: np.ndarray, reference_landmarks: np.ndarray
) -> np.ndarray:
    """Returns whether each clip shares audio with a reference, directly or through other clips."""
    is_audible = np.array([bool(clip.fingerprint) for clip in clips], bool)
    audible_clips = [clip for clip in clips if clip.fingerprint]
    rows = fingerprints.stack_fingerprints(clip.fingerprint for clip in audible_clips)
    reference_count = len(reference_fingerprints)
    roots = match_fingerprints(np.concatenate([reference_fingerprints, rows]))[reference_count:]
    # Node 0 represents the entire reference, and the clips follow.
    roots = np.concatenate([[0], np.maximum(roots - reference_count + 1, 0)])
    if len(reference_landmarks):
        sequences = [reference_landmarks.tobytes(), *(clip.landmarks for clip in audible_clips)]
        roots = match_landmarks(sequences, roots)
    matches = np.zeros(len(clips), bool)
    matches[is_audible] = roots[1:] == 0
    return matches


def match_fingerprints(rows: np.ndarray) -> np.ndarray:
    """Returns the lowest index in the component of each of `[clips, FINGERPRINT_BYTES]`."""
    words = np.ascontiguousarray(rows[:, :-1]).view(np.uint64).T.copy()
    tolerances, roots = rows[:, -1].copy(), np.arange(len(rows))
    key_bit_count = (len(rows) - 1).bit_length()
    # Enough rounds to find, nearly always, a pair that differs in a quarter of its bits.
    round_count = min(round(12 / 0.75**key_bit_count), _MAX_FINGERPRINT_ROUND_COUNT)
    for pairs in _generate_candidates(words, key_bit_count, round_count):
        pairs = pairs[:, np.not_equal(*roots[pairs])]
        is_match = _count_different_bits(words, pairs) <= np.minimum(*tolerances[pairs])
        roots = merge_components(roots, pairs[:, is_match])
    return roots


def match_landmarks(sequences: Sequence[bytes], roots: np.ndarray) -> np.ndarray:
    """Returns the component `roots` after merging the clips whose landmark `sequences` match."""
    columns = fingerprints.parse_landmarks(b"".join(sequences)).T.copy()
    times_ms, words = columns[0], columns[1:]
    counts = [len(sequence) // fingerprints.LANDMARK_BYTES for sequence in sequences]
    clip_indices = np.repeat(np.arange(len(sequences), dtype=np.int32), counts)
    key_bit_count = len(clip_indices).bit_length() + 1
    for pairs in _generate_candidates(words, key_bit_count, _LANDMARK_ROUND_COUNT):
        seeds = pairs[:, _count_different_bits(words, pairs) <= _MAX_SEED_DISTANCE]
        for start in range(0, seeds.shape[1], _SEED_BATCH_SIZE):
            batch = seeds[:, start : start + _SEED_BATCH_SIZE]
            batch = batch[:, np.not_equal(*roots[clip_indices[batch]])]
            batch = batch[:, _find_supported_seeds(batch, times_ms, words, clip_indices)]
            roots = merge_components(roots, clip_indices[batch])
    return roots


def _match_clips(clips: Sequence[Clip]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the component roots of duplicates, then of any shared audio. Cached."""
    if len(clips) < 2:
        return np.arange(len(clips)), np.arange(len(clips))
    code_digest = source_hash.hash_source(_SOURCE_MODULES)
    key = hashlib.sha256(str(code_digest).encode())
    for clip in clips:
        key.update(b"%d %b%b" % (len(clip.landmarks), clip.fingerprint, clip.landmarks))
    cache_path = files.get_cache_directory() / "checks" / f"matches-{key.hexdigest()[:32]}.npz"
    with contextlib.suppress(*files.READ_ERRORS):
        cache_entry = files.read_tree(cache_path)
        return cache_entry["copies"], cache_entry["overlaps"]
    rows = fingerprints.stack_fingerprints(clip.fingerprint for clip in clips)
    duplicate_roots = match_fingerprints(rows)
    overlap_roots = match_landmarks([clip.landmarks for clip in clips], duplicate_roots)
    if code_digest:
        with contextlib.suppress(OSError):  # the cache is optional
            cache_entry = {"copies": duplicate_roots, "overlaps": overlap_roots}
            files.write_tree(cache_path, cache_entry, durable=False)
    return duplicate_roots, overlap_roots


def _find_supported_seeds(
    seeds: np.ndarray, times_ms: np.ndarray, words: np.ndarray, clip_indices: np.ndarray
) -> np.ndarray:
    """Returns the indices of the `[2, seeds]` that have a second match at the same offset."""
    neighbours = np.clip(seeds[..., None] + _SUPPORT_OFFSETS, 0, len(clip_indices) - 1)
    delays_ms = times_ms[neighbours].astype(np.int64) - times_ms[seeds][..., None]
    is_valid = (clip_indices[neighbours] == clip_indices[seeds][..., None]) & (delays_ms != 0)
    is_aligned = abs(delays_ms[0, :, :, None] - delays_ms[1, :, None]) <= _MAX_OFFSET_ERROR_MS
    indices, *steps = np.nonzero(is_aligned & is_valid[0, :, :, None] & is_valid[1, :, None])
    pairs = np.stack([neighbours[0, indices, steps[0]], neighbours[1, indices, steps[1]]])
    distances = _count_different_bits(words, pairs)
    return np.unique(indices[distances <= _MAX_SUPPORT_DISTANCE])


def _generate_candidates(
    words: np.ndarray, key_bit_count: int, round_count: int
) -> Iterator[np.ndarray]:
    """Yields each round's `[2, pairs]` of `[words, rows]` equal in `key_bit_count` random bits."""
    word_count, row_count = words.shape
    if row_count < 2:
        return
    index_bit_count, indices = row_count.bit_length(), np.arange(row_count, dtype=np.uint64)
    rng = np.random.default_rng(0)
    for _ in range(round_count):
        is_key_bit = rng.permutation(8 * words.itemsize * word_count) < key_bit_count
        masks = np.packbits(is_key_bit).view(words.dtype)
        multipliers = np.frombuffer(rng.bytes(8 * word_count), np.uint64) | 1
        keys = np.zeros(row_count, np.uint64)
        for word, mask, multiplier in zip(words, masks, multipliers, strict=True):
            masked_word = (word & mask).astype(np.uint64, copy=False)
            keys += (masked_word ^ masked_word >> 32) * multiplier
        # With the row index in the low bits, `sort` replaces the slower `argsort`.
        keys = np.sort(keys >> index_bit_count << index_bit_count | indices)
        order = (keys & (1 << index_bit_count) - 1).view(np.int64)
        keys >>= index_bit_count
        starts, pairs = np.flatnonzero(keys[:-1] == keys[1:]), []
        for step in range(1, _MAX_NEIGHBOUR_COUNT + 1):
            pairs.append((order[starts], order[starts + step]))
            starts = starts[starts < row_count - step - 1]
            starts = starts[keys[starts] == keys[starts + step + 1]]
            if not len(starts):
                break
        yield np.concatenate(pairs, axis=1)


def _count_different_bits(words: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    distances = np.zeros(pairs.shape[1], np.uint16)
    for word in words:
        distances += np.bitwise_count(word[pairs[0]] ^ word[pairs[1]])
    return distances


def merge_components(roots: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns each node's lowest connected node, after adding `[2, edges]` to the graph."""
    if not edges.size:
        return roots
    # Importing these takes as long as inspecting a cached data set, and most sets have no edges.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    weights = np.ones(edges.shape[1], bool)
    graph = coo_array((weights, tuple(roots[edges])), shape=(len(roots), len(roots)))
    _, labels = connected_components(graph, directed=False)
    return np.unique(labels, return_index=True)[1][labels[roots]]
