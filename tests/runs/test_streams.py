"""Streaming prediction matches `Model.timeline`, and yields each window once it is complete."""

import io
import itertools
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings, strategies as st

from asc_jax import UserError, load_model
from asc_jax.data.audio import reading
from asc_jax.data.audio.decoders import RawFormat
from asc_jax.data.audio.live import RAW_SUBTYPES, PipeDecoder
from tests.data import layouts
from tests.runs.harness import CLASSES, LAUNCH_SCRIPT, parse_table

RATE_HZ = 22050
WAVEFORM = np.concatenate(
    [
        layouts.generate_tone(index, index, RATE_HZ, channel_count=2, duration_s=0.45)
        for index in range(3)
    ]
)
CHUNK_SIZES = st.lists(st.integers(0, 9) | st.integers(0, 40_000), max_size=5).map(
    lambda sizes: [*sizes, 701]
)
LIST_CHUNK = b"LIST" + struct.pack("<I", 41) + b"INFOdata" + 33 * b"x" + b"\0"


@pytest.fixture(scope="module")
def model(get_trained_run):
    return load_model(get_trained_run("baseline"), fold=1)


def split_into_chunks(sequence, chunk_sizes):
    start = 0
    for size in itertools.cycle(chunk_sizes):
        if start >= len(sequence):
            return
        yield sequence[start : (start := start + size)]


def encode_wav(subtype="PCM_16", file_format="WAV", declared_size=None, waveform=WAVEFORM):
    """Returns WAV bytes. `declared_size` sets placeholder sizes, as a non-seekable writer does."""
    soundfile.write(file := io.BytesIO(), waveform, RATE_HZ, subtype, format=file_format)
    content = file.getvalue()
    if declared_size is None:
        return content
    data_offset, size_field = content.index(b"data"), struct.pack("<I", declared_size)
    return (
        content[:4]
        + size_field
        + content[8:data_offset]
        + LIST_CHUNK
        + b"data"
        + size_field
        + content[data_offset + 8 :]
    )


def decode_pipe(content, chunk_sizes=(4096,), raw_format=None):
    chunks = filter(None, split_into_chunks(content, chunk_sizes))
    decoder = PipeDecoder(lambda byte_count: next(chunks, b""), "-", raw_format)
    return np.concatenate([*reading.read_blocks(decoder, rate_hz=RATE_HZ)])


@settings(max_examples=12)
@given(CHUNK_SIZES, st.sampled_from([0.3, 0.45, 2]), st.sampled_from([None, 0.2, 0.7]))
def test_stream_matches_timeline_for_any_chunk_sizes(model, chunk_sizes, window_s, hop_s):
    options = {"rate_hz": RATE_HZ, "window_s": window_s, "hop_s": hop_s}
    expected = model.timeline(WAVEFORM, **options)
    predictions = list(model.stream(split_into_chunks(WAVEFORM, chunk_sizes), **options))
    expected_rows = list(zip(expected.start_s, expected.end_s, expected.labels, strict=True))
    assert [(window.start_s, window.end_s, window.label) for window in predictions] == expected_rows
    np.testing.assert_allclose(
        [window.probabilities for window in predictions], expected.probabilities, atol=1e-6
    )


def test_stream_consumes_chunks_lazily(model, monkeypatch):
    monkeypatch.setattr(reading, "MAX_DURATION_HOURS", 0.6 / 3600)
    yielded_indices, buffer = [], np.zeros(RATE_HZ // 10, np.int16)

    def generate_chunks():
        for index in itertools.count():
            buffer[:] = (
                32768 * layouts.generate_tone(index // 5 % 3, index, RATE_HZ, duration_s=0.1)[:, 0]
            )
            yielded_indices.append(index)
            yield buffer

    stream = model.stream(generate_chunks(), rate_hz=RATE_HZ, window_s=0.5)
    actual = [(window.label, len(yielded_indices)) for window in itertools.islice(stream, 3)]
    assert actual == list(zip(CLASSES, (5, 10, 15), strict=True))


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "is empty"),
        ([b"\0\0"], "is bytes"),
        ([0.1, 0.2], "is float"),
        ([np.zeros((2, 900))], "transpose"),
        ([np.zeros((9, 2)), np.zeros(9)], "same channels"),
        ([np.zeros(9, np.int64)], "full scale"),
        ([np.full(9, 20_000.0)], "scale floats"),
    ],
)
def test_stream_rejects_invalid_chunks(model, chunks, message):
    with pytest.raises(UserError, match=message):
        list(model.stream(chunks, rate_hz=RATE_HZ, window_s=1))


@given(
    st.sampled_from(["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"]),
    st.sampled_from(["WAV", "WAVEX", "RF64"]),
    st.sampled_from([None, 0, 101, 0x7FFFF000, 2**31, 2**32 - 1]),
    CHUNK_SIZES,
)
def test_pipe_decoder_matches_soundfile(subtype, file_format, declared_size, chunk_sizes):
    expected, _ = soundfile.read(io.BytesIO(encode_wav(subtype, file_format)), dtype="float32")
    np.testing.assert_array_equal(
        decode_pipe(encode_wav(subtype, file_format, declared_size), chunk_sizes), expected
    )


@given(st.sampled_from(list(RAW_SUBTYPES.values())), CHUNK_SIZES)
def test_pipe_decoder_reads_raw_pcm_and_rejects_a_wav_header(subtype, chunk_sizes):
    content = encode_wav(subtype)
    expected, _ = soundfile.read(io.BytesIO(content), dtype="float32")
    samples, raw_format = content[content.index(b"data") + 8 :], RawFormat(RATE_HZ, 2, subtype)
    np.testing.assert_array_equal(decode_pipe(samples, chunk_sizes, raw_format), expected)
    with pytest.raises(UserError, match="starts with a WAV header"):
        decode_pipe(content, chunk_sizes, raw_format)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_stream_warns_about_invalid_samples_and_continues(model, value):
    waveform, options = WAVEFORM.copy(), {"rate_hz": RATE_HZ, "window_s": 0.4, "hop_s": 0.2}
    waveform[[0, RATE_HZ * 7 // 10], 1] = 0
    expected = model.timeline(waveform, **options)
    waveform[[0, RATE_HZ * 7 // 10], 1] = value
    windows = list(model.stream(split_into_chunks(waveform, [5000]), **options))
    assert [window.start_s for window in windows if "NaN" in (window.warning or "")] == [
        0,
        0.4,
        0.6,
    ]
    actual = [window.probabilities for window in windows]
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-6)


@given(CHUNK_SIZES)
def test_pipe_decoder_skips_metadata_and_repeated_headers(chunk_sizes):
    odd_length_wav = encode_wav("PCM_24", waveform=WAVEFORM[:1001, 0])
    samples = decode_pipe(odd_length_wav)
    assert len(samples) == 1001
    np.testing.assert_array_equal(
        decode_pipe(2 * (odd_length_wav + LIST_CHUNK), chunk_sizes), np.r_[samples, samples]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no bytes"),
        (bytes(9000), "is not WAV"),
        (encode_wav()[:30], "inside its header"),
        (encode_wav()[:44], "no samples"),
        (encode_wav()[:22] + bytes(2) + encode_wav()[24:], "corrupt header"),
        (encode_wav("IMA_ADPCM"), "compressed"),
        (encode_wav() + encode_wav("FLOAT"), "another format"),
    ],
    ids=range(7),
)
def test_pipe_decoder_rejects_invalid_input(content, message):
    with pytest.raises(UserError, match=message):
        decode_pipe(content)


@pytest.mark.parametrize("termination", ["closed", signal.SIGINT])
def test_predict_on_stdin_flushes_rows_and_exits_without_a_traceback(
    get_trained_run, model, tmp_path, termination
):
    arguments = [
        "predict",
        f"--model={get_trained_run('baseline')}",
        "--fold=1",
        "-",
        "--window_s=0.4",
    ]
    output_flags = [f"--output={tmp_path}/t.tsv", f"--segments={tmp_path}/t.txt"] * (
        termination != "closed"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    waveform = np.r_[WAVEFORM[: 2 * 8820], np.zeros((8820, 2))]
    content = encode_wav(declared_size=2**31, waveform=waveform)
    with subprocess.Popen(
        [sys.executable, LAUNCH_SCRIPT, *arguments, *output_flags], **pipes
    ) as process:
        process.stdin.write(content)
        process.stdin.flush()
        if termination == "closed":
            text = b"".join(process.stdout.readline() for _ in range(4)).decode()
            process.stdout.close()
            process.stdin.write(bytes(4 * 8820))
            process.stdin.flush()
        else:
            assert any(b"at 0.8 s is digital silence" in line for line in process.stderr)
            process.send_signal(termination)
        assert process.wait(60) == (141 if termination == "closed" else 130)
        stderr = process.stderr.read().decode()
    assert "Traceback" not in stderr and "error" not in stderr
    if output_flags:
        assert sorted(path.name for path in tmp_path.iterdir()) == ["t.tsv", "t.txt"]
        text = (tmp_path / "t.tsv").read_text()
    expected = model.timeline(content, window_s=0.4)
    values = np.array([row[2:] for row in parse_table(text)[1]], float)
    np.testing.assert_allclose(
        values, np.c_[expected.start_s, expected.end_s, expected.probabilities], atol=1e-6
    )
