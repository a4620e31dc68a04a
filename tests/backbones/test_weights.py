import os

import huggingface_hub.constants
import jax
import numpy as np
import pytest

from asc_jax.errors import UserError
from asc_jax.storage import hub_checkpoints, weights
from tests.backbones import reference


def to_published_layout(variables):
    return {
        name: {"weights": params["kernel"][:, None], "biases": params["bias"]}
        | {"gamma": params["gamma"], "beta": params["beta"], **variables["batch_stats"][name]}
        for name, params in variables["params"].items()
    }


def test_read_soundnet_accepts_a_file_or_directory(tmp_path):
    variables = reference.make_soundnet_weights()
    np.save(tmp_path / "sound8.npy", to_published_layout(variables))
    for source in (tmp_path, tmp_path / "sound8.npy"):
        jax.tree.map(np.testing.assert_array_equal, weights.read_soundnet(source), variables)


def test_read_soundnet_does_not_execute_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    np.save(tmp_path / "sound8.npy", {"conv1": DirectoryCreator()})
    with pytest.raises(UserError, match=r"forbidden global \w+\.mkdir"):
        weights.read_soundnet(tmp_path)
    assert not (tmp_path / "marker").exists()


def test_read_soundnet_names_a_missing_or_invalid_file(tmp_path):
    path, layers = tmp_path / "sound8.npy", to_published_layout(reference.make_soundnet_weights())
    with pytest.raises(UserError, match=r"not at .*sound8\.npy"):
        weights.read_soundnet(tmp_path)
    for replacement, message in (
        ({"beta": np.zeros(3)}, "shape"),
        ({"var": np.full(16, np.nan)}, "finite"),
    ):
        np.save(path, layers | {"conv1": layers["conv1"] | replacement})
        with pytest.raises(UserError, match=message):
            weights.read_soundnet(path)
    for content in (path.read_bytes()[:5000], b"", b"<!DOCTYPE html>"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="does not contain SoundNet's weights"):
            weights.read_soundnet(path)


def test_read_whisper_names_an_invalid_source(tmp_path):
    with pytest.raises(UserError, match="openai/whisper-base"):
        hub_checkpoints.read_whisper("openai/whisper-tinny")
    with pytest.raises(UserError, match=r"does not contain a Whisper model.*config\.json"):
        hub_checkpoints.read_whisper(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="does not contain a Whisper model"):
        hub_checkpoints.read_whisper(tmp_path)


def test_download_whisper_uses_the_cache_offline(tmp_path, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(UserError, match="asc-jax download whisper-tiny"):
        hub_checkpoints.download_whisper("whisper-tiny")
    model_directory = tmp_path / "models--openai--whisper-tiny"
    for name in ("refs/main", "snapshots/abc/config.json", "snapshots/abc/model.safetensors"):
        (model_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (model_directory / name).write_text("abc")
    assert (
        hub_checkpoints.download_whisper("openai/whisper-tiny") == model_directory / "snapshots/abc"
    )
