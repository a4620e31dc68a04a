"""Compares decoded containers, incorrect headers and truncated files with the encoded samples."""

import errno
import http.server
import io
import struct
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile

from asc_jax.data.audio import containers
from asc_jax.data.audio.reading import probe_audio, read_blocks, read_sample_rate, verify_audio
from asc_jax.data.sources.file_lookup import AUDIO_SUFFIXES
from asc_jax.errors import UserError
from tests.data.recordings import RATE_HZ, STEREO_WAVEFORM, encode_audio, mux_audio, read_samples

FORMATS = {
    "flac": ("flac", "flac"),
    "oga": ("ogg", "flac"),
    "mka": ("matroska", "flac"),
    "caf": ("caf", "pcm_s24be"),
    "alac.caf": ("caf", "alac"),
    "alac.m4a": ("ipod", "alac"),
    "w64": ("w64", "pcm_f32le"),
    "wide.wav": ("wav", "pcm_s64le"),
    "au": ("au", "pcm_s16be"),
    "wv": ("wv", "wavpack"),
    "avi": ("avi", "pcm_s16le"),
    "lossy.m4a": ("ipod", "aac"),
    "lossy.mp4": ("mp4", "aac"),
    "lossy.mkv": ("matroska", "libopus"),
    "lossy.webm": ("webm", "libopus"),
    "lossy.opus": ("ogg", "libopus"),
    "lossy.mp3": ("mp3", "libmp3lame"),
}


def generate_chirps(duration_s, rate_hz=RATE_HZ):
    """Returns an aperiodic signal, in which a shift of one sample is detectable."""
    time_s = np.arange(duration_s * rate_hz)[:, None] / rate_hz
    return 0.3 * np.sin(2 * np.pi * (np.array([700, 1100]) * time_s + 90 * np.sin(0.9 * time_s)))


def encode_by_suffix(suffix, samples):
    if suffix == "lossy.mp3":
        return encode_audio(samples, "MP3")
    has_video = suffix.endswith(("mp4", "mkv", "avi"))
    return mux_audio(samples, *FORMATS[suffix], include_video=has_video)


@pytest.mark.parametrize("suffix", FORMATS)
def test_container_decodes_to_the_encoded_samples(tmp_path, suffix):
    waveform, path = generate_chirps(2), tmp_path / f"a.{suffix}"
    path.write_bytes(encode_by_suffix(suffix, waveform))
    assert path.suffix in AUDIO_SUFFIXES
    audio_info, is_truncated = verify_audio(path)
    assert 2 <= audio_info.duration_s < 2.002 and not is_truncated
    samples = read_samples(path)
    assert np.std(samples[: len(waveform)] - waveform) < (0.02 if "lossy" in suffix else 2e-5)
    np.testing.assert_array_equal(read_samples(io.BytesIO(path.read_bytes())), samples)
    np.testing.assert_array_equal(read_samples(path.rename(tmp_path / "misnamed.wav")), samples)


@pytest.mark.parametrize("suffix", [*FORMATS, "lossy.aac", "lossy.ogg", "bare.mp3"])
def test_segment_matches_a_slice_and_uses_the_seek_index(tmp_path, monkeypatch, suffix):
    waveform, path = generate_chirps(24), tmp_path / f"a.{suffix}"
    extra_encoders = {
        "lossy.aac": lambda: mux_audio(waveform, "adts", "aac"),
        "lossy.ogg": lambda: encode_audio(waveform, "OGG"),
        "bare.mp3": lambda: mux_audio(waveform, "mp3", "libmp3lame", write_xing="0"),
    }
    path.write_bytes(
        extra_encoders[suffix]() if suffix in extra_encoders else encode_by_suffix(suffix, waveform)
    )
    monkeypatch.setattr(containers, "MIN_NOISE_CODEC_SEEK_S", 10)
    packets, decode_packet = [], containers.ContainerDecoder._decode_packet

    def record_packet(self, packet):
        packets.append(packet)
        return decode_packet(self, packet)

    monkeypatch.setattr(containers.ContainerDecoder, "_decode_packet", record_packet)
    rate_hz = read_sample_rate(path)
    full_audio = read_samples(io.BytesIO(path.read_bytes()), rate_hz)
    total_packet_count = len(packets)
    for index, start_s in enumerate([15, 23.7, *np.random.default_rng(0).uniform(0, 23, 4)]):
        packets.clear()
        segment = read_samples(path, rate_hz, start_s=start_s, end_s=start_s + 0.5)
        expected = full_audio[round(start_s * rate_hz) : round((start_s + 0.5) * rate_hz)]
        # AAC's noise substitution differs after a seek. A one-sample shift gives an error of 0.1.
        has_noise_substitution = suffix in ("lossy.m4a", "lossy.mp4", "lossy.aac")
        np.testing.assert_allclose(segment, expected, atol=5e-3 if has_noise_substitution else 1e-6)
        assert not index or start_s < 10 or len(packets) < total_packet_count / 2
    with pytest.raises(UserError, match="no audio at 30 s"):
        read_samples(path, start_s=30)


@pytest.mark.parametrize("file_format", ["OGG", "MP3", "FLAC"])
@pytest.mark.parametrize("sample_count", [1, 900, 8000, 16000, 32005, 99_000])
@pytest.mark.parametrize("level", [0, 0.1])
def test_samples_and_durations_match_libsndfile(file_format, sample_count, level):
    file = io.BytesIO(
        encode_audio(np.random.default_rng(0).normal(0, level, sample_count), file_format)
    )
    assert verify_audio(file) == ((RATE_HZ, 1, sample_count / RATE_HZ), False)
    np.testing.assert_allclose(
        read_samples(file), soundfile.read(file, always_2d=True)[0], atol=1e-5
    )


def test_seek_index_is_rebuilt_for_a_changed_file(tmp_path):
    for waveform in (generate_chirps(14), generate_chirps(17)[RATE_HZ:]):
        (tmp_path / "a.flac").write_bytes(encode_audio(waveform, "FLAC"))
        samples = read_samples(tmp_path / "a.flac", start_s=12)
        np.testing.assert_allclose(samples, waveform[12 * RATE_HZ :], atol=1e-4)


def test_decoding_memory_is_bounded():
    file = io.BytesIO(encode_audio(np.zeros((300 * RATE_HZ, 2), np.int16), "FLAC"))
    tracemalloc.start()
    sample_count = sum(map(len, read_blocks(file, rate_hz=RATE_HZ)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 300 * RATE_HZ and peak_bytes < 5e6  # the entire audio is 38 MB


@pytest.mark.parametrize("container", ["wav", "w64", "aiff", "caf", "au", "flac", "matroska"])
def test_streamed_files_are_read_completely(container):
    codec = {"wav": "pcm_s16le", "w64": "pcm_s16le", "flac": "flac"}.get(container, "pcm_s16be")
    file = io.BytesIO(mux_audio(STEREO_WAVEFORM, container, codec, is_streamed=True))
    assert verify_audio(file) == ((RATE_HZ, 2, 2.0), False)
    np.testing.assert_allclose(read_samples(file), STEREO_WAVEFORM, atol=1e-4)


def encode_with_understated_size(file_format, subtype, endian):
    content = bytearray(encode_audio(STEREO_WAVEFORM, file_format, subtype, endian=endian))
    if file_format == "FLAC":
        content[18:42] = (int.from_bytes(content[18:26]) - RATE_HZ).to_bytes(8) + bytes(16)
        return bytes(content)
    # The header of a shorter file, as after a recorder's crash.
    start = content.index(b"SSND" if file_format == "AIFF" else b"data")
    start += {"W64": 24, "CAF": 12}.get(file_format, 8)
    header = encode_audio(STEREO_WAVEFORM[:4096], file_format, subtype, endian=endian)[:start]
    return header + content[start:]


@pytest.mark.parametrize(
    ("file_format", "subtype", "endian"),
    [
        *[
            (file_format, "PCM_16", None)
            for file_format in ("WAV", "RF64", "AIFF", "W64", "CAF", "FLAC")
        ],
        ("WAV", "PCM_24", "BIG"),
        ("WAV", "IMA_ADPCM", None),
        ("WAVEX", "FLOAT", None),
        ("AIFF", "PCM_16", "LITTLE"),
        ("AIFF", "FLOAT", None),
    ],
)
def test_file_with_understated_length_is_read_completely(file_format, subtype, endian):
    expected = soundfile.read(
        io.BytesIO(encode_audio(STEREO_WAVEFORM, file_format, subtype, endian=endian))
    )[0]
    file = io.BytesIO(encode_with_understated_size(file_format, subtype, endian))
    np.testing.assert_allclose(read_samples(file), expected, atol=1e-7)
    assert not verify_audio(file)[1]


def make_chunk(name, size):
    return name + struct.pack("<I", size) + np.random.default_rng(0).bytes(size)


@pytest.mark.parametrize("declared_size", ["correct", "understated"])
@pytest.mark.parametrize(
    "tail",
    [
        make_chunk(b"LIST", 5000),
        make_chunk(b"bext", 602) + make_chunk(b"id3 ", 40_000),
        b"ID3\3\0" + bytes(range(256)) * 20,
        b"TAG" + b"x" * 125,
    ],
    ids=lambda tail: str(tail[:3]),
)
def test_trailing_tags_are_not_decoded_as_samples(declared_size, tail):
    if declared_size == "understated":
        files = [encode_with_understated_size("WAV", "PCM_16", None) + tail]
    else:
        gaps = (b"", b"\0", bytes(4), bytes(3000), b"\x91\x07\xee", make_chunk(b"abcd", 3000))
        files = [encode_audio() + gap + tail for gap in gaps]
    for content in files:
        assert verify_audio(io.BytesIO(content)) == ((RATE_HZ, 2, 2.0), False)


def test_samples_that_resemble_a_chunk_header_are_decoded():
    content = bytearray(encode_with_understated_size("WAV", "PCM_16", None))
    content[44 + 4 * 4096 : 52 + 4 * 4096] = b"abcd" + struct.pack("<I", 100)
    assert probe_audio(io.BytesIO(content)).duration_s == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
@pytest.mark.parametrize("file_format", ["WAV", "AIFF"])
@pytest.mark.parametrize("declared_size", ["wrapped", 0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_file_over_4_gib_is_read_completely(tmp_path, file_format, declared_size):
    content, path = encode_audio(file_format=file_format), tmp_path / f"long.{file_format}"
    gap = 2**32 + 4 * RATE_HZ
    start = len(content) - 4 * len(STEREO_WAVEFORM)
    offset, byte_order = (start - 4, "little") if file_format == "WAV" else (start - 12, "big")
    if declared_size == "wrapped":
        declared_size = (int.from_bytes(content[offset : offset + 4], byte_order) + gap) % 2**32
    with path.open("wb") as file:
        file.write(
            content[:offset] + declared_size.to_bytes(4, byte_order) + content[offset + 4 : start]
        )
        file.seek(gap, io.SEEK_CUR)
        file.write(content[start:] + b"ID3 " + (2000).to_bytes(4, byte_order) + b"x" * 2000)
    audio_info, is_truncated = verify_audio(path)
    assert audio_info.duration_s == pytest.approx(gap / 4 / RATE_HZ + 2, abs=1e-6)
    assert is_truncated is False
    np.testing.assert_allclose(
        read_samples(path, start_s=gap / 4 / RATE_HZ), STEREO_WAVEFORM, atol=1e-4
    )


@pytest.mark.parametrize("fraction", [0.5, 0.93])
@pytest.mark.parametrize(
    "file_format",
    [
        *("WAV", "AIFF", "RF64", "FLAC", "OGG", "MP3", "W64", "CAF", "AU", "NIST", "mp4", "wma"),
        *("oga", "mka", "avi", "wv", "lossy.webm", "lossy.opus", "lossy.mkv"),
    ],
)
def test_truncated_file_is_decoded_up_to_the_truncation(file_format, fraction):
    waveform = generate_chirps(6) + np.random.default_rng(0).normal(0, 0.02, (6 * RATE_HZ, 2))
    if file_format == "mp4":
        content = mux_audio(
            waveform, "mp4", "aac", movflags="frag_keyframe", frag_duration="1000000"
        )
    elif file_format == "wma":
        content = mux_audio(waveform, "asf", "pcm_s16le")
    elif file_format in FORMATS:
        content = encode_by_suffix(file_format, waveform)
    else:
        content = encode_audio(waveform, file_format)
    full_file, file = io.BytesIO(content), io.BytesIO(content[: int(fraction * len(content))])
    audio_info, is_truncated = verify_audio(file)
    assert is_truncated
    assert not verify_audio(full_file)[1]
    assert 6 * fraction - 1.6 < audio_info.duration_s < 6
    samples = read_samples(file, audio_info.rate_hz)[:-4096]
    np.testing.assert_allclose(
        samples, read_samples(full_file, audio_info.rate_hz)[: len(samples)], atol=1e-6
    )


@pytest.mark.parametrize("file_format", ["FLAC", "OGG"])
def test_mid_file_corruption_is_reported(file_format):
    content = bytearray(
        encode_audio(np.random.default_rng(0).normal(0, 0.1, 8 * RATE_HZ), file_format)
    )
    content[len(content) // 2] ^= 0x10
    assert verify_audio(io.BytesIO(content))[1]


@pytest.mark.parametrize("file_format", ["FLAC", "OGG", "MP3"])
def test_trailing_tag_is_not_reported_as_corruption(file_format):
    file = io.BytesIO(encode_audio(file_format=file_format) + b"TAG" + b"caf\xe9".ljust(125))
    assert verify_audio(file) == ((RATE_HZ, 2, 2.0), False)


def test_non_utf8_metadata_is_ignored():
    content = mux_audio(STEREO_WAVEFORM, "flac", "flac").replace(b"=Lavf", b"=\xe9\xff\xe9f")
    assert verify_audio(io.BytesIO(content)) == ((RATE_HZ, 2, 2.0), False)


def test_chained_ogg_streams_are_read_sequentially(tmp_path):
    streams = [io.BytesIO(), io.BytesIO()]
    for file, level in zip(streams, (0.1, 0.9), strict=True):  # the levels have different codebooks
        soundfile.write(file, generate_chirps(8), RATE_HZ, format="OGG", compression_level=level)
    (tmp_path / "a.ogg").write_bytes(b"".join(file.getvalue() for file in streams))
    samples = read_samples(tmp_path / "a.ogg")
    np.testing.assert_allclose(
        samples, np.concatenate([read_samples(file) for file in streams]), atol=1e-6
    )
    np.testing.assert_array_equal(
        read_samples(tmp_path / "a.ogg", start_s=14), samples[14 * RATE_HZ :]
    )


def test_sample_rate_change_preserves_the_duration():
    content = encode_audio(generate_chirps(2), "MP3") + encode_audio(
        generate_chirps(2, 24000)[:, 0], "MP3", rate_hz=24000
    )
    assert probe_audio(io.BytesIO(content)) == (RATE_HZ, 2, pytest.approx(4, abs=0.25))


def test_playlists_are_rejected_without_opening_their_targets(tmp_path, monkeypatch):
    class ConnectionLogger(http.server.BaseHTTPRequestHandler):
        def handle(self):
            connections.append(self.client_address)

    connections = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encode_audio(file_format="MP3"))
    with http.server.HTTPServer(("127.0.0.1", 0), ConnectionLogger) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/other.mp3"
        for target in ("other.mp3", tmp_path / "other.mp3", address):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for text in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                for name in ("list.m3u8", "list.mp3"):
                    (tmp_path / name).write_text(text)
                    for source in (name, io.BytesIO(text.encode())):
                        with pytest.raises(UserError, match="is a playlist"):
                            read_samples(source)
        for name in (address, "concat:other.mp3", "file:other.mp3"):
            with pytest.raises(UserError, match="does not exist"):
                read_samples(name)
        server.shutdown()
    assert not connections


def test_wav_and_help_do_not_load_ffmpeg(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.wav").write_bytes(encode_audio())
    for arguments in (["--help"], ["inspect", str(tmp_path)]):
        program = "from asc_jax.cli.main import run; run()"
        command = [sys.executable, "-X", "importtime", "-c", program, *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.stdout and "asc_jax.cli" in process.stderr and " av\n" not in process.stderr


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from libsndfile
@pytest.mark.parametrize("file_format", ["FLAC", "OGG", "WAV"])
@pytest.mark.parametrize("fraction", [0.001, 0.4])
def test_io_error_is_not_reported_as_truncation(file_format, fraction):
    content = encode_audio(
        np.random.default_rng(0).uniform(-0.5, 0.5, (60 * RATE_HZ, 2)), file_format
    )

    class FailingFile(io.BytesIO):
        def read(self, size):
            if size > 256 and self.tell() <= fraction * len(content) < self.tell() + size:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    with pytest.raises(UserError, match="cannot be read"):
        read_samples(FailingFile(content))
