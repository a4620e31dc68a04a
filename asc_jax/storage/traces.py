"""A cache of traced programs on disk. JAX's compilation cache applies only after tracing."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np

from asc_jax.storage import source_hash
from asc_jax.storage.store import Store


class TraceCache:
    """Stores the StableHLO of jitted functions whose behaviour the package's source determines."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._programs: dict[Any, Callable[..., Any]] = {}

    def load_program(
        self, function: Any, static_arguments: tuple, arguments: tuple, compiler_options: dict
    ) -> Callable[..., Any]:
        """Returns the equivalent of `function(*static_arguments, ...)` for such `arguments`."""
        leaves, structure = jax.tree.flatten(arguments)
        key = function, static_arguments, structure, tuple(map(jax.typeof, leaves))
        with self._lock:
            if key not in self._programs:
                self._programs[key] = functools.partial(function, *static_arguments)
                if exported := self._load_exported(key, arguments):
                    self._programs[key] = jax.jit(exported.call, compiler_options=compiler_options)
            return self._programs[key]

    def _load_exported(self, key: tuple, arguments: tuple) -> jax.export.Exported | None:
        function, static_arguments, *signature = key
        if not (_is_builtin(static_arguments) and self._store):
            return None
        stored_key = [function.__name__, _describe_value(static_arguments), repr(signature)]
        if (entry := self._store.get("traces", stored_key)) is None:
            try:
                content = jax.export.export(function)(*static_arguments, *arguments).serialize()
            except ValueError:  # JAX cannot serialise a named tuple, among others.
                return None
            entry = {"program": np.frombuffer(content, np.uint8)}
            with contextlib.suppress(OSError):  # A full cache must not fail a prediction.
                self._store.put("traces", stored_key, entry)
        return jax.export.deserialize(bytearray(entry["program"]))

    @functools.cached_property
    def _store(self) -> Store | None:
        if not (digest := source_hash.hash_source([""])):
            return None
        versions = source_hash.get_library_versions()
        settings = jax.default_backend(), sorted(jax.config.values.items())
        return Store(self._directory, repr([digest, versions, settings]))


def _is_builtin(value: object) -> bool:
    """Returns whether `value` has only constants, and top-level functions of this package."""
    if isinstance(value, tuple):
        return all(map(_is_builtin, value))
    if isinstance(value, FunctionType):
        return value.__module__.startswith("asc_jax.") and value.__qualname__.isidentifier()
    return isinstance(value, int | float | str | None)


def _describe_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_describe_value, value))
    return f"{value.__module__}:{value.__name__}" if callable(value) else repr(value)
