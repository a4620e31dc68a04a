"""System 2: the balancing cost replaces System 1's pre-training.

python launch.py --config=configs/sys2.py
"""

from ml_collections import ConfigDict

from asc_jax.configs import sys1


def get_config() -> ConfigDict:
    config = sys1.get_config()
    config.name = "sys2"
    config.train.pretrain_share = 0.0
    config.balancing.alpha = 1000.0
    config.balancing.beta = 100.0
    return config
