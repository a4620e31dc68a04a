import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.data.corpus import Clip, DataOptions
from asc_jax.data.grouping import infer_recording_ids
from asc_jax.data.loading import inspect_corpus, load_corpus
from tests.data.layouts import write_rows
from tests.data.noise import generate_noise, write_audio

LABELS = ("park", "tram", "bus")


def make_partition(keys):
    indices_by_key = {}
    for index, key in enumerate(keys):
        indices_by_key.setdefault(key or index, set()).add(index)
    return {frozenset(indices) for indices in indices_by_key.values()}


def infer_partition(files):
    clips = [Clip(f"{label}/{name}.wav", Path(), label) for label, name in files]
    return make_partition(infer_recording_ids(clips, clips))


def make_segment_names(pattern, recording_count=12):
    """Returns the files and their recording IDs."""
    words = "alder birch cedar elm fir hazel larch maple oak pine rowan yew".split()  # noqa: SIM905
    files, recording_ids = [], []
    for index, part in itertools.product(range(recording_count), range(4)):
        label, fold, word = LABELS[index % 3], index // 3, words[index % 12]
        fields = {"start": 10 * part, "end": 10 * part + 10, "letter": "ABCD"[part], "part": part}
        files.append((label, pattern.format(id=index, label=label, fold=fold, word=word, **fields)))
        recording_ids.append(f"r{index}")
    return files, recording_ids


@pytest.mark.parametrize(
    "pattern",
    [
        *("rec{id:02}_{part:03}", "a{id:03}_{start}_{end}", "{word}_part{part}"),
        *("{word} part {part}", "take{id}part{part}", "{fold}-10{id:04}-{letter}"),
        *("{fold}-10{id:04}-{letter}-7", "70{id}-6-0-{part}", "{id}_{part}", "{word} ({part})"),
        *("{label}_{id}_{part}", "rec_{id}_{part}", "zoom_{id}_{start}.5-{end}.5"),
        *("{word}_{start}s-{end}s", "{word}{part}", "{word}_20240501_12{part:02}00"),
        *("{word}_2024-05-01T12-{part:02}-00Z", "{word}_00h{part:02}m10s", "x{id}{letter}"),
        *("{word}_{part}_{label}", "{word}/{part}", "{word}/chunk_{part}", "{word}.wav_seg{part}"),
        "{word}_start{start}_end{end}",
    ],
)
def test_recording_ids_are_inferred_from_segment_names(pattern):
    files, expected_ids = make_segment_names(pattern)
    assert infer_partition(files) == make_partition(expected_ids)


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}_{index:03}",
        "{label}{index}",
        "{index}",
        "clip_{index}",
        "xyz_{index}",
        "f{index}",
        "{index:03x}",
    ],
)
def test_sequentially_numbered_files_are_not_grouped(pattern):
    files = [
        (label, pattern.format(label=label, index=index))
        for label in LABELS
        for index in range(200)
    ]
    files += [(label, name + label) for label in LABELS for name in ("wet", "dry")]
    assert len(infer_partition(files)) == len(files)


@given(st.integers(0, 2**32), st.sampled_from(["{:08x}", "x_{:08x}", "{}", "id-{}"]))
def test_random_names_are_not_grouped(seed, pattern):
    numbers = np.random.default_rng(seed).choice(2**32, 300, replace=False).tolist()
    files = [(LABELS[number % 3], pattern.format(number)) for number in numbers]
    assert len(infer_partition(files)) == 300


def test_two_recordings_per_class_are_detected():
    files, expected_ids = make_segment_names("rec{id}_{part}", recording_count=6)
    assert infer_partition(files) == make_partition(expected_ids)


def test_mixed_naming_schemes_are_detected():
    files, expected_ids = make_segment_names("rec{id}_{part}")
    files += [("park", "rec0"), ("bus", "rec0_9"), ("sea", "gale_1"), ("sea", "gale_2")]
    files += [("lift", f"lift_{index}") for index in range(5)]
    assert infer_partition(files) == make_partition(
        [*expected_ids, "r0", "r0", "gale", "gale", *[""] * 5]
    )


def write_segments(root, get_directory=lambda site: ""):
    for site in range(12):
        for part in range(3):
            name = f"{get_directory(site)}{'abc'[site % 3]}/rec{site:02}_{part:03}.wav"
            write_audio(root / name, generate_noise(3 * site + part, 0.25, response_seed=site))
    return str(root)


def test_inferred_recordings_are_reported_and_not_divided_by_folds(tmp_path):
    source = write_segments(tmp_path)
    inspection = inspect_corpus(source, DataOptions())
    clips = inspection.corpus.clips
    for train, test in inspection.corpus.folds:
        assert {clips[i].path.name[:5] for i in train}.isdisjoint(
            clips[i].path.name[:5] for i in test
        )
    assert "36 files are segments of 12 recordings" in inspection.format_summary()
    assert "data.find_cuts=False" in inspection.corpus.warnings[0]
    ungrouped_inspection = inspect_corpus(source, DataOptions(find_cuts=False))
    assert ungrouped_inspection.to_json()["groups"] == 36
    assert "No groups are declared" in ungrouped_inspection.format_summary()
    assert "No problems" not in ungrouped_inspection.format_summary()


def test_declared_groups_override_inferred_recordings(tmp_path):
    clips = load_corpus(write_segments(tmp_path), DataOptions()).clips
    rows = [[clip.name, clip.label, f"g{index}"] for index, clip in enumerate(clips)]
    table = write_rows(tmp_path / "clips.csv", [["file", "label", "group"], *rows], ",")
    assert len({clip.group for clip in load_corpus(str(table), DataOptions()).clips}) == 36


def test_recording_across_a_predefined_split_is_reported(tmp_path):
    source = write_segments(tmp_path, lambda site: "train/" if site < 9 else "test/")
    (tmp_path / "train/a/rec00_002.wav").rename(tmp_path / "test/a/rec00_002.wav")
    assert (
        "test sets of a predefined fold (1): 'rec00'"
        in load_corpus(source, DataOptions()).warnings[1]
    )
