"""The loss and the penalty that a network minimises, and their registries."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from ml_collections import FrozenConfigDict

from asc_jax.arrays import Array
from asc_jax.data.corpus import format_names
from asc_jax.errors import UserError
from asc_jax.plugins import Registry, explain_plugin_errors
from asc_jax.storage.source_hash import hash_callable
from asc_jax.training import balancing
from asc_jax.training.step import Variables

INITIAL_PARAMS = "initial_params"
"""The constant collection of `Variables` that a penalty receives as its second argument."""

LOSSES = Registry[Callable[[Array, Array], Array]](
    "loss",
    "config.train.loss",
    {
        "cross_entropy": f"{__name__}:compute_cross_entropy",
        "focal": f"{__name__}:compute_focal_loss",
        "sigmoid": f"{__name__}:compute_sigmoid_loss",
    },
    plural="losses",
)
PENALTIES = Registry[Callable[..., Array | float]](
    "penalty",
    "config.train.penalty",
    {
        "none": f"{__name__}:compute_zero_penalty",
        "balancing": "asc_jax.training.balancing:compute_balancing_penalty",
    },
    plural="penalties",
)

_LOSS_CONTRACT = "function(logits, targets) maps two [batch, classes] arrays to [batch] losses"
_PENALTY_CONTRACT = "function(params, initial_params, **config.penalty) returns a scalar"


def register_loss(name: str, function: Callable[[Array, Array], Array]) -> None:
    """Registers a loss in this process, which `config.train.loss = name` then selects.

    Args:
      name: The loss's name in configs. It must not be a built-in name.
      function: A differentiable JAX function from `logits` and `targets`, both `[batch, classes]`,
        to one loss per example, `[batch]`. Each row of `targets` sums to 1, and is one-hot unless
        label smoothing, mixup or a teacher softens it.
    """
    _require_callable("register_loss", name, function, _LOSS_CONTRACT)
    LOSSES.register_component(name, function)


def register_penalty(name: str, function: Callable[..., Array | float]) -> None:
    """Registers a penalty in this process, which `config.train.penalty = name` then selects.

    Args:
      name: The penalty's name in configs. It must not be a built-in name.
      function: A differentiable JAX function, called as `function(params, initial_params,
        **config.penalty)`. Both trees are nested dicts of one network's parameters: the current
        ones, and those before the first step. The scalar result is added to the mean loss.
    """
    _require_callable("register_penalty", name, function, _PENALTY_CONTRACT)
    PENALTIES.register_component(name, function)


def compute_cross_entropy(logits: Array, targets: Array) -> Array:
    import optax

    return optax.softmax_cross_entropy(logits, targets)


def compute_focal_loss(logits: Array, targets: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(logits)  # Lin et al. (2017), with gamma = 2
    return -(targets * jnp.square(jnp.expm1(log_probabilities)) * log_probabilities).sum(-1)


def compute_sigmoid_loss(logits: Array, targets: Array) -> Array:
    import optax

    return optax.sigmoid_binary_cross_entropy(logits, targets).sum(axis=-1)


def compute_zero_penalty(params: Variables, initial_params: Variables) -> float:
    return 0.0


class _TrainSection(Protocol):
    @property
    def loss(self) -> str: ...
    @property
    def penalty(self) -> str: ...


def get_criterion_plugins(train: _TrainSection) -> dict[Registry[Any], str]:
    """Returns the entries of `System.get_training_plugins` for the loss and the penalty."""
    return {LOSSES: train.loss, PENALTIES: train.penalty}


def drop_initial_params(variables: Variables) -> Variables:
    """Reverses `Criterion.add_initial_params`, which leaves the network's collections."""
    return {name: collection for name, collection in variables.items() if name != INITIAL_PARAMS}


class Criterion(NamedTuple):
    """A loss and a penalty. It is hashable, so it can be a static argument of a training step."""

    loss_name: str = "cross_entropy"
    penalty_name: str = "none"
    options: FrozenConfigDict = FrozenConfigDict()  # the penalty's keyword arguments
    loss: Callable[[Array, Array], Array] = compute_cross_entropy
    penalty: Callable[..., Array | float] = compute_zero_penalty
    # Prevents the reuse of a compiled step after a helper is redefined, as in a notebook.
    code_hashes: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, train: _TrainSection, options: Mapping[str, Any]) -> Self:
        """Validates the names in `config.train`, and `options` against the penalty's signature."""
        loss, penalty = LOSSES.load_component(train.loss), PENALTIES.load_component(train.penalty)
        signature = inspect.signature(penalty)
        try:
            signature.bind(None, None, **options)
        except TypeError as error:
            raise UserError(
                f"config.penalty has the keys {sorted(options)}, which do not fit the penalty "
                f"{train.penalty!r} with the parameters ({', '.join(signature.parameters)}): "
                f"{error}. A penalty's {_PENALTY_CONTRACT}."
            ) from None
        code_hashes = hash_callable(loss), hash_callable(penalty)
        if not (isinstance(loss, Hashable) and isinstance(penalty, Hashable)):
            loss, penalty = functools.partial(loss), functools.partial(penalty)
        return cls(train.loss, train.penalty, FrozenConfigDict(options), loss, penalty, code_hashes)

    def add_initial_params(self, variables: Variables) -> Variables:
        """Returns `variables` with the part of their "params" that the penalty needs as initial."""
        params = variables["params"]
        if self.penalty_name == "none":
            return variables
        if self.penalty_name == "balancing":  # All layers would enlarge a checkpoint by half.
            name = self.options.get("layer", balancing.DEFAULT_LAYER).partition("/")[0]
            params = {name: params[name]} if name in params else {}
        return variables | {INITIAL_PARAMS: params}

    def compute_losses(self, logits: Array, targets: Array) -> Array:
        """Returns `[batch]` losses. `targets` is `[batch, classes]`, or `[batch]` class indices."""
        import optax

        if targets.ndim == 1:
            if self.loss_name == "cross_entropy":
                return optax.softmax_cross_entropy_with_integer_labels(logits, targets)
            targets = jax.nn.one_hot(targets, logits.shape[-1])
        with explain_plugin_errors(f"the loss {self.loss_name!r}", f"A loss's {_LOSS_CONTRACT}."):
            losses = self.loss(logits, targets)
            _require_shape(losses, logits.shape[:1])
        return losses

    def compute_penalty(self, variables: Variables) -> Array | float:
        """Returns the penalty of "params". `variables` must come from `add_initial_params`."""
        params, initial_params = variables["params"], variables.get(INITIAL_PARAMS)
        contract = f"A penalty's {_PENALTY_CONTRACT}. params has the keys {format_names(params)}."
        with explain_plugin_errors(f"the penalty {self.penalty_name!r}", contract):
            penalty = self.penalty(params, initial_params, **self.options)
            _require_shape(penalty, ())
        return penalty


def _require_shape(value: Any, expected_shape: tuple[int, ...]) -> None:
    if not jnp.isscalar(value) and not hasattr(value, "shape"):
        raise UserError(f"it returns a {type(value).__name__}, not an array")
    if (shape := jnp.shape(value)) != expected_shape:
        raise UserError(f"it returns the shape {list(shape)}, not {list(expected_shape)}")


def _require_callable(caller_name: str, name: str, function: object, contract: str) -> None:
    if not callable(function):
        raise UserError(
            f"{caller_name}({name!r}, function): function is a {type(function).__name__}. "
            f"Pass a callable, where {contract}."
        )
