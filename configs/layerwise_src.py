"""The layer-wise ensemble with sparse representation classification (SRC).

asc-jax --config=layerwise_src --config.backbone.weights=sound8.npy --config.data.source=DATA
"""

from ml_collections import ConfigDict

from asc_jax.configs import layerwise


def get_config() -> ConfigDict:
    config = layerwise.get_config()
    config.name = "layerwise_src"
    config.layerwise.classifier = "src"
    return config
