"""Several launches as one, so that threads meet once for them all. A task runs that same task of each in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep.backends.cpu.codegen.code import Variable
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch
from halfstep.backends.cpu.runtime.layer_loop import add_atomically, call_kernel, cycle_count
from halfstep.ir.sizes.arithmetic import largest
from halfstep.layers.tensor import I64


@dataclass(frozen=True)
class Together:
    def emit(self, code: KernelCode) -> None:
        members, ticks, started = code.block("members"), code.pointer("ticks"), Variable(code.value(0, I64))
        for index in code.range(code.number("count")):
            with code.when(ticks[0] > 0):
                started.set(cycle_count(code))
            call_kernel(members[index * 2], members + members[index * 2 + 1], code.task, code.parameters[2])
            with code.when(ticks[0] > 0):
                add_atomically(ticks + index + 1, cycle_count(code) - started.get())


def together(launches: Sequence[Launch], ticks: np.ndarray) -> Launch:
    """Each has the tasks, threads and cycles of them all. `ticks` counts their cycles as a chain's does."""
    members: list[Argument] = [word for each in launches for word in (each, list(each.all_arguments.values()))]
    arguments: dict[str, Argument] = {"members": members, "count": len(launches), "ticks": ticks}
    return replace(launches[0], kernel=Together(), arguments=arguments, scratch=largest(*(x.scratch for x in launches)))
