"""The parts of a fused model share a backbone on disk, in memory and in every forward pass."""

import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

from asc_jax import UserError, load_model
from asc_jax.backbones.batching import Batches
from asc_jax.complexity import count_macs
from asc_jax.inference.model import Model
from asc_jax.inference.model_complexity import compute_complexity
from asc_jax.inference.shared_features import group_systems
from asc_jax.storage.models import read_model
from asc_jax.storage.runs import read_run
from asc_jax.systems import build_system
from tests.released import make_archive
from tests.released.archives import PREDICTIONS
from tests.runs.harness import run_command

WAVEFORM = make_archive.generate_waveform(1, 0, 2.1, 1).astype("f4")


@pytest.fixture
def release(get_release_directory):
    return get_release_directory(2)


def count_windows(function):
    """Returns the result of `function`, and the number of windows that it sends to the device."""
    with mock.patch.object(Batches, "add", autospec=True, side_effect=Batches.add) as add:
        return function(), add.call_count


def replace_settings(model, section, **settings):
    return model._replace(config=model.config | {section: model.config[section] | settings})


def test_nested_fusion_stores_runs_and_counts_one_backbone(release, reference_clips, tmp_path):
    inner_run, outer_run, options = tmp_path / "inner", tmp_path / "outer", ("--weights=equal",)
    sources = release / "svm", release / "src"
    assert run_command("fuse", *sources, *options, "--workdir", inner_run) == 0
    sources = release / "dlsi", inner_run
    assert run_command("fuse", *sources, *options, "--workdir", outer_run, report=True) == 0
    backbone_bytes = (release / "svm/model/assets.npz").stat().st_size
    assert (
        sum(path.stat().st_size for path in outer_run.rglob("assets.npz")) < 1.01 * backbone_bytes
    )

    # A copy of the model directory needs none of the runs.
    model = load_model(shutil.copytree(outer_run / "model", tmp_path / "copy"))
    assert len({id(system._backbone) for system in model.ensemble.systems}) == 1
    prediction, window_count = count_windows(lambda: model.predict(reference_clips))
    assert window_count == count_windows(lambda: load_model(sources[0]).predict(reference_clips))[1]
    svm, src, dlsi = (PREDICTIONS[2][name]["probabilities"] for name in ("svm", "src", "dlsi"))
    expected = np.average([svm, src, dlsi], axis=0, weights=[1, 1, 2])
    np.testing.assert_allclose(prediction.probabilities, expected, atol=1e-3)

    parts = [read_model(release / name) for name in ("svm", "src", "dlsi")]
    arrays = jax.tree.leaves([parts[0].assets, *(part.folds[1].arrays for part in parts)])
    complexity = read_run(outer_run).metadata["complexity"]
    assert complexity["parameters"] == sum(array.size for array in arrays)
    assert complexity["parameter_bytes"] == sum(array.nbytes for array in arrays)
    assert 1 < complexity["macs_per_second"] / compute_complexity(parts[0])["macs_per_second"] < 1.5

    with pytest.raises(UserError, match="is a part of a fused model"):
        load_model(tmp_path / "copy/part-2/part-1")
    (tmp_path / "copy/part-1/assets.npz").unlink()
    with pytest.raises(UserError, match=r"part-1.assets\.npz is missing"):
        load_model(tmp_path / "copy")


def test_released_fusion_shares_its_copies_of_a_backbone(release, tmp_path):
    directory = shutil.copytree(release / "fused/model", tmp_path / "model")
    shutil.copytree(release / "src/model", directory / "part-1", dirs_exist_ok=True)
    first_part, second_part = read_model(directory).parts
    assert first_part.assets and first_part.assets is second_part.assets


def test_scenes_and_layerwise_share_a_pass_in_predict_and_apply(release):
    scenes = read_model(release / "scenes_whisper")
    layerwise = replace_settings(read_model(release / "whisper"), "layerwise", segment_s=1.2)
    fused_model = read_model(release / "fused")._replace(parts=(layerwise, scenes))
    model, part_models = Model(fused_model), [Model(layerwise), Model(scenes)]
    reader = lambda **_: [WAVEFORM]  # noqa: E731
    inputs, window_count = count_windows(lambda: model.ensemble.extract_input(reader))
    assert window_count == count_windows(lambda: part_models[1].ensemble.extract_input(reader))[1]
    expected = [part.predict(WAVEFORM, rate_hz=16_000).probabilities for part in part_models]
    scores, _ = model.ensemble.score_batch([inputs], model.folds, detect_ood=False)
    np.testing.assert_allclose(scores.members, expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(model.apply)(WAVEFORM), scores.probabilities[0], atol=1e-3)
    assert count_macs(model.apply, WAVEFORM) < 1.1 * count_macs(part_models[1].apply, WAVEFORM)


def build_whisper_system(release, **settings):
    model = replace_settings(read_model(release / "whisper"), "layerwise", **settings)
    return build_system(ConfigDict(model.config), model.assets)


@pytest.mark.parametrize("segment_s", [0.0, 1.2])
def test_one_pass_computes_each_pooling(release, segment_s):
    systems = [
        build_whisper_system(release, pooling=pooling, segment_s=segment_s)
        for pooling in ("max", "mean_std", "sum")
    ]
    (group,) = group_systems(systems)
    joint_features = (
        group.extractor.extract([WAVEFORM]),
        group.extractor.jitted_extract(WAVEFORM)[0],
    )
    for index, system in enumerate(systems):
        expected = system.extract([WAVEFORM])["pooled"]
        for features in jax.device_get(joint_features):
            actual = group.select_features(features, index)["pooled"]
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_systems_with_other_segments_levels_or_weights_share_no_pass(release):
    model = read_model(release / "whisper")
    variants = [
        model,
        replace_settings(model, "layerwise", segment_s=1.0),
        model._replace(config=model.config | {"keep_level": True}),
        model._replace(assets=jax.tree.map(np.negative, model.assets)),
        replace_settings(model, "backbone", weights="another/path"),
    ]
    systems = [build_system(ConfigDict(variant.config), variant.assets) for variant in variants]
    assert [group.system_indices for group in group_systems(systems)] == [[0, 4], [1], [2], [3]]
