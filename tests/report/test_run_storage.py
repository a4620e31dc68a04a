import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.errors import UserError
from asc_jax.storage import files, models, runs
from asc_jax.storage.outcomes import EQUAL_WEIGHTS_NOTICE, OPTIMISTIC_NOTICE, SYNTHETIC_NOTICE
from asc_jax.storage.tables import PredictionWriter, unescape_formula
from tests.report.simulated import SPECIAL_LABELS, make_run


def parse_tsv(text):
    return list(csv.reader(io.StringIO(text, newline=""), dialect="excel-tab"))


def read_tsv(path):
    return parse_tsv(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("fold_count", [0, 11])
def test_run_round_trips(tmp_path, fold_count):
    run = make_run(classes=SPECIAL_LABELS, fold_count=fold_count, evaluation="unlabelled")
    runs.write_run(tmp_path, run)
    np.testing.assert_equal(runs.read_run(tmp_path, finished=False), run)


def test_outcome_round_trips(tmp_path):
    outcome = make_run().folds[0]._replace(tuning=None)
    runs.write_outcome(tmp_path / "fold.npz", outcome)
    np.testing.assert_equal(runs.read_outcome(tmp_path / "fold.npz"), outcome)


@pytest.mark.parametrize(("layout", "is_tau"), [("TAU 2022", True), ("table of clips", False)])
def test_read_run_derives_flags_from_legacy_text(tmp_path, layout, is_tau):
    leakage_warning = "Group 'a'. The folds are used as given, so the score may be optimistic."
    run = make_run(metadata={"layout": layout, "warnings": ["Truncated file.", leakage_warning]})
    del run.metadata["is_tau"], run.metadata["leakage_warnings"]
    runs.write_run(tmp_path, run)
    metadata = runs.read_run(tmp_path, finished=False).metadata
    assert (metadata["is_tau"], metadata["leakage_warnings"]) == (is_tau, [leakage_warning])


def test_read_model_derives_synthetic_flag_only_if_absent(tmp_path):
    notice = "These scenes are synthetic. The scores say nothing about real recordings."
    models.write_model(tmp_path, models.SavedModel({}, ("a",), (), {}, {}, is_synthetic=True))
    assert models.read_model(tmp_path).is_synthetic
    legacy_index = {"format": 1, "classes": ["a"], "folds": [], "parts": 0, "config": {}}
    for notices in ([notice], []):
        files.write_json(tmp_path / "model.json", legacy_index | {"notices": notices})
        assert models.read_model(tmp_path).is_synthetic == bool(notices)


@pytest.mark.parametrize(
    "released_notice, expected",
    [
        (
            "These scenes are synthetic. The scores say nothing about real recordings.",
            SYNTHETIC_NOTICE,
        ),
        (
            "The scored fold steered training, as in the paper, so fold scores are optimistic.",
            OPTIMISTIC_NOTICE,
        ),
        (
            "The fused runs share no held-out tuning clips, so their weights are equal.",
            EQUAL_WEIGHTS_NOTICE,
        ),
        ("A custom notice.", "A custom notice."),
    ],
)
def test_released_notices_are_read_in_the_current_wording(tmp_path, released_notice, expected):
    runs.write_run(tmp_path, make_run(metadata={"notices": [released_notice]}))
    models.write_model(tmp_path, models.SavedModel({}, ("a",), (released_notice,), {}, {}))
    assert runs.read_run(tmp_path, finished=False).metadata["notices"] == [expected]
    assert models.read_model(tmp_path).notices == (expected,)


def test_write_run_writes_one_prediction_per_clip_and_fold(tmp_path):
    run = make_run(classes=SPECIAL_LABELS)
    runs.write_run(tmp_path, run)
    header, *rows = read_tsv(tmp_path / "predictions.tsv")
    assert list(map(unescape_formula, header)) == ["filename", "scene_label", *SPECIAL_LABELS]
    assert not any(cell.startswith("=") for row in (header, *rows) for cell in row)
    assert [row[0] for row in rows] == [clip.name for fold in run.folds for clip in fold.test.clips]
    expected = np.concatenate([fold.test.probabilities for fold in run.folds])
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, rtol=1e-7)
    expected_labels = [SPECIAL_LABELS[index] for index in expected.argmax(axis=-1)]
    assert [unescape_formula(row[1]) for row in rows] == expected_labels
    assert not (tmp_path / "submission").exists()


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")))
def test_prediction_writer_round_trips_any_name(name):
    stream = io.StringIO(newline="")
    writer = PredictionWriter(stream, ["a", name], has_times=True)
    writer.write_row(name, name, np.array([0, 1.0]), 0, 2.5)
    header, row = (list(map(unescape_formula, row)) for row in parse_tsv(stream.getvalue()))
    assert header == ["filename", "scene_label", "start_s", "end_s", "a", name]
    assert row == [name, name, "0.0", "2.5", "0", "1"]


def test_write_run_writes_both_dcase_submission_formats(tmp_path):
    run = make_run(fold_count=0, evaluation="unlabelled")
    runs.write_run(tmp_path, run)
    submission_rows = read_tsv(tmp_path / "submission/dcase_probabilities.csv")
    assert submission_rows == read_tsv(tmp_path / "evaluation_predictions.tsv")
    assert submission_rows == read_tsv(tmp_path / "predictions.tsv")
    assert read_tsv(tmp_path / "submission/dcase_labels.txt") == [
        [clip.name, run.classes[index]]
        for clip, index in zip(run.evaluation.clips, run.evaluation.predicted, strict=True)
    ]


def test_write_run_writes_training_metrics_as_strict_json(tmp_path):
    run = make_run(fold_count=1)
    history = [{"epoch": np.int32(1), "loss": np.float32(0.5), "tuning_loss": float("nan")}]
    runs.write_run(tmp_path, run._replace(folds=(run.folds[0]._replace(history=history),)))
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row == {"fold": 1, "epoch": 1, "loss": 0.5, "tuning_loss": None}


def test_read_run_rejects_missing_unfinished_corrupt_and_newer_runs(tmp_path):
    with pytest.raises(UserError, match="absent is not a directory"):
        runs.read_run(tmp_path / "absent")
    runs.write_run(tmp_path, make_run())
    with pytest.raises(UserError, match="no finished run"):
        runs.read_run(tmp_path)
    (tmp_path / "results.json").write_text("{}")
    path = tmp_path / "scores.npz"
    content = path.read_bytes()
    for corrupt_content in (b"", content[:-99], content.replace(b"fold1-3.wav", b"fold1-4.wav")):
        path.write_bytes(corrupt_content)
        with pytest.raises(UserError, match=r"scores\.npz is missing or corrupt"):
            runs.read_run(tmp_path)
    files.write_tree(path, {"format": runs.FORMAT_VERSION + 1})
    with pytest.raises(UserError, match="newer"):
        runs.read_run(tmp_path)
