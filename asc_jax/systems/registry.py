"""The registry of systems, and the validation of config overrides against the selected one."""

from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from asc_jax import threads
from asc_jax.errors import UserError
from asc_jax.plugins import Registry
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import System

SYSTEMS = Registry[type[System]](
    "system",
    "config.system",
    {
        "dual_input": "asc_jax.systems.dual_input.system:DualInput",
        "layerwise": "asc_jax.systems.layerwise:Layerwise",
        "end_to_end": "asc_jax.systems.end_to_end:EndToEnd",
        "scenes": "asc_jax.systems.scenes:Scenes",
        "network": "asc_jax.systems.network:Network",
        "baseline": "asc_jax.systems.baseline:Baseline",
    },
)


def register_system(name: str, cls: type[System]) -> None:
    """Registers a system in this process.

    Args:
      name: The value of `config.system` that selects it. It must not be a built-in name.
      cls: A subclass of `System`, constructed as `cls(config, assets)`.
    """
    if not (isinstance(cls, type) and issubclass(cls, System)):
        raise UserError(
            f"cls for the system {name!r} is {cls!r}; pass a subclass of asc_jax.systems.System."
        )
    SYSTEMS.register_component(name, cls)


def build_system(config: ConfigDict, assets: Tree | None = None) -> System:
    """Constructs the system that `config.system` selects.

    Args:
      config: The complete config of the run.
      assets: A saved model's `System.assets`. If None, `System.check` validates `config` first.

    Returns:
      The system, with no trained arrays: `System.fit` returns those.
    """
    threads.require_unforked_process()
    system_type = SYSTEMS.load_component(config.system)
    if assets is None:
        system_type.check(config)
    return system_type(config, assets)


def is_superseded(name: str) -> bool:
    """Returns whether `name` is a built-in system that sets `System.is_superseded`."""
    return name in SYSTEMS.builtin_targets and SYSTEMS.load_component(name).is_superseded


def get_method_labels(flat_config: Mapping[str, Any]) -> dict[str, str]:
    """Returns `System.get_method_labels` for a built-in system. A report imports no plug-in."""
    name = flat_config.get("system", "")
    system_type = SYSTEMS.load_component(name) if name in SYSTEMS.builtin_targets else System
    return system_type.get_method_labels(flat_config)


def find_unused_keys(config: ConfigDict, keys: Iterable[str]) -> dict[str, str]:
    """Maps each of the dotted `keys` that a run of `config` would not use to the reason."""
    unused_keys = list(SYSTEMS.load_component(config.system).unread(config).items())
    if config.protocol.tune_on == "test" and not config.protocol.single_model:
        validation_keys = ["protocol.refit", "data.tuning_share"]
        validation_keys += ["fusion.rule"] * (config.fusion.rule == "learned")
        unused_keys.append(("protocol.tune_on is test", validation_keys))
    return {
        key: reason
        for key in keys
        for reason, names in unused_keys
        if key in names or key.partition(".")[0] in names
    }


def reject_unused_keys(config: ConfigDict, keys: Iterable[str]) -> None:
    """Raises `UserError` if an override of one of the dotted `keys` would have no effect."""
    for key, reason in find_unused_keys(config, keys).items():
        raise UserError(f"config.{key} has no effect, since config.{reason}. Remove the override.")
