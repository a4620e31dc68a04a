"""Writes a run's `report.html`: its overview and recommendations, tables, figures and players."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

import numpy as np

from asc_jax import metrics
from asc_jax.analysis.records import Results, SubsetMetrics
from asc_jax.analysis.results import (
    LabelledPredictions,
    collect_predictions,
    compute_results,
    compute_subset_metrics,
    get_label_indices,
)
from asc_jax.analysis.review import LabelReview, count_probable_errors, rank_labels
from asc_jax.analysis.subsets import BLANK_CATEGORY, OTHER_CATEGORY, select_random_sample
from asc_jax.report import figures, formatting, layer_figures, tables
from asc_jax.report.formatting import describe_interval, format_count, format_percent
from asc_jax.report.plotting import FigureWriter
from asc_jax.report.review import write_review_tables
from asc_jax.storage import commit, files, runs
from asc_jax.storage.outcomes import Run, ScoredClip, Scores
from asc_jax.systems.registry import is_superseded

_MAX_MISCLASSIFICATION_COUNT = 20
_MAX_REVIEW_COUNT = 10
_MAX_SOUNDS_PER_CLASS = 5
_HIGH_CONFIDENCE = 0.9
_HIGH_ACCURACY = 0.9
_MAX_INTERVAL_WIDTH = 0.1  # A wider interval exceeds most differences between systems.


class Misclassification(NamedTuple):
    clip: ScoredClip
    predicted_label: str
    confidence: float
    label_probability: float


class Recommendation(NamedTuple):
    action: str
    reason: str
    section_id: str = ""  # the HTML anchor to link to
    command: str = ""


class Overview(NamedTuple):
    findings: dict[str, str]  # by heading
    recommendations: list[Recommendation]


class _ClassRecall(NamedTuple):
    name: str
    metrics: SubsetMetrics  # Its accuracy is the class's recall.
    group_count: int
    confused_class: str  # the most frequent incorrect prediction
    confusion_count: int
    reverse_confusion_count: int  # clips of `confused_class` that are predicted as `name`


def write_report(workdir: Path, output_directory: Path | None = None) -> None:
    """Writes `report.html`, `figures/` and review tables to `output_directory` or `workdir`."""
    output_directory = output_directory or workdir
    complete_run = runs.read_run(workdir, finished=False)
    run = select_random_sample(complete_run)
    results = compute_results(run)
    test_scores = [fold.test for fold in run.folds] if results["accuracy"] is not None else []
    evaluation_scores = [] if run.evaluation is None else [run.evaluation]

    # Labels are reviewed regardless of how their clips were chosen.
    reviews = rank_labels([fold.test for fold in complete_run.folds], run.classes)
    write_review_tables(complete_run, workdir, output_directory)

    writer = FigureWriter(output_directory / "figures", results["notices"])
    overview, class_rows, robustness_table = None, [], []
    if test_scores:
        rows = collect_predictions(test_scores, run.classes)
        class_rows = _build_class_rows(rows, run.classes)
        overview = build_overview(results, rows, reviews, run.config.get("system", ""))
        figures.plot_confusion_matrix(writer, "confusion", rows, run.classes)
        figures.plot_confusion_grid(writer, run, list(results["members"]))
        figures.plot_reliability_diagram(writer, rows)
    if _get_evaluation_accuracy(results) is not None:
        rows = collect_predictions(evaluation_scores, run.classes)
        figures.plot_confusion_matrix(writer, "evaluation_confusion", rows, run.classes)
    figures.plot_training_curves(writer, run)
    figures.plot_duplication(writer, run)
    figures.plot_input_influence(writer, run)
    figures.plot_feature_vector_accuracies(writer, run)
    if layer_figures.has_layers(results):
        layer_figures.plot_run_layers(writer, run, results)
    if (robustness_path := output_directory / commit.ROBUSTNESS_OUTPUTS.index_file).is_file():
        robustness = files.read_json(robustness_path)
        figures.plot_robustness(writer, robustness)
        robustness_table = tables.build_robustness_table(robustness)

    probable_errors = [review for review in reviews if (review.error_probability or 0) > 0.5]
    page_directory = commit.get_run_directory(workdir)
    formatting.write_page(
        output_directory / "report.html",
        "run.html",
        results=results,
        overview=overview,
        reviews=probable_errors[:_MAX_REVIEW_COUNT],
        build_audio_urls=functools.partial(build_audio_urls, page_directory=page_directory),
        notices=results["notices"],
        figures=writer.data_uris,
        class_rows=class_rows,
        max_grid_fold_count=figures.MAX_GRID_FOLD_COUNT,
        test_errors=find_confident_errors(test_scores, run.classes),
        evaluation_errors=find_confident_errors(evaluation_scores, run.classes),
        accuracy_table=tables.build_accuracy_table(results) if test_scores else [],
        robustness_table=robustness_table,
        sound_table=_build_sound_table(run),
        hyperparameter_table=_build_fold_table(results, "chosen"),
        fusion_table=_build_fold_table(results, "fusion"),
        config=files.flatten_keys(run.config),
        has_submission=(workdir / "submission").is_dir(),
    )


def find_confident_errors(
    fold_scores: Sequence[Scores], classes: Sequence[str]
) -> list[Misclassification]:
    """Returns the most confident misclassifications, one per clip. Many are label errors."""
    errors = []
    for scores in fold_scores:
        labels = get_label_indices(scores, classes)
        indices = np.flatnonzero((scores.predicted != labels) & (labels >= 0))
        confidences = scores.probabilities[indices, scores.predicted[indices]]
        order = np.argsort(-confidences, kind="stable")
        for index in indices[order[:_MAX_MISCLASSIFICATION_COUNT]]:
            clip, prediction = scores.clips[index], scores.predicted[index]
            probabilities = scores.probabilities[index, [prediction, labels[index]]].tolist()
            errors.append(Misclassification(clip, classes[prediction], *probabilities))
    error_by_clip: dict[tuple[str, str, str | None], Misclassification] = {}
    for error in sorted(errors, key=lambda error: -error.confidence):
        error_by_clip.setdefault(error.clip.key, error)
    return list(error_by_clip.values())[:_MAX_MISCLASSIFICATION_COUNT]


def build_audio_urls(clip: ScoredClip, page_directory: Path) -> list[str]:
    """Returns a relative URL, valid if run and data move together, and an absolute fallback."""
    if clip.path is None:
        return []
    urls = [Path(clip.path).as_uri()] if Path(clip.path).is_absolute() else []
    with contextlib.suppress(ValueError):  # Windows has no relative paths between drives.
        relative_path = Path(os.path.relpath(clip.path, page_directory)).as_posix()
        urls.insert(0, quote(os.fsencode(relative_path)))
    if not clip.has_time_range:
        return urls
    # Media fragments do not allow exponent notation.
    fragment = f"#t={clip.start_s or 0:.3f}" + ("" if clip.end_s is None else f",{clip.end_s:.3f}")
    return [url + fragment for url in urls]


def _build_class_rows(rows: LabelledPredictions, classes: Sequence[str]) -> list[dict[str, object]]:
    confusion = rows.compute_confusion_matrix()
    supports, errors = confusion.sum(axis=1), confusion - np.diag(confusion.diagonal())
    columns = {
        "recall": metrics.compute_recall(confusion),
        "precision": metrics.compute_precision(confusion),
        "f_measure": metrics.compute_f_measure(confusion),
    }
    return [
        {
            "name": name,
            "clip_count": int(supports[index]),
            **{key: float(columns[key][index]) if supports[index] else None for key in columns},
            "confused_class": classes[errors[index].argmax()],
            "confusion_count": int(errors[index].max()),
        }
        for index, name in enumerate(classes)
    ]


def _build_fold_table(results: Results, key: Literal["chosen", "fusion"]) -> tables.Table:
    """Returns the nested values under `key` with one column per fold, or [] if there are none."""
    columns = [files.flatten_keys(fold[key] or {}) for fold in results["folds"]]
    rows = [
        [name, *(formatting.format_config_value(column.get(name)) for column in columns)]
        for name in dict.fromkeys(name for column in columns for name in column)
    ]
    return [["", *(f"fold {fold['fold']}" for fold in results["folds"])], *rows] if rows else []


def _build_sound_table(run: Run) -> tables.Table:
    """Returns each class's most distinctive AudioSet sounds over all folds, or []."""
    margins: dict[str, Counter[str]] = {}
    for fold in run.folds:
        for index, sounds in enumerate(fold.details.get("sounds", ())):
            margins.setdefault(fold.details["classes"][index], Counter()).update(sounds)
    rows = [
        [name, "; ".join(sound for sound, _ in margins[name].most_common(_MAX_SOUNDS_PER_CLASS))]
        for name in run.classes
        if name in margins
    ]
    return [["class", "sounds that score higher than in the other classes"], *rows] if rows else []


def build_overview(
    results: Results, rows: LabelledPredictions, reviews: Sequence[LabelReview], system_name: str
) -> Overview:
    """Returns the report's opening section from `rows`, the predictions on the test sets."""
    class_recall = _find_lowest_recall_class(rows, results["classes"])
    majority_accuracy = float(np.bincount(rows.labels).max() / len(rows.labels))
    findings = {
        "Accuracy": _describe_accuracy(results, majority_accuracy),
        "Uncertainty": _describe_uncertainty(results, rows),
        "Lowest recall": _describe_lowest_recall_class(class_recall),
    }
    recommendations = [
        *_recommend_validity_checks(results, majority_accuracy),
        *_recommend_label_review(reviews, len(results["classes"])),
        *_recommend_class_data(class_recall),
        *_recommend_subset_data(results),
        *_recommend_commands(results, system_name),
    ]
    return Overview(findings, recommendations)


def _get_evaluation_accuracy(results: Results) -> float | None:
    return results["evaluation"]["accuracy"] if results["evaluation"] else None


def _describe_accuracy(results: Results, majority_accuracy: float) -> str:
    is_held_out = not (results["optimistic"] or results["heard_clips"])
    text = (
        f"The model classifies {format_percent(results['accuracy'])}% of the "
        f"{'held-out ' if is_held_out else ''}test clips correctly. "
        f"The majority-class baseline is {format_percent(majority_accuracy)}%."
    )
    if results["optimistic"]:
        text += " The test set was also the validation set, so expect lower accuracy on new data."
    if unseen_metrics := results["unheard_groups"]:
        text += f" Accuracy on unseen groups is {format_percent(unseen_metrics['accuracy'])}%."
    elif results["heard_clips"]:
        text += " Every test group was seen in training, so expect lower accuracy on new groups."
    if (accuracy := _get_evaluation_accuracy(results)) is not None:
        text += f" Accuracy on the evaluation set is {format_percent(accuracy)}%."
    return text


def _describe_uncertainty(results: Results, rows: LabelledPredictions) -> str:
    text = "All test clips are from one group, so there is no confidence interval."
    if interval := results["accuracy_interval"]:
        text = (
            f"For new recordings from the same distribution, the 95% confidence interval is "
            f"{formatting.format_interval(interval)}%, estimated from "
            f"{format_count(results['groups'] or 0, 'group')}."
        )
    confidences = rows.probabilities[np.arange(len(rows.labels)), rows.predictions]
    if (is_confident := confidences >= _HIGH_CONFIDENCE).any():
        text += (
            f" The model's confidence is at least {_HIGH_CONFIDENCE:.0%} for "
            f"{is_confident.sum():,} of {format_count(len(confidences), 'clip')}, and "
            f"{format_percent(rows.is_correct[is_confident].mean())}% of those are correct."
        )
    return text


def _find_lowest_recall_class(
    rows: LabelledPredictions, classes: Sequence[str]
) -> _ClassRecall | None:
    """Returns the class with the lowest recall, breaking ties by the number of errors."""
    if rows.is_correct.all():
        return None
    supports, error_counts = np.bincount(rows.labels), np.bincount(rows.labels, ~rows.is_correct)
    label = int(np.lexsort((error_counts, error_counts / np.maximum(supports, 1)))[-1])
    class_rows = rows.select_clips(rows.labels == label)
    confusion_counts = np.bincount(class_rows.predictions[~class_rows.is_correct])
    confused_label = int(confusion_counts.argmax())
    return _ClassRecall(
        classes[label],
        compute_subset_metrics(class_rows),
        len(np.unique(class_rows.groups)),
        classes[confused_label],
        int(confusion_counts.max()),
        int(((rows.labels == confused_label) & (rows.predictions == label)).sum()),
    )


def _describe_lowest_recall_class(class_recall: _ClassRecall | None) -> str:
    if class_recall is None:
        return "None: every test clip is classified correctly."
    recall, interval = class_recall.metrics["accuracy"], class_recall.metrics["accuracy_interval"]
    return (
        f"{_quote_name(class_recall.name)}, with {format_percent(recall)}% recall on "
        f"{format_count(class_recall.metrics['clips'], 'clip')}"
        f"{f' ({describe_interval(interval)})' if interval else ''}. It is most often "
        f"misclassified as {_quote_name(class_recall.confused_class)} "
        f"({format_count(class_recall.confusion_count, 'time')})."
    )


def _recommend_validity_checks(
    results: Results, majority_accuracy: float
) -> Iterator[Recommendation]:
    if results["synthetic"]:
        yield Recommendation("Use real recordings.", "Synthetic scenes only test the software.")
    if warnings := results["warnings"]:
        reason = f"The results may be affected by {format_count(len(warnings), 'warning')}."
        yield Recommendation("Read the warnings.", reason, "data")
    lower, upper = results["accuracy_interval"] or (0.0, 1.0)
    if results["accuracy_interval"] and lower <= majority_accuracy < 1:
        reason = "The accuracy is not significantly above the majority-class baseline."
        yield Recommendation("Check that the classes are audibly distinct.", reason, "errors")
    if upper - lower > _MAX_INTERVAL_WIDTH:
        yield Recommendation(
            "Test on more recordings.",
            f"With {format_count(results['groups'] or 0, 'group')} the estimate is imprecise. Four "
            "times as many groups roughly halve the confidence interval; more clips per group have "
            "little effect.",
        )


def _recommend_label_review(
    reviews: Sequence[LabelReview], class_count: int
) -> Iterator[Recommendation]:
    if clip_count := count_probable_errors(reviews, class_count):
        reason = (
            f"There is strong evidence against the label of {format_count(clip_count, 'clip')}. "
            "Listen to the first rows of review.tsv, and correct only the errors that you confirm."
        )
        yield Recommendation("Review the probable label errors.", reason, "review")


def _recommend_class_data(class_recall: _ClassRecall | None) -> Iterator[Recommendation]:
    if class_recall is None:
        return
    if class_recall.metrics["accuracy"] >= _HIGH_ACCURACY:
        reason = f"Every class has a recall of at least {_HIGH_ACCURACY:.0%}."
        yield Recommendation("Listen to the misclassified clips.", reason, "errors")
        return
    reason = (
        f"Its test clips come from {format_count(class_recall.group_count, 'group')}. New "
        "recording sites improve generalisation more than additional clips from the same sites."
    )
    mutual_count = min(class_recall.confusion_count, class_recall.reverse_confusion_count)
    if mutual_count >= max(2, class_recall.metrics["clips"] / 10):
        reason += (
            f" It is confused with {_quote_name(class_recall.confused_class)} in both directions: "
            "merge the two classes if you do not need to distinguish them."
        )
    yield Recommendation(f"Record more of {_quote_name(class_recall.name)}.", reason, "errors")


def _recommend_subset_data(results: Results) -> Iterator[Recommendation]:
    """Reports the device or column value whose accuracy is most clearly below the overall one."""
    overall_lower_bound = (results["accuracy_interval"] or [0.0])[0]
    candidates = [
        (interval[1], column, category, subset)
        for column, subsets in [("device", results["devices"]), *results["columns"].items()]
        for category, subset in subsets.items()
        if category not in (BLANK_CATEGORY, OTHER_CATEGORY)
        # Requiring disjoint intervals limits false positives from multiple comparisons.
        if (interval := subset["accuracy_interval"]) and interval[1] < overall_lower_bound
    ]
    if candidates:
        _, column, category, subset = min(candidates, key=lambda candidate: candidate[0])
        reason = (
            f"Accuracy is {format_percent(subset['accuracy'])}% on "
            f"{format_count(subset['clips'], 'such clip')} and "
            f"{format_percent(results['accuracy'])}% overall. Add similar training data, unless "
            "the class distribution explains the difference."
        )
        action = f"Inspect the clips whose {_quote_name(column)} is {_quote_name(category)}."
        yield Recommendation(action, reason, "columns")


def _recommend_commands(results: Results, system_name: str) -> Iterator[Recommendation]:
    has_low_accuracy = (results["accuracy"] or 0) < _HIGH_ACCURACY
    if has_low_accuracy and not results["synthetic"] and is_superseded(system_name):
        action, reason = "Try the recommended model.", "It is usually more accurate."
        command = "asc-jax --config=scenes --config.data.source=DATA"
        yield Recommendation(action, reason, command=command)
    if results["folding"] == "none" or _get_evaluation_accuracy(results) is not None:
        action = "If this accuracy is sufficient, use the model."
        reason = "These results apply only to audio from the same distribution as the test clips."
        command = "asc-jax predict --model=RUN AUDIO"
    else:
        action = "Evaluate on labelled audio from the target domain."
        reason = "Other microphones and sites can reduce accuracy beyond the confidence interval."
        command = "asc-jax evaluate --model=RUN DATA"
    yield Recommendation(action, reason, command=command)


def _quote_name(name: str) -> str:
    return f"“{formatting.sanitise_text(name, 80)}”"
