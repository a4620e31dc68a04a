"""Data parallelism over devices and hosts. A single device is a mesh of size 1."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from asc_jax.errors import UserError

# A CPU is fastest on batches that fit in its cache, and its memory is used by other processes.
_CPU_BATCH_BYTES, _CPU_CACHE_BYTES = 2**22, 2**30


@functools.cache
def get_memory_limit_bytes() -> int | None:
    """Returns JAX's memory limit on one accelerator, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def get_batch_size(row_bytes: int, *, min_size: int = 1) -> int:
    """Returns the largest power-of-two row count within the memory budget, at least `min_size`."""
    # At 1/64 of the memory per batch, 16 threads with two batches each use half of an accelerator.
    limit_bytes = get_memory_limit_bytes()
    max_size = (limit_bytes // 64 if limit_bytes else _CPU_BATCH_BYTES) // row_bytes
    return max(min_size, 1 << max_size.bit_length() >> 1)


def get_cache_limit_bytes() -> int:
    """Returns the total device memory that may cache data between passes."""
    limit_bytes = get_memory_limit_bytes()
    return jax.device_count() * limit_bytes // 2 if limit_bytes else _CPU_CACHE_BYTES


class PerDeviceCopies:
    """Lazily copies a pytree to the calling thread's default device, once per device."""

    def __init__(self, tree: Any) -> None:
        self._copy_to_device = functools.cache(lambda device: jax.device_put(tree))

    def get_local_copy(self) -> Any:
        return self._copy_to_device(jax.default_device.value)


@functools.cache
def get_mesh() -> Mesh:
    """Returns a one-dimensional mesh of all devices on all hosts."""
    return Mesh(np.array(jax.devices()), ("data",))


def get_batch_sharding() -> NamedSharding:
    """Returns the sharding that partitions axis 0 over all devices."""
    return NamedSharding(get_mesh(), PartitionSpec("data"))


def shard_arrays(tree: Any) -> Any:
    """Shards `tree`, which must be identical on every host, along axis 0."""
    return _put_arrays(tree, get_batch_sharding())


def replicate_arrays(tree: Any) -> Any:
    """Replicates `tree`, which must be identical on every host, on all devices."""
    return _put_arrays(tree, NamedSharding(get_mesh(), PartitionSpec()))


def _put_arrays(tree: Any, sharding: NamedSharding) -> Any:
    def put_array(leaf: Any) -> jax.Array:
        if sharding.is_fully_addressable or getattr(leaf, "sharding", None) == sharding:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(put_array, tree)


def sum_over_devices(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps `function(replicated_input, shard)` to run on each device and sum the results."""
    if get_mesh().size == 1:
        return function  # `psum` over one device would still copy the result.
    return jax.shard_map(
        lambda replicated_input, shard: jax.lax.psum(function(replicated_input, shard), "data"),
        mesh=get_mesh(),
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
        check_vma=False,
    )


def fetch_arrays(tree: Any) -> Any:
    """Gathers `tree` on every host as NumPy arrays, for any sharding."""

    def fetch_array(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = jax.device_put(leaf, NamedSharding(get_mesh(), PartitionSpec()))
        return np.asarray(leaf)

    return jax.tree.map(fetch_array, tree)


def is_primary_host() -> bool:
    """Returns whether this is process 0, which writes the run's files."""
    return jax.process_index() == 0


def is_true_on_all_hosts(condition: bool) -> bool:
    """Returns the logical AND of `condition` over all hosts, blocking until each has called."""
    if jax.process_count() == 1:
        return condition
    from jax.experimental import multihost_utils

    return bool(multihost_utils.process_allgather(np.array(condition)).all())


@contextlib.contextmanager
def synchronise_hosts() -> Iterator[None]:
    """Ends the block with a barrier. An exception on one host raises on all hosts."""
    try:
        yield
    except Exception:
        is_true_on_all_hosts(False)
        raise
    if not is_true_on_all_hosts(True):
        raise UserError("another host of this run has failed. See that host's log for the cause.")


def require_divisible_batch_size(key: str, batch_size: int) -> None:
    if batch_size % jax.device_count():
        raise UserError(
            f"{key} is {batch_size}, which is not divisible by the device count. "
            f"Use a multiple of {jax.device_count()}."
        )


def describe_devices() -> str:
    """Returns a description such as "4 x gpu (NVIDIA H100) on 2 hosts"."""
    device, host_count = jax.devices()[0], jax.process_count()
    model_suffix = "" if device.device_kind == device.platform else f" ({device.device_kind})"
    host_suffix = f" on {host_count} hosts" if host_count > 1 else ""
    return f"{jax.device_count()} x {device.platform}{model_suffix}{host_suffix}"
