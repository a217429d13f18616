"""Reductions over any axes. Vectors run along the longest contiguous axis, whether it is kept or reduced."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.formulas import COMBINERS, Rendering
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind, formula_cycles
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    fixed_or_none,
    only_tactic,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up, largest, smallest, typical
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.expression import Formula
from halfstep.layers.kinds import Reduction, identity_for
from halfstep.layers.tensor import I64

_PARTIALS = 4  # Independent totals hide the latency of an add.


@dataclass(frozen=True)
class Reduce:
    """The terms are [outer: kept axes, row: reduced axes, lane].

    `lanes` is 0 if the lanes are reduced too, and None if their count is an argument.
    """

    op: str
    terms: Formula
    operands: tuple[Access, ...]
    lanes: int | None
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        width, zero = 2 * code.isa.lanes, code.value(0, I64)
        chunks = (code.size("length", self.lanes) + (width - 1)) // width or 1
        for unit in code.my_range("units"):
            outer, lane = unit // chunks, unit % chunks * width
            starts = [each.start(code, outer) for each in self.operands]
            if self.lanes == 0:
                self.epilogue.along(code, outer, zero, Span()).row(zero, self._along_lanes(code, starts, width))
            else:
                for span in self._spans(code, lane, width):
                    total = self._down_rows(code, starts, lane, span)
                    self.epilogue.along(code, outer, lane, span).row(zero, total)

    def _spans(self, code: KernelCode, lane: Value, width: int) -> Iterable[Span]:
        if self.lanes is None:
            return [code.first_lanes(code.number("length") - lane, width)]
        return map(
            Span, code.cases(code.value(self.lanes, I64) - lane, [self.lanes % width or width, min(self.lanes, width)])
        )

    def _term(self, code: KernelCode, starts: list[Pointer], row: Value, lane: Value, span: Span) -> Value:
        loaded = [
            each.load(each.row_of(start, row), lane, span) for each, start in zip(self.operands, starts, strict=True)
        ]
        return Rendering(code, self.terms, loaded.__getitem__, real=span.mask).results()[0].spread(span.width)

    def _identity(self, code: KernelCode) -> Value:
        dtype = self.terms.steps[self.terms.results[0]].dtype
        return code.value(identity_for(self.op, dtype), dtype)

    def _start(self, code: KernelCode, width: int) -> Variable:
        return Variable(self._identity(code).spread(width))

    def _down_rows(self, code: KernelCode, starts: list[Pointer], lane: Value, span: Span) -> Value:
        combine, rows = COMBINERS[self.op], code.number("rows")
        totals, whole = [self._start(code, span.width) for _ in range(_PARTIALS)], rows & -_PARTIALS
        for row in code.range(0, whole, _PARTIALS):
            for index, total in enumerate(totals):
                total.set(combine(total.get(), self._term(code, starts, row + index, lane, span)))
        for row in code.range(whole, rows):
            totals[0].set(combine(totals[0].get(), self._term(code, starts, row, lane, span)))
        return combine(combine(totals[0].get(), totals[1].get()), combine(totals[2].get(), totals[3].get()))

    def _along_lanes(self, code: KernelCode, starts: list[Pointer], width: int) -> Value:
        combine, total = COMBINERS[self.op], self._start(code, width)
        for row in code.range(code.number("rows")):
            for lane, span in code.spans(code.number("length"), width):
                term = self._term(code, starts, row, lane, span)
                total.set(combine(total.get(), span.mask.choose(term, self._identity(code)) if span.mask else term))
        return total.get().fold(combine)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    assert isinstance(core, Reduction)
    terms = [place.broadcast(core.extent) for place in placed.inputs if place]
    operands, outputs = (
        [place.broadcast(shape) for place in places if place] for places in (placed.operands, placed.outputs)
    )

    def suits_vectors(axis: int) -> bool:
        written = axis in core.axes or all(is_one(place.strides[axis]) for place in outputs)
        is_read = {place.strides[axis] for place in terms + operands} <= {0, 1}
        return not is_one(core.extent[axis]) and written and is_read

    lane = max(filter(suits_vectors, range(len(shape))), key=lambda axis: typical(core.extent[axis]), default=None)
    kept = [axis for axis in range(len(shape)) if axis not in core.axes and axis != lane]
    reduced = [axis for axis in core.axes if axis != lane]

    def arrange(place: Strided) -> Strided:
        moved = place.transposed(kept + reduced)
        last = (1, 0) if lane is None else (place.shape[lane], place.strides[lane])
        return moved.with_axes([*moved.shape, last[0]], [*moved.strides, last[1]])

    length = 1 if lane is None else core.extent[lane]
    lanes = 0 if lane in core.axes else length
    units = math.prod(shape[axis] for axis in kept) * largest(divide_up(lanes, 2 * machine.isa.lanes), 1)
    arguments: dict[str, Argument] = {
        "units": units,
        "length": length,
        "rows": math.prod(core.extent[axis] for axis in reduced),
    }
    accesses = tuple(bind(f"term{index}", arrange(place), len(kept), arguments) for index, place in enumerate(terms))
    kernel = Reduce(
        core.op, core.terms, accesses, fixed_or_none(lanes), Epilogue.bound(placed, arrange, len(kept), arguments)
    )
    cycles = math.prod(core.extent) / smallest(length, machine.isa.lanes) * formula_cycles(core.terms)
    return [Launch(kernel, arguments, machine.tasks_for(units, cycles), cycles)]


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),) * len(layer.inputs)), only_tactic("reduce"), _launches)
