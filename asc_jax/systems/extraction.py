"""Feature extraction for many clips: batching, caching on disk, and lazy loading."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax import devices
from asc_jax.arrays import Blocks
from asc_jax.backbones.batching import map_batched, run_batched, to_batchable
from asc_jax.backbones.registry import BACKBONES
from asc_jax.data.audio.windows import split_blocks
from asc_jax.data.corpus import Clip
from asc_jax.data.file_checks import require_unchanged
from asc_jax.progress import logger, track_progress
from asc_jax.storage import files, source_hash
from asc_jax.storage.files import Tree
from asc_jax.storage.store import Store
from asc_jax.systems.conditioning import AudioReader, make_reader, read_input
from asc_jax.systems.contract import System
from asc_jax.systems.registry import SYSTEMS

MAX_BATCH_CLIP_COUNT = 128
MAX_BATCH_BYTES = 2**26

# Paths within the package. A stale one would disable caching and resuming.
FEATURE_MODULES = (
    *("arrays", "shapes", "devices", "threads", "data/audio", "storage/weights"),
    *("features", "models", "backbones", "systems"),
)
TRAINING_MODULES = ("classifiers", "training", "fusion", "metrics")


def read_system_input(system: System, reader: AudioReader) -> Blocks:
    """Returns the input of `system.extract`: resampled and, if applicable, conditioned."""
    return read_input(reader, system.conditioning, system.rate_hz)


def group_into_batches[T](
    clips: Iterable[T],
    get_features: Callable[[T], Any] = lambda features: features,
    get_duration_s: Callable[[T], float] = lambda features: 0.0,
    *,
    max_count: int = MAX_BATCH_CLIP_COUNT,
    max_duration_s: float = np.inf,
) -> Iterator[list[T]]:
    """Yields each batch as soon as it reaches `max_count`, `max_duration_s` or the byte limit."""
    batch, byte_count, duration_s = [], 0, 0.0
    for clip in clips:
        batch.append(clip)
        byte_count += sum(leaf.nbytes for leaf in jax.tree.leaves(get_features(clip)))
        duration_s += get_duration_s(clip)
        if len(batch) == max_count or byte_count > MAX_BATCH_BYTES or duration_s >= max_duration_s:
            yield batch
            batch, byte_count, duration_s = [], 0, 0.0
    if batch:
        yield batch


def map_feature_batches[T](
    function: Callable[[list[T]], Mapping[str, Any]], features: Iterable[T]
) -> dict[str, np.ndarray]:
    """Applies `function` to batches of clips, and concatenates its `[clips, ...]` outputs."""
    outputs = [function(batch) for batch in group_into_batches(features)]
    return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}


@contextlib.contextmanager
def open_shared_cache(config: ConfigDict) -> Iterator[Store]:
    """Opens the cache that runs share, or a temporary one if the source code cannot be hashed."""
    if digest := compute_code_digest(config):
        # The digest covers files, and one file may define several systems or backbones.
        backbone_name = config.get("backbone", {}).get("name")
        namespace = f"{digest} {config.system} {backbone_name} {source_hash.get_library_versions()}"
        yield Store(files.get_cache_directory() / "stages", namespace)
        return
    logger.warning(
        "Features are not cached: their source code is not in a file, or was edited after Python "
        "started. Save it to a file, or restart Python."
    )
    with tempfile.TemporaryDirectory(prefix="asc-jax-") as directory:
        yield Store(Path(directory))


def compute_code_digest(config: ConfigDict, *, for_resume: bool = False) -> str | None:
    """Hashes the source of features and shared stages and, if `for_resume`, of training too."""
    backbone_name = config.get("backbone", {}).get("name")
    plugins = SYSTEMS.get_user_code(config.system) + BACKBONES.get_user_code(backbone_name)
    if for_resume:
        names = SYSTEMS.load_component(config.system).get_training_plugins(config)
        plugins += [code for registry in names for code in registry.get_user_code(names[registry])]
    # A plug-in may call the training modules during feature extraction.
    module_paths = FEATURE_MODULES + TRAINING_MODULES * bool(for_resume or plugins)
    return source_hash.hash_source(module_paths, plugins, require_unmodified=not for_resume)


def hash_training_plugins(config: ConfigDict) -> dict[tuple[str, str], str]:
    """Returns the hash of each custom loss, penalty and network, by kind and name."""
    names = SYSTEMS.load_component(config.system).get_training_plugins(config)
    return {
        (registry.kind, name): source_hash.hash_callable(registry.load_component(name))
        for registry, name in names.items()
        if name not in registry.builtin_targets
    }


class ClipFeatures(Sequence[Any]):
    """A lazy sequence of the clips' features. A missing or corrupt cache entry is recomputed."""

    cache_kind = progress_label = "features"

    def __init__(self, system: System, clips: Sequence[Clip], cache: Store) -> None:
        self._system, self._clips, self._cache = system, clips, cache
        self._key: Any = system.feature_key
        if system.conditioning:
            self._extend_key(system.conditioning)

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            subset = copy.copy(self)
            subset._clips = self._clips[index]
            return subset
        clip = self._clips[index]
        tree = None if self._key is None else self._cache.get(*self._locate_entry(clip))
        return self._compute_entry(clip) if tree is None else tree

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def fill_cache(self) -> None:
        """Computes the missing entries, with the clips distributed over all hosts and devices."""
        # With caching disabled, every clip is still computed once, to detect unreadable audio.
        host_clips = self._clips[jax.process_index() :: jax.process_count()]
        missing_clips = [
            clip
            for clip in host_clips
            if not self._cache.get_path(*self._locate_entry(clip)).exists()
        ]
        with devices.synchronise_hosts():
            local_devices = jax.local_devices()
            entries = map_batched(self._compute_entry, missing_clips, target_devices=local_devices)
            for _ in track_progress(entries, self.progress_label, total=len(missing_clips)):
                pass

    def memoise_stage(self, kind: str, key: Any, compute: Callable[[], Tree]) -> Tree:
        """Caches `compute()`, which must depend only on `key` and on all of these features."""
        if self._key is None:
            return compute()
        return self._cache.stage(kind, [key, list(map(self._locate_entry, self._clips))], compute)

    def _extend_key(self, *values: Any) -> None:
        if self._key is not None:
            self._key = [self._key, *values]

    def _locate_entry(self, clip: Clip) -> tuple[str, list[Any]]:
        return self.cache_kind, [self._key, clip.digest]

    @to_batchable
    async def _compute_entry(self, clip: Clip) -> Tree:
        with require_unchanged(clip):
            tree = await self._extract_features(clip, make_reader(clip))
        if self._key is not None:
            self._cache.put(*self._locate_entry(clip), tree)
        return tree

    async def _extract_features(self, clip: Clip, reader: AudioReader) -> Tree:
        return await run_batched(self._system.extract, read_system_input(self._system, reader))


class TruncatedClipFeatures(ClipFeatures):
    """The features of the first `duration_s` of each clip, after any silence is removed."""

    cache_kind = progress_label = "truncated clips"

    def __init__(
        self, system: System, clips: Sequence[Clip], cache: Store, duration_s: float
    ) -> None:
        super().__init__(system, clips, cache)
        self._duration_s = duration_s
        self._extend_key(duration_s)

    async def _extract_features(self, clip: Clip, reader: AudioReader) -> Tree:
        def read_prefix(
            rate_hz: int, transform: Callable[[Blocks, int], Blocks] = lambda blocks, _: blocks
        ) -> Blocks:
            def truncate_blocks(blocks: Blocks, stored_rate_hz: int) -> Iterator[np.ndarray]:
                size = round(self._duration_s * stored_rate_hz)
                yield next(split_blocks(transform(blocks, stored_rate_hz), size, size))[0]

            return reader(rate_hz=rate_hz, transform=truncate_blocks)

        return await super()._extract_features(clip, read_prefix)


def select_augmented_indices(system: System, clips: Sequence[Clip]) -> list[int]:
    """Returns the clips to augment. Sorting by hash is random, but stable across folds and runs."""
    order = sorted(range(len(clips)), key=lambda index: clips[index].digest)
    return sorted(order[: system.most_viewed]) if system.views else []


class AugmentedClipFeatures(ClipFeatures):
    """The features of each clip's augmented copies, which its audio and the seed determine."""

    cache_kind, progress_label = "views", "augmented copies"

    def __init__(self, system: System, clips: Sequence[Clip], cache: Store) -> None:
        super().__init__(system, clips if system.views else (), cache)
        self._extend_key(system.views, system.config.seed)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return super().__getitem__(index)
        tree = super().__getitem__(index)
        return [tree[str(copy_index)] for copy_index in range(len(tree))]

    async def _extract_features(self, clip: Clip, reader: AudioReader) -> Tree:
        system = self._system
        rng = np.random.default_rng([system.config.seed, int(clip.digest, 16)])
        copies = await run_batched(system.extract_views, read_system_input(system, reader), rng)
        return {str(index): features for index, features in enumerate(copies)}
