"""A hyperparameter sweep over one key, on the synthetic scenes or on your data.

    python examples/sweep.py DIR [DATA]

The run is selected on the validation set, and only that selection is tested. Selecting by the test
`accuracy` would leak the test set. `asc-jax compare DIR/* --choose` makes the same selection.
For a table with the test scores of every value, use `experiment.run_sweep` or `asc-jax sweep`.
"""

import sys
from pathlib import Path

from asc_jax import experiment
from asc_jax.analysis.choice import choose
from asc_jax.analysis.records import Choice
from asc_jax.configs import baseline
from asc_jax.storage.runs import read_run


def sweep(directory: Path, source: str = "synthetic") -> Choice:
    """Selects the number of mixture components."""
    runs = {}
    for component_count in (1, 4, 16):
        config = baseline.get_config()
        config.data.source = source
        config.gmm.components = component_count
        workdir = directory / f"components-{component_count}"
        experiment.run(config, workdir)
        runs[str(workdir)] = read_run(workdir)
    return choose(runs)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    choice = sweep(Path(sys.argv[1]), *sys.argv[2:])
    for system in choice["ranking"]:
        print(f"{system['name']}: {system['tuning_accuracy']:.1%} on the validation set")
    print(f"Use {choice['run']}. Its test accuracy is {choice['scored']['accuracy']:.1%}.")
