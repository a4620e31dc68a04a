"""Transforms an exported ONNX graph: optimises it, compresses its weights, adds a batch axis."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

_MIN_COMPRESSED_SIZE, _MIN_CHANNEL_SIZE = 256, 8
_ROUNDING_TOLERANCE = 2.0**-22  # relative: two float32 steps


def optimise_graph(model: ir.Model) -> None:
    for apply_pass in (
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        _fuse_min_max,
        _compress_initializers,
        passes.RemoveUnusedNodesPass(),
    ):
        apply_pass(model)
    # Some of jax2onnx's shape annotations are incorrect, and ONNX Runtime infers all of them.
    for node in model.graph.all_nodes():
        node.name = None
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None


def _fuse_min_max(model: ir.Model) -> None:
    """Rewrites `Min(Max(x, a), b)` as `Clip(x, a, b)`, which ONNX Runtime fuses into a `Conv`."""

    def has_scalar_bound(node: Any, op_type: str) -> bool:
        bound = node and node.op_type == op_type and node.inputs[-1].const_value
        return bool(bound) and len(node.inputs) == 2 and bound.shape.rank() == 0

    for node in model.graph:
        parent: Any = has_scalar_bound(node, "Min") and node.inputs[0].producer()  # type: ignore[union-attr]
        has_lower_bound = has_scalar_bound(parent, "Max")
        if has_lower_bound and parent.inputs[1].const_value.dtype == ir.DataType.FLOAT:
            inputs = [*parent.inputs, node.inputs[1]]
            node.op_type = "Clip"
            node.resize_inputs(3)
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)


def _compress_initializers(model: ir.Model) -> None:
    """Replaces constants by equal expressions of smaller ones, which a runtime folds on loading."""
    graph = model.graph

    def add_constant(array: Any) -> ir.Value:
        value = ir.val(
            f"stored_{len(graph.initializers)}", const_value=ir.tensor(np.asarray(array))
        )
        graph.register_initializer(value)
        return value

    for value in list(graph.initializers.values()):
        array = value.const_value.numpy()  # type: ignore[union-attr]
        if array.size < _MIN_COMPRESSED_SIZE:
            continue
        if array.dtype.kind == "i" and np.array_equal(array, np.arange(array.size)):
            bounds = np.array([0, array.size, 1], array.dtype)
            nodes = [ir.node("Range", list(map(add_constant, bounds)))]
        elif array.dtype == np.float32 and (factors := factorise_weights(array)):
            stored_value, *scales = map(add_constant, factors)
            nodes = [ir.node("Cast", [stored_value], {"to": ir.DataType.FLOAT})]
            nodes += [ir.node("Mul", [nodes[0].outputs[0], scale]) for scale in scales]
        else:
            continue
        graph.insert_before(graph[0], nodes)
        value.replace_all_uses_with(nodes[-1].outputs[0])


def factorise_weights(weights: np.ndarray) -> list[np.ndarray]:
    """Returns int8 values and a scale per channel, or float16 values, or [] if neither is exact."""
    for axis in np.flatnonzero(weights.size >= _MIN_CHANNEL_SIZE * np.array(weights.shape)):
        channels = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
        # A sample rejects most arrays quickly.
        if (
            _find_int8_scales(channels[:4, :64]).all()
            and (scales := _find_int8_scales(channels)).all()
        ):
            scales = scales.reshape(-1, *[1] * (weights.ndim - 1 - axis))
            return [np.rint(weights / scales).astype(np.int8), scales]
    with np.errstate(over="ignore"):
        half_weights = weights.astype(np.float16)
    return [half_weights] if np.array_equal(half_weights, weights) else []


def _find_int8_scales(channels: np.ndarray) -> np.ndarray:
    """Returns a step for each row, of which its values are int8 multiples, or 0 if it has none."""
    peaks = np.abs(channels).max(axis=1, keepdims=True)
    scales = (peaks == 0).astype(np.float32)
    for level in range(127, 0, -1):
        rows = np.flatnonzero(scales == 0)
        values, steps = channels[rows], peaks[rows] / level
        with np.errstate(all="ignore"):
            errors = np.abs(np.rint(values / steps) * steps - values)
        is_exact = (errors <= _ROUNDING_TOLERANCE * np.abs(values)).all(axis=1, keepdims=True)
        scales[rows] = np.where(is_exact, steps, 0)
    return scales[:, 0]


def add_batch_axis(model: ir.Model) -> None:
    """Makes the graph the body of a `Scan`, so a window's outputs do not depend on its batch."""

    def make_batch_value(value: ir.Value) -> ir.Value:
        name, value.name = value.name, f"window_{value.name}"
        return ir.Value(name=name, type=value.type, shape=ir.Shape(["batch", *(value.shape or ())]))

    body = model.graph
    inputs, outputs = (
        list(map(make_batch_value, values)) for values in (body.inputs, body.outputs)
    )
    scan = ir.node("Scan", inputs, {"body": body, "num_scan_inputs": 1}, outputs=outputs)
    model.graph = ir.Graph(
        inputs, outputs, nodes=[scan], opset_imports=body.opset_imports, name="batch"
    )
