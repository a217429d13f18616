"""The CPU backend, for a library."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from halfstep.backends.base import Program
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.codegen.code import CACHE_LINE
from halfstep.backends.cpu.codegen.jit import kernel_code
from halfstep.backends.cpu.isa import Isa
from halfstep.backends.cpu.launch import Kernel
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES
from halfstep.backends.cpu.runtime import layer_loop
from halfstep.backends.cpu.runtime.call import Layout
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.backends.overflow import overflow_error
from halfstep.backends.segments import Segments
from halfstep.backends.strided import Strided
from halfstep.export.c.backend import (
    Declarations,
    Home,
    LibraryBackend,
    Link,
    Place,
    Table,
    empty_output,
    refuse_host_layers,
)
from halfstep.export.c.c_text import members
from halfstep.export.c.weights import WeightsFile
from halfstep.layers.kinds import Network
from halfstep.lowering.overflow import is_watched
from halfstep.runtime.file import EngineFile

_USUAL_THREADS = (1, 4, 16)


class CpuLibraryBackend(CpuBackend, LibraryBackend):
    """A launch table is made for a count of threads, and the library's is not known yet, so each gets several."""

    sources = "cpu"

    def __init__(self, file: EngineFile, isa: Isa, threads: int) -> None:
        super().__init__(Segments(1), threads, isa)
        found = (re.fullmatch(rf"cpu .* {isa.name} x([1-9][0-9]{{0,2}})", key) for key in file.metadata.tactics)
        tuned = {each[0]: int(each[1]) for each in found if each}
        if tuned and self.target not in tuned:
            self.target = max(tuned, key=tuned.__getitem__)
        self.weights, self.networks = WeightsFile(CACHE_LINE), {}
        self._thread_counts = sorted({*_USUAL_THREADS, threads, tuned.get(self.target, threads)})
        self._layouts: dict[Program, list[Layout]] = {}
        """One for each count of threads."""
        self._kernels: dict[tuple[Kernel, tuple[str, ...]], int] = {}

    def compile(self, network: Network, tactics: Mapping[str, str]) -> Program:
        refuse_host_layers(network)
        layouts = []
        for threads in self._thread_counts:
            self._machine = replace(self._machine, threads=threads, is_loaded=False)
            program = super().compile(network, tactics)
            assert isinstance(program, CpuProgram)
            layouts.append(program.layout)
        self._layouts[program], self.networks[program] = layouts, network
        return program

    def tables(self, program: Program, outputs: Sequence[str]) -> list[Table]:
        return [self._table(layout, outputs) for layout in self._layouts[program]]

    def declarations(self) -> Declarations:
        isa, threads = self._machine.isa, self._thread_counts
        numbers = members(HEADER=layer_loop.Header, LAUNCH=layer_loop.Step, TEAM=layer_loop.Team) | {
            "PLAN_COUNT": len(threads),
            "LAUNCH_WORDS": len(layer_loop.Step),
            "TEAM_WORDS": layer_loop.team_words(threads[-1]),
        }
        loops = {"CallerLoop": layer_loop.caller_loop, "WorkerLoop": layer_loop.worker_loop}
        kernels = [((kernel, names, isa), partial(kernel_code, kernel, names, isa)) for kernel, names in self._kernels]
        return Declarations(numbers, {"int PLAN_THREADS[]": threads}, loops, kernels)

    def _table(self, layout: Layout, outputs: Sequence[str]) -> Table:
        table, placed, weights = layout.table, layout.placed, self.weights
        links = [*self._links(layout)]
        homes = [self._home(layout, at) if at else (Home.NOWHERE, 0, 0) for at in placed.inputs]
        homes += [self._output_home(layout, name) for name in outputs]
        moved = [
            (position, number)
            for number, at in enumerate([*placed.inputs, *map(placed.outputs.__getitem__, outputs)])
            if at and at.buffer in layout.movable
            for position in table.mentions.get(at.buffer, ())
        ]
        errors = (
            overflow_error(each, layout.network.layers) if is_watched(each) else "" for each in layout.layers[::-1]
        )
        own = {"has_launches": len(layout.calls), "overflows": weights.texts(errors)}
        return Table(table.words(), table.terms(), links, moved, homes, layout.indexed_layers, layout.notes, own)

    def _links(self, layout: Layout) -> Iterator[Link]:
        """Kernels look at each value for overflow, as a library cannot change them once it has a suspicion."""
        table = layout.table
        for position in table.in_arena:
            yield position, Home.ARENA, 0
        for position, array in sorted(table.in_constants.items()):
            yield position, Home.WEIGHTS, self.weights.add(array)
        for position, (kernel, names) in table.kernels.items():
            key = kernel, tuple(BY_VALUES if each == BY_FLAG else each for each in names)
            yield position, Home.KERNELS, self._kernels.setdefault(key, len(self._kernels))

    def _output_home(self, layout: Layout, name: str) -> Place:
        """An empty one has no place, and so no notes yet."""
        if at := layout.placed.outputs[name]:
            return self._home(layout, at)
        return Home.NOWHERE, layout.table.note([0, *empty_output(layout.network, name).shape]), 0

    def _home(self, layout: Layout, at: Strided) -> Place:
        notes = layout.notes + layout.places[at].start
        if at.buffer.data is not None:
            return Home.WEIGHTS, notes, self.weights.add(at.buffer.data)
        return Home.NOWHERE if at.buffer in layout.movable else Home.ARENA, notes, 0
