import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st
from scipy.sparse.csgraph import connected_components

from asc_jax.data import duplicates, file_checks, fingerprints
from asc_jax.data.folds import split_validation_set
from tests.data.layouts import inspect_source, load_source, write_rows
from tests.data.noise import RATE_HZ, generate_noise, write_audio


def count_distinct_fingerprints(waveforms):
    quantised_waveforms = [
        (np.round(waveform * 2**15) / 2**15).astype(np.float32) for waveform in waveforms
    ]
    rows = fingerprints.compute_fingerprints(
        [(waveform, RATE_HZ) for waveform in quantised_waveforms]
    )
    return len(set(duplicates.match_fingerprints(fingerprints.stack_fingerprints(rows))))


def test_transcoded_duplicates_form_one_group(tmp_path):
    formats = [
        *((".flac", 16000, 1), (".wav", 8000, 2), (".ogg", 22050, 1), (".mp3", 16000, 1)),
        *((".mp3", 44100, 2), (".m4a", 48000, 1), (".aac", 22050, 1), (".opus", 48000, 2)),
        *((".aiff", 44101, 1), (".flac", 96000, 1), (".wav", 11025, 1), (".flac", 16000, 2)),
    ]
    for index, (suffix, rate_hz, channel_count) in enumerate(formats):
        waveform = generate_noise(index, (1, 0.5, 1, 5)[index % 4])
        directory = tmp_path / "abc"[index % 3]
        write_audio(directory / f"{index}.wav", waveform)
        write_audio(
            directory / f"{100 + index}{suffix}",
            (0.3, -1.5)[index % 2] * waveform,
            rate_hz,
            channel_count,
        )
    inspection = inspect_source(tmp_path)
    pairs = {(int(clip.path.stem) % 100, clip.group) for clip in inspection.corpus.clips}
    assert len(pairs) == inspection.to_json()["groups"] == len(formats)
    assert (
        "Duplicates, with matching audio: 'a/0.wav', 'a/100.flac'." in inspection.format_summary()
    )
    assert "data.find_copies=False" in inspection.format_summary()
    assert len({clip.group for clip in load_source(tmp_path, find_copies=False).clips}) == 2 * len(
        formats
    )


@pytest.mark.parametrize("suffix", [".wav", ".flac"])
def test_segment_analysis_matches_that_of_an_equal_file(tmp_path, suffix):
    waveform = np.concatenate([np.zeros(5 * RATE_HZ), generate_noise(0, 20), np.zeros(RATE_HZ)])
    write_audio(tmp_path / f"long{suffix}", waveform)
    time_ranges = [(18, 26), (0, 2), (0, 10), (7, 8), (12.5, 17.5), (7.5, 8.5)]
    rows = [[f"long{suffix}", "a", *time_range] for time_range in time_ranges]
    for index, (start_s, end_s) in enumerate(time_ranges):
        write_audio(
            tmp_path / f"{index}.wav", waveform[int(start_s * RATE_HZ) : int(end_s * RATE_HZ)]
        )
        rows.append([f"{index}.wav", "a", "", ""])
    table = write_rows(tmp_path / "t.csv", [["file", "label", "start_s", "end_s"], *rows], ",")
    clips = load_source(table, scoring_only=True).clips
    analyses = [
        (clip.fingerprint, clip.is_silent, clip.is_padded, clip.duplicate_id) for clip in clips
    ]
    assert analyses[:6] == analyses[6:] and len({clip.duplicate_id for clip in clips}) == 6
    assert [clip.is_silent for clip in clips[:6]] == [False, True, False, False, False, False]
    assert [clip.is_padded for clip in clips[:6]] == [True, False, True, False, False, False]


@given(st.integers(0, 10**6), st.floats(0.05, 4), st.integers(0, 2000), st.integers(0, 2000))
def test_fingerprint_is_invariant_to_gain_delay_and_padding(seed, gain, delay, padding):
    waveform = generate_noise(seed)
    duplicate = gain * np.pad(waveform, (delay, padding))
    assert count_distinct_fingerprints([waveform, duplicate, generate_noise(seed + 1)]) == 2


def test_fingerprint_matches_high_pass_filtered_audio():
    waveform = np.fft.irfft(np.fft.rfft(generate_noise(0)) * (np.arange(RATE_HZ // 2 + 1) > 1500))
    assert count_distinct_fingerprints([waveform, 0.7 * waveform]) == 1


@pytest.mark.parametrize("noise_level", [0, 1e-4, 1e-3, 1e-2, 1e-1])
def test_stationary_recordings_of_one_site_are_not_duplicates(noise_level):
    time_s = np.arange(RATE_HZ) / RATE_HZ
    hum = np.sin(2 * np.pi * 50 * time_s)
    buzz = sum(np.sin(2 * np.pi * 59.9 * k * time_s + k * k) / k for k in range(1, 30))
    pulse_train = 5.0 * (np.arange(RATE_HZ) % 1700 == 9)
    drifting_buzz = sum(
        np.sin(2 * np.pi * 50 * k * (time_s + time_s**2 / 100)) / k for k in range(1, 15)
    )
    modulated_buzz, decaying_buzz = buzz * (1 + np.sin(9 * time_s)) / 2, buzz * np.exp(-4 * time_s)
    buzzes = buzz, drifting_buzz, modulated_buzz, decaying_buzz
    site_signals = [hum, *buzzes, pulse_train, np.ones(RATE_HZ)]
    waveforms = [
        (0.05 + 0.005 * clip_index) * site_signal
        + noise_level / 0.06 * generate_noise(20 * index + clip_index, response_seed=0)
        for index, site_signal in enumerate(site_signals)
        for clip_index in range(20)
    ]
    assert count_distinct_fingerprints(waveforms) == len(waveforms)


def test_lossless_duplicates_match_without_spectral_detail(tmp_path):
    waveforms = [
        generate_noise(0, 0.05),
        0.1 * np.sin(np.arange(8000) / 9),
        0.2 * np.sin(np.arange(8000) / 9),
    ]
    for index, waveform in enumerate(waveforms):
        for suffix in (".wav", ".flac"):
            write_audio(tmp_path / f"{index}{suffix}", np.round(waveform * 2**13) / 2**15)
    clips = load_source(tmp_path, scoring_only=True).clips
    assert [clip.group for clip in clips] == [f"{index // 2}.flac" for index in range(6)]


def test_silent_files_are_not_duplicates_even_with_identical_bytes(tmp_path):
    for index in range(12):
        write_audio(
            tmp_path / "ab"[index % 2] / f"{index}.wav", generate_noise(index, 0.25) * (index > 5)
        )
    corpus = load_source(tmp_path)
    assert len({clip.group for clip in corpus.clips}) == 12
    assert not any(clip.duplicate_id for clip in corpus.clips)


@given(st.integers(0, 10**6), st.integers(1, 300))
def test_match_fingerprints_equals_brute_force_search(seed, clip_count):
    rng = np.random.default_rng(seed)
    bits = rng.random((clip_count, 256)) < 0.5
    bits = bits[rng.integers(clip_count, size=clip_count)] ^ (rng.random((clip_count, 256)) < 0.06)
    rows = np.column_stack([np.packbits(bits, axis=1), np.full(clip_count, 68, np.uint8)])
    _, expected = connected_components((bits[:, None] != bits).sum(axis=-1) <= 68)
    roots = duplicates.match_fingerprints(rows)
    assert np.array_equal(np.unique(roots, return_inverse=True)[1], expected)


def test_match_fingerprints_merges_a_large_bucket():
    bits = np.random.default_rng(0).random((3000, 256)) < 0.02
    rows = np.column_stack([np.packbits(bits, axis=1), np.full(3000, 68, np.uint8)])
    assert not duplicates.match_fingerprints(rows).any()


def test_duplicate_in_the_test_set_is_reported_and_does_not_change_the_validation_set(tmp_path):
    """The test clip matches two training clips that do not match each other."""
    shared_noise, first_noise, second_noise = (
        generate_noise(seed, response_seed=0) for seed in (100, 101, 102)
    )
    waveforms = [
        shared_noise + 0.85 * first_noise,
        shared_noise + 0.85 * second_noise,
        *map(generate_noise, range(2, 16)),
    ]
    for index, waveform in enumerate(waveforms):
        write_audio(
            tmp_path / f"{'train' if index < 12 else 'test'}/{'ab'[index % 2]}/{index}.wav",
            waveform,
        )

    def load_splits():
        corpus = load_source(tmp_path)
        train = [corpus.clips[i] for i in corpus.folds[0].train]
        splits = [
            split_validation_set(train, fraction=0.3, seed=seed)[1].tolist() for seed in range(8)
        ]
        return corpus, ([clip.group for clip in train], splits)

    _, expected_splits = load_splits()
    write_audio(tmp_path / "test/a/12.wav", shared_noise + 0.425 * (first_noise + second_noise))
    corpus, actual_splits = load_splits()
    assert sum(bool(clip.duplicate_id) for clip in corpus.clips) == 3
    assert actual_splits == expected_splits
    assert any(
        "test sets of a predefined fold (1): 'test/a/12.wav'" in warning
        for warning in corpus.warnings
    )


def test_file_modified_during_analysis_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(file_checks, "_MIN_FILE_AGE_NS", -(10**9))
    path = write_audio(tmp_path / "a/0.wav", generate_noise(0))
    compute_digest = file_checks.compute_file_digest
    replacement_path = write_audio(tmp_path / ".other.wav", generate_noise(1, 2))
    original_path = write_audio(tmp_path / ".original.wav", generate_noise(0))

    def create_symlink(target):
        path.unlink()
        path.symlink_to(target)

    create_symlink(original_path)
    monkeypatch.setattr(
        file_checks,
        "compute_file_digest",
        lambda path: create_symlink(replacement_path) or compute_digest(path),
    )
    (clip,) = inspect_source(tmp_path).corpus.clips
    assert not clip.digest or (clip.digest, clip.duration_s) == (
        compute_digest(replacement_path),
        2,
    )
    create_symlink(original_path)
    monkeypatch.setattr(file_checks, "compute_file_digest", compute_digest)
    (clip,) = inspect_source(tmp_path).corpus.clips
    assert clip.digest == compute_digest(original_path)
    assert clip.duration_s == soundfile.info(original_path).duration
