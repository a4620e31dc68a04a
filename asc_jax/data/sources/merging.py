"""Merges several data sources into one listing, and merges or renames classes."""

import csv
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from asc_jax.data import grouping
from asc_jax.data.corpus import SPLIT_PROBLEM_KINDS, Clip, Fold, Listing, Problem, format_names
from asc_jax.data.folds import label_components, select_clips
from asc_jax.data.sources import normalisation
from asc_jax.data.sources.normalisation import get_column_key, get_label_key, normalise_text
from asc_jax.data.sources.split_columns import group_by_site_columns, parse_fold_column
from asc_jax.errors import UserError

type LabelMap = Mapping[str, str]
"""Maps `get_label_key(old label)` to the new label, which is empty for an excluded class."""


def split_list(text: str) -> list[str]:
    """Splits at commas. As in CSV, double quotes enclose an entry that contains a comma."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [entry.strip() for row in rows for entry in row if entry.strip()]


def parse_label_map(text: str) -> LabelMap:
    """Parses the value of `config.data.label_map`."""
    label_map: dict[str, str] = {}
    for entry in split_list(text):
        old_label, new_label = _split_entry(entry)
        if not old_label:
            raise UserError(
                f"config.data.label_map has the entry {entry!r}, which is not OLD=NEW. Write "
                'tram=vehicle,bus=vehicle, and quote an entry with a comma: "Chirp, tweet=bird".'
            )
        if label_map.setdefault(get_label_key(old_label), new_label) != new_label:
            raise UserError(f"config.data.label_map maps '{old_label}' twice. Remove one entry.")
    return label_map


def _split_entry(entry: str) -> tuple[str, str]:
    old_label, _, new_label = entry.rpartition("=")
    return normalise_text(old_label), normalise_text(new_label)


def map_label(label: str, label_map: LabelMap) -> str:
    return label_map.get(get_label_key(label), label)


def apply_label_map(listing: Listing, text: str) -> Listing:
    """Relabels the clips as `config.data.label_map` specifies, and removes the excluded ones."""
    if not (label_map := parse_label_map(text)):
        return listing
    _require_unambiguous_labels(listing.review_labels, label_map)
    labels = {clip.label: map_label(clip.label, label_map) for clip in listing.clips if clip.label}
    label_keys, problems = set(map(get_label_key, labels)), list(listing.problems)
    for old_label, new_label in map(_split_entry, split_list(text)):
        if get_label_key(old_label) not in label_keys:
            # A run's review.tsv already has the new labels, and lacks the excluded classes.
            is_fatal = bool(new_label) and get_label_key(new_label) not in label_keys
            message = f"config.data.label_map maps '{old_label}', but no clip has that label."
            remedy = f"The labels are {format_names(sorted(labels), 20)}."
            problems.append(Problem("unused_label_map", message, is_fatal, remedy))
    clips = [
        clip._replace(label=labels[clip.label], listed_label=clip.listed_label or clip.label)
        if clip.label
        else clip
        for clip in listing.clips
    ]
    if all(clip.label == "" for clip in clips):
        raise UserError(f"config.data.label_map is {text!r}, which excludes every clip.")
    listing = listing._replace(clips=_canonicalise_labels(clips), problems=problems)
    return select_clips(listing, [index for index, clip in enumerate(clips) if clip.label != ""])


def _require_unambiguous_labels(review_labels: frozenset[str], label_map: LabelMap) -> None:
    """Rejects a label that changes if mapped twice, as a review table's labels may be."""
    new_keys = set(map(get_label_key, label_map.values()))
    for label in sorted(filter(None, review_labels)):
        key = get_label_key(label)
        if key in new_keys and get_label_key(map_label(label, label_map)) != key:
            raise UserError(
                f"'{label}' is both a target label and a source label in config.data.label_map, "
                "and a review table among the sources has that label, which its run may already "
                "have mapped. Use the review table alone with an empty label_map, or choose a "
                "target label that is not a source label."
            )


def merge_listings(raw_listings: Mapping[str, Listing], *, infer_from_names: bool) -> Listing:
    """Concatenates `raw_listings`, keyed by source. A duplicate clip has its last label."""
    listings_by_source = dict(zip(raw_listings, _apply_corrections(raw_listings), strict=True))
    has_joint_folds = _has_joint_fold_column(
        [listing for listing in listings_by_source.values() if listing.clips]
    )
    problems = [
        problem
        for listing in listings_by_source.values()
        for is_superseded in [has_joint_folds or len(set(listing.fold_cells)) == 1]
        for problem in listing.problems
        if not (is_superseded and problem.kind == "bad_fold")
    ]
    listings_by_source = {
        source: listing._replace(problems=())
        for source, listing in listings_by_source.items()
        if listing.clips
    }
    if any(
        listing.grouping != grouping.GROUPING_BY_FILE for listing in listings_by_source.values()
    ):
        # Loading infers groups only for a listing that declares none.
        listings_by_source = {
            source: _infer_groups(source, listing, infer_from_names)
            for source, listing in listings_by_source.items()
        }
        problems += [
            problem for listing in listings_by_source.values() for problem in listing.problems
        ]
    listings = list(listings_by_source.values())
    clips = _canonicalise_labels([clip for listing in listings for clip in listing.clips])
    if has_joint_folds:
        fold_cells = [cell for listing in listings for cell in listing.fold_cells]
        folds, fold_description = parse_fold_column(clips, fold_cells, problems)
    else:
        folds, fold_description = _merge_folds(listings)
    sources = [
        source
        for source, listing in listings_by_source.items()
        if listing.folds or any(listing.fold_cells)
    ]
    if sources and not (folds or has_joint_folds):
        message = (
            f"The predefined folds of {format_names(sources)} are replaced by generated folds, "
            "because the sources do not all have the same number of folds."
        )
        problems.append(Problem("unused_folds", message))
    return Listing(
        _disambiguate_names(_merge_groups(clips, listings)),
        " and ".join(dict.fromkeys(listing.layout for listing in listings)),
        " and ".join(dict.fromkeys(listing.grouping for listing in listings)),
        folds,
        fold_description,
        problems,
        " ".join(dict.fromkeys(listing.path_hint for listing in listings if listing.path_hint)),
        is_unlabelled=all(listing.is_unlabelled for listing in listings),
        site_columns=_merge_site_columns(listings),
        is_tau=all(listing.is_tau for listing in listings),
        review_labels=frozenset(
            label for listing in raw_listings.values() for label in listing.review_labels
        ),
    )


def _has_joint_fold_column(listings: Sequence[Listing]) -> bool:
    """Returns whether all `listings` have a fold column, and one defines no folds by itself."""
    has_columns = all(any(listing.fold_cells) for listing in listings)
    return has_columns and not all(listing.folds for listing in listings)


def _apply_corrections(listings: Mapping[str, Listing]) -> Iterator[Listing]:
    """Keeps each clip only in the first listing that has it, with the last listing's label."""
    resolve_path = functools.cache(Path.resolve)

    def get_clip_key(clip: Clip) -> tuple[Path, float, float]:
        # Output tables round times to microseconds.
        return resolve_path(clip.file_path), round(clip.start_s or 0, 6), round(clip.end_s or 0, 6)

    clip_lists = [list(listing.clips) for listing in listings.values()]
    locations_by_key: dict[tuple[Path, float, float], list[tuple[int, int]]] = defaultdict(list)
    repeated_indices: list[list[int]] = [[] for _ in listings]
    correction_counts = [0] * len(listings)
    for source_index, clips in enumerate(clip_lists):
        for index, clip in enumerate(clips):
            locations = locations_by_key[get_clip_key(clip)]
            if not locations or locations[0][0] == source_index:
                locations.append((source_index, index))
                continue
            repeated_indices[source_index].append(index)
            for earlier_source_index, earlier_index in locations:
                earlier_clips = clip_lists[earlier_source_index]
                earlier_clip = earlier_clips[earlier_index]
                if clip.label and clip.label != earlier_clip.label:
                    correction_counts[source_index] += 1
                    earlier_clips[earlier_index] = earlier_clip._replace(
                        label=clip.label,
                        listed_label=earlier_clip.listed_label or earlier_clip.label or "",
                        origin=clip.origin,
                    )
    for (source, listing), clips, indices, correction_count in zip(
        listings.items(), clip_lists, repeated_indices, correction_counts, strict=True
    ):
        problems = list(listing.problems)
        if len(indices) == len(clips):  # Its folds and groups are unused.
            problems = [problem for problem in problems if problem.kind not in SPLIT_PROBLEM_KINDS]
        if indices:
            message = (
                f"'{source}' repeats {len(indices):,} clips of earlier sources, and changes the "
                f"labels of {correction_count:,}."
            )
            problems.append(Problem("repeated_clips", message))
        new_indices = sorted(set(range(len(clips))).difference(indices))
        yield select_clips(listing._replace(clips=clips, problems=problems), new_indices)


def _infer_groups(source: str, listing: Listing, infer_from_names: bool) -> Listing:
    """Groups one source by its site columns or its file names, unless it declares groups."""
    listing = group_by_site_columns(listing, scoring_only=True)._replace(site_columns={})
    listing = grouping.assign_recordings(listing, infer_from_names=infer_from_names)
    if not grouping.lacks_groups(listing):
        return listing
    message = (
        f"'{source}' declares no groups, so each of its files is a group. If several files come "
        "from one site or recording, the test accuracy is inflated: add a group column."
    )
    return listing.prepend_problems([Problem("ungrouped", message)])


def _canonicalise_labels(clips: Sequence[Clip]) -> list[Clip]:
    labels = normalisation.canonicalise_labels([clip.label or "" for clip in clips])
    return [
        clip._replace(label=label) if label else clip
        for clip, label in zip(clips, labels, strict=True)
    ]


def _merge_folds(listings: Sequence[Listing]) -> tuple[tuple[Fold, ...], str]:
    """Merges the folds with equal numbers, if all `listings` have the same number of folds."""
    if len({len(listing.folds) for listing in listings}) > 1:
        return (), ""
    offsets = np.cumsum([0, *(len(listing.clips) for listing in listings[:-1])])
    folds = tuple(
        Fold(
            np.concatenate([fold.train + offset for fold, offset in pairs]),
            np.concatenate([fold.test + offset for fold, offset in pairs]),
        )
        for source_folds in zip(*(listing.folds for listing in listings), strict=True)
        for pairs in [list(zip(source_folds, offsets, strict=True))]
    )
    return folds, " and ".join(dict.fromkeys(listing.fold_description for listing in listings))


def _merge_groups(clips: Sequence[Clip], listings: Sequence[Listing]) -> list[Clip]:
    """Merges the groups that have the same name, or a file that is in several sources."""
    resolve_path = functools.cache(Path.resolve)
    source_counts = Counter(
        path
        for listing in listings
        for path in {resolve_path(clip.file_path) for clip in listing.clips}
    )
    paths = [resolve_path(clip.file_path) for clip in clips]
    groups = normalisation.canonicalise_groups([clip.group for clip in clips])
    shared_paths = [path if source_counts[path] > 1 else None for path in paths]
    components = label_components(groups, shared_paths).tolist()
    pairs = reversed(list(zip(components, groups, strict=True)))
    group_names = {component: group for component, group in pairs if group}
    return [
        clip._replace(group=group_names.get(component, ""))
        for clip, component in zip(clips, components, strict=True)
    ]


def _disambiguate_names(clips: Sequence[Clip]) -> list[Clip]:
    """Names a clip by its path if another source uses its name for a different file."""
    path_counts = Counter(name for name, _ in {(clip.name, clip.path) for clip in clips})
    return [
        clip._replace(name=clip.file_path.as_posix()) if path_counts[clip.name] > 1 else clip
        for clip in clips
    ]


def _merge_site_columns(listings: Sequence[Listing]) -> dict[str, list[str]]:
    names = {get_column_key(name): name for listing in listings for name in listing.site_columns}
    columns: dict[str, list[str]] = {name: [] for name in names.values()}
    for listing in listings:
        cells = {get_column_key(name): column for name, column in listing.site_columns.items()}
        for key, name in names.items():
            columns[name] += cells.get(key, [""] * len(listing.clips))
    return {name: normalisation.canonicalise_groups(column) for name, column in columns.items()}
