"""Quantising an expression, with every constant factor folded on the host.

relu((acc * m + b) + (r - z) * s) / scale becomes relu(acc * M + r * R + B). The constants are combined in float64 and
rounded once, and each backend then runs the same float32 steps, which is why INT8 bytes agree everywhere.
"""

import math
from functools import reduce

import numpy as np

from halfstep.layers.expression import Expr, apply, literal, parameter
from halfstep.layers.tensor import F32

_Terms = list[tuple[Expr, np.ndarray]]


def quantize(x: Expr, scale: np.ndarray, zero_point: np.ndarray, dtype: np.dtype) -> Expr:
    """saturate(rint(x / scale) + zero_point), for a positive scale."""
    if x.op == "load" and np.any(scale != 1):
        scaled = x / parameter(scale)  # With nothing to fold into, divide as ONNX does.
    else:
        limits = np.iinfo(dtype)
        zero = zero_point.astype(np.float64)
        scaled = _without_idle_clamps(_times(x, 1 / scale.astype(np.float64)), limits.min - zero, limits.max - zero)
    offset = parameter(zero_point) if np.any(zero_point) else literal(0)
    return Expr("quantize", (scaled, offset), dtype, np.broadcast_shapes(x.shape, scale.shape))


def _without_idle_clamps(x: Expr, lowest: np.ndarray, highest: np.ndarray) -> Expr:
    """Drop the outer clamps that saturation makes anyway, such as a ReLU before a zero point of 0."""
    if x.op not in ("at_least", "at_most") or (bound := x.args[1].constant) is None:
        return x
    inner = _without_idle_clamps(x.args[0], lowest, highest)
    idle = np.rint(bound) <= lowest if x.op == "at_least" else np.rint(bound) >= highest
    return inner if np.all(idle) else apply(x.op, inner, x.args[1])


def _times(x: Expr, factor: np.ndarray) -> Expr:
    terms, offset = _linear(x, factor)
    parts = [_scaled_term(term, weight) for term, weight in terms]
    if np.any(offset) or not parts:
        parts.append(parameter(offset))
    return reduce(Expr.__add__, parts)


def _scaled_term(x: Expr, factor: np.ndarray) -> Expr:
    if x.op in ("at_least", "at_most") and (bound := x.args[1].constant) is not None and np.all(factor > 0):
        return apply(x.op, _times(x.args[0], factor), parameter(bound * factor) if np.any(bound) else x.args[1])
    if x.op == "div" and math.prod(x.args[1].shape) < math.prod(x.shape):
        return x.args[0] * (parameter(factor) / x.args[1])
    return x if np.all(factor == 1) else x * parameter(factor)


def _linear(x: Expr, factor: np.ndarray) -> tuple[_Terms, np.ndarray]:
    """x * factor as a weighted sum of terms, and a constant."""
    if x.constant is not None:
        return [], x.constant * factor
    known = [arg.constant if arg.constant is not None and np.isfinite(arg.constant).all() else None for arg in x.args]
    if x.dtype == F32 and x.op in ("add", "sub") and _separable(x):
        left, left_offset = _linear(x.args[0], factor)
        right, right_offset = _linear(x.args[1], factor if x.op == "add" else -factor)
        return left + right, left_offset + right_offset
    if x.op == "mul" and known[1] is not None:
        return _linear(x.args[0], factor * known[1])
    if x.op == "mul" and known[0] is not None:
        return _linear(x.args[1], factor * known[0])
    if x.op == "div" and known[1] is not None and np.all(known[1]):
        return _linear(x.args[0], factor / known[1])
    return [(x, factor)], np.zeros(())


def _separable(x: Expr, depth: int = 6) -> bool:
    """A deep nest of sums may share its parts, and expanding it would double the terms at each level."""
    if x.op not in ("add", "sub", "mul", "div"):
        return True
    return depth > 0 and all(_separable(arg, depth - 1) for arg in x.args)
