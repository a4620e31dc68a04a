"""The `config.features` section: Kaldi's log mel and MFCC front end. Not a runnable config."""

from ml_collections import ConfigDict

from asc_jax import schema


def get_config() -> ConfigDict:
    return schema.build_section(schema.CepstralFrontEnd())
