"""The training procedure of every system: a fit with a validation set, and then a refit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from asc_jax.classifiers.calibration import assign_inner_folds
from asc_jax.progress import logger
from asc_jax.storage import files
from asc_jax.storage.files import Tree
from asc_jax.storage.outcomes import EpochMetrics
from asc_jax.systems.contract import Fitted, System, Task

NO_VALIDATION_WARNING = "Too few groups to hold one out: the model is not tuned or calibrated."


class FitResult(NamedTuple):
    last_fit: Fitted  # with the history of both fits
    validation_probabilities: np.ndarray  # of the first fit, [members, validation clips, classes]
    ood_scale: float = 1.0  # of the first fit, whose arrays are discarded


def fit_and_refit(
    system: System, task: Task, compute_ood_scale: Callable[[Tree], float] = lambda arrays: 1.0
) -> FitResult:
    """Fits and scores the validation set, and then fits again on `task.refit` if there is one."""
    assert task.tuning is not None
    validation_features = task.tuning.features
    task = task._replace(fold_checkpoints=task.checkpoints if task.refit else None)

    def run_first_fit() -> FitResult:
        fit = _run_phase(system, task, "tuning")
        probabilities = system.score(fit.arrays, validation_features)
        return FitResult(fit, probabilities, compute_ood_scale(fit.arrays))

    def compute_checkpoint() -> Tree:
        fit, probabilities, ood_scale = run_first_fit()
        packed_fit = files.pack_json(fit._replace(arrays={}))
        return {"fit": packed_fit, "probabilities": probabilities, "scale": np.float64(ood_scale)}

    if task.refit is None:
        return run_first_fit()
    checkpoint = task.checkpoints.stage("tuned", None, compute_checkpoint)
    first_fit = Fitted(*files.unpack_json(checkpoint["fit"]))
    refit_task = task._replace(training=task.refit, tuning=None, refit=None, tuned=first_fit)
    refit = _run_phase(system, refit_task, "refit")
    refit = refit._replace(history=[*first_fit.history, *refit.history])
    return FitResult(refit, checkpoint["probabilities"], float(checkpoint["scale"]))


class CrossValidation(NamedTuple):
    folds: np.ndarray  # [clips]: the inner fold that holds each clip out, or -1
    settings: dict[str, Any] | None  # those of the first fit, if the refit must reuse them
    details: dict[str, Any]  # for `Fitted.details`, which passes them to the refit


def prepare_cross_validation(task: Task, fold_count: int) -> CrossValidation:
    """Splits the training set into inner folds, for a system that cross-validates its settings."""
    examples, seed = task.training, int(jax.random.bits(task.key))
    folds = assign_inner_folds(examples.labels, examples.groups, fold_count, seed)
    held_out_classes, settings = np.unique(examples.labels[folds >= 0]).tolist(), None
    # The refit selects again if it can hold out a class that the first fit could not.
    if task.tuned and set(held_out_classes) <= set(task.tuned.details["held_out_classes"]):
        settings = dict(task.tuned.chosen)
    if not (held_out_classes or task.is_tuned_on_test_set or task.refit):
        logger.warning("%s", NO_VALIDATION_WARNING)
    return CrossValidation(folds, settings, {"held_out_classes": held_out_classes})


def is_untuned(details: Mapping[str, Any]) -> bool:
    """Returns whether the fit with these `CrossValidation.details` could hold out no clip."""
    return details.get("held_out_classes") == []


def _run_phase(system: System, task: Task, phase: str) -> Fitted:
    def add_phase(metrics: EpochMetrics) -> EpochMetrics:
        return {"phase": phase, **metrics}

    checkpoints = task.checkpoints._replace(directory=task.checkpoints.directory / phase)
    fit = system.fit(
        task._replace(checkpoints=checkpoints, log=lambda metrics: task.log(add_phase(metrics)))
    )
    return fit._replace(history=list(map(add_phase, fit.history)))
