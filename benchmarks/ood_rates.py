"""The fraction of clips that a run's models classify as out-of-distribution (OOD).

    python -m benchmarks.ood_rates RUN OOD_AUDIO [RESPONSES]

RUN is a finished run with its folds' models, whose `config.data.source` is still a valid path.
OOD_AUDIO is audio from another domain, and RESPONSES a directory of microphone impulse responses.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from asc_jax import load_model
from asc_jax.data.audio.reading import read_waveform
from asc_jax.data.corpus import Clip
from asc_jax.data.folds import compute_group_indices
from asc_jax.data.loading import load_corpus
from asc_jax.data.sources.file_lookup import find_audio
from asc_jax.experiment import protocol
from asc_jax.features import microphones
from asc_jax.inference import ood
from asc_jax.inference.model import Model
from asc_jax.storage.store import Store
from asc_jax.systems import Examples, extraction
from asc_jax.systems.contract import Capability

DURATIONS_S = (1, 2, 3, 5)
CLIP_STRIDE = 4  # subsamples the clips in the rows that require new features


def measure_ood_rates(
    model: Model, ood_source: str, response_directory: str | None
) -> Iterator[tuple[str, Sequence[bool]]]:
    """Yields each row's title and decisions. A test clip is scored by its own fold's model."""
    saved_model, rate_hz = model.ensemble.saved_model, model.rate_hz
    config = ConfigDict(saved_model.config)
    corpus = load_corpus(config.data.source, protocol.get_data_options(config))
    splits = protocol.plan_splits(corpus, config)

    def read_clip(clip: Clip) -> np.ndarray:
        return read_waveform(clip.path, rate_hz, start_s=clip.start_s, end_s=clip.end_s)

    def compute_ood_decisions(waveforms: list[np.ndarray], fold: int | None = None) -> list[bool]:
        is_in_distribution = Model(saved_model, fold).predict(waveforms, rate_hz=rate_hz).familiar
        return [] if is_in_distribution is None else (~is_in_distribution).tolist()

    def compute_fold_decisions(
        transform: Callable[[np.ndarray], np.ndarray], stride: int
    ) -> list[bool]:
        fold_decisions = (
            compute_ood_decisions(
                [transform(read_clip(clip)) for clip in split.test[::stride]], split.fold_number
            )
            for split in splits
        )
        return list(itertools.chain.from_iterable(fold_decisions))

    yield "test clips", compute_fold_decisions(lambda waveform: waveform, 1)
    ood_waveforms = [read_clip(clip) for clip in find_audio([ood_source])[::CLIP_STRIDE]]
    yield "OOD audio, all folds", compute_ood_decisions(ood_waveforms)
    for duration_s in DURATIONS_S:
        crop_waveform = functools.partial(crop_centre, sample_count=duration_s * rate_hz)
        yield f"test clips, {duration_s} s", compute_fold_decisions(crop_waveform, CLIP_STRIDE)
    yield (
        "OOD audio, 1 s",
        compute_ood_decisions([crop_centre(clip, rate_hz) for clip in ood_waveforms]),
    )
    if response_directory:
        responses = itertools.cycle(
            read_clip(clip)[:, 0] for clip in find_audio([response_directory])
        )
        decisions = compute_fold_decisions(
            lambda x: microphones.record(x, next(responses)), CLIP_STRIDE
        )
        yield "test clips, other microphones", decisions
    if Capability.OOD_FEATURES in model.ensemble.systems[0].capabilities:
        with extraction.open_shared_cache(config) as cache:
            yield "held-out class", list(score_held_out_classes(model, splits, cache))


def crop_centre(waveform: np.ndarray, sample_count: int) -> np.ndarray:
    return waveform[max(len(waveform) - sample_count, 0) // 2 :][:sample_count]


def score_held_out_classes(
    model: Model, splits: Sequence[protocol.Split], cache: Store
) -> Iterator[bool]:
    """Excludes each class from one fold's development set in turn, and scores all its clips."""
    for index, name in enumerate(model.classes):
        split = splits[index % len(splits)]
        system = model.ensemble.get_fold_system(split.fold_number)
        development_clips = split.refit or split.training
        clips = [clip for clip in development_clips if clip.label != name]
        examples = Examples(
            extraction.ClipFeatures(system, clips, cache),
            np.array([model.classes.index(clip.label) for clip in clips]),
            compute_group_indices(clips),
            digests=(),
            views=extraction.AugmentedClipFeatures(system, clips, cache),
            augmented_indices=extraction.select_augmented_indices(system, clips),
        )
        held_out_clips = [clip for clip in development_clips + split.test if clip.label == name]
        descriptors = ood.compute_descriptors(
            system, extraction.ClipFeatures(system, held_out_clips, cache)
        )
        yield from (ood.compute_distances(ood.fit_detector(system, {}, examples), descriptors) > 1)


if __name__ == "__main__":
    run, *sources = [*sys.argv[1:], None][:3]
    for title, decisions in measure_ood_rates(load_model(Path(run)), *sources):
        rate = f"{np.mean(decisions):.1%}" if decisions else "no decision"
        print(f"| {title} | {len(decisions)} | {rate} |", flush=True)
