"""Seeded, stratified, grouped splits.

Both splits assign entire groups greedily, as scikit-learn's `StratifiedGroupKFold` does. That class
takes minutes on 200,000 groups, can leave a fold empty, and can remove a class's last group.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from asc_jax.data import duplicates
from asc_jax.data.corpus import Clip, Fold, Listing
from asc_jax.errors import UserError

MIN_SITES_PER_CLASS = 2  # for declared sites; training and validation sets may then share one

_ClassCounts = dict[str | None, int]


def compute_group_indices(
    clips: Sequence[Clip], links: Iterable[Hashable] | None = None
) -> np.ndarray:
    """Numbers the groups in order of appearance, merging groups that have an equal link."""
    links = duplicates.find_links(clips) if links is None else links
    return label_components([clip.group for clip in clips], links)


def label_components(groups: Sequence[Hashable], links: Iterable[Hashable]) -> np.ndarray:
    """Numbers the connected components of the items that have an equal group or link."""
    roots = _find_first_indices(groups)
    edges = np.stack([np.arange(len(groups)), _find_first_indices(links)])
    roots = duplicates.merge_components(roots, edges[:, np.not_equal(*roots[edges])])
    return np.unique(roots, return_inverse=True)[1]


def _find_first_indices(keys: Iterable[Hashable]) -> np.ndarray:
    """Returns the index of each key's first occurrence. An empty key equals no other key."""
    index_by_key: dict[Hashable, int] = {}
    indices = [index_by_key.setdefault(key, i) if key else i for i, key in enumerate(keys)]
    return np.array(indices, int)


def select_clips(listing: Listing, indices: Sequence[int]) -> Listing:
    """Returns the clips at `indices`, which may repeat, with each clip in its original folds."""
    masks = ([np.isin(indices, subset) for subset in fold] for fold in listing.folds)
    folds = (Fold(*map(np.flatnonzero, fold_masks)) for fold_masks in masks)
    clips = [listing.clips[index] for index in indices]
    columns = {name: [cells[i] for i in indices] for name, cells in listing.site_columns.items()}
    if listing.fold_cells:
        listing = listing._replace(fold_cells=[listing.fold_cells[index] for index in indices])
    return listing._replace(clips=clips, folds=tuple(folds), site_columns=columns)


def has_min_group_counts(labels: Sequence[str], groups: Sequence[Hashable]) -> bool:
    """Tests most classes for `MIN_SITES_PER_CLASS` groups. An empty group is a singleton."""
    pairs = {(label, groups[index] or index) for index, label in enumerate(labels) if label}
    group_counts, class_sizes = Counter(label for label, _ in pairs), Counter(labels)
    # A small class cannot have more groups than clips.
    min_counts = {label: min(MIN_SITES_PER_CLASS, size) for label, size in class_sizes.items()}
    deficient_count = sum(count < min_counts[label] for label, count in group_counts.items())
    return 2 * deficient_count < len(group_counts) and len(set(groups)) >= MIN_SITES_PER_CLASS


def make_folds(clips: Sequence[Clip], *, fold_count: int, seed: int) -> tuple[Fold, ...]:
    """Returns `fold_count` cross-validation folds, or one per group if there are fewer groups."""
    groups = compute_group_indices(clips)
    counts_by_group = _count_classes_by_group(clips, groups)
    class_sizes = Counter(clip.label for clip in clips)
    fold_count = min(fold_count, len(counts_by_group))
    group_counts = Counter(label for counts in counts_by_group for label in counts)
    two_group_class_count = sum(
        group_counts[label] == MIN_SITES_PER_CLASS < total for label, total in class_sizes.items()
    )
    # If most classes have two groups, only two folds can each test those classes.
    if 2 * two_group_class_count > len(class_sizes):
        fold_count = MIN_SITES_PER_CLASS
    # Large groups are assigned first, for balance. The noise makes the order depend on `seed`.
    group_sizes = np.bincount(groups)
    order = np.argsort(-group_sizes * np.random.default_rng(seed).uniform(0.5, 1, len(group_sizes)))
    fold_counts_by_label = {label: [0] * fold_count for label in class_sizes}
    fold_sizes = [0] * fold_count
    fold_by_group = np.zeros(len(counts_by_group), int)
    for group in order.tolist():
        costs = [0.0] * fold_count
        for label, size in counts_by_group[group].items():
            weight = size / class_sizes[label] ** 2
            for index, clip_count in enumerate(fold_counts_by_label[label]):
                costs[index] += weight * clip_count
        fold_by_group[group] = fold = min(zip(costs, fold_sizes, range(fold_count), strict=True))[2]
        for label, size in counts_by_group[group].items():
            fold_counts_by_label[label][fold] += size
            fold_sizes[fold] += size
    fold_indices = fold_by_group[groups]
    return tuple(Fold.from_test_mask(fold_indices == index) for index in np.unique(fold_indices))


def split_validation_set(
    clips: Sequence[Clip], *, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Splits a development set by group into `(training indices, validation indices)`."""
    # Each class contributes about `fraction` of its clips: at least one group if it has several,
    # and never its last. The result does not depend on the groups' names. If most classes have a
    # single group, files are selected instead, or else individual clips. With one distinct clip per
    # class, the validation set is empty.
    if not 0 < fraction < 1:
        raise UserError(f"data.tuning_share is {fraction}; it must be between 0 and 1.")
    best_mask = np.zeros(len(clips), bool)
    class_count, covered_class_count = len({clip.label for clip in clips}), 0
    for grouped_clips in _iterate_groupings(clips):
        is_validation = _select_validation_clips(grouped_clips, fraction, seed)
        labels = {clips[i].label for i in np.flatnonzero(is_validation).tolist()}
        if len(labels) > covered_class_count:
            best_mask, covered_class_count = is_validation, len(labels)
        if 2 * covered_class_count >= class_count:
            break
    return np.flatnonzero(~best_mask), np.flatnonzero(best_mask)


def _iterate_groupings(clips: Sequence[Clip]) -> Iterator[Sequence[Clip]]:
    """Yields `clips` grouped as declared, by file, by shared audio, and by duplicates only."""
    # The last is for a class whose clips are overlapping segments of a single recording.
    yield clips
    yield [clip._replace(group=str(clip.path)) for clip in clips]
    yield [clip._replace(group="") for clip in clips]
    yield [clip._replace(group="", landmarks=b"") for clip in clips]


def _select_validation_clips(clips: Sequence[Clip], fraction: float, seed: int) -> np.ndarray:
    """Returns whether each clip's group is selected for the validation set."""
    groups = compute_group_indices(clips)
    selection = _ValidationSelection(_count_classes_by_group(clips, groups), fraction)
    order = np.random.default_rng(seed).permutation(len(selection.counts_by_group)).tolist()
    groups_by_label: dict[str | None, list[int]] = {label: [] for label in selection.class_sizes}
    for group in order:
        for label in selection.counts_by_group[group]:
            groups_by_label[label].append(group)
    for label in sorted(groups_by_label, key=lambda label: len(groups_by_label[label])):
        if not selection.selected_counts[label]:
            selection.select_best_group(groups_by_label[label])
    for group in order:
        if selection.can_select(group) and selection.compute_cost(group) < 0:
            selection.select_group(group)
    return np.isin(groups, list(selection.selected_groups))


def _count_classes_by_group(clips: Sequence[Clip], groups: np.ndarray) -> list[_ClassCounts]:
    counts_by_group: list[_ClassCounts] = [{} for _ in range(groups.max(initial=-1) + 1)]
    for clip, group in zip(clips, groups.tolist(), strict=True):
        counts_by_group[group][clip.label] = counts_by_group[group].get(clip.label, 0) + 1
    return counts_by_group


class _ValidationSelection:
    """The groups selected for the validation set so far."""

    def __init__(self, counts_by_group: list[_ClassCounts], fraction: float) -> None:
        self.counts_by_group, self.fraction = counts_by_group, fraction
        self.class_sizes: _ClassCounts = {}
        for counts in counts_by_group:
            for label, size in counts.items():
                self.class_sizes[label] = self.class_sizes.get(label, 0) + size
        self.selected_counts = dict.fromkeys(self.class_sizes, 0)
        self.selected_groups: set[int] = set()

    def can_select(self, group: int) -> bool:
        return group not in self.selected_groups and all(
            self.selected_counts[label] + size < self.class_sizes[label]
            for label, size in self.counts_by_group[group].items()
        )

    def compute_cost(self, group: int) -> float:
        """Returns the change in the chi-squared distance of the class counts from their targets."""
        counts, class_sizes = self.selected_counts, self.class_sizes
        return sum(
            size * ((2 * counts[label] + size) / class_sizes[label] - 2 * self.fraction)
            for label, size in self.counts_by_group[group].items()
        )

    def select_group(self, group: int) -> None:
        self.selected_groups.add(group)
        for label, size in self.counts_by_group[group].items():
            self.selected_counts[label] += size

    def select_best_group(self, candidates: list[int]) -> None:
        """Selects the first cost-reducing group, or else the argmin, up to half the clips."""
        max_count = max(0.5, self.fraction) * sum(self.class_sizes.values())
        remaining_count = max_count - sum(self.selected_counts.values())
        best_candidate: tuple[float, int] | None = None
        for group in filter(self.can_select, candidates):
            if self.selected_groups and sum(self.counts_by_group[group].values()) > remaining_count:
                continue
            if best_candidate is None or self.compute_cost(group) < best_candidate[0]:
                best_candidate = (self.compute_cost(group), group)
            if best_candidate[0] < 0:
                break
        if best_candidate:
            self.select_group(best_candidate[1])
