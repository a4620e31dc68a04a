"""Measures the speed and the accuracy of `index`, `search` and `suggest`.

    python -m benchmarks.index speed DIRECTORY
    python -m benchmarks.index accuracy DIRECTORY TABLE

DIRECTORY receives generated audio, indexes and features, which a later run reuses. `speed` writes
about 2 GB. TABLE lists labelled files of one window each, with groups and folds.
"""

import functools
import multiprocessing
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from asc_jax import settings
from asc_jax.data.corpus import Clip, Corpus, DataOptions
from asc_jax.data.loading import load_corpus
from asc_jax.index import Index, build_index, building, catalogue, load_index, vectors
from asc_jax.index.search import rank_windows, search_index
from asc_jax.index.selection import suggest_windows
from asc_jax.index.session import LabelSession
from asc_jax.storage import files
from asc_jax.storage.store import Store
from asc_jax.systems.contract import Examples, Task
from asc_jax.systems.extraction import AugmentedClipFeatures, ClipFeatures
from asc_jax.systems.registry import build_system
from benchmarks.commands import run_command
from benchmarks.corpora import write_recording
from benchmarks.harness import get_peak_memory_gb, time_function, time_once
from benchmarks.yamnet import get_weights_path

RECORDING_MINUTES = 60
RECORDING_COUNT, WINDOWS_PER_RECORDING = 2778, 360  # a million windows, in files of one hour
SKETCHED_RECORDING_COUNT = 278
BATCH_SIZES, SEED_COUNT = (30, 15, 15, 15, 15), 5


def write_labels(path: Path, rows: Sequence[Sequence[object]]) -> Path:
    lines = ["filename\tstart_s\tend_s\tsampling\tlabel", *("\t".join(map(str, r)) for r in rows)]
    path.write_text("\n".join(lines) + "\n")
    return path


def measure_indexing(directory: Path) -> None:
    """Times the command on one long stereo recording, after a short one has filled the cache."""
    shutil.rmtree(directory / "index", ignore_errors=True)
    flags = [f"--workdir={directory / 'index'}", f"--config.backbone.weights={get_weights_path()}"]
    for minute_count in (1, RECORDING_MINUTES):
        path = write_recording(directory / f"{minute_count}.wav", minute_count, 44100)
        duration_s, cpu_s, peak_gb = run_command(["index", path, *flags], str(directory / "cache"))
        print(
            f"index, {minute_count} min: {duration_s:.1f} s, {60 * minute_count / duration_s:.0f}x "
            f"real time, {cpu_s:.1f} CPU s, peak {peak_gb:.2f} GB",
            flush=True,
        )


def measure_refit(directory: Path) -> None:
    """Times the end of `index`, the only part whose input grows, on generated sketches."""
    shutil.rmtree(refit_directory := directory / "refit", ignore_errors=True)
    shutil.copytree(directory / "index", refit_directory)
    tree, rng = files.read_tree(refit_directory / catalogue.ENCODER_FILE), np.random.default_rng(0)
    projection = vectors.Projection(**tree["projection"])
    shape, tags = (WINDOWS_PER_RECORDING, projection.layer_widths.sum()), bytes(32)
    with building.open_database(refit_directory) as database:
        for name in map(str, range(SKETCHED_RECORDING_COUNT)):
            sketches = rng.random(shape, np.float32).astype(vectors.SKETCH_DTYPE)
            rows = [(name, i, i + 1, tags, tags, row.tobytes()) for i, row in enumerate(sketches)]
            database.execute("INSERT INTO files VALUES (?, 0, 0, ?, '')", (name, name))
            database.executemany("INSERT INTO windows VALUES (?, ?, ?, ?, ?, ?)", rows)
        database.commit()
        timing = time_once(
            lambda: building.update_catalogue(database, refit_directory, projection, [])
        )
    window_count, peak_gb = len(load_index(refit_directory)), get_peak_memory_gb()
    print(f"refit, {window_count:,} windows: {timing.median_s:.1f} s, peak {peak_gb:.2f} GB")
    shutil.rmtree(refit_directory)


def generate_large_index(directory: Path, template: Index) -> Index:
    """Writes a million clustered vectors with random tags, for recordings that are empty files."""
    rng, recordings = np.random.default_rng(0), []
    centres = rng.normal(size=(20, vectors.VECTOR_WIDTH))
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    shutil.copy(template.directory / catalogue.SETTINGS_FILE, directory)
    for number in range(RECORDING_COUNT):
        (path := directory.resolve() / f"audio/{number:04}.wav").touch()
        modified_ns = path.stat().st_mtime_ns
        recordings.append(catalogue.Recording(str(path), 0, modified_ns, "", WINDOWS_PER_RECORDING))

    def generate_records() -> Iterator[np.ndarray]:
        for number in range(RECORDING_COUNT):
            records = np.zeros(WINDOWS_PER_RECORDING, catalogue.RECORD_DTYPE)
            points = centres[number % len(centres)] + rng.normal(0, 2, records["vector"].shape)
            records["vector"] = points / np.linalg.norm(points, axis=1, keepdims=True)
            records["start_s"] = 10 * np.arange(len(records))
            records["end_s"] = records["start_s"] + 10
            records["tag_indices"] = rng.integers(521, size=records["tag_indices"].shape)
            records["tag_scores"] = rng.random(records["tag_scores"].shape)
            yield records

    catalogue.write_catalogue(
        directory, recordings, template.basis, template.tag_names, generate_records()
    )
    return load_index(directory)


def measure_queries(directory: Path) -> None:
    """Each timed call opens the index, whose file is in the operating system's cache."""
    index = generate_large_index(directory / "large", load_index(directory / "index"))
    open_index, labels_path = (
        functools.partial(load_index, index.directory),
        directory / "labels.tsv",
    )
    windows = suggest_windows(index, 500)
    write_labels(labels_path, [(*w[:3], w.sampling, int(w.path.stem) % 20) for w in windows])
    session = LabelSession(index, labels_path)

    def search_by_vector() -> None:
        large_index = open_index()
        rank_windows(large_index, large_index.vectors @ large_index.vectors[0], 100)

    def label_one_window() -> None:
        session.set_label("tab", states[-1]["item"]["id"], "0")
        states.append(session.get_state("tab"))

    states = [session.get_state("tab")]
    for title, function in {
        "search by vector, 100 results": search_by_vector,
        "search by tag, 100 results": lambda: search_index(open_index(), tag="Dog", count=100),
        "suggest 100 without labels": lambda: suggest_windows(open_index(), 100),
        "suggest 100 after 500 labels": lambda: suggest_windows(open_index(), 100, labels_path),
        "suggest 2,000 after 500 labels": lambda: suggest_windows(open_index(), 2000, labels_path),
        "label: save one and choose the next": label_one_window,
    }.items():
        timing = time_function(lambda function=function: function() and None, repeat_count=3)
        print(f"{title}, {len(index):,} windows: {timing.median_s:.2f} s", flush=True)


def index_clips(workdir: Path, clips: Sequence[Clip]) -> Index:
    """Returns an index of exactly `clips`, through links that replace those of the last call."""
    directory = workdir.parent
    shutil.rmtree(directory / "links", ignore_errors=True)
    (directory / "links").mkdir()
    for clip in clips:
        (directory / "links" / clip.file_path.name).symlink_to(clip.file_path.resolve())
    return build_index(directory / "links", workdir, weights=get_weights_path()).index


def measure_precision(index: Index, clips: Sequence[Clip]) -> float:
    """Returns the fraction of each clip's five best matches in other groups that have its label."""
    clips_by_name = {clip.file_path.name: clip for clip in clips}
    indexed_clips = [clips_by_name[Path(recording.path).name] for recording in index.recordings]
    groups, is_correct = np.array([clip.group for clip in indexed_clips]), []
    for vector, clip in zip(index.vectors, indexed_clips, strict=True):
        scores = np.where(groups == clip.group, -np.inf, index.vectors @ vector)
        matches = rank_windows(index, scores, 5)
        is_correct += [clips_by_name[match.path.name].label == clip.label for match in matches]
    return float(np.mean(is_correct))


def simulate_labelling(index: Index, clips: Sequence[Clip], seed: int) -> list[Clip]:
    """Answers `BATCH_SIZES` rounds of suggestions with the true labels."""
    clips_by_name, rows = {clip.file_path.name: clip for clip in clips}, []
    for count in BATCH_SIZES:
        labels_path = write_labels(index.directory.with_name("labels.tsv"), rows)
        for window in suggest_windows(index, count, labels_path, seed=seed):
            rows.append((*window[:3], window.sampling, clips_by_name[window.path.name].label))
    return [clips_by_name[row[0].name] for row in rows]


class ScenesScorer:
    """Fits `scenes` on subsets of a corpus, with features that are computed once."""

    def __init__(self, corpus: Corpus, cache: Store) -> None:
        overrides = {"backbone.weights": get_weights_path()}
        system = build_system(settings.apply_overrides(settings.load_config("scenes"), overrides))
        for feature_type in (ClipFeatures, AugmentedClipFeatures):
            feature_type(system, corpus.clips, cache).fill_cache()
        self._system, self._cache = system, cache

    def measure_accuracy(self, clips: Sequence[Clip], test_clips: Sequence[Clip]) -> float:
        system, cache = self._system, self._cache
        classes, labels = np.unique([clip.label for clip in clips], return_inverse=True)
        examples = Examples(
            features=ClipFeatures(system, clips, cache),
            labels=labels,
            groups=np.unique([clip.group for clip in clips], return_inverse=True)[1],
            digests=tuple(clip.digest for clip in clips),
            devices=(None,) * len(clips),
            views=AugmentedClipFeatures(system, clips, cache),
            augmented_indices=range(len(clips)),
        )
        fit_result = system.fit(Task(examples, None, len(classes), jax.random.key(0), cache, cache))
        scores = system.score(fit_result.arrays, ClipFeatures(system, test_clips, cache))[0]
        return float(np.mean(classes[scores.argmax(1)] == [clip.label for clip in test_clips]))


def measure_accuracy(directory: Path, table: str) -> None:
    corpus = load_corpus(table, DataOptions())
    index = index_clips(directory / "clips", corpus.clips)
    print(f"precision at 5: {measure_precision(index, corpus.clips):.1%}", flush=True)
    scorer, accuracies = ScenesScorer(corpus, Store(directory / "store")), []
    for fold in corpus.folds:
        pool, test_clips = ([corpus.clips[i] for i in indices] for indices in fold)
        shutil.copytree(directory / "clips", directory / "fold", dirs_exist_ok=True)
        index = index_clips(directory / "fold", pool)
        for seed in range(SEED_COUNT):
            order = np.random.default_rng(seed).permutation(len(pool))[: sum(BATCH_SIZES)]
            subsets = simulate_labelling(index, pool, seed), [pool[i] for i in order]
            accuracies.append([scorer.measure_accuracy(clips, test_clips) for clips in subsets])
    accuracies_by_seed = 100 * np.reshape(accuracies, (-1, SEED_COUNT, 2)).mean(axis=0)
    for name, values in zip(("suggested", "random"), accuracies_by_seed.T, strict=True):
        print(f"{name}: {values.mean():.1f}%; by seed: {values.round(1)}")


def main(mode: str, directory_name: str, *table: str) -> None:
    (directory := Path(directory_name)).mkdir(parents=True, exist_ok=True)
    if mode == "accuracy":
        return measure_accuracy(directory, *table)
    measure_indexing(directory)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(measure_refit, directory).result()
    measure_queries(directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
