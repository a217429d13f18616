"""The programs of a context's calls. They share the engine's weights and tactics."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import product

from halfstep.backends.base import Program
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Network
from halfstep.lowering.state.groups import Change, StatePlan
from halfstep.lowering.state.step_graph import StepGraph
from halfstep.ops.shapes import check_shapes
from halfstep.runtime.graph_compiler import GraphCompiler, Toolchain
from halfstep.runtime.programs import Shapes, with_latest

Step = tuple[Program, tuple[int, ...]]
"""A program, and the length that each group of caches has after it."""


class StepCompiler(GraphCompiler):
    tuned_shapes = None

    def __init__(self, plan: StatePlan, toolchain: Toolchain) -> None:
        self._plan, self.step_graph = plan, StepGraph(plan)
        super().__init__(self.step_graph.graph, toolchain)
        self._exact: dict[Shapes, Step] = {}

    def lower_freely(self, shapes: Mapping[str, Shape], joined: bool = True) -> Network:
        return self.step_graph.with_ports(super().lower_freely(shapes, joined))

    def find(self, shapes: Shapes) -> Step | None:
        """Shapes that a program admits need no other checks."""
        for guarded in self.programs.guarded:
            if (lengths := guarded.lengths(shapes)) is not None:
                return guarded.program, lengths
        return self._exact.get(shapes)

    def step_for(self, shapes: Shapes) -> Step:
        with self._toolchain.lock:
            if self.has_free_sizes and not self.gives_up_terms:
                self.guarded_for(shapes)
            if step := self.find(shapes):
                return step
            network = self.lower(self.by_name(shapes))
            assert network.state
            step = self.compile(network), network.state.lengths
            self._exact = with_latest(self._exact, shapes, step)
            return step

    def prepare(self, tuned: Mapping[str, Shape]) -> None:
        """For a prompt and for one token, each with a cache and with none. Mostly one program serves them all."""
        plan = self._plan
        if not self.has_free_sizes or not all(spec.name in tuned for spec in plan.graph.inputs):
            return
        olds = [tuned[group.specs[0].name][group.length_axis or 0] for group in plan.groups if group.grows]
        tokens, old = plan.token_count(tuned), max(min(olds, default=1), 1)
        counts = (tokens, 1, 2) if olds and self._tokens_name else (tokens,)
        for count, length in dict.fromkeys(product(counts, (old, 0))):
            with suppress(DataError, ModelError):  # A call with such shapes gets the message.
                shapes = self._shapes_at(tuned, count, length)
                check_shapes(self.step_graph.graph, self.by_name(shapes))
                self.guarded_for(shapes)

    @property
    def _tokens_name(self) -> str | None:
        """That of the dimension which counts a call's tokens, if it is free."""
        tokens = self._plan.tokens
        size = tokens.shape[tokens.axis] if tokens and tokens.axis is not None else None
        return size if isinstance(size, str) else None

    def _shapes_at(self, tuned: Mapping[str, Shape], tokens: int, length: int) -> Shapes:
        """The tuned shapes, for a call that adds so many tokens to a cache of that length."""
        plan = self._plan
        shapes = {
            spec.name: [
                tokens if name == self._tokens_name else size
                for name, size in zip(spec.shape or (), tuned[spec.name], strict=True)
            ]
            for spec in plan.inputs
        }
        for spec, axis, _ in plan.masks:
            shapes[spec.name][axis] = length + tokens
        blocks, extents = [], []
        for group in plan.groups:
            shape = [*tuned[group.specs[0].name]]
            if group.grows:
                shape[group.length_axis or 0] = length
            if group.change is Change.APPENDS:
                extents.append(tuple(shape))
                shape[group.length_axis or 0] = 2 * (length + tokens)
            blocks.append((len(group.specs), *shape))
        return *map(tuple, shapes.values()), *blocks, *extents
