"""Audacity label files: a start time, an end time and a label per line, separated by tabs.

The format has no header or comments, so a checksum of the text is appended to the last end time.
Any edit, or an export from Audacity, invalidates it.
"""

import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from asc_jax.storage import commit, files, upgrade
from asc_jax.storage.tables import escape_formula

_CHECKSUMMED_END_TIME = re.compile(r"(?<=\t)\d+\.\d{6}(0{12}\d+)(?=\t[^\t\n]*\Z)")


def is_unedited(path: Path) -> bool:
    """Returns whether `write_labels` wrote this text, ignoring line endings and a BOM."""
    text = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")
    if not (match := _CHECKSUMMED_END_TIME.search(text)):
        return upgrade.has_legacy_label_checksum(text)
    content = text[: match.start(1)] + text[match.end() :]
    return match[0] == _append_checksum(match[0].removesuffix(match[1]), content)


LABEL_FILE = commit.FileType("label file of asc-jax without edits", is_unedited, allows_stream=True)


def write_labels(
    path: str | os.PathLike[str], segments: Iterable[tuple[float, float, str]]
) -> None:
    """Writes segments as an Audacity label file.

    Args:
      path: A file, a pipe or a device. An existing file is replaced only if it is empty, or if this
        function wrote it and it has not been edited since.
      segments: `(start_s, end_s, label)` tuples, such as those of `Prediction.segments`.

    Raises:
      UserError: If `path` is not writable, or is a file that must not be replaced.
    """
    path = files.to_local_path(path)
    commit.require_replaceable_path(path, LABEL_FILE, "path")
    text = format_labels(segments)
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(text.encode())
    else:
        files.write_text(path.resolve(), text)


class IncrementalLabelFile:
    """A label file that is complete after every update, in time independent of its length."""

    def __init__(self, path: Path) -> None:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path, self._file = path, path.open("r+b")
        self._final_byte_count, self._final_crc = self._file.seek(0, os.SEEK_END), 0

    def close(self) -> None:
        self._file.close()

    def update_segments(
        self,
        final_segments: Iterable[tuple[float, float, str]],
        pending_segments: Iterable[tuple[float, float, str]],
    ) -> None:
        """Appends `final_segments`, and overwrites the previous call's `pending_segments`."""
        final_lines = ("\t".join(_format_row(*segment)) + "\n" for segment in final_segments)
        final_bytes = "".join(final_lines).encode()
        self._final_crc = zlib.crc32(final_bytes, self._final_crc)
        pending_bytes = format_labels(pending_segments, self._final_crc).encode()
        with files.attach_filename_to_errors(self._path):
            self._file.seek(self._final_byte_count)
            self._file.write(final_bytes + pending_bytes)
            self._file.truncate()  # also flushes
        self._final_byte_count += len(final_bytes)


def format_labels(segments: Iterable[tuple[float, float, str]], prefix_crc: int = 0) -> str:
    """Returns checksummed label lines. `prefix_crc` is the CRC-32 of any text before them."""
    if rows := [_format_row(*segment) for segment in segments]:
        rows[-1][1] = _append_checksum(rows[-1][1], "\n".join(map("\t".join, rows)), prefix_crc)
    return "".join("\t".join(row) + "\n" for row in rows)


def _append_checksum(time_text: str, content: str, prefix_crc: int = 0) -> str:
    """Appends digits below float64 precision to a time with six decimals, preserving its value."""
    checksum = zlib.crc32(content.encode(errors="replace"), prefix_crc) % 10**8
    return f"{time_text}{checksum:020d}"


def _format_row(start_s: float, end_s: float, label: str) -> list[str]:
    return [f"{start_s:.6f}", f"{end_s:.6f}", escape_formula(re.sub(r"[\t\r\n]+", " ", label))]
