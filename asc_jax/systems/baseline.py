"""The DCASE 2016 baseline: one GMM per class on MFCCs with deltas, and maximum likelihood."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax import devices, schema
from asc_jax.arrays import Array, Blocks
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.classifiers import calibration
from asc_jax.features import gmm
from asc_jax.progress import track_progress
from asc_jax.storage.files import Tree
from asc_jax.systems import frames, log_mel
from asc_jax.systems.contract import Capability, Features, Fitted, Task


class Baseline(log_mel.LogMelSystem):
    """Its arrays are a "temperature", and the "gmm" and "scaler" of each class, stacked."""

    capabilities = Capability.PURE_EXTRACT
    member_kind = "channel"
    is_superseded = True
    calibrated = True
    is_mono = True
    max_segment_s = log_mel.MAX_SEGMENT_S

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        super().__init__(config, assets)
        silence = log_mel.extract_log_mel(self.front_end, [np.zeros((1, 1), np.float32)])
        self._silence_threshold = silence["log_mel"][0] + np.log(2)

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        schema.check_section(schema.BaselineConfig, config)

    @property
    def feature_key(self) -> dict[str, Any]:
        return super().feature_key | {"drops_silent_frames": True}

    @to_batchable
    async def extract(self, blocks: Blocks) -> Features:
        energies = (await run_batched(super().extract, blocks))["log_mel"]
        return {"log_mel": energies[:, self._mask_silence(energies[0])]}

    def pure_extract(self, wave: Array, sample_count: Array | None = None) -> Features:
        features = super().pure_extract(wave, sample_count)
        (energies,) = features["log_mel"]
        is_valid = self._mask_silence(energies) & log_mel.mask_frames(features)
        # Shapes must be static, so the last valid frame repeats in the remaining rows.
        indices = jax.lax.cummax(jnp.flatnonzero(is_valid, size=len(is_valid)))
        return {"frames": energies[indices], "mask": jnp.arange(len(indices)) < is_valid.sum()}

    def fit(self, task: Task) -> Fitted:
        arrays = task.checkpoints.stage("gmm", None, lambda: self._fit_class_models(task))
        setting = dict(task.tuned.chosen) if task.tuned else {}
        if task.tuning:
            scores = _compute_clip_scores(arrays, task.tuning.features)
            setting = calibration.select_setting([{}], scores, task.tuning.labels)
        return Fitted(arrays | setting, ("mean",), chosen=setting)

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        temperature = np.array([arrays["temperature"]], np.float32)
        return calibration.probabilities(_compute_clip_scores(arrays, clips), temperature)

    def pure_score(self, arrays: Tree, features: Features) -> Array:
        mask = features["mask"]
        tiles = frames.slice_tiles(features["frames"], 0, len(mask))[None]
        frame_scores, _ = _compute_frame_scores(_get_class_models(arrays), tiles, mask[None])
        scores = frame_scores.mean(axis=1, where=mask[:, None], keepdims=True)
        return calibration.probabilities(scores, arrays["temperature"][None])[:, 0]

    def _mask_silence(self, energies: Array) -> Array:
        """Returns a `[frames]` mask that excludes digital silence, unless all frames are silent."""
        # A GMM assigns identical frames so high a density that they would determine every label.
        has_signal = (energies > self._silence_threshold).any(axis=-1)
        return has_signal | ~has_signal.any()

    def _fit_class_models(self, task: Task) -> Tree:
        options, examples, class_models = self.config.gmm, task.training, []
        for label in track_progress(range(task.classes), "classes"):
            indices = np.flatnonzero(examples.labels == label).tolist()
            frame_count = sum(examples.features[index]["log_mel"].shape[1] for index in indices)
            sample = frames.sample_frames(
                log_mel.select_channel((examples.features[index] for index in indices), "mean"),
                examples.labels[indices],
                fraction=options.max_frames / frame_count,
                cepstrum_count=self.config.features.cepstra,
            )
            model = frames.fit_gmm(
                jax.random.fold_in(task.key, label),
                sample.cepstral_features,
                sample.labels >= 0,
                component_count=options.components,
                iteration_count=options.iterations,
                variance_floor=options.variance_floor,
            )
            class_models.append({"gmm": model._asdict(), "scaler": sample.scaler})
        return jax.tree.map(lambda *leaves: np.stack(leaves), *class_models)


def _get_class_models(arrays: Tree) -> Tree:
    return {name: arrays[name] for name in ("gmm", "scaler")}


def _compute_clip_scores(arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
    """Returns each clip's mean log likelihood per frame, `[1, clips, classes]`."""
    models = devices.replicate_arrays(_get_class_models(arrays))
    score_tiles = functools.partial(_compute_frame_scores, models)
    results = frames.map_tiles(score_tiles, log_mel.select_channel(clips, "mean"))
    return np.array([[scores.mean(axis=0, dtype=np.float64) for scores, _ in results]], np.float32)


@jax.jit
def _compute_frame_scores(models: Tree, tiles: Array, mask: Array) -> tuple[Array, None]:
    """A `frames.TileFunction` that returns log likelihoods, `[tiles, frames, classes]`."""
    features = frames.compute_cepstral_features(tiles, models["gmm"]["means"].shape[-1] // 3)

    def score_class(model: Tree) -> Array:
        scaled_features = frames.standardise_rows(model["scaler"], features)
        # Each class has a different scaler, so its Jacobian makes the densities comparable.
        log_determinant = jnp.log(model["scaler"]["scale"]).sum()
        return gmm.log_likelihood(gmm.Gmm(**model["gmm"]), scaled_features) - log_determinant

    # Each class needs about 8 times the features' memory, which should fit in a CPU's cache.
    batch_size = devices.get_batch_size(8 * features.size * features.dtype.itemsize)
    return jnp.moveaxis(jax.lax.map(score_class, models, batch_size=batch_size), 0, -1), None
