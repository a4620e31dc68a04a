from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given, strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from asc_jax.data.corpus import Clip
from asc_jax.data.folds import make_folds, split_validation_set


def make_clips(labels, groups=None, digests=None):
    groups = range(len(labels)) if groups is None else groups
    digests = range(len(labels)) if digests is None else digests
    return [
        Clip("", Path(), str(label), f"g{group}", digest=f"d{digest}")
        for label, group, digest in zip(labels, groups, digests, strict=True)
    ]


def assert_disjoint(clips, first_indices, second_indices):
    assert sorted([*first_indices, *second_indices]) == list(range(len(clips)))
    for field in ("group", "digest"):
        assert not {getattr(clips[i], field) for i in first_indices} & {
            getattr(clips[i], field) for i in second_indices
        }


@given(st.integers(0, 10_000))
def test_splits_never_divide_groups_or_duplicates(seed):
    rng = np.random.default_rng(seed)
    clips = make_clips(*(rng.integers(max_value, size=60) for max_value in (4, 40, 400)))
    folds = make_folds(clips, fold_count=5, seed=seed)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(60))
    training, validation = split_validation_set(clips, fraction=0.2, seed=seed)
    for subsets in (*folds, (training, validation)):
        assert_disjoint(clips, *subsets)
    assert {clips[i].label for i in training} == {clip.label for clip in clips}


def test_make_folds_is_as_balanced_as_scikit_learn():
    groups = np.repeat(np.arange(120), np.random.default_rng(0).integers(1, 12, 120))
    labels = groups % 6

    def measure_imbalance(test_sets):
        return np.std([np.bincount(labels[test], minlength=6) for test in test_sets], axis=0).mean()

    reference_imbalance = measure_imbalance(
        [test for _, test in StratifiedGroupKFold(5).split(labels, labels, groups)]
    )
    imbalance = measure_imbalance(
        [fold.test for fold in make_folds(make_clips(labels, groups), fold_count=5, seed=0)]
    )
    assert imbalance < reference_imbalance + 0.5


def test_splits_stratify_imbalanced_classes():
    clips = make_clips(["big"] * 500 + ["small"] * 5 + ["pair"] * 2)
    _, validation = split_validation_set(clips, fraction=0.2, seed=0)
    assert Counter(clips[i].label for i in validation) == {"big": 100, "small": 1, "pair": 1}
    for fold in make_folds(clips, fold_count=5, seed=0):
        counts = Counter(clips[i].label for i in fold.test)
        assert (counts["big"], counts["small"]) == (100, 1) and counts["pair"] < 2


def test_validation_set_depends_on_the_seed_and_not_on_group_names():
    labels, groups = np.arange(80) % 2, np.arange(80) // 2

    def select_validation(groups, seed):
        _, indices = split_validation_set(make_clips(labels, groups), fraction=0.25, seed=seed)
        return indices.tolist()

    expected = select_validation(groups, 0)
    assert select_validation(99 - groups, 0) == expected != select_validation(groups, 1)
    assert len(expected) == 20


def test_validation_set_falls_back_to_files_with_one_group_per_class():
    clips = make_clips("a" * 8 + "b" * 8, "1" * 8 + "2" * 8)
    clips = [clip._replace(path=Path(str(index // 2))) for index, clip in enumerate(clips)]
    training, validation = split_validation_set(clips, fraction=0.2, seed=0)
    assert Counter(clips[i].label for i in validation) == {"a": 2, "b": 2}
    assert not {clips[i].path for i in training} & {clips[i].path for i in validation}


def test_validation_set_keeps_groups_if_half_of_the_classes_have_several():
    clips = make_clips("aaaabbbb", "11223333")
    assert_disjoint(clips, *split_validation_set(clips, fraction=0.2, seed=0))


def test_split_validation_set_is_empty_for_one_distinct_clip_per_class():
    subsets = split_validation_set(make_clips("aabb", "1122", "1122"), fraction=0.2, seed=0)
    assert [subset.tolist() for subset in subsets] == [[0, 1, 2, 3], []]
