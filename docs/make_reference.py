"""Generates reference.md from the signatures and docstrings of the public API."""

import ast
import contextlib
import functools
import inspect
import operator
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

REFERENCE_PATH = Path(__file__).with_name("reference.md")
MAX_LINE_LENGTH = 100

# The names to document, by the module that users import them from.
PUBLIC = {
    "asc_jax": (
        "load_audio load_dataset get_config list_configs load_model Model Classifier write_labels "
        "UserError"
    ),
    "asc_jax.experiment": (
        "run run_sweep measure_robustness write_activity_report check_system run_selftest"
    ),
    "asc_jax.index": (
        "build_index load_index tag_audio embed_audio search_index suggest_windows write_windows "
        "create_label_server"
    ),
    "asc_jax.systems": "register_system System Task Examples Fitted",
    "asc_jax.analysis.choice": "choose",
    "asc_jax.analysis.comparison": "compare_runs",
    "asc_jax.analysis.relabelling": "relabel_runs",
    "asc_jax.complexity": "count_macs front_end",
    "asc_jax.backbones": "pretrained load_backbone register_backbone Backbone",
    "asc_jax.backbones.segments": "mean pure_mean",
    "asc_jax.data.audio": "read_blocks read_start_time",
    "asc_jax.features.spectral": "log_mel mfcc add_deltas",
    "asc_jax.features.level": "levelled levelled_frames",
    "asc_jax.features.microphones": "generate impulse_response record",
    "asc_jax.features.context": "splice",
    "asc_jax.features.lda": "fit_lda project",
    "asc_jax.features.gmm": "initial_gmm train_gmm statistics update log_likelihood",
    "asc_jax.features.ivector": (
        "clip_statistics initial_matrix train_matrix extractor extract normalise"
    ),
    "asc_jax.features.pooling": "pool summarise",
    "asc_jax.models": "register_network",
    "asc_jax.models.ast": "Ast",
    "asc_jax.models.mlp": "Mlp",
    "asc_jax.models.mobile": "Mobile",
    "asc_jax.models.resnet": "ResNet",
    "asc_jax.models.soundnet": "SoundNet",
    "asc_jax.models.whisper": "WhisperEncoder",
    "asc_jax.models.yamnet": "Yamnet",
    "asc_jax.training": "register_loss register_penalty",
    "asc_jax.training.augment": (
        "crop mixup mask freq_mixstyle through_microphones microphone_curves"
    ),
    "asc_jax.training.balancing": "balancing_cost compute_balancing_penalty input_influence",
    "asc_jax.training.duplication": "duplication_proportions clip_copies",
    "asc_jax.training.loop": "train Steering",
    "asc_jax.training.step": "Objective Batches step",
    "asc_jax.classifiers.svm": "tune fit class_scores",
    "asc_jax.classifiers.lasso": "sparse_codes",
    "asc_jax.classifiers.calibration": "probabilities",
    "asc_jax.fusion": "fuse majority_vote learn",
    "asc_jax.metrics": "accuracy confusion_matrix log_losses reliability",
    "asc_jax.storage.runs": "read_run",
}
INTRODUCTION = """# API reference

`make reference` generates this page from the source. The types that signatures mention are under
[Types](#types). `Array` is a JAX or NumPy array, and `Tree` is a nested dict of arrays.
"""


def render_reference() -> str:
    """Returns the page: the `PUBLIC` names, then every class that their signatures mention."""
    lines, documented_objects = [INTRODUCTION], []
    for module_name, names in PUBLIC.items():
        lines.append(f"## {module_name}\n")
        for name in names.split():
            documented_objects.append(pkgutil.resolve_name(f"{module_name}:{name}"))
            lines.append(render_entry(name, documented_objects[-1]))
    type_entries = {}
    for documented_object in documented_objects:  # Grows as types are discovered.
        for annotated_type in find_annotated_types(documented_object):
            if annotated_type not in documented_objects:
                documented_objects.append(annotated_type)
                name = f"{annotated_type.__module__}.{annotated_type.__name__}"
                type_entries[name] = render_entry(name, annotated_type)
    lines += ["## Types\n", *(type_entries[name] for name in sorted(type_entries))]
    return "\n".join(lines)


def render_entry(heading: str, target: Any) -> str:
    stub = "\n".join(generate_stub_lines(parse_definition(target)))
    return f"### {heading}\n\n```python\n{stub}\n```\n"


@functools.cache
def parse_module(module_name: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module_name]))


def parse_definition(target: Any) -> ast.FunctionDef | ast.ClassDef:
    nodes = {getattr(node, "name", None): node for node in parse_module(target.__module__).body}
    return nodes[target.__name__]


def list_public_members(node: ast.ClassDef) -> list[ast.AnnAssign | ast.FunctionDef]:
    """Returns the public fields, and the public methods that have a docstring."""
    return [
        member
        for member in node.body
        if (isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"))
        or (
            isinstance(member, ast.FunctionDef)
            and (member.name.startswith("__") or not member.name.startswith("_"))
            and ast.get_docstring(member)
        )
    ]


def generate_stub_lines(node: ast.stmt, indent: str = "") -> Iterator[str]:
    """Yields a definition's typed signature, its docstring and its public members."""
    if isinstance(node, ast.AnnAssign):
        yield indent + ast.unparse(node)
        return
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    if (docstring := ast.get_docstring(node)) is None:
        raise ValueError(f"{node.name} is in the public API, and needs a docstring.")
    if isinstance(node, ast.FunctionDef):
        decorators = {ast.unparse(decorator) for decorator in node.decorator_list}
        if decorators & {"property", "functools.cached_property"}:
            yield f"{indent}@property"
        yield textwrap.indent(format_signature(node, MAX_LINE_LENGTH - len(indent)), indent)
    else:
        bases = ", ".join(map(ast.unparse, node.bases))
        yield f"class {node.name}({bases}):" if bases else f"class {node.name}:"
    terminator = '\n"""' if "\n" in docstring else '"""'
    yield textwrap.indent(f'"""{docstring}{terminator}', f"{indent}    ")
    for member in list_public_members(node) if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.FunctionDef):
            yield ""
        yield from generate_stub_lines(member, "    ")


def format_signature(node: ast.FunctionDef, max_length: int) -> str:
    """Returns a `def` line, with one parameter per line if it would exceed `max_length`."""
    parameters = ast.unparse(node.args).replace("=", " = ")
    return_type = ast.unparse(node.returns) if node.returns else "None"
    if len(signature := f"def {node.name}({parameters}) -> {return_type}:") <= max_length:
        return signature
    parameters = re.sub(r", (?=\*|\w+: )", ",\n    ", parameters)
    return f"def {node.name}(\n    {parameters},\n) -> {return_type}:"


def find_annotated_types(target: Any) -> Iterator[type]:
    """Yields the package's classes that appear in the annotations of a function or class."""
    node = parse_definition(target)
    annotations = []
    for member in list_public_members(node) if isinstance(node, ast.ClassDef) else [node]:
        if isinstance(member, ast.FunctionDef):
            annotations += [member.returns, member.args]
        else:
            annotations.append(member.annotation)
    for annotation in filter(None, annotations):
        for name in re.findall(r"[A-Za-z_][\w.]*", ast.unparse(annotation)):
            with contextlib.suppress(AttributeError):
                value = operator.attrgetter(name)(sys.modules[target.__module__])
                if isinstance(value, type) and value.__module__.startswith("asc_jax."):
                    yield value


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
