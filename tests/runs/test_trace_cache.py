"""A stored trace replaces tracing only for the same source, arguments and JAX settings."""

import jax
import numpy as np
import pytest

from asc_jax.features.level import levelled
from asc_jax.features.pooling import Summary
from asc_jax.storage import source_hash
from asc_jax.storage.traces import TraceCache

WAVEFORM = np.array([1, -1, 1, -1], np.float32)


def count_traces(directory, function=levelled, rms=0.5, waveform=WAVEFORM, wrap=lambda x: x):
    """Calls a new cache and a new jitted function, as a new process would."""
    traced_inputs = []

    @jax.jit(static_argnums=(0, 1))
    def scale_waveform(function, rms, waveform):
        traced_inputs.append(waveform)
        return wrap(function(waveform, rms=rms))

    program = TraceCache(directory).load_program(scale_waveform, (function, rms), (waveform,), {})
    (output,) = jax.tree.leaves(program(waveform))
    np.testing.assert_allclose(output, rms * waveform, rtol=1e-6)
    return len(traced_inputs)


@pytest.fixture(autouse=True)
def fixed_source_hash(monkeypatch):
    assert source_hash.hash_source([""], require_unmodified=False)
    monkeypatch.setattr(source_hash, "hash_source", lambda _: "first")


def test_trace_is_reused_until_its_key_changes(tmp_path, monkeypatch):
    assert [count_traces(tmp_path), count_traces(tmp_path)] == [1, 0]
    assert count_traces(tmp_path, rms=0.25) == 1
    assert count_traces(tmp_path, waveform=WAVEFORM[:2]) == 1
    with jax.default_matmul_precision("bfloat16"):
        assert count_traces(tmp_path) == 1
    monkeypatch.setattr(source_hash, "hash_source", lambda _: "second")
    assert [count_traces(tmp_path), count_traces(tmp_path)] == [1, 0]


def test_corrupt_trace_is_replaced(tmp_path):
    count_traces(tmp_path)
    (path,) = tmp_path.rglob("*.npz")
    path.write_bytes(path.read_bytes()[:-100])
    assert [count_traces(tmp_path), count_traces(tmp_path)] == [1, 0]


def test_user_code_edited_source_and_named_tuples_are_not_stored(tmp_path, monkeypatch):
    assert count_traces(tmp_path, lambda waveform, rms: rms * waveform) == 1
    assert count_traces(tmp_path, wrap=Summary) == 1
    monkeypatch.setattr(source_hash, "hash_source", lambda _: None)
    assert count_traces(tmp_path) == 1
    assert not list(tmp_path.iterdir())
