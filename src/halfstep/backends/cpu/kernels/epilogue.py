"""How kernels reach the tensors of a formula.

Each kernel sees its result as [outer, row, lane]. An element lies at base + outers[outer] + rows[row] + lane. The two
tables make any strides, halo or broadcast look alike, so they need no kernel of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.code import SCALAR, Pointer, Span, Value
from halfstep.backends.cpu.formulas import Rendering
from halfstep.backends.cpu.launch import Argument, KernelCode, offsets_along
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.formula import Formula


class Access(NamedTuple):
    """A tensor among a kernel's arguments."""

    name: str
    dtype: np.dtype
    by_row: bool
    by_lane: bool

    def start(self, code: KernelCode, outer: Value) -> Pointer:
        return code.pointer(self.name, self.dtype) + code.pointer(f"{self.name}.outers")[outer]

    def row_of(self, start: Pointer, row: Value, table: Pointer | None = None) -> Pointer:
        assert isinstance(start.code, KernelCode)
        return start + (table or self.table(start.code))[row] if self.by_row else start

    def table(self, code: KernelCode) -> Pointer:
        return code.pointer(f"{self.name}.rows")

    def at(self, code: KernelCode, outer: Value, row: Value) -> Pointer:
        return self.row_of(self.start(code, outer), row)

    def load(self, row: Pointer, lane: Value, span: Span) -> Value:
        return (row + lane).load(span) if self.by_lane else row.load(SCALAR)


def bind(name: str, place: Strided, outer_axes: int, arguments: dict[str, Argument]) -> Access:
    """Add the arguments for a tensor whose axes run: outer ones, those of the rows, and the lanes."""
    # What is not constant counts as varying even in one row, so that a longer input finds its kernel compiled.
    by_row = place.buffer.data is None or any(place.strides[outer_axes:-1])
    arguments[name], arguments[f"{name}.outers"] = place, offsets_along(place, 0, outer_axes)
    if by_row:
        arguments[f"{name}.rows"] = offsets_along(place, outer_axes, -1)
    return Access(name, place.dtype, by_row, place.strides[-1] != 0)


def formula_cycles(formula: Formula) -> float:
    """Roughly, for each vector."""
    return 2 + sum(8 if step.op in ("exp", "erf", "tanh", "sigmoid", "log") else 0.5 for step in formula.steps)


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    operands: tuple[Access, ...]
    outputs: tuple[Access, ...]

    @staticmethod
    def bound(
        placed: PlacedLayer, arrange: Callable[[Strided], Strided], outer_axes: int, arguments: dict[str, Argument]
    ) -> "Epilogue":
        """`arrange` takes a tensor of the layer's shape to the kernel's order of axes."""

        def bind_all(prefix: str, places: Sequence[Strided | None]) -> tuple[Access, ...]:
            whole = (arrange(place.broadcast(placed.layer.shape)) for place in places if place)
            return tuple(bind(f"{prefix}{index}", place, outer_axes, arguments) for index, place in enumerate(whole))

        return Epilogue(placed.layer.epilogue, bind_all("operand", placed.operands), bind_all("output", placed.outputs))

    @property
    def cycles(self) -> float:
        return formula_cycles(self.formula)

    def along(self, code: KernelCode, outer: Value, lane: Value, span: Span) -> Callable[[Value, Value], None]:
        """A function that finishes these lanes of a row, given the core's result. What rows share is loaded now."""
        tensors = self.operands + self.outputs
        starts = {each: each.start(code, outer) + (lane if each.by_lane else 0) for each in tensors}
        tables = {each: each.table(code) for each in tensors if each.by_row}

        def load(each: Access, start: Pointer) -> Value:
            return start.load(span if each.by_lane else SCALAR)

        shared = {each: load(each, starts[each]) for each in self.operands if not each.by_row}

        def finish(row: Value, core: Value) -> None:
            rows = {each: each.row_of(starts[each], row, table) for each, table in tables.items()}
            operands = [shared.get(each) or load(each, rows[each]) for each in self.operands]
            results = Rendering(code, self.formula, operands.__getitem__, core).results()
            for output, result in zip(self.outputs, results, strict=True):
                rows[output].store(result, span)

        return finish
