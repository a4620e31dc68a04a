"""Reads and writes a saved model: a versioned `model.json`, and `.npz` files of arrays."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asc_jax.errors import UserError, require_supported_format
from asc_jax.fusion import Fusion
from asc_jax.storage import files, upgrade
from asc_jax.storage.commit import get_readable_directory
from asc_jax.storage.files import Tree
from asc_jax.storage.weights import hash_tree

FORMAT_VERSION = 3
MODEL_DIRECTORY = "model"
INDEX_FILE = "model.json"
ALL_CLIPS_FOLD = 0
"""The fold number of a model fitted on all labelled clips."""

_ASSETS_FILE = "assets.npz"
_INDEX_KEYS = {"format", "classes", "notices", "folds", "parts", "config"}


class FoldModel(NamedTuple):
    """One fold's fitted model. Field names are the keys of `fold-N.npz`.

    The defaults disable a feature, and apply to the formats that precede it.

    Attributes:
      arrays: The arrays that `System.fit` returned. Empty in a fused model.
      members: Names of the ensemble members.
      classes: Indices of the classes seen in training, into the saved model's classes.
      fusion: Weights and temperature that combine the members.
      trained_on: Digests of the training audio files.
      band_hz: Typical bandwidth of the training audio.
      temperatures: `[members]` calibration temperatures, applied before fusion.
      fingerprints: `[clips, bytes]` acoustic fingerprints of the training clips, if known.
      recordings: Hashes of the training groups' names.
      levels: `[classes, 5]` level statistics, if the system depends on the input level.
      familiarity: The fields of the out-of-distribution detector.
      clip_s: Median duration of the training clips.
      landmarks: `[landmarks, 4]` spectral landmarks of the training audio, for leakage checks.
      conditioning: The fields of `systems.conditioning.Conditioning`.
    """

    arrays: Tree
    members: tuple[str, ...]
    classes: np.ndarray
    fusion: Fusion
    trained_on: np.ndarray
    band_hz: float
    temperatures: np.ndarray | None = None
    fingerprints: np.ndarray | None = None
    recordings: np.ndarray = np.zeros(0, np.uint64)
    levels: np.ndarray | None = None
    familiarity: Tree | None = None
    clip_s: np.ndarray | None = None
    landmarks: np.ndarray = np.zeros((0, 4), np.uint32)
    conditioning: Tree | None = None


class SavedModel(NamedTuple):
    config: dict[str, Any]
    classes: tuple[str, ...]
    notices: tuple[str, ...]
    assets: Tree
    folds: dict[int, FoldModel]
    parts: tuple[SavedModel, ...] = ()  # the members of a fused model
    is_synthetic: bool = False  # whether it was trained on synthetic scenes

    def walk_models(self) -> Iterator[SavedModel]:
        """Yields this model and, recursively, its parts."""
        yield self
        for part in self.parts:
            yield from part.walk_models()


def write_fold(path: Path, fold: FoldModel) -> None:
    fields = fold._asdict() | {"members": np.array(fold.members), "fusion": fold.fusion._asdict()}
    fields["trained_on"] = fold.trained_on.astype(bytes)  # a quarter of the size of Unicode
    files.write_tree(path, {name: value for name, value in fields.items() if value is not None})


def read_fold(path: Path) -> FoldModel:
    with _report_corruption(path):
        # Earlier formats omit an empty tree.
        fields: Tree = {"arrays": {}} | files.read_tree(path)
        fields |= {
            "members": tuple(fields["members"].tolist()),
            "fusion": Fusion(**fields["fusion"]),
            "trained_on": fields["trained_on"].astype(str),
            "band_hz": float(fields["band_hz"]),
        }
        return FoldModel(**fields)


def write_model(directory: Path, model: SavedModel, written_hashes: set[str] | None = None) -> None:
    """Writes `model` with its index last, so a directory that has an index is complete."""
    # For a part, `written_hashes` identifies the assets of earlier parts, which it does not repeat.
    part_hashes = set() if written_hashes is None else written_hashes
    for part_number, part in enumerate(model.parts, 1):
        write_model(directory / f"part-{part_number}", part, part_hashes)
    for fold_number, fold in model.folds.items():
        write_fold(directory / f"fold-{fold_number}.npz", fold)
    index: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "classes": model.classes,
        "notices": model.notices,
        "synthetic": model.is_synthetic,
        "folds": list(model.folds),
        "parts": len(model.parts),
        "config": model.config,
    }
    if written_hashes is not None and model.assets:
        index["assets_hash"] = hash_tree(model.assets)
    if index.get("assets_hash") not in part_hashes:
        files.write_tree(directory / _ASSETS_FILE, model.assets)
        part_hashes.update(filter(None, [index.get("assets_hash")]))
    files.write_json(directory / INDEX_FILE, index | {"checksums": _compute_checksums(index)})


def read_model(directory: Path, assets_by_hash: dict[str, Tree] | None = None) -> SavedModel:
    """Reads the model from a run's directory, or from its `model` subdirectory."""
    # The parts of one fusion get the same `assets_by_hash`, so that equal assets are one object.
    if directory.name == MODEL_DIRECTORY:
        directory = get_readable_directory(directory.parent) / MODEL_DIRECTORY
    directory = get_readable_directory(directory)
    if (directory / MODEL_DIRECTORY / INDEX_FILE).is_file():
        directory /= MODEL_DIRECTORY
    path = directory / INDEX_FILE
    if not path.is_file():
        raise UserError(
            f"{directory} contains no model. Specify a finished run, or its '{MODEL_DIRECTORY}' "
            "directory. To finish an interrupted run, repeat its command."
        )
    with _report_corruption(path):
        index = _read_index(path)
        config, classes, notices = index["config"], tuple(index["classes"]), tuple(index["notices"])
        fold_numbers, part_count = list(map(int, index["folds"])), int(index["parts"])
    with _report_corruption(path := directory / _ASSETS_FILE):
        assets = _read_assets(path, index.get("assets_hash"), assets_by_hash)
    folds = {number: read_fold(directory / f"fold-{number}.npz") for number in fold_numbers}
    part_assets = {} if assets_by_hash is None else assets_by_hash
    part_directories = (directory / f"part-{number}" for number in range(1, part_count + 1))
    parts = tuple(read_model(part_directory, part_assets) for part_directory in part_directories)
    return SavedModel(config, classes, notices, assets, folds, parts, index["synthetic"])


def is_model_in_workdir(model_path: Path, workdir: Path) -> bool:
    """Returns whether a run in `workdir` would replace the model at `model_path`."""
    return model_path.resolve() in (workdir.resolve(), workdir.resolve() / MODEL_DIRECTORY)


def _report_corruption(path: Path) -> contextlib.AbstractContextManager[None]:
    return files.convert_read_errors(f"{path} is missing or corrupt. Restore it, or train again.")


def _read_assets(
    path: Path, assets_hash: str | None, assets_by_hash: dict[str, Tree] | None
) -> Tree:
    if assets_by_hash is None:
        if assets_hash and not path.exists():
            raise UserError(
                f"{path.parent} is a part of a fused model, and has no {path.name} of its own. "
                "Specify the fused model, or the run that it was made from."
            )
        return files.read_tree(path)
    if assets_hash in assets_by_hash:
        return assets_by_hash[assets_hash]
    assets = files.read_tree(path)
    return assets_by_hash.setdefault(assets_hash or hash_tree(assets), assets)


def _read_index(path: Path) -> dict[str, Any]:
    """Reads `model.json`, and raises `UserError` if it was edited. Format 1 has no checksums."""
    index = files.read_json(path)
    if "format" in index:
        require_supported_format(path, index["format"], FORMAT_VERSION)
    if missing_keys := _INDEX_KEYS - set(index):
        raise UserError(f"{path} lacks the key {min(missing_keys)}. Restore it, or train again.")
    if "checksums" in index or index["format"] > 1:
        expected_checksums = index.pop("checksums", {})
        checksums = _compute_checksums(index)
        for key in checksums | expected_checksums:
            if checksums.get(key) != expected_checksums.get(key):
                changed_key = key if expected_checksums else "checksums"
                raise UserError(
                    f"{path} has changed since it was saved, in {changed_key}. "
                    "A model works only with the config that trained it: restore the file."
                )
    return upgrade.upgrade_model_index(index)


def _compute_checksums(index: dict[str, Any]) -> dict[str, str]:
    """Returns one checksum per dotted key, so that an error can name the key that changed."""
    return {key: files.hash_json(value)[:8] for key, value in files.flatten_keys(index).items()}
