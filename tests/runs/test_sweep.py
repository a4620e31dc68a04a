"""Sweeps: planning, shared stages, resuming, job arrays and failures."""

import csv
import json
import math
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax import UserError, experiment, settings
from asc_jax.cli.flags import parse_flags
from asc_jax.experiment import train
from asc_jax.experiment.sweep import plan_sweep
from asc_jax.storage.store import Store
from asc_jax.systems.dual_input import encoder
from tests.report.simulated import skip_comparison_figures
from tests.runs import harness
from tests.runs.harness import make_config, make_flags, read_predictions, read_results, run_command


@pytest.fixture(autouse=True)
def disabled_figures():
    with skip_comparison_figures():
        yield


@pytest.fixture
def sweep_arguments(clip_table, tmp_path):
    flags = make_flags("baseline", clip_table, data__folds=1)
    return ["sweep", *flags, "--workdir", tmp_path / "sweep"]


def list_run_names(grid, seed_count=1, config_name="sys4", **overrides):
    runs = plan_sweep(settings.load_config(config_name), grid, seed_count, overrides)
    return [run.directory_name for run in runs]


def read_modification_times(workdir):
    return {path.parent.name: path.stat().st_mtime_ns for path in workdir.glob("*/results.json")}


def test_grid_flag_splits_at_commas_outside_brackets():
    arguments = ["--grid=config.svm.degrees=(2,3), [4],5", "--grid", "teacher=,runs/a=b"]
    assert parse_flags(["sweep", "--config=x", "--workdir=y", *arguments]).grid == [
        ("svm.degrees", ["(2,3)", "[4]", "5"]),
        ("teacher", ["", "runs/a=b"]),
    ]


def test_plan_iterates_seeds_innermost_and_deduplicates_values():
    assert list_run_names({"balancing.alpha": ["1e3", 1000, 0.5]}, 2, seed="7") == [
        *("balancing.alpha=1000,seed=7", "balancing.alpha=1000,seed=8"),
        *("balancing.alpha=0.5,seed=7", "balancing.alpha=0.5,seed=8"),
    ]
    assert list_run_names({"seed": [9, 3], "ivector.rank": [None]}) == [
        "ivector.rank=None,seed=9",
        "ivector.rank=None,seed=3",
    ]


def test_plan_omits_a_key_from_the_points_that_do_not_use_it():
    grid = {"network.layers": [2, 3], "network.kind": ["mlp", "resnet"]}
    assert list_run_names(grid, **{"network.blocks": "2"}) == [
        "network.kind=mlp,network.layers=2,seed=0",
        "network.kind=resnet,seed=0",
        "network.kind=mlp,network.layers=3,seed=0",
    ]
    assert list_run_names({"train.penalty": ["balancing", "custom"], "penalty.scale": [1, 2]}) == [
        "train.penalty=balancing,seed=0",
        "penalty.scale=1,train.penalty=custom,seed=0",
        "penalty.scale=2,train.penalty=custom,seed=0",
    ]


@given(st.lists(st.text("aA./\\ :*é\n", max_size=150), min_size=1, max_size=4, unique=True))
def test_distinct_values_map_to_distinct_portable_directory_names(names):
    config = settings.load_config("baseline")
    runs = plan_sweep(config, {"name": names}, 1, {})
    assert [run.config.name for run in runs] == names and config.name == "baseline"
    for run in runs:
        assert len(run.directory_name) < 128 and not set(run.directory_name) & set("/\\ :*é\n")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--grid=balancing.alpha", "is not KEY=V1,V2"),
        ("--grid=balancing.alpha=0,x", "takes a finite number, not 'x'"),
        ("--grid=balancing.alpha=0,-1", "config.balancing.alpha is -1.0"),
        ("--grid=train.learning_rate=1,2", "Did you mean config.train.rate?"),
        ("--grid=network.layers=1,2", "config.network.layers has no effect"),
        ("--grid=seed=1 --grid=seed=2", "sets seed twice"),
        ("--grid=seed=1,2 --seeds=2", "--grid lists the seeds"),
        ("--grid=train.epochs=1,2 --config.train.epochs=3", "both --grid and --config.train"),
        ("--grid=data.split_seed=1,2", "must have the same clips and folds"),
        ("--seeds=0", "--seeds is 0"),
        ("--seeds=1000000000", "the limits are 200 and 1,000"),
        ("--seeds=2 --job=0", "--job is 0; it must be from 1 to 2"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(
    arguments, message, clip_table, tmp_path, capsys
):
    flags = "--config=sys4", f"--config.data.source={clip_table}", "--workdir", tmp_path
    assert run_command("sweep", *flags, *arguments.split()) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("values", ["0,1", 3, []])
def test_python_grid_requires_a_list_of_values(values, tmp_path):
    with pytest.raises(UserError, match=r"grid\['balancing.alpha'\] is .*pass a list"):
        experiment.run_sweep(settings.load_config("sys4"), {"balancing.alpha": values}, tmp_path)


def test_alpha_ablation_computes_each_stage_once_per_seed(clip_table, tmp_path, monkeypatch):
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    config = make_config("sys2", clip_table, data__folds=1)
    with (
        harness.skip_reporting(),
        mock.patch.object(Store, "put", autospec=True, side_effect=Store.put) as put_entry,
        mock.patch.object(
            encoder, "encode_channel", wraps=encoder.encode_channel
        ) as encode_channel_spy,
    ):
        # The name has no effect, so a cold and a warm cache must give identical predictions.
        experiment.run_sweep(config, {"name": ["cold", "warm"]}, tmp_path / "names")
        experiment.run_sweep(config, {"balancing.alpha": [10]}, tmp_path / "alpha", seed_count=2)
    counts = Counter(call.args[1] for call in put_entry.call_args_list)
    # Per seed and channel, one encoder encodes the training, validation, development and test sets.
    assert (counts["features"], counts["ubm"], counts["extractor"]) == (36, 2 * 3, 2 * 3)
    assert encode_channel_spy.call_count == counts["ivectors"] == 2 * 3 * 4
    np.testing.assert_equal(
        *(read_predictions(tmp_path / f"names/name={name},seed=0") for name in ("cold", "warm"))
    )


def test_job_array_writes_the_table_last_and_an_extended_sweep_reuses_runs(
    sweep_arguments, tmp_path, capsys
):
    workdir, arguments = tmp_path / "sweep", [*sweep_arguments, "--grid=gmm.variance_floor=1,0.01"]
    assert run_command(*arguments, "--job=2") == 0
    assert not list(workdir.glob("comparison.*"))
    capsys.readouterr()
    assert run_command(*arguments, "--dry_run") == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["1", "gmm.variance_floor=1,seed=0", "pending"],
        ["2", "gmm.variance_floor=0.01,seed=0", "finished"],
    ]
    assert run_command(*arguments, "--job=1") == 0
    assert all((workdir / f"comparison.{suffix}").exists() for suffix in ("html", "tsv", "tex"))
    initial_times = read_modification_times(workdir)

    assert run_command(*arguments, "--seeds=2") == 0
    assert initial_times.items() < read_modification_times(workdir).items()
    rows = [*csv.DictReader((workdir / "comparison.tsv").read_text().splitlines(), delimiter="\t")]
    for row, floor in zip(rows, ("1", "0.01"), strict=True):
        seed_results = [
            read_results(path) for path in workdir.glob(f"gmm.variance_floor={floor},*")
        ]
        first_loss, second_loss = (results["log_loss"] for results in seed_results)
        assert float(row["config.gmm.variance_floor"]) == float(floor)
        assert float(row["log_loss_std"]) == pytest.approx(
            abs(first_loss - second_loss) / math.sqrt(2)
        )
        assert float(row["validation_accuracy"]) == pytest.approx(
            np.mean([results["tuning_accuracy"] for results in seed_results])
        )
    assert sorted(row["best_on_validation"] for row in rows) == ["False", "True"]


def test_finished_run_with_changed_inputs_requires_overwrite(clip_table, tmp_path, capsys):
    table = shutil.copytree(clip_table.parent, tmp_path / "data") / clip_table.name
    workdir = tmp_path / "sweep"
    arguments = ["sweep", *make_flags("baseline", table, data__folds=1), "--workdir", workdir]
    assert run_command(*arguments) == 0
    initial_times = read_modification_times(workdir)
    assert run_command(*arguments, "--overwrite") == 0
    assert run_command(*arguments, "--config.gmm.iterations=2", "--seeds=2") == 1
    assert "config.gmm.iterations (was 3, now 2)" in capsys.readouterr().err
    with mock.patch("asc_jax.systems.extraction.compute_code_digest", return_value="edited"):
        assert run_command(*arguments) == 1
    assert "differs in the source code" in capsys.readouterr().err
    harness.replace_in_file(table, "audio/1-0.wav,=1+1", "audio/1-0.wav,cafe/restaurant")
    assert run_command(*arguments) == 1
    assert "the labels" in capsys.readouterr().err
    assert read_modification_times(workdir) == initial_times
    assert run_command(*arguments, "--overwrite") == 0
    assert read_modification_times(workdir)["seed=0"] > initial_times["seed=0"]


def test_sweep_continues_after_a_failed_run_and_resumes_it(sweep_arguments, tmp_path, capsys):
    workdir, finish_run = tmp_path / "sweep", train._finish_run

    def fail_first_seed(config, *arguments):
        if config.seed == 0:
            raise UserError("training diverged")
        return finish_run(config, *arguments)

    with mock.patch.object(train, "_finish_run", fail_first_seed):
        assert run_command(*sweep_arguments, "--seeds=2") == 1
    summary = capsys.readouterr().err.partition("error: 1 of 2 runs failed")[2]
    assert "seed=0: " in summary and "training diverged" in summary
    assert list(read_modification_times(workdir)) == ["seed=1"]
    assert not list(workdir.glob("comparison.*"))
    with mock.patch.object(train, "_run_fold") as run_fold:
        assert run_command(*sweep_arguments, "--seeds=2") == 0
    run_fold.assert_not_called()
    (system,) = json.loads((workdir / "comparison.json").read_text())["systems"]
    assert (system["name"], system["seeds"]) == ("baseline", [0, 1])
