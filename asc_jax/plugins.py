"""Registries of named components: built in, registered at run time, or installed as entry points.

A name is only used as a lookup key, so a saved model cannot cause an arbitrary import.
"""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from asc_jax.errors import UserError, format_user_code_location, register_user_package


class Registry[T]:
    """The components of one `kind`, whose entry point group is `asc_jax.{plural}`."""

    def __init__(
        self, kind: str, config_key: str, builtin_targets: Mapping[str, str], plural: str = ""
    ) -> None:
        self.kind, self._config_key = kind, config_key
        self._group = f"asc_jax.{plural or kind + 's'}"
        self.builtin_targets = builtin_targets  # maps a name to "module:attribute"
        self.registered_components: dict[str, T] = {}
        self._registration_paths: dict[str, Path] = {}

    def register_component(self, name: str, component: T) -> None:
        if name in self.builtin_targets:
            raise UserError(
                f"The {self.kind} name {name!r} is reserved for a built-in {self.kind}. "
                "Use a different name."
            )
        self.registered_components[name] = component
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if not frame.f_globals.get("__name__", "").startswith("asc_jax."):
                self._registration_paths[name] = Path(frame.f_code.co_filename)
                break

    def get_user_code(self, name: str | None) -> list[T | Path]:
        """Returns a plug-in and the file that registered it, or [] for a built-in component."""
        if not name or name in self.builtin_targets:
            return []
        return [self.load_component(name), *filter(None, [self._registration_paths.get(name)])]

    def load_component(self, name: str) -> T:
        if name in self.builtin_targets:
            return metadata.EntryPoint(name, self.builtin_targets[name], self._group).load()
        if name in self.registered_components:
            return self.registered_components[name]
        for entry_point in metadata.entry_points(group=self._group, name=name):
            register_user_package(entry_point.module)
            return entry_point.load()
        raise UserError(self.format_unknown_name(name, self._config_key, [*self.builtin_targets]))

    def list_plugin_names(self) -> list[str]:
        names = {*self.registered_components, *metadata.entry_points(group=self._group).names}
        return sorted(names - {*self.builtin_targets})

    def format_unknown_name(self, name: str, config_key: str, builtin_names: Sequence[str]) -> str:
        choices = ", ".join([*builtin_names, *self.list_plugin_names()])
        return (
            f"{config_key} is {name!r}; choose from {choices}.\n"
            f"To use a custom {self.kind}, install its package or call register_{self.kind} first."
        )


@contextlib.contextmanager
def explain_plugin_errors(subject: str, contract: str) -> Iterator[None]:
    """Converts an error in a call to a plug-in to a `UserError` that states its `contract`."""
    try:
        yield
    except Exception as error:
        prefix = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{subject} failed: {format_user_code_location(error)}{prefix}{cause}.\n{contract}"
        ) from error
