"""The package's exports, and the loaders at its top level."""

import ast
import importlib
import pkgutil
import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import soundfile

import asc_jax
from tests.data import layouts
from tests.runs.harness import ROOT

STUB_PATHS = sorted(ROOT.glob("asc_jax/**/__init__.pyi"))


def test_every_name_in_a_stub_resolves_to_its_definition():
    assert len(STUB_PATHS) > 10
    for path in STUB_PATHS:
        package = importlib.import_module(".".join(path.parent.relative_to(ROOT).parts))
        for node in ast.parse(path.read_text()).body:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                assert alias.asname == alias.name, "type checkers export only `name as name`"
                target = ".".join(filter(None, [package.__name__, node.module, alias.name]))
                assert getattr(package, alias.name) is pkgutil.resolve_name(target)


def test_unique_documented_names_are_exported_by_their_package():
    public_names = runpy.run_path(str(ROOT / "docs/make_reference.py"))["PUBLIC"]
    entries = [
        (module_name.rpartition(".")[0], module_name, name)
        for module_name, names in public_names.items()
        for name in names.split()
        if module_name.count(".") == 2
    ]
    name_counts = Counter((package_name, name) for package_name, _, name in entries)
    # All classifiers define the functions of `svm`, and `step` is also a module.
    for package_name, module_name, name in entries:
        if name_counts[package_name, name] == 1 and name != "step" and "svm" not in module_name:
            exported_object = pkgutil.resolve_name(f"{package_name}:{name}")
            assert exported_object is pkgutil.resolve_name(f"{module_name}:{name}")


def test_packages_and_loaders_import_no_jax():
    script = """
import sys, asc_jax
assert {"load_audio", "features"} < set(dir(asc_jax)) == set(asc_jax.__all__)
import asc_jax.cli.main
asc_jax.features, asc_jax.models, asc_jax.training, asc_jax.experiment, asc_jax.inference
assert "numpy" not in sys.modules
asc_jax.load_audio, asc_jax.load_dataset, asc_jax.get_config("sys4")
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_load_audio_reads_resamples_and_slices(tmp_path):
    def generate_tones(rate_hz):
        return 0.5 * np.sin(2 * np.pi * np.arange(rate_hz)[:, None] * [100, 300] / rate_hz)

    soundfile.write(path := tmp_path / "tones.wav", generate_tones(8000), 8000, "FLOAT")
    waveform, rate_hz = asc_jax.load_audio(path)
    assert (waveform.dtype, rate_hz) == (np.float32, 8000)
    np.testing.assert_array_equal(waveform, soundfile.read(path)[0])
    with path.open("rb") as file:
        segment, _ = asc_jax.load_audio(file, start_s=0.25, end_s=0.5)
    np.testing.assert_array_equal(segment, waveform[2000:4000])
    waveform, rate_hz = asc_jax.load_audio(str(path), rate_hz=4000)
    assert rate_hz == 4000
    np.testing.assert_allclose(waveform[200:-200], generate_tones(4000)[200:-200], atol=1e-3)
    for options in ({"rate_hz": 16}, {"start_s": 0.5, "end_s": 0.25}):
        with pytest.raises(asc_jax.UserError, match=f"{min(options)} is"):
            asc_jax.load_audio(path, **options)


def test_load_dataset_returns_the_rows_of_a_table(tmp_path):
    rows = [
        (f"{index}.wav", "ab"[index % 2], f"site{index}", 1 + index // 6) for index in range(12)
    ]
    for index, (name, *_) in enumerate(rows):
        layouts.write_clip(tmp_path, name, index % 2)
    table = layouts.write_rows(tmp_path / "t.csv", [("filename", "y", "group", "fold"), *rows], ",")
    clips = asc_jax.load_dataset(table, label_column="y")
    assert [(clip.path.name, clip.label, clip.group, clip.fold) for clip in clips] == rows
    assert {(clip.start_s, clip.end_s) for clip in clips} == {(None, None)}
    with pytest.raises(asc_jax.UserError, match=r"'label'; choose from .*label_column"):
        asc_jax.load_dataset(table, label="y")


def test_get_config_applies_overrides_to_a_new_config():
    config = asc_jax.get_config("sys4", {"train.epochs": 3, "data.folds": (1, 2)})
    assert (config.train.epochs, config.data.folds, config.network.kind) == (3, (1, 2), "resnet")
    assert asc_jax.get_config("sys4").train.epochs == 20
