"""A program's uncorrected predictions do not replace the labels of a data set."""

import shutil

import numpy as np
import pytest

from asc_jax import settings
from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import load_corpus, load_unlabelled
from asc_jax.errors import UserError
from asc_jax.experiment.protocol import get_data_options
from asc_jax.storage.labels import write_labels
from asc_jax.storage.tables import PredictionWriter
from tests.data.layouts import inspect_source, write_clip, write_rows

SCENES = ("forest", "street")
SPECIES = ("owl", "wren")
RAVEN_COLUMNS = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)"
RAVEN_ROW = "1\tSpectrogram 1\t1\t0.0\t0.5"
# The suffix, header and row of each format, as BirdNET-Analyzer and HawkEars write them.
DETECTOR_FORMATS = {
    "birdnet_raven": (
        ".BirdNET.selection.table.txt",
        f"{RAVEN_COLUMNS}\tCommon Name\tSpecies Code\tConfidence\n",
        RAVEN_ROW + "\t{label}\t{label}1\t1.0\n",
    ),
    "birdnet_audacity": (".BirdNET.results.txt", "", "0.0\t0.5\t{label}\t0.8123\n"),
    "birdnet_csv": (
        ".BirdNET.results.csv",
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n",
        "0.0,0.5,Avis avis,{label},0.8123,/old/{name}\n",
    ),
    "birdnet_kaleidoscope": (
        ".BirdNET.results.kaleidoscope.csv",
        "INDIR,FOLDER,IN FILE,OFFSET,DURATION,TOP1MATCH,TOP1DIST\n",
        "/old,x,{name},0.0,0.5,{label},0.8123\n",
    ),
    "hawkears_audacity": ("_HawkEars.txt", "", "0.00\t0.50\t{label};0.812\n"),
    "other_raven": (
        ".selections.txt",
        f"{RAVEN_COLUMNS}\tTags\tScore\n",
        RAVEN_ROW + "\t{label}\t0,81\n",
    ),
}


def write_recordings(root, directories=SCENES):
    names = (f"{directories[index % len(directories)]}/{'abcdef'[index]}.wav" for index in range(6))
    return [write_clip(root, name, index % 2, duration_s=1) for index, name in enumerate(names)]


def write_detections(paths, suffix, header, row):
    for index, path in enumerate(paths):
        text = header + row.format(label=SPECIES[index // 3], name=path.name)
        path.with_name(path.stem + suffix).write_text(text)


def write_segments(paths):
    for path in paths:
        write_labels(path.with_suffix(".txt"), [(0, 0.5, "street"), (0.5, 1, "forest")])


def write_prediction_table(path, names, labels):
    with path.open("w", newline="") as file:
        writer = PredictionWriter(file, SCENES, has_times=False)
        for name, label in zip(names, labels, strict=True):
            writer.write_row(str(name), label, np.array([0.0, 1.0]))


def get_labels(corpus):
    return sorted((clip.path.stem, clip.start_s, clip.label) for clip in corpus.clips)


def read_labels(source, **options):
    return get_labels(inspect_source(source, **options).corpus)


def get_problem_kinds(inspection):
    return {problem.kind for problem in inspection.problems}


DIRECTORY_LABELS = [(stem, None, SCENES[index % 2]) for index, stem in enumerate("abcdef")]
DETECTED_LABELS = [(stem, 0, SPECIES[index // 3]) for index, stem in enumerate("abcdef")]


@pytest.mark.parametrize("name", DETECTOR_FORMATS)
def test_class_directories_override_detections(tmp_path, name):
    write_detections(write_recordings(tmp_path), *DETECTOR_FORMATS[name])
    inspection = inspect_source(tmp_path)
    assert get_labels(inspection.corpus) == DIRECTORY_LABELS and not inspection.is_fatal
    assert "label_source=annotations" in inspection.format_summary()
    assert f"forest/a{DETECTOR_FORMATS[name][0]}" in inspection.format_summary()
    assert read_labels(tmp_path, label_source="annotations") == DETECTED_LABELS


@pytest.mark.parametrize("name", DETECTOR_FORMATS)
def test_detections_without_other_labels_are_used_for_training_only(tmp_path, name):
    write_detections(write_recordings(tmp_path, ["."]), *DETECTOR_FORMATS[name])
    inspection = inspect_source(tmp_path)
    assert get_labels(inspection.corpus) == DETECTED_LABELS
    assert "predicted_labels" in get_problem_kinds(inspection) and not inspection.is_fatal
    assert load_corpus(str(tmp_path), DataOptions(), scoring_only=True).classes == ()
    assert len(load_unlabelled(str(tmp_path), DataOptions()).clips) == 6


def test_class_directories_override_a_combined_detection_table(tmp_path):
    paths = write_recordings(tmp_path / "audio")
    rows = [(path, 0, 0.5, SPECIES[index // 3], 0.812) for index, path in enumerate(paths)]
    header = ("filename", "start_time", "end_time", "class_name", "score")
    table = write_rows(tmp_path / "HawkEars_labels.csv", [header, *rows], ",")
    assert read_labels(tmp_path) == DIRECTORY_LABELS
    assert read_labels(tmp_path, label_source="annotations") == DETECTED_LABELS
    assert get_labels(inspect_source(table).corpus) == DETECTED_LABELS


def test_class_directories_override_unlabelled_energy_detections(tmp_path):
    suffix = ".Band.Limited.Energy.Detector.selections.txt"
    paths = write_recordings(tmp_path)
    write_detections(paths, suffix, f"{RAVEN_COLUMNS}\tOccupancy\n", RAVEN_ROW + "\t0.7\n")
    assert read_labels(tmp_path) == DIRECTORY_LABELS


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("Species\tConfidence", "{label}\thigh"),
        ("Species\tScore", "{label}\t3"),
        ("Species\tOccupancy", "{label}\t0.7"),
        ("Common Name\tConfidence\tAnnotation", "crow\t0.81\t{label}"),
    ],
)
def test_manual_annotations_override_directories_and_detections(tmp_path, columns, cells):
    paths = write_recordings(tmp_path)
    write_detections(paths[::-1], *DETECTOR_FORMATS["birdnet_raven"])
    header, row = f"{RAVEN_COLUMNS}\t{columns}\n", f"{RAVEN_ROW}\t{cells}\n"
    write_detections(paths, ".Table.1.selections.txt", header, row)
    assert read_labels(tmp_path) == DETECTED_LABELS
    assert read_labels(tmp_path, label_source="directories") == DIRECTORY_LABELS


@pytest.mark.parametrize(
    ("columns", "cells"), [(["confidence"], [0.95]), (["score", "group"], [0.812, "north"])]
)
def test_manual_table_with_a_score_column_overrides_directories(tmp_path, columns, cells):
    rows = [(path, SPECIES[i // 3], *cells) for i, path in enumerate(write_recordings(tmp_path))]
    write_rows(tmp_path / "clips.tsv", [("filename", "label", *columns), *rows])
    assert inspect_source(tmp_path).corpus.classes == SPECIES


def test_unedited_segments_are_ignored_after_a_copy_without_the_cache(tmp_path, monkeypatch):
    write_segments(write_recordings(tmp_path / "data"))
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "empty_cache"))
    root = shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    inspection = inspect_source(root)
    assert get_labels(inspection.corpus) == DIRECTORY_LABELS
    assert "unused_predictions" in get_problem_kinds(inspection)
    assert len(inspect_source(root, label_source="annotations").corpus.clips) == 12


def test_corrected_segments_replace_their_recording_only(tmp_path):
    paths = write_recordings(tmp_path / "train")
    test_paths = [write_clip(tmp_path, f"test/{scene}/z.wav", 0, duration_s=1) for scene in SCENES]
    write_segments(paths + test_paths)
    corrected_path = paths[0].with_suffix(".txt")
    corrected_path.write_text(corrected_path.read_text().replace("street", "rain"))
    corpus = load_corpus(str(tmp_path), DataOptions())
    expected = [("a", 0, "rain"), ("a", 0.5, "forest"), *DIRECTORY_LABELS[1:]]
    ((train, test),) = corpus.folds
    assert get_labels(corpus._replace(clips=[corpus.clips[i] for i in train])) == expected
    assert [corpus.clips[index].path for index in test] == test_paths


def test_corrected_segments_without_class_directories_exclude_the_unedited(tmp_path):
    paths = write_recordings(tmp_path, ["."])
    write_segments(paths)
    paths[0].with_suffix(".txt").write_text("0.000000\t1.000000\tforest\n")
    inspection = inspect_source(tmp_path)
    assert get_labels(inspection.corpus) == [("a", 0, "forest")]
    assert "'b.txt'" in inspection.format_summary()


def test_segments_without_a_checksum_that_contradict_directories_are_ambiguous(tmp_path):
    for path in write_recordings(tmp_path):
        text = "0.000000\t0.500000\tstreet\n0.500000\t1.000000\tforest\n"
        path.with_suffix(".txt").write_text(text)
    with pytest.raises(UserError, match=r"forest/a.txt, line 1.*0\.3\.0.*label_source=directories"):
        load_corpus(str(tmp_path), DataOptions())
    assert not inspect_source(tmp_path, label_source="annotations").is_fatal
    assert read_labels(tmp_path, label_source="directories") == DIRECTORY_LABELS


# Every row's most probable class is "street". The vote rule and --unknown write other labels.
@pytest.mark.parametrize("labels", [["street"] * 6, ["street", "forest"] * 3, ["other"] * 6])
def test_prediction_table_is_used_only_on_request(tmp_path, labels):
    names = [path.relative_to(tmp_path) for path in write_recordings(tmp_path / "data")]
    table = tmp_path / "data/out.tsv"
    write_prediction_table(table, names, labels)
    rows = [line.split("\t") for line in table.read_text().splitlines()]
    assert [list(map(float, row[2:])) for row in rows[1:]] == [[0, 1]] * 6
    assert get_labels(inspect_source(table.parent).corpus) == DIRECTORY_LABELS
    clips = inspect_source(table.parent, label_source="annotations").corpus.clips
    assert [clip.label for clip in clips] == labels
    rows[1][1] = "forest"
    write_rows(table, rows)
    assert get_labels(inspect_source(table.parent).corpus) == DIRECTORY_LABELS
    clips = inspect_source(table).corpus.clips
    expected = list(zip(names, ["forest", *labels[1:]], strict=True))
    assert [(clip.path.relative_to(tmp_path), clip.label) for clip in clips] == expected


@pytest.mark.parametrize(
    "text",
    [
        "FILENAME\tSCENE_LABEL\tFOREST\tSTREET\nforest/a.wav\tstreet\t0.25\t0.75\n",
        "street\tforest\tscene_label\tfilename\n0.75\t0.25\tstreet\tforest/a.wav\n",
        "filename;scene_label;forest;street;\r\nforest/a.wav;street;0,250;0,750;\r\n",
    ],
)
def test_prediction_table_is_recognised_after_reformatting(tmp_path, text):
    write_recordings(tmp_path)
    (tmp_path / "out.csv").write_text(text)
    assert read_labels(tmp_path) == DIRECTORY_LABELS


def test_prediction_table_does_not_label_unlabelled_audio(tmp_path):
    write_prediction_table(tmp_path / "out.tsv", write_recordings(tmp_path, ["."]), SCENES * 3)
    assert inspect_source(tmp_path).corpus.classes == ()


def test_label_source_is_validated_and_optional(tmp_path):
    with pytest.raises(UserError, match="choose from auto, directories, annotations"):
        inspect_source(tmp_path, label_source="files")
    config = settings.load_config("baseline").unlock()
    del config.data["label_source"]
    assert get_data_options(config) == DataOptions()
