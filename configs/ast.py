"""The `scenes` classifier on AST, whose weights are downloaded on first use. A GPU is advisable.

asc-jax --config=ast --config.data.source=DATA
"""

from ml_collections import ConfigDict

from asc_jax.configs import backbone, scenes


def get_config() -> ConfigDict:
    config = scenes.get_config()
    config.name = "ast"
    config.backbone = backbone.get_config("ast")
    config.scenes.segment_s = 10.0  # AST pads a shorter segment to 10.24 s, at the same cost.
    return config
