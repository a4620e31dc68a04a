"""System 1 of Jung et al. 2017: mel frames and an i-vector into an MLP, with masked pre-training.

    python launch.py --config=configs/sys1.py

`asc_jax/schema.py` lists each section's keys, defaults and ranges. Keys that default to None are
computed from the size of the training set by `asc_jax.systems.sizes.choose`.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "sys1"
    config.system = "dual_input"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = placeholder(bool)

        # The first input: LDA-projected log mel frames with their context.
        config.features = schema.build_section(schema.DualInputFeatures())
        config.lda = schema.build_section(schema.LdaOptions())

        # The second input: the clip's i-vector.
        config.ubm = schema.build_section(schema.UbmOptions())
        config.ivector = schema.build_section(schema.IvectorOptions())

        config.network = schema.build_section(schema.DualInputNetwork())
        config.balancing = schema.build_section(schema.BalancingOptions())
        config.train = schema.build_section(schema.DualInputTraining())
    return base.add_network_keys(config)
