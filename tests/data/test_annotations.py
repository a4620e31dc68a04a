import unicodedata

import pytest

from asc_jax.errors import UserError
from tests.data.layouts import inspect_source, load_source, write_clip, write_rows

LABELS = ["frog", "cricket"] * 3
EXPECTED_REGIONS = [(f"f{index}", 0.4, 0.6, label) for index, label in enumerate(LABELS)]
RAVEN_COLUMNS = ["Selection", "View", "Begin Time (s)", "End Time (s)"]


def write_recordings(root, get_directory=lambda index: "."):
    return [write_clip(root, f"{get_directory(i)}/f{i}.wav", i % 2, duration_s=1) for i in range(6)]


def get_regions(corpus):
    return sorted((clip.path.stem, clip.start_s, clip.end_s, clip.label) for clip in corpus.clips)


def write_label_files(root, text="0.4\t0.6\t{}\n", name="{}.txt"):
    paths = write_recordings(root, lambda index: f"site{index // 3}")
    for path, label in zip(paths, LABELS, strict=True):
        path.with_name(name.format(path.stem)).write_text(text.format(label), encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("0.4\t0.6\t{}\n\\\t200.0\t3500.0\n", "{}.txt"),
        ("\ufeff0,400000\t0,600000\t{} \r\n\r\n", "{}_labels.TXT"),
        ("4E-01\t6E-01\t{}", "{}.wav.txt"),
        ("0.4\t0.6\t{}\n", "{}.audacity.txt"),
        ("0.4\t0.6\t{}\n", "{}.wav.anna.checked.txt"),
        ("0.4\t0.6\t{}\n", "{}_audacity_labels.txt"),
        ('"0.4"\t"0.6"\t"{}"\n', "{}.txt"),
    ],
)
def test_audacity_labels_are_matched_to_adjacent_audio(tmp_path, text, name):
    write_label_files(tmp_path, text, name)
    (tmp_path / "README.txt").write_text("2024 05 by the pond")
    corpus = load_source(tmp_path)
    assert get_regions(corpus) == EXPECTED_REGIONS and corpus.layout == "Audacity labels"
    assert [fold.test.tolist() for fold in corpus.folds] in (
        [[0, 1, 2], [3, 4, 5]],
        [[3, 4, 5], [0, 1, 2]],
    )


def test_single_label_file_is_matched_to_the_only_recording(tmp_path):
    write_clip(tmp_path, "night.flac", 0, duration_s=1)
    path = write_rows(tmp_path / "out.txt", [(0, 0.5, '"a", b'), (0.5, 1, "'=x")])
    assert get_regions(inspect_source(path).corpus) == [
        ("night", 0, 0.5, '"a", b'),
        ("night", 0.5, 1, "=x"),
    ]


def test_point_labels_and_unannotated_audio_are_reported(tmp_path):
    write_label_files(tmp_path)
    write_clip(tmp_path, "site0/quiet.wav", 0)
    write_rows(tmp_path / "site0/f0.txt", [(0.1, 0.1, "click"), (0.4, 0.6, "frog")])
    corpus = load_source(tmp_path)
    assert get_regions(corpus) == EXPECTED_REGIONS
    for expected_text in ("site0/f0.txt, line 1 marks a point", "quiet.wav"):
        assert any(expected_text in warning for warning in corpus.warnings)
    write_rows(tmp_path / "site0/f0_2.txt", [(0.4, 0.6, "frog")])
    with pytest.raises(UserError, match=r"f0_2.txt, line 1: 'site0/f0_2.wav' does not exist"):
        load_source(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"0.4 0.6 frog", "f0.txt, line 1 should be"),
        (b"0.4\t0.6\tfrog\n0.9\t0.8\tfrog", "f0.txt, line 2 should be"),
        ("0.4\t0.6\tfrog".encode("utf-16"), "not UTF-8"),
        (b"0.4\t0.6\t", "has no label"),
    ],
)
def test_corrupt_label_file_is_rejected(tmp_path, content, message):
    write_label_files(tmp_path)
    (tmp_path / "site0/f0.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_source(tmp_path)


def test_sparse_label_files_in_class_directories_are_ambiguous(tmp_path):
    paths = write_recordings(tmp_path, LABELS.__getitem__)
    write_rows(paths[0].with_suffix(".txt"), [(0.4, 0.6, "croak")])
    with pytest.raises(UserError, match="If the directories are the classes"):
        load_source(tmp_path)
    assert load_source(tmp_path, whole_files=True).classes == ("cricket", "frog")


def test_label_files_are_matched_across_directories_and_unicode_forms(tmp_path):
    for index, label in enumerate(LABELS):
        split = "train" if index < 4 else "test"
        write_clip(tmp_path, unicodedata.normalize("NFD", f"{split}/é{index}.wav"), 0, duration_s=1)
        write_rows(tmp_path / f"labels/é{index}.txt", [(0.4, 0.6, label)])
    assert [fold.test.tolist() for fold in load_source(tmp_path).folds] == [[4, 5]]


@pytest.mark.parametrize(
    ("column", "name"), [("Begin File", "f{}.wav"), ("Begin Path", "D:\\pond\\audio\\f{}.wav")]
)
def test_raven_table_lists_several_files_and_views(tmp_path, column, name):
    write_recordings(tmp_path, lambda index: "audio")
    rows = [
        (index + 1, view, index + 0.4, index + 0.6, name.format(index), 0.4, label)
        for index, label in enumerate(LABELS)
        for view in ("Waveform 1", "Spectrogram 1")
    ]
    table = write_rows(
        tmp_path / "r.txt", [(*RAVEN_COLUMNS, column, "File Offset (s)", "Species"), *rows]
    )
    assert get_regions(load_source(table)) == get_regions(load_source(tmp_path)) == EXPECTED_REGIONS


def test_raven_tables_are_merged_by_column_name(tmp_path):
    for index, path in enumerate(write_recordings(tmp_path)):
        header = (*RAVEN_COLUMNS, ("Annotation", "species")[index % 2], ("Site", "site")[index % 2])
        row = (1, "Spectrogram 1", "0,400", "0,600", LABELS[index], f"s{index // 2}")
        write_rows(path.with_suffix(".Table.1.selections.txt"), [header, row])
    write_rows(tmp_path / "empty.Table.1.selections.txt", [RAVEN_COLUMNS])
    corpus = load_source(tmp_path)
    assert get_regions(corpus) == EXPECTED_REGIONS
    assert [clip.group for clip in corpus.clips] == ["s0", "s0", "s1", "s1", "s2", "s2"]


def test_multi_file_raven_table_requires_file_offsets(tmp_path):
    write_recordings(tmp_path)
    rows = [(i, "", 0.4, 0.6, f"f{i}.wav", label) for i, label in enumerate(LABELS)]
    table = write_rows(tmp_path / "r.txt", [(*RAVEN_COLUMNS, "Begin File", "Species"), *rows])
    with pytest.raises(UserError, match="File Offset"):
        load_source(table)
    assert get_regions(load_source(table, start_column="Begin Time (s)")) == EXPECTED_REGIONS


def test_raven_selection_across_files_is_limited_to_the_first_file(tmp_path):
    write_recordings(tmp_path)
    header = (*RAVEN_COLUMNS, "Begin File", "End File", "File Offset (s)", "Species")
    row = (1, "", 1.8, 2.3, "f1.wav", "f2.wav", 0.8, "frog")
    inspection = inspect_source(write_rows(tmp_path / "r.txt", [header, row]))
    assert get_regions(inspection.corpus) == [("f1", 0.8, None, "frog")]
    assert "continues into the next file" in inspection.format_summary()


def test_raven_paths_are_resolved_in_subdirectories(tmp_path):
    write_recordings(tmp_path, lambda index: f"audio/site{index // 3}")
    header = (*RAVEN_COLUMNS, "Begin Path", "File Offset (s)", "Species")
    rows = [(i, "", 0.4, 0.6, f"/old/f{i}.wav", 0.4, label) for i, label in enumerate(LABELS)]
    write_rows(tmp_path / "r.txt", [header, *rows])
    assert get_regions(load_source(tmp_path)) == EXPECTED_REGIONS
    write_rows(tmp_path / "r.txt", [header, *rows, (7, "", 0, 1, "/other/f0.wav", 0, "frog")])
    with pytest.raises(UserError, match="differ only in their directories"):
        load_source(tmp_path)


def test_label_file_matching_two_recordings_is_rejected(tmp_path):
    write_label_files(tmp_path)
    write_clip(tmp_path, "site0/f0.flac", 0)
    with pytest.raises(UserError, match="matches several recordings"):
        load_source(tmp_path)


def write_raven_tables(root, columns, cells):
    for path, label in zip(write_recordings(root), LABELS, strict=True):
        row = (1, "Spectrogram 1", 0.4, 0.6, *(cell.format(label) for cell in cells))
        write_rows(path.with_suffix(".Table.1.selections.txt"), [(*RAVEN_COLUMNS, *columns), row])


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        (("Channel", "channel", "Species"), ("1", "1", "{}")),
        (("Channel", "channel", "Species"), ("1", "0", "{}")),
        (("Channel", "Species"), ("1.0", "{}")),
        (("Species", "species", "Notes", "notes"), ("{}", "{}", "loud", "near")),
        (("Species", "species"), ("", "{}")),
        (("Annotation", "Common Name"), ("", "{}")),
        (("Begin Time (s)", "Species"), ("0.4", "{}")),
    ],
)
def test_redundant_raven_columns_and_channel_spellings_are_accepted(tmp_path, columns, cells):
    write_raven_tables(tmp_path, columns, cells)
    corpus = load_source(tmp_path)
    assert get_regions(corpus) == EXPECTED_REGIONS
    assert not any("channels" in text for text in corpus.warnings)


@pytest.mark.parametrize("name", ["Species", "Group", "Site"])
def test_duplicate_raven_columns_with_different_values_are_rejected(tmp_path, name):
    write_raven_tables(tmp_path, (name, name.lower(), "Annotation"), ("a", "b", "{}"))
    with pytest.raises(UserError, match=f"two columns named '{name}'"):
        load_source(tmp_path)


def test_skip_bad_files_skips_raven_row_without_a_label(tmp_path):
    write_raven_tables(tmp_path, ["Species"], ["{}"])
    with (tmp_path / "f0.Table.1.selections.txt").open("a") as file:
        file.write("2\tSpectrogram 1\t0.7\t0.9\t\n")
    with pytest.raises(UserError, match=r"(?s)line 3: 'f0.wav' has no label.*skip_bad_files"):
        load_source(tmp_path)
    corpus = load_source(tmp_path, skip_bad_files=True)
    assert get_regions(corpus) == EXPECTED_REGIONS
    assert corpus.skipped_files == ("f0.Table.1.selections.txt, line 3: 'f0.wav' has no label.",)
