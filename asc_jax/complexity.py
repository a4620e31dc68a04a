"""Counts the multiply-accumulate operations (MACs) of a function, as in DCASE 2024 task 1."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

from asc_jax.errors import UserError

_FRONT_END_SCOPE = "asc_jax_front_end"
_JAXPR_PARAMS = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
_OPAQUE_PRIMITIVES = ("pure_callback", "io_callback", "ffi_call", "pallas_call")


def count_macs(function: Callable[..., Any], *arguments: Any) -> int:
    """Counts the MACs of convolutions and matrix products, by the rule of DCASE 2024 task 1.

    A convolution costs inputs per group x outputs x kernel size x output positions, and a dense
    layer is the case of one group and a kernel of size 1. A `cond` costs as much as its most
    expensive branch. The count excludes element-wise operations, Fourier transforms, linear
    solves, operations inside `front_end`, and products that depend on no argument or affect no
    output.

    Args:
      function: A JAX function. It is traced, but not executed.
      *arguments: Its inputs, as pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Returns:
      The number of MACs in `function(*arguments)`.

    Raises:
      UserError: If there are no arguments, or the count is not static: the function has a product
        inside a `while_loop`, or calls code outside JAX.
    """
    if not jax.tree.leaves(arguments):
        raise UserError("count_macs received no input arrays. Call count_macs(function, x).")
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return _count_jaxpr_macs(jaxpr, [True] * len(jaxpr.invars))[0]


@contextlib.contextmanager
def front_end() -> Iterator[None]:
    """Marks operations as feature extraction, which `count_macs` excludes.

    Returns:
      A context manager and decorator: use `with front_end():` or `@front_end()`.
    """
    with jax.named_scope(_FRONT_END_SCOPE):
        yield


def select_export_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """Returns the `platform_dependent` branch to count and export: "onnx", default, then "cpu"."""
    priorities = [
        1 if names is None else 2 * ("onnx" in names) + ("cpu" in names) / 2 for names in platforms
    ]
    return priorities.index(max(priorities))


def get_called_jaxpr(params: Mapping[str, Any]) -> Jaxpr | ClosedJaxpr | None:
    """Returns the jaxpr that an equation with these `params` calls, if any."""
    return next((params[key] for key in _JAXPR_PARAMS if key in params), None)


def count_scan_inputs(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns a scan's numbers of constant inputs and of carry inputs."""
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def _count_jaxpr_macs(
    jaxpr: Jaxpr | ClosedJaxpr, input_mask: Sequence[bool]
) -> tuple[int, list[bool]]:
    """Returns the MACs and the output mask. A mask is true where a value depends on an argument."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    mac_count, dependent_vars = 0, set(itertools.compress(jaxpr.invars, input_mask))

    def get_mask(variables: Sequence[Var | Literal]) -> list[bool]:
        return [not isinstance(var, Literal) and var in dependent_vars for var in variables]

    for equation in jaxpr.eqns:
        if not any(operand_mask := get_mask(equation.invars)):
            continue
        equation_macs, output_mask = 0, None
        if _FRONT_END_SCOPE not in str(equation.source_info.name_stack):
            equation_macs, output_mask = _count_equation_macs(equation, operand_mask)
        mac_count += equation_macs
        output_mask = output_mask or [True] * len(equation.outvars)
        dependent_vars.update(itertools.compress(equation.outvars, output_mask))
    return mac_count, get_mask(jaxpr.outvars)


def _count_equation_macs(
    equation: JaxprEqn, input_mask: list[bool]
) -> tuple[int, list[bool] | None]:
    """Returns the MACs and the output mask, or None if all outputs depend on an argument."""
    name, params = equation.primitive.name, equation.params
    if name in ("dot_general", "conv_general_dilated"):
        return _count_product_macs(equation), None
    if name in _OPAQUE_PRIMITIVES:
        raise UserError(
            f"MACs cannot be counted inside a {name}. Rewrite it with JAX operations, or exclude "
            "it with asc_jax.complexity.front_end."
        )
    if name == "cond":
        branches, operand_mask = params["branches"], input_mask[1:]
        if platforms := params.get("branches_platforms"):
            return _count_jaxpr_macs(branches[select_export_branch(platforms)], operand_mask)
        return max(_count_jaxpr_macs(branch, operand_mask)[0] for branch in branches), None
    if name == "scan":
        constant_count, _ = count_scan_inputs(params)
        body_mask = [*input_mask[:constant_count], *[True] * (len(input_mask) - constant_count)]
        return params["length"] * _count_jaxpr_macs(params["jaxpr"], body_mask)[0], None
    if name == "while":
        jaxprs = params["cond_jaxpr"], params["body_jaxpr"]
        if any(_count_jaxpr_macs(jaxpr, [True] * len(jaxpr.in_avals))[0] for jaxpr in jaxprs):
            raise UserError(
                "MACs cannot be counted in a while_loop, whose iteration count is not static. "
                "Use jax.lax.scan."
            )
        return 0, None
    if (called_jaxpr := get_called_jaxpr(params)) is None:
        return 0, None
    mac_count, output_mask = _count_jaxpr_macs(called_jaxpr, input_mask)
    return mac_count * (params["mesh"].size if name == "shard_map" else 1), output_mask


def _count_product_macs(equation: JaxprEqn) -> int:
    """Returns the output size times the size of the contracted axes."""
    variables: list[Any] = [*equation.invars, *equation.outvars]
    lhs_shape, rhs_shape, output_shape = (variable.aval.shape for variable in variables)
    dimension_numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = dimension_numbers
        contracted_shape = [lhs_shape[axis] for axis in contracted_axes]
    else:
        contracted_shape = [rhs_shape[axis] for axis in dimension_numbers.rhs_spec[1:]]
    return math.prod(output_shape) * math.prod(contracted_shape)
