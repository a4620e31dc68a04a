"""Times the training command of every config with a cold cache and with a warm cache.

    python -m benchmarks.training DIR DATA [CONFIG...]

The runs are written to DIR. ASC_JAX_TEST_SOUNDNET is the path of sound8.npy.
"""

import os
import sys
import tempfile
from pathlib import Path

from asc_jax import settings
from asc_jax.report import formatting
from asc_jax.storage.files import read_json
from benchmarks.commands import run_command
from benchmarks.yamnet import get_weights_path


def print_row(name: str, source: str, workdir: Path) -> None:
    arguments = [f"--config={name}", f"--config.data.source={source}", f"--workdir={workdir}"]
    if settings.load_config(name).get("backbone.name") == "soundnet":
        weights = os.environ.get("ASC_JAX_TEST_SOUNDNET", "random")
        arguments.append(f"--config.backbone.weights={weights}")
    if settings.load_config(name).get("backbone.name") == "yamnet":
        arguments.append(f"--config.backbone.weights={get_weights_path()}")
    with tempfile.TemporaryDirectory() as cache_directory:
        cold_s, _, peak_gb = run_command([*arguments, "--overwrite"], cache_directory)
        predictions = (workdir / "predictions.tsv").read_bytes()
        warm_s = run_command([*arguments, "--overwrite"], cache_directory).wall_s
    is_identical = predictions == (workdir / "predictions.tsv").read_bytes()
    results = read_json(workdir / "results.json")
    print(
        f"| `{name}` | {formatting.format_percent(results['accuracy'])} "
        f"| {formatting.format_interval(results['accuracy_interval'])} | {results['log_loss']:.2f} "
        f"| {cold_s:.0f} | {warm_s:.0f} | {peak_gb:.1f} | {'yes' if is_identical else 'no'} |",
        flush=True,
    )


def main(directory: str, source: str, *names: str) -> None:
    print(
        "| config | accuracy, % | 95% interval | log loss | cold, s | warm, s | peak memory, GB "
        "| same predictions |\n" + "| --- " * 8 + "|"
    )
    for name in names or settings.list_configs():
        print_row(name, source, Path(directory, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
