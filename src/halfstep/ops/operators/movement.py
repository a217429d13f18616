"""Operators that join, pad or blank elements, and compute nothing. Narrow values stay narrow."""

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import arange, clamped, indices, largest, smallest
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import apply, literal, parameter
from halfstep.layers.tensor import I64, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import ALL_INPUTS, Op, Role
from halfstep.ops.operators.resize import Taps, resampled
from halfstep.ops.types import OnnxRule, Sizing, Types, Values, require_equal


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


def pad_of_nothing(b: Builder) -> Value:
    require(
        b.attribute("mode", "constant") == "constant" and same(b.input(0).tensor.size, 0), "it works on an empty tensor"
    )
    fill = b.constant_input(2)
    return b.filled(fill.item() if fill is not None and fill.size else 0)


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


def triangle(b: Builder) -> Value:
    rows, columns = b.shape[-2:]
    diagonal = parameter(arange(columns), I64) - parameter(arange(rows)[:, None], I64)
    edge = b.input(1).reshape(()).expression() if b.has_input(1) else literal(0, I64)
    is_kept = apply("less_equal", *((edge, diagonal) if b.attribute("upper", 1) else (diagonal, edge)))
    return b.result(apply("where", is_kept, b.input(0).expression(), 0))


def _compute_trilu(x: np.ndarray, k: np.ndarray | None = None, *, upper: int = 1) -> np.ndarray:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _concat_sizes(s: Sizing) -> Shape:
    along = s.attribute("axis") % len(s.shapes[0])
    axes = list(zip(*s.shapes, strict=False))
    for sizes in axes[:along] + axes[along + 1 :]:
        require_equal(*sizes)
    return tuple(sum(sizes) if axis == along else sizes[0] for axis, sizes in enumerate(axes))


def _pad_sizes(s: Sizing) -> Shape:
    pads = _pads_by_axis(s.numbers(1), s.numbers(3), len(s.shapes[0]))
    return tuple(size + sum(pads.get(axis, ())) for axis, size in enumerate(s.shapes[0]))


def _pad_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    """A Pad's axes may be INT32, which onnx's rule cannot read."""
    return onnx_rule(types, [*values[:3], *(None if axes is None else axes.astype(I64) for axes in values[3:])])


OPS = [
    Op(
        "Concat",
        concat,
        lambda *parts, axis: np.concatenate(parts, axis),
        on_empty=concat,
        size_rule=_concat_sizes,
        sized_by="shapes",
        role=Role.MOVE,
        data_inputs=ALL_INPUTS,
        default_axis=0,
    ),
    Op(
        "Pad",
        pad,
        type_rule=_pad_types,
        on_empty=pad_of_nothing,
        size_rule=_pad_sizes,
        size_inputs=(1, 3),
        role=Role.MOVE,
    ),
    Op("Trilu", triangle, _compute_trilu),
]
