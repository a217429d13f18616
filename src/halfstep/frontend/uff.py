"""UFF, in which TensorRT up to version 8 took TensorFlow's graphs. It is a protobuf message."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halfstep.errors import ModelError
from halfstep.frontend.assembly import Assembly, UnsupportedError, check_outputs, needed_layers
from halfstep.frontend.messages import Binary
from halfstep.frontend.uff_layers import CONVERTERS, Layer, Value, as_written
from halfstep.ir.onnx.stored import StoredModel
from halfstep.text import read_bytes

_DTYPES = {0x10008: "i1", 0x10010: "<i2", 0x10020: "<i4", 0x10040: "<i8", 0x20010: "<f2", 0x20020: "<f4"}
_REFERENCE = 100
_SPATIAL = (2**31 - 1, -(2**31))
"""In an order of axes, these continue the axis before them over the other spatial axes."""


class _Node(NamedTuple):
    operation: str
    inputs: list[str]
    fields: dict[str, Binary]


def import_uff(path: Path, outputs: Sequence[str]) -> StoredModel:
    nodes = _read_nodes(Binary(read_bytes(path, ModelError)))
    check_outputs(path, outputs, list(nodes))
    marks = [name for name, node in nodes.items() if node.operation == "MarkOutput"]
    read = {name for node in nodes.values() for name in node.inputs}
    wanted = outputs or marks or [name for name, node in nodes.items() if name not in read and node.inputs]
    outputs = list(dict.fromkeys(nodes[name].inputs[0] if name in marks else name for name in wanted))
    if not outputs:
        raise ModelError(f"{path} holds no layers. Copy or convert the model again.")
    assembly = Assembly(path, nodes)
    values: dict[str, Value] = {}
    results: dict[str, str] = {}
    for name in TopologicalSorter(needed_layers(outputs, lambda name: nodes[name].inputs)).static_order():
        node = nodes[name]
        with assembly.layer(name, node.operation.lstrip("_")):
            fields = {key: value for key, data in node.fields.items() if (value := _decode(data)) is not None}
            layer = Layer(assembly, fields, [values[each] for each in node.inputs])
            values[name] = _convert(name, node.operation, layer)
            if name in outputs:
                results[name] = assembly.step("Identity", as_written(assembly, values[name]))
    tensors = {name: value.content for name, value in values.items() if isinstance(value.content, str)}
    return assembly.finish(tensors | results, outputs)


def _convert(name: str, operation: str, layer: Layer) -> Value:
    fields = layer.fields
    if operation == "Input":
        layer.assembly.input(name, fields["shape"], _DTYPES[fields["dtype"]])
        return Value(name, len(fields["shape"]))
    if operation == "Const":
        array = np.frombuffer(fields["values"], _DTYPES[fields["dtype"]]).reshape(fields.get("shape", ()))
        return Value(array.astype(np.float32 if array.dtype.kind == "f" else np.int64), array.ndim)
    if not (convert := CONVERTERS.get(operation.lstrip("_"))):
        raise UnsupportedError
    return convert(layer)


def _read_nodes(meta_graph: Binary) -> dict[str, _Node]:
    shared = _entries(meta_graph, 5)

    def resolved(data: Binary) -> Binary:
        return shared[data.text(_REFERENCE)] if _REFERENCE in data.fields else data

    return {
        node.text(1): _Node(
            node.text(3), node.texts(2), {key: resolved(data) for key, data in _entries(node, 4).items()}
        )
        for graph in meta_graph.children(4)[:1]
        for node in graph.children(2)
    }


def _entries(message: Binary, number: int) -> dict[str, Binary]:
    return {entry.text(1): entry.child(2) for entry in message.children(number)}


def _decode(data: Binary) -> object:
    match next(iter(data.fields), None):
        case 1:
            return data.text(1)
        case 3:
            return float(data.array(3, "<f8")[0])
        case 5 | 7 | 101 as number:
            return data.integers(number)[0]
        case 8:
            return data.child(8).integers(1)
        case 9:
            return data.blobs(9)[0]
        case 104:
            return [_layout(orders.child(1).child(2).integers(1)) for orders in data.child(104).children(1)]
    return None


def _layout(order: Sequence[int]) -> str:
    """0 is the batch or the output channels, 1 the input channels, and + the spatial axes: NHWC is "0+1"."""
    return "".join(str(axis) if axis in (0, 1) else "+" for axis in order if axis not in _SPATIAL)
