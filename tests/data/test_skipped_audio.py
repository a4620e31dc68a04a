"""Voice memos are decoded, and audio with an unsupported suffix is reported."""

import os

import av
import numpy as np
import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus, load_corpus
from asc_jax.data.sources import file_lookup
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.errors import UserError
from tests.data import layouts
from tests.data.recordings import RATE_HZ, STEREO_WAVEFORM, encode_audio, mux_audio, read_samples


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def test_voice_memo_with_an_unsupported_spatial_track_is_decoded(tmp_path):
    path = tmp_path / "memo.qta"
    with av.open(str(path), "w", "mov") as output:
        streams = [output.add_stream(codec, RATE_HZ, layout="stereo") for codec in ("alac", "aac")]
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(
                np.float32(STEREO_WAVEFORM).reshape(1, -1), "flt", "stereo"
            )
            frame.sample_rate, frame.pts = RATE_HZ, 0
            output.mux(stream.encode(frame) + stream.encode())
    path.write_bytes(path.read_bytes().replace(b"alac", b"apac"))
    (clip,) = find_audio([tmp_path])
    assert (
        np.std(read_samples(clip.path)[: len(STEREO_WAVEFORM)] - STEREO_WAVEFORM)
        < np.std(STEREO_WAVEFORM) / 4
    )


def test_only_decodable_skipped_files_are_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    audio_files = {
        "a/no_suffix": encode_audio(),
        "a/take.wav.bak": encode_audio(),
        "call.dat": mux_audio(STEREO_WAVEFORM, "mp3", "libmp3lame", id3v2_version="0"),
        "film.nut": mux_audio(STEREO_WAVEFORM, "nut", "pcm_s16le", include_video=True),
        "memo.xyz": mux_audio(STEREO_WAVEFORM, "ipod", "aac"),
    }
    other_files = {f"{index}.bin": rng.bytes(20_000) for index in range(20)} | {
        "README": b"Recorded in 2024.\n",
        "empty.dat": b"",
        "image.raw": b"P5 8 8 255\n" + bytes(64),
        "photo.jpg": b"\xff\xd8\xff\xe0" + rng.bytes(999),
        "silent.video": mux_audio(STEREO_WAVEFORM, "mp4", None, include_video=True),
        "playlist.dat": b"ffconcat version 1.0\nfile used.wav\n#\0",
        "used.wav": encode_audio(),
    }
    write_files(tmp_path, audio_files | other_files)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.dat")
    assert [clip.name for clip in find_audio(["."])] == ["used.wav"]
    (message,) = caplog.messages
    assert [name for name in audio_files | other_files if f"'{name}'" in message] == list(
        audio_files
    )


def test_detect_audio_limits_probes_of_sidecar_files(tmp_path, monkeypatch):
    rng, probed_paths, can_decode = np.random.default_rng(0), [], file_lookup._can_decode
    contents = {
        f"{index}.{suffix}": b"\0" + rng.bytes(99)
        for index in range(200)
        for suffix in ("bin", "png", "npy")
    }
    write_files(tmp_path, contents := contents | {"last.bin": encode_audio(file_format="FLAC")})
    monkeypatch.setattr(
        file_lookup, "_can_decode", lambda path: probed_paths.append(path) or can_decode(path)
    )
    assert list(file_lookup.detect_audio(tmp_path, contents)) == ["last.bin"]
    assert len(probed_paths) < 40


def test_skipped_audio_is_reported_unless_the_table_lists_it(tmp_path):
    write_files(tmp_path, {"park/1.rec": encode_audio()})
    with pytest.raises(UserError, match=r"(?s)no audio files.*'park/1\.rec'"):
        load_corpus(str(tmp_path), DataOptions())
    layouts.write_clip(tmp_path, "street/1.wav", 1)
    with pytest.raises(UserError, match=r"(?s)only one class.*'park/1\.rec'"):
        load_corpus(str(tmp_path), DataOptions())
    rows = [("filename", "label"), ("park/1.rec", "park"), ("street/1.wav", "street")]
    layouts.write_rows(tmp_path / "clips.csv", rows, ",")
    kinds = {problem.kind for problem in inspect_corpus(str(tmp_path), DataOptions()).problems}
    assert "skipped_audio" not in kinds
