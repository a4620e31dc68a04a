"""The workflow of `docs/dcase.md`, on a synthetic TAU 2022 layout with a training subset."""

import itertools

import numpy as np
import pytest

from asc_jax.analysis.results import compute_results
from asc_jax.analysis.subsets import compute_device_masks
from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError
from asc_jax.storage.runs import read_run
from tests.data import layouts
from tests.runs.harness import parse_table, read_results, run_command, train_system

SEEN_DEVICES, UNSEEN_DEVICES = ("a", "b", "s1"), ("s4",)
HEADER = ["filename", "scene_label", "identifier", "source_label"]


@pytest.fixture(scope="module")
def tau_directory(tmp_path_factory):
    """Sites 1 to 3 are for training and 4 for testing. The subset has 1 and 2, without device b."""
    root, rows = tmp_path_factory.mktemp("tau"), {}
    for class_index, site, device in itertools.product(
        range(3), range(1, 5), SEEN_DEVICES + UNSEEN_DEVICES
    ):
        label = layouts.TAU_CLASSES[class_index]
        name = f"audio/{label}-lyon-{class_index}{site}-7-0-{device}.wav"
        rows[class_index, site, device] = [name, label, f"lyon-{class_index}{site}", device]
        # On the unseen device, "bus" clips have the audio of "park". Site 3 has no audio files.
        if site != 3:
            layouts.write_clip(
                root, name, 1 if (class_index, device) == (0, "s4") else class_index, 44100
            )

    def write_list(name, predicate, column_count=2):
        selected_rows = [row for (_, site, device), row in rows.items() if predicate(site, device)]
        layouts.write_rows(root / name, [row[:column_count] for row in (HEADER, *selected_rows)])

    write_list("meta.csv", lambda site, device: True, 4)
    write_list(
        "evaluation_setup/fold1_train.csv", lambda site, device: site < 4 and device in SEEN_DEVICES
    )
    write_list("evaluation_setup/fold1_evaluate.csv", lambda site, device: site == 4)
    write_list("split5.csv", lambda site, device: site < 3 and device in ("a", "s1"))
    return root


@pytest.fixture(scope="module")
def unlabelled_table(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluation")
    for class_index in range(3):
        layouts.write_clip(root, f"audio/{class_index}.wav", class_index, 44100)
    return layouts.write_rows(
        root / "meta.csv", [HEADER[:1], *([f"audio/{index}.wav"] for index in "012")]
    )


@pytest.fixture(scope="module")
def subset_run(tau_directory, unlabelled_table, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    overrides = {
        "data__train_list": tau_directory / "split5.csv",
        "data__evaluation": unlabelled_table,
    }
    train_system("baseline", tau_directory, workdir, report=True, **overrides)
    return workdir


def load_split_names(source, train_list):
    corpus = load_corpus(str(source), DataOptions(train_list=str(train_list)))
    return [
        [{corpus.clips[index].name for index in indices} for indices in fold]
        for fold in corpus.folds
    ]


def read_filenames(path):
    return {row[0] for row in parse_table(path.read_text())[1]}


def test_train_list_restricts_training_and_preserves_the_official_test_set(tau_directory):
    test_names = read_filenames(tau_directory / "evaluation_setup/fold1_evaluate.csv")
    assert load_split_names(tau_directory, tau_directory / "split5.csv") == [
        [read_filenames(tau_directory / "split5.csv"), test_names]
    ]


def test_train_list_filters_every_fold_in_any_csv_dialect(clip_table, tmp_path):
    listed_names = [
        f"audio/{class_index}-{index}.wav" for class_index in range(3) for index in range(8)
    ]
    rows = [
        ("training subset",),
        ("Label", "File"),
        *(("x", name.replace("/", "\\")) for name in listed_names),
    ]
    path = layouts.write_rows(tmp_path / "list.csv", rows, ";", "\r\n")
    assert load_split_names(clip_table, path) == [
        [train & set(listed_names), test] for train, test in load_split_names(clip_table, "")
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["filename", "audio/bus-lyon-04-7-0-a.wav"], "line 2: .* in no fold's training set"),
        (["filename", "a.wav", "b.wav"], "line 2: 'a.wav' is not in the data.*'audio/bus.*2 of"),
        (["audio/bus-lyon-01-7-0-a.wav"], "needs a header with the column 'filename'"),
        (["filename"], "lists no clips"),
        (["filename", "audio/bus-lyon-01-7-0-a.wav"], "fewer than two classes"),
    ],
)
def test_invalid_train_list_is_rejected(tau_directory, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        load_split_names(
            tau_directory, layouts.write_rows(tmp_path / "list.csv", [[row] for row in rows])
        )


def test_train_list_requires_an_existing_file_and_predefined_folds(tau_directory, tmp_path):
    with pytest.raises(UserError, match="train_list is '25', which is not a file"):
        load_split_names(tau_directory, 25)
    with pytest.raises(UserError, match="requires predefined folds"):
        load_split_names(tau_directory / "split5.csv", tau_directory / "split5.csv")


def test_results_report_accuracy_by_device_kind(subset_run):
    results = read_results(subset_run)
    assert results["folding"] == "given; training on the 12 files in split5.csv"
    assert results["macro_accuracy"] == pytest.approx((3 / 4 + 1 + 1) / 3)
    scores_by_kind = {
        name: (scores["clips"], scores["accuracy"])
        for name, scores in results["device_kinds"].items()
    }
    assert scores_by_kind == {
        "seen": (6, 1),
        "unseen": (6, 5 / 6),  # Includes device b, which is not in the subset.
        "real": (6, 1),
        "simulated": (6, 5 / 6),
        "simulated_seen": (3, 1),
    }
    assert "device type" in (subset_run / "report.html").read_text()


def test_evaluation_device_kinds_depend_on_the_saved_folds(subset_run):
    saved_run = read_run(subset_run)
    saved_run = saved_run._replace(evaluation=saved_run.folds[0].test)
    assert compute_results(saved_run)["evaluation"]["device_kinds"]["unseen"]["clips"] == 6
    single_model_run = saved_run._replace(metadata=saved_run.metadata | {"saved_folds": [0]})
    assert set(compute_results(single_model_run)["evaluation"]["device_kinds"]) == {
        "real",
        "simulated",
    }


@pytest.mark.parametrize(
    ("model_path", "expected_kinds"), [(".", {"seen", "unseen"}), ("model", set())]
)
def test_evaluate_reads_seen_devices_only_from_a_run_directory(
    tau_directory, subset_run, tmp_path, model_path, expected_kinds
):
    rows = [
        (tau_directory / f"audio/bus-lyon-04-7-0-{device}.wav", "bus", device) for device in "ab"
    ]
    clip_table = layouts.write_rows(tmp_path / "new.tsv", [("filename", "label", "device"), *rows])
    exit_status = run_command(
        "evaluate", clip_table, "--model", subset_run / model_path, "--workdir", tmp_path / "e"
    )
    assert exit_status == 0
    assert set(read_results(tmp_path / "e")["device_kinds"]) == expected_kinds


def test_unseen_devices_are_per_fold_and_simulated_devices_are_tau_only():
    devices, folds = np.array(["a", "s1", "", "a", "s1"]), np.array([0, 0, 0, 1, 1])
    masks = compute_device_masks(devices, folds, [{"a"}, {"s1"}], is_tau=False)
    indices = {name: np.flatnonzero(mask).tolist() for name, mask in masks.items()}
    assert indices == {"seen": [0, 4], "unseen": [1, 3]}
    assert compute_device_masks(devices, folds, [{"a", "s1"}] * 2, is_tau=False) == {}
    assert set(compute_device_masks(devices, folds, [set()] * 2, is_tau=True)) == {
        "real",
        "simulated",
    }


def test_compare_prints_accuracy_on_unseen_devices(subset_run, tmp_path, capsys):
    assert run_command("compare", subset_run, "--workdir", tmp_path) == 0
    header, row, *_ = capsys.readouterr().out.splitlines()
    assert row[: header.index("unseen devices, %") + 17].endswith("83.3")


def test_submission_has_base_names_labels_and_probabilities(subset_run, unlabelled_table, tmp_path):
    exit_status = run_command(
        "evaluate", unlabelled_table, "--model", subset_run, "--workdir", tmp_path
    )
    assert exit_status == 0
    for workdir in (subset_run, tmp_path):
        header, rows = parse_table((workdir / "submission/output.csv").read_text())
        assert header == ["filename", "scene_label", "bus", "park", "tram"]
        assert [row[:2] for row in rows] == [["0.wav", "bus"], ["1.wav", "park"], ["2.wav", "tram"]]
        np.testing.assert_allclose(np.array(rows)[:, 2:].astype(float).sum(axis=1), 1, atol=1e-6)
