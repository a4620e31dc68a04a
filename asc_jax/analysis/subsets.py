"""Selects subsets of scored clips: by recording device, by metadata column and by sampling.

Accuracy on the clips that `search` or `suggest` chose for their content is a biased estimate for
their recordings, so metrics exclude them. They remain training data.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from asc_jax.storage.outcomes import (
    BIASED_SAMPLINGS,
    Run,
    ScoredClip,
    Scores,
    get_sampling,
)

BLANK_CATEGORY, OTHER_CATEGORY = "(blank)", "(others)"
MAX_CATEGORY_COUNT = 50

_MAX_COLUMN_COUNT = 30
_MAX_UNBINNED_COUNT = 12  # With more distinct values, numbers are binned and rare values pooled.
_BIN_COUNT = 5
_MIN_CATEGORY_SIZE = 3
_LARGE_CATEGORY_SIZE = 50
_MAX_CATEGORY_LENGTH = 80  # Longer values are treated as free text.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d\b.{0,30}|\d{4}-\d\d-\d\dT.{0,30}|\d\d:\d\d(:\d\d)?")
_IDENTIFIER_PATTERN = re.compile(
    r"(?i:(.*[\W_])?(id|identifier|index|idx|no|number|row|group|file|src_file))|.*[a-z]I[dD]"
)
_TAU_DEVICE_PATTERN = re.compile(r"[a-d]|s\d+", re.IGNORECASE)

_NO_RANDOM_SAMPLE_NOTICE = (
    "Every {subset} clip was chosen by search or suggest and none at random, so this accuracy is "
    "biased, and does not apply to the recordings. Also label the random windows of suggest."
)
_RANDOM_SAMPLE_NOTICE = (
    "The scores use {sample_count:,} of the {clip_count:,} {subset} clips. The others were chosen "
    "by search or suggest and not at random, so they would bias the accuracy."
)


class CategoricalColumn(NamedTuple):
    categories: list[str]  # in display order
    codes: np.ndarray  # [clips], indices into `categories`


def compute_device_masks(
    devices: np.ndarray,  # [clips], "" if unknown
    folds: np.ndarray,  # [clips], indices into `training_devices`
    training_devices: Sequence[Collection[str]],
    *,
    is_tau: bool,
) -> dict[str, np.ndarray]:
    """Returns clip masks for seen and unseen, and real and simulated devices, if both occur."""
    masks: dict[str, np.ndarray] = {}
    has_device = devices != ""
    if training_devices and all(training_devices):
        is_seen = np.zeros_like(has_device)
        for index, fold_devices in enumerate(training_devices):
            is_seen |= (folds == index) & np.isin(devices, list(fold_devices))
        if (is_unseen := has_device & ~is_seen).any():
            masks |= {"seen": is_seen, "unseen": is_unseen}
    if is_tau and all(map(_TAU_DEVICE_PATTERN.fullmatch, np.unique(devices[has_device]))):
        is_simulated = np.char.startswith(np.char.lower(devices), "s")
        if is_simulated.any() and (is_real := has_device & ~is_simulated).any():
            masks |= {"real": is_real, "simulated": is_simulated}
            if "seen" in masks:
                masks["simulated_seen"] = is_simulated & masks["seen"]
    return {kind: mask for kind, mask in masks.items() if mask.any()}


def categorise_columns(clips: Sequence[ScoredClip]) -> dict[str, CategoricalColumn]:
    """Returns the metadata columns with up to `MAX_CATEGORY_COUNT` categories, in table order."""
    sparse_columns: dict[str, dict[int, str]] = defaultdict(dict)
    for row, clip in enumerate(clips):
        for name, cell in clip.columns:
            sparse_columns[name][row] = cell
    columns: dict[str, CategoricalColumn] = {}
    for name, cells_by_row in sparse_columns.items():
        cells = [cells_by_row.get(row, "") for row in range(len(clips))]
        if not _is_redundant(name, cells, clips) and (column := _categorise_column(name, cells)):
            columns[name] = column
        if len(columns) == _MAX_COLUMN_COUNT:
            break
    return columns


def _is_redundant(name: str, cells: Sequence[str], clips: Sequence[ScoredClip]) -> bool:
    """Returns whether the column duplicates the fold, the device or (as integers) the label."""
    if name.casefold() == "fold":
        return True
    rows = list(zip(cells, clips, strict=True))
    if all(cell.casefold() == (clip.device or "").casefold() for cell, clip in rows):
        return True
    pairs = {(cell, clip.label) for cell, clip in rows}
    is_one_to_one = len(pairs) == len(set(cells)) == len({label for _, label in pairs})
    return is_one_to_one and all(cell.isdecimal() for cell, _ in pairs)


def _categorise_column(name: str, cells: Sequence[str]) -> CategoricalColumn | None:
    counts = Counter(filter(None, cells))
    is_binnable = len(counts) > _MAX_UNBINNED_COUNT and not _IDENTIFIER_PATTERN.fullmatch(name)
    category_by_value = (is_binnable and _bin_values(counts)) or _select_frequent_values(counts)
    if not category_by_value:
        return None
    display_order = [*category_by_value.values(), OTHER_CATEGORY, BLANK_CATEGORY]
    category_by_value[""] = BLANK_CATEGORY
    clip_categories = [category_by_value.get(cell, OTHER_CATEGORY) for cell in cells]
    categories = sorted(set(clip_categories), key=display_order.index)
    codes = np.array(list(map(categories.index, clip_categories)))
    return CategoricalColumn(categories, codes) if len(categories) > 1 else None


def _select_frequent_values(counts: Counter[str]) -> dict[str, str]:
    """Maps each frequent value to itself. Returns {} for identifiers and free text."""
    min_count = _MIN_CATEGORY_SIZE if len(counts) > _MAX_UNBINNED_COUNT else 1
    values = [
        value
        for value, count in counts.most_common(MAX_CATEGORY_COUNT)
        if count >= min_count and len(value) <= _MAX_CATEGORY_LENGTH
    ]
    covered_count = sum(counts[value] for value in values)
    # Large categories count towards the majority even beyond the first `MAX_CATEGORY_COUNT`.
    large_category_clip_count = sum(
        count for count in counts.values() if count >= _LARGE_CATEGORY_SIZE
    )
    has_majority = 2 * max(covered_count, large_category_clip_count) >= counts.total()
    if covered_count < 2 * len(values) or not has_majority:
        return {}
    return {value: value for value in sorted(values, key=_get_sort_key)}


def _bin_values(counts: Counter[str]) -> dict[str, str]:
    """Maps each number or date to the name of its quantile bin. Returns {} for other text."""
    numbers = [value for value in counts if _NUMBER_PATTERN.fullmatch(value)]
    values = sorted(numbers or filter(_DATE_PATTERN.fullmatch, counts), key=_get_sort_key)
    placeholders = sorted(counts.keys() - set(values))  # such as "NA"
    if len(placeholders) > 2 or any(len(text) > _MAX_CATEGORY_LENGTH for text in placeholders):
        return {}
    frequencies = np.array([counts[value] for value in values])
    bin_indices = (np.cumsum(frequencies) - frequencies / 2) * _BIN_COUNT // frequencies.sum()
    bin_names: dict[str, str] = {}
    for bin_index in np.unique(bin_indices):
        bin_values = [values[index] for index in np.flatnonzero(bin_indices == bin_index)]
        endpoints = dict.fromkeys((bin_values[0], bin_values[-1]))
        bin_names |= dict.fromkeys(bin_values, " to ".join(endpoints))
    return bin_names | {text: text for text in placeholders}


def _get_sort_key(value: str) -> tuple[float, str]:
    """Orders numbers numerically, followed by text alphabetically."""
    number = float(value.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(value) else np.inf
    return number, value.casefold()


def select_random_sample(run: Run) -> Run:
    """Returns `run` without the chosen test and evaluation clips, and with a notice about them."""
    test_scores, notices = [fold.test for fold in run.folds], list(run.metadata["notices"])
    if notice := _describe_sample(test_scores, "test"):
        pairs = zip(run.folds, drop_biased_clips(test_scores), strict=True)
        folds = tuple(fold._replace(test=scores) for fold, scores in pairs if scores.clips)
        run = run._replace(folds=folds)
        notices.append(notice)
    if run.evaluation and (notice := _describe_sample([run.evaluation], "evaluation")):
        folds = tuple(
            fold._replace(evaluation=fold.evaluation and drop_biased_clips([fold.evaluation])[0])
            for fold in run.folds
        )
        run = run._replace(folds=folds, evaluation=drop_biased_clips([run.evaluation])[0])
        notices.append(notice)
    return run._replace(metadata={**run.metadata, "notices": list(dict.fromkeys(notices))})


def drop_biased_clips(fold_scores: Sequence[Scores]) -> list[Scores]:
    """Removes the chosen clips from each fold, unless no clip would remain in any."""
    masks = [[not _is_biased(clip) for clip in scores.clips] for scores in fold_scores]
    if not any(map(any, masks)):
        return list(fold_scores)
    return [
        Scores(tuple(compress(clips, mask)), members[:, mask], probabilities[mask], predicted[mask])
        for (clips, members, probabilities, predicted), mask in zip(fold_scores, masks, strict=True)
    ]


def _is_biased(clip: ScoredClip) -> bool:
    return clip.label is not None and get_sampling(clip.columns).casefold() in BIASED_SAMPLINGS


def _describe_sample(fold_scores: Sequence[Scores], subset: str) -> str:
    """Returns a notice if any clip was chosen, and otherwise an empty string."""
    is_biased = [_is_biased(clip) for scores in fold_scores for clip in scores.clips]
    if not any(is_biased):
        return ""
    template = _NO_RANDOM_SAMPLE_NOTICE if all(is_biased) else _RANDOM_SAMPLE_NOTICE
    return template.format(
        subset=subset, sample_count=is_biased.count(False), clip_count=len(is_biased)
    )
