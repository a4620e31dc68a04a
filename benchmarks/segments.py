"""Measures the accuracy and segment count of `--segments` on a run's concatenated test clips.

    python -m benchmarks.segments RUN DIR [WINDOW_S[/HOP_S]]...

The run's file names are relative to DIR. Each fold's model classifies that fold's test clips,
concatenated into one recording of one-minute segments, whose class changes each minute.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from asc_jax import load_model
from asc_jax.data.audio import read_blocks
from asc_jax.inference.segments import Segment
from asc_jax.storage.outcomes import ScoredClip
from asc_jax.storage.runs import read_run

CLIPS_PER_SEGMENT = 6  # of 10 s
STEP_S = 0.1


def make_segments(clips: Sequence[ScoredClip], rng: np.random.Generator) -> list[list[ScoredClip]]:
    """Groups each class's clips by sorted name, so that a recording's errors stay adjacent."""
    segments = []
    for label in sorted({str(clip.label) for clip in clips}):
        class_clips = sorted(
            (clip for clip in clips if clip.label == label), key=lambda clip: clip.name
        )
        ends = range(CLIPS_PER_SEGMENT, len(class_clips) + 1, CLIPS_PER_SEGMENT)
        segments += [class_clips[end - CLIPS_PER_SEGMENT : end] for end in ends]
    while True:
        sequence = [segments[index] for index in rng.permutation(len(segments))]
        if all(a[0].label != b[0].label for a, b in itertools.pairwise(sequence)):
            return sequence


def get_labels_at(segments: Sequence[Segment], times_s: np.ndarray) -> np.ndarray:
    indices = np.searchsorted([segment.start_s for segment in segments], times_s, "right") - 1
    return np.array([segment.label for segment in segments])[indices]


def main(run_directory: Path, audio_directory: Path, window_specs: Sequence[str]) -> None:
    counts_by_spec: dict[str, Counter[str]] = {
        window_spec: Counter() for window_spec in window_specs
    }
    for fold in read_run(run_directory).folds:
        model, blocks, true_segments = load_model(run_directory, fold=fold.number), [], []
        for segment_clips in make_segments(fold.test.clips, np.random.default_rng(fold.number)):
            for clip in segment_clips:
                blocks += read_blocks(audio_directory / clip.name, rate_hz=model.rate_hz)
            start_s = true_segments[-1].end_s if true_segments else 0.0
            true_segments.append(
                Segment(start_s, sum(map(len, blocks)) / model.rate_hz, segment_clips[0].label)
            )
        waveform = np.concatenate(blocks)
        times_s = np.arange(STEP_S / 2, true_segments[-1].end_s, STEP_S)
        for window_spec, variant_counts in counts_by_spec.items():
            window_s, hop_s = (float(text) for text in (window_spec.split("/") * 2)[:2])
            timeline = model.timeline(
                waveform, rate_hz=model.rate_hz, window_s=window_s, hop_s=hop_s
            )
            predictions = {"raw": timeline.segments(smoothing_s=0), "smooth": timeline.segments()}
            for variant, segments in (predictions | {"true": true_segments}).items():
                variant_counts[variant] += len(segments)
                true_labels = get_labels_at(true_segments, times_s)
                is_correct = get_labels_at(segments, times_s) == true_labels
                variant_counts[f"{variant} correct"] += int(is_correct.sum())
    print(
        "| window/hop, s | segments per true segment | smoothed | seconds correct, % | smoothed |"
    )
    print("| --- " * 5 + "|")
    for window_spec, variant_counts in counts_by_spec.items():
        counts = (
            f"{variant_counts[variant] / variant_counts['true']:.2f}"
            for variant in ("raw", "smooth")
        )
        accuracies = (
            f"{100 * variant_counts[f'{variant} correct'] / variant_counts['true correct']:.1f}"
            for variant in predictions
        )
        print("|", " | ".join([window_spec, *counts, *accuracies]), "|")
    print(f"{variant_counts['true']} true segments.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ["10", "10/5", "5", "2"])
