"""Computes the contents of `results.json` from a run's scores, overall and by clip metadata."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax import fusion, metrics
from asc_jax.analysis import intervals, records
from asc_jax.analysis.records import MemberAccuracies, Metrics
from asc_jax.analysis.subsets import categorise_columns, compute_device_masks, select_random_sample
from asc_jax.storage.outcomes import FoldOutcome, Run, Scores


class LabelledPredictions(NamedTuple):
    """The predictions for the labelled clips of one or more folds. Axis 0 is the clip axis."""

    labels: np.ndarray
    predictions: np.ndarray
    probabilities: np.ndarray  # [clips, classes]
    groups: np.ndarray
    folds: np.ndarray
    devices: np.ndarray  # "" if unknown
    has_seen_group: np.ndarray  # whether the clip's group is in the training set

    @property
    def is_correct(self) -> np.ndarray:
        return self.predictions == self.labels

    @property
    def log_losses(self) -> np.ndarray:
        return metrics.log_losses(self.probabilities, self.labels)

    @property
    def design(self) -> intervals.SamplingDesign:
        return intervals.build_design(self.groups, self.folds)

    def compute_confusion_matrix(self) -> np.ndarray:
        """Returns the counts, `[true, predicted]`."""
        class_count = self.probabilities.shape[1]
        return metrics.confusion_matrix(
            labels=self.labels, predictions=self.predictions, class_count=class_count
        )

    def select_clips(self, mask: np.ndarray) -> LabelledPredictions:
        return LabelledPredictions(*(column[mask] for column in self))


def compute_results(run: Run) -> records.Results:
    """Returns the contents of `results.json`."""
    run = select_random_sample(run)
    folds, metadata = [_compute_fold_results(fold, run.classes) for fold in run.folds], run.metadata
    rule = run.config.get("fusion", {}).get("rule", "sum")
    # Without validation clips, as under the papers' protocol, the weights stay equal.
    has_equal_weights = run.folds and not any("fusion" in fold.details for fold in run.folds)
    return {
        "name": metadata["name"],
        **compute_test_metrics(run),
        "classes": list(run.classes),
        "member_kind": metadata["member_kind"],
        **average_member_accuracies(folds),
        "fusion_rule": "sum" if rule == "learned" and has_equal_weights else rule,
        "tuning_accuracy": average_values(fold["tuning_accuracy"] for fold in folds),
        "mel_to_ivector_ratio": average_values(fold["mel_to_ivector_ratio"] for fold in folds),
        "folds": folds,
        "evaluation": _compute_evaluation_results(run),
        "synthetic": metadata["synthetic"],
        "optimistic": metadata["optimistic"],
        "notices": metadata["notices"],
        "warnings": metadata["warnings"],
        "left_out": metadata["left_out"],
        "layout": metadata["layout"],
        "grouping": metadata["grouping"],
        "folding": metadata["folding"],
        "seconds": metadata.get("seconds"),
        "model_bytes": metadata.get("model_bytes"),
        "seconds_per_clip": metadata.get("seconds_per_clip"),
        "complexity": metadata.get("complexity"),
    }


def compute_test_metrics(run: Run) -> Metrics:
    test_scores = [fold.test for fold in run.folds]
    return _compute_detailed_metrics(run, test_scores, [[fold.number] for fold in run.folds])


def compute_validation_metrics(run: Run) -> Metrics | None:
    """Returns None unless every fold has a validation set distinct from its test set."""
    fold_scores = [fold.tuning for fold in run.folds if fold.tuning and fold.tuning.clips]
    if run.metadata["optimistic"] or len(fold_scores) < max(1, len(run.folds)):
        return None
    return _compute_metrics(fold_scores, run.classes)


def compute_evaluation_metrics(run: Run) -> Metrics | None:
    if run.evaluation is None:
        return None
    return _compute_detailed_metrics(run, [run.evaluation], [run.metadata.get("saved_folds", [])])


def compute_subset_metrics(rows: LabelledPredictions) -> records.SubsetMetrics:
    estimate = intervals.estimate_accuracy(rows.is_correct, intervals.build_design(rows.groups))
    return {
        "accuracy": float(rows.is_correct.mean()),
        "accuracy_interval": serialise_interval(estimate),
        "log_loss": float(metrics.compute_log_loss(rows.probabilities, rows.labels)),
        "clips": len(rows.labels),
    }


def compute_member_accuracies(
    names: Sequence[str], member_scores: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    """Returns each member's accuracy from `member_scores`, `[members, clips, classes]`."""
    return {
        name: _compute_accuracy(predictions, labels)
        for name, predictions in zip(names, member_scores.argmax(axis=-1), strict=False)
    }


def get_label_indices(scores: Scores, classes: Sequence[str]) -> np.ndarray:
    """Returns each clip's class index, or -1 for an unlabelled clip."""
    indices: dict[str | None, int] = {None: -1, **{name: i for i, name in enumerate(classes)}}
    return np.array([indices[clip.label] for clip in scores.clips], int)


def collect_predictions(
    fold_scores: Sequence[Scores], classes: Sequence[str]
) -> LabelledPredictions:
    """Concatenates `fold_scores` and drops the unlabelled clips."""
    clips = [clip for scores in fold_scores for clip in scores.clips]
    groups: dict[str, int] = {}
    rows = LabelledPredictions(
        np.concatenate([get_label_indices(scores, classes) for scores in fold_scores]),
        np.concatenate([scores.predicted for scores in fold_scores]),
        np.concatenate([scores.probabilities for scores in fold_scores], dtype=float),
        np.array([groups.setdefault(clip.group or clip.name, len(groups)) for clip in clips]),
        np.repeat(np.arange(len(fold_scores)), [len(scores.clips) for scores in fold_scores]),
        np.array([clip.device or "" for clip in clips]),
        np.array([clip.has_seen_group for clip in clips], bool),
    )
    return rows.select_clips(rows.labels >= 0)


def serialise_interval(estimate: intervals.Estimate) -> records.ConfidenceInterval:
    return None if estimate.interval is None else list(estimate.interval)


def average_values(values: Iterable[float | np.ndarray | None]) -> float | None:
    """Returns the mean of the scalar `values` that are not None, or None if there are none."""
    numbers = [float(value) for value in values if value is not None]
    return float(np.mean(numbers)) if numbers else None


def average_by_key(mappings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns each key's mean over the `mappings` that contain it, in order of first occurrence."""
    values_by_key = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            values_by_key[key].append(value)
    return {key: float(np.mean(values)) for key, values in values_by_key.items()}


def average_member_accuracies(ensembles: Sequence[MemberAccuracies]) -> MemberAccuracies:
    return {
        "members": average_by_key(ensemble["members"] for ensemble in ensembles),
        "fusion_rules": average_by_key(ensemble["fusion_rules"] for ensemble in ensembles),
    }


def _compute_metrics(fold_scores: Sequence[Scores], classes: Sequence[str]) -> Metrics:
    """Returns the metrics averaged over folds, without the breakdowns by device kind and column."""
    clips = [clip for scores in fold_scores for clip in scores.clips]
    unlabelled_metrics: Metrics = {
        "accuracy": None,
        "macro_accuracy": None,
        "log_loss": None,
        "accuracy_interval": None,
        "calibration_error": None,
        "groups": None,
        "clips": len(clips),
        "class_accuracy": {},
        "devices": {},
        "device_kinds": {},
        "columns": {},
        "heard_clips": sum(clip.has_seen_group for clip in clips),
        "unheard_groups": None,
    }
    if all(clip.label is None for clip in clips):
        return unlabelled_metrics
    rows = collect_predictions(fold_scores, classes)
    folds = [rows.select_clips(rows.folds == index) for index in np.unique(rows.folds)]
    confusions = [fold.compute_confusion_matrix() for fold in folds]
    accuracies = [_compute_accuracy(fold.predictions, fold.labels) for fold in folds]
    log_losses = [metrics.compute_log_loss(fold.probabilities, fold.labels) for fold in folds]
    confusion = np.sum(confusions, axis=0)
    recalls, supports = metrics.compute_recall(confusion).tolist(), confusion.sum(axis=1)
    bins = metrics.reliability(rows.probabilities, rows.labels)
    accuracy = intervals.estimate_accuracy(rows.is_correct, rows.design)
    unseen_rows = rows.select_clips(~rows.has_seen_group)
    has_both_group_types = 0 < len(unseen_rows.labels) < len(rows.labels)
    return {
        **unlabelled_metrics,
        "accuracy": average_values(accuracies),
        "macro_accuracy": average_values(map(metrics.compute_macro_accuracy, confusions)),
        "log_loss": average_values(log_losses),
        "accuracy_interval": serialise_interval(accuracy),
        "calibration_error": float(metrics.compute_calibration_error(bins)),
        "groups": len(np.unique(rows.groups)),
        "class_accuracy": {name: recalls[i] for i, name in enumerate(classes) if supports[i]},
        "devices": {
            str(device): compute_subset_metrics(rows.select_clips(rows.devices == device))
            for device in np.unique(rows.devices)
            if device
        },
        "unheard_groups": compute_subset_metrics(unseen_rows) if has_both_group_types else None,
    }


def _compute_detailed_metrics(
    run: Run, fold_scores: Sequence[Scores], model_folds: Sequence[Sequence[int]]
) -> Metrics:
    """Adds the breakdowns. `model_folds[i]` numbers the models that produced `fold_scores[i]`."""
    record = _compute_metrics(fold_scores, run.classes)
    clips = [clip for scores in fold_scores for clip in scores.clips if clip.label is not None]
    if not clips:
        return record
    rows = collect_predictions(fold_scores, run.classes)
    devices_by_fold = run.metadata.get("training_devices", {})
    training_devices = [
        {device for number in numbers for device in devices_by_fold.get(str(number), ())}
        for numbers in model_folds
    ]
    masks = compute_device_masks(
        rows.devices, rows.folds, training_devices, is_tau=run.metadata["is_tau"]
    )
    for kind, mask in masks.items():
        record["device_kinds"][kind] = compute_subset_metrics(rows.select_clips(mask))
    for name, (categories, codes) in categorise_columns(clips).items():
        record["columns"][name] = {
            category: compute_subset_metrics(rows.select_clips(codes == code))
            for code, category in enumerate(categories)
        }
    return record


def _compute_fold_results(fold: FoldOutcome, classes: Sequence[str]) -> records.FoldResults:
    validation_accuracy = None
    if fold.tuning and fold.tuning.clips:
        labels = get_label_indices(fold.tuning, classes)
        validation_accuracy = _compute_accuracy(fold.tuning.predicted, labels)
    weight_ratios = fold.details.get("mel_to_ivector_ratio", {})
    return {
        "fold": fold.number,
        **_compute_metrics([fold.test], classes),
        "classes": list(classes),
        **_evaluate_members(fold.member_names, fold.test, classes),
        "tuning_accuracy": validation_accuracy,
        "mel_to_ivector_ratio": average_values(weight_ratios.values()),
        "chosen": fold.chosen,
        "fusion": fold.details.get("fusion"),
    }


def _evaluate_members(
    names: Sequence[str], scores: Scores, classes: Sequence[str]
) -> MemberAccuracies:
    """Returns the accuracy of each member, and of the two fusion rules of Singh et al. (2018)."""
    labels = get_label_indices(scores, classes)
    if not len(scores.members) or not (labels >= 0).any():
        return {"members": {}, "fusion_rules": {}}
    mean_scores = fusion.fuse(scores.members, fusion.equal(len(scores.members)))
    return {
        "members": compute_member_accuracies(names, scores.members, labels),
        "fusion_rules": {
            "sum": _compute_accuracy(mean_scores.argmax(axis=-1), labels),
            "vote": _compute_accuracy(fusion.majority_vote(scores.members), labels),
        },
    }


def _compute_evaluation_results(run: Run) -> records.EvaluationResults | None:
    if run.evaluation is None or not (evaluation_metrics := compute_evaluation_metrics(run)):
        return None
    folds: list[records.FoldMetrics] = [
        {
            "fold": fold.number,
            **_compute_metrics([fold.evaluation], run.classes),
            **_evaluate_members(fold.member_names, fold.evaluation, run.classes),
        }
        for fold in run.folds
        if fold.evaluation is not None
    ]
    prediction_counts = np.bincount(run.evaluation.predicted, minlength=len(run.classes))
    return {
        **evaluation_metrics,
        "predicted": dict(zip(run.classes, prediction_counts.tolist(), strict=True)),
        **average_member_accuracies(folds),
        "folds": folds,
    }


def _compute_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return float(metrics.accuracy(predictions[labels >= 0], labels[labels >= 0]))
