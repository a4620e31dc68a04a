"""The training run of any system: plans the folds, fits and scores each, and saves the outputs."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from asc_jax import __version__, devices, schema
from asc_jax.analysis.records import Results
from asc_jax.data.corpus import Corpus
from asc_jax.data.leakage import collect_signatures
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError
from asc_jax.experiment import outputs, protocol
from asc_jax.experiment.distillation import Teacher, load_teacher
from asc_jax.experiment.source_runs import InitialRun, fit_from_sources, load_initial_run
from asc_jax.inference import ensemble
from asc_jax.inference.input_checks import generate_bandwidth_warnings
from asc_jax.progress import logger
from asc_jax.storage import files, models, runs, workdirs
from asc_jax.storage.commit import UNFINISHED_DIRECTORY
from asc_jax.storage.outcomes import NO_TEST_SET_NOTICE, OPTIMISTIC_NOTICE, Run, RunMetadata
from asc_jax.storage.store import Store
from asc_jax.storage.weights import hash_tree
from asc_jax.systems import extraction, fitting
from asc_jax.systems.contract import System
from asc_jax.systems.registry import build_system

_OUTCOME_FILE, _MODEL_FILE = "outcome.npz", "model.npz"


class _RunPlan(NamedTuple):
    """The validated inputs of a run, before any feature extraction."""

    system: System
    corpus: Corpus
    evaluation: Corpus | None
    splits: list[protocol.Split]
    teacher: Teacher | None
    initial_run: InitialRun | None
    plugin_hashes: dict[tuple[str, str], str]  # by kind and name
    warnings: list[str]


def run(
    config: ConfigDict, workdir: Path | str, *, overwrite: bool = False, job: int | None = None
) -> Results | None:
    """Trains, scores and saves a system. An interrupted run in `workdir` is resumed.

    Args:
      config: The config, such as `asc_jax.configs.sys4.get_config()` with `data.source` set.
      workdir: The output directory.
      overwrite: Whether to replace a finished or different run in `workdir`.
      job: In a job array, the number of the only fold to train. The last job writes the results.

    Returns:
      The contents of `results.json`. None in all jobs but the last, and on all hosts but the first.
    """
    start_time, workdir = time.monotonic(), files.to_local_path(workdir)
    with devices.synchronise_hosts():
        workdirs.require_usable_workdir(workdir, overwrite=overwrite)
        for key, role in (("teacher", Teacher.role), ("init_from", InitialRun.role)):
            path = config.get(key)
            if path and models.is_model_in_workdir(files.to_local_path(path), workdir):
                raise UserError(f"{workdir} contains the {role}. Choose another --workdir.")
        plan = _plan_run(config)
        _log_plan(config, plan)
        identity = _compute_identity(config, plan)
    splits = {split.fold_number: split for split in plan.splits}
    if job is not None and job not in splits:
        raise UserError(f"--job is {job}, but this run's jobs are {list(splits)}.")
    fold_numbers = list(splits) if job is None else [job]

    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(extraction.open_shared_cache(config))
        context = protocol.RunContext(plan.system, plan.corpus.classes, cache)
        with devices.synchronise_hosts():
            if devices.is_primary_host():
                stack.enter_context(
                    workdirs.acquire_workdir(workdir, identity, fold_numbers, overwrite=overwrite)
                )
        pending_splits = [
            splits[number]
            for number in fold_numbers
            if not devices.is_true_on_all_hosts(_is_fold_finished(workdir, number))
        ]
        evaluation_clips = plan.evaluation.clips if plan.evaluation else ()
        protocol.fill_feature_cache(context, pending_splits, evaluation_clips)
        setup_s = time.monotonic() - start_time
        for split in pending_splits:
            _run_fold(context, plan, split, workdir)
        with devices.synchronise_hosts():
            if devices.is_primary_host():
                with workdirs.lock_workdir(workdir):
                    if all(_is_fold_finished(workdir, number) for number in splits):
                        return _finish_run(config, plan, identity, workdir, setup_s)
    return None


def build_validated_system(config: ConfigDict) -> System:
    """Validates the keys that all configs share, and builds the system to train."""
    schema.check_section(schema.BaseConfig, config)
    try:
        json.dumps(config.to_dict(), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"config must be JSON with finite numbers: {error}.") from error
    system = build_system(config)
    needs_conditioning = (
        config.get("keep_level") is False and system.max_segment_s and not system.normalises_level
    )
    if needs_conditioning and not protocol.is_conditioned(system):
        raise UserError(
            "config.keep_level=False requires input conditioning, which is off. "
            "Set config.condition_input=True."
        )
    return system


def compute_run_identity(config: ConfigDict, load_data: Callable[..., Corpus]) -> dict[str, Any]:
    """Validates a run without training it, and returns its identity. See `_compute_identity`."""
    return _compute_identity(config, _plan_run(config, load_data))


def _plan_run(config: ConfigDict, load_data: Callable[..., Corpus] = load_corpus) -> _RunPlan:
    """Validates the config and then the data. `load_data` is `load_corpus`, possibly memoised."""
    system, options = build_validated_system(config), protocol.get_data_options(config)
    corpus, evaluation = load_data(config.data.source, options), None
    if config.data.evaluation:
        evaluation = load_data(config.data.evaluation, options, scoring_only=True)
        signatures = collect_signatures(corpus.clips)
        evaluation = protocol.check_evaluation_set(evaluation, corpus.classes, signatures, options)
    splits = protocol.plan_splits(corpus, config)
    protocol.require_clip_limit(system, splits)
    warnings = list(protocol.generate_split_warnings(splits))
    if teacher := load_teacher(config, corpus.classes, corpus, evaluation):
        teacher.reject_test_leakage(splits)
        warnings += teacher.generate_warnings(splits)
    if initial_run := load_initial_run(system, corpus, evaluation):
        initial_run.reject_test_leakage(splits)
    warnings += generate_bandwidth_warnings(corpus.clips, system.rate_hz)
    hashes = extraction.hash_training_plugins(config)
    return _RunPlan(system, corpus, evaluation, splits, teacher, initial_run, hashes, warnings)


def _log_plan(config: ConfigDict, plan: _RunPlan) -> None:
    corpus = plan.corpus
    counts = len(corpus.clips), len(corpus.classes)
    values = *counts, corpus.layout, corpus.grouping, corpus.fold_description
    logger.info("Data: %d clips in %d classes. Layout: %s. Groups: %s. Folds: %s.", *values)
    if downmix_count := sum(clip.channel_count > 2 for clip in corpus.clips):
        logger.info("Clips with more than two channels, downmixed to mono: %d.", downmix_count)
    metadata = _build_metadata(config, plan)
    for message in (*metadata["notices"], *metadata["warnings"]):
        logger.warning("%s", message)
    if skipped_files := metadata["left_out"]:
        logger.warning("Invalid files skipped: %d. The results list them.", len(skipped_files))


def _run_fold(
    context: protocol.RunContext, plan: _RunPlan, split: protocol.Split, workdir: Path
) -> None:
    start_time, directory = time.monotonic(), _get_fold_directory(workdir, split.fold_number)
    clip_counts = len(split.training), len(split.validation)
    logger.info("%s: %d training and %d validation clips.", split.title, *clip_counts)
    checkpoints = Store(directory / "checkpoints")
    with workdirs.MetricWriter(workdir, split.fold_number) as log_metrics:
        sources = plan.teacher, plan.initial_run
        model, result = fit_from_sources(sources, context, split, checkpoints, log_metrics)
    outcome = protocol.score_fold(context, split, model, result, plan.corpus, plan.evaluation)
    outcome.details["seconds"] = time.monotonic() - start_time
    if devices.is_primary_host():
        models.write_fold(directory / _MODEL_FILE, model)
        runs.write_outcome(directory / _OUTCOME_FILE, outcome)
        shutil.rmtree(checkpoints.directory, ignore_errors=True)
    logger.info("%s: done in %.0f s.", split.title, outcome.details["seconds"])


def _finish_run(
    config: ConfigDict, plan: _RunPlan, identity: dict[str, Any], workdir: Path, setup_s: float
) -> Results:
    """Combines the finished folds into the run's model, results and report."""
    classes, metadata = plan.corpus.classes, _build_metadata(config, plan)
    saved_config = config.to_dict()
    if plan.plugin_hashes:  # As hyperparameters, they distinguish two objectives in `compare`.
        hashes = plan.plugin_hashes.items()
        saved_config["plugins"] = {f"{kind}_hash": digest for (kind, _), digest in hashes}
    outcomes, fold_models = {}, {}
    for split in plan.splits:
        number, directory = split.fold_number, _get_fold_directory(workdir, split.fold_number)
        outcomes[number] = runs.read_outcome(directory / _OUTCOME_FILE)
        if fitting.is_untuned(outcomes[number].details) and not metadata["optimistic"]:
            metadata["warnings"].append(f"{split.title}: {fitting.NO_VALIDATION_WARNING}")
        if number == models.ALL_CLIPS_FOLD or not config.protocol.single_model:
            fold_models[number] = models.read_fold(directory / _MODEL_FILE)
    saved_model = models.SavedModel(
        saved_config,
        classes,
        tuple(metadata["notices"]),
        plan.system.assets,
        fold_models,
        is_synthetic=metadata["synthetic"],
    )
    fold_scores = [scores for number in fold_models if (scores := outcomes[number].evaluation)]
    evaluation = ensemble.average_scores(fold_scores, config.fusion.rule) if fold_scores else None
    metadata["seconds"] = setup_s + sum(fold.details["seconds"] for fold in outcomes.values())
    metadata["identity"] = identity
    metadata["seconds_per_clip"] = outputs.time_model(saved_model, plan.corpus.clips)
    folds = tuple(fold for number, fold in outcomes.items() if number != models.ALL_CLIPS_FOLD)
    hyperparameters = {str(number): fold.chosen for number, fold in outcomes.items()}
    run_record = Run(saved_config, classes, folds, evaluation, metadata)
    return outputs.write_run_outputs(workdir, run_record, saved_model, hyperparameters)


def _build_metadata(config: ConfigDict, plan: _RunPlan) -> RunMetadata:
    is_optimistic = protocol.is_tuned_on_test_set(config) and bool(plan.corpus.folds)
    metadata = outputs.build_dataset_metadata(plan.corpus, plan.evaluation)
    metadata["notices"] += [OPTIMISTIC_NOTICE] * is_optimistic + list(plan.system.notices)
    metadata["notices"] += [NO_TEST_SET_NOTICE] * (not plan.corpus.folds)
    metadata["warnings"] += plan.warnings
    kind = plan.system.member_kind
    return {**metadata, "name": config.name, "optimistic": is_optimistic, "member_kind": kind}


def _compute_identity(config: ConfigDict, plan: _RunPlan) -> dict[str, Any]:
    """Returns the values that must be unchanged for a run to resume. Errors print their keys."""
    corpus, system = plan.corpus, plan.system
    clips = corpus.clips + (plan.evaluation.clips if plan.evaluation else ())
    fold_indices = [indices.tolist() for fold in corpus.folds for indices in fold]
    return {
        "config": config.to_dict(),
        "the version of asc-jax": __version__,
        "the source code": extraction.compute_code_digest(config, for_resume=True),
        "the features or the backbone's weights": [system.feature_key, hash_tree(system.assets)],
        "the teacher or the unlabelled audio": plan.teacher.digest if plan.teacher else "",
        "the init_from run": plan.initial_run.digest if plan.initial_run else "",
        **{f"the {kind} {name!r}": digest for (kind, name), digest in plan.plugin_hashes.items()},
        "the list of clips": files.hash_json([clip.name for clip in clips]),
        "the audio": files.hash_json([clip.digest for clip in clips]),
        "the labels": files.hash_json([clip.label for clip in clips]),
        "the groups": files.hash_json([clip.group for clip in clips]),
        "the folds": files.hash_json(fold_indices),
    }


def _get_fold_directory(workdir: Path, fold_number: int) -> Path:
    return workdir / UNFINISHED_DIRECTORY / f"fold-{fold_number}"


def _is_fold_finished(workdir: Path, fold_number: int) -> bool:
    directory = _get_fold_directory(workdir, fold_number)
    try:
        runs.read_outcome(directory / _OUTCOME_FILE)
        models.read_fold(directory / _MODEL_FILE)
    except files.READ_ERRORS:
        return False
    return True
