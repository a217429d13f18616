"""Div and Mod as formulas. No integer division traps: one by zero gives 0, and the lowest integer over -1 wraps."""

from halfstep.layers.expression import Expr, apply, literal
from halfstep.layers.tensor import F32


def divide(a: Expr, b: Expr) -> Expr:
    if a.dtype == F32:
        return a / b
    if divisor := _harmless_number(b):
        return apply("quotient", a, divisor)
    return apply("where", _may_trap(b), a * b, apply("quotient", a, _harmless(b)))


def modulo(a: Expr, b: Expr, fmod: int = 0) -> Expr:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    rest = apply("remainder", a, b if a.dtype == F32 else _harmless_number(b) or _harmless(b))
    if fmod:
        return rest
    is_negative = apply("less", b, 0)
    zero = apply("where", is_negative, apply("neg", apply("abs", rest)), apply("abs", rest)) if a.dtype == F32 else rest
    moved = apply("where", apply("xor", apply("less", rest, 0), is_negative), rest + b, rest)
    return apply("where", apply("equal", rest, 0), zero, moved)


def _may_trap(divisor: Expr) -> Expr:
    return apply("or", apply("equal", divisor, 0), apply("equal", divisor, -1))


def _harmless(divisor: Expr) -> Expr:
    return apply("where", _may_trap(divisor), 1, divisor)


def _harmless_number(divisor: Expr) -> Expr | None:
    """One constant is compiled in, which turns the division into a multiplication."""
    known = divisor.constant
    if known is None or known.size != 1 or known.item() in (0, -1):
        return None
    return literal(known.item(), divisor.dtype)
