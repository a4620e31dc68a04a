"""Writes an index of generated vectors over real audio files, without running YAMNet."""

import numpy as np
import soundfile

from asc_jax.index import catalogue, load_index, vectors
from asc_jax.storage import files
from tests.data.layouts import generate_tone

WINDOW_S, RATE_HZ = 0.5, 16_000
TAG_NAMES = ["Dog", "Dog bark", "Chicken, rooster", "Rain", *(f"Sound {i}" for i in range(36))]


def get_true_class(path, start_s):
    """Returns a window's class: 0, 1 or 2. The file's name ends with the recording's index."""
    return (int(str(path)[-5]) + int(float(start_s) / WINDOW_S) // 4) % 3


def write_index(
    directory, *, recording_count=6, window_count=12, noise_std=1.0, prefix="rec", tail_s=0
):
    """With `tail_s`, each recording has an end-aligned window with `tail_s` of new audio."""
    rng, recordings, chunks = np.random.default_rng(0), [], []
    centres = rng.normal(size=(3, vectors.VECTOR_WIDTH))
    (directory / "audio").mkdir(parents=True)
    for recording_index in range(recording_count):
        path = directory.resolve() / "audio" / f"{prefix}{recording_index}.wav"
        starts_s = WINDOW_S * np.arange(window_count)
        starts_s = np.append(starts_s, starts_s[-1] + tail_s) if tail_s else starts_s
        classes = [get_true_class(path, start_s) for start_s in starts_s]
        tones = [generate_tone(label, [recording_index, i]) for i, label in enumerate(classes)]
        soundfile.write(path, np.concatenate(tones), RATE_HZ)
        records = np.zeros(len(starts_s), catalogue.RECORD_DTYPE)
        points = centres[classes] + rng.normal(0, noise_std, records["vector"].shape)
        records["vector"] = points / np.linalg.norm(points, axis=1, keepdims=True)
        records["start_s"], records["end_s"] = starts_s, starts_s + WINDOW_S
        # Class 0 is in no window.
        tag_order = 1 + rng.random((len(records), len(TAG_NAMES) - 1)).argsort(axis=1)
        records["tag_indices"] = tag_order[:, : catalogue.STORED_TAG_COUNT]
        records["tag_scores"] = -np.sort(-rng.uniform(0.01, 1, records["tag_scores"].shape))
        status = path.stat()
        recordings.append(
            catalogue.Recording(str(path), status.st_size, status.st_mtime_ns, "", len(records))
        )
        chunks.append(records)
    settings = catalogue.IndexSettings(catalogue.FORMAT_VERSION, WINDOW_S, None, "", [])
    files.write_json(directory / "index" / catalogue.SETTINGS_FILE, settings._asdict())
    basis = vectors.Basis(np.zeros(1), np.zeros((1, vectors.VECTOR_WIDTH)))
    catalogue.write_catalogue(directory / "index", recordings, basis, TAG_NAMES, chunks)
    return load_index(directory / "index")
