import struct
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st

from asc_jax.data.audio import read_start_time
from asc_jax.errors import UserError

AUDIOMOTH_COMMENT = "Recorded at 21:00:05 06/05/2024{} by AudioMoth 24F3190361DA539A at medium gain"


def write_wav(path, chunks=(), comment=""):
    """Writes a WAV file with `chunks`, pairs of an ID and its content, after the samples."""
    with soundfile.SoundFile(path, "w", 8000, 1) as file:
        if comment:
            file.comment = comment
        file.write(np.zeros(80))
    if chunks:
        content = path.read_bytes()[8:]
        for chunk_id, data in chunks:
            content += chunk_id + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
        path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)
    return path


def make_bext(text):
    return b"bext", bytes(320) + text + bytes(264)


def read_iso_time(path, **options):
    start_time = read_start_time(path, **options)
    return start_time and start_time.time.isoformat()


@pytest.mark.parametrize(
    "name, expected",
    [
        ("20240506_060007.WAV", "2024-05-06T06:00:07"),
        ("S4A09876_20240506_060007.wav", "2024-05-06T06:00:07"),
        ("SM3_0+1_20240506$060007.wav", "2024-05-06T06:00:07"),
        ("site01_02_20240506060007.flac", "2024-05-06T06:00:07"),
        ("2024-05-06 at 6.wav", None),
        ("2024-05-06 at 06.00.07 PM.m4a", "2024-05-06T18:00:07"),
        ("2024-05-06_06-30.mp3", "2024-05-06T06:30:00"),
        ("20240506_060007Z.wav", "2024-05-06T06:00:07+00:00"),
        ("20240506T060007+1000_REC.wav", "2024-05-06T06:00:07+10:00"),
        ("20240506T060007-0330.wav", "2024-05-06T06:00:07-03:30"),
        ("20240506_060007_UTC+2.wav", "2024-05-06T06:00:07+02:00"),
        ("20240506_060007_zoo.wav", "2024-05-06T06:00:07"),
        ("20240506_0600-0700.wav", "2024-05-06T06:00:00"),
        *[(name, None) for name in ("06052024_060007.wav", "20102012_060007.wav", "20240506.wav")],
        *[(name, None) for name in ("06-05-2024-06-10-15-01.wav", "240506_060007.wav")],
        *[(name, None) for name in ("67.200506060007.wav", "20241306_060007.wav", "1-100032.wav")],
    ],
)
def test_file_name_is_parsed_only_in_year_first_order(name, expected):
    assert read_iso_time(name) == expected


@given(
    st.datetimes(datetime(1970, 1, 1), datetime(2068, 1, 1)),
    st.sampled_from(["%Y%m%d_%H%M%S", "%Y-%m-%dT%H-%M-%S", "%Y_%m_%d %H.%M.%S"]),
    st.sampled_from(["%d%m%Y_%H%M%S", "%m-%d-%Y-%H-%M-%S", "%y%m%d%H%M%S", "%d.%m.%Y/%H%M%S"]),
)
def test_formatted_time_round_trips_and_field_order_is_never_inferred(
    time, iso_format, ambiguous_format
):
    time = time.replace(microsecond=0)
    assert read_start_time(f"pond_{time:{iso_format}}.wav").time == time
    name = f"pond_{time:{ambiguous_format}}.wav"
    assert read_start_time(name) is None
    assert read_start_time(name, time_format=ambiguous_format).time == time


@pytest.mark.parametrize("suffix", [".wav", ".flac"])
@pytest.mark.parametrize(
    "zone, offset",
    [("", ""), (" (UTC)", "+00:00"), (" (UTC-4)", "-04:00"), (" (UTC+5:30)", "+05:30")],
)
def test_audiomoth_comment_is_day_first(zone, offset, suffix, tmp_path):
    path = write_wav(tmp_path / f"5E90A4D4{suffix}", comment=AUDIOMOTH_COMMENT.format(zone))
    assert read_iso_time(path) == f"2024-05-06T21:00:05{offset}"


@pytest.mark.parametrize(
    "chunk, expected",
    [
        ((b"guan", b"GUANO|Version:1.0\nTimestamp: 2024-05-06T21:00:05Z\n"), "21:00:05+00:00"),
        ((b"guan", b"GUANO|Version:1.0\nTimestamp:2024-05-06 21:00:05-4:00"), "21:00:05-04:00"),
        ((b"guan", b"Timestamp: 2024-05-06T21:00:05.250\r\nMake: x\0"), "21:00:05.250000"),
        ((b"guan", b"WA|Timestamp: 2024-05-06T21:00:05\nTimestamp: 06/05/2024"), None),
        (make_bext(b"2024-05-0621:00:05"), "21:00:05"),
        (make_bext(b"2024:05:0621.00.05"), "21:00:05"),
        (make_bext(b"06-05-202421:00:05"), None),
        (make_bext(b"0000-00-0000:00:00"), None),
    ],
)
def test_wav_chunks_provide_the_start_time(chunk, expected, tmp_path):
    path = write_wav(tmp_path / "take.wav", [(b"odd ", b"x"), chunk])
    assert read_iso_time(path) == (expected and f"2024-05-06T{expected}")


def test_time_sources_follow_precedence_and_warn_on_conflict(tmp_path):
    comment = AUDIOMOTH_COMMENT.format(" (UTC+2)")
    expected_time = datetime(2024, 5, 6, 21, 0, 5, tzinfo=timezone(timedelta(hours=2)))
    path = write_wav(tmp_path / "20240506_190005.wav", comment=comment)
    assert read_start_time(path) == (expected_time, "AudioMoth", "")
    path = write_wav(tmp_path / "20240506_190705.wav", comment=comment)
    assert "19:07:05 according to its file name" in read_start_time(path).warning
    assert read_iso_time(path, time_format="%Y%m%d_%H%M%S") == "2024-05-06T19:07:05"
    path = write_wav(tmp_path / "20240506_060000.wav", [make_bext(b"2025-01-0112:00:00")])
    assert read_start_time(path)[:2] == (datetime(2024, 5, 6, 6), "file name")


def test_recorder_time_zone_applies_only_to_a_naive_time():
    expected = datetime(2024, 5, 6, 3, tzinfo=UTC)
    for name in ("20240506_060000.wav", "20240506_030000Z.wav"):
        for zone in ("Europe/Helsinki", "UTC+3", "+03:00"):
            assert read_start_time(name, recorder_time_zone=zone).time == expected


@pytest.mark.parametrize(
    "options, message",
    [
        ({"recorder_time_zone": "Europe/Helsinki"}, "daylight saving time skips or repeats"),
        ({"recorder_time_zone": "UTC+25"}, "not a time zone"),
        ({"recorder_time_zone": "../x"}, "not a time zone"),
        ({"time_format": "%H%M"}, "needs a year"),
        ({"time_format": "%Y%m%d_%H%m"}, "once"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        read_start_time("20241027_033000.wav", **options)


def test_raw_suffix_does_not_affect_the_start_time(tmp_path):
    path = write_wav(tmp_path / "a.wav", comment=AUDIOMOTH_COMMENT.format(" (UTC)"))
    assert read_iso_time(path.rename(tmp_path / "a.raw")) == "2024-05-06T21:00:05+00:00"
    (path := tmp_path / "20240506_070000.raw").write_bytes(bytes(100))
    assert read_iso_time(path) == "2024-05-06T07:00:00"
