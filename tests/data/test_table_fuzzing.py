"""Corrupted tables yield clips or a `UserError`, within memory and CPU time limits."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus
from asc_jax.errors import UserError
from tests.data.layouts import write_clip

VALID_TABLES = {
    "clips.csv": "file,label,site,session,fold\na.wav,owl,x,1,lyon\né.wav,jay,y,2,train\n",
    "spans.csv": "file;class;split;start;end_ms\na.wav;owl;1;0:00.1;200\na.wav;jay;2;0,2;400\n",
    "samples.tsv": "file\tlabel\toffset\tlength_samples\na.wav\towl\t0.1\t800\n",
    "a.txt": "0.1\t0.2\towl\n\\\t200\t900\n0,3\t0,3\tjay\n",
    "a.selections.txt": "Selection\tBegin Time (s)\tEnd Time (s)\tBegin Path\tFile Offset (s)\t"
    "Species\n1\t5.1\t5.2\tC:\\x\\a.wav\t0.1\towl\n2\t6\t7\tb.wav\t0\tjay\n",
    "meta.txt": "a.wav\towl\ta001\nb_1.wav\tjay\n",
    "esc50.csv": "filename,fold,category,src_file\na.wav,1,owl,7\nb.wav,2,jay,8\n",
    "UrbanSound8K.csv": "slice_file_name,fsID,start,fold,class\na.wav,1,3,1,owl\nb.wav,2,4,2,jay\n",
}
TOKENS = [
    *"\t\n\r,;|\"'\\/.:-+ 019e\0\ufeff\u00a0\u0301²٣İ{",
    *("", "..", "nan", "inf", "1e308", "1e999", "1,234", "99:99", "train", "#REF!", "start", "ms"),
    *(token * 3_000 for token in ("9", ",", "é", "x/", "\t", " ", "1 ", "1,000")),
]


def corrupt_text(text, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(text) + 1)
        token = rng.choice([rng.choice(TOKENS)] * 3 + [text[rng.randrange(len(text) + 1) :][:12]])
        text = text[:start] + token + text[start + rng.choice([0, 0, 1, 3, 9]) :]
    return text


def run_fuzzer(root, round_count):
    for name, text in VALID_TABLES.items():
        path = write_clip(root / name, "a.wav", 0).with_name(name)
        for seed in range(round_count):
            print(name, seed, flush=True)
            path.write_text(corrupt_text(text, random.Random(seed)), encoding="utf-8", newline="")
            with contextlib.suppress(UserError):
                inspection = inspect_corpus(str((path, path.parent)[seed % 2]), DataOptions())
                assert inspection.format_summary()
                for clip in inspection.corpus.clips:
                    assert 0 <= (clip.start_s or 0) < (clip.end_s or float("inf"))


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")
def test_corrupted_tables_raise_only_user_errors(tmp_path):
    command = [sys.executable, "-m", "tests.data.test_table_fuzzing", tmp_path, "120"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stdout[-40:] + process.stderr


if __name__ == "__main__":
    import resource

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    run_fuzzer(Path(sys.argv[1]), int(sys.argv[2]))
