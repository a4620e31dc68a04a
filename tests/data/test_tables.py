import unicodedata

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.data.corpus import DataOptions
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.data.sources.tables import read_clips
from asc_jax.errors import UserError
from asc_jax.storage.tables import PredictionWriter, escape_formula, unescape_formula

TABLE_TEXT = "filename,label,fold,group\nx/a.wav,NA,1,north\nx/b.wav,007,2,юг\n"


def read_content(tmp_path, content, name="clips.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_clips(tmp_path / name, DataOptions(**options))


@pytest.mark.parametrize(
    "text",
    [
        TABLE_TEXT,
        TABLE_TEXT.replace(",", "\t"),
        TABLE_TEXT.replace(",", " , "),
        TABLE_TEXT.replace("\n", ",\n"),
        "sep=;\n" + TABLE_TEXT.replace(",", ";"),
        "\ufeff" + TABLE_TEXT.replace("\n", "\r\n"),
        TABLE_TEXT.replace("filename,label", "File Name, LABEL"),
        "Clips; spring, 2024\n\n" + TABLE_TEXT.replace("\n", "\n,,,\n"),
        TABLE_TEXT.replace(",1,", ",1.0,").replace("/", "\\"),
        TABLE_TEXT.replace("\n", ',"a; note,\non two lines"\n'),
    ],
)
def test_read_clips_accepts_common_table_dialects(tmp_path, text):
    listing = read_content(tmp_path, text)
    assert [(clip.path, clip.label, clip.group) for clip in listing.clips] == [
        (tmp_path / "x/a.wav", "NA", "north"),
        (tmp_path / "x/b.wav", "007", "юг"),
    ]
    assert [fold.test.tolist() for fold in listing.folds] == [[0], [1]]
    assert not listing.problems


def test_column_options_select_columns(tmp_path):
    text = "take,bird,label,Site\na.wav,owl,x,Hill\nb.wav,jay,x,hill\n"
    listing = read_content(
        tmp_path, text, file_column="take", label_column="bird", group_column="site"
    )
    assert [clip[2:4] for clip in listing.clips] == [("owl", "Hill"), ("jay", "Hill")]
    assert read_content(tmp_path, text, file_column="take").site_columns == {
        "Site": ["Hill", "Hill"]
    }
    (problem,) = read_content(tmp_path, TABLE_TEXT, group_column="site").problems
    assert problem.is_fatal and "no group column 'site'" in problem.message


def test_time_columns_and_split_names_are_parsed(tmp_path):
    listing = read_content(
        tmp_path, "file;class;split;Start (s);end_s\na;x;Train;0,5;2\na;y;test;2;\n"
    )
    assert [(clip.start_s, clip.end_s) for clip in listing.clips] == [(0.5, 2), (2, None)]
    assert [subset.tolist() for subset in listing.folds[0]] == [[0], [1]]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("c;x;;g;;", "bad_fold"),
        ("c;x;1.5;g;;", "bad_fold"),
        ("c;x;1;;;", "blank_group"),
        (";x;1;g;;", "blank_file"),
        ("c;#N/A;1;g;;", "formula_error"),
        ("c;x;1;g;;;more", "extra_cells"),
        ("c;x;1;g;3;2", "bad_times"),
        ("c;x;1;g;nan;", "bad_times"),
        ("c;x;1;g;1e308;", "bad_times"),
        ("c;x;1;g;0;1,234", "bad_times"),
    ],
)
def test_invalid_row_is_reported_with_its_line(tmp_path, row, kind):
    text = f"filename;label;fold;group;start_s;end_s\na;x;1;g;;\nb;y;2;h;;\n\n{row}\n"
    (problem,) = read_content(tmp_path, text).problems
    assert (problem.kind, problem.is_fatal) == (kind, True) and "line 5" in problem.message


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (TABLE_TEXT.encode("utf-16"), "a.csv", "CSV UTF-8"),
        (TABLE_TEXT.encode("cp1251"), "a.csv", "CSV UTF-8"),
        (b"PK", "a.xlsx", "workbook"),
        ("", "a.csv", "empty"),
        ("filename,label\n", "a.csv", "no clips"),
        ("a.wav,dog\nb.wav,cat\n", "a.csv", "no file column"),
        ("filename,label,label\na,b,c\n", "a.csv", "two columns"),
        ('filename,label\na,"dog\nb,cat\n', "a.csv", "line 2"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, content, name, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, content, name)


def test_label_studio_json_labels_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"line 2 has JSON as its label.*Label Studio"):
        read_content(tmp_path, 'audio,label\na.wav,"[{""start"": 0.4, ""labels"": [""frog""]}]"\n')


def test_labels_are_normalised(tmp_path):
    labels = ["grand  duc é", "grand\u00a0duc é", "ｇrand duc e\u0301", "1 12", "11 2"]
    listing = read_content(tmp_path, "file,label\n" + "".join(f"a,{label}\n" for label in labels))
    assert [clip.label for clip in listing.clips] == ["grand duc é"] * 3 + labels[3:]


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_paths_are_resolved_in_either_unicode_form(tmp_path, disk_form, table_form):
    path = tmp_path / "été" / unicodedata.normalize(disk_form, "Orléans/forêt.wav")
    path.parent.mkdir(parents=True)
    path.touch()
    name = unicodedata.normalize(table_form, "Orléans/forêt.wav")
    (clip,) = read_content(tmp_path / "été", f"file,label\n{name},x\n").clips
    assert clip.path.samefile(path) and clip.name == name
    assert find_audio([tmp_path / "e\u0301te\u0301" / name])[0].path.samefile(path)


@pytest.mark.parametrize(
    ("cells", "expected_test_sets"),
    [
        ("Paris,lyon,train,paris,Lyon", [[1, 4], [0, 3]]),
        ("site10,site2,site10", [[1], [0, 2]]),
        ("Train,Lyon,train", [[1]]),
        ("2,train,fold 1,2.0", [[2], [0, 3]]),
    ],
)
def test_named_folds_and_train_only_rows_are_parsed(tmp_path, cells, expected_test_sets):
    cells = cells.split(",")
    rows = "".join(f"{index}.wav,x,{cell}\n" for index, cell in enumerate(cells))
    for header, options in (("fold", {}), ("city", {"fold_column": "city"})):
        listing = read_content(tmp_path, f"file,label,{header}\n{rows}", **options)
        assert [fold.test.tolist() for fold in listing.folds] == expected_test_sets
        assert not listing.problems
        for fold in listing.folds:
            assert sorted([*fold.train, *fold.test]) == list(range(len(cells)))


@pytest.mark.parametrize("cells", ["train,test,test,tset", "1,2,test", "a,b,NA", "a,b,3", "test"])
def test_fold_values_of_mixed_kinds_are_rejected(tmp_path, cells):
    cells = cells.split(",")
    (problem,) = read_content(
        tmp_path, "file,label,fold\n" + "".join(f"a,x,{cell}\n" for cell in cells)
    ).problems
    assert problem.is_fatal and f"the fold '{cells[-1]}'" in problem.message


def test_most_frequent_spelling_is_used(tmp_path):
    clips = read_content(
        tmp_path, "file,label,group\na,ｏｗｌ,1.0\nb,owl,Pond.\nc,owl,pond\nd,x,pond\n"
    ).clips
    assert [clip[2:4] for clip in clips[:2]] == [("owl", "1"), ("owl", "pond")]


def test_extra_columns_are_attached_to_clips(tmp_path):
    clips = read_content(
        tmp_path, "file,label,start,end,Sky\na,x,0,1,wet\nb,y,0,1,wet\nc,y,0,1,\n"
    ).clips
    assert [dict(clip.columns) for clip in clips] == [{"Sky": "wet"}, {"Sky": "wet"}, {}]
    assert clips[0].columns is clips[1].columns


def test_table_over_the_row_limit_is_rejected(tmp_path):
    with pytest.raises(UserError, match="limit"):
        read_content(tmp_path, TABLE_TEXT + "\n" * 2_000_000)


@pytest.mark.parametrize("has_times", [False, True])
def test_prediction_table_round_trips(tmp_path, has_times):
    labels = ["cafe/restaurant", "<b>x</b>", "=1+1", "$x_$", "NA", "007", '"a", b', "'=x", "group"]
    with (tmp_path / "p.tsv").open("w", encoding="utf-8", newline="") as file:
        writer = PredictionWriter(file, labels, has_times=has_times)
        for label in labels:
            writer.write_row(f"{label}.wav", label, np.ones(len(labels)), 0, 1)
    clips = read_clips(tmp_path / "p.tsv", DataOptions()).clips
    assert [(clip.name, clip.label, clip.group) for clip in clips] == [
        (f"{label}.wav", label, "") for label in labels
    ]
    assert clips[0].end_s == (1 if has_times else None)


@given(st.text("'=+-@\t\r a1", max_size=4))
def test_formula_escaping_round_trips(text):
    assert unescape_formula(escape_formula(text)) == text
    assert not escape_formula(text).lstrip(" ").startswith(tuple("=+-@\t\r"))
