import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ml_collections import ConfigDict

from asc_jax import get_config
from asc_jax.backbones.registry import BACKBONES, load_backbone, register_backbone
from asc_jax.backbones.yamnet import YamnetBackbone
from asc_jax.errors import UserError
from asc_jax.systems import Examples, build_system
from tests.systems import helpers

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/own_backbone.py"


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(BACKBONES, "registered_components", {})


def test_example_backbone_classifies_tones_after_reloading(tmp_path):
    config = runpy.run_path(str(EXAMPLE_PATH))["get_config"]()
    system, rng = build_system(config), np.random.default_rng(0)
    labels = np.arange(24) % 2
    waveforms = np.sin(np.outer(0.3 + labels, np.arange(4000))) + rng.normal(0, 0.3, (24, 4000))
    features = [system.extract([waveform[:, None].astype(np.float32)]) for waveform in waveforms]
    training_set = Examples(features[:16], labels[:16], np.arange(16), ())
    validation_set = Examples(features[16:], labels[16:], np.arange(8), ())
    fit = system.fit(helpers.make_task(tmp_path, training_set, validation_set))
    assert fit.members == ("spectrum", "projection")
    probabilities = build_system(config, system.assets).score(fit.arrays, validation_set.features)
    np.testing.assert_array_equal(probabilities.argmax(-1), [validation_set.labels] * 2)


def test_load_backbone_imports_only_installed_entry_points(tmp_path, monkeypatch):
    (tmp_path / "my_plugin.py").write_text(
        "def build_backbone(config, weights): return config.name, weights"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("my_plugin", "my_plugin:build_backbone", "custom"):
        with pytest.raises(UserError, match="choose from soundnet, whisper"):
            load_backbone(ConfigDict({"name": name}))
    assert "my_plugin" not in sys.modules

    metadata_directory = tmp_path / "site/my_plugin-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: my-plugin\nVersion: 1\n")
    entry_points = "[asc_jax.backbones]\ncustom = my_plugin:build_backbone\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    assert load_backbone(ConfigDict({"name": "custom"}), {"w": 1}) == ("custom", {"w": 1})
    del sys.modules["my_plugin"]


def test_layers_flag_selects_a_numeric_layer_name():
    """PyTorch's ONNX exporter names unnamed outputs with numbers."""
    backbone = SimpleNamespace(rate_hz=8000, taps={"412": 2, "530": 3}, weights={}, notices=())
    register_backbone("numbered", lambda config, weights: backbone)
    config = get_config("layerwise", {"backbone.name": "numbered", "layerwise.layers": "530"})
    assert build_system(config).layer_columns == {"530": slice(2, 5)}


def test_register_backbone_rejects_a_built_in_name():
    with pytest.raises(UserError, match="is reserved for a built-in"):
        register_backbone("soundnet", YamnetBackbone)
