"""The layer-wise ensemble with incoherent dictionaries (DLSI).

asc-jax --config=layerwise_dlsi --config.backbone.weights=sound8.npy --config.data.source=DATA
"""

from ml_collections import ConfigDict

from asc_jax.configs import layerwise


def get_config() -> ConfigDict:
    config = layerwise.get_config()
    config.name = "layerwise_dlsi"
    config.layerwise.classifier = "dlsi"
    return config
