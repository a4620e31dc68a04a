"""The table that `predict` writes, which is resumable after SIGKILL.

Rows are appended to `FILE.partial`, which is renamed to `FILE` when it is complete. A hidden
journal records each batch of rows with a hash of its inputs, so that a repeated command skips it.
"""

import argparse
import contextlib
import csv
import functools
import io
import itertools
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from asc_jax.data.audio import reading
from asc_jax.data.corpus import Clip
from asc_jax.data.sources.table_files import Table
from asc_jax.data.sources.tables import find_probability_columns
from asc_jax.errors import UserError
from asc_jax.experiment.monitoring import RecordingClock
from asc_jax.inference import predictions
from asc_jax.inference.model import Model
from asc_jax.inference.predictions import ClipPrediction, PredictionEvent, TimelineEnd
from asc_jax.progress import logger
from asc_jax.storage import commit, files, source_hash, weights
from asc_jax.storage.tables import (
    CLOCK_TIME_COLUMN,
    OOD_SCORE_COLUMN,
    PredictionWriter,
    open_output_table,
)
from asc_jax.systems.extraction import compute_code_digest

type EventBatch = Sequence[PredictionEvent]

_CANDIDATE_TABLE = commit.FileType.from_signature(
    "prediction table", rb"filename\tscene_label\t.*\n(.*\t(0|1|0\.\d+|[\d.]+e-\d+)\n|\Z)"
)
_CHECKED_ROW_COUNT = 100
_LIVE_TABLE = commit.FileType.from_signature(
    "table of a live recording", rb"filename\tscene_label\tstart_s\tend_s\t.*\n'-\t"
)
# A change to any other flag, or to one of these modules, invalidates the journal.
_UNHASHED_FLAGS = ("audio", "model", "output", "plots", "report", "segments", "smoothing_s")
_SOURCE_MODULES = ("inference", "cli", "experiment/monitoring", "storage/tables")


def require_replaceable_table(path: Path) -> None:
    if is_live_table(path):
        raise UserError(
            f"--output is {path}, which contains the rows of a live recording. They cannot be "
            "recomputed. Specify another path, or delete the file first."
        )
    file_type = _CANDIDATE_TABLE._replace(is_output=_is_prediction_table, allows_stream=True)
    commit.require_replaceable_path(path, file_type, "--output")


def _is_prediction_table(path: Path) -> bool:
    """A user's label table can have the same first columns, but has no class probabilities."""
    if not _CANDIDATE_TABLE.is_output(path):
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header, *rows = itertools.islice(csv.reader(file, "excel-tab"), 1 + _CHECKED_ROW_COUNT)
    return not rows or bool(find_probability_columns(Table(path.name, header, rows, [])))


def is_live_table(path: Path) -> bool:
    """Returns whether `path` is a table of predictions for standard input."""
    return path.is_file() and not commit.is_stream(path) and _LIVE_TABLE.is_output(path)


class JournalEntry(NamedTuple):
    """One line of the journal. The first entry contains the table's header."""

    input_hash: str  # covers everything that the rows depend on
    rows: str
    finished_clip_count: int = 0  # recordings that end in these rows
    events: Sequence[dict[str, Any]] = ()


class InputCursor:
    """The position of the next prediction: `window_index` of the recording at `clip_index`."""

    def __init__(self, clips: Sequence[Clip], *, is_timeline: bool) -> None:
        self.clip_index = self.window_index = 0
        self._clips, self._is_timeline = clips, is_timeline
        self._clip_signatures = [_get_clip_signature(clip) for clip in clips]

    def make_entry(self, batch: EventBatch, rows: str) -> JournalEntry:
        """Returns the journal entry for `batch`, which starts at the cursor."""
        clip_count = int(isinstance(batch[0], TimelineEnd)) if self._is_timeline else len(batch)
        events = list(map(_serialise_event, batch))
        return JournalEntry(self._hash_inputs(clip_count), rows, clip_count, events)

    def consume_entry(self, entry: JournalEntry) -> None:
        self.clip_index += entry.finished_clip_count
        self.window_index += len(entry.events)
        if entry.finished_clip_count:
            self.window_index = 0

    def is_valid(self, entry: JournalEntry) -> bool:
        """Returns whether recomputing the batch at the cursor would reproduce `entry`."""
        if entry.input_hash != self._hash_inputs(entry.finished_clip_count):
            return False
        # An unchanged file that failed may be readable now, for example on a network drive.
        return not any(
            _is_readable(self._clips[self.clip_index + (0 if self._is_timeline else index)])
            for index, event in enumerate(entry.events)
            if event["error"]
        )

    def _hash_inputs(self, clip_count: int) -> str:
        # The next file is included, because a batch that ended the old list would now extend to it.
        stop_index = self.clip_index + clip_count + 1
        return files.hash_json(self._clip_signatures[self.clip_index : stop_index])


class PredictionTable:
    """Writes rows to standard output, to a pipe or a device, or to a partial file."""

    def __init__(
        self,
        model: Model,
        flags: argparse.Namespace,
        cursor: InputCursor,
        stack: contextlib.ExitStack,
        clock: RecordingClock | None,
        *,
        is_live: bool,
    ) -> None:
        self._cursor, self._job_hash = cursor, ""
        self._partial_file: _PartialFile | None = None
        self._buffer = io.StringIO(newline="")
        has_times = flags.window_s is not None
        self._cell_formatters: dict[str, Callable[[ClipPrediction], str]] = {}
        if clock and flags.clock_time:
            self._cell_formatters[CLOCK_TIME_COLUMN] = functools.partial(_format_clock_time, clock)
        if flags.ood_score:
            self._cell_formatters[OOD_SCORE_COLUMN] = _format_ood_score
        self._writer = PredictionWriter(
            self._buffer, model.classes, has_times=has_times, extra_columns=[*self._cell_formatters]
        )
        if (path := flags.output) is None or commit.is_stream(path):
            self._stream = stack.enter_context(open_output_table(path))
        else:
            path = path.resolve() if path.is_symlink() else path
            self._partial_file = _PartialFile(path, stack, has_journal=not is_live)
            self._job_hash = _hash_job(model, flags)

    def write_batches(self, batches: Iterable[EventBatch]) -> Iterator[EventBatch]:
        """Yields the journal's valid batches, and then each of `batches` after writing its rows."""
        header = self._format_rows([])
        if self._partial_file:
            header_entry = JournalEntry(self._job_hash, header)
            entries = self._partial_file.resume_entries(header_entry, self._cursor.is_valid)
            yield from self._replay_entries(entries)
        else:
            print(header, end="", file=self._stream, flush=True)
        for batch in batches:
            entry = self._cursor.make_entry(batch, self._format_rows(batch))
            self._cursor.consume_entry(entry)
            if self._partial_file:
                self._partial_file.append_entry(entry)
            else:
                print(entry.rows, end="", file=self._stream, flush=True)
            yield batch

    def commit_rows(self, *, is_complete: bool) -> None:
        """Renames the partial file, unless an incomplete table would replace an earlier one."""
        if not (partial_file := self._partial_file):
            return
        path = partial_file.final_path
        require_replaceable_table(path)  # It may have changed since the command started.
        if is_complete or not (path.exists() and path.stat().st_size):
            partial_file.rename_to_final()
            logger.info("Wrote %s.", path)
        else:
            partial_file.flush_entries()
            logger.error("%s is unchanged. The new rows are in %s.", path, partial_file.path)

    def commit_live_rows(self) -> None:
        if self._partial_file and self._partial_file.is_open:
            self.commit_rows(is_complete=True)

    def _replay_entries(self, entries: Iterable[JournalEntry]) -> Iterator[EventBatch]:
        row_count = 0
        for entry in entries:
            self._cursor.consume_entry(entry)
            batch = list(map(_deserialise_event, entry.events))
            row_count += len(list(predictions.select_predictions(batch)))
            yield batch
        if row_count:
            logger.info("Resuming after %d finished rows.", row_count)

    def _format_rows(self, batch: EventBatch) -> str:
        """Returns `batch` as text, preceded by the header on the first call."""
        for row in predictions.select_predictions(batch):
            cells = [format_cell(row) for format_cell in self._cell_formatters.values()]
            times_s = row.start_s, row.end_s
            self._writer.write_row(row.name, row.label, row.probabilities, *times_s, cells)
        text = self._buffer.getvalue()
        self._buffer.truncate(self._buffer.seek(0))
        return text


class _PartialFile:
    """`FILE.partial` and its journal. Neither is modified until there is a row to append."""

    def __init__(self, final_path: Path, stack: contextlib.ExitStack, *, has_journal: bool) -> None:
        stack.enter_context(commit.lock_output(final_path))
        self.final_path, self._stack, self._has_journal = final_path, stack, has_journal
        name = final_path.name
        self._journal_path = final_path.with_name(f".asc-jax-{files.hash_json(name)[:12]}.resume")
        infixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        self.path = next(
            path
            for path in (final_path.with_name(f"{name}{infix}.partial") for infix in infixes)
            if not path.is_symlink() and commit.is_replaceable(path, self._is_journal_prefix)
        )
        self._valid_entry_count = self._valid_journal_size = self._valid_table_size = 0
        self._pending_entries: list[JournalEntry] = []
        self._table_file: BinaryIO | None = None
        self._journal_file: BinaryIO | None = None

    @property
    def is_open(self) -> bool:
        return self._table_file is not None

    def resume_entries(
        self, header: JournalEntry, is_valid: Callable[[JournalEntry], bool]
    ) -> Iterator[JournalEntry]:
        """Retains and yields the entries after a matching header, up to the first invalid one."""
        for index, (entry, line_size) in enumerate(self._read_journal()):
            if not (is_valid(entry) if index else entry.input_hash == header.input_hash):
                break
            self._valid_entry_count += 1
            self._valid_journal_size += line_size
            self._valid_table_size += len(entry.rows.encode())
            if index:
                yield entry
        if not self._valid_entry_count:
            self.append_entry(header)

    def append_entry(self, entry: JournalEntry) -> None:
        self._pending_entries.append(entry)
        if self.is_open or (entry.rows and entry.events):
            self.flush_entries()

    def flush_entries(self) -> BinaryIO:
        table_file = self._table_file = self._table_file or self._open_files()
        while self._pending_entries:
            entry = self._pending_entries.pop(0)
            # The journal is written first, so the table is always a prefix of the journal's rows.
            if self._journal_file:
                line = json.dumps(entry, default=lambda array: array.tolist())
                self._journal_file.write(line.encode() + b"\n")
                self._journal_file.flush()
            table_file.write(entry.rows.encode())
            table_file.flush()
        return table_file

    def rename_to_final(self) -> None:
        table_file = self.flush_entries()
        os.fsync(table_file.fileno())
        table_file.close()
        self.path.replace(self.final_path)
        if self._journal_file:
            self._journal_file.close()
            self._journal_path.unlink()

    def _open_files(self) -> BinaryIO:
        """Opens the table and the journal, and restores both to exactly the valid entries."""
        self._stack.enter_context(files.attach_filename_to_errors(self.path))
        table_file = self._stack.enter_context(self.path.open("ab"))
        existing_size = table_file.truncate(min(table_file.tell(), self._valid_table_size))
        if self._has_journal:
            for entry, _ in itertools.islice(self._read_journal(), self._valid_entry_count):
                row_bytes = entry.rows.encode()
                table_file.write(row_bytes[existing_size:])
                existing_size = max(0, existing_size - len(row_bytes))
            self._journal_file = self._stack.enter_context(self._journal_path.open("ab"))
            self._journal_file.truncate(self._valid_journal_size)
        return table_file

    def _read_journal(self) -> Iterator[tuple[JournalEntry, int]]:
        """Yields each complete line's entry, with the line's size in bytes."""
        if not (self._has_journal and self._journal_path.is_file()):
            return
        with self._journal_path.open("rb") as file:
            for line in file:
                try:
                    entry = JournalEntry(*json.loads(line))
                except ValueError, TypeError:
                    return
                if line.endswith(b"\n"):
                    yield entry, len(line)

    def _is_journal_prefix(self, path: Path) -> bool:
        """Returns whether the content of `path` is a prefix of the journal's rows."""
        with path.open("rb") as file:
            for entry, _ in self._read_journal():
                row_bytes = entry.rows.encode()
                if not row_bytes.startswith(file.read(len(row_bytes))):
                    return False
            return not file.read(1)


def _format_clock_time(clock: RecordingClock, row: ClipPrediction) -> str:
    time = clock.get_clock_time(row.name, row.start_s or 0)
    return time.isoformat(timespec="milliseconds").replace(".000", "") if time else ""


def _format_ood_score(row: ClipPrediction) -> str:
    return "" if row.ood_score is None else f"{row.ood_score:.8g}"


def _hash_job(model: Model, flags: argparse.Namespace) -> str:
    """Hashes the model's content, the flags and the code that determine the rows."""
    systems = model.ensemble.systems
    code_hashes = [compute_code_digest(system.config, for_resume=True) for system in systems]
    code_hashes.append(source_hash.hash_source(_SOURCE_MODULES))
    # Code without a hash may have changed, so a random value prevents resuming.
    code_hashes = [code_hash or uuid.uuid4().hex for code_hash in code_hashes]
    options = {key: str(value) for key, value in vars(flags).items() if key not in _UNHASHED_FLAGS}
    model_hash = weights.hash_tree(model.ensemble.saved_model._asdict())
    runtime = jax.__version__, jax.default_backend()
    return files.hash_json([model_hash, options, code_hashes, *runtime])


def _get_clip_signature(clip: Clip) -> list[str | int]:
    try:
        return [clip.name, *files.get_stat_signature(clip.file_path.stat())]
    except OSError:
        return [clip.name]


def _is_readable(clip: Clip) -> bool:
    try:
        reading.verify_audio(clip.path)
    except UserError:
        return False
    return True


def _serialise_event(event: PredictionEvent) -> dict[str, Any]:
    return event._asdict() | {"error": event.error and str(event.error)}


def _deserialise_event(fields: dict[str, Any]) -> PredictionEvent:
    fields = fields | {"error": fields["error"] and UserError(fields["error"])}
    if "probabilities" not in fields:
        return TimelineEnd(**fields)
    return ClipPrediction(**fields)._replace(probabilities=np.array(fields["probabilities"]))
