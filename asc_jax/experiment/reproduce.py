"""Trains every system of a paper on one data set, and compares them with the published results."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from asc_jax import experiment, settings
from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.report.comparison import write_comparison
from asc_jax.storage import workdirs
from asc_jax.storage.runs import read_run
from asc_jax.systems.registry import build_system, find_unused_keys


class PaperSystem(NamedTuple):
    name: str
    config_name: str
    published_accuracy: str = ""  # in percent: "cross-validation / evaluation set"
    overrides: Mapping[str, str] = {}


class Paper(NamedTuple):
    dataset: str
    systems: tuple[PaperSystem, ...]


_JUNG_ACCURACIES = {
    "sys1": "85.5 / 67.0",
    "sys2": "85.1 / 66.2",
    "sys3": "95.5 / 67.3",
    "sys4": "95.9 / 70.6",
}
_PAPER_PROTOCOL = {"protocol.tune_on": "test"}
_COMMON_OVERRIDES = {
    "keep_level": "True",
    "condition_input": "False",
    "train.stop_converged": "False",
    "train.warm_refit": "False",
}

PAPERS = {
    "jung2017": Paper(
        "tut2017",
        (
            PaperSystem("baseline", "baseline", "74.8 / 61.0"),
            *(PaperSystem(name, name, accuracy) for name, accuracy in _JUNG_ACCURACIES.items()),
            *(
                PaperSystem(f"{name}_paper", name, accuracy, _PAPER_PROTOCOL)
                for name, accuracy in _JUNG_ACCURACIES.items()
            ),
        ),
    ),
    "singh2018": Paper(
        "tut2016",
        (
            PaperSystem("baseline", "baseline", "- / 77.2"),
            PaperSystem("layerwise", "layerwise", "- / about 93"),
            PaperSystem("layerwise_paper", "layerwise", "- / about 93", _PAPER_PROTOCOL),
            PaperSystem("max_pooling", "layerwise", "", {"layerwise.pooling": "max"}),
            PaperSystem("linear_svm", "layerwise", "", {"svm.kernel": "linear"}),
            PaperSystem("rbf_svm", "layerwise", "", {"svm.kernel": "rbf"}),
            PaperSystem("layerwise_src", "layerwise_src"),
            PaperSystem("layerwise_dlsi", "layerwise_dlsi"),
            PaperSystem(
                "frozen", "soundnet_end_to_end", "47 / -", {"end_to_end.fine_tune": "False"}
            ),
            PaperSystem(
                "fine_tuned", "soundnet_end_to_end", "65 / -", {"end_to_end.fine_tune": "True"}
            ),
        ),
    ),
}


def reproduce_paper(
    paper_name: str, source: str | None, workdir: Path, overrides: settings.Overrides
) -> str:
    """Trains the systems that `workdir` lacks, writes their comparison, and returns its table."""
    paper = PAPERS[paper_name]
    data_overrides: dict[str, str | bool] = {"data.source": source or paper.dataset}
    if source is None:
        data_overrides["data.evaluation"] = f"{paper.dataset}-eval"
    configs = dict(_generate_configs(paper, data_overrides | dict(overrides)))
    for config in configs.values():  # Validates all configs before any training.
        build_system(config)
    for name, config in configs.items():
        if not workdirs.is_finished(workdir / name):
            logger.info("%s", name)
            experiment.run(config, workdir / name)
        workdirs.require_same_config(workdir / name, config.to_dict())
    accuracies = {
        system.name: f"{system.published_accuracy} on {paper.dataset}"
        for system in paper.systems
        if system.published_accuracy
    }
    runs = {name: read_run(workdir / name) for name in configs}
    return write_comparison(workdir, runs, published=accuracies)


def _generate_configs(
    paper: Paper, overrides: settings.Overrides
) -> Iterator[tuple[str, ConfigDict]]:
    """Yields each system's config, with the `overrides` that it uses and does not set itself."""
    unused_keys = set(overrides)
    for system in paper.systems:
        fixed_values = {"name": system.name, **system.overrides}
        user_values = {key: value for key, value in overrides.items() if key not in fixed_values}
        config = _build_config(system, user_values | fixed_values)
        used_keys = set(user_values).intersection(settings.list_keys(config))
        used_keys.difference_update(find_unused_keys(config, user_values))
        unused_keys -= used_keys
        used_values = {key: user_values[key] for key in used_keys}
        yield system.name, _build_config(system, used_values | fixed_values)
    if unused_keys:
        raise UserError(
            f"no system of this paper reads the key config.{min(unused_keys)}. Remove the override."
        )


def _build_config(system: PaperSystem, overrides: settings.Overrides) -> ConfigDict:
    """Loads the config of `system`, and applies those `overrides` whose keys it has."""
    config = settings.load_config(system.config_name)
    keys, values = settings.list_keys(config), {**_COMMON_OVERRIDES, **overrides}
    return settings.apply_overrides(config, {key: values[key] for key in values if key in keys})
