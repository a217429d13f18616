"""An engine's programs, and the choice among them for a set of input shapes."""

from collections.abc import Sequence
from typing import Any

from halfstep.backends.base import Program
from halfstep.backends.cpu.runtime.size_program import SizeProgram
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.terms import Trace
from halfstep.layers.kinds import Network

Shapes = tuple[Shape, ...]
"""In the order of the inputs. One that is not a tensor has ()."""

MOST_PROGRAMS = 256
"""Of each kind. Only a model that needs a program for each shape comes near it."""


class GuardedProgram:
    """A program whose sizes are terms. It serves any shapes of its ranks that pass its guards."""

    def __init__(self, program: Program, network: Network, trace: Trace, hints: Shapes) -> None:
        trace.is_closed = True
        self.program, self.is_pinned = program, trace.is_pinned
        self.input_shapes = [tensor.shape for tensor in network.inputs]
        self._guards, self._ranks = SizeProgram({}, trace.guards), [*map(len, hints)]

    def refusal(self, shapes: Shapes) -> int:
        """0 if it serves the shapes, and otherwise a number that names the reason."""
        if [*map(len, shapes)] != self._ranks:
            return -1
        return self._guards.workspace().evaluate([shapes[position][axis] for position, axis in self._guards.axes])


class Programs:
    """Finding one takes no lock, as each change replaces a whole collection."""

    def __init__(self) -> None:
        self.exact: dict[Shapes, Program] = {}
        self.guarded: tuple[GuardedProgram, ...] = ()

    def find(self, shapes: Shapes) -> Program | None:
        return self.exact.get(shapes) or next((each.program for each in self.guarded if not each.refusal(shapes)), None)

    def add_exact(self, shapes: Shapes, program: Program) -> None:
        self.exact = with_entry(self.exact, shapes, program)

    def add_guarded(self, guarded: GuardedProgram) -> None:
        self.guarded = *self.guarded[1 - MOST_PROGRAMS :], guarded


def with_entry(entries: dict[Any, Program], key: Sequence[Any], program: Program) -> dict[Any, Program]:
    """A copy, less the oldest entry if it is full."""
    copy = entries.copy()
    if len(copy) >= MOST_PROGRAMS:
        del copy[next(iter(copy))]
    copy[key] = program
    return copy
