"""Checks the labels, duplicates, folds and confounds of clips, without reading audio."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asc_jax.data.corpus import Clip, DataOptions, Fold, Problem, format_names, group_by_key
from asc_jax.data.folds import split_validation_set

MAX_CLASS_COUNT = 1_000
_SHARED_AUDIO_REMEDY = (
    "Each set is one group in generated splits. If the clips share no audio, set "
    "--config.data.find_copies=False."
)
_PREDEFINED_FOLDS_REMEDY = "Correct the predefined folds, or remove them to generate folds."
_LEAKAGE_WARNING = "The folds are used unchanged, so the test accuracy may be inflated."

# Class names contain these too, as in "Chirp, tweet", so one part must be a label by itself.
_SEPARATORS = re.compile(r"[;|,+&]")
# These rarely occur in a class name, so a part that two labels share is sufficient evidence.
_LIST_SEPARATORS = re.compile(r"[;|]|,(?! )|(?<=['\"]), ")
# "cafe/restaurant" and "Drum and bass" can be classes even if their parts are.
_WEAK_SEPARATORS = re.compile(r"/| and ")
_JOINED_REMEDY = (
    "One clip has one class. Keep one label in each row, or join the words with '_' if they "
    "name a single class."
)
_OVERLAP_REMEDY = "One clip has one class. Shorten or delete one region of each pair."
_CONFLICT_REMEDY = "One clip has one class. To label parts of a file, set start_s and end_s."
_FATAL_OVERLAP_FRACTION = 0.5
_MIN_OVERLAP_FRACTION = 0.05  # smaller overlaps come from imprecise manual boundaries

_MIN_CONFOUND_FRACTION = 0.8  # the recall and precision of a property as a predictor of a class
_SIGNIFICANCE_LEVEL = 0.01  # per property, after Bonferroni correction
_CONFOUND_REMEDY = (
    "A model can learn this confound instead of the scene, which inflates its accuracy. "
    "Preprocess the files of every class identically."
)


_CATEGORICAL_PROPERTIES: dict[str, tuple[Callable[[Clip], int | str], str]] = {
    "The sample rate": (lambda clip: clip.rate_hz, "are at {} Hz"),
    "The number of channels": (lambda clip: clip.channel_count, "have {}"),
    "The format": (lambda clip: clip.file_path.suffix.lower(), "are {} files"),
}
"""Each property's getter, and the template of its description."""
_PADDING_VERBS = "neither start nor end", "start or end"


def get_classes(clips: Sequence[Clip]) -> tuple[str, ...]:
    return tuple(sorted({clip.label for clip in clips if clip.label is not None}))


def check_labels(clips: Sequence[Clip], *, scoring_only: bool) -> Iterator[Problem]:
    classes = get_classes(clips)
    if not classes and not scoring_only:
        message = "The clips have no labels. Add a label column or class directories."
        yield Problem("no_labels", message, is_fatal=True)
    if len(classes) == 1 and not scoring_only:
        message = f"There is only one class, '{classes[0]}'; training requires at least two."
        yield Problem("class_count", message, is_fatal=True)
    if len(classes) > MAX_CLASS_COUNT:
        message = f"There are {len(classes):,} classes; the limit is {MAX_CLASS_COUNT:,}."
        yield Problem("class_count", message, True, "Check config.data.label_column.")
    examples = list({clip.label: clip for clip in reversed(clips) if clip.label}.values())[::-1]
    for variants in _find_collisions(examples, lambda clip: str(clip.label).casefold().rstrip(".")):
        labels = ", ".join(f"'{clip.label}' ({clip.origin or clip.name})" for clip in variants[:10])
        message = f"Labels differ only in case or a final period: {labels}."
        yield Problem("label_case", message, True, "Use one spelling for each class.")


def check_audio_warnings(clips: Sequence[Clip]) -> Iterator[Problem]:
    for clip in clips:
        if clip.silence_warning:
            yield Problem("unheard", f"{clip.location} {clip.silence_warning}")
    for clip in clips:
        if clip.gap_warning:
            yield Problem("gap", f"{clip.location} {clip.gap_warning}")


def check_duplicates(clips: Sequence[Clip]) -> Iterator[Problem]:
    """Reports byte-identical files, repeated rows, and different files with matching audio."""
    for duplicates in _find_collisions(
        clips, lambda clip: clip.digest or (clip.name, clip.start_s, clip.end_s)
    ):
        if not (name := duplicates[0].name):
            continue
        if len({clip.path for clip in duplicates}) > 1:
            if not duplicates[0].is_silent:
                message = f"Duplicates, with identical bytes: {_format_duplicates(duplicates)}"
                yield Problem("duplicate", message)
        elif len(get_classes(duplicates)) < 2:
            origins = "; ".join(clip.origin for clip in duplicates[:5])
            yield Problem("duplicate", f"'{name}' is listed {len(duplicates)} times ({origins}).")
    for duplicates in _find_collisions(clips, lambda clip: clip.duplicate_id):
        if len({clip.file_digest for clip in duplicates}) > 1:
            message = f"Duplicates, with matching audio: {_format_duplicates(duplicates)}"
            yield Problem("copy", message, remedy=_SHARED_AUDIO_REMEDY)


def check_overlaps(clips: Sequence[Clip]) -> Iterator[Problem]:
    """Reports partially shared audio that spans declared groups or, without groups, files."""
    components = [
        component
        for component in _find_collisions(clips, lambda clip: clip.overlap_id)
        if len({clip.duplicate_id or clip.digest for clip in component}) > 1
        and len({clip.group or clip.file_digest for clip in component}) > 1
    ]
    if components:
        message = (
            f"Overlapping audio connects {sum(map(len, components)):,} clips of different files or "
            f"groups (sets: {len(components):,}). One set is {_format_duplicates(components[0])}"
        )
        yield Problem("overlap", message, remedy=_SHARED_AUDIO_REMEDY)


def check_predefined_folds(clips: Sequence[Clip], folds: Sequence[Fold]) -> Iterator[Problem]:
    """Reports leakage between each fold's development and test sets. The folds are unchanged."""
    leaked_groups: dict[str, None] = {}
    leaked_clips: dict[str, None] = {}
    leaked_files: dict[str, None] = {}
    for train, test in _iterate_fold_clips(clips, folds):
        groups = {clip.group for clip in train} - {""}
        overlap_ids = {clip.overlap_id for clip in train} - {""}
        file_digests = {clip.file_digest for clip in train if clip.digest and not clip.is_silent}
        leaked_groups |= dict.fromkeys(clip.group for clip in test if clip.group in groups)
        for clip in test:
            if clip.overlap_id in overlap_ids:
                leaked_clips[clip.name] = None
            elif clip.group not in leaked_groups and clip.file_digest in file_digests:
                leaked_files[clip.name] = None
    for kind, subject, names in (
        ("group_on_both_sides", "Groups", leaked_groups),
        ("audio_on_both_sides", "Identical audio", leaked_clips),
        ("file_on_both_sides", "Files with segments", leaked_files),
    ):
        if names:
            message = f"{subject} in both the training and test sets of a predefined fold "
            message += f"({len(names):,}): {format_names(names)}. {_LEAKAGE_WARNING}"
            yield Problem(kind, message)


def can_cross_validate(clips: Sequence[Clip], folds: Sequence[Fold]) -> bool:
    return not any(_find_unusable_folds(clips, folds))


def _find_unusable_folds(clips: Sequence[Clip], folds: Sequence[Fold]) -> Iterator[Problem]:
    splits = list(_iterate_fold_clips(clips, folds))
    if folds and not any({*get_classes(train)} & {*get_classes(test)} for train, test in splits):
        message = "Too few groups: no fold tests a class that it trains on."
        yield Problem("too_few_groups", message, True, _PREDEFINED_FOLDS_REMEDY)
    for fold_number, (train, test) in enumerate(splits, 1):
        if len(get_classes(train)) < 2 or not test:
            cause = "fewer than two classes in its training set" if test else "an empty test set"
            message = f"Fold {fold_number} has {cause}."
            yield Problem("empty_fold", message, True, _PREDEFINED_FOLDS_REMEDY)


def check_folds(
    clips: Sequence[Clip], folds: Sequence[Fold], options: DataOptions
) -> Iterator[Problem]:
    if errors := list(_find_unusable_folds(clips, folds)):
        yield from errors
        return
    classes = set(get_classes(clips))
    for fold_number, (train, test) in enumerate(_iterate_fold_clips(clips, folds), 1):
        fold_name, train_classes = f"Fold {fold_number}", get_classes(train)
        if names := format_names(sorted(classes.difference(train_classes))):
            yield Problem("class_not_trained", f"{fold_name} has no training clips of {names}.")
        if names := format_names(sorted(classes.difference(get_classes(test)))):
            yield Problem("class_not_scored", f"{fold_name} has no test clips of {names}.")
        subsets = split_validation_set(
            train, fraction=options.tuning_share, seed=options.split_seed
        )
        if set.intersection(*({train[i].group for i in subset.tolist()} for subset in subsets)):
            message = f"{fold_name} has too few groups: training and validation sets share groups."
            remedy = "This inflates the validation accuracy, but not the test accuracy."
            yield Problem("tuning_shares_groups", message, remedy=remedy)


def _iterate_fold_clips(
    clips: Sequence[Clip], folds: Sequence[Fold]
) -> Iterator[tuple[list[Clip], list[Clip]]]:
    for fold in folds:
        yield [clips[i] for i in fold.train.tolist()], [clips[i] for i in fold.test.tolist()]


def _find_collisions(clips: Sequence[Clip], key: Callable[[Clip], Hashable]) -> list[list[Clip]]:
    """Returns each set of two or more clips with an equal, non-empty key."""
    index_by_key: dict[Hashable, int] = {}
    groups: dict[int, list[Clip]] = {}
    for index, clip in enumerate(clips):
        if (value := key(clip)) and (first_index := index_by_key.setdefault(value, index)) != index:
            groups.setdefault(first_index, [clips[first_index]]).append(clip)
    return list(groups.values())


def _format_duplicates(duplicates: Sequence[Clip]) -> str:
    labels = get_classes(duplicates)
    conflict = f" Their labels conflict: {format_names(labels)}." if len(labels) > 1 else ""
    return f"{format_names(dict.fromkeys(clip.name for clip in duplicates))}.{conflict}"


class _Interval(NamedTuple):
    start_s: float
    end_s: float
    label: str

    @classmethod
    def from_clip(cls, clip: Clip) -> _Interval:
        start_s = clip.start_s or 0.0
        return cls(start_s, clip.end_s or start_s + (clip.duration_s or math.inf), clip.label or "")


def find_label_problems(clips: Sequence[Clip]) -> list[tuple[int, Problem]]:
    """Returns `(clip index, problem)` for blank, joined and overlapping labels, if any exist."""
    if not any(clip.label for clip in clips):
        return []
    # A class directory has no `origin`, and its name is one class by definition.
    label_lists = _find_joined_labels({clip.label for clip in clips if clip.label and clip.origin})
    problems = []
    indices_by_path: dict[object, list[int]] = defaultdict(list)
    for index, clip in enumerate(clips):
        if clip.label is None:
            problems.append((index, Problem("blank_label", f"{clip.location} has no label.", True)))
        elif clip.label in label_lists:
            parts, is_fatal = label_lists[clip.label]
            message = f"{clip.location} has the label '{clip.label}', which "
            message += f"{'joins' if is_fatal else 'may join'} {format_names(parts)}."
            problems.append((index, Problem("joined_labels", message, is_fatal, _JOINED_REMEDY)))
        if clip.name and clip.label:
            indices_by_path[clip.path].append(index)
    for indices in indices_by_path.values():
        if len(indices) > 1:
            problems += _find_overlaps(clips, indices)
    return problems


def _find_joined_labels(labels: Collection[str]) -> dict[str, tuple[list[str], bool]]:
    """Maps each label that lists several classes to its parts, and to whether that is certain."""
    parts_by_label = {label: _split_label(label, _LIST_SEPARATORS) for label in labels}
    part_counts = Counter(part for parts in parts_by_label.values() for part in set(parts))
    single_labels = {parts[0] for parts in parts_by_label.values() if len(parts) == 1}
    joined_labels = {}
    for label, list_parts in parts_by_label.items():
        parts = _split_label(label, _SEPARATORS)
        weak_separator_parts = _split_label(label, _WEAK_SEPARATORS)
        if len(list_parts) > 1 and any(part_counts[part] > 1 for part in list_parts):
            joined_labels[label] = list_parts, True
        elif len(parts) > 1 and single_labels.intersection(parts):
            joined_labels[label] = parts, True
        elif len(list_parts) > 1:
            joined_labels[label] = list_parts, False
        elif len(weak_separator_parts) > 1 and single_labels.issuperset(weak_separator_parts):
            joined_labels[label] = weak_separator_parts, False
    return joined_labels


def _split_label(label: str, separators: re.Pattern[str]) -> list[str]:
    """Strips brackets and quotes too, which pandas writes for a list: `['park', 'wind']`."""
    return [part for text in separators.split(label) if (part := text.strip(" []'\""))]


def _find_overlaps(clips: Sequence[Clip], indices: list[int]) -> Iterator[tuple[int, Problem]]:
    """Reports the largest overlap with another class for each of the clips of one file."""
    intervals = {index: _Interval.from_clip(clips[index]) for index in indices}
    origins = {intervals[index]: clips[index].origin for index in reversed(indices)}
    max_overlaps: dict[_Interval, tuple[float, _Interval]] = {}
    for pair in _iterate_overlapping_pairs(origins):
        overlap_s = min(pair[0].end_s, pair[1].end_s) - pair[1].start_s
        for interval, conflict in (pair, pair[::-1]):
            previous_max = max_overlaps.get(interval, (0, conflict))
            max_overlaps[interval] = max(previous_max, (overlap_s, conflict))
    for index, interval in intervals.items():
        if interval not in max_overlaps:
            continue
        overlap_s, conflict = max_overlaps[interval]
        duration_s = interval.end_s - interval.start_s
        prefix = f"{clips[index].location} is '{interval.label}', but"
        suffix = f"'{conflict.label}' in {origins[conflict]}."
        if interval[:2] == conflict[:2]:
            message = f"{prefix} the same audio is {suffix}"
            yield index, Problem("conflicting_labels", message, True, _CONFLICT_REMEDY)
        elif overlap_s > _MIN_OVERLAP_FRACTION * duration_s:
            message = f"{prefix} {overlap_s:g} s of its {duration_s:g} s are also {suffix}"
            is_fatal = overlap_s >= _FATAL_OVERLAP_FRACTION * duration_s - 1e-9
            yield index, Problem("overlapping_labels", message, is_fatal, _OVERLAP_REMEDY)


def _iterate_overlapping_pairs(intervals: Collection[_Interval]) -> Iterator[tuple[_Interval, ...]]:
    """Yields the overlapping intervals with different labels, the earlier start first."""
    active_set: list[_Interval] = []
    for interval in sorted(intervals):
        active_set = [member for member in active_set if member.end_s > interval.start_s]
        yield from ((member, interval) for member in active_set if member.label != interval.label)
        active_set.append(interval)


class _Confound(NamedTuple):
    """The values of a file property that are typical of one class."""

    label: str
    description: str  # a predicate to follow "its clips"
    hit_count: int  # clips of the class that have these values
    match_count: int  # clips of any class that have them
    hypothesis_count: int = 1  # the number of candidate value sets, for the Bonferroni correction


def check_confounds(clips: Sequence[Clip]) -> Iterator[Problem]:
    """Reports the file properties, such as the sample rate, that predict the class."""
    clips = [clip for clip in clips if clip.digest and clip.label is not None]
    class_sizes = Counter(str(clip.label) for clip in clips)
    if len(class_sizes) < 2:
        return
    for property_name, confound in _find_confounds(clips, len(class_sizes)):
        label, description, hit_count, match_count, _ = confound
        if _is_significant(confound, class_sizes):
            message = (
                f"{property_name} alone predicts the class '{label}': {hit_count:,} of its "
                f"{class_sizes[label]:,} clips {description}, against {match_count - hit_count:,} "
                f"of the other {len(clips) - class_sizes[label]:,}."
            )
            yield Problem("giveaway", message, remedy=_CONFOUND_REMEDY)


def _find_confounds(clips: Sequence[Clip], class_count: int) -> Iterator[tuple[str, _Confound]]:
    for confound in _find_categorical_confounds(
        clips, lambda clip: _PADDING_VERBS[clip.is_padded], "{} with digital silence"
    ):
        # With two classes, only the padded class is reported.
        if class_count > 2 or confound.description.startswith(_PADDING_VERBS[True]):
            yield "Padding", confound
    yield from (("Length", confound) for confound in _find_duration_confounds(clips))
    for name, arguments in _CATEGORICAL_PROPERTIES.items():
        yield from ((name, confound) for confound in _find_categorical_confounds(clips, *arguments))


def _is_significant(confound: _Confound, class_sizes: Counter[str]) -> bool:
    label, _, hit_count, match_count, hypothesis_count = confound
    class_size, clip_count, class_count = class_sizes[label], class_sizes.total(), len(class_sizes)
    if hit_count < _MIN_CONFOUND_FRACTION * max(class_size, match_count):
        return False
    if match_count - hit_count > (1 - _MIN_CONFOUND_FRACTION) * (clip_count - class_size):
        return False
    from scipy.stats import hypergeom  # slow to import, and most data sets return above

    # Fisher's exact test, whose tail sum is dominated by its first term.
    log_p_value = hypergeom.logpmf(hit_count, clip_count, class_size, match_count)
    return log_p_value + math.log(hypothesis_count * class_count) < math.log(_SIGNIFICANCE_LEVEL)


def _find_categorical_confounds(
    clips: Sequence[Clip], get_value: Callable[[Clip], int | str], template: str
) -> Iterator[_Confound]:
    """Yields for each class the property values that occur mostly in that class."""
    pair_counts = Counter((str(clip.label), get_value(clip)) for clip in clips)
    value_counts = Counter(value for _, value in pair_counts.elements())
    values_by_label: dict[str, list[int | str]] = {}
    for (label, value), count in sorted(pair_counts.items()):
        if 2 * count > value_counts[value]:
            values_by_label.setdefault(label, []).append(value)
    for label, values in values_by_label.items():
        description = template.format(" or ".join(map(str, values[:5])))
        hit_count = sum(pair_counts[label, value] for value in values)
        match_count = sum(value_counts[value] for value in values)
        hypothesis_count = math.comb(len(value_counts), len(values)) if len(values) > 1 else 1
        yield _Confound(label, description, hit_count, match_count, hypothesis_count)


def _find_duration_confounds(clips: Sequence[Clip]) -> Iterator[_Confound]:
    """Yields for each class its range of durations, without outliers."""
    all_durations_s = np.sort(np.round([clip.duration_s for clip in clips], 2))
    for label, class_clips in sorted(group_by_key(clips, lambda clip: str(clip.label)).items()):
        durations_s = np.sort(np.round([clip.duration_s for clip in class_clips], 2))
        min_s, max_s = durations_s[[len(durations_s) // 12, -1 - len(durations_s) // 12]]
        hit_count, match_count = (
            int(np.searchsorted(values, max_s, "right") - np.searchsorted(values, min_s))
            for values in (durations_s, all_durations_s)
        )
        if min_s == max_s:
            yield _Confound(label, f"last {min_s:g} s", hit_count, match_count)
            continue
        is_extreme = durations_s[0] == all_durations_s[0] or durations_s[-1] == all_durations_s[-1]
        range_count = 2 if is_extreme else len(clips) - match_count + 1
        description = f"last {min_s:g} to {max_s:g} s"
        yield _Confound(label, description, hit_count, match_count, range_count)
