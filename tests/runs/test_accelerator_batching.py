"""Predictions are the same at an accelerator's batch sizes as at a CPU's."""

import numpy as np
import pytest

from asc_jax import devices, load_model
from asc_jax.errors import UserError
from asc_jax.inference.model import to_clips
from asc_jax.systems.layerwise import Layerwise


def simulate_accelerator_memory(monkeypatch):
    monkeypatch.setattr(devices, "get_memory_limit_bytes", lambda: 2**31)


@pytest.fixture(scope="module")
def waveforms():
    rng = np.random.default_rng(0)
    return [
        rng.normal(0, 0.1, (sample_count, 2)).astype("f")
        for sample_count in (9000, 70_000, 300, 44_100, 20_000)
    ]


@pytest.mark.parametrize("config_name", ["sys1", "baseline"])
def test_accelerator_batch_sizes_preserve_clip_and_timeline_probabilities(
    config_name, get_trained_run, waveforms, monkeypatch
):
    model = load_model(get_trained_run(config_name), fold=1)

    def predict_probabilities():
        timeline = model.timeline(waveforms[1], window_s=0.3, rate_hz=44_100)
        return np.vstack(
            [model.predict(waveforms, rate_hz=44_100).probabilities, timeline.probabilities]
        )

    expected = predict_probabilities()
    simulate_accelerator_memory(monkeypatch)
    np.testing.assert_allclose(predict_probabilities(), expected, atol=1e-4)


def test_read_or_extraction_error_affects_only_its_clip(get_trained_run, waveforms, monkeypatch):
    model = load_model(get_trained_run("layerwise"), fold=1)
    expected = model.predict(waveforms, rate_hz=44_100).probabilities
    compute_features, calls = Layerwise.to_features, []

    def fail_on_second_call(system, vector):
        calls.append(vector)
        if len(calls) == 2:
            raise UserError("not finite")
        return compute_features(system, vector)

    simulate_accelerator_memory(monkeypatch)
    monkeypatch.setattr(Layerwise, "to_features", fail_on_second_call)
    nan_waveform = np.append(np.resize(waveforms[1], (600_000, 2)), [[np.nan, 0]], axis=0)
    (predictions,) = model.predictor.predict_clips(
        to_clips([waveforms[0], nan_waveform, *waveforms[1:3]], 44_100)
    )
    assert [prediction.error is None for prediction in predictions] == [True, False, False, True]
    actual = [predictions[0].probabilities, predictions[3].probabilities]
    np.testing.assert_allclose(actual, expected[[0, 2]], atol=1e-4)
