"""Evaluates a saved model on a new data set."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asc_jax.analysis.records import Results
from asc_jax.backbones.batching import map_batched
from asc_jax.data.corpus import DataOptions
from asc_jax.data.leakage import merge_signatures
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError
from asc_jax.experiment import outputs, protocol
from asc_jax.inference import ensemble
from asc_jax.inference.model import Model
from asc_jax.inference.model_complexity import compute_complexity
from asc_jax.progress import logger, track_progress
from asc_jax.storage import runs, workdirs
from asc_jax.storage.outcomes import FoldOutcome, Run, RunMetadata
from asc_jax.systems.conditioning import make_reader


def evaluate_model(
    model: Model,
    source: str,
    workdir: Path,
    options: DataOptions,
    *,
    training_directory: Path,
    overwrite: bool = False,
) -> Results:
    """Scores `source`, and writes results, a report and submission files. Labels are optional."""
    start_time, saved_model = time.monotonic(), model.ensemble.saved_model
    workdirs.require_usable_workdir(workdir, overwrite=overwrite)
    # Without the training run's group column, new clips of its groups would not be detected.
    data_section = runs.get_data_section(saved_model.config)
    options = options._replace(
        group_column=options.group_column or data_section.get("group_column", ""),
        label_map=options.label_map or data_section.get("label_map", ""),
    )
    folds = [saved_model.folds[number] for number in model.folds]
    corpus = load_corpus(source, options, scoring_only=True)
    corpus = protocol.check_evaluation_set(corpus, model.classes, merge_signatures(folds), options)
    for message in corpus.warnings:
        logger.warning("%s", message)

    with workdirs.acquire_workdir(workdir, {"the command": "evaluate"}, [0], overwrite=overwrite):
        inputs = map_batched(model.ensemble.extract_input, map(make_reader, corpus.clips))
        inputs = track_progress(inputs, "clips", total=len(corpus.clips))
        scores = model.ensemble.score_clips(inputs, model.folds)
        scores = scores._replace(clips=ensemble.to_scored_clips(corpus.clips))
        dataset_metadata = outputs.build_dataset_metadata(corpus)
        fold_number = model.folds[0] if len(folds) == 1 else None
        metadata: RunMetadata = {
            **dataset_metadata,
            "name": saved_model.config["name"],
            "notices": list(dict.fromkeys(dataset_metadata["notices"] + model.notices)),
            "synthetic": corpus.is_synthetic or saved_model.is_synthetic,
            "optimistic": False,
            "member_kind": model.ensemble.member_kind,
            "seconds": time.monotonic() - start_time,
            "complexity": compute_complexity(saved_model, fold_number),
            "training_devices": _read_training_devices(training_directory, model.folds),
        }
        config = saved_model.config | {"evaluated_on": source}
        if corpus.classes:
            names = tuple(dict.fromkeys(model.ensemble.list_member_names(model.folds)))
            parameters = folds[0].fusion
            is_learned = parameters.temperature != 1 or np.ptp(parameters.weights) > 0
            details = ensemble.describe_fusion(parameters, folds[0].members) if is_learned else {}
            outcome = FoldOutcome(1, names, scores, None, None, "", [], {}, details)
            run = Run(config, saved_model.classes, (outcome,), None, metadata)
        else:
            run = Run(config, saved_model.classes, (), scores, metadata)
        return outputs.write_run_outputs(workdir, run, None, {})


def _read_training_devices(workdir: Path, fold_numbers: Sequence[int]) -> dict[str, list[str]]:
    """Returns the recording devices of those folds, as the metadata of a run with one fold."""
    try:
        devices_by_fold = runs.read_run(workdir).metadata.get("training_devices", {})
    except UserError:  # a model directory without its run
        devices_by_fold = {}
    names = {name for number in fold_numbers for name in devices_by_fold.get(str(number), ())}
    return {"1": sorted(names)}
