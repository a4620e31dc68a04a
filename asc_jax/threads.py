"""Thread pools for decoding, hashing, libsvm and XLA, which all release the GIL."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
import threadpoolctl

from asc_jax.errors import UserError

# `process_cpu_count` respects the CPU affinity that a job scheduler sets.
WORKER_COUNT = min(os.process_cpu_count() or 1, 16)
XLA_THREAD_COUNT = min(2 * WORKER_COUNT, 16)
"""The pool size for XLA calls: two threads per core, so that one computes while one runs Python."""

ONE_THREAD = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
"""Compiler options for a jitted function that is called concurrently from one thread per core.

Intra-op parallelism then only adds overhead. XLA's multithreaded FFT would also deadlock, because
it blocks on the thread pool that runs it.
"""


@functools.cache
def raise_mmap_threshold() -> None:
    """Makes glibc reuse XLA's scratch buffers, which avoids a page fault per 4 kB in every call."""
    # Freeing a block of up to 32 MB raises M_MMAP_THRESHOLD to its size: see mallopt(3). This block
    # is never written, so it uses no physical memory.
    np.empty(2**25 - 2**16, np.uint8)


def map_clips[T, R](
    function: Callable[[T], R], items: Iterable[T], *, prefetch_count: int = 2 * WORKER_COUNT
) -> Iterator[R]:
    """Like `map_with_prefetch`, for a `function` that reads a clip and calls XLA."""
    require_unforked_process()
    return map_with_prefetch(
        function, items, prefetch_count=prefetch_count, thread_count=XLA_THREAD_COUNT
    )


def prefetch_items[T](items: Iterable[T], prefetch_count: int) -> Iterator[T]:
    """Yields `items` while reading `prefetch_count` in advance, so asynchronous work overlaps."""
    raise_mmap_threshold()
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > prefetch_count:
            yield queue.popleft()
    while queue:
        yield queue.popleft()


def map_with_prefetch[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    prefetch_count: int = 2 * WORKER_COUNT,
    thread_count: int = WORKER_COUNT,
) -> Iterator[R]:
    """Yields `function(item)` in order, computing up to `prefetch_count` results in advance."""
    executor = ThreadPoolExecutor(thread_count)
    futures = (executor.submit(function, item) for item in items)
    try:
        for future in prefetch_items(futures, prefetch_count):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_without_blas_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Computes one item per core, for matrices that are too small for BLAS to parallelise."""
    with limit_blas_threads():
        return list(map_with_prefetch(function, items))


def limit_blas_threads() -> AbstractContextManager[object]:
    """Restricts BLAS to one thread. Its idle threads spin on cores that other thread pools need."""
    return _get_blas_controller().limit(limits=1)


@functools.cache
def _get_blas_controller() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401, loads a second BLAS library, which JAX also calls

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def _get_initial_pid() -> int:
    return os.getpid()


def require_unforked_process() -> None:
    """Raises in a forked process, where JAX would deadlock. Call it before any JAX computation."""
    if _get_initial_pid() != os.getpid():
        raise UserError(
            "This process is a fork of one that uses JAX, which cannot run in a fork. Start "
            'workers with multiprocessing.get_context("spawn"), or use threads.'
        )
