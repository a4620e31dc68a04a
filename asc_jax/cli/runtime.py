"""Configures the JAX runtime for a command. Importing the library changes no JAX setting."""

import argparse
import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from asc_jax import devices
from asc_jax.backbones.batching import Batches
from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.traces import TraceCache

# The JAX platform and the remedy for each --require_device. JAX gives no failure reason for "gpu".
_PLATFORMS = {
    "cpu": ("cpu", "Set JAX_PLATFORMS=cpu."),
    "gpu": ("cuda", "Install the 'cuda' extra, or 'cuda12' for an older GPU or driver."),
    "tpu": ("tpu", "Install the 'tpu' extra."),
}
_CORRUPT_ENTRY_WARNING = re.compile(
    r"Error reading persistent compilation cache entry for '([\w.-]+)'"
)
_ALL_VISIBLE_GPUS: list[int] = []  # As `local_device_ids`, makes JAX neither select nor hide any.


def configure_jax(flags: argparse.Namespace, *, require_writable_cache: bool = False) -> None:
    """Joins any other hosts, enables the compilation cache, and checks `--require_device`."""
    enable_deterministic_ops()
    address, process_count, process_index = (
        getattr(flags, name, None) for name in ("coordinator", "processes", "process_id")
    )
    if getattr(flags, "distributed", False) or {address, process_count, process_index} != {None}:
        if flags.workdir is None:
            raise UserError("multi-host training requires a --workdir on a shared file system.")
        initialize_distributed(address, process_count, process_index)
        if not devices.is_primary_host():
            logger.setLevel(logging.ERROR)
    cache_directory = files.get_cache_directory()
    ancestor = next(filter(Path.exists, (cache_directory, *cache_directory.parents)))
    if os.access(ancestor, os.W_OK):
        _enable_compilation_cache(cache_directory / "compiled")
    elif require_writable_cache:
        raise UserError(
            f"the cache directory {cache_directory} is not writable. "
            "Set ASC_JAX_CACHE to a writable directory."
        )
    with _record_jax_warnings() as jax_warnings:
        try:
            logger.info("Devices: %s.", devices.describe_devices())
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"JAX cannot start the devices in JAX_PLATFORMS. {error}") from error
    required_backend = getattr(flags, "require_device", None)
    if required_backend and required_backend != jax.default_backend():
        raise UserError(_explain_missing_backend(required_backend, jax_warnings))


def enable_trace_cache() -> None:
    """Stores traced programs too, if `configure_jax` has enabled its cache of compiled code."""
    directory = files.get_cache_directory() / "compiled"
    if jax.config.values["jax_compilation_cache_dir"] == str(directory):
        Batches.trace_cache = TraceCache(directory) if jax.default_backend() == "cpu" else None


def enable_deterministic_ops() -> None:
    """Makes GPU reductions deterministic, unless `XLA_FLAGS` already sets that flag."""
    flag, user_flags = "--xla_gpu_deterministic_ops", os.environ.get("XLA_FLAGS", "")
    # XLA treats a value that does not start with "-" as the name of a file of flags.
    if user_flags.strip() and not user_flags.lstrip().startswith("-"):
        try:
            user_flags = os.fsdecode(Path(user_flags).read_bytes())
        except OSError as error:
            raise UserError(
                f"XLA_FLAGS is {user_flags!r}, which is neither flags that start with '--' nor a "
                f"readable file of them: {error.strerror}."
            ) from error
    if flag not in user_flags:
        os.environ["XLA_FLAGS"] = f"{flag}=true {user_flags}"


def initialize_distributed(
    address: str | None, process_count: int | None, process_index: int | None
) -> None:
    """Joins a multi-host run. Arguments that are None are read from Slurm, Open MPI or the TPU."""
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise UserError(f"--coordinator is '{address}'. Specify it as HOST:PORT.")
    # The preemption service handles SIGTERM, so a cancelled job would keep running.
    jax.config.update("jax_enable_preemption_service", False)
    gpu_indices = _select_slurm_gpus(os.environ)
    try:
        # Hosts finish together, so a long wait at shutdown means that only this one has failed.
        jax.distributed.initialize(
            address, process_count, process_index, gpu_indices, shutdown_timeout_seconds=20
        )
    except ValueError as error:
        raise UserError(
            f"cannot join the other hosts: {error} "
            "Pass --coordinator, --processes and --process_id."
        ) from error


def _select_slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this Slurm task's indices among its visible GPUs, or None for JAX's default."""
    # JAX's default is the GPU with index SLURM_LOCALID. That leaves any others idle, and does not
    # exist where Slurm makes only the task's GPUs visible.
    # Under mpirun, Slurm's variables describe the launcher and not this process.
    is_overridden = {"JAX_LOCAL_DEVICE_IDS", "OMPI_COMM_WORLD_LOCAL_RANK"} & set(environment)
    if is_overridden or "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    task_counts = _parse_task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    task_count = task_counts[int(environment["SLURM_NODEID"])]
    if task_count == 1:
        return _ALL_VISIBLE_GPUS
    if not (visible_devices := environment.get("CUDA_VISIBLE_DEVICES")):
        return None
    visible_count = len(visible_devices.split(","))
    requested_count = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # "h100:2"
    node_gpu_count = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if requested_count == str(visible_count) or visible_count < max(task_count, node_gpu_count):
        return _ALL_VISIBLE_GPUS
    gpus_per_task = visible_count // task_count
    first_index = gpus_per_task * int(environment["SLURM_LOCALID"])
    return list(range(first_index, first_index + gpus_per_task))


def _parse_task_counts(text: str) -> list[int]:
    """Expands Slurm's run-length encoding of tasks per node: "2(x3),1" is [2, 2, 2, 1]."""
    pairs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [
        int(task_count) for task_count, node_count in pairs for _ in range(int(node_count or 1))
    ]


@contextlib.contextmanager
def _record_jax_warnings() -> Iterator[list[str]]:
    """Yields a list that collects JAX's warnings, its only report of a failed plug-in."""
    messages: list[str] = []

    def record_message(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append(str(record.exc_info[1]) if record.exc_info else record.getMessage())
        return True

    jax_logger = logging.getLogger("jax._src.xla_bridge")
    jax_logger.addFilter(record_message)
    try:
        yield messages
    finally:
        jax_logger.removeFilter(record_message)


def _explain_missing_backend(backend: str, jax_warnings: Sequence[str]) -> str:
    platform, remedy = _PLATFORMS[backend]
    reasons = list(jax_warnings)
    try:
        jax.devices(platform)
    except RuntimeError as error:
        reasons.append(str(error))
    summary = f"--require_device is {backend}, but JAX uses the {jax.default_backend()}. {remedy}"
    return "\n".join([summary, *(f"JAX reports: {reason}" for reason in reasons)])


def _enable_compilation_cache(directory: Path) -> None:
    """Caches compiled code in `directory`, unless the user has configured another."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show_warning = warnings.showwarning

    # JAX warns about a truncated entry and recompiles, but never overwrites that entry.
    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (match := _CORRUPT_ENTRY_WARNING.match(str(message))):
            return show_warning(message, *args, **kwargs)
        for path in directory.glob(f"{match[1]}-*"):
            path.unlink(missing_ok=True)

    warnings.filterwarnings("always", _CORRUPT_ENTRY_WARNING.pattern)
    warnings.showwarning = handle_warning
