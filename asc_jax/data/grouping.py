"""Infers groups from file names and from shared audio."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from asc_jax.data import corpus, duplicates
from asc_jax.data.corpus import GROUPING_BY_FILE, Clip, Fold, Listing, Problem, group_by_key
from asc_jax.data.folds import compute_group_indices

GROUPING_BY_NAME = "the recordings in the file names"  # stored in results

_SEPARATOR = r"[\s_\-.,:;+~#@=()\[\]]"
_SEGMENT_WORDS = (
    "part|pt|seg|segment|chunk|slice|split|cut|clip|take|win|window|frame|piece|excerpt|snippet"
    "|sample|idx|no|start|end|from|to|at|offset|sec|ch|channel|tr|aug|copy"
)
_NUMBER = r"\d+(?:(?:ms|sec|min|of|to|[hmstz])\d*){0,4}"  # 7, 30s, 1h02m03s, 20240501t120000z
_COUNTER = re.compile(
    rf"(?:{_SEPARATOR}{{1,4}}(?:(?:(?:{_SEGMENT_WORDS}){_SEPARATOR}?|[a-z])?{_NUMBER}[a-z]?|[a-z]|left|right|copy)"
    rf"|(?<=\d)(?:{_SEGMENT_WORDS}){_SEPARATOR}?\d+){_SEPARATOR}{{0,4}}$"
)
# Without a separator, the end of a random hexadecimal name would match as a counter.
_ATTACHED_COUNTER = re.compile(r"(.*[^\da-f].*?)(?:(?<=\D)\d+|(?<=\d)[a-z])")
_SHORT_NUMBER = re.compile(r"\d{1,2}")
_HEXADECIMAL_SUFFIX = re.compile(rf"(.+?){_SEPARATOR}+[\da-f]+")
# Default file names, which identify no recording.
_GENERIC_NAME = re.compile(
    rf"(?:(?:{_SEGMENT_WORDS}|audio|sound|file|rec|recording|new|voice|memo|track|untitled|out|output|wav"
    "|data|train|test|val|eval)s?)*"
)
_MAX_COUNTER_COUNT = 12

_LabelledFile = tuple[str, str]  # a name and a label
_Stems = tuple[str, ...]


def assign_recordings(listing: Listing, *, infer_from_names: bool) -> Listing:
    """Sets each clip's `recording`, which also becomes its group if no groups are declared."""
    clips = listing.clips
    if listing.grouping != GROUPING_BY_FILE or any(clip.group for clip in clips):
        # An ungrouped clip has its file name as its group, which may recur in another data set.
        ids = [clip.group * (clip.group.casefold() != clip.name.casefold()) for clip in clips]
        return listing._replace(clips=_set_recordings(clips, ids, use_as_group=False))
    if not infer_from_names:
        return listing
    # The names of test-only clips must not affect how the other names are parsed.
    indices = np.concatenate([fold.train for fold in listing.folds] or [np.arange(len(clips))])
    ids = infer_recording_ids(clips, (clips[i] for i in np.unique(indices).tolist()))
    pairs = {(name, clip.name) for name, clip in zip(ids, clips, strict=True) if name}
    if len({name for name, _ in pairs}) < len(pairs):
        clips = _set_recordings(clips, ids, use_as_group=True)
        return listing._replace(clips=clips, grouping=GROUPING_BY_NAME)
    ids = [clip.recording or name for clip, name in zip(clips, ids, strict=True)]
    return listing._replace(clips=_set_recordings(clips, ids, use_as_group=False))


def lacks_groups(listing: Listing) -> bool:
    """Returns whether no groups are declared, and the file names leave most files ungrouped."""
    if listing.grouping != GROUPING_BY_NAME:
        return listing.grouping == GROUPING_BY_FILE
    groups = {clip.name: clip.group for clip in listing.clips}.values()
    file_counts = Counter(groups)
    return 2 * sum(not group or file_counts[group] == 1 for group in groups) > len(groups)


def describe_inferred_recordings(clips: Sequence[Clip]) -> Problem:
    groups = group_by_key((clip for clip in clips if clip.group), lambda clip: clip.group).values()
    recordings = [dict.fromkeys(clip.name for clip in group) for group in groups]
    example_names = next(file_names for file_names in recordings if len(file_names) > 1)
    message = (
        f"According to their names, {sum(map(len, recordings)):,} files are segments "
        f"of {len(recordings):,} recordings, each of which is one group. Example: "
        f"{corpus.format_names(example_names, 2)}."
    )
    remedy = "To make each file its own group, set --config.data.find_cuts=False."
    return Problem("cuts", message, remedy=remedy)


def merge_linked_groups(listing: Listing) -> Listing:
    """Groups ungrouped clips by file, and merges groups that share audio."""
    clips = list(listing.clips)
    name_by_file: dict[str, str] = {}
    for index, clip in enumerate(clips):
        if not clip.group:
            file_key = ("" if clip.is_silent else clip.file_digest) or clip.name
            clips[index] = clip._replace(group=name_by_file.setdefault(file_key, clip.name))
    if any(clip.overlap_id for clip in clips):
        components = compute_group_indices(clips, _find_links_within_splits(clips, listing.folds))
        names: dict[int, str] = {}
        clips = [
            clip._replace(group=names.setdefault(component, clip.group))
            for clip, component in zip(clips, components.tolist(), strict=True)
        ]
    return listing._replace(clips=clips)


def _set_recordings(clips: Sequence[Clip], ids: Sequence[str], *, use_as_group: bool) -> list[Clip]:
    return [
        clip._replace(recording=name, group=name if use_as_group else clip.group) if name else clip
        for clip, name in zip(clips, ids, strict=True)
    ]


def _find_links_within_splits(clips: Sequence[Clip], folds: Sequence[Fold]) -> list[Hashable]:
    """Returns links only between groups that are in the same subset of every predefined fold."""
    # Otherwise a test clip could merge two training groups, and so change the validation split.
    if not folds:
        return [clip.overlap_id for clip in clips]
    train_masks = [0] * len(clips)
    for fold_index, fold in enumerate(folds):
        for index in fold.train.tolist():
            train_masks[index] |= 1 << fold_index
    memberships = {(clip.group, mask) for clip, mask in zip(clips, train_masks, strict=True)}
    mask_counts = Counter(group for group, _ in memberships)
    is_linkable = [clip.overlap_id and mask_counts[clip.group] == 1 for clip in clips]
    linkable_indices = itertools.compress(range(len(clips)), is_linkable)
    links: list[Hashable] = [None] * len(clips)
    for mask, indices in group_by_key(linkable_indices, train_masks.__getitem__).items():
        subset_links = duplicates.find_links([clips[i] for i in indices])
        for index, link in zip(indices, subset_links, strict=True):
            links[index] = link, mask
    return links


def _find_stems(name: str, label: str | None) -> _Stems:
    """Returns candidate recording IDs, shortest first: `a1` and `a1_30` for `a1_30_40.wav`."""
    label = _normalise_case(label or "")
    directory, stem = _split_filename(name, label)
    stems: list[str] = []
    while len(stems) < _MAX_COUNTER_COUNT and (counter := _COUNTER.search(stem, 1)):
        stem = stem[: counter.start()]
        stems.insert(0, stem)
    if valid_stems := tuple(stem for stem in stems if _is_recording_id(stem, label)):
        return valid_stems
    if stem.isdigit() or not _is_recording_id(stem, label):  # only the directories can identify it
        return _find_directory_stems(directory, label)
    return ()


def find_candidate_recording_ids(clip: Clip) -> set[str]:
    """Returns every recording or site ID that the file name of `clip` may contain."""
    name, label = _get_labelled_file(clip)
    directory, full_stem = _split_filename(name, label_key := _normalise_case(label))
    parts = (full_stem, *directory.split("/"))
    words = (part for part in parts if not part.isdigit() and _is_recording_id(part, label_key))
    return {*_find_stems(name, label), *_find_attached_stem(name, label), *words}


def infer_recording_ids(clips: Sequence[Clip], reference_clips: Iterable[Clip]) -> list[str]:
    """Returns each clip's recording ID, or "". `reference_clips` determine the naming scheme."""
    stems = {file: _find_stems(*file) for file in dict.fromkeys(map(_get_labelled_file, clips))}
    references = list(dict.fromkeys(map(_get_labelled_file, reference_clips)))
    attached_stems = {file: _find_attached_stem(*file) for file in stems if not stems[file]}
    prefixes = (attached_stems[file][0] for file in references if attached_stems.get(file))
    if 2 * _count_repeated_keys(prefixes) > len(references):
        stems |= attached_stems
    if spurious_stems := _find_spurious_stems({file: stems[file] for file in references}):
        for file, candidates in stems.items():
            stems[file] = tuple(stem for stem in candidates if stem not in spurious_stems)
    depths = _select_stem_depths({file: stems[file] for file in references})
    ids = {stem for file in stems for stem in stems[file][depths.get(file[1], 0) :][:1]}
    if not ids:
        return [""] * len(clips)
    id_by_file = {}
    for file, candidates in stems.items():
        # The source file, `a1.wav`, gets the ID of its segments.
        id_by_file[file] = next(filter(ids.__contains__, candidates), "") or (
            full_stem if (full_stem := _split_filename(file[0], "")[1]) in ids else ""
        )
    return [id_by_file[_get_labelled_file(clip)] for clip in clips]


def _select_stem_depths(stems_by_file: dict[_LabelledFile, _Stems]) -> dict[str, int]:
    """Returns for each class the index of the shortest stem that yields several recordings."""
    files_by_label = group_by_key(stems_by_file, lambda file: file[1])
    depths, grouping_depths = {}, []
    for label, files in files_by_label.items():
        class_stems = [stems_by_file[file] for file in files]
        for depth in range(max(map(len, class_stems)) + 1):
            stem_counts = Counter(stems[depth] for stems in class_stems if depth < len(stems))
            max_count = max(stem_counts.values(), default=1)
            repeated_count = _count_repeated_keys(stem_counts.elements())
            # A stem that nearly all files of a class share is a numbering prefix.
            if not (max_count == repeated_count and max_count > 0.75 * len(class_stems)):
                break
        depths[label] = depth
        grouping_depths += [depth] * (repeated_count > 0)
    if 2 * len(grouping_depths) <= len(files_by_label):
        return depths
    # Most classes use this depth, so a class with a single stem at it has one recording.
    median_depth = sorted(grouping_depths)[len(files_by_label) // 2]
    return {label: min(depth, median_depth) for label, depth in depths.items()}


def _find_spurious_stems(stems: dict[_LabelledFile, _Stems]) -> set[str]:
    """Returns the common prefixes that precede a recording's number."""
    stem_counts = Counter(candidates[0] for candidates in stems.values() if candidates)
    names = (_split_filename(file[0], "")[1] for file in stems if not stems[file])
    hex_counts = Counter(match[1] for match in map(_HEXADECIMAL_SUFFIX.fullmatch, names) if match)
    spurious_stems = {stem for stem in hex_counts if 4 * hex_counts[stem] > stem_counts[stem] > 0}
    # In `1-100032-A.wav` the first number is the fold, which occurs in every class.
    files = [file for file in stems if stems[file][1:] and _SHORT_NUMBER.fullmatch(stems[file][0])]
    pairs = {(stems[file][0], file[1]) for file in files}
    prefixes, labels = {prefix for prefix, _ in pairs}, {label for _, label in pairs}
    is_in_every_class = len(labels) > 1 and len(pairs) == len(prefixes) * len(labels)
    if is_in_every_class and _count_repeated_keys(stems[file][1] for file in files):
        spurious_stems |= prefixes
    return spurious_stems


def _count_repeated_keys(keys: Iterable[str]) -> int:
    """Returns the number of `keys` that are not unique."""
    return sum(count for count in Counter(keys).values() if count > 1)


def _find_attached_stem(name: str, label: str) -> _Stems:
    """Removes a counter that has no separator: `kitchen3.wav` becomes `kitchen`."""
    match = _ATTACHED_COUNTER.fullmatch(_split_filename(name, label := _normalise_case(label))[1])
    return (match[1],) if match and _is_recording_id(match[1], label) else ()


def _split_filename(name: str, label: str) -> tuple[str, str]:
    """Returns the directory, and the file name without its suffix or a trailing `label`."""
    directory, _, base = _normalise_case(name).replace("\\", "/").rpartition("/")
    stem = base.rpartition(".")[0] or base
    if label and stem.endswith((f"_{label}", f"-{label}", f" {label}")):
        stem = stem[: -len(label) - 1]
    return directory, stem


@functools.lru_cache(1024)
def _find_directory_stems(directory: str, label: str) -> _Stems:
    parts = [part for part in directory.split("/") if _is_recording_id(part, label)]
    return tuple(itertools.accumulate(parts, "{}/{}".format))


@functools.lru_cache(1024)
def _is_recording_id(stem: str, label: str) -> bool:
    """Returns whether `stem` contains more than `label` and generic words."""
    stem, label = re.sub(_SEPARATOR, "", stem), re.sub(_SEPARATOR, "", label)
    return not any(map(_GENERIC_NAME.fullmatch, (stem, stem.replace(label, "", 1))))


def _get_labelled_file(clip: Clip) -> _LabelledFile:
    return clip.name, clip.listed_label or clip.label or ""


def _normalise_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
