"""Derives folds and groups from a table's fold and site columns, or from directory names."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from asc_jax.data.corpus import MAX_FOLD_COUNT, Clip, Fold, Listing, Problem, format_names
from asc_jax.data.folds import MIN_SITES_PER_CLASS, has_min_group_counts, label_components
from asc_jax.data.sources.normalisation import canonicalise_groups, get_column_key, get_group_key

_TRAIN_ONLY_NAMES = {"train", "training"}
_TRAINING_NAMES = _TRAIN_ONLY_NAMES | {"dev", "development"}
_VALIDATION_NAMES = {"val", "valid", "validation"}
_TEST_NAMES = {"test", "testing", "eval", "evaluation"}
_SPLIT_NAMES = _TRAINING_NAMES | _VALIDATION_NAMES | _TEST_NAMES
_MISSING_VALUES = {"na", "n/a", "nan", "none", "null"}
_FOLD_NUMBER = re.compile(r"(?:fold[_-]?)?(\d{1,9})")
_FOLD_REMEDY = (
    "Set every clip's fold to 'train' or 'test'. Alternatively use only integers or only names, "
    "with 'train' for clips that are in no test set."
)

DIRECTORY_COLUMN = "folder"
"""The column, named in results, that holds the directory of each annotated recording."""

SITE_COLUMN_PATTERN = re.compile(
    "(site|location|place|recording|session|speaker)(id|name|code|number|no)?"
)
"""A full match can define the groups. A column that only starts with it causes a warning."""

_UNUSED_COLUMN_WARNING = (
    "The column '{name}' is not used for grouping, so a value of '{name}' can be in both the "
    "training and test sets. To group by it, set --config.data.group_column=NAME."
)
_SESSION_NUMBER = re.compile(r"\D{0,10}\d{1,3}")


def parse_split_names(names: Sequence[str]) -> Fold | None:
    """Returns the fold that `names` define, if all are split names such as `train` or `test`."""
    # Validation clips are the test set if there are no test clips, and otherwise training clips.
    keys = set(names)
    test_names = keys & _TEST_NAMES or keys & _VALIDATION_NAMES or keys & {"dev"}
    if not test_names or test_names == keys or keys - _SPLIT_NAMES:
        return None
    return Fold.from_test_mask(np.isin(names, list(test_names)))


def parse_fold_column(
    clips: Sequence[Clip], cells: Sequence[str], problems: list[Problem]
) -> tuple[tuple[Fold, ...], str]:
    """Returns the folds and their description, or no folds after appending to `problems`."""
    if not any(cells):
        return (), ""
    cells = canonicalise_groups(cells)
    all_keys = {cell: get_group_key(cell) for cell in set(cells)}
    if fold := parse_split_names([all_keys[cell] for cell in cells]):
        return (fold,), "given"
    keys = {cell: key for cell, key in all_keys.items() if key not in _TRAIN_ONLY_NAMES}
    if invalid_cells := _find_invalid_folds(keys, Counter(cells)):
        problems += [
            Problem("bad_fold", f"{clip.location} has the fold '{cell}'.", True, _FOLD_REMEDY)
            for clip, cell in zip(clips, cells, strict=True)
            if cell in invalid_cells
        ]
        return (), ""
    matches = {cell: _FOLD_NUMBER.fullmatch(key) for cell, key in keys.items()}
    numbers = {cell: int(match[1]) for cell, match in matches.items() if match}
    name_by_cell = {cell: str(numbers.get(cell, cell)) for cell in keys}
    sorted_cells = sorted(keys, key=lambda cell: numbers.get(cell, _pad_numbers(keys[cell])))
    names = list(dict.fromkeys(name_by_cell[cell] for cell in sorted_cells))
    has_train_only_clips = len(keys) < len(all_keys)
    if not (1 if has_train_only_clips else 2) <= len(names) <= MAX_FOLD_COUNT:
        message = f"The table has {len(names):,} folds; there must be 2 to {MAX_FOLD_COUNT}."
        problems.append(Problem("bad_fold", message, True, "Remove the column to generate folds."))
        return (), ""
    description = "given"
    if names != [str(index + 1) for index in range(len(names))]:
        subject = f"folds 1 to {len(names)} are" if len(names) > 1 else "fold 1 is"
        fold_names = ", ".join(names) if numbers else format_names(names, MAX_FOLD_COUNT)
        description += f"; {subject} the table's {fold_names}"
    if has_train_only_clips:
        description += "; clips marked 'train' are in no test set"
    index_by_cell = {cell: names.index(name) for cell, name in name_by_cell.items()}
    indices = np.array([index_by_cell.get(cell, -1) for cell in cells])
    return tuple(Fold.from_test_mask(indices == index) for index in range(len(names))), description


def _find_invalid_folds(key_by_cell: dict[str, str], counts: Counter[str]) -> set[str]:
    """Returns the cells that differ from the majority kind: number, name or split name."""
    kinds = {cell: _classify_fold_value(value) for cell, value in key_by_cell.items()}
    if invalid_cells := {cell for cell, kind in kinds.items() if not kind}:
        return invalid_cells
    kind_counts: Counter[str] = Counter()
    for cell, kind in kinds.items():
        kind_counts[kind] += counts[cell]
    majority_kind = max(sorted(kind_counts), key=kind_counts.__getitem__, default="")
    minority_cells = {cell for cell, kind in kinds.items() if kind != majority_kind}
    return minority_cells or (set(kinds) if majority_kind == "split" else set())


def _classify_fold_value(value: str) -> str:
    if _FOLD_NUMBER.fullmatch(value):
        return "number"
    if value in _SPLIT_NAMES:
        return "split"
    is_name = any(map(str.isalpha, value)) or re.fullmatch(r"\d{4}-\d\d(-\d\d)?", value)
    return "name" if is_name and value not in _MISSING_VALUES else ""


def _pad_numbers(name: str) -> str:
    """Zero-pads numbers, so that `site2` sorts before `site10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def group_by_site_columns(listing: Listing, *, scoring_only: bool) -> Listing:
    """Groups by each site column that leaves enough groups, and warns about the others."""
    if not listing.site_columns:
        return listing
    clips, columns = listing.clips, listing.site_columns
    labels = [clip.label or "" for clip in clips]
    # All segments of a file are in one group, regardless of their cells.
    file_groups = groups = _merge_groups([clip.file_path for clip in clips], [""] * len(clips))
    ranked_names = _rank_site_columns(columns, labels)
    used_names: list[str] = []
    for name in ranked_names:
        if not _splits_any_site(groups, columns[name]):
            continue
        candidate = _merge_groups(columns[name], groups)
        is_scorable = not used_names or len(set(candidate)) >= MIN_SITES_PER_CLASS
        is_trainable = has_min_group_counts(labels, candidate)
        if is_trainable or (scoring_only and is_scorable):
            is_sufficient = _merge_groups(columns[name], file_groups) == candidate
            groups, used_names = candidate, [name] if is_sufficient else [*used_names, name]
    problems = [
        Problem("unused_group", _UNUSED_COLUMN_WARNING.format(name=name))
        for name, cells in columns.items()
        if _splits_any_site(groups, cells) and not _is_session_counter(name, cells, used_names)
    ]
    listing = listing._replace(problems=[*listing.problems, *problems])
    if not used_names:
        # The column defines no groups here, but its sites may recur in another data set.
        for name in ranked_names[:1]:
            clips = [clip._replace(recording=columns[name][i]) for i, clip in enumerate(clips)]
        return listing._replace(clips=clips)
    group_names: dict[int, str] = {}
    clips = [
        clip._replace(group=group_names.setdefault(group, cell or clip.name))
        for clip, group, cell in zip(clips, groups, columns[used_names[0]], strict=True)
    ]
    grouping = " and ".join(f"column '{name}'" for name in used_names)
    return listing._replace(clips=clips, grouping=grouping)


def _merge_groups(groups: Sequence[Hashable], links: Sequence[Hashable]) -> list[int]:
    """Numbers the connected components from 1, since a group or link of 0 counts as empty."""
    return (label_components(groups, links) + 1).tolist()


def _rank_site_columns(columns: Mapping[str, Sequence[str]], labels: Sequence[str]) -> list[str]:
    """Orders the site columns by priority, since only one of two crossed columns can be used."""
    # Session and recording numbers often restart at each site, so they rank last. Among the others,
    # columns that predict the class rank first, and names rank before numbers.
    ranks = {}
    for name, cells in columns.items():
        if name == DIRECTORY_COLUMN or SITE_COLUMN_PATTERN.fullmatch(get_column_key(name)):
            counts = Counter(cell for cell, _ in set(zip(cells, labels, strict=True)) if cell)
            has_mixed_classes = 2 * sum(count > 1 for count in counts.values()) > len(counts)
            is_numeric = all(map(str.isdigit, counts))
            ranks[name] = _is_session_column(name), has_mixed_classes, is_numeric, -len(counts)
    return sorted(ranks, key=ranks.__getitem__)


def _is_session_column(name: str) -> bool:
    return get_column_key(name).startswith(("recording", "session"))


def _is_session_counter(name: str, cells: Sequence[str], used_columns: Sequence[str]) -> bool:
    """Returns whether a column only numbers the sessions at the sites that are the groups."""
    if not _is_session_column(name) or all(map(_is_session_column, used_columns)):
        return False
    return all(_SESSION_NUMBER.fullmatch(cell) for cell in set(cells) if cell)


def _splits_any_site(groups: Sequence[int], sites: Sequence[str]) -> bool:
    """Returns whether the clips of any site are in several groups."""
    pairs = {(site, group) for site, group in zip(sites, groups, strict=True) if site}
    return len(pairs) > len({site for site, _ in pairs})
