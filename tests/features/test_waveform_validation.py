import functools

import jax
import numpy as np
import pytest

from asc_jax.errors import UserError
from asc_jax.features import spectral
from asc_jax.models import soundnet, whisper, yamnet

PCM = np.random.default_rng(0).integers(-3000, 3000, 16000, np.int16)
FRONT_ENDS = [spectral.log_mel, whisper.compute_log_mel, yamnet.compute_spectrogram]
NETWORK_INITIALISERS = [
    functools.partial(jax.eval_shape, network().init, jax.random.key(0))
    for network in (soundnet.SoundNet, whisper.WhisperEncoder, yamnet.Yamnet)
]


@pytest.mark.parametrize("function", FRONT_ENDS)
def test_front_ends_scale_int16(function):
    jitted_function = jax.jit(function)
    np.testing.assert_allclose(jitted_function(PCM), jitted_function(PCM / 32768), atol=1e-4)


def test_soundnet_scales_int16():
    network, rng = soundnet.SoundNet(), np.random.default_rng(0)
    shapes = NETWORK_INITIALISERS[0](PCM)
    variables = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32), shapes)
    compute_pool1 = jax.jit(lambda waveform: network.apply(variables, waveform)["pool1"])
    np.testing.assert_allclose(compute_pool1(PCM), compute_pool1(PCM / 32768), rtol=1e-5)


@pytest.mark.parametrize("function", FRONT_ENDS + NETWORK_INITIALISERS)
def test_int32_and_invalid_shapes_are_rejected(function):
    with pytest.raises(UserError, match="not int32"):
        function(PCM.astype(np.int32))
    shapes = [(16000, 2)] + [(2, 16000), (1, 16000)] * (function is not spectral.log_mel)
    for shape in shapes:
        with pytest.raises(UserError, match=rf"shape is \({shape[0]}, "):
            function(np.zeros(shape, np.float32))
