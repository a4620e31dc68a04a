"""Corrupted headers yield samples or a `UserError`, within memory and CPU time limits."""

import contextlib
import io
import random
import subprocess
import sys

import numpy as np
import pytest

from asc_jax.data.audio.reading import read_blocks, verify_audio
from asc_jax.errors import UserError
from tests.data.recordings import RATE_HZ, STEREO_WAVEFORM, encode_audio, mux_audio

BOUNDARY_VALUES = [0, 1, 7, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**64 - 1]
MARKERS = [b"data", b"SSND", b"ds64", b"LIST", b"OggS\0", b"ID3\3\0", b"TAG", b"\x18\x53\x80\x67"]


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(content), rng.choice([60, 130, len(content)])) + 1)
        width = rng.choice([2, 4, 8])
        encoded_value = (rng.choice(BOUNDARY_VALUES) % 256**width).to_bytes(
            width, rng.choice(["big", "little"])
        )
        patch = rng.choice([encoded_value, encoded_value, rng.randbytes(1), rng.choice(MARKERS)])
        match rng.randrange(8):
            case 0:
                del content[offset:]
            case 1:
                content[offset:offset] = patch
            case 2:
                content += patch * rng.choice([1, 2000])
            case _:
                content[offset : offset + len(patch)] = patch
    return bytes(content)


def run_fuzzer(seed, round_count):
    import resource

    waveform, rng = STEREO_WAVEFORM[:3000], random.Random(seed)
    files = [
        encode_audio(waveform, file_format)
        for file_format in ("WAV", "WAVEX", "RF64", "AIFF", "W64", "CAF", "OGG")
    ]
    files += [encode_audio(waveform, "WAV", "FLOAT"), encode_audio(waveform, "WAV", "MS_ADPCM")]
    files += [
        mux_audio(waveform, file_format, "pcm_s16le") for file_format in ("matroska", "avi", "asf")
    ]
    with open("/proc/self/statm") as status:  # noqa: PTH123
        max_bytes = int(status.read().split()[0]) * resource.getpagesize() + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (30 + round_count // 50,) * 2)
    for _ in range(round_count):
        file = io.BytesIO(corrupt_bytes(rng.choice(files), rng))
        with contextlib.suppress(UserError):
            assert verify_audio(file)[0].duration_s > 0
            for block in read_blocks(file, rate_hz=RATE_HZ, start_s=rng.choice([None, 0.01])):
                assert len(block) and np.isfinite(block).all()


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")
def test_corrupted_audio_raises_only_user_errors(request):
    command = [
        sys.executable,
        "-c",
        "from tests.data.test_audio_fuzzing import *; run_fuzzer(0, 1500)",
    ]
    process = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
