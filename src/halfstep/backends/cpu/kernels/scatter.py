"""A copy of the data, and then the updates in their order. A bad index writes nothing and sets the layer's status."""

import math
from dataclasses import dataclass, replace

from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.formulas import COMBINERS
from halfstep.backends.cpu.kernels import elementwise
from halfstep.backends.cpu.kernels.epilogue import Access, bind
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import allocate
from halfstep.ir.sizes.terms import is_one
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Scatter
from halfstep.layers.tensor import I64


@dataclass(frozen=True)
class Put:
    """Tasks share out the axes before the indexed one, so no two write the same element.

    `lanes` is 1 for single elements, and 0 for rows whose length is an argument.
    """

    op: str | None
    result: Access
    indices: Access
    updates: Access
    lanes: int

    def emit(self, code: KernelCode) -> None:
        size = code.number("size")
        for outer in code.my_range("outers"):
            for row in code.range(code.number("rows")):
                index = convert(self.indices.at(code, outer, row).load(), I64)
                index = (index < 0).choose(index + size, index)
                is_inside = (index >= 0) & (index < size)
                with code.when(~is_inside):
                    code.pointer("status").store(code.value(1, I64))
                with code.when(is_inside):
                    target = self.result.at(code, outer, row) + index * code.number("stride")
                    source = self.updates.at(code, outer, row)
                    for lane, span in code.spans(self.lanes or code.number("length"), code.isa.lanes):
                        value = (source + lane).load(span)
                        if self.op:
                            value = COMBINERS[self.op]((target + lane).load(span), value)
                        (target + lane).store(value, span)


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (data, indices, updates), (result,) = placed.layer.core, placed.inputs, placed.outputs
    assert isinstance(core, Scatter) and data and indices and updates and result
    copy = replace(placed.layer, epilogue=Formula((Step("load", (), data.dtype),), (0,)))
    copying = elementwise.GENERATOR.launches(PlacedLayer(copy, (), (data,), (result,)), tactic, machine)

    shape, axis = updates.shape, core.axis
    outers, rows = math.prod(shape[:axis]), math.prod(shape[axis:-1])
    arguments: dict[str, Argument] = {"outers": outers, "rows": rows, "length": shape[-1]}
    arguments |= {"size": result.shape[axis], "stride": result.strides[axis], "status": allocate((), I64, ())}
    first_rows = result.with_axes(shape, [0 if each == axis else stride for each, stride in enumerate(result.strides)])
    kernel = Put(
        core.op,
        bind("result", first_rows, axis, arguments),
        bind("indices", indices, axis, arguments),
        bind("updates", updates, axis, arguments),
        int(is_one(shape[-1])),
    )
    cycles = outers * rows * (6 + shape[-1] / 4)
    return [*copying, Launch(kernel, arguments, machine.tasks_for(outers, cycles), cycles)]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(), Need(), Need(-1))), only_tactic("scatter"), _launches)
