"""Follows a batch axis through a graph, by how the shapes change between two sizes of the batch."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ops.op import BatchRule
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer

Axes = Mapping[str, int | None]
"""The batch axis of each tensor, or None for one that all samples share."""

_OPEN_END = 9999
"""Exporters write a slice that runs to the end with a bound at least this large."""


@dataclass(frozen=True)
class Trace:
    outputs: Axes | None = None
    """None unless the shapes prove that no sample affects another."""
    is_sequence: bool = False
    """Whether a recurrence or a window surely runs along the axis, so that it is time or space."""
    reach: int = 0
    """How far a slice or a padding moves rows along the axis. A batch of fewer rows may not show that they mix."""


class _Rows(NamedTuple):
    axis: int
    run: int
    """How many places in a row belong to one sample, where a reshape has merged the batch with other axes."""


def with_batch(shapes: Mapping[str, Shape], axes: Axes, batch: int) -> dict[str, Shape]:
    return {
        name: tuple(batch if axis == axes.get(name) else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def trace_batch(graph: Graph, shapes: Mapping[str, Shape], axes: Axes, batch: int = 3) -> Trace:
    """What becomes of the inputs' `axes`. It is held against a batch of 2, as one of 1 would broadcast."""
    with suppress(DataError, ModelError):  # A model may hold its batch in a constant.
        tracer = _Tracer(graph, shapes, axes, max(batch, 3))
        if all(map(tracer.follow, graph.nodes)):
            return Trace(tracer.output_axes())
        is_sequence = any(map(tracer.steps_along_batch, graph.nodes))
        return Trace(is_sequence=is_sequence, reach=max(map(tracer.reach_along_batch, graph.nodes)))
    return Trace()


class _Tracer:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], axes: Axes, batch: int) -> None:
        self._graph, self._batch = graph, batch
        self._large, self._small = (infer(graph, with_batch(shapes, axes, size)) for size in (batch, 2))
        self._rows = {name: _Rows(axis, 1) for name, axis in axes.items() if axis is not None}

    def follow(self, node: Node) -> bool:
        """Note where the node leaves the samples. False unless it surely keeps them apart."""
        made = [name for name in node.outputs if name and name not in self._large.values]
        if not made:
            return True
        if not all(map(self._is_known, (*node.reads, *made))):
            return False
        if node.op == "Gather" and not node.domain and self._gathers_own_rows(node):
            self._rows[made[0]] = _Rows(0, 1)
            return True
        data = node.reads[:1] if op_of(node).takes_sizes else node.reads
        if not all(map(self._is_same_for_all, data)) or any(name in self._rows for name in node.reads[len(data) :]):
            return False
        batched = [name for name in data if self._growing(name)]
        if node.op == "DynamicQuantizeLinear":  # The scale that samples share changes only their rounding.
            made = made[:1]
        if not batched and not any(map(self._growing, made)):
            return all(map(self._is_same_for_all, node.reads))
        if any(self._axis(name) is None for name in (*batched, *made)) or not self._keeps_apart(node, batched):
            return False
        for name in made:
            if (rows := self._result(node, batched, name)) is None:
                return False
            self._rows[name] = rows
        return True

    def output_axes(self) -> Axes | None:
        axes = {}
        for name in (spec.name for spec in self._graph.outputs):
            if not self._is_known(name) or not self._is_same_for_all(name):
                return None
            axes[name] = axis = self._axis(name)
            if self._growing(name) and (axis is None or self._shape(name)[axis] != self._batch):
                return None
        return axes

    def steps_along_batch(self, node: Node) -> bool:
        batch_rule = op_of(node).batch_rule
        if batch_rule not in (BatchRule.RECURRENT, BatchRule.WINDOW) or not self._is_known(node.inputs[0]):
            return False
        growing = self._growing(node.inputs[0])
        if batch_rule is BatchRule.RECURRENT:
            return node.attributes.get("layout", 0) in growing
        return max(growing, default=0) > 1

    def reach_along_batch(self, node: Node) -> int:
        if node.domain or node.op not in ("Concat", "Pad", "Slice"):
            return 0
        if not all(self._is_known(name) for name in (*node.inputs, *node.outputs) if name):
            return 0
        if node.op != "Slice":
            large, small = (each.types[node.outputs[0]].shape for each in (self._large, self._small))
            steps = {axis: (large[axis] - small[axis]) // (self._batch - 2) for axis in self._growing(node.outputs[0])}
            return max((abs(small[axis] // step - 2) for axis, step in steps.items() if step > 0), default=0)
        starts, ends, axes = (self._large.values.get(name) for name in (*node.inputs, "")[1:4])
        if starts is None or ends is None:
            return 0
        rank, growing = len(self._shape(node.inputs[0])), self._growing(node.inputs[0])
        sliced = np.arange(starts.size) if axes is None else axes % rank
        bounds = (abs(int(bound)) for each in (starts, ends) for bound in each[np.isin(sliced, growing)])
        return max((bound for bound in bounds if bound < _OPEN_END), default=0)

    def _is_known(self, name: str) -> bool:
        large, small = (each.types.get(name) for each in (self._large, self._small))
        same_kind = (name in self._large.values) == (name in self._small.values)
        return large is not None and small is not None and len(large.shape) == len(small.shape) and same_kind

    def _shape(self, name: str) -> Shape:
        return self._large.types[name].shape

    def _growing(self, name: str) -> list[int]:
        sizes = zip(self._shape(name), self._small.types[name].shape, strict=True)
        return [axis for axis, (large, small) in enumerate(sizes) if large != small]

    def _axis(self, name: str) -> int | None:
        """The one axis that grows in proportion to the batch."""
        if len(growing := self._growing(name)) != 1:
            return None
        large, small = (each.types[name].shape[growing[0]] for each in (self._large, self._small))
        return growing[0] if 2 * large == self._batch * small else None

    def _is_same_for_all(self, name: str) -> bool:
        """Whether a value that follows from shapes tells neither the batch's size nor a sample's place in it."""
        if name not in self._large.values:
            return True
        large, small = (each.values[name] for each in (self._large, self._small))
        if large.shape == small.shape:
            return large is small or large.tobytes() == small.tobytes()
        return (axis := self._axis(name)) is not None and bool((large == np.take(small, [0], axis)).all())

    def _result(self, node: Node, batched: list[str], name: str) -> _Rows | None:
        (axis,), shape = self._growing(name), self._shape(name)
        sources = {source: self._rows[source] for source in batched if source in self._rows}
        if not sources:
            return _Rows(axis, shape[axis] // self._batch)
        source, rows = next(iter(sources.items()))
        if op_of(node).batch_rule is BatchRule.RESHAPE:
            run, rest = divmod(
                rows.run * math.prod(self._shape(source)[rows.axis + 1 :]), math.prod(shape[axis + 1 :]) or 1
            )
            return _Rows(axis, run) if run and not rest and shape[axis] % (run * self._batch) == 0 else None
        found = {(self._shape(source)[rows.axis], rows.run) for source, rows in sources.items()}
        return _Rows(axis, rows.run) if found == {(shape[axis], rows.run)} else None

    def _keeps_apart(self, node: Node, batched: list[str]) -> bool:
        """Whether the node does the same to each place along the batch axis, on its own."""
        op = op_of(node)
        if node.domain and op.batch_rule is BatchRule.UNKNOWN:
            return False
        if not batched:
            return node.op == "Expand" or (node.op == "Tile" and self._repeats_one_row(node))
        if op.batch_rule in (BatchRule.SHOWN_BY_SHAPES, BatchRule.RESHAPE):
            return True
        if op.batch_rule is BatchRule.FIRST_AXIS_OF_ALL:
            return all(self._axis(name) == 0 for name in batched)
        if (axis := self._axis(node.inputs[0])) is None:
            return node.op == "Gather"
        if op.batch_rule is BatchRule.RECURRENT:
            return bool(axis == 1 - node.attributes.get("layout", 0))
        if op.default_axis is not None:
            return bool(node.attributes.get("axis", op.default_axis) % len(self._shape(node.inputs[0])) != axis)
        return len(batched) == 1 and self._passes_over(node, axis)

    def _passes_over(self, node: Node, axis: int) -> bool:
        rank, settings = len(self._shape(node.inputs[0])), [self._large.values.get(name) for name in node.inputs[1:]]
        if op_of(node).batch_rule in (BatchRule.FIRST_AXIS, BatchRule.WINDOW):
            return axis == 0 and not node.attributes.get("training_mode")
        match node.op, *settings:
            case "LayerNormalization" | "RMSNormalization", *_:
                return bool(axis < node.attributes.get("axis", -1) % rank)
            case "Trilu", *_:
                return axis < rank - 2
            case "CumSum", np.ndarray() as along:
                return bool(along.item() % rank != axis)
            case ("Pad", np.ndarray() as pads) | ("Pad", np.ndarray() as pads, _):
                return bool(pads[axis] == 0)
            case "Slice", _, _, np.ndarray() as sliced, *_:
                return axis not in sliced % rank
        return False

    def _gathers_own_rows(self, node: Node) -> bool:
        """Whether each sample takes the same places from its own part of a flattened batch, as masks are made."""
        data, indices = node.inputs
        rows = self._rows.get(data)
        if not rows or rows.axis or node.attributes.get("axis", 0) or indices not in self._large.values:
            return False
        if self._axis(indices) != 0 or self._shape(indices)[0] != self._batch:
            return False
        tables = (each.values[indices] for each in (self._large, self._small))
        places = np.array([row - sample * rows.run for table in tables for sample, row in enumerate(table)])
        return bool((places == places[0]).all() and ((places >= 0) & (places < rows.run)).all())

    def _repeats_one_row(self, node: Node) -> bool:
        return all(self._shape(node.inputs[0])[axis] == 1 for axis in self._growing(node.outputs[0]))
