"""How kernels reach the tensors of a formula.

Each kernel sees its result as [outer, row, lane]. An element lies at base + outers[outer] + rows[row] + lane. The two
tables make any strides, halo or broadcast look alike, so they need no kernel of their own.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.byte_results import relaxed_for_bytes
from halfstep.backends.cpu.codegen.code import CACHE_LINE, SCALAR, Pointer, Span, Value, Variable, joined, power_of_two
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.launch import Argument, KernelCode, offsets_along
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import BOOL, I64

_CHAINS = 4  # Registers of results that an epilogue works on at once.
_MOST_IN_A_GROUP = 12
_SLOW_OPS = {"pow": 30} | dict.fromkeys(("exp", "erf", "tanh", "sigmoid", "log", "sin", "cos"), 8)


class Access(NamedTuple):
    """A tensor among a kernel's arguments."""

    name: str
    dtype: np.dtype
    by_outer: bool
    by_row: bool
    by_lane: bool

    def start(self, code: KernelCode, outer: Value) -> Pointer:
        return code.pointer(self.name, self.dtype) + (
            code.pointer(f"{self.name}.outers")[outer] if self.by_outer else 0
        )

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
    is_variable = place.buffer.data is None
    by_outer = outer_axes > 0 and (is_variable or _moves(place.strides[:outer_axes]))
    by_row = is_variable or _moves(place.strides[outer_axes:-1])
    arguments[name] = place
    if by_outer:
        arguments[f"{name}.outers"] = offsets_along(place, 0, outer_axes)
    if by_row:
        arguments[f"{name}.rows"] = offsets_along(place, outer_axes, -1)
    return Access(name, place.dtype, by_outer, by_row, _moves(place.strides[-1:]))


def _moves(strides: Sequence[int]) -> bool:
    return not same(tuple(strides), (0,) * len(strides))


@size_cache(maxsize=256)
def formula_cycles(formula: Formula) -> float:
    """Roughly, for each vector."""
    return 2 + sum(_SLOW_OPS.get(step.op, 0.5) for step in formula.steps)


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    operands: tuple[Access, ...]
    outputs: tuple[Access, ...]
    prefetches: bool = False

    @staticmethod
    def bound(
        placed: PlacedLayer, arrange: Callable[[Strided], Strided], outer_axes: int, arguments: dict[str, Argument]
    ) -> "Epilogue":
        """`arrange` takes a tensor of the layer's shape to the kernel's order of axes."""

        def arranged(place: Strided) -> Strided:
            is_number = place.buffer.data is not None and not _moves(place.strides)
            return place.with_axes([1], [0]) if is_number else arrange(place.broadcast(placed.layer.shape))

        def bind_all(prefix: str, places: Sequence[Strided | None]) -> tuple[Access, ...]:
            whole = (arranged(place) for place in places if place)
            return tuple(bind(f"{prefix}{index}", place, outer_axes, arguments) for index, place in enumerate(whole))

        formula = relaxed_for_bytes(placed.layer.epilogue, placed.operands)
        return Epilogue(formula, bind_all("operand", placed.operands), bind_all("output", placed.outputs))

    def prefetching(self, rows: int, arguments: dict[str, Argument]) -> "Epilogue":
        """This epilogue, made to fetch what it will read and write `rows` rows later."""
        for each in self.operands + self.outputs:
            if isinstance(place := arguments[each.name], Strided) and each.by_row and each.by_lane:
                arguments[f"{each.name}.ahead"] = rows * place.strides[-2]
        return replace(self, prefetches=True)

    @property
    def cycles(self) -> float:
        return formula_cycles(self.formula)

    def along(self, code: KernelCode, outer: Value, lane: Value, span: Span) -> "Finisher":
        return Finisher(self, code, outer, lane, span)


class Finisher:
    """Applies an epilogue to one span of lanes, and stores the results."""

    def __init__(self, epilogue: Epilogue, code: KernelCode, outer: Value, lane: Value, span: Span) -> None:
        self._epilogue, self._code, self._span = epilogue, code, span
        self._width = power_of_two(span.width)
        tensors = epilogue.operands + epilogue.outputs
        self._starts = {each: each.start(code, outer) + (lane if each.by_lane else 0) for each in tensors}
        self._tables = {each: each.table(code) for each in tensors if each.by_row}

    def row(self, row: Value, core: Value) -> None:
        self.several([row], [core])

    def several(self, rows: list[Value], cores: list[Value]) -> None:
        """All are read before any is stored, so a row may be given twice."""
        self._finish(self._shared(), rows, cores)

    def rows(self, first: Value, start: Value | int, end: Value, cores: Pointer, pitch: int, tile_rows: int) -> None:
        """Rows first + i for i from start to end, whose cores lie `pitch` apart.

        Narrow rows go several at a time, which fills the lanes and overlaps their long chains of arithmetic.
        """
        code, shared = self._code, self._shared()
        i = Variable(code.value(start, I64))
        for group in dict.fromkeys((self.group(tile_rows), 1)):
            with code.repeat_while(lambda group=group: i.get() + group <= end):  # type: ignore[misc]
                corner, row = cores + i.get() * pitch, first + i.get()
                loaded = [(corner + each * pitch).load(Span(self._span.width)) for each in range(group)]
                self._finish(shared, [row + each for each in range(group)], loaded)
                i.set(i.get() + group)

    def group(self, tile_rows: int) -> int:
        formula = self._epilogue.formula
        gains = formula.uses("quantize") or formula_cycles(formula) > 6
        if not gains or self._span.mask:
            return 1
        most = max(1, min(tile_rows, _MOST_IN_A_GROUP, _CHAINS * self._code.isa.lanes // self._width))
        return min(range(most, most // 2, -1), key=lambda group: tile_rows % group)

    def _load(self, each: Access, start: Pointer) -> Value:
        return start.load(self._span if each.by_lane else SCALAR).filled_out()

    def _shared(self) -> dict[Access, Value]:
        return {each: self._load(each, self._starts[each]) for each in self._epilogue.operands if not each.by_row}

    def _real_lanes(self, rows: int) -> Value | None:
        code, (width, mask) = self._code, self._span
        if not code.overflow or (mask is None and width == self._width):
            return None
        return joined([(mask or code.value(True, BOOL).spread(width)).filled_out()] * rows)

    def _finish(self, shared: dict[Access, Value], rows: list[Value], cores: list[Value]) -> None:
        width, pitch = self._span.width, self._width

        def pointers(each: Access) -> list[Pointer]:
            found = [each.row_of(self._starts[each], row, self._tables[each]) for row in rows]
            if self._epilogue.prefetches and each.by_lane:
                for pointer, lane in itertools.product(found, range(0, width, CACHE_LINE // each.dtype.itemsize)):
                    (pointer + self._code.number(f"{each.name}.ahead") + lane).prefetch()
            return found

        def together(values: list[Value]) -> Value:
            return values[0] if len(values) == 1 else joined([value.spread(pitch) for value in values])

        def operand(index: int) -> Value:
            each = self._epilogue.operands[index]
            if each in shared:
                return together([shared[each]] * (len(rows) if each.by_lane else 1))
            return together([self._load(each, pointer) for pointer in pointers(each)])

        core = together([each.filled_out() for each in cores])
        results = Rendering(self._code, self._epilogue.formula, operand, core, self._real_lanes(len(rows))).results()
        for output, result in zip(self._epilogue.outputs, results, strict=True):
            for index, pointer in enumerate(pointers(output)):
                first = index * pitch if result.width > pitch else 0
                part = result.lanes(range(first, first + width)) if result.width else result
                pointer.store(part, self._span)
