"""Trains a custom Flax network, counts its parameters and MACs, and exports it.

python examples/own_network.py DATA RUN
"""

import sys

import flax.linen as nn
import jax

import asc_jax
from asc_jax.configs import mobile


class ConvNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, log_mel: jax.Array, training: bool) -> jax.Array:
        x = log_mel[..., None]
        for map_count in (8, 16, 32):
            x = nn.Conv(map_count, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(not training, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not training)(x.mean(axis=1).reshape(len(x), -1))
        return nn.Dense(self.classes)(x)


asc_jax.models.register_network("plain", ConvNet)

if __name__ == "__main__":
    config, (source, workdir) = mobile.get_config(), sys.argv[1:]
    config.name = config.network.name = "plain"
    config.data.source, config.features.bands, config.train.epochs = source, 64, 3
    results = asc_jax.experiment.run(config, workdir)
    print(results["accuracy"], results["complexity"])
    print(asc_jax.load_model(workdir).export(f"{workdir}/plain.onnx"))
