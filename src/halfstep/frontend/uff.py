"""UFF, the protobuf message in which TensorRT up to version 8 took TensorFlow's graphs, as ONNX nodes.

A channels-last image stays channels-first from one convolution to the next, so that nothing is transposed between them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfstep.errors import ModelError
from halfstep.frontend.assembly import (
    END,
    Assembly,
    Operand,
    UnsupportedError,
    check_outputs,
    integers,
    needed_layers,
    real,
)
from halfstep.frontend.messages import Binary
from halfstep.ir.graph import Attribute
from halfstep.ir.onnx.stored import StoredModel
from halfstep.text import read_bytes

_DTYPES = {0x10008: "i1", 0x10010: "<i2", 0x10020: "<i4", 0x10040: "<i8", 0x20010: "<f2", 0x20020: "<f4"}
_REFERENCE = 100
_SPATIAL = (2**31 - 1, -(2**31))
"""In an order of axes, these continue the axis before them over the other spatial axes."""
_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_LAST = "0+1"
_BINARY = {name.lower(): name for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Pow")}
_UNARY = {
    name.lower(): name
    for names in (
        ("Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Softsign", "Softplus", "Neg", "Abs", "Sqrt", "Exp", "Log"),
        ("Floor", "Ceil", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
    )
    for name in names
}


class _Node(NamedTuple):
    operation: str
    inputs: list[str]
    fields: dict[str, Binary]


class Value(NamedTuple):
    content: Operand
    rank: int
    moved: bool = False
    """Whether the file's channels-last image is held channels-first."""
    length: int | None = None
    """For a computed shape, its number of axes."""


@dataclass(frozen=True)
class Layer:
    assembly: Assembly
    fields: Mapping[str, Any]
    inputs: list[Value]

    @property
    def rank(self) -> int:
        return self.inputs[0].rank

    def layout(self, index: int = 0) -> str:
        return self.fields.get("inputs_orders", [_LAST])[index]

    def written(self, index: int = 0) -> Operand:
        return _as_written(self.assembly, self.inputs[index])

    def constant(self, index: int) -> np.ndarray:
        if isinstance(content := self.inputs[index].content, str):
            raise UnsupportedError(f"its input {index + 1} is not a constant")
        return content

    def on_image(self, op: str, *operands: Operand, **attributes: Attribute) -> Value:
        """A node that needs its first input channels-first."""
        if self.rank != 4:
            raise UnsupportedError("its input is not a batch of images")
        last = self.layout() == _LAST
        image = _channels_first(self.assembly, self.inputs[0]) if last else self.written()
        return Value(self.assembly.main(op, image, *operands, **attributes), 4, last)

    def in_place(self, op: str, *operands: Operand, **attributes: Attribute) -> Value:
        """A node that keeps its first input's rank and layout."""
        source = self.inputs[0]
        return source._replace(content=self.assembly.main(op, source.content, *operands, **attributes))

    def held_axis(self, axis: int) -> int:
        return _TO_LAST[axis % 4] if self.inputs[0].moved else axis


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
                results[name] = assembly.step("Identity", _as_written(assembly, values[name]))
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
    if not (convert := _CONVERTERS.get(operation.lstrip("_"))):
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


def _as_written(assembly: Assembly, value: Value) -> Operand:
    return assembly.step("Transpose", value.content, perm=_TO_LAST) if value.moved else value.content


def _channels_first(assembly: Assembly, value: Value) -> Operand:
    content = value.content
    if value.moved or value.rank == 0:
        return content
    if not isinstance(content, str):
        return content.reshape((1,) * (4 - content.ndim) + content.shape).transpose(_TO_FIRST)
    if value.rank < 4:
        content = assembly.step("Unsqueeze", content, integers(*range(4 - value.rank)))
    return assembly.step("Transpose", content, perm=_TO_FIRST)


def _alike(layer: Layer) -> tuple[list[Operand], int, bool]:
    """The inputs in one layout, their rank, and whether that layout is moved."""
    rank = max(value.rank for value in layer.inputs)
    moved = rank == 4 and any(value.moved for value in layer.inputs)
    arrange = _channels_first if moved else _as_written
    return [arrange(layer.assembly, value) for value in layer.inputs], rank, moved


def _window(layer: Layer) -> dict[str, Any]:
    window: dict[str, Any] = {"strides": tuple(layer.fields.get("strides") or (1, 1))}
    if layer.fields.get("implicit_padding") == "same":
        return window | {"auto_pad": "SAME_UPPER"}
    return window | {"pads": tuple(layer.fields.get("padding") or (0, 0)) * 2}


def _convolution(layer: Layer) -> Value:
    weight, groups, window = layer.constant(1), layer.fields.get("number_groups", 1), _window(layer)
    if layer.layout(1) == "+10":
        depthwise = groups > 1 and weight.shape[2] == groups
        weight = (weight.reshape(*weight.shape[:2], 1, -1) if depthwise else weight).transpose(3, 2, 0, 1)
    elif layer.layout(1) != "01+":
        raise UnsupportedError("its weights have an unknown layout")
    dilations = tuple(layer.fields.get("dilation") or (1, 1))
    if "auto_pad" in window and window["strides"] == (1, 1):  # ONNX Runtime refuses auto_pad with dilation.
        spans = [(size - 1) * dilation for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
        window = {"pads": (*(span // 2 for span in spans), *(span - span // 2 for span in spans))}
    return layer.on_image("Conv", weight, group=groups, dilations=dilations, **window)


def _transposed_convolution(layer: Layer) -> Value:
    """The size of the result is taken to be the usual one, which Keras always asks for."""
    if layer.layout(1) != "+01":
        raise UnsupportedError("its weights have an unknown layout")
    weight, window = layer.constant(1).transpose(3, 2, 0, 1), _window(layer)
    excess = [size - stride for size, stride in zip(weight.shape[2:], window["strides"], strict=True)]
    if window.pop("auto_pad", None):
        cut = [max(each, 0) for each in excess]
        window["pads"] = (*(each // 2 for each in cut), *(each - each // 2 for each in cut))
    return layer.on_image("ConvTranspose", weight, output_padding=tuple(max(-each, 0) for each in excess), **window)


def _pool(layer: Layer) -> Value:
    """Explicit padding was a Pad of zeros in TensorFlow, so an average counts it."""
    window = _window(layer) | {"kernel_shape": tuple(layer.fields["kernel"])}
    if layer.fields["func"] == "max":
        return layer.on_image("MaxPool", **window)
    return layer.on_image("AveragePool", count_include_pad=int("pads" in window), **window)


def _fully_connected(layer: Layer) -> Value:
    rows = layer.written() if layer.rank == 2 else layer.assembly.step("Flatten", layer.written())
    transposes = {"transA": int(layer.layout(0) == "10"), "transB": int(layer.layout(1) == "01")}
    return Value(layer.assembly.main("Gemm", rows, layer.written(1), **transposes), 2)


def _batch_norm(layer: Layer) -> Value:
    node = layer.on_image if layer.rank == 4 else layer.in_place
    return node("BatchNormalization", *map(layer.constant, range(1, 5)), epsilon=layer.fields["epsilon"])


def _binary(layer: Layer) -> Value:
    if (function := layer.fields["func"]) not in _BINARY:
        raise UnsupportedError(f"its function is {function!r}")
    operands, rank, moved = _alike(layer)
    return Value(layer.assembly.main(_BINARY[function], *operands), rank, moved)


def _unary(layer: Layer) -> Value:
    source = layer.inputs[0]
    match function := layer.fields["func"]:
        case "relu6":
            return layer.in_place("Clip", real(0), real(6))
        case "square":
            return layer.in_place("Mul", source.content)
        case "rsqrt":
            return source._replace(content=layer.assembly.step("Reciprocal", layer.in_place("Sqrt").content))
        case _ if function in _UNARY:
            return layer.in_place(_UNARY[function])
    raise UnsupportedError(f"its function is {function!r}")


def _softmax(layer: Layer) -> Value:
    """The converter writes axis 0 for TensorFlow's own Softmax, which works on the last axis."""
    return layer.in_place("Softmax", axis=layer.held_axis(layer.fields.get("axis") or -1))


def _concat(layer: Layer) -> Value:
    (operands, rank, moved), axis = _alike(layer), layer.fields["axis"]
    return Value(layer.assembly.main("Concat", *operands, axis=_TO_LAST[axis % 4] if moved else axis), rank, moved)


def _reduce(layer: Layer) -> Value:
    op, axes = f"Reduce{layer.fields['func'].capitalize()}", layer.fields["axes"]
    if layer.fields.get("keepdims"):
        return layer.in_place(op, integers(*map(layer.held_axis, axes)))
    if layer.inputs[0].moved and sorted(axis % 4 for axis in axes) == [1, 2]:
        return Value(layer.in_place(op, integers(2, 3), keepdims=0).content, 2)
    return Value(layer.assembly.main(op, layer.written(), integers(*axes), keepdims=0), layer.rank - len(axes))


def _pad(layer: Layer) -> Value:
    amounts = layer.constant(1)
    return layer.in_place("Pad", (amounts[list(_TO_FIRST)] if layer.inputs[0].moved else amounts).T.ravel())


def _reshape(layer: Layer) -> Value:
    shape = layer.inputs[1].content
    if isinstance(shape, str):
        if (rank := layer.inputs[1].length) is None:
            raise UnsupportedError("the rank of its result is not known")
        return _plain(layer, "Reshape", rank, shape)
    if len(shape) > 1 and shape[0] > 0:  # The file's own batch size, which is free here.
        shape = integers(0, *shape[1:])
    return _plain(layer, "Reshape", len(shape), shape)


def _stack(layer: Layer) -> Value:
    axis, assembly = layer.fields["axis"], layer.assembly
    pieces = [assembly.step("Unsqueeze", _as_written(assembly, value), integers(axis)) for value in layer.inputs]
    return Value(assembly.main("Concat", *pieces, axis=axis), layer.rank + 1, length=len(pieces))


def _strided_slice(layer: Layer) -> Value:
    starts, ends, steps = (layer.constant(index) for index in (1, 2, 3))
    from_start, to_end, dropped = (
        (layer.fields.get(f"{name}_mask", 0) >> np.arange(len(starts))) % 2 == 1
        for name in ("begin", "end", "shrink_axis")
    )
    starts = np.where(from_start & ~dropped, np.where(steps > 0, 0, END), starts)
    ends = np.where(to_end, np.where(steps > 0, END, -END), ends)
    ends, steps = np.where(dropped, np.where(starts == -1, END, starts + 1), ends), np.where(dropped, 1, steps)
    result = layer.assembly.main("Slice", layer.written(), starts, ends, integers(*range(len(starts))), steps)
    if dropped.any():
        result = layer.assembly.step("Squeeze", result, integers(*np.flatnonzero(dropped)))
    return Value(result, layer.rank - int(dropped.sum()))


def _squeeze(layer: Layer) -> Value:
    """Without axes it is taken to follow a global pooling, as the batch must stay."""
    axes = layer.fields.get("axes") or (1, 2)
    return Value(layer.assembly.main("Squeeze", layer.written(), integers(*axes)), layer.rank - len(axes))


def _lrn(layer: Layer) -> Value:
    """TensorFlow's is always over the last axis, with a radius for a size and an alpha that is not divided by it."""
    fields, size = layer.fields, 2 * layer.fields["window_size"] + 1
    image = _channels_first(layer.assembly, layer.inputs[0])
    attributes = {"size": size, "alpha": fields["alpha"] * size, "beta": fields["beta"], "bias": fields["k"]}
    return Value(layer.assembly.main("LRN", image, **attributes), 4, moved=True)


def _plain(layer: Layer, op: str, rank: int, *operands: Operand, **attributes: Attribute) -> Value:
    return Value(layer.assembly.main(op, layer.written(), *operands, **attributes), rank)


_CONVERTERS: dict[str, Callable[[Layer], Value]] = {
    "Activation": _unary,
    "AddV2": lambda layer: _binary(Layer(layer.assembly, {"func": "add"}, layer.inputs)),
    "ArgMax": lambda layer: _plain(layer, "ArgMax", layer.rank - 1, axis=layer.fields["axis"], keepdims=0),
    "ArgMin": lambda layer: _plain(layer, "ArgMin", layer.rank - 1, axis=layer.fields["axis"], keepdims=0),
    "BatchNorm": _batch_norm,
    "Binary": _binary,
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "ExpandDims": lambda layer: _plain(layer, "Unsqueeze", layer.rank + 1, integers(layer.fields["axis"])),
    "Flatten": lambda layer: _plain(layer, "Flatten", 2),
    "FullyConnected": _fully_connected,
    "Identity": lambda layer: layer.inputs[0],
    "LRN": _lrn,
    "LeakyRelu": lambda layer: layer.in_place("LeakyRelu", alpha=layer.fields["alpha"]),
    "Pad": _pad,
    "Pool": _pool,
    "Reduce": _reduce,
    "Reshape": _reshape,
    "Shape": lambda layer: _plain(layer, "Shape", 1)._replace(length=layer.rank),
    "Softmax": _softmax,
    "Squeeze": _squeeze,
    "Stack": _stack,
    "StridedSlice": _strided_slice,
    "Transpose": lambda layer: _plain(layer, "Transpose", layer.rank, perm=tuple(layer.fields["permutation"])),
    "Unary": _unary,
}
