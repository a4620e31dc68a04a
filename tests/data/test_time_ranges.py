import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import load_corpus
from asc_jax.data.sources.layouts import read_source
from asc_jax.errors import UserError
from tests.data.layouts import write_clip, write_dataset


def read_rows(directory, header, *rows, **options):
    """Writes and lists a table whose rows all refer to one 1 s file at 16 kHz."""
    write_clip(directory, "a.wav", 0, duration_s=1)
    lines = [f"file;label;{header}", *(f"a.wav;x;{row}" for row in rows)]
    (directory / "clips.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_source(str(directory / "clips.csv"), DataOptions(**options))


def get_time_ranges(listing):
    assert not listing.problems
    return [(clip.start_s, clip.end_s) for clip in listing.clips]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("start_time;end_time", "0.4;0.6"),
        ("start;end", "0,4;0,6"),
        ("Start;Stop", "0.4 s;600ms"),
        ("onset;offset", ".4;6e-1"),
        ("event_onset;event_offset", "0.4;0.6"),
        ("begin;end", "0:00.4;0:00,6"),
        ("from;to", "00:00:00.400;00:00:00.600"),
        ("tmin;tmax", "0.4;0.6"),
        ("Begin Time (s);End Time (s);Delta Time (s)", "0.4;0.6;0.2"),
        ("startMs;endMs", "400;600"),
        ("start;end [ms]", "400;600"),
        ("start_sample;end_sample", "6400;9600"),
        ("start;duration", "0.4;0.2"),
        ("offset;duration_ms", "0.4;200"),
        ("start_time;start_seconds;end_seconds", "2024-05-01 06:30;0.4;0.6"),
        ("start;end;start_freq;end_freq;start_date", "0.4;0.6;200;900;2024-05-01"),
    ],
)
def test_common_time_columns_and_formats_are_parsed(tmp_path, header, row):
    assert get_time_ranges(read_rows(tmp_path, header, row)) == [(0.4, 0.6)]


@pytest.mark.parametrize(
    ("header", "row"),
    [("duration", "1"), ("date;time", "2024-05-01;06:30"), ("from", "Ann"), ("start;end", ";")],
)
def test_unrelated_columns_define_no_time_range(tmp_path, header, row):
    assert get_time_ranges(read_rows(tmp_path, header, row)) == [(None, None)]


@pytest.mark.parametrize(
    ("header", "row", "message", "options", "time_range"),
    [
        ("start_time;end_time", "06:30;06:35", "time of day", {"time_unit": "s"}, (390, 395)),
        ("start;end", "1:00:05;1:00:07", "time of day", {"time_unit": "s"}, (3605, 3607)),
        ("start;end", "2024-05-01 06:30;2024-05-01 06:31", "a date", {}, None),
        ("start;end", "6:30 PM;6:35 PM", "time of day", {}, None),
        ("start;end", "58.5;59.5", "source recording", {}, None),
        ("start;end", "400;600", "time_unit", {"time_unit": "ms"}, (0.4, 0.6)),
        ("onset", "0.4", "no matching start or end", {"time_unit": "s"}, (0.4, None)),
        ("start;begin;end", "0;0.4;0.6", "several", {"start_column": "begin"}, (0.4, 0.6)),
        ("start_min;start_sec", "0;0.4", "several", {}, None),
        (
            "song_start;song_end",
            "0.4;0.6",
            "positions in the files",
            {"start_column": "song_start", "end_column": "song_end"},
            (0.4, 0.6),
        ),
    ],
)
def test_ambiguous_times_are_rejected_until_options_resolve_them(
    tmp_path, header, row, message, options, time_range
):
    (problem,) = read_rows(tmp_path, header, row).problems
    assert problem.is_fatal and message in problem.message and "whole_files" in problem.message
    assert get_time_ranges(read_rows(tmp_path, header, row, whole_files=True)) == [(None, None)]
    if options:
        assert get_time_ranges(read_rows(tmp_path, header, row, **options)) == [time_range]


def test_decimal_mark_is_inferred_from_other_cells(tmp_path):
    listing = read_rows(tmp_path, "start;end", "0,5;1,234", "2;1.234,5", time_unit="s")
    assert get_time_ranges(listing) == [(0.5, 1.234), (2, 1234.5)]
    (problem,) = read_rows(tmp_path, "start;end", "0,5;1.234", time_unit="s").problems
    assert problem.kind == "bad_times"


def test_renamed_urbansound8k_table_is_rejected_for_its_source_times(tmp_path):
    write_dataset("urbansound8k", tmp_path)
    rows = [f"{path},{i % 2},{i},{i + 0.5}" for i, path in enumerate(tmp_path.rglob("*.wav"))]
    (tmp_path / "renamed.csv").write_text("\n".join(["file,class,start,end", *rows]))
    with pytest.raises(UserError, match="source recording"):
        load_corpus(str(tmp_path / "renamed.csv"), DataOptions(skip_bad_files=True))
