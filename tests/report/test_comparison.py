import csv
import json

import numpy as np
import pytest

from asc_jax.analysis.comparison import compare_runs, group_runs_by_system, require_same_splits
from asc_jax.analysis.results import compute_results
from asc_jax.errors import UserError
from asc_jax.report.comparison import write_comparison
from tests.report.simulated import LAYERS, make_run

REFERENCE_RUN = make_run()
TEST_SCORES = REFERENCE_RUN.folds[1].test


def replace_second_fold(run, **changes):
    return run._replace(folds=(run.folds[0], run.folds[1]._replace(**changes)))


def make_run_with_modified_clip(split="test", **changes):
    scores = getattr(REFERENCE_RUN.folds[1], split)
    clips = (scores.clips[0]._replace(**changes), *scores.clips[1:])
    return replace_second_fold(REFERENCE_RUN, **{split: scores._replace(clips=clips)})


@pytest.mark.parametrize(
    ("mismatched_run", "message"),
    [
        (make_run(classes=("bus", "park", "zoo")), "only one has 'tram'"),
        (make_run(fold_count=3), r"folds \[1, 2\] and the second \[1, 2, 3\]"),
        (make_run(clip_count=26), "fold 1's test clips.*fold1-24.wav' is only in the second"),
        (make_run_with_modified_clip(digest="new"), "fold 2's.*fold2-0.wav' has different audio"),
        (make_run_with_modified_clip(label="tram"), "fold2-0.wav' is 'bus' and 'tram'"),
        (make_run_with_modified_clip(group="new"), "differ in groups"),
        (make_run_with_modified_clip("tuning", digest="new"), "fold 2's validation clips"),
        (replace_second_fold(REFERENCE_RUN, training_digest="new"), "fold 2's training clips"),
        (
            replace_second_fold(
                REFERENCE_RUN, test=TEST_SCORES._replace(clips=TEST_SCORES.clips[::-1])
            ),
            "different order",
        ),
    ],
)
def test_require_same_splits_names_the_mismatch(mismatched_run, message):
    with pytest.raises(UserError, match=f"run1 and run2 .*{message}"):
        require_same_splits({"run1": REFERENCE_RUN, "run2": mismatched_run})


def test_require_same_splits_accepts_renamed_files_and_optimistic_protocol():
    runs = {
        "reference": REFERENCE_RUN,
        "renamed": make_run_with_modified_clip(name="renamed.wav"),
        "optimistic": replace_second_fold(
            make_run(metadata={"optimistic": True}), tuning=TEST_SCORES
        ),
    }
    require_same_splits(runs)
    assert [pair["accuracy"] for pair in compare_runs(runs)["differences"]] == [0, 0, 0]


def test_require_same_splits_ignores_audio_paths():
    run = make_run(fold_count=1)
    (fold,) = run.folds
    clips = tuple(clip._replace(path=f"/moved/{clip.name}") for clip in fold.test.clips)
    moved_run = run._replace(folds=(fold._replace(test=fold.test._replace(clips=clips)),))
    require_same_splits({"original": run, "moved": moved_run})


def test_compare_runs_reports_leakage_warnings_as_notices():
    leakage_warning = "Group 'a' is in the training set and the test set."
    warnings = [leakage_warning, "A file is truncated."]
    run = make_run(metadata={"warnings": warnings, "leakage_warnings": [leakage_warning]})
    assert compare_runs({"run1": run, "run2": run})["notices"] == [leakage_warning]


def test_compare_runs_rejects_unlabelled_run():
    runs = {
        "unlabelled": make_run(fold_count=0, evaluation="unlabelled"),
        "labelled": REFERENCE_RUN,
    }
    with pytest.raises(UserError, match="unlabelled has no labelled test clips"):
        compare_runs(runs)


def test_group_runs_by_system_merges_seeds_and_disambiguates_names():
    def make_variant(seed, epoch_count):
        config = {"train": {"epochs": epoch_count}, "chosen": {"size": seed}}
        return make_run(seed=seed, config=config)

    variants = {"a": (0, 5), "b": (1, 5), "c": (0, 9), "duplicate": (0, 9)}
    runs = {key: make_variant(*arguments) for key, arguments in variants.items()}
    assert group_runs_by_system(runs) == {
        "sys3 (epochs=5)": ["a", "b"],
        "sys3 (epochs=9) [c]": ["c"],
        "sys3 (epochs=9) [duplicate]": ["duplicate"],
    }


def test_compare_runs_matches_per_run_results():
    runs = {
        f"old{seed}": make_run(name="old", seed=seed, margin=1, clip_count=90) for seed in (0, 1)
    }
    runs["new"] = make_run(name="new", margin=4, clip_count=90)
    comparison = compare_runs(runs)
    *old_results, new_results = map(compute_results, runs.values())
    (pair,) = comparison["differences"]
    assert (pair["system"], pair["reference"], pair["verdict"]) == ("new", "old", "better")
    for key in ("accuracy", "log_loss"):
        old_mean = np.mean([results[key] for results in old_results])
        assert pair[key] == pytest.approx(new_results[key] - old_mean)
    expected_deviation = np.std([results["accuracy"] for results in old_results], ddof=1)
    assert comparison["systems"][0]["seed_deviation"] == pytest.approx(expected_deviation)
    assert comparison["systems"][1]["accuracy_interval"] == new_results["accuracy_interval"]


def test_write_comparison_plots_layer_figures_and_propagates_notices(tmp_path):
    def make_layerwise_run(name, classifier, pooling, **options):
        config = {
            "system": "layerwise",
            "layerwise": {"classifier": classifier, "pooling": pooling},
        }
        return make_run(
            name=name, members=LAYERS[:4], config=config, evaluation="labelled", **options
        )

    runs = {
        "a": make_layerwise_run("=1+1", "svm", "sum"),
        "b": make_layerwise_run("<b>x</b>", "svm", "max"),
        "c": make_layerwise_run("src", "src", "sum", metadata={"notices": ["Random weights."]}),
    }
    summary = write_comparison(tmp_path, runs, published={"a": "93.0"})
    figures = {
        path.stem.removeprefix("comparison_"): path.read_text("utf-8")
        for path in tmp_path.glob("*.svg")
    }
    assert set(figures) == {
        *("accuracy", "evaluation", "poolings_1", "f_measure", "classifiers_1"),
        *("cumulative", "fusion", "evaluation_fusion"),
    }
    assert "max pooling" in figures["poolings_1"] and "SRC" not in figures["poolings_1"]
    assert "SRC" in figures["classifiers_1"] and "max pooling" not in figures["classifiers_1"]
    page = (tmp_path / "comparison.html").read_text("utf-8")
    assert page.count("<img") == len(figures) and "<b>x" not in page and "oracle selection" in page
    assert all("src: Random weights." in output for output in (summary, page, *figures.values()))
    assert "93.0" in summary
    with (tmp_path / "comparison.tsv").open(newline="") as stream:
        rows = list(csv.DictReader(stream, dialect="excel-tab"))
    comparison = json.loads((tmp_path / "comparison.json").read_text())
    assert [row["system"] for row in rows] == ["'=1+1", "<b>x</b>", "src"]
    assert float(rows[2]["difference"]) == comparison["differences"][1]["accuracy"]
    assert rows[2]["notices"] == "Random weights."


def test_write_comparison_replaces_previous_outputs_atomically(tmp_path, monkeypatch):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(*arguments, **options):
        raise OSError("No space left on device")

    for suffix in (".json", ".html", "_evaluation.svg", "_poolings_2.svg", "_user.svg"):
        (tmp_path / f"comparison{suffix}").write_text("previous")
    original_files, runs = read_files(), {"a": make_run(name="a"), "b": make_run(name="b", seed=1)}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("asc_jax.report.formatting.write_page", raise_disk_full)
        write_comparison(tmp_path, runs)
    assert read_files() == original_files
    write_comparison(tmp_path, runs)
    suffixes = (".json", ".html", ".tsv", ".tex", "_accuracy.svg", "_accuracy.pdf", "_user.svg")
    expected_names = {".asc-jax.comparison.files", *(f"comparison{suffix}" for suffix in suffixes)}
    assert set(read_files()) == expected_names
    unchanged_names = [name for name, content in read_files().items() if content == b"previous"]
    assert unchanged_names == ["comparison_user.svg"]


def test_write_comparison_shows_complexity_where_available(tmp_path):
    complexity = {"parameters": 61_148, "parameter_bytes": 122_296, "macs_per_second": 30_000_001}
    runs = {
        "old": REFERENCE_RUN,
        "new": make_run(name="small", metadata={"complexity": complexity}),
    }
    summary = write_comparison(tmp_path, runs)
    for output in (summary, (tmp_path / "comparison.html").read_text()):
        assert "61,148" in output and "30,000,001" in output
    rows = csv.DictReader((tmp_path / "comparison.tsv").read_text().splitlines(), delimiter="\t")
    assert [row["parameter_bytes"] for row in rows] == ["", "122296"]
