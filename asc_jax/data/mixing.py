"""Generates clips for distillation: random two-clip mixtures and equal-length segments."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from asc_jax.data.audio.reading import read_waveform
from asc_jax.data.audio.windows import iterate_slices, to_mono
from asc_jax.data.corpus import Clip
from asc_jax.data.file_checks import compute_segment_digest, require_unchanged
from asc_jax.shapes import repeat_to_length
from asc_jax.storage.files import hash_json

_MAX_SPEED_CHANGE_OCTAVES = 0.25
_RATE_STEP_HZ = 100


class MixtureDecoder:
    """A `Decoder` that mixes two speed-perturbed segments on demand, at the first clip's level."""

    name, channel_count, is_integer_pcm, is_truncated, jumps = "<mixture>", 1, False, False, ()

    def __init__(self, clips: Sequence[Clip], duration_s: float, rate_hz: int, seed: int) -> None:
        self._clip_pair, self._seed = clips, seed
        self.rate_hz, self.declared_duration_s = rate_hz, duration_s
        self._length = max(1, round(duration_s * rate_hz))
        self.sample_count: int | None = self._length

    def read_blocks(self, start: int, stop: int | None, block_size: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(self._seed)
        first_audio, second_audio = (
            self._read_random_segment(clip, rng) for clip in self._clip_pair
        )
        power_fraction, gain = rng.random(), first_audio.std() / max(second_audio.std(), 1e-9)
        waveform = (
            power_fraction**0.5 * first_audio + (1 - power_fraction) ** 0.5 * gain * second_audio
        )
        return iterate_slices(waveform.astype(np.float32)[start:stop, None], block_size)

    def _read_random_segment(self, clip: Clip, rng: np.random.Generator) -> np.ndarray:
        # Resampling to another rate and playing at `self.rate_hz` changes the speed.
        octaves = rng.uniform(-_MAX_SPEED_CHANGE_OCTAVES, _MAX_SPEED_CHANGE_OCTAVES)
        rate_hz = _RATE_STEP_HZ * round(self.rate_hz * 2**octaves / _RATE_STEP_HZ)
        duration_s = min(self._length / rate_hz, clip.duration_s)
        start_s = (clip.start_s or 0) + rng.uniform(0, clip.duration_s - duration_s)
        with require_unchanged(clip):
            samples = read_waveform(clip.path, rate_hz, start_s=start_s, end_s=start_s + duration_s)
        return repeat_to_length(to_mono(samples), self._length)[: self._length]


def make_mixed_clips(
    clips: Sequence[Clip], pair_count: int, *, duration_s: float, rate_hz: int, seed: Sequence[int]
) -> list[Clip]:
    """Returns unlabelled mixtures of random pairs of `clips`, without reading audio."""
    rng, mixed_clips = np.random.default_rng(seed), []
    for indices in rng.integers(len(clips), size=(pair_count, 2)).tolist():
        pair, mixture_seed = [clips[index] for index in indices], int(rng.integers(2**62))
        digest = hash_json([[clip.digest for clip in pair], duration_s, rate_hz, mixture_seed])
        decoder = MixtureDecoder(pair, duration_s, rate_hz, mixture_seed)
        mixed_clips.append(Clip(decoder.name, decoder, digest=digest, duration_s=duration_s))
    return mixed_clips


def split_clips(clips: Sequence[Clip], max_duration_s: float) -> list[Clip]:
    """Splits each clip into equal segments of at most `max_duration_s`, plus a 1% tolerance."""
    segments = []
    for clip in clips:
        segment_count = math.ceil(0.99 * clip.duration_s / max_duration_s)
        boundaries_s = (clip.start_s or 0) + np.linspace(0, clip.duration_s, segment_count + 1)
        for start_s, end_s in itertools.pairwise(boundaries_s.tolist()):
            digest = compute_segment_digest(clip.digest, start_s, end_s)
            segment = clip._replace(start_s=start_s, end_s=end_s, duration_s=end_s - start_s)
            segments.append(segment._replace(digest=digest))
    return segments
