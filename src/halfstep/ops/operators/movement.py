"""Operators that pick and move elements, and compute nothing. Narrow values stay narrow."""

import math

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.arithmetic import all_indices, arange, clamped, guard, indices, is_fixed, largest, smallest
from halfstep.ir.sizes.terms import Table, same
from halfstep.layers.expression import Expr, apply, cast, literal, load, parameter
from halfstep.layers.kinds import Gather, TopK
from halfstep.layers.tensor import BOOL, FLOATS, I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import ALL_INPUTS, Op, Role
from halfstep.ops.operators.resize import Taps, resampled
from halfstep.ops.types import MaybeShape, MisfitError, OnnxRule, Shapes, Sizing, Types, Values, require_equal

_LONGEST_AXIS = 1 << 16  # The TopK kernel compares every pair of elements.


def concat(b: Builder) -> Value:
    pieces = [b.uniform(value) for value in map(b.value, b.node.inputs) if not same(value.tensor.size, 0)]
    if len({piece.encoding for piece in pieces}) > 1:
        pieces = [plain(b.stored(piece)) for piece in pieces]
    return pieces[0].over(b.concat([piece.tensor for piece in pieces], b.attribute("axis") % len(b.shape)))


def pad(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    pads, fill = _pads_by_axis(b.sizes_input(1), b.sizes_input(3), len(x.shape)), b.constant_input(2)
    for axis, (before, after) in pads.items():
        first = max(0, -before)
        kept = x.shape[axis] - first - max(0, -after)
        require(kept > 0, "it crops a whole axis")
        x = x.over(x.tensor.slice(axis, indices(first, kept)))
    pads = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pads.items()}
    pads = {axis: both for axis, both in pads.items() if not same(both, (0, 0))}

    mode = b.attribute("mode", "constant")
    if mode != "constant":
        require(mode in ("reflect", "edge", "wrap"), f"its mode is {mode}")
        picks = {axis: _padded_indices(x.shape[axis], *both, mode) for axis, both in pads.items()}
        return resampled(b, x, {axis: Taps.nearest(picked) for axis, picked in picks.items()})
    if fill is not None and fill.size and fill.any():
        return plain(_bordered(b, b.stored(x), pads, fill.reshape(())))
    return x.over(_bordered(b, x.tensor, pads, np.array(x.zero)))


def _pads_by_axis(amounts: list[int], axes: list[int], rank: int) -> dict[int, tuple[int, int]]:
    listed = [axis % rank for axis in axes] or range(rank)
    return dict(zip(listed, zip(amounts[: len(listed)], amounts[len(listed) :], strict=True), strict=True))


def _padded_indices(size: int, before: int, after: int, mode: str) -> np.ndarray:
    places = arange(before + size + after) - before
    if mode != "reflect":
        return clamped(places, 0, size - 1) if mode == "edge" else places % size
    period = 2 * (size - 1)
    places = places % largest(period, 1)
    return smallest(places, period - places)


def _bordered(b: Builder, tensor: Tensor, pads: dict[int, tuple[int, int]], fill: np.ndarray) -> Tensor:
    border = constant(fill.astype(tensor.dtype))
    for axis, (before, after) in pads.items():
        low, high = (border.expand((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])) for size in (before, after))
        tensor = b.concat([piece for piece in (low, tensor, high) if not same(piece.size, 0)], axis)
    return tensor


def _positions(b: Builder) -> Tensor:
    require_type(b.input(1).dtype, (I32, I64))
    return b.stored(b.input(1))


def gather(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return _gathered(b, x, _positions(b), b.attribute("axis", 0) % len(x.shape))


def gather_nd(b: Builder) -> Value:
    """The axes that it indexes, and those of the batch, merge into one."""
    x, given, batch = b.uniform(b.input(0)), _positions(b), b.attribute("batch_dims", 0)
    *leading, count = given.shape
    sizes = x.shape[: batch + count]
    require(tuple(leading[:batch]) == sizes[:batch], "its indices do not fit its data")
    if len(sizes) > 1 and given.value is not None:
        columns = zip(np.moveaxis(given.value, -1, 0), sizes[batch:], strict=True)
        inside = (-size <= int(each.min()) and int(each.max()) < size for each, size in columns)
        require(all(inside), "an index is outside its data")
    if len(sizes) > 1 and given.value is not None and is_fixed(*sizes):
        positions = [*np.indices(leading, sparse=True)[:batch], *np.moveaxis(given.value, -1, 0)]
        given = constant(np.asarray(np.ravel_multi_index(positions, sizes, mode="wrap"), I64))
    elif len(sizes) > 1:
        given = b.compute(_merged_positions(given, sizes, batch), tuple(leading))
    return _gathered(b, x.reshape((math.prod(sizes), *x.shape[len(sizes) :])), given, 0)


def _merged_positions(given: Tensor, sizes: Shape, batch: int) -> Expr:
    """One that is outside its own axis is put outside the merged axis, where the gather reports it."""
    leading = given.shape[:-1]
    merged, inside = literal(0, I64), literal(True, BOOL)
    for axis, size in enumerate(sizes):
        extent = parameter(size, I64)
        if axis < batch:
            place = parameter(arange(size).reshape((size, *[1] * (len(leading) - axis - 1))), I64)
        else:
            place = cast(load(given.slice(len(leading), indices(axis - batch, 1)).reshape(leading)), I64)
            place = apply("where", apply("less", place, 0), place + extent, place)
            inside = apply("and", inside, apply("and", apply("less_equal", 0, place), apply("less", place, extent)))
        merged = merged * extent + place
    return apply("where", inside, merged, parameter(math.prod(sizes), I64))


def _gathered(b: Builder, x: Value, positions: Tensor, axis: int) -> Value:
    size = x.shape[axis]
    if positions.value is not None and (run := _as_range(positions.value, size)):
        return x.over(x.tensor.slice(axis, run).reshape(b.shape))
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    inputs = x.tensor.reshape((before, size, after)), positions.reshape((1, positions.size, 1))
    return x.over(b.layer(Gather(1), inputs, (before, positions.size, after), x.tensor.dtype).reshape(b.shape))


def _as_range(positions: np.ndarray, size: int) -> range | None:
    """The positions as a slice, if they are evenly spaced and inside the axis."""
    flat = positions.ravel().astype(I64)
    flat = np.where(flat < 0, flat + size, flat) if is_fixed(size) else flat
    step, shift = int(flat[1] - flat[0]) if len(flat) > 1 else 1, size if flat.max() < 0 and not is_fixed(size) else 0
    if not step or (np.diff(flat) != step).any() or int(flat.min()) + shift < 0 or int(flat.max()) + shift >= size:
        return None
    return indices(int(flat[0]) + shift, len(flat), step)


def gather_elements(b: Builder) -> Value:
    x, positions = b.uniform(b.input(0)), _positions(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    data = x.tensor
    require(len(positions.shape) == len(x.shape), "its indices do not fit its data")
    for each, size in enumerate(positions.shape):
        require(each == axis or size <= x.shape[each], "its indices do not fit its data")
        data = data if each == axis else data.slice(each, all_indices(size))
    inputs = data.reshape((*data.shape, 1)), positions.reshape((*positions.shape, 1))
    return x.over(b.layer(Gather(axis), inputs, (*b.shape, 1), data.dtype).reshape(b.shape))


def triangle(b: Builder) -> Value:
    rows, columns = b.shape[-2:]
    diagonal = parameter(arange(columns), I64) - parameter(arange(rows)[:, None], I64)
    edge = b.input(1).reshape(()).expression() if b.has_input(1) else literal(0, I64)
    is_kept = apply("less_equal", *((edge, diagonal) if b.attribute("upper", 1) else (diagonal, edge)))
    return b.result(apply("where", is_kept, b.input(0).expression(), 0))


def top_k(b: Builder) -> list[Value]:
    require_type(b.dtype, FLOATS)
    x = b.input(0)
    order = list(range(len(x.shape)))
    order.append(axis := order.pop(b.attribute("axis", -1)))
    require(x.shape[axis] <= _LONGEST_AXIS, f"it chooses among more than {_LONGEST_AXIS} elements")
    rows, shape = b.floats(x).transpose(order), tuple(b.shape[each] for each in order)
    places = b.layer(TopK(bool(b.attribute("largest", 1))), (rows,), shape, I64)
    picked = rows.reshape((*rows.shape, 1)), places.reshape((*shape, 1))
    values = b.layer(Gather(len(shape) - 1), picked, (*shape, 1), rows.dtype).reshape(shape)
    back = [order.index(each) for each in range(len(order))]
    return [Value(values.transpose(back), b.dtype), plain(places.transpose(back))]


def _compute_gather_elements(x: np.ndarray, positions: np.ndarray, axis: int = 0) -> np.ndarray:
    index: list[np.ndarray] = list(np.indices(positions.shape, sparse=True))
    index[axis] = positions
    return x[tuple(index)]


def _compute_gather_nd(x: np.ndarray, positions: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    if batch_dims:
        raise NotImplementedError
    return x[tuple(np.moveaxis(positions, -1, 0))]


def _compute_trilu(x: np.ndarray, k: np.ndarray | None = None, *, upper: int = 1) -> np.ndarray:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _concat_sizes(s: Sizing) -> Shape:
    along = s.attribute("axis") % len(s.shapes[0])
    axes = list(zip(*s.shapes, strict=False))
    for sizes in axes[:along] + axes[along + 1 :]:
        require_equal(*sizes)
    return tuple(sum(sizes) if axis == along else sizes[0] for axis, sizes in enumerate(axes))


def _gather_sizes(s: Sizing) -> Shape:
    """Positions that are known are guarded, so that a sequence too long for its table reaches no kernel."""
    x, axis, given = s.shapes[0], s.attribute("axis", 0) % len(s.shapes[0]), s.values[1]
    if isinstance(given, Table):
        guard((given >= -x[axis]) & (given < x[axis]))
    elif given is not None and given.size:
        for position in given.flat if given.dtype == object else (int(given.min()), int(given.max())):
            guard(-x[axis] <= position < x[axis])
    return *x[:axis], *s.shapes[1], *x[axis + 1 :]


def _pad_sizes(s: Sizing) -> Shape:
    pads = _pads_by_axis(s.numbers(1), s.numbers(3), len(s.shapes[0]))
    return tuple(size + sum(pads.get(axis, ())) for axis, size in enumerate(s.shapes[0]))


def _top_k_sizes(s: Sizing) -> list[Shape] | None:
    shape, axis, (count,) = list(s.shapes[0]), s.attribute("axis", -1), s.numbers(1)
    shape[axis], size = count, shape[axis]
    return [tuple(shape)] * 2 if count <= size else None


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
        size_rule=_concat_sizes,
        sized_by="shapes",
        role=Role.MOVE,
        data_inputs=ALL_INPUTS,
        default_axis=0,
    ),
    Op(
        "Gather",
        gather,
        lambda x, positions, axis=0: np.asarray(np.take(x, positions, axis), x.dtype),
        size_rule=_gather_sizes,
        sized_by="shapes",
        role=_gather_role,
        default_axis=0,
    ),
    Op("GatherElements", gather_elements, _compute_gather_elements, shape_rule=_gather_elements_shape, default_axis=0),
    Op("GatherND", gather_nd, _compute_gather_nd),
    Op("Pad", pad, type_rule=_pad_types, size_rule=_pad_sizes, role=Role.MOVE),
    Op("Trilu", triangle, _compute_trilu),
    Op(
        "TopK",
        top_k,
        size_rule=_top_k_sizes,
        is_offered=lambda abilities: abilities.top_k,
        is_discontinuous=True,
        default_axis=-1,
    ),
]
