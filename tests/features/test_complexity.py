"""Compares MAC counts with closed-form and published values."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from asc_jax.complexity import count_macs, front_end
from asc_jax.errors import UserError
from asc_jax.features import spectral, texture
from asc_jax.models.yamnet import Yamnet

MATRIX = np.ones((6, 6), np.float32)
ROW = np.ones(6, np.float32)


def make_array_spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def count_module_macs(module, *shape, **options):
    def init_variables(x):
        return module.init(jax.random.key(0), x, **options)

    variables = jax.eval_shape(init_variables, make_array_spec(*shape))
    return count_macs(
        lambda variables, x: module.apply(variables, x, **options),
        variables,
        make_array_spec(*shape),
    )


def apply_layer(x):
    return x @ MATRIX


@pytest.mark.parametrize(
    ("module", "shape", "expected"),
    [
        (nn.Dense(7), (5, 3), 5 * 3 * 7),
        (nn.Conv(6, (3, 5)), (2, 10, 8, 4), 4 * 6 * 15 * (2 * 10 * 8)),
        (nn.Conv(6, (3, 3), strides=(2, 4)), (1, 10, 8, 4), 4 * 6 * 9 * (5 * 2)),
        (nn.Conv(6, (3, 3), feature_group_count=2), (1, 10, 8, 4), 2 * 6 * 9 * 80),
        (nn.Conv(6, (3,), kernel_dilation=2, padding="VALID"), (1, 10, 4), 4 * 6 * 3 * 6),
        (nn.ConvTranspose(6, (3,), strides=(2,)), (1, 10, 4), 4 * 6 * 3 * 20),
        # The example in the README of DCASE's 2024 baseline.
        (nn.Conv(64, (3, 3), (1, 2), feature_group_count=64), (1, 64, 17, 64), 331_776),
        # Four projections of 5 steps, then scores and their weighted sums.
        (nn.MultiHeadDotProductAttention(2), (5, 8), 4 * 5 * 8 * 8 + 2 * 5 * 5 * 8),
        # Three gates, each on the input and on the state, for 5 steps.
        (nn.RNN(nn.GRUCell(4)), (1, 5, 3), 5 * 3 * (3 * 4 + 4 * 4)),
        (nn.LayerNorm(), (5, 3), 0),
    ],
)
def test_layer_macs_match_formula(module, shape, expected):
    assert count_module_macs(module, *shape) == expected


def test_yamnet_has_published_69_million_macs_per_patch():
    assert round(count_module_macs(Yamnet(), 1, 96, 64, method="taps") / 1e6) == 69


def test_count_macs_includes_nested_calls():
    jvp_layer, vjp_layer = jax.custom_jvp(apply_layer), jax.custom_vjp(apply_layer)
    jvp_layer.defjvp(lambda x, dx: (apply_layer(*x), apply_layer(*dx)))
    vjp_layer.defvjp(lambda x: (apply_layer(x), None), lambda _, dy: (apply_layer(dy),))
    for function in (jax.jit(apply_layer), jax.checkpoint(apply_layer), jvp_layer, vjp_layer):
        assert count_macs(jax.jit(function), ROW) == 36


def test_count_macs_multiplies_by_loop_length_and_batch_size():
    def apply_layer_five_times(x):
        return lax.fori_loop(0, 5, lambda _, x: apply_layer(x), x)

    assert count_macs(apply_layer_five_times, ROW) == 5 * 36
    assert count_macs(jax.vmap(apply_layer_five_times), make_array_spec(3, 6)) == 3 * 5 * 36
    assert (
        count_macs(
            lambda x: lax.map(apply_layer_five_times, x, batch_size=2), make_array_spec(7, 6)
        )
        == 7 * 5 * 36
    )
    convolve = jax.vmap(lambda x, kernel: jnp.convolve(x, kernel, "valid"))
    assert count_macs(convolve, make_array_spec(3, 10), make_array_spec(3, 4)) == 3 * 4 * 7


def test_count_macs_uses_most_expensive_cond_branch_and_exported_platform_branch():
    def apply_layer_twice(x):
        return apply_layer(apply_layer(x))

    assert count_macs(lambda x: lax.cond(x[0] > 0, apply_layer, apply_layer_twice, x), ROW) == 72
    assert (
        count_macs(
            lambda x: lax.platform_dependent(x, default=apply_layer_twice, onnx=apply_layer), ROW
        )
        == 36
    )
    assert (
        count_macs(
            lambda x: lax.platform_dependent(x, default=apply_layer, cpu=apply_layer_twice), ROW
        )
        == 36
    )


def test_count_macs_excludes_constant_operations():
    apply_squared_kernel = jax.jit(lambda x, kernel: x @ (kernel @ kernel))
    assert count_macs(lambda x: apply_squared_kernel(x, MATRIX), ROW) == 36
    assert count_macs(apply_squared_kernel, ROW, MATRIX) == 36 + 216


def test_count_macs_excludes_dead_code():
    compute_two_outputs = jax.jit(lambda x: (x @ np.ones((4, 3)), x @ np.ones((4, 50))))
    assert count_macs(lambda x: compute_two_outputs(x)[0], np.ones(4)) == 4 * 3


def test_count_macs_excludes_front_end():
    def run_model(waveform):
        return apply_layer(spectral.mfcc(spectral.log_mel(waveform, rate_hz=8000), coefficients=6))

    def compute_texture(spectra):
        return texture.texture(texture.band_power(spectra, rate_hz=8000))

    assert count_macs(jax.vmap(jax.jit(run_model)), make_array_spec(2, 8000)) == 2 * 98 * 36
    assert count_macs(compute_texture, make_array_spec(100, 129)) == 0
    assert count_macs(lambda x: apply_layer(front_end()(jax.jit(apply_layer))(x)), ROW) == 36


def test_count_macs_rejects_while_loops_callbacks_and_missing_inputs():
    def make_while_loop(body):
        return lambda x: lax.while_loop(lambda x: x[0] < 9, body, apply_layer(x))

    assert count_macs(make_while_loop(lambda x: 2 * x), ROW) == 36
    with pytest.raises(UserError, match="while_loop"):
        count_macs(make_while_loop(apply_layer), ROW)
    with pytest.raises(UserError, match="pure_callback"):
        count_macs(lambda x: jax.pure_callback(apply_layer, make_array_spec(6), x), ROW)
    with pytest.raises(UserError, match="input"):
        count_macs(lambda: apply_layer(ROW))
