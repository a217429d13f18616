"""An attention layer's tensors as both kernels see them. Heads that share keys and values are one, with more rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Value
from halfstep.backends.cpu.kernels.attention.softmax import Scores
from halfstep.backends.cpu.kernels.batched import bind_right, with_batch
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import Formula, Step
from halfstep.layers.kinds import Attention


class Operands(NamedTuple):
    q: Access
    k: Access
    v: Access
    scores: Scores
    zero_nan: bool
    epilogue: Epilogue


def row_at(code: KernelCode, tensor: Access, outer: Value, position: Value) -> Pointer:
    """One key or value."""
    return tensor.start(code, outer) + position * code.number(f"{tensor.name}.stride")


def _without_divisions(formula: Formula, operands: Sequence[Strided]) -> Formula:
    """A division by a constant, such as the root of a head's size, becomes a product, which is quicker."""
    steps = list(formula.steps)
    for position, (op, args, dtype, _) in enumerate(formula.steps):
        if op == "div" and sum(step.args.count(args[1]) for step in steps) == 1 and steps[args[1]].op == "load":
            data = operands[int(steps[args[1]].number)].buffer.data
            if isinstance(data, np.ndarray) and data.size == 1 and 1e-6 < abs(data.item()) < 1e6:
                steps[position], steps[args[1]] = Step("mul", args, dtype), Step("literal", (), dtype, 1 / data.item())
    return Formula(tuple(steps), formula.results)


@dataclass(frozen=True)
class Heads:
    """A group's rows go query by query, so that neighbours see the same keys under a causal mask."""

    placed: PlacedLayer
    q: Strided
    k: Strided
    """With a key in each row, as `v` has a value."""
    v: Strided
    outer_axes: int
    """The axes from here to the queries' are those of a group."""

    @staticmethod
    def of(placed: PlacedLayer) -> "Heads":
        shape = placed.layer.shape
        q, k, v = (with_batch(place, shape) for place in placed.inputs[:3])
        axes = len(shape) - 2
        k = k.transposed([*range(axes), axes + 1, axes])
        while axes and is_fixed(shape[axes - 1]) and same((k.strides[axes - 1], v.strides[axes - 1]), (0, 0)):
            axes -= 1
        k, v = (at.with_axes(at.shape[:axes] + at.shape[-2:], at.strides[:axes] + at.strides[-2:]) for at in (k, v))
        return Heads(placed, q, k, v, axes)

    @property
    def outers(self) -> int:
        return math.prod(self.q.shape[: self.outer_axes])

    @property
    def group(self) -> int:
        return math.prod(self.q.shape[self.outer_axes : -2])

    @property
    def rows(self) -> int:
        return self.q.shape[-2] * self.group

    @property
    def length(self) -> int:
        return self.k.shape[-2]

    @property
    def depth(self) -> int:
        return int(self.k.shape[-1])

    @property
    def columns(self) -> int:
        return self.placed.layer.shape[-1]

    @property
    def core(self) -> Attention:
        assert isinstance(self.placed.layer.core, Attention)
        return self.placed.layer.core

    @property
    def masks(self) -> list[Strided]:
        return [place.broadcast((*self.q.shape[:-1], self.length)) for place in self.placed.inputs[3:] if place]

    @property
    def rows_masked_alike(self) -> int:
        """How many in a row have the same masks: all, or a whole group, unless those differ by head."""
        if not all(same(stride, 0) for mask in self.masks for stride in mask.strides[self.outer_axes : -2]):
            return 1
        return self.rows if all(same(mask.strides[-2], 0) for mask in self.masks) else self.group

    def bound(self, arguments: dict[str, Argument]) -> Operands:
        arguments |= {"outers": self.outers, "length": self.length, "value_depth": self.columns}
        q, *bound_masks = (
            bind(name, self._by_query(place), self.outer_axes, arguments)
            for name, place in [("q", self.q), *((f"mask{index}", mask) for index, mask in enumerate(self.masks))]
        )
        k, v = bind_right("k", self.k, arguments), bind_right("v", self.v, arguments)
        scores = Scores(_without_divisions(self.core.scores, self.masks), tuple(bound_masks))
        return Operands(q, k, v, scores, self.core.zero_nan, self.epilogue(arguments))

    def epilogue(self, arguments: dict[str, Argument]) -> Epilogue:
        return Epilogue.bound(self.placed, self._by_query, self.outer_axes, arguments)

    def _by_query(self, place: Strided) -> Strided:
        queries = len(place.shape) - 2
        return place.transposed([*range(self.outer_axes), queries, *range(self.outer_axes, queries), queries + 1])
