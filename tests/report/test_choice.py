"""Tests model selection on runs with a specified number of correct predictions."""

import json

import numpy as np
import pytest

from asc_jax.analysis.choice import choose
from asc_jax.errors import UserError
from asc_jax.report.comparison import write_choice
from asc_jax.storage import runs
from tests.report.simulated import make_candidate, make_run
from tests.runs import harness


def make_sweep(*, offset=0):
    """Returns three runs. `offset` changes every test score that the selection must not expose."""
    return {
        "a": make_candidate("=wide", (11, 5), (12, 20 + offset), evaluation_count=20 + offset),
        "b": make_candidate("<b>deep</b>", (8, 10), (20 + offset, 18), evaluation_count=6),
        "c": make_candidate(
            "best-on-test", (7, 7), (24 - offset,) * 2, evaluation_count=24 - offset
        ),
    }


def test_choose_scores_per_fold_selections_and_returns_overall_best_run():
    choice = choose(make_sweep())
    assert [fold["run"] for fold in choice["folds"]] == ["a", "b"]
    assert choice["scored"]["accuracy"] == pytest.approx((12 + 18) / 48)
    assert choice["run"] == "b" and choice["evaluation"]["accuracy"] == 6 / 24
    assert [candidate["runs"] for candidate in choice["ranking"]] == [["b"], ["a"], ["c"]]
    accuracies = [candidate["tuning_accuracy"] for candidate in choice["ranking"]]
    assert accuracies == pytest.approx([18 / 24, 16 / 24, 14 / 24])
    assert choice["ranking"][2]["tuning_difference"]["accuracy"] == pytest.approx(-4 / 24)


def test_choose_ignores_test_labels_and_probabilities():
    rng = np.random.default_rng(0)

    def randomise_test_set(fold):
        clips = tuple(clip._replace(label="bus") for clip in fold.test.clips)
        probabilities = rng.dirichlet(np.ones(3), len(clips))
        scores = fold.test._replace(
            clips=clips, probabilities=probabilities, predicted=probabilities.argmax(1)
        )
        return fold._replace(test=scores)

    randomised_sweep = {
        key: run._replace(folds=tuple(map(randomise_test_set, run.folds)))
        for key, run in make_sweep().items()
    }
    expected, actual = choose(make_sweep()), choose(randomised_sweep)
    assert (actual["run"], actual["ranking"]) == (expected["run"], expected["ranking"])
    assert [fold["run"] for fold in actual["folds"]] == ["a", "b"]
    assert actual["scored"] != expected["scored"]


def test_write_choice_is_independent_of_unselected_test_scores(tmp_path):
    def write_outputs(offset):
        summary = write_choice(tmp_path, make_sweep(offset=offset))
        return {"summary": summary} | {path.name: path.read_text() for path in tmp_path.iterdir()}

    outputs = write_outputs(0)
    assert outputs == write_outputs(3)
    file_names = {"choice.html", "choice.json", "choice.tsv", ".asc-jax.choice.files"}
    assert set(outputs) == {"summary", *file_names}
    assert "62.5%" in outputs["summary"] and "62.5%" in outputs["choice.html"]
    assert "<b>deep" not in outputs["choice.html"] and "\n'=wide\t" in outputs["choice.tsv"]


def test_choose_breaks_ties_by_secondary_criterion_then_order():
    sweep = {
        "overconfident": make_candidate("a", (9, 9), confidence=0.999),
        "calibrated": make_candidate("b", (9, 9)),
        "duplicate": make_candidate("c", (9, 9)),
    }
    assert choose(sweep)["run"] == "calibrated"
    sweep["overconfident"] = make_candidate("a", (10, 9), confidence=0.999)
    assert choose(sweep)["run"] == "overconfident"
    assert choose(sweep, by="log_loss")["run"] == "calibrated"


def test_choose_ranks_systems_by_mean_over_seeds():
    correct_counts = {("unstable", 0): 12, ("unstable", 1): 4, ("stable", 0): 9, ("stable", 1): 10}
    choice = choose(
        {
            f"{name}{seed}": make_candidate(name, (correct_count, correct_count), seed=seed)
            for (name, seed), correct_count in correct_counts.items()
        }
    )
    assert {choice["run"], *(fold["run"] for fold in choice["folds"])} == {"stable1"}
    assert choice["ranking"][0]["tuning_accuracy"] == pytest.approx(19 / 24)


def make_run_with_validation(get_scores):
    run = make_run()
    return run._replace(folds=tuple(fold._replace(tuning=get_scores(fold)) for fold in run.folds))


@pytest.mark.parametrize(
    ("invalid_run", "message"),
    [
        (make_run(metadata={"optimistic": True}), "run2 used its test set as its validation set"),
        (make_run_with_validation(lambda fold: None), "run2 has no validation set"),
        (make_run(fold_count=0, evaluation="unlabelled"), "run2 has no validation set"),
        (make_run_with_validation(lambda fold: fold.test), "fold 1's validation clips differ"),
    ],
)
def test_choose_rejects_leaked_missing_or_mismatched_validation_sets(invalid_run, message):
    with pytest.raises(UserError, match=message):
        choose({"run1": make_run(), "run2": invalid_run})


def test_compare_command_selects_run_and_validates_flags(tmp_path, capsys):
    for key, run in make_sweep().items():
        runs.write_run(tmp_path / key, run)
        (tmp_path / key / "results.json").write_text("{}")
    workdirs, output_flag = [tmp_path / key for key in "abc"], ("--workdir", tmp_path / "out")
    assert harness.run_command("compare", "--choose", *workdirs, *output_flag) == 0
    assert f"in {workdirs[1]}\n" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/choice.json").read_text())["run"] == str(workdirs[1])
    assert harness.run_command("compare", *workdirs, "--by=log_loss", *output_flag) != 0
    assert harness.run_command("compare", workdirs[0], "--choose", *output_flag) != 0
    stderr = capsys.readouterr().err
    assert "without --choose" in stderr and "two or more" in stderr
