"""Gaps and late starts keep their position, and other timestamp offsets change no sample."""

import io
import itertools
import struct
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st

from asc_jax.data.audio import containers, timestamps
from asc_jax.data.audio.metering import Meter
from asc_jax.data.audio.reading import probe_audio, verify_audio
from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus
from tests.data import layouts
from tests.data.recordings import encode_audio, mux_with_gaps, read_samples

RATE_HZ = 48000
FORMATS = [
    ("matroska", "aac"),
    ("matroska", "flac"),
    ("webm", "libopus"),
    ("mp4", "aac"),
    ("mpegts", "mp2"),
    ("mpeg", "mp2"),
    ("ogg", "libopus"),
    ("flv", "aac"),
    ("asf", "mp2"),
]


def make_noise(duration_s):
    return np.random.default_rng(0).normal(0, 0.1, duration_s * RATE_HZ)


def mux_noise(duration_s, *arguments, **options):
    return mux_with_gaps(make_noise(duration_s), *arguments, rate_hz=RATE_HZ, **options)


def decode_without_timestamps(content):
    with av.open(io.BytesIO(content)) as container:
        frames = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
    waveform = np.concatenate(frames)
    return waveform if waveform.dtype.kind == "f" else waveform / 2 ** (8 * waveform.itemsize - 1)


def read_with_warning(content):
    meter = Meter()
    return read_samples(io.BytesIO(content), RATE_HZ, meter=meter)[:, 0], meter.gap_warning


def find_silences_s(waveform):
    """Returns `[runs, 2]`: the start and end of each run of exact zeros longer than 0.1 s."""
    runs = np.flatnonzero(np.diff(np.r_[False, waveform == 0, False])).reshape(-1, 2) / RATE_HZ
    return runs[runs[:, 1] - runs[:, 0] > 0.1]


def assert_same_nonzero_samples(waveform, content):
    expected = decode_without_timestamps(content)
    np.testing.assert_array_equal(waveform[waveform != 0], expected[expected != 0])


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_gaps_are_zeros_at_the_container_time(container, codec):
    options = {"page_duration": "20000"} if container == "ogg" else {}  # one timestamp per page
    content = mux_noise(7, container, codec, {3: 15, 5: 15.5}, **options)
    waveform, warning = read_with_warning(content)
    np.testing.assert_allclose(find_silences_s(waveform), [[3, 18], [20, 20.5]], atol=0.1)
    assert_same_nonzero_samples(waveform, content)
    assert "has a gap with no audio from 3." in warning
    audio_info, is_truncated = verify_audio(io.BytesIO(content))
    assert audio_info.duration_s == len(waveform) / RATE_HZ == pytest.approx(22.5, abs=0.05)
    assert not is_truncated


@pytest.mark.parametrize("origin_s", [0, 1000])
@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_audio_that_starts_after_the_video_keeps_its_delay(container, codec, origin_s):
    content = mux_noise(2, container, codec, {0: 12}, video_s=14, origin_s=origin_s)
    waveform, warning = read_with_warning(content)
    np.testing.assert_allclose(find_silences_s(waveform), [[0, 12]], atol=0.05)
    assert_same_nonzero_samples(waveform, content)
    assert "from 0.00 to" in warning


def test_estimated_avi_timestamps_create_no_gaps():
    content = mux_with_gaps(make_noise(1), "avi", "aac", {}, rate_hz=8000)
    np.testing.assert_array_equal(
        read_samples(io.BytesIO(content), 8000)[:, 0], decode_without_timestamps(content)
    )


def test_avi_track_start_field_is_a_delay():
    content = bytearray(mux_noise(1, "avi", "pcm_s16le", {}, video_s=4))
    struct.pack_into("<I", content, content.index(b"auds") + 28, 2 * RATE_HZ)
    np.testing.assert_allclose(find_silences_s(read_with_warning(content)[0]), [[0, 2]], atol=1e-3)


def test_empty_mp4_edit_is_a_gap():
    content = mux_noise(4, "mp4", "alac", {}, movie_timescale="1000")
    edits = [(2048, 0), (5000, -1), (1952, round(2.048 * RATE_HZ))]
    entries = b"".join(struct.pack(">IiI", *edit, 1 << 16) for edit in edits)
    start = content.rindex(b"elst") + 8
    content = bytearray(content[:start] + struct.pack(">I", 3) + entries + content[start + 16 :])
    for name in (b"moov", b"trak", b"edts", b"elst"):
        index = content.rindex(name) - 4
        struct.pack_into(">I", content, index, int.from_bytes(content[index : index + 4]) + 24)
    waveform, _ = read_with_warning(content)
    np.testing.assert_allclose(find_silences_s(waveform), [[2.048, 7.048]], atol=1e-3)
    assert len(waveform) == 9 * RATE_HZ


@pytest.mark.parametrize("case", ["default", "origin", "jitter", "video"])
@pytest.mark.parametrize(("container", "codec"), [*FORMATS, ("ogg", "flac")])
def test_files_without_gaps_decode_to_the_same_samples(container, codec, case):
    rng = np.random.default_rng(0)
    content = mux_noise(
        3,
        container,
        codec,
        (lambda time_s: rng.uniform(0, 0.015) + 0.04 * np.sin(time_s)) if case == "jitter" else {},
        video_s=3 * (case == "video"),
        origin_s=500 * (case == "origin"),
    )
    waveform, warning = read_with_warning(content)
    np.testing.assert_array_equal(waveform, decode_without_timestamps(content))
    assert not warning


def test_captured_and_chained_ogg_streams_have_no_gaps():
    content = encode_audio(make_noise(6), "OGG", rate_hz=RATE_HZ)
    pages = [b"OggS" + page for page in content.split(b"OggS")[1:]]
    capture = b"".join(pages[:2] + pages[len(pages) // 2 :])
    for variant in (capture, content + content, capture + content):
        waveform, warning = read_with_warning(variant)
        assert not warning and not len(find_silences_s(waveform))
    content_with_missing_page = b"".join(pages[:5] + pages[6:])
    assert verify_audio(io.BytesIO(content_with_missing_page)) == ((RATE_HZ, 1, 6), True)


@pytest.mark.parametrize(("container", "codec"), [FORMATS[index] for index in (1, 2, 4, 6)])
def test_time_range_matches_a_slice_of_the_full_audio(tmp_path, monkeypatch, container, codec):
    path = tmp_path / "audio"
    path.write_bytes(mux_noise(14, container, codec, {0: 1, 4: 9, 9: 12}, video_s=1))
    full_audio = read_samples(io.BytesIO(path.read_bytes()), RATE_HZ)
    for min_seek_s in (100, 2):  # without and with the seek index
        monkeypatch.setattr(containers, "MIN_SEEK_S", min_seek_s)
        for start_s in (0.5, 4.5, 11, 12.5, 17.5, 18.03, 19, 20.5, 24):
            actual = read_samples(path, RATE_HZ, start_s=start_s, end_s=start_s + 1)
            expected = full_audio[round(start_s * RATE_HZ) :][:RATE_HZ]
            np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("container", "shift_s"), [("matroska", 1e5), ("matroska", 1e9), ("mpegts", 20_000)]
)
def test_implausible_jump_is_ignored_and_reported(container, shift_s):
    content = mux_noise(2, container, "aac", {1: shift_s})
    waveform, warning = read_with_warning(content)
    np.testing.assert_array_equal(waveform, decode_without_timestamps(content))
    assert "timestamps that jump by +" in warning


def test_gap_after_a_clock_restart_keeps_its_duration():
    content = mux_noise(3, "mpegts", "mp2", {}) + mux_noise(13, "mpegts", "mp2", {12: 1})
    waveform, _ = read_with_warning(content)
    np.testing.assert_allclose(find_silences_s(waveform), [[15, 16]], atol=0.05)


def test_long_gap_is_read_in_bounded_memory():
    file = io.BytesIO(mux_noise(2, "matroska", "aac", {1: 1800}))
    tracemalloc.start()
    duration_s, peak_bytes = probe_audio(file).duration_s, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert duration_s == pytest.approx(1802, abs=0.05) and peak_bytes < 2e7  # of 346 MB


def fill_gaps(offsets, frame_length=800):
    """Returns the jumps and the samples of frames at 8 kHz that hold their 1-based index."""
    frames = [
        timestamps.TimedFrame(
            np.full((frame_length, 1), index + 1.0),
            index * frame_length,
            index * frame_length + offset,
        )
        for index, offset in enumerate(offsets)
    ]
    jumps = []
    blocks = timestamps.detect_jumps(frames, jumps, rate_hz=8000, clock_may_restart=False)
    return jumps, list(timestamps.insert_gaps(blocks, jumps, 0))


@given(st.lists(st.integers(-(2**62), 2**62) | st.integers(-(10**8), 10**8), max_size=300))
def test_arbitrary_timestamps_preserve_samples_and_add_bounded_silence(offsets):
    _, blocks = fill_gaps(offsets)
    audio = [block[0, 0] for block in blocks if len(block) and block[0, 0]]
    assert audio == list(range(1, len(offsets) + 1))
    assert 0 <= sum(map(len, blocks)) - 800 * len(offsets) <= timestamps.MAX_TOTAL_GAP_S * 8000


@given(st.lists(st.sampled_from([0, 0, 0, 300, 5000, 70_000]), min_size=1, max_size=40))
def test_each_frame_starts_within_the_tolerance_of_its_timestamp(gap_lengths):
    offsets = list(itertools.accumulate(gap_lengths))
    waveform = np.concatenate(fill_gaps(offsets)[1])[:, 0]
    for index, offset in enumerate(offsets):
        assert 0 <= 800 * index + offset - np.argmax(waveform == index + 1) <= 2048


@given(st.integers(-(10**7), 10**7), st.integers(1, 60))
def test_transient_corrupt_timestamps_create_no_jump(offset, frame_count):
    assert fill_gaps([0] * 5 + [offset] * frame_count + [0] * 5)[0] == []


def test_table_time_ranges_use_container_time_and_report_gaps(tmp_path):
    (tmp_path / "gap.mkv").write_bytes(mux_noise(4, "matroska", "flac", {2: 15}))
    soundfile.write(tmp_path / "reference.wav", make_noise(1), RATE_HZ)
    rows = [("filename", "label", "start_s", "end_s"), ("reference.wav", "b", 0, 1)]
    rows += [("gap.mkv", "a", 1, 3), ("gap.mkv", "a", 18, 19)]
    table = layouts.write_rows(tmp_path / "clips.csv", rows, ",")
    inspection = inspect_corpus(str(table), DataOptions(skip_bad_files=True))
    assert [clip.duration_s for clip in inspection.corpus.clips] == [1, 2, 1]
    (problem,) = [problem for problem in inspection.problems if problem.kind == "gap"]
    assert "line 3: 'gap.mkv' has a gap with no audio from 2.0" in problem.message
    assert not problem.is_fatal
    last_second = read_samples(tmp_path / "gap.mkv", RATE_HZ, start_s=18, end_s=19)[:, 0]
    assert np.correlate(make_noise(4)[3 * RATE_HZ - 48 :], last_second[:9000])[:97].max() > 80
