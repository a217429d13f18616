"""Operators that pick elements by their positions. Narrow values stay narrow."""

import math

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.arithmetic import all_indices, arange, guard, indices, is_fixed
from halfstep.ir.sizes.terms import Table
from halfstep.layers.expression import Expr, apply, cast, literal, load, parameter
from halfstep.layers.kinds import Gather
from halfstep.layers.tensor import BOOL, I32, I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import Op, Role
from halfstep.ops.operators.blocked import blocked_rows
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Sizing, Values


def given_positions(b: Builder) -> Tensor:
    require_type(b.input(1).dtype, (I32, I64))
    return b.stored(b.input(1))


def gather(b: Builder) -> Value:
    positions = given_positions(b)
    if rows := blocked_rows(b, positions):
        return plain(b.result(load(rows), rows.shape).tensor.reshape(b.shape))
    x = b.uniform(b.input(0))
    return _gathered(b, x, positions, b.attribute("axis", 0) % len(x.shape))


def gather_nd(b: Builder) -> Value:
    """The axes that it indexes, and those of the batch, merge into one."""
    x, given, batch = b.uniform(b.input(0)), given_positions(b), b.attribute("batch_dims", 0)
    *leading, count = given.shape
    sizes = x.shape[: batch + count]
    require(tuple(leading[:batch]) == sizes[:batch], "its indices do not fit its data")
    positions = flat_positions(b, given, sizes, batch)
    return _gathered(b, x.reshape((math.prod(sizes), *x.shape[len(sizes) :])), positions, 0)


def flat_positions(b: Builder, given: Tensor, sizes: Shape, batch: int) -> Tensor:
    """Each tuple of indices as one position along the axes of `sizes`, merged."""
    leading = given.shape[:-1]
    if len(sizes) > 1 and given.value is not None:
        columns = zip(np.moveaxis(given.value, -1, 0), sizes[batch:], strict=True)
        inside = (-size <= int(each.min()) and int(each.max()) < size for each, size in columns)
        require(all(inside), "an index is outside its data")
    if len(sizes) > 1 and given.value is not None and is_fixed(*sizes):
        positions = [*np.indices(leading, sparse=True)[:batch], *np.moveaxis(given.value, -1, 0)]
        given = constant(np.asarray(np.ravel_multi_index(positions, sizes, mode="wrap"), I64))
    elif len(sizes) > 1:
        given = b.compute(_merged_positions(given, sizes, batch), leading)
    return given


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
    x, positions = b.uniform(b.input(0)), given_positions(b)
    axis = b.attribute("axis", 0) % len(x.shape)
    data = x.tensor
    require(len(positions.shape) == len(x.shape), "its indices do not fit its data")
    for each, size in enumerate(positions.shape):
        require(each == axis or size <= x.shape[each], "its indices do not fit its data")
        data = data if each == axis else data.slice(each, all_indices(size))
    inputs = data.reshape((*data.shape, 1)), positions.reshape((*positions.shape, 1))
    return x.over(b.layer(Gather(axis), inputs, (*b.shape, 1), data.dtype).reshape(b.shape))


def _compute_gather_elements(x: np.ndarray, positions: np.ndarray, axis: int = 0) -> np.ndarray:
    index: list[np.ndarray] = list(np.indices(positions.shape, sparse=True))
    index[axis] = positions
    return x[tuple(index)]


def _compute_gather_nd(x: np.ndarray, positions: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    if batch_dims:
        raise NotImplementedError
    return x[tuple(np.moveaxis(positions, -1, 0))]


def _gather_sizes(s: Sizing) -> Shape:
    """Positions that are known are guarded, so that a sequence too long for its table reaches no kernel."""
    x, axis, given = s.shapes[0], s.attribute("axis", 0) % len(s.shapes[0]), s.values[1]
    if isinstance(given, Table):
        guard((given >= -x[axis]) & (given < x[axis]))
    elif given is not None and given.size:
        for position in given.flat if given.dtype == object else (int(given.min()), int(given.max())):
            guard(-x[axis] <= position < x[axis])
    return *x[:axis], *s.shapes[1], *x[axis + 1 :]


def _check_gather_indices(node: Node, shapes: Shapes, values: Values) -> None:
    x, given, axis = shapes[0], values[1], node.attributes.get("axis", 0)
    if x and given is not None and -len(x) <= axis < len(x):
        _check_inside(given, axis % len(x), x[axis])


def _check_inside(positions: np.ndarray, axis: int, size: int | None) -> None:
    """For a size that is a term, this is its guard."""
    for end in (int(positions.min()), int(positions.max())) if positions.size else ():
        if size is not None and not -size <= end < size:
            raise MisfitError(f"index {end} is out of bounds for axis {axis} with size {size}")


def _gather_nd_sizes(s: Sizing) -> Shape:
    x, (*leading, count) = s.shapes
    return *leading, *x[s.attribute("batch_dims", 0) + count :]


def _check_gather_nd_indices(node: Node, shapes: Shapes, values: Values) -> None:
    x, given, batch = shapes[0], values[1], node.attributes.get("batch_dims", 0)
    if x and given is not None and given.ndim and batch >= 0:
        for axis, positions in zip(range(batch, len(x)), np.moveaxis(given, -1, 0), strict=False):
            _check_inside(np.asarray(positions), axis, x[axis])


def _gather_elements_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    rank, axis = len(shapes[0]), node.attributes.get("axis", 0)
    if not -rank <= axis < rank or (shapes[1] is not None and len(shapes[1]) != rank):
        raise MisfitError(f"its data and its indices must have the same axes, and axis {axis} among them")
    return result


def _gather_role(graph: Graph, node: Node) -> Role:
    table = graph.constants.get(node.inputs[0])
    is_table = table is not None and table.dtype == "float32" and table.ndim == 2 and not node.attributes.get("axis")
    return Role.EMBEDDING if is_table else Role.MOVE


OPS = [
    Op(
        "Gather",
        gather,
        lambda x, positions, axis=0: np.asarray(np.take(x, positions, axis), x.dtype),
        size_rule=_gather_sizes,
        sized_by="shapes",
        check_indices=_check_gather_indices,
        role=_gather_role,
        default_axis=0,
    ),
    Op("GatherElements", gather_elements, _compute_gather_elements, shape_rule=_gather_elements_shape, default_axis=0),
    Op("GatherND", gather_nd, _compute_gather_nd, size_rule=_gather_nd_sizes, check_indices=_check_gather_nd_indices),
]
