"""Operators that find where the largest or least values lie, and those that mark one position along an axis."""

import math
from functools import partial
from typing import Literal

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import arange, indices, is_fixed
from halfstep.ir.sizes.terms import is_one, is_real
from halfstep.layers.expression import Expr, apply, cast, flatten, literal, load, parameter
from halfstep.layers.kinds import Gather, Reduction, TopK
from halfstep.layers.tensor import BOOL, BYTES, F32, FLOATS, I32, I64, Tensor
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import BatchRule, Op
from halfstep.ops.types import OnnxRule, PartialType, Sizing, Types, Values

_LONGEST_AXIS = 2**31 - 1  # Kernels hold a position in 32 bits.
_MOST_UNROLLED = 8


def _ranked(b: Builder, default_axis: int) -> tuple[Tensor, int]:
    """The input, and the axis along which it is ranked."""
    x, axis = b.input(0), b.attribute("axis", default_axis)
    require_type(x.dtype, (*FLOATS, *BYTES, I32, I64))
    require(-len(x.shape) <= axis < len(x.shape), "its axis is not one of its input's")
    require(x.shape[axis] <= _LONGEST_AXIS, f"it chooses among more than {_LONGEST_AXIS} elements")
    return b.floats(x) if x.dtype in FLOATS else b.stored(x), axis % len(x.shape)


def top_k(b: Builder) -> list[Value]:
    x, axis = _ranked(b, -1)
    order = [*(each for each in range(len(x.shape)) if each != axis), axis]
    rows, shape = x.transpose(order), tuple(b.shape[each] for each in order)
    if (largest := bool(b.attribute("largest", 1))) and is_one(shape[-1]):
        places = b.compute(cast(_place_of_extreme(b, "max", rows, len(shape) - 1), I64), shape)
    else:
        places = b.layer(TopK(largest), (rows,), shape, I64)
    picked = rows.reshape((*rows.shape, 1)), places.reshape((*shape, 1))
    values = b.layer(Gather(len(shape) - 1), picked, (*shape, 1), rows.dtype).reshape(shape)
    back = [order.index(each) for each in range(len(order))]
    return [Value(values.transpose(back), b.dtype), plain(places.transpose(back))]


def _places_along(shape: Shape, axis: int) -> Expr:
    return parameter(arange(shape[axis]).reshape((shape[axis], *[1] * (len(shape) - axis - 1))), I32)


def _widened(x: Tensor) -> Expr:
    return cast(load(x), F32 if x.dtype in FLOATS else I64 if x.dtype == I64 else I32)


def _place_among_few(op: Literal["max", "min"], x: Tensor, axis: int, last: bool) -> Expr:
    """One formula of the slices, as an axis this short would leave a reduction's vectors mostly empty."""
    best, *others = (_widened(x.slice(axis, indices(at, 1))) for at in range(x.shape[axis]))
    place = literal(0, I32)
    for at, value in enumerate(others, 1):
        wins = apply("less_equal" if last else "less", *((best, value) if op == "max" else (value, best)))
        if value.dtype == F32:
            wins = apply("or", wins, apply("is_nan", value))
            wins = wins if last else apply("and", wins, apply("equal", best, best))
        best, place = apply("where", wins, value, best), apply("where", wins, at, place)
    return place


def _place_of_extreme(b: Builder, op: Literal["max", "min"], x: Tensor, axis: int, last: bool = False) -> Expr:
    """One reduction finds the extreme, and another its place. Both read the stored values, so that one is equal."""
    if is_fixed(x.shape[axis]) and 1 < x.shape[axis] <= _MOST_UNROLLED:
        return _place_among_few(op, x, axis, last)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])

    def reduced(op: Literal["max", "min"], expr: Expr) -> Expr:
        terms, operands = flatten([expr])
        return load(b.layer(Reduction(op, (axis,), x.shape, terms), operands, kept, expr.dtype))

    values = _widened(x)
    is_extreme = apply("equal", values, reduced(op, values))
    if values.dtype == F32:
        is_extreme = apply("or", is_extreme, apply("is_nan", values))
    places = apply("where", is_extreme, _places_along(x.shape, axis), 0 if last else _LONGEST_AXIS)
    return reduced("max" if last else "min", places)


def arg_extreme(op: Literal["max", "min"], b: Builder) -> Value:
    x, axis = _ranked(b, 0)
    place = _place_of_extreme(b, op, x, axis, last=bool(b.attribute("select_last_index")))
    return plain(b.result(place, (*x.shape[:axis], 1, *x.shape[axis + 1 :])).tensor.reshape(b.shape))


def hardmax(b: Builder) -> Value:
    x, axis = _ranked(b, -1)
    is_hot = apply("equal", _places_along(x.shape, axis), _place_of_extreme(b, "max", x, axis))
    return b.result(apply("where", is_hot, literal(1), literal(0)))


def one_hot(b: Builder) -> Value:
    """An index outside the depth marks nothing."""
    given, values, axis = b.uniform(b.input(0)), b.uniform(b.input(2)), b.attribute("axis", -1) % len(b.shape)
    require(given.dtype != BOOL and values.tensor.size == 2, "it needs numbers for indices, and two values")
    depth = b.shape[axis]
    require(depth <= _LONGEST_AXIS, f"its depth is over {_LONGEST_AXIS}")
    index = cast(given.reshape((*b.shape[:axis], 1, *b.shape[axis + 1 :])).expression(), I64)
    index = apply("where", apply("less", index, 0), index + parameter(depth, I64), index)
    off, on = (values.over(values.tensor.reshape((2,)).slice(0, indices(at, 1))).expression() for at in range(2))
    return b.result(apply("where", apply("equal", cast(_places_along(b.shape, axis), I64), index), on, off))


def _top_k_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    """onnx's rule refuses a count of 0, which a detector that has found nothing gives, and ONNX Runtime takes."""
    x, count, axis = types[0], values[-1], node.attributes.get("axis", -1)
    if x and x.shape and -len(x.shape) <= axis < len(x.shape) and count is not None and count.tolist() == [0]:
        shape = tuple(0 if each == axis % len(x.shape) else size for each, size in enumerate(x.shape))
        return [PartialType(x.dtype, shape), PartialType(I64, shape)]
    return onnx_rule(types, values)


def _top_k_sizes(s: Sizing) -> list[Shape] | None:
    shape, axis, (count,) = list(s.shapes[0]), s.attribute("axis", -1), s.numbers(1)
    shape[axis], size = count, shape[axis]
    return [tuple(shape)] * 2 if count <= size else None


def _one_hot_sizes(s: Sizing) -> Shape | None:
    shape, (depth,) = s.shapes[0], s.numbers(1)
    axis, depth = s.attribute("axis", -1) % (len(shape) + 1), math.floor(depth) if is_real(depth) else depth
    return (*shape[:axis], depth, *shape[axis:]) if depth > 0 else None


OPS = [
    Op("ArgMax", partial(arg_extreme, "max"), is_discontinuous=True, batch_rule=BatchRule.SHOWN_BY_SHAPES),
    Op("ArgMin", partial(arg_extreme, "min"), is_discontinuous=True, batch_rule=BatchRule.SHOWN_BY_SHAPES),
    Op("Hardmax", hardmax, is_discontinuous=True, default_axis=-1),
    Op(
        "OneHot",
        one_hot,
        size_rule=_one_hot_sizes,
        sized_by="numbers",
        size_inputs=(1,),
        batch_rule=BatchRule.SHOWN_BY_SHAPES,
    ),
    Op(
        "TopK",
        top_k,
        type_rule=_top_k_types,
        size_rule=_top_k_sizes,
        size_inputs=(1,),
        is_discontinuous=True,
        default_axis=-1,
    ),
]
