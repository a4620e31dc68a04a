"""Registered Linen and NNX modules, run as pure functions of nested dicts of arrays.

Flax is slow to import, so only the functions that need it import it.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
import numpy as np

from asc_jax.arrays import Array
from asc_jax.errors import UserError
from asc_jax.plugins import Registry, explain_plugin_errors

type Collections = dict[str, Any]

_TRAINING_FLAGS = ("training", "train", "is_training")
_INFERENCE_FLAGS = ("deterministic", "use_running_average")
_WIDTH_PARAMETERS = ("bands", "inputs")  # either receives the size of the input's last axis

NetworkFactory = Callable[..., Any]

NETWORKS = Registry[NetworkFactory](
    "network", "config.network.name", {"mobile": "asc_jax.models.mobile:Mobile"}
)


def register_network(name: str, cls: NetworkFactory) -> None:
    """Registers a Linen or NNX module class in this process.

    `config.network.name = name` selects it in `mobile`, where its input `x` is log mel frames,
    `[batch, frames, bands]`. `config.network.kind = name` selects it in Systems 1 to 4, where `x`
    is the dual input, `[batch, inputs]`. `module(x, training)` returns logits, `[batch, N]`, and
    may use dropout and batch statistics.

    Args:
      name: The network's name in configs and saved models.
      cls: The module class, constructed as `cls(classes=N)` in Linen, and as
        `cls(classes=N, bands=B, rngs=rngs)` in NNX. `B` is the size of the last axis of `x`, and
        its parameter may also be named `inputs`.

    Raises:
      UserError: If `cls` is a module instance, or is not callable.
    """
    is_instance = not isinstance(cls, type) and (hasattr(cls, "apply") or hasattr(cls, "eval"))
    if is_instance or not callable(cls):
        raise UserError(
            f"register_network({name!r}, cls): cls is an instance of {type(cls).__name__}. "
            "Pass the module's class, not an instance."
        )
    NETWORKS.register_component(name, cls)


@dataclass(frozen=True)
class NetworkAdapter:
    """A registered module, with the `init` and `apply` of Linen that the systems use.

    Floating-point variables are float32, and their names are percent-encoded: Flax permits slashes
    in names, and a saved model does not.
    """

    name: str
    factory: NetworkFactory
    classes: int

    def init(self, key: Array, inputs: Array) -> Collections:
        """Initialises in training mode, because some modules create their statistics only then."""
        with self._explain_errors(inputs):
            if self._is_nnx:
                from flax import nnx

                variables = _collect_nnx_variables(nnx.state(self._build_module(inputs, key)))
            else:
                module = self._build_module(inputs)
                variables = module.init(key, inputs, **_get_mode_arguments(module, True))
            if not variables.get("params"):
                raise UserError("it has no parameters")
            variables = _convert_variables(variables, _encode_name)
        jax.eval_shape(self.apply, variables, inputs)  # validates the logits before training
        return variables

    def apply(
        self,
        variables: Collections,
        inputs: Array,
        training: bool = False,
        *,
        rngs: Mapping[str, Array] | None = None,
        mutable: list[str] | None = None,
    ) -> Any:
        """Returns the logits and, if `mutable` is given, the updated collections of these names."""
        variables, key = _convert_variables(variables, unquote), rngs["dropout"] if rngs else None
        with self._explain_errors(inputs):
            if self._is_nnx:
                logits, variables = self._apply_nnx(variables, inputs, training, key)
            else:
                module = self._build_module(inputs)
                # Linen derives any other stream from "params".
                streams = {} if key is None else {"dropout": key, "params": key}
                mode_arguments = _get_mode_arguments(module, training)
                logits, variables = module.apply(
                    variables, inputs, rngs=streams, mutable=mutable or [], **mode_arguments
                )
            if getattr(logits, "shape", None) != (len(inputs), self.classes):
                shapes = jax.tree.map(lambda output: list(jnp.shape(output)), logits)
                raise UserError(f"the module's output shape is {shapes}")
        logits = logits.astype(jnp.float32)
        if mutable is None:
            return logits
        return logits, _convert_variables({name: variables[name] for name in mutable}, _encode_name)

    @property
    def _constructor(self) -> Callable[..., Any]:
        constructor = self.factory
        while isinstance(constructor, functools.partial):
            constructor = constructor.func
        return constructor

    @property
    def _is_nnx(self) -> bool:
        if not isinstance(self._constructor, type):
            return "rngs" in self._list_parameters()
        nnx = sys.modules.get("flax.nnx")  # It is slow to import, and any subclass has loaded it.
        return nnx is not None and issubclass(self._constructor, nnx.Module)

    def _list_parameters(self) -> Mapping[str, inspect.Parameter]:
        # The signature of an NNX class is that of its metaclass: (*args, **kwargs).
        constructor: Any = self._constructor
        function = constructor.__init__ if inspect.isclass(self._constructor) else constructor
        return inspect.signature(function).parameters

    def _build_module(self, inputs: Array, key: Array | None = None) -> Any:
        """Constructs the module. `key` is for NNX, which creates the parameters here."""
        arguments: dict[str, Any] = {"classes": self.classes}
        parameters, bound_names = self._list_parameters(), getattr(self.factory, "keywords", ())
        for name in (parameters.keys() & _WIDTH_PARAMETERS).difference(bound_names):
            if key is not None or parameters[name].default is inspect.Parameter.empty:
                arguments[name] = inputs.shape[-1]
        if key is not None:
            from flax import nnx

            arguments["rngs"] = nnx.Rngs(key)
        return self.factory(**arguments)

    def _apply_nnx(
        self, variables: Collections, inputs: Array, is_training: bool, key: Array | None
    ) -> tuple[Any, Collections]:
        from flax import nnx, traverse_util

        graph, state = nnx.split(
            nnx.eval_shape(lambda: self._build_module(inputs, jax.random.key(0)))
        )
        arrays, leaves = traverse_util.flatten_dict(variables), []
        for index, (path, leaf) in enumerate(nnx.to_flat_state(state)):
            # The random streams are derived from `key`, so that a resumed run repeats them.
            if isinstance(leaf, nnx.RngKey):
                value = _derive_keys(key, index + 1, leaf.shape)
            elif isinstance(leaf, nnx.RngCount):
                value = np.zeros(leaf.shape, leaf.dtype)
            else:
                value = arrays.get(_get_nnx_path(path, leaf))
            leaves.append((path, leaf.replace(value) if isinstance(leaf, nnx.Variable) else value))
        module = nnx.merge(graph, nnx.from_flat_state(leaves), copy=True)
        (module.train if is_training else module.eval)()
        arguments: dict[str, Any] = _get_mode_arguments(module, is_training)
        if "rngs" in inspect.signature(module.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(_derive_keys(key, 0, ()))
        logits = module(inputs, **arguments)
        # Variables that the call adds, such as sown intermediates, are dropped.
        updated_arrays = traverse_util.flatten_dict(_collect_nnx_variables(nnx.state(module)))
        return logits, traverse_util.unflatten_dict({path: updated_arrays[path] for path in arrays})

    def _explain_errors(self, inputs: Array) -> Any:
        width_name = "bands" if inputs.ndim == 3 else "inputs"
        return explain_plugin_errors(
            f"the network {self.name!r}",
            f"It must be constructed as cls(classes={self.classes}) in Linen, or as "
            f"cls(classes={self.classes}, {width_name}={inputs.shape[-1]}, rngs=rngs) in NNX. "
            f"module(x, training) must map x of {list(inputs.shape)} to logits of "
            f"{[len(inputs), self.classes]}.",
        )


def _derive_keys(key: Array | None, index: int, shape: tuple[int, ...]) -> Array:
    if key is not None:
        return jax.random.split(jax.random.fold_in(key, index), shape)
    with jax.ensure_compile_time_eval():  # ONNX export cannot convert a traced key.
        return jax.random.split(jax.random.key(index), shape)


def _collect_nnx_variables(state: Any) -> Collections:
    """Returns the arrays of an NNX state, without its random streams, as Linen's collections."""
    from flax import nnx, traverse_util

    arrays = {
        _get_nnx_path(path, leaf): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(state)
        if not isinstance(leaf, nnx.RngState | nnx.Intermediate)
    }
    return traverse_util.unflatten_dict(
        {path: array for path, array in arrays.items() if array is not None}
    )


def _get_nnx_path(path: tuple[Any, ...], leaf: Any) -> tuple[str, ...]:
    from flax import nnx

    return "params" if isinstance(leaf, nnx.Param) else "batch_stats", *map(str, path)


def _get_mode_arguments(module: Any, is_training: bool) -> dict[str, Any]:
    """Sets the mode flag of `module.__call__`: by its Flax name, or else its second parameter."""
    names = [name for name in inspect.signature(module.__call__).parameters if name != "rngs"][1:]
    flags = [name for name in (*_TRAINING_FLAGS, *_INFERENCE_FLAGS) if name in names]
    return {name: is_training != (name in _INFERENCE_FLAGS) for name in (flags or names)[:1]}


def _encode_name(name: str) -> str:
    return quote(name, safe="")


def _convert_variables(tree: Any, rename_key: Callable[[str], str]) -> Any:
    """Returns `tree` as nested dicts, with its keys renamed and its floats cast to float32."""
    if isinstance(tree, Mapping):
        return {
            rename_key(name): _convert_variables(subtree, rename_key)
            for name, subtree in tree.items()
        }
    if not hasattr(tree, "dtype"):
        raise UserError(
            f"its variables must be dicts of arrays, but they contain a {type(tree).__name__}. "
            'Sow only into "intermediates"'
        )
    return tree.astype(jnp.float32) if jnp.issubdtype(tree.dtype, jnp.floating) else tree
