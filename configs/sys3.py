"""System 3: System 2 with stochastic data duplication.

python launch.py --config=configs/sys3.py
"""

from ml_collections import ConfigDict

from asc_jax.configs import sys2


def get_config() -> ConfigDict:
    config = sys2.get_config()
    config.name = "sys3"
    config.train.duplication = True
    return config
