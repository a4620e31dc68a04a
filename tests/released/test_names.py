"""The names in a release's README, manual and examples still exist."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from dataclasses import is_dataclass

import pytest

from asc_jax.cli import flags
from tests.released.archives import read_member
from tests.runs.harness import ROOT

# 0.3.0's API reference adds the names in `REFERENCE`.
RELEASED_NAMES = {
    "": "Classifier Model UserError load_model write_labels",
    "analysis.records": "Choice",
    "backbones": "load_backbone register_backbone",
    "backbones.batching": "Batches.add Batches.start Step batchable map_batched",
    "backbones.streaming": "join to_bucket windows",
    "classifiers": "ridge",
    "classifiers.batching": "score_layers",
    "classifiers.calibration": "probabilities",
    "classifiers.dlsi": "class_scores fit learn tune without_shared",
    "classifiers.lasso": "sparse_codes",
    "classifiers.normalise": "fit_origin normalise",
    "classifiers.nystroem": "class_scores fit tune",
    "classifiers.sparse": "class_scores fit residuals tune",
    "classifiers.svm": "Options class_scores fit tune worst_margins",
    "cli.main": "run",
    "configs": """backbone.get_config base.get_config baseline.get_config layerwise.get_config
        layerwise_dlsi.get_config layerwise_src.get_config mobile.get_config scenes.get_config
        soundnet_end_to_end.get_config sys1.get_config sys2.get_config sys3.get_config
        sys4.get_config whisper.get_config""",
    "data.audio": "read_blocks windows.windows",
    "experiment": "run",
    "features.bass": "hum pictures",
    "features.context": "splice",
    "features.gmm": "Gmm initial_gmm statistics train_gmm update",
    "features.ivector": "clip_statistics extract extractor initial_matrix normalise train_matrix",
    "features.lda": "Lda fit_lda project",
    "features.pooling": "Summary pool summarise",
    "features.spectral": "add_deltas log_mel mfcc",
    "features.texture": "band_power texture",
    "fusion": "fuse learn majority_vote",
    "inference.segments": "smooth",
    "models": "mlp.Mlp resnet.ResNet soundnet.SoundNet whisper.WhisperEncoder",
    "storage.models": "FoldModel.arrays FoldModel.fusion",
    "storage.runs": "read_run",
    "storage.weights": "read_soundnet read_whisper",
    "systems": """Fitted.arrays Fitted.members Fitted.history Task.checkpoints Task.classes Task.log
        Task.training Task.tuned Task.tuning System.calibrated System.views Examples.devices
        Examples.features Examples.labels Examples.taught Examples.views""",
    "systems.dual_input.objective": "cost",
    "systems.sizes": "choose",
    "threads": "ONE_THREAD",
    "training.balancing": "balancing_cost input_influence",
    "training.duplication": "duplication_proportions",
    "training.step": "step",
}
# These became keyword-only, so that a call with the old order of axes fails.
CHANGED_SIGNATURES = (
    "asc_jax.metrics.confusion_matrix",
    "asc_jax.training.duplication.duplication_proportions",
)
# 0.3.0 required an import statement for these modules.
IMPORT_ONLY_PREFIXES = ("asc_jax.analysis.", "asc_jax.inference.", "asc_jax.systems.dual_input.")
COMMAND_LINES = """
--config=sys4 --workdir=RUN --overwrite --job=1 --require_device=gpu --distributed
--config=sys4 --config.seed=1 --coordinator=HOST:1 --processes=2 --process_id=0
inspect DATA --output=FILE.json --config.data.train_list=FILE
predict --model=RUN AUDIO - --output=FILE.tsv --window_s=10 --hop_s=5 --fold=1 --channel=1
predict --model=RUN AUDIO --plots=DIR --segments=FILE.txt --smoothing_s=2 --unknown=other
evaluate --model=RUN DATA --workdir=DIR --overwrite --fold=1 --require_device=tpu
embed --model=RUN AUDIO --output=FILE.npz --fold=1 --channel=1
embed --config=whisper AUDIO --output=FILE.npz
export --model=RUN --fold=1 --window_s=1 --output=FILE.onnx
compare RUN RUN --choose --by=log_loss --workdir=DIR
robustness RUN DATA --responses=DIR --conditions=gain,microphone
fuse RUN RUN --weights=equal --workdir=RUN --overwrite
reproduce jung2017 DATA --workdir=DIR
reproduce singh2018 --config.backbone.weights=FILE
download yamnet
cache --clear
""".strip().splitlines()


def parse_reference(text):
    """Yields each dotted name in an API reference, with the text of its parameters."""
    for line in text.splitlines():
        if line.startswith("## "):
            module = parent_path = line.removeprefix("## ")
        elif entry := re.fullmatch(r"( *)(def|class) (\w+)(?:\((.*)\))?:", line):
            indent, kind, name, parameters = entry.groups()
            path = f"{parent_path if indent else module}.{name}"
            parent_path = path if kind == "class" else parent_path
            yield path, parameters or ""


REFERENCE = dict(parse_reference(read_member(2, "source/docs/reference.md")))
DOTTED_NAMES = [
    ".".join(filter(None, ("asc_jax", module, name)))
    for module, names in RELEASED_NAMES.items()
    for name in names.split()
]
DOTTED_NAMES = sorted({*DOTTED_NAMES, *REFERENCE})


@pytest.mark.parametrize("path", DOTTED_NAMES)
def test_released_name_is_importable(path):
    assert pkgutil.resolve_name(path) is not None


@pytest.mark.parametrize("path", sorted(REFERENCE.keys() - CHANGED_SIGNATURES))
def test_signature_accepts_released_calls(path):
    target = pkgutil.resolve_name(path)
    released_arguments = ast.parse(f"def function({REFERENCE[path]}): ...").body[0].args
    positional_names = [argument.arg for argument in released_arguments.args]
    if isinstance(target, type) and not (issubclass(target, tuple) or is_dataclass(target)):
        # The reference lists this class's attributes, and not its constructor's parameters.
        assert set(positional_names) <= {*dir(target), *inspect.get_annotations(target)}
        return
    if positional_names[:1] == ["cls"] and inspect.ismethod(target):
        target = target.__func__
    if not callable(target):  # a property
        assert positional_names == ["self"]
        return
    signature = inspect.signature(target)
    assert list(signature.parameters)[: len(positional_names)] == positional_names
    keywords = dict(
        zip(
            (node.arg for node in released_arguments.kwonlyargs),
            released_arguments.kw_defaults,
            strict=True,
        )
    )
    signature.bind(*positional_names, **keywords)
    required_names = positional_names[: len(positional_names) - len(released_arguments.defaults)]
    signature.bind(
        *required_names, **{name: 0 for name, default in keywords.items() if default is None}
    )


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_released_command_line_parses(line):
    command = line.split()[0]
    assert flags.parse_flags(line.split()).command == (
        "train" if command.startswith("-") else command
    )


def test_released_names_resolve_as_lazy_package_attributes(monkeypatch):
    """Unloads the package before each name, since any import of a module sets its attribute."""
    paths = [path for path in DOTTED_NAMES if not path.startswith(IMPORT_ONLY_PREFIXES)]
    script = f"""
import sys
for path in {paths}:
    for name in [name for name in sys.modules if name.startswith("asc_jax")]:
        del sys.modules[name]
    import asc_jax
    eval(path)
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-c", script], check=True)
