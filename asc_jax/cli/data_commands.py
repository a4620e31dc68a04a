"""The commands that manage data and start no JAX backend: `inspect`, `download` and `cache`."""

import argparse
import shutil

from ml_collections import ConfigDict

from asc_jax import settings
from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import inspect_corpus
from asc_jax.errors import require_choice
from asc_jax.storage import commit, files

_INSPECTION_FILE = commit.FileType.from_signature("output of inspect", rb'\{\s*"layout"')
# `--clear` deletes only these, because ASC_JAX_CACHE may also contain a user's files.
_RECOMPUTABLE_DIRECTORIES = {
    "stages": "features, UBMs, i-vector extractors and i-vectors",
    "compiled": "compiled code",
    "checks": "results of audio file checks",
    "synthetic": "synthetic data sets",
}
_DOWNLOAD_DIRECTORIES = {"datasets": "downloaded data sets", "weights": "downloaded weights"}


def handle_inspect(flags: argparse.Namespace) -> int:
    """Returns 1 if the data set has a problem that prevents training."""
    commit.require_replaceable_path(flags.output, _INSPECTION_FILE, "--output")
    inspection = inspect_corpus(flags.data, parse_data_options(flags.overrides))
    print(inspection.format_summary())
    if flags.output:
        files.write_json(flags.output, inspection.to_json())
    return 1 if inspection.is_fatal else 0


def handle_download(flags: argparse.Namespace) -> None:
    from asc_jax.data.sources import public_datasets
    from asc_jax.storage import hub_checkpoints, weights

    name = flags.name.lower().removeprefix("openai/")
    downloaders = (
        dict.fromkeys(public_datasets.CATALOGUE, public_datasets.download_dataset)
        | dict.fromkeys(weights.PUBLISHED_WEIGHTS, weights.download_weights)
        | dict.fromkeys(hub_checkpoints.WHISPER_MODELS, hub_checkpoints.download_whisper)
        | {"ast": lambda _: hub_checkpoints.download_ast()}
    )
    require_choice("NAME", name, downloaders)
    print(downloaders[name](name))


def handle_cache(flags: argparse.Namespace) -> None:
    cache_directory = files.get_cache_directory()
    print(f"{cache_directory} (set ASC_JAX_CACHE to use another directory)")
    for name, description in (_RECOMPUTABLE_DIRECTORIES | _DOWNLOAD_DIRECTORIES).items():
        directory = cache_directory / name
        size_mb = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6
        should_clear = flags.clear and name in _RECOMPUTABLE_DIRECTORIES and directory.exists()
        if should_clear:
            shutil.rmtree(directory)
        print(f"{size_mb:10,.1f} MB  {name}: {description}{' (cleared)' if should_clear else ''}")


def parse_data_options(overrides: settings.Overrides) -> DataOptions:
    """Returns the default `DataOptions` with the `--config.data.KEY` flags applied."""
    config = settings.apply_overrides(ConfigDict({"data": DataOptions()._asdict()}), overrides)
    return DataOptions(**config.data)
