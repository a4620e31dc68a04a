"""The rule for replacing outputs, and the commit of a directory."""

import errno
import os

import numpy as np
import pytest

from asc_jax import UserError
from asc_jax.cli import timelines
from asc_jax.report.figures import plot_timeline
from asc_jax.storage import commit


def write_files(directory, text, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def commit_files(directory, directory_type, text, *names):
    with commit.commit_directory(directory, directory_type) as staging_directory:
        write_files(staging_directory, text, directory_type.index_file, *names)


def read_files(directory):
    """Returns the text of every file except the manifests, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".files")
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_commit_replaces_only_its_directory_types_outputs(tmp_path, monkeypatch, has_hard_links):
    def raise_eperm(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_eperm)
    commit_files(tmp_path, commit.RUN_OUTPUTS, "old", "model/a", "figures/b")
    commit_files(tmp_path, commit.CHOICE_OUTPUTS, "choice")
    write_files(tmp_path, "user", "model/notes")
    commit_files(tmp_path, commit.RUN_OUTPUTS, "new", "model/c")
    expected = {"results.json": "new", "model/c": "new", "model/notes": "user"}
    assert read_files(tmp_path) == expected | {"choice.json": "choice"}
    assert not (tmp_path / "figures").exists()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_commit_backs_up_an_unlisted_file_with_an_output_name(tmp_path, has_manifest):
    if has_manifest:
        commit_files(tmp_path, commit.COMPARISON_OUTPUTS, "old")
    write_files(tmp_path, "user", "comparison.tsv")
    write_files(tmp_path, "backup", "comparison.tsv.1.bak")
    for text in ("new", "newer"):
        commit_files(tmp_path, commit.COMPARISON_OUTPUTS, text, "comparison.tsv")
    assert read_files(tmp_path) == {
        "comparison.json": "newer",
        "comparison.tsv": "newer",
        "comparison.tsv.1.bak": "backup",
        "comparison.tsv.2.bak": "user",
    }


def test_commit_replaces_a_run_that_was_copied_without_its_manifest(tmp_path):
    old_names = "model/fold-2.npz", "robustness.json", "figures/robustness.svg", "figures/taps.svg"
    write_files(tmp_path, "old", "results.json", *old_names)
    write_files(tmp_path, "user", "review.tsv", "figures/custom.svg")
    commit_files(tmp_path, commit.RUN_OUTPUTS, "new", "review.tsv", "figures/taps.svg")
    expected = dict.fromkeys(["results.json", "review.tsv", "figures/taps.svg"], "new")
    expected |= dict.fromkeys(["review.tsv.1.bak", "figures/custom.svg"], "user")
    assert read_files(tmp_path) == expected


def test_commit_preserves_robustness_files_outside_a_run(tmp_path):
    write_files(tmp_path, "user", "robustness.json")
    commit_files(tmp_path, commit.RUN_OUTPUTS, "new")
    assert read_files(tmp_path) == {"robustness.json": "user", "results.json": "new"}


@pytest.mark.parametrize(
    "directory_type, names",
    [
        (
            commit.COMPARISON_OUTPUTS,
            ["comparison.html", "comparison.tsv", "comparison_accuracy.svg"],
        ),
        (commit.CHOICE_OUTPUTS, ["choice.html", "choice.tsv"]),
        (commit.ROBUSTNESS_OUTPUTS, ["robustness.tsv", "results.json", "figures/robustness.svg"]),
    ],
)
def test_commit_replaces_released_outputs_without_a_manifest(tmp_path, directory_type, names):
    write_files(tmp_path, "old", directory_type.index_file, *names)
    commit_files(tmp_path, directory_type, "new", *names)
    assert read_files(tmp_path) == dict.fromkeys([directory_type.index_file, *names], "new")


def test_incremental_commit_is_part_of_the_run(tmp_path):
    commit_files(tmp_path, commit.RUN_OUTPUTS, "run", "report.html")
    write_files(tmp_path, "checkpoint", "unfinished/fold-1")
    commit_files(tmp_path, commit.ROBUSTNESS_OUTPUTS, "update", "report.html")
    assert read_files(tmp_path) == {
        "results.json": "run",
        "unfinished/fold-1": "checkpoint",
        "robustness.json": "update",
        "report.html": "update",
    }
    commit_files(tmp_path, commit.RUN_OUTPUTS, "new")
    assert read_files(tmp_path) == {"results.json": "new"}


def test_finish_commit_installs_a_commit_without_a_manifest(tmp_path):
    """Version 0.3.0 wrote the manifest only while installing."""
    write_files(tmp_path, "old", "results.json", "model/fold-2.npz")
    write_files(tmp_path / "unfinished/whole", "interrupted", "results.json", "review.tsv")
    commit.finish_commit(tmp_path, commit.RUN_OUTPUTS)
    assert read_files(tmp_path) == dict.fromkeys(["results.json", "review.tsv"], "interrupted")
    commit_files(tmp_path, commit.RUN_OUTPUTS, "new")
    assert read_files(tmp_path) == {"results.json": "new"}


def test_timeline_plot_is_recognised_by_its_id_or_its_released_labels(tmp_path):
    paths = timelines.OutputPaths(None, None, tmp_path / "plot.svg")
    plot_timeline(paths.plot, "a.wav", ["a", "b"], [0, 1], [1, 2], np.eye(2))
    paths.plot.write_text(paths.plot.read_text().replace("top class", "another label"))
    timelines.require_replaceable_paths(paths)
    paths.plot.write_text("Matplotlib >top class< >probability, %<")
    timelines.require_replaceable_paths(paths)
    paths.plot.write_text("Matplotlib >another plot<")
    with pytest.raises(UserError, match="not an earlier timeline plot"):
        timelines.require_replaceable_paths(paths)
