"""Knowledge distillation: the student matches its teacher, with no test-set leakage."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from asc_jax import Classifier, UserError, load_model
from asc_jax.data.audio.reading import read_waveform
from asc_jax.data.corpus import Clip
from asc_jax.data.file_checks import check_files
from asc_jax.data.mixing import make_mixed_clips, split_clips
from asc_jax.experiment.train import _plan_run
from asc_jax.storage import store
from asc_jax.storage.models import read_model
from asc_jax.storage.runs import read_run
from asc_jax.systems import network as network_system
from asc_jax.systems.extraction import ClipFeatures
from tests.data import layouts
from tests.data.noise import generate_noise, write_audio
from tests.runs.harness import (
    CLASSES,
    inject_write_error,
    make_config,
    make_overrides,
    read_predictions,
    run_command,
    train_system,
)

FIRST_FOLD = {"data__folds": 1}


def train_teacher(source, workdir, **overrides):
    train_system("baseline", source, workdir, **overrides)
    return workdir


def train_student(source, workdir, teacher, **overrides):
    overrides = {"distil__mixtures": 6, **FIRST_FOLD} | overrides
    return train_system("mobile", source, workdir, teacher=teacher, **overrides)


def read_student_arrays(workdir):
    return read_model(workdir).folds[1].arrays


def write_modified_table(clip_table, path, transform_row):
    """Copies a table, applying `transform_row` to each `[filename, label, fold, group]` row."""
    header, *rows = (line.split(",") for line in clip_table.read_text().splitlines())
    rows = [transform_row([str(clip_table.parent / row[0]), *row[1:]]) for row in rows]
    return layouts.write_rows(path, [header, *filter(None, rows)], ",")


def rotate_label(row):
    return [row[0], CLASSES[CLASSES.index(row[1]) - 1], *row[2:]]


@pytest.fixture(scope="module")
def teacher_run(tmp_path_factory, clip_table):
    return train_teacher(clip_table, tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def student_run(tmp_path_factory, clip_table, teacher_run):
    train_student(clip_table, workdir := tmp_path_factory.mktemp("student"), teacher_run)
    return workdir


def test_student_reproduces_teacher_errors(clip_table, tmp_path):
    mislabelled_run = train_teacher(
        write_modified_table(clip_table, tmp_path / "t.csv", rotate_label), tmp_path / "mislabelled"
    )
    fused_run = tmp_path / "fused"
    copied_run = shutil.copytree(mislabelled_run, tmp_path / "other")
    assert run_command("fuse", mislabelled_run, copied_run, f"--workdir={fused_run}") == 0
    train_student(clip_table, tmp_path / "run", fused_run, distil__weight=1, train__epochs=6)
    (fold,) = read_run(tmp_path / "run").folds
    true_labels = [CLASSES.index(clip.label) for clip in fold.test.clips]
    assert np.mean(fold.test.predicted == (np.array(true_labels) - 1) % 3) > 0.9
    # The initial fit uses a teacher that was retrained on the student's labels.
    predicted_labels = np.array(CLASSES)[fold.tuning.predicted]
    assert np.mean(predicted_labels == [clip.label for clip in fold.tuning.clips]) > 0.9


def test_student_fits_teacher_targets_of_unlabelled_audio(clip_table, evaluation_table, tmp_path):
    mislabelled_run = train_teacher(
        write_modified_table(clip_table, tmp_path / "t.csv", rotate_label), tmp_path / "mislabelled"
    )
    overrides = {"distil__weight": 0, "distil__unlabelled_share": 0.9, "distil__mixtures": 0}
    audio_directory = evaluation_table.parent / "audio"
    results = train_student(
        clip_table,
        tmp_path / "run",
        mislabelled_run,
        distil__unlabelled=audio_directory,
        train__epochs=6,
        **overrides,
    )
    assert results["accuracy"] < 0.2
    exit_status = run_command(
        "evaluate", f"--model={tmp_path / 'run'}", evaluation_table, f"--workdir={tmp_path / 'e'}"
    )
    assert exit_status == 1


def test_teacher_extracts_unlabelled_audio_once_for_all_folds(
    clip_table, teacher_run, tmp_path, monkeypatch
):
    file_names = [f"unlabelled-{index}.wav" for index in range(3)]
    for seed, name in enumerate(file_names, 7100):
        write_audio(tmp_path / "pool" / name, generate_noise(seed, 0.25))
    extracted_names, extract_features = [], ClipFeatures._extract_features

    def record_extraction(self, clip, reader):
        if self._system.config.system == "baseline" and "unlabelled" in clip.name:
            extracted_names.append(Path(clip.name).name)
        return extract_features(self, clip, reader)

    monkeypatch.setattr(ClipFeatures, "_extract_features", record_extraction)
    overrides = {"distil__unlabelled": tmp_path / "pool", "data__folds": "1,2"}
    train_student(clip_table, tmp_path / "run", teacher_run, **overrides)
    assert sorted(extracted_names) == file_names


def test_student_weights_are_independent_of_the_test_set(clip_table, student_run, tmp_path):
    def replace_test_clip(row):
        if row[2] != "1":
            return row
        path = layouts.write_clip(tmp_path, f"other-{Path(row[0]).name}", 1, channel_count=2)
        return [path, *rotate_label(row)[1:]]

    source = write_modified_table(clip_table, tmp_path / "t.csv", replace_test_clip)
    train_student(source, tmp_path / "run", train_teacher(source, tmp_path / "teacher"))
    np.testing.assert_equal(read_student_arrays(tmp_path / "run"), read_student_arrays(student_run))


def test_initial_fit_uses_a_teacher_trained_without_the_validation_set(
    clip_table, student_run, tmp_path
):
    """A teacher without a refit is used unchanged, and yields the same validation scores."""
    train_student(
        clip_table,
        tmp_path / "run",
        train_teacher(clip_table, tmp_path / "teacher", protocol__refit=False),
    )
    refit_teacher_fold, no_refit_teacher_fold = (
        read_run(path).folds[0] for path in (student_run, tmp_path / "run")
    )
    np.testing.assert_array_equal(
        refit_teacher_fold.tuning.members, no_refit_teacher_fold.tuning.members
    )
    assert (refit_teacher_fold.test.members != no_refit_teacher_fold.test.members).any()


def test_teacher_without_refit_is_reused_only_for_the_same_validation_set(clip_table, tmp_path):
    def detect_validation_leakage(**overrides):
        plan = _plan_run(make_config("mobile", clip_table, teacher=tmp_path, **overrides))
        return [plan.teacher.has_seen_validation_clips(split) for split in plan.splits]

    train_teacher(clip_table, tmp_path, protocol__refit=False)
    assert detect_validation_leakage(protocol__single_model=True) == [False, False, True]
    assert detect_validation_leakage(data__split_seed=3) == [True, True]


def test_resumed_student_equals_uninterrupted_student(
    clip_table, teacher_run, student_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "CHECKPOINT_INTERVAL_S", 0)
    for path_fragment, occurrence in (
        ("/tuning/epochs/", 2),
        ("/tuned/", 1),
        ("/refit/epochs/", 2),
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            inject_write_error(patch, path_fragment, occurrence, KeyboardInterrupt())
            train_student(clip_table, tmp_path, teacher_run)
    train_student(clip_table, tmp_path, teacher_run)
    np.testing.assert_equal(read_predictions(tmp_path), read_predictions(student_run))


def test_resume_rejects_a_different_teacher(clip_table, teacher_run, tmp_path, monkeypatch):
    teacher_copy = shutil.copytree(teacher_run, tmp_path / "teacher")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(network_system, "_pack_arrays", lambda *_: 1 / 0)
        train_student(clip_table, tmp_path / "run", teacher_copy)
    shutil.rmtree(teacher_copy)
    with pytest.raises(UserError, match="the teacher"):
        train_student(clip_table, tmp_path / "run", train_teacher(clip_table, teacher_copy, seed=1))


@pytest.mark.parametrize(
    "overrides",
    [{"protocol__single_model": True}, {"protocol__tune_on": "test"}, {"data__folds": 2}],
)
def test_teacher_trained_on_the_test_set_is_rejected(clip_table, tmp_path, overrides):
    leaky_run = train_teacher(clip_table, tmp_path / "leaky", **overrides)
    with pytest.raises(
        UserError, match=r"teacher .*leaky was trained on 18 of the test clips of fold 1"
    ):
        train_student(clip_table, tmp_path / "run", leaky_run)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def site_table(tmp_path_factory):
    """A function that writes one noise clip per site, and returns the path of their table."""
    directory = tmp_path_factory.mktemp("sites")

    def write_table(name, sites, recording_index, suffix="wav", group_prefix="site"):
        rows = [("filename", "label", "group")]
        for site in sites:
            path = directory / f"{name}-{site}.{suffix}"
            write_audio(path, generate_noise(10 * site + recording_index, 0.5, response_seed=site))
            rows.append((path, "abc"[site % 3], f"{group_prefix}{site}"))
        return layouts.write_rows(directory / f"{name}.csv", rows, ",")

    return write_table


@pytest.mark.parametrize(
    "table_options, overlap_kind",
    [
        ({"recording_index": 0, "suffix": "flac", "group_prefix": "x"}, "duplicates of"),
        ({"recording_index": 1}, "the groups of"),
    ],
)
def test_teacher_trained_on_test_duplicates_or_groups_is_rejected(
    site_table, tmp_path, table_options, overlap_kind
):
    leaky_run = train_teacher(
        site_table("t", range(15), **table_options), tmp_path / "t", protocol__single_model=True
    )
    with pytest.raises(
        UserError, match=f"was trained on {overlap_kind} 3 of the test clips of fold 1"
    ):
        train_student(site_table("s", range(15), 0), tmp_path / "run", leaky_run)


def test_teacher_or_unlabelled_audio_overlapping_the_test_set_is_excluded(tmp_path):
    for directory, start in (("student", 0), ("teacher", 21_717)):
        for index in range(9):
            segment = generate_noise(index, 5)[start : start + 56_000]
            write_audio(tmp_path / directory / "abc"[index % 3] / f"{index}.wav", segment)
    options = {"data__fold_count": 3, **FIRST_FOLD}
    leaky_run = train_teacher(
        tmp_path / "teacher", tmp_path / "t", protocol__single_model=True, **options
    )
    with pytest.raises(
        UserError, match="was trained on duplicates of 3 of the test clips of fold 1"
    ):
        train_student(tmp_path / "student", tmp_path / "run", leaky_run, **options)
    options |= {"teacher": train_teacher(tmp_path / "student", tmp_path / "s", **options)}
    options |= {"distil__unlabelled": tmp_path / "teacher"}
    plan = _plan_run(make_config("mobile", tmp_path / "student", **options))
    (split,) = plan.splits
    usable_clips = plan.teacher.select_unlabelled_clips(split.test)
    assert {clip.name for clip in usable_clips} == {
        clip.name for clip in split.training + split.validation
    }


def test_student_records_the_training_clips_of_a_disjoint_teacher(site_table, tmp_path):
    teacher_table = site_table("teacher", range(15, 30), 0)
    student_table = site_table("s", range(15), 0)
    teacher_workdir = train_teacher(teacher_table, tmp_path / "t", protocol__single_model=True)
    with pytest.raises(UserError, match="of the evaluation clips"):
        train_student(
            student_table, tmp_path / "run", teacher_workdir, data__evaluation=teacher_table
        )
    results = train_student(
        student_table,
        tmp_path / "run",
        teacher_workdir,
        distil__unlabelled=site_table("u", range(15), 2),
    )
    assert any("Fold 1 excludes 3 of the 15 unlabelled" in line for line in results["warnings"])
    assert len(read_model(tmp_path / "run").folds[1].trained_on) == 12 + 15 + 12
    with pytest.raises(UserError, match="was trained on 3 of the test clips"):
        train_student(teacher_table, tmp_path / "next", tmp_path / "run")


def test_unlabelled_sites_are_read_from_directories_or_a_table(site_table, tmp_path):
    teacher_workdir = train_teacher(student_table := site_table("s", range(15), 0), tmp_path / "t")
    unlabelled_directory = tmp_path / "pool"

    def get_plan_warnings(source):
        config = make_config(
            "mobile",
            student_table,
            teacher=teacher_workdir,
            distil__unlabelled=source,
            **FIRST_FOLD,
        )
        return " ".join(_plan_run(config).warnings)

    rows = [("filename", "site", "label")]
    for site in range(15):
        write_audio(
            unlabelled_directory / (name := f"site{site}/001.wav"),
            generate_noise(10 * site + 3, 0.5, response_seed=site),
        )
        rows.append((name, f"site{site}", "a" * (site % 2)))
    write_audio(unlabelled_directory / "ungrouped.wav", generate_noise(999, 0.5))
    assert "excludes 3 of the 16" in get_plan_warnings(unlabelled_directory)
    assert "excludes 3 of the 15" in get_plan_warnings(
        layouts.write_rows(unlabelled_directory / "u.csv", rows, ",")
    )
    layouts.write_rows(unlabelled_directory / "u.csv", [row[:2] for row in rows], ",")
    with pytest.raises(UserError, match="Pass the table's path"):
        get_plan_warnings(unlabelled_directory)
    assert "excludes 3 of the 15" in get_plan_warnings(unlabelled_directory / "u.csv")


@pytest.mark.parametrize("group_prefix, find_cuts", [("", True), ("site", False)])
def test_any_unlabelled_directory_name_can_match_a_site(
    site_table, tmp_path, group_prefix, find_cuts
):
    student_table = site_table(f"in-{group_prefix}", range(15), 0, group_prefix=group_prefix)
    for site in range(15):
        write_audio(
            tmp_path / f"pool/{group_prefix}{site}/recording.wav",
            generate_noise(10 * site + 3, 0.5, response_seed=site),
        )
    overrides = {
        "distil__unlabelled": tmp_path / "pool",
        "data__find_cuts": find_cuts,
        **FIRST_FOLD,
    }
    config = make_config(
        "mobile", student_table, teacher=train_teacher(student_table, tmp_path / "t"), **overrides
    )
    plan = _plan_run(config)
    (split,) = plan.splits
    usable_sites = {
        clip.name.partition("/")[0] for clip in plan.teacher.select_unlabelled_clips(split.test)
    }
    assert usable_sites == {clip.recording for clip in split.training + split.validation}


def test_incompatible_missing_or_overwritten_teacher_is_rejected(
    clip_table, teacher_run, site_table, tmp_path
):
    with pytest.raises(UserError, match="lacks the classes 'a', 'b', 'c'"):
        train_student(site_table("s", range(15), 0), tmp_path, teacher_run)
    with pytest.raises(UserError, match="contains no model"):
        train_student(clip_table, tmp_path, tmp_path / "absent")
    with pytest.raises(UserError, match="contains the teacher"):
        train_student(clip_table, tmp_path, tmp_path)


def test_classifier_accepts_a_teacher(teacher_run):
    waveforms = [layouts.generate_tone(index % 3, index, 16000)[:, 0] for index in range(18)]
    labels = [CLASSES[index % 3 - 1] for index in range(18)]
    overrides = make_overrides(
        "mobile", "", teacher=teacher_run, distil__weight=1, distil__mixtures=4, train__epochs=6
    )
    del overrides["data.source"]
    predicted_labels = (
        Classifier("mobile", 16000, overrides).fit(waveforms, labels).predict(waveforms)
    )
    assert (
        predicted_labels.tolist()
        == load_model(teacher_run).predict(waveforms, rate_hz=16000).labels
    )


def test_mixtures_preserve_source_frequencies_and_segments_cover_the_clip(tmp_path):
    time_s = np.arange(48000) / 16000
    for tone_hz in (300, 2000):
        tone = 60 / tone_hz * np.sin(2 * np.pi * tone_hz * time_s)
        soundfile.write(tmp_path / f"{tone_hz}.wav", tone, 16000)
    clips, _ = check_files([Clip(path.name, path) for path in sorted(tmp_path.iterdir())])
    two_source_count, bins_hz = 0, np.fft.rfftfreq(8000, 1 / 8000)
    for mixture in make_mixed_clips(clips, 20, duration_s=1, rate_hz=8000, seed=[0]):
        waveform = read_waveform(mixture.path, 8000)[:, 0]
        np.testing.assert_array_equal(waveform, read_waveform(mixture.path, 8000)[:, 0])
        power = np.abs(np.fft.rfft(waveform * np.hanning(8000))) ** 2
        band_powers = [
            power[(bins_hz > tone_hz / 1.21) & (bins_hz < tone_hz * 1.21)].sum()
            for tone_hz in (300, 2000)
        ]
        assert sum(band_powers) > 0.999 * power.sum()
        two_source_count += min(band_powers) > 0.01 * power.sum()
    assert 5 <= two_source_count <= 15
    segments = split_clips(clips[:1], 1.3)
    assert [(segment.start_s, segment.end_s) for segment in segments] == [(0, 1), (1, 2), (2, 3)]
    assert len({segment.digest for segment in segments}) == 3
