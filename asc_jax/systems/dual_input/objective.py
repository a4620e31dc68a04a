"""The networks' training cost on sampled frames, and the scores of clips."""

import functools
from dataclasses import asdict, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from asc_jax import devices, schema, shapes
from asc_jax.arrays import Array, get_namespace
from asc_jax.errors import UserError
from asc_jax.models.layers import FIRST_LAYER_NAME
from asc_jax.models.mlp import Mlp
from asc_jax.models.networks import NETWORKS, NetworkAdapter
from asc_jax.models.resnet import ResNet
from asc_jax.systems.dual_input.encoder import CHANNEL_AXES, PackedInputs, gather_inputs
from asc_jax.training.criterion import Criterion, drop_initial_params
from asc_jax.training.duplication import clip_copies
from asc_jax.training.step import Objective, Variables

_BYTES_PER_SCORED_FRAME = 2**14
_MIN_SCORING_BATCH_SIZE = 256

BUILTIN_KINDS = ("mlp", "resnet")

type FrameClassifier = Mlp | ResNet | NetworkAdapter


def build_network(options: schema.DualInputNetwork, class_count: int) -> FrameClassifier:
    if options.kind == "resnet":
        return ResNet(class_count, options.width, options.blocks, options.norm_momentum)
    if options.kind == "mlp":
        rates = options.first_dropout, options.dropout
        return Mlp(class_count, options.width, options.layers, *rates, options.norm_momentum)
    if options.kind not in NETWORKS.list_plugin_names():
        key = "config.network.kind"
        raise UserError(NETWORKS.format_unknown_name(options.kind, key, BUILTIN_KINDS))
    return NetworkAdapter(options.kind, NETWORKS.load_component(options.kind), class_count)


def build_criterion(
    config: schema.DualInputConfig, first_layer: str | None = FIRST_LAYER_NAME
) -> Criterion:
    """Returns the loss and the penalty. The balancing cost's options are `config.balancing`."""
    train = config.train
    if train.penalty != "balancing":
        return Criterion.from_config(train, config.penalty)
    if config.penalty:
        raise UserError(
            f"config.penalty.{min(config.penalty)} has no effect on the balancing cost. Set "
            "config.balancing instead, or select another function with config.train.penalty."
        )
    if not (config.balancing.alpha or config.balancing.beta):
        return Criterion.from_config(replace(train, penalty="none"), {})
    if first_layer is None:
        raise UserError(
            f"the balancing cost cannot identify the first layer of {config.network.kind!r}. "
            f"Name that dense layer {FIRST_LAYER_NAME!r}, or set config.train.penalty=none."
        )
    return Criterion.from_config(train, asdict(config.balancing) | {"layer": first_layer})


def find_first_kernel(params: Variables, input_width: int) -> dict[str, Array]:
    """Returns `{path: kernel}` of the layer "first", or else of the only one with these inputs."""
    kernels = {
        path.removesuffix("/kernel"): array
        for path, array in traverse_util.flatten_dict(params, sep="/").items()
        if path.endswith("/kernel") and array.ndim == 3  # [channels, inputs, hidden]
    }
    if FIRST_LAYER_NAME in kernels:
        return {FIRST_LAYER_NAME: kernels[FIRST_LAYER_NAME]}
    kernels = {path: kernel for path, kernel in kernels.items() if kernel.shape[1] == input_width}
    return kernels if len(kernels) == 1 else {}


class Hyperparameters(NamedTuple):
    """The static arguments of the training step. Changing one triggers a compilation."""

    network: FrameClassifier
    criterion: Criterion = Criterion()
    context: int = schema.DualInputFeatures.context
    batch_size: int = schema.DualInputTraining.batch_size
    momentum: float = schema.DualInputTraining.momentum
    weight_decay: float = schema.DualInputTraining.weight_decay

    @classmethod
    def from_config(cls, config: schema.DualInputConfig, class_count: int) -> Self:
        network, train = build_network(config.network, class_count), config.train
        if not isinstance(network, NetworkAdapter):
            network = network.clone(mixed_precision=train.mixed_precision, fast_gradients=True)
        return cls(
            network,
            build_criterion(config),
            config.features.context,
            train.batch_size,
            train.momentum,
            train.weight_decay,
        )


# The cost and its optimiser.


def cost(
    hyperparameters: Hyperparameters, variables: Variables, batch: tuple[Array, Array], key: Array
) -> tuple[Array, Variables]:
    """Computes one channel's training cost: Jung et al. (2017), equation 1.

    Args:
      hyperparameters: The network, the loss and the penalty.
      variables: The network's collections, and the "initial_params" that the penalty needs.
      batch: Inputs, `[batch, inputs]`, and class indices, `[batch]`.
      key: The PRNG key for dropout.

    Returns:
      The mean loss plus the penalty, by default the cross-entropy plus `balancing.balancing_cost`;
      and the updated collections, such as "batch_stats".
    """
    (inputs, labels), criterion = batch, hyperparameters.criterion
    network_variables = drop_initial_params(variables)
    logits, updated_collections = hyperparameters.network.apply(
        network_variables,
        inputs,
        training=True,
        rngs={"dropout": key},
        mutable=[name for name in network_variables if name != "params"],
    )
    loss = criterion.compute_losses(logits, labels).mean()
    return loss + criterion.compute_penalty(variables), dict(updated_collections)


@functools.cache
def build_objective(hyperparameters: Hyperparameters) -> Objective:
    """Returns Nesterov SGD on `cost`, with weight decay on the kernels, vmapped over channels."""
    import optax

    def mask_kernels(params: Variables) -> Variables:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    return Objective(
        loss=functools.partial(cost, hyperparameters),
        optimiser=optax.chain(
            optax.add_decayed_weights(hyperparameters.weight_decay, mask_kernels),
            optax.sgd(1.0, hyperparameters.momentum, nesterov=True),
        ),
        draw=functools.partial(sample_batch, hyperparameters),
        member_axes=EpochData(CHANNEL_AXES, None, 0, 0, None, None, None),
    )


def init_variables(network: FrameClassifier, keys: Array, input_width: int) -> Variables:
    """Initialises one network per key, stacked along a leading axis."""
    # On an accelerator, jit unrolls the random number generator in every layer, which takes
    # longer to compile than the training step. Without jit, layers of one shape share a program.
    is_cpu = jax.default_backend() == "cpu"
    return (_jitted_init_networks if is_cpu else _init_networks)(network, keys, input_width)


def _init_networks(network: FrameClassifier, keys: Array, input_width: int) -> Variables:
    return dict(jax.vmap(lambda key: network.init(key, jnp.zeros((2, input_width))))(keys))


_jitted_init_networks = jax.jit(_init_networks, static_argnames=("network", "input_width"))


# Batches, sampled on the device.


class EpochData(NamedTuple):
    """The arrays that `sample_batch` samples one epoch's batches from."""

    packed_inputs: PackedInputs
    labels: Array  # [clips], -1 for padding
    key_data: Array  # `jax.random.key_data` of one key per channel
    clip_weights: Array  # [channels, clips], integer sampling weights
    ivector_gain: Array  # 0 masks the i-vector during pre-training, and otherwise 1
    ivector_noise_std: Array
    frame_noise_std: Array  # of one offset that is added to every frame of a context window


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, 0))
def plan_epoch_sampling(key: Array, labels: Array, proportions: Array) -> tuple[Array, Array]:
    """Returns each channel's `key_data` and `clip_weights`, given its duplication `proportions`."""
    duplication_key, steps_key = jax.random.split(key)
    multiplicities = clip_copies(duplication_key, labels, proportions)
    clip_weights = multiplicities * compute_oversampling_factors(labels, len(proportions))
    return jax.random.key_data(steps_key), clip_weights


def compute_oversampling_factors(labels: Array, class_count: int) -> Array:
    """Returns per-clip weights that raise each class to at least a quarter of the largest."""
    class_sizes = (labels[:, None] == jnp.arange(class_count)).sum(axis=0)
    return -(-class_sizes.max() // (4 * jnp.maximum(class_sizes, 1)))[labels]


def sample_batch(
    hyperparameters: Hyperparameters, data: EpochData, step_index: Array
) -> tuple[tuple[Array, Array], Array]:
    """Returns one channel's batch of noisy random frames with their labels, and a dropout key."""
    batch_size, context = hyperparameters.batch_size, hyperparameters.context
    key = jax.random.fold_in(jax.random.wrap_key_data(data.key_data), step_index)
    sampling_key, noise_key, dropout_key = jax.random.split(key, 3)
    clip_indices, frame_indices = sample_frame_indices(
        sampling_key, data.clip_weights, data.packed_inputs.lengths, batch_size=batch_size
    )
    frames, ivectors = gather_inputs(
        data.packed_inputs, clip_indices, frame_indices, context=context
    )
    frame_width = data.packed_inputs.frames.shape[1]
    noise = jax.random.normal(noise_key, (batch_size, frame_width + ivectors.shape[1]))
    frames += data.frame_noise_std * jnp.tile(noise[:, :frame_width], 2 * context + 1)
    ivectors += data.ivector_noise_std * noise[:, frame_width:]
    inputs = jnp.concatenate([frames, data.ivector_gain * ivectors], axis=1)
    return (inputs, data.labels[clip_indices]), dropout_key


def sample_frame_indices(
    key: Array, clip_weights: Array, lengths: Array, *, batch_size: int
) -> tuple[Array, Array]:
    """Samples clip indices in proportion to `clip_weights`, and a uniform frame index in each."""
    clip_key, frame_key = jax.random.split(key)
    cumulative_weights = jnp.cumsum(clip_weights)
    offsets = jax.random.randint(clip_key, (batch_size,), 0, cumulative_weights[-1])
    clip_indices = jnp.searchsorted(cumulative_weights, offsets, "right", method="scan_unrolled")
    return clip_indices, jax.random.randint(frame_key, (batch_size,), 0, lengths[clip_indices])


# A clip's score is the mean probability over about every `stride`-th frame, evenly spaced.


def score_clips(
    network: FrameClassifier,
    variables: Variables,
    packed_inputs: PackedInputs,
    *,
    context: int,
    stride: int,
) -> np.ndarray:
    """Returns class probabilities, `[channels, clips, classes]`."""
    lengths = np.asarray(packed_inputs.lengths)
    frame_counts = -(-lengths[lengths > 0] // stride)
    starts = frame_counts.cumsum() - frame_counts
    clip_indices = np.repeat(np.arange(len(frame_counts)), frame_counts)
    ranks = np.arange(len(clip_indices)) - starts[clip_indices]
    frame_indices = _locate_frames(ranks, lengths[clip_indices], stride)
    index_pairs = np.stack([clip_indices, frame_indices], axis=1).astype(np.int32)

    variables = devices.replicate_arrays(variables)
    batch_size = devices.get_batch_size(_BYTES_PER_SCORED_FRAME, min_size=_MIN_SCORING_BATCH_SIZE)
    if 32 * len(index_pairs) <= batch_size:  # a stream's window should not cost a full GPU batch
        batch_size = _MIN_SCORING_BATCH_SIZE
    batch_size *= jax.device_count()

    def score_batch(batch_pairs: np.ndarray) -> Array:
        inputs = _gather_channel_inputs(packed_inputs, devices.shard_arrays(batch_pairs), context)
        return score_frames(network, variables, inputs)

    probabilities = shapes.apply_padded(
        score_batch, [index_pairs], batch_size, output_axis=1, fetch_array=devices.fetch_arrays
    )
    sums = np.add.reduceat(probabilities, starts, axis=1, dtype=np.float64)
    return (sums / frame_counts[:, None]).astype(np.float32)


def pure_score_clip(
    network: FrameClassifier,
    variables: Variables,
    packed_inputs: PackedInputs,
    *,
    context: int,
    stride: int,
) -> Array:
    """Computes `score_clips` as pure JAX for one clip: `[channels, classes]`."""
    ranks = np.arange(-(-packed_inputs.frames.shape[1] // stride), dtype=np.int32)
    frame_indices = _locate_frames(ranks, packed_inputs.lengths, stride)
    index_pairs = get_namespace(packed_inputs.lengths).stack([0 * ranks, frame_indices], axis=1)
    inputs = _gather_channel_inputs(packed_inputs, index_pairs, context)
    is_valid = ranks * stride < packed_inputs.lengths
    return score_frames(network, variables, inputs).mean(axis=1, where=is_valid[:, None])


@functools.partial(jax.jit, static_argnames="network")
def score_frames(network: FrameClassifier, variables: Variables, inputs: Array) -> jax.Array:
    """Maps `[channels, batch, inputs]` to probabilities, `[channels, batch, classes]`."""
    with jax.default_matmul_precision("highest"):
        logits = jnp.asarray(jax.vmap(network.apply)(variables, inputs))
    return jax.nn.softmax(logits)


def _locate_frames(ranks: Array, lengths: Array, stride: int) -> Array:
    """Computes `floor((rank + 0.5) * length / count)` exactly, without overflowing int32."""
    counts, doubled_centres = (lengths + stride - 1) // stride, 2 * ranks + 1
    corrections = (doubled_centres * (counts * stride - lengths) + counts - 1) // counts
    return (doubled_centres * stride - corrections) // 2


# Compiled separately, so that a new size of the packed inputs does not recompile the network.
@functools.partial(jax.jit, static_argnames="context")
def _gather_channel_inputs(
    packed_inputs: PackedInputs, index_pairs: Array, context: int
) -> jax.Array:
    def gather_channel(channel_inputs: PackedInputs) -> jax.Array:
        return jnp.concatenate(
            gather_inputs(channel_inputs, *index_pairs.T, context=context), axis=1
        )

    return jax.vmap(gather_channel, (CHANNEL_AXES,))(packed_inputs)
