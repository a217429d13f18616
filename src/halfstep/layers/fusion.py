"""Collects layers as they are lowered, and fuses each elementwise expression into the layer that it waits for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfstep.layers.expression import ROW_OPS, Expr, broadcast_shapes, core, load, substitute, walk
from halfstep.layers.kinds import Concat, Core, Elementwise, Normalization, Segment
from halfstep.layers.tensor import Tensor
from halfstep.model.graph import Shape

_MOST_STEPS = 80  # Past this, an epilogue spills registers and compiles slowly.


@dataclass(eq=False)
class Draft:
    """A layer that can still gain outputs. Those that nothing reads are dropped at the end."""

    position: int
    core: Core
    inputs: tuple[Tensor, ...]
    shape: Shape
    outputs: dict[Tensor, Expr] = field(default_factory=dict)

    @property
    def is_coreless(self) -> bool:
        return isinstance(self.core, Elementwise | Normalization)

    def can_hold(self, shape: Shape, row_shape: Shape | None) -> bool:
        """`row_shape` is what the expression's row operations run over, if it has any."""
        if row_shape is not None:
            return self.is_coreless and row_shape == self.shape and shape in (self.shape, (*self.shape[:-1], 1))
        if isinstance(self.core, Normalization):
            return shape in (self.shape, (*self.shape[:-1], 1))
        return shape == self.shape and not isinstance(self.core, Concat | Segment)


class Fuser:
    def __init__(self) -> None:
        self.drafts: list[Draft] = []
        self.producers: dict[Tensor, Draft] = {}
        self.last: Draft | None = None
        """The draft that most recently gained an output."""

    def add_layer(self, kind: Core, inputs: Sequence[Tensor], shape: Shape, dtype: np.dtype, name: str) -> Tensor:
        """The core's result, before any epilogue."""
        return self.add_output(self.add_draft(kind, inputs, shape), Tensor(name, shape, dtype), core(dtype, shape))

    def add_draft(self, kind: Core, inputs: Sequence[Tensor], shape: Shape) -> Draft:
        self.drafts.append(Draft(len(self.drafts), kind, tuple(inputs), shape))
        return self.drafts[-1]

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
        rows = [part.args[0].shape for part in parts if part.op in ROW_OPS]
        row_shape = broadcast_shapes(shape, *rows) if rows else None
        loads = [part.tensor for part in parts if part.tensor is not None and part.tensor.value is None]

        # Everything else that the expression reads is ready by the time its latest producer runs.
        sources = [self.producers[tensor.root] for tensor in loads if tensor.root in self.producers]
        host = max(sources, key=lambda draft: draft.position, default=None)
        fused = self._fused(host, expr, loads) if host and host.can_hold(shape, row_shape) else None
        if host is None or fused is None:
            host, fused = self.add_draft(Elementwise(), (), row_shape or shape), expr
        if rows:
            host.core = Normalization()
        result = finish(fused) if finish else fused
        return self.add_output(host, Tensor(name, shape, result.dtype), result)

    @staticmethod
    def _fused(host: Draft, expr: Expr, loads: list[Tensor]) -> Expr | None:
        if any(tensor.source is not None and tensor.root in host.outputs for tensor in loads):
            return None
        fused = substitute(expr, host.outputs.get)
        return fused if len(walk([fused])) <= _MOST_STEPS else None
