"""Reductions, and the normalisations along rows that are built from them. Their statistics are float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.expression import (
    Expr,
    along_rows,
    apply,
    cast,
    flatten,
    literal,
    load,
    parameter,
    softmax,
    substitute,
)
from halfstep.layers.kinds import Reduction
from halfstep.layers.tensor import BOOL, F32, FLOATS, I32, I64
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require, require_type
from halfstep.ops.op import BatchRule, Op, Role, Translator, in_fp32
from halfstep.ops.operators.division import divide
from halfstep.ops.operators.sampling import weighted_samples
from halfstep.ops.types import OnnxRule, Types, Values, check_broadcast

_Op = Literal["sum", "prod", "max", "min"]
_MOST_BYTES_IN_A_SUM = 2**31 // 255


def reduced(b: Builder, op: _Op, x: Expr, shape: Shape, axes: tuple[int, ...], by_rows: bool = True) -> Expr:
    """`x`, broadcast to `shape`, reduced over `axes`, which are kept. `by_rows` makes the last axis contiguous."""
    axes = tuple(axis for axis in axes if not is_one(shape[axis]))
    if not axes:
        return x
    if by_rows and op != "prod" and axes == (len(shape) - 1,) and x.dtype == F32 and same(x.shape, shape):
        return along_rows(f"row_{op}", x)
    terms, operands = flatten([substitute(x, b.fuser.definition)])
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return load(b.layer(Reduction(op, axes, shape, terms), operands, kept, x.dtype))


def mean_over(b: Builder, x: Expr, shape: Shape, axes: tuple[int, ...], by_rows: bool = True) -> Expr:
    return reduced(b, "sum", x, shape, axes, by_rows) * parameter(1 / math.prod(shape[axis] for axis in axes))


def mean_of(b: Builder, x: Value, axes: tuple[int, ...]) -> Expr:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.scale is None or not x.is_quantized or not x.is_uniform or count > _MOST_BYTES_IN_A_SUM:
        return mean_over(b, x.expression(), x.shape, axes)
    sums = reduced(b, "sum", cast(load(x.tensor), I32), x.shape, axes) - parameter(x.zero * count, I32)
    return cast(sums, F32) * parameter(float(x.scale) / count)


def float_input(b: Builder, position: int = 0) -> Value:
    x = b.input(position)
    require_type(x.dtype, FLOATS)
    return x


def _input_and_axes(b: Builder) -> tuple[Value, tuple[int, ...]]:
    x, given = b.input(0), b.constant_input(1)
    listed = b.attribute("axes", ()) if given is None else given.ravel().tolist()
    everything = () if b.attribute("noop_with_empty_axes") else range(len(x.shape))
    return x, tuple(sorted({axis % len(x.shape) for axis in listed or everything}))


def _reduction_result(b: Builder, result: Expr, shape: Shape, axes: tuple[int, ...]) -> Value:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return plain(b.result(result, kept).tensor.reshape(b.shape))


def _reducing(
    op: _Op, before: Callable[[Expr], Expr] = lambda x: x, after: Callable[[Expr], Expr] | None = None
) -> Callable[[Builder], Value]:
    """`after` is a function of floats."""

    def translate(b: Builder) -> Value:
        x, axes = _input_and_axes(b)
        if after:
            require_type(x.dtype, FLOATS)
        terms = cast(x.expression(), I32) if x.dtype == BOOL else x.expression()
        total = reduced(b, op, before(terms), x.shape, axes)
        return _reduction_result(b, after(total) if after else total, x.shape, axes)

    return translate


def reduce_sum(b: Builder) -> Value:
    _, axes = _input_and_axes(b)
    return (weighted_samples(b) if axes == (3,) and b.dtype in FLOATS else None) or _reducing("sum")(b)


def reduce_mean(b: Builder) -> Value:
    x, axes = _input_and_axes(b)
    if x.dtype in FLOATS:
        return _reduction_result(b, mean_of(b, x, axes), x.shape, axes)
    total = reduced(b, "sum", cast(x.expression(), I64), x.shape, axes)
    count = parameter(math.prod(x.shape[axis] for axis in axes), I64)
    return _reduction_result(b, divide(total, count), x.shape, axes)


def _along_axis(b: Builder, function: Callable[[Expr], Expr]) -> Value:
    """Apply a function of rows along the node's axis."""
    x = b.uniform(float_input(b))
    order = list(range(len(x.shape)))
    order.append(order.pop(b.attribute("axis", -1)))
    rows = x.transpose(order)
    result = b.result(function(in_full(b, rows)), rows.shape).tensor
    return plain(result.transpose([order.index(axis) for axis in range(len(order))]))


def in_full(b: Builder, x: Value) -> Expr:
    """An expression that has the value's full shape even if that is an expansion, as row operations need."""
    expr = x.expression()
    return expr if same(expr.shape, x.shape) else load(b.fuser.compute(expr, x.shape, x.tensor.name))


def _log_softmax(x: Expr) -> Expr:
    shifted = x - along_rows("row_max", x)
    return shifted - apply("log", along_rows("row_sum", apply("exp", shifted)))


def lp_normalization(b: Builder) -> Value:
    def normalized(x: Expr) -> Expr:
        is_l1 = b.attribute("p", 2) == 1
        norm = along_rows("row_sum", apply("abs", x)) if is_l1 else apply("sqrt", along_rows("row_sum", x * x))
        return apply("where", apply("equal", norm, 0), 0, x / norm)

    return _along_axis(b, normalized)


def inverse_deviation(b: Builder, mean_square: Expr) -> Expr:
    return literal(1) / apply("sqrt", mean_square + parameter(b.attribute("epsilon", 1e-5)))


def layer_norm(b: Builder) -> Value:
    require(not b.uses_later_outputs(), "it returns its statistics")
    x = float_input(b)
    axes = tuple(range(b.attribute("axis", -1) % len(x.shape), len(x.shape)))
    centred = in_full(b, x)
    if b.node.op == "LayerNormalization":
        centred = centred - mean_over(b, centred, x.shape, axes)
    result = centred * inverse_deviation(b, mean_over(b, centred * centred, x.shape, axes)) * b.input(1).expression()
    result = result + b.input(2).expression() if b.has_input(2) else result
    require(result.shape == x.shape, "its scale does not fit its input")
    return b.result(result)


def _of_nothing(identity: float) -> Translator:
    def translate(b: Builder) -> Value:
        if b.dtype in FLOATS or math.isfinite(identity):
            return b.filled(identity)
        if b.dtype == BOOL:
            return b.filled(identity > 0)
        return b.filled(np.iinfo(b.dtype).max if identity > 0 else np.iinfo(b.dtype).min)

    return translate


def _mean_or_zero(x: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
    return (np.mean if x.size else np.sum)(x, *arguments, **options)


def _compute_softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True), dtype=np.promote_types(x.dtype, np.float32))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


def _compute_layer_norm(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: int
) -> np.ndarray:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, np.float64, keepdims=True)
    scaled = centred / np.sqrt(np.mean(centred**2, axes, keepdims=True) + epsilon) * scale
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def _numpy_reduction(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def apply(
        x: np.ndarray, axes: np.ndarray | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> np.ndarray:
        chosen = () if axes is None else tuple(axes.tolist())
        if not chosen and noop_with_empty_axes:
            return x
        return np.asarray(function(x, axis=chosen or None, keepdims=bool(keepdims))).astype(x.dtype)

    return apply


def _layer_norm_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types | None:
    if results := onnx_rule(types, values):
        whole, *parts = (known.shape if known else None for known in types)
        check_broadcast(parts, whole)
    return results


def _mean_role(graph: Graph, node: Node) -> Role:
    """A mean over one axis is taken for a statistic, and over several for pooling."""
    axes = graph.constants.get(node.inputs[1], ()) if len(node.inputs) > 1 else node.attributes.get("axes", ())
    return Role.AVERAGE if len(axes) > 1 else Role.OTHER


_reduction = partial(Op, size_inputs=(1,), batch_rule=BatchRule.SHOWN_BY_SHAPES)
_layer_norm = partial(Op, type_rule=_layer_norm_types, role=Role.NORMALISATION, channel_axis=-1)

OPS = [
    _reduction("ReduceL1", _reducing("sum", before=partial(apply, "abs")), on_empty=_of_nothing(0)),
    _reduction(
        "ReduceL2", _reducing("sum", before=lambda x: x * x, after=partial(apply, "sqrt")), on_empty=_of_nothing(0)
    ),
    _reduction("ReduceLogSum", _reducing("sum", after=partial(apply, "log")), on_empty=_of_nothing(-math.inf)),
    _reduction("ReduceLogSumExp"),
    _reduction("ReduceMax", _reducing("max"), _numpy_reduction(np.max), on_empty=_of_nothing(-math.inf)),
    _reduction(
        "ReduceMean", reduce_mean, in_fp32(_numpy_reduction(_mean_or_zero)), role=_mean_role, on_empty=_of_nothing(0)
    ),
    _reduction("ReduceMin", _reducing("min"), _numpy_reduction(np.min), on_empty=_of_nothing(math.inf)),
    _reduction("ReduceProd", _reducing("prod"), in_fp32(_numpy_reduction(np.prod)), on_empty=_of_nothing(1)),
    _reduction("ReduceSum", reduce_sum, in_fp32(_numpy_reduction(np.sum)), on_empty=_of_nothing(0)),
    _reduction("ReduceSumSquare", _reducing("sum", before=lambda x: x * x), on_empty=_of_nothing(0)),
    Op("LogSoftmax", lambda b: _along_axis(b, _log_softmax), default_axis=-1),
    Op("LpNormalization", lp_normalization, default_axis=-1),
    Op("Softmax", lambda b: _along_axis(b, softmax), in_fp32(_compute_softmax), default_axis=-1),
    _layer_norm("LayerNormalization", layer_norm, in_fp32(_compute_layer_norm)),
    _layer_norm("RMSNormalization", layer_norm),
]
