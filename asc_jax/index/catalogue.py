"""The searchable state of an index: its recordings, and one memory-mapped record per window.

`build_index` replaces `catalogue.npz` atomically, and that file names the array of records. A
reader therefore needs no lock, and never reads an unfinished update.
"""

import contextlib
import functools
import os
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax.errors import UserError, require_supported_format
from asc_jax.index.vectors import VECTOR_WIDTH, Basis
from asc_jax.progress import logger
from asc_jax.storage import files

FORMAT_VERSION = 1
"""Incremented when a stored file's layout, or the features of a window, change."""
SETTINGS_FILE, ENCODER_FILE, CATALOGUE_FILE = "index.json", "encoder.npz", "catalogue.npz"

STORED_TAG_COUNT = 16
RECORD_DTYPE = np.dtype(
    [
        ("vector", "<f4", VECTOR_WIDTH),
        ("start_s", "<f8"),
        ("end_s", "<f8"),
        ("tag_indices", "<i2", STORED_TAG_COUNT),  # AudioSet classes, by descending score
        ("tag_scores", "<f2", STORED_TAG_COUNT),
    ]
)

MIN_OVERLAP_FRACTION = 0.4
"""Two time ranges count as the same audio if they share this fraction of the shorter one."""

_RECORDS_PATTERN = "records-*.bin"
_LISTED_TAG_COUNT = 3


class IndexSettings(NamedTuple):
    """The contents of `index.json`, which are fixed when the index is created."""

    format: int
    window_s: float
    channel: int | None
    weights_digest: str
    notices: list[str]


class Recording(NamedTuple):
    """An indexed file, as it was when it was indexed."""

    path: str
    size_bytes: int
    modified_ns: int
    digest: str  # of its bytes
    window_count: int

    @property
    def is_unchanged(self) -> bool:
        with contextlib.suppress(OSError):
            status = Path(self.path).stat()
            return (status.st_size, status.st_mtime_ns) == (self.size_bytes, self.modified_ns)
        return False


class Window(NamedTuple):
    """A time range of a recording, as `search_index` and `suggest_windows` return it.

    Attributes:
      path: The recording's absolute path.
      start_s: The window's start in the recording.
      end_s: Its end.
      tags: The names of its three highest-scoring AudioSet classes.
      sampling: How it was selected: "search", "representative", "uncertain" or "random".
      relevance: In a search result, the cosine similarity to the example, or the tag's score.
    """

    path: Path
    start_s: float
    end_s: float
    tags: tuple[str, ...]
    sampling: str
    relevance: float | None = None


class Index:
    """An index, opened for reading by `load_index`. `len(index)` is its number of windows.

    Attributes:
      directory: The index's directory.
      vectors: The windows' unit vectors, `[windows, 64]`, sorted by path and time.
      tag_names: The names of the 521 AudioSet classes.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.settings = directory, read_settings(directory)
        if not (directory / CATALOGUE_FILE).exists():
            raise UserError(f"the index {directory} is unfinished. Repeat `asc-jax index`.")
        with report_corruption(directory):
            tree = files.read_tree(directory / CATALOGUE_FILE)
            header = files.unpack_json(tree["header"])
            self.recordings = list(map(Recording._make, header["recordings"]))
            self.tag_names: list[str] = header["tag_names"]
            self.basis = Basis(**tree["basis"])
            # The windows of recording `i` are the rows `offsets[i]` to `offsets[i + 1]`.
            self.offsets = np.cumsum([0, *(item.window_count for item in self.recordings)])
            records_path = directory / Path(header["records_file"]).name
            self.records = np.asarray(np.memmap(records_path, RECORD_DTYPE, "r", shape=len(self)))
        self.vectors: np.ndarray = self.records["vector"]
        self._has_warned = False

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def get_window(self, row: int, sampling: str, relevance: float | None = None) -> Window:
        """Describes one window.

        Args:
          row: The window's row in `vectors`.
          sampling: The value of `Window.sampling`.
          relevance: The value of `Window.relevance`.

        Returns:
          The window's path, time range and tags.
        """
        record, recording = self.records[row], self.recordings[int(self.find_recordings(row))]
        tags = tuple(self.tag_names[index] for index in record["tag_indices"][:_LISTED_TAG_COUNT])
        times_s = float(record["start_s"]), float(record["end_s"])
        return Window(Path(recording.path), *times_s, tags, sampling, relevance)

    def find_recordings(self, rows: np.ndarray | int) -> np.ndarray:
        return np.searchsorted(self.offsets, rows, side="right") - 1

    def find_rows(self, path: Path, start_s: float | None, end_s: float | None) -> np.ndarray:
        """Returns the rows of the windows that overlap a time range of a file substantially."""
        if (recording_index := self._find_recording(path)) is None:
            return np.zeros(0, int)
        offset, stop = self.offsets[recording_index : recording_index + 2]
        records = self.records[offset:stop]
        fractions = compute_overlap_fractions(records, start_s or 0, end_s or np.inf)
        return offset + np.flatnonzero(fractions >= MIN_OVERLAP_FRACTION)

    def is_overlapping_tail(self, rows: np.ndarray) -> np.ndarray:
        """Returns whether each row is an end-aligned window that repeats its predecessor."""
        previous_records = self.records[rows - 1]
        times_s = previous_records["start_s"], previous_records["end_s"]
        is_overlapping = (
            compute_overlap_fractions(self.records[rows], *times_s) >= MIN_OVERLAP_FRACTION
        )
        return is_overlapping & (rows > self.offsets[self.find_recordings(rows)])

    def is_available(self, recording_index: int) -> bool:
        """Returns whether a recording is as it was indexed, and warns once if one is not."""
        recording = self.recordings[recording_index]
        if not (is_unchanged := recording.is_unchanged) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "'%s' was changed or removed after it was indexed. Such recordings are omitted: "
                "repeat `asc-jax index` to update the index.",
                recording.path,
            )
        return is_unchanged

    def _find_recording(self, path: Path) -> int | None:
        if (recording_index := self._indices_by_path.get(str(path))) is not None:
            return recording_index
        return self._indices_by_target.get(os.path.realpath(path))

    @functools.cached_property
    def _indices_by_path(self) -> dict[str, int]:
        return {recording.path: index for index, recording in enumerate(self.recordings)}

    @functools.cached_property
    def _indices_by_target(self) -> dict[str, int]:
        return {os.path.realpath(path): index for path, index in self._indices_by_path.items()}


def load_index(directory: str | os.PathLike[str]) -> Index:
    """Opens an index for reading.

    Args:
      directory: The `workdir` of `build_index`.

    Returns:
      The index, as of the last `build_index` that finished.

    Raises:
      UserError: If `directory` is not an index, or it is unfinished, corrupt or of a newer format.
    """
    return Index(files.to_local_path(directory))


def read_settings(directory: Path) -> IndexSettings:
    if not (directory / SETTINGS_FILE).is_file():
        raise UserError(
            f"{directory} is not an index. Create one with "
            "`asc-jax index AUDIO --workdir=INDEX`, and pass its directory."
        )
    with report_corruption(directory):
        settings = files.read_json(directory / SETTINGS_FILE)
        require_supported_format(directory / SETTINGS_FILE, settings["format"], FORMAT_VERSION)
        return IndexSettings(**settings)


def report_corruption(directory: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "Repeat `asc-jax index`. If that fails too, use a new --workdir."
    return files.convert_read_errors(f"the index {directory} is corrupt. {remedy}")


def write_catalogue(
    directory: Path,
    recordings: Sequence[Recording],
    basis: Basis,
    tag_names: Sequence[str],
    record_chunks: Iterable[np.ndarray],
) -> None:
    """Writes the records, commits the catalogue that names them, and deletes earlier records."""
    records_path = directory / _RECORDS_PATTERN.replace("*", uuid.uuid4().hex)
    with files.attach_filename_to_errors(records_path), records_path.open("wb") as file:
        file.writelines(chunk.tobytes() for chunk in record_chunks)
        file.flush()
        os.fsync(file.fileno())
    header = {"recordings": recordings, "tag_names": tag_names, "records_file": records_path.name}
    tree = {"header": files.pack_json(header), "basis": basis._asdict()}
    files.write_tree(directory / CATALOGUE_FILE, tree)
    for path in set(directory.glob(_RECORDS_PATTERN)) - {records_path}:
        with contextlib.suppress(PermissionError):  # Windows cannot delete a mapped file.
            path.unlink()


def compute_overlap_fractions(
    records: np.ndarray, start_s: np.ndarray | float, end_s: np.ndarray | float
) -> np.ndarray:
    """Returns each window's overlap with a time range, as a fraction of the shorter of the two."""
    # Without these annotations, mypy takes many minutes to resolve the overloads.
    window_starts_s: np.ndarray = records["start_s"]
    window_ends_s: np.ndarray = records["end_s"]
    overlap_ends_s: np.ndarray = np.minimum(window_ends_s, end_s)
    overlaps_s: np.ndarray = overlap_ends_s - np.maximum(window_starts_s, start_s)
    durations_s: np.ndarray = window_ends_s - window_starts_s
    return overlaps_s / np.minimum(durations_s, end_s - start_s)
