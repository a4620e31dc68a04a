"""Writes a run's output directory, as the last step of training, evaluation and fusion."""

import importlib.metadata
import platform
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from asc_jax import __version__, devices
from asc_jax.analysis.records import Results
from asc_jax.analysis.results import compute_results
from asc_jax.data.corpus import Clip, Corpus
from asc_jax.inference.model import Model
from asc_jax.inference.model_complexity import compute_complexity
from asc_jax.report.page import write_report
from asc_jax.report.review import back_up_edited_reviews
from asc_jax.storage import commit, files, models, runs, workdirs
from asc_jax.storage.outcomes import SYNTHETIC_NOTICE, DatasetMetadata, Run

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scikit-learn", "av", "soundfile", "soxr")
_TIMED_CLIP_COUNT, _MAX_TIMED_CLIP_S = 8, 60


def write_run_outputs(
    workdir: Path, run: Run, model: models.SavedModel | None, hyperparameters: Mapping[str, Any]
) -> Results:
    """Writes all outputs to a staging directory, and then commits them to `workdir`."""
    versions, device = get_versions(), devices.describe_devices()
    config = run.config | {"chosen": hyperparameters, "versions": versions, "device": device}
    run = run._replace(config=config, metadata=run.metadata.copy())
    if model is not None:
        run.metadata["complexity"] = run.metadata.get("complexity") or compute_complexity(model)
        run.metadata["saved_folds"] = list(model.folds)
    if run.evaluation is not None:
        run = run._replace(evaluation=run.evaluation._replace(members=run.evaluation.members[:0]))
    back_up_edited_reviews(workdir)
    with commit.commit_directory(workdir, commit.RUN_OUTPUTS) as staging_directory:
        if model is not None:
            models.write_model(staging_directory / models.MODEL_DIRECTORY, model)
            array_paths = (staging_directory / models.MODEL_DIRECTORY).rglob("*.npz")
            run.metadata["model_bytes"] = sum(path.stat().st_size for path in array_paths)
        files.write_json(staging_directory / workdirs.CONFIG_FILE, config)
        runs.write_run(staging_directory, run)
        workdirs.copy_event_files(workdir, staging_directory)
        write_report(staging_directory)
        results = compute_results(run)
        files.write_json(staging_directory / commit.RESULTS_FILE, results)
    return results


def get_versions() -> dict[str, str]:
    """Returns the versions of Python, asc-jax and the libraries that affect results."""
    versions = {"python": platform.python_version(), "asc-jax": __version__}
    return versions | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def build_dataset_metadata(corpus: Corpus, evaluation: Corpus | None = None) -> DatasetMetadata:
    datasets = [corpus] if evaluation is None else [corpus, evaluation]
    is_synthetic = any(dataset.is_synthetic for dataset in datasets)
    fold_indices = {number: fold.train.tolist() for number, fold in enumerate(corpus.folds, 1)}
    fold_indices[models.ALL_CLIPS_FOLD] = list(range(len(corpus.clips)))
    return {
        "layout": corpus.layout,
        "grouping": corpus.grouping,
        "folding": corpus.fold_description,
        "synthetic": is_synthetic,
        "notices": [SYNTHETIC_NOTICE] * is_synthetic,
        "warnings": [message for dataset in datasets for message in dataset.warnings],
        "left_out": [message for dataset in datasets for message in dataset.skipped_files],
        "leakage_warnings": list(corpus.leakage_warnings),
        "is_tau": corpus.is_tau,
        "training_devices": {
            str(number): sorted({name for index in indices if (name := corpus.clips[index].device)})
            for number, indices in fold_indices.items()
        },
    }


def time_model(model: models.SavedModel, clips: Sequence[Clip]) -> float | None:
    """Measures the seconds per clip from file to prediction, on a few short `clips`."""
    clips = [clip for clip in clips if clip.duration_s <= _MAX_TIMED_CLIP_S][:_TIMED_CLIP_COUNT]
    if not clips or jax.process_count() > 1:
        return None
    predictor = Model(model).predictor
    for _ in range(2):  # The first pass compiles.
        start_time = time.perf_counter()
        list(predictor.predict_clips(clips))
    return (time.perf_counter() - start_time) / len(clips)
