"""Groups the systems of a fused model so that features that they share are extracted once."""

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from asc_jax.arrays import Blocks, get_namespace
from asc_jax.backbones import segments
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.backbones.streaming import is_windowed
from asc_jax.features.pooling import COMBINED_POOLING, STATISTIC_RANGES
from asc_jax.storage.files import hash_json
from asc_jax.systems.contract import Features, Fitted, System, Task
from asc_jax.systems.segment_system import SegmentSystem


class FeatureGroup(NamedTuple):
    """Systems whose features all come from one pass of `extractor`."""

    extractor: System
    system_indices: Sequence[int]

    def select_features(self, features: Features, system_index: int) -> Features:
        """Returns one system's part of the `features` of `extractor`, in NumPy or JAX."""
        if not isinstance(self.extractor, _JointExtractor):
            return features
        parts = [features["pooled"][columns] for columns in self.extractor.columns[system_index]]
        return {"pooled": get_namespace(*parts).concatenate(parts)}


def group_systems(systems: Sequence[System]) -> list[FeatureGroup]:
    """Groups the systems that have equal features, or that pool one backbone's outputs."""
    input_keys = [(system.rate_hz, system.conditioning) for system in systems]
    groups = collections.defaultdict[Hashable, dict[int, System]](dict)
    for index, (system, input_key) in enumerate(zip(systems, input_keys, strict=True)):
        # A sharing key hashes the weights, so it is computed only if another system may match.
        is_candidate = input_keys.count(input_key) > 1 and system.feature_key is not None
        groups[input_key, _compute_sharing_key(system) if is_candidate else index][index] = system
    return [FeatureGroup(_build_extractor(group), list(group)) for group in groups.values()]


def _compute_sharing_key(system: System) -> Hashable:
    if not (layer_pooling := _get_layer_pooling(system)):
        return _compute_feature_hash(system)
    backbone, _, pooling, keep_level, _ = layer_pooling
    pooling = COMBINED_POOLING if is_windowed(backbone) else pooling
    return hash_json(dict(backbone.identity)), system.segment_samples, pooling, keep_level


def _compute_feature_hash(system: System) -> Hashable:
    return type(system), hash_json(system.feature_key)


def _get_layer_pooling(system: System) -> segments.LayerPooling | None:
    # A subclass that only inherits `layer_pooling` may override `extract`.
    is_declared = "layer_pooling" in vars(type(system))
    return system.layer_pooling if is_declared and isinstance(system, SegmentSystem) else None


def _build_extractor(systems: Mapping[int, System]) -> System:
    first_system, *other_systems = systems.values()
    if other_systems and len(set(map(_compute_feature_hash, systems.values()))) > 1:
        return _JointExtractor(systems)
    return first_system


class _JointExtractor(SegmentSystem):
    """Its vector has every statistic that a system pools, and then each system's further values."""

    def __init__(self, systems: Mapping[int, System]) -> None:
        first_system = next(iter(systems.values()))
        super().__init__(first_system.config, first_system.assets)
        self.rate_hz, self.conditioning = first_system.rate_hz, first_system.conditioning
        self.max_segment_s = first_system.max_segment_s
        poolings = list(filter(None, map(_get_layer_pooling, systems.values())))
        is_combined = len({layer_pooling.pooling for layer_pooling in poolings}) > 1
        backbone, name, pooling, keep_level, _ = poolings[0]
        pooling = COMBINED_POOLING if is_combined else pooling
        self._pool_clip = functools.partial(segments.pool_clip, backbone, pooling)
        functions = [segments.make_pooling_function(backbone, name, pooling, keep_level=keep_level)]
        end = sum(backbone.taps.values()) * len(STATISTIC_RANGES[pooling])
        self.columns: dict[int, list[slice]] = {}
        suffix_columns: dict[Hashable, slice] = {}
        for (index, system), layer_pooling in zip(systems.items(), poolings, strict=True):
            widths = backbone.taps.values()
            self.columns[index] = _locate_statistics(widths, layer_pooling.pooling, pooling)
            if layer_pooling.suffix:
                function, width = layer_pooling.suffix
                if (feature_hash := _compute_feature_hash(system)) not in suffix_columns:
                    suffix_columns[feature_hash] = slice(end, end := end + width)
                    functions.append(function)
                self.columns[index].append(suffix_columns[feature_hash])
        self.segment_function = functools.reduce(
            segments.SegmentFunction.concatenate_outputs, functions
        )

    @to_batchable
    async def extract(self, blocks: Blocks) -> Features:
        if self.segment_samples:
            return await run_batched(super().extract, blocks)
        return self.to_features(await self._pool_clip(blocks))

    def fit(self, task: Task) -> Fitted:
        raise NotImplementedError


def _locate_statistics(widths: Iterable[int], pooling: str, joint_pooling: str) -> list[slice]:
    """Returns each layer's columns for `pooling`, in a vector of `joint_pooling`."""
    statistics, joint_statistics = STATISTIC_RANGES[pooling], STATISTIC_RANGES[joint_pooling]
    columns, offset = [], 0
    for width in widths:
        start = offset + joint_statistics.index(statistics.start) * width
        columns.append(slice(start, start + len(statistics) * width))
        offset += len(joint_statistics) * width
    return columns
