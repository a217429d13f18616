"""Reductions, and the normalisations that are built from them. Their statistics are float32."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.layers.expression import Expr, along_rows, apply, cast, literal, load, parameter, softmax, substitute
from halfstep.layers.formula import flatten
from halfstep.layers.kinds import Reduction
from halfstep.layers.tensor import F32, FLOATS, I32
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.operators.registry import operator
from halfstep.ops.operators.sampling import weighted_samples

_Op = Literal["sum", "max", "min"]
_MOST_BYTES_IN_A_SUM = 2**31 // 255


def reduced(b: Builder, op: _Op, x: Expr, shape: Shape, axes: tuple[int, ...]) -> Expr:
    """`x`, broadcast to `shape`, reduced over `axes`, which are kept."""
    axes = tuple(axis for axis in axes if shape[axis] > 1)
    if not axes:
        return x
    if axes == (len(shape) - 1,) and x.dtype == F32 and x.shape == shape:
        return along_rows(f"row_{op}", x)
    terms, operands = flatten([substitute(x, b.fuser.definition)])
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return load(b.layer(Reduction(op, axes, shape, terms), operands, kept, x.dtype))


def _mean(b: Builder, x: Expr, shape: Shape, axes: tuple[int, ...]) -> Expr:
    return reduced(b, "sum", x, shape, axes) * parameter(1 / math.prod(shape[axis] for axis in axes))


def mean_of(b: Builder, x: Value, axes: tuple[int, ...]) -> Expr:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.scale is None or not x.is_quantized or not x.is_uniform or count > _MOST_BYTES_IN_A_SUM:
        return _mean(b, x.expression(), x.shape, axes)
    sums = reduced(b, "sum", cast(load(x.tensor), I32), x.shape, axes) - parameter(x.zero * count, I32)
    return cast(sums, F32) * parameter(float(x.scale) / count)


_BEFORE_AND_AFTER: dict[str, tuple[_Op, Callable[[Expr], Expr], Callable[[Expr], Expr]]] = {
    "ReduceSum": ("sum", lambda x: x, lambda total: total),
    "ReduceMax": ("max", lambda x: x, lambda total: total),
    "ReduceMin": ("min", lambda x: x, lambda total: total),
    "ReduceL1": ("sum", lambda x: apply("abs", x), lambda total: total),
    "ReduceL2": ("sum", lambda x: x * x, lambda total: apply("sqrt", total)),
    "ReduceSumSquare": ("sum", lambda x: x * x, lambda total: total),
    "ReduceLogSum": ("sum", lambda x: x, lambda total: apply("log", total)),
}


def _floats(b: Builder, position: int = 0) -> Value:
    x = b.input(position)
    require_type(x.dtype, FLOATS)
    return x


@operator("ReduceMean", *_BEFORE_AND_AFTER)
def reduction(b: Builder) -> Value:
    x = _floats(b)
    given = b.constant_input(1)
    listed = b.attribute("axes", ()) if given is None else given.ravel().tolist()
    everything = () if b.attribute("noop_with_empty_axes") else range(len(x.shape))
    axes = tuple(sorted({axis % len(x.shape) for axis in listed or everything}))
    if b.node.op == "ReduceSum" and axes == (3,) and (sampled := weighted_samples(b)):
        return sampled
    if b.node.op == "ReduceMean":
        result = mean_of(b, x, axes)
    else:
        op, before, after = _BEFORE_AND_AFTER[b.node.op]
        result = after(reduced(b, op, before(x.expression()), x.shape, axes))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return plain(b.result(result, kept).tensor.reshape(b.shape))


def _along_axis(b: Builder, function: Callable[[Expr], Expr]) -> Value:
    """Apply a function of rows along the node's axis."""
    x = b.uniform(_floats(b))
    order = list(range(len(x.shape)))
    order.append(order.pop(b.attribute("axis", -1)))
    rows = x.over(x.tensor.transpose(order))
    result = b.result(function(_whole(b, rows)), rows.shape).tensor
    return plain(result.transpose([order.index(axis) for axis in range(len(order))]))


def _whole(b: Builder, x: Value) -> Expr:
    """An expression that has the value's full shape even if that is an expansion, as row operations need."""
    expr = x.expression()
    return expr if expr.shape == x.shape else load(b.fuser.compute(expr, x.shape, x.tensor.name))


def _log_softmax(x: Expr) -> Expr:
    shifted = x - along_rows("row_max", x)
    return shifted - apply("log", along_rows("row_sum", apply("exp", shifted)))


@operator("Softmax", "LogSoftmax")
def softmax_along_axis(b: Builder) -> Value:
    return _along_axis(b, softmax if b.node.op == "Softmax" else _log_softmax)


@operator("LpNormalization")
def lp_normalization(b: Builder) -> Value:
    def normalized(x: Expr) -> Expr:
        is_l1 = b.attribute("p", 2) == 1
        norm = along_rows("row_sum", apply("abs", x)) if is_l1 else apply("sqrt", along_rows("row_sum", x * x))
        return apply("where", apply("equal", norm, 0), 0, x / norm)

    return _along_axis(b, normalized)


def _inverse_deviation(b: Builder, mean_square: Expr) -> Expr:
    return literal(1) / apply("sqrt", mean_square + parameter(b.attribute("epsilon", 1e-5)))


@operator("LayerNormalization", "RMSNormalization")
def layer_norm(b: Builder) -> Value:
    require(not b.uses_later_outputs(), "it returns its statistics")
    x = _floats(b)
    axes = tuple(range(b.attribute("axis", -1) % len(x.shape), len(x.shape)))
    centred = _whole(b, x)
    if b.node.op == "LayerNormalization":
        centred = centred - _mean(b, centred, x.shape, axes)
    result = centred * _inverse_deviation(b, _mean(b, centred * centred, x.shape, axes)) * b.input(1).expression()
    result = result + b.input(2).expression() if b.has_input(2) else result
    require(result.shape == x.shape, "its scale does not fit its input")
    return b.result(result)


@operator("BatchNormalization")
def batch_norm(b: Builder) -> Value:
    """In an FP32 model, most are folded into the layer before them when the model is prepared."""
    require(not b.attribute("training_mode") and not b.uses_later_outputs(), "it is in training mode")
    x, parts = _floats(b), [b.uniform(_floats(b, position)) for position in range(1, 5)]
    require(len(x.shape) > 1 and all(part.shape == x.shape[1:2] for part in parts), "its scales are not per channel")
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    gain, bias, mean, variance = (part.over(part.tensor.reshape(shape)).expression() for part in parts)
    if all(part.tensor.value is not None for part in parts):
        gains, variances = (parts[at].decode(parts[at].tensor.array).astype(np.float64) for at in (0, 3))
        with np.errstate(all="ignore"):
            factor = parameter((gains / np.sqrt(variances + b.attribute("epsilon", 1e-5))).reshape(shape))
    else:
        factor = load(b.compute(_inverse_deviation(b, variance) * gain))
    return b.result((x.expression() - mean) * factor + bias)


@operator("InstanceNormalization", "GroupNormalization")
def group_norm(b: Builder) -> Value:
    x = _floats(b)
    require(len(x.shape) > 1, "its input has no channels")
    n, channels, *rest = x.shape
    groups, ones = b.attribute("num_groups", channels), (1,) * len(rest)
    gain, bias = (b.uniform(b.input(position)) for position in (1, 2))
    require(gain.shape == bias.shape == (channels,) and channels % groups == 0, "its scales are not per channel")

    def group_mean(terms: Expr) -> Expr:
        means = b.compute(_mean(b, terms, x.shape, tuple(range(2, len(x.shape)))), (n, channels, *ones))
        if groups == channels:
            return load(means)
        grouped = (n, groups, channels // groups)
        means = b.compute(_mean(b, load(means.reshape(grouped)), grouped, (2,)), (n, groups, 1))
        return load(means.expand(grouped).reshape((n, channels, *ones)))

    centred = _whole(b, x) - group_mean(_whole(b, x))
    gain_expr, bias_expr = (each.over(each.tensor.reshape((channels, *ones))).expression() for each in (gain, bias))
    factor = b.compute(_inverse_deviation(b, group_mean(centred * centred)) * gain_expr, (n, channels, *ones))
    return b.result(centred * load(factor) + bias_expr)
