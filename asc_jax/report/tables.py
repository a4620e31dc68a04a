"""Builds the tables of the terminal summaries and HTML pages, and the robustness files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asc_jax.analysis import records
from asc_jax.analysis.records import Choice, ComparedSystem, Comparison, PairedDifference, Results
from asc_jax.report import formatting
from asc_jax.report.formatting import MISSING_VALUE, format_count, format_decimal, format_percent
from asc_jax.storage import commit, files
from asc_jax.storage.outcomes import Complexity
from asc_jax.storage.tables import write_tsv

type Table = list[list[str]]
"""A header row followed by data rows."""

_MAX_ALL_PAIRS_SYSTEM_COUNT = 4  # With more systems, only differences from the first are printed.
# The metrics of the table over seeds. `comparison.tsv` has all of them.
_SEED_TABLE_METRICS = {
    "validation_accuracy": ("validation", "accuracy, %"),
    "validation_log_loss": ("validation", "log loss"),
    "accuracy": ("test", "accuracy, %"),
    "macro_accuracy": ("test", "macro accuracy, %"),
    "log_loss": ("test", "log loss"),
    "unseen_devices_accuracy": ("test", "unseen devices, %"),
    "evaluation_accuracy": ("evaluation", "accuracy, %"),
    "evaluation_log_loss": ("evaluation", "log loss"),
}


class SeedColumn(NamedTuple):
    """A column of the table over seeds."""

    split_name: str  # "validation", "test", "evaluation", or "" if the column is not a metric
    title: str
    cells: list[str]  # one per system


def format_run_summary(results: Results) -> str:
    """Returns the terminal summary of a run."""
    blocks = []
    if results["accuracy"] is not None:
        blocks.append(align_columns(build_accuracy_table(results)))
        blocks.append(_format_metrics("Accuracy", results))
    if evaluation := results["evaluation"]:
        blocks.append(
            f"Evaluation set: {format_count(evaluation['clips'], 'clip')} without labels."
            if evaluation["accuracy"] is None
            else _format_metrics("Evaluation set: accuracy", evaluation)
        )
    if complexity := results["complexity"]:
        mac_rate = complexity["macs_per_second"]
        mac_text = "MACs not counted" if mac_rate is None else f"{mac_rate:,} MACs per second"
        blocks.append(
            f"One fold's model: {complexity['parameters']:,} parameters in "
            f"{formatting.format_bytes(complexity['parameter_bytes'])}, {mac_text}."
        )
    if skipped_files := results["left_out"]:
        blocks.append(
            f"Skipped {format_count(len(skipped_files), 'invalid file')}: see results.json."
        )
    return _join_blocks(blocks, results["notices"])


def format_robustness_summary(robustness: records.Robustness) -> str:
    return _join_blocks([align_columns(build_robustness_table(robustness))], robustness["notices"])


def format_comparison_summary(comparison: Comparison) -> str:
    blocks = [align_columns(build_system_table(comparison["systems"]))]
    return _join_blocks(blocks + _format_differences(comparison), comparison["notices"])


def format_sweep_summary(comparison: Comparison) -> str:
    table = align_columns(build_seed_table(comparison, has_split_row=True))
    blocks = [table, "\n".join(list_seed_table_notes(comparison))]
    return _join_blocks(blocks + _format_differences(comparison), comparison["notices"])


def _format_differences(comparison: Comparison) -> list[str]:
    blocks = []
    for title, pairs in (
        ("Paired differences", comparison["differences"]),
        ("Paired differences on the evaluation set", comparison["evaluation_differences"]),
    ):
        if len(comparison["systems"]) > _MAX_ALL_PAIRS_SYSTEM_COUNT:
            pairs = select_reference_pairs(pairs)
        if pairs:
            blocks.append(f"{title}:\n{align_columns(build_difference_table(pairs), 2)}")
    return blocks


def format_choice_summary(choice: Choice) -> str:
    blocks = [
        f"Ranking on the validation sets:\n{align_columns(build_ranking_table(choice))}",
        f"Selection in each fold:\n{align_columns(build_fold_choice_table(choice), 2)}",
        _format_metrics("The selections on the test sets: accuracy", choice["scored"]),
        formatting.sanitise_text(f"Use {choice['system']}, in {choice['run']}"),
    ]
    if (evaluation := choice["evaluation"]) and evaluation["accuracy"] is not None:
        blocks[-1] += "\n" + _format_metrics("On the evaluation set: accuracy", evaluation)
    return _join_blocks(blocks, choice["notices"])


def build_accuracy_table(results: Results) -> Table:
    """Returns accuracy by member and fold, as in table 1 of Jung et al. (2017)."""
    columns: list[records.FoldResults | Results] = [*results["folds"]]
    header = [f"fold {fold['fold']}" for fold in results["folds"]]
    if len(columns) > 1:
        columns, header = [*columns, results], [*header, "average"]
    rows, result_label = [], "result"
    if len(results["members"]) > 1:
        result_label += f": {formatting.FUSION_RULE_LABELS[results['fusion_rule']]}"
        for name in results["members"]:
            rows.append((name, [column["members"].get(name) for column in columns]))
        for rule in results["fusion_rules"]:
            if rule != results["fusion_rule"]:
                accuracies = [column["fusion_rules"].get(rule) for column in columns]
                rows.append((formatting.FUSION_RULE_LABELS[rule], accuracies))
    rows.append((result_label, [column["accuracy"] for column in columns]))
    return [
        ["accuracy, %", *(["saved model"] if results["folding"] == "none" else header)],
        *([label, *map(format_percent, accuracies)] for label, accuracies in rows),
    ]


def build_robustness_table(robustness: records.Robustness) -> Table:
    header = ["condition", "accuracy, %", "difference", "95% CI", "same label, %", "confidence, %"]
    return [header] + [
        [
            condition["name"],
            format_percent(condition["accuracy"]),
            formatting.format_difference(condition["difference"] if index else None),
            formatting.format_difference_interval(condition["difference_interval"]),
            format_percent(condition["same_label"]),
            format_percent(condition["confidence"]),
        ]
        for index, condition in enumerate(robustness["conditions"])
    ]


def build_system_table(systems: Sequence[ComparedSystem]) -> Table:
    def build_row(system: ComparedSystem) -> dict[str, str]:
        evaluation: Mapping[str, Any] = system["evaluation"] or {}
        seeds_cell = f"{len(system['seeds'])}, sd {format_percent(system['seed_deviation'])}"
        return {
            "system": system["name"],
            "accuracy, %": format_percent(system["accuracy"]),
            "95% CI": formatting.format_interval(system["accuracy_interval"]),
            "seeds": seeds_cell if len(system["seeds"]) > 1 else MISSING_VALUE,
            "log loss": format_decimal(system["log_loss"]),
            "unseen devices, %": format_percent(system["device_kinds"].get("unseen")),
            "evaluation, %": format_percent(evaluation.get("accuracy")),
            "evaluation CI": formatting.format_interval(evaluation.get("accuracy_interval")),
            **_format_complexity_cells(system["complexity"]),
            "time": formatting.format_duration(system["seconds"]),
            "published": system.get("published") or MISSING_VALUE,
        }

    return _drop_empty_columns([build_row(system) for system in systems])


def build_seed_columns(comparison: Comparison) -> list[SeedColumn]:
    """Returns each metric's mean and standard deviation over seeds, without the system names."""
    systems = comparison["systems"]

    def format_statistics(system: ComparedSystem, metric_name: str) -> str:
        format_value = format_percent if metric_name.endswith("accuracy") else format_decimal
        if not (statistics := system["seed_statistics"].get(metric_name)):
            return MISSING_VALUE
        values = statistics["mean"], statistics["std"]
        return " ± ".join(format_value(value) for value in values if value is not None)

    columns = [SeedColumn("", "seeds", [str(len(system["seeds"])) for system in systems])]
    columns += [
        SeedColumn(split_name, title, [format_statistics(system, name) for system in systems])
        for name, (split_name, title) in _SEED_TABLE_METRICS.items()
        if split_name != "validation" or "choice" in comparison
    ]
    published_cells = [system.get("published") or MISSING_VALUE for system in systems]
    columns.append(SeedColumn("", "published", published_cells))
    return [column for column in columns if set(column.cells) != {MISSING_VALUE}]


def build_seed_table(comparison: Comparison, *, has_split_row: bool = False) -> Table:
    """With `has_split_row`, the header has two rows, which makes the columns narrower."""
    names = [
        system["name"] + "*" * system.get("is_best_on_validation", False)
        for system in comparison["systems"]
    ]
    seed_columns = [SeedColumn("", "system", names), *build_seed_columns(comparison)]
    columns = [
        [split_name, title, *cells] if has_split_row else [f"{split_name} {title}".strip(), *cells]
        for split_name, title, cells in seed_columns
    ]
    return list(map(list, zip(*columns, strict=True)))


def list_seed_table_notes(comparison: Comparison) -> list[str]:
    has_multiple_seeds = any(len(system["seeds"]) > 1 for system in comparison["systems"])
    notes = ["Mean ± sample standard deviation over seeds."] * has_multiple_seeds
    if choice := comparison.get("choice"):
        criteria = (
            ("accuracy", "log loss") if choice["by"] == "accuracy" else ("log loss", "accuracy")
        )
        notes += [
            f"* Best validation {criteria[0]}, with ties broken by {criteria[1]}.",
            "Selecting a run in each fold, on that fold's validation set, yields a test accuracy "
            f"of {_format_accuracy(choice['scored'])}.",
        ]
    return notes


def build_ranking_table(choice: Choice) -> Table:
    def build_row(candidate: records.Candidate) -> dict[str, str]:
        pair: Mapping[str, Any] = candidate["tuning_difference"] or {}
        seed_count = len(candidate["runs"])
        return {
            "system": candidate["name"],
            "seeds": str(seed_count) if seed_count > 1 else MISSING_VALUE,
            "validation accuracy, %": format_percent(candidate["tuning_accuracy"]),
            "validation log loss": format_decimal(candidate["tuning_log_loss"]),
            "difference": formatting.format_difference(pair.get("accuracy")),
            "95% CI": formatting.format_difference_interval(pair.get("accuracy_interval")),
            **_format_complexity_cells(candidate["complexity"]),
        }

    return _drop_empty_columns([build_row(candidate) for candidate in choice["ranking"]])


def build_fold_choice_table(choice: Choice) -> Table:
    rows = [["fold", "run", "validation accuracy, %", "test accuracy, %"]]
    for fold in choice["folds"]:
        accuracies = fold["tuning"]["accuracy"], fold["scored"]["accuracy"]
        rows.append([str(fold["fold"]), fold["run"], *map(format_percent, accuracies)])
    return rows


def build_difference_table(pairs: Sequence[PairedDifference]) -> Table:
    return [["system", "reference", "difference", "95% CI", "log loss", "outcome"]] + [
        [
            pair["system"],
            pair["reference"],
            formatting.format_difference(pair["accuracy"]),
            formatting.format_difference_interval(pair["accuracy_interval"]),
            f"{pair['log_loss']:+.3f}",
            pair["verdict"],
        ]
        for pair in pairs
    ]


def select_reference_pairs(pairs: Sequence[PairedDifference]) -> list[PairedDifference]:
    """Returns the pairs whose reference is the first system."""
    return [pair for pair in pairs if pair["reference"] == pairs[0]["reference"]]


def align_columns(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Left-aligns the first `text_column_count` columns and right-aligns the remaining columns."""
    rows = [[formatting.sanitise_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )


def _drop_empty_columns(rows: Sequence[Mapping[str, str]]) -> Table:
    header = [key for key in rows[0] if any(row[key] != MISSING_VALUE for row in rows)]
    return [header, *([row[key] for key in header] for row in rows)]


def _format_complexity_cells(complexity: Complexity | None) -> dict[str, str]:
    counts: Mapping[str, Any] = complexity or {}
    return {
        "parameters": formatting.format_integer(counts.get("parameters")),
        "MACs per second": formatting.format_integer(counts.get("macs_per_second")),
    }


def _format_metrics(prefix: str, metrics: records.Metrics) -> str:
    lines = [
        f"{prefix} {_format_accuracy(metrics)}, "
        f"macro accuracy {format_percent(metrics['macro_accuracy'])}%, "
        f"log loss {format_decimal(metrics['log_loss'])}"
    ]
    if unseen_metrics := metrics["unheard_groups"]:
        lines.append(
            f"On unseen groups: accuracy {_format_accuracy(unseen_metrics)}, without "
            f"{format_count(metrics['heard_clips'], 'clip')} of training groups"
        )
    elif metrics["heard_clips"]:
        lines.append("No accuracy on unseen groups: every clip is from a training group.")
    devices = metrics["devices"] if len(metrics["devices"]) > 1 else {}
    for title, subsets in (("By device", devices), ("By device type", metrics["device_kinds"])):
        if cells := [f"{name} {format_percent(subsets[name]['accuracy'])}%" for name in subsets]:
            lines.append(formatting.sanitise_text(f"{title}: {', '.join(cells)}"))
    return "\n".join(lines)


def _format_accuracy(metrics: records.Metrics | records.SubsetMetrics) -> str:
    interval = formatting.describe_interval(metrics["accuracy_interval"])
    return f"{format_percent(metrics['accuracy'])}% ({interval})"


def _join_blocks(blocks: Sequence[str], notices: Sequence[str]) -> str:
    footer = "\n".join(f"Note: {formatting.sanitise_text(notice)}" for notice in notices)
    return "\n\n".join(block for block in (*blocks, footer) if block)


def split_interval(name: str, interval: Sequence[float] | None) -> dict[str, float | None]:
    """Returns the TSV columns `{name}_low` and `{name}_high`."""
    lower, upper = interval or (None, None)
    return {f"{name}_low": lower, f"{name}_high": upper}


def write_robustness_tables(output_directory: Path, robustness: records.Robustness) -> None:
    """Writes `robustness.tsv` and `robustness.json`."""
    keys = ("kind", "name", "accuracy", "difference", "log_loss", "confidence", "same_label")
    rows = [
        {
            **{key: condition.get(key) for key in keys},
            **split_interval("accuracy", condition["accuracy_interval"]),
            **split_interval("difference", condition["difference_interval"]),
        }
        for condition in robustness["conditions"]
    ]
    write_tsv(output_directory / "robustness.tsv", rows)
    files.write_json(output_directory / commit.ROBUSTNESS_OUTPUTS.index_file, robustness)
