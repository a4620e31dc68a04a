"""Converts between an ONNX file and a tree of arrays that refers to no other file.

The tree has the "graph" as bytes, and its "parameters" as separate arrays, so that they can be
counted. This module requires the `onnx` extra.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from asc_jax.errors import UserError
from asc_jax.storage.files import Tree, to_local_path

MAX_BYTE_COUNT = 2 * 10**9  # below the limit of a serialised protocol buffer
_NON_PARAMETER_TYPES = TensorProto.INT64, TensorProto.BOOL, TensorProto.STRING  # shapes and masks
_FLOAT_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
_PARSE_ERRORS = OSError, ValueError, KeyError, TypeError, DecodeError


def read_graph(source: str, output_names: Sequence[str] = ()) -> Tree:
    """Reads an ONNX file and its external data. By default, it keeps the floating-point outputs."""
    path = to_local_path(source)
    try:
        if not path.is_file():
            raise ValueError("it is not a file")
        _require_byte_count(byte_count := path.stat().st_size)
        model = onnx.load_from_string(path.read_bytes())
        if not model.graph.node:
            raise ValueError("it has no nodes")
        tensors = list(_iterate_tensors(model))
        data_ranges = [
            (tensor, *_locate_data(tensor, path)) for tensor in tensors if _is_external(tensor)
        ]
        _require_byte_count(byte_count + sum(length for *_, length in data_ranges))
        for tensor, data_path, offset, length in data_ranges:
            tensor.raw_data = np.fromfile(data_path, np.uint8, length, offset=offset).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        parameters = {
            str(index): _extract_array(tensor)
            for index, tensor in enumerate(tensors)
            if tensor.data_type not in _NON_PARAMETER_TYPES and math.prod(tensor.dims) > 1
        }
    except _PARSE_ERRORS as error:
        raise UserError(
            f"config.backbone.weights is '{source}', which cannot be used as an ONNX encoder: "
            f"{error}.\nSpecify an .onnx file whose directory contains all of its external data."
        ) from error
    _select_outputs(model.graph, output_names)
    return {"graph": np.frombuffer(model.SerializeToString(), np.uint8), "parameters": parameters}


def serialise_graph(tree: Tree) -> bytes:
    """Returns the content of one ONNX file for the result of `read_graph`."""
    try:
        model = onnx.load_from_string(tree["graph"].tobytes())
        for index, tensor in enumerate(list(_iterate_tensors(model))):
            if _is_external(tensor):
                raise ValueError(f"the tensor {tensor.name!r} refers to a file")
            if (array := tree["parameters"].get(str(index))) is not None:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(numpy_helper.from_array(array.view(dtype), tensor.name))
    except _PARSE_ERRORS as error:
        raise UserError(
            f"The model's ONNX graph is invalid: {error}. Restore assets.npz, or train again."
        ) from error
    return model.SerializeToString()


def _iterate_tensors(message: Message) -> Iterator[TensorProto]:
    """Yields all tensors, including those of attributes, subgraphs, functions and sparse data."""
    if isinstance(message, TensorProto):
        yield message
        return
    if isinstance(message, onnx.NodeProto) and message.op_type == "EPContext":
        raise ValueError("it has an EPContext node, which loads compiled code from another file")
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _iterate_tensors(child)


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _locate_data(tensor: TensorProto, graph_path: Path) -> tuple[Path, int, int]:
    """Returns the file, the offset and the length in bytes of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, directory = entries.get("location", ""), graph_path.parent.resolve()
    path = (directory / location).resolve()
    # In the Hugging Face cache, the graph and its data are links to files in one other directory.
    if not (path.is_relative_to(directory) or path.parent == graph_path.resolve().parent):
        raise ValueError(f"it refers to {location!r}, which resolves outside '{directory}'")
    if not path.is_file():
        raise ValueError(f"its external data {location!r} is not a file")
    offset, file_size = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", file_size - offset))
    if not 0 <= offset <= offset + length <= file_size:
        raise ValueError(f"{location!r} has no bytes {offset} to {offset + length}")
    return path, offset, length


def _require_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTE_COUNT:
        raise ValueError(f"it has {byte_count:,} bytes, and the limit is {MAX_BYTE_COUNT:,}")


def _extract_array(tensor: TensorProto) -> np.ndarray:
    """Returns the values of `tensor`, and removes them from it."""
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type))
    # An `.npz` file cannot hold extension types such as bfloat16.
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")


def _select_outputs(graph: Any, output_names: Sequence[str]) -> None:
    """Makes `output_names`, which may be intermediate values, the only outputs of `graph`."""
    element_types = {output.name: output.type.tensor_type.elem_type for output in graph.output}
    value_names = {name for node in graph.node for name in node.output if name}
    float_names = [name for name in element_types if element_types[name] in _FLOAT_TYPES]
    if not (names := output_names or float_names) or not value_names.issuperset(names):
        raise UserError(
            f"config.backbone.outputs is {tuple(output_names)}. Choose from the graph's outputs, "
            f"{', '.join(element_types)}, or the output of any node. Each must be floating-point."
        )
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
