"""The runs and models of each release load, and reproduce their recorded outputs."""

import json
import shutil

import numpy as np
import pytest

from asc_jax import UserError, load_model
from asc_jax.storage.runs import read_run
from tests.released.archives import PREDICTIONS, RUNS, VERSIONS
from tests.runs.harness import run_command


@pytest.mark.parametrize("version, run_name", RUNS)
def test_model_returns_its_released_probabilities_and_ood_decisions(
    get_release_directory, reference_clips, version, run_name
):
    prediction = load_model(get_release_directory(version) / run_name).predict(reference_clips)
    expected = PREDICTIONS[version][run_name]
    np.testing.assert_allclose(prediction.probabilities, expected["probabilities"], atol=1e-3)
    is_in_distribution = None if prediction.familiar is None else prediction.familiar.tolist()
    assert is_in_distribution == expected["familiar"]


@pytest.mark.parametrize("version", VERSIONS)
def test_compare_reproduces_released_scores(get_release_directory, tmp_path, version):
    runs = [
        get_release_directory(version) / name for name in PREDICTIONS[version] if name != "single"
    ]
    assert run_command("compare", *runs, "--workdir", tmp_path) == 0
    systems = json.loads((tmp_path / "comparison.json").read_text())["systems"]
    for run, system in zip(runs, systems, strict=True):
        results = json.loads((run / "results.json").read_text())
        for key in ("accuracy", "accuracy_interval", "macro_accuracy", "log_loss", "members"):
            assert system[key] == pytest.approx(results[key])


@pytest.mark.parametrize("version", VERSIONS)
def test_fuse_averages_released_runs(get_release_directory, reference_clips, tmp_path, version):
    names = ("sys4", "whisper", "fused")
    runs = [get_release_directory(version) / name for name in names]
    assert run_command("fuse", *runs, "--weights=equal", "--workdir", tmp_path, report=True) == 0
    prediction, expected = load_model(tmp_path).predict(reference_clips), PREDICTIONS[version]
    mean_probabilities = np.mean([expected[name]["probabilities"] for name in names], axis=0)
    np.testing.assert_allclose(prediction.probabilities, mean_probabilities, atol=1e-3)
    if version == 1:
        assert prediction.familiar is None
    else:  # Distances are averaged, so a unanimous decision of the parts is the fusion's.
        decisions = np.array([expected[name]["familiar"] for name in names])
        assert prediction.familiar[decisions.all(axis=0)].all()
        assert not prediction.familiar[~decisions.any(axis=0)].any()
    component_probabilities = [read_run(run).folds[0].test.probabilities for run in runs]
    np.testing.assert_array_equal(read_run(tmp_path).folds[0].test.members, component_probabilities)
    assert all(read_run(tmp_path).metadata["complexity"].values())


@pytest.mark.parametrize("version", VERSIONS)
def test_overwrite_deletes_only_the_files_of_a_released_run(
    get_release_directory, tmp_path, version
):
    release = get_release_directory(version)
    run = shutil.copytree(release / "fused", tmp_path / "run")
    (run / "model/part-1/notes.txt").write_text("mine")
    component_runs = release / "sys1", release / "src"
    assert run_command("fuse", *component_runs, "--workdir", run, "--overwrite") == 0
    assert (run / "model/part-1/notes.txt").read_text() == "mine"
    assert read_run(run).folds[0].member_names == ("sys1", "layerwise_src")


@pytest.mark.parametrize(
    "name, section, key",
    [
        ("sys1", "network", "score_stride"),
        ("svm", "svm", "kernel"),
        ("frozen", "end_to_end", "segment_s"),
    ],
)
def test_load_model_rejects_a_missing_key_unless_it_is_training_only(
    get_release_directory, reference_clips, tmp_path, name, section, key
):
    """Only format 1 can be edited: later formats have checksums."""
    path = shutil.copytree(get_release_directory(1) / name, tmp_path / "run") / "model/model.json"
    index = json.loads(path.read_text())
    index["config"].pop("train", None)
    path.write_text(json.dumps(index))
    probabilities = load_model(path.parent).predict(reference_clips).probabilities
    np.testing.assert_allclose(probabilities, PREDICTIONS[1][name]["probabilities"], atol=1e-3)
    del index["config"][section][key]
    path.write_text(json.dumps(index))
    with pytest.raises(UserError, match=f"model.json lacks a key.*{key}"):
        load_model(path.parent)
