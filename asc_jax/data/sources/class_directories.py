"""Lists clips from one directory per class, optionally under `train` and `test`."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from asc_jax.data.corpus import GROUPING_BY_FILE, Clip, Listing, Problem, format_names, group_by_key
from asc_jax.data.folds import MIN_SITES_PER_CLASS, has_min_group_counts, select_clips
from asc_jax.data.sources.file_lookup import has_audio_suffix, list_visible_entries, to_printable
from asc_jax.data.sources.normalisation import canonicalise_groups, canonicalise_labels
from asc_jax.data.sources.split_columns import parse_split_names
from asc_jax.errors import UserError

LAYOUT = "class folders"  # stored in results

_FOLD_NAME = re.compile(r"fold[ _-]?\d+")


def read_class_directories(root: Path, names: list[str]) -> Listing:
    """Labels each audio file with its top directory. A flat directory is unlabelled."""
    if not names:
        raise UserError(f"There are no audio files and no table of clips under '{root}'.")
    directories = [to_printable(name).split("/")[:-1] for name in names]
    top_directories = [parts[0].casefold() if parts else "" for parts in directories]
    if set(top_directories) in ({""}, {"audio"}):
        message = f"'{root}' has no labels: it has no class directories and no table of clips."
        clips = [Clip(to_printable(name), root / name) for name in names]
        return Listing(clips, "unlabelled files", problems=[Problem("no_labels", message, True)])
    if all(_FOLD_NAME.fullmatch(name) for name in set(top_directories)):
        raise UserError(
            f"The directories in '{root}' are folds, not classes. List the clips in a table with "
            "the columns filename, label and fold."
        )
    if fold := parse_split_names(top_directories):
        directories = [parts[1:] for parts in directories]
    labels = canonicalise_labels([parts[0] if parts else "" for parts in directories])
    groups, grouping, problems = _infer_groups(labels, directories)
    clips = [
        Clip(to_printable(name), root / name, label or None, group)
        for name, label, group in zip(names, labels, groups, strict=True)
    ]
    problems += _check_empty_directories(root, set(top_directories))
    folds = (fold,) if fold else ()
    return Listing(clips, LAYOUT, grouping, folds, "given by the directories", problems)


def find_class_listing(root: Path, names: list[str]) -> Listing | None:
    """Reads the class directories under the audio's common parent, if there are two or more."""
    names = list(filter(has_audio_suffix, names))
    parent = posixpath.commonpath(map(posixpath.dirname, names)) if names else ""
    names = [name.removeprefix(f"{parent}/") for name in names]
    if not names or all(_FOLD_NAME.fullmatch(name.partition("/")[0].casefold()) for name in names):
        return None
    listing = read_class_directories(root / parent, names)
    return listing if len({clip.label for clip in listing.clips} - {None}) > 1 else None


def replace_with_regions(listing: Listing, regions: Sequence[Clip]) -> Listing:
    """Replaces each recording that has `regions` by them. They inherit its group and fold."""
    regions_by_path = group_by_key(regions, lambda region: region.file_path)
    pairs = [
        (index, clip._replace(name=recording.name, group=recording.group))
        for index, recording in enumerate(listing.clips)
        for clip in regions_by_path.get(recording.file_path, [recording])
    ]
    indices, clips = [index for index, _ in pairs], [clip for _, clip in pairs]
    return select_clips(listing, indices)._replace(clips=clips)


def _infer_groups(
    labels: list[str], directories: list[list[str]]
) -> tuple[list[str], str, list[Problem]]:
    """Uses the subdirectories of the class directories as groups, if there are enough."""
    names = canonicalise_groups([parts[1] if len(parts) > 1 else "" for parts in directories])
    groups = [name and f"{name}/" for name in names]
    if not any(groups):
        return groups, GROUPING_BY_FILE, []
    if has_min_group_counts(labels, groups):
        return groups, "the subdirectories of the class directories", []
    message = (
        "The class directories have too few subdirectories to use as groups (a class needs "
        f"{MIN_SITES_PER_CLASS}), so each file is its own group. If they are sites or recordings, "
        "the test accuracy is inflated: list the clips in a table with a group column."
    )
    return [""] * len(groups), GROUPING_BY_FILE, [Problem("ungrouped", message)]


def _check_empty_directories(root: Path, audio_directories: set[str]) -> list[Problem]:
    names = [to_printable(entry.name) for entry in list_visible_entries(root) if entry.is_dir()]
    empty_names = [name for name in names if name.casefold() not in audio_directories]
    message = f"Directories with no audio, which are not classes: {format_names(empty_names)}."
    return [Problem("empty_folder", message)] if empty_names else []
