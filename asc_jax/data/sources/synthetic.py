"""Generated scenes, from simulated recording sites."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from asc_jax.data.audio.windows import to_mono
from asc_jax.data.corpus import Clip, Fold, Listing
from asc_jax.storage import files

LAYOUT = "synthetic scenes"  # stored in results
RATE_HZ = 44_100

_OCTAVES_HZ = 62.5 * 2.0 ** np.arange(9)


class Event(NamedTuple):
    """A short sound: a harmonic chirp mixed with noise."""

    pitch_hz: float
    glide_octaves: float  # the pitch change over the event
    harmonic_count: int
    noise_level: float
    duration_s: float


class Scene(NamedTuple):
    ambience_db: tuple[int, ...]  # at `_OCTAVES_HZ`
    modulation_depth: float  # of the ambience's amplitude modulation
    hum_hz: float
    hum_level: float
    events_per_s: dict[Event, float]


BIRD = Event(3200, 0.5, 2, 0.0, 0.12)
VOICE = Event(170, -0.3, 14, 0.03, 0.3)
CLINK = Event(2600, 0.0, 3, 0.05, 0.08)
CLICK = Event(1500, 0.0, 1, 1.0, 0.02)
HORN = Event(420, 0.0, 6, 0.0, 0.4)
GULL = Event(1300, -0.4, 4, 0.05, 0.3)

SCENES = {
    "beach": Scene((0, 0, -1, -3, -6, -10, -15, -21, -30), 0.6, 60, 0.0, {GULL: 1, VOICE: 0.5}),
    "bus": Scene((0, -1, -5, -10, -15, -21, -27, -34, -42), 0.1, 45, 0.8, {CLICK: 2, VOICE: 0.7}),
    "cafe": Scene((0, 0, 0, -1, -7, -13, -19, -26, -36), 0.2, 100, 0.1, {VOICE: 3, CLINK: 2}),
    "office": Scene((0, -2, -5, -9, -14, -18, -23, -28, -34), 0.0, 100, 0.4, {CLICK: 5, VOICE: 1}),
    "park": Scene((0, -3, -6, -9, -12, -15, -19, -24, -31), 0.3, 60, 0.0, {BIRD: 4, VOICE: 0.5}),
    "street": Scene((0, -1, -4, -6, -8, -14, -22, -30, -39), 0.4, 55, 0.4, {HORN: 0.7, BIRD: 0.5}),
}


class Site(NamedTuple):
    response_db: np.ndarray  # of the room and the microphones, at `_OCTAVES_HZ`
    level_db: float
    balance: float  # from left, -1, to right, 1
    pitch_factor: float
    event_rate_factor: float


class DatasetSpec(NamedTuple):
    """The sizes of a generated data set. Stored runs refer to its audio, so none may change."""

    directory_name: str  # in the cache
    clip_samples: int
    channel_count: int  # Systems 1 to 4 train three networks on stereo, and one on mono
    site_count: int  # of each class
    test_site_count: int
    clips_per_site: int
    response_std_db: float  # between sites, at each octave


DATASET_SPECS = {
    "synthetic": DatasetSpec("v2", 2 * RATE_HZ, 2, 8, 2, 3, 4.5),
    "synthetic-sites": DatasetSpec("sites-v1", RATE_HZ, 1, 80, 20, 1, 1.0),
}


def list_scenes(source: str, seed: int) -> Listing:
    """Lists the clips of `DATASET_SPECS[source]`, and generates those missing from the cache."""
    spec, clips, is_test = DATASET_SPECS[source], [], []
    directory = files.get_cache_directory() / "synthetic" / f"{spec.directory_name}-seed{seed}"
    for (class_index, (label, scene)), site_index, clip_index in itertools.product(
        enumerate(SCENES.items()), range(spec.site_count), range(spec.clips_per_site)
    ):
        group = f"{label}-place{site_index + 1}"  # stored runs refer to these names
        name = f"synthetic-{group}-{clip_index + 1}.wav"
        _write_clip(directory / name, spec, scene, (seed, class_index, site_index), clip_index)
        clips.append(Clip(name, directory / name, label, group))
        is_test.append(site_index >= spec.site_count - spec.test_site_count)
    fold = Fold.from_test_mask(np.array(is_test))
    fold_description = f"given: {spec.test_site_count} test sites of {spec.site_count} per class"
    return Listing(clips, LAYOUT, "site", (fold,), fold_description)


def _write_clip(
    path: Path, spec: DatasetSpec, scene: Scene, site_seed: tuple[int, ...], clip_index: int
) -> None:
    if path.exists() and path.stat().st_size > 2 * spec.channel_count * spec.clip_samples:
        return
    site = _sample_site(np.random.default_rng([*site_seed, 0]), spec.response_std_db)
    rng = np.random.default_rng([*site_seed, clip_index + 1])
    waveform = _render_clip(scene, site, spec.clip_samples, rng)
    samples = waveform if spec.channel_count == 2 else to_mono(waveform)
    with files.write_atomically(path) as temporary_path:
        soundfile.write(temporary_path, samples, RATE_HZ, subtype="PCM_16", format="WAV")


def _sample_site(rng: np.random.Generator, response_std_db: float) -> Site:
    return Site(
        response_db=rng.normal(0, response_std_db, len(_OCTAVES_HZ)),
        level_db=rng.uniform(-34, -24),
        balance=rng.uniform(-0.4, 0.4),
        pitch_factor=2 ** rng.normal(0, 0.2),
        event_rate_factor=2 ** rng.normal(0, 0.5),
    )


def _render_clip(scene: Scene, site: Site, length: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `[length, 2]`."""
    time_s = np.arange(length, dtype=np.float32) / RATE_HZ
    noise = rng.standard_normal((3, length), np.float32)
    drift_db = rng.normal(0, 1, len(_OCTAVES_HZ))
    ambience = _apply_response(noise[:2] + noise[2], np.add(scene.ambience_db, drift_db))
    modulation = np.sin(2 * np.pi * (rng.uniform(0.2, 0.6) * time_s + rng.uniform()))
    mix = ambience / ambience.std() * (1 + scene.modulation_depth * modulation)
    mix += scene.hum_level * _render_tone(2 * np.pi * scene.hum_hz * site.pitch_factor * time_s, 5)
    for event, events_per_s in scene.events_per_s.items():
        for _ in range(rng.poisson(events_per_s * site.event_rate_factor * (length / RATE_HZ))):
            waveform = _render_event(event, site, rng)
            start = rng.integers(length - len(waveform))
            gains = _get_pan_gains(rng.uniform(-0.8, 0.8))
            mix[:, start : start + len(waveform)] += gains * waveform
    mix = _apply_response(mix, site.response_db) * _get_pan_gains(site.balance)
    return np.clip(mix.T * 10 ** (site.level_db / 20) / mix.std(), -1, 1)


def _render_event(event: Event, site: Site, rng: np.random.Generator) -> np.ndarray:
    sample_count = int(event.duration_s * rng.uniform(0.7, 1.4) * RATE_HZ)
    progress = np.linspace(0, 1, sample_count, dtype=np.float32)
    octaves = rng.normal(0, 0.15) + event.glide_octaves * progress
    pitch_hz = event.pitch_hz * site.pitch_factor * 2**octaves
    waveform = _render_tone(2 * np.pi * np.cumsum(pitch_hz) / RATE_HZ, event.harmonic_count)
    waveform += event.noise_level * rng.standard_normal(sample_count, np.float32)
    envelope = np.minimum(1, 20 * progress) * (1 - progress) ** 2
    return rng.uniform(0.7, 2.5) * envelope * waveform


def _render_tone(phase: np.ndarray, harmonic_count: int) -> np.ndarray:
    harmonics = np.arange(1, harmonic_count + 1, dtype=np.float32)[:, None]
    return (np.sin(harmonics * phase) / harmonics).sum(axis=0)


def _apply_response(waveform: np.ndarray, gains_db: np.ndarray) -> np.ndarray:
    sample_count = waveform.shape[-1]
    octaves = np.log2(np.maximum(np.fft.rfftfreq(sample_count, 1 / RATE_HZ), 1))
    gains = 10 ** (np.interp(octaves, np.log2(_OCTAVES_HZ), gains_db).astype(np.float32) / 20)
    return np.fft.irfft(np.fft.rfft(waveform) * gains, sample_count)


def _get_pan_gains(pan: float) -> np.ndarray:
    return np.sqrt(np.array([[1 - pan], [1 + pan]], np.float32))
