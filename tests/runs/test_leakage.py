import shutil

import numpy as np
import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.leakage import collect_signatures, find_leakage, merge_signatures
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError
from asc_jax.storage import models
from tests.data.layouts import write_rows
from tests.data.noise import generate_noise, write_audio
from tests.runs.harness import read_predictions, read_results, run_command, train_system

SHARED_GROUPS_WARNING = "The evaluation set shares groups with the training data"


def make_segment(site, segment_index):
    return generate_noise(10 * site + segment_index, 0.5, response_seed=site)


def write_segments(root, sites, segment_indices, name_template="rec{site:02}_{index:03}.wav"):
    """Writes segments of each site. Labels are arbitrary, so unseen sites are unpredictable."""
    for site in sites:
        for segment_index in segment_indices:
            write_audio(
                root / "abc"[site % 3] / name_template.format(site=site, index=segment_index),
                make_segment(site, segment_index),
            )
    return root


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    return write_segments(tmp_path_factory.mktemp("training"), range(9), range(2))


@pytest.fixture(scope="module")
def evaluation_directory(tmp_path_factory):
    return write_segments(tmp_path_factory.mktemp("new"), range(6, 12), [7])


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory, training_directory, evaluation_directory):
    workdir = tmp_path_factory.mktemp("run") / "run"
    train_system(
        "baseline",
        training_directory,
        workdir,
        report=True,
        data__fold_count=3,
        data__evaluation=evaluation_directory,
    )
    return workdir


@pytest.fixture(scope="module")
def fused_run(baseline_run):
    copied_run = shutil.copytree(baseline_run, baseline_run.with_name("other"))
    workdir = baseline_run.with_name("fused")
    assert run_command("fuse", baseline_run, copied_run, f"--workdir={workdir}", report=True) == 0
    return workdir


def run_evaluate(model, source, workdir, *flags, report=False):
    return run_command(
        "evaluate", f"--model={model}", source, f"--workdir={workdir}", *flags, report=report
    )


@pytest.mark.parametrize("run_fixture", ["baseline_run", "fused_run"])
def test_evaluate_rejects_duplicates_of_training_audio(request, run_fixture, tmp_path, capsys):
    model = request.getfixturevalue(run_fixture)
    write_audio(tmp_path / "data/a/x.flac", 0.5 * make_segment(0, 0), 22050, channel_count=2)
    write_audio(tmp_path / "data/b/y.mp3", make_segment(4, 1), 44100)
    write_audio(tmp_path / "data/c/z.wav", make_segment(5, 8))
    assert run_evaluate(model, tmp_path / "data", tmp_path / "out") != 0
    message = "2 of the clips to evaluate are also training audio: 'a/x.flac', 'b/y.mp3'."
    assert message in capsys.readouterr().err
    disable_flag = "--config.data.find_copies=False"
    assert run_evaluate(model, tmp_path / "data", tmp_path / "out", disable_flag) == 0


def test_train_and_evaluate_reject_clips_that_overlap_training_audio(tmp_path, capsys):
    for index in range(6):
        write_audio(tmp_path / "train" / "ab"[index % 2] / f"{index}.wav", generate_noise(index, 4))
    overlapping_waveform = np.concatenate([generate_noise(3, 4)[-32_345:], generate_noise(50)])
    write_audio(tmp_path / "new/b/x.mp3", 0.5 * overlapping_waveform, 44100)
    write_audio(tmp_path / "new/a/y.wav", generate_noise(51, 3, response_seed=0))
    message = "1 of the clips to evaluate are also training audio: 'b/x.mp3'"
    with pytest.raises(UserError, match=message):
        train_system(
            "baseline", tmp_path / "train", tmp_path / "run", data__evaluation=tmp_path / "new"
        )
    train_system("baseline", tmp_path / "train", tmp_path / "run", data__fold_count=3)
    assert run_evaluate(tmp_path / "run", tmp_path / "new", tmp_path / "out") != 0
    assert message in capsys.readouterr().err


def test_model_without_landmarks_detects_duplicates(baseline_run, tmp_path):
    """Format 2 stores one fingerprint per clip."""
    saved_model = models.read_model(baseline_run)
    folds = {
        number: fold._replace(landmarks=fold.landmarks[:0])
        for number, fold in saved_model.folds.items()
    }
    models.write_model(tmp_path / "model", saved_model._replace(folds=folds))
    write_audio(tmp_path / "data/a/x.mp3", 0.5 * make_segment(0, 0), 44100)
    write_audio(tmp_path / "data/c/z.wav", make_segment(5, 8))
    corpus = load_corpus(str(tmp_path / "data"), DataOptions(), scoring_only=True)
    training_audio = merge_signatures(models.read_model(tmp_path / "model").folds.values())
    assert find_leakage(training_audio, corpus, DataOptions()).has_seen_audio.tolist() == [
        True,
        False,
    ]


def test_train_rejects_duplicates_in_the_evaluation_set(training_directory, tmp_path):
    duplicate_directory = write_segments(tmp_path / "data", range(3), [0], "{site}.ogg")
    with pytest.raises(UserError, match="3 of the clips to evaluate are also training audio"):
        train_system(
            "baseline", training_directory, tmp_path / "run", data__evaluation=duplicate_directory
        )


@pytest.mark.parametrize("run_fixture", ["baseline_run", "fused_run"])
def test_unseen_groups_are_scored_separately(
    request, run_fixture, evaluation_directory, tmp_path, capsys
):
    model = request.getfixturevalue(run_fixture)
    assert run_evaluate(model, evaluation_directory, tmp_path / "out", report=True) == 0
    output = capsys.readouterr()
    assert SHARED_GROUPS_WARNING in output.err and "On unseen groups: accuracy" in output.out
    names, labels, _ = read_predictions(tmp_path / "out")
    is_correct = [
        name[0] == label for name, label in zip(names, labels, strict=True) if int(name[5:7]) > 8
    ]
    for workdir in (tmp_path / "out", model):
        results = read_results(workdir)
        scores = results["evaluation"] or results
        assert any(SHARED_GROUPS_WARNING in warning for warning in results["warnings"])
        assert scores["heard_clips"] == scores["unheard_groups"]["clips"] == 3
        assert scores["unheard_groups"]["accuracy"] == pytest.approx(np.mean(is_correct))
        assert "without 3 clips of training groups" in (workdir / "report.html").read_text()


def test_model_with_only_file_digests_rejects_identical_files(
    baseline_run, training_directory, evaluation_directory, tmp_path
):
    saved_model = models.read_model(baseline_run)
    folds = {
        number: fold._replace(
            fingerprints=None, recordings=fold.recordings[:0], landmarks=fold.landmarks[:0]
        )
        for number, fold in saved_model.folds.items()
    }
    models.write_model(tmp_path / "model", saved_model._replace(folds=folds))
    assert run_evaluate(tmp_path / "model", training_directory, tmp_path / "out") != 0
    assert run_evaluate(tmp_path / "model", evaluation_directory, tmp_path / "out") == 0
    assert read_results(tmp_path / "out")["unheard_groups"] is None


def test_fold_model_overlaps_only_its_development_set(baseline_run, training_directory):
    corpus = load_corpus(str(training_directory), DataOptions(fold_count=3))
    overlap_masks = find_leakage(
        merge_signatures([models.read_model(baseline_run).folds[2]]), corpus, DataOptions()
    )
    for mask in overlap_masks:
        assert np.array_equal(np.flatnonzero(mask), corpus.folds[1].train)


@pytest.mark.parametrize("group_source", ["group", "site", "directories", "names"])
def test_training_group_is_matched_from_column_directory_or_filename(
    training_directory, tmp_path, group_source
):
    clips = load_corpus(str(training_directory), DataOptions()).clips
    rows = [[clip.path, clip.label, f"North {clip.group[-1]}"] for clip in clips]
    clip_table = write_rows(tmp_path / "t.csv", [["file", "label", "site"], *rows], ",")
    training_audio = collect_signatures(load_corpus(str(clip_table), DataOptions()).clips)
    name_template = {"directories": "north {site}/x.wav", "names": "north{site}_5.wav"}.get(
        group_source, "{site}.wav"
    )
    source = write_segments(tmp_path / "new", [8, 9], [5], name_template)
    if group_source in ("group", "site"):
        rows = [["c/8.wav", "c", "north  8"], ["a/9.wav", "a", "north 9"]]
        source = write_rows(source / "t.csv", [["file", "label", group_source], *rows], ",")
    evaluation_corpus = load_corpus(str(source), DataOptions(), scoring_only=True)
    has_training_group = find_leakage(
        training_audio, evaluation_corpus, DataOptions()
    ).has_seen_group
    assert has_training_group.tolist() == [clip.label == "c" for clip in evaluation_corpus.clips]


def test_evaluate_reuses_the_group_column_of_training(
    training_directory, evaluation_directory, tmp_path
):
    def write_farm_table(directory, name):
        paths = sorted(directory.rglob("*.wav"))
        rows = [[path, path.parent.name, f"farm {path.name[3:5]}"] for path in paths]
        return write_rows(tmp_path / name, [["file", "label", "farm"], *rows], ",")

    run = tmp_path / "run"
    train_system(
        "baseline",
        write_farm_table(training_directory, "a.csv"),
        run,
        data__group_column="farm",
        data__folds=1,
    )
    exit_status = run_evaluate(
        run, write_farm_table(evaluation_directory, "b.csv"), tmp_path / "table"
    )
    assert exit_status == 0
    assert read_results(tmp_path / "table")["heard_clips"] > 0
    assert run_evaluate(run, evaluation_directory, tmp_path / "directories") == 0
