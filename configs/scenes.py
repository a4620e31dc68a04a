"""The recommended system: YAMNet and texture features, robust to gain and microphone changes.

asc-jax --config=scenes --config.data.source=DATA
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.configs import backbone, base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "scenes"
    config.system = "scenes"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = False
        config.backbone = backbone.get_config("yamnet")
        config.scenes = schema.build_section(schema.ScenesOptions())
    return config.lock()
