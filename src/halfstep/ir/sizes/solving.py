"""Writes one size in terms of others wherever a model needs them equal, and puts numbers in the place of terms."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from halfstep.ir.sizes import polynomials
from halfstep.ir.sizes.terms import Size, Table, Term, Trace, apply, closure, make_table

T = TypeVar("T")


class Solver:
    """A mask as long as a cache and its new tokens thus gets their sum for a size, and fuses with what has that sum."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._solved: dict[Term, Any] = {}

    def solve(self) -> None:
        """Work through the equations that guards have ensured."""
        while self._trace.equations:
            zero = self.simplified(self._trace.equations.pop(0))
            if isinstance(zero, Size) and (found := _isolated(zero)):
                unknown, value = found
                self._trace.replacements[unknown] = value
                self._solved.clear()
                if isinstance(value, Size):
                    value.narrow(*unknown.bounds)

    def simplified(self, value: Any) -> Any:
        if not isinstance(value, Term) or not self._trace.replacements:
            return value
        if value not in self._solved:
            self._solved[value] = value  # Later equations can turn what replaced a term back into it.
            self._solved[value] = self._rebuilt(value)
        return self._solved[value]

    def _rebuilt(self, term: Term) -> Any:
        trace = self._trace
        if term in trace.replacements:
            return self.simplified(trace.replacements[term])
        args, shape = (tuple(map(self.simplified, each)) for each in (term.args, term.shape))
        if all(new is old for new, old in zip(args + shape, term.args + term.shape, strict=True)):
            return term
        if isinstance(term, Table):
            is_fixed = not any(isinstance(each, Term) for each in args)
            return term.hint.astype(term.dtype) if is_fixed else make_table(term.op, args, shape, term.dtype)
        if isinstance(term, Size) and term.op == "sum":
            result: Any = polynomials.evaluated(term.polynomial, lambda number: self.simplified(trace.terms[number]))
        else:
            result = term if isinstance(term.args[0], Table) else apply(term.op, *args)
        if isinstance(result, Size) and isinstance(term, Size):
            result.narrow(*term.bounds)
        return self.simplified(result) if isinstance(result, Term) and result in trace.replacements else result


def _isolated(zero: Size) -> tuple[Size, Any] | None:
    """A factor that the equation gives, and its value. Dimensions are kept if they can be, and sums of them next."""
    trace, polynomial, options = zero.trace, zero.polynomial, []
    for monomial, coefficient in polynomial.items():
        others = {key: -each for key, each in polynomial.items() if key != monomial}
        if len(monomial) == 1 and (value := polynomials.quotient(others, {(): coefficient})) is not None:
            unknown, known = trace.terms[monomial[0]], trace.size_of(value)
            if unknown not in trace.replacements and all(each is not unknown for each in closure([known])):
                rank = unknown.op != "dimension", min(value.values(), default=0) >= 0, unknown.number
                options.append((rank, unknown, known))
    return max(options, key=lambda option: option[0])[1:] if options else None


def at_shapes(thing: T, shapes: Sequence[Sequence[int]]) -> T:
    """A copy in which each term has its value for inputs of these shapes. It looks inside containers and records."""
    values: dict[Term, Any] = {}
    copies: dict[int, Any] = {}

    def value_of(root: Term) -> Any:
        for term in closure([root], values):
            is_given = term.op == "dimension"
            values[term] = shapes[term.args[0]][term.args[1]] if is_given else term.computed(values.__getitem__)
        return values[root].astype(root.dtype) if isinstance(root, Table) else values[root]

    def copied(each: Any) -> Any:
        if id(each) not in copies:
            copies[id(each)] = each, value_of(each) if isinstance(each, Term) else with_copied_parts(each)
        return copies[id(each)][1]

    def with_copied_parts(whole: Any) -> Any:
        names = [field.name for field in fields(whole)] if is_dataclass(whole) else []
        parts = list(whole) if isinstance(whole, tuple | list) else [getattr(whole, name) for name in names]
        new = list(map(copied, parts))
        if all(part is old for part, old in zip(new, parts, strict=True)):
            return whole
        if names:
            return replace(whole, **dict(zip(names, new, strict=True)))
        return whole._make(new) if hasattr(whole, "_make") else type(whole)(new)

    return copied(thing)
