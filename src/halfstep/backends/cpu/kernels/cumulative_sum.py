"""Running sums down the rows of [outer, row, lane], added one after another."""

from collections.abc import Iterator
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import SCALAR, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, Finisher, bind
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.layers.kinds import CumulativeSum
from halfstep.layers.tensor import F32, FLOATS, I64

_CHUNK = 512  # Lanes whose totals a task keeps in its scratch memory.


@dataclass(frozen=True)
class Accumulate:
    """`lanes` is the length of a row whose totals fit one register, and otherwise 0."""

    core: CumulativeSum
    x: Access
    lanes: int
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        chunks, zero = code.number("chunks"), code.value(0, F32 if self.x.dtype in FLOATS else self.x.dtype)
        for unit in code.my_range("units"):
            if self.lanes:
                self._in_register(code, zero, unit)
            else:
                self._in_scratch(code, zero, unit // chunks, unit % chunks * _CHUNK)

    def _in_register(self, code: KernelCode, zero: Value, outer: Value) -> None:
        span = Span(self.lanes) if self.lanes > 1 else SCALAR
        start, finisher = self.x.start(code, outer), self.epilogue.along(code, outer, code.value(0, I64), span)
        total = Variable(zero.spread(span.width))
        for row in self._rows(code):
            total.set(self._add(total.get(), self.x.row_of(start, row).load(span), finisher, row))

    def _in_scratch(self, code: KernelCode, zero: Value, outer: Value, first: Value) -> None:
        width, totals = code.isa.lanes, code.scratch.of(zero.dtype)
        start, length = self.x.start(code, outer), (code.number("length") - first).at_most(_CHUNK)
        for lane in code.range(0, length, width):
            (totals + lane).store(zero.spread(width))
        for row in self._rows(code):
            values = self.x.row_of(start, row)
            for lane, span in code.spans(length, width):
                before, finisher = (
                    (totals + lane).load(Span(width)),
                    self.epilogue.along(code, outer, first + lane, span),
                )
                (totals + lane).store(self._add(before, self.x.load(values, first + lane, span), finisher, row))

    def _rows(self, code: KernelCode) -> Iterator[Value]:
        rows = code.number("rows")
        for step in code.range(rows):
            yield rows - 1 - step if self.core.reverse else step

    def _add(self, before: Value, term: Value, finisher: Finisher, row: Value) -> Value:
        """Stores the row's results, and gives the new total."""
        after = before + convert(term, before.dtype)
        finisher.row(row, before if self.core.exclusive else after)
        return after


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (outers, rows, length), (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, CumulativeSum) and x
    chunks = divide_up(length, _CHUNK)
    arguments: dict[str, Argument] = {"units": outers * chunks, "chunks": chunks, "rows": rows, "length": length}
    epilogue = Epilogue.bound(placed, lambda place: place, 1, arguments)
    lanes = length if is_fixed(length) and length <= machine.isa.lanes else 0
    kernel = Accumulate(core, bind("x", x, 1, arguments), lanes, epilogue)
    cycles = outers * rows * divide_up(length, machine.isa.lanes) * (2 + epilogue.cycles)
    return [Launch(kernel, arguments, machine.tasks_for(outers * chunks, cycles), cycles, _CHUNK * I64.itemsize)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(-1),)), only_tactic("cumulative_sum"), _launches)
