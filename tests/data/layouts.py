"""Writes small data sets in each supported layout, with one tone frequency per class.

Each has three classes, recorded at four sites with two clips of 0.5 s. `esc10` is a subset of
`esc50`, so it has no writer.
"""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import soundfile

from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus, load_corpus

SITE_COUNT, CLIPS_PER_SITE = 4, 2
CLIP_COUNT = 3 * SITE_COUNT * CLIPS_PER_SITE
TUT_CLASSES = ("beach", "cafe/restaurant", "tram")
TAU_CLASSES = ("bus", "park", "tram")
EVENT_CLASSES = ("dog", "rain", "siren")


class ClipSpec(NamedTuple):
    number: int
    class_index: int
    label: str
    site: int  # from 1, within the class
    recording: int  # unique across classes
    clip_index: int


def load_source(source, *, scoring_only=False, **options):
    return load_corpus(str(source), DataOptions(**options), scoring_only=scoring_only)


def inspect_source(source, **options):
    return inspect_corpus(str(source), DataOptions(**options))


def make_clip_specs(classes):
    combinations = itertools.product(range(3), range(1, SITE_COUNT + 1), range(CLIPS_PER_SITE))
    return [
        ClipSpec(
            number, class_index, classes[class_index], site, 10 * class_index + site, clip_index
        )
        for number, (class_index, site, clip_index) in enumerate(combinations, 1)
    ]


def generate_tone(class_index, seed, rate_hz=16000, channel_count=1, duration_s=0.5):
    rng = np.random.default_rng(seed)
    time_s = np.arange(round(rate_hz * duration_s))[:, None] / rate_hz
    frequency_hz = 300 * 3**class_index * rng.uniform(0.97, 1.03)
    noise = rng.normal(0, 0.01, (len(time_s), channel_count))
    return (0.3 * np.sin(2 * np.pi * frequency_hz * time_s) + noise).astype(np.float32)


def write_clip(
    root, name, class_index, rate_hz=16000, channel_count=1, subtype=None, duration_s=0.5
):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = generate_tone(
        class_index, zlib.crc32(name.encode()), rate_hz, channel_count, duration_s
    )
    soundfile.write(path, samples, rate_hz, subtype)
    return path


def write_rows(path, rows, delimiter="\t", line_ending="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(delimiter.join(map(str, row)) + line_ending for row in rows)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def write_tut(root, year):
    rows = {}
    for spec in make_clip_specs(TUT_CLASSES):
        name = f"audio/a{spec.recording:03}_{30 * spec.clip_index}_{30 * spec.clip_index + 30}.wav"
        write_clip(root, name, spec.class_index, 44100, 2, "PCM_24")
        rows[spec] = [name, spec.label, f"a{spec.recording:03}"]
    meta_column_count, line_ending = (2, "\r\n") if year == 2016 else (3, "\n")
    write_rows(
        root / "meta.txt", [row[:meta_column_count] for row in rows.values()], "\t", line_ending
    )
    for fold in range(1, SITE_COUNT + 1):
        for split_name, column_count in (("train", 2), ("evaluate", 2), ("test", 1)):
            subset = [
                row[:column_count]
                for spec, row in rows.items()
                if (spec.site == fold) != (split_name == "train")
            ]
            write_rows(
                root / f"evaluation_setup/fold{fold}_{split_name}.txt", subset, "\t", line_ending
            )
    return root


def write_tut_evaluation(root, column_count):
    rows = []
    for spec in make_clip_specs(TUT_CLASSES):
        write_clip(root, f"audio/{spec.number}.wav", spec.class_index, 44100, 2, "PCM_24")
        original_name = f"audio/b{spec.recording:03}_{spec.clip_index}_30.wav"
        rows.append([f"audio/{spec.number}.wav", spec.label, original_name])
    write_rows(root / "evaluation_setup/test.txt", [row[:1] for row in rows])
    if column_count > 1:
        write_rows(root / "evaluation_setup/evaluate.txt", [row[:column_count] for row in rows])
    return root


def write_tau(root, year):
    """The last site is the test set, and the first clip is in neither list."""
    header = ["filename", "scene_label", "identifier", "source_label"]
    rows = {}
    for spec in make_clip_specs(TAU_CLASSES):
        device = "a" if year == 2019 else ("a", "s1")[spec.clip_index]
        segment_suffix = f"-{spec.clip_index}" if year == 2022 else ""
        name = (
            f"audio/{spec.label}-lyon-{spec.recording}-{spec.number}{segment_suffix}-{device}.wav"
        )
        write_clip(
            root, name, spec.class_index, *((48000, 2) if year == 2019 else (44100, 1)), "PCM_24"
        )
        rows[spec] = [name, spec.label, f"lyon-{spec.recording}", device]
    write_rows(root / "meta.csv", [header, *rows.values()])
    for split_name, column_count in (("train", 2), ("evaluate", 2), ("test", 1)):
        subset = [
            row
            for spec, row in list(rows.items())[1:]
            if (spec.site == SITE_COUNT) != (split_name == "train")
        ]
        path = root / f"evaluation_setup/fold1_{split_name}.csv"
        write_rows(path, [row[:column_count] for row in [header, *subset]])
    return root


def write_tau_evaluation(root, is_labelled):
    rows = [["filename", "scene_label"]]
    for spec in make_clip_specs(TAU_CLASSES):
        write_clip(root, f"audio/{spec.number}.wav", spec.class_index, 44100, 1, "PCM_24")
        rows.append([f"audio/{spec.number}.wav", spec.label])
    write_rows(root / "evaluation_setup/fold1_test.csv", [row[:1] for row in rows])
    if is_labelled:
        write_rows(root / "evaluation_setup/fold1_evaluate.csv", rows)
    return root


def write_esc50(root):
    rows = [["filename", "fold", "target", "category", "esc10", "src_file", "take"]]
    for spec in make_clip_specs(EVENT_CLASSES):
        name = f"{spec.site}-{spec.recording}-{'AB'[spec.clip_index]}-{spec.class_index}.wav"
        write_clip(root, f"audio/{name}", spec.class_index, 44100)
        is_esc10, take = spec.class_index < 2, "AB"[spec.clip_index]
        rows.append([name, spec.site, spec.class_index, spec.label, is_esc10, spec.recording, take])
    write_rows(root / "meta/esc50.csv", rows, ",")
    return root


def write_urbansound8k(root):
    rows = [["slice_file_name", "fsID", "start", "end", "salience", "fold", "classID", "class"]]
    formats = [(44100, 2, "PCM_16"), (96000, 1, "PCM_24"), (8000, 1, "PCM_U8"), (48000, 2, "FLOAT")]
    for spec in make_clip_specs(EVENT_CLASSES):
        name = f"{spec.recording}-{spec.class_index}-0-{spec.clip_index}.wav"
        write_clip(
            root, f"audio/fold{spec.site}/{name}", spec.class_index, *formats[spec.number % 4]
        )
        rows.append([name, spec.recording, 58.5, 62.5, 1, spec.site, spec.class_index, spec.label])
    write_rows(root / "metadata/UrbanSound8K.csv", rows, ",")
    return root


def write_clip_table(root):
    rows = [["filename", "label", "group"]]
    for spec in make_clip_specs(EVENT_CLASSES):
        write_clip(root, f"audio/{spec.number}.wav", spec.class_index)
        rows.append([f"audio/{spec.number}.wav", spec.label, f"site{spec.recording}"])
    return write_rows(root / "clips.csv", rows, ",")


def write_segment_table(root):
    rows = [["filename", "label", "start_s", "end_s"]]
    for spec in make_clip_specs(EVENT_CLASSES):
        write_clip(root, f"{spec.recording}.flac", spec.class_index, duration_s=CLIPS_PER_SITE / 2)
        rows.append(
            [f"{spec.recording}.flac", spec.label, spec.clip_index / 2, (spec.clip_index + 1) / 2]
        )
    return write_rows(root / "clips.csv", rows, ",")


def write_class_directories(root):
    for spec in make_clip_specs(EVENT_CLASSES):
        suffix = ("wav", "FLAC", "ogg", "mp3")[spec.site - 1]
        name = f"{spec.label}/{spec.number}.{suffix}"
        write_clip(root, name, spec.class_index, channel_count=1 + spec.clip_index)
    return root


_WRITERS = {
    "tut2016": lambda root: write_tut(root, 2016),
    "tut2017": lambda root: write_tut(root, 2017),
    "tau2019": lambda root: write_tau(root, 2019),
    "tau2020": lambda root: write_tau(root, 2020),
    "tau2022": lambda root: write_tau(root, 2022),
    "esc50": write_esc50,
    "urbansound8k": write_urbansound8k,
    "table": write_clip_table,
    "segments": write_segment_table,
    "class_directories": write_class_directories,
}
_EVALUATION_WRITERS = {
    "tut2016-eval": lambda root: write_tut_evaluation(root, 3),
    "tut2017-eval": lambda root: write_tut_evaluation(root, 2),
    "tut-unlabelled": lambda root: write_tut_evaluation(root, 1),
    "tau-eval": lambda root: write_tau_evaluation(root, True),
    "tau-unlabelled": lambda root: write_tau_evaluation(root, False),
}
LAYOUTS = tuple(_WRITERS)
EVALUATION_LAYOUTS = tuple(_EVALUATION_WRITERS)


def write_dataset(layout_name, directory):
    """Writes a data set under `directory`, and returns its source path."""
    return (_WRITERS | _EVALUATION_WRITERS)[layout_name](directory)
