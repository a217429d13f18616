"""Div and Mod. No integer division traps: one by zero is reported, and the lowest integer over -1 wraps."""

import numpy as np

from halfstep.layers.expression import Expr, apply, cast, literal, load
from halfstep.layers.kinds import Gather
from halfstep.layers.tensor import F32, I32, constant
from halfstep.ops.builder import Builder


def checked_divisor(b: Builder) -> Expr:
    """An integer divisor that may be 0 passes through a gather, as that is the kernel which reports bad input."""
    divisor = b.input(1).expression()
    known = b.inferred.size_values.get(b.node.inputs[1], divisor.constant)
    if known is not None and (all(known.flat) if known.dtype == object else known.all()):
        return divisor
    is_zero = b.compute(cast(apply("equal", divisor, 0), I32))
    inputs = constant(np.zeros((1, 1, 1), I32)), is_zero.reshape((1, is_zero.size, 1))
    nothing = b.layer(Gather(1, b.node.name), inputs, inputs[1].shape, I32).reshape(is_zero.shape)
    return apply("where", apply("equal", load(nothing), 0), divisor, 1)


def check_divisor(divisor: np.ndarray) -> None:
    """For a division that is folded."""
    if divisor.dtype.kind in "iu" and not divisor.all():
        raise IndexError("it divides an integer by zero")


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
