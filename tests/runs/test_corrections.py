"""Training on an edited `review.tsv`, and comparing runs against newer labels."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, log_loss

from asc_jax.analysis.comparison import compare_runs
from asc_jax.analysis.relabelling import relabel_runs
from asc_jax.errors import UserError
from asc_jax.report.review import back_up_edited_reviews
from asc_jax.storage.runs import read_run
from tests.data.layouts import load_source, write_rows
from tests.runs import harness
from tests.runs.harness import CLASSES, run_command, train_system


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream, dialect="excel-tab"))


def write_table(path, rows, delimiter="\t"):
    return write_rows(path, [list(rows[0]), *(list(row.values()) for row in rows)], delimiter)


def describe_clips(corpus):
    folds = {index: number for number, fold in enumerate(corpus.folds) for index in fold.test}
    return {
        (clip.path.resolve(), clip.label, clip.group, folds[index])
        for index, clip in enumerate(corpus.clips)
    }


@pytest.fixture
def run_copy(get_trained_run, tmp_path):
    return shutil.copytree(get_trained_run("baseline"), tmp_path / "old")


def test_review_table_reproduces_the_data_set_from_any_directory(run_copy, clip_table, tmp_path):
    expected, rows = describe_clips(load_source(clip_table)), read_rows(run_copy / "review.tsv")
    corpus = load_source(write_table(tmp_path / "copy.csv", rows, ";"))
    assert describe_clips(corpus) == expected
    assert {name for clip in corpus.clips for name, _ in clip.columns} == {"group", "fold"}
    for row in rows:  # Release 0.3.0 wrote no paths.
        del row["resolved_path"]
    assert describe_clips(load_source(write_table(run_copy / "review.tsv", rows))) == expected


def test_overwrite_preserves_only_an_edited_review_table(run_copy):
    back_up_edited_reviews(run_copy)
    assert not list(run_copy.glob("*.edited*"))
    rows = read_rows(path := run_copy / "review.tsv")
    rows[0]["label"] = next(row["label"] for row in rows if row["label"] != rows[0]["label"])
    expected = write_table(path, rows).read_bytes()
    (run_copy / "review.edited.tsv").write_text("earlier edits")
    flags = harness.make_flags("baseline", path)
    assert run_command(*flags, "--workdir", run_copy, "--overwrite") == 0
    assert (run_copy / "review.edited-2.tsv").read_bytes() == expected
    assert (run_copy / "review.edited.tsv").read_text() == "earlier edits"


def test_compare_scores_both_runs_against_corrected_labels(run_copy, tmp_path, capsys):
    rows = read_rows(path := run_copy / "review.tsv")
    for row in rows[:3]:
        row["label"] = "new class"
    write_table(path, [{name: row[name] for name in row if name != "fold"} for row in rows[:-2]])
    train_system("baseline", path, new_run := tmp_path / "new", data__fold_count=3, seed=1)
    command = "compare", run_copy, new_run, "--workdir", tmp_path / "comparison"
    assert run_command(*command) == 1
    assert "--labels" in capsys.readouterr().err
    assert run_command(*command, "--labels", new_run) == 0
    comparison = json.loads((tmp_path / "comparison/comparison.json").read_text())

    old_predictions = dict(zip(*harness.read_predictions(run_copy)[:2], strict=True))
    fold_accuracies = [
        np.mean([old_predictions[clip.name] == clip.label for clip in fold.test.clips])
        for fold in read_run(new_run).folds
    ]
    expected = [np.mean(fold_accuracies), harness.read_results(new_run)["accuracy"]]
    assert [system["accuracy"] for system in comparison["systems"]] == pytest.approx(expected)
    assert comparison["clips"] == 34 and expected[0] < 1
    notices = " ".join(comparison["notices"])
    for text in ("3 of 34 test labels changed", "cannot predict 'new class'", "other folds"):
        assert text in notices


def test_label_map_merges_predictions_and_propagates_to_evaluate(
    get_trained_run, clip_table, evaluation_table, tmp_path
):
    label_map = f"{CLASSES[0]}=merged,{CLASSES[1]}=merged"
    train_system("baseline", clip_table, new_run := tmp_path / "new", data__label_map=label_map)
    old_run = read_run(get_trained_run("baseline"))
    runs = relabel_runs({"old": old_run, "new": read_run(new_run)}, new_run)
    old_system = compare_runs(runs)["systems"][0]
    accuracies, log_losses = [], []
    for fold in old_run.folds:
        labels = [clip.label == CLASSES[2] for clip in fold.test.clips]
        accuracies.append(accuracy_score(labels, fold.test.predicted == 2))
        log_losses.append(log_loss(labels, fold.test.probabilities[:, 2].astype(float)))
    assert old_system["accuracy"] == pytest.approx(np.mean(accuracies))
    assert old_system["log_loss"] == pytest.approx(np.mean(log_losses), abs=1e-5)

    arguments = "--model", new_run, evaluation_table, "--workdir", tmp_path / "evaluation"
    assert run_command("evaluate", *arguments) == 0
    assert set(harness.read_results(arguments[-1])["class_accuracy"]) == {"merged", CLASSES[2]}


def test_partial_label_table_changes_only_its_clips(get_trained_run, evaluation_table, tmp_path):
    runs = {"run": read_run(get_trained_run("baseline"))}
    first_clip, *other_clips = runs["run"].folds[0].test.clips
    table = write_table(tmp_path / "labels.tsv", [{"filename": first_clip.path, "label": "x"}])
    labels = [clip.label for clip in relabel_runs(runs, table)["run"].folds[0].test.clips]
    assert labels == ["x", *(clip.label for clip in other_clips)]
    with pytest.raises(UserError, match="none of the runs' test clips"):
        relabel_runs(runs, evaluation_table)
