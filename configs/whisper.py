"""The layer-wise ensemble on Whisper's encoder, whose weights are downloaded on first use.

asc-jax --config=whisper --config.data.source=DATA
"""

from ml_collections import ConfigDict

from asc_jax.configs import backbone, layerwise


def get_config() -> ConfigDict:
    config = layerwise.get_config()
    config.name = "whisper"
    config.backbone = backbone.get_config("whisper")
    config.layerwise.pooling = "mean_std"
    # A transformer has a few outlier features, which would otherwise dominate every distance.
    config.layerwise.standardise = True
    config.svm.kernel = "rbf"
    config.fusion.rule = "learned"
    return config
