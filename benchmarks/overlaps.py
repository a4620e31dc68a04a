"""Measures how often clips that overlap are assigned to one group, and how often others are.

    python -m benchmarks.overlaps DATA

DATA must declare its recordings as groups. One clip per recording is split into two segments that
overlap at a random sample offset. The second is converted, and both get hashed names and no group.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soundfile
import soxr

from asc_jax.data.audio.reading import read_waveform
from asc_jax.data.corpus import Clip, DataOptions
from asc_jax.data.loading import load_corpus

MAX_NON_OVERLAP_S = 2
CODECS = {".mp3": "libmp3lame", ".m4a": "aac", ".opus": "libopus"}


class Condition(NamedTuple):
    overlap_s: float = 2
    gain_db: float = 0
    rate_hz: int = 44_100
    channel_count: int = 1
    suffix: str = ".wav"
    bit_rate: int = 64_000


CONDITIONS = {
    "2 s": Condition(),
    "2 s, -20 dB, 16 kHz, stereo": Condition(gain_db=-20, rate_hz=16_000, channel_count=2),
    "2 s, MP3 at 64 kbit/s": Condition(suffix=".mp3"),
    "2 s, AAC at 64 kbit/s, 48 kHz": Condition(rate_hz=48_000, suffix=".m4a"),
    "2 s, Opus at 32 kbit/s, 48 kHz": Condition(rate_hz=48_000, suffix=".opus", bit_rate=32_000),
    "1 s": Condition(overlap_s=1),
}


def write_segment(path: Path, samples: np.ndarray, rate_hz: int, condition: Condition) -> None:
    samples = soxr.resample(samples * 10 ** (condition.gain_db / 20), rate_hz, condition.rate_hz)
    if condition.suffix not in CODECS:
        soundfile.write(path, np.tile(samples[:, None], condition.channel_count), condition.rate_hz)
        return
    with av.open(path, "w") as container:
        codec, options = CODECS[condition.suffix], {"b": str(condition.bit_rate)}
        stream = container.add_stream(codec, condition.rate_hz, options, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for start in range(0, len(samples), 4096):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + 4096], "fltp", "mono")
            frame.sample_rate, frame.pts = condition.rate_hz, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def count_merged_pairs(
    clips: Sequence[Clip], condition: Condition, directory: Path
) -> tuple[int, int]:
    """Returns the number of pairs in one group, and of groups that contain different recordings."""
    rng, recordings = np.random.default_rng(1), {}
    (directory / "unlabelled").mkdir(parents=True)
    for index, clip in enumerate(clips):
        time_range = {"start_s": clip.start_s, "end_s": clip.end_s}
        samples = read_waveform(clip.path, clip.rate_hz, **time_range).mean(axis=1)
        length, margin = round(condition.overlap_s * clip.rate_hz), clip.rate_hz // 4
        start = int(rng.integers(margin, len(samples) - length - margin))
        max_extra_samples = MAX_NON_OVERLAP_S * clip.rate_hz
        segments = (
            (samples[max(start - max_extra_samples, 0) : start + length], Condition()),
            (samples[start : start + length + max_extra_samples], condition),
        )
        for segment_index, (segment, conversion) in enumerate(segments):
            name = (
                hashlib.sha256(f"{index} {segment_index}".encode()).hexdigest()[:12]
                + conversion.suffix
            )
            write_segment(directory / "unlabelled" / name, segment, clip.rate_hz, conversion)
            recordings[name] = index
    groups: dict[str, list[int]] = {}
    for clip in load_corpus(str(directory), DataOptions(find_cuts=False), scoring_only=True).clips:
        groups.setdefault(clip.group, []).append(recordings[clip.path.name])
    merged_count = sum(len(members) - len(set(members)) for members in groups.values())
    return merged_count, sum(len(set(members)) > 1 for members in groups.values())


def main(source: str) -> None:
    clips = load_corpus(source, DataOptions(), scoring_only=True).clips
    representatives = list({clip.recording or clip.group: clip for clip in clips}.values())
    group_count = len({clip.group for clip in clips})
    print(f"{len(clips)} clips of {len(representatives)} recordings form {group_count} groups.\n")
    print("| overlap, and conversion of one segment | pairs joined, % | mixed groups |")
    print("| --- | --- | --- |")
    for title, condition in CONDITIONS.items():
        with tempfile.TemporaryDirectory() as directory:
            os.environ["ASC_JAX_CACHE"] = str(Path(directory, "cache"))
            merged_count, mixed_count = count_merged_pairs(
                representatives, condition, Path(directory, "data")
            )
        print(
            f"| {title} | {100 * merged_count / len(representatives):.1f} | {mixed_count} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
