"""Figures 4 to 9 of Singh et al. (2018), for one or several layer-wise runs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asc_jax import metrics
from asc_jax.analysis import results
from asc_jax.analysis.records import ComparedSystem, EvaluationResults, Results, SeedAverages
from asc_jax.report import plotting
from asc_jax.report.formatting import FUSION_RULE_LABELS
from asc_jax.report.plotting import FigureWriter, get_colour
from asc_jax.storage.files import flatten_keys, hash_json
from asc_jax.storage.outcomes import Run
from asc_jax.systems.registry import get_method_labels

_PRE_ACTIVATION_PREFIX = "p-conv"

type _EnsembleMetrics = Results | EvaluationResults | SeedAverages


def has_layers(record: Results | ComparedSystem) -> bool:
    return record["member_kind"] == "layer" and len(record["members"]) > 1


def plot_run_layers(writer: FigureWriter, run: Run, run_results: Results) -> None:
    """Plots all layer-wise figures of one run."""
    method = _describe_method(flatten_keys(run.config), run_results["name"])
    series = {f"single layer: {method}": run_results["members"]}
    rule = run_results["fusion_rule"]
    rule_accuracies = _get_rule_accuracies(run_results, rule)
    references = {FUSION_RULE_LABELS[name]: value for name, value in rule_accuracies.items()}
    _plot_accuracy_by_layer(writer, "layers", series, references)
    _plot_f_measures(writer, run)
    _plot_cumulative_accuracies(writer, run)
    splits: dict[str, _EnsembleMetrics] = {"test sets": run_results}
    if (evaluation := run_results["evaluation"]) and evaluation["members"]:
        splits["evaluation set"] = evaluation
    _plot_fusion_accuracies(writer, "fusion", splits, dict.fromkeys(splits, rule))


def plot_comparison_layers(
    writer: FigureWriter, systems: Sequence[ComparedSystem], first_run: Run
) -> None:
    """Plots all layer-wise figures of a comparison. Figures 5 and 7 show only `first_run`."""
    for component in ("pooling", "classifier"):
        # Each figure compares systems that differ in this component alone.
        groups: dict[str, list[ComparedSystem]] = {}
        for system in systems:
            config = system["settings"]
            backbone = {key: value for key, value in config.items() if key.startswith("backbone.")}
            other_labels = get_method_labels(config) | {component: ""}
            group_key = hash_json([other_labels, backbone, system["optimistic"]])
            groups.setdefault(group_key, []).append(system)
        figure_numbers = itertools.count(1)
        for group in groups.values():
            if len({get_method_labels(system["settings"]).get(component) for system in group}) > 1:
                labelled_systems = _label_systems(group).items()
                series = {label: system["members"] for label, system in labelled_systems}
                _plot_accuracy_by_layer(writer, f"{component}s_{next(figure_numbers)}", series, {})
    _plot_f_measures(writer, first_run)
    _plot_cumulative_accuracies(writer, first_run)
    systems_by_label = _label_systems(systems)
    rules = {label: system["fusion_rule"] for label, system in systems_by_label.items()}
    _plot_fusion_accuracies(writer, "fusion", systems_by_label, rules)
    evaluations = {
        label: evaluation
        for label, system in systems_by_label.items()
        if (evaluation := system["evaluation"]) and evaluation["members"]
    }
    if evaluations:
        _plot_fusion_accuracies(writer, "evaluation_fusion", evaluations, rules)


def compute_cumulative_accuracies(run: Run, *, include_pre_activation: bool) -> dict[str, float]:
    """Returns, for each layer, the accuracy of the summed scores of all layers up to it."""
    fold_accuracies = []
    for fold in run.folds:
        mask = [
            include_pre_activation or not name.startswith(_PRE_ACTIVATION_PREFIX)
            for name in fold.member_names
        ]
        names = list(itertools.compress(fold.member_names, mask))
        scores = fold.test.members[mask].cumsum(axis=0)
        labels = results.get_label_indices(fold.test, run.classes)
        fold_accuracies.append(results.compute_member_accuracies(names, scores, labels))
    return results.average_by_key(fold_accuracies)


def compute_layer_f_measures(run: Run) -> dict[str, np.ndarray]:
    """Returns each layer's F-measure by class, averaged over the folds that test it, or NaN."""
    totals: dict[str, np.ndarray] = {}
    for fold in run.folds:
        labels = results.get_label_indices(fold.test, run.classes)
        for name, scores in zip(fold.member_names, fold.test.members, strict=True):
            confusion = metrics.confusion_matrix(
                labels=labels, predictions=scores.argmax(axis=-1), class_count=len(run.classes)
            )
            f_measures = metrics.compute_f_measure(confusion)
            has_support = confusion.sum(axis=1) > 0
            totals[name] = totals.get(name, 0) + np.stack([f_measures, has_support])
    return {
        name: sums / np.where(fold_counts > 0, fold_counts, np.nan)
        for name, (sums, fold_counts) in totals.items()
    }


def _plot_accuracy_by_layer(
    writer: FigureWriter,
    name: str,
    series: Mapping[str, Mapping[str, float]],
    references: Mapping[str, float],
) -> None:
    """Plots figure 4 or 6: one line per series, and a horizontal line per reference accuracy."""
    layers = list(dict.fromkeys(layer for accuracies in series.values() for layer in accuracies))
    with writer.create_figure(name, 3.6) as figure:
        axes = figure.subplots()
        for index, accuracies in enumerate(series.values()):
            positions = [layers.index(layer) for layer in accuracies]
            percentages = [100 * accuracy for accuracy in accuracies.values()]
            axes.plot(positions, percentages, "osD^v"[index % 5] + "-")
        for index, accuracy in enumerate(references.values()):
            colour = get_colour(len(series) + index)
            axes.axhline(100 * accuracy, lw=1.3, c=colour, ls=("--", ":")[index % 2])
        plotting.set_column_labels(axes, layers)
        plotting.add_legend(axes, axes.lines, [*series, *references])
        axes.set(ylabel="accuracy, %")
        axes.grid(axis="y")


def _plot_cumulative_accuracies(writer: FigureWriter, run: Run) -> None:
    """Plots figure 7."""
    all_layers = compute_cumulative_accuracies(run, include_pre_activation=True)
    post_activation_layers = compute_cumulative_accuracies(run, include_pre_activation=False)
    series = {"all layers up to this depth": all_layers}
    if 0 < len(post_activation_layers) < len(all_layers):
        series[f"without the {_PRE_ACTIVATION_PREFIX} layers"] = post_activation_layers
    _plot_accuracy_by_layer(writer, "cumulative", series, {})


def _plot_f_measures(writer: FigureWriter, run: Run) -> None:
    """Plots figure 5, extended to every layer."""
    f_measures, class_count = compute_layer_f_measures(run), len(run.classes)
    percentages = 100 * np.stack(list(f_measures.values()), axis=1)
    height_inches = plotting.get_rows_height_inches(class_count) + 1.1
    with writer.create_figure("f_measure", height_inches) as figure:
        axes = figure.subplots()
        image = plotting.draw_heatmap(axes, percentages, vmax=100)
        plotting.set_column_labels(axes, list(f_measures))
        plotting.set_class_labels(axes, run.classes)
        if class_count <= 20:
            is_defined = np.isfinite(percentages)
            plotting.annotate_cells(axes, percentages, is_defined, is_dark_cell=percentages > 55)
        figure.colorbar(image, label="F-measure, %", pad=0.02)


def _plot_fusion_accuracies(
    writer: FigureWriter,
    name: str,
    systems: Mapping[str, _EnsembleMetrics],
    rules: Mapping[str, str],
) -> None:
    """Plots figure 8 or 9: each system's best layer, and its accuracy under each fusion rule."""
    best_accuracies = [max(system["members"].values()) for system in systems.values()]
    series = {"best layer (oracle selection)": best_accuracies}
    rows = [_get_rule_accuracies(system, rules[label]) for label, system in systems.items()]
    has_learned_rule = any("learned" in row for row in rows)
    for rule in ("vote", "sum", "learned") if has_learned_rule else ("vote", "sum"):
        series[FUSION_RULE_LABELS[rule]] = [row.get(rule, np.nan) for row in rows]
    bar_height = 0.8 / len(series)
    with writer.create_figure(name, 0.25 * len(series) * len(systems) + 1.0) as figure:
        axes = figure.subplots()
        colours = (plotting.LIGHT_GREY, get_colour(1), get_colour(0), get_colour(2))
        for index, (values, colour) in enumerate(zip(series.values(), colours, strict=False)):
            positions = np.arange(len(systems)) + (index - (len(series) - 1) / 2) * bar_height
            bars = axes.barh(positions, 100 * np.array(values), 0.9 * bar_height, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=3, size=8)
        plotting.set_row_labels(axes, list(systems), max_length=48)
        plotting.add_legend(axes, axes.containers, list(series))
        axes.set(xlim=(0, 100), xlabel="accuracy, %")
        axes.invert_yaxis()
        axes.grid(axis="x")


def _get_rule_accuracies(record: _EnsembleMetrics, rule: str) -> dict[str, float]:
    """Returns the accuracy under "sum" and "vote", and under `rule` if it is "learned"."""
    return record["fusion_rules"] | ({rule: record["accuracy"] or 0} if rule == "learned" else {})


def _label_systems(systems: Sequence[ComparedSystem]) -> dict[str, ComparedSystem]:
    """Keys `systems` by method if that is unique, and otherwise by name."""
    labels = [
        _describe_method(system["settings"], system["name"]) + ", optimistic" * system["optimistic"]
        for system in systems
    ]
    if len(set(labels)) < len(systems):
        labels = [system["name"] for system in systems]
    return dict(zip(labels, systems, strict=True))


def _describe_method(flat_config: Mapping[str, Any], name: str) -> str:
    return ", ".join(get_method_labels(flat_config).values()) or name
