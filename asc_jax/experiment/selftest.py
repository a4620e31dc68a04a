"""The self-test, which compares short trainings on JAX's devices with the same on the CPU."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from asc_jax import devices, settings
from asc_jax.errors import UserError, require_choice
from asc_jax.experiment.conformance import fit_generated_clips
from asc_jax.experiment.outputs import get_versions
from asc_jax.progress import logger
from asc_jax.storage import files

FEATURE_TOLERANCE = 2e-3  # above one rounding step of features that are stored as float16
PROBABILITY_TOLERANCE = 1e-2

_DUAL_INPUT_OVERRIDES = {
    "ubm.iterations": 3, "ivector.iterations": 2, "ivector.rank": 3, "network.width": 64,
    "train.epochs": 2, "train.min_steps": 8, "train.rate": 0.01,
}  # fmt: skip
_LAYERWISE_OVERRIDES = {
    "backbone.weights": "random", "layerwise.layers": "pool1,conv3,conv7",
    "layerwise.segment_s": 0.5,
}  # fmt: skip
SELFTEST_OVERRIDES: dict[str, Mapping[str, object]] = {
    "baseline": {"gmm.components": 2, "gmm.iterations": 3},
    "sys1": _DUAL_INPUT_OVERRIDES,
    "sys4": _DUAL_INPUT_OVERRIDES | {"network.blocks": 2},
    "layerwise": _LAYERWISE_OVERRIDES,
    "layerwise_dlsi": _LAYERWISE_OVERRIDES,
    "soundnet_end_to_end": {
        "backbone.weights": "random", "end_to_end.segment_s": 0.2, "train.epochs": 2,
    },
    "finetune": {
        "backbone.weights": "random", "end_to_end.segment_s": 1, "train.epochs": 1,
        "train.batch_size": 4,
    },
    "scenes": {"backbone.weights": "random", "scenes.segment_s": 1, "scenes.views": 2},
    "mobile": {"train.epochs": 2, "train.min_steps": 4},
}  # fmt: skip
"""The configs that are tested, with the overrides that shorten their training."""


class ConfigComparison(NamedTuple):
    """The result of `run_selftest` for one config.

    Attributes:
      config_name: The name of the built-in config.
      device_seconds: The time to train and score on JAX's devices.
      cpu_seconds: The same on one CPU device.
      feature_difference: The largest difference, relative to that feature's largest magnitude.
      probability_difference: The largest absolute difference over members, clips and classes.
      error: The message of any exception on the devices. If set, their measurements are NaN.
    """

    config_name: str
    device_seconds: float
    cpu_seconds: float
    feature_difference: float
    probability_difference: float
    error: str = ""

    @property
    def has_passed(self) -> bool:
        """Whether both differences are within tolerance."""
        return (
            self.feature_difference <= FEATURE_TOLERANCE
            and self.probability_difference <= PROBABILITY_TOLERANCE
        )


class SelftestResult(NamedTuple):
    """The result of `run_selftest`.

    Attributes:
      versions: The version of each package, and descriptions of the devices and the runtime.
      comparisons: One entry per config.
    """

    versions: dict[str, str]
    comparisons: list[ConfigComparison]

    @property
    def has_passed(self) -> bool:
        """Whether every config passed."""
        return all(comparison.has_passed for comparison in self.comparisons)


def run_selftest(config_names: Iterable[str] | None = None) -> SelftestResult:
    """Trains each kind of system briefly on JAX's devices and on the CPU, and compares them.

    Both train on the same generated audio, with full float32 products. Nothing is downloaded.

    Args:
      config_names: The built-in configs to test. The default covers every built-in system.

    Returns:
      The package versions, and the differences and times of each config.

    Raises:
      UserError: If JAX has a single CPU device and no accelerator, or the CPU's run fails.
    """
    names = list(dict.fromkeys(config_names or SELFTEST_OVERRIDES))
    for name in names:
        require_choice("The config to test", name, SELFTEST_OVERRIDES)
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        raise UserError(
            "JAX found no accelerator, so there is nothing to compare with the CPU. "
            "Install the 'cuda' or 'tpu' extra, and check JAX_PLATFORMS."
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        log_path = directory / "reference.log"
        with _start_reference(names, directory, log_path) as process:
            try:
                outputs = dict(_train_on_devices(names))
                process.wait()
            finally:
                process.kill()
        if process.returncode:
            raise UserError(
                f"the CPU reference exited with status {process.returncode}:\n"
                + log_path.read_text(errors="replace")[-2000:]
            )
        comparisons = [
            _compare_outputs(name, outputs[name], files.read_tree(directory / f"{name}.npz"))
            for name in names
        ]
    runtime = " ".join(jax.devices()[0].client.platform_version.split())
    versions = get_versions() | {"devices": devices.describe_devices(), "runtime": runtime}
    return SelftestResult(versions, comparisons)


def _start_reference(names: list[str], directory: Path, log_path: Path) -> subprocess.Popen:
    """Trains the configs on one CPU device in a subprocess, since a process has one backend."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with log_path.open("w") as log_file:
        command = [sys.executable, "-P", "-m", __name__, str(directory), *names]
        return subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)


def _train_on_devices(names: list[str]) -> Iterator[tuple[str, files.Tree | str]]:
    """Yields each config's outputs, or the message of its error, which fails that config alone."""
    for name in names:
        logger.info("Testing %s.", name)
        try:
            yield name, _train_config(name)
        except Exception as error:
            yield name, f"{type(error).__name__}: {error}"


def _train_config(name: str) -> files.Tree:
    config = settings.get_config(name, SELFTEST_OVERRIDES[name])
    config.protocol.refit = False
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, jax.default_matmul_precision("highest"):
        fit = fit_generated_clips(config, Path(directory))
        probabilities = fit.system.score(fit.fold.arrays, fit.test_features)
    features = {
        key: np.concatenate([np.ravel(clip[key]) for clip in fit.test_features], dtype=np.float32)
        for key in fit.test_features[0]
    }
    seconds = np.array(time.perf_counter() - start_time)
    return {"features": features, "probabilities": np.asarray(probabilities), "seconds": seconds}


def _compare_outputs(name: str, actual: files.Tree | str, expected: files.Tree) -> ConfigComparison:
    cpu_seconds = float(expected["seconds"])
    if isinstance(actual, str):
        return ConfigComparison(name, np.nan, cpu_seconds, np.nan, np.nan, error=actual)
    feature_differences = [
        np.abs(actual["features"][key] - values).max() / (np.abs(values).max() or 1)
        for key, values in expected["features"].items()
    ]
    return ConfigComparison(
        name,
        float(actual["seconds"]),
        cpu_seconds,
        float(np.max(feature_differences)),
        float(np.abs(actual["probabilities"] - expected["probabilities"]).max()),
    )


if __name__ == "__main__":
    for config_name in sys.argv[2:]:
        files.write_tree(Path(sys.argv[1], f"{config_name}.npz"), _train_config(config_name))
