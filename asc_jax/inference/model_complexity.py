"""Counts the parameters and MACs of one fold's model, excluding its front end."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from asc_jax.backbones.registry import BACKBONES
from asc_jax.complexity import count_macs, front_end
from asc_jax.errors import UserError
from asc_jax.inference.ensemble import SingleEnsemble
from asc_jax.inference.shared_features import FeatureGroup, group_systems
from asc_jax.progress import logger
from asc_jax.storage.models import SavedModel
from asc_jax.storage.outcomes import Complexity

_MAX_CLIP_S = 30.0


def compute_complexity(saved_model: SavedModel, fold_number: int | None = None) -> Complexity:
    """Measures fold `fold_number`, by default the largest. It is traced, not compiled or run."""
    folds = [
        (model, _find_largest_fold(model) if fold_number is None else fold_number)
        for model in saved_model.walk_models()
        if not model.parts
    ]
    fitted_arrays = [model.folds[number].arrays for model, number in folds]
    # The parts of a fused model share equal assets as one object, which counts once.
    assets = {id(tree): tree for fold in folds for tree in _select_parameter_assets(*fold)}
    parameters = _list_numeric_arrays([*fitted_arrays, *assets.values()])
    try:
        macs_per_second = _count_macs_per_second(folds)
    except Exception as error:  # A user's system can raise anything, which must not fail its run.
        reason = str(error).strip().partition("\n")[0]
        logger.info("MACs are not counted: %s", reason or type(error).__name__)
        macs_per_second = None
    return {
        "parameters": sum(array.size for array in parameters),
        "parameter_bytes": sum(array.nbytes for array in parameters),
        "macs_per_second": macs_per_second,
    }


def sum_complexities(parts: Sequence[Complexity]) -> Complexity:
    mac_counts = [part["macs_per_second"] for part in parts]
    return {
        "parameters": sum(part["parameters"] for part in parts),
        "parameter_bytes": sum(part["parameter_bytes"] for part in parts),
        "macs_per_second": None if None in mac_counts else sum(filter(None, mac_counts)),
    }


def _find_largest_fold(model: SavedModel) -> int:
    def count_bytes(number: int) -> int:
        trees = [model.folds[number].arrays, *_select_parameter_assets(model, number)]
        return sum(array.nbytes for array in _list_numeric_arrays(trees))

    return max(model.folds, key=count_bytes)


def _select_parameter_assets(model: SavedModel, fold_number: int) -> list[Any]:
    """Omits an installed backbone's `non_parameter_keys`, and an asset that was fine-tuned."""
    excluded_keys = ()
    with contextlib.suppress(KeyError, UserError):
        factory = BACKBONES.load_component(model.config["backbone"]["name"])
        excluded_keys = getattr(factory, "non_parameter_keys", ())
    # A fine-tuned network may lack some pretrained arrays, such as quantisation scales or a head.
    fitted_trees = [
        tree for tree in model.folds[fold_number].arrays.values() if isinstance(tree, dict)
    ]
    fitted_shapes = [shapes for shapes in map(_collect_shapes, fitted_trees) if shapes]
    return [
        tree
        for key, tree in model.assets.items()
        if key not in excluded_keys
        and not any(shapes <= _collect_shapes(tree) for shapes in fitted_shapes)
    ]


def _collect_shapes(tree: Any) -> set[tuple[Any, tuple[int, ...]]]:
    return {(path, np.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def _list_numeric_arrays(trees: Sequence[Any]) -> list[np.ndarray]:
    return [leaf for leaf in map(np.asarray, jax.tree.leaves(trees)) if leaf.dtype.kind not in "SU"]


def _count_macs_per_second(folds: Sequence[tuple[SavedModel, int]]) -> int:
    ensembles = [SingleEnsemble(model) for model, _ in folds]
    systems = [
        ensemble.get_fold_system(number)
        for ensemble, (_, number) in zip(ensembles, folds, strict=True)
    ]
    fitted_arrays = [model.folds[number].arrays for model, number in folds]

    def count_group_macs(group: FeatureGroup) -> int:
        extractor, indices = group

        def score_waveform(waveform: jax.Array) -> list[jax.Array]:
            # Feature extraction without weights counts entirely as front end.
            with contextlib.nullcontext() if folds[indices[0]][0].assets else front_end():
                features, _ = extractor.jitted_extract(waveform)
            return [
                systems[index].jitted_score(
                    fitted_arrays[index], group.select_features(features, index)
                )
                for index in indices
            ]

        clip_s = min(ensembles[indices[0]].nominal_clip_s, _MAX_CLIP_S)
        sample_count = round(clip_s * extractor.rate_hz)
        mac_count = count_macs(score_waveform, jax.ShapeDtypeStruct((sample_count, 1), np.float32))
        return round(mac_count * extractor.rate_hz / sample_count)

    return sum(map(count_group_macs, group_systems(systems)))
