"""The records of a data set: clips, folds, options and validation problems."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from asc_jax.errors import Range, UserError
from asc_jax.schema import IfMissing

if TYPE_CHECKING:  # configs import this module, and need neither NumPy nor the audio libraries
    import numpy as np

    from asc_jax.data.audio.reading import AudioSource

MAX_FOLD_COUNT = 100
FILE_DIGEST_LENGTH = 32

GROUPING_BY_FILE = "each file alone"  # stored in results
SPLIT_PROBLEM_KINDS = {"bad_fold", "blank_group"}

_LabelSource = Literal["auto", "directories", "annotations"]


class Clip(NamedTuple):
    """An audio source, or a segment of one. Loading sets the fields from `digest` onward."""

    name: str  # the file name as listed in the data set
    path: AudioSource  # a `Path` for the clips of a data set
    label: str | None = None
    group: str = ""  # the recording or site; a split never divides a group
    device: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    origin: str = ""  # the listing's location, for messages: "clips.csv, line 41"
    columns: tuple[tuple[str, str], ...] = ()  # its row's other non-blank cells, by column name
    digest: str = ""  # of the file's bytes and the time range
    rate_hz: int = 0
    channel_count: int = 0
    duration_s: float = 0.0
    fingerprint: bytes = b""  # the acoustic fingerprint; empty for inaudible audio
    silence_warning: str = ""  # why the audio is inaudible; a predicate to follow `name`
    is_silent: bool = False  # no sample exceeds dither
    is_padded: bool = False  # it starts or ends with digital silence
    duplicate_id: str = ""  # the digest of the first clip with the same audio, if there are several
    recording: str = ""  # the declared or inferred group name, comparable between data sets
    has_seen_group: bool = False  # the evaluated model was trained on clips of its group
    gap_warning: str = ""  # describes gaps in the timestamps; a predicate to follow `name`
    landmarks: bytes = b""  # see `fingerprints.parse_landmarks`
    overlap_id: str = ""  # like `duplicate_id`, for clips that are connected by any shared audio
    listed_label: str = ""  # the label before any mapping or correction, which `name` may contain

    @property
    def location(self) -> str:
        """The subject of a message about the clip: `clips.csv, line 41: 'a.wav'`."""
        return f"{self.origin}: '{self.name}'" if self.origin else f"'{self.name}'"

    @property
    def file_digest(self) -> str:
        """The prefix of `digest` that identifies the file's bytes."""
        return self.digest[:FILE_DIGEST_LENGTH]

    @property
    def file_path(self) -> Path:
        """`path`, for a clip that is stored in a file."""
        if not isinstance(self.path, Path):
            raise TypeError(f"Clip '{self.name}' has a {type(self.path).__name__}, not a Path.")
        return self.path


class Fold(NamedTuple):
    """Indices into `Corpus.clips`. A clip may be in no fold, or in several test sets."""

    train: np.ndarray
    test: np.ndarray

    @classmethod
    def from_test_mask(cls, is_test: np.ndarray) -> Fold:
        return cls((~is_test).nonzero()[0], is_test.nonzero()[0])


class Corpus(NamedTuple):
    """A validated data set."""

    clips: tuple[Clip, ...]
    classes: tuple[str, ...]  # sorted
    folds: tuple[Fold, ...]  # empty if there are too few groups for cross-validation
    layout: str  # stored in results: "table of clips", "TUT 2017"
    grouping: str  # stored in results: "column 'site'", "each file alone"
    fold_description: str  # stored in results: "given", "none", "5 folds made with split seed 0"
    is_synthetic: bool = False
    warnings: tuple[str, ...] = ()
    skipped_files: tuple[str, ...] = ()  # one message per clip that `skip_bad_files` removed
    leakage_warnings: tuple[str, ...] = ()  # the `warnings` about training and test set overlap
    is_tau: bool = False  # a TAU data set, whose devices "s1", "s2", ... are simulated


class DataOptions(NamedTuple):
    """The keys of `config.data` that determine a corpus."""

    split_seed: Annotated[int, Range(0)] = 0
    fold_count: Annotated[int, Range(2, MAX_FOLD_COUNT)] = 5
    tuning_share: Annotated[float, Range(0.01, 0.9)] = 0.2
    file_column: str = ""  # empty selects the default column names
    label_column: str = ""
    group_column: str = ""
    fold_column: Annotated[str, IfMissing("")] = ""
    start_column: Annotated[str, IfMissing("")] = ""
    end_column: Annotated[str, IfMissing("")] = ""
    time_unit: Annotated[str, IfMissing("")] = ""  # empty selects the header's unit, or seconds
    whole_files: Annotated[bool, IfMissing(False)] = False
    sheet: Annotated[str, IfMissing("")] = ""
    label_map: Annotated[str, IfMissing("")] = ""  # "tram=vehicle,bus=vehicle"; "wind=" excludes
    train_list: Annotated[str, IfMissing("")] = ""  # a table that restricts the training files
    skip_bad_files: bool = False
    # Detects duplicates by audio content. Byte-identical files are always detected.
    find_copies: Annotated[bool, IfMissing(False)] = True
    # Groups the segments of one recording by file name, where no groups are declared.
    find_cuts: Annotated[bool, IfMissing(False)] = True
    label_source: Annotated[_LabelSource, IfMissing("auto")] = "auto"


class Problem(NamedTuple):
    kind: str  # a released code, which `inspect --output` writes: "missing", "unheard"
    message: str
    is_fatal: bool = False
    remedy: str = ""  # printed once per kind


class Listing(NamedTuple):
    """The clips of a source before any audio is read. Groups and `folds` may be empty."""

    clips: Sequence[Clip]
    layout: str
    grouping: str = GROUPING_BY_FILE
    folds: tuple[Fold, ...] = ()
    fold_description: str = "given"
    problems: Sequence[Problem] = ()
    path_hint: str = ""  # a sentence that names the base directory of the paths
    is_unlabelled: bool = False  # published without labels
    site_columns: Mapping[str, Sequence[str]] = {}  # candidate group columns, one cell per clip
    is_tau: bool = False
    fold_cells: Sequence[str] = ()  # a table's fold column, one cell per clip
    review_labels: frozenset[str] = frozenset()  # of review tables, so possibly already mapped

    def prepend_problems(self, problems: Iterable[Problem]) -> Listing:
        return self._replace(problems=[*problems, *self.problems])

    def get_valid_clips(self, *, require_label_column: bool) -> Sequence[Clip]:
        """Returns the clips, or raises the first error that does not concern splits."""
        ignored_kinds = SPLIT_PROBLEM_KINDS | (set() if require_label_column else {"no_labels"})
        for problem in self.problems:
            if problem.is_fatal and problem.kind not in ignored_kinds:
                raise UserError(f"{problem.message} {problem.remedy}".rstrip())
        return self.clips


def group_by_key[T, Key](items: Iterable[T], get_key: Callable[[T], Key]) -> dict[Key, list[T]]:
    """Returns the items of each key. Keys and items are in order of occurrence."""
    items_by_key: dict[Key, list[T]] = {}
    for item in items:
        items_by_key.setdefault(get_key(item), []).append(item)
    return items_by_key


def format_names(names: Iterable[str], max_count: int = 5) -> str:
    """Quotes the first `max_count` names, and appends the number of omitted ones."""
    names = list(names)
    text = ", ".join(f"'{name}'" for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"
