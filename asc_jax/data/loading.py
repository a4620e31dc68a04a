"""Loads and inspects a data set: lists its clips, checks its files and assigns its folds."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asc_jax import schema
from asc_jax.data import checks, duplicates, grouping
from asc_jax.data.corpus import Corpus, DataOptions, Listing, Problem, group_by_key
from asc_jax.data.file_checks import check_files
from asc_jax.data.folds import make_folds, select_clips
from asc_jax.data.sources import class_directories, layouts, synthetic
from asc_jax.data.sources.merging import apply_label_map
from asc_jax.data.sources.split_columns import group_by_site_columns
from asc_jax.data.sources.tables import apply_train_list
from asc_jax.errors import UserError, require_choice
from asc_jax.progress import logger

_TRAINING_PROBLEM_KINDS = {
    *("bad_fold", "blank_group", "unused_group", "ungrouped", "unused_folds", "unused_label_map")
}
# An evaluation set is read with the training options, and may lack the configured columns.
_COLUMN_PROBLEM_KINDS = {"no_labels", "absent_column"}
_LABEL_PROBLEM_KINDS = {"no_labels", "empty_folder", "unused_predictions"}
_LEAKAGE_PROBLEM_KINDS = {"group_on_both_sides", "audio_on_both_sides", "file_on_both_sides"}
_MAX_LISTED_KIND_COUNT = 4
_NO_GROUPS_WARNING = Problem(
    "no_groups",
    "No groups are declared, so each file is its own group. If several files come from one site "
    "or recording, the test accuracy is inflated: list the files in a table with a group column.",
)
_NO_FOLDS_WARNING = Problem(
    "too_few_groups",
    "Too few groups (recordings or sites) for cross-validation. Training uses all clips, and does "
    "not measure accuracy.",
    remedy="To measure it, label each class in at least two groups.",
)

_MAX_LIST_LENGTH = 20
# Defective clips that are still used are listed more fully than other problems.
_MAX_MESSAGES_BY_KIND = {"truncated": sys.maxsize, "unheard": 100, "gap": 100}


class DatasetClip(NamedTuple):
    """A clip of a data set.

    Attributes:
      path: The audio file.
      label: Its class, or None in a data set that was published without labels.
      group: Its recording or recording site. Generated folds never divide a group.
      fold: The first fold whose test set contains it, numbered from 1. None if there is none.
      start_s: Its start within the file, or None for the file's start.
      end_s: Its end within the file, or None for the file's end.
      device: The recording device, if known.
      duration_s: Its length.
    """

    path: Path
    label: str | None
    group: str
    fold: int | None
    start_s: float | None
    end_s: float | None
    device: str | None
    duration_s: float


def load_dataset(source: str | Path, **options: Any) -> list[DatasetClip]:
    """Lists and validates a data set's clips, with the groups and folds that training uses.

    Args:
      source: As `config.data.source`: a directory, a table, or the name of a data set.
      **options: Other keys of `config.data`, such as `fold_count=4` or `group_column="site"`.

    Returns:
      The clips, without their audio, which `load_audio` reads. Warnings go to the "asc_jax" logger.

    Raises:
      UserError: If an option is invalid, or the data set has a problem that would stop training.
    """
    for name in options:
        require_choice("the option of load_dataset", name, DataOptions._fields)
    data_options = DataOptions(**options)
    schema.check_section(DataOptions, data_options._asdict(), "config.data")
    listing = layouts.read_source(str(source), data_options)
    corpus = _build_corpus(listing, data_options, listing.is_unlabelled)
    for message in (*corpus.warnings, *corpus.skipped_files):
        logger.warning("%s", message)
    fold_numbers: dict[int, int] = {}
    for fold_number, fold in enumerate(corpus.folds, 1):
        fold_numbers = dict.fromkeys(fold.test.tolist(), fold_number) | fold_numbers
    return [
        DatasetClip(
            path=clip.file_path,
            label=clip.label,
            group=clip.group,
            fold=fold_numbers.get(index),
            start_s=clip.start_s,
            end_s=clip.end_s,
            device=clip.device,
            duration_s=clip.duration_s,
        )
        for index, clip in enumerate(corpus.clips)
    ]


def load_corpus(source: str, options: DataOptions, *, scoring_only: bool = False) -> Corpus:
    """Loads a directory, a table, or a public or synthetic data set by name."""
    # With `scoring_only` there are no folds, and all labels may be None.
    schema.check_section(DataOptions, options._asdict(), "config.data")
    listing = layouts.read_source(source, options, allow_predictions=not scoring_only)
    return _build_corpus(listing, options, scoring_only)


def load_unlabelled(source: str, options: DataOptions) -> Corpus:
    """Loads `source` and discards its labels. A class directory may then name a site."""
    listing = layouts.read_source(source, options, allow_predictions=False)
    if listing.layout == class_directories.LAYOUT:
        clips = [clip._replace(group="") for clip in listing.clips]
        listing = listing._replace(clips=clips, grouping=grouping.GROUPING_BY_FILE)
    for problem in listing.problems:
        if problem.kind == "unused_table":
            raise UserError(f"{problem.message}\nPass the table's path, or move it elsewhere.")
    clips = [clip._replace(label=None) for clip in listing.clips]
    problems = [problem for problem in listing.problems if problem.kind not in _LABEL_PROBLEM_KINDS]
    listing = listing._replace(clips=clips, problems=problems)
    return _build_corpus(listing, options, scoring_only=True)


def _build_corpus(listing: Listing, options: DataOptions, scoring_only: bool) -> Corpus:
    corpus, problems, bad_file_count = _inspect_listing(listing, options, scoring_only)
    if not (errors := [problem for problem in problems if problem.is_fatal]):
        return corpus
    paragraphs = _format_problems(errors)
    if (omitted_count := len(paragraphs) - _MAX_LISTED_KIND_COUNT) > 0:
        paragraphs[_MAX_LISTED_KIND_COUNT:] = [f"(And {omitted_count} more kinds of problem.)"]
    paragraphs += [problem.message for problem in problems if problem.kind == "skipped_audio"]
    if 0 < bad_file_count < len(corpus.clips) and not options.skip_bad_files:
        paragraphs.append("To skip invalid files and rows, set --config.data.skip_bad_files=True.")
    if len(errors) > 3:
        paragraphs.append("The inspect command lists every problem.")
    raise UserError("\n".join(paragraphs))


def inspect_corpus(source: str, options: DataOptions) -> Inspection:
    """Collects every problem in one pass. Raises `UserError` only if no clips can be listed."""
    schema.check_section(DataOptions, options._asdict(), "config.data")
    listing = layouts.read_source(source, options)
    return _inspect_listing(listing, options, listing.is_unlabelled)


def _inspect_listing(listing: Listing, options: DataOptions, scoring_only: bool) -> Inspection:
    listing = apply_label_map(listing, options.label_map)
    listing = group_by_site_columns(listing, scoring_only=scoring_only)
    has_errors = any(problem.is_fatal for problem in listing.problems)
    if options.train_list and not scoring_only and not has_errors:
        listing = apply_train_list(listing, options)
        # The files of clips that are in no fold need not exist.
        fold_indices = np.concatenate([subset for fold in listing.folds for subset in fold])
        listing = select_clips(listing, np.unique(fold_indices).tolist())
    problems = list(listing.problems)
    if scoring_only:
        problems = [
            problem._replace(is_fatal=False) if problem.kind in _COLUMN_PROBLEM_KINDS else problem
            for problem in problems
            if problem.kind not in _TRAINING_PROBLEM_KINDS
        ]
    clips, file_problems = check_files(listing.clips, path_hint=listing.path_hint)
    listing = listing._replace(clips=clips)
    label_problems = checks.find_label_problems(clips)
    defects = {index: problem for index, problem in label_problems if problem.is_fatal}
    defects |= file_problems
    skipped_files: tuple[str, ...] = ()
    if options.skip_bad_files and len(defects) < len(clips):
        skipped_files = tuple(defects[index].message for index in sorted(defects))
        listing = select_clips(listing, [i for i in range(len(clips)) if i not in defects])
        problems += [problem for _, problem in checks.find_label_problems(listing.clips)]
    else:
        problems += [problem for index, problem in file_problems.items() if clips[index].name]
        problems += [problem for _, problem in label_problems]
    reported_kinds = {problem.kind for problem in problems}
    class_problems = checks.check_labels(listing.clips, scoring_only=scoring_only)
    problems += [problem for problem in class_problems if problem.kind not in reported_kinds]
    if scoring_only:
        listing = listing._replace(folds=(), fold_description="none")
    problems += checks.check_audio_warnings(listing.clips)
    listing = _mark_related_clips(listing, options, problems)
    if scoring_only:
        listing = grouping.merge_linked_groups(listing)
    else:
        listing = _assign_folds(listing, options, problems)
    leakage_problems = [problem for problem in problems if problem.kind in _LEAKAGE_PROBLEM_KINDS]
    corpus = Corpus(
        tuple(listing.clips),
        checks.get_classes(listing.clips),
        listing.folds,
        listing.layout,
        listing.grouping,
        listing.fold_description,
        is_synthetic=listing.layout == synthetic.LAYOUT,
        warnings=tuple(_format_problems(problem for problem in problems if not problem.is_fatal)),
        skipped_files=skipped_files,
        leakage_warnings=tuple(_format_problems(leakage_problems)),
        is_tau=listing.is_tau,
    )
    bad_file_count = sum(problem.is_fatal for problem in defects.values())
    return Inspection(corpus, tuple(problems), bad_file_count)


def _mark_related_clips(listing: Listing, options: DataOptions, problems: list[Problem]) -> Listing:
    """Marks duplicates and segments of one recording, and appends their `problems`."""
    clips = duplicates.mark_shared_audio(listing.clips, match_audio=options.find_copies)
    listing = listing._replace(clips=clips)
    problems += checks.check_duplicates(listing.clips)

    listing = grouping.assign_recordings(listing, infer_from_names=options.find_cuts)
    if listing.grouping == grouping.GROUPING_BY_NAME:
        if not grouping.lacks_groups(listing):
            problems[:] = [problem for problem in problems if problem.kind != "ungrouped"]
        problems.append(grouping.describe_inferred_recordings(listing.clips))
    problems += checks.check_overlaps(listing.clips)
    return listing


def _assign_folds(listing: Listing, options: DataOptions, problems: list[Problem]) -> Listing:
    """Merges groups, generates folds unless they are predefined, and appends their `problems`."""
    problems += checks.check_predefined_folds(listing.clips, listing.folds)
    if grouping.lacks_groups(listing):
        problems.append(_NO_GROUPS_WARNING)
    listing = grouping.merge_linked_groups(listing)
    if not 2 <= len(checks.get_classes(listing.clips)) <= checks.MAX_CLASS_COUNT:
        return listing if listing.folds else listing._replace(fold_description="none")
    if not listing.folds:
        folds = make_folds(listing.clips, fold_count=options.fold_count, seed=options.split_seed)
        if not checks.can_cross_validate(listing.clips, folds):
            problems[:] = [problem for problem in problems if problem != _NO_GROUPS_WARNING]
            problems.append(_NO_FOLDS_WARNING)
            return listing._replace(fold_description="none")
        fold_description = f"{len(folds)} folds made with split seed {options.split_seed}"
        listing = listing._replace(folds=folds, fold_description=fold_description)
    problems += checks.check_folds(listing.clips, listing.folds, options)
    problems += checks.check_confounds(listing.clips)
    return listing


class Inspection(NamedTuple):
    """The result of `inspect`. `corpus` includes unreadable clips, unless they were skipped."""

    corpus: Corpus
    problems: tuple[Problem, ...]
    bad_file_count: int = 0

    @property
    def is_fatal(self) -> bool:
        return any(problem.is_fatal for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        problems = [
            {"kind": problem.kind, "fatal": problem.is_fatal, "message": problem.message}
            for problem in self.problems
        ]
        return {**_summarise_corpus(self.corpus), "fatal": self.is_fatal, "problems": problems}

    def format_summary(self) -> str:
        summary = _summarise_corpus(self.corpus)
        lines = [
            f"Layout:   {summary['layout']}",
            f"Clips:    {summary['clips']:,} in {summary['groups']:,} groups",
            f"Grouping: {summary['grouping']}",
        ]
        if duration_s := summary["duration_s"]:
            lines += [
                f"Length:   {duration_s['shortest']:.4g} to {duration_s['longest']:.4g} s per "
                f"clip, {duration_s['total'] / 60:,.1f} min in total",
                f"Rates:    {_format_counts(summary['rates_hz'], ' Hz')}",
                f"Channels: {_format_counts(summary['channels'])}",
            ]
        if summary["devices"]:
            lines.append(f"Devices:  {_format_counts(summary['devices'])}")
        lines.append(f"Classes:  {len(summary['classes']):,}")
        class_counts = list(summary["class_counts"].items())[:100]
        lines += [f"  {count:7,}  {label}" for label, count in class_counts]
        lines.append(f"Folds:    {summary['folding']}")
        lines += [
            f"  {fold_number:7}  {fold['train']:,} training clips, {fold['test']:,} test clips"
            for fold_number, fold in enumerate(summary["folds"], 1)
        ]
        return "\n".join([*lines, *self._format_problem_lines()])

    def _format_problem_lines(self) -> list[str]:
        sections = {
            "Skipped": [Problem("left_out", message) for message in self.corpus.skipped_files],
            "Warnings": [problem for problem in self.problems if not problem.is_fatal],
            "Errors": [problem for problem in self.problems if problem.is_fatal],
        }
        lines = []
        for title, problems in sections.items():
            if problems:
                lines += ["", f"{title} ({len(problems):,}):"]
                paragraphs = _format_problems(problems, _MAX_LIST_LENGTH)
                lines += [textwrap.indent(paragraph, "  ") for paragraph in paragraphs]
        kind_counts = Counter(problem.kind for problem in self.problems)
        if max(kind_counts.values(), default=0) > _MAX_LIST_LENGTH:
            lines += ["", "--output=FILE.json lists every problem."]
        return lines or ["", "No problems found."]


def _format_problems(problems: Iterable[Problem], max_count_per_kind: int = 3) -> list[str]:
    """Returns one paragraph per kind of problem: its first messages and the remedy."""
    paragraphs = []
    for kind, kind_problems in group_by_key(problems, lambda problem: problem.kind).items():
        max_count = _MAX_MESSAGES_BY_KIND.get(kind, max_count_per_kind)
        lines = [problem.message for problem in kind_problems[:max_count]]
        if len(kind_problems) > max_count:
            lines.append(f"(And {len(kind_problems) - max_count:,} more of this kind.)")
        paragraphs.append("\n".join([*lines, kind_problems[0].remedy]).rstrip())
    return paragraphs


def _summarise_corpus(corpus: Corpus) -> dict[str, Any]:
    clips = corpus.clips
    readable_clips = [clip for clip in clips if clip.digest]
    durations_s = [clip.duration_s for clip in readable_clips]
    class_counts = Counter(clip.label for clip in clips)
    return {
        "layout": corpus.layout,
        "synthetic": corpus.is_synthetic,
        "clips": len(clips),
        "classes": list(corpus.classes),
        "class_counts": {label: class_counts[label] for label in corpus.classes},
        "grouping": corpus.grouping,
        "groups": len({clip.group for clip in clips}),
        "folding": corpus.fold_description,
        "folds": [{"train": len(fold.train), "test": len(fold.test)} for fold in corpus.folds],
        "devices": _count_values([clip.device for clip in clips if clip.device]),
        "rates_hz": _count_values([clip.rate_hz for clip in readable_clips]),
        "channels": _count_values([clip.channel_count for clip in readable_clips]),
        "duration_s": (
            {"shortest": min(durations_s), "longest": max(durations_s), "total": sum(durations_s)}
            if readable_clips
            else None
        ),
        "left_out": list(corpus.skipped_files),
    }


def _count_values(values: list[int] | list[str]) -> dict[str, int]:
    return {str(value): count for value, count in sorted(Counter(values).items())}


def _format_counts(counts: Mapping[str, int], unit: str = "") -> str:
    parts = [f"{name}{unit} ({count:,} clips)" for name, count in counts.items()]
    return ", ".join(parts[:_MAX_LIST_LENGTH]) + ", ..." * (len(parts) > _MAX_LIST_LENGTH)
