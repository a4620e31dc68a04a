"""The rule for replacing outputs, and the function that commits a directory's outputs together.

The rule is `is_replaceable`: a file is replaced or deleted only if it is empty, or is recognised as
an earlier output of the same type. A standalone file is recognised by its content, and a file in an
output directory by the directory's manifest. `upgrade` supplies both for earlier releases.
Any other file at an output's path fails a standalone write, and is backed up by a directory commit.
"""

import contextlib
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.storage import files, upgrade

UNFINISHED_DIRECTORY = "unfinished"
RESULTS_FILE = "results.json"
TIMELINE_PLOT_ID = "asc-jax-timeline"
"""The ID of the root group of a timeline plot, by which its SVG file is recognised."""

_STAGING_DIRECTORY, _COMMITTED_DIRECTORY = "staged", "whole"
_MAX_SIGNATURE_BYTES = 2**22
# Manifest lines are untrusted, and must not refer to files outside the directory.
_RELATIVE_NAME = re.compile(r"(\w[\w-]*/)*\w[\w.-]*")


class FileType(NamedTuple):
    """A type of output file, with the predicate that recognises one."""

    description: str
    is_output: Callable[[Path], bool]
    allows_stream: bool = False  # whether it can be written to a pipe or a device

    @classmethod
    def from_signature(
        cls, description: str, signature: bytes, allows_stream: bool = False
    ) -> Self:
        """Returns the type of the files whose start matches the regular expression `signature`."""

        def has_signature(path: Path) -> bool:
            with path.open("rb") as file:
                return bool(re.match(signature, file.read(_MAX_SIGNATURE_BYTES)))

        return cls(description, has_signature, allows_stream)


class DirectoryType(NamedTuple):
    """A set of outputs that are committed together. Several sets may share a directory."""

    manifest_file: str
    index_file: str  # deleted first and installed last, so it never coexists with older files
    state_directory: str  # contains the staged and the committed files until they are installed
    is_incremental: bool = False  # whether a commit retains the outputs that it does not rewrite


RUN_OUTPUTS = DirectoryType(".asc-jax.files", RESULTS_FILE, UNFINISHED_DIRECTORY)
# `state_directory` is inside the run's, so replacing the run discards an interrupted commit.
ROBUSTNESS_OUTPUTS = DirectoryType(
    RUN_OUTPUTS.manifest_file,
    "robustness.json",
    f"{UNFINISHED_DIRECTORY}/robustness",
    is_incremental=True,
)
COMPARISON_OUTPUTS = DirectoryType(
    ".asc-jax.comparison.files", "comparison.json", ".asc-jax.comparison"
)
CHOICE_OUTPUTS = DirectoryType(".asc-jax.choice.files", "choice.json", ".asc-jax.choice")


def is_replaceable(path: Path, is_output: Callable[[Path], bool]) -> bool:
    """Returns whether `path` is absent, an empty file, or a file that `is_output` recognises."""
    if path.is_file():
        return path.stat().st_size == 0 or is_output(path)
    return not path.exists()


def require_replaceable_path(path: Path | None, file_type: FileType, parameter: str) -> None:
    """Raises `UserError`, naming `parameter`, unless a `file_type` may be written to `path`."""
    if path is None or (is_stream(path) and file_type.allows_stream and not path.is_file()):
        return
    if path.is_dir():
        raise UserError(f"{parameter} is {path}, which is a directory. Specify a file.")
    if not is_replaceable(path, file_type.is_output):
        raise UserError(
            f"{parameter} is {path}, which exists and is not an earlier {file_type.description}. "
            "Specify another path, or delete the file first."
        )
    ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not (is_stream(path) or (ancestor.is_dir() and os.access(ancestor, os.W_OK))):
        raise UserError(
            f"{parameter} is {path}, but {ancestor} is not a writable directory. "
            "Specify another path."
        )


def is_stream(path: Path) -> bool:
    """Returns whether `path` is a pipe, a device or standard output, and cannot be renamed over."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return not (path.is_file() or path.is_dir()) or os.path.samestat(status, os.fstat(1))
    return False


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Locks `path` for writing. Raises `UserError` if another process holds the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".asc-jax-{files.hash_json(path.name)[:12]}.lock")
    with acquire_lock(lock_path, f"writing {path}"):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # On Windows, filelock deletes it after closing it.
                lock_path.unlink()


def acquire_lock(lock_path: Path, activity: str) -> contextlib.AbstractContextManager[object]:
    """Raises `UserError` without waiting if another process holds the lock for `activity`."""
    import filelock

    # A killed process releases its locks immediately. Without `flock` they are plain files, which
    # only a process on the same host can recognise as stale.
    try:
        return filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(
            f"another process is {activity}. Wait for it, or specify another path. "
            f"If it has exited, delete {lock_path}."
        ) from None


@contextlib.contextmanager
def commit_directory(directory: Path, directory_type: DirectoryType) -> Iterator[Path]:
    """Yields an empty staging directory, whose files replace the outputs in `directory`."""
    # Nothing changes unless the block succeeds. One rename then commits the files. If the process
    # is terminated, the next `finish_commit` installs them. Until then, `get_readable_directory`
    # returns a run's committed directory.
    state_directory = directory / directory_type.state_directory
    staging_directory = state_directory / _STAGING_DIRECTORY
    with lock_output(directory / directory_type.index_file):
        finish_commit(directory, directory_type)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
            is_incremental = directory_type.is_incremental
            retained_names = _read_manifest(directory, directory_type) if is_incremental else []
            manifest = _format_manifest([*retained_names, *_list_files(staging_directory)])
            files.write_text(staging_directory / directory_type.manifest_file, manifest)
            staging_directory.rename(state_directory / _COMMITTED_DIRECTORY)
            finish_commit(directory, directory_type)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            _remove_empty_parents(directory, [staging_directory.relative_to(directory)])


def finish_commit(directory: Path, directory_type: DirectoryType) -> None:
    """Installs the committed files, if there are any, and deletes the state directory."""
    state_directory = directory / directory_type.state_directory
    committed_directory = state_directory / _COMMITTED_DIRECTORY
    staging_directory = state_directory / _STAGING_DIRECTORY
    manifest_file = directory_type.manifest_file
    if not committed_directory.is_dir():
        return
    # Every write precedes the first deletion, so a full disk leaves the old outputs intact.
    shutil.rmtree(staging_directory, ignore_errors=True)
    for name in (committed_names := _list_files(committed_directory)):
        _link_or_copy_file(committed_directory / name, staging_directory / name)
    new_names = [name for name in committed_names if name != manifest_file]
    if not (staging_directory / manifest_file).exists():  # Version 0.3.0 committed these files.
        files.write_text(staging_directory / manifest_file, _format_manifest(new_names))
    add_to_manifest(directory, directory_type, [])
    retained_names = set(_read_manifest(staging_directory, directory_type)) - set(new_names)
    delete_outputs(directory, directory_type, retained_names)
    # The new manifest is installed later, or a repeated call would delete the conflicting files.
    _back_up_conflicts(directory, staging_directory, new_names)
    new_names.sort(key=lambda name: name == directory_type.index_file)
    for name in [manifest_file, *new_names]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging_directory / name, directory / name)
    shutil.rmtree(staging_directory)
    committed_directory.rename(staging_directory)  # A partly deleted commit must not be visible.
    shutil.rmtree(state_directory, ignore_errors=True)


def get_readable_directory(workdir: Path) -> Path:
    """Returns the directory with a run's complete outputs: `workdir`, except during a commit."""
    committed_directory = workdir / RUN_OUTPUTS.state_directory / _COMMITTED_DIRECTORY
    return committed_directory if committed_directory.is_dir() else workdir


def get_run_directory(directory: Path) -> Path:
    """Returns the absolute path of the run to which a staged, committed or final copy belongs."""
    is_uninstalled = directory.name in (_STAGING_DIRECTORY, _COMMITTED_DIRECTORY)
    if is_uninstalled and directory.parent.name == RUN_OUTPUTS.state_directory:
        return directory.parents[1].resolve()
    return directory.resolve()


def add_to_manifest(directory: Path, directory_type: DirectoryType, paths: Iterable[Path]) -> None:
    """Records `paths` as outputs, and creates the manifest if an earlier release wrote none."""
    manifest_path = directory / directory_type.manifest_file
    names = [] if manifest_path.exists() else _read_manifest(directory, directory_type)
    names += [path.relative_to(directory).as_posix() for path in paths]
    files.append_text(manifest_path, _format_manifest(names))


def delete_outputs(
    directory: Path, directory_type: DirectoryType, retained_names: Collection[str] = ()
) -> None:
    """Deletes the manifest's files except `retained_names`, and the directories left empty."""
    names = set(_read_manifest(directory, directory_type)).difference(retained_names)
    for parent in _list_parents(names):
        if (directory / parent).is_symlink():  # Its target may belong to another run.
            (directory / parent).unlink()
    for name in sorted(names, key=lambda name: name != directory_type.index_file):
        (directory / name).unlink(missing_ok=True)
    _remove_empty_parents(directory, names)


def _back_up_conflicts(directory: Path, staging_directory: Path, names: Iterable[str]) -> None:
    """Renames the files at `names` that differ from the staged ones to `NAME.N.bak`."""

    def is_identical(path: Path) -> bool:
        return filecmp.cmp(path, staging_directory / path.relative_to(directory), shallow=False)

    for path in (directory / name for name in names):
        if not is_replaceable(path, is_identical):
            backup_paths = (Path(f"{path}.{number}.bak") for number in itertools.count(1))
            backup_path = path.rename(next(itertools.filterfalse(os.path.lexists, backup_paths)))
            logger.warning("%s is not a recorded output, and is now %s.", path, backup_path.name)


def _read_manifest(directory: Path, directory_type: DirectoryType) -> list[str]:
    path = directory / directory_type.manifest_file
    if not path.exists():
        return upgrade.infer_manifest(directory, directory_type.manifest_file)
    return list(filter(_RELATIVE_NAME.fullmatch, path.read_text(encoding="utf-8").splitlines()))


def _format_manifest(names: Iterable[str]) -> str:
    return "".join(f"{name}\n" for name in dict.fromkeys(names))


def _list_files(directory: Path) -> list[str]:
    paths = filter(Path.is_file, directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _list_parents(names: Iterable[str | Path]) -> list[Path]:
    """Returns the ancestors of the relative paths `names`, children before parents."""
    return sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True)


def _remove_empty_parents(directory: Path, names: Iterable[str | Path]) -> None:
    for parent in _list_parents(names):
        with contextlib.suppress(OSError):
            (directory / parent).rmdir()


def _link_or_copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # The file system has no hard links.
        with files.write_atomically(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
