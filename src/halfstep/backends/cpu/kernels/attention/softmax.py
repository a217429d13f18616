"""From a row of q @ k to the softmax's numerators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.codegen.formulas import Rendering
from halfstep.backends.cpu.codegen.maths import exp_of_negative
from halfstep.backends.cpu.kernels.epilogue import Access
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.expression import Formula
from halfstep.layers.tensor import F32


@dataclass(frozen=True)
class Scores:
    formula: Formula
    masks: tuple[Access, ...]

    def of_row(self, code: KernelCode, outer: Value, row: Value) -> Callable[[Value, Value, Span], Value]:
        """A function from products, their first key and their span to scores. Lanes past the span get -inf."""
        starts = [each.at(code, outer, row) for each in self.masks]

        def scores(products: Value, key: Value, span: Span) -> Value:
            loaded = [each.load(start, key, span) for each, start in zip(self.masks, starts, strict=True)]
            (x,) = Rendering(code, self.formula, loaded.__getitem__, products, span.mask).results()
            return span.mask.choose(x, -math.inf) if span.mask else x.spread(span.width)

        return scores

    def apply(self, code: KernelCode, outer: Value, row: Value, first: Value, count: Value, products: Pointer) -> Value:
        """Turn the products for some keys into scores, and give the highest. A NaN will spoil the sum by itself."""
        scores, width = self.of_row(code, outer, row), 2 * code.isa.lanes
        peak = Variable(code.value(-math.inf, F32).spread(width))
        for lane, span in code.spans(count, width):
            x = scores((products + lane).load(Span(width)), first + lane, span)
            if span.mask or len(self.formula.steps) > 1:
                (products + lane).store(x, Span(width))
            peak.set(peak.get().at_least(x))
        return peak.get().fold(Value.at_least)


def exponentiate(scores: Pointer, count: Value, peak: Value, weights: Pointer, width: int) -> Value:
    """Store the softmax's numerators, and give their sum. `Scores.apply` has filled the last vector with -inf."""
    total = Variable(scores.code.value(0, F32).spread(width))
    for lane in scores.code.range(0, count, width):
        powers = exp_of_negative((scores + lane).load(Span(width)) - peak, 5 if weights.dtype == F32 else 3)
        (weights + lane).store(convert(powers, weights.dtype))
        total.set(total.get() + powers)
    return total.get().fold(Value.__add__)


def normalised(sums: Value, factor: Value, zero_nan: bool) -> Value:
    return factor.is_nan().choose(0, sums * factor) if zero_nan else sums * factor
