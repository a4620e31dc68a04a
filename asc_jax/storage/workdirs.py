"""A run's directory during training: its locks, its identity and its live metrics."""

import contextlib
import importlib.util
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import filelock

from asc_jax.errors import UserError
from asc_jax.storage import commit, files, models, runs
from asc_jax.storage.commit import RESULTS_FILE, UNFINISHED_DIRECTORY
from asc_jax.storage.outcomes import EpochMetrics, Run

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

CONFIG_FILE = "config.json"

# Checked before training, so that a name conflict is not first detected by the final commit.
_RESERVED_NAMES = (
    *(RESULTS_FILE, runs.SCORES_FILE, CONFIG_FILE, models.MODEL_DIRECTORY, "predictions.tsv"),
    *("evaluation_predictions.tsv", runs.REVIEW_FILE, runs.EVALUATION_REVIEW_FILE, "submission"),
    *(runs.METRICS_FILE, "report.html", "figures", UNFINISHED_DIRECTORY),
)
_IDENTITY_FILE = "identity.json"
_LOCK_FILE = ".asc-jax.lock"
# Identifies a run's directory. The lock file cannot: filelock deletes it on Windows, and on a file
# system without `flock`.
_MARKER_FILE = ".asc-jax.run"
_TENSORBOARD_DIRECTORY = "tensorboard"
_EVENT_FILE_SUFFIX = ".asc-jax"


def is_finished(workdir: Path) -> bool:
    directory = commit.get_readable_directory(workdir)
    return all((directory / name).is_file() for name in (RESULTS_FILE, runs.SCORES_FILE))


def require_usable_workdir(workdir: Path, *, overwrite: bool) -> None:
    """Raises `UserError` if a run would replace a user's files, or a run without `overwrite`."""
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir is {workdir}, which is a file. Specify a directory.")
    if commit.get_readable_directory(workdir) != workdir:
        with lock_workdir(workdir):
            commit.finish_commit(workdir, commit.RUN_OUTPUTS)
    if is_finished(workdir):
        if not overwrite:
            raise UserError(
                f"{workdir} contains a finished run. Choose another --workdir, or pass --overwrite."
            )
    elif not _has_marker(workdir) or not (overwrite or (workdir / UNFINISHED_DIRECTORY).exists()):
        conflicts = [name for name in _RESERVED_NAMES if (workdir / name).exists()]
        if conflicts:
            raise UserError(
                f"{workdir} is not a run's directory, and a run would replace its "
                f"{', '.join(conflicts)}. Choose another --workdir."
            )


def require_same_config(workdir: Path, config: Mapping[str, Any]) -> None:
    """Raises `UserError` if `config` differs from the finished run's in a key that both have."""
    saved_config = files.read_json(commit.get_readable_directory(workdir) / CONFIG_FILE)
    old_values = files.flatten_keys(saved_config, "config.")
    new_values = files.flatten_keys(config, "config.")
    common_values = {key: value for key, value in new_values.items() if key in old_values}
    if changes := _list_changes(old_values | common_values, old_values):
        raise UserError(
            f"{workdir} contains a run that differs in {', '.join(changes)}. "
            "Choose another --workdir."
        )


def is_reusable(workdir: Path, identity: Mapping[str, Any], *, overwrite: bool) -> bool:
    """Returns whether `workdir` has a finished run of `identity`. Another needs `overwrite`."""
    if not is_finished(workdir):
        return False
    changes = _list_changes(identity, read_run_under_lock(workdir).metadata.get("identity", {}))
    if changes and not overwrite:
        raise UserError(
            f"{workdir} contains a finished run that differs in {', '.join(changes)}. "
            "Revert that change, choose another --workdir, or pass --overwrite."
        )
    return not _requires_restart(identity, changes, overwrite=overwrite)


def read_run_under_lock(workdir: Path) -> Run:
    """Reads a finished run, after any other job has finished installing its outputs."""
    with lock_workdir(workdir):
        return runs.read_run(workdir)


def choose_default_workdir(name: str, config: Mapping[str, Any]) -> Path:
    """Returns the first of `runs/NAME`, `runs/NAME-2`, ... that is absent or resumes `config`."""
    stem = "".join(character if character.isalnum() else "_" for character in name) or "run"
    workdir, suffix_number = Path("runs", stem), 1
    while workdir.exists() and not _is_resumable(workdir, config):
        suffix_number += 1
        workdir = Path("runs", f"{stem}-{suffix_number}")
    return workdir


@contextlib.contextmanager
def acquire_workdir(
    workdir: Path, identity: Mapping[str, Any], fold_numbers: Iterable[int], *, overwrite: bool
) -> Iterator[None]:
    """Locks `fold_numbers` of the run that `identity` describes, creating or resuming that run."""
    state_directory = workdir / UNFINISHED_DIRECTORY
    require_usable_workdir(workdir, overwrite=overwrite)
    with contextlib.ExitStack() as fold_locks:
        with lock_workdir(workdir):
            commit.finish_commit(workdir, commit.RUN_OUTPUTS)
            require_usable_workdir(workdir, overwrite=overwrite)
            (workdir / _MARKER_FILE).touch()
            saved_identity = _read_identity(workdir)
            changes = _list_changes(identity, saved_identity or {})
            if saved_identity is None or _requires_restart(identity, changes, overwrite=overwrite):
                _delete_unfinished_run(workdir)
                files.write_json(state_directory / _IDENTITY_FILE, identity)
            elif changes:
                raise UserError(
                    f"{workdir} contains an unfinished run that differs in {', '.join(changes)}. "
                    "Revert that change, choose another --workdir, or pass --overwrite."
                )
            for fold_number in fold_numbers:
                fold_locks.enter_context(_lock_fold(state_directory / f"fold-{fold_number}.lock"))
        yield


def lock_workdir(workdir: Path) -> filelock.BaseFileLock:
    """Returns the blocking lock that a job holds while it starts or finishes the run."""
    workdir.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(workdir / _LOCK_FILE)


def _lock_fold(lock_path: Path) -> contextlib.AbstractContextManager[object]:
    return commit.acquire_lock(lock_path, f"working in {lock_path.parent.parent}")


def _requires_restart(identity: Mapping[str, Any], changes: list[str], *, overwrite: bool) -> bool:
    # An identical run is resumed even with `overwrite`, so that any command can be repeated.
    # None in `identity` means unknown, and then `overwrite` restarts the run.
    return overwrite and (bool(changes) or None in identity.values())


def _has_marker(workdir: Path) -> bool:
    """Returns whether a run has started in `workdir`. Up to 0.3.0, it left only the lock file."""
    return any((workdir / name).exists() for name in (_MARKER_FILE, _LOCK_FILE))


def _read_identity(workdir: Path) -> dict[str, Any] | None:
    """Returns the identity of the unfinished run in `workdir`, or None if there is none."""
    try:
        return files.read_json(workdir / UNFINISHED_DIRECTORY / _IDENTITY_FILE)
    except files.READ_ERRORS:
        return None


def _is_resumable(workdir: Path, config: Mapping[str, Any]) -> bool:
    saved_identity = {} if is_finished(workdir) else _read_identity(workdir) or {}
    return "config" in saved_identity and not _list_changes(config, saved_identity["config"])


def _list_changes(new_mapping: Mapping[str, Any], old_mapping: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose values differ, with both values for config keys."""
    new_values, old_values = files.flatten_keys(new_mapping), files.flatten_keys(old_mapping)
    return [
        f"{key} (was {old_values.get(key)!r}, now {new_values.get(key)!r})"
        if key.startswith("config.")
        else key
        for key in sorted(old_values | new_values)
        if files.hash_json(old_values.get(key)) != files.hash_json(new_values.get(key))
    ]


def _delete_unfinished_run(workdir: Path) -> None:
    """Deletes work in progress but no finished run. Raises `UserError` if a fold is locked."""
    for lock_path in (workdir / UNFINISHED_DIRECTORY).glob("fold-*.lock"):
        with _lock_fold(lock_path):
            pass
    if not is_finished(workdir):
        commit.delete_outputs(workdir, commit.RUN_OUTPUTS)
    shutil.rmtree(workdir / UNFINISHED_DIRECTORY, ignore_errors=True)


class MetricWriter:
    """Appends one fold's epochs to `metrics.jsonl` and, with tensorboardX, to an event file."""

    def __init__(self, workdir: Path, fold_number: int) -> None:
        self._directory, self._fold_number = _get_metrics_directory(workdir), fold_number
        self._summary_writer: SummaryWriter | None = None
        self._is_open = False
        # A resumed run repeats the epochs since its last checkpoint.
        self._logged_keys = _read_row_keys(self._directory / runs.METRICS_FILE)

    def __call__(self, metrics: EpochMetrics) -> None:
        row = {"fold": self._fold_number, **metrics}
        if _get_row_key(row) in self._logged_keys:
            return
        if not self._is_open:
            self._open_files()
        files.append_text(self._directory / runs.METRICS_FILE, json.dumps(row) + "\n")
        if self._summary_writer is not None:
            for name, value in metrics.items():
                if isinstance(value, float):
                    tag = f"{name}/{metrics['phase']}/{metrics['member']}"
                    self._summary_writer.add_scalar(tag, value, metrics["epoch"])
            self._summary_writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._summary_writer is not None:
            self._summary_writer.close()

    def _open_files(self) -> None:
        self._is_open = True
        event_directory = self._directory / _TENSORBOARD_DIRECTORY / f"fold-{self._fold_number}"
        if importlib.util.find_spec("tensorboardX"):
            from tensorboardX import SummaryWriter

            # tensorboardX never parses an absolute path as a bucket URL.
            log_directory = str(event_directory.absolute())
            self._summary_writer = SummaryWriter(log_directory, filename_suffix=_EVENT_FILE_SUFFIX)
        event_paths = event_directory.glob(f"*{_EVENT_FILE_SUFFIX}")
        paths = [self._directory / runs.METRICS_FILE, *event_paths]
        commit.add_to_manifest(self._directory, commit.RUN_OUTPUTS, paths)


def copy_event_files(workdir: Path, staging_directory: Path) -> None:
    """Copies the current run's TensorBoard event files into its staged outputs."""
    directory = _get_metrics_directory(workdir)
    for path in directory.glob(f"{_TENSORBOARD_DIRECTORY}/fold-*/*{_EVENT_FILE_SUFFIX}"):
        destination = staging_directory / path.relative_to(directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)


def _get_metrics_directory(workdir: Path) -> Path:
    """Returns `workdir`, or `unfinished/` while `workdir` contains the run being overwritten."""
    return workdir / UNFINISHED_DIRECTORY if is_finished(workdir) else workdir


def _read_row_keys(path: Path) -> set[tuple[Any, ...]]:
    row_keys = set()
    with contextlib.suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A full disk may have truncated the row.
                row_keys.add(_get_row_key(json.loads(line)))
    return row_keys


def _get_row_key(row: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(row.get(field) for field in ("fold", "phase", "member", "epoch"))
