"""Model selection among the runs of a hyperparameter sweep, without test-set leakage.

One fold's validation clips are another fold's test clips, so a selection on all validation sets has
used test labels. Each fold therefore selects on its validation set, and only the selected run
is evaluated on that fold's test set.
"""

from collections.abc import Mapping
from typing import cast

from asc_jax.analysis import comparison, intervals, results
from asc_jax.analysis.comparison import ClipMetrics
from asc_jax.analysis.records import Candidate, Choice, FoldChoice
from asc_jax.analysis.results import LabelledPredictions
from asc_jax.analysis.subsets import select_random_sample
from asc_jax.errors import UserError, require_choice
from asc_jax.storage.outcomes import Run, Scores

CRITERIA = ("accuracy", "log_loss")


def choose(runs: Mapping[str, Run], *, by: str = "accuracy") -> Choice:
    """Selects the best run of a hyperparameter sweep on the validation sets.

    Runs that differ only in the seed are one system, which is ranked by its mean. Ties are broken
    by the other criterion, and then by the order of `runs`.

    Args:
      runs: Two or more runs from `read_run`, by name, all with the same splits.
      by: The selection criterion, "accuracy" or "log_loss".

    Returns:
      The contents of `choice.json`. `run` is the name of the selected run, and `scored` has the
      test metrics of the selection procedure, in which each fold selects independently.

    Raises:
      UserError: If the splits differ, or a run has no validation set distinct from its test set.
    """
    require_choice("--by", by, CRITERIA)
    if len(runs) < 2:
        raise UserError(f"--choose requires two or more runs, but got {len(runs)}. Add a run.")
    runs = {key: select_random_sample(run) for key, run in runs.items()}
    comparison.require_measured_accuracy(runs)
    validation = {key: _collect_validation_predictions(key, run) for key, run in runs.items()}
    comparison.require_same_splits(runs)
    systems = comparison.group_runs_by_system(runs)
    fold_choices, selected_folds = [], []
    for index in range(len(next(iter(runs.values())).folds)):
        subsets = {key: rows.select_clips(rows.folds == index) for key, rows in validation.items()}
        (name, (key, *_)), *_ = _rank_systems(systems, subsets, by).items()
        selected_folds.append(runs[key].folds[index])
        fold_choices.append(_build_fold_choice(name, key, runs[key], index))
    ranking = _rank_systems(systems, validation, by)
    best_name, (best_key, *_) = next(iter(ranking.items()))
    best_run = runs[best_key]
    return {
        "by": by,
        "system": best_name,
        "run": best_key,
        "ranking": _build_candidates(ranking, validation, runs),
        "folds": fold_choices,
        "scored": results.compute_test_metrics(best_run._replace(folds=tuple(selected_folds))),
        # The evaluation set is disjoint from every fold, so it can test the overall selection.
        "evaluation": results.compute_evaluation_metrics(best_run),
        "notices": comparison.collect_notices(systems, runs),
    }


def _collect_validation_predictions(key: str, run: Run) -> LabelledPredictions:
    if run.metadata["optimistic"]:
        raise UserError(
            f"{key} used its test set as its validation set, so selecting on it would be test-set "
            "leakage. Train it again without config.protocol.tune_on=test."
        )
    fold_scores = [fold.tuning for fold in run.folds if fold.tuning and fold.tuning.clips]
    if not fold_scores or len(fold_scores) < len(run.folds):
        raise UserError(
            f"{key} has no validation set to select on. Pass training runs, or fusions of runs "
            "with the same validation sets, rather than evaluations."
        )
    return results.collect_predictions(fold_scores, run.classes)


def _rank_systems(
    systems: Mapping[str, list[str]], validation: Mapping[str, LabelledPredictions], criterion: str
) -> dict[str, list[str]]:
    """Sorts `systems`, and the runs of each system, from best to worst."""

    def compute_sort_key(*keys: str) -> tuple[float, ...]:
        is_correct, log_losses, design = ClipMetrics.from_seeds([validation[key] for key in keys])
        # Rounding prevents the floating-point summation order from breaking a tie.
        error_rate = round((~is_correct).mean(axis=0) @ design.weights, 10)
        log_loss = round(log_losses.mean(axis=0) @ design.weights, 10)
        return (error_rate, log_loss) if criterion == "accuracy" else (log_loss, error_rate)

    names = sorted(systems, key=lambda name: compute_sort_key(*systems[name]))
    return {name: sorted(systems[name], key=compute_sort_key) for name in names}


def _build_candidates(
    ranking: Mapping[str, list[str]],
    validation: Mapping[str, LabelledPredictions],
    runs: Mapping[str, Run],
) -> list[Candidate]:
    systems = {
        name: ClipMetrics.from_seeds([validation[key] for key in keys])
        for name, keys in ranking.items()
    }
    best_name = next(iter(ranking))

    def build_candidate(name: str) -> Candidate:
        is_correct, log_losses, design = systems[name]
        accuracy = intervals.estimate_accuracy(is_correct, design)
        difference = comparison.compute_difference(systems, name, best_name)
        return {
            "name": name,
            "runs": ranking[name],
            "tuning_accuracy": accuracy.mean,
            "tuning_interval": results.serialise_interval(accuracy),
            "tuning_log_loss": float(log_losses.mean(axis=0) @ design.weights),
            "tuning_difference": None if name == best_name else difference,
            "complexity": comparison.get_max_complexity(runs[key] for key in ranking[name]),
        }

    return [build_candidate(name) for name in ranking]


def _build_fold_choice(name: str, key: str, run: Run, fold_index: int) -> FoldChoice:
    fold = run.folds[fold_index]
    validation, test = (
        results.compute_subset_metrics(results.collect_predictions([scores], run.classes))
        for scores in (cast(Scores, fold.tuning), fold.test)
    )
    return {"fold": fold.number, "system": name, "run": key, "tuning": validation, "scored": test}
