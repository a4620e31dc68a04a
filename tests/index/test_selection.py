"""`search` and `suggest` on generated vectors."""

import collections
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.linear_model import RidgeClassifier

from asc_jax import UserError
from asc_jax.data.corpus import Clip
from asc_jax.data.sources.synthetic import DATASET_SPECS
from asc_jax.index import load_index, search_index, selection, suggest_windows, write_windows
from asc_jax.index.search import find_tag, rank_windows
from tests.data.layouts import load_source
from tests.index.generated import TAG_NAMES, get_true_class, write_index
from tests.runs.harness import parse_table, run_command


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("generated"))


def get_rows(index, windows):
    return [int(*index.find_rows(*window[:3])) for window in windows]


def write_labels(path, windows):
    rows = [
        f"{w.path},{w.start_s},{w.end_s},c{get_true_class(*w[:2])},{w.sampling}\n" for w in windows
    ]
    path.write_text("filename,start_s,end_s,label,sampling\n" + "".join(rows))
    return path


@given(seed=st.integers(0, 99), count=st.integers(1, 80), quota=st.integers(1, 13))
def test_ranking_equals_rounds_over_all_recordings(index, seed, count, quota):
    scores = np.random.default_rng(seed).random(len(index))
    scores[scores < 0.2] = -np.inf
    seen_counts, keys = collections.Counter(), []
    for row in sorted(np.flatnonzero(scores > 0), key=lambda row: -scores[row]):
        keys.append((seen_counts[row // 12] // quota, -scores[row], row))
        seen_counts[row // 12] += 1
    expected = sorted((row for *_, row in sorted(keys)[:count]), key=lambda row: -scores[row])
    assert get_rows(index, rank_windows(index, scores, count, quota)) == expected


def test_search_limits_results_per_recording(index):
    windows = rank_windows(index, -np.arange(len(index), dtype=float), 10)
    assert get_rows(index, windows) == [0, 1, 12, 13, 24, 25, 36, 37, 48, 49]


def test_search_by_tag_returns_the_stored_scores(index):
    records = index.records
    expected = records["tag_scores"][records["tag_indices"] == TAG_NAMES.index("Rain")]
    windows = search_index(index, tag=" rain", count=100)
    assert [window.relevance for window in windows] == sorted(expected, reverse=True)
    assert search_index(index, tag="Dog") == []


def test_tag_lookup_accepts_synonyms_and_suggests_similar_names():
    assert [find_tag(TAG_NAMES, tag) for tag in ("DOG", "rooster")] == [0, 2]
    for tag, message in {"bark": "'Dog bark'", "Rian": "'Rain'", "": "--count=521"}.items():
        with pytest.raises(UserError, match=message):
            find_tag(TAG_NAMES, tag)


def test_removed_recordings_and_overlapping_windows_are_excluded(tmp_path, caplog):
    index = write_index(tmp_path, recording_count=2, window_count=3, tail_s=0.1)
    Path(index.recordings[0].path).unlink()
    results = rank_windows(index, np.arange(8.0), 8)
    assert [(w.path.name, w.start_s) for w in results] == [("rec1.wav", t) for t in (1.1, 0.5, 0)]
    suggestions = sorted(suggest_windows(index, 8))
    assert [(w.path.name, w.start_s) for w in suggestions] == [("rec1.wav", t) for t in (0, 0.5, 1)]
    assert caplog.text.count("rec0.wav' was changed or removed") == 1


@given(seed=st.integers(0, 99), covered_count=st.integers(0, 3))
def test_herding_equals_the_naive_greedy_algorithm(seed, covered_count):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(30 + covered_count, 5)), rng.random(30)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    kernel, indices = np.exp(points[:30] @ points.T - 1), list(range(30, 30 + covered_count))
    for _ in range(8):
        indices.append(max(range(30), key=lambda i: weights @ kernel[:, [*indices, i]].max(axis=1)))
    actual = selection.maximise_coverage(points[:30], weights, points[30:], 8)
    assert actual == indices[covered_count:]


def test_suggestions_cover_the_classes_and_never_repeat(index, tmp_path):
    windows = suggest_windows(index, 3, write_labels(tmp_path / "labels.csv", []))
    assert {get_true_class(*window[:2]) for window in windows} == {0, 1, 2}
    assert {window.sampling for window in windows} == {"representative"}
    while batch := suggest_windows(index, 12, write_labels(tmp_path / "labels.csv", windows)):
        windows += batch
    assert sorted(get_rows(index, windows)) == list(range(len(index)))
    assert [window.sampling for window in windows[10:70]] == (["uncertain"] * 9 + ["random"]) * 6


def test_uncertainty_sampling_selects_smaller_margins_than_random_sampling(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_CANDIDATE_COUNT", 128)  # so that the pool is subsampled
    index = write_index(tmp_path, window_count=72, noise_std=3)
    windows = suggest_windows(index, 60)
    classes = [get_true_class(*window[:2]) for window in windows]
    model = RidgeClassifier(3).fit(index.vectors[get_rows(index, windows)], classes)
    suggestions = suggest_windows(
        index, 60, write_labels(tmp_path / "labels.csv", windows), random_fraction=0.5
    )
    margins = collections.defaultdict(list)
    for window, row in zip(suggestions, get_rows(index, suggestions), strict=True):
        scores = np.sort(model.decision_function(index.vectors[[row]])[0])
        margins[window.sampling].append(scores[-1] - scores[-2])
    assert np.mean(margins["uncertain"]) < 0.7 * np.mean(margins["random"])


def test_labelled_regions_and_files_exclude_their_windows(index, tmp_path, caplog):
    first_path, second_path = (recording.path for recording in index.recordings[:2])
    (tmp_path / "link.wav").symlink_to(second_path)
    rows = f"{first_path};0,6;1,4;a\nlink.wav;;;b\nother.wav;0;1;a\n{first_path};2;2,5;\n"
    (tmp_path / "labels.csv").write_text("Title\n\nFile;Start;End;Class\n" + rows)
    windows = suggest_windows(index, 100, tmp_path / "labels.csv")
    assert set(range(len(index))) - set(get_rows(index, windows)) == {1, 2, *range(12, 24)}
    assert "1 of 3 labelled clips are not in the index" in caplog.text


def test_sampling_column_is_matched_in_any_case(index):
    path, start_s, end_s, *_ = index.get_window(0, "")
    clip = Clip("a", path, "a", start_s=start_s, end_s=end_s, columns=(("Sampling", "Random"),))
    assert selection.match_labels([clip], index.find_rows).samplings == ["random"]


def test_symlinked_output_is_written_at_its_target(index, tmp_path):
    (tmp_path / "link.tsv").symlink_to(tmp_path / "target.tsv")
    write_windows(tmp_path / "link.tsv", suggest_windows(index, 3))
    assert len(parse_table((tmp_path / "target.tsv").read_text())[1]) == 3


def measure_progress(index, rows, samplings):
    clips = [
        Clip(
            "",
            w.path,
            f"c{get_true_class(*w[:2])}",
            start_s=w.start_s,
            end_s=w.end_s,
            columns=(("sampling", w.sampling),),
        )
        for w in map(index.get_window, rows, itertools.cycle(samplings), strict=False)
    ]
    labels = selection.match_labels(clips, index.find_rows)
    return labels, selection.measure_progress(selection.WindowSampler(index), labels)


def test_accuracy_is_prequential_on_the_latest_random_windows(tmp_path):
    index = write_index(tmp_path, noise_std=5)
    labels, progress = measure_progress(index, range(48), ["random", "uncertain"])
    model, vectors = RidgeClassifier(0.3, fit_intercept=False), index.vectors
    expected = np.mean(
        [
            model.fit(vectors[:row], labels.labels[:row]).score(
                vectors[[row]], labels.labels[[row]]
            )
            for row in range(24, 48, 2)
        ]
    )
    assert (progress.random_count, progress.accuracy) == (12, pytest.approx(expected))
    assert progress.interval[0] < expected < progress.interval[1] < 1
    assert not progress.has_converged


def test_convergence_requires_stable_predictions_and_no_new_class(index):
    assert measure_progress(index, range(10), ["uncertain"])[1].changed_fraction is None
    assert measure_progress(index, range(48), ["uncertain"])[1].has_converged
    classes = [get_true_class(*index.get_window(row, "")[:2]) for row in range(len(index))]
    rows = np.argsort(classes, kind="stable")[:50]
    assert not measure_progress(index, rows, ["uncertain"])[1].has_converged


def test_labelled_output_is_a_data_set_and_is_never_replaced(index, tmp_path, monkeypatch):
    path = tmp_path / "next.tsv"
    monkeypatch.chdir(index.directory)
    write_windows(path, search_index(index, tag="Rain"))
    assert run_command("suggest", ".", "--count=30", f"--output={path}") == 0
    header, rows = parse_table(path.read_text())
    assert header[:4] == ["filename", "start_s", "end_s", "label"] and {r[3] for r in rows} == {""}
    for row in rows:
        row[3] = f"c{get_true_class(*row[:2])}"
    path.write_text(text := "".join("\t".join(row) + "\n" for row in [header, *rows]))
    assert run_command("suggest", ".", f"--output={path}") == 1 and path.read_text() == text
    monkeypatch.chdir(tmp_path.parent)
    corpus = load_source(path, find_copies=False)
    assert [(clip.start_s, clip.label) for clip in corpus.clips] == [
        (float(r[1]), r[3]) for r in rows
    ]


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda index: suggest_windows(index, 0), "count is 0"),
        (lambda index: suggest_windows(index, 5, "absent.tsv"), "does not exist"),
        (lambda index: suggest_windows(index, 5, random_fraction=2), "random_fraction is 2"),
        (lambda index: search_index(index), "either audio or tag"),
        (lambda index: search_index(index, tag="Dog", start_s=1), "apply to audio"),
        (lambda index: load_index(index.directory.parent), "is not an index"),
    ],
)
def test_invalid_argument_raises_user_error(index, function, message):
    with pytest.raises(UserError, match=message):
        function(index)


def test_labels_accept_multiple_sources_or_a_dataset_name(tmp_path):
    index = write_index(tmp_path)
    windows = suggest_windows(index, 6)
    subsets = {"a.csv": windows[:3], "b,c.csv": windows[3:], "empty.csv": []}
    paths = [write_labels(tmp_path / name, subset) for name, subset in subsets.items()]
    suggestions = suggest_windows(index, len(index), ",".join(f'"{path}"' for path in paths))
    assert set(get_rows(index, suggestions)) == {*range(len(index))} - {*get_rows(index, windows)}
    assert suggest_windows(index, 6, next(iter(DATASET_SPECS))) == windows
