"""Hashes of source code, which invalidate cached results when that code changes."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

import asc_jax
from asc_jax.errors import is_user_code

_PACKAGE_DIRECTORY = Path(asc_jax.__file__).parent
_LIBRARY_NAMES = ("jax", "jaxlib", "flax", "numpy", "scipy", "av", "soundfile", "soxr")
_CONSTANT_TYPES = (type(None), int, float, complex, str, bytes, Path)
# Mutable containers as first hashed, by ID, so that a function that logs to a list keeps its hash.
_container_snapshots: dict[int, tuple[object, Any]] = {}


def hash_source(
    module_paths: Iterable[str], plugins: Iterable[Any] = (), *, require_unmodified: bool = True
) -> str | None:
    """Hashes asc_jax modules such as "data/audio", and `plugins` with the user code they import."""
    paths = [path for name in module_paths for path in _list_sources(_PACKAGE_DIRECTORY / name)]
    hasher = hashlib.sha256()
    try:
        paths += _expand_imports(path for plugin in plugins for path in _find_sources(plugin))
        for path in paths:
            with path.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
            # A file that was modified after the import may differ from the running code.
            if require_unmodified and path.stat().st_mtime_ns > asc_jax.IMPORT_TIME_NS:
                return None
    except OSError, SyntaxError:  # The code has no source file, as in a notebook.
        return None
    return hasher.hexdigest()[:32]


@functools.cache
def get_library_versions() -> str:
    """Returns the versions of the numerical and audio libraries, which belong in a cache key."""
    packages = (package for name in _LIBRARY_NAMES for package in metadata.distributions(name=name))
    return " ".join(package.version for package in packages)


def hash_callable(component: Callable[..., Any]) -> str:
    """Hashes the loaded code of a function or class, and the user code and constants it uses."""
    # Bytecode is what runs, even in a notebook or after its file is edited. It has no comments.
    description = _describe_value(component, ())
    return hashlib.sha256(repr(description).encode()).hexdigest()[:12]


def _describe_value(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
    """Returns nested lists that are equal in every process. Library objects are only named."""
    if id(value) in ancestor_ids:
        return "cycle"

    def describe_values(*values: Any) -> list[Any]:
        return [_describe_value(item, (*ancestor_ids, id(value))) for item in values]

    match value:
        case _ if isinstance(value, _CONSTANT_TYPES):
            return value
        case tuple():
            return describe_values(*value)
        case set() | frozenset():
            return sorted(map(repr, describe_values(*value)))
        case list() | dict():
            if id(value) not in _container_snapshots:
                items = value.items() if isinstance(value, dict) else value
                _container_snapshots[id(value)] = value, describe_values(*items)
            return _container_snapshots[id(value)][1]
        case CodeType():
            return [value.co_code, value.co_names, describe_values(*value.co_consts)]
        case functools.partial():
            return describe_values(value.func, *value.args, *value.keywords.items())
        case MethodType():
            return describe_values(value.__func__, value.__self__)
        case FunctionType() if _is_user_function(value):
            return describe_values(value.__code__, *_list_references(value))
        case type():
            members = (vars(base).items() for base in value.__mro__ if _is_user_class(base))
            attributes = (item for items in members for item in items if _is_class_code(*item))
            return [value.__name__, describe_values(*attributes)]
        case ModuleType():
            return value.__name__
        case _ if hasattr(type(value), "__array__") and hasattr(value, "dtype"):
            with contextlib.suppress(TypeError):  # A PRNG key or a tracer has no NumPy value.
                return hashlib.sha256(repr(np.asarray(value).tolist()).encode()).hexdigest()
        case _ if "__wrapped__" in dir(value):  # such as a jitted function
            return describe_values(value.__wrapped__)
        case FunctionType():
            return [value.__module__, value.__qualname__]
        case _ if _is_user_class(type(value)):
            return describe_values(type(value), *getattr(value, "__dict__", {}).items())
    return type(value).__name__


def _list_references(function: FunctionType) -> list[Any]:
    """Returns the default arguments, closure and globals of `function`, and module attributes."""
    values = [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            values.append(cell.cell_contents)
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
    global_names = [item.argval for item in instructions if item.opname == "LOAD_GLOBAL"]
    values += [function.__globals__.get(name) for name in global_names]
    attribute_names = [item.argval for item in instructions if item.opname == "LOAD_ATTR"]
    modules = [value for value in values if _is_user_module(value)]
    for module in modules:  # Grows as submodules are discovered.
        attributes = [vars(module).get(name) for name in attribute_names]
        modules += [item for item in attributes if _is_user_module(item) and item not in modules]
        values += attributes
    return values


def _is_user_function(function: FunctionType) -> bool:
    module_name = function.__globals__.get("__name__", "")
    return module_name == "__main__" or is_user_code(module_name, function.__code__.co_filename)


def _is_user_module(value: object) -> bool:
    file_name = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    return bool(file_name) and is_user_code(vars(value)["__name__"], str(file_name))


def _is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)  # A config file is not among them.
    return module is None or cls.__module__ == "__main__" or _is_user_module(module)


def _is_class_code(name: str, value: object) -> bool:
    """Selects methods and field defaults, but not the attributes that Python and Flax add."""
    if name.startswith("_") and not isinstance(value, FunctionType | staticmethod | classmethod):
        return False
    return name in ("__init__", "__call__") or not name.startswith("__")


def _list_sources(stem: Path) -> list[Path]:
    """Returns the files of the package at `stem`, or else the module's path, even if absent."""
    return sorted(stem.rglob("[!.]*.py")) or [stem.with_name(f"{stem.name}.py")]


def _find_sources(plugin: Any) -> Iterator[Path]:
    """Yields `plugin` if it is a path, or the files that define a function or a class's MRO."""
    if isinstance(plugin, Path):
        yield plugin
    elif isinstance(plugin, functools.partial):
        yield from _find_sources(plugin.func)
    elif inspect.isfunction(plugin := inspect.unwrap(plugin)):
        yield Path(plugin.__code__.co_filename)
    else:
        for base_class in inspect.getmro(plugin if inspect.isclass(plugin) else type(plugin)):
            if base_class.__module__.partition(".")[0] not in ("asc_jax", *sys.stdlib_module_names):
                yield from _find_class_sources(base_class)


def _find_class_sources(cls: type) -> Iterator[Path]:
    if module_file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        yield Path(module_file)
    # A config file is not in `sys.modules` and a notebook has no `__file__`, so methods count too.
    for member in vars(cls).values():
        # The methods that a dataclass or a named tuple generates have no file.
        code = getattr(getattr(member, "__func__", member), "__code__", None)
        if code and code.co_qualname.startswith(f"{cls.__qualname__}."):
            yield Path(code.co_filename)


def _expand_imports(root_paths: Iterable[Path]) -> list[Path]:
    """Returns `root_paths` and the user files that they import transitively, breadth first."""
    paths = list(dict.fromkeys(root_paths))
    for path in paths:
        imported_paths = dict.fromkeys(_find_imported_sources(path))
        paths += [imported_path for imported_path in imported_paths if imported_path not in paths]
    return paths


def _find_imported_sources(path: Path) -> Iterator[Path]:
    """Yields the user files that `path` imports, without executing any of them."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _resolve_absolute_import(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names = [*filter(None, (node.module or "").split(".")), alias.name]
                if node.level:
                    yield from _resolve_import(path.absolute().parents[node.level - 1], names)
                else:
                    yield from _resolve_absolute_import(names)


def _resolve_absolute_import(names: list[str]) -> Iterator[Path]:
    spec = None if names[0] in ("asc_jax", "__main__") else importlib.util.find_spec(names[0])
    if spec is not None:
        for location in spec.submodule_search_locations or [spec.origin or ""]:
            if (path := Path(location)).exists() and is_user_code(spec.name, location):
                yield from _resolve_import(path.parent, [path.stem, *names[1:]])


def _resolve_import(directory: Path, names: list[str]) -> Iterator[Path]:
    """Yields the files that importing the dotted path `names` from `directory` executes."""
    for name in names:
        candidate_paths = directory / f"{name}.py", directory / name / "__init__.py"
        yield from filter(Path.is_file, candidate_paths)
        directory /= name
