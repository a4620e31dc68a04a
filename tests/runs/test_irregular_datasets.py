"""Training on each dataset layout, and on imbalanced or heterogeneous clips."""

import numpy as np
import pytest
import soundfile

from asc_jax import load_model
from tests.data import layouts
from tests.runs.harness import read_predictions, train_system


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_model_trained_on_each_layout_predicts_real_clips(layout, real_data, tmp_path):
    source = layouts.write_dataset(layout, tmp_path / "data")
    for config_name in ("sys1", "layerwise"):
        results = train_system(config_name, source, tmp_path / config_name, data__folds=1)
        assert results["accuracy"] > 0.6
        prediction = load_model(tmp_path / config_name).predict(real_data / "dcase-samples")
        np.testing.assert_allclose(prediction.probabilities.sum(axis=1), [1, 1, 1], atol=1e-5)


@pytest.mark.parametrize("group_count, expects_warning", [(2, True), (6, False)])
def test_results_warn_if_there_is_no_validation_set(group_count, expects_warning, tmp_path):
    rows = [("filename", "label", "group", "fold")]
    for class_index, group, clip_index in np.ndindex(2, group_count, 3):
        layouts.write_clip(tmp_path, name := f"{class_index}-{group}-{clip_index}.wav", class_index)
        rows.append((name, class_index, f"{class_index}-{group}", 1 + group % 2))
    clip_table = layouts.write_rows(tmp_path / "clips.csv", rows, ",")
    warnings = train_system("layerwise", clip_table, tmp_path / "run", data__folds=1)["warnings"]
    assert any("not tuned or calibrated" in warning for warning in warnings) == expects_warning


@pytest.mark.parametrize("config_name", ["sys3", "layerwise", "baseline"])
def test_train_handles_imbalanced_short_narrowband_clips(config_name, tmp_path):
    rng = np.random.default_rng(0)
    for class_index, clip_count in enumerate((5, 500)):
        for index in range(clip_count):
            duration_s = 0.1 * 20 ** (rng.random() ** 4)
            layouts.write_clip(
                tmp_path,
                f"data/{class_index}/{index}.wav",
                class_index,
                8000,
                duration_s=duration_s,
            )
    results = train_system(config_name, tmp_path / "data", tmp_path / "run", data__folds=1)
    assert results["macro_accuracy"] == 1


@pytest.mark.parametrize("config_name", ["sys4", "baseline"])
def test_train_handles_mixed_channel_counts_silence_and_very_short_clips(config_name, tmp_path):
    for class_index in range(2):
        for index, channel_count in enumerate([1, 2, 6, 1, 2, 2]):
            layouts.write_clip(
                tmp_path,
                f"data/{class_index}/{index}.wav",
                class_index,
                channel_count=channel_count,
            )
        soundfile.write(
            tmp_path / f"data/{class_index}/silent.wav", np.zeros(9000 + class_index), 16000
        )
        soundfile.write(
            tmp_path / f"data/{class_index}/short.wav", np.full(3 + class_index, 0.1), 16000
        )
    results = train_system(config_name, tmp_path / "data", tmp_path / "run", data__fold_count=2)
    assert results["accuracy"] >= 0.7
    assert np.isfinite(read_predictions(tmp_path / "run")[2]).all()
