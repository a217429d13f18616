"""Moves a formula up through transposes, reshapes and rolls, so that it fuses into the layer behind them.

The formula's other operands get the inverse moves, and its result gets the moves themselves.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import all_indices, is_fixed, typical
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import ROW_OPS, Expr, load, substitute, walk
from halfstep.layers.fusion import Draft, Fuser
from halfstep.layers.kinds import (
    Attention,
    Blocked,
    Concat,
    Convolution,
    Depthwise,
    MatMul,
    Normalization,
    Pool,
    Segment,
)
from halfstep.layers.tensor import Tensor, View

_CHANNELS_LAST = Convolution | Depthwise | Pool
_IN_ORDER = MatMul | Blocked | Attention | Normalization | Segment


class Roll(NamedTuple):
    """A concatenation of slices that has each element of one tensor once."""

    axis: int
    spans: tuple[range, ...]


class Move(NamedTuple):
    how: View | Roll
    source: Tensor


class Lifted(NamedTuple):
    expr: Expr
    moves: list[Move]
    """From the formula as it was given, back to the layer."""
    is_statistic: bool

    def moved_back(self, fuser: Fuser, result: Tensor) -> Tensor:
        last = fuser.last
        for how, _ in reversed(self.moves):
            if isinstance(how, Roll):
                pieces = [result.slice(how.axis, span) for span in how.spans]
                result = fuser.add_layer(Concat(how.axis), pieces, result.shape, result.dtype, result.name)
            elif how.op == "transpose":
                result = result.transpose(how.detail)
            else:
                result = result.reshape((*how.shape[:-1], 1) if self.is_statistic else how.shape)
        fuser.last = last
        return result


def lifted(fuser: Fuser, expr: Expr) -> Lifted | None:
    """None unless the formula then joins a layer, which it otherwise would not, and no operand needs a new copy."""
    parts = walk([expr])
    rows = [part.args[0].shape for part in parts if part.op in ROW_OPS]
    shape = rows[0] if rows else expr.shape
    operands = list(dict.fromkeys(part.tensor for part in parts if part.tensor is not None))
    paths = [path for each in operands if same(each.shape, shape) and (path := _moves_behind(fuser, each))]
    is_statistic = not same(expr.shape, shape)
    if not paths or not all(same(each, shape) for each in rows) or fuser.host_of(expr):
        return None
    if is_statistic and not same(expr.shape, (*shape[:-1], 1)):
        return None
    for moves in paths:
        host = fuser.producers.get(moves[-1].source)
        if host is None or (rows and not all(map(_keeps_rows, moves))):
            continue
        undone = {each: _undone(fuser, each, moves, host) for each in operands}
        loads = {old: load(new) for old, new in undone.items() if new}
        if len(loads) == len(operands) and fuser.host_of(result := substitute(expr, loads.get)) is host:
            return Lifted(result, moves, is_statistic)
    return None


def _moves_behind(fuser: Fuser, tensor: Tensor) -> list[Move]:
    """The moves that lead back from the tensor and keep all its elements, the nearest first."""
    moves = []
    while move := _last_move(fuser, tensor):
        moves.append(move)
        tensor = move.source
    return moves


def _last_move(fuser: Fuser, tensor: Tensor) -> Move | None:
    if tensor.source and tensor.view:
        return Move(tensor.view, tensor.source) if tensor.view.op in ("reshape", "transpose") else None
    draft = fuser.producers.get(tensor)
    if draft is None or not isinstance(draft.core, Concat):
        return None
    axis, source, spans = draft.core.axis, draft.inputs[0].source, []
    if source is None or not same(source.shape, tensor.shape) or not is_fixed(source.shape[axis]):
        return None
    for piece in draft.inputs:
        if piece.source is not source or piece.view is None or piece.view.op != "slice":
            return None
        ranges = list(piece.view.detail)
        span, ranges[axis] = ranges[axis], all_indices(source.shape[axis])
        if not isinstance(span, range) or not same(tuple(ranges), tuple(map(all_indices, source.shape))):
            return None
        spans.append(span)
    has_each_once = len({index for span in spans for index in span}) == source.shape[axis]
    return Move(Roll(axis, tuple(spans)), source) if has_each_once else None


def _keeps_rows(move: Move) -> bool:
    how, last = move.how, len(move.source.shape) - 1
    if isinstance(how, Roll):
        return how.axis != last
    return how.detail[-1] == last if how.op == "transpose" else same(how.shape[-1:], move.source.shape[-1:])


def _undone(fuser: Fuser, operand: Tensor, moves: Sequence[Move], host: Draft) -> Tensor | None:
    """The operand as the host is to read it. None if a broadcast would be spelled out, or the operand copied."""
    if all(map(is_one, operand.shape)) and operand.root not in host.outputs:
        return operand.reshape(())
    for how, source in moves:
        full = source.shape if isinstance(how, Roll) else how.shape
        operand = operand.reshape((1,) * (len(full) - len(operand.shape)) + operand.shape)
        if isinstance(how, Roll):
            if not is_one(operand.shape[how.axis]):
                own = _last_move(fuser, operand)
                if own is None or not isinstance(own.how, Roll) or own.how != how:
                    return None
                operand = own.source
        elif how.op == "transpose":
            operand = operand.transpose([how.detail.index(axis) for axis in range(len(full))])
        elif (shape := _before_reshape(operand.shape, source.shape, full)) is None:
            return None
        else:
            operand = operand.reshape(shape)
    if operand.value is not None:
        leading = next((axis for axis, size in enumerate(operand.shape) if size != 1), 0)
        return operand.reshape(operand.shape[leading:])
    return operand if operand in host.outputs or _lies_well(fuser, operand, host) else None


def _before_reshape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape that broadcasts to `old` as `operand` does to `new`."""
    shape: list[int] = []
    for before, after in _reshaped_together(old, new):
        if same(operand[after], new[after]):
            shape += old[before]
        elif all(map(is_one, operand[after])):
            shape += [1] * len(old[before])
        else:
            return None
    return tuple(shape)


def _reshaped_together(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have as many elements in both shapes, at all sizes."""
    old_ends, new_ends = ({size: end for end, size in enumerate(accumulate(each, mul), 1)} for each in (old, new))
    ends = [(0, 0), *((end, new_ends[size]) for size, end in old_ends.items() if size in new_ends)]
    for first, last in pairwise(dict.fromkeys([*ends, (len(old), len(new))])):
        yield slice(first[0], last[0]), slice(first[1], last[1])


def _lies_well(fuser: Fuser, operand: Tensor, host: Draft) -> bool:
    """Whether the host can read it in place, if its root has an order of axes that the layer behind it writes."""
    root, maker = operand.root, fuser.producers.get(operand.root)
    in_order = tuple(range(len(root.shape)))
    orders = [] if maker and isinstance(maker.core, _CHANNELS_LAST) else [in_order]
    if maker and not isinstance(maker.core, _IN_ORDER):
        orders.append((*in_order[:1], *in_order[2:], *in_order[1:2]))
    axis = 1 if isinstance(host.core, _CHANNELS_LAST) else -1
    needs_axis = isinstance(host.core, _CHANNELS_LAST | _IN_ORDER)
    return any(
        (strides := _typical_strides(operand, order)) is not None
        and (not needs_axis or is_one(operand.shape[axis]) or strides[axis] in (0, 1))
        for order in orders
    )


def _typical_strides(tensor: Tensor, order: Sequence[int]) -> list[int] | None:
    """None if no strides give the view. They are plain numbers, so comparing them adds no guard."""
    source, view, strides = tensor.source, tensor.view, [0] * len(tensor.shape)
    if source is None or view is None:
        step = 1
        for axis in reversed(order):
            strides[axis], step = step, step * typical(tensor.shape[axis])
        return strides
    if (old := _typical_strides(source, order)) is None:
        return None
    if view.op == "transpose":
        return [old[axis] for axis in view.detail]
    if view.op == "slice":
        return [stride * typical(span.step) for stride, span in zip(old, view.detail, strict=True)]
    if view.op == "expand":
        kept = [0 if is_one(size) else stride for size, stride in zip(source.shape, old, strict=True)]
        return strides[len(kept) :] + kept
    for before, after in _reshaped_together(source.shape, view.shape):
        axes = zip(source.shape[before], old[before], strict=True)
        moving = [(typical(size), stride) for size, stride in axes if not is_one(size)]
        if any(outer != size * inner for (_, outer), (size, inner) in pairwise(moving)):
            return None
        step = moving[-1][1] if moving else 0
        for axis in reversed(range(after.start, after.stop)):
            strides[axis], step = step, step * typical(view.shape[axis])
    return strides
