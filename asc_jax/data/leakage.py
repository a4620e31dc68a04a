"""Stores compact signatures of a model's training audio, and detects leakage into other clips."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, Protocol

import numpy as np

from asc_jax.data import duplicates, fingerprints, grouping
from asc_jax.data.corpus import GROUPING_BY_FILE, Clip, Corpus, DataOptions
from asc_jax.data.sources.normalisation import get_group_key

MAX_STORED_LANDMARK_COUNT = 2**19
"""Per fold model: 8 MiB, for about 37 hours of audio."""
_THINNING_PERIOD_MS = 2**13
_TIMELINE_MS = 2**32 - 2**28  # the longest clip still ends within a uint32


class AudioSignatures(NamedTuple):
    """The `FoldModel` fields of these names. Arrays are sorted, which hides the clip order."""

    trained_on: np.ndarray  # the files' digests
    fingerprints: np.ndarray  # [clips, bytes]
    recordings: np.ndarray  # a hash of each group's name
    landmarks: np.ndarray  # [landmarks, 4]; each clip starts at a time that its digest determines

    def to_model_fields(self) -> dict[str, Any]:
        """Returns `FoldModel` fields, with at most `MAX_STORED_LANDMARK_COUNT` landmarks."""
        # A match requires adjacent landmarks, so a contiguous prefix of every period is retained.
        phases_ms = self.landmarks[:, 0] % _THINNING_PERIOD_MS
        retained_indices = np.sort(np.argsort(phases_ms, kind="stable")[:MAX_STORED_LANDMARK_COUNT])
        return self._replace(landmarks=self.landmarks[retained_indices])._asdict()


class _StoredSignatures(Protocol):
    """The signature fields of `FoldModel`, whose module imports JAX."""

    @property
    def trained_on(self) -> np.ndarray: ...
    @property
    def fingerprints(self) -> np.ndarray | None: ...
    @property
    def recordings(self) -> np.ndarray: ...
    @property
    def landmarks(self) -> np.ndarray: ...


class Leakage(NamedTuple):
    """Boolean `[clips]` masks, one for each type of overlap with the training audio."""

    has_seen_file: np.ndarray  # any segment of its file
    has_seen_audio: np.ndarray  # its audio, entirely or partially
    has_seen_group: np.ndarray  # its site or recording


def collect_signatures(clips: Sequence[Clip]) -> AudioSignatures:
    group_hashes = [_hash_group_name(name) for name in {clip.recording for clip in clips} if name]
    return AudioSignatures(
        np.unique([clip.file_digest for clip in clips]),
        fingerprints.stack_fingerprints(sorted({clip.fingerprint for clip in clips})),
        np.unique(np.array(group_hashes, "u8")),
        _merge_landmarks(_shift_landmarks(clip) for clip in clips if clip.landmarks),
    )


def merge_signatures(folds: Iterable[_StoredSignatures]) -> AudioSignatures:
    """Returns the union over `folds`."""
    folds = list(folds)
    arrays = [fold.fingerprints for fold in folds if fold.fingerprints is not None]
    unique_fingerprints = sorted({row.tobytes() for array in arrays for row in array})
    return AudioSignatures(
        np.unique(np.concatenate([fold.trained_on for fold in folds])),
        fingerprints.stack_fingerprints(unique_fingerprints),
        np.unique(np.concatenate([fold.recordings for fold in folds])),
        _merge_landmarks(fold.landmarks for fold in folds),
    )


def find_leakage(
    reference: AudioSignatures,
    corpus: Corpus,
    options: DataOptions,
    *,
    match_directories: bool = False,
) -> Leakage:
    """With `match_directories`, each parent directory of an ungrouped clip is a candidate group."""
    file_digests, fingerprint_rows, recordings, landmark_rows = reference
    clips, digests = corpus.clips, set(file_digests.tolist())
    has_seen_file = np.array([not clip.is_silent and clip.file_digest in digests for clip in clips])
    has_seen_audio = np.zeros(len(clips), bool)
    if options.find_copies:
        has_seen_audio = duplicates.match_reference(clips, fingerprint_rows, landmark_rows)
    group_hashes = set(recordings.tolist())
    has_inferred_groups = corpus.grouping in (GROUPING_BY_FILE, grouping.GROUPING_BY_NAME)

    def has_seen_name(clip: Clip) -> bool:
        names = [clip.recording]
        # A few clips do not determine a naming scheme, so every candidate ID is compared.
        if has_inferred_groups and options.find_cuts:
            names += grouping.find_candidate_recording_ids(clip)
        if has_inferred_groups and match_directories:
            names += PureWindowsPath(clip.name).parent.parts  # splits at either separator
        return any(name and _hash_group_name(name) in group_hashes for name in names)

    groups = {clip.group for clip in clips if has_seen_name(clip)}
    has_seen_group = np.array([clip.group in groups for clip in clips])
    return Leakage(has_seen_file, has_seen_audio, has_seen_group)


def _shift_landmarks(clip: Clip) -> np.ndarray:
    """Moves a clip to its position on one timeline, so that no clip boundaries need be stored."""
    rows = fingerprints.parse_landmarks(clip.landmarks).copy()
    rows[:, 0] += zlib.crc32(clip.digest.encode()) % _TIMELINE_MS
    return rows


def _merge_landmarks(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the distinct rows of `arrays`, in time order."""
    rows = np.concatenate([fingerprints.parse_landmarks(b""), *arrays])
    keys = rows[:, 0].astype(np.uint64) << 32 | rows[:, 1]
    return rows[np.unique(keys, return_index=True)[1]]


def _hash_group_name(name: str) -> int:
    """Returns a hash that is equal for all spellings of a group name."""
    text = get_group_key(name.rstrip("/")).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8])
