"""The coordinates of a mask's true elements: one pass lists their positions, and a second divides those up."""

import operator
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Variable
from halfstep.backends.cpu.launch import Argument, KernelCode, KernelGenerator, Launch, Machine, only_tactic
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.layers.tensor import BOOL, I32, I64


@dataclass(frozen=True)
class Compact:
    rank: int

    def emit(self, code: KernelCode) -> None:
        mask, size = code.pointer("mask", BOOL), code.number("size")
        rows = [code.pointer("result", I32) + code.number("pitch") * axis for axis in range(self.rank)]
        found = Variable(code.value(0, I64))
        for first, span in code.spans(size, code.isa.lanes):
            with code.when((mask + first).load(span).fold(operator.or_)):
                for position in code.range(first, (first + span.width).at_most(size)):
                    (rows[0] + found.get()).store(position.converted("trunc", I32))
                    found.set(found.get() + mask[position].converted("zext", I64))
        count = found.get()
        for axis in range(self.rank - 1, 0, -1):
            extent = code.number(f"extent{axis}").converted("trunc", I32)
            for at in code.range(count):
                rest = rows[0][at]
                (rows[axis] + at).store(rest % extent)
                (rows[0] + at).store(rest // extent)
        for row in rows:
            for offset, span in code.spans(size - count, code.isa.lanes):
                (row + count + offset).store(code.value(0, I32), span)
            (row + size).store(count.converted("trunc", I32))


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    (mask,), (result,), size = placed.inputs, placed.outputs, placed.layer.inputs[0].size
    assert mask and result
    arguments: dict[str, Argument] = {"mask": mask, "size": size, "result": result, "pitch": result.strides[0]}
    arguments |= {f"extent{axis}": extent for axis, extent in enumerate(mask.shape)}
    return [Launch(Compact(len(mask.shape)), arguments, 1, size * (1 + len(mask.shape)))]


GENERATOR = KernelGenerator(lambda layer: Needs(-1, (Need(dense=True),)), only_tactic("compaction"), _launches)
