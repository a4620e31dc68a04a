"""SoundNet with a new classifier on conv7, fine-tuned: the comparison in Singh et al. 2018.

    asc-jax --config=soundnet_end_to_end --config.backbone.weights=sound8.npy

Add `--config.end_to_end.fine_tune=False` to keep the convolutions frozen. `asc_jax/schema.py` lists
each section's keys, defaults and ranges.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from asc_jax import schema
from asc_jax.configs import backbone, base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.name = "soundnet_end_to_end"
    config.system = "end_to_end"
    with config.unlocked():
        config.condition_input = placeholder(bool)
        config.keep_level = placeholder(bool)

        config.backbone = backbone.get_config("soundnet")
        config.end_to_end = schema.build_section(schema.EndToEndOptions())
        config.train = schema.build_section(schema.EndToEndTraining())
        config.augment = schema.build_section(schema.NO_AUGMENTATION)
    return base.add_network_keys(config)
