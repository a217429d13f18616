"""Stages the rows of an input in scratch memory: padded to whole blocks, and as floats or rounded to bytes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, joined
from halfstep.backends.cpu.codegen.convert import convert, nearest_integer
from halfstep.backends.cpu.kernels.blocked.arithmetic import Arithmetic
from halfstep.backends.cpu.kernels.blocked.packing import Packing
from halfstep.ir.blocks import LEAST_TOP, TOP_LEVEL
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import F32, I32, U8

_WIDEST = 16


@dataclass(frozen=True)
class StagedRows:
    """A rounded row has its levels, then each block's step, and then each block's correction.

    A correction is minus the sum of the block's levels: as an integer, times `zero`, if all weights have that zero
    point, and otherwise as a float.
    """

    packing: Packing
    arithmetic: Arithmetic
    depth: int
    zero: int | None

    @property
    def _padded(self) -> int:
        return self.packing.blocks * self.packing.block

    @property
    def steps_at(self) -> int:
        return round_up(self._padded * self.arithmetic.values.itemsize, CACHE_LINE)

    @property
    def corrections_at(self) -> int:
        return self.steps_at + 4 * round_up(self.packing.blocks, _WIDEST) * self.arithmetic.rounds

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, so that a tile's rows fall in different sets."""
        return (2 * self.corrections_at - self.steps_at) | CACHE_LINE

    @property
    def working_bytes(self) -> int:
        return 4 * (self._padded + _WIDEST * _WIDEST) * self.arithmetic.rounds

    def stage(self, source: Pointer, row: Pointer, working: Pointer) -> None:
        if not self.arithmetic.rounds:
            return self._widen(source, row.of(F32))
        vectors = working.of(I32)
        if self.depth < self._padded:
            floats = working.of(F32) + _WIDEST * _WIDEST
            self._widen(source, floats)
            source = floats
        lanes = source.code.isa.lanes
        for first in source.code.range(0, self.packing.blocks, lanes):
            self._round(source, row.of(U8), first, (first + lanes).at_most(self.packing.blocks), vectors)

    def _widen(self, source: Pointer, target: Pointer) -> None:
        code = source.code
        for lane in code.range(self.depth // _WIDEST * _WIDEST, self._padded, _WIDEST):
            (target + lane).store(code.value(0, F32), Span(_WIDEST))
        for lane, span in code.spans(self.depth, code.isa.lanes):
            (target + lane).store(convert((source + lane).load(span), F32))

    def _round(self, source: Pointer, row: Pointer, first: Value, end: Value, vectors: Pointer) -> None:
        """As many blocks as there are lanes share the divisions, and the shuffles that reduce them."""
        code, block, arithmetic = source.code, self.packing.block, self.arithmetic
        lanes, span = code.isa.lanes, Span(code.isa.lanes)

        def values(index: Value) -> list[Value]:
            return [convert((source + index * block + at).load(span), F32) for at in range(0, block, lanes)]

        def reduced(combine: Callable[[Value, Value], Value]) -> Value:
            return _each_reduced([(vectors + index * lanes).load(span) for index in range(lanes)], combine)

        for index in code.range(first, end):  # As integers, magnitudes keep their order, and NaN is the largest.
            magnitudes = (each.bits_as(I32) & 0x7FFFFFFF for each in values(index))
            (vectors + (index - first) * lanes).store(reduce(_larger, magnitudes))
        tops = code.first_lanes(end - first, lanes).mask.choose(reduced(_larger).bits_as(F32), 1)  # type: ignore[union-attr]
        tops = tops.at_least(LEAST_TOP)
        ((row + self.steps_at).of(F32) + first).store(tops / TOP_LEVEL + (tops - tops))  # Infinity leaves only NaN.
        factors = (row + self.corrections_at).of(F32)
        (factors + first).store(code.value(TOP_LEVEL, F32) / tops)

        for index in code.range(first, end):
            levels = [nearest_integer(each * factors[index]) for each in values(index)]
            (vectors + (index - first) * lanes).store(reduce(operator.add, levels))
            together = max(1, _WIDEST // lanes)
            for at in range(0, len(levels), together):
                narrow = convert(joined(levels[at : at + together]), arithmetic.values)
                ordered = narrow.lanes(arithmetic.order(self.packing.bits, narrow.width))
                (row.of(arithmetic.values) + index * block + at * lanes).store(ordered)
        sums = reduced(operator.add)
        corrections = convert(-sums, F32) if self.zero is None else sums * -self.zero
        (factors + first).of(corrections.dtype).store(corrections)


def _larger(a: Value, b: Value) -> Value:
    return a.intrinsic("smax", b)


def _each_reduced(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """One lane for each of the vectors, which are as many as their lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.lanes(range(0, 2 * lanes, 2), b), a.lanes(range(1, 2 * lanes, 2), b)) for a, b in pairs]
    return vectors[0]
