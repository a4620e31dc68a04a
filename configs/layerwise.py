"""Singh et al. 2018: a polynomial SVM on each of SoundNet's 15 layers, with summed scores.

asc-jax --config=layerwise --config.backbone.weights=sound8.npy --config.data.source=DATA
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.classifiers import dlsi, sparse, svm
from asc_jax.configs import backbone, base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "layerwise"
    config.system = "layerwise"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = placeholder(bool)
        config.backbone = backbone.get_config("soundnet")

        config.layerwise = schema.build_section(schema.LayerwiseOptions())
        config.svm = schema.build_section(svm.Options())
        config.src = schema.build_section(sparse.Options())
        config.dlsi = schema.build_section(dlsi.Options())
    return config.lock()
