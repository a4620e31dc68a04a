import contextlib
import itertools
import pickle

import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st

from asc_jax import UserError, load_model, write_labels
from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus
from asc_jax.data.sources.annotations import read_audacity
from asc_jax.inference.segments import Segmenter, smooth
from asc_jax.storage import labels
from tests.data import layouts
from tests.runs.harness import CLASSES, run_command, train_system


@given(st.integers(0, 999), st.integers(1, 6), st.floats(0, 2))
def test_smooth_matches_exhaustive_search(seed, window_count, penalty):
    scores = np.random.default_rng(seed).random((window_count, 3))

    def compute_path_score(path):
        return scores[range(window_count), path].sum() - penalty * np.count_nonzero(np.diff(path))

    best_score = max(
        compute_path_score(list(path)) for path in itertools.product(range(3), repeat=window_count)
    )
    segments = smooth(
        range(window_count), range(1, window_count + 1), scores, "012", smoothing_s=penalty
    )
    path = [int(label) for start_s, end_s, label in segments for _ in range(int(end_s - start_s))]
    assert compute_path_score(path) == pytest.approx(best_score)


@given(st.integers(0, 999), st.floats(0, 2))
def test_incremental_label_file_matches_batch_smoothing_of_each_prefix(
    tmp_path_factory, seed, smoothing_s
):
    probabilities = np.random.default_rng(seed).dirichlet([0.3] * 3, 25)
    path, segmenter = tmp_path_factory.mktemp("live") / "a.txt", Segmenter("abé", smoothing_s)
    start_times_s = np.arange(25) / 2
    with contextlib.closing(labels.IncrementalLabelFile(path)) as label_file:
        for window_count, (start_s, row) in enumerate(
            zip(start_times_s, probabilities, strict=True), 1
        ):
            final_segments = segmenter.add_window(start_s, start_s + 1, row)
            label_file.update_segments(final_segments, segmenter.get_pending_segments())
            windows = (
                start_times_s[:window_count],
                start_times_s[:window_count] + 1,
                probabilities[:window_count],
            )
            expected = labels.format_labels(smooth(*windows, "abé", smoothing_s=smoothing_s))
            assert path.read_text(encoding="utf-8") == expected


@pytest.mark.parametrize("has_tie", [False, True])
def test_segmenter_has_bounded_state_and_exact_times(has_tie):
    # With the tie, class c stays within one penalty of the best path, so the paths never merge.
    rows = [[1, 0, 0.75], [0, 1, 0.75]] if has_tie else [[1, 0, 0], [0, 1, 0]]
    segmenter, start_s, segments = Segmenter("abc", 0.25), 10 * 365 * 86400, []
    for index in range(6000):
        segments += segmenter.add_window(start_s + index, start_s + index + 1, rows[index % 2])
    assert len(pickle.dumps(segmenter)) < 30_000 and len(segments) > 4000
    assert segments[3999] == (start_s + 3999, start_s + 4000, "b")


@pytest.mark.parametrize("hop_s", [10, 5, 0.5])
def test_smooth_removes_short_segments_and_preserves_transitions_at_any_hop(hop_s):
    is_class_b = np.zeros(1200)
    is_class_b[200:300] = is_class_b[600:] = 1
    start_times_s = np.arange(0, 110.1, hop_s)
    b_probabilities = np.array(
        [is_class_b[round(10 * start_s) :][:100].mean() for start_s in start_times_s]
    )
    windows = start_times_s, start_times_s + 10, np.c_[1 - b_probabilities, b_probabilities]
    first_segment, second_segment = smooth(*windows, "ab")
    assert (first_segment.start_s, first_segment.label) == (0, "a")
    assert (second_segment.label, second_segment.end_s) == ("b", 120)
    assert first_segment.end_s == second_segment.start_s == pytest.approx(60, abs=hop_s / 2)
    assert len(smooth(*windows, "ab", smoothing_s=0)) == 4


def test_write_labels_round_trips_special_characters(tmp_path):
    names = ["=1+1", '"quoted", too', "'tis", "-", "café/餐厅", "a\tb\nc"]
    write_labels(tmp_path / "a.txt", [(index, index + 1, name) for index, name in enumerate(names)])
    assert (tmp_path / "a.txt").read_text().startswith("0.000000\t1.000000\t'=1+1\n1.0")
    regions = read_audacity(tmp_path / "a.txt", "a.txt")
    assert [region.label for region in regions] == [*names[:-1], "a b c"]


def test_segment_files_are_usable_as_training_labels(get_trained_run, tmp_path, capsys):
    directory, model_flag = tmp_path / "data", f"--model={get_trained_run('baseline')}"
    directory.mkdir()
    names = ["dawn.wav", "dawn.flac", "noon.wav", "dusk.wav"]
    for file_index, name in enumerate(names):
        clips = [
            layouts.generate_tone(class_index, 3 * file_index + class_index, duration_s=3)
            for class_index in (2, 0, 1)
        ]
        soundfile.write(directory / name, np.concatenate(clips), 16000)
    exit_status = run_command(
        "predict", model_flag, directory, "--window_s=0.5", f"--segments={directory}/a.txt"
    )
    assert exit_status == 1
    assert "Specify a directory" in capsys.readouterr().err
    exit_status = run_command(
        "predict", model_flag, directory, "--window_s=0.5", f"--segments={directory}"
    )
    assert exit_status == 0
    expected = [
        (3 * index, 3 * index + 3, CLASSES[class_index])
        for index, class_index in enumerate((2, 0, 1))
    ]
    for name in ("dawn.wav.txt", "dawn.flac.txt", "noon.txt"):
        assert [region[2:5] for region in read_audacity(directory / name, name)] == expected
    train_system(
        "baseline", directory, tmp_path / "run", data__fold_count=2, data__find_copies=False
    )
    retrained_model = load_model(tmp_path / "run")
    assert retrained_model.timeline(directory / "noon.wav", window_s=0.5).segments() == expected
    for prediction in (
        retrained_model.predict(directory / "noon.wav"),
        retrained_model.timeline(directory, window_s=9),
    ):
        with pytest.raises(UserError, match="one recording"):
            prediction.segments()


def test_predictions_do_not_replace_class_directories(get_trained_run, tmp_path, monkeypatch):
    directory = tmp_path / "data"
    for class_index, label in enumerate(("north", "south")):
        layouts.write_clip(directory, f"{label}/{label}.wav", class_index, duration_s=1)
    flags = "--window_s=0.5", f"--segments={directory}", f"--output={directory}/out.tsv"
    assert run_command("predict", f"--model={get_trained_run('baseline')}", directory, *flags) == 0
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "empty_cache"))
    inspection = inspect_corpus(str(directory), DataOptions())
    assert inspection.corpus.classes == ("north", "south")
    assert "'north/north.txt', 'out.tsv', 'south/south.txt'" in inspection.format_summary()
