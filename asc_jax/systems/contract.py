"""The interface of a system: feature extraction, fitting and scoring."""

import abc
import copy
import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from asc_jax.arrays import Array
from asc_jax.errors import UserError
from asc_jax.plugins import Registry
from asc_jax.storage.files import Tree, flatten_keys
from asc_jax.storage.outcomes import EpochMetrics
from asc_jax.storage.store import Store
from asc_jax.systems.conditioning import Conditioning, condition_waveform, resample_waveform

Features = dict[str, Array]
"""One clip's arrays by name."""


class Taught(NamedTuple):
    """Soft targets from the run in `config.teacher`, which was trained on no held-out clip.

    Attributes:
      probabilities: The teacher's output for the labelled clips, `[clips, classes]`.
      unlabelled: The student's features of the unlabelled clips, loaded lazily.
      unlabelled_probabilities: The teacher's output for those, `[unlabelled clips, classes]`.
    """

    probabilities: np.ndarray
    unlabelled: Sequence[Features]
    unlabelled_probabilities: np.ndarray


class Examples(NamedTuple):
    """A set of labelled clips.

    Attributes:
      features: The output of `System.extract` for each clip. Each access loads or computes one.
      labels: Class indices, `[clips]`.
      groups: Integer group IDs, `[clips]`. An inner split must not divide a group.
      digests: A hash of each clip's audio, for the keys of cached stages.
      devices: The name of each clip's recording device, if the data set has one.
      views: The output of `System.extract_views` for each training clip, also lazy. An augmented
        copy belongs to its clip's group.
      augmented_indices: The clips whose `views` are precomputed, at most `System.most_viewed`.
      taught: Computes the teacher's targets. None if the config has no teacher.
    """

    features: Sequence[Features]
    labels: np.ndarray
    groups: np.ndarray
    digests: tuple[str, ...]
    devices: tuple[str | None, ...] = ()
    views: Sequence[Sequence[Features]] = ()
    augmented_indices: Sequence[int] = ()
    taught: Callable[[], Taught] | None = None


class Fitted(NamedTuple):
    """The result of `System.fit`.

    Attributes:
      arrays: Nested dicts of all arrays that `System.score` needs besides the config and assets.
      members: The names of the ensemble members, such as channels or layers, in score order.
      history: The metrics of each training epoch.
      chosen: The selected sizes and hyperparameters, as JSON. Stored in the results under this key.
      details: Any further JSON data for the report or the refit.
    """

    arrays: Tree
    members: tuple[str, ...]
    history: Sequence[EpochMetrics] = ()
    chosen: Mapping[str, Any] = {}
    details: Mapping[str, Any] = {}


class WarmStart(NamedTuple):
    """The weights of the run in `config.init_from`, which was trained on no held-out clip.

    Attributes:
      arrays: That run's `Fitted.arrays`.
      members: Its `Fitted.members`.
      has_same_classes: Whether its classes are those of this fit, in the same order.
    """

    arrays: Tree
    members: tuple[str, ...]
    has_same_classes: bool

    def transfer_variables(self, source: Tree, target: Tree, reference_shapes: Tree) -> Tree:
        """Selects a network's initial variables, with a new output layer if the classes differ.

        Args:
          source: The network's variables in `arrays`.
          target: Its randomly initialised variables for this fit.
          reference_shapes: Its variables, or their shapes, for a different class count. The arrays
            whose shapes differ from those in `target` are the output layer.

        Returns:
          `source` in the dtypes of `target`, with `target`'s output layer if the classes differ.

        Raises:
          UserError: If the names or shapes of `source` and `target` differ.
        """
        message = "Train both runs with the same network, or remove config.init_from."
        if names := flatten_keys(source).keys() ^ flatten_keys(target).keys():
            raise UserError(
                f"only one of config.init_from and this run has {min(names)}. {message}"
            )

        def select_array(path: Any, array: Array, target_array: Array, reference: Array) -> Array:
            if not self.has_same_classes and target_array.shape != reference.shape:
                return target_array
            if array.shape != target_array.shape:
                raise UserError(
                    f"{jax.tree_util.keystr(path, simple=True, separator='.')} has the shape "
                    f"{list(array.shape)} in config.init_from, and "
                    f"{list(target_array.shape)} in this run. {message}"
                )
            return array.astype(target_array.dtype)

        return jax.tree.map_with_path(select_array, source, target, reference_shapes)


class Task(NamedTuple):
    """The input of `System.fit`.

    A fold is fitted twice. The first fit has a validation set, for model selection and early
    stopping only. The refit trains on the development set (training plus validation), and reuses
    the hyperparameters of the first fit.

    Attributes:
      training: The training set, with at least one clip of every class.
      tuning: The validation set. None in the refit.
      classes: The number of classes.
      key: The random key, equal in both fits.
      cache: A store that runs share. A key must cover all inputs and settings of its entry.
      checkpoints: A store that is private to this fit, and is deleted when the run ends.
      tuned: In the refit, the result of the first fit without its arrays.
      refit: In the first fit, the training set of the refit, for sizes that both must share.
      is_tuned_on_test_set: Whether the validation set is the test set, as in the papers' protocol.
      log: Reports one epoch's metrics during training.
      fold_checkpoints: Like `checkpoints`, but shared by both fits, for work that the refit reuses.
      warm_start_loader: The implementation of `load_warm_start`. Its argument is True in the refit.
    """

    training: Examples
    tuning: Examples | None
    classes: int
    key: jax.Array
    cache: Store
    checkpoints: Store
    tuned: Fitted | None = None
    refit: Examples | None = None
    is_tuned_on_test_set: bool = False
    log: Callable[[EpochMetrics], None] = lambda metrics: None
    warm_start_loader: Callable[[bool], WarmStart] | None = None
    fold_checkpoints: Store | None = None

    def load_warm_start(self) -> WarmStart | None:
        """Loads this fit's initial weights.

        Returns:
          The weights of `config.init_from`, or None if that key is absent or empty.
        """
        return self.warm_start_loader(self.tuned is not None) if self.warm_start_loader else None


class Capability(enum.Flag):
    """The optional methods of `System` that shared code uses only if a system provides them.

    Attributes:
      PURE_EXTRACT: `pure_extract`, for `Model.apply` and export.
      EMBED: `embed`, for embeddings and, without `describe`, for out-of-distribution detection.
      EXTRACT_TO_EMBED: `extract_to_embed`: `embed` takes other features than `score` does.
      OOD_FEATURES: `describe`, for out-of-distribution detection.
    """

    PURE_EXTRACT = enum.auto()
    EMBED = enum.auto()
    EXTRACT_TO_EMBED = enum.auto()
    OOD_FEATURES = enum.auto()


class System(abc.ABC):
    """The base class of every classifier from audio to class probabilities.

    A subclass sets `rate_hz`, and implements `extract`, `fit`, and `pure_score` or `score`.

    Args:
      config: The complete config of the run.
      assets: None for training. For a loaded model, the `assets` that were saved with it.

    Attributes:
      rate_hz: The sample rate of the audio that `extract` receives.
      assets: Arrays that `extract` needs, such as pretrained weights. Saved once with the model.
      capabilities: The optional methods that the class provides. If it declares none, it has those
        of its base class and those whose method it overrides.
      member_kind: The term for an ensemble member in outputs, such as "channel" or "layer".
      is_superseded: Whether the report of an inaccurate run recommends the default system instead.
        Used only for built-in systems.
      max_clips: A larger development set is rejected before any audio is decoded.
      notices: Sentences that every output must include.
      views: The number of augmented copies that `extract_views` returns.
      most_viewed: The maximum number of training clips that get augmented copies.
      calibrated: If False, a temperature for each member is fitted on the validation set.
      max_segment_s: The maximum segment length. A positive value enables input conditioning.
      normalises_level: If True, the system normalises the level, and input conditioning does not.
      warm_start_keys: The config keys and sections that the run in `config.init_from` must share.
        Empty if `fit` does not call `Task.load_warm_start`.
      conditioning: The fold's input conditioning, if any. Set by `with_conditioning`.
    """

    rate_hz: int
    capabilities = Capability(0)
    member_kind = "member"
    is_superseded = False
    max_clips: int | None = None
    notices: tuple[str, ...] = ()
    views = 0
    most_viewed: int | None = None
    calibrated = False
    max_segment_s = 0.0
    normalises_level = False
    warm_start_keys: tuple[str, ...] = ()
    conditioning: Conditioning | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "capabilities" not in vars(cls):
            base = next(base for base in cls.__mro__[1:] if issubclass(base, System))
            for name, capability in Capability.__members__.items():
                method = "describe" if capability is Capability.OOD_FEATURES else name.lower()
                if getattr(cls, method) is not getattr(base, method):
                    cls.capabilities |= capability

    def __init__(self, config: ConfigDict, assets: Tree | None = None) -> None:
        self.config = config
        self.assets: Tree = assets or {}

    @classmethod  # noqa: B027
    def check(cls, config: ConfigDict) -> None:
        """Validates the config before any audio is read. Not called for a loaded model.

        Args:
          config: The complete config of the run.

        Raises:
          UserError: If a value is invalid.
        """

    @classmethod
    def unread(cls, config: ConfigDict) -> Mapping[str, Collection[str]]:
        """Lists the config keys that have no effect, so that overriding one is an error.

        Args:
          config: The complete config of the run.

        Returns:
          Dotted keys or section names by reason, such as `{"network.kind is mlp": [...]}`.
        """
        return {}

    @classmethod
    def get_training_plugins(cls, config: ConfigDict) -> dict[Registry[Any], str]:
        """Lists further plug-ins that `fit` uses. Editing their source invalidates checkpoints.

        Args:
          config: The complete config of the run.

        Returns:
          The selected name in each registry, such as that of the losses.
        """
        return {}

    @classmethod
    def get_method_labels(cls, flat_config: Mapping[str, Any]) -> dict[str, str]:
        """Labels a built-in system's runs in the figures of accuracy by layer.

        Args:
          flat_config: A stored run's config, by dotted key.

        Returns:
          The labels of the run's "classifier" and "pooling". If empty, the run's name is used.
        """
        return {}

    @property
    def feature_key(self) -> Mapping[str, Any] | None:
        """The feature cache's key: JSON of the settings and weights that affect `extract`.

        None disables the cache. The default is safe, but shares no features between runs whose
        system settings differ.
        """
        from asc_jax.storage.weights import hash_tree

        common_keys = ("name", "data", "protocol", "fusion")
        settings = {
            key: value for key, value in self.config.to_dict().items() if key not in common_keys
        }
        assets_hash = hash_tree(self.assets)
        return {"config": settings, "assets": assets_hash, "keeps_level": self.keeps_level}

    @property
    def keeps_level(self) -> bool:
        """Whether the features depend on a clip's absolute level.

        This is `config.keep_level`, or True if the config has no such key. If it is None, the level
        is kept only under the papers' protocol. For a system that leaves level normalisation to
        input conditioning, `conditioning` determines it.
        """
        if self.max_segment_s and not self.normalises_level:
            return not (self.conditioning and self.conditioning.normalise_level)
        keep_level = self.config.get("keep_level", True)
        return self.config.protocol.tune_on == "test" if keep_level is None else keep_level

    @property
    def segment_samples(self) -> int:
        """The samples per pooled segment: the training clips' length, up to `max_segment_s`."""
        segment_s = self.conditioning.segment_s if self.conditioning else self.max_segment_s
        return round(segment_s * self.rate_hz)

    def with_conditioning(self, conditioning: Conditioning | None) -> Self:
        """Returns a shallow copy of this system for conditioned input.

        Args:
          conditioning: A fold's input conditioning, or None for unconditioned input.

        Returns:
          The system with that `conditioning`. Equal values share one copy.
        """
        if conditioning == self.conditioning:
            return self
        copies = vars(self).setdefault("_conditioned_copies", {})
        if conditioning not in copies:
            copies[conditioning] = system = copy.copy(self)
            system.conditioning = conditioning
            # Cached properties, such as jitted methods, are bound to the original.
            for name in vars(self):
                if isinstance(getattr(type(self), name, None), functools.cached_property):
                    delattr(system, name)
        return copies[conditioning]

    @abc.abstractmethod
    def extract(self, blocks: Iterable[np.ndarray]) -> Features:
        """Computes one clip's features. Called from several threads, and may be `batchable`.

        Args:
          blocks: The clip's consecutive float32 `[samples, channels]` blocks at `rate_hz`, with
            full scale at 1. They are of any size, total at least one sample, and iterate once.

        Returns:
          Arrays by name, which are cached under `feature_key`.
        """

    def extract_views(
        self, blocks: Iterable[np.ndarray], rng: np.random.Generator
    ) -> list[Features]:
        """Computes the features of augmented copies of one training clip.

        Args:
          blocks: As for `extract`.
          rng: Seeded with `config.seed` and the hash of the clip's audio.

        Returns:
          The features of `views` copies, for example with other gains or microphones.
        """
        return []

    def extract_to_embed(self, blocks: Iterable[np.ndarray]) -> Features:
        """Computes the features from which `Model.embed` and `asc-jax embed` derive embeddings.

        Args:
          blocks: As for `extract`. An override receives them without input conditioning.

        Returns:
          One clip's input to `embed`. By default, the output of `extract`.
        """
        return self.extract(blocks)

    @abc.abstractmethod
    def fit(self, task: Task) -> Fitted:
        """Trains a model. Called for each fold's first fit and for its refit.

        Args:
          task: All data that the fit may use.

        Returns:
          The trained arrays, the names of the members, and the training history.
        """

    def score(self, arrays: Tree, clips: Sequence[Features]) -> np.ndarray:
        """Classifies clips. By default, calls `pure_score` on each.

        Args:
          arrays: `Fitted.arrays`.
          clips: The output of `extract` for each clip. No clip's result may depend on another.

        Returns:
          Probabilities, `[members, clips, classes]`.
        """
        arrays = jax.device_put(arrays)
        return np.stack([self.jitted_score(arrays, features) for features in clips], axis=1)

    def embed(self, arrays: Tree | None, clips: Sequence[Features]) -> dict[str, np.ndarray]:
        """Computes embeddings. Optional.

        Args:
          arrays: `Fitted.arrays`, or None for embeddings that need no training.
          clips: The output of `extract_to_embed` for each clip.

        Returns:
          One `[clips, width]` array per member.
        """
        raise UserError(
            f"config.system={self.config.system!r} has no embedding. Implement System.embed, or "
            "use another system."
        )

    def describe(self, features: Features) -> Mapping[str, Array]:
        """Computes one clip's input to the out-of-distribution detector, without trained arrays.

        Optional. Without it the detector uses `embed`, which is slower.

        Args:
          features: The output of `extract` (NumPy) or of `pure_extract` (JAX).

        Returns:
          `[width]` vectors by name. The sorted names order the columns of saved detectors.
        """
        raise NotImplementedError

    def score_and_embed(
        self, arrays: Tree, clips: Sequence[Features]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Runs `score` and `embed`. Override it if the scores are computed from the embeddings.

        Args:
          arrays: `Fitted.arrays`.
          clips: The output of `extract` for each clip.

        Returns:
          Probabilities, `[members, clips, classes]`, and one `[clips, width]` array per member.
        """
        return self.score(arrays, clips), self.embed(arrays, clips)

    def pure_embed(self, arrays: Tree, features: Features) -> Mapping[str, Array]:
        """Computes `embed` for one clip as a pure JAX function. Only export needs it.

        Args:
          arrays: `Fitted.arrays`.
          features: The output of `pure_extract`.

        Returns:
          One `[1, width]` array per member.
        """
        return self.embed(arrays, [features])

    def pure_extract(self, wave: jax.Array, sample_count: Array | None = None) -> Features:
        """Computes `extract` as a pure JAX function, for `Model.apply` and export. Optional.

        Args:
          wave: The waveform of a complete clip at `rate_hz`, `[samples, channels]`.
          sample_count: The number of valid samples; later ones are padding. Passed only under
            input conditioning.

        Returns:
          The input to `pure_score`.
        """
        raise UserError(
            f"config.system={self.config.system!r} has no pure_extract, which Model.apply "
            "requires. Implement System.pure_extract, or use Model.predict."
        )

    def pure_score(self, arrays: Tree, features: Features) -> jax.Array:
        """Classifies one clip as a pure JAX function.

        Args:
          arrays: `Fitted.arrays`.
          features: The output of `pure_extract`, or of `extract` if `score` is not overridden.

        Returns:
          Probabilities, `[members, classes]`.
        """
        raise UserError(
            f"config.system={self.config.system!r} has no pure_score, which Model.apply requires. "
            "Implement System.pure_score, or use Model.predict."
        )

    @functools.cached_property
    def jitted_extract(self) -> Callable[..., tuple[Features, Array]]:
        """Resampling, conditioning and `pure_extract`, compiled. Also returns the valid seconds."""

        def extract_features(
            waveform: jax.Array, input_rate_hz: int = self.rate_hz
        ) -> tuple[Features, Array]:
            if self.conditioning is None:
                waveform = resample_waveform(waveform, input_rate_hz, self.rate_hz)
                return self.pure_extract(waveform), np.float32(len(waveform) / self.rate_hz)
            waveform, sample_count = condition_waveform(
                waveform, self.conditioning, self.rate_hz, input_rate_hz
            )
            return self.pure_extract(waveform, sample_count), sample_count / self.rate_hz

        return jax.jit(extract_features, static_argnums=1)

    @functools.cached_property
    def jitted_score(self) -> Callable[[Tree, Features], jax.Array]:
        """`pure_score`, compiled."""
        return jax.jit(self.pure_score)
