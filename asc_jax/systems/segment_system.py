"""The base class of the systems whose features are a mean over the segments of a clip."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax.arrays import Array
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.backbones.registry import Backbone, load_backbone
from asc_jax.backbones.segments import LayerPooling, SegmentFunction, pure_mean
from asc_jax.errors import UserError
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Capability, Features, System
from asc_jax.threads import map_with_prefetch


class SegmentSystem(System):
    """Derives `extract` and `pure_extract` from a function of one segment of `segment_samples`."""

    normalises_level = True
    segment_function: SegmentFunction  # its mean over a clip's segments is the feature "pooled"
    layer_columns: Mapping[str, slice]  # the part of that vector that belongs to each layer
    feature_dtype: type[np.floating] = np.float32

    @property
    def layer_pooling(self) -> LayerPooling | None:
        """The structure of `segment_function`, if a fused model may share its backbone's pass."""
        return None

    def _load_backbone(self, config: ConfigDict, assets: Tree | None) -> Backbone:
        """Loads `config.backbone`, and removes `PURE_EXTRACT` if that runs outside JAX."""
        backbone = load_backbone(config.backbone, assets)
        if not hasattr(backbone, "pure_pool"):
            self.capabilities &= ~Capability.PURE_EXTRACT
        return backbone

    @to_batchable
    async def extract(self, blocks: Iterable[np.ndarray]) -> Features:
        compute_mean = self.segment_function.compute_mean
        return self.to_features(await run_batched(compute_mean, blocks, self.segment_samples))

    def pure_extract(self, wave: jax.Array, sample_count: Array | None = None) -> Features:
        size = self.segment_samples or len(wave)
        return {"pooled": pure_mean(self.segment_function.apply, wave, size, sample_count)}

    def embed(self, arrays: Tree | None, clips: Sequence[Features]) -> dict[str, np.ndarray]:
        layers = {
            name: np.empty((len(clips), columns.stop - columns.start), np.float32)
            for name, columns in self.layer_columns.items()
        }
        for index, features in enumerate(map_with_prefetch(clips.__getitem__, range(len(clips)))):
            for name, columns in self.layer_columns.items():
                layers[name][index] = features["pooled"][columns]
        return layers

    def describe(self, features: Features) -> Features:
        return {name: features["pooled"][columns] for name, columns in self.layer_columns.items()}

    def to_features(self, vector: np.ndarray) -> Features:
        if not np.isfinite(vector).all():
            raise UserError("The backbone's output is not finite. Scale the audio to [-1, 1].")
        return {"pooled": vector.astype(self.feature_dtype)}
