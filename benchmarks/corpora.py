"""Synthetic audio with the dimensions of real data sets. It is valid for timing only."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import lfilter

from asc_jax.threads import map_with_prefetch

CLASS_COUNT = 15


def get_benchmark_source() -> str:
    """Returns ESC-10's table if ASC_JAX_TEST_DATA is set, or else the synthetic data set."""
    directory = os.environ.get("ASC_JAX_TEST_DATA")
    return f"{directory}/esc10/meta.csv" if directory else "synthetic"


def _make_noise(label: float, sample_count: int, channel_count: int, seed: int) -> np.ndarray:
    """Returns noise with a class-specific resonance and a random amplitude envelope."""
    rng = np.random.default_rng(seed)
    denominator = [1, -1.6 * np.cos(0.1 + 0.15 * label), 0.64]
    gains = np.repeat(rng.uniform(0.003, 0.03, sample_count // 4000 + 1), 4000)
    noise = lfilter([1], denominator, rng.normal(size=(sample_count, channel_count)), 0)
    return (gains[:sample_count, None] * noise).astype(np.float32)


def write_corpus(
    directory: Path, durations_s: Sequence[float], *, channel_count: int, subtype: str = "PCM_24"
) -> Path:
    """Writes clips at 44.1 kHz in 15 classes and 4 folds, unless their table exists."""
    table_path = directory / "clips.csv"
    if table_path.exists():
        return table_path
    sources = [_make_noise(label, 60 * 44100, channel_count, label) for label in range(CLASS_COUNT)]

    def write_clip(index: int) -> str:
        rng = np.random.default_rng(index)
        label = index % CLASS_COUNT
        site = index // CLASS_COUNT // 2
        length, name = round(durations_s[index] * 44100), f"audio/{index // 1000}/{index}.wav"
        # A single excerpt would often be detected as a duplicate of another clip.
        starts = rng.integers(len(sources[label]) - length, size=3)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        samples = sum(
            rng.uniform(0.2, 0.6) * sources[label][start : start + length] for start in starts
        )
        soundfile.write(directory / name, samples, 44100, subtype)
        return f"{name},class{label},{1 + site % 4},{label}-{site}\n"

    lines = map_with_prefetch(write_clip, range(len(durations_s)))
    table_path.write_text("filename,label,fold,group\n" + "".join(lines))
    return table_path


def write_short_corpus(directory: Path, class_count: int) -> Path:
    """Writes 1,000 clips of 0.5 to 1 s in 5 folds. Only the labels depend on `class_count`."""
    fold_size, lines = 200, []
    for index in range(5 * fold_size):
        fold_index, position = divmod(index, fold_size)
        path = directory / f"fold{fold_index + 1}/{index}.wav"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            sample_count = int(np.random.default_rng(index).integers(22050, 44100))
            samples = _make_noise(position / 10, sample_count, 1, seed=index)
            soundfile.write(path, samples, 44100, "PCM_16")
        label = position * class_count // fold_size
        lines.append(f"{path.relative_to(directory)},class{label},{fold_index + 1},{index}\n")
    table_path = directory / f"{class_count}-classes.csv"
    table_path.write_text("filename,label,fold,group\n" + "".join(lines))
    return table_path


def write_recording(path: Path, minute_count: int, rate_hz: int) -> Path:
    """Writes one long stereo file, unless it exists."""
    if not path.exists():
        block = (32767 * _make_noise(0, 60 * rate_hz, 2, seed=0)).astype(np.int16)
        with soundfile.SoundFile(path, "w", rate_hz, 2, "PCM_16") as file:
            for _ in range(minute_count):
                file.write(block)
    return path
