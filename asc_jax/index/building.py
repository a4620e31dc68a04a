"""Creates and updates an index.

Sketches are stored in SQLite under the digest of their file's bytes. A renamed, moved or copied
file is therefore not encoded again, and a killed update loses only its last transaction.
"""

import contextlib
import functools
import itertools
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax import threads
from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.data.audio.metering import Meter
from asc_jax.data.audio.reading import MAX_CHANNEL_COUNT, AudioWindow, read_blocks, read_windows
from asc_jax.data.file_checks import compute_file_digest
from asc_jax.data.sources.file_lookup import format_paths
from asc_jax.errors import UserError, require_range
from asc_jax.index import catalogue, vectors
from asc_jax.index.catalogue import Index, IndexSettings, Recording
from asc_jax.index.encoder import Encoder, load_yamnet, rank_tags
from asc_jax.inference.input_checks import get_integrity_warning
from asc_jax.inference.model import to_clips
from asc_jax.progress import logger, track_progress
from asc_jax.storage import commit, files

DEFAULT_WINDOW_S, MIN_WINDOW_S, MAX_WINDOW_S = 10.0, 0.5, 60
DATABASE_FILE = "sketches.sqlite"

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS files (
  path TEXT PRIMARY KEY, size_bytes INTEGER, modified_ns INTEGER, digest TEXT, signature TEXT);
CREATE TABLE IF NOT EXISTS finished (digest TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS offline (digest TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS windows (
  digest TEXT, start_s REAL, end_s REAL, tag_indices BLOB, tag_scores BLOB, sketch BLOB,
  PRIMARY KEY (digest, start_s));
"""
_COMMIT_INTERVAL_S = 2
_MAX_PENDING_S = 300  # of decoded audio
_BASIS_SAMPLE_COUNT = 4096
_CHUNK_ROW_COUNT = 1024
# A table of clips is UTF-8, treats a backslash as a separator, and normalises line endings.
_UNLISTABLE_CHARACTER = re.compile("[\r\ud800-\udfff" + ("]" if os.sep == "\\" else r"\\]"))
_TEMPORARY_NAME = re.compile(r"\.asc-jax-\w+\.lock|\.\w+\.partial")

type _Audio = str | os.PathLike[str]


class IndexUpdate(NamedTuple):
    """The result of `build_index`.

    Attributes:
      index: The updated index.
      new_window_count: The number of windows that this call encoded.
      errors: One message for each recording that could not be read, and is not in the index.
    """

    index: Index  # type: ignore[assignment]
    new_window_count: int
    errors: list[str]


def build_index(
    audio: _Audio | Iterable[_Audio],
    workdir: str | os.PathLike[str],
    *,
    window_s: float | None = None,
    channel: int | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> IndexUpdate:
    """Adds recordings to an index, encodes changed ones again, and drops those that were deleted.

    The result does not depend on the order or the batches in which recordings were added, or on
    interruptions. `window_s`, `channel` and `weights` are fixed by the first call.

    Args:
      audio: Audio files, directories, or tables of clips, whose entire files are indexed.
      workdir: The index's directory: new, empty, or an existing index.
      window_s: The length of a window, from 0.5 to 60. The default is 10.
      channel: The only channel to use, counted from 1. The default is all channels.
      weights: YAMNet's weights file. By default, it is downloaded on first use.

    Returns:
      The index, with a summary of the update.
    """
    require_range("window_s", window_s, MIN_WINDOW_S, MAX_WINDOW_S)
    require_range("channel", channel, 1, MAX_CHANNEL_COUNT)
    directory, paths = files.to_local_path(workdir), _list_recordings(audio)
    _require_usable_directory(directory)
    with commit.lock_output(directory / catalogue.CATALOGUE_FILE):
        settings, encoder = _prepare_encoder(directory, window_s, channel, weights)
        for notice in settings.notices:
            logger.warning("%s", notice)
        with open_database(directory) as database:
            updater = _IndexUpdater(database, settings, encoder)
            updater.update_files(paths)
            new_window_count = updater.encode_unfinished_files()
            update_catalogue(database, directory, encoder.projection, encoder.tag_names)
        return IndexUpdate(Index(directory), new_window_count, updater.errors)


def _list_recordings(audio: _Audio | Iterable[_Audio]) -> list[str]:
    """Returns absolute paths with resolved directories. A symbolic link retains its name."""
    resolve_directory = functools.cache(Path.resolve)
    clips = to_clips(audio, None, allow_tables=True)
    paths = [resolve_directory(clip.file_path.parent) / clip.file_path.name for clip in clips]
    if missing_paths := [str(path) for path in dict.fromkeys(paths) if not path.is_file()]:
        raise UserError(f"audio has paths that are not files: {format_paths(missing_paths)}.")
    return list(map(str, paths))


def _require_usable_directory(directory: Path) -> None:
    if not directory.exists() or (directory / catalogue.SETTINGS_FILE).is_file():
        return
    if not directory.is_dir() or not all(
        _TEMPORARY_NAME.fullmatch(path.name) for path in directory.iterdir()
    ):
        raise UserError(
            f"workdir is {directory}, which is neither an index nor an empty directory. "
            "Specify a new directory."
        )


def _prepare_encoder(
    directory: Path, window_s: float | None, channel: int | None, weights: _Audio | None
) -> tuple[IndexSettings, Encoder]:
    """Writes the settings and the encoder of a new index, or checks the arguments against them."""
    encoder_path = directory / catalogue.ENCODER_FILE
    backbone = load_yamnet(weights) if weights or not encoder_path.exists() else None
    if backbone and not (directory / catalogue.SETTINGS_FILE).exists():
        values = float(window_s or DEFAULT_WINDOW_S), channel, backbone.identity["weights"]
        settings = IndexSettings(catalogue.FORMAT_VERSION, *values, list(backbone.notices))
        files.write_json(directory / catalogue.SETTINGS_FILE, settings._asdict())
    settings = catalogue.read_settings(directory)
    for name, value, stored_value in (
        ("window_s", window_s, settings.window_s),
        ("channel", channel, settings.channel),
        ("the weights' digest", backbone and backbone.identity["weights"], settings.weights_digest),
    ):
        if value not in (None, stored_value):
            raise UserError(
                f"{name} is {value}, but the index {directory} was created with "
                f"{stored_value or 'all channels'}. Omit it, or specify a new workdir."
            )
    if backbone and not encoder_path.exists():
        files.write_tree(encoder_path, Encoder(backbone, settings.window_s).to_tree())
    return settings, Encoder.load_from_index(directory, settings.window_s)


@contextlib.contextmanager
def open_database(directory: Path) -> Iterator[sqlite3.Connection]:
    path = directory / DATABASE_FILE
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(_SCHEMA)
            yield database
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"cannot update {path}: {error}. If the disk is full, free some space and repeat the "
            "command. If the file is corrupt, specify a new workdir."
        ) from error


class _FileEnd(NamedTuple):
    """Follows the last window of a file."""

    path: str
    error: UserError | None


class _IndexUpdater:
    """Synchronises the database with the files on disk."""

    def __init__(
        self, database: sqlite3.Connection, settings: IndexSettings, encoder: Encoder
    ) -> None:
        self.errors: list[str] = []
        self._database, self._settings, self._encoder = database, settings, encoder
        self._commit_time_s = time.monotonic()

    def update_files(self, paths: Iterable[str]) -> None:
        """Hashes new and modified files, and drops deleted files and unreferenced windows."""
        signatures = dict(self._database.execute("SELECT path, signature FROM files"))
        if deleted_paths := [path for path in signatures if not Path(path).is_file()]:
            self._drop_files(deleted_paths)
        for path in track_progress(sorted({*paths, *signatures} - {*deleted_paths}), "hashing"):
            try:
                self._hash_file(path, signatures.get(path))
            except (OSError, UserError) as error:
                self._record_error(path, error)
        self._delete_unreferenced_windows()

    def encode_unfinished_files(self) -> int:
        """Returns the number of new windows."""
        query = """
            SELECT digest, MIN(path), (SELECT MAX(start_s) FROM windows WHERE digest = files.digest)
            FROM files WHERE digest NOT IN finished GROUP BY digest ORDER BY MIN(path)"""
        jobs = self._database.execute(query).fetchall()
        windows = itertools.chain.from_iterable(itertools.starmap(self._generate_windows, jobs))
        max_pending_count = max(threads.WORKER_COUNT, int(_MAX_PENDING_S / self._settings.window_s))
        results = map_batched(self._encode_window, windows, max_pending_count=max_pending_count)
        window_count = silent_count = 0
        for digest, result in track_progress(results, "windows"):
            if result is None:
                silent_count += 1
            elif not isinstance(result, _FileEnd):
                self._execute_sql("INSERT INTO windows VALUES (?, ?, ?, ?, ?, ?)", digest, *result)
                window_count += 1
            elif result.error:
                self._record_error(result.path, result.error)
                self._execute_sql("DELETE FROM files WHERE digest = ?", digest)
            else:
                self._execute_sql("INSERT INTO finished VALUES (?)", digest)
        self._delete_unreferenced_windows()
        if silent_count:
            logger.info("Silent windows, which are not indexed: %d.", silent_count)
        return window_count

    def _drop_files(self, paths: Sequence[str]) -> None:
        logger.info("No longer on disk, and dropped: %s.", format_paths(paths))
        # A missing or empty directory may be on an unmounted disk, so its windows stay stored.
        directories = {Path(path).parent for path in paths}
        offline_directories = {path for path in directories if not any(path.glob("*"))}
        offline_paths = (path for path in paths if Path(path).parent in offline_directories)
        statement = "INSERT OR IGNORE INTO offline SELECT digest FROM files WHERE path = ?"
        self._database.executemany(statement, zip(offline_paths))
        self._database.executemany("DELETE FROM files WHERE path = ?", zip(paths))

    def _hash_file(self, path: str, stored_signature: str | None) -> None:
        if _UNLISTABLE_CHARACTER.search(path):
            raise UserError(
                f"{format_paths([path])} cannot be listed in a table of clips: its path has a "
                "backslash, a carriage return or bytes that are not UTF-8. Rename it."
            )
        status = Path(path).stat()
        if (signature := str(files.get_stat_signature(status))) != stored_signature:
            row = path, status.st_size, status.st_mtime_ns, compute_file_digest(path), signature
            self._execute_sql("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", *row)

    def _generate_windows(
        self, digest: str, path: str, last_start_s: float | None
    ) -> Iterator[tuple[str, AudioWindow | _FileEnd]]:
        meter, read_error = Meter(), None
        window_s, channel = self._settings.window_s, self._settings.channel
        try:
            for window in read_windows(path, window_s, channel=channel, meter=meter, downmix=True):
                if last_start_s is None or window.start_s > last_start_s:
                    yield digest, window
        except UserError as error:
            read_error = error
        if warning := get_integrity_warning(path, meter):
            logger.warning("%s", warning)
        yield digest, _FileEnd(path, read_error)

    @to_batchable
    async def _encode_window(
        self, item: tuple[str, AudioWindow | _FileEnd]
    ) -> tuple[str, tuple | None]:
        """Returns a window's database row, None for a silent window, or the `_FileEnd`."""
        digest, window = item
        if isinstance(window, _FileEnd):
            return item
        meter = Meter()
        reader = functools.partial(read_blocks, window.samples, meter=meter)
        sketch, scores = await run_batched(self._encoder.encode_audio, reader)
        indices = rank_tags(scores, catalogue.STORED_TAG_COUNT)
        blobs = (
            array.tobytes()
            for array in (indices.astype("<i2"), scores[indices].astype("<f2"), sketch)
        )
        return digest, (window.start_s, window.end_s, *blobs) if meter.is_audible else None

    def _record_error(self, path: str, error: Exception) -> None:
        logger.error("%s", error)
        self.errors.append(str(error))
        if not _UNLISTABLE_CHARACTER.search(path):
            self._execute_sql("DELETE FROM files WHERE path = ?", path)

    def _delete_unreferenced_windows(self) -> None:
        self._execute_sql("DELETE FROM offline WHERE digest IN (SELECT digest FROM files)")
        digest_query = "SELECT digest FROM files UNION SELECT digest FROM offline"
        for table in ("finished", "windows"):
            self._execute_sql(f"DELETE FROM {table} WHERE digest NOT IN ({digest_query})")
        self._database.commit()

    def _execute_sql(self, statement: str, *values: object) -> None:
        """Executes a statement, and commits if the last commit is older than the interval."""
        self._database.execute(statement, values)
        if time.monotonic() - self._commit_time_s >= _COMMIT_INTERVAL_S:
            self._database.commit()
            self._commit_time_s = time.monotonic()


def update_catalogue(
    database: sqlite3.Connection,
    directory: Path,
    projection: vectors.Projection,
    tag_names: Sequence[str],
) -> None:
    """Fits the basis and writes every window's record, unless the catalogue is up to date."""
    query = """
        SELECT path, size_bytes, modified_ns, digest, COUNT(*)
        FROM files JOIN windows USING (digest) GROUP BY path ORDER BY path"""
    recordings = list(map(Recording._make, database.execute(query)))
    with contextlib.suppress(UserError):
        if Index(directory).recordings == recordings:
            return
    if not recordings:
        (directory / catalogue.CATALOGUE_FILE).unlink(missing_ok=True)
        raise UserError(f"the index {directory} is empty: no recording is readable and audible.")
    basis = vectors.fit_basis(_sample_sketches(database, recordings), projection)
    query = """
        SELECT start_s, end_s, tag_indices, tag_scores, sketch FROM windows
        WHERE digest = ? ORDER BY start_s"""
    rows = (row for item in recordings for row in database.execute(query, [item.digest]))
    chunks = itertools.batched(rows, _CHUNK_ROW_COUNT, strict=False)
    record_chunks = (_to_records(chunk, basis) for chunk in track_progress(chunks, "vectors"))
    catalogue.write_catalogue(directory, recordings, basis, tag_names, record_chunks)


def _sample_sketches(database: sqlite3.Connection, recordings: Sequence[Recording]) -> np.ndarray:
    """Returns a seeded sample of the windows, which depends only on the sorted `recordings`."""
    offsets = np.cumsum([0, *(recording.window_count for recording in recordings)])
    sample_count = min(offsets[-1], _BASIS_SAMPLE_COUNT)
    rows = np.sort(np.random.default_rng(0).choice(offsets[-1], sample_count, replace=False))
    query = "SELECT sketch FROM windows WHERE digest = ? ORDER BY start_s LIMIT 1 OFFSET ?"
    indices = np.searchsorted(offsets, rows, "right") - 1
    blobs = [
        database.execute(query, [recordings[index].digest, offset]).fetchone()[0]
        for index, offset in zip(indices.tolist(), (rows - offsets[indices]).tolist(), strict=True)
    ]
    return _stack_blobs(blobs, vectors.SKETCH_DTYPE)


def _to_records(rows: Sequence[tuple], basis: vectors.Basis) -> np.ndarray:
    records = np.empty(len(rows), catalogue.RECORD_DTYPE)
    records["start_s"], records["end_s"], *tag_blobs, sketches = zip(*rows, strict=True)
    for name, blobs in zip(("tag_indices", "tag_scores"), tag_blobs, strict=True):
        records[name] = _stack_blobs(blobs, records[name].dtype)
    records["vector"] = vectors.compute_vectors(_stack_blobs(sketches, vectors.SKETCH_DTYPE), basis)
    return records


def _stack_blobs(blobs: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), -1)
