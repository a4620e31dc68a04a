"""System 4 of Jung et al. 2017: System 3 with a residual network of 42 hidden layers.

    python launch.py --config=configs/sys4.py

It inherits the balancing cost from `sys2.py` (`balancing.alpha` = 1000, `balancing.beta` = 100) and
data duplication from `sys3.py` (`train.duplication` = True). The code, under `asc_jax/`:

    training loop             systems/dual_input/training.py    train_networks, _Controller.review
    loss (eq. 1)              systems/dual_input/objective.py   cost
      its penalty (eqs. 2-5)  training/balancing.py             balancing_cost
    duplication (eqs. 6, 7)   training/duplication.py           duplication_proportions, clip_copies
    learning-rate schedule    training/schedule.py              update_plateau_state

Duplication and the schedule use the validation set. `docs/jung2017.md` lists the differences from
the paper. This directory is installed as the package `asc_jax.configs`.
"""

from ml_collections import ConfigDict

from asc_jax.configs import sys3


def get_config() -> ConfigDict:
    config = sys3.get_config()
    config.name = "sys4"
    config.network.kind = "resnet"
    # Without dropout, the ResNet overfits at the MLP's learning rate for small sets, up to 0.05.
    config.train.rate = 0.01
    # A step costs ten times as much as the MLP's, and the ResNet converges in far fewer steps.
    config.train.epochs = 20
    config.train.frame_share = 0.05
    config.train.min_steps = 8
    return config
