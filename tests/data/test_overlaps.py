"""Clips that share part of their audio form one group, and clips that are only similar do not."""

import hashlib
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.data import duplicates, fingerprints, leakage
from asc_jax.data.corpus import Clip
from asc_jax.data.folds import split_validation_set
from tests.data.layouts import inspect_source, load_source, write_rows
from tests.data.noise import RATE_HZ, generate_noise, write_audio


def slice_segment(waveform, start_s, end_s):
    return waveform[round(start_s * RATE_HZ) : round(end_s * RATE_HZ)]


def extract_landmarks(waveform, block_size=2**20):
    extractor = fingerprints.LandmarkExtractor(RATE_HZ)
    samples = (np.round(waveform * 2**15) / 2**15).astype(np.float32)
    for start in range(0, len(samples), block_size):
        extractor.add_samples(samples[start : start + block_size])
    return fingerprints.finalise_landmarks([extractor])[0]


def find_roots(waveforms):
    sequences = [extract_landmarks(waveform) for waveform in waveforms]
    return duplicates.match_landmarks(sequences, np.arange(len(sequences))).tolist()


def make_partition(keys):
    keys = list(keys)
    return [keys.index(key) for key in keys]


def load_clips(source, **options):
    return load_source(source, scoring_only=True, **options).clips


def get_messages(source, **options):
    problems = inspect_source(source, **options).problems
    return {problem.kind: problem.message for problem in problems}


def make_random_landmarks(rng, landmark_count):
    rows = rng.integers(2**32, size=(landmark_count, 4), dtype=np.uint32)
    rows[:, 0] = rng.integers(120, 400, landmark_count).cumsum()
    return rows


def test_overlapping_segments_with_hashed_names_are_one_group(tmp_path):
    recordings = {}
    for recording, segment in itertools.product(range(8), range(3)):
        name = hashlib.sha256(f"{recording} {segment}".encode()).hexdigest()[:12]
        waveform, start_s = generate_noise(recording, 9, response_seed=0), 1.9371 * segment
        path = tmp_path / "ab"[recording % 2] / f"{name}.wav"
        recordings[write_audio(path, slice_segment(waveform, start_s, start_s + 4))] = recording
    corpus = load_source(tmp_path)
    expected = np.array([recordings[clip.path] for clip in corpus.clips])
    assert make_partition(clip.group for clip in corpus.clips) == make_partition(expected)
    assert all(set(expected[train]).isdisjoint(expected[test]) for train, test in corpus.folds)
    assert "24 clips of different files or groups (sets: 8)" in get_messages(tmp_path)["overlap"]
    assert len({clip.group for clip in load_clips(tmp_path, find_copies=False)}) == 24


def test_few_numbered_files_do_not_remove_the_no_groups_warning(tmp_path):
    names = ["ash", "birch", "cedar", "elm", "fir", "oak", "yard_1", "yard_2"]
    for seed, name in enumerate(names):
        write_audio(tmp_path / "ab"[seed < 3] / f"{name}.wav", generate_noise(seed, 0.25))
    assert {"cuts", "no_groups"} <= get_messages(tmp_path).keys()
    for seed, name in enumerate(["lane_1", "lane_2", "pond_1", "pond_2"], 10):
        write_audio(tmp_path / "ab"[seed < 12] / f"{name}.wav", generate_noise(seed, 0.25))
    assert "no_groups" not in get_messages(tmp_path)


@given(st.integers(0, 10**6), st.floats(0, 3), st.floats(0.01, 4), st.sampled_from([-1, 1]))
def test_landmarks_are_invariant_to_offset_gain_and_polarity(seed, start_s, gain, polarity):
    waveform = generate_noise(seed, 8, response_seed=0)
    first_segment = slice_segment(waveform, 0, start_s + 2)
    second_segment = polarity * gain * slice_segment(waveform, start_s, 8)
    assert find_roots(
        [first_segment, second_segment, generate_noise(seed + 1, 8, response_seed=0)]
    ) == [0, 0, 2]


def test_overlaps_are_found_across_formats_rates_and_channel_counts(tmp_path):
    formats = [
        *((".wav", 8000, 2), (".ogg", 22050, 1), (".mp3", 44100, 1), (".m4a", 48000, 2)),
        *((".opus", 48000, 2), (".aiff", 44101, 1), (".flac", 96000, 1), (".wav", 11025, 1)),
    ]
    for seed, (suffix, rate_hz, channel_count) in enumerate(formats):
        waveform = generate_noise(seed, 6, response_seed=0)
        write_audio(tmp_path / f"{seed}.wav", slice_segment(waveform, 0, 4.123))
        segment = 0.4 * slice_segment(waveform, 2.123, 6)
        write_audio(tmp_path / f"{100 + seed}{suffix}", segment, rate_hz, channel_count)
    clips = load_clips(tmp_path)
    expected = make_partition(int(clip.path.stem) % 100 for clip in clips)
    assert make_partition(clip.group for clip in clips) == expected


def test_segment_is_matched_inside_a_long_file_and_its_regions(tmp_path):
    waveform = generate_noise(0, 200)
    write_audio(tmp_path / "long.wav", waveform)
    write_audio(tmp_path / "short.flac", slice_segment(waveform, 171.317, 173.317))
    assert [clip.group for clip in load_clips(tmp_path)] == ["long.wav"] * 2
    regions = [(10, 15), (12.71, 20), (20, 25), (165, 175)]
    rows = [["long.wav", "a", f"g{index}", *region] for index, region in enumerate(regions)]
    header = ["file", "label", "group", "start_s", "end_s"]
    table = write_rows(tmp_path / "t.csv", [header, *rows, ["short.flac", "a", "g4", "", ""]], ",")
    assert make_partition(clip.group for clip in load_clips(table)) == [0, 0, 2, 3, 3]


@pytest.mark.parametrize(("seed", "block_size"), [(590, 200), (1, 1152), (2, 100_003)])
def test_block_size_does_not_change_the_landmarks(seed, block_size):
    waveform = generate_noise(seed, 40)
    expected = fingerprints.parse_landmarks(extract_landmarks(waveform))
    actual = fingerprints.parse_landmarks(extract_landmarks(waveform, block_size))
    assert len(expected) > 120 and np.array_equal(actual[:, 0], expected[:, 0])
    assert np.bitwise_count(actual ^ expected).sum() <= 2  # rounding can flip a feature near zero


@pytest.mark.parametrize("noise_level", [0, 1e-4, 1e-3, 1e-2, 1e-1])
def test_recordings_of_one_periodic_sound_do_not_match(noise_level):
    time_s = np.arange(12 * RATE_HZ) / RATE_HZ
    buzz = sum(np.sin(2 * np.pi * 59.9 * k * time_s + k * k) / k for k in range(1, 30))
    sounds = [
        np.zeros_like(time_s),
        np.sin(2 * np.pi * 440 * time_s),
        np.sin(2 * np.pi * 440 * time_s) * (time_s % 0.7 < 0.1),
        np.sin(2 * np.pi * (500 * time_s + 60 * np.sin(5 * time_s))),
        buzz,
        buzz * (1 + np.sin(9 * time_s)) / 2,
        sum(np.sin(2 * np.pi * 50 * k * (time_s + time_s**2 / 100)) / k for k in range(1, 15)),
        5.0 * (np.arange(len(time_s)) % 5300 == 9),
        *(
            np.resize(generate_noise(99, period_s) / 0.06, len(time_s))
            for period_s in (0.07, 0.45, 1.3)
        ),
    ]
    waveforms = [
        0.05 * slice_segment(sound, 0.613 * clip_index, 0.613 * clip_index + 6)
        + noise_level / 0.06 * generate_noise(10 * index + clip_index, 6, response_seed=0)
        for index, sound in enumerate(sounds)
        for clip_index in range(6)
    ]
    assert find_roots(waveforms) == list(range(len(waveforms)))


def test_shared_silence_or_a_single_click_does_not_match():
    click, silence = 8 * generate_noise(100, 0.1), np.zeros(2 * RATE_HZ)
    waveforms = [
        np.concatenate([generate_noise(seed), silence, click, silence]) for seed in range(6)
    ]
    assert find_roots(waveforms) == list(range(6))


def test_match_landmarks_finds_inserted_overlaps_among_many_clips():
    rng = np.random.default_rng(0)
    clips = [make_random_landmarks(rng, 20) for _ in range(4000)]
    for source in range(200):
        shared_rows = clips[source][-6:].copy()
        shared_rows[:, 0] -= shared_rows[0, 0]
        shared_rows[:, 1:] ^= np.packbits(rng.random((6, 96)) < 0.06, axis=1).view(np.uint32)
        clips.append(shared_rows)
    roots = duplicates.match_landmarks([rows.tobytes() for rows in clips], np.arange(4200))
    assert roots.tolist() == [*range(4000), *range(200)]


def test_landmarks_at_inconsistent_offsets_do_not_match():
    rows = make_random_landmarks(np.random.default_rng(0), 10)
    time_scaled_rows = rows * np.array([7, 1, 1, 1], np.uint32)
    time_scaled_rows[:, 0] += 100_000 * np.arange(10, dtype=np.uint32)
    roots = duplicates.match_landmarks([rows.tobytes(), time_scaled_rows.tobytes()], np.arange(2))
    assert roots.tolist() == [0, 1]


def test_predefined_groups_and_folds_that_divide_shared_audio_are_reported(tmp_path):
    rows = []
    for index in range(12):
        start_s = 1.77 * (index % 2)
        segment = slice_segment(generate_noise(index // 2, 6), start_s, start_s + 4)
        rows.append([write_audio(tmp_path / f"{index}.wav", segment).name, "ab"[index // 2 % 2]])

    def inspect_column(name, values):
        table = [
            ["file", "label", name],
            *([*row, value] for row, value in zip(rows, values, strict=True)),
        ]
        return get_messages(write_rows(tmp_path / "t.csv", table, ","))

    assert "overlap" not in inspect_column("group", [index // 2 for index in range(12)])
    assert "(sets: 6)" in inspect_column("group", range(12))["overlap"]
    assert "audio_on_both_sides" not in inspect_column("split", ["train"] * 8 + ["test"] * 4)
    messages = inspect_column("split", ["train"] * 9 + ["test"] * 3)
    assert "test sets of a predefined fold (1): '9.wav'" in messages["audio_on_both_sides"]


def test_one_recording_per_class_still_has_a_validation_set(tmp_path):
    for recording, segment in itertools.product(range(2), range(5)):
        waveform = slice_segment(generate_noise(recording, 8), segment, segment + 4)
        write_audio(tmp_path / "ab"[recording] / f"{segment}.wav", waveform)
    clips = load_clips(tmp_path)
    assert len({clip.group for clip in clips}) == 2
    _, validation = split_validation_set(clips, fraction=0.2, seed=0)
    assert sorted(clips[index].label for index in validation) == ["a", "b"]


def test_stored_landmarks_are_bounded_and_still_match_long_overlaps(monkeypatch):
    monkeypatch.setattr(leakage, "MAX_STORED_LANDMARK_COUNT", 1000)
    rng = np.random.default_rng(0)
    clips = [
        Clip("", Path(), digest=str(index), fingerprint=rng.bytes(32) + b"\0")._replace(
            landmarks=make_random_landmarks(rng, 40).tobytes()
        )
        for index in range(110)
    ]
    stored_landmarks = leakage.collect_signatures(clips[:100]).to_model_fields()["landmarks"]
    assert stored_landmarks.nbytes == 16 * 1000
    matches = duplicates.match_reference(clips, np.zeros((0, 33), np.uint8), stored_landmarks)
    assert matches.tolist() == [True] * 100 + [False] * 10
