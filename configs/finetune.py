"""YAMNet, or another Flax backbone, fine-tuned with a linear head on all of its layers.

    asc-jax --config=finetune --config.data.source=DATA
    asc-jax --config=finetune --config.backbone.name=ast --config.data.source=DATA

`asc_jax/schema.py` lists each section's keys and ranges.
"""

from ml_collections import ConfigDict

from asc_jax.configs import backbone, soundnet_end_to_end


def get_config() -> ConfigDict:
    config = soundnet_end_to_end.get_config()
    config.name = "finetune"
    config.backbone = backbone.get_config("yamnet")
    config.end_to_end.update(layers=(), pooling="mean_std", hidden_units=0, segment_s=2.0)
    config.train.update(epochs=4, frozen_epochs=4, frozen_fraction=0.45, layer_decay=0.9)
    config.augment.update(microphones=0.3)
    return config
