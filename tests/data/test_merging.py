"""Several sources in `data.source`, and `data.label_map`."""

from collections import Counter

import pytest
from hypothesis import given, strategies as st

from asc_jax.data.sources.merging import split_list
from asc_jax.errors import UserError
from tests.data.layouts import load_source, write_clip, write_rows


def write_table(directory, columns=("group",), labels=("bus", "tram", "park")):
    """Writes four clips per class, in two groups, sites or folds."""
    rows = [["filename", "label", *columns]]
    for class_index, label in enumerate(labels):
        for index in range(4):
            name = f"{'abcdefghijkl'[4 * class_index + index] * 3}.wav"
            write_clip(directory, f"{directory.name}-{name}", class_index).rename(directory / name)
            cells = {"fold": 1 + index // 2}
            site = f"{directory.name} {label} {index // 2}"
            rows.append([name, label, *(cells.get(column, site) for column in columns)])
    return write_rows(directory / "clips.tsv", rows, "\t")


def get_test_sets(corpus):
    return [{corpus.clips[index].path for index in fold.test} for fold in corpus.folds]


@given(st.lists(st.text('ab ,"=', min_size=1).map(str.strip).filter(bool), max_size=4))
def test_split_list_inverts_csv_quoting(entries):
    text = ", ".join('"' + entry.replace('"', '""') + '"' for entry in entries)
    assert split_list(text) == entries


def test_label_map_merges_renames_and_excludes(tmp_path):
    table = write_table(tmp_path, ["site"], ["bus", "tram", "Chirp, tweet"])
    corpus = load_source(table, label_map='bus=vehicle, tram = vehicle,"Chirp, tweet=bird"')
    assert Counter(clip.label for clip in corpus.clips) == {"vehicle": 8, "bird": 4}
    corpus = load_source(table, label_map="bus=,tram=bus")
    assert Counter(clip.label for clip in corpus.clips) == {"bus": 4, "Chirp, tweet": 4}
    assert {clip.group.split()[-2] for clip in corpus.clips if clip.label == "bus"} == {"tram"}


@pytest.mark.parametrize(
    "label_map, message",
    [
        ("trma=vehicle", "maps 'trma', but no clip has that label.\nThe labels are 'bus', 'park'"),
        ("tram:bus", "'tram:bus', which is not OLD=NEW"),
        ("tram=a,tram=b", "maps 'tram' twice"),
        ("bus=,tram=,park=", "excludes every clip"),
    ],
)
def test_invalid_label_map_is_rejected(label_map, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_source(write_table(tmp_path), label_map=label_map)


def test_label_map_does_not_convert_class_names_to_recording_ids(tmp_path):
    for class_index, label in enumerate(["bus", "tram", "park", "forest"]):
        for index in range(3):
            write_clip(tmp_path, f"{label}/{label}_{index}.wav", class_index % 3)
    corpus = load_source(tmp_path, label_map="bus=in,tram=in,park=out,forest=out")
    assert len({clip.group for clip in corpus.clips}) == 12


@pytest.mark.parametrize(
    "first_columns, second_columns", [(["group"], ["site"]), (["site"], ["Site"])]
)
def test_sources_retain_their_groups_and_have_distinct_names(
    first_columns, second_columns, tmp_path
):
    tables = write_table(tmp_path / "a", first_columns), write_table(tmp_path / "b", second_columns)
    corpus = load_source(",".join(map(str, tables)))
    assert len({clip.name for clip in corpus.clips}) == 24
    assert sorted(Counter(clip.group for clip in corpus.clips).values()) == [2] * 12


def test_predefined_folds_are_united_only_if_all_sources_have_them(tmp_path):
    tables = [write_table(tmp_path / name, ["group", "fold"]) for name in ("a", "b,c")]
    first_sets, second_sets = (get_test_sets(load_source(table)) for table in tables)
    corpus = load_source(f'{tables[0]},"{tables[1]}"')
    assert get_test_sets(corpus) == [first_sets[i] | second_sets[i] for i in range(2)]
    corpus = load_source(f"{tables[0]},{write_table(tmp_path / 'd', [])}")
    assert len(corpus.folds) == 5 and sum(map(len, get_test_sets(corpus))) == 24
    warnings = " ".join(corpus.warnings)
    assert "replaced by generated folds" in warnings and "declares no groups" in warnings


def test_later_source_corrects_labels_and_keeps_order_groups_and_folds(tmp_path):
    table = write_table(tmp_path / "a", ["group", "fold"])
    rows = [["filename", "label"], ["a/bbb.wav", "park"], ["a/ccc.wav", "bus"], ["a/ddd.wav", ""]]
    expected = load_source(table)
    actual = load_source(f"{table},{write_rows(tmp_path / 'corrections.csv', rows, ',')}")
    expected_labels = [clip.label for clip in expected.clips]
    expected_labels[1] = "park"
    assert [clip.label for clip in actual.clips] == expected_labels
    assert [clip.group for clip in actual.clips] == [clip.group for clip in expected.clips]
    assert get_test_sets(actual) == get_test_sets(expected)
    assert "repeats 3 clips of earlier sources, and changes the labels of 1." in actual.warnings[0]


def test_regions_of_one_file_in_two_sources_share_a_group(tmp_path):
    table = write_table(tmp_path / "a")
    rows = [["filename", "label", "start_s", "end_s", "group"], ["a/aaa.wav", "bus", 0, 0.2, "x"]]
    clips = load_source(f"{table},{write_rows(tmp_path / 'more.csv', rows, ',')}").clips
    assert clips[-1].end_s == 0.2 and clips[-1].group == clips[0].group == "a bus 0"


def test_missing_source_error_contains_its_path(tmp_path):
    with pytest.raises(UserError, match=r"'absent\.csv' does not exist"):
        load_source(f"{write_table(tmp_path)},absent.csv")


@pytest.mark.parametrize(
    "label_map", ["bus=vehicle,tram=bus", "bus=tram,tram=bus", "bus=,tram=bus"]
)
def test_label_map_that_would_remap_a_review_table_is_rejected(label_map, tmp_path):
    table = write_table(tmp_path)
    header = "filename label suggested_label doubt label_probability suggested_probability"
    rows = [
        [*header.split(), "resolved_path"],
        ["eee.wav", "bus", "park", 0.5, 0.5, 0.5, tmp_path / "eee.wav"],
    ]
    review_table = write_rows(tmp_path / "review.tsv", rows, "\t")
    for source in (f"{table},{review_table}", review_table):
        with pytest.raises(UserError, match="'bus' is both a target label and a source label"):
            load_source(source, label_map=label_map)
    corpus = load_source(f"{table},{review_table}", label_map="tram=bus,bus=bus")
    assert Counter(clip.label for clip in corpus.clips) == {"bus": 8, "park": 4}


@pytest.mark.parametrize("fold_cells", [("train", "test"), ("1", "2"), ("train", "12")])
def test_constant_fold_column_merges_as_in_one_table(fold_cells, tmp_path):
    header, all_rows, tables = ["filename", "label", "fold"], [], []
    for name, cells in zip("ab", fold_cells, strict=True):
        lines = write_table(tmp_path / name, []).read_text().splitlines()[1:]
        rows = [
            [*f"{name}/{line}".split("\t"), cells[index % 2] if cells == "12" else cells]
            for index, line in enumerate(lines)
        ]
        tables.append(write_rows(tmp_path / f"{name}.csv", [header, *rows], ","))
        all_rows += rows
    expected = load_source(write_rows(tmp_path / "all.csv", [header, *all_rows], ","))
    actual = load_source(f"{tables[0]},{tables[1]}")
    assert get_test_sets(actual) == get_test_sets(expected)
    assert [len(fold.train) for fold in actual.folds] == [len(f.train) for f in expected.folds]
    corpus = load_source(f"{tables[0]},{write_table(tmp_path / 'c')}")
    assert "replaced by generated folds" in " ".join(corpus.warnings)
