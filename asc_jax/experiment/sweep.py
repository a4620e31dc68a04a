"""Hyperparameter sweeps: one run per grid point and seed, and one table over all of them."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from ml_collections import ConfigDict

from asc_jax import devices, settings
from asc_jax.analysis.choice import CRITERIA
from asc_jax.analysis.records import Comparison
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError, format_user_code_location, require_choice, require_range
from asc_jax.experiment import protocol, train
from asc_jax.progress import logger
from asc_jax.report.comparison import write_sweep_comparison
from asc_jax.storage import files, workdirs
from asc_jax.systems.registry import find_unused_keys, reject_unused_keys

MAX_GRID_POINT_COUNT = 200  # The comparison has a paired difference for every two points.
MAX_RUN_COUNT = 1000

_MAX_DIRECTORY_NAME_LENGTH = 100
_LOCK_FILE = ".asc-jax.sweep.lock"

type Grid = Mapping[str, Iterable[object]]


class SweepRun(NamedTuple):
    """One grid point with one seed."""

    directory_name: str
    config: ConfigDict
    grid_values: dict[str, Any]  # by dotted key, without the seed and the keys that have no effect


def run_sweep(
    config: ConfigDict,
    grid: Grid,
    workdir: Path | str,
    *,
    seed_count: int = 1,
    overrides: settings.Overrides | None = None,
    by: str = "accuracy",
    job: int | None = None,
    overwrite: bool = False,
) -> Comparison | None:
    """Trains every combination of `grid` with several seeds, and writes their comparison.

    Repeating the call resumes it. Finished runs are reused, also after `grid` gains values or
    `seed_count` grows.

    Args:
      config: The base config, which is not modified.
      grid: The values of each dotted key, such as `{"balancing.alpha": [0, 100, 1000]}`.
      workdir: The output directory. It gets one subdirectory per run, and `comparison.*`.
      seed_count: The number of seeds per grid point, counting up from `config.seed`.
      overrides: The values of `--config.KEY` flags, which apply to every run.
      by: The validation metric that selects the best row, "accuracy" or "log_loss".
      job: In a job array, the number of the only run to train, from 1. Seeds vary fastest.
      overwrite: Whether to replace runs whose config, data or code has changed.

    Returns:
      The contents of `comparison.json`: one of its `systems` per grid point, and in `choice` the
      selection on the validation sets. None in all jobs but the last.

    Raises:
      UserError: If an argument is invalid or a finished run is out of date, before any training.
        If a run fails, after the remaining runs.
    """
    workdir = files.to_local_path(workdir)
    require_choice("--by", by, CRITERIA)
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir is {workdir}, which is a file. Specify a directory.")
    sweep_runs = plan_sweep(config, grid, seed_count, overrides or {})
    require_range("--job", job, 1, len(sweep_runs))
    load_cached_corpus = functools.cache(load_corpus)

    def is_up_to_date(sweep_run: SweepRun) -> bool:
        identity = train.compute_run_identity(sweep_run.config, load_cached_corpus)
        options = protocol.get_data_options(sweep_run.config)
        if not load_cached_corpus(sweep_run.config.data.source, options).folds:
            raise UserError(
                "config.data.source has too few groups for cross-validation, so accuracy is not "
                "measured, and a sweep has nothing to compare. Label more recordings."
            )
        directory = workdir / sweep_run.directory_name
        return workdirs.is_reusable(directory, identity, overwrite=overwrite)

    # Computing an identity validates the config and the data, so errors precede all training.
    pending_runs = {
        number: sweep_run
        for number, sweep_run in enumerate(sweep_runs, 1)
        if job in (None, number) and not is_up_to_date(sweep_run)
    }
    _train_runs(pending_runs, len(sweep_runs), workdir, overwrite=overwrite)
    if not devices.is_primary_host():
        return None
    with filelock.FileLock(workdir / _LOCK_FILE):  # Several jobs may finish last.
        directories = [workdir / sweep_run.directory_name for sweep_run in sweep_runs]
        if job and not (
            all(map(workdirs.is_finished, directories)) and all(map(is_up_to_date, sweep_runs))
        ):
            return None
        runs = {str(path): workdirs.read_run_under_lock(path) for path in directories}
        grid_points = [sweep_run.grid_values for sweep_run in sweep_runs]
        return write_sweep_comparison(
            workdir, runs, dict(zip(runs, grid_points, strict=True)), by=by
        )


def plan_sweep(
    config: ConfigDict, grid: Grid, seed_count: int, overrides: settings.Overrides
) -> list[SweepRun]:
    """Returns the runs of a sweep in the order of their job numbers. Reads no data."""
    require_range("--seeds", seed_count, 1)
    axes = {key: _list_axis_texts(key, values, overrides) for key, values in grid.items()}
    seeds = axes.pop("seed", [])
    if seeds and seed_count > 1:
        raise UserError(f"--grid lists the seeds, and --seeds is {seed_count}. Remove one of them.")
    point_count = math.prod(map(len, axes.values()))
    run_count = point_count * (len(seeds) or seed_count)
    if point_count > MAX_GRID_POINT_COUNT or run_count > MAX_RUN_COUNT:
        raise UserError(
            f"the sweep has {point_count:,} grid points and {run_count:,} runs, and the limits are "
            f"{MAX_GRID_POINT_COUNT:,} and {MAX_RUN_COUNT:,}. Reduce --grid or --seeds."
        )
    sweep_runs = {}  # Runs with equal values share a directory name, so they are trained once.
    for point_config, values in _build_grid_points(config, axes, overrides):
        for seed in seeds or range(point_config.seed, point_config.seed + seed_count):
            run_config = settings.apply_overrides(copy.deepcopy(point_config), {"seed": str(seed)})
            name = _format_directory_name(values | {"seed": run_config.seed})
            sweep_runs[name] = SweepRun(name, run_config, values)
    return list(sweep_runs.values())


def _list_axis_texts(
    key: str, values: Iterable[object], overrides: settings.Overrides
) -> list[str]:
    """Validates one key of the grid, and returns its values as they would be typed in a flag."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    if not is_list or not (texts := [str(value) for value in values]):
        raise UserError(f"grid[{key!r}] is {values!r}; pass a list of one or more values.")
    if key in overrides:
        raise UserError(f"both --grid and --config.{key} set {key}. Remove one of them.")
    if key.startswith("data.") and key != "data.tuning_share" and len(texts) > 1:
        raise UserError(
            f"--grid varies {key}, but the rows of a comparison must have the same clips and "
            f"folds. Run one sweep for each value of --config.{key}."
        )
    return texts


def _build_grid_points(
    config: ConfigDict, axes: Mapping[str, Sequence[str]], overrides: settings.Overrides
) -> list[tuple[ConfigDict, dict[str, Any]]]:
    """Returns each combination's config and grid values, without the keys that it does not use."""
    points, unused_keys = [], {*overrides, *axes}
    for combination in itertools.product(*axes.values()):
        texts = {**overrides, **dict(zip(axes, combination, strict=True))}
        full_config = settings.apply_overrides(copy.deepcopy(config), texts)
        ignored_keys = find_unused_keys(full_config, texts)
        unused_keys.intersection_update(ignored_keys)
        used_texts = {key: text for key, text in texts.items() if key not in ignored_keys}
        point_config = settings.apply_overrides(copy.deepcopy(config), used_texts)
        points.append((point_config, {key: point_config[key] for key in axes if key in used_texts}))
    reject_unused_keys(full_config, sorted(unused_keys))
    return points


def _format_directory_name(values: Mapping[str, Any]) -> str:
    """Returns a name such as `balancing.alpha=100,seed=0`, with a hash if it had to be altered."""

    def format_value(value: object) -> str:
        if isinstance(value, tuple):
            return "+".join(map(format_value, value))
        return str(value).removesuffix(".0" if isinstance(value, float) else "")

    # Sorting makes the name independent of the order of the --grid flags.
    keys = sorted(values, key=lambda key: (key == "seed", key))
    name = ",".join(f"{key}={format_value(values[key])}" for key in keys)
    safe_name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_MAX_DIRECTORY_NAME_LENGTH]
    return name if safe_name == name else f"{safe_name}-{files.hash_json(name)[:8]}"


def _train_runs(
    runs_by_job: Mapping[int, SweepRun], run_count: int, workdir: Path, *, overwrite: bool
) -> None:
    """Trains all runs, even after one fails, for example by diverging."""
    errors = {}
    for number, (directory_name, config, _) in runs_by_job.items():
        logger.info("Run %d of %d, in %s.", number, run_count, workdir / directory_name)
        try:
            train.run(config, workdir / directory_name, overwrite=overwrite)
        except UserError as error:
            errors[directory_name] = f"{format_user_code_location(error)}{error}"
            logger.warning("Run %d failed: %s", number, errors[directory_name])
    if errors:
        lines = "".join(f"\n  {name}: {message}" for name, message in errors.items())
        raise UserError(
            f"{len(errors)} of {run_count} runs failed, so the comparison was not written:{lines}\n"
            "Correct the cause or remove those values from --grid, and repeat the command."
        )
