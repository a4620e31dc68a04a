import jax
import numpy as np
import pytest
import scipy.signal

from asc_jax.features import microphones


@pytest.mark.parametrize("rate_hz", [8000, 32_000, 44_100])
@pytest.mark.parametrize("seed", range(4))
def test_impulse_response_matches_gains_without_delay(seed, rate_hz):
    microphone = microphones.generate(np.random.default_rng(seed))
    microphone = microphone._replace(echo_gains=0 * microphone.echo_gains)
    response = microphones.impulse_response(microphone, rate_hz=rate_hz)
    frequencies_hz, frequency_response = scipy.signal.freqz(
        response, worN=np.geomspace(150, 3900, 200), fs=rate_hz
    )
    error_db = 20 * np.log10(np.abs(frequency_response)) - microphones.compute_gain_db(
        microphone, frequencies_hz
    )
    assert np.abs(error_db).mean() < 0.3
    assert np.abs(response).argmax() < rate_hz / 1000


def test_impulse_response_contains_echo_at_its_delay():
    microphone = microphones.Microphone(1e-3, 2, 1e9, 4, np.zeros(2), np.zeros(2), [0.01], [-0.5])
    response = microphones.impulse_response(microphone, rate_hz=8000)
    np.testing.assert_allclose(response, np.eye(512)[0] - np.eye(512)[80] / 2, atol=1e-5)


def test_gain_is_minus_3_db_at_cutoff_frequencies():
    microphone = microphones.Microphone(100, 2, 8000, 4, np.zeros(2), np.zeros(2))
    gains_db = microphones.compute_gain_db(microphone, np.array([10, 100, 1000, 8000]))
    np.testing.assert_allclose(gains_db, [-40, -3.01, 0, -3.01], atol=0.01)


@pytest.mark.parametrize("record", [microphones.record, jax.jit(microphones.record)])
@pytest.mark.parametrize(
    ("shape", "response_length"), [((1,), 50), ((999,), 1), ((926,), 50), ((999, 2), 65)]
)
def test_record_convolves_and_preserves_power(record, shape, response_length):
    rng = np.random.default_rng(0)
    waveform, response = rng.normal(size=shape).astype("f"), rng.normal(size=response_length)
    expected = scipy.signal.lfilter(response, 1, waveform, axis=0)
    expected *= np.linalg.norm(waveform) / np.linalg.norm(expected)
    actual = record(waveform, response)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert not record(0 * waveform, response).any()
    assert not record(waveform, 0 * response).any()
