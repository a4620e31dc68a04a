import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.folds import split_validation_set
from asc_jax.data.loading import load_corpus
from tests.data import layouts

CLIP_INDICES = range(24)


def load_table(directory, columns, *, scoring_only=False, file_indices=CLIP_INDICES, **options):
    """Writes and loads a table of two alternating classes, with the additional `columns`."""
    for index in set(file_indices):
        layouts.write_clip(directory, f"{index}.wav", index % 2)
    rows = [(f"{index}.wav", "xy"[index % 2]) for index in file_indices]
    rows = [(*row, *extra_cells) for row, *extra_cells in zip(rows, *columns.values(), strict=True)]
    table = layouts.write_rows(
        directory / "clips.csv", [("filename", "label", *columns), *rows], ","
    )
    return load_corpus(str(table), DataOptions(**options), scoring_only=scoring_only)


def find_leaked_values(corpus, values):
    return {
        value
        for fold in corpus.folds
        for value in {values[i] for i in fold.train} & {values[i] for i in fold.test}
    }


@pytest.mark.parametrize("name", ["Site", "recording_id", "Location Name"])
def test_site_column_is_not_divided_by_folds(tmp_path, name):
    sites = [f"at {index // 6}" for index in CLIP_INDICES]
    corpus = load_table(tmp_path, {name: sites})
    assert (corpus.grouping, corpus.warnings) == (f"column '{name}'", ())
    assert not find_leaked_values(corpus, sites)
    assert find_leaked_values(load_table(tmp_path, {name: sites}, group_column="filename"), sites)


def test_coarsest_column_is_used_and_a_blank_cell_is_a_singleton(tmp_path):
    sites = ["", *(f"at {index // 6}" for index in CLIP_INDICES[1:])]
    recordings = ["first", *(index // 2 for index in CLIP_INDICES[1:])]
    corpus = load_table(tmp_path, {"recording": recordings, "site": sites})
    assert [clip.group for clip in corpus.clips] == ["0.wav", *sites[1:]]


def test_segments_of_one_file_are_in_one_group(tmp_path):
    file_indices = [index // 2 for index in CLIP_INDICES]
    time_columns = {"start_s": [0, 0.1] * 12, "end_s": [0.1, 0.2] * 12}
    corpus = load_table(
        tmp_path, {"recording_id": CLIP_INDICES, **time_columns}, file_indices=file_indices
    )
    assert not find_leaked_values(corpus, file_indices)


def test_one_site_per_class_warns_and_still_groups_an_evaluation_set(tmp_path):
    sites = "XY" * 12
    corpus = load_table(
        tmp_path, {"place": sites, "recording": [index // 2 for index in CLIP_INDICES]}
    )
    assert corpus.grouping == "column 'recording'"
    assert ["'place'" in warning for warning in corpus.warnings] == [True]
    evaluation_corpus = load_table(tmp_path, {"place": sites}, scoring_only=True)
    assert [clip.group for clip in evaluation_corpus.clips] == list(sites)


@pytest.mark.parametrize(
    "has_shared_sites", [False, True], ids=["one class per site", "both classes per site"]
)
@pytest.mark.parametrize(
    ("outer_column", "inner_column"),
    [("site", "session"), ("speaker", "recording_no"), ("location", "site")],
)
def test_numbers_that_restart_at_each_site_are_not_used_as_groups(
    tmp_path, outer_column, inner_column, has_shared_sites
):
    sites = [f"s{index // 6 if has_shared_sites else index % 8}" for index in CLIP_INDICES]
    sessions = [index // 2 % 3 if has_shared_sites else index // 8 for index in CLIP_INDICES]
    corpus = load_table(tmp_path, {inner_column: sessions, outer_column: sites})
    assert corpus.grouping == f"column '{outer_column}'" and not find_leaked_values(corpus, sites)
    assert any(f"'{inner_column}'" in warning for warning in corpus.warnings) == (
        inner_column == "site"
    )


def test_overlapping_columns_are_both_held_out(tmp_path):
    sites = [index // 4 for index in CLIP_INDICES]
    speakers = [(index // 8, index // 2 % 2) for index in CLIP_INDICES]
    corpus = load_table(
        tmp_path, {"site": sites, "speaker": [f"{team}-{member}" for team, member in speakers]}
    )
    assert not find_leaked_values(corpus, sites) and not find_leaked_values(corpus, speakers)


@pytest.mark.parametrize("sites", ["ABCD" * 6, "AABB" * 6], ids=["separate sites", "shared sites"])
@pytest.mark.parametrize("group_source", ["site", "group", "directories"])
def test_two_sites_per_class_yield_two_folds(tmp_path, group_source, sites):
    if group_source == "directories":
        for index in CLIP_INDICES:
            layouts.write_clip(tmp_path, f"{'xy'[index % 2]}/{sites[index]}/{index}.wav", index % 2)
        corpus = load_corpus(str(tmp_path), DataOptions())
    else:
        corpus = load_table(tmp_path, {group_source: sites})
    assert len(corpus.folds) == 2
    assert not find_leaked_values(corpus, [sites[int(clip.path.stem)] for clip in corpus.clips])
    for fold in corpus.folds:
        train = [corpus.clips[index] for index in fold.train]
        for subset in split_validation_set(train, fraction=0.2, seed=0):
            assert {train[index].label for index in subset} == {"x", "y"}
    assert ["validation sets share groups" in warning for warning in corpus.warnings] == [True]


SPELLINGS = ["forêt 1", "forêt  1", "forêt\u00a01", "fore\u0302t 1", "forêt\u200b 1", "forêt１"]


@pytest.mark.parametrize("column", ["group", "site"])
def test_group_names_are_normalised(tmp_path, column):
    cells = [f"{SPELLINGS[index % 6]}{index // 6}" for index in CLIP_INDICES]
    groups = [clip.group for clip in load_table(tmp_path, {column: cells}).clips]
    assert groups == [f"forêt 1{index // 6}" for index in CLIP_INDICES]


def test_directory_names_are_normalised(tmp_path):
    for index in CLIP_INDICES:
        label = (SPELLINGS[index // 2 % 6], "pond")[index % 2]
        layouts.write_clip(tmp_path, f"{label}/{SPELLINGS[index % 6]}{index // 6}/{index}.wav", 0)
    corpus = load_corpus(str(tmp_path), DataOptions())
    assert (len(corpus.classes), len({clip.group for clip in corpus.clips})) == (2, 4)


def test_column_with_a_site_prefix_is_reported_and_not_used(tmp_path):
    corpus = load_table(tmp_path, {"recording_date": [index // 6 for index in CLIP_INDICES]})
    assert corpus.grouping == "each file alone"
    assert ["'recording_date'" in warning for warning in corpus.warnings] == [True, False]
