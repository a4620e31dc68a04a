"""The layer-wise ensemble of Singh et al. (2018): one classifier per pooled backbone layer."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax import schema
from asc_jax.arrays import Array, Blocks, get_namespace
from asc_jax.backbones import segments
from asc_jax.backbones.batching import run_batched, to_batchable
from asc_jax.classifiers import calibration, dlsi, nystroem, sparse, svm
from asc_jax.classifiers.batching import (
    MIN_BUCKET_ROW_COUNT,
    Scorer,
    score_layers,
    split_layer_batches,
)
from asc_jax.classifiers.normalise import Scaler, fit_origin, fit_scaler, normalise
from asc_jax.errors import UserError, require_choice, require_range
from asc_jax.features.pooling import STATISTIC_RANGES
from asc_jax.progress import logger, track_progress
from asc_jax.shapes import get_bucket_size
from asc_jax.storage.files import Tree
from asc_jax.systems.contract import Capability, Features, Fitted, Task
from asc_jax.systems.fitting import prepare_cross_validation
from asc_jax.systems.segment_system import SegmentSystem

_CLASSIFIERS: dict[str, Any] = {"svm": svm, "nystroem": nystroem, "src": sparse, "dlsi": dlsi}
_KERNEL_KEYS = {"poly": "svm.degrees", "rbf": "svm.gammas"}


class Layerwise(SegmentSystem):
    """Its arrays are `{method: {layer index: {"model", "scaler", "settings"}}}`."""

    capabilities = (
        Capability.PURE_EXTRACT
        | Capability.EMBED
        | Capability.EXTRACT_TO_EMBED
        | Capability.OOD_FEATURES
    )
    member_kind = "layer"
    is_superseded = True
    calibrated = True

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        self._backbone = backbone = self._load_backbone(config, assets)
        super().__init__(config, backbone.weights)
        self._options = options = schema.read_section(schema.LayerwiseOptions, config.layerwise)
        options_type = _CLASSIFIERS[options.classifier].Options
        self._classifier_options = schema.read_section(options_type, config[options.classifier])
        layer_names = list(map(str, options.layers))  # A flag's numeric name is parsed as a number.
        for name in layer_names:
            require_choice("An entry of config.layerwise.layers", name, backbone.taps)
        statistic_count = len(STATISTIC_RANGES[options.pooling])
        widths = statistic_count * np.array(list(backbone.taps.values()))
        self.layer_columns = {
            name: slice(end - width, end)
            for name, width, end in zip(backbone.taps, widths, widths.cumsum(), strict=True)
            if name in (layer_names or backbone.taps)
        }
        self.rate_hz, self.notices = backbone.rate_hz, backbone.notices
        self.max_segment_s = options.segment_s
        self.max_clips = sparse.MAX_CLIP_COUNT if options.classifier == "src" else None
        self.segment_function = segments.make_pooling_function(
            backbone, config.backbone.name, options.pooling, keep_level=self.keeps_level
        )

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        schema.check_section(schema.LayerwiseOptions, config.layerwise, "config.layerwise")
        classifier, segment_s = config.layerwise.classifier, config.layerwise.segment_s
        if segment_s:
            require_range("config.layerwise.segment_s, unless 0,", segment_s, 0.1, 60)
        elif config.get("keep_level") is False:
            raise UserError(
                "config.keep_level=False normalises the level of each segment, but "
                "config.layerwise.segment_s=0 disables segments. Change one of them."
            )
        options_type = _CLASSIFIERS[classifier].Options
        schema.check_section(options_type, config[classifier], f"config.{classifier}")
        if classifier == "svm" and any(degree % 1 for degree in config.svm.degrees):
            raise UserError(f"config.svm.degrees is {config.svm.degrees}; use only integers.")

    @classmethod
    def unread(cls, config: ConfigDict) -> dict[str, list[str]]:
        classifier, kernel = config.layerwise.classifier, config.svm.kernel
        classifier_keys = [name for name in ("svm", "src", "dlsi") if name != classifier]
        classifier_keys += ["layerwise.recentre"] * (classifier == "svm")
        kernel_keys = [key for name, key in _KERNEL_KEYS.items() if name != kernel]
        unused_keys = {
            f"layerwise.classifier is {classifier}": classifier_keys,
            f"svm.kernel is {kernel}": kernel_keys,
        }
        if config.layerwise.standardise:
            unused_keys["layerwise.standardise is True"] = ["layerwise.recentre"]
        if config.protocol.tune_on == "test" and not config.protocol.single_model:
            unused_keys["protocol.tune_on is test"] = ["layerwise.inner_folds"]
        return unused_keys

    @classmethod
    def get_method_labels(cls, flat_config: Mapping[str, Any]) -> dict[str, str]:
        classifier = flat_config["layerwise.classifier"].upper()
        if classifier == "SVM":
            kernel = flat_config.get("svm.kernel", "poly")
            classifier = {"poly": "polynomial", "rbf": "RBF"}.get(kernel, kernel) + " SVM"
        return {"classifier": classifier, "pooling": f"{flat_config['layerwise.pooling']} pooling"}

    @property
    def feature_key(self) -> dict[str, Any]:
        # All layers are cached, so runs with other layers or classifiers share the features.
        return {
            "backbone": dict(self._backbone.identity),
            "pooling": self._options.pooling,
            "segment_samples": self.segment_samples,
            "keeps_level": self.keeps_level,
        }

    @property
    def layer_pooling(self) -> segments.LayerPooling:
        name, pooling = self.config.backbone.name, self._options.pooling
        return segments.LayerPooling(self._backbone, name, pooling, self.keeps_level)

    @property
    def keeps_level(self) -> bool:
        # Normalisation needs segments: a streamed clip's level is unknown until its end.
        return super().keeps_level or not self.max_segment_s

    @to_batchable
    async def extract(self, blocks: Blocks) -> Features:
        extract_features = super().extract if self.max_segment_s else self.extract_to_embed
        return await run_batched(extract_features, blocks)

    @to_batchable
    async def extract_to_embed(self, blocks: Blocks) -> Features:
        vector = await segments.pool_clip(self._backbone, self._options.pooling, blocks)
        return self.to_features(vector)

    def fit(self, task: Task) -> Fitted:
        # Both fits use one method, because hyperparameters do not transfer between methods.
        method = self._select_method(len((task.refit or task.training).labels))
        folds, settings, details = prepare_cross_validation(task, self._options.inner_folds)
        layers = self._fit_layers(method, task, folds, [*settings.values()] if settings else None)
        settings = {
            name: _to_scalars(layers[str(index)]["settings"])
            for index, name in enumerate(self.layer_columns)
        }
        details = {"method": method, **details}
        return Fitted({method: layers}, tuple(self.layer_columns), chosen=settings, details=details)

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        return self._compute_probabilities(score_layers, arrays, self._load_layers(clips))

    def pure_score(self, arrays: Tree, features: Features) -> jax.Array:
        def score_in_jax(scorer: Scorer, models: list, layers: list, options: tuple) -> jax.Array:
            return jnp.stack([scorer(*pair, options) for pair in zip(models, layers, strict=True)])

        inputs = [features["pooled"][None, columns] for columns in self.layer_columns.values()]
        return self._compute_probabilities(score_in_jax, arrays, inputs)[:, 0]

    def _compute_probabilities(
        self, compute_scores: Callable[..., Array], arrays: Tree, inputs: list[Array]
    ) -> Array:
        ((method, tree),) = arrays.items()
        classifier = _CLASSIFIERS[method]
        layers = [tree[str(index)] for index in range(len(self.layer_columns))]
        vectors = [
            normalise(values, Scaler(**layer["scaler"]) if "scaler" in layer else None)
            for layer, values in zip(layers, inputs, strict=True)
        ]
        models = [classifier.Model(**layer["model"]) for layer in layers]
        scores = compute_scores(classifier.class_scores, models, vectors, self._classifier_options)
        temperatures = [layer["settings"]["temperature"] for layer in layers]
        xp = get_namespace(scores)
        return calibration.probabilities(scores, xp.array(temperatures, np.float32))

    def _select_method(self, clip_count: int) -> str:
        if self._options.classifier == "svm" and clip_count > self._classifier_options.exact_clips:
            logger.info("%d clips exceed svm.exact_clips: using Nystroem features.", clip_count)
            return "nystroem"
        return self._options.classifier

    def _load_layers(self, clips: Sequence[Features]) -> list[np.ndarray]:
        return list(self.embed(None, clips).values())

    def _fit_scaler(self, vectors: np.ndarray) -> Scaler | None:
        if self._options.standardise:
            return fit_scaler(vectors)
        should_recentre = self._options.recentre and self._options.classifier != "svm"
        return fit_origin(vectors) if should_recentre else None

    def _fit_layers(
        self,
        method: str,
        task: Task,
        folds: np.ndarray,
        fixed_settings: list[calibration.LayerHyperparameters] | None,
    ) -> Tree:
        """Fits every layer with `fixed_settings`, or else with settings selected on `folds`."""
        classifier, options = _CLASSIFIERS[method], self._classifier_options
        inputs, labels = self._load_layers(task.training.features), task.training.labels
        training_count = len(labels)
        if task.is_tuned_on_test_set and task.tuning:
            validation_inputs = self._load_layers(task.tuning.features)
            inputs = list(map(np.vstack, zip(inputs, validation_inputs, strict=True)))
            labels = np.append(labels, task.tuning.labels)
            folds = np.where(np.arange(len(labels)) < training_count, -1, 0)

        def fit_batch(batch: slice, keys: list[str]) -> Tree:
            scalers = [self._fit_scaler(layer[:training_count]) for layer in inputs[batch]]
            vectors = list(map(normalise, inputs[batch], scalers, strict=True))
            if fixed_settings is None:
                settings = classifier.tune(vectors, labels, folds, options)
            else:
                settings = fixed_settings[batch]
            training_vectors = [layer[:training_count] for layer in vectors]
            models = classifier.fit(training_vectors, task.training.labels, settings, options)
            trees = map(_to_layer_tree, models, settings, scalers, strict=True)
            return dict(zip(keys, trees, strict=True))

        layers: Tree = {}
        row_count = get_bucket_size(len(labels), MIN_BUCKET_ROW_COUNT)
        batches = split_layer_batches([layer.shape[1] for layer in inputs], row_count)
        for batch in track_progress(batches, "layers"):
            keys = [str(index) for index in range(batch.start, batch.stop)]
            compute_trees = functools.partial(fit_batch, batch, keys)
            layers |= task.checkpoints.stage("layers", keys, compute_trees)
        return layers


def _to_layer_tree(
    model: Any, setting: calibration.LayerHyperparameters, scaler: Scaler | None
) -> Tree:
    if isinstance(model, svm.Model):
        setting = setting | {"C": model.penalty.item()}
    tree = {"model": model._asdict(), "settings": setting}
    return tree if scaler is None else tree | {"scaler": scaler._asdict()}


def _to_scalars(setting: Tree) -> calibration.LayerHyperparameters:
    return {name: np.asarray(value).item() for name, value in setting.items()}
