"""The commands that train, evaluate, fuse and compare runs."""

import argparse
from pathlib import Path

from asc_jax import devices, experiment, settings
from asc_jax.analysis.relabelling import relabel_runs
from asc_jax.cli import runtime
from asc_jax.cli.data_commands import parse_data_options
from asc_jax.errors import UserError
from asc_jax.experiment.evaluate import evaluate_model
from asc_jax.experiment.fuse import fuse_runs
from asc_jax.experiment.reproduce import reproduce_paper
from asc_jax.experiment.sweep import plan_sweep, run_sweep
from asc_jax.inference.model import load_model
from asc_jax.progress import logger
from asc_jax.report.comparison import write_choice, write_comparison
from asc_jax.report.tables import (
    align_columns,
    format_robustness_summary,
    format_run_summary,
    format_sweep_summary,
)
from asc_jax.storage.models import is_model_in_workdir
from asc_jax.storage.runs import read_run
from asc_jax.storage.workdirs import choose_default_workdir, is_finished
from asc_jax.systems.registry import reject_unused_keys


def handle_train(flags: argparse.Namespace) -> None:
    config = settings.apply_overrides(settings.load_config(flags.config), flags.overrides)
    reject_unused_keys(config, flags.overrides)
    if flags.job is not None and flags.workdir is None:
        raise UserError("--job requires a --workdir that all jobs of the array share.")
    runtime.configure_jax(flags, require_writable_cache=True)
    workdir = flags.workdir or choose_default_workdir(config.name, config.to_dict())
    logger.info("Run: %s, in %s.", config.name, workdir)
    results = experiment.run(config, workdir, overwrite=flags.overwrite, job=flags.job)
    if results is not None:
        _print_summary(format_run_summary(results), workdir)
    elif devices.is_primary_host():
        print(f"Job {flags.job} is done. The last job to finish writes the results.")


def handle_sweep(flags: argparse.Namespace) -> None:
    config, grid = settings.load_config(flags.config), {}
    for key, texts in flags.grid or ():
        if key in grid:
            raise UserError(f"--grid sets {key} twice. List all of its values in one --grid.")
        grid[key] = texts
    if flags.dry_run:
        rows = [["job", "run", "status"]]
        for number, run in enumerate(plan_sweep(config, grid, flags.seeds, flags.overrides), 1):
            status = "finished" if is_finished(flags.workdir / run.directory_name) else "pending"
            rows.append([str(number), run.directory_name, status])
        print(align_columns(rows, 3))
        return
    runtime.configure_jax(flags, require_writable_cache=True)
    comparison = run_sweep(
        config,
        grid,
        flags.workdir,
        seed_count=flags.seeds,
        overrides=flags.overrides,
        by=flags.by,
        job=flags.job,
        overwrite=flags.overwrite,
    )
    if comparison is None:
        print(f"Job {flags.job} is done. The last job to finish writes the comparison.")
    else:
        print(f"\n{format_sweep_summary(comparison)}")
        print(f"\nReport: {flags.workdir / 'comparison.html'}")


def handle_evaluate(flags: argparse.Namespace) -> None:
    options = parse_data_options(flags.overrides)
    runtime.configure_jax(flags)
    model = load_model(flags.model, fold=flags.fold)
    workdir = flags.workdir or choose_default_workdir("evaluation", {})
    if is_model_in_workdir(flags.model, workdir):
        raise UserError(f"{workdir} contains the model itself. Choose another --workdir.")
    results = evaluate_model(
        model,
        flags.data,
        workdir,
        options,
        overwrite=flags.overwrite,
        training_directory=flags.model,
    )
    _print_summary(format_run_summary(results), workdir)


def handle_fuse(flags: argparse.Namespace) -> None:
    workdir = flags.workdir or choose_default_workdir("fused", {})
    results = fuse_runs(flags.runs, workdir, weights=flags.weights, overwrite=flags.overwrite)
    _print_summary(format_run_summary(results), workdir)


def handle_robustness(flags: argparse.Namespace) -> None:
    runtime.configure_jax(flags)
    kinds = [kind.strip().lower() for kind in flags.conditions.split(",")]
    robustness = experiment.measure_robustness(
        flags.run, flags.data, responses=flags.responses, kinds=kinds
    )
    _print_summary(format_robustness_summary(robustness), flags.run)


def handle_compare(flags: argparse.Namespace) -> None:
    if flags.by and not flags.choose:
        raise UserError("--by has no effect without --choose. Add --choose, or remove --by.")
    if flags.labels is None and flags.overrides:
        raise UserError("compare takes no --config.KEY flags without --labels. Remove them.")
    if flags.labels is not None and flags.choose:
        raise UserError("--labels rescores only the test sets. Remove it, or remove --choose.")
    runs = {str(path): read_run(path) for path in flags.runs}
    if flags.labels is not None:
        runs = relabel_runs(runs, flags.labels, parse_data_options(flags.overrides))
    stem = "choice" if flags.choose else "comparison"
    workdir = flags.workdir or choose_default_workdir(stem, {})
    if flags.choose:
        print(write_choice(workdir, runs, by=flags.by or "accuracy"))
    else:
        print(write_comparison(workdir, runs))
    print(f"\nReport: {workdir / stem}.html")


def handle_reproduce(flags: argparse.Namespace) -> None:
    runtime.configure_jax(flags, require_writable_cache=True)
    workdir = flags.workdir or Path("runs", flags.paper)
    print(reproduce_paper(flags.paper, flags.data, workdir, flags.overrides))
    print(f"\nReport: {workdir / 'comparison.html'}")


def handle_selftest(flags: argparse.Namespace) -> int:
    """Returns 1 if a config's outputs on the accelerator and on the CPU differ."""
    from asc_jax.experiment import selftest

    runtime.configure_jax(flags)
    result = selftest.run_selftest(flags.configs)
    rows = [["config", "result", "device, s", "CPU, s", "features", "probabilities"]]
    rows += [
        [
            comparison.config_name,
            "pass" if comparison.has_passed else "FAIL",
            f"{comparison.device_seconds:.1f}",
            f"{comparison.cpu_seconds:.1f}",
            f"{comparison.feature_difference:.1e}",
            f"{comparison.probability_difference:.1e}",
        ]
        for comparison in result.comparisons
    ]
    tolerances = selftest.FEATURE_TOLERANCE, selftest.PROBABILITY_TOLERANCE
    rows.append(["tolerance", "", "", "", *(f"{tolerance:.1e}" for tolerance in tolerances)])
    print(align_columns(list(result.versions.items()), 2), align_columns(rows, 2), sep="\n\n")
    for comparison in result.comparisons:
        if comparison.error:
            print(f"\n{comparison.config_name}: {comparison.error}")
    return 0 if result.has_passed else 1


def _print_summary(summary: str, workdir: Path) -> None:
    print(f"\n{summary}\n\nReport: {workdir / 'report.html'}")
