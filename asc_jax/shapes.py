"""Padding to a few fixed shapes, because JAX compiles a function again for each new shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from asc_jax.threads import prefetch_items


def get_bucket_size(size: int, min_size: int) -> int:
    """Rounds `size` up to `min_size`, or else to a power of two times 1 or 1.5."""
    if size <= min_size:
        return min_size
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if size <= 3 * power // 4 else power


def pad_axis(array: np.ndarray, size: int, *, axis: int = 0, value: int = 0) -> np.ndarray:
    """Extends `axis` to `size` with `value`."""
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([array, np.full(shape, value, array.dtype)], axis)


def repeat_to_length(array: Any, min_length: int) -> Any:
    """Repeats a NumPy or JAX array along its first axis if that is shorter than `min_length`."""
    if len(array) >= min_length:
        return array
    return array.__array_namespace__().resize(array, (min_length, *array.shape[1:]))


def stack_padded(arrays: Sequence[np.ndarray], row_count: int | None = None) -> np.ndarray:
    """Stacks `arrays`, zero-padded to the maximum size on each axis, or `row_count` on axis 0."""
    shape = [max(sizes) for sizes in zip(*map(np.shape, arrays), strict=True)]
    if row_count is not None:
        shape[0] = row_count
    output = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for index, array in enumerate(arrays):
        output[index, ...][tuple(slice(size) for size in array.shape)] = array
    return output


class PaddedBatch[Tag]:
    """The `size` input rows of one call. `entries` holds each tag and its range of output rows."""

    def __init__(self, size: int) -> None:
        self.size, self.row_count = size, 0
        self.entries: list[tuple[Tag, slice]] = []
        self._buffers: list[np.ndarray] = []
        self._arrays: Sequence[np.ndarray] = ()

    def add_rows(self, tag: Tag, arrays: Sequence[np.ndarray]) -> None:
        """Appends the rows of one array per input. Arrays that fill the batch are not copied."""
        rows = slice(self.row_count, self.row_count + len(arrays[0]))
        if len(arrays[0]) < self.size:
            self._buffers = self._buffers or [
                np.empty((self.size, *array.shape[1:]), array.dtype) for array in arrays
            ]
            for buffer, array in zip(self._buffers, arrays, strict=True):
                buffer[rows] = array
            arrays = self._buffers
        self._arrays, self.row_count = arrays, rows.stop
        self.entries.append((tag, rows))

    def pad_rows(self, *, repeat_first_row: bool = False) -> Sequence[np.ndarray]:
        """Fills the unused rows with zeros or with the first row, and returns the inputs."""
        for buffer in self._buffers:
            buffer[self.row_count :] = buffer[0] if repeat_first_row else 0
        return self._arrays

    def clear_rows(self) -> None:
        self.entries, self.row_count = [], 0


def map_padded[Tag](
    function: Callable[..., Any],
    chunks: Iterable[tuple[Tag, Sequence[np.ndarray]]],
    batch_size: int,
    *,
    output_axis: int = 0,
    fetch_array: Callable[[Any], np.ndarray] = np.asarray,
) -> Iterator[tuple[Tag, np.ndarray]]:
    """Calls `function` on the rows of `chunks` in zero-padded batches, and trims the outputs."""
    # The device runs later batches while the host fetches an earlier one. A chunk that spans
    # several batches is yielded in as many parts, each with its tag.
    batches = _pack_rows(chunks, batch_size)
    results = ((batch.entries, function(*batch.pad_rows())) for batch in batches)
    for entries, device_outputs in prefetch_items(results, prefetch_count=2):
        outputs = fetch_array(device_outputs)
        for tag, rows in entries:
            yield tag, outputs[(slice(None),) * output_axis + (rows,)]


def apply_padded(
    function: Callable[..., Any],
    arrays: Sequence[np.ndarray],
    batch_size: int,
    *,
    output_axis: int = 0,
    fetch_array: Callable[[Any], np.ndarray] = np.asarray,
) -> np.ndarray:
    """Returns the concatenated outputs of `map_padded` for all rows of `arrays`."""
    parts = map_padded(
        function, [(None, arrays)], batch_size, output_axis=output_axis, fetch_array=fetch_array
    )
    return np.concatenate([outputs for _, outputs in parts], output_axis)


def _pack_rows[Tag](
    chunks: Iterable[tuple[Tag, Sequence[np.ndarray]]], batch_size: int
) -> Iterator[PaddedBatch[Tag]]:
    batch = PaddedBatch[Tag](batch_size)
    for tag, arrays in chunks:
        # An empty chunk still gets an entry, so that its output has the correct shape.
        for start in range(-batch.row_count, max(len(arrays[0]), 1), batch_size):
            batch.add_rows(tag, [array[max(start, 0) : start + batch_size] for array in arrays])
            if batch.row_count == batch_size:
                yield batch
                batch = PaddedBatch[Tag](batch_size)
    if batch.entries:
        yield batch
