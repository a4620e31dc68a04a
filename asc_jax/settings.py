"""Loads configs by name or path, and applies command-line overrides to them."""

import ast
import contextlib
import difflib
import importlib
import inspect
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from asc_jax import configs
from asc_jax.errors import UserError, format_user_code_location

_PARTIAL_CONFIGS = ("base", "backbone", "features")  # not runnable
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_NAMES = {bool: "True or False", int: "an integer", float: "a finite number", tuple: "a list"}
# Names that other codebases, or other configs of this one, use for the last component of a key.
_SYNONYMS = {
    "rate": "learning_rate lr base_lr init_lr initial_learning_rate",
    "learning_rate": "rate lr base_lr init_lr initial_learning_rate",
    "rate_divisor": "lr_decay lr_decay_factor learning_rate_decay",
    "epochs": "num_epochs n_epochs max_epochs epoch_count",
    "optimiser": "optimizer",
    "warmup_share": "warmup warmup_fraction warmup_ratio",
    "weight_decay": "wd l2",
    "pretrain_share": "pretrain_fraction",
    "frame_share": "frame_fraction",
    "unlabelled_share": "unlabelled_fraction unlabeled_fraction",
    "tuning_share": "validation_fraction validation_split validation_size val_fraction val_split",
    "tune_on": "validate_on select_on",
    "source": "dataset data_dir path",
    "evaluation": "test_set eval_set",
    "fold_count": "num_folds n_folds n_splits",
    "seed": "random_seed random_state rng_seed",
    "rate_hz": "sample_rate sampling_rate sr",
    "bands": "n_mels num_mels mel_bins num_mel_bins",
    "cepstra": "n_mfcc num_ceps",
    "window_ms": "win_length window_length frame_length",
    "shift_ms": "hop_ms hop_length frame_shift",
    "width": "hidden_size hidden_dim hidden_units",
    "layers": "depth num_layers n_layers",
    "blocks": "num_blocks n_blocks",
    "dropout": "dropout_rate",
    "components": "n_components num_components num_gaussians",
    "rank": "dim ivector_dim",
    "weights": "checkpoint",
    "kind": "name architecture",
    "init_from": "warm_start pretrained",
}

type Overrides = Mapping[str, str | bool]
"""Flag values by dotted key. A bare `--config.KEY` is True, and `--noconfig.KEY` is False."""


def list_configs() -> list[str]:
    """Returns the names of the built-in configs, each of which `get_config` accepts."""
    modules = pkgutil.iter_modules(configs.__path__)
    return [module.name for module in modules if module.name not in _PARTIAL_CONFIGS]


def load_config(name_or_path: str) -> ConfigDict:
    """Returns a built-in config, or that of a file: `FILE.py`, or `FILE.py:ARGUMENT`."""
    parts = name_or_path.split(":")
    for end in range(len(parts), 0, -1):  # Both the path and the argument may contain colons.
        # `Path.expanduser` raises for a name that starts with "~" but is not a user's.
        path = Path(os.path.expanduser(":".join(parts[:end])))  # noqa: PTH111
        if path.is_file():
            return _load_config_file(path, [":".join(parts[end:])] if parts[end:] else [])
    names = list_configs()
    for name in names:
        if parts[0] in (name, f"configs/{name}.py"):
            if len(parts) > 1:
                raise UserError(f"the config {name} takes no argument. Pass --config={name}.")
            return importlib.import_module(f"asc_jax.configs.{name}").get_config()
    raise UserError(
        f"there is no config {name_or_path!r}. "
        f"Pass the path of a Python file, or one of {', '.join(names)}."
    )


def get_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Builds a config, as `--config` and `--config.KEY=VALUE` do.

    Args:
      name: A built-in config such as "sys4", or the path of a config file.
      overrides: Values by dotted key, such as `{"train.epochs": 5}`.

    Returns:
      A new config. Its values can be assigned, and a misspelt key raises an error.

    Raises:
      UserError: If there is no such config or key, or a value has an invalid type.
    """
    string_overrides = {key: str(value) for key, value in (overrides or {}).items()}
    return apply_overrides(load_config(str(name)), string_overrides)


def list_keys(config: ConfigDict) -> list[str]:
    """Returns every dotted key, such as `train.epochs`."""
    from asc_jax.storage import files  # imports NumPy, which loading a config does not need

    return list(files.flatten_keys(config.to_dict()))


def expects_value(key: str, next_argument: str) -> bool:
    """Returns whether `next_argument` is the value of the flag `--config.KEY` that precedes it."""
    if next_argument.strip().lower() in _BOOLEANS:
        return True
    built_in_configs = map(load_config, list_configs())
    fields = (_locate_field(config, key) for config in built_in_configs if key in list_keys(config))
    return not any(section.get_type(field_name) is bool for section, field_name in fields)


def apply_overrides(config: ConfigDict, overrides: Overrides) -> ConfigDict:
    """Sets dotted keys in place, parsing each string as its key's type, and returns `config`."""
    backbone = overrides.get("backbone.name", "")
    is_built_in = "backbone" in config and backbone in configs.backbone.SECTIONS
    if is_built_in and backbone != config.backbone.name:
        config.backbone = configs.backbone.get_config(backbone)  # the keys differ by backbone
    valid_keys = list_keys(config)
    for key, text in overrides.items():
        if key not in valid_keys and key.rpartition(".")[0] == "penalty" and "penalty" in config:
            with config.penalty.unlocked():  # The penalty's signature validates the new key.
                config.penalty[key.removeprefix("penalty.")] = _parse_option(str(text))
            continue
        if key not in valid_keys:
            raise UserError(f"config.{key} is not a key of this config.{_format_hint(config, key)}")
        section, field_name = _locate_field(config, key)
        value_type = section.get_type(field_name)
        expected_type = _TYPE_NAMES.get(value_type, value_type.__name__)
        if isinstance(text, bool) and value_type is not bool:
            raise UserError(f"config.{key} needs a value, as in --config.{key}=VALUE.")
        if text == "None" and value_type is not str and config[key] is None:
            continue  # A grid search may pass "None" to retain the default of an optional key.
        try:
            section[field_name] = _parse_value(str(text), value_type)
        except ValueError, KeyError, OverflowError:
            raise UserError(f"config.{key} takes {expected_type}, not {text!r}.") from None
    return config


def _locate_field(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    section_key, _, field_name = key.rpartition(".")
    return config[section_key] if section_key else config, field_name


def _format_hint(config: ConfigDict, unknown_key: str) -> str:
    """Suggests the key with the meaning of `unknown_key`, or else with a similar spelling."""
    field_name = unknown_key.lower().rpartition(".")[2]
    keys_by_alias, valid_keys = {}, list_keys(config)
    for key in valid_keys:
        name = key.rpartition(".")[2]
        for synonym in (name, *_SYNONYMS.get(name, "").split()):
            keys_by_alias[key.removesuffix(name) + synonym] = key
    # An exact name in another section is a better match than a similar name in this section.
    aliases = [alias for alias in keys_by_alias if alias.rpartition(".")[2] == field_name]
    matches = difflib.get_close_matches(
        unknown_key.lower(), aliases or keys_by_alias, n=1, cutoff=0 if aliases else 0.6
    )
    return f" Did you mean config.{keys_by_alias[matches[0]]}?" if matches else ""


def _load_config_file(path: Path, arguments: Sequence[str]) -> ConfigDict:
    try:
        with _prefer_sibling_configs(path):
            get_config = runpy.run_path(str(path))["get_config"]
            _require_matching_arguments(get_config, path, arguments)
            config = get_config(*arguments)
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().splitlines())
        location = format_user_code_location(error) or f"cannot call get_config() in {path}: "
        raise UserError(f"{location}{type(error).__name__}: {cause}") from error
    if not isinstance(config, ConfigDict) or not config.get("system"):
        raise UserError(f"get_config() in {path} must extend a built-in config, and return it.")
    return config.lock()


def _require_matching_arguments(
    get_config: Callable[..., object], path: Path, arguments: Sequence[str]
) -> None:
    signature = inspect.signature(get_config)
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise UserError(
            f"cannot call get_config{signature} in {path}: {error}. "
            f"--config={path}:ARGUMENT passes one string, and --config={path} passes none."
        ) from None


@contextlib.contextmanager
def _prefer_sibling_configs(path: Path) -> Iterator[None]:
    """If `path` is in a copy of `configs/`, resolves `asc_jax.configs` to that copy."""
    directory = path.absolute().parent
    if not all((directory / f"{name}.py").is_file() for name in _PARTIAL_CONFIGS):
        yield
        return
    installed_modules = _unload_config_modules()
    configs.__path__.insert(0, str(directory))
    try:
        yield
    finally:
        configs.__path__.pop(0)
        _unload_config_modules()
        sys.modules.update(installed_modules)


def _unload_config_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.startswith(f"{configs.__name__}.")]
    for name in names:
        vars(configs).pop(name.rpartition(".")[2], None)
    return {name: sys.modules.pop(name) for name in names}


def _parse_value(text: str, value_type: type) -> object:
    if value_type is str:
        return text
    if value_type is bool:
        return _BOOLEANS[text.strip().lower()]
    if value_type is tuple:
        items = (item.strip() for item in text.strip().strip("()[]").split(","))
        return tuple(_parse_list_item(item) for item in items if item)
    number = float(text)
    if number != value_type(number) or abs(number) == float("inf"):
        raise ValueError(text)
    return value_type(number)


def _parse_option(text: str) -> object:
    """Infers the type of a key that has no default. Integers stay integers, as in Python."""
    return _parse_list_item(text.capitalize() if text in ("true", "false") else text)


def _parse_list_item(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text
