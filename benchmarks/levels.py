"""Measures the rate of `predict`'s level warnings at several gains, and selects their thresholds.

    python -m benchmarks.levels RUN DIR [--choose]

The run's file names are relative to DIR. Each fold's model classifies that fold's test set.

With `--choose`, it classifies the validation set instead, so RUN must have `protocol.refit=False`.
Among the thresholds with at most 1% false positives for each batch type at 0 dB, those with the
highest detection rate at the other gains are selected. A tie is broken towards larger thresholds.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asc_jax import load_model
from asc_jax.data.audio.decoders import Samples
from asc_jax.data.audio.reading import read_sample_rate, read_waveform
from asc_jax.data.corpus import Clip
from asc_jax.inference.input_checks import (
    DEFAULT_THRESHOLDS,
    LevelShiftDetector,
    LevelThresholds,
    get_level_warning,
)
from asc_jax.inference.predictions import ClipPrediction, flatten_batches
from asc_jax.storage.runs import read_run

GAINS_DB = (0, 15, 25, -15)
RANDOM_BATCH_COUNT, BATCH_SIZES = 50, (5, 20)
MAX_FALSE_POSITIVE_RATE = 0.01
MARGINS_DB = range(4, 16)  # moving a microphone can cause a smaller change
STD_THRESHOLDS = np.arange(0, 4.5, 0.5).tolist()


class Trials(NamedTuple):
    """The results of all folds at one gain."""

    clips: list[tuple[float | None, np.ndarray]]  # a level, and the predicted class's levels
    batches: dict[str, list[LevelShiftDetector]]  # by batch type

    def get_clip_rates(self, thresholds: LevelThresholds) -> dict[str, float]:
        warnings = (get_level_warning(*clip, "", thresholds) for clip in self.clips)
        return {"one clip": _compute_rate(warnings)}

    def get_batch_rates(self, thresholds: LevelThresholds) -> dict[str, float]:
        return {
            batch_type: _compute_rate(detector.get_warning(thresholds) for detector in detectors)
            for batch_type, detectors in self.batches.items()
        }


def _compute_rate(warnings: Iterable[str | None]) -> float:
    return float(np.mean([bool(warning) for warning in warnings]))


def read_clip_with_gain(path: Path, gain_db: float) -> Clip:
    waveform = read_waveform(path, rate_hz := read_sample_rate(path))
    return Clip(path.name, Samples(waveform * 10 ** (gain_db / 20), rate_hz))


def build_detector(levels: np.ndarray, predictions: Iterable[ClipPrediction]) -> LevelShiftDetector:
    detector = LevelShiftDetector(levels)
    for prediction in predictions:
        detector.add_prediction(prediction)
    return detector


def sample_batches(
    labels: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    for label in np.unique(labels):
        yield "one class", np.flatnonzero(labels == label)
    for size, _ in itertools.product(BATCH_SIZES, range(RANDOM_BATCH_COUNT)):
        yield f"{size} random clips", rng.permutation(len(labels))[:size]
    yield "complete fold", np.arange(len(labels))


def run_trials(run: Path, directory: Path, split_name: str) -> dict[int, Trials]:
    trials = {gain_db: Trials([], {}) for gain_db in GAINS_DB}
    for fold in read_run(run).folds:
        predictor = load_model(run, fold=fold.number).predictor
        clips = getattr(fold, split_name).clips
        labels = np.array([clip.label for clip in clips])
        batches = list(sample_batches(labels, np.random.default_rng(fold.number)))
        for gain_db, gain_trials in trials.items():
            inputs = (read_clip_with_gain(directory / clip.name, gain_db) for clip in clips)
            predictions = list(flatten_batches(predictor.predict_clips(inputs)))
            gain_trials.clips.extend(
                (result.level_db, predictor.level_summary[result.probabilities.argmax()])
                for result in predictions
            )
            for batch_type, indices in batches:
                detector = build_detector(
                    predictor.level_summary, (predictions[index] for index in indices)
                )
                gain_trials.batches.setdefault(batch_type, []).append(detector)
    return trials


def select_thresholds(trials: dict[int, Trials]) -> LevelThresholds:
    """Selects the single-clip threshold and the batch thresholds, which are independent."""
    thresholds = DEFAULT_THRESHOLDS
    for get_rates, grid in (
        (Trials.get_clip_rates, {"clip_db": MARGINS_DB}),
        (Trials.get_batch_rates, {"mean_db": MARGINS_DB, "standard_deviations": STD_THRESHOLDS}),
    ):
        candidates = []
        for values in itertools.product(*grid.values()):
            candidate = thresholds._replace(**dict(zip(grid, values, strict=True)))
            false_positive_rates, *detection_rates = (
                list(get_rates(trials[gain_db], candidate).values()) for gain_db in GAINS_DB
            )
            if max(false_positive_rates) <= MAX_FALSE_POSITIVE_RATE:
                candidates.append((np.mean(detection_rates), candidate))
        _, thresholds = max(candidates)
    return thresholds


def main(run: Path, directory: Path, *, should_select: bool) -> None:
    protocol = read_run(run).config["protocol"]
    if should_select and (protocol["refit"] or protocol["tune_on"] != "tuning"):
        raise SystemExit("--choose requires protocol.refit=False and protocol.tune_on=tuning.")
    trials = run_trials(run, directory, "tuning" if should_select else "test")
    thresholds = select_thresholds(trials) if should_select else DEFAULT_THRESHOLDS
    samples = {"one clip": trials[0].clips} | trials[0].batches
    print(thresholds)
    print(
        "| gain, dB |",
        " | ".join(f"{batch_type} ({len(items)})" for batch_type, items in samples.items()),
        "|",
    )
    print("| --- " * (len(samples) + 1) + "|")
    for gain_db, gain_trials in trials.items():
        rates = gain_trials.get_clip_rates(thresholds) | gain_trials.get_batch_rates(thresholds)
        print(f"| {gain_db:+} |", " | ".join(f"{rate:.1%}" for rate in rates.values()), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--choose", action="store_true", dest="should_select")
    main(**vars(parser.parse_args()))
