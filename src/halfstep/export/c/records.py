"""Turns an engine's steps and programs into the records that sources/common/records.h declares."""

from collections.abc import Sequence

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.backends.executor import index_error
from halfstep.export.c.backend import LibraryBackend, Record, Table
from halfstep.export.c.slots import MOST_RANK, Slot
from halfstep.export.c.steps import Kind, Step
from halfstep.ir.sizes.terms import Size, Term
from halfstep.layers.tensor import I64


class Records:
    def __init__(self, backend: LibraryBackend, steps: Sequence[Step], slots: Sequence[Slot], results: Sequence[int]):
        self.weights, self._backend = backend.weights, backend
        self.steps: list[Record] = []
        programs: list[list[Record]] = []
        for step in steps:
            record = {"kind": step.kind, "target": step.target, "counts": step.counts, "programs": len(step.programs)}
            record["first_program"] = len(programs)
            spans = {"reads": self.weights.words(step.reads), "writes": self.weights.words(step.writes.values())}
            self.steps.append(record | spans | ({"loop": step.loop.record(self.weights)} if step.loop else {}))
            for program in step.programs:
                tables = backend.tables(program, [*step.writes])
                programs.append([self._program(step, program, table) for table in tables])
        self.programs = [*zip(*programs, strict=True)]
        """All the programs, for each of a program's tables."""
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

    def _program(self, step: Step, program: Program, table: Table) -> Record:
        weights, shapes = self.weights, step.programs[program]
        state = self._backend.networks[program].state
        lengths = dict(enumerate(state.lengths if state else (), len(table.words)))
        sizes = SizeProgram({**table.terms, **lengths}, guards := _guards(step, program))
        axes = [(position, axis) for position, shape in enumerate(shapes) for axis in range(len(shape))]
        free = set(sizes.axes if guards else ())
        return {
            "sizes": weights.words(-1 if each in free else shapes[each[0]][each[1]] for each in axes),
            "table": weights.words(np.pad(table.words, (0, len(lengths)))),
            "links": weights.rows(table.links),
            "moved": weights.rows(table.moved),
            "places": weights.rows(table.places),
            "instructions": weights.words(sizes.words),
            "registers": weights.words(0 if at in sizes.arrays else each for at, each in enumerate(sizes.registers)),
            "constants": weights.rows((register, weights.add(array)) for register, array in sizes.arrays.items()),
            "given": weights.rows(zip(sizes.given, map(axes.index, sizes.axes), strict=True)),
            "bad_indices": weights.texts(map(index_error, table.indexed_layers)),
            "notes": table.notes,
            "lengths": len(table.words),
            self._backend.sources: table.device_fields,
        }


def _guards(step: Step, program: Program) -> dict[Size, bool]:
    """Empty for a program in which every size is a number."""
    assert step.compiler
    guarded = (each for each in step.compiler.programs.guarded if each.program is program)
    sizes = (size for each in guarded for shape in each.input_shapes for size in shape)
    return next((size.trace.guards for size in sizes if isinstance(size, Term)), {})
