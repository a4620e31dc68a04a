"""Blank, joined and overlapping labels are reported."""

import random
from pathlib import Path

import pytest

from asc_jax.data.checks import find_label_problems
from asc_jax.data.corpus import Clip, DataOptions
from asc_jax.data.loading import inspect_corpus, load_corpus
from asc_jax.errors import UserError
from tests.data.layouts import write_clip, write_rows


def check_labels(labels):
    clips = [Clip(f"{i}", Path(f"{i}"), label, origin=f"row {i}") for i, label in enumerate(labels)]
    return {index: problem.is_fatal for index, problem in find_label_problems(clips)}


def test_joined_labels_are_rejected_with_their_rows(tmp_path):
    labels = ["park", "park;wind", "street", "street;wind", "park", "street"]
    rows = [
        (write_clip(tmp_path, f"{stem}.wav", 0).name, label)
        for stem, label in zip("abcdef", labels, strict=True)
    ]
    table = str(write_rows(tmp_path / "t.csv", [("file", "label"), *rows], ","))
    with pytest.raises(UserError, match=r"(?s)line 3.*park;wind.*line 5.*One clip has one class"):
        load_corpus(table, DataOptions())
    corpus = load_corpus(table, DataOptions(skip_bad_files=True))
    assert corpus.classes == ("park", "street") and len(corpus.skipped_files) == 2


@pytest.mark.parametrize("separator", [";", "; ", "|", ",", ", ", "+", " + ", " & "])
def test_each_separator_joins_labels(separator):
    assert check_labels(["park", f"wind{separator}park", "street"]) == {1: True}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["park;wind", "street;wind", "bus"], {0: True, 1: True}),
        (["Electric_guitar,Music", "Piano,Music"], {0: True, 1: True}),
        (["['park']", "['park', 'wind']"], {1: True}),
        (["Speech", "Speech, Chirp, tweet"], {1: True}),
        (["car;horn", "park"], {0: False}),
        (["park", "wind", "park/wind", "park and wind"], {2: False, 3: False}),
        (["cafe/restaurant", "cafe", "C++", "C", "R&B", "Drum and bass", "Drum"], {}),
        (["Inside, small room", "Inside, public space", "Chirp, tweet", "Vehicle"], {}),
        (["Vehicle horn, car horn, honking", "Car", "Dishes, pots, and pans"], {}),
    ],
)
def test_lists_are_distinguished_from_class_names(labels, expected):
    assert check_labels(labels) == expected


@pytest.mark.parametrize(
    ("second_region", "expected"),
    [
        ("0.2\t0.8\twind", [("overlapping_labels", True)] * 2),
        ("0.4\t1.0\twind", [("overlapping_labels", False)] * 2),
        ("0.0\t0.6\twind", [("conflicting_labels", True)] * 2),
        ("0.59\t1.0\twind", []),
        ("0.2\t0.8\tpark", []),
    ],
)
def test_overlapping_regions_are_reported_with_both_rows(tmp_path, second_region, expected):
    write_clip(tmp_path, "a.wav", 0, duration_s=1)
    (tmp_path / "a.txt").write_text(f"0.0\t0.6\tpark\n{second_region}\n")
    problems = inspect_corpus(str(tmp_path), DataOptions()).problems
    problems = [problem for problem in problems if problem.kind.endswith("_labels")]
    assert [(problem.kind, problem.is_fatal) for problem in problems] == expected
    for problem in problems:
        assert "a.txt, line 1" in problem.message and "a.txt, line 2" in problem.message


@pytest.mark.parametrize("seed", range(30))
def test_overlaps_match_a_count_of_shared_seconds(seed):
    rng, clips = random.Random(seed), []
    for _ in range(12):
        name, start_s = rng.choice("ab"), rng.randrange(30)
        end_s = start_s + rng.randint(1, 9)
        clips.append(Clip(name, Path(name), rng.choice("xyz"), start_s=start_s, end_s=end_s))
    expected = {}
    for index, clip in enumerate(clips):
        covered_seconds = set(range(clip.start_s, clip.end_s))
        conflicting_clips = [
            candidate
            for candidate in clips
            if candidate.name == clip.name and candidate.label != clip.label
        ]
        overlaps_s = [
            len(covered_seconds.intersection(range(candidate.start_s, candidate.end_s)))
            for candidate in conflicting_clips
        ]
        if any(overlaps_s):
            expected[index] = 2 * max(overlaps_s) >= len(covered_seconds)
    assert {index: problem.is_fatal for index, problem in find_label_problems(clips)} == expected
