"""Turns an engine's steps and programs into the records that sources/records.h declares."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.cpu.launch import Kernel
from halfstep.backends.cpu.overflow import BY_FLAG, BY_VALUES
from halfstep.backends.cpu.runtime.call import Layout
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.executor import index_error
from halfstep.backends.overflow import overflow_error
from halfstep.backends.strided import Strided
from halfstep.errors import ModelError
from halfstep.export.c.backend import LibraryBackend
from halfstep.export.c.steps import MOST_RANK, Kind, Slot, Step
from halfstep.export.c.weights import WeightsFile
from halfstep.ir.sizes.terms import Size, Term, same
from halfstep.layers.tensor import I64
from halfstep.lowering.overflow import is_watched

Record = dict[str, Any]


class Home(IntEnum):
    NOWHERE = 0
    """An empty output, an input of which only the shape is read, or a tensor that kernels use where it is."""
    ARENA = 1
    WEIGHTS = 2
    KERNELS = 3


class Records:
    def __init__(self, backend: LibraryBackend, steps: Sequence[Step], slots: Sequence[Slot], results: Sequence[int]):
        self.weights = WeightsFile()
        self.kernels: dict[tuple[Kernel, tuple[str, ...]], int] = {}
        self.programs: list[list[Record]] = [[] for _ in backend.thread_counts]
        self.steps: list[Record] = []
        for step in steps:
            record = {"kind": step.kind, "target": step.target, "counts": step.counts, "programs": len(step.programs)}
            record["first_program"] = len(self.programs[0])
            spans = {"reads": self.weights.words(step.reads), "writes": self.weights.words(step.writes.values())}
            self.steps.append(record | spans)
            for program in step.programs:
                for plan, layout in zip(self.programs, backend.layouts[program], strict=True):
                    plan.append(self._program(step, program, layout))
        written = {slot for step in steps if step.kind is Kind.REGION for slot in step.writes.values()}
        self.slots = [
            self._slot(slot, results.index(at) if at in results and at in written else -1)
            for at, slot in enumerate(slots)
        ]

    def _slot(self, slot: Slot, result: int) -> Record:
        record = {"element_bytes": slot.dtype.itemsize if slot.dtype is not None else 1, "rank": slot.rank}
        if (value := slot.constant) is not None:
            shape = np.array([*value.shape, *[0] * (MOST_RANK - value.ndim)], I64)
            record["constant"] = self.weights.add(np.frombuffer(shape.tobytes() + value.tobytes(), np.uint8))
        return record | {"result": result}

    def _program(self, step: Step, program: Program, layout: Layout) -> Record:
        weights, table, shapes = self.weights, layout.table, step.programs[program]
        links = [*self._links(layout)]
        places = [*layout.placed.inputs, *(layout.placed.outputs[name] for name in step.writes)]
        homes = [self._home(layout, at) if at else (Home.NOWHERE, 0, 0) for at in layout.placed.inputs]
        homes += [self._output_home(layout, name) for name in step.writes]
        moved = [
            (position, number)
            for number, at in enumerate(places)
            if at and at.buffer in layout.movable
            for position in table.mentions.get(at.buffer, ())
        ]
        sizes = SizeProgram(table.terms(), guards := _guards(step, program))
        axes = [(position, axis) for position, shape in enumerate(shapes) for axis in range(len(shape))]
        layers, free = layout.layers, set(sizes.axes if guards else ())
        overflows = (overflow_error(each, layout.network.layers) if is_watched(each) else "" for each in layers[::-1])
        return {
            "sizes": weights.words(-1 if each in free else shapes[each[0]][each[1]] for each in axes),
            "table": weights.words(table.words()),
            "links": weights.rows(links),
            "moved": weights.rows(moved),
            "places": weights.rows(homes),
            "instructions": weights.words(sizes.words),
            "registers": weights.words(0 if at in sizes.arrays else each for at, each in enumerate(sizes.registers)),
            "constants": weights.rows((register, weights.add(array)) for register, array in sizes.arrays.items()),
            "given": weights.rows(zip(sizes.given, map(axes.index, sizes.axes), strict=True)),
            "bad_indices": weights.words(weights.text(str(index_error(each))) for each in layout.indexed_layers),
            "overflows": weights.words(weights.text(str(each)) for each in overflows),
            "notes": layout.notes,
            "has_launches": len(layout.calls),
        }

    def _links(self, layout: Layout) -> Iterator[tuple[int, int, int]]:
        """Kernels look at each value for overflow, as a library cannot change them once it has a suspicion."""
        table = layout.table
        for position in table.in_arena:
            yield position, Home.ARENA, 0
        for position, array in sorted(table.in_constants.items()):
            yield position, Home.WEIGHTS, self.weights.add(array)
        for position, (kernel, names) in table.kernels.items():
            key = kernel, tuple(BY_VALUES if each == BY_FLAG else each for each in names)
            yield position, Home.KERNELS, self.kernels.setdefault(key, len(self.kernels))

    def _output_home(self, layout: Layout, name: str) -> tuple[int, int, int]:
        """An empty one has no place, and so no notes yet."""
        if at := layout.placed.outputs[name]:
            return self._home(layout, at)
        if not same((tensor := layout.network.outputs[name]).size, 0):
            raise ModelError(f"Tensor {name!r} has type {tensor.dtype}, which a C library cannot compute.")
        return Home.NOWHERE, layout.table.note([0, *tensor.shape]), 0

    def _home(self, layout: Layout, at: Strided) -> tuple[int, int, int]:
        notes = layout.notes + layout.places[at].start
        if at.buffer.data is not None:
            return Home.WEIGHTS, notes, self.weights.add(at.buffer.data)
        return Home.NOWHERE if at.buffer in layout.movable else Home.ARENA, notes, 0


def _guards(step: Step, program: Program) -> dict[Size, bool]:
    """Empty for a program in which every size is a number."""
    assert step.compiler
    guarded = (each for each in step.compiler.programs.guarded if each.program is program)
    sizes = (size for each in guarded for shape in each.input_shapes for size in shape)
    return next((size.trace.guards for size in sizes if isinstance(size, Term)), {})
