"""Collects layers as they are lowered, and fuses each elementwise expression into the layer that it waits for."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.sizes.terms import broadcast_shapes, same
from halfstep.layers.expression import ROW_OPS, Expr, core, load, substitute, walk
from halfstep.layers.kinds import Core, Elementwise, MatMul, Normalization
from halfstep.layers.tensor import FLOATS, Tensor

_MOST_STEPS = 80  # Past this, an epilogue spills registers and compiles slowly.
_position = attrgetter("position")


@dataclass(eq=False)
class Draft:
    """A layer that can still gain outputs. Those that nothing reads are dropped at the end."""

    position: int
    core: Core
    inputs: tuple[Tensor, ...]
    shape: Shape
    outputs: dict[Tensor, Expr] = field(default_factory=dict)
    steps: int = 1
    """No output has more, which mostly saves counting."""
    is_read: bool = False
    """Until another layer reads it, it can be put off to wait for an operand."""
    is_apart: bool = False

    @property
    def is_scores(self) -> bool:
        """Whether it multiplies two float activations, as the first half of an attention does."""
        return isinstance(self.core, MatMul) and self.inputs[0].dtype in FLOATS and self.inputs[1].value is None

    @property
    def is_coreless(self) -> bool:
        return isinstance(self.core, Elementwise | Normalization)

    def can_hold(self, shape: Shape, row_shape: Shape | None) -> bool:
        """`row_shape` is what the expression's row operations run over, if it has any."""
        if not self.core.takes_epilogue:
            return False
        is_whole, is_statistic = same(shape, self.shape), same(shape, (*self.shape[:-1], 1))
        if row_shape is not None:
            return self.is_coreless and same(row_shape, self.shape) and (is_whole or is_statistic)
        if isinstance(self.core, Normalization):
            return is_whole or is_statistic
        return is_whole


class Fuser:
    def __init__(self) -> None:
        self._drafts: list[Draft] = []
        self._positions = itertools.count()
        self.producers: dict[Tensor, Draft] = {}
        self.last: Draft | None = None
        """The draft that most recently gained an output."""
        self.apart = False
        """Whether the present node may share a layer only with others that are set apart."""

    @property
    def drafts(self) -> list[Draft]:
        """In running order."""
        return sorted(self._drafts, key=_position)

    def add_layer(self, kind: Core, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype, name: str) -> Tensor:
        """The core's result, before any epilogue."""
        return self.add_output(self.add_draft(kind, inputs, shape), Tensor(name, shape, dtype), core(dtype, shape))

    def add_draft(self, kind: Core, inputs: Sequence[Tensor], shape: Shape) -> Draft:
        for source in self._sources(inputs):
            source.is_read = True
        self._drafts.append(Draft(next(self._positions), kind, tuple(inputs), shape, is_apart=self.apart))
        return self._drafts[-1]

    def add_output(self, draft: Draft, tensor: Tensor, expr: Expr) -> Tensor:
        draft.outputs[tensor] = expr
        self.producers[tensor] = self.last = draft
        return tensor

    def definition(self, tensor: Tensor) -> Expr:
        """How an elementwise layer computes the tensor, or else its load."""
        draft = self.producers.get(tensor)
        return draft.outputs[tensor] if draft and isinstance(draft.core, Elementwise) else load(tensor)

    def compute(self, expr: Expr, shape: Shape, name: str, finish: Callable[[Expr], Expr] | None = None) -> Tensor:
        """A tensor that holds `expr`. `finish` sees the expression after fusion, and may rewrite it."""
        parts = walk([expr])
        row_shape, loads = _row_shape(parts, shape), _loads(parts)
        sources = self._sources(loads)
        if found := self._fusion(expr, shape, parts):
            host, fused = found
            if host is not sources[0]:
                host.position = next(self._positions)
        else:
            host, fused = self.add_draft(Elementwise(), (), row_shape or shape), expr
        for source in sources:
            source.is_read |= source is not host
        if row_shape is not None:
            host.core = Normalization()
        result = finish(fused) if finish else fused
        host.steps += len(walk([result])) if finish else len(parts) - len([t for t in loads if t in host.outputs])
        return self.add_output(host, Tensor(name, shape, result.dtype), result)

    def host_of(self, expr: Expr) -> Draft | None:
        """The draft that `compute` would fuse the expression into."""
        found = self._fusion(expr, expr.shape, walk([expr]))
        return found[0] if found else None

    def _fusion(self, expr: Expr, shape: Shape, parts: list[Expr]) -> tuple[Draft, Expr] | None:
        row_shape, loads = _row_shape(parts, shape), _loads(parts)
        for host in _hosts(self._sources(loads)):
            if self.apart and not host.is_apart:
                continue
            if host.can_hold(shape, row_shape) and (fused := _fused(host, expr, loads, len(parts))):
                return host, fused
        return None

    def _sources(self, tensors: Sequence[Tensor]) -> list[Draft]:
        """The drafts that make the tensors, the latest first."""
        drafts = {draft for tensor in tensors if (draft := self.producers.get(tensor.root))}
        return sorted(drafts, key=_position, reverse=True) if len(drafts) > 1 else list(drafts)


def _row_shape(parts: list[Expr], shape: Shape) -> Shape | None:
    rows = [part.args[0].shape for part in parts if part.op in ROW_OPS]
    return broadcast_shapes(shape, *rows) if rows else None


def _loads(parts: list[Expr]) -> list[Tensor]:
    return [part.tensor for part in parts if part.tensor is not None and part.tensor.value is None]


def _hosts(sources: list[Draft]) -> list[Draft]:
    """The latest has all its operands ready. Scores come before it, as attention needs its mask in their epilogue."""
    if len(sources) < 2:
        return sources
    able = [draft for draft in sources if draft is sources[0] or not draft.is_read]
    return sorted(able, key=lambda draft: not draft.is_scores)


def _fused(host: Draft, expr: Expr, loads: list[Tensor], steps: int) -> Expr | None:
    for tensor in loads:
        if tensor.source is not None and tensor.root in host.outputs:
            return None
        if tensor in host.outputs and not same(host.outputs[tensor].shape, tensor.shape):
            return None  # The host spells out a broadcast, which a row operation needs.
    fused = substitute(expr, host.outputs.get)
    return fused if host.steps + steps <= _MOST_STEPS or len(walk([fused])) <= _MOST_STEPS else None
