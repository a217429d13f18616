"""Follows a batch through a graph, with its size as a term. An axis holds the samples if its size is a multiple."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import Size, Table, Trace, closure, dimension, hint_of, same
from halfstep.ops.op import BatchRule
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer

Axes = Mapping[str, int | None]
"""The batch axis of each tensor, or None for one that all samples share."""

_HINT = 3
_LARGEST_BATCH = 2**24
"""FP32 holds any size up to this, so casting the batch's needs no guard."""
_OPEN_END = 9999
"""Exporters write a slice that runs to the end with a bound at least this large."""
_LEAST_LIMIT = 2**31 - 1
"""A size is compared with a number this large only to see that it fits in memory or in its type."""
_UNKNOWN_REACH = 32
_LINEAR = frozenset(("Add", "Cast", "Concat", "Expand", "Mul", "Range", "Sub", "Tile"))
_SIZES_AT = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Resize": 3, "Slice": 2, "Tile": 1}
"""The input that may hold the batch's size, as it sets only the shape of the result."""


@dataclass(frozen=True)
class BatchTrace:
    outputs: Axes | None = None
    """None unless the shapes prove that no sample affects another, in a batch of any size."""
    is_sequence: bool = False
    """Whether a recurrence or a window surely runs along the axis, so that it is time or space."""
    reach: int = 0
    """How far a slice or a padding moves rows along the axis. A batch of fewer rows may not show that they mix."""


class _Rows(NamedTuple):
    """Where a tensor has its samples, none of which has affected another."""

    axis: int
    run: int
    """How many places in a row belong to one sample, where a reshape has merged the batch with other axes."""
    is_numbered: bool = False
    """Whether a sample's values also rise in step with its place in the batch, as those of a range over it do."""


def with_batch(shapes: Mapping[str, Shape], axes: Axes, batch: int) -> dict[str, Shape]:
    return {
        name: tuple(batch if axis == axes.get(name) else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def trace_batch(graph: Graph, shapes: Mapping[str, Shape], axes: Axes) -> BatchTrace:
    """What becomes of the inputs' `axes`."""
    batch = dimension(Trace(), 0, 0, _HINT)
    batch.narrow(1, _LARGEST_BATCH)
    is_single = {batch == 1, batch != 1}  # A Squeeze with no axes asks this.
    try:
        tracer = _Tracer(graph, shapes, axes, batch)
    except (DataError, ModelError):  # A model may hold its batch in a constant.
        return BatchTrace()
    if all(guard in is_single or _is_only_a_limit(guard) for guard in batch.trace.guards) and (
        (outputs := tracer.output_axes()) is not None
    ):
        return BatchTrace(outputs)
    return BatchTrace(is_sequence=any(map(tracer.steps_along_batch, graph.nodes)), reach=_reach(batch))


def _is_only_a_limit(guard: Size) -> bool:
    """Whether it checks indices or the largest sizes. With any other guard, the terms hold only for some batches."""
    return any(
        isinstance(term, Table) or (isinstance(term, Size) and abs(term.polynomial.get((), 0)) >= _LEAST_LIMIT)
        for term in closure([guard])
    )


def _reach(batch: Size) -> int:
    """The most rows that inference added to the batch, took from it or compared it with."""
    sums = (term.polynomial for term in batch.trace.terms if isinstance(term, Size))
    rows = [abs(each[()]) // abs(each[batch.number,]) for each in sums if each.keys() == {(), (batch.number,)}]
    if batch.bounds == (_HINT, _HINT):  # From there on, inference had a number for the batch.
        rows.append(_UNKNOWN_REACH)
    return max((each for each in rows if 1 < each < _OPEN_END), default=0)


class _Tracer:
    """A tensor is the same for all samples, or has rows for each, or else may tell one sample of the others."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], axes: Axes, batch: Any) -> None:
        self._graph, self._batch, self._hints = graph, batch, with_batch(shapes, axes, _HINT)
        self._inferred = infer(graph, with_batch(shapes, axes, batch))
        inputs = {spec.name: self._axis(spec.name) for spec in graph.inputs if spec.name in self._inferred.types}
        self._shared = {name for name, axis in inputs.items() if axis is None} | self._inferred.values.keys()
        self._rows = {name: _Rows(axis, 1) for name, axis in inputs.items() if axis is not None}

    def output_axes(self) -> Axes | None:
        for node in self._graph.nodes:
            self._follow(node)
        axes: dict[str, int | None] = {}
        for name in (spec.name for spec in self._graph.outputs):
            if name in self._shared:
                axes[name] = None
            elif (rows := self._rows.get(name)) and not rows.is_numbered and self._width(name) == 1:
                axes[name] = rows.axis
            else:
                return None
        return axes

    def steps_along_batch(self, node: Node) -> bool:
        batch_rule = op_of(node).batch_rule
        if batch_rule not in (BatchRule.RECURRENT, BatchRule.WINDOW) or node.inputs[0] not in self._inferred.types:
            return False
        growing = self._growing(node.inputs[0])
        if batch_rule is BatchRule.RECURRENT:
            return node.attributes.get("layout", 0) in growing
        return max(growing, default=0) > 1

    def _follow(self, node: Node) -> None:
        made = [name for name in node.outputs if name and name not in self._shared]
        if not made or not all(name in self._inferred.types for name in (*node.reads, *made)):
            return
        if self._shared.issuperset(node.reads):
            self._shared.update(made)
            return
        data = [name for place, name in enumerate(node.inputs) if name and place != _SIZES_AT.get(node.op)]
        batched = [name for name in data if name not in self._shared]
        if not all(name in self._rows for name in batched):
            return
        if self._gathers_own_rows(node):
            self._rows[made[0]] = _Rows(0, 1)
        elif self._keeps_apart(node, batched):
            if node.op == "DynamicQuantizeLinear":  # The scale that samples share changes only their rounding.
                self._shared.update(made[1:])
            # MaxPool's indices count from the start of the batch.
            for name in set(made) - set(node.outputs[1:] if node.op == "MaxPool" else ()):
                if rows := self._result(node, batched, name):
                    self._rows[name] = rows

    def _shape(self, name: str) -> Shape:
        return self._inferred.types[name].shape

    def _growing(self, name: str) -> list[int]:
        return [axis for axis, size in enumerate(self._shape(name)) if not is_fixed(size)]

    def _width(self, name: str) -> int:
        """How many places each sample has on the batch's axis."""
        return hint_of(self._shape(name)[self._growing(name)[0]]) // _HINT

    def _axis(self, name: str) -> int | None:
        """The one axis that depends on the batch, if it is a multiple of it."""
        if len(growing := self._growing(name)) != 1:
            return None
        return growing[0] if same(self._shape(name)[growing[0]], self._width(name) * self._batch) else None

    def _result(self, node: Node, batched: list[str], name: str) -> _Rows | None:
        if (axis := self._axis(name)) is None:
            return None
        width, numbered = self._width(name), [source for source in batched if self._rows[source].is_numbered]
        is_numbered = bool(numbered) or node.op == "Range"
        if is_numbered and not self._stays_linear(node, numbered, name):
            return None
        if not batched:
            return _Rows(axis, width, is_numbered)
        rows = self._rows[batched[0]]
        if op_of(node).batch_rule is BatchRule.RESHAPE:
            elements = rows.run * math.prod(self._shape(batched[0])[rows.axis + 1 :])
            run, rest = divmod(elements, math.prod(self._shape(name)[axis + 1 :]) or 1)
            return _Rows(axis, run, is_numbered) if run and not rest and width % run == 0 else None
        found = {(self._width(source), self._rows[source].run) for source in batched}
        return _Rows(axis, rows.run, is_numbered) if found == {(width, rows.run)} else None

    def _stays_linear(self, node: Node, numbered: list[str], name: str) -> bool:
        is_linear = node.op in _LINEAR or op_of(node).rearranges
        is_square = node.op == "Mul" and all(each in numbered for each in node.inputs)
        return is_linear and not is_square and self._inferred.types[name].dtype in (np.int32, np.int64)

    def _keeps_apart(self, node: Node, batched: list[str]) -> bool:
        """Whether the node does the same to each place along the batch axis, on its own."""
        op = op_of(node)
        if node.domain and op.batch_rule is BatchRule.UNKNOWN:
            return False
        if not batched:
            is_one_row = node.op == "Tile" and all(
                self._shape(node.inputs[0])[axis] == 1 for axis in self._growing(node.outputs[0])
            )
            return is_one_row or node.op in ("ConstantOfShape", "Expand", "Range")
        if op.batch_rule in (BatchRule.SHOWN_BY_SHAPES, BatchRule.RESHAPE):
            return True
        if op.batch_rule is BatchRule.FIRST_AXIS_OF_ALL:
            return all(self._rows[name].axis == 0 for name in batched)
        if node.inputs[0] not in batched:
            return node.op == "Gather"
        axis = self._rows[node.inputs[0]].axis
        if op.batch_rule is BatchRule.RECURRENT:
            return bool(axis == 1 - node.attributes.get("layout", 0))
        if node.op == "ScatterElements" and node.inputs[1] not in batched:  # It writes only the first rows.
            return False
        if op.default_axis is not None:
            return bool(node.attributes.get("axis", op.default_axis) % len(self._shape(node.inputs[0])) != axis)
        return len(batched) == 1 and self._passes_over(node, axis)

    def _passes_over(self, node: Node, axis: int) -> bool:
        rank, settings = len(self._shape(node.inputs[0])), [*map(self._inferred.values.get, node.inputs[1:])]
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
            case "Slice", _, _, np.ndarray() as sliced, np.ndarray() as steps:
                return axis not in sliced[steps < 0] % rank
            case "Slice", *_:  # Forwards, it has all the rows only if it leaves them as they are.
                return not any(node.inputs[4:])
        return False

    def _gathers_own_rows(self, node: Node) -> bool:
        """Whether each sample takes the same places from its own rows, as transformers' masks are made.

        The indices are linear in a sample's place, so what holds for the first samples holds for all.
        """
        if node.domain or node.op not in ("Gather", "GatherND") or any(node.attributes.values()):
            return False
        data, indices = map(self._rows.get, node.inputs)
        if not data or data.axis or data.is_numbered or indices != _Rows(0, 1, is_numbered=True):
            return False
        if (hinted := self._hinted_values.get(node.inputs[1])) is None or len(hinted) != _HINT:
            return False
        places = (hinted if node.op == "GatherND" else hinted[..., None]).copy()
        if places.ndim < 2:
            return False
        first = places[..., 0]
        first.T[...] -= np.arange(_HINT) * data.run
        return bool((places == places[0]).all() and ((first >= 0) & (first < data.run)).all())

    @cached_property
    def _hinted_values(self) -> dict[str, np.ndarray]:
        return infer(self._graph, self._hints).values
