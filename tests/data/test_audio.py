import io
import multiprocessing
import pickle
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, strategies as st

from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import probe_audio, read_blocks, verify_audio
from asc_jax.data.audio.windows import windows
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.errors import UserError
from tests.data.layouts import write_clip
from tests.data.recordings import RATE_HZ, STEREO_WAVEFORM, encode_audio, mux_audio, read_samples


@pytest.mark.parametrize(
    ("file_format", "subtype", "tolerance"),
    [
        ("WAV", "PCM_U8", 1e-2),
        ("WAV", "PCM_16", 1e-4),
        ("WAVEX", "PCM_24", 1e-6),
        ("WAV", "DOUBLE", 1e-7),
        ("FLAC", None, 1e-4),
        ("OGG", None, 0.1),
        ("MP3", None, 0.1),
    ],
)
def test_read_blocks_decodes_paths_and_file_objects(tmp_path, file_format, subtype, tolerance):
    path = tmp_path / f"a.{file_format[:4].removesuffix('E')}"
    path.write_bytes(encode_audio(STEREO_WAVEFORM, file_format, subtype))
    file = io.BytesIO(path.read_bytes())
    for source in (path, file):
        assert verify_audio(source) == (probe_audio(source), False) == ((RATE_HZ, 2, 2.0), False)
        np.testing.assert_allclose(read_samples(source), STEREO_WAVEFORM, atol=tolerance)
        segment = read_samples(source, start_s=0.5, end_s=0.75)
        np.testing.assert_allclose(segment, STEREO_WAVEFORM[8000:12000], atol=tolerance)
    assert file.tell() == 0


@pytest.mark.parametrize("file_format", ["WAV", "MP3"])
def test_blockwise_resampling_matches_one_shot_resampling(monkeypatch, file_format):
    content = encode_audio(file_format=file_format)
    expected = soxr.resample(
        soundfile.read(io.BytesIO(content), dtype="float32")[0], RATE_HZ, 22050
    )
    monkeypatch.setattr("asc_jax.data.audio.reading._MAX_BLOCK_SIZE", 3000)
    np.testing.assert_allclose(read_samples(io.BytesIO(content), 22050), expected, atol=1e-5)


@pytest.mark.parametrize("declared_size", [0, 4000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_wav_with_incorrect_size_is_read_completely(declared_size):
    content = encode_audio()
    file = io.BytesIO(content[:40] + struct.pack("<I", declared_size) + content[44:])
    assert verify_audio(file) == ((RATE_HZ, 2, 2.0), False)
    np.testing.assert_allclose(read_samples(file), STEREO_WAVEFORM, atol=1e-4)


@pytest.mark.parametrize("rate_hz", [8000, 22050, 44100])
def test_mp3_with_incorrect_length_is_read_completely(tmp_path, rate_hz):
    waveform = np.r_[np.random.default_rng(0).normal(0, 0.2, rate_hz), np.zeros(3 * rate_hz)]
    content = encode_audio(waveform, "MP3", rate_hz=rate_hz)
    content_without_info_frame = content[content.index(content[:2], content.index(b"LAME") + 36) :]
    tag = b"APETAGEX" + b"x" * 3000
    cases = [
        (content_without_info_frame, 4),
        (b"junk" + content_without_info_frame + tag, 4),
        (b"junk" + content + tag, 4),
        (content + content, 8),
    ]
    for variant, duration_s in cases:
        (tmp_path / "a.mp3").write_bytes(variant)
        audio_info, is_truncated = verify_audio(tmp_path / "a.mp3")
        assert duration_s <= audio_info.duration_s < 1.15 * duration_s and not is_truncated
        assert probe_audio(tmp_path / "a.mp3") == audio_info


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (encode_audio()[:44], "empty"),
        (b"words" * 100, "not a recording"),
        (encode_audio(file_format="FLAC")[:200], "truncated"),
        (mux_audio(STEREO_WAVEFORM, "ipod", "aac")[:5000], "truncated"),
        (mux_audio(STEREO_WAVEFORM, "mp4", None, include_video=True), "no audio track"),
        (encode_audio() * 2, "several files"),
        (encode_audio(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        (encode_audio(np.array([0, 1e30]), subtype="FLOAT"), "as large as"),
        (encode_audio(rate_hz=10), "rate of 10 Hz"),
        (encode_audio(np.zeros((100, 65))), "65 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_audio_error_names_the_file(tmp_path, content, message):
    (tmp_path / "bad.wav").write_bytes(content)
    for function in (read_samples, verify_audio):
        with pytest.raises(UserError, match=f"bad.wav' .*{message}"):
            function(tmp_path / "bad.wav")


def test_duration_limit_is_checked_from_the_header():
    content = bytearray(encode_audio(file_format="FLAC"))
    content[21] |= 0x07  # the high bits of the sample count
    with pytest.raises(UserError, match="48 hours"):
        probe_audio(io.BytesIO(content))


def test_audio_error_is_picklable_across_processes(tmp_path):
    with (
        multiprocessing.get_context("spawn").Pool(1) as pool,
        pytest.raises(UserError) as exception_info,
    ):
        pool.apply_async(probe_audio, [tmp_path / "missing.wav"]).get(60)
    error = pickle.loads(pickle.dumps(exception_info.value))
    assert (error.kind, str(error)) == ("missing", f"'{tmp_path / 'missing.wav'}' does not exist.")


def test_read_blocks_selects_one_channel():
    for source in (io.BytesIO(encode_audio()), Samples(STEREO_WAVEFORM, RATE_HZ)):
        np.testing.assert_allclose(
            read_samples(source, channel=2), STEREO_WAVEFORM[:, 1:], atol=1e-4
        )
        for channel in (0, 3):
            with pytest.raises(UserError, match="it has 2, counted from 1"):
                read_samples(source, channel=channel)


@pytest.mark.parametrize(
    "array", [np.int16([-32768, 16384]), np.int32([-(2**31), 2**30]), np.uint8([0, 192])]
)
def test_integer_samples_are_scaled_to_full_scale(array):
    assert read_samples(Samples(array, RATE_HZ)).tolist() == [[-1], [0.5]]


@pytest.mark.parametrize(
    ("array", "rate_hz", "message"),
    [
        (STEREO_WAVEFORM.T, RATE_HZ, "ambiguous"),
        (np.zeros((2, 2)), RATE_HZ, "ambiguous"),
        (np.zeros((9, 2, 2)), RATE_HZ, "ambiguous"),
        ([1, 2], RATE_HZ, "full scale"),
        (np.zeros(0), RATE_HZ, "empty"),
        (STEREO_WAVEFORM, None, "rate"),
        (STEREO_WAVEFORM, 44.1, "rate"),
        (STEREO_WAVEFORM, -1, "rate"),
    ],
)
def test_invalid_arrays_are_rejected(array, rate_hz, message):
    with pytest.raises(UserError, match=message):
        read_samples(Samples(array, rate_hz))


@given(st.integers(1, 50), st.sampled_from([8000, 44100, 192000]))
def test_resampling_short_audio_yields_at_least_one_sample(sample_count, rate_hz):
    samples = read_samples(Samples(np.ones(sample_count), rate_hz))
    assert len(samples) >= 1 and abs(len(samples) - sample_count * RATE_HZ / rate_hz) <= 1


@pytest.mark.parametrize("rate_hz", [RATE_HZ, 44100])
def test_read_blocks_does_not_prefetch_from_a_live_source(rate_hz):
    class InfiniteDecoder:
        name, rate_hz, channel_count, sample_count = "live", RATE_HZ, 2, None
        declared_duration_s, is_integer_pcm, is_truncated = 0, False, False
        jumps, block_count = (), 0

        def read_blocks(self, start, stop, block_size):
            while True:
                self.block_count += 1
                yield np.float32(STEREO_WAVEFORM)

    decoder = InfiniteDecoder()
    assert len(next(read_blocks(decoder, rate_hz=rate_hz))) > 1.9 * rate_hz
    assert decoder.block_count == 1


def test_threads_can_share_a_file_object():
    file = io.BytesIO(encode_audio())
    with ThreadPoolExecutor(4) as pool:
        for samples in pool.map(read_samples, [file] * 12):
            np.testing.assert_allclose(samples, STEREO_WAVEFORM, atol=1e-4)


def test_windowing_memory_is_bounded():
    samples = Samples(np.broadcast_to(np.int16(1), (RATE_HZ * 600, 2)), RATE_HZ)
    tracemalloc.start()
    window_count = sum(
        1 for _ in windows(read_blocks(samples, rate_hz=8000), window=8000, hop=8000)
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert window_count == 600 and peak_bytes < 30e6  # the entire audio is 77 MB as floats


@given(*[st.integers(1, max_value) for max_value in (200, 40, 60, 50)])
def test_windows_match_array_slices(sample_count, window, hop, block_size):
    samples = np.arange(sample_count)[:, None]
    starts = list(range(0, sample_count - window + 1, hop)) or [0]
    if starts[-1] + window < sample_count:
        starts.append(sample_count - window)
    blocks = (samples[start : start + block_size] for start in range(0, sample_count, block_size))
    actual = [(start, array.tolist()) for start, array in windows(blocks, window=window, hop=hop)]
    assert actual == [(start, samples[start : start + window].tolist()) for start in starts]


def test_find_audio_skips_hidden_files_and_link_cycles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/b/x.WAV", "in/a/x.WAV", "in/a/._x.wav", "in/.trash/y.wav"):
        write_clip(tmp_path, name, 0)
    (tmp_path / "in/memo.m4a").touch()
    (tmp_path / "in/notes.txt").touch()
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    names = [clip.name for clip in find_audio(["in", "missing.wav"])]
    assert names == ["in/a/x.WAV", "in/b/x.WAV", "in/memo.m4a", "missing.wav"]
