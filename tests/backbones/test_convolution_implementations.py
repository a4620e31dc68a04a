"""The accelerator convolutions match the CPU convolutions and the NumPy reference."""

import jax
import numpy as np
import pytest

from asc_jax.complexity import count_macs
from asc_jax.models import layers
from asc_jax.models.mobile import Mobile
from asc_jax.models.soundnet import STRIDE, SoundNet
from tests.backbones import reference
from tests.backbones.reference import assert_layers_close


def select_implementation(monkeypatch, platform):
    monkeypatch.setattr(
        layers, "convolve_by_platform", lambda *inputs, **functions: functions[platform](*inputs)
    )


def test_accelerator_soundnet_matches_reference_and_ignores_padding(monkeypatch):
    select_implementation(monkeypatch, "accelerator")
    variables, waveform = reference.make_soundnet_weights(), reference.make_noise(12_345)
    padded_waveform = np.pad(waveform, (0, 3000), constant_values=np.nan)
    expected = reference.run_soundnet(variables, waveform)

    @jax.jit
    def run_methods(variables, padded_waveform, length):
        apply_model = jax.tree_util.Partial(SoundNet().apply, variables)
        return (
            apply_model(padded_waveform, length),
            apply_model(padded_waveform, length, 0, STRIDE, pooling="sum", method="pooled"),
            apply_model(padded_waveform[None, : len(waveform)], method="mean_conv7")[0],
        )

    outputs, summaries, mean = jax.device_get(
        run_methods(variables, padded_waveform, len(waveform))
    )
    assert_layers_close({name: outputs[name][: len(expected[name])] for name in expected}, expected)
    totals = {name: summary.total for name, summary in summaries.items()}
    assert_layers_close(totals, reference.pool_layers(expected, "sum"))
    assert_layers_close({"conv7": mean}, {"conv7": expected["conv7"].mean(0)})


@pytest.fixture
def mobile_inputs():
    rng = np.random.default_rng(0)
    network, batch = Mobile(3, maps=(4, 6), blocks=(0, 1)), rng.standard_normal((2, 11, 40), "f")
    shapes = jax.eval_shape(network.init, jax.random.key(0), batch)
    return network, jax.tree.map(lambda leaf: rng.random(leaf.shape, "f"), shapes), batch


def test_mobile_logits_match_between_cpu_and_accelerator(monkeypatch, mobile_inputs):
    network, variables, batch = mobile_inputs
    logits = []
    for platform in ("cpu", "accelerator"):
        select_implementation(monkeypatch, platform)
        with jax.default_matmul_precision("highest"):
            logits.append(jax.jit(lambda *inputs: network.apply(*inputs))(variables, batch))
    np.testing.assert_allclose(*logits, rtol=1e-5)


def test_count_macs_is_independent_of_the_backend(monkeypatch, mobile_inputs):
    network, variables, batch = mobile_inputs
    mac_counts = set()
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        mac_counts.add(count_macs(lambda *inputs: network.apply(*inputs), variables, batch))
    assert len(mac_counts) == 1
