"""Reading and writing trees of arrays as `.npz` files."""

import contextlib
import gc
import time
from collections import namedtuple

import jax.numpy as jnp
import numpy as np
from hypothesis import given, strategies as st

from asc_jax import UserError
from asc_jax.storage import files
from asc_jax.threads import map_with_prefetch


def test_read_tree_is_thread_safe_under_a_garbage_collection_callback(tmp_path):
    """JAX registers such a callback, and it can switch threads."""
    files.write_tree(tmp_path / "tree.npz", {"a": np.arange(3), "b": {"c": np.eye(2)}})

    def read_at_depth(depth):
        if depth:  # The race needs threads with different stack depths.
            return read_at_depth(depth - 1)
        return [files.read_tree(tmp_path / "tree.npz") for _ in range(300)][-1]

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6)
    gc.callbacks.append(lambda *_: time.sleep(1e-5))
    try:
        trees = list(map_with_prefetch(read_at_depth, range(4), thread_count=4))
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert all(tree["a"].tolist() == [0, 1, 2] and tree["b"]["c"].trace() == 2 for tree in trees)


_KEYS = st.text("ab./ ", max_size=2) | st.sampled_from(["a.npy", "é", "a\0", 1])
_LEAVES = st.sampled_from(
    [np.arange(2), np.array("x"), np.zeros(0), (1, 2), [], None, namedtuple("Pair", "a b")(1, 2)]
) | st.just(np.ones(2, jnp.bfloat16))
_TREES = st.recursive(_LEAVES, lambda subtrees: st.dictionaries(_KEYS, subtrees, max_size=2))


@given(st.dictionaries(_KEYS, _TREES, max_size=2))
def test_write_tree_round_trips_or_rejects(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "tree.npz"
    try:
        files.write_tree(path, tree)
    except UserError:
        assert not path.exists()
    else:
        assert repr(files.read_tree(path)) == repr(tree)


def test_write_tree_round_trips_empty_branches(tmp_path):
    files.write_tree(tmp_path / "tree.npz", {"a": {}, "b": {"c": {}}})
    assert files.read_tree(tmp_path / "tree.npz") == {"a": {}, "b": {"c": {}}}


def test_read_tree_never_returns_corrupt_data_after_a_bit_flip(tmp_path):
    path, tree = tmp_path / "tree.npz", {"a": {"b": np.arange(3.0)}, "c": np.ones((2, 1), "i2")}
    files.write_tree(path, tree)
    content = np.fromfile(path, np.uint8)
    for bit_index in range(8 * len(content)):
        corrupt_content = content.copy()
        corrupt_content[bit_index // 8] ^= 1 << bit_index % 8
        corrupt_content.tofile(path)
        with contextlib.suppress(*files.READ_ERRORS):
            np.testing.assert_equal(files.read_tree(path), tree)
