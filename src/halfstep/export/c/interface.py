"""What a library takes, returns and holds as state."""

from collections.abc import Mapping
from dataclasses import replace

from halfstep.errors import ModelError
from halfstep.export.c.slots import MOST_RANK
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.state import state_pairs
from halfstep.lowering.state.groups import Change, Group, StatePlan
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.state.step_compiler import StepCompiler

_NO_LIMIT = 2**62


class Interface:
    """Its state passes through the engine's own inputs and outputs, unless `append_in_place` finds a better way."""

    def __init__(self, graph: Graph) -> None:
        pairs = state_pairs(graph)
        self._plan = StatePlan(graph, (), False) if pairs else None
        if self._plan and self._plan.switch:
            raise ModelError(f"A C library cannot feed {self._plan.switch.name!r} yet. Export an unmerged decoder.")
        for spec in (*graph.inputs, *graph.outputs):
            if spec.onnx_type is not None or spec.value_range:
                what = "a shape tensor" if spec.value_range else "not a tensor"
                raise ModelError(f"{spec.name!r} is {what}, so a C library cannot take or return it.")
        specs = tuple(replace(spec, min_shape=None) if spec.name in pairs else spec for spec in graph.inputs)
        self.graph = replace(graph, inputs=specs)
        """State starts empty, whatever its least shape."""
        self.inputs = [spec for spec in specs if spec.name not in pairs]
        self.state = [spec for spec in specs if spec.name in pairs]
        self.outputs = [spec.name for spec in graph.outputs if spec.name not in pairs.values()]
        if not self.inputs or not self.outputs:
            raise ModelError("A C library needs an input and an output that are not state.")
        self.next_state = [pairs[spec.name] for spec in self.state]
        """The outputs that replace it."""
        self.blocks: list[TensorSpec] = []
        self.extents: list[TensorSpec] = []
        self.length_axes: list[int] = []
        """These three have one for each group of caches that is appended to in place."""
        groups = self._plan.groups if self._plan else ()
        self._starts = {spec.name: (spec.name, self._start_of(group)) for group in groups for spec in group.specs}
        """Each with the name that the user knows it by."""

    @property
    def fed(self) -> list[TensorSpec]:
        """In the order of their slots."""
        return [*self.inputs, *self.state, *self.blocks, *self.extents]

    def append_in_place(self, engine: Compiler, tuned: Mapping[str, Shape]) -> StepCompiler | None:
        """The compiler of a context's calls, whose state it then holds. None if the caches must be copied."""
        plan = StatePlan(self.graph, (), True) if self._plan else None
        if not plan or not plan.is_in_place or not plan.appendings:
            return None
        steps = StepCompiler(plan, engine.toolchain)
        if steps.step_graph.misplaced:
            return None
        steps.prepare(tuned)
        if not steps.programs.guarded:
            return None
        held = iter(steps.step_graph.graph.inputs[len(plan.inputs) :])
        self.state, self.next_state = [], [*steps.step_graph.replaced.values()]
        for group, block in zip(plan.groups, held, strict=False):
            self._starts[block.name] = group.specs[0].name, [len(group.specs), *self._start_of(group)]
            (self.blocks if group.change is Change.APPENDS else self.state).append(block)
        for group, extent in zip((each for each in plan.groups if each.change is Change.APPENDS), held, strict=True):
            self._starts[extent.name] = group.specs[0].name, self._start_of(group)
            self.extents.append(extent)
            self.length_axes.append(group.length_axis or 0)
        return steps

    def as_sampled(self, spec: TensorSpec) -> TensorSpec:
        """With the least shape that a call can give it. State starts empty, but a block of caches has room."""
        if spec.name not in self._starts:
            return spec
        return replace(
            spec, min_shape=tuple(max(size, spec in self.blocks or size < 0) for size in self._starts[spec.name][1])
        )

    def limits(self, spec: TensorSpec, rank: int) -> dict[str, object]:
        """A record of sources/common/records.h."""
        least, most = [*(spec.min_shape or [0] * rank)], [*(spec.max_shape or [_NO_LIMIT] * rank)]
        for axis, size in enumerate(spec.shape or ()):
            if isinstance(size, int):
                least[axis] = most[axis] = size
        name, start = self._starts.get(spec.name, (spec.name, []))
        kind = "State" if spec.name in self._starts else "Input"
        return {"name": f"{kind} {name!r}", "least": least, "most": most, "start": start}

    def first_shapes(self, tuned: Mapping[str, Shape]) -> list[list[int]]:
        """The inputs' tuned shapes, with masks as long as they are while the cache is empty."""
        shapes = {spec.name: [*tuned[spec.name]] for spec in self.inputs}
        if plan := self._plan:
            for spec, axis, _ in plan.masks:
                shapes[spec.name][axis] = plan.token_count(tuned)
        return [*shapes.values()]

    def _start_of(self, group: Group) -> list[int]:
        """As a context starts it in Python. A size that is an input's stands as the complement of its place."""
        assert self._plan
        shape, tokens, name = [*group.shape], self._plan.tokens, group.specs[0].name
        places = {spec.name: MOST_RANK * at for at, spec in enumerate(self.inputs)}
        named = {size: places[s.name] + axis for s in self.inputs for axis, size in enumerate(s.shape or ())}
        if group.length_axis is not None:
            shape[group.length_axis] = 0
        if group.batch_axis is not None and tokens:
            shape[group.batch_axis] = ~(places[tokens.name] + tokens.batch_axis)
        if group.change is Change.NOTHING or any(isinstance(size, str) and size not in named for size in shape):
            raise ModelError(
                f"State {name!r} ({format_shape(group.shape)}) needs a starting value, and a C library can only "
                "start it empty or at zero."
            )
        return [~named[size] if isinstance(size, str) else size for size in shape]
