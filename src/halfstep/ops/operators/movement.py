"""Operators that pick and move elements, and compute nothing. Narrow values stay narrow."""

import math

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.layers.kinds import Gather, TopK
from halfstep.layers.tensor import FLOATS, I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import ALL_INPUTS, Op, Role
from halfstep.ops.operators.resize import Taps, resampled
from halfstep.ops.types import MaybeShape, MisfitError, OnnxRule, Shapes, Types, Values

_LONGEST_AXIS = 1 << 16  # The TopK kernel compares every pair of elements.


def concat(b: Builder) -> Value:
    pieces = [b.uniform(value) for value in map(b.value, b.node.inputs) if value.tensor.size]
    if len({piece.encoding for piece in pieces}) > 1:
        pieces = [plain(b.stored(piece)) for piece in pieces]
    return pieces[0].over(b.concat([piece.tensor for piece in pieces], b.attribute("axis") % len(b.shape)))


def pad(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    amounts, fill, axes = (b.constant_input(position) for position in (1, 2, 3))
    assert amounts is not None
    listed = range(len(x.shape)) if axes is None else [axis % len(x.shape) for axis in axes.tolist()]
    pads = {
        axis: (before, after) for axis, (before, after) in zip(listed, amounts.reshape(2, -1).T.tolist(), strict=True)
    }
    for axis, (before, after) in pads.items():
        kept = range(max(-before, 0), x.shape[axis] - max(-after, 0))
        require(kept, "it crops a whole axis")
        x = x.over(x.tensor.slice(axis, kept))
    pads = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pads.items() if max(before, after) > 0}

    mode = b.attribute("mode", "constant")
    if mode != "constant":
        require(mode in ("reflect", "edge", "wrap"), f"its mode is {mode}")
        indices = {axis: np.pad(np.arange(x.shape[axis]), both, mode) for axis, both in pads.items()}
        return resampled(b, x, {axis: Taps.nearest(picked) for axis, picked in indices.items()})
    if fill is not None and fill.size and fill.any():
        return plain(_bordered(b, b.stored(x), pads, fill.reshape(())))
    return x.over(_bordered(b, x.tensor, pads, np.array(x.zero)))


def _bordered(b: Builder, tensor: Tensor, pads: dict[int, tuple[int, int]], fill: np.ndarray) -> Tensor:
    border = constant(fill.astype(tensor.dtype))
    for axis, (before, after) in pads.items():
        low, high = (border.expand((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])) for size in (before, after))
        tensor = b.concat([piece for piece in (low, tensor, high) if piece.size], axis)
    return tensor


def _indices(b: Builder) -> Tensor:
    require_type(b.input(1).dtype, (I32, I64))
    return b.stored(b.input(1))


def gather(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return _gathered(b, x, _indices(b), b.attribute("axis", 0) % len(x.shape))


def gather_nd(b: Builder) -> Value:
    """The axes that it indexes, and those of the batch, merge into one."""
    x, indices, batch = b.uniform(b.input(0)), _indices(b), b.attribute("batch_dims", 0)
    *leading, count = indices.shape
    sizes = x.shape[: batch + count]
    require(tuple(leading[:batch]) == sizes[:batch], "its indices do not fit its data")
    if len(sizes) > 1:
        require(indices.value is not None, "its indices are not constant")
        positions = [*np.indices(leading, sparse=True)[:batch], *np.moveaxis(indices.array, -1, 0)]
        inside = (-size <= each.min() and each.max() < size for each, size in zip(positions, sizes, strict=True))
        require(all(inside), "an index is outside its data")
        indices = constant(np.asarray(np.ravel_multi_index(positions, sizes, mode="wrap"), I64))
    return _gathered(b, x.reshape((math.prod(sizes), *x.shape[len(sizes) :])), indices, 0)


def _gathered(b: Builder, x: Value, indices: Tensor, axis: int) -> Value:
    size = x.shape[axis]
    if indices.value is not None and (run := _as_range(indices.value, size)):
        return x.over(x.tensor.slice(axis, run).reshape(b.shape))
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    inputs = x.tensor.reshape((before, size, after)), indices.reshape((1, indices.size, 1))
    return x.over(b.layer(Gather(1), inputs, (before, indices.size, after), x.tensor.dtype).reshape(b.shape))


def _as_range(indices: np.ndarray, size: int) -> range | None:
    """The indices as a slice, if they are evenly spaced and inside the axis."""
    flat = np.where(indices < 0, indices + size, indices).ravel()
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if not step or flat.min() < 0 or flat.max() >= size or (np.diff(flat) != step).any():
        return None
    return range(int(flat[0]), int(flat[-1]) + step, step)


def gather_elements(b: Builder) -> Value:
    x, indices = b.uniform(b.input(0)), _indices(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    data = x.tensor
    require(len(indices.shape) == len(x.shape), "its indices do not fit its data")
    for each, size in enumerate(indices.shape):
        require(each == axis or size <= x.shape[each], "its indices do not fit its data")
        data = data if each == axis else data.slice(each, range(size))
    inputs = data.reshape((*data.shape, 1)), indices.reshape((*indices.shape, 1))
    return x.over(b.layer(Gather(axis), inputs, (*b.shape, 1), data.dtype).reshape(b.shape))


def top_k(b: Builder) -> list[Value]:
    require_type(b.dtype, FLOATS)
    x = b.input(0)
    order = list(range(len(x.shape)))
    order.append(axis := order.pop(b.attribute("axis", -1)))
    require(x.shape[axis] <= _LONGEST_AXIS, f"it chooses among more than {_LONGEST_AXIS} elements")
    rows, shape = b.floats(x).transpose(order), tuple(b.shape[each] for each in order)
    indices = b.layer(TopK(bool(b.attribute("largest", 1))), (rows,), shape, I64)
    picked = rows.reshape((*rows.shape, 1)), indices.reshape((*shape, 1))
    values = b.layer(Gather(len(shape) - 1), picked, (*shape, 1), rows.dtype).reshape(shape)
    back = [order.index(each) for each in range(len(order))]
    return [Value(values.transpose(back), b.dtype), plain(indices.transpose(back))]


def _compute_gather_elements(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> np.ndarray:
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return x[tuple(index)]


def _compute_gather_nd(x: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    if batch_dims:
        raise NotImplementedError
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _gather_elements_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    rank, axis = len(shapes[0]), node.attributes.get("axis", 0)
    if not -rank <= axis < rank or (shapes[1] is not None and len(shapes[1]) != rank):
        raise MisfitError(f"its data and its indices must have the same axes, and axis {axis} among them")
    return result


def _pad_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    """A Pad's axes may be INT32, which onnx's rule cannot read."""
    return onnx_rule(types, [*values[:3], *(None if axes is None else axes.astype(I64) for axes in values[3:])])


def _gather_role(graph: Graph, node: Node) -> Role:
    table = graph.constants.get(node.inputs[0])
    is_table = table is not None and table.dtype == "float32" and table.ndim == 2 and not node.attributes.get("axis")
    return Role.EMBEDDING if is_table else Role.MOVE


OPS = [
    Op(
        "Concat",
        concat,
        lambda *parts, axis: np.concatenate(parts, axis),
        sized_by="shapes",
        role=Role.MOVE,
        data_inputs=ALL_INPUTS,
        default_axis=0,
    ),
    Op(
        "Gather",
        gather,
        lambda x, indices, axis=0: np.asarray(np.take(x, indices, axis), x.dtype),
        sized_by="shapes",
        role=_gather_role,
        default_axis=0,
    ),
    Op("GatherElements", gather_elements, _compute_gather_elements, shape_rule=_gather_elements_shape, default_axis=0),
    Op("GatherND", gather_nd, _compute_gather_nd),
    Op("Pad", pad, type_rule=_pad_types, role=Role.MOVE),
    Op("TopK", top_k, is_offered=lambda abilities: abilities.top_k, is_discontinuous=True, default_axis=-1),
]
