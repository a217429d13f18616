"""From a row of q @ k to the softmax's numerators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable, joined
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

    def apply(
        self, outer: Value, rows: Sequence[Value], first: Value, count: Value, products: Sequence[Pointer], width: int
    ) -> Value:
        """Turn some rows' products for some keys into scores. A row may come twice.

        It gives `width` lanes for each row, among which is its highest score. A NaN will spoil the sum by itself.
        """
        code = outer.code
        assert isinstance(code, KernelCode)
        of_rows = [self.of_row(code, outer, row) for row in rows]
        peaks = [Variable(code.value(-math.inf, F32).spread(width)) for _ in rows]
        for lane, span in code.spans(count, width):
            loaded = [(each + lane).load(Span(width)) for each in products]
            scores = [of_row(x, first + lane, span) for of_row, x in zip(of_rows, loaded, strict=True)]
            for x, target, peak in zip(scores, products, peaks, strict=True):
                if span.mask or len(self.formula.steps) > 1:
                    (target + lane).store(x, Span(width))
                peak.set(peak.get().at_least(x))
        return joined([peak.get() for peak in peaks])


def exponentiate(
    scores: Sequence[Pointer], count: Value, peaks: Sequence[Value], weights: Sequence[Pointer], width: int
) -> Value:
    """Store the softmax's numerators, and give `width` lanes for each row that add up to its sum.

    `Scores.apply` has filled the last vector with -inf.
    """
    code, dtype = count.code, weights[0].dtype
    totals, highest = Variable(code.value(0, F32).spread(len(scores) * width)), joined([p.spread(width) for p in peaks])
    for lane in code.range(0, count, width):
        x = joined([(row + lane).load(Span(width)) for row in scores])
        powers = exp_of_negative(x - highest, 5 if dtype == F32 else 3)
        stored = convert(powers, dtype)
        for index, target in enumerate(weights):
            (target + lane).store(stored.lanes(range(index * width, (index + 1) * width)))
        totals.set(totals.get() + powers)
    return totals.get()


def folded(values: Value, each: int, combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each run of so many, which is a power of two."""
    while each > 1:
        each //= 2
        lower = [lane for lane in range(values.width) if not lane & each]
        values = combine(values.lanes(lower), values.lanes([lane + each for lane in lower]))
    return values


def normalised(sums: Value, factor: Value, zero_nan: bool) -> Value:
    return factor.is_nan().choose(0, sums * factor) if zero_nan else sums * factor
