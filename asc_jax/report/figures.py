"""Figures of predictions, training curves and robustness, and the timeline of a recording."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from asc_jax import metrics
from asc_jax.analysis import results
from asc_jax.analysis.records import Robustness
from asc_jax.analysis.results import LabelledPredictions
from asc_jax.report import plotting
from asc_jax.report.formatting import sanitise_text
from asc_jax.report.plotting import (
    GREY,
    MAX_CLASS_LABEL_COUNT,
    TEXT_COLOUR,
    FigureWriter,
    get_colour,
)
from asc_jax.storage.commit import TIMELINE_PLOT_ID
from asc_jax.storage.outcomes import EpochMetrics, Run

MAX_GRID_FOLD_COUNT = 12
_MAX_GRID_MEMBER_COUNT = 4
_MAX_ANNOTATED_CLASS_COUNT = 25
_MAX_TIMELINE_CLASS_COUNT = 30
_TIMELINE_COLUMN_COUNT = 1200  # about one per pixel
_CURVE_LABELS = {
    "loss": "training loss",
    "tuning_loss": "validation loss",
    "tuning_accuracy": "validation accuracy, %",
    "rate": "learning rate",
}


def plot_confusion_matrix(
    writer: FigureWriter, name: str, rows: LabelledPredictions, classes: Sequence[str]
) -> None:
    class_count = len(classes)
    counts = rows.compute_confusion_matrix()
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    matrix_height = float(np.clip(0.33 * class_count, 2.4, 7.4))
    font_size = min(9, 340 / class_count)
    label_height = 0.008 * font_size * min(28, max(map(len, classes)))
    with writer.create_figure(name, matrix_height + label_height + 0.4) as figure:
        axes = figure.subplots()
        image = plotting.draw_heatmap(axes, percentages, vmax=100, gamma=0.6)
        axes.set_box_aspect(0.8 if class_count <= _MAX_ANNOTATED_CLASS_COUNT else 1)
        axes.set(xlabel="predicted class", ylabel="true class")
        if class_count <= MAX_CLASS_LABEL_COUNT:
            plotting.set_row_labels(axes, classes, font_size=font_size)
            plotting.set_column_labels(axes, classes, font_size=font_size, force_rotation=True)
        if class_count <= _MAX_ANNOTATED_CLASS_COUNT:
            plotting.annotate_cells(axes, counts, counts > 0, is_dark_cell=percentages > 42)
        figure.colorbar(image, axes.inset_axes((1.03, 0, 0.03, 1)), label="% of the true class")


def count_member_errors(run: Run, members: Sequence[str]) -> np.ndarray:
    """Returns off-diagonal counts, `[members + 1, folds, true, predicted]`, with fusion last."""
    class_count, folds = len(run.classes), run.folds[:MAX_GRID_FOLD_COUNT]
    # The entries of a member that is absent from a fold remain NaN.
    counts = np.full((len(members) + 1, len(folds), class_count, class_count), np.nan)
    for column, fold in enumerate(folds):
        labels = results.get_label_indices(fold.test, run.classes)
        member_predictions = zip(fold.member_names, fold.test.members.argmax(axis=-1), strict=False)
        all_predictions = [*map(dict(member_predictions).get, members), fold.test.predicted]
        for row, predictions in enumerate(all_predictions):
            if predictions is not None:
                counts[row, column] = metrics.confusion_matrix(
                    labels=labels, predictions=predictions, class_count=class_count
                )
    return counts * (1 - np.eye(class_count))


def plot_confusion_grid(writer: FigureWriter, run: Run, members: Sequence[str]) -> None:
    """Plots the errors by member and fold, as in figure 2 of Jung et al. (2017)."""
    members = members if 1 < len(members) <= _MAX_GRID_MEMBER_COUNT else []
    if not members and len(run.folds) < 2:
        return
    counts, class_count = count_member_errors(run, members), len(run.classes)
    rows = [*(sanitise_text(member, 18) for member in members), "result"]
    columns = [f"fold {fold.number}" for fold in run.folds[:MAX_GRID_FOLD_COUNT]]
    if len(rows) > len(columns):
        counts, rows, columns = counts.swapaxes(0, 1), columns, rows
    # All panels are tiled into one image, because each additional `Axes` is slow to lay out.
    padding = max(1, class_count // 12)
    stride = class_count + padding
    tiles = np.pad(counts, ((0, 0), (0, 0), (0, padding), (0, padding)), constant_values=np.nan)
    grid = tiles.swapaxes(1, 2).reshape(len(rows) * stride, -1)[:-padding, :-padding]
    panel_inches = min(7.4 / len(columns), 2.2)
    height, width = np.array(grid.shape) * panel_inches / stride
    with writer.create_figure("confusion_grid", height + 1.05) as figure:
        axes = plotting.add_fixed_axes(figure, width, height)
        max_count = max(1, int(np.nanmax(grid)))
        image = plotting.draw_heatmap(axes, grid, cmap="Oranges", vmax=max_count)
        centres = stride * np.arange(len(columns)) + (class_count - 1) / 2
        axes.set_xticks(centres, columns, weight="bold")
        axes.set_yticks(centres[: len(rows)], rows, rotation=90, va="center", weight="bold")
        axes.tick_params(labeltop=True, labelbottom=False)
        font_size = min(8, 64 * panel_inches / stride)
        if font_size >= 5.5:
            axes.tick_params(labelleft=False, labelright=True)
            for row, index in np.ndindex(len(rows), class_count):
                x, y = -0.5 - stride / 40, row * stride + index
                label = sanitise_text(run.classes[index], 22)
                axes.text(x, y, label, size=font_size, ha="right", va="center")
        colourbar_axes = axes.inset_axes((0, -0.22 / height, 0.4, 0.1 / height))
        ticks = sorted({0, max_count // 2, max_count})
        label = "misclassified clips"
        figure.colorbar(image, colourbar_axes, orientation="horizontal", label=label, ticks=ticks)


def plot_reliability_diagram(writer: FigureWriter, rows: LabelledPredictions) -> None:
    bins = metrics.reliability(rows.probabilities, rows.labels)
    has_clips = bins.clips > 0
    with writer.create_figure("reliability", 3.4) as figure:
        curve_axes, count_axes = figure.subplots(1, 2)
        curve_axes.plot([0, 100], [0, 100], "--", color=GREY, lw=1, label="perfectly calibrated")
        confidence, accuracy = 100 * bins.confidence[has_clips], 100 * bins.accuracy[has_clips]
        curve_axes.plot(confidence, accuracy, "o-", clip_on=False, label="this run")
        curve_axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="confidence, %", ylabel="accuracy, %")
        plotting.add_legend(curve_axes, *curve_axes.get_legend_handles_labels())
        curve_axes.grid()
        bin_width = 100 / len(has_clips)
        count_axes.bar(bin_width * (np.arange(len(has_clips)) + 0.5), bins.clips, 0.92 * bin_width)
        count_axes.set(xlim=(0, 100), xlabel="confidence, %", ylabel="clips")
        count_axes.locator_params(axis="y", integer=True)
        count_axes.grid(axis="y")


def plot_training_curves(writer: FigureWriter, run: Run) -> None:
    """Plots one line per member and fold. The refit on the development set is dashed."""
    history = [row for fold in run.folds for row in fold.history]
    keys = [key for key in _CURVE_LABELS if any(row.get(key) is not None for row in history)]
    if not keys:
        return
    members = list(dict.fromkeys(row["member"] for row in history))
    grid_shape = (2, 2) if len(keys) == 4 else (1, len(keys))
    with writer.create_figure("training", 2.5 * grid_shape[0] + 0.3) as figure:
        panels = figure.subplots(*grid_shape, squeeze=False).ravel()
        for axes, key in zip(panels, keys, strict=True):
            for index, member in enumerate(members):
                for fold in run.folds:
                    member_history = [row for row in fold.history if row["member"] == member]
                    _draw_curves(axes, member_history, key, get_colour(index))
            axes.set(xlabel="epoch", ylabel=_CURVE_LABELS[key])
            axes.locator_params(axis="x", integer=True)
            axes.grid(axis="y")
        handles = [panels[0].plot([], c=get_colour(index))[0] for index in range(len(members))]
        if any(row["phase"] == "refit" for row in history):
            handles += panels[0].plot([], "--", c=GREY)
            members.append("refit")
        plotting.add_legend(panels[0], handles, members)


def _draw_curves(axes: Axes, history: Sequence[EpochMetrics], key: str, colour: str) -> None:
    scale = 100 if key == "tuning_accuracy" else 1
    for phase, line_style in (("tuning", "-"), ("refit", "--")):
        if rows := [row for row in history if row["phase"] == phase and row.get(key) is not None]:
            epochs = [row["epoch"] for row in rows]
            values = np.array([row.get(key) for row in rows])
            style = line_style if len(rows) > 1 else "o"
            axes.plot(epochs, values * scale, style, c=colour, lw=1.1, alpha=0.75)


def plot_duplication(writer: FigureWriter, run: Run) -> None:
    """Plots the duplicated fraction of each class after each epoch, averaged over folds."""
    rows = [row for fold in run.folds for row in fold.history if row.get("duplication")]
    if not rows:
        return
    # The refit reuses the fractions of the validation phase.
    rows = [row for row in rows if row["phase"] == rows[0]["phase"]]
    members = list(dict.fromkeys(row["member"] for row in rows))
    first_epoch, last_epoch = min(row["epoch"] for row in rows), max(row["epoch"] for row in rows)
    class_count = len(run.classes)
    sums = np.zeros((len(members), class_count, last_epoch - first_epoch + 1))
    fold_counts = np.zeros_like(sums)
    for row in rows:
        index = np.s_[members.index(row["member"]), :, row["epoch"] - first_epoch]
        sums[index] += row["duplication"]
        fold_counts[index] += 1
    percentages = 100 * sums / np.where(fold_counts > 0, fold_counts, np.nan)
    max_percentage = max(1, np.nanmax(percentages))
    extent = (first_epoch - 0.5, last_epoch + 0.5, class_count - 0.5, -0.5)
    height_inches = plotting.get_rows_height_inches(class_count) + 1.0
    with writer.create_figure("duplication", height_inches) as figure:
        panels = figure.subplots(1, len(members), squeeze=False)[0]
        for axes, member, values in zip(panels, members, percentages, strict=True):
            image = plotting.draw_heatmap(axes, values, max_percentage, extent=extent)
            axes.set(title=sanitise_text(member), xlabel="epoch", yticks=[])
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        plotting.set_class_labels(panels[0], run.classes)
        figure.colorbar(image, ax=panels, label="duplicated, %", pad=0.02)


def plot_input_influence(writer: FigureWriter, run: Run) -> None:
    """Plots each input's mean absolute first-layer weight: equation 2 of Jung et al. (2017)."""
    folds = [fold.details for fold in run.folds if fold.details.get("input_influence")]
    if not folds:
        return
    members = list(dict.fromkeys(name for fold in folds for name in fold["input_influence"]))
    mel_input_count = folds[0]["mel_inputs"]
    with writer.create_figure("input_influence", 1.2 * len(members) + 1.4) as figure:
        panels = figure.subplots(len(members), sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, member in zip(panels, members, strict=True):
            # The i-vector dimension may differ between folds.
            rows = [fold["input_influence"].get(member, []) for fold in folds]
            weights = np.nanmean(list(itertools.zip_longest(*rows, fillvalue=np.nan)), axis=1)
            for index, inputs in enumerate(np.split(np.arange(len(weights)), [mel_input_count])):
                if len(inputs):
                    label = ("log-mel inputs", "i-vector inputs")[index]
                    axes.plot(inputs, weights[inputs], c=get_colour(index), lw=0.8, label=label)
                    mean_weight = weights[inputs].mean()
                    axes.hlines(mean_weight, inputs[0], inputs[-1], TEXT_COLOUR, lw=1, zorder=3)
            axes.set(ylabel=sanitise_text(member))
            axes.margins(x=0.005)
            axes.grid(axis="y")
        panels[-1].set(xlabel="input", ylim=(0, 1.1 * panels[-1].get_ylim()[1]))
        figure.supylabel("mean absolute weight", size=9)
        plotting.add_legend(panels[0], *panels[0].get_legend_handles_labels())


def plot_feature_vector_accuracies(writer: FigureWriter, run: Run) -> None:
    """Plots the accuracy of each feature vector, averaged over folds. The last bar uses all."""
    folds = [fold.details["taps"] for fold in run.folds if fold.details.get("taps")]
    if not folds:
        return
    accuracies = results.average_by_key(folds)
    height_inches = plotting.get_rows_height_inches(len(accuracies)) * 1.2 + 0.7
    with writer.create_figure("taps", height_inches) as figure:
        axes = figure.subplots()
        colours = [plotting.LIGHT_GREY] * (len(accuracies) - 1) + [get_colour(0)]
        widths = [100 * accuracy for accuracy in accuracies.values()]
        axes.bar_label(axes.barh(range(len(widths)), widths, color=colours), fmt="%.0f", padding=3)
        plotting.set_row_labels(axes, list(accuracies), max_length=40, font_size=8)
        axes.set(xlim=(0, 105), ylim=(len(widths) - 0.4, -0.6), xlabel="accuracy, %")
        axes.grid(axis="x")


def plot_robustness(writer: FigureWriter, robustness: Robustness) -> None:
    conditions = robustness["conditions"]
    with writer.create_figure("robustness", 0.3 * len(conditions) + 1.0) as figure:
        accuracy_axes, difference_axes = panels = figure.subplots(1, 2, sharey=True)
        for row, condition in enumerate(conditions):
            accuracy, interval = condition["accuracy"], condition["accuracy_interval"]
            plotting.draw_error_bar(accuracy_axes, row, accuracy, interval, get_colour(0))
            if row:
                difference, interval = condition["difference"], condition["difference_interval"]
                colour = get_colour(1) if interval and interval[1] < 0 else GREY
                plotting.draw_error_bar(difference_axes, row, difference, interval, colour)
        plotting.set_row_labels(accuracy_axes, [condition["name"] for condition in conditions])
        plotting.label_error_bar_panels(panels, len(conditions), "unperturbed audio")


def plot_timeline(
    path: Path,
    name: str,
    classes: Sequence[str],
    start_s: Sequence[float] | np.ndarray,
    end_s: Sequence[float] | np.ndarray,
    probabilities: np.ndarray,  # [windows, classes], in time order
    *,
    notices: Sequence[str] = (),
) -> None:
    """Plots class probabilities over time. Only an SVG `path` supports labels in any script."""
    edges_s, columns = resample_timeline(*map(np.asarray, (start_s, end_s, probabilities)))
    class_indices = np.sort(
        np.argsort(-columns.max(axis=0), kind="stable")[:_MAX_TIMELINE_CLASS_COUNT]
    )
    columns, row_count, last_s = columns[:, class_indices], len(class_indices), edges_s[-1]
    unit, unit_s = ("h", 3600) if last_s > 7200 else ("min", 60) if last_s > 180 else ("s", 1)
    times = edges_s / unit_s
    title = sanitise_text(name, 70)
    if row_count < len(classes):
        title += f" (the {row_count} most probable of {len(classes)} classes)"
    height_inches = plotting.get_rows_height_inches(row_count) + 1.4
    with plotting.create_figure(path, height_inches, notices) as figure:
        figure.set_gid(TIMELINE_PLOT_ID)
        axes = figure.subplots()
        extent = (times[0], times[-1], row_count - 0.5, -0.5)
        image = plotting.draw_heatmap(axes, 100 * columns.T, vmax=100, extent=extent)
        predictions = columns.argmax(axis=1)
        starts = np.flatnonzero(np.diff(predictions, prepend=-1))
        ends = np.append(starts[1:], len(predictions))
        line = axes.hlines(predictions[starts], times[starts], times[ends], get_colour(4), lw=2.5)
        plotting.set_class_labels(axes, [classes[index] for index in class_indices])
        plotting.add_legend(axes, [line], ["top class"], loc="lower right", bbox_to_anchor=(1, 1))
        axes.set(title=title, xlabel=f"time, {unit}")
        figure.colorbar(image, label="probability, %", pad=0.02)


def resample_timeline(
    start_s: np.ndarray, end_s: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns uniform time edges, `[columns + 1]`, and probabilities, `[columns, classes]`."""
    edges = np.linspace(start_s[0], max(end_s[-1], start_s[0] + 1e-3), _TIMELINE_COLUMN_COUNT + 1)
    centres = (start_s + end_s) / 2
    column_centres = (edges[1:] + edges[:-1]) / 2
    nearest_windows = np.searchsorted((centres[1:] + centres[:-1]) / 2, column_centres)
    boundaries = np.searchsorted(centres, edges)
    cumulative_sums = np.pad(np.cumsum(probabilities, axis=0, dtype=float), ((1, 0), (0, 0)))
    counts = np.diff(boundaries)[:, None]
    means = np.diff(cumulative_sums[boundaries], axis=0) / np.maximum(counts, 1)
    # A column is the mean of the windows centred in it, or the nearest window if there are none.
    return edges, np.where(counts > 0, means, probabilities[nearest_windows])
