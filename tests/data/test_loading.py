import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from asc_jax.data import duplicates, file_checks
from asc_jax.data.corpus import DataOptions
from asc_jax.data.file_checks import compute_file_digest
from asc_jax.data.loading import load_corpus
from asc_jax.errors import UserError
from tests.data.layouts import (
    CLIP_COUNT,
    EVALUATION_LAYOUTS,
    LAYOUTS,
    inspect_source,
    load_source,
    write_clip,
    write_dataset,
    write_rows,
)

EXPECTED_SUMMARIES = {
    "tut2016": ("TUT 2016", 4, 12),
    "tut2017": ("TUT 2017", 4, 12),
    "tau2019": ("TAU 2019", 1, 12),
    "tau2020": ("TAU 2020", 1, 12),
    "tau2022": ("TAU 2022", 1, 12),
    "esc50": ("ESC-50", 4, 12),
    "urbansound8k": ("UrbanSound8K", 4, 12),
    "table": ("table of clips", 5, 12),
    "segments": ("table of clips", 5, 12),
    "class_directories": ("class folders", 5, 24),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_detected_inside_a_wrapper_directory(tmp_path, name):
    source = write_dataset(name, tmp_path / "unpacked")
    (tmp_path / "archive.zip").touch()
    corpus = load_source(tmp_path if source.is_dir() else source)
    groups = {clip.group for clip in corpus.clips}
    assert (corpus.layout, len(corpus.folds), len(groups)) == EXPECTED_SUMMARIES[name]
    assert len(corpus.classes) == 3 and len({clip.digest for clip in corpus.clips}) == CLIP_COUNT
    assert {clip.duration_s for clip in corpus.clips} == {0.5}
    assert all((clip.device is not None) == name.startswith("tau") for clip in corpus.clips)


@pytest.mark.parametrize("name", EVALUATION_LAYOUTS)
def test_evaluation_sets_load_without_folds(tmp_path, name):
    source = str(write_dataset(name, tmp_path))
    corpus = load_corpus(source, DataOptions(group_column="site"), scoring_only=True)
    assert len(corpus.clips) == CLIP_COUNT
    assert not corpus.folds
    assert not inspect_source(source).is_fatal
    assert len(corpus.classes) == (0 if "unlabelled" in name else 3)
    if not corpus.classes:
        with pytest.raises(UserError, match="no labels"):
            load_source(source)


@pytest.mark.parametrize(
    ("name", "clip_count", "class_count", "fold_sizes"),
    [
        ("tut2016", 1170, 15, [(880, 290), (880, 290), (872, 298), (878, 292)]),
        ("tut2017", 4680, 15, None),
        ("tau2019", 14400, 10, [(9185, 4185)]),
        ("esc50", 2000, 50, [(1600, 400)] * 5),
    ],
)
def test_official_lists_have_the_published_counts(
    real_data, tmp_path, name, clip_count, class_count, fold_sizes
):
    root = tmp_path / name
    shutil.copytree(real_data / "dcase-lists" / name, root, copy_function=shutil.copyfile)
    root.chmod(0o755)
    list_inspection = inspect_source(root)
    template = write_clip(root, "audio/.template.wav", 0, duration_s=0.002).read_bytes()
    for index, clip in enumerate(list_inspection.corpus.clips):
        clip.path.write_bytes(template[:-4] + index.to_bytes(4))
    summary = inspect_source(root).to_json()
    assert list_inspection.is_fatal and list_inspection.to_json()["folds"] == summary["folds"]
    assert (summary["clips"], len(summary["classes"])) == (clip_count, class_count)
    assert summary["fatal"] is False
    sizes = [(fold["train"], fold["test"]) for fold in summary["folds"]]
    assert sizes == fold_sizes if fold_sizes else sum(test for _, test in sizes) == clip_count
    kinds = [problem["kind"] for problem in summary["problems"]]
    assert kinds == (["group_on_both_sides"] if name == "esc50" else [])


def test_inspect_corpus_reports_every_problem_in_one_pass(tmp_path):
    table = write_dataset("table", tmp_path)
    directory = tmp_path / "audio"
    (directory / "1.wav").unlink()
    (directory / "2.wav").write_bytes(b"")
    (directory / "3.wav").write_bytes((directory / "3.wav").read_bytes()[:5000])
    soundfile.write(directory / "4.wav", [0, np.inf], 8000, "FLOAT")
    shutil.copy(directory / "5.wav", directory / "7.wav")
    text = table.read_text().replace("/9.wav,rain", "/9.wav,Rain").replace("10.wav,rain", "10.wav,")
    table.write_text(text + "audio/24.wav,dog,site24\n")
    inspection = inspect_source(table)
    expected = "missing empty truncated non_finite duplicate label_case blank_label"
    kinds = {problem.kind for problem in inspection.problems}
    assert kinds >= {*expected.split(), "conflicting_labels"}
    assert "clips.csv, line 11: 'audio/10.wav' has no label" in inspection.format_summary()
    assert json.loads(json.dumps(inspection.to_json()))["fatal"]
    with pytest.raises(UserError, match=r"clips.csv, line 2: 'audio/1.wav' does not exist"):
        load_source(table)


def test_skip_bad_files_preserves_predefined_folds(tmp_path):
    full_corpus = load_source(write_dataset("tut2016", tmp_path))
    full_corpus.clips[2].path.write_text("words")
    corpus = load_source(tmp_path, skip_bad_files=True)
    assert len(corpus.skipped_files) == 1 and full_corpus.clips[2].name in corpus.skipped_files[0]
    for original_fold, fold in zip(full_corpus.folds, corpus.folds, strict=True):
        assert [corpus.clips[i] for i in fold.test] == [
            full_corpus.clips[i] for i in original_fold.test if i != 2
        ]


def test_duplicates_merge_their_groups(tmp_path):
    table = write_dataset("table", tmp_path)
    shutil.copy(tmp_path / "audio/1.wav", tmp_path / "audio/3.wav")
    assert [clip.group for clip in load_source(table).clips[:5]] == ["site1"] * 4 + ["site3"]


def test_duplicates_in_the_test_set_are_reported_and_do_not_merge_training_groups(tmp_path):
    original_corpus = load_source(write_dataset("tau2019", tmp_path))
    for train_index, test_index in ((1, 6), (2, 7)):
        shutil.copy(original_corpus.clips[train_index].path, original_corpus.clips[test_index].path)
    modified_corpus = load_source(tmp_path)
    assert [clip.group for clip in modified_corpus.clips] == [
        clip.group for clip in original_corpus.clips
    ]
    assert any(
        "Identical audio in both the training and test sets" in warning
        for warning in modified_corpus.warnings
    )


def test_file_with_segments_across_a_predefined_fold_is_reported(tmp_path):
    rows = ["file,label,fold,start_s,end_s"]
    for index in range(12):
        noise = np.random.default_rng(index).normal(0, 0.1, 1600)
        soundfile.write(tmp_path / f"{index}.wav", noise, 8000)
        rows.append(f"{index}.wav,{'ab'[index % 2]},{1 + index // 6},0,0.1")

    def get_leakage_warnings(row):
        (tmp_path / "clips.csv").write_text("\n".join([*rows, row]))
        return [text for text in load_source(tmp_path / "clips.csv").warnings if "in both" in text]

    assert get_leakage_warnings("0.wav,a,1,0.1,0.2") == []
    (warning,) = get_leakage_warnings("0.wav,a,2,0.1,0.2")
    assert "segments in both the training and test sets of a predefined fold (1)" in warning
    assert "0.wav" in warning


def test_one_site_per_class_has_no_folds_and_rejects_predefined_ones(tmp_path):
    write_dataset("table", tmp_path)
    rows = [[f"audio/{index}.wav", index % 3, index % 3] for index in range(1, 10)]
    table = write_rows(tmp_path / "two.csv", [["filename", "label", "group"], *rows])
    corpus = load_source(table)
    assert corpus.folds == () and "does not measure accuracy" in corpus.warnings[-1]
    with pytest.raises(UserError, match="Too few groups"):
        load_source(table, fold_column="group")


def test_comma_separated_tut_list_is_rejected(tmp_path):
    meta_path = write_dataset("tut2017", tmp_path) / "meta.txt"
    meta_path.write_text(meta_path.read_text().replace("\t", ","))
    with pytest.raises(UserError, match=r"meta.txt, line 1 should be"):
        load_source(tmp_path)


def test_segment_past_the_end_of_its_file_is_rejected(tmp_path):
    table = write_dataset("segments", tmp_path)
    table.write_text(table.read_text() + "1.flac,dog,0.9,7\n")
    with pytest.raises(UserError, match=r"line 26: '1.flac' is 1 s long"):
        load_source(table)


def test_table_overrides_class_directories_unless_it_holds_predictions(tmp_path):
    clips = load_source(write_dataset("class_directories", tmp_path)).clips
    write_rows(tmp_path / "p.tsv", [["filename", "scene_label", "dog"], [clips[0].name, "dog"]])
    assert load_source(tmp_path).clips == clips
    rows = [[clip.name, clip.label.upper()] for clip in clips[1:]]
    write_rows(tmp_path / "meta.csv", [["filename", "label"], *rows])
    inspection = inspect_source(tmp_path)
    assert inspection.corpus.classes == ("DOG", "RAIN", "SIREN")
    kinds = [problem.kind for problem in inspection.problems]
    assert kinds == ["table_beside_folders", "unlisted", "no_groups"]


def test_split_and_site_directories_define_folds_and_groups(tmp_path):
    for class_index, label in enumerate("ab"):
        for site, split in enumerate(["train", "train", "train", "test"]):
            write_clip(tmp_path, f"{split}/{label}/site{site}/x.wav", class_index)
    corpus = load_source(tmp_path)
    assert corpus.classes == ("a", "b") and len({clip.group for clip in corpus.clips}) == 4
    assert [corpus.clips[i].group for i in corpus.folds[0].test] == ["site3/"] * 2


def test_metadata_cache_is_invalidated_by_a_changed_file(tmp_path, monkeypatch):
    monkeypatch.setattr("asc_jax.data.file_checks._MIN_FILE_AGE_NS", -(10**9))
    table = write_dataset("table", tmp_path)
    first_corpus = load_source(table)
    hashed_paths = []
    monkeypatch.setattr(
        "asc_jax.data.file_checks.compute_file_digest",
        lambda path: hashed_paths.append(path) or compute_file_digest(path),
    )
    assert load_source(table).clips == first_corpus.clips and not hashed_paths
    changed_path = write_clip(tmp_path, "audio/1.wav", 2, duration_s=1)
    assert load_source(table).clips[0].duration_s == 1 and hashed_paths == [str(changed_path)]


@pytest.mark.parametrize("module", [file_checks, duplicates])
def test_cache_key_lists_existing_modules(module):
    """A stale path makes the code digest None, which silently disables the cache."""
    names = [f"asc_jax.{path.replace('/', '.')}" for path in module._SOURCE_MODULES]
    assert module.__name__ in names and all(map(importlib.util.find_spec, names))


def test_unknown_source_suggests_a_close_name():
    with pytest.raises(UserError, match="Did you mean tut2016"):
        load_source("tut-2016")


def test_default_source_is_tested_on_held_out_sites():
    corpus = load_source("synthetic-sites")
    ((train, test),) = corpus.folds
    train_sites, test_sites = (
        {corpus.clips[index].group for index in subset} for subset in (train, test)
    )
    assert (len(train_sites), len(test_sites)) == (360, 120) and not train_sites & test_sites
    assert corpus.is_synthetic and not corpus.warnings


def test_synthetic_scenes_are_deterministic():
    corpus = load_source("synthetic")
    ((train, test),) = corpus.folds
    assert corpus.is_synthetic and not corpus.warnings and (len(train), len(test)) == (108, 36)
    assert {(clip.rate_hz, clip.channel_count, clip.duration_s) for clip in corpus.clips} == {
        (44100, 2, 2.0)
    }
    corpus.clips[5].path.unlink()
    assert load_source("synthetic").clips == corpus.clips


def test_loading_module_imports_no_slow_libraries():
    slow_modules = "{'jax', 'sklearn', 'scipy', 'pooch'}"
    code = f"import sys, asc_jax.data.loading; print({slow_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_tilde_that_names_no_user_is_literal_and_urls_are_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [["filename", "label", "fold"]]
    for index in range(8):
        write_clip(tmp_path, f"{index}.wav", index % 2)
        rows.append([f"{index}.wav", "ab"[index % 2], "train" if index < 6 else "test"])
    write_rows(tmp_path / "~clips.tsv", rows)
    write_rows(tmp_path / "~subset.tsv", rows[:5])
    (fold,) = load_source("~clips.tsv", train_list="~subset.tsv").folds
    assert (len(fold.train), len(fold.test)) == (4, 2)
    with pytest.raises(UserError, match="is a URL"):
        load_source("gs://bucket/clips.tsv")
