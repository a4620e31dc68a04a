"""Finds audio files by suffix, or by content if that is unknown, and resolves listed paths."""

import collections
import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from asc_jax.data.corpus import Clip, Listing, Problem, format_names
from asc_jax.data.sources.table_files import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from asc_jax.errors import UserError
from asc_jax.progress import logger

_MAX_SKIPPED_NAME_COUNT = 100
_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}

_AUDIO_EXTENSIONS = (
    "wav wave bwf w64 rf64 aif aiff aifc au caf sph flac ogg oga opus spx mp3 mp2 aac m4a m4b m4r "
    "qta wma amr awb 3ga weba mka ac3 eac3 ape wv tta"
)
_VIDEO_EXTENSIONS = "mp4 m4v mov 3gp 3gpp 3g2 webm mkv ogv avi wmv asf flv mpg mpeg mts m2ts ts mxf"

AUDIO_SUFFIXES = tuple(f".{name}" for name in f"{_AUDIO_EXTENSIONS} {_VIDEO_EXTENSIONS}".split())

# Files with these suffixes are never opened.
_NON_AUDIO_EXTENSIONS = (
    "txt csv tsv json jsonl xml yaml yml md html log py svg jams eaf textgrid lab srt "
    "png jpg jpeg gif bmp tif tiff webp heic pdf xls xlsx ods docx "
    "npy npz pkl pt pth h5 mat parquet onnx zip gz tgz 7z"
)
_EXCLUDED_SUFFIXES = {*AUDIO_SUFFIXES, *(f".{suffix}" for suffix in _NON_AUDIO_EXTENSIONS.split())}
_HEAD_BYTES = 4096
_BINARY_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")
_COMMON_SIGNATURES = re.compile(
    rb"(?s)RIFF|RF64|FORM|OggS|fLaC|caff|ID3|#!AMR|\.snd|\x1aE\xdf\xa3|\x30\x26\xb2\x75|....ftyp"
    rb"|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|(G.{187}){3}"
)
# A probe takes milliseconds. After this many failures for one suffix, only files that start with
# a common signature are probed, so thousands of binary sidecar files do not slow a scan.
_MAX_FAILED_PROBE_COUNT = 32
_PROBED_FRAME_COUNT = 8
# With no protocol enabled, a playlist cannot open the files or URLs that it lists.
_PROBE_OPTIONS = {"protocol_whitelist": "none", "formatprobesize": "32768", "probesize": "262144"}

_DATA_SUFFIXES = (*AUDIO_SUFFIXES, *TABLE_SUFFIXES, *WORKBOOK_SUFFIXES, "meta.txt")


class PathResolver:
    """Resolves paths in either Unicode form: composed, or decomposed as macOS writes them."""

    def __init__(self) -> None:
        self._names_by_directory: dict[Path, dict[str, str]] = {}
        self._last_lookup = Path(), "", Path()

    def resolve_name(self, directory: Path, name: str) -> Path:
        """Returns the path of the file that a table in `directory` lists as `name`."""
        # Consecutive rows are often segments of one file.
        if self._last_lookup[:2] != (directory, name):
            path = directory / name.replace("\\", "/")
            self._last_lookup = directory, name, path if name.isascii() else self.resolve_path(path)
        return self._last_lookup[2]

    def resolve_path(self, path: Path) -> Path:
        """Returns `path` in its Unicode form on disk, or unchanged if it does not exist."""
        if str(path).isascii() or os.path.lexists(path):
            return path
        resolved_path = Path()
        for part in path.parts:
            if not os.path.lexists(resolved_path / part):
                part = self._list_entries(resolved_path).get(unicodedata.normalize("NFC", part), "")
            if not part:
                return path
            resolved_path /= part
        return resolved_path

    def _list_entries(self, directory: Path) -> dict[str, str]:
        """Returns the names in `directory`, keyed by their composed form."""
        if directory not in self._names_by_directory:
            entries = self._names_by_directory[directory] = {}
            with contextlib.suppress(OSError):
                names = sorted(entry.name for entry in directory.iterdir())
                entries |= {unicodedata.normalize("NFC", name): name for name in names}
        return self._names_by_directory[directory]


def find_audio(paths: Iterable[str | os.PathLike[str]]) -> list[Clip]:
    """Lists the files in `paths` and the audio under its directories, named by their paths."""
    # Missing paths and undecodable files are included, so that reading reports them by name.
    clips: list[Clip] = []
    resolver = PathResolver()
    for input_path in (resolver.resolve_path(Path(path)) for path in paths):
        audio_paths = _scan_directory(input_path) if input_path.is_dir() else [input_path]
        clips += [Clip(to_printable(path.as_posix()), path) for path in audio_paths]
    return clips


def report_skipped_audio(directory: Path, read_listing: Callable[[], Listing]) -> Listing:
    """Returns `read_listing()`, adding a warning for unlisted audio with an unknown suffix."""
    skipped_names: list[str] = []
    with contextlib.suppress(UserError):  # an unreadable subdirectory, which a table may not need
        skipped_names += detect_audio(directory, list_files(directory))
    if not skipped_names:
        return read_listing()
    try:
        listing = read_listing()
    except UserError as error:
        raise UserError(f"{error}\n{_describe_skipped_audio(directory, skipped_names)}") from error
    listed_paths = {clip.file_path.absolute() for clip in listing.clips}
    names = [name for name in skipped_names if (directory / name).absolute() not in listed_paths]
    problem = Problem("skipped_audio", _describe_skipped_audio(directory, names))
    return listing._replace(problems=[*listing.problems, problem]) if names else listing


def _scan_directory(directory: Path) -> list[Path]:
    names = list_files(directory)
    if skipped_names := list(detect_audio(directory, names)):
        logger.warning("%s", _describe_skipped_audio(directory, skipped_names))
    if not (audio_names := list(filter(has_audio_suffix, names))):
        raise UserError(f"There are no audio files under '{directory}'.")
    return [directory / name for name in audio_names]


def _describe_skipped_audio(directory: Path, names: list[str]) -> str:
    return (
        f"Audio under '{to_printable(str(directory))}' is skipped for an unsupported suffix: "
        f"{format_paths(names, _MAX_SKIPPED_NAME_COUNT)}. To use a file, rename it "
        "with its format's standard suffix, or convert it to WAV or FLAC."
    )


def list_files(directory: Path) -> list[str]:
    return sorted(_walk_directory(directory, "", frozenset()))


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Returns the entries of `directory` sorted by name, without hidden and system entries."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [entry for entry in entries if not _is_hidden(entry.name)]
    except OSError as error:
        raise UserError(f"The directory '{directory}' cannot be read: {error.strerror}.") from error
    return sorted(visible_entries, key=lambda entry: entry.name)


def find_dataset_root(
    directory: Path, is_data: Callable[[Path], object] = lambda path: False
) -> Path:
    """Descends through the wrapper directories that extracting an archive creates."""
    for _ in range(3):
        entries = [
            entry
            for entry in list_visible_entries(directory)
            if entry.is_dir() or entry.name.lower().endswith(_DATA_SUFFIXES) or is_data(Path(entry))
        ]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        if not any(entry.is_dir() for entry in list_visible_entries(directory / entries[0].name)):
            break  # a class directory, or a data set's list files
        directory /= entries[0].name
    return directory


def has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def to_printable(name: str) -> str:
    """Escapes the bytes of a file name that are not valid UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def format_paths(names: Iterable[str], max_count: int = 5) -> str:
    return format_names(map(to_printable, names), max_count)


def _is_hidden(name: str) -> bool:
    """`~$` is the prefix of an open workbook's lock file."""
    return name.startswith((".", "~$")) or name in _SYSTEM_DIRECTORIES


def _walk_directory(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    target = directory.resolve()
    if target in ancestors:  # a symbolic link cycle
        return
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            child_prefix = f"{prefix}{entry.name}/"
            yield from _walk_directory(directory / entry.name, child_prefix, ancestors | {target})
        else:
            yield prefix + entry.name


def detect_audio(directory: Path, names: Iterable[str]) -> Iterator[str]:
    """Yields the `names`, relative to `directory`, that have an unknown suffix and hold audio."""
    failure_counts: collections.Counter[str] = collections.Counter()
    for name in names:
        suffix = name[name.rfind(".") :].lower() if "." in name.rpartition("/")[2] else ""
        if suffix in _EXCLUDED_SUFFIXES:
            continue
        head = read_head(directory / name, _HEAD_BYTES)
        may_probe = failure_counts[suffix] < _MAX_FAILED_PROBE_COUNT and _BINARY_BYTE.search(head)
        if may_probe or _COMMON_SIGNATURES.match(head):
            if _can_decode(directory / name):
                yield name
            else:
                failure_counts[suffix] += 1


def read_head(path: Path, byte_count: int) -> bytes:
    """Returns no bytes for an unreadable file, or for a named pipe, which would block."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return file.read(byte_count)
    return b""


def _can_decode(path: Path) -> bool:
    """Decodes several frames, because arbitrary bytes can pass FFmpeg's format probe as MP3."""
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_PROBE_OPTIONS) as media:
            streams = [stream for stream in media.streams.audio if stream.cctx]
            frames = media.decode(streams[0]) if streams else ()
            return bool(list(itertools.islice(frames, _PROBED_FRAME_COUNT)))
    except av.FFmpegError, OSError:
        return False
