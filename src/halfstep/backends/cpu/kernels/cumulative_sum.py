"""Running sums down the rows of [outer, row, lane], added one after another."""

import math
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import SCALAR, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.kinds import CumulativeSum
from halfstep.layers.tensor import F32, FLOATS


@dataclass(frozen=True)
class Accumulate:
    core: CumulativeSum
    x: Access
    has_lanes: bool
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        width, rows, chunks = 2 * code.isa.lanes, code.number("rows"), code.number("chunks")
        dtype = F32 if self.x.dtype in FLOATS else self.x.dtype
        for unit in code.my_range("units"):
            outer, lane = unit // chunks, unit % chunks * width
            span = code.first_lanes(code.number("length") - lane, width) if self.has_lanes else SCALAR
            start, finisher = self.x.start(code, outer), self.epilogue.along(code, outer, lane, span)
            total = Variable(code.value(0, dtype).spread(span.width))
            for step in code.range(rows):
                row, before = rows - 1 - step if self.core.reverse else step, total.get()
                total.set(before + convert(self.x.load(self.x.row_of(start, row), lane, span), dtype))
                finisher.row(row, before if self.core.exclusive else total.get())


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (outers, rows, length), (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, CumulativeSum) and x
    chunks = divide_up(length, 2 * machine.isa.lanes)
    arguments: dict[str, Argument] = {"units": outers * chunks, "chunks": chunks, "rows": rows, "length": length}
    epilogue = Epilogue.bound(placed, lambda place: place, 1, arguments)
    kernel = Accumulate(core, bind("x", x, 1, arguments), not is_one(length), epilogue)
    cycles = math.prod((outers, chunks, rows)) * (2 + epilogue.cycles)
    return [Launch(kernel, arguments, machine.tasks_for(outers * chunks, cycles), cycles)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(-1),)), only_tactic("cumulative_sum"), _launches)
