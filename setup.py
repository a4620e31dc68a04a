"""Packages the top-level `configs/` as `asc_jax.configs`. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["asc_jax", "asc_jax.*"]), "asc_jax.configs"],
    package_dir={"asc_jax.configs": "configs"},
    package_data={
        "": ["*.pyi"],
        "asc_jax": ["py.typed"],
        "asc_jax.index": ["templates/*"],
        "asc_jax.report": ["templates/*"],
    },
)
