"""Lists the TUT and TAU development and evaluation sets in their published layouts."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from asc_jax.data.corpus import Clip, DataOptions, Fold, Listing, Problem
from asc_jax.data.sources import normalisation, tables
from asc_jax.data.sources.file_lookup import PathResolver, has_audio_suffix
from asc_jax.data.sources.normalisation import get_label_key, normalise_text
from asc_jax.data.sources.table_files import read_rows
from asc_jax.errors import UserError

SETUP_DIRECTORY = "evaluation_setup"


def is_meta_file(path: Path) -> bool:
    """Returns whether `path` is a data set's `meta` file, not a user's table of that name."""
    if path.name in ("meta.txt", "meta.csv") and (path.parent / SETUP_DIRECTORY).is_dir():
        return True
    rows = read_rows(path, "\t")[:1] if path.name == "meta.txt" else []
    return any(has_audio_suffix(cells[0]) for _, cells in rows)


def read_dcase(root: Path, options: DataOptions) -> Listing:
    """Lists the clips of all list files in the order of `meta`, with the predefined folds."""
    is_tau = (root / "meta.csv").is_file() or any((root / SETUP_DIRECTORY).glob("*.csv"))
    suffix = "csv" if is_tau else "txt"
    names = [f"meta.{suffix}"] if (root / f"meta.{suffix}").is_file() else []
    # Labelled lists are read first, so that a clip's first entry is the most complete.
    for role in ("train", "evaluate", "test"):
        for pattern in (f"fold[0-9]*_{role}.{suffix}", f"{role}.{suffix}"):
            paths = (root / SETUP_DIRECTORY).glob(pattern)
            names += sorted(f"{SETUP_DIRECTORY}/{path.name}" for path in paths)
    if not names:
        raise UserError(f"'{root}' has no meta.txt, meta.csv or clip lists in {SETUP_DIRECTORY}.")
    listings = {
        name: _read_tau(root, name, options) if is_tau else _read_tut(root, name) for name in names
    }
    problems = [problem for listing in listings.values() for problem in listing.problems]
    problems = [problem for problem in problems if problem.kind != "no_labels"]
    clips = _merge_clip_lists([listing.clips for listing in listings.values()], problems)
    folds = _build_folds(listings, suffix, {clip.name: index for index, clip in enumerate(clips)})
    layout = _get_tau_layout(clips) if is_tau else _get_tut_layout(clips, root / names[0])
    grouping = listings[names[0]].grouping
    if not is_tau and any(clip.group for clip in clips):
        grouping = "recording"
    path_hint = f"Paths are relative to {root.absolute()}. Extract all the audio archives there."
    is_unlabelled = all(clip.label is None for clip in clips)
    return Listing(
        clips, layout, grouping, folds, "given", problems, path_hint, is_unlabelled, is_tau=is_tau
    )


def _read_tau(root: Path, name: str, options: DataOptions) -> Listing:
    if name == "meta.csv":
        return tables.read_clips(root / name, options)
    listing = tables.read_clips(root / name, DataOptions(), root=root)
    if options.label_column:  # the configured label column exists only in meta.csv
        return listing._replace(clips=[clip._replace(label=None) for clip in listing.clips])
    return listing


def _read_tut(root: Path, name: str) -> Listing:
    clips, resolver = [], PathResolver()
    for line_number, cells in read_rows(root / name, "\t"):
        filename, label, recording = [*cells, "", ""][:3]
        origin = f"{PurePosixPath(name).name}, line {line_number}"
        if not has_audio_suffix(filename):
            raise UserError(f"{origin} should be an audio path, a tab and a label: '{filename}'.")
        # The third column is the recording in 2017, and the original path in 2016's evaluation.
        stem = PurePosixPath(recording or filename).stem
        group = stem.partition("_")[0] if recording or "_" in stem else ""
        path = resolver.resolve_name(root, filename)
        clips.append(Clip(filename, path, normalise_text(label) or None, group, origin=origin))
    if not clips:
        raise UserError(f"{name} lists no clips.")
    return Listing(clips, "TUT")


def _merge_clip_lists(clip_lists: list[Sequence[Clip]], problems: list[Problem]) -> list[Clip]:
    clips: dict[str, Clip] = {}
    for clip in (clip for clip_list in clip_lists for clip in clip_list):
        entry = clips.setdefault(clip.name, clip)
        if entry.label and clip.label and not _is_same_label(entry.label, clip.label):
            message = f"{clip.location} is '{clip.label}', but '{entry.label}' in {entry.origin}."
            problems.append(Problem("conflicting_labels", message, is_fatal=True))
        elif (clip.label and not entry.label) or (clip.group and not entry.group):
            label, group = entry.label or clip.label, entry.group or clip.group
            clips[clip.name] = entry._replace(label=label, group=group)
    groups = normalisation.canonicalise_groups([clip.group for clip in clips.values()])
    labels = normalisation.canonicalise_labels([clip.label or "" for clip in clips.values()])
    for clip, label, group in zip(clips.values(), labels, groups, strict=True):
        if (clip.label or "", clip.group) != (label, group):
            clips[clip.name] = clip._replace(label=label or None, group=group)
    return list(clips.values())


def _is_same_label(label: str, other_label: str) -> bool:
    return label == other_label or get_label_key(label) == get_label_key(other_label)


def _build_folds(
    listings: dict[str, Listing], suffix: str, index_by_name: dict[str, int]
) -> tuple[Fold, ...]:
    def get_indices(fold_number: int, *roles: str) -> np.ndarray:
        names = [f"{SETUP_DIRECTORY}/fold{fold_number}_{role}.{suffix}" for role in roles]
        if not (existing_names := [name for name in names if name in listings]):
            raise UserError(f"{names[0]} is missing; extract the data set's meta archive again.")
        return np.unique([index_by_name[clip.name] for clip in listings[existing_names[0]].clips])

    if not any("_train." in name for name in listings):
        return ()
    fold_count = max(int(match[1]) for name in listings if (match := re.search(r"fold(\d+)", name)))
    return tuple(
        Fold(get_indices(fold_number, "train"), get_indices(fold_number, "evaluate", "test"))
        for fold_number in range(1, fold_count + 1)
    )


def _has_numeric_filenames(clips: list[Clip]) -> bool:
    """Evaluation sets use numeric file names, which do not reveal the labels."""
    return all(clip.file_path.stem.isdigit() for clip in clips)


def _get_tau_layout(clips: list[Clip]) -> str:
    if _has_numeric_filenames(clips):
        return "TAU evaluation set"
    if clips[0].file_path.stem.count("-") == 5:  # TAU 2022 adds the index of each 1 s segment
        return "TAU 2022"
    has_simulated_devices = any((clip.device or "").startswith("s") for clip in clips)
    return "TAU 2020" if has_simulated_devices else "TAU 2019"


def _get_tut_layout(clips: list[Clip], list_path: Path) -> str:
    if _has_numeric_filenames(clips):
        return "TUT evaluation set"
    has_recording_column = len(read_rows(list_path, "\t")[0][1]) > 2
    return "TUT 2017" if has_recording_column else "TUT 2016"
