"""The backbone interface, its registry, and the pretrained Flax modules."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from ml_collections import ConfigDict

from asc_jax import configs
from asc_jax.errors import require_choice
from asc_jax.plugins import Registry
from asc_jax.storage.files import Tree

if TYPE_CHECKING:
    import flax.linen as nn


class Backbone(Protocol):
    """A pretrained feature extractor, constructed as `factory(config.backbone, weights)`.

    For training, `weights` is None. For a loaded model it is the saved `Backbone.weights`, and the
    factory must access no file and no network.

    To support `Model.apply` and export, also implement `pure_pool(wave, pooling)`: `pool` as a pure
    JAX function of a complete `[samples, channels]` waveform.

    The factory may have an attribute `non_parameter_keys`: the keys of `weights` that a model's
    parameter count excludes, such as a filter bank. A backbone with a layer output "logits" may
    have `class_names`, one per logit, which the report of `scenes` lists.
    """

    @property
    def rate_hz(self) -> int:
        """The sample rate of the audio that `pool` receives."""

    @property
    def taps(self) -> Mapping[str, int]:
        """The name and the number of feature maps of each layer output, in order of depth."""

    @property
    def weights(self) -> Tree:
        """Nested dicts of the arrays to save with a model."""

    @property
    def identity(self) -> Mapping[str, Any]:
        """JSON of the settings and a hash of the weights. It is part of the feature cache's key."""

    @property
    def notices(self) -> tuple[str, ...]:
        """Sentences that every output must include."""

    def pool(self, blocks: Iterable[np.ndarray], pooling: str) -> dict[str, np.ndarray]:
        """Pools one clip's layer outputs over time. Called from several threads.

        Args:
          blocks: The clip's consecutive float32 `[samples, channels]` blocks at `rate_hz`.
          pooling: "sum", "max" or "mean_std".

        Returns:
          A float32 vector for each name in `taps`: `[maps]`, or `[2 * maps]` for "mean_std".
        """


type BackboneFactory = Callable[[ConfigDict, Tree | None], Backbone]

BACKBONES = Registry[BackboneFactory](
    "backbone",
    "config.backbone.name",
    {
        "soundnet": "asc_jax.backbones.soundnet:SoundNetBackbone",
        "whisper": "asc_jax.backbones.whisper:WhisperBackbone",
        "yamnet": "asc_jax.backbones.yamnet:YamnetBackbone",
        "ast": "asc_jax.backbones.ast:AstBackbone",
        "onnx": "asc_jax.backbones.onnx_encoder:OnnxBackbone",
    },
)
_LOADED_BACKBONES = weakref.WeakValueDictionary[Hashable, Backbone]()


def register_backbone(name: str, factory: BackboneFactory) -> None:
    """Registers a backbone in this process.

    Args:
      name: The value of `config.backbone.name` that selects it. It must not be a built-in name.
      factory: A class or function, called as `factory(config.backbone, weights)`.
    """
    BACKBONES.register_component(name, factory)


def load_backbone(config: ConfigDict, weights: Tree | None = None) -> Backbone:
    """Constructs a built-in, registered or installed backbone.

    Args:
      config: The `config.backbone` section, such as `configs.backbone.get_config("yamnet")`.
      weights: A saved model's `Backbone.weights`. If None, they are loaded as `config` specifies.

    Returns:
      The backbone that `config.name` selects.
    """
    factory = BACKBONES.load_component(config.name)
    if weights is None:
        return factory(config, None)
    # A fusion's component models share equal `weights`, so the key excludes `config.weights`.
    key = id(factory), id(weights), repr({**config, "weights": None})
    backbone = _LOADED_BACKBONES.get(key)
    if backbone is None or backbone.weights is not weights:
        backbone = factory(config, weights)
        with contextlib.suppress(TypeError):  # A tuple, for example, has no weak reference.
            _LOADED_BACKBONES[key] = backbone
    return backbone


# Flax is slow to import, and without the quotes `inspect.signature` would need it.
def pretrained(name: str, weights: str | Path | None = None) -> tuple["nn.Module", Tree]:  # noqa: UP037
    """Loads a built-in pretrained network as a Flax module, for use in other programs.

    Args:
      name: "ast", "soundnet", "whisper" or "yamnet".
      weights: As `config.backbone.weights`. If None, the published weights are downloaded on first
        use.

    Returns:
      The module and its variables. `module.apply(variables, waveform)` maps a mono `[samples]`
      waveform to the layer outputs by name.
    """
    require_choice("name", name, ("ast", "soundnet", "whisper", "yamnet"))
    config = configs.backbone.get_config(name)
    config.weights = str(weights or config.weights)
    backbone: Any = load_backbone(config)
    return backbone.module, backbone.variables
