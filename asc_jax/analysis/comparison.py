"""Paired comparisons on identical splits: between systems, and between audio perturbations."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

from asc_jax.analysis import intervals, records, results
from asc_jax.analysis.records import ConditionMetrics, PairedDifference, Results, Robustness
from asc_jax.analysis.results import LabelledPredictions, average_values, collect_predictions
from asc_jax.analysis.subsets import drop_biased_clips, select_random_sample
from asc_jax.errors import UserError
from asc_jax.storage.files import flatten_keys
from asc_jax.storage.outcomes import Complexity, Run, Scores

# Keys of config.json that are outputs of the run, not hyperparameters.
_PROVENANCE_KEYS = ("chosen", "versions", "device", "devices")
# The effect of the data keys is checked by `require_same_splits`.
_IGNORED_DATA_KEYS = ("source", "evaluation", "folds", "train_list", "label_map")
_IGNORED_KEYS = ("name", "seed", *(f"data.{key}" for key in _IGNORED_DATA_KEYS))
_METRIC_NAMES = ("accuracy", "macro_accuracy", "log_loss", "calibration_error")


class ClipMetrics(NamedTuple):
    """Per-clip metrics of one system on one set of clips."""

    is_correct: np.ndarray  # [seeds, clips]
    log_losses: np.ndarray  # [seeds, clips]
    design: intervals.SamplingDesign

    @classmethod
    def from_seeds(cls, seeds: Sequence[LabelledPredictions]) -> Self:
        is_correct = np.stack([rows.is_correct for rows in seeds])
        return cls(is_correct, np.stack([rows.log_losses for rows in seeds]), seeds[0].design)


def require_measured_accuracy(runs: Mapping[str, Run]) -> None:
    """Raises `UserError` if a run trained a model without cross-validation."""
    for name, run in runs.items():
        if not run.folds and run.metadata.get("saved_folds"):
            raise UserError(
                f"the accuracy of {name} was not measured, because its data has too few groups for "
                "cross-validation. Evaluate each model on other labelled recordings, and compare "
                "those evaluations."
            )


def require_same_splits(runs: Mapping[str, Run], *, check_validation_sets: bool = True) -> None:
    """Raises `UserError` if two `runs` differ in classes, folds, clips, labels or groups."""
    for first_name, second_name in itertools.combinations(runs, 2):
        pair = runs[first_name], runs[second_name]
        if mismatch := next(_find_split_mismatches(*pair, check_validation_sets), None):
            raise UserError(
                f"{first_name} and {second_name} have different splits: {mismatch}. "
                "Run both on the same data with the same config.data keys. To compare runs from "
                "before and after a change of labels, pass the newer run to compare as --labels."
            )


def _find_split_mismatches(run_a: Run, run_b: Run, check_validation_sets: bool) -> Iterator[str]:
    if unmatched_classes := sorted(set(run_a.classes) ^ set(run_b.classes)):
        yield f"their classes differ, as only one has {unmatched_classes[0]!r}"
    fold_numbers = [[fold.number for fold in run.folds] for run in (run_a, run_b)]
    if bool(fold_numbers[0]) != bool(fold_numbers[1]):
        yield f"accuracy was not measured for the {'second' if fold_numbers[0] else 'first'}"
    if fold_numbers[0] != fold_numbers[1]:
        yield f"the first has folds {fold_numbers[0]} and the second {fold_numbers[1]}"
    is_tuned_on_test_set = run_a.metadata["optimistic"] or run_b.metadata["optimistic"]
    for first_fold, second_fold in zip(run_a.folds, run_b.folds, strict=True):
        prefix = f"fold {first_fold.number}'s"
        yield from _find_clip_mismatches(first_fold.test, second_fold.test, f"{prefix} test clips")
        if first_fold.tuning is None or second_fold.tuning is None:
            continue  # An evaluation of a saved model does not record its training set.
        if first_fold.training_digest != second_fold.training_digest:
            yield f"{prefix} training clips differ"
        if check_validation_sets and not is_tuned_on_test_set:
            split_name = f"{prefix} validation clips"
            yield from _find_clip_mismatches(first_fold.tuning, second_fold.tuning, split_name)
    if run_a.evaluation is not None and run_b.evaluation is not None:
        split_name = "the evaluation set's clips"
        yield from _find_clip_mismatches(run_a.evaluation, run_b.evaluation, split_name)


def _find_clip_mismatches(scores_a: Scores, scores_b: Scores, split_name: str) -> Iterator[str]:
    if scores_a.clips == scores_b.clips:
        return
    pair = scores_a, scores_b
    for ordinal, (scores, reference) in (("first", pair), ("second", pair[::-1])):
        digests = {clip.digest for clip in reference.clips}
        if names := [clip.name for clip in scores.clips if clip.digest not in digests]:
            has_same_name = any(clip.name == names[0] for clip in reference.clips)
            cause = "has different audio" if has_same_name else f"is only in the {ordinal}"
            counts = f"{len(names)} of {len(scores.clips)} clips differ"
            yield f"{split_name} differ: {names[0]!r} {cause} ({counts})"
    if [clip.digest for clip in scores_a.clips] != [clip.digest for clip in scores_b.clips]:
        yield f"{split_name} are in a different order or contain duplicates"
    forward_map: dict[str, str] = {}
    inverse_map: dict[str, str] = {}
    for clip, paired_clip in zip(scores_a.clips, scores_b.clips, strict=True):
        if clip.label != paired_clip.label:
            labels = f"{clip.label!r} and {paired_clip.label!r}"
            yield f"{split_name} differ in labels: {clip.name!r} is {labels}"
        # Group names may differ, provided that they correspond one to one.
        if (
            forward_map.setdefault(clip.group, paired_clip.group) != paired_clip.group
            or inverse_map.setdefault(paired_clip.group, clip.group) != clip.group
        ):
            yield f"{split_name} differ in groups, starting at {clip.name!r}"


def _get_hyperparameters(run: Run) -> dict[str, Any]:
    config = {key: value for key, value in run.config.items() if key not in _PROVENANCE_KEYS}
    return {key: value for key, value in flatten_keys(config).items() if key not in _IGNORED_KEYS}


def group_runs_by_system(runs: Mapping[str, Run]) -> dict[str, list[str]]:
    """Groups the keys of `runs` that differ only in the seed, under unique system names."""
    names = {key: run.metadata.get("name") or key for key, run in runs.items()}
    configs = {key: _get_hyperparameters(run) for key, run in runs.items()}
    identities = {
        key: (names[key], configs[key], [fold.member_names for fold in run.folds])
        for key, run in runs.items()
    }

    def is_replicate(key: str, reference_key: str) -> bool:
        has_same_seed = runs[key].config.get("seed") == runs[reference_key].config.get("seed")
        return identities[key] == identities[reference_key] and not has_same_seed

    systems: list[list[str]] = []
    for key in runs:
        for system_keys in systems:
            if all(is_replicate(key, reference_key) for reference_key in system_keys):
                system_keys.append(key)
                break
        else:
            systems.append([key])

    titles = []
    for key, *_ in systems:
        variants = [configs[run_key] for run_key in runs if names[run_key] == names[key]]
        titles.append(format_system_title(names[key], configs[key], variants))
    title_counts = Counter(titles)
    return {
        title if title_counts[title] == 1 else f"{title} [{keys[0]}]": keys
        for title, keys in zip(titles, systems, strict=True)
    }


def format_system_title(
    name: str, config: Mapping[str, Any], variants: Sequence[Mapping[str, Any]]
) -> str:
    """Returns `name` followed by the values of `config` that differ among `variants`."""
    keys = [key for key in config if any(variant.get(key) != config[key] for variant in variants)]
    short_keys = [key.rpartition(".")[2] for key in keys]
    labels = short_keys if len(set(short_keys)) == len(keys) else keys
    suffix = ", ".join(f"{label}={config[key]}" for label, key in zip(labels, keys, strict=True))
    return f"{name} ({suffix})" if suffix else name


def compare_runs(runs: Mapping[str, Run]) -> records.Comparison:
    """Compares runs that have the same splits, with differences that are paired by clip.

    Args:
      runs: Runs from `read_run` or `relabel_runs`, by name.

    Returns:
      The contents of `comparison.json`. Differences are later minus earlier systems.

    Raises:
      UserError: If the splits differ, or a run has no accuracy.
    """
    require_measured_accuracy(runs)
    runs = {key: select_random_sample(run) for key, run in runs.items()}
    results_by_run = {key: results.compute_results(run) for key, run in runs.items()}
    for key, run_results in results_by_run.items():
        if run_results["accuracy"] is None:
            raise UserError(
                f"{key} has no labelled test clips, so it has no accuracy to compare. "
                "Evaluate it on labelled data, or omit it."
            )
    require_same_splits(runs, check_validation_sets=False)
    systems = group_runs_by_system(runs)
    compared_systems: list[records.ComparedSystem] = []
    test_metrics, evaluation_metrics = {}, {}
    for name, keys in systems.items():
        seed_runs, seed_results = [runs[key] for key in keys], [results_by_run[key] for key in keys]
        test_sets = [[fold.test for fold in run.folds] for run in seed_runs]
        test_metrics[name] = _collect_clip_metrics(test_sets, seed_runs)
        evaluations = [result["evaluation"] for result in seed_results if result["evaluation"]]
        evaluation_averages = None
        if sum(evaluation["accuracy"] is not None for evaluation in evaluations) == len(
            seed_results
        ):
            evaluation_sets = [[run.evaluation] for run in seed_runs if run.evaluation]
            evaluation_metrics[name] = _collect_clip_metrics(evaluation_sets, seed_runs)
            evaluation_averages = _average_seeds(evaluations, evaluation_metrics[name])
        compared_systems.append(
            {
                "name": name,
                "runs": keys,
                "seeds": [run.config.get("seed") for run in seed_runs],
                "settings": _get_hyperparameters(seed_runs[0]),
                **_average_seeds(seed_results, test_metrics[name]),
                "member_kind": seed_results[0]["member_kind"],
                "fusion_rule": seed_results[0]["fusion_rule"],
                "synthetic": seed_results[0]["synthetic"],
                "optimistic": seed_results[0]["optimistic"],
                "notices": _get_unique_notices(seed_runs),
                "seconds": average_values(result["seconds"] for result in seed_results),
                "model_bytes": average_values(result["model_bytes"] for result in seed_results),
                "seconds_per_clip": average_values(
                    result["seconds_per_clip"] for result in seed_results
                ),
                "complexity": get_max_complexity(seed_runs),
                "device_kinds": results.average_by_key(
                    {kind: subset["accuracy"] for kind, subset in result["device_kinds"].items()}
                    for result in seed_results
                ),
                "evaluation": evaluation_averages,
                "seed_statistics": _compute_seed_statistics(seed_runs, seed_results),
            }
        )
    first_results = next(iter(results_by_run.values()))
    return {
        "classes": first_results["classes"],
        "clips": first_results["clips"],
        "groups": first_results["groups"],
        "layout": first_results["layout"],
        "grouping": first_results["grouping"],
        "folds": len(first_results["folds"]),
        "notices": collect_notices(systems, runs),
        "systems": compared_systems,
        "differences": _compare_all_pairs(test_metrics),
        "evaluation_differences": _compare_all_pairs(evaluation_metrics),
    }


def _collect_clip_metrics(scores: Sequence[Sequence[Scores]], runs: Sequence[Run]) -> ClipMetrics:
    pairs = zip(scores, runs, strict=True)
    return ClipMetrics.from_seeds([collect_predictions(folds, run.classes) for folds, run in pairs])


def _average_seeds(
    seed_results: Sequence[Results] | Sequence[records.EvaluationResults], clip_metrics: ClipMetrics
) -> records.SeedAverages:
    accuracies = [cast(float, result["accuracy"]) for result in seed_results]
    estimate = intervals.estimate_accuracy(clip_metrics.is_correct, clip_metrics.design)
    return {
        "accuracy": average_values(accuracies),
        "macro_accuracy": average_values(result["macro_accuracy"] for result in seed_results),
        "log_loss": average_values(result["log_loss"] for result in seed_results),
        "accuracy_interval": results.serialise_interval(estimate),
        "seed_accuracies": accuracies,
        "seed_deviation": float(np.std(accuracies, ddof=1)) if len(seed_results) > 1 else None,
        **results.average_member_accuracies(seed_results),
    }


def _compute_seed_statistics(
    runs: Sequence[Run], seed_results: Sequence[Results]
) -> dict[str, records.SeedStatistics]:
    """Returns the statistics of each metric that all seeds have. Test metrics have no prefix."""
    splits: dict[str, Sequence[Mapping[str, Any] | None]] = {
        "": seed_results,
        "validation_": list(map(results.compute_validation_metrics, runs)),
        "evaluation_": [result["evaluation"] for result in seed_results],
        "unseen_devices_": [result["device_kinds"].get("unseen") for result in seed_results],
    }
    statistics: dict[str, records.SeedStatistics] = {}
    for (prefix, rows), name in itertools.product(splits.items(), _METRIC_NAMES):
        values = [row[name] for row in rows if row and row.get(name) is not None]
        if len(values) == len(seed_results):
            std = float(np.std(values, ddof=1)) if len(values) > 1 else None
            statistics[prefix + name] = {"mean": float(np.mean(values)), "std": std}
    return statistics


def get_max_complexity(runs: Iterable[Run]) -> Complexity | None:
    complexities = filter(None, (run.metadata.get("complexity") for run in runs))
    return max(complexities, key=lambda complexity: complexity["parameter_bytes"], default=None)


def collect_notices(systems: Mapping[str, list[str]], runs: Mapping[str, Run]) -> list[str]:
    """Returns every notice, prefixed with its systems' names unless it applies to all."""
    system_runs = {name: [runs[key] for key in keys] for name, keys in systems.items()}
    notices = []
    for notice in _get_unique_notices(runs.values()):
        names = [name for name in systems if notice in _get_unique_notices(system_runs[name])]
        notices.append(notice if len(names) == len(systems) else f"{'; '.join(names)}: {notice}")
    return notices


def _get_unique_notices(runs: Iterable[Run]) -> list[str]:
    """Returns the notices and leakage warnings of `runs`, in order and without duplicates."""
    notices = (run.metadata["notices"] + run.metadata["leakage_warnings"] for run in runs)
    return list(dict.fromkeys(itertools.chain.from_iterable(notices)))


def _compare_all_pairs(systems: Mapping[str, ClipMetrics]) -> list[PairedDifference]:
    pairs = itertools.combinations(systems, 2)
    return [compute_difference(systems, name, reference_name) for reference_name, name in pairs]


def compute_difference(
    systems: Mapping[str, ClipMetrics], name: str, reference_name: str
) -> PairedDifference:
    system, reference = systems[name], systems[reference_name]
    design = reference.design
    accuracy = intervals.estimate_difference(system.is_correct, reference.is_correct, design)
    log_loss = intervals.estimate_difference(system.log_losses, reference.log_losses, design)
    lower, upper = accuracy.interval or (-1.0, 1.0)
    return {
        "system": name,
        "reference": reference_name,
        "accuracy": accuracy.mean,
        "accuracy_interval": [max(lower, -1.0), min(upper, 1.0)] if accuracy.interval else None,
        "log_loss": log_loss.mean,
        "log_loss_interval": results.serialise_interval(log_loss),
        "verdict": "better" if lower > 0 else "worse" if upper < 0 else "unclear",
    }


def compare_conditions(run: Run, scores: Mapping[tuple[str, str], Sequence[Scores]]) -> Robustness:
    """Compares each condition with the first. `scores` maps (kind, name) to per-fold scores."""
    conditions = {
        key: collect_predictions(drop_biased_clips(folds), run.classes)
        for key, folds in scores.items()
    }
    reference = next(iter(conditions.values()))
    design = reference.design

    def compare_condition(kind: str, name: str, rows: LabelledPredictions) -> ConditionMetrics:
        accuracy = intervals.estimate_accuracy(rows.is_correct, design)
        difference = intervals.estimate_difference(rows.is_correct, reference.is_correct, design)
        difference_interval = results.serialise_interval(difference)
        return {
            "kind": kind,
            "name": name,
            "accuracy": accuracy.mean,
            "accuracy_interval": results.serialise_interval(accuracy),
            "log_loss": float(rows.log_losses @ design.weights),
            "confidence": float(rows.probabilities.max(axis=1) @ design.weights),
            "same_label": float((rows.predictions == reference.predictions).mean()),
            "difference": difference.mean,
            "difference_interval": None if rows is reference else difference_interval,
        }

    return {
        "clips": len(reference.labels),
        "notices": select_random_sample(run).metadata["notices"],
        "conditions": [compare_condition(*key, rows) for key, rows in conditions.items()],
    }
