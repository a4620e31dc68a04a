"""The MFCC-GMM baseline of DCASE 2016, as a reference point for any data set.

python launch.py --config=configs/baseline.py
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.configs import base, features


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "baseline"
    config.system = "baseline"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = placeholder(bool)

        config.features = features.get_config()
        config.features.window_ms = 40.0
        config.features.shift_ms = 20.0
        config.gmm = schema.build_section(schema.GmmOptions())
    return config
