"""The catalogue of public data sets, and their download into the cache directory."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from asc_jax.data.sources.file_lookup import find_dataset_root
from asc_jax.errors import UserError, require_choice
from asc_jax.progress import logger
from asc_jax.storage import downloads, files


class Archive(NamedTuple):
    url: str
    size_bytes: int  # for progress messages and the disk space check; `md5` is what is verified
    md5: str


class PublicDataset(NamedTuple):
    title: str
    licence: str
    archives: tuple[Archive, ...]
    parent_dataset: str = ""  # the data set whose archives contain this one


def _make_tampere_dataset(
    title: str, record_id: int, stem: str, parts: dict[str, tuple[int, str]]
) -> PublicDataset:
    base_url = f"https://zenodo.org/record/{record_id}/files/{stem}"
    archives = tuple(Archive(f"{base_url}.{part}.zip", *parts[part]) for part in parts)
    return PublicDataset(title, "Tampere University, for non-commercial use only", archives)


# A branch's archive changes with each commit, so this names one commit.
_ESC50 = Archive(
    "https://github.com/karolpiczak/ESC-50/archive/33c8ce9eb2cf0b1c2f8bcf322eb349b6be34dbb6.zip",
    600_000_000,
    "071b44018315e034b2c6e8064543d19c",
)
_URBANSOUND8K = Archive(
    "https://zenodo.org/record/1203745/files/UrbanSound8K.tar.gz",
    6_000_000_000,
    "9aa69802bbf37fb986f71ec1483a196e",
)

CATALOGUE = {
    "esc10": PublicDataset(
        "ESC-10, within ESC-50", "CC BY; the rest of ESC-50 is CC BY-NC", (_ESC50,), "esc50"
    ),
    "esc50": PublicDataset("ESC-50", "CC BY-NC", (_ESC50,)),
    "urbansound8k": PublicDataset("UrbanSound8K", "CC BY-NC", (_URBANSOUND8K,)),
    "tut2016": _make_tampere_dataset(
        "TUT Acoustic Scenes 2016, development",
        45739,
        "TUT-acoustic-scenes-2016-development",
        {
            "doc": (69_671, "f94ad46eb36325d9fbce5d60f7fc9926"),
            "meta": (28_815, "779b33da2ebbf8bde494b3c981827251"),
            "error": (1_283, "a0d3e0d81b0a36ece87d0f3a9124a386"),
            "audio.1": (1_070_981_236, "e39546e65f2e72517b6335aaf0c8323d"),
            "audio.2": (1_067_186_166, "d36cf3253e2c041f68e937a3fe804807"),
            "audio.3": (1_073_644_405, "0393a9620ab882b1c26d884eccdcffdd"),
            "audio.4": (1_072_111_347, "fb3e4e0cd7ea82120ec07031dee558ce"),
            "audio.5": (1_069_681_513, "a19cf600b33c8f88f6ad607bafd74057"),
            "audio.6": (1_072_890_150, "591aad3219d1155342572cc1f6af5680"),
            "audio.7": (1_069_265_197, "9e6c1897789e6bce13ac69c6caedb7ab"),
            "audio.8": (528_461_098, "c4718354f48fcc9dfc7305f6cd8325c8"),
        },
    ),
    "tut2016-eval": _make_tampere_dataset(
        "TUT Acoustic Scenes 2016, evaluation",
        165995,
        "TUT-acoustic-scenes-2016-evaluation",
        {
            "doc": (69_217, "ef315bf912d1124050646888cc3ceba2"),
            "meta": (5_962, "0d5c131fc3f50c682de62e0e648aceba"),
            "audio.1": (1_067_685_684, "7c6c2e54b8a9c4c37a803b81446d16fe"),
            "audio.2": (1_068_308_900, "7930f1dc26707ab3ba9526073af87333"),
            "audio.3": (538_894_804, "17187d633d6402aee4b481122a1b28f0"),
        },
    ),
    "tut2017": _make_tampere_dataset(
        "TUT Acoustic Scenes 2017, development",
        400515,
        "TUT-acoustic-scenes-2017-development",
        {
            "doc": (54_796, "2065495aaf3f1103e795c9899e2af1df"),
            "meta": (104_321, "9007fd4772d816590c5db5f5e9568f5d"),
            "error": (1_432, "802c700b021769e52a2c1e3b9c117a1b"),
            "audio.1": (1_071_445_248, "251325a9afaaad0326ad1c57f57d514a"),
            "audio.2": (1_073_453_613, "c26861e05147dc319b4250eb103d9d99"),
            "audio.3": (1_073_077_819, "a4815775f8a5e629179726ee4cd4f55a"),
            "audio.4": (1_072_822_038, "1732b03afe8c53ef8bba80ba14766e57"),
            "audio.5": (1_072_644_652, "611be754a0c951185c6ae4b7643c19a0"),
            "audio.6": (1_072_667_888, "165a201db800d3ea76fce5a9c2bd97d7"),
            "audio.7": (1_073_417_661, "c7d79db84264401c0f8680dcc36013ad"),
            "audio.8": (1_072_381_222, "35043f25123439392338c790494c7a19"),
            "audio.9": (1_072_087_738, "0805dcf5d8e6871dc9610182b2efb93a"),
            "audio.10": (1_046_262_120, "5df83a191295a04e290b125c634e13e7"),
        },
    ),
    "tut2017-eval": _make_tampere_dataset(
        "TUT Acoustic Scenes 2017, evaluation",
        1040168,
        "TUT-acoustic-scenes-2017-evaluation",
        {
            "doc": (53_687, "53709a07416ea3b617c02fcf67dbeb9c"),
            "meta": (4_473, "200eee9493e8044403e1326e3d05cfde"),
            "audio.1": (1_071_856_687, "3d6dda4445871e9544e0fefe7d14c7d9"),
            "audio.2": (1_073_362_972, "4085ef5fa286f2169074993a4e405953"),
            "audio.3": (1_071_521_152, "cac432579e7cf2dff0aec7aaed248956"),
            "audio.4": (382_756_463, "664bf09c3d24bd26c6b587f1d709de36"),
        },
    ),
    "tau2019": _make_tampere_dataset(
        "TAU Urban Acoustic Scenes 2019, development",
        2589280,
        "TAU-urban-acoustic-scenes-2019-development",
        {
            "doc": (11_299, "1f6879544e80da70099a191613e7e51f"),
            "meta": (156_863, "09782f2097e4735687af73c44919329c"),
            "audio.1": (1_657_550_587, "aca4ebfd9ed03d5f747d6ba8c24bc728"),
            "audio.2": (1_666_219_450, "c4f170408ce77c8c70c532bf268d7be0"),
            "audio.3": (1_817_901_591, "c7214a07211f10f3250290d05e72c37e"),
            "audio.4": (1_821_710_642, "a6a62110f6699cf4432072acb1dffda6"),
            "audio.5": (1_803_118_466, "091a0b6d3c84b8e60e46940aa7d4a8a0"),
            "audio.6": (1_789_566_029, "114f4ca13e074391b98a1cfd8140de65"),
            "audio.7": (1_747_953_866, "5951dd2968f7a514e2afbe279c4f060d"),
            "audio.8": (1_728_724_513, "b0b63dc95b327e1509857c8d8a663cc3"),
            "audio.9": (1_667_106_209, "3c32a693a6b111ffb957be3c1dd22e9b"),
            "audio.10": (1_632_636_175, "0ffbf60006da520cc761fb74c878b98b"),
            "audio.11": (1_671_793_546, "599055d93b4c11057c29be2df54538d4"),
            "audio.12": (1_672_592_150, "98b8d162ff3665695c4c910e6c372cc8"),
            "audio.13": (1_673_481_614, "a356c08b1a5a21d433eba37ef87587f4"),
            "audio.14": (1_666_137_450, "f8969771e7faf7dd471d1cf78b0cf011"),
            "audio.15": (1_675_127_004, "4758c4b0fb7484faa632266e78850820"),
            "audio.16": (1_648_240_966, "a18acad9ede8ea76574216feb887f0bc"),
            "audio.17": (1_698_414_214, "1af7703484632f340da5c33662dc9632"),
            "audio.18": (1_731_093_704, "b67402bf3e08f4da394a7c18756c0fd2"),
            "audio.19": (1_745_153_640, "035db315f19106eb848b6f9b32bcc47c"),
            "audio.20": (1_774_038_704, "9cb28c74911bf8a3eadcf53f50a5b5d6"),
            "audio.21": (1_333_808_800, "0e44ed85c88ec036a9725b4dd1dfaea0"),
        },
    ),
    "tau2020": _make_tampere_dataset(
        "TAU Urban Acoustic Scenes 2020 Mobile, development",
        3819968,
        "TAU-urban-acoustic-scenes-2020-mobile-development",
        {
            "doc": (18_066, "175f40dc3fec144347abad4d2962b7ae"),
            "meta": (214_159, "6eae9db553ce48e4ea246e34e50a3cf5"),
            "audio.1": (1_726_039_031, "b1e85b8a908d3d6a6ab73268f385d5c8"),
            "audio.2": (1_782_268_370, "4310a13cc2943d6ce3f70eba7ba4c784"),
            "audio.3": (1_870_468_865, "ed38956c4246abb56190c1e9b602b7b8"),
            "audio.4": (1_879_413_176, "97ab8560056b6816808dedc044dcc023"),
            "audio.5": (1_823_936_584, "b50f5e0bfed33cd8e52cb3e7f815c6cb"),
            "audio.6": (1_827_246_144, "fbf856a3a86fff7520549c899dc94372"),
            "audio.7": (1_728_630_243, "0dbffe7b6e45564da649378723284062"),
            "audio.8": (1_748_646_043, "bb6f77832bf0bd9f786f965beb251b2e"),
            "audio.9": (1_780_487_215, "a65596a5372eab10c78e08a0de797c9e"),
            "audio.10": (1_726_068_853, "2ad595819ffa1d56d2de4c7ed43205a6"),
            "audio.11": (1_744_480_272, "0ad29f7040a4e6a22cfd639b3a6738e5"),
            "audio.12": (1_738_707_195, "e5f4400c6b9697295fab4cf507155a2f"),
            "audio.13": (1_835_797_785, "8855ab9f9896422746ab4c5d89d8da2f"),
            "audio.14": (1_846_390_881, "092ad744452cd3e7de78f988a3d13020"),
            "audio.15": (1_869_032_508, "4b5eb85f6592aebf846088d9df76b420"),
            "audio.16": (436_971_777, "2e0a89723e58a3836be019e6996ae460"),
        },
    ),
    "tau2022": _make_tampere_dataset(
        "TAU Urban Acoustic Scenes 2022 Mobile, development",
        6337421,
        "TAU-urban-acoustic-scenes-2022-mobile-development",
        {
            "doc": (16_819, "9c4f610bdb5d3e3e72a17d393a26452a"),
            "meta": (1_538_781, "419b6ff6570f1030730352dc80cd8d15"),
            "audio.1": (1_736_050_960, "8be14bdbd844481dce059ab31fbd2239"),
            "audio.2": (1_791_821_989, "e821abda49b069248bb75eab39df7575"),
            "audio.3": (1_878_561_499, "9c7897f78bb42ca0008936daddf3f8f3"),
            "audio.4": (1_887_825_128, "53ec3e37c0fc0be75f53c5abbc5300b8"),
            "audio.5": (1_832_871_840, "528422c33c5d10263203d2c61cb1f3be"),
            "audio.6": (1_836_165_296, "4759a9465c903e13e57d5e82e791fc28"),
            "audio.7": (1_737_838_582, "6d545fc83a55a17856a9ccc1ac9aff6b"),
            "audio.8": (1_758_317_867, "3a2916a9b5d3f43cc7a22a62b180b0d9"),
            "audio.9": (1_790_044_829, "071f664c86639ad730f7be4e3c39d886"),
            "audio.10": (1_736_836_871, "e0839d019e9b77ecbcbb0eff85965530"),
            "audio.11": (1_754_618_148, "fc60f1c83726be3963ae14fbcb95eeb4"),
            "audio.12": (1_748_795_940, "02246547f86c0a814dc63ec65d7033bb"),
            "audio.13": (1_844_234_922, "88ae9ef884665140d1572d8061725e00"),
            "audio.14": (1_854_884_822, "c3f400d74ae90e5190dc518cde43de47"),
            "audio.15": (1_877_789_093, "85594c6fe4f91c10aa2a410f748103b8"),
            "audio.16": (435_379_083, "6e2df8438c69f6789414aeba8cbad9d8"),
        },
    ),
}


def download_dataset(name: str) -> Path:
    """Downloads the missing archives of the data set `name`, and returns its directory."""
    require_choice("The data set", name, CATALOGUE)
    dataset = CATALOGUE[name]
    directory = files.get_cache_directory() / "datasets" / (dataset.parent_dataset or name)
    if _find_missing_archives(dataset, directory):
        import filelock

        size_gb = sum(archive.size_bytes for archive in dataset.archives) / 1e9
        logger.info(f"{dataset.title}: about {size_gb:.1f} GB. Licence: {dataset.licence}.")
        logger.info(f"Downloading into {directory}; set ASC_JAX_CACHE to use another directory.")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(directory / ".lock"):
                _fetch_archives(_find_missing_archives(dataset, directory), directory)
        except OSError as error:
            remedy = "Repeat the command; completed archives are reused."
            raise UserError(f"Cannot write to {directory}: {error.strerror}. {remedy}") from error
    return find_dataset_root(directory)


def _get_marker_path(archive: Archive, directory: Path) -> Path:
    """The marker is written after extraction, and names one file to detect a later deletion."""
    return directory / ".finished" / archive.md5


def _find_missing_archives(dataset: PublicDataset, directory: Path) -> list[Archive]:
    def is_extracted(archive: Archive) -> bool:
        try:
            return (directory / files.read_json(_get_marker_path(archive, directory))).exists()
        except files.READ_ERRORS:
            return False

    return [archive for archive in dataset.archives if not is_extracted(archive)]


def _fetch_archives(archives: list[Archive], directory: Path) -> None:
    sizes = [archive.size_bytes for archive in archives]
    archive_directory = directory / ".archives"
    downloaded_bytes = sum(path.stat().st_size for path in archive_directory.glob("*.part"))
    required_bytes = sum(sizes) + max(sizes, default=0) - downloaded_bytes
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise UserError(
            f"The download needs at least {required_bytes / 1e9:.1f} GB, and {directory} has "
            f"{free_bytes / 1e9:.1f} GB free. Set ASC_JAX_CACHE to a directory on a larger disk."
        )
    for index, archive in enumerate(archives, 1):
        logger.info(f"Archive {index} of {len(archives)}: {archive.size_bytes / 1e6:,.1f} MB")
        name = archive.url.rpartition("/")[2]
        path = downloads.download_file(archive.url, f"md5:{archive.md5}", archive_directory, name)
        last_path = (_extract_archive(path, directory) or [directory])[-1].relative_to(directory)
        files.write_json(_get_marker_path(archive, directory), last_path.as_posix())
        shutil.rmtree(archive_directory)


def _extract_archive(archive_path: Path, directory: Path) -> list[Path]:
    """Extracts each file of a zip or tar archive atomically, and only under `directory`."""
    extracted_paths = []
    try:
        for name, content in _iterate_archive_files(archive_path):
            # Windows path rules recognise both separators, and drive letters.
            entry = PureWindowsPath(name)
            is_outside = entry.anchor or any(part == ".." or ":" in part for part in entry.parts)
            if is_outside or not entry.parts:
                raise UserError(f"{archive_path.name} is unsafe: '{name}' is outside {directory}.")
            target = directory.joinpath(*entry.parts)
            with content, files.write_atomically(target) as path, path.open("wb") as file:
                shutil.copyfileobj(content, file)
            extracted_paths.append(target)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{archive_path.name} cannot be extracted: {error}") from error
    return extracted_paths


def _iterate_archive_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            entries = (entry for entry in zip_file.infolist() if not entry.is_dir())
            yield from ((entry.filename, zip_file.open(entry)) for entry in entries)
        return
    with tarfile.open(path) as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
            elif not member.isdir():
                raise UserError(f"{path.name} is unsafe: '{member.name}' is a link or a device.")
