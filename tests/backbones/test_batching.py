"""Batching across clips, at an accelerator's batch sizes, matches running each clip separately."""

import tracemalloc

import jax
import numpy as np
import pytest

from asc_jax import devices, settings, shapes, threads
from asc_jax.backbones import batching
from asc_jax.backbones.batching import Batches, Step, batchable, map_batched, to_batchable
from asc_jax.errors import UserError
from asc_jax.schema import FrontEnd
from asc_jax.systems import build_system, log_mel
from asc_jax.systems.dual_input.system import DualInput
from tests.backbones.reference import make_noise

GROUP_SIZE = 4
RANDOM_WEIGHTS = {"backbone.weights": "random"}
SOUNDNET_OVERRIDES = RANDOM_WEIGHTS | {"backbone.rate_hz": "8000"}
SYSTEM_OVERRIDES = {
    "sys1": {},
    "baseline": {},
    "layerwise": SOUNDNET_OVERRIDES | {"layerwise.segment_s": "1"},
    "soundnet_end_to_end": SOUNDNET_OVERRIDES | {"end_to_end.fine_tune": "False"},
    "scenes": RANDOM_WEIGHTS | {"scenes.segment_s": "1", "scenes.views": "3"},
}


@pytest.fixture
def batch_shapes(monkeypatch):
    """The input shape of each device call, with enough memory for groups of `GROUP_SIZE`."""
    run_step, recorded_shapes = batching.run_step, []

    def record_shape(function, options, weights, waveforms, *metadata):
        recorded_shapes.append(waveforms.shape)
        return run_step(function, options, weights, waveforms, *metadata)

    memory_bytes = 64 * GROUP_SIZE * batching._CLIP_BYTES
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: memory_bytes)
    monkeypatch.setattr(batching, "run_step", record_shape)
    return recorded_shapes


def sum_window(_weights, window):
    return window.sum()


def negate_window(_weights, window):
    return -window


@batchable
def sum_clip(windows, *, batches):
    sums = []
    for window in windows:
        batches.add(Step(sum_window, 4), sums.append, window)
    return lambda: sum(sums)


def build_named_system(name, overrides):
    return build_system(settings.apply_overrides(settings.load_config(name), overrides))


def make_noise_clips(rate_hz, channel_counts=(2, 2, 1, 2, 2)):
    rng = np.random.default_rng(0)
    sample_counts = [round(rate_hz * duration_s) for duration_s in (0.4, 2.6, 0.01, 1.0, 1.2)]
    return [
        [rng.normal(0, rng.uniform(0.01, 0.3), shape).astype("f")]
        for shape in zip(sample_counts, channel_counts, strict=True)
    ]


def assert_trees_close(actual_tree, expected_tree, relative_tolerance=1e-5):
    for actual, expected in zip(*map(jax.tree.leaves, (actual_tree, expected_tree)), strict=True):
        tolerance = relative_tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_batch_size_scales_with_device_memory(monkeypatch):
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: None)
    assert devices.get_batch_size(2**20) == 4
    assert devices.get_batch_size(2**30) == 1
    assert devices.get_batch_size(2**30, min_size=3) == 3
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: 60 * 10**9)
    assert devices.get_batch_size(2**20) == 512
    assert devices.get_cache_limit_bytes() == 30 * 10**9 * jax.device_count()


def test_map_padded_packs_chunks_into_zero_padded_batches():
    batches = []

    def negate_rows(rows):
        batches.append(rows.tolist())
        return -rows

    chunks = [("a", [np.array([1])]), ("b", [np.arange(2, 8)]), ("c", [np.array([8])])]
    outputs = [(tag, rows.tolist()) for tag, rows in shapes.map_padded(negate_rows, chunks, 3)]
    assert batches == [[1, 2, 3], [4, 5, 6], [7, 8, 0]]
    assert outputs == [("a", [-1]), ("b", [-2, -3]), ("b", [-4, -5, -6]), ("b", [-7]), ("c", [-8])]


@pytest.mark.parametrize("row_count", [0, 3, 4, 9])
def test_apply_padded_trims_the_output_axis(row_count):
    rows = np.arange(2 * row_count).reshape(row_count, 2)
    actual = shapes.apply_padded(np.transpose, [rows], 4, output_axis=1)
    np.testing.assert_array_equal(actual, rows.T, strict=True)


def test_map_batched_uses_one_shape_and_preserves_order(batch_shapes):
    clips = [[np.full(3, index, "f")] * count for index, count in enumerate((1, 6, 2, 3, 1))]
    assert list(map_batched(sum_clip, clips)) == [0, 18, 12, 27, 12]
    assert batch_shapes == [(GROUP_SIZE, 3)] * 4


@pytest.mark.parametrize("inexact_value", [None, 2.0**-16, 1.0, -3.0, 1e30, np.nan])
def test_16_bit_windows_are_sent_as_int16_with_equal_values_and_order(inexact_value, monkeypatch):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, (12, 50, 2))
    samples[0, 0] = -(2**15), 2**15 - 1
    windows, outputs, sent_dtypes = (samples / 2**15).astype("f"), [], []
    if inexact_value is not None:
        windows[5, -1, -1] = inexact_value
    run_step = batching.run_step

    def record_dtype(function, options, weights, waveforms):
        # A batch that is still a NumPy array has not been converted from int16 on the device.
        sent_dtypes.append(waveforms.dtype if isinstance(waveforms, np.ndarray) else np.int16)
        return run_step(function, options, weights, waveforms)

    monkeypatch.setattr(batching, "run_step", record_dtype)
    batches = Batches(GROUP_SIZE)
    for group in (windows[:10], windows[10:]):
        for window in group:
            batches.add(Step(negate_window, 4), outputs.append, window)
        batches.flush()
    np.testing.assert_array_equal(outputs, -windows, strict=True)
    later_dtype = np.int16 if inexact_value is None else np.float32
    assert sent_dtypes == [np.int16, later_dtype, later_dtype, np.int16]


def test_map_batched_reads_no_further_clip_without_prefetching(batch_shapes):
    clips = iter([[np.ones(3, "f")]] * 5)
    assert next(map_batched(sum_clip, clips, max_pending_count=0)) == 3
    assert (len(list(clips)), batch_shapes) == (4, [(1, 3)])


def test_map_batched_bounds_memory_for_a_long_clip(batch_shapes):
    sum_clip([np.ones(2**16, "f")])
    tracemalloc.start()
    (total,) = map_batched(sum_clip, [(np.ones(2**16, "f") for _ in range(400))])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 400 * 2**16 and peak_bytes < 40e6


@pytest.mark.parametrize("function", [sum_clip, lambda windows: sum(map(np.sum, windows))])
def test_map_batched_limits_pending_results(batch_shapes, monkeypatch, function):
    monkeypatch.setattr(batching, "_MAX_GROUP_BYTES", 10)
    monkeypatch.setattr(threads, "XLA_THREAD_COUNT", 1)
    read_indices = []

    def read_clip(index):
        read_indices.append(index)
        yield np.full(3, index, "f")

    for index, total in enumerate(map_batched(function, map(read_clip, range(20)))):
        assert total == 3 * index and len(read_indices) <= index + 3


def test_to_batchable_shares_batches_and_raises_errors_at_the_await(batch_shapes):
    def read_clip(value):
        if value < 0:
            raise UserError("unreadable")
        yield np.full(3, value, "f")

    @to_batchable
    async def sum_twice(value):
        if value is None:
            return "skipped"
        try:
            calls = [(sum_clip, read_clip(value)) for _ in range(2)]
            return sum(await batching.gather_batched(calls))
        except UserError as error:
            return str(error)

    assert list(map_batched(sum_twice, [1, -1, None, 2])) == [6, "unreadable", "skipped", 12]
    assert batch_shapes == [(GROUP_SIZE, 3)]
    assert sum_twice(3) == 18


def test_to_batchable_rejects_a_second_await():
    @to_batchable
    async def await_twice(value):
        return await batching.run_batched(abs, await batching.run_batched(abs, value))

    with pytest.raises(RuntimeError, match="gather_batched"):
        await_twice(1)


def test_map_batched_calls_an_undecorated_override(batch_shapes):
    class OffsetSystem(DualInput):
        def extract(self, blocks):
            return {"log_mel": super().extract(blocks)["log_mel"] + 1}

    config, clips = settings.load_config("sys1"), make_noise_clips(44_100)
    expected = [DualInput(config).extract(clip)["log_mel"] + 1 for clip in clips]
    assert_trees_close(list(map_batched(OffsetSystem(config).extract, clips)), expected)


@pytest.mark.parametrize("name", SYSTEM_OVERRIDES)
def test_batched_features_match_unbatched_features(name, batch_shapes):
    system = build_named_system(name, SYSTEM_OVERRIDES[name])
    clips = make_noise_clips(system.rate_hz, channel_counts=[2] * 5)
    batch_shapes.clear()
    features = list(map_batched(system.extract, clips))
    batched_call_count = len(batch_shapes)
    assert_trees_close(features, list(map(system.extract, clips)), 1e-3 if system.views else 1e-5)
    assert batched_call_count < len(batch_shapes) - batched_call_count
    changed_clips = [[9 * waveform[::-1]] for (waveform,) in clips]
    changed_clips[1] = clips[1]
    np.testing.assert_equal(list(map_batched(system.extract, changed_clips))[1], features[1])
    if system.views:
        batches = Batches(GROUP_SIZE)
        deferred_results = [
            batches.start(system.extract_views, clip, np.random.default_rng(0)) for clip in clips
        ]
        batches.flush()
        for get_result, clip in zip(deferred_results, clips, strict=True):
            expected = system.extract_views(clip, np.random.default_rng(0))
            assert_trees_close(get_result(), expected, 1e-3)


def test_extract_to_embed_batches_clips_of_any_channel_count(batch_shapes):
    system = build_named_system("layerwise", SOUNDNET_OVERRIDES | {"layerwise.pooling": "mean_std"})
    clips = make_noise_clips(system.rate_hz)
    features = list(map_batched(system.extract_to_embed, clips))
    assert len(batch_shapes) == 2
    assert_trees_close(features, [system.extract_to_embed(clip) for clip in clips])


def test_extract_log_mel_detects_stereo_from_one_sample():
    front_end = FrontEnd(8000, 25.0, 10.0, 8, 1.0)
    waveform = np.repeat(make_noise(30_000)[:, None], 2, axis=1)
    assert len(log_mel.extract_log_mel(front_end, [waveform])["log_mel"]) == 1
    waveform[20_000, 1] += 1e-6
    assert len(log_mel.extract_log_mel(front_end, [waveform])["log_mel"]) == 3
