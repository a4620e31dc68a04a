"""Writes an archive of tiny runs and their predictions, with the asc-jax on the path.

    PYTHONPATH=RELEASE_CHECKOUT:. python tests/released/make_archive.py ARCHIVE.zip

The script imports internal names, so an older release needs the version in its own checkout.
If the archive exists, only its predictions are computed again, which is how a probe is added.
The audio is generated. Backbones have random weights, which are omitted and generated on unpacking.
"""

import contextlib
import functools
import json
import runpy
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
from ml_collections import ConfigDict
from safetensors.numpy import save_file

import asc_jax
from asc_jax import settings
from asc_jax.backbones import load_backbone
from asc_jax.backbones.soundnet import generate_random_weights
from asc_jax.cli.main import main
from asc_jax.storage import files

RATE_HZ = 16_000
CHECKOUT = Path(asc_jax.__file__).parents[1]
PREDICTIONS_FILENAME = "predictions.json"
# The release's source files that users copy, and its API reference.
SOURCE_PATTERNS = ("configs/*.py", "examples/own_*.py", "docs/reference.md")

_DUAL_INPUT_OVERRIDES = (
    "network.width=8 features.context=2 train.epochs=3 train.min_steps=20 ivector.rank=3"
)
_DUAL_INPUT_OVERRIDES += " features.cepstra=4 features.bands=12"
_LAYERWISE_OVERRIDES = (
    "backbone.weights=random layerwise.layers=pool1,conv3 layerwise.segment_s=0.8"
)
_END_TO_END_OVERRIDES = (
    "backbone.weights=random end_to_end.hidden_units=6 end_to_end.segment_s=0.6 train.epochs=1"
)
_END_TO_END_OVERRIDES += " train.batch_size=4 train.learning_rate=0.005 end_to_end.dropout=0"
_NETWORK_OVERRIDES = "features.bands=32 augment.mask_bands=2 train.epochs=2 train.min_steps=12"
_NETWORK_OVERRIDES += " train.batch_size=8 train.optimiser=adamw network.window_s=0.64"
_SCENES_OVERRIDES = "scenes.segment_s=1.2 scenes.views=1"
TRAINING_ARGUMENTS = {
    "baseline": "baseline gmm.components=2",
    "single": "baseline gmm.components=2 protocol.single_model=True data.folds=1,2",
    "sys1": f"sys1 {_DUAL_INPUT_OVERRIDES} network.layers=2",
    "sys4": f"sys4 {_DUAL_INPUT_OVERRIDES} network.blocks=2",
    "svm": f"layerwise {_LAYERWISE_OVERRIDES} fusion.rule=vote",
    "nystroem": (
        f"layerwise {_LAYERWISE_OVERRIDES} svm.exact_clips=0 svm.landmarks=6 layerwise.segment_s=0"
    ),
    "src": f"layerwise_src {_LAYERWISE_OVERRIDES}",
    "dlsi": f"layerwise_dlsi {_LAYERWISE_OVERRIDES} dlsi.atoms=2",
    "whisper": "whisper backbone.weights=whisper layerwise.segment_s=0.8",
    "own_backbone": "examples/own_backbone.py backbone.width=4 layerwise.layers=projection",
    "frozen": f"soundnet_end_to_end {_END_TO_END_OVERRIDES} end_to_end.fine_tune=False",
    # At a rate of 0 the fine-tuned weights stay the random ones, and need not be stored.
    "fine_tuned": f"soundnet_end_to_end {_END_TO_END_OVERRIDES} train.backbone_learning_rate=0",
    "scenes": f"scenes {_SCENES_OVERRIDES}",
    "scenes_whisper": f"scenes {_SCENES_OVERRIDES} backbone.name=whisper backbone.weights=whisper",
    "mobile": f"mobile {_NETWORK_OVERRIDES}",
    "student": (
        f"mobile {_NETWORK_OVERRIDES} keep_level=True teacher=runs/baseline distil.mixtures=6"
    ),
    "own_system": "examples/own_system.py epochs=3",
}


def generate_waveform(pitch, seed, duration_s=0.5, channel_count=2, rate_hz=RATE_HZ):
    """Returns a tone in white noise. The training classes have the pitches 0, 1 and 2."""
    rng = np.random.default_rng(seed)
    time_s = np.arange(round(rate_hz * duration_s))[:, None] / rate_hz
    tone = np.sin(2 * np.pi * 400 * 1.2 ** (pitch + rng.uniform(0, 1.2)) * time_s)
    return rng.uniform(0.05, 0.2) * (tone + rng.normal(0, 0.3, (len(tone), channel_count)))


def write_probes(directory):
    """Writes clips that differ from the training audio, and returns their paths."""
    generate_narrowband = functools.partial(generate_waveform, rate_hz=8000)
    waveform_halves = np.split(generate_narrowband(0.5, 110), 2)
    probes = {
        f"length_{index}": generate_waveform(index, 100 + index, 0.1 + 0.47 * index, 1 + index % 2)
        for index in range(3)
    }
    probes = {name: (waveform, RATE_HZ) for name, waveform in probes.items()}
    probes |= {
        f"in_distribution_{index}": (generate_narrowband(index / 2, 120 + index), 8000)
        for index in range(4)
    }
    probes |= {
        "quiet": (0.1 * generate_narrowband(0.5, 111), 8000),
        "loud": (2.5 * generate_narrowband(1.5, 112), 8000),
        "silence": (
            np.concatenate([waveform_halves[0], np.zeros((4800, 2)), waveform_halves[1]]),
            8000,
        ),
        "padded": (np.pad(generate_narrowband(1.5, 113), ((0, 4800), (0, 0))), 8000),
        "wideband": (generate_waveform(0.5, 114, rate_hz=44_100), 44_100),
        "long": (
            np.concatenate(
                [generate_narrowband(index / 2, 115 + index, 0.9) for index in range(3)]
            ),
            8000,
        ),
        "noise": (np.random.default_rng(119).normal(0, 0.2, (8000, 2)), RATE_HZ),
    }
    directory.mkdir(exist_ok=True)
    for name, (waveform, rate_hz) in probes.items():
        soundfile.write(directory / f"{name}.wav", waveform, rate_hz, "FLOAT")
    return [directory / f"{name}.wav" for name in probes]


def write_training_data(directory):
    """Writes 24 clips at 8 kHz, below every system's rate, and returns their table's path."""
    rows = ["filename,label,fold,group"]
    for index in range(24):
        waveform = generate_waveform(index % 3, index, rate_hz=8000)
        soundfile.write(directory / f"{index}.wav", waveform, 8000)
        rows.append(f"{index}.wav,{'abc'[index % 3]},{1 + index % 2},{index}")
    (directory / "clips.csv").write_text("\n".join(rows))
    return directory / "clips.csv"


def write_whisper_checkpoint(directory):
    shapes = {"conv1": (4, 80, 3), "conv2": (4, 4, 3), "layer_norm": (4,)}
    shapes |= {f"layers.0.self_attn.{role}_proj": (4, 4) for role in ("q", "k", "v", "out")}
    shapes |= {f"layers.0.{name}_layer_norm": (4,) for name in ("self_attn", "final")}
    shapes |= {"layers.0.fc1": (4, 4), "layers.0.fc2": (4, 4), "embed_positions": (1500, 4)}
    rng = np.random.default_rng(0)
    tensors = {
        f"encoder.{name}.{key}": rng.normal(0, 0.4, size).astype(np.float32)
        for name, shape in shapes.items()
        for key, size in (("weight", shape), ("bias", shape[0]))
    }
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    sizes = {"d_model": 4, "encoder_attention_heads": 2, "encoder_ffn_dim": 4, "encoder_layers": 1}
    (directory / "config.json").write_text(json.dumps(sizes | {"num_mel_bins": 80}))


def patch_yamnet():
    """Returns a context in which YAMNet's weights are random."""
    from asc_jax.backbones.yamnet import generate_random_weights

    weights = generate_random_weights()
    return mock.patch("asc_jax.backbones.yamnet.read_yamnet", return_value=weights)


def get_training_flags(run_name, table):
    """Returns the config's name or path, and the flags that override its keys."""
    config, *overrides = TRAINING_ARGUMENTS[run_name].split()
    overrides = [f"data.source={table}", "data.folds=1", *overrides]
    return config, [f"--config.{override}" for override in overrides]


def unpack_archive(archive_path, directory):
    """Unpacks the runs, registers their plug-ins, and generates their backbones' weights."""
    with zipfile.ZipFile(archive_path) as archive:
        archive.extractall(directory)
    for path in sorted(directory.glob("source/examples/*.py")):
        runpy.run_path(str(path))
    write_whisper_checkpoint(directory / "whisper_weights")
    asset_paths = {}
    for index_path in directory.rglob("model.json"):
        config = json.loads(index_path.read_text())["config"]
        if section := config.get("backbone"):
            name, path = section["name"], index_path.with_name("assets.npz")
            if name in asset_paths:
                path.hardlink_to(asset_paths[name])
            else:
                if name == "whisper":
                    section["weights"] = str(directory / "whisper_weights")
                with patch_yamnet() if name == "yamnet" else contextlib.nullcontext():
                    weights = load_backbone(ConfigDict(section)).weights
                files.write_tree(asset_paths.setdefault(name, path), weights)
        if config.get("end_to_end", {}).get("fine_tune"):
            for path in index_path.parent.glob("fold-*.npz"):
                tree = files.read_tree(path)
                tree["arrays"]["soundnet"] = generate_random_weights()["params"]
                files.write_tree(path, tree)


def _train_runs():
    table = write_training_data(Path())
    write_whisper_checkpoint(Path("whisper"))
    for name in TRAINING_ARGUMENTS:
        config, flags = get_training_flags(name, table)
        config = CHECKOUT / config if config.endswith(".py") else config
        with patch_yamnet():
            assert main([f"--config={config}", *flags, f"--workdir=runs/{name}"]) == 0
    fuse_arguments = [
        "fuse",
        "runs/baseline",
        "runs/svm",
        "--weights=learned",
        "--workdir=runs/fused",
    ]
    assert main(fuse_arguments) == 0


def _collect_members():
    """Returns the contents of the archive's files by name, without the predictions."""
    tree = files.read_tree(path := Path("runs/fine_tuned/model/fold-1.npz"))
    np.testing.assert_equal(tree["arrays"].pop("soundnet"), generate_random_weights()["params"])
    files.write_tree(path, tree)
    members = {}
    for path in sorted(Path("runs").rglob("*")):
        is_backbone = path.name == "assets.npz" and path.stat().st_size > 100
        if path.suffix in (".json", ".npz", ".files") and not is_backbone:
            members[path.relative_to("runs").as_posix()] = path.read_bytes()
    for pattern in SOURCE_PATTERNS:
        for path in sorted(CHECKOUT.glob(pattern)):
            members[f"source/{path.relative_to(CHECKOUT).as_posix()}"] = path.read_bytes()
    keys = {
        name: settings.list_keys(settings.load_config(name)) for name in settings.list_configs()
    }
    return members | {"config_keys.json": json.dumps(keys)}


def _write_archive(archive_path, members):
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def _record_predictions(archive_path):
    unpack_archive(archive_path, Path("unpacked"))
    probes, predictions = write_probes(Path("probes")), {}
    for model_directory in sorted(Path("unpacked").glob("*/model")):
        prediction = asc_jax.load_model(model_directory).predict(probes)
        is_in_distribution = getattr(prediction, "familiar", None)
        predictions[model_directory.parent.name] = {
            "probabilities": prediction.probabilities.tolist(),
            "familiar": None if is_in_distribution is None else is_in_distribution.tolist(),
        }
    with zipfile.ZipFile(archive_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    _write_archive(archive_path, members | {PREDICTIONS_FILENAME: json.dumps(predictions)})


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        if not target.exists():
            _train_runs()
            _write_archive(target, _collect_members())
        _record_predictions(target)
