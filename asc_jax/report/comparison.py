"""Writes the outputs of `compare` and `sweep`: a comparison of runs, or a model selection."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asc_jax.analysis import records
from asc_jax.analysis.choice import choose
from asc_jax.analysis.comparison import compare_runs, format_system_title
from asc_jax.analysis.records import Choice, ComparedSystem, Comparison
from asc_jax.errors import UserError
from asc_jax.report import formatting, latex, layer_figures, plotting, tables
from asc_jax.report.plotting import GREY, FigureWriter, get_colour
from asc_jax.storage import commit, files
from asc_jax.storage.outcomes import Complexity, Run
from asc_jax.storage.tables import escape_formula, write_tsv

_NO_SELECTION_NOTICE = (
    "No row is marked as the best, because the runs have no common validation set distinct from "
    "their test sets."
)
_MAX_LEGEND_ENTRY_COUNT = 7  # the number of colours


def write_comparison(
    output_directory: Path,
    runs: Mapping[str, Run],
    *,
    published: Mapping[str, str] | None = None,  # published accuracies, by run key or system name
) -> str:
    """Writes `comparison.html`, `.json`, `.tsv`, `.tex` and figures. Returns a text summary."""
    comparison = compare_runs(runs)
    for system in comparison["systems"]:
        texts = ((published or {}).get(key) for key in (*system["runs"], system["name"]))
        system["published"] = next(filter(None, texts), None)
    with commit.commit_directory(output_directory, commit.COMPARISON_OUTPUTS) as staging_directory:
        _write_comparison_files(staging_directory, comparison, runs)
    return tables.format_comparison_summary(comparison)


def write_sweep_comparison(
    output_directory: Path,
    runs: Mapping[str, Run],
    grid_values: Mapping[str, dict[str, Any]],  # by run key, and then by config key
    *,
    by: str,
) -> Comparison:
    """Writes the files of `write_comparison`, with the selection on the validation sets."""

    def rename_run(key: str) -> Run:
        values = {name: value for name, value in grid_values[key].items() if name != "name"}
        metadata = runs[key].metadata.copy()
        metadata["name"] = format_system_title(metadata["name"], values, [*grid_values.values()])
        return runs[key]._replace(metadata=metadata)

    renamed_runs = {key: rename_run(key) for key in runs}
    comparison, choice = compare_runs(renamed_runs), None
    if len(comparison["systems"]) > 1:
        try:
            choice = choose(renamed_runs, by=by)
        except UserError:
            comparison["notices"].append(_NO_SELECTION_NOTICE)
    comparison["choice"] = choice
    for system in comparison["systems"]:
        system["grid_values"] = grid_values[system["runs"][0]]
        system["is_best_on_validation"] = choice is not None and choice["system"] == system["name"]
    with commit.commit_directory(output_directory, commit.COMPARISON_OUTPUTS) as staging_directory:
        _write_comparison_files(staging_directory, comparison, renamed_runs)
    return comparison


def write_choice(output_directory: Path, runs: Mapping[str, Run], *, by: str = "accuracy") -> str:
    """Writes `choice.html`, `.json` and `.tsv`. Returns the terminal summary."""
    # To prevent test-set leakage, no output has a test metric of a run that was not selected.
    choice = choose(runs, by=by)
    with commit.commit_directory(output_directory, commit.CHOICE_OUTPUTS) as staging_directory:
        files.write_json(staging_directory / "choice.json", choice)
        write_tsv(staging_directory / "choice.tsv", _build_choice_rows(choice))
        formatting.write_page(
            staging_directory / "choice.html",
            "choice.html",
            choice=choice,
            notices=choice["notices"],
            ranking_table=tables.build_ranking_table(choice),
            fold_table=tables.build_fold_choice_table(choice),
        )
    return tables.format_choice_summary(choice)


def _write_comparison_files(
    output_directory: Path, comparison: Comparison, runs: Mapping[str, Run]
) -> None:
    systems = {system["name"]: system for system in comparison["systems"]}
    writer = FigureWriter(output_directory, comparison["notices"], "comparison_", include_pdf=True)
    _plot_accuracies(writer, "accuracy", systems, comparison["differences"])
    evaluations = {
        name: system["evaluation"] for name, system in systems.items() if system["evaluation"]
    }
    if evaluations:
        _plot_accuracies(writer, "evaluation", evaluations, comparison["evaluation_differences"])
    if len(systems) > 1 and _list_grid_keys(comparison["systems"]):
        _plot_grid(writer, comparison["systems"])
    layerwise_systems = list(filter(layer_figures.has_layers, systems.values()))
    if len(layerwise_systems) > 1:
        first_run = runs[layerwise_systems[0]["runs"][0]]
        layer_figures.plot_comparison_layers(writer, layerwise_systems, first_run)

    files.write_json(output_directory / "comparison.json", comparison)
    write_tsv(output_directory / "comparison.tsv", _build_comparison_rows(comparison))
    files.write_text(output_directory / "comparison.tex", latex.render_comparison(comparison))
    formatting.write_page(
        output_directory / "comparison.html",
        "comparison.html",
        comparison=comparison,
        notices=comparison["notices"],
        figures=writer.data_uris,
        system_table=tables.build_system_table(comparison["systems"]),
        seed_table=tables.build_seed_table(comparison),
        seed_table_notes=tables.list_seed_table_notes(comparison),
        build_difference_table=tables.build_difference_table,
        select_reference_pairs=tables.select_reference_pairs,
        layerwise_systems=layerwise_systems,
    )


def _build_comparison_rows(comparison: Comparison) -> list[dict[str, object]]:
    """Returns one TSV row per system, with its paired difference from the first system."""
    pairs = tables.select_reference_pairs(comparison["differences"])
    pair_by_system = {pair["system"]: pair for pair in pairs}

    def get_estimate_columns(name: str, record: Mapping[str, Any]) -> dict[str, object]:
        interval = record.get("accuracy_interval")
        return {name: record.get("accuracy"), **tables.split_interval(name, interval)}

    systems = comparison["systems"]
    metric_names = dict.fromkeys(name for system in systems for name in system["seed_statistics"])
    grid_keys = _list_grid_keys(systems)

    def get_seed_columns(system: ComparedSystem) -> dict[str, object]:
        statistics: Mapping[str, Mapping[str, object]] = system["seed_statistics"]
        return {
            name + suffix: statistics.get(name, {}).get(field)
            for name in metric_names
            for suffix, field in (("", "mean"), ("_std", "std"))
        }

    def get_sweep_columns(system: ComparedSystem) -> dict[str, object]:
        if "grid_values" not in system:
            return {}
        values = {f"config.{key}": system["grid_values"].get(key, "") for key in grid_keys}
        return {"best_on_validation": system["is_best_on_validation"]} | {
            key: escape_formula(value) if isinstance(value, str) else value
            for key, value in values.items()
        }

    scalar_keys = ("seed_deviation", "macro_accuracy", "log_loss", "seconds")
    return [
        {
            "system": escape_formula(system["name"]),
            "seeds": len(system["seeds"]),
            **get_estimate_columns("accuracy", system),
            **get_estimate_columns("difference", pair_by_system.get(system["name"], {})),
            **get_estimate_columns("evaluation_accuracy", system["evaluation"] or {}),
            **{key: system.get(key) for key in scalar_keys},
            "published": escape_formula(system.get("published") or ""),
            "notices": escape_formula(" ".join(system["notices"])),
            **_get_complexity_columns(system["complexity"]),
            "unseen_devices_accuracy": system["device_kinds"].get("unseen"),
            **get_seed_columns(system),
            **get_sweep_columns(system),
        }
        for system in systems
    ]


def _list_grid_keys(systems: Sequence[ComparedSystem]) -> list[str]:
    return list(dict.fromkeys(key for system in systems for key in system.get("grid_values", {})))


def _build_choice_rows(choice: Choice) -> list[dict[str, object]]:
    return [
        {
            "system": escape_formula(candidate["name"]),
            "run": escape_formula(candidate["runs"][0]),
            "seeds": len(candidate["runs"]),
            "tuning_accuracy": candidate["tuning_accuracy"],
            **tables.split_interval("tuning_accuracy", candidate["tuning_interval"]),
            "tuning_log_loss": candidate["tuning_log_loss"],
            **_get_complexity_columns(candidate["complexity"]),
            "notices": escape_formula(" ".join(choice["notices"])),
        }
        for candidate in choice["ranking"]
    ]


def _get_complexity_columns(complexity: Complexity | None) -> dict[str, object]:
    return {key: complexity and complexity.get(key) for key in Complexity.__annotations__}


def _plot_accuracies(
    writer: FigureWriter,
    name: str,
    systems: Mapping[str, records.SeedAverages],
    pairs: Sequence[records.PairedDifference],
) -> None:
    """Plots each system's accuracy and its paired difference from the first system."""
    system_names = list(systems)
    with writer.create_figure(name, 0.38 * len(systems) + 1.1) as figure:
        panels = figure.subplots(1, 2 if pairs else 1, sharey=True, squeeze=False)[0]
        for row, system in enumerate(systems.values()):
            accuracy, interval = system["accuracy"] or 0, system["accuracy_interval"]
            plotting.draw_error_bar(panels[0], row, accuracy, interval, get_colour(0))
            if len(system["seed_accuracies"]) > 1:
                percentages = [100 * fraction for fraction in system["seed_accuracies"]]
                panels[0].plot(percentages, [row + 0.25] * len(percentages), "|", c=GREY)
        colours = {"better": get_colour(2), "worse": get_colour(1), "unclear": GREY}
        for pair in tables.select_reference_pairs(pairs):
            row, colour = system_names.index(pair["system"]), colours[pair["verdict"]]
            difference, interval = pair["accuracy"], pair["accuracy_interval"]
            plotting.draw_error_bar(panels[1], row, difference, interval, colour)
        plotting.set_row_labels(panels[0], system_names, max_length=80)
        plotting.label_error_bar_panels(panels, len(systems), "the first")


def _plot_grid(writer: FigureWriter, systems: Sequence[ComparedSystem]) -> None:
    """Plots accuracy against the grid key with the most values, one line per remaining values."""
    grid_keys = _list_grid_keys(systems)
    labels = {
        key: [formatting.format_config_value(system["grid_values"].get(key)) for system in systems]
        for key in grid_keys
    }
    x_key = max(grid_keys, key=lambda key: len(set(labels[key])))
    x_labels = list(dict.fromkeys(labels[x_key]))
    lines: dict[str, list[tuple[int, ComparedSystem]]] = {}
    for row, system in enumerate(systems):
        line_name = ", ".join(f"{key}={labels[key][row]}" for key in grid_keys if key != x_key)
        lines.setdefault(line_name, []).append((x_labels.index(labels[x_key][row]), system))
    if len(lines) > _MAX_LEGEND_ENTRY_COUNT:
        return
    metric_names = {"validation": "validation_accuracy", "test": "accuracy"}
    if not all("validation_accuracy" in system["seed_statistics"] for system in systems):
        del metric_names["validation"]
    with writer.create_figure("grid", 3.4) as figure:
        panels = figure.subplots(1, len(metric_names), sharey=True, squeeze=False)[0]
        for axes, (split_name, metric_name) in zip(panels, metric_names.items(), strict=True):
            for points in lines.values():
                statistics = [system["seed_statistics"][metric_name] for _, system in points]
                means = [100 * point["mean"] for point in statistics]
                deviations = [100 * (point["std"] or 0) for point in statistics]
                axes.errorbar([x for x, _ in points], means, deviations, marker="o", capsize=3)
            plotting.set_column_labels(axes, x_labels)
            axes.set(xlabel=x_key, ylabel=f"{split_name} accuracy, %")
            axes.grid()
        if len(lines) > 1:
            names = [formatting.sanitise_text(name, 60) for name in lines]
            figure.legend(panels[0].containers, names, loc="outside right center")
