"""Rows picked by indices that are known only at run time. A bad index reads row 0 and sets the layer's status."""

import math
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Value
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import allocate
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.kinds import Gather
from halfstep.layers.tensor import I64


def checked_index(code: KernelCode, given: Value) -> Value:
    """For a kernel with the arguments `size` and `status`."""
    index, size = convert(given, I64), code.number("size")
    index = (index < 0).choose(index + size, index)
    is_inside = (index >= 0) & (index < size)
    with code.when(~is_inside):
        code.pointer("status").store(code.value(1, I64))
    return is_inside.choose(index, 0)


@dataclass(frozen=True)
class Take:
    """`lanes` is 1 for single elements, and 0 for rows whose length is an argument."""

    data: Access
    indices: Access
    lanes: int
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        outer = code.value(0, I64)
        for row in code.my_range("rows"):
            index = checked_index(code, self.indices.at(code, outer, row).load())
            source = self.data.at(code, outer, row) + index * code.number("stride")
            for lane, span in code.spans(self.lanes or code.number("length"), code.isa.lanes):
                self.epilogue.along(code, outer, lane, span).row(row, (source + lane).load(span))


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    data, indices = placed.inputs
    assert isinstance(core, Gather) and data and indices
    rows, axis = math.prod(shape[:-1]), core.axis
    arguments: dict[str, Argument] = {
        "rows": rows,
        "length": shape[-1],
        "size": data.shape[axis],
        "stride": data.strides[axis],
    }
    arguments["status"] = allocate((), I64, ())
    first_rows = data.with_axes(shape, [0 if each == axis else stride for each, stride in enumerate(data.strides)])
    kernel = Take(
        bind("data", first_rows, 0, arguments),
        bind("indices", indices.broadcast(shape), 0, arguments),
        int(is_one(shape[-1])),
        Epilogue.bound(placed, lambda place: place, 0, arguments),
    )
    cycles = rows * (10 + shape[-1] / 4)
    return [Launch(kernel, arguments, machine.tasks_for(rows, cycles), cycles)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(-1), Need())), only_tactic("gather"), _launches)
