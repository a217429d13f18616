"""An engine's programs, and the choice among them for a set of input shapes."""

from array import array
from itertools import accumulate, chain, compress
from typing import NamedTuple, TypeVar

from halfstep.backends.base import Program
from halfstep.backends.cpu.runtime.size_program import SizeProgram, Workspace
from halfstep.backends.memory import ArenaPool
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.terms import Trace
from halfstep.layers.kinds import Network

Shapes = tuple[Shape, ...]
"""In the order of the inputs. One that is not a tensor has ()."""

T = TypeVar("T")

MOST_PROGRAMS = 256
"""Of each kind. Only a model that needs a program for each shape comes near it."""


class _Check(NamedTuple):
    workspace: Workspace
    lengths: array
    address: int
    """Of the lengths."""

    @staticmethod
    def of(workspace: Workspace, count: int) -> "_Check":
        lengths = array("q", [0] * count)
        return _Check(workspace, lengths, lengths.buffer_info()[0])


class GuardedProgram:
    """A program whose sizes are terms. It serves any shapes of its ranks that pass its guards."""

    def __init__(self, program: Program, network: Network, trace: Trace, hints: Shapes) -> None:
        trace.is_closed = True
        self.program, self.is_pinned = program, trace.is_pinned
        self.input_shapes = [tensor.shape for tensor in network.inputs]
        lengths = network.state.lengths if network.state else ()
        guards, self._ranks = SizeProgram(dict(enumerate(lengths)), trace.guards), [*map(len, hints)]
        starts, sizes = [*accumulate(self._ranks, initial=0)], [*chain(*hints)]
        self._free = [starts[position] + axis for position, axis in guards.axes]
        self._is_fixed = [place not in self._free for place in range(len(sizes))]
        self._fixed = [*compress(sizes, self._is_fixed)]
        self._workspaces = ArenaPool(lambda: _Check.of(guards.workspace(), len(lengths)))

    def refusal(self, shapes: Shapes) -> int:
        """0 if it serves the shapes, and otherwise a number that names the reason."""
        return self._checked(shapes)[0]

    def lengths(self, shapes: Shapes) -> tuple[int, ...] | None:
        """Those of its network's `state` at the shapes. None if it does not serve them."""
        reason, lengths = self._checked(shapes)
        return None if reason else lengths

    def _checked(self, shapes: Shapes) -> tuple[int, tuple[int, ...]]:
        sizes = [*chain(*shapes)]
        if [*map(len, shapes)] != self._ranks or [*compress(sizes, self._is_fixed)] != self._fixed:
            return -1, ()
        workspace, lengths, address = check = self._workspaces.borrow()
        found = workspace.evaluate([*map(sizes.__getitem__, self._free)], address), tuple(lengths)
        self._workspaces.give_back(check)
        return found


class Programs:
    """Finding one takes no lock, as each change replaces a whole collection."""

    def __init__(self) -> None:
        self.exact: dict[Shapes, Program] = {}
        self.guarded: tuple[GuardedProgram, ...] = ()

    def find(self, shapes: Shapes) -> Program | None:
        if program := self.exact.get(shapes):
            return program
        for each in self.guarded:
            if not each.refusal(shapes):
                return each.program
        return None

    def add_exact(self, shapes: Shapes, program: Program) -> None:
        self.exact = with_latest(self.exact, shapes, program)

    def add_guarded(self, guarded: GuardedProgram) -> None:
        self.guarded = *self.guarded[1 - MOST_PROGRAMS :], guarded


def with_latest(known: dict[Shapes, T], shapes: Shapes, latest: T) -> dict[Shapes, T]:
    """Less the oldest, if there are too many."""
    return dict([*known.items()][1 - MOST_PROGRAMS :]) | {shapes: latest}
