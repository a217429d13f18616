"""The types of one node's outputs: onnx's own rules, and ours where those are slow, lax or not what runtimes do."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Node, Shape
from halfstep.ir.limits import MAX_RANK, MAX_WINDOW
from halfstep.ir.onnx import deformable
from halfstep.ir.onnx.nodes import node_to_proto, schema_of
from halfstep.ir.tensors import numpy_type, onnx_type
from halfstep.ops.evaluate import slice_along

PartialShape = tuple[int | None, ...]


class PartialType(NamedTuple):
    """None stands for a size, or a rank, that is not known."""

    dtype: np.dtype
    shape: PartialShape | None


class TensorType(NamedTuple):
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True)
class Inferred:
    types: dict[str, TensorType]
    """The tensors whose shape is fully known."""
    values: dict[str, np.ndarray]
    """The constants, and what depends only on them and on the inputs' shapes. Large narrow weights are not widened."""
    dtypes: dict[str, np.dtype]
    """The tensors whose element type is known, whether or not their shape is."""


class MisfitError(ValueError):
    """The node's inputs have shapes that it cannot take."""


class InvalidNodeError(ValueError):
    """The node has inputs, types or attributes that its operator does not."""


Types = Sequence[PartialType | None]
Values = Sequence[np.ndarray | None]

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Where", "Equal", "Less", "Greater", "And", "Or", "Pow", "Max", "Min"}
_SIZED_BY_FLOATS = {"Resize", "Upsample", "Range", "OneHot"}
_SIZED_BY_SHAPES_ALONE = _BROADCASTING | {"Gather", "Concat", "Cast", "QuantizeLinear", "DequantizeLinear"}
# onnx's rules for these rest on subgraphs' declared shapes, or disagree with what ONNX Runtime computes.
_UNTRUSTED = {"If", "Loop", "Scan", "SequenceMap", "MaxUnpool", "STFT"}
_MOST = dict.fromkeys(("axis", "axes", "perm", "batch_dims"), MAX_RANK)
_MOST |= dict.fromkeys(("kernel_shape", "strides", "dilations", "pads", "output_padding", "blocksize"), MAX_WINDOW)
_PLAIN_TYPES = {"tensor(float)": np.dtype(np.float32), "tensor(int64)": np.dtype(np.int64)}
_MAX_SIZING_ELEMENTS = 4096
_MAX_REMEMBERED = 50_000
_remembered: dict[Hashable, Types] = {}


def output_types(node: Node, types: Types, values: Values, opsets: Mapping[str, int]) -> Types:
    """`types` and `values` follow the node's inputs, with None for what is absent or not known."""
    unknown = [None] * len(node.outputs)
    if node.op in _UNTRUSTED:
        return unknown
    if None in types and any(name and known is None for name, known in zip(node.inputs, types, strict=True)):
        return unknown
    key: tuple = signature(node), opsets.get(node.domain), *types
    if node.op in _SIZED_BY_SHAPES_ALONE:
        values = [None] * len(values)
    else:
        values = [value if value is not None and _may_set_sizes(node, value) else None for value in values]
        key += tuple([None if value is None else value.tobytes() for value in values])
    if (found := _remembered.get(key)) is None:
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = _derive(node, types, values, opsets) or unknown
    return found


def signature(node: Node) -> Hashable:
    """Equal for nodes that compute the same function."""
    attributes = tuple([(key, _hashable(value)) for key, value in node.attributes.items()]) if node.attributes else ()
    return node.op, node.domain, attributes, tuple(map(bool, node.outputs))


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
    return value.SerializeToString()


def _may_set_sizes(node: Node, value: np.ndarray) -> bool:
    if value.ndim > 1 or value.size > _MAX_SIZING_ELEMENTS:
        return False
    return value.dtype.kind == "i" or node.op in _SIZED_BY_FLOATS


def _derive(node: Node, types: Types, values: Values, opsets: Mapping[str, int]) -> Types | None:
    if node.op == deformable.OP:
        return [_deformable_attention(node, types)]
    if (schema := schema_of(node, opsets)) is None:
        return None
    if node.op == "Range":  # Exporters also give it vectors of one element, which runtimes take.
        types = [known and PartialType(known.dtype, ()) for known in types]
        values = [None if value is None or value.size != 1 else value.reshape(()) for value in values]
    if node.op == "Pad":  # Its axes may be INT32, which onnx's rule cannot read.
        values = [*values[:3], *(None if axes is None else axes.astype(np.int64) for axes in values[3:])]
    _check_magnitudes(node)
    _check_element_types(node, schema, types)
    results = _ask_onnx(schema, node, types, values, opsets)
    shapes: list[Any] = [known and known.shape for known in types]
    if node.op in ("LayerNormalization", "RMSNormalization"):
        _check_broadcast(shapes[1:], shapes[0])
    rule = _RULES.get(node.op) if not node.domain and opsets[""] >= 13 else None
    if rule and results[0] and shapes[0] is not None:
        shape = rule(node, shapes, values, results[0].shape)
        return [result and PartialType(result.dtype, shape) for result in results]
    return results


def _check_magnitudes(node: Node) -> None:
    """onnx's rules cut these to 32 bits, or overflow on them."""
    for key in node.attributes.keys() & _MOST.keys():
        numbers = value if isinstance(value := node.attributes[key], tuple | list) else (value,)
        if any(isinstance(number, int) and abs(number) > _MOST[key] for number in numbers):
            raise InvalidNodeError(f"its attribute {key!r} is {value}, and the limit is {_MOST[key]:,}")


def _check_element_types(node: Node, schema: Any, types: Types) -> None:
    """Of the inputs that take one type only, which onnx's rules read before they check it."""
    for formal, name, known in zip(schema.inputs, node.inputs, types, strict=False):
        wanted = _PLAIN_TYPES.get(formal.type_str)
        if known and wanted is not None and known.dtype != wanted:
            raise InvalidNodeError(
                f"it reads {name!r}, of type {known.dtype}, as its {formal.name}, which must be {wanted}"
            )


def _ask_onnx(schema: Any, node: Node, types: Types, values: Values, opsets: Mapping[str, int]) -> Types:
    proto = node_to_proto(node, opsets)
    proto.input[:] = names = [name and f"input {index}" for index, name in enumerate(node.inputs)]
    given = {
        name: helper.make_tensor_type_proto(onnx_type(known.dtype), known.shape) if known else onnx.TypeProto()
        for name, known in zip(names, types, strict=True)
    }
    data = {
        name: numpy_helper.from_array(value) for name, value in zip(names, values, strict=True) if value is not None
    }
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, given, data, opset_imports=imports)
    except onnx.checker.ValidationError as error:
        raise InvalidNodeError(str(error).splitlines()[0]) from error
    except (onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError) as error:
        kind = InvalidNodeError if "[TypeInferenceError]" in str(error) else MisfitError
        raise kind(str(error).splitlines()[0].split("] ", 1)[-1]) from error
    return [_read_type(found.get(name)) for name in node.outputs]


def _read_type(proto: onnx.TypeProto | None) -> PartialType | None:
    if proto is None or not (tensor := proto.tensor_type).elem_type:
        return None
    shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
    if any(size is not None and size < 0 for size in shape):
        raise MisfitError(f"its output would have the shape {format_shape(shape)}")
    return PartialType(numpy_type(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _differ(*sizes: int | None) -> bool:
    return len(set(sizes) - {None}) > 1


def _deformable_attention(node: Node, types: Types) -> PartialType:
    if len(types) != 5 or len(node.outputs) != 1 or types[0] is None or None in types:
        raise InvalidNodeError("it takes five inputs and gives one output")
    if any(known and known.dtype.kind != "i" for known in types[1:3]):
        raise InvalidNodeError("its levels' sizes and starts must be integers")
    ranks = (4, 2, 1, 6, 5)
    shapes = [
        known.shape if known and known.shape is not None else (None,) * n for known, n in zip(types, ranks, strict=True)
    ]
    if tuple(map(len, shapes)) != ranks:
        raise MisfitError(f"its inputs must have the ranks {ranks}")
    (batch, _, heads, channels), sizes, starts, locations, weights = shapes
    wanted = (batch, None, heads, sizes[0], None, 2)
    if any(map(_differ, wanted, locations, (*weights, sizes[1]))) or _differ(sizes[0], starts[0]):
        raise MisfitError("its inputs disagree on the batch, queries, heads, levels or points")
    return PartialType(types[0].dtype, (batch, locations[1], heads, channels))


def _reshape(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    if result is None:
        return (None,) * shapes[1][0] if shapes[1] and shapes[1][0] is not None and shapes[1][0] <= 64 else None
    if None not in shapes[0] and None not in result and math.prod(shapes[0]) != math.prod(result):
        raise MisfitError(f"{format_shape(shapes[0])} cannot be reshaped to {format_shape(result)}")
    return result


def _slice(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    padded: list[Any] = [*values, None, None]
    starts, ends, axes, steps = padded[1:5]
    known = [value is not None or not name for name, value in zip(node.inputs, values, strict=True)] + [True, True]
    if not known[3] or (axes is None and starts is None):
        return (None,) * len(shapes[0])
    shape = list(shapes[0])
    for i, axis in enumerate(range(starts.size) if axes is None else axes.ravel().tolist()):
        if not -len(shape) <= axis < len(shape):
            raise MisfitError(f"it has no axis {axis}")
        if all(known[1:]) and (size := shape[axis]) is not None:
            step = 1 if steps is None else steps.item(i)
            shape[axis] = len(range(size)[slice_along(starts.item(i), ends.item(i), step, size)])
        else:
            shape[axis] = None
    return tuple(shape)


def _convolution(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    if shapes[1] is None or result is None:
        return result
    if len(shapes[0]) != len(shapes[1]) or len(shapes[0]) < 3:
        raise MisfitError(f"its input has {len(shapes[0])} axes, and its weights have {len(shapes[1])}")
    if (groups := node.attributes.get("group", 1)) < 1 or (shapes[1][0] or 0) % groups:
        raise MisfitError(f"its weights of {format_shape(shapes[1])} do not divide into {groups} groups")
    per_group = shapes[1][1] and shapes[1][1] * node.attributes.get("group", 1)
    wanted = per_group if node.op == "Conv" else shapes[1][0]
    if _differ(shapes[0][1], wanted):
        raise MisfitError(f"its input has {shapes[0][1]} channels, and its weights are for {wanted}")
    if len(shapes) > 2 and shapes[2] is not None and (len(shapes[2]) != 1 or _differ(shapes[2][0], result[1])):
        raise MisfitError(f"its bias does not have one value for each of its {result[1]} channels")
    if node.op == "Conv" and not node.attributes.get("auto_pad", "").startswith("SAME"):
        for size, reach, before, after, _ in _windows(node, shapes[0], shapes[1][2:]):
            if None not in (size, reach) and size + before + after < reach:
                raise MisfitError("its input is smaller than its kernel")
    if node.op == "ConvTranspose" and node.attributes.get("auto_pad", "").startswith("SAME"):
        return _same_transposed(node, shapes, result)
    return result


def _same_transposed(node: Node, shapes: Sequence[Any], result: Any) -> Any:
    """At most the stride times the input's size, to which onnx's rule would add the output padding."""
    if "output_shape" in node.attributes or None in shapes[1]:
        return result
    windows = _windows(node, shapes[0], shapes[1][2:])
    extras = node.attributes.get("output_padding") or [0] * len(windows)
    sizes = (
        size and (size - 1) * stride + min(stride, reach + extra)
        for (size, reach, _, _, stride), extra in zip(windows, extras, strict=False)
    )
    return (*result[:2], *sizes)


def _clip(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    if any(_differ(size, 1) for bound in shapes[1:] for size in bound or ()):
        raise InvalidNodeError("its bounds must be single numbers")
    return result


def _gather_elements(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    rank, axis = len(shapes[0]), node.attributes.get("axis", 0)
    if not -rank <= axis < rank or (shapes[1] is not None and len(shapes[1]) != rank):
        raise MisfitError(f"its data and its indices must have the same axes, and axis {axis} among them")
    return result


def _quantization(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    parts = [tuple(size for size in shape if size != 1) for shape in shapes[1:] if shape and None not in shape]
    if any(0 in part for part in parts) and 0 not in shapes[0] and None not in shapes[0]:
        raise MisfitError("its scale or zero point is empty, and its input is not")
    if len(set(filter(None, parts))) > 1:
        raise InvalidNodeError("its zero points do not fit its scales")
    return result


def _prelu(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    """Runtimes broadcast both ways."""
    if shapes[1] is None:
        return result
    pairs = list(itertools.zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1))[::-1]
    if any(1 not in pair and _differ(*pair) for pair in pairs):
        raise MisfitError("its slopes do not fit its input")
    return tuple(slopes if size == 1 else size for size, slopes in pairs)


def _pool(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    """A window that would start in the padding is dropped, which onnx's rule does only from opset 22."""
    if result is None or not node.attributes.get("ceil_mode"):
        return result
    windows = _windows(node, shapes[0], node.attributes["kernel_shape"])
    if node.attributes.get("auto_pad", "").startswith("SAME"):
        return (*result[:2], *(size and -(-size // stride) for size, *_, stride in windows))
    counts = []
    for size, reach, before, after, stride in windows:
        count = None if size is None else -((reach - size - before - after) // stride) + 1
        counts.append(count - 1 if count and (count - 1) * stride >= size + before else count)
    return (*result[:2], *counts)


def _windows(node: Node, shape: PartialShape, kernel: PartialShape) -> list[tuple[Any, ...]]:
    """For each spatial axis: its size, the dilated kernel's, the padding before and after, and the stride."""
    rank = len(kernel)
    pads = node.attributes.get("pads") or (0,) * 2 * rank
    strides, dilations = (node.attributes.get(key) or (1,) * rank for key in ("strides", "dilations"))
    reaches = [size and (size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=False)]
    return list(zip(shape[2:], reaches, pads[:rank], pads[rank:], strides, strict=False))


def _resize(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    """Runtimes multiply by a scale in FP32, where 10 x 0.7 is 7. In FP64 it is a little less."""
    scales = values[2] if len(values) > 2 else None
    if scales is None or not scales.size or result is None:
        return result or (None,) * len(shapes[0])
    shape = list(shapes[0])
    for axis, scale in zip(node.attributes.get("axes") or range(len(shape)), scales, strict=False):
        shape[axis] = shape[axis] and int(np.float32(shape[axis]) * scale)
    return tuple(shape)


def _check_broadcast(parts: Sequence[PartialShape | None], whole: PartialShape | None) -> None:
    for part in parts:
        pairs = zip((part or ())[::-1], (whole or ())[::-1], strict=False)
        if any(size != 1 and _differ(size, wanted) for size, wanted in pairs):
            raise MisfitError(
                f"its scale or bias of {format_shape(part or ())} does not fit {format_shape(whole or ())}"
            )


def _gemm(node: Node, shapes: Sequence[Any], values: Values, result: Any) -> Any:
    _check_broadcast(shapes[2:], result)
    if shapes[1] is not None and len(shapes[0]) == len(shapes[1]) == 2:
        depths = shapes[0][0 if node.attributes.get("transA") else 1], shapes[1][node.attributes.get("transB", 0) != 0]
        if _differ(*depths):
            raise MisfitError(f"it cannot multiply rows of {depths[0]} by columns of {depths[1]}")
    return result


# Each takes the shapes and values of a node's inputs and onnx's shape for its output, and returns the right one.
_RULES: dict[str, Callable[[Node, Sequence[Any], Values, Any], PartialShape | None]] = {
    "AveragePool": _pool,
    "Clip": _clip,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "DequantizeLinear": _quantization,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "LpPool": _pool,
    "MaxPool": _pool,
    "PRelu": _prelu,
    "QuantizeLinear": _quantization,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
}
