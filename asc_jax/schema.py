"""The config sections, each declared once with its keys, types, defaults and valid values.

A section is a frozen dataclass or a named tuple, whose fields may be sections themselves:

    epochs: Annotated[int, Range(1, 1000)] = 30            # inclusive bounds
    kind: Literal["mlp", "resnet"] = "mlp"                 # choices
    rank: int | None = None                                # an ml_collections placeholder
    loss: Annotated[str, IfMissing("nll")] = "focal"       # a key that older formats lack

The files in `configs/` call `build_section`, and the systems `check_section` and `read_section`.
This module imports no JAX, so that loading a config stays fast.
"""

import functools
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin

from asc_jax.errors import IfMissing, Range, UserError, require_choice, require_range

if TYPE_CHECKING:
    from ml_collections import ConfigDict

type SectionValues = ConfigDict | Mapping[str, Any]


type PenaltyOptions = Mapping[str, Any]
"""`config.penalty`: the keyword arguments of the function that `config.train.penalty` names."""


class _Field(NamedTuple):
    name: str
    value_type: Any
    metadata: dict[type, Any]  # its `Range` and its `IfMissing`, by class


def build_section(*sections: object) -> ConfigDict:
    """Returns the fields of `sections` as one `ConfigDict`. None becomes a typed placeholder."""
    from ml_collections import config_dict

    config = config_dict.ConfigDict()
    for section in sections:
        for name, value_type, _ in _list_fields(cast(type, type(section))):
            value = getattr(section, name)
            if value is None:
                value = config_dict.placeholder(get_args(value_type)[0])
            config[name] = build_section(value) if is_dataclass(value) else value
    return config


def read_section[T](section_type: type[T], values: SectionValues) -> T:
    """Returns `values` as a `section_type`. A missing key without `IfMissing` raises `KeyError`."""
    arguments: dict[str, Any] = {}
    for name, value_type, metadata in _list_fields(cast(type, section_type)):
        is_missing = IfMissing in metadata and name not in values
        value = metadata[IfMissing].value if is_missing else values[name]
        if isinstance(value_type, type) and is_dataclass(value_type):
            value = read_section(value_type, value)
        arguments[name] = tuple(value) if isinstance(value, list) else value  # JSON has no tuples
    return section_type(**arguments)


def check_section(section_type: type, values: SectionValues, prefix: str = "config") -> None:
    """Raises `UserError` for the first invalid value. `prefix` is the section's dotted key."""
    section: object = read_section(section_type, values)
    for name, value_type, metadata in _list_fields(section_type):
        key, value = f"{prefix}.{name}", getattr(section, name)
        if is_dataclass(value):
            check_section(value_type, asdict(cast(Any, value)), key)
        elif get_origin(value_type) is Literal:
            require_choice(key, value, get_args(value_type))
        elif Range in metadata and not (value is None and NoneType in get_args(value_type)):
            low, high = metadata[Range]
            numbers = value if isinstance(value, tuple) else (value,)
            if not numbers or not all(isinstance(number, int | float) for number in numbers):
                raise UserError(f"{key} is {value!r}; it needs one or more numbers, such as (3,4).")
            high = getattr(section, high) if isinstance(high, str) else high
            for number in numbers:
                require_range(key, number, low, high)


@functools.cache
def _list_fields(section_type: type) -> list[_Field]:
    fields = []
    for name, hint in typing.get_type_hints(section_type, include_extras=True).items():
        value_type, *metadata = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        fields.append(_Field(name, value_type, {type(marker): marker for marker in metadata}))
    return fields


# Sections of every config. `data.corpus.DataOptions` declares the other keys of `config.data`.


@dataclass(frozen=True)
class DataSource:
    """The keys of `config.data` that select the data sets and folds."""

    source: str = "synthetic-sites"
    evaluation: str = ""  # a held-out evaluation set
    folds: tuple[int, ...] = ()  # empty selects all folds


@dataclass(frozen=True)
class EvaluationProtocol:
    """`config.protocol`: model selection and the refit."""

    tune_on: Literal["tuning", "test"] = "tuning"  # "tuning" is the validation set
    refit: bool = True
    single_model: bool = False


@dataclass(frozen=True)
class ScoreFusion:
    """`config.fusion`: how the members' scores are combined."""

    rule: Literal["sum", "vote", "learned"] = "sum"


@dataclass(frozen=True)
class BaseConfig:
    """The keys of every config, except `config.data`."""

    name: str = ""
    system: str = ""
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0
    protocol: EvaluationProtocol = EvaluationProtocol()
    fusion: ScoreFusion = ScoreFusion()


# `config.features`. The defaults are those of Kaldi's front end.


@dataclass(frozen=True)
class FrontEnd:
    """The keyword arguments of `features.spectral.log_mel`."""

    rate_hz: Annotated[int, Range(4000, 192_000)] = 44_100
    window_ms: Annotated[float, Range(5, 1000)] = 25.0
    shift_ms: Annotated[float, Range(1, "window_ms")] = 10.0
    bands: Annotated[int, Range(2, 512)] = 40
    noise_floor_lsb: Annotated[float, Range(0)] = 1.0


@dataclass(frozen=True)
class CepstralFrontEnd(FrontEnd):
    """`config.features` for systems that also compute MFCCs."""

    cepstra: Annotated[int, Range(1, "bands")] = 20


# `config.backbone`, whose keys depend on `backbone.name`.


@dataclass(frozen=True)
class BackboneOptions:
    """`config.backbone`: the pretrained network and its weights."""

    name: str
    weights: str = ""  # empty selects the published weights


@dataclass(frozen=True)
class SoundNetOptions(BackboneOptions):
    """`config.backbone` for SoundNet, which accepts any sample rate."""

    rate_hz: Annotated[int, Range(1000, 192_000)] = 44_100


@dataclass(frozen=True)
class AstOptions(BackboneOptions):
    """`config.backbone` for the Audio Spectrogram Transformer."""

    frame_count: int | None = None  # per window. None selects the checkpoint's, which is the limit.


@dataclass(frozen=True)
class OnnxOptions(BackboneOptions):
    """`config.backbone` for an ONNX encoder, whose file is `weights`."""

    rate_hz: Annotated[int | None, Range(4000, 192_000)] = None  # required, except for Whisper
    outputs: tuple[str, ...] = ()  # empty selects the graph's floating-point outputs
    feature_axes: tuple[int, ...] = ()  # one for all outputs, or one for each. Empty infers them.
    front_end: Literal["none", "standardise", "whisper"] = "none"
    inputs: tuple[str, ...] = ()  # "NAME=audio", "NAME=length" or "NAME=NUMBER"
    window_s: Annotated[float, Range(0.1, 60)] = 10.0  # unless the graph declares a fixed length
    fixed_length: bool = False  # whether every input must have the length `window_s`


# Systems 1 to 4 of Jung et al. (2017). `systems.sizes.choose` fills in the fields that are None.


@dataclass(frozen=True)
class DualInputFeatures(CepstralFrontEnd):
    """`config.features`: the front end and the context window."""

    context: Annotated[int, Range(0, 500)] = 22  # frames on each side of the centre frame


@dataclass(frozen=True)
class LdaOptions:
    """`config.lda`: the projection of the log mel frames."""

    outputs: Annotated[int, Range(1)] = 10  # at most `features.bands`
    shrinkage: Annotated[float, Range(1e-6)] = 1e-3


@dataclass(frozen=True)
class UbmOptions:
    """`config.ubm`: the universal background model."""

    components: Annotated[int | None, Range(1, 8192)] = None
    variance_floor: Annotated[float | None, Range(1e-6, 1)] = None
    iterations: Annotated[int, Range(1)] = 20
    max_frames: Annotated[int, Range(1000)] = 750_000


@dataclass(frozen=True)
class IvectorOptions:
    """`config.ivector`: the total variability model."""

    rank: Annotated[int | None, Range(2, 1000)] = None
    iterations: Annotated[int, Range(1)] = 10


@dataclass(frozen=True)
class DualInputNetwork:
    """`config.network`: the MLP or ResNet of each channel."""

    kind: str = "mlp"  # or "resnet", or a registered network
    inputs: Literal["both", "mel", "ivector"] = "both"
    width: Annotated[int, Range(1)] = 512
    layers: Annotated[int, Range(1)] = 4  # of the MLP
    blocks: Annotated[int, Range(1)] = 20  # of the ResNet
    first_dropout: Annotated[float, Range(0, 0.99)] = 0.2
    dropout: Annotated[float, Range(0, 0.99)] = 0.5
    norm_momentum: Annotated[float, Range(0, 0.9999)] = 0.9
    score_stride: Annotated[int, Range(1)] = 10  # one in this many frames is scored


@dataclass(frozen=True)
class BalancingOptions:
    """`config.balancing`: the arguments of `training.balancing.balancing_cost`."""

    alpha: Annotated[float, Range(0)] = 0.0
    beta: Annotated[float, Range(0)] = 0.0
    signed_scale: bool = False


@dataclass(frozen=True)
class DualInputTraining:
    """`config.train`: SGD, the learning-rate schedule, duplication and input noise."""

    epochs: Annotated[int, Range(1, 100_000)] = 30
    pretrain_share: Annotated[float, Range(0, 1)] = 0.25  # of the epochs, with the i-vector masked
    duplication: bool = False
    frame_share: Annotated[float, Range(1e-6)] = 0.1  # the fraction of frames sampled per epoch
    min_steps: Annotated[int, Range(1)] = 50  # per epoch
    batch_size: Annotated[int, Range(2)] = 256
    rate: Annotated[float | None, Range(1e-12)] = None  # the initial learning rate
    ivector_noise: Annotated[float | None, Range(0)] = None
    frame_noise: Annotated[float | None, Range(0)] = None
    momentum: Annotated[float, Range(0, 0.9999)] = 0.9
    weight_decay: Annotated[float, Range(0)] = 1e-4
    patience: Annotated[int, Range(1)] = 3
    rate_divisor: Annotated[float, Range(1)] = 5.0
    rate_drops: Annotated[int, Range(0)] = 4
    stop_converged: Annotated[bool, IfMissing(False)] = True  # at a second consecutive plateau
    warm_refit: Annotated[bool, IfMissing(False)] = True  # the refit continues from the first fit
    mixed_precision: bool = False
    loss: Annotated[str, IfMissing("cross_entropy")] = "cross_entropy"  # or any registered loss
    penalty: Annotated[str, IfMissing("balancing")] = "balancing"  # or any registered penalty


@dataclass(frozen=True)
class DualInputConfig:
    """The sections of `configs/sys1.py` to `sys4.py`."""

    features: DualInputFeatures
    lda: LdaOptions
    ubm: UbmOptions
    ivector: IvectorOptions
    network: DualInputNetwork
    balancing: BalancingOptions
    train: DualInputTraining
    penalty: Annotated[PenaltyOptions, IfMissing({})] = field(default_factory=dict)


# The network system: a Flax module on windows of log mel frames.


@dataclass(frozen=True)
class NetworkOptions:
    """`config.network`: the module and its input window."""

    name: str = "mobile"  # a built-in or registered network
    window_s: Annotated[float, Range(0.1, 60)] = 1.28
    dtype: Literal["float16", "float32"] = "float16"  # of the stored variables


@dataclass(frozen=True)
class NetworkTraining:
    """`config.train`: the optimiser, the learning-rate schedule and the loss."""

    epochs: Annotated[int, Range(1, 100_000)] = 32
    min_steps: Annotated[int, Range(1, 100_000)] = 32  # per epoch
    batch_size: Annotated[int, Range(2, 65_536)] = 32
    optimiser: Literal["muon", "adamw", "lion", "sgd"] = "muon"
    learning_rate: Annotated[float, Range(0)] = 0.005
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_share: Annotated[float, Range(0, 0.9)] = 0.1
    weight_decay: Annotated[float, Range(0)] = 0.2
    loss: str = "cross_entropy"  # or "focal", "sigmoid", or a registered loss
    penalty: Annotated[str, IfMissing("none")] = "none"  # or any registered penalty
    label_smoothing: Annotated[float, Range(0, 0.5)] = 0.0


@dataclass(frozen=True)
class Augmentation:
    """`config.augment`: the functions of `training.augment`. 0 disables each."""

    microphones: Annotated[float, Range(0, 1)] = 0.7  # probability per example
    mixup: Annotated[float, Range(0, 100)] = 0.0  # alpha of the beta distribution
    freq_mixstyle: Annotated[float, Range(0, 1)] = 0.0  # probability per example
    mask_frames: Annotated[int, Range(0)] = 0  # maximum mask width
    mask_bands: Annotated[int, Range(0)] = 32


NO_AUGMENTATION = Augmentation(microphones=0.0, mask_bands=0)


@dataclass(frozen=True)
class Distillation:
    """`config.distil`: knowledge distillation from `config.teacher`."""

    weight: Annotated[float, Range(0, 1)] = 0.5  # of the teacher's targets, on labelled clips
    temperature: Annotated[float, Range(0.1, 100)] = 2.0
    unlabelled: str = ""
    mixtures: Annotated[int, Range(0, 1_000_000)] = 4000
    unlabelled_share: Annotated[float, Range(0.01, 0.99)] = 0.5


@dataclass(frozen=True)
class NetworkConfig:
    """The sections of `configs/mobile.py`."""

    features: FrontEnd
    network: NetworkOptions
    train: NetworkTraining
    augment: Augmentation
    distil: Distillation
    penalty: Annotated[PenaltyOptions, IfMissing({})] = field(default_factory=dict)


# A pretrained network with a new head. The defaults are those of `soundnet_end_to_end`.


@dataclass(frozen=True)
class EndToEndOptions:
    """`config.end_to_end`: the head and its input segments."""

    fine_tune: bool = True
    hidden_units: Annotated[int, Range(0, 65_536)] = 256  # 0 selects a linear head
    dropout: Annotated[float, Range(0, 0.95)] = 0.3
    segment_s: Annotated[float, Range(0.1, 60)] = 3.0
    layers: Annotated[tuple[str, ...], IfMissing(("conv7",))] = ("conv7",)  # empty selects all
    pooling: Annotated[Literal["mean", "mean_std"], IfMissing("mean")] = "mean"


@dataclass(frozen=True)
class EndToEndTraining:
    """`config.train`: Adam with a cosine decay."""

    epochs: Annotated[int, Range(1, 100_000)] = 8
    batch_size: Annotated[int, Range(1, 4096)] = 16
    learning_rate: Annotated[float, Range(0)] = 1e-3
    backbone_learning_rate: Annotated[float, Range(0)] = 1e-4  # of its last layer
    layer_decay: Annotated[float, Range(0.01, 1), IfMissing(1.0)] = 1.0  # per layer before that
    frozen_fraction: Annotated[float, Range(0, 0.99), IfMissing(0.0)] = 0.0  # of its layers
    frozen_epochs: Annotated[int | None, Range(1, 100_000), IfMissing(None)] = None
    accumulation_steps: Annotated[int, Range(1, "batch_size"), IfMissing(1)] = 1
    rematerialise: Annotated[bool | None, IfMissing(None)] = None  # None: only transformers
    label_smoothing: Annotated[float, Range(0, 0.5)] = 0.1
    loss: Annotated[str, IfMissing("cross_entropy")] = "cross_entropy"  # or any registered loss
    penalty: Annotated[str, IfMissing("none")] = "none"  # or any registered penalty


@dataclass(frozen=True)
class EndToEndConfig:
    """The schema of `finetune` and `soundnet_end_to_end`, apart from `config.backbone`."""

    end_to_end: EndToEndOptions
    train: EndToEndTraining
    augment: Annotated[Augmentation, IfMissing(asdict(NO_AUGMENTATION))]
    penalty: Annotated[PenaltyOptions, IfMissing({})] = field(default_factory=dict)


# The GMM baseline of DCASE 2016.


@dataclass(frozen=True)
class GmmOptions:
    """`config.gmm`: the Gaussian mixture model of each class."""

    components: Annotated[int, Range(1, 8192)] = 16
    iterations: Annotated[int, Range(1)] = 40
    variance_floor: Annotated[float, Range(1e-6, 1)] = 1e-3
    max_frames: Annotated[int, Range(1000)] = 200_000  # per class


@dataclass(frozen=True)
class BaselineConfig:
    """The sections of `configs/baseline.py`."""

    gmm: GmmOptions
    features: CepstralFrontEnd


# The layer-wise ensemble of Singh et al. (2018). Each classifier's module declares its `Options`.


@dataclass(frozen=True)
class LayerwiseOptions:
    """`config.layerwise`: the pooled layers and their classifier."""

    layers: tuple[str, ...] = ()  # empty selects all layers
    pooling: Literal["sum", "max", "mean_std"] = "sum"
    segment_s: float = 5.0  # from 0.1 to 60, or 0 to pool complete clips
    standardise: bool = False
    recentre: bool = True  # applies to "src" and "dlsi" without `standardise`
    classifier: Literal["svm", "src", "dlsi"] = "svm"
    inner_folds: Annotated[int, Range(2, 20)] = 4


# The scenes system: ridge classifiers on backbone layers and texture.


@dataclass(frozen=True)
class ScenesOptions:
    """`config.scenes`: the segment length, augmentation and cross-validation."""

    segment_s: Annotated[float, Range(1, 30)] = 5.0
    views: Annotated[int, Range(0, 16)] = 6  # augmented copies per training clip
    inner_folds: Annotated[int, Range(2, 10)] = 4
