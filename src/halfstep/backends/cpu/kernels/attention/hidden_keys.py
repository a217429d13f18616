"""Finds the last keys that a mask hides from a block of queries, as a causal mask or padding does.

Leaving them out changes no bit. Their weights are exactly zero for any product that the queries and keys can give, and
nothing is left out of a head that has an infinity or a NaN, which a weight of zero would not cancel.
"""

import math

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.attention.softmax import Scores
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.tensor import F32, I32

_LOOKS_HIDDEN = -1000.0
_VANISHING = 50.0  # A score this far below another has a weight under 2**-64, which the softmax takes as zero.
_MARGIN = 1.01  # For the rounding of a product's sum, and of its factors as they are packed.
_MONOTONIC_IN = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "where": (1, 2)} | dict.fromkeys(
    ("neg", "tanh", "cast"), (0,)
)


def can_hide(scores: Scores) -> bool:
    """Whether scores differ from key to key by a mask, and have their extremes where the products do."""
    follows_product: list[bool] = []
    for step in scores.formula.steps:
        through = [place for place, arg in enumerate(step.args) if follows_product[arg]]
        if step.watch or len(through) > 1:
            return False
        if through and (through[0] not in _MONOTONIC_IN.get(step.op, ()) or step.dtype != F32):
            return False
        follows_product.append(step.op == "core" or bool(through))
    return any(each.by_lane for each in scores.masks)


class Magnitude:
    """The largest size among some rows. It is NaN if any value is, as their bits are compared."""

    def __init__(self, code: KernelCode) -> None:
        self._code, self._bits = code, Variable(code.value(0, I32).spread(code.isa.lanes))

    def see(self, row: Pointer, count: Value | int) -> None:
        lanes = self._code.isa.lanes
        for lane, span in self._code.spans(count, lanes):
            bits = convert((row + lane).load(span), F32).padded(lanes).bits_as(I32) & np.iinfo(I32).max
            self._bits.set(self._bits.get().intrinsic("smax", bits))

    def get(self) -> Value:
        return self._bits.get().fold(Value.at_least).bits_as(F32)


def product_bound(depth: int, queries: Magnitude, keys: Magnitude, values: Magnitude) -> Value:
    """No product is larger. It is infinite or NaN unless everything is finite."""
    return queries.get() * keys.get() * (depth * _MARGIN) + values.get() * 0


def may_hide_last_key(code: KernelCode, scores: Scores, outer: Value, row: Value) -> Value:
    last = code.number("length") - 1
    return scores.of_row(code, outer, row)(code.value(0, F32), last, Span()) < _LOOKS_HIDDEN


def visible_keys(code: KernelCode, scores: Scores, outer: Value, row: Value, bound: Value) -> Value:
    """How many keys a row must take: all, or a whole number of vectors. The length must fill one."""
    span, length, of_row = Span(code.isa.lanes), code.number("length"), scores.of_row(code, outer, row)
    end = Variable(length)
    highest_hidden = Variable(code.value(-math.inf, F32).spread(span.width))

    def last_vector() -> Value:
        """It overlaps the one before where the length is ragged, which can only make it look less hidden."""
        return (end.get() - span.width).at_least(0)

    def extremes() -> list[Value]:
        return [of_row(product, last_vector(), span) for product in (bound, -bound)]

    def looks_hidden() -> Value:
        is_low = of_row(code.value(0, F32), last_vector(), span) < _LOOKS_HIDDEN
        return (end.get() > span.width) & ~(~is_low).any()

    with code.repeat_while(looks_hidden):
        for each in extremes():
            highest_hidden.set(highest_hidden.get().at_least(each.is_nan().choose(math.inf, each)))
        end.set((end.get() - 1) & -span.width)
    one, other = extremes()
    least_peak = one.at_most(other).fold(Value.at_least)
    is_proven = highest_hidden.get().fold(Value.at_least) - least_peak < -_VANISHING
    return is_proven.choose(end.get(), length)
