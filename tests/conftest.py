import logging
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from asc_jax.cli import runtime
from asc_jax.progress import logger

# On a GPU, the test processes share device memory and compare results bit for bit.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
runtime.enable_deterministic_ops()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def get_path_or_skip(variable_name, description):
    if not os.environ.get(variable_name):
        pytest.skip(f"set {variable_name} to {description}")
    return Path(os.environ[variable_name]).resolve()


@pytest.fixture(scope="session")
def real_data():
    return get_path_or_skip("ASC_JAX_TEST_DATA", "a directory of real recordings and clip tables")


@pytest.fixture(scope="session")
def soundnet_weights():
    return get_path_or_skip("ASC_JAX_TEST_SOUNDNET", "the pretrained sound8.npy")


@pytest.fixture(scope="session")
def yamnet_weights(real_data):
    return real_data / "weights/yamnet.tflite"


@pytest.fixture(scope="session")
def shared_tmp_path(tmp_path_factory):
    """A temporary directory that all xdist workers of one pytest invocation share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(autouse=True)
def default_logger():
    """Restores log propagation, which `caplog` needs and the command line disables."""
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def isolated_caches(tmp_path_factory, shared_tmp_path, pytestconfig):
    """Replaces the user's cache, and shares one compilation cache between all test processes."""
    # JAX keys its entries by program, options and version, so later sessions can reuse them.
    cache = getattr(pytestconfig, "cache", None)
    compilation_directory = cache.mkdir("compiled") if cache else shared_tmp_path / "compiled"
    jax_options = {
        "jax_compilation_cache_dir": str(compilation_directory),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASC_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, value in jax_options.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield
