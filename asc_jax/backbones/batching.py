"""Batching across clips, for code that is written for one clip.

A `batchable` function reads a clip, adds its windows to a `Batches` queue, and returns a deferred
result. `map_batched` lets consecutive clips share a queue, and so their calls to the device.

Code that only calls batchable functions needs no queue and no callback:

    @to_batchable
    async def extract_scaled(blocks):
        features = await run_batched(system.extract, blocks)
        return 2 * features["pooled"]

The result is a synchronous function. No event loop is involved.
"""

import collections
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from asc_jax import devices, threads
from asc_jax.features.spectral import FULL_SCALE, to_float_waveform
from asc_jax.shapes import PaddedBatch
from asc_jax.storage.traces import TraceCache

type Deferred[T] = Callable[[], T]
"""Returns a result. Valid only after the `Batches` that computes it has been flushed."""
type Callback = Callable[[Any], Any]
"""Receives the output for one window, as NumPy arrays."""

_CLIP_BYTES = 2**23
_MAX_GROUP_BYTES = 2**30  # of queued audio, after which a group accepts no further clip
# XLA's Triton matrix products fail to compile after some concatenations, such as Whisper's.
_COMPILER_OPTIONS = threads.ONE_THREAD | {"xla_gpu_enable_triton_gemm": False}

_BATCHABLE_FUNCTIONS: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class Step(NamedTuple):
    """A pure JAX function of one window of one clip, which `Batches` maps over a batch.

    Attributes:
      function: Called as `function(weights, waveform, *metadata, *options)`.
      bytes_per_sample: Approximate device memory per input sample. It sets the batch size.
      options: Hashable static arguments. Each new value compiles again.
      weights: Arrays that all windows share.
      min_sample_count: The length to which `function` pads a shorter waveform.
      preprocess: If given, `preprocess(waveform, *metadata)` replaces those inputs of `function`.
        It is compiled separately, so that steps with and without it share `function`'s program.
    """

    function: Callable[..., Any]
    bytes_per_sample: int
    options: tuple[Any, ...] = ()
    weights: devices.PerDeviceCopies | None = None
    min_sample_count: int = 0
    preprocess: Callable[..., Any] | None = None


@jax.jit(static_argnums=(0, 1), compiler_options=_COMPILER_OPTIONS)
def run_step(function: Callable[..., Any], options: tuple, weights: Any, *batch: Any) -> Any:
    return jax.vmap(lambda *inputs: function(weights, *inputs, *options))(*batch)


@jax.jit(static_argnums=0, compiler_options=_COMPILER_OPTIONS)
def _preprocess_batch(function: Callable[..., Any], *batch: Any) -> Any:
    return jax.vmap(function)(*batch)


def _to_exact_int16(waveform: np.ndarray) -> np.ndarray | None:
    """Returns the 16-bit samples that a float32 `waveform` equals, or None if there are none."""
    if waveform.dtype != np.float32:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        scaled_waveform = waveform * FULL_SCALE
        samples = scaled_waveform.astype(np.int16)
    return samples if np.array_equal(samples, scaled_waveform) else None


class Batches:
    """One thread's queue of windows, which run in batches of at most `max_batch_size`."""

    trace_cache: ClassVar[TraceCache | None] = None  # set by the commands that load a model

    def __init__(self, max_batch_size: int = 1) -> None:
        self.queued_bytes = 0
        self._max_batch_size = max_batch_size
        # Waveforms are sent as int16 until one is inexact. A CPU has batches of 1, and no transfer.
        self._sends_int16 = max_batch_size > 1
        self._open_batches: dict[tuple, PaddedBatch[Callback]] = {}
        self._running_batches = collections.deque[tuple[Hashable, PaddedBatch[Callback], Any]]()
        # Buffers are reused, because allocating one costs the host more than filling it.
        self._free_batches = collections.deque[tuple[Hashable, PaddedBatch[Callback]]](maxlen=2)

    def start[T](self, function: Callable[..., T], *arguments: Any) -> Deferred[T]:
        """Queues the windows of a `batchable` function. Any other function runs immediately."""
        if not is_batchable(function):
            result = function(*arguments)
            return lambda: result
        self_argument = [function.__self__] if hasattr(function, "__self__") else []
        return _unbind_method(function).__wrapped__(*self_argument, *arguments, batches=self)

    def add(self, step: Step, callback: Callback, *inputs: np.ndarray) -> None:
        """Queues a waveform and its metadata. Callbacks for inputs of one shape run in order."""
        self.queued_bytes += inputs[0].nbytes
        if self._sends_int16 and (samples := _to_exact_int16(inputs[0])) is not None:
            inputs = samples, *inputs[1:]
        elif self._sends_int16:
            self._requeue_as_float32()
        key = step, *((array.shape, array.dtype) for array in inputs)
        if key not in self._open_batches:
            if self._free_batches and self._free_batches[-1][0] == key:
                self._open_batches[key] = self._free_batches.pop()[1]
            else:
                sample_count = max(len(inputs[0]), step.min_sample_count)
                batch_size = devices.get_batch_size(step.bytes_per_sample * sample_count)
                self._open_batches[key] = PaddedBatch(min(self._max_batch_size, batch_size))
        batch = self._open_batches[key]
        batch.add_rows(callback, [array[None] for array in inputs])
        if batch.row_count == batch.size:
            self._dispatch_batch(key)

    def flush(self) -> None:
        """Runs all queued windows and their callbacks."""
        for key in list(self._open_batches):
            self._dispatch_batch(key)
        self._run_callbacks(max_running_count=0)
        self._sends_int16 = self._max_batch_size > 1

    def _requeue_as_float32(self) -> None:
        open_batches, self._open_batches, self._sends_int16 = self._open_batches, {}, False
        for (step, *_), batch in open_batches.items():
            arrays = batch.pad_rows()
            for callback, rows in batch.entries:
                samples, *metadata = (array[rows.start, ...] for array in arrays)
                self.add(step, callback, samples / np.float32(FULL_SCALE), *metadata)

    def _dispatch_batch(self, key: tuple) -> None:
        step, batch = key[0], self._open_batches.pop(key)
        weights = step.weights and step.weights.get_local_copy()
        # Unlike zeros, the first row is known to be a valid input. All calls of a step have one
        # shape, so a window's row index affects only its rounding.
        inputs = batch.pad_rows(repeat_first_row=True)
        if self._sends_int16:
            inputs = [_preprocess_batch(to_float_waveform, inputs[0]), *inputs[1:]]
        if step.preprocess:
            inputs = [_preprocess_batch(step.preprocess, *inputs)]
        static_arguments, arguments = (step.function, step.options), (weights, *inputs)
        if cache := self.trace_cache:
            program = cache.load_program(run_step, static_arguments, arguments, _COMPILER_OPTIONS)
            outputs = program(*arguments)
        else:
            outputs = run_step(*static_arguments, *arguments)
        self._running_batches.append((key, batch, outputs))
        # Double buffering: the device runs this batch while the host fills the next one.
        self._run_callbacks(max_running_count=1)

    def _run_callbacks(self, *, max_running_count: int) -> None:
        while len(self._running_batches) > max_running_count:
            key, batch, device_outputs = self._running_batches.popleft()
            leaves, structure = jax.tree.flatten(device_outputs)
            outputs = list(map(np.asarray, leaves))
            for callback, rows in batch.entries:
                callback(jax.tree.unflatten(structure, [output[rows.start] for output in outputs]))
            batch.clear_rows()
            self._free_batches.append((key, batch))


def batchable[T](enqueue: Callable[..., Deferred[T]]) -> Callable[..., T]:
    """Decorates a function or method whose windows may share batches with other clips.

    Args:
      enqueue: Called as `enqueue(*arguments, batches=batches)`. It queues windows with
        `Batches.add` or `Batches.start`, and returns a function that returns the result.

    Returns:
      A function of `*arguments` alone. Called directly, it runs one clip. An undecorated override
      in a subclass also works, and runs one clip at a time.
    """

    @functools.wraps(enqueue)
    def run_single_clip(*arguments: Any, **options: Any) -> T:
        batches = Batches()
        get_result = enqueue(*arguments, **options, batches=batches)
        batches.flush()
        return get_result()

    _BATCHABLE_FUNCTIONS.add(run_single_clip)
    return run_single_clip


def to_batchable[T](function: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., T]:
    """Makes an `async` function batchable. It may await `run_batched` or `gather_batched` once."""

    @functools.wraps(function)
    def enqueue_call(*arguments: Any, batches: Batches, **options: Any) -> Deferred[T]:
        coroutine = function(*arguments, **options)

        def resume_coroutine() -> T:
            try:
                coroutine.send(None)
            except StopIteration as completion:
                return completion.value
            raise RuntimeError(f"{function} awaits twice. Combine the calls with gather_batched.")

        try:
            coroutine.send(None)
            coroutine.send(batches)
        except StopIteration as completion:
            result = completion.value
            return lambda: result
        return functools.cache(resume_coroutine)

    return batchable(enqueue_call)


@types.coroutine
def gather_batched(calls: Iterable[Sequence[Any]]) -> Generator[None, Any, list[Any]]:
    """Queues each `(function, *arguments)`, and returns their results after the next flush."""
    batches = yield
    deferred_results = [batches.start(*call) for call in calls]
    yield
    return [get_result() for get_result in deferred_results]


async def run_batched[T](function: Callable[..., T], *arguments: Any) -> T:
    """Queues `function(*arguments)`, and returns its result after the next flush."""
    (result,) = await gather_batched([(function, *arguments)])
    return result


def is_batchable(function: Callable[..., Any]) -> bool:
    return _unbind_method(function) in _BATCHABLE_FUNCTIONS


def _unbind_method(function: Callable[..., Any]) -> Any:
    return getattr(function, "__func__", function)


def map_batched[T](
    function: Callable[..., T],
    clips: Iterable[Any],
    *arguments: Any,
    max_pending_count: int | None = None,
    target_devices: Sequence[jax.Device | None] = (None,),
) -> Iterator[T]:
    """Maps `function` over `clips` in threads, each of which takes a group of consecutive clips.

    Args:
      function: Called as `function(clip, *arguments)`. If it is `batchable`, the clips of a group
        share batches.
      clips: The first argument of each call. Consumed lazily.
      *arguments: Further arguments, equal for all clips.
      max_pending_count: Approximate limit on the clips in progress before their results are
        consumed. With 0, no clip is read until the previous result has been consumed.
      target_devices: The groups are assigned to these devices in round-robin order.

    Returns:
      An iterator over the results, in the order of `clips`.
    """
    threads.require_unforked_process()
    group_size, prefetch_count = devices.get_batch_size(_CLIP_BYTES), threads.XLA_THREAD_COUNT
    if max_pending_count is not None:
        group_size = min(group_size, max(1, max_pending_count // threads.WORKER_COUNT))
        prefetch_count = min(prefetch_count, max_pending_count // group_size)
    thread_state = threading.local()

    def run_group(job: tuple[Sequence[Any], jax.Device | None]) -> tuple[list[T], Sequence[Any]]:
        (group, device), deferred_results = job, []
        batches = getattr(thread_state, "batches", None) or Batches(group_size)
        thread_state.batches, batches.queued_bytes = batches, 0
        with jax.default_device(device):
            for clip in group:
                deferred_results.append(batches.start(function, clip, *arguments))
                # Results grow with the audio, and one that queued nothing may be of any size.
                if not 0 < batches.queued_bytes < _MAX_GROUP_BYTES:
                    break
            batches.flush()
            results = [get_result() for get_result in deferred_results]
        return results, group[len(results) :]

    def run_groups(pending_clips: Iterable[Any], max_group_size: int) -> Iterator[T]:
        groups = itertools.batched(pending_clips, max_group_size, strict=False)
        jobs = zip(groups, itertools.cycle(target_devices))
        outcomes = threads.map_clips(run_group, jobs, prefetch_count=prefetch_count)
        for results, remaining_clips in outcomes:
            yield from results
            if remaining_clips:
                yield from run_groups(remaining_clips, len(results))

    return run_groups(clips, group_size)
