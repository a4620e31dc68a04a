"""A small network on log mel frames, within DCASE 2025's limits. It also trains custom networks.

    asc-jax --config=mobile --config.data.source=DATA

Add `--config.teacher=RUN` to distil a finished run. `asc_jax/schema.py` lists each section's keys,
defaults and ranges.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "mobile"
    config.system = "network"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = False
        config.teacher = ""

        config.features = schema.build_section(
            schema.FrontEnd(
                rate_hz=32_000, window_ms=64.0, shift_ms=32.0, bands=192, noise_floor_lsb=0.0
            )
        )
        config.network = schema.build_section(schema.NetworkOptions())
        config.train = schema.build_section(schema.NetworkTraining())
        config.augment = schema.build_section(schema.Augmentation())
        config.distil = schema.build_section(schema.Distillation())
    return base.add_network_keys(config)
