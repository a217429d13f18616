"""A Loop or a Scan, as sources/common/loops.c runs it, and the shapes that pass through it."""

from collections.abc import Iterator, Mapping
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from halfstep.errors import ModelError
from halfstep.export.c.backend import Record
from halfstep.export.c.slots import Slots
from halfstep.export.c.weights import WeightsFile
from halfstep.ir.graph import Node, Shape
from halfstep.ir.onnx.nodes import describe
from halfstep.ops.bodies import counter_shapes, scan_axes

NO_SLOT = -1
_UNBOUNDED, _MOST_STACKED = 2**62, 2**30


class Carried(NamedTuple):
    """The slots of one tensor that passes from step to step."""

    start: int
    body_input: int
    body_output: int
    final: int


class Sliced(NamedTuple):
    """The slots of a tensor that is scanned or stacked, and of one step's part of it."""

    whole: int
    part: int
    axis: int
    is_backwards: int


class Loop:
    def __init__(self, node: Node, slots: Slots, given: list[int], own: list[int], outputs: list[int]) -> None:
        """The slots of the node's inputs, of the body's own inputs, and of the node's outputs."""
        self._node, self._slots, self._outputs = node, slots, outputs
        self._count = self._first_condition = self._next_condition = self._counter = NO_SLOT
        self._most_passes, self._counters = _UNBOUNDED, dict[int, Shape]()
        if node.op == "Loop":
            self._count_steps(given[:2], own[:2])
        axes = scan_axes(node) if node.op == "Scan" else ()
        pairs = [*zip(given, own, strict=True)][len(self._counters) :]
        carried, scanned = pairs[: len(pairs) - len(axes)], pairs[len(pairs) - len(axes) :]
        self._carried = [Carried(*pair, NO_SLOT, final) for pair, final in zip(carried, outputs, strict=False)]
        self._scanned, self._stacked = list[Sliced](), list[Sliced]()
        for start, body_input, _, final in self._carried:
            slots.describe_like(body_input, start)
            slots.describe_like(final, start)
        for (whole, part), axis, is_backwards in zip(scanned, axes, self._listed("input_directions"), strict=False):
            slots.describe_like(part, whole, -1)
            self._scanned.append(Sliced(whole, part, axis % slots[whole].rank, is_backwards))

    def take_results(self, results: list[int]) -> None:
        """The body's."""
        if self._node.op == "Loop":
            value = self._slots[condition := results.pop(0)].constant
            self._next_condition = NO_SLOT if value is not None and value.all() else condition
        self._carried = [each._replace(body_output=at) for each, at in zip(self._carried, results, strict=False)]
        stacked = [*zip(self._outputs, results, strict=True)][len(self._carried) :]
        axes, directions = self._listed("output_axes"), self._listed("output_directions")
        for (whole, part), axis, is_backwards in zip(stacked, axes, directions, strict=False):
            self._slots.describe_like(whole, part, 1)
            self._stacked.append(Sliced(whole, part, axis % self._slots[whole].rank, is_backwards))
        if stacked and not self._scanned and self._most_passes > _MOST_STACKED:
            raise self._refusal("stacks results with no constant limit to its steps")

    def body_shapes(self, before: Mapping[int, Shape]) -> dict[int, Shape]:
        shapes = self._counters | {each.body_input: before[each.start] for each in self._carried}
        return shapes | {at: before[whole][:axis] + before[whole][axis + 1 :] for whole, at, axis, _ in self._scanned}

    def lengths(self, shapes: Mapping[int, Shape]) -> list[int]:
        """Some counts of steps that it can take, the largest first. It is empty if the scanned tensors do not agree."""
        if self._scanned:
            lengths = {shapes[each.whole][each.axis] for each in self._scanned}
            return [*lengths] * (len(lengths) == 1)
        may_end_early = self._stacked and self._next_condition != NO_SLOT
        return [self._most_passes, *(range(1, min(self._most_passes, 4)) if may_end_early else ())]

    def final_shapes(self, after: Mapping[int, Shape], length: int) -> dict[int, Shape]:
        if any(after[each.body_output] != after[each.start] for each in self._carried):
            raise self._refusal("changes the shape of a tensor that it carries")
        shapes = {each.final: after[each.start] for each in self._carried}
        return shapes | {whole: (*after[at][:axis], length, *after[at][axis:]) for whole, at, axis, _ in self._stacked}

    def record(self, weights: WeightsFile) -> Record:
        return {
            "count": self._count,
            "first_condition": self._first_condition,
            "next_condition": self._next_condition,
            "counter": self._counter,
            "most_passes": self._most_passes,
            "name": weights.text(f"Node {describe(self._node)}"),
            "carried": weights.rows(self._carried),
            "scanned": weights.rows(self._scanned),
            "stacked": weights.rows(self._stacked),
        }

    def _count_steps(self, given: list[int], own: list[int]) -> None:
        """The body's first inputs are the step's number, and a condition that is always true."""
        (self._count, self._first_condition), (self._counter, true) = given, own
        if self._count != NO_SLOT and (most := self._slots[self._count].constant) is not None and most.size == 1:
            self._most_passes = max(most.item(), 0)
        self._counters = dict(zip(own, counter_shapes(self._node), strict=True))
        for slot, dtype in zip(own, (np.int64, np.bool_), strict=True):
            self._slots.describe(slot, np.dtype(dtype), len(self._counters[slot]))
        self._slots[true].constant = np.ones(self._counters[true], np.bool_)

    def _listed(self, attribute: str) -> Iterator[int]:
        """One of a Scan's lists, with zeros for what it leaves out."""
        return chain(self._node.attributes.get(f"scan_{attribute}", ()), repeat(0))

    def _refusal(self, what: str) -> ModelError:
        return ModelError(
            f"Node {describe(self._node)} is a loop that {what}, so a C library cannot bound its results. "
            "Serve the engine with --format triton, or from Python."
        )
