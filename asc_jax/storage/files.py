"""Local paths, and atomic writes of text, JSON and array trees."""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asc_jax.errors import UserError

Tree = dict[str, Any]
"""Nested dicts with arrays at the leaves. Keys are strings without a slash."""

READ_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)
"""The exceptions that reading a missing, truncated or corrupt file raises."""


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell does not expand in `--flag=~/name`, and rejects URLs."""
    path_text = os.fspath(path)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", path_text):
        raise UserError(
            f"{path_text} is a URL, and asc-jax reads and writes only local paths. Mount a bucket "
            "with gcsfuse or mountpoint-s3, or use a local directory and copy it afterwards."
        )
    # `Path.expanduser` raises for an unknown user.
    return Path(os.path.expanduser(path_text))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Returns the directory of cached features, stages, compiled code and downloads."""
    import platformdirs

    override = os.environ.get("ASC_JAX_CACHE")
    return to_local_path(override) if override else platformdirs.user_cache_path("asc-jax")


@contextlib.contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with attach_filename_to_errors(path):
            yield temporary_path
            if durable:  # The file must persist across a power failure.
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def attach_filename_to_errors(path: Path) -> Iterator[None]:
    """Sets `path` as the `filename` of any `OSError` that has none, such as a failed write."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def convert_read_errors(message: str) -> Iterator[None]:
    """Raises `UserError(message)` if the block reads a missing, corrupt or malformed file."""
    try:
        yield
    except UserError:
        raise
    except (*READ_ERRORS, TypeError, AttributeError) as error:
        raise UserError(message) from error


def get_stat_signature(status: os.stat_result) -> tuple[int, ...]:
    """Returns the fields of `status` of which at least one changes when the file is modified."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def append_text(path: Path, text: str) -> None:
    with attach_filename_to_errors(path), path.open("a", encoding="utf-8") as stream:
        stream.write(text)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def pack_json(value: Any) -> np.ndarray:
    """Encodes a JSON value as a uint8 array, so that it can be a leaf of a `Tree`."""
    text = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
    return np.frombuffer(text.encode(), np.uint8)


def unpack_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def hash_json(value: Any) -> str:
    """Returns a 32-digit hash of a JSON value, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def flatten_keys(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of a nested mapping under dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in mapping.items():
        is_branch = isinstance(value, Mapping)
        leaves |= flatten_keys(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return leaves


def validate_array(values: ArrayLike, *expected_shape: int) -> np.ndarray:
    """Returns `values` as float32. Raises `ValueError` for another shape or non-finite values."""
    array = np.asarray(values, np.float32)
    if array.shape != expected_shape:
        raise ValueError(f"an array has shape {array.shape}, expected {expected_shape}")
    if not np.isfinite(array).all():
        raise ValueError("some values are not finite")
    return array


def write_tree(path: Path, tree: Mapping[str, Any], *, durable: bool = True) -> None:
    """Saves a tree as `.npz`. Rejects keys and values that `read_tree` would not restore."""
    write_arrays(path, dict(_flatten_tree(tree, "")), durable=durable)


def write_arrays(path: Path, arrays: Mapping[str, Any], *, durable: bool = True) -> None:
    """Saves named arrays as `.npz`, with the array count as the archive's comment."""
    with (
        write_atomically(path, durable=durable) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.comment = b"%d" % len(arrays)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_tree(path: Path) -> Tree:
    """Loads a tree. Unlike `np.load`, verifies the array count and each CRC before parsing."""
    tree: Tree = {}
    with zipfile.ZipFile(path) as archive:
        if int(archive.comment) != len(archive.namelist()):
            raise ValueError(f"the array count of {path} differs from the archive's comment")
        for name in archive.namelist():
            *branch_keys, leaf_key = name.removesuffix(".npy").split("/")
            node = tree
            for branch_key in branch_keys:
                node = node.setdefault(branch_key, {})
            content = archive.read(name)
            if leaf_key:
                node[leaf_key] = _parse_array(content)
    return tree


def _parse_array(content: bytes) -> np.ndarray:
    """Parses a `.npy` file. `np.load` would spend most of its time on the header of a small one."""
    if content.startswith(np.lib.format.magic(1, 0)):
        offset = 10 + int.from_bytes(content[8:10], "little")
        shape, is_fortran_order, dtype = _parse_header(content[8:offset])
        if dtype.kind == "f" and not is_fortran_order:
            return np.frombuffer(content, dtype, offset=offset).reshape(shape).copy()
    return np.load(io.BytesIO(content), allow_pickle=False)


@functools.lru_cache(256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _flatten_tree(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields slash-separated names with their arrays. An empty branch has an empty leaf key."""
    if prefix and not tree:
        yield prefix, np.zeros(0)
    for key, value in tree.items():
        if not isinstance(key, str) or not key.isprintable() or not key or "/" in key:
            raise UserError(
                f"cannot save the key {key!r} under '/{prefix}'. "
                "Use a non-empty printable string without a slash."
            )
        if isinstance(value, Mapping):
            yield from _flatten_tree(value, f"{prefix}{key}/")
        elif isinstance(value, tuple | list) or np.asarray(value).dtype.kind not in "biufcSU":
            type_name = getattr(value, "dtype", type(value).__name__)
            raise UserError(
                f"cannot save the {type_name} at '/{prefix}{key}': loading would not restore it. "
                "Use dicts and arrays of built-in NumPy dtypes. For a named tuple, use _asdict()."
            )
        else:
            yield prefix + key, np.asarray(value)
