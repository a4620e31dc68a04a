"""Reported parameter and MAC counts match counts derived analytically from the model sizes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from asc_jax.fusion import equal
from asc_jax.inference.model_complexity import compute_complexity
from asc_jax.storage.models import FoldModel, SavedModel
from asc_jax.systems import System, register_system
from tests.runs.harness import read_results, run_command, train_system


class FrameSystem(System):
    """A fixed filter bank on 100 frames/s of 8 samples, an optional backbone, and a dense layer."""

    rate_hz = 800

    def extract(self, blocks):
        raise AssertionError("Counting MACs must not call extract or fit.")

    fit = extract

    def pure_extract(self, waveform):
        frames = waveform.reshape(-1, 8) @ np.eye(8)
        return {"frames": frames @ self.assets["net"]["kernel"] if self.assets else frames}

    def pure_score(self, arrays, features):
        return jax.nn.softmax(features["frames"].mean(axis=0) @ arrays["dense"])[None]


class UntraceableSystem(FrameSystem):
    def pure_score(self, arrays, features):
        return jnp.asarray(np.asarray(features["frames"]))


register_system("frames", FrameSystem)
register_system("not_jax", UntraceableSystem)
DENSE_ARRAYS = {"dense": np.zeros((8, 3), np.float16)}
BACKBONE_ASSETS = {"net": {"kernel": np.zeros((8, 8), np.int8)}}


def make_saved_model(*fold_arrays, system="frames", assets=None, clip_s=2.0):
    fold_models = {
        fold_number: FoldModel(
            arrays, ("all",), np.arange(3), equal(1), np.zeros(0), 400, clip_s=clip_s
        )
        for fold_number, arrays in enumerate(fold_arrays, 1)
    }
    return SavedModel({"system": system}, ("a", "b", "c"), (), assets or {}, fold_models)


def make_complexity(parameter_count, parameter_bytes, macs_per_second):
    return {
        "parameters": parameter_count,
        "parameter_bytes": parameter_bytes,
        "macs_per_second": macs_per_second,
    }


def read_complexity(workdir):
    return read_results(workdir)["complexity"]


@pytest.mark.parametrize(("clip_s", "macs"), [(0.5, 48), (2.0, 12), (3600.0, 1), (None, 2)])
def test_per_clip_macs_are_divided_by_clip_duration(clip_s, macs):
    assert compute_complexity(make_saved_model(DENSE_ARRAYS, clip_s=clip_s)) == make_complexity(
        24, 48, macs
    )


def test_complexity_counts_either_pretrained_or_fine_tuned_backbone():
    macs = 100 * (64 + 64) + 12  # With a backbone, an unmarked filter bank is counted.
    assert compute_complexity(
        make_saved_model(DENSE_ARRAYS, assets=BACKBONE_ASSETS)
    ) == make_complexity(24 + 64, 48 + 64, macs)
    fine_tuned_arrays = DENSE_ARRAYS | {"tuned": {"kernel": np.zeros((8, 8), np.float32)}}
    assert compute_complexity(
        make_saved_model(fine_tuned_arrays, assets=BACKBONE_ASSETS)
    ) == make_complexity(24 + 64, 48 + 256, macs)


@pytest.mark.parametrize(("backbone_name", "asset_size"), [("yamnet", 64), ("not_installed", 76)])
def test_complexity_excludes_the_backbones_non_parameter_keys(backbone_name, asset_size):
    assets = BACKBONE_ASSETS | {"mel": np.zeros(5), "sounds": np.zeros(7, np.uint8)}
    model = make_saved_model(DENSE_ARRAYS, assets=assets)
    model.config["backbone"] = {"name": backbone_name}
    assert compute_complexity(model)["parameters"] == 24 + asset_size


def test_complexity_defaults_to_the_largest_fold():
    model = make_saved_model(DENSE_ARRAYS, {"dense": np.zeros((8, 5), np.float16)})
    assert compute_complexity(model) == make_complexity(40, 80, 20)
    assert compute_complexity(model, 1) == make_complexity(24, 48, 12)


@pytest.mark.parametrize("system", ["not_jax", "not_installed"])
def test_untraceable_system_and_its_fusion_have_no_mac_count(system):
    model = make_saved_model(DENSE_ARRAYS, system=system)
    assert compute_complexity(model) == make_complexity(24, 48, None)
    assert compute_complexity(
        model._replace(parts=(model, make_saved_model(DENSE_ARRAYS)))
    ) == make_complexity(48, 96, None)


def test_train_evaluate_and_fuse_report_complexity(
    get_trained_run, evaluation_table, tmp_path, capsys
):
    run, second_run = get_trained_run("baseline"), tmp_path / "other"
    config = json.loads((run / "config.json").read_text())
    component_count, feature_count = config["gmm"]["components"], 3 * config["features"]["cepstra"]
    # Weights, means, variances and a scaler for each class, plus one temperature.
    assert (
        read_complexity(run)["parameters"]
        == 3 * (component_count * (1 + 2 * feature_count) + 2 * feature_count) + 1
    )
    frame_count = 1 + (500 - config["features"]["window_ms"]) // config["features"]["shift_ms"]
    assert read_complexity(run)["macs_per_second"] == 2 * frame_count * 3 * component_count * (
        1 + 2 * feature_count
    )

    exit_status = run_command(
        "evaluate", evaluation_table, "--model", run, "--workdir", tmp_path / "new", report=True
    )
    assert exit_status == 0
    assert read_complexity(tmp_path / "new") == read_complexity(run)
    assert f"{read_complexity(run)['parameters']:,} parameters in" in capsys.readouterr().out

    train_system("baseline", config["data"]["source"], second_run, report=True, gmm__components=1)
    assert run_command("fuse", run, second_run, "--workdir", tmp_path / "both", report=True) == 0
    for key, value in read_complexity(tmp_path / "both").items():
        assert value == read_complexity(run)[key] + read_complexity(second_run)[key]
