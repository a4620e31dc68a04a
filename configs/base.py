"""The keys that all systems share. Not a runnable config."""

from ml_collections import ConfigDict

from asc_jax import schema
from asc_jax.data.corpus import DataOptions


def get_config() -> ConfigDict:
    config = schema.build_section(schema.BaseConfig())  # name, system, seed, protocol and fusion
    config.data = schema.build_section(schema.DataSource(), DataOptions())
    return config.lock()


def add_network_keys(config: ConfigDict) -> ConfigDict:
    """Adds the keys of every config that trains a network, and returns `config`."""
    with config.unlocked():
        config.init_from = ""
        config.penalty = ConfigDict()
    config.penalty.unlock()  # Its keys are the parameters of a user's function.
    return config
