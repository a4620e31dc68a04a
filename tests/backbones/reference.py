"""Float64 NumPy reference implementations of SoundNet and pooling, and shared test inputs."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asc_jax.backbones.soundnet import generate_random_weights
from asc_jax.configs import backbone

POOL_SIZES = {"conv1": 8, "conv2": 8, "conv5": 4}


def make_backbone_config(name, weights):
    config = backbone.get_config(name)
    config.weights = str(weights)
    return config


def make_noise(sample_count, seed=0):
    rng = np.random.default_rng([seed, sample_count])
    return rng.normal(0, 0.1, sample_count).astype(np.float32)


def make_soundnet_weights():
    """Returns random kernels, biases and batch normalisation statistics."""
    rng, variables = np.random.default_rng(1), generate_random_weights()
    for name, params in variables["params"].items():
        bias, gamma, beta, mean, std = rng.normal(0, 1, (5, len(params["bias"]))).astype("f")
        params.update(bias=bias, gamma=gamma, beta=beta)
        variables["batch_stats"][name] = {"mean": mean, "var": std**2 + 0.5}
    return variables


def run_soundnet(variables, waveform):
    x, layers = 256 * waveform.astype(np.float64)[:, None], {}
    for number in range(1, 8):
        name = f"conv{number}"
        params, stats = variables["params"][name], variables["batch_stats"][name]
        width = len(params["kernel"])
        patches = sliding_window_view(np.pad(x, ((width // 2,) * 2, (0, 0))), width, axis=0)[::2]
        x = np.tensordot(patches, params["kernel"], ((2, 1), (0, 1))) + params["bias"]
        x = (x - stats["mean"]) / np.sqrt(stats["var"] + 1e-5) * params["gamma"] + params["beta"]
        layers[f"p-{name}"] = x
        layers[name] = x = x.clip(0)
        if size := POOL_SIZES.get(name):
            x = x[: len(x) // size * size].reshape(-1, size, x.shape[1]).max(1)
            layers[f"pool{number}"] = x
    del layers["p-conv1"], layers["conv1"]
    return layers


def pool_layers(layers, pooling):
    pool_values = {
        "sum": lambda values: values.sum(0),
        "max": lambda values: values.max(0),
        "mean_std": lambda values: np.concatenate([values.mean(0), values.std(0)]),
    }[pooling]
    return {name: pool_values(np.asarray(values, np.float64)) for name, values in layers.items()}


def assert_layers_close(actual, expected, relative_tolerance=1e-4):
    """Compares each layer within `relative_tolerance` times its maximum absolute value."""
    assert set(actual) == set(expected)
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        tolerance = relative_tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance, err_msg=name)
