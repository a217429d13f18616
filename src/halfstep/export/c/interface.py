"""What a library takes, returns and holds as state."""

from collections.abc import Mapping
from dataclasses import replace

from halfstep.errors import ModelError
from halfstep.export.c.steps import MOST_RANK
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape, TensorSpec
from halfstep.ir.state import state_pairs
from halfstep.lowering.state.groups import Change, Group, StatePlan

_NO_LIMIT = 2**62


class Interface:
    def __init__(self, graph: Graph) -> None:
        self.pairs = state_pairs(graph)
        self._plan = StatePlan(graph, (), False) if self.pairs else None
        if self._plan and self._plan.switch:
            raise ModelError(f"A C library cannot feed {self._plan.switch.name!r} yet. Export an unmerged decoder.")
        for spec in (*graph.inputs, *graph.outputs):
            if spec.onnx_type is not None or spec.value_range:
                what = "a shape tensor" if spec.value_range else "not a tensor"
                raise ModelError(f"{spec.name!r} is {what}, so a C library cannot take or return it.")
        specs = tuple(replace(spec, min_shape=None) if spec.name in self.pairs else spec for spec in graph.inputs)
        self.graph = replace(graph, inputs=specs)
        """State starts empty, whatever its least shape."""
        self.inputs = [spec for spec in specs if spec.name not in self.pairs]
        self.state = [spec for spec in specs if spec.name in self.pairs]
        self.outputs = [spec.name for spec in graph.outputs if spec.name not in self.pairs.values()]
        if not self.inputs or not self.outputs:
            raise ModelError("A C library needs an input and an output that are not state.")
        groups = self._plan.groups if self._plan else ()
        self._starts = {spec.name: self._start_of(group) for group in groups for spec in group.specs}

    def limits(self, spec: TensorSpec, tuned: Shape) -> dict[str, object]:
        """A record of sources/common/records.h."""
        least, most = [*(spec.min_shape or [0] * len(tuned))], [*(spec.max_shape or [_NO_LIMIT] * len(tuned))]
        for axis, size in enumerate(spec.shape or ()):
            if isinstance(size, int):
                least[axis] = most[axis] = size
        name = f"{'State' if spec.name in self.pairs else 'Input'} {spec.name!r}"
        return {"name": name, "least": least, "most": most, "start": self._starts.get(spec.name, [])}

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
