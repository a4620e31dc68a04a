"""A mock accelerator, which executes nothing and counts dispatches and transfers.

`install_mocks` replaces `jax.jit` and `jax.device_put`, so call it before importing `asc_jax`.
Outputs have the correct shapes and random values.
"""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

counters: collections.Counter[str] = collections.Counter()
"""Running totals of `dispatches`, and of the bytes `sent` to the device and `received` from it."""

_jit, _lock, _trace_state = jax.jit, threading.RLock(), threading.local()


def _increment_counters(**increments: int) -> None:
    with _lock:
        counters.update(increments)


class MockDeviceArray:
    """An array that the host can only pass to another call or fetch."""

    def __init__(self, values: np.ndarray, sharding: Any = None) -> None:
        self.values, self.sharding = values, sharding
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        _increment_counters(received=self.values.nbytes)
        return np.asarray(self.values, dtype, copy=copy)


def _upload_array(leaf: Any, sharding: Any = None) -> MockDeviceArray:
    if isinstance(leaf, MockDeviceArray):
        return MockDeviceArray(leaf.values, sharding)
    _increment_counters(sent=np.asarray(leaf).nbytes)
    return MockDeviceArray(np.asarray(leaf), sharding)


@functools.cache
def _make_random_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return (0.5 + np.random.default_rng(0).random(shape, np.float32) / 2).astype(dtype, copy=False)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, MockDeviceArray | np.ndarray | jax.Array)


class MockJit:
    """Traces once for each input shape, as `jax.jit` does, and executes nothing."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.jitted_function = _jit(function, **options)
        self._outputs: dict[Any, Any] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if getattr(_trace_state, "is_active", False):
            return self.jitted_function(*arguments, **options)
        leaves, structure = jax.tree.flatten((arguments, options))
        _increment_counters(
            dispatches=1, sent=sum(x.nbytes for x in leaves if isinstance(x, np.ndarray))
        )
        key = structure, *((x.shape, x.dtype) if _is_array(x) else x for x in leaves)
        if key not in self._outputs:
            self._outputs[key] = self.trace_outputs(arguments, options)
        return self._outputs[key]

    def trace_outputs(self, arguments: Any, options: Any) -> Any:
        def to_array_spec(leaf: Any) -> Any:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if _is_array(leaf) else leaf

        arguments, options = jax.tree.map(to_array_spec, (arguments, options))
        _trace_state.is_active = True
        try:
            outputs = self.jitted_function.eval_shape(*arguments, **options)
        finally:
            _trace_state.is_active = False
        return jax.tree.map(
            lambda leaf: MockDeviceArray(_make_random_array(leaf.shape, leaf.dtype)), outputs
        )


def install_mocks() -> None:
    def jit(function: Any = None, **options: Any) -> Any:
        return MockJit(function, **options) if function else functools.partial(MockJit, **options)

    def device_put(tree: Any, sharding: Any = None) -> Any:
        return jax.tree.map(lambda leaf: _upload_array(leaf, sharding), tree)

    jax.jit, jax.device_put = jit, device_put
