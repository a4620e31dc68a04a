"""System 4 with a custom penalty: asc-jax --config=examples/own_penalty.py"""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

import asc_jax


def compute_norm_variance(params: dict, initial_params: dict, *, strength: float) -> jax.Array:
    return strength * jnp.linalg.norm(params["first"]["kernel"], axis=1).var()


def get_config() -> ConfigDict:
    asc_jax.training.register_penalty("norm_variance", compute_norm_variance)
    return asc_jax.get_config("sys4", {"train.penalty": "norm_variance", "penalty.strength": 10.0})
