"""The MLP and the ResNet of Systems 1 to 4: their architecture and their gradients."""

import jax
import numpy as np
import pytest

from asc_jax.models.mlp import Mlp
from asc_jax.models.resnet import ResNet

INPUTS = np.random.default_rng(0).normal(size=(32, 12)).astype(np.float32)


def list_kernel_shapes(network):
    params = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 650)))["params"]
    return sorted(layer["kernel"].shape for layer in params.values() if "kernel" in layer)


def test_mlp_and_resnet_have_4_and_42_hidden_layers():
    assert list_kernel_shapes(Mlp(15)) == [(512, 15), *[(512, 512)] * 3, (650, 512)]
    assert list_kernel_shapes(ResNet(15)) == [(512, 15), *[(512, 512)] * 41, (650, 512)]


@jax.default_matmul_precision("highest")
def test_resnet_matches_a_numpy_implementation_of_the_paper():
    network, rng = ResNet(3, width=8, blocks=2), np.random.default_rng(1)
    shapes = jax.eval_shape(network.init, jax.random.key(0), INPUTS)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4"), shapes)
    params = variables["params"]

    def apply_dense(x, name):
        return x @ params[name]["kernel"]

    def apply_norm_relu(x, name):
        z_scores = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5)
        return np.maximum(z_scores * params[name]["scale"] + params[name]["bias"], 0)

    def compute_residual(x, index):
        hidden_units = apply_norm_relu(apply_dense(x, f"inner_{index}"), f"inner_norm_{index}")
        return apply_dense(hidden_units, f"outer_{index}")

    x = apply_norm_relu(apply_dense(INPUTS, "first"), "first_norm")
    x = x + compute_residual(x, 0)
    x = x + compute_residual(apply_norm_relu(x, "sum_norm_0"), 1)
    x = apply_norm_relu(apply_dense(apply_norm_relu(x, "sum_norm_1"), "last"), "last_norm")
    expected_logits = apply_dense(x, "output") + params["output"]["bias"]
    logits, _ = network.apply(variables, INPUTS, training=True, mutable="batch_stats")
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)


@pytest.mark.parametrize("layer_count, dropout_rate", [(1, 0.2), (2, 0.5)])
def test_mlp_dropout_has_the_expected_rate_and_preserves_the_mean(layer_count, dropout_rate):
    network, rngs = Mlp(510, width=510, layers=layer_count), {"dropout": jax.random.key(1)}
    variables = network.init(jax.random.key(0), INPUTS)
    variables["params"]["output"]["kernel"] = np.eye(510)
    variables["params"][f"norm_{layer_count - 1}"] = {"scale": np.zeros(510), "bias": np.ones(510)}
    outputs, _ = network.apply(variables, INPUTS, training=True, rngs=rngs, mutable="batch_stats")
    assert float((outputs == 0).mean()) == pytest.approx(dropout_rate, abs=0.015)
    assert float(outputs.mean()) == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(network.apply(variables, INPUTS), 1)


def test_mixed_precision_gradient_approximates_the_float32_gradient():
    variables = Mlp(3, width=16).init(jax.random.key(0), INPUTS)

    def compute_gradient(mixed_precision):
        network = Mlp(3, width=16, mixed_precision=mixed_precision, fast_gradients=True)
        differentiate_loss = jax.grad(
            lambda variables: (network.apply(variables, INPUTS) ** 2).sum()
        )
        gradients = jax.jit(differentiate_loss)(variables)["params"]
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])

    expected = compute_gradient(mixed_precision=False)
    error = compute_gradient(mixed_precision=True) - expected
    assert 0 < np.linalg.norm(error) / np.linalg.norm(expected) < 0.05


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("network", [Mlp(3, 6, 2), ResNet(3, 6, 1)], ids=["mlp", "resnet"])
@jax.default_matmul_precision("highest")
def test_forward_mode_derivatives_match_reverse_mode(network, is_training):
    variables, rngs = network.init(jax.random.key(0), INPUTS), {"dropout": jax.random.key(1)}

    def compute_score(inputs):
        logits, _ = network.apply(variables, inputs, is_training, rngs=rngs, mutable="batch_stats")
        return jax.nn.log_softmax(logits)[0, 0]

    inputs, compute_gradient = INPUTS[:5], jax.grad(compute_score)
    forward_gradient = jax.jit(jax.jacfwd(compute_score))(inputs)
    np.testing.assert_allclose(forward_gradient, jax.jit(compute_gradient)(inputs), atol=1e-4)
    hessian = jax.jit(jax.hessian(compute_score))(inputs)
    reverse_hessian = jax.jit(jax.jacrev(compute_gradient))(inputs)
    np.testing.assert_allclose(hessian, reverse_hessian, atol=1e-3, rtol=1e-3)
    assert np.abs(hessian).max() > 1e-3


@pytest.mark.parametrize("network", [Mlp(3, 6, 2), ResNet(3, 6, 1)], ids=["mlp", "resnet"])
def test_fast_gradients_match_autodiff(network):
    variables, rngs = network.init(jax.random.key(0), INPUTS), {"dropout": jax.random.key(1)}

    def compute_gradients(module):
        def compute_loss(params, inputs):
            collections = variables | {"params": params}
            logits, _ = module.apply(collections, inputs, True, rngs=rngs, mutable=True)
            return jax.nn.log_softmax(logits).sum()

        return jax.tree.leaves(jax.jit(jax.grad(compute_loss, (0, 1)))(variables["params"], INPUTS))

    gradients = compute_gradients(network.clone(fast_gradients=True))
    for actual, expected in zip(gradients, compute_gradients(network), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
