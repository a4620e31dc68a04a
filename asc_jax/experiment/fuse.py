"""Late fusion: combines finished runs of any systems into one run with its own model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from asc_jax import fusion
from asc_jax.analysis.comparison import require_same_splits
from asc_jax.analysis.records import Results
from asc_jax.analysis.results import compute_validation_metrics, get_label_indices
from asc_jax.data.leakage import merge_signatures
from asc_jax.errors import UserError, require_choice
from asc_jax.experiment import outputs
from asc_jax.inference import ensemble, model_complexity
from asc_jax.inference.input_checks import merge_level_summaries
from asc_jax.storage import workdirs
from asc_jax.storage.files import Tree
from asc_jax.storage.models import ALL_CLIPS_FOLD, FoldModel, SavedModel, read_model
from asc_jax.storage.outcomes import EQUAL_WEIGHTS_NOTICE, FoldOutcome, Run, RunMetadata, Scores
from asc_jax.storage.runs import read_run


def fuse_runs(
    sources: Sequence[Path], workdir: Path, *, weights: str = "learned", overwrite: bool = False
) -> Results:
    """Fuses the runs in `sources`. Each fold's "learned" weights use only its validation set."""
    require_choice("--weights", weights, ("equal", "learned"))
    unique_sources = {source.resolve() for source in sources}
    if len(unique_sources) < max(2, len(sources)):
        raise UserError("fuse requires two or more runs, each named once.")
    if workdir.resolve() in unique_sources:
        raise UserError(f"{workdir} is one of the runs to fuse. Choose another --workdir.")
    workdirs.require_usable_workdir(workdir, overwrite=overwrite)
    runs = [read_run(source) for source in sources]
    assets_by_hash: dict[str, Tree] = {}
    parts = tuple(read_model(source, assets_by_hash) for source in sources)
    runs_by_path = dict(zip(map(str, sources), runs, strict=True))
    require_same_splits(runs_by_path, check_validation_sets=False)
    names, classes = _make_member_names(runs), parts[0].classes
    metadata = _merge_metadata(runs, parts)
    metadata["name"] = " + ".join(names)
    learn_weights = weights == "learned" and _have_same_validation_sets(runs)
    if weights == "learned" and not learn_weights:
        metadata["notices"].append(EQUAL_WEIGHTS_NOTICE)
    if len({tuple(part.folds) for part in parts}) > 1:
        raise UserError(
            "some of these runs saved a single model, and others a model per fold. "
            "Train them with the same config.protocol.single_model."
        )

    outcomes, parameters = [], {}
    for folds in zip(*(run.folds for run in runs), strict=True):
        outcome, parameters[folds[0].number] = _fuse_outcomes(folds, names, classes, learn_weights)
        outcomes.append(outcome)
    parameters[ALL_CLIPS_FOLD] = jax.tree.map(
        lambda *leaves: np.mean(leaves, axis=0), *(parameters.values() or [fusion.equal(len(runs))])
    )
    config = {
        "name": metadata["name"],
        "system": "fused",
        "fusion": {"rule": "learned" if learn_weights else "sum"},
        "parts": dict(zip(names, (part.config for part in parts), strict=True)),
    }
    fold_models = {
        number: _build_fold_model(parts, number, names, parameters[number])
        for number in parts[0].folds
    }
    notices = tuple(metadata["notices"])
    model = SavedModel(config, classes, notices, {}, fold_models, parts, metadata["synthetic"])
    if ALL_CLIPS_FOLD in fold_models:
        evaluation = _fuse_scores([run.evaluation for run in runs], parameters[ALL_CLIPS_FOLD])
    else:
        fold_scores = [outcome.evaluation for outcome in outcomes if outcome.evaluation]
        evaluation = ensemble.average_scores(fold_scores, "sum") if fold_scores else None
    fused_run = Run(config, classes, tuple(outcomes), evaluation, metadata)
    with workdirs.acquire_workdir(workdir, {"the command": "fuse"}, [0], overwrite=overwrite):
        return outputs.write_run_outputs(workdir, fused_run, model, {})


def _have_same_validation_sets(runs: Sequence[Run]) -> bool:
    """False also if any run has no validation set, or validated on its test set."""
    return all(map(compute_validation_metrics, runs)) and all(
        _fuse_scores([fold.tuning for fold in folds], fusion.equal(len(runs)))
        for folds in zip(*(run.folds for run in runs), strict=True)
    )


def _make_member_names(runs: Sequence[Run]) -> tuple[str, ...]:
    names = [run.metadata["name"] for run in runs]
    return tuple(
        name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
        for index, name in enumerate(names)
    )


def _fuse_outcomes(
    folds: Sequence[FoldOutcome], names: Sequence[str], classes: Sequence[str], learn_weights: bool
) -> tuple[FoldOutcome, fusion.Fusion]:
    """Fuses the outcomes of the same fold in several runs."""
    parameters, details = fusion.equal(len(folds)), {}
    if learn_weights and (scores := _fuse_scores([fold.tuning for fold in folds], parameters)):
        labels = get_label_indices(scores, classes)
        if np.ptp(labels):
            parameters = jax.device_get(fusion.learn(scores.members, labels))
            details = ensemble.describe_fusion(parameters, names)
    fields: dict[str, Any] = {"history": [], "chosen": {}, "details": details}
    for subset in ("test", "tuning", "evaluation"):
        fields[subset] = _fuse_scores([getattr(fold, subset) for fold in folds], parameters)
    return folds[0]._replace(member_names=tuple(names), **fields), parameters


def _fuse_scores(run_scores: Sequence[Scores | None], parameters: fusion.Fusion) -> Scores | None:
    """Fuses the runs' scores per clip. Returns None unless all runs scored the same clips."""
    all_scores = [scores for scores in run_scores if scores is not None]
    key_lists = [[(clip.digest, clip.name) for clip in scores.clips] for scores in all_scores]
    has_same_clips = all(sorted(keys) == sorted(key_lists[0]) for keys in key_lists)
    if len(all_scores) < len(run_scores) or not has_same_clips:
        return None
    members, clips = [], all_scores[0].clips
    for scores, keys in zip(all_scores, key_lists, strict=True):
        rows = {key: row for row, key in enumerate(keys)}
        members.append(scores.probabilities[[rows[key] for key in key_lists[0]]])
        # Format 1 stores no paths, which the report's audio players need.
        if clips and keys == key_lists[0] and scores.clips[0].path and not clips[0].path:
            clips = scores.clips
    member_probabilities = np.stack(members)
    probabilities = np.asarray(fusion.fuse(member_probabilities, parameters))
    return Scores(clips, member_probabilities, probabilities, probabilities.argmax(axis=-1))


def _build_fold_model(
    parts: Sequence[SavedModel], fold_number: int, names: tuple[str, ...], parameters: fusion.Fusion
) -> FoldModel:
    folds = [part.folds[fold_number] for part in parts]
    return FoldModel(
        arrays={},
        members=names,
        classes=np.arange(len(parts[0].classes)),
        fusion=parameters,
        band_hz=max(fold.band_hz for fold in folds),
        levels=merge_level_summaries(fold.levels for fold in folds),
        **merge_signatures(folds).to_model_fields(),
    )


def _merge_metadata(runs: Sequence[Run], parts: Sequence[SavedModel]) -> RunMetadata:
    records = [run.metadata for run in runs]
    metadata = records[0].copy()
    metadata.pop("identity", None)  # It describes only the first run.
    metadata["member_kind"] = ensemble.FusedEnsemble.member_kind
    device_maps = [record.get("training_devices", {}) for record in records]
    metadata["training_devices"] = max(device_maps, key=len)
    for key in ("notices", "warnings", "leakage_warnings", "left_out"):
        metadata[key] = list(dict.fromkeys(line for record in records for line in record[key]))
    for flag_key in ("synthetic", "optimistic"):
        metadata[flag_key] = any(record[flag_key] for record in records)
    for time_key in ("seconds", "seconds_per_clip"):
        values: list[Any] = [record.get(time_key) for record in records]
        metadata[time_key] = None if None in values else sum(values)
    models = [model for part in parts for model in part.walk_models()]
    asset_ids = [id(model.assets) for model in models if model.assets]
    if len(set(asset_ids)) < len(asset_ids):
        metadata.pop("complexity", None)  # A sum would count a shared backbone for every part.
        return metadata
    # A stored complexity is usable even if the run's system is not installed.
    complexities = [
        record.get("complexity") or model_complexity.compute_complexity(part)
        for record, part in zip(records, parts, strict=True)
    ]
    metadata["complexity"] = model_complexity.sum_complexities(complexities)
    return metadata
