"""The rules that write equal sizes in one way. Each operand is an int or a `Size`, of `terms`."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from halfstep.ir.sizes import polynomials
from halfstep.ir.sizes.operations import ON_NUMBERS
from halfstep.ir.sizes.polynomials import Bounds, Polynomial


class TermMaker(Protocol):
    """What the rules need of a `Trace`."""

    def scalar(self, op: str, args: tuple, bounds: Bounds = ...) -> Any: ...

    def size_of(self, polynomial: Polynomial, bounds: Bounds = ...) -> Any: ...


def _bounds(size: Any) -> Bounds:
    return (size, size) if isinstance(size, int) else size.latest_bounds()


def _polynomial(size: Any) -> Polynomial:
    return polynomials.constant(size) if isinstance(size, int) else size.polynomial


def compared(op: str, a: Any, b: Any = 0) -> Any:
    """A bool where the bounds decide."""
    difference = b - a if op == "less" else a - b
    low, high = _bounds(difference)
    if op in ("less", "positive"):
        return low > 0 if low > 0 or high <= 0 else difference.trace.scalar("positive", (difference,))
    if low > 0 or high < 0 or low == high:
        return low == high == 0
    is_negative = difference.polynomial[polynomials.leading(difference.polynomial)] < 0
    return difference.trace.scalar("zero", (-difference if is_negative else difference,))


def _add(trace: TermMaker, a: Any, b: Any) -> Any:
    (low, high), (more_low, more_high) = _bounds(a), _bounds(b)
    return trace.size_of(polynomials.added(_polynomial(a), _polynomial(b)), (low + more_low, high + more_high))


def _multiply(trace: TermMaker, a: Any, b: Any) -> Any:
    bounds = polynomials.product_bounds(_bounds(a), _bounds(b))
    return trace.size_of(polynomials.multiplied(_polynomial(a), _polynomial(b)), bounds)


def _floor_divide(trace: TermMaker, a: Any, b: Any) -> Any:
    if not isinstance(b, int):
        if _bounds(b)[0] < 1:
            return trace.scalar("floor_divide", (a, b))
        common = math.gcd(*b.polynomial.values())
        exact = polynomials.quotient(_polynomial(a), {key: each // common for key, each in b.polynomial.items()})
        if exact is not None:
            return trace.size_of(exact) // common
        ends = [each // by for each in _bounds(a) for by in _bounds(b)]
        return trace.scalar("floor_divide", (a, b), (min(ends), max(ends)))
    if b <= 0:
        return b and -a // -b
    rest = {monomial: each if monomial else each % b for monomial, each in a.polynomial.items() if each % b}
    whole = {key: (each - rest.get(key, 0)) // b for key, each in a.polynomial.items() if each != rest.get(key)}
    return trace.size_of(whole) + (_irreducible_quotient(trace, rest, b) if any(rest) else 0)


def _irreducible_quotient(trace: TermMaker, rest: Polynomial, divisor: int) -> Any:
    """Written in one way, so that a size that two paths through a network reach is one term."""
    numerator = trace.size_of(rest)
    if rest[polynomials.leading(rest)] < 0:
        return -((divisor - 1 - numerator) // divisor)
    if (common := math.gcd(divisor, *(each for monomial, each in rest.items() if monomial))) > 1:
        return numerator // common // (divisor // common)
    start = rest.get((), 0)
    if (inner := numerator - start).op == "floor_divide" and isinstance(by := inner.args[1], int):
        return (inner.args[0] + start * by) // (by * divisor)
    low, high = (each // divisor for each in _bounds(numerator))
    return low if low == high else trace.scalar("floor_divide", (numerator, divisor), (low, high))


def _remainder(trace: TermMaker, a: Any, b: Any) -> Any:
    least, most = _bounds(b)
    if least < 1:
        return trace.scalar("remainder", (a, b))
    if _bounds(a)[0] >= 0 and _bounds(b - a)[0] > 0:
        return a
    if polynomials.quotient(_polynomial(a), _polynomial(b)) is not None:
        return 0
    if isinstance(b, int):
        a = trace.size_of({monomial: each % b for monomial, each in a.polynomial.items() if each % b})
        if isinstance(a, int):
            return a
    return trace.scalar("remainder", (a, b), (0, most - 1))


def _extreme(op: str) -> Callable[..., Any]:
    def simplify(trace: TermMaker, a: Any, b: Any) -> Any:
        low, high = _bounds(a - b)
        if low >= 0 or high <= 0:
            return a if (low >= 0) == (op == "maximum") else b
        least, most = map(ON_NUMBERS[op], _bounds(a), _bounds(b))
        ordered = sorted((a, b), key=lambda each: getattr(each, "number", math.inf))
        return trace.scalar(op, tuple(ordered), (least, most))

    return simplify


def _choose(trace: TermMaker, condition: Any, a: Any, b: Any) -> Any:
    ends = _bounds(a) + _bounds(b)
    return trace.scalar("choose", (condition, a, b), (min(ends), max(ends)))


SIMPLIFIERS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": lambda trace, a, b: a + b * -1,
    "multiply": _multiply,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "minimum": _extreme("minimum"),
    "maximum": _extreme("maximum"),
    "choose": _choose,
    "floor": lambda trace, a: a,
}
