"""Joins GEMMs that share their left side, as an attention's queries, keys and values do.

Their weights are laid side by side, each constant of their epilogues becomes a vector along the columns, and each
result becomes a slice of the one. No rounding point moves.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from halfstep.layers.expression import Expr, flatten, is_one_per_row, parameter, unflatten, walk
from halfstep.layers.kinds import Layer, MatMul, Network
from halfstep.layers.tensor import F32, Derived, Tensor, constant

_ALIGNED_COLUMNS = 16  # So that each slice is as well aligned as a tensor of its own.


class _UnlikeError(Exception):
    """The epilogues differ by more than their constants."""


def join_gemms(network: Network, derived: Derived) -> Network:
    results = {tensor.root for tensor in network.outputs.values()}
    families: dict[tuple, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        if _may_join(layer) and layer.outputs[0] not in results:
            families[layer.inputs[0], layer.core, layer.inputs[1].dtype].append(layer)

    heirs: dict[Layer, Layer | None] = {}
    slices: dict[Tensor, Tensor] = {}
    for family in families.values():
        if len(family) > 1 and (joined := _joined(family, derived)):
            heirs |= dict.fromkeys(family) | {family[0]: joined}
            start = 0
            for layer in family:
                columns = range(start, start := start + layer.shape[-1])
                slices[layer.outputs[0]] = joined.outputs[0].slice(len(layer.shape) - 1, columns)
    if not heirs:
        return network

    def moved(tensor: Tensor) -> Tensor:
        if tensor.root in slices and tensor not in slices:
            slices[tensor] = reduce(Tensor.viewed, tensor.views, slices[tensor.root])
        return slices.get(tensor, tensor)

    layers = tuple(
        replace(layer, inputs=tuple(map(moved, layer.inputs)), operands=tuple(map(moved, layer.operands)))
        for layer in filter(None, (heirs.get(each, each) for each in network.layers))
    )
    tensors = {name: value.over(moved(value.tensor)) for name, value in network.tensors.items()}
    return replace(network, layers=layers, tensors=tensors)


def _may_join(layer: Layer) -> bool:
    if not isinstance(layer.core, MatMul) or len(layer.outputs) > 1 or layer.inputs[1].value is None:
        return False
    return len(layer.inputs[1].shape) == 2 and not layer.shape[-1] % _ALIGNED_COLUMNS


def _joined(family: Sequence[Layer], derived: Derived) -> Layer | None:
    first, widths = family[0], [layer.shape[-1] for layer in family]
    try:
        result = _Joiner(widths).join(tuple(map(_epilogue_of, family)))
    except _UnlikeError:
        return None
    parts = [layer.inputs[1].array for layer in family]
    weights = constant(derived.get("side by side", parts, lambda: np.concatenate(parts, 1)), first.inputs[1].name)
    shape, (epilogue, operands) = (*first.shape[:-1], sum(widths)), flatten([result])
    nodes = tuple(node for layer in family for node in layer.nodes)
    output = Tensor(first.outputs[0].name, shape, result.dtype)
    return Layer(first.name, nodes, first.core, (first.inputs[0], weights), shape, epilogue, operands, (output,))


def _epilogue_of(layer: Layer) -> Expr:
    """With each constant term or factor on the right. Static INT8 keeps its exact steps."""
    done: dict[Expr, Expr] = {}
    for x in walk(unflatten(layer.epilogue, layer.operands, ())):
        args = tuple(done[arg] for arg in x.args)
        done[x] = replace(x, args=args[::-1] if x.op in ("add", "mul") and args[0].constant is not None else args)
    is_static_int8 = layer.precision == "int8" and not layer.is_scaled_by_row
    return done[x] if is_static_int8 else _folded(done[x])


def _folded(x: Expr) -> Expr:
    """(y * a + b) * c as y * (a * c) + b * c, which saves loading a vector."""
    if x.op == "cast":
        return replace(x, args=(_folded(x.args[0]),))
    y, constants = x, list[np.ndarray]()
    for op in ("mul", "add", "mul"):
        if y.op != op or y.dtype != F32 or (known := y.args[1].constant) is None:
            return x
        y, constants = y.args[0], [known.astype(np.float64), *constants]
    a, b, c = constants
    return x if y.op == "cast" else y * parameter(a * c) + parameter(b * c)


class _Joiner:
    """Makes one expression out of one from each sibling."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._done: dict[tuple[Expr, ...], Expr] = {}

    def join(self, exprs: tuple[Expr, ...]) -> Expr:
        if exprs not in self._done:
            self._done[exprs] = self._join(exprs)
        return self._done[exprs]

    def _join(self, exprs: tuple[Expr, ...]) -> Expr:
        first = exprs[0]
        if any(each.dtype != first.dtype for each in exprs):
            raise _UnlikeError
        is_same = all((each.op, each.tensor) == (first.op, first.tensor) for each in exprs)
        if is_same and first.op == "literal" and all(each.number == first.number for each in exprs):
            return first
        if all(each.constant is not None for each in exprs):
            return self._along_columns(exprs)
        if not is_same:
            return self._with_idle_steps(exprs)
        if first.tensor and not is_one_per_row(first.tensor.shape):
            raise _UnlikeError
        args = tuple(map(self.join, zip(*(each.args for each in exprs), strict=True)))
        if first.op == "cast" and any(each.number != first.number for each in exprs):
            raise _UnlikeError
        return replace(first, args=args)

    def _along_columns(self, exprs: tuple[Expr, ...]) -> Expr:
        arrays = [np.asarray(each.constant) for each in exprs]
        if any(array.size > (array.shape or (1,))[-1] for array in arrays):
            raise _UnlikeError
        if all(array.size == 1 and array.tobytes() == arrays[0].tobytes() for array in arrays):
            return exprs[0]
        pieces = (np.broadcast_to(array.ravel(), width) for array, width in zip(arrays, self._widths, strict=True))
        return parameter(np.concatenate(list(pieces)), exprs[0].dtype)

    def _with_idle_steps(self, exprs: tuple[Expr, ...]) -> Expr:
        """Where only some have a factor or a bias, the others get one that changes nothing."""
        for op, idle in (("mul", 1.0), ("add", -0.0)):
            have = [each.op == op and each.dtype == F32 and each.args[1].constant is not None for each in exprs]
            if any(have):
                pairs = zip(exprs, have, strict=True)
                return self.join(tuple(x if has else Expr(op, (x, parameter(idle)), F32, ()) for x, has in pairs))
        raise _UnlikeError
