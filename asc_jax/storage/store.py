"""The key-value store of the feature cache, shared stages and checkpoints."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from asc_jax import devices
from asc_jax.storage import files
from asc_jax.storage.files import Tree

CHECKPOINT_INTERVAL_S = 60.0
"""The maximum training time that SIGKILL loses, plus the current epoch."""


class Store(NamedTuple):
    """A directory of array trees, each identified by a `kind` and a JSON `key`.

    A key must cover everything that its entry depends on. Writes are atomic and equal keys imply
    equal contents, so any number of runs can share a directory without a lock.

    Attributes:
      directory: Root directory, with one subdirectory per kind. All hosts must see the same one.
      namespace: Part of every key, such as the hash of the source code that computes the entries.
    """

    directory: Path
    namespace: str = ""

    def get_path(self, kind: str, key: Any) -> Path:
        """Returns the path of an entry, whether or not it exists."""
        return self.directory / kind / f"{files.hash_json([self.namespace, key])}.npz"

    def get(self, kind: str, key: Any) -> Tree | None:
        """Returns an entry, or None if it is missing or corrupt."""
        try:
            return files.read_tree(self.get_path(kind, key))
        except files.READ_ERRORS:
            return None

    def put(self, kind: str, key: Any, tree: Tree) -> None:
        """Writes an entry atomically."""
        files.write_tree(self.get_path(kind, key), tree, durable=False)

    def get_on_all_hosts(self, kind: str, key: Any) -> Tree | None:
        """Returns an entry only if every host can read it, so that all take the same branch."""
        tree = self.get(kind, key)
        return tree if devices.is_true_on_all_hosts(tree is not None) else None

    def stage(self, kind: str, key: Any, compute: Callable[[], Tree]) -> Tree:
        """Memoises a computation on disk. Every host must make the same call.

        Args:
          kind: Name of the computation, which is also its subdirectory.
          key: JSON value that identifies all of its inputs.
          compute: Returns nested dicts of arrays. Called only if there is no valid entry.

        Returns:
          The stored or newly computed tree, as NumPy arrays.
        """
        tree = self.get_on_all_hosts(kind, key)
        if tree is None:
            tree = devices.fetch_arrays(compute())
            if devices.is_primary_host():
                self.put(kind, key, tree)
        return tree


class Checkpointer:
    """Periodically writes one store entry in a thread. Exiting waits for the last write."""

    def __init__(self, store: Store, kind: str) -> None:
        self._store, self._kind = store, kind
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._next_write_s = -math.inf  # An immediate first write detects a full disk early.

    def save_if_due(self, get_tree: Callable[[], Tree], *, is_final: bool = False) -> None:
        """Starts saving `get_tree()` if a checkpoint is due. Raises a failed write's error."""
        # Only the primary host writes, from its replica, so the hosts' clocks need not agree.
        is_due = devices.is_primary_host() and (is_final or time.monotonic() >= self._next_write_s)
        if self._pending_write and (is_due or self._pending_write.done()):
            self._pending_write.result()
        if is_due:
            snapshot = jax.tree.map(np.array, get_tree())  # The next step donates these buffers.
            self._pending_write = self._executor.submit(self._store.put, self._kind, None, snapshot)
            self._next_write_s = time.monotonic() + CHECKPOINT_INTERVAL_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exc_info: object) -> None:
        self._executor.shutdown()
        if self._pending_write and exception_type is None:
            self._pending_write.result()
