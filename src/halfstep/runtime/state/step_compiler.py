"""The programs of a context's calls. They share the engine's weights and tactics."""

from collections.abc import Mapping
from contextlib import suppress

from halfstep.backends.base import Program
from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Network
from halfstep.lowering.state.groups import Change, StatePlan
from halfstep.lowering.state.step_graph import StepGraph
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
        shape = tuned[plan.tokens.name] if plan.tokens else ()
        grows = any(group.grows for group in plan.groups)
        is_free = grows and len(shape) > 1 and isinstance(((plan.tokens and plan.tokens.shape) or ())[1], str)
        tokens = shape[1] if grows and len(shape) > 1 else 0
        olds = (tuned[g.specs[0].name][g.length_axis or 0] for g in plan.groups if g.grows)
        most = min((spec.max_shape[axis] for spec, axis, _ in plan.masks if spec.max_shape), default=None)
        prompt = tokens if most is None or not is_free else max(min(tokens, most // 2), 1)
        old = max(min(*olds, *([most - prompt] if most else []), 2**30), 1) if grows else 0
        for count in dict.fromkeys((prompt, 1, 2) if is_free else (prompt,)):
            for length in dict.fromkeys((old, 0)):
                with suppress(DataError, ModelError):  # A call with such shapes gets the message.
                    self.guarded_for(self._shapes_at(tuned, count, length))

    def _shapes_at(self, tuned: Mapping[str, Shape], tokens: int, length: int) -> Shapes:
        """The tuned shapes, for a call that adds so many tokens to a cache of that length."""
        plan = self._plan
        named = ((plan.tokens and plan.tokens.shape) or ())[1:2] if tokens else ()
        shapes = {
            spec.name: [
                tokens if name in named and isinstance(name, str) else size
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
