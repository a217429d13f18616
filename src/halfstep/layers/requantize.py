"""Quantising an expression, with every constant factor folded on the host.

relu((acc * m + b) + (r - z) * s) / scale becomes relu(acc * M + r * R + B). The constants are combined in float64 and
rounded once, and each backend then runs the same float32 steps, which is why INT8 bytes agree everywhere.
"""

from collections import Counter
from functools import reduce

import numpy as np

from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import broadcast_shapes
from halfstep.layers.expression import Expr, apply, is_one_per_row, literal, parameter, walk
from halfstep.layers.tensor import F32

_Terms = list[tuple[Expr, np.ndarray]]
_LARGEST_SPREAD = 256  # A larger multiplier, such as a mask's, would swamp the other terms before its own cancel.


def quantize(x: Expr, scale: np.ndarray, zero_point: np.ndarray, dtype: np.dtype) -> Expr:
    """saturate(rint(x / scale) + zero_point), for a positive scale."""
    if (x.args[0] if x.op == "cast" else x).op == "load" and np.any(scale != 1):
        scaled = x / parameter(scale)  # With nothing to fold into, divide as ONNX does.
    else:
        limits, zero = np.iinfo(dtype), zero_point.astype(np.float64)
        readers = Counter(arg for part in walk([x]) for arg in part.args)
        with np.errstate(all="ignore"):
            scaled = _times(x, 1 / scale.astype(np.float64), {part for part, count in readers.items() if count > 1})
        scaled = _without_idle_clamps(scaled, limits.min - zero, limits.max - zero)
    offset = parameter(zero_point) if zero_point.any() else literal(0)
    return Expr("quantize", (scaled, offset), dtype, broadcast_shapes(x.shape, scale.shape))


def _without_idle_clamps(x: Expr, lowest: np.ndarray, highest: np.ndarray) -> Expr:
    """Drop the outer clamps that saturation makes anyway, such as a ReLU before a zero point of 0."""
    if x.op not in ("at_least", "at_most") or (bound := x.args[1].constant) is None:
        return x
    inner = _without_idle_clamps(x.args[0], lowest, highest)
    idle = np.rint(bound) <= lowest if x.op == "at_least" else np.rint(bound) >= highest
    return inner if np.all(idle) else apply(x.op, inner, x.args[1])


def _times(x: Expr, factor: np.ndarray, shared: set[Expr]) -> Expr:
    """Parts that are `shared` are left whole, as opening each use of them could double the terms at every level."""
    terms, offset = _linear(x, factor, shared)
    parts = [_scaled_term(term, weight, shared) for term, weight in terms]
    if not is_fixed(offset) or offset.any() or not parts:
        parts.append(parameter(offset))
    return reduce(Expr.__add__, parts)


def _scaled_term(x: Expr, factor: np.ndarray, shared: set[Expr]) -> Expr:
    if x not in shared:
        if x.op in ("at_least", "at_most") and (bound := x.args[1].constant) is not None and (factor > 0).all():
            return apply(
                x.op, _times(x.args[0], factor, shared), parameter(bound * factor) if bound.any() else x.args[1]
            )
        if x.op == "div" and is_one_per_row(x.args[1].shape):  # One division for each row.
            return x.args[0] * (parameter(factor) / x.args[1])
    return x if is_fixed(factor) and (factor == 1).all() else x * parameter(factor)


def _linear(x: Expr, factor: np.ndarray, shared: set[Expr]) -> tuple[_Terms, np.ndarray]:
    """x * factor as a weighted sum of terms, and a constant."""
    if x.known is not None:
        return [], x.known * factor
    if x.op in ("add", "sub", "mul", "div") and x not in shared:
        left, right = x.args
        if x.op in ("add", "sub"):
            left_terms, left_offset = _linear(left, factor, shared)
            right_terms, right_offset = _linear(right, factor if x.op == "add" else -factor, shared)
            return left_terms + right_terms, left_offset + right_offset
        if x.op == "mul" and left.known is not None:
            left, right = right, left
        if (known := right.known) is not None:
            multiplier = known if x.op == "mul" else 1 / known.astype(np.float64)
            if (np.abs(multiplier) <= _LARGEST_SPREAD).all():
                return _linear(left, factor * multiplier, shared)
            if (np.abs(factor * multiplier) < np.finfo(F32).max).all() and left.op not in ("add", "sub", "mul", "div"):
                return [(left, factor * multiplier)], np.zeros(())
    return [(x, factor)], np.zeros(())
