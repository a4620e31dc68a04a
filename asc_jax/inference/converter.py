"""Converts a model to ONNX: traces it, lowers the jaxpr to simple primitives, and runs jax2onnx.

`export` runs this module as a subprocess, because jax2onnx patches JAX and Flax during conversion.
It reads a pickled `ConversionJob` from standard input, and writes the ONNX model to the path in its
argument. On failure, it writes the error message there.
"""

import contextlib
import functools
import logging
import math
import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from asc_jax.arrays import Array
from asc_jax.complexity import (
    count_scan_inputs,
    get_called_jaxpr,
    select_export_branch,
)
from asc_jax.errors import UserError
from asc_jax.features.spectral import frame_waveform
from asc_jax.inference import export
from asc_jax.inference.ensemble import Ensemble, build_ensemble
from asc_jax.inference.onnx_passes import add_batch_axis, optimise_graph

_OPSET = 21  # supported since ONNX Runtime 1.18
_MAX_UNROLLED_STEP_COUNT = 64
_MIN_CONVOLUTION_POSITIONS = 16
# A lowered jaxpr needs none of these parts of jax2onnx, whose import takes several seconds.
_UNUSED_PLUGIN_PACKAGES = ("dm_pix", "equinox", "examples", "flax")

type RuleOutputs = list[Any] | None
type LoweringRule = Callable[..., RuleOutputs]
"""Maps a primitive's inputs and parameters to its outputs, or to None to keep the primitive."""


class _ComplexPair(NamedTuple):
    """A complex array as two real ones, since ONNX has no complex arithmetic."""

    real: jax.Array
    imag: jax.Array


def convert_model(
    ensemble: Ensemble, fold_numbers: Sequence[int], input_spec: export.InputSpec
) -> ir.Model:
    """Returns a graph with the probabilities, and with the OOD outputs if they are available."""
    sample_count, rate_hz, has_batch_axis = input_spec

    def compute_outputs(waveform: jax.Array) -> list[jax.Array]:
        inputs = ensemble.pure_extract(waveform[:, None], rate_hz)
        outputs = [ensemble.pure_predict(inputs, fold_numbers)]
        if sample_count / rate_hz < ensemble.min_ood_duration_s:
            return outputs
        # If a user's `embed` uses NumPy, only the probabilities can be traced.
        with contextlib.suppress(jax.errors.JAXTypeError):
            if (distance := ensemble.pure_compute_distance(inputs, fold_numbers)) is not None:
                outputs += [distance <= 1, distance]
        return outputs

    waveform_spec = jax.ShapeDtypeStruct((sample_count,), np.float32)
    jaxpr = jax.make_jaxpr(compute_outputs)(waveform_spec)
    lowered_jaxpr = jax.make_jaxpr(lambda waveform: replay_jaxpr(jaxpr, waveform))(waveform_spec)
    lowered_jaxpr, _ = dce_jaxpr(lowered_jaxpr, True, instantiate=True)
    # The import is slow, so a model that cannot be traced fails first.
    from jax2onnx import to_onnx

    onnx_model = to_onnx(
        jaxpr_as_fun(lowered_jaxpr),
        lowered_jaxpr.in_avals,
        opset=_OPSET,
        return_mode="ir",
        input_names=[export.INPUT_NAME],
        output_names=export.OUTPUT_NAMES[: len(lowered_jaxpr.out_avals)],
    )
    optimise_graph(onnx_model)
    if has_batch_axis:
        add_batch_axis(onnx_model)
    return onnx_model


def replay_jaxpr(closed_jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Evaluates `closed_jaxpr` with `_LOWERING_RULES`. Constants remain NumPy arrays."""
    jaxpr = closed_jaxpr.jaxpr
    initial_values = [*map(np.asarray, closed_jaxpr.consts), *arguments]
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], initial_values, strict=True))

    def read_variable(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, getattr(variable.aval, "dtype", None))
        return environment[variable]

    eigh_variables = _find_eigh_variables(jaxpr)
    for equation in jaxpr.eqns:
        inputs = [read_variable(variable) for variable in equation.invars]
        # Only indices and eigendecompositions are constant-folded. ONNX Runtime folds other
        # operations on weights when it loads the file, which keeps the file small.
        output_variables: list[Any] = equation.outvars
        is_index = all(variable.aval.dtype.kind in "biu" for variable in output_variables)
        should_fold = is_index or eigh_variables.intersection(output_variables)
        if should_fold and _are_constant(*inputs) and equation.primitive.name != "platform_index":
            with jax.ensure_compile_time_eval():
                outputs = jax.device_get(_bind_primitive(equation, inputs))
        else:
            outputs = _lower_equation(equation, inputs)
        environment.update(zip(output_variables, outputs, strict=True))
    return [read_variable(variable) for variable in jaxpr.outvars]


def _are_constant(*values: Any) -> bool:
    return all(isinstance(value, np.ndarray | np.generic) for value in values)


def _find_eigh_variables(jaxpr: Jaxpr) -> set[Any]:
    """Returns the outputs of `eigh`, which ONNX lacks, and all variables that they depend on."""
    variables: set[Any] = set()
    for equation in reversed(jaxpr.eqns):
        calls_eigh = any(map(_find_eigh_variables, jaxprs_in_params(equation.params)))
        is_eigh = equation.primitive.name == "eigh"
        if calls_eigh or is_eigh or variables.intersection(equation.outvars):
            atoms = (*equation.invars, *equation.outvars)
            variables.update(atom for atom in atoms if not isinstance(atom, Literal))
    return variables


def _lower_equation(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    rule = _LOWERING_RULES.get(equation.primitive.name)
    if rule and (outputs := rule(*inputs, **equation.params)) is not None:
        return outputs
    inputs = [lax.complex(*value) if isinstance(value, _ComplexPair) else value for value in inputs]
    return _bind_primitive(equation, inputs)


def _bind_primitive(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


_inlined_calls: dict[Hashable, tuple[list[Any], Any]] = {}
"""The outputs of each call, and its inputs, whose `id` must not be reused."""


def _inline_call(*inputs: Any, **params: Any) -> list[Any]:
    """Replays the called jaxpr, only once if it is called again with the same inputs."""
    jaxpr: Any = get_called_jaxpr(params)  # Each of these primitives has a `ClosedJaxpr`.
    if _are_constant(*inputs):  # Nothing would tie the outputs to the current trace.
        return replay_jaxpr(jaxpr, *inputs)
    key = jaxpr, *(hash(x.tobytes()) if _are_constant(x) else id(x) for x in inputs)
    if key not in _inlined_calls:
        _inlined_calls[key] = replay_jaxpr(jaxpr, *inputs), inputs
    return _inlined_calls[key][0]


def _lower_cond(index: Any, *inputs: Any, branches: Sequence[Any], **_: Any) -> RuleOutputs:
    return replay_jaxpr(branches[int(index)], *inputs) if _are_constant(index) else None


def _unroll_scan(*inputs: Any, jaxpr: ClosedJaxpr, length: int, **params: Any) -> RuleOutputs:
    """Unrolls a short scan. In a loop, weights are inputs, which ONNX Runtime does not prepack."""
    if not 0 < length <= _MAX_UNROLLED_STEP_COUNT:
        return None
    constant_count, carry_count = count_scan_inputs(params)
    constants, operands = inputs[:constant_count], inputs[constant_count:]
    carry, step_outputs, direction = operands[:carry_count], [], -1 if params["reverse"] else 1
    for step in range(length)[::direction]:
        slices = [_index_array(array, step) for array in operands[carry_count:]]
        outputs = replay_jaxpr(jaxpr, *constants, *carry, *slices)
        carry = tuple(outputs[:carry_count])
        step_outputs.append([lax.expand_dims(output, [0]) for output in outputs[carry_count:]])
    output_sequences = zip(*step_outputs[::direction], strict=True)
    return [*carry, *(lax.concatenate(sequence, 0) for sequence in output_sequences)]


def _index_array(array: Array, index: int) -> Array:
    return array[index] if _are_constant(array) else lax.index_in_dim(array, index, 0, False)


def _lower_dynamic_slice(operand: Array, *starts: Any, slice_sizes: Sequence[int]) -> RuleOutputs:
    if not _are_constant(*starts):
        return None
    start_indices = np.clip(starts, 0, np.subtract(operand.shape, slice_sizes))
    return [lax.slice(operand, start_indices.tolist(), (start_indices + slice_sizes).tolist())]


def _lower_gather(
    operand: Array,
    starts: Any,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    **_: Any,
) -> RuleOutputs:
    """Lowers constant indices that select one slice, as under `vmap`, or evenly spaced frames."""
    offset_axes, index_axes = dimension_numbers.offset_dims, dimension_numbers.start_index_map
    if not (_are_constant(starts) and len(offset_axes) == operand.ndim):
        return None
    if starts.ndim == 1:
        start_indices = np.zeros(operand.ndim, int)
        start_indices[list(index_axes)] = starts
        return _lower_dynamic_slice(operand, *start_indices, slice_sizes=slice_sizes)
    last_axis, frame_length = operand.ndim - 1, slice_sizes[-1]
    is_framing = last_axis in index_axes and tuple(slice_sizes[:-1]) == operand.shape[:-1]
    if not (is_framing and starts.ndim == 2):
        return None
    # For a gather of frames, ONNX would store an index for every sample.
    offsets = starts[:, index_axes.index(last_axis)]
    frame_count, hop = len(offsets), int(offsets[-1]) // max(1, len(offsets) - 1)
    is_evenly_spaced = hop >= 1 and (offsets == hop * np.arange(frame_count)).all()
    if not is_evenly_spaced or offsets[-1] + frame_length > operand.shape[-1]:
        return None
    (frame_axis,) = set(range(operand.ndim + 1)) - set(offset_axes)
    frames = frame_waveform(operand, frame_count=frame_count, hop=hop, frame_length=frame_length)
    return [jnp.moveaxis(frames, last_axis, frame_axis)]


def _lower_fft(signal: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> RuleOutputs:
    """Computes a real FFT as two small matrix products: Cooley-Tukey with a single split."""
    # ONNX Runtime's DFT is ten times as slow, and a full DFT matrix would take megabytes.
    if fft_type != lax.FftType.RFFT or len(fft_lengths) != 1:
        return None
    size, batch_shape = fft_lengths[0], signal.shape[:-1]
    batch_size = math.prod(batch_shape)
    column_count = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    row_count, columns = size // column_count, np.arange(column_count)
    # Sample `r * column_count + c` adds to bin `k + row_count * j`. The first stage sums over r.
    # A real signal's spectrum is conjugate symmetric, so half of the values of k suffice.
    offsets = np.arange(row_count // 2 + 1)
    row_dft = np.exp(-2j * np.pi * np.outer(offsets, np.arange(row_count)) / row_count)
    row_dft = np.stack([row_dft.real, row_dft.imag], axis=1).reshape(-1, row_count)
    # ONNX Runtime transposes quickly only if a single axis moves, and over a short distance.
    samples = signal.reshape(batch_size, row_count, column_count).transpose(1, 0, 2)
    row_spectra = _multiply_matrices(row_dft.astype(signal.dtype), samples.reshape(row_count, -1))
    row_spectra = row_spectra.reshape(-1, batch_size, column_count).transpose(0, 2, 1)
    # The second stage sums over c, with one matrix for each k. The file stores its two factors.
    twiddles = np.exp(-2j * np.pi * np.outer(offsets, columns) / size)[:, None]
    column_dft = np.exp(-2j * np.pi * np.outer(columns, columns) / column_count)
    twiddles_real, twiddles_imag, dft_real, dft_imag = (
        jnp.asarray(part, signal.dtype)
        for part in (twiddles.real, twiddles.imag, column_dft.real, column_dft.imag)
    )
    real = twiddles_real * dft_real - twiddles_imag * dft_imag
    imag = twiddles_real * dft_imag + twiddles_imag * dft_real
    # Bin `size - n` is the conjugate of bin n, and stands for it above the Nyquist frequency.
    signs = np.where(2 * (offsets[:, None] + row_count * columns) > size, -1, 1)[..., None]
    imag_weights = jnp.concatenate([imag, real], axis=-1) * signs.astype(signal.dtype)
    weights = jnp.concatenate([jnp.concatenate([real, -imag], axis=-1), imag_weights], axis=1)
    spectra = _multiply_matrices(weights, row_spectra.reshape(len(offsets), -1, batch_size))
    bins = np.arange(size // 2 + 1, dtype=np.int32)
    bins = np.where(bins % row_count < len(offsets), bins, size - bins)
    real_rows = 2 * column_count * (bins % row_count) + bins // row_count
    parts = (
        jnp.take(spectra.reshape(-1, batch_size), rows, axis=0, mode="clip")
        for rows in (real_rows, real_rows + column_count)
    )
    return [_ComplexPair(*(part.T.reshape(*batch_shape, -1) for part in parts))]


def _multiply_matrices(lhs: Array, rhs: jax.Array) -> jax.Array:
    batch_axes = tuple(range(rhs.ndim - 2))
    axes = ((rhs.ndim - 1,), (rhs.ndim - 2,)), (batch_axes, batch_axes)
    return lax.dot_general(lhs, rhs, axes, precision="highest")


def _make_complex_rule(function: Callable[[jax.Array, jax.Array], jax.Array]) -> LoweringRule:
    return lambda value: [function(*value)] if isinstance(value, _ComplexPair) else None


def _lower_dot_general(
    inputs: Array, kernel: Array, *, dimension_numbers: lax.DotDimensionNumbers, **_: Any
) -> RuleOutputs:
    """Makes a dense layer over feature maps a 1x1 convolution, to avoid layout changes."""
    is_pointwise = (inputs.ndim, kernel.ndim, dimension_numbers) == (4, 2, (((3,), (0,)), ((), ())))
    if not (is_pointwise and _are_constant(kernel)):
        return None
    # On a very small map, ONNX Runtime's convolution runs at a quarter of its usual rate.
    if math.prod(inputs.shape[1:3]) < _MIN_CONVOLUTION_POSITIONS:
        rows = inputs.reshape(-1, len(kernel))
        return [jnp.matmul(rows, kernel, precision="highest").reshape(*inputs.shape[:3], -1)]
    kernel, layout = kernel[None, None], ("NHWC", "HWIO", "NHWC")
    return [lax.conv_general_dilated(inputs, kernel, (1, 1), "VALID", dimension_numbers=layout)]


def _lower_cholesky(matrix: Array) -> list[Any]:
    """Loops over columns, where jax2onnx would emit a node for each scalar product."""
    indices = np.arange(matrix.shape[-1], dtype=np.int32)

    def eliminate_column(index: jax.Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        residual, factor = state
        one_hot = (indices == index).astype(residual.dtype)
        lower_mask = (indices >= index).astype(residual.dtype)
        column = (residual * one_hot).sum(axis=-1) * lower_mask
        column = column / lax.sqrt((column * one_hot).sum(axis=-1, keepdims=True))
        residual = residual - column[..., None] * column[..., None, :]
        return residual, factor + column[..., None] * one_hot

    return [lax.fori_loop(0, len(indices), eliminate_column, (matrix, jnp.zeros_like(matrix)))[1]]


def _lower_triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, **params: Any
) -> RuleOutputs:
    """Solves `a @ x = b` by forward or back substitution, as a loop over rows."""
    if not left_side or params["unit_diagonal"]:
        return None
    size = a.shape[-1]
    indices, a = np.arange(size, dtype=np.int32), a * (np.tri(size) if lower else np.tri(size).T)
    a = jnp.swapaxes(a, -1, -2) if transpose_a else a

    def solve_row(step: jax.Array, solution: jax.Array) -> jax.Array:
        row_index = step if lower != transpose_a else size - 1 - step
        one_hot = (indices == row_index).astype(a.dtype)[:, None]
        row = (a * one_hot).sum(axis=-2)[..., None]
        residual = (b * one_hot - row * solution).sum(axis=-2, keepdims=True)
        return solution + one_hot * residual / (row * one_hot).sum(axis=-2, keepdims=True)

    return [lax.fori_loop(0, size, solve_row, jnp.zeros_like(b))]


def _lower_sort(*operands: Array, dimension: int, **_: Any) -> RuleOutputs:
    """Uses one `TopK`, where jax2onnx would use a second to order NaNs."""
    keys, *other_operands = operands
    if other_operands or keys.dtype.kind != "f" or dimension != keys.ndim - 1:
        return None
    return [-lax.top_k(-keys, keys.shape[-1])[0]]


def _lower_cummax(operand: Array, **params: Any) -> RuleOutputs:
    """Casts integers to float32, which ONNX requires, and which is exact for sample indices."""
    if operand.dtype.kind != "i":
        return None
    return [lax.cummax(operand.astype(np.float32), **params).astype(operand.dtype)]


# Equivalents for the primitives that ONNX lacks, runs slowly, or stores inefficiently.
_LOWERING_RULES: dict[str, LoweringRule] = {
    "jit": _inline_call,
    "custom_jvp_call": _inline_call,
    "custom_vjp_call": _inline_call,
    "custom_vmap_call": _inline_call,
    "remat2": lambda *inputs, jaxpr, **_: replay_jaxpr(ClosedJaxpr(jaxpr, ()), *inputs),
    "cond": _lower_cond,
    "platform_index": lambda *, platforms: [np.int32(select_export_branch(platforms))],
    "scan": _unroll_scan,
    "dynamic_slice": _lower_dynamic_slice,
    "gather": _lower_gather,
    "dot_general": _lower_dot_general,
    "cholesky": _lower_cholesky,
    "triangular_solve": _lower_triangular_solve,
    "cummax": _lower_cummax,
    "integer_pow": lambda x, *, y: [functools.reduce(lax.mul, [x] * y)] if y in (2, 3) else None,
    "sort": _lower_sort,
    "optimization_barrier": lambda *values: list(values),
    "fft": _lower_fft,
    "real": _make_complex_rule(lambda real, imag: real),
    "imag": _make_complex_rule(lambda real, imag: imag),
    "abs": _make_complex_rule(lambda real, imag: lax.sqrt(real * real + imag * imag)),
}


def main(output_path: Path) -> int:
    # jax2onnx logs and skips each plug-in whose import fails.
    modules: dict[str, Any] = sys.modules
    modules |= dict.fromkeys(f"jax2onnx.plugins.{name}" for name in _UNUSED_PLUGIN_PACKAGES)
    logging.disable(logging.WARNING)
    try:
        job: export.ConversionJob = pickle.load(sys.stdin.buffer)
        for registry, plugins in zip(export.REGISTRIES, job.plugins, strict=True):
            registry.registered_components |= plugins
        model = convert_model(build_ensemble(job.saved_model), job.fold_numbers, job.input_spec)
        output_path.write_bytes(ir.to_proto(model).SerializeToString())
    except Exception as error:  # jax2onnx reports unsupported operations with many error types.
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        output_path.write_bytes(message.splitlines()[0][:300].encode(errors="replace"))
        return export.CONVERSION_ERROR_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
