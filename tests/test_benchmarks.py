"""Imports each benchmark, since CI does not run them and would miss an `ImportError`."""

import importlib
from pathlib import Path

import pytest

MODULES = sorted(path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))
OPTIONAL_DEPENDENCIES = {
    "ai_edge_litert",
    "kaldiio",
    "onnx",
    "onnxruntime",
    "torch",
    "transformers",
}


@pytest.mark.parametrize("name", MODULES)
def test_benchmark_module_imports(name):
    try:
        importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_DEPENDENCIES:
            raise
        pytest.skip(f"needs {error.name}")
