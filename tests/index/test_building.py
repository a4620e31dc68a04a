"""`index`, `tag`, `search --audio` and `embed`, with YAMNet's random weights unless stated."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from sklearn.decomposition import PCA

from asc_jax import UserError
from asc_jax.index import build_index, embed_audio, load_index, search_index, tag_audio, vectors
from tests.data.layouts import generate_tone
from tests.runs.harness import ROOT, parse_table, replace_in_file, run_command

RATE_HZ = 16_000
OPTIONS = {"window_s": 1, "weights": "random"}
KILLED_SCRIPT = """
import itertools, os, signal, sys
from asc_jax.index import building
building._COMMIT_INTERVAL_S, counter = 0, itertools.count(1)
execute = building._IndexUpdater._execute_sql
def execute_and_kill(self, statement, *values):
    execute(self, statement, *values)
    if statement.startswith("INSERT INTO windows") and next(counter) == 6:
        os.kill(os.getpid(), signal.SIGKILL)
building._IndexUpdater._execute_sql = execute_and_kill
building.build_index(sys.argv[1], sys.argv[2], window_s=1, weights="random")
"""


def write_recording(path, classes, seed=0, gain=1):
    """Writes one second of each class, where None is digital silence."""
    tones = [
        generate_tone(label or 0, [seed, i], duration_s=1) * (label is not None)
        for i, label in enumerate(classes)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, gain * np.concatenate(tones), RATE_HZ, "FLOAT")
    return path


def write_recordings(directory):
    return [
        write_recording(directory / f"{index}.wav", np.roll([0, 1, 2, 1], index), index)
        for index in range(3)
    ]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    return build_index(write_recordings(directory / "audio"), directory / "index", **OPTIONS).index


def get_audio_directory(index):
    return index.directory.with_name("audio")


def test_index_does_not_depend_on_order_or_batches(index, tmp_path):
    paths = sorted(get_audio_directory(index).iterdir())
    assert [path.name for path in paths] == ["0.wav", "1.wav", "2.wav"]  # nothing was added
    build_index(paths[2], tmp_path, **OPTIONS)
    update = build_index([paths[1], paths[0], paths[1]], tmp_path)
    assert update.new_window_count == 8 and len(list(tmp_path.glob("records-*"))) == 1
    assert update.index.records.tobytes() == index.records.tobytes()
    assert update.index.records["start_s"].tolist() == [0, 1, 2, 3] * 3
    assert build_index(paths, tmp_path).new_window_count == 0


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_index_resumes_to_the_same_search_results(index, tmp_path):
    audio_directory = get_audio_directory(index)
    command = [sys.executable, "-c", KILLED_SCRIPT, audio_directory, tmp_path]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="is unfinished"):
        load_index(tmp_path)
    update = build_index(audio_directory, tmp_path)
    assert update.new_window_count == 6
    assert update.index.records.tobytes() == index.records.tobytes()
    query = {"audio": audio_directory / "0.wav", "end_s": 1}
    assert search_index(update.index, **query) == search_index(index, **query)


def test_changed_renamed_and_removed_files_are_detected(tmp_path):
    paths = write_recordings(tmp_path / "audio")
    build_index(paths, tmp_path / "index", **OPTIONS)
    status = paths[0].stat()
    write_recording(paths[0], [2, 2, 2, 2])
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    renamed_path = paths[1].rename(paths[1].with_name("renamed.wav"))
    paths[2].unlink()
    update = build_index(renamed_path, tmp_path / "index")
    expected = build_index(tmp_path / "audio", tmp_path / "new", **OPTIONS).index
    assert update.new_window_count == 4 and update.index.recordings == expected.recordings
    assert update.index.records.tobytes() == expected.records.tobytes()


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_recordings_on_a_remounted_disk_are_not_encoded_again(tmp_path, has_mount_point):
    disk, workdir = tmp_path / "disk", tmp_path / "index"
    paths = [*write_recordings(disk), write_recording(tmp_path / "local/a.wav", [0, 1], seed=9)]
    expected_records = build_index(paths, workdir, **OPTIONS).index.records.tobytes()
    unmounted_disk = disk.rename(tmp_path / "unmounted")
    if has_mount_point:
        disk.mkdir()
    assert len(build_index(paths[-1], workdir).index.records) == 2
    shutil.rmtree(disk, ignore_errors=True)
    update = build_index(unmounted_disk.rename(disk), workdir)
    assert update.new_window_count == 0 and update.index.records.tobytes() == expected_records
    # The windows of a file that is deleted from a mounted disk are not kept.
    paths[0].rename(tmp_path / "deleted.wav")
    build_index(disk, workdir)
    assert build_index(tmp_path / "deleted.wav", workdir).new_window_count == 4


def test_unreadable_files_and_silent_windows_are_omitted(tmp_path, capsys):
    path = write_recording(tmp_path / "audio/a.wav", [0, None, 1])
    (tmp_path / "audio/corrupt.wav").write_bytes(b"RIFF" + bytes(100))
    shutil.copy(path, tmp_path / "audio/back\\slash.wav")
    flags = f"--workdir={tmp_path / 'index'}", "--window_s=1", "--config.backbone.weights=random"
    assert run_command("index", tmp_path / "audio", *flags) == 1
    messages = capsys.readouterr().err
    assert "corrupt.wav" in messages and "Rename it" in messages and "random weights" in messages
    assert load_index(tmp_path / "index").records["start_s"].tolist() == [0, 2]


def test_invalid_arguments_do_not_modify_the_index_or_the_audio(index, tmp_path):
    audio_directory = get_audio_directory(index)
    for arguments, options, message in [
        ((audio_directory, index.directory), {"window_s": 2}, "was created with 1.0"),
        ((audio_directory, index.directory), {"channel": 1}, "was created with all channels"),
        ((audio_directory, audio_directory), OPTIONS, "neither an index nor an empty directory"),
        ((tmp_path / "absent", tmp_path / "index"), OPTIONS, "not files"),
        ((audio_directory, tmp_path / "index"), {"window_s": float("nan")}, "window_s is nan"),
    ]:
        with pytest.raises(UserError, match=message):
            build_index(*arguments, **options)
    assert len(list(audio_directory.iterdir())) == 3 and not list(tmp_path.iterdir())


def test_newer_format_is_rejected_and_truncated_records_are_rebuilt(index, tmp_path):
    shutil.copytree(index.directory, directory := tmp_path / "index")
    os.truncate(next(directory.glob("records-*")), 100)
    with pytest.raises(UserError, match="is corrupt"):
        load_index(directory)
    update = build_index(get_audio_directory(index), directory)
    assert update.index.records.tobytes() == index.records.tobytes()
    replace_in_file(directory / "index.json", '"format": 1', '"format": 2')
    with pytest.raises(UserError, match="newer asc-jax"):
        load_index(directory)


def test_search_finds_the_example_class_at_any_gain(index, tmp_path, capsys):
    tables = []
    for gain in (1, 2**-6):
        path = write_recording(tmp_path / "query.wav", [0, 2], seed=9, gain=gain)
        flags = f"--audio={path}", "--start_s=1", "--count=3"
        assert run_command("search", index.directory, *flags) == 0
        tables.append(parse_table(capsys.readouterr().out)[1])
    matches = sorted((row[0][-5:], row[1]) for row in tables[0])
    assert matches == [("0.wav", "2.0"), ("1.wav", "3.0"), ("2.wav", "0.0")]
    assert tables[0] == tables[1]


def test_embed_reproduces_the_stored_vectors(index, tmp_path):
    audio_directory, output_path = get_audio_directory(index), tmp_path / "vectors.npz"
    flags = f"--index={index.directory}", "--window_s=1", f"--output={output_path}"
    assert run_command("embed", audio_directory, *flags) == 0
    arrays = np.load(output_path)
    np.testing.assert_allclose(arrays["vector"], index.vectors, atol=1e-4)
    assert arrays["end_s"].tolist() == [1, 2, 3, 4] * 3
    (tmp_path / "clips.csv").write_text(f"File;Start;End\n{audio_directory}/1.wav;2;3\n")
    arrays = embed_audio(index, tmp_path / "clips.csv")
    np.testing.assert_allclose(arrays["vector"], index.vectors[[6]], atol=1e-4)


def test_tag_lists_the_scores_that_the_index_stores(index, tmp_path):
    path, output_path = get_audio_directory(index) / "0.wav", tmp_path / "tags.tsv"
    flags = "--window_s=1", "--config.backbone.weights=random", f"--output={output_path}"
    for _ in range(2):  # The second run replaces the first's output.
        assert run_command("tag", path, *flags) == 0
    header, rows = parse_table(output_path.read_text())
    assert header == ["filename", "start_s", "end_s", "tag", "score"]
    records = index.records[:4]
    assert [row[3] for row in rows] == [
        index.tag_names[i] for i in records["tag_indices"][:, :5].flat
    ]
    scores = [float(row[4]) for row in rows]
    np.testing.assert_allclose(scores, records["tag_scores"][:, :5].ravel(), atol=1e-3)
    assert run_command("tag", path, f"--output={path}") == 1


@pytest.mark.parametrize("arguments", [["tag"], ["index", "--workdir=unused"]])
def test_weights_flag_without_a_value_is_rejected(arguments, capsys):
    assert run_command(*arguments, "a.wav", "--config.backbone.weights") == 1
    assert "config.backbone.weights needs a value" in capsys.readouterr().err


def test_pretrained_tags_classify_a_beep_at_any_gain(yamnet_weights):
    tone = np.sin(2 * np.pi * 1000 * np.arange(RATE_HZ) / RATE_HZ)
    options = {"rate_hz": RATE_HZ, "window_s": 1, "weights": yamnet_weights}
    loud_tags, quiet_tags = tag_audio([0.9 * tone, 0.001 * tone], **options)
    assert next(iter(loud_tags.scores)) == "Beep, bleep"
    assert quiet_tags.scores == pytest.approx(loud_tags.scores, abs=0.01)


def test_vectors_equal_half_whitened_principal_components():
    rng = np.random.default_rng(0)
    projection = vectors.generate_projection([(slice(0, 300), 1.0)])
    # Each feature reaches one column, and the columns receive equally many within one.
    sketches = np.stack([vectors.compute_sketch(row, projection) for row in np.eye(300)])
    assert (np.abs(sketches).sum(axis=1) == 1).all() and set(np.abs(sketches).sum(axis=0)) == {2, 3}
    # With entries of 1 and -1 in equal numbers, standardising and clipping change only the scale.
    sketches = rng.permuted(np.tile([[1.0], [-1.0]], (20, 128)), axis=0)
    pca = PCA(39).fit(sketches)
    expected = pca.transform(sketches) / np.sqrt(pca.singular_values_)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = vectors.compute_vectors(sketches, vectors.fit_basis(sketches, projection))
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-4)
