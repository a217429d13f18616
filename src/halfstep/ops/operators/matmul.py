"""Matrix multiplications."""

from functools import partial

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.layers.expression import Expr, broadcast_shapes, load, parameter
from halfstep.layers.kinds import MatMul
from halfstep.layers.tensor import I8, I32, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role, in_fp32
from halfstep.ops.operators.attention import attention
from halfstep.ops.operators.gemm_operands import Operands, integer_operands_of, operands_of
from halfstep.ops.operators.views import transposed
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Values, check_broadcast, differ


def _multiply(b: Builder, operands: Operands, shape: Shape) -> Expr:
    core, x, w = MatMul(operands.zero_point), operands.x, operands.weights
    require(x.shape[-1] == w.shape[-2], "its two sides do not fit")
    if operands.weight_zero is None:
        return operands.scaled(load(b.layer(core, (x, w), shape, operands.dtype)), (-1,))
    # A weight zero point z takes z * sum(x - zero_point) off each result.
    totals = b.layer(core, (x, constant(np.ones((x.shape[-1], 1), I8))), (*x.shape[:-1], 1), I32)
    return operands.scaled(
        load(b.layer(core, (x, w), shape, I32)) - load(totals) * parameter(operands.weight_zero, I32), (-1,)
    )


def matmul(b: Builder) -> Value:
    x, w = b.input(0), b.input(1)
    if len(x.shape) == 1:
        x = b.uniform(x)
        x = x.over(x.tensor.reshape((1, *x.shape)))
    if len(w.shape) == 1:
        w = b.uniform(w)
        w = w.over(w.tensor.reshape((*w.shape, 1)))
    shape = (*broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])
    result = attention(b, w, shape) or _multiply(b, operands_of(b, x, w, -1), shape)
    return plain(b.result(result, shape).tensor.reshape(b.shape))


def matmul_integer(b: Builder) -> Value:
    require(min(len(b.input(0).shape), len(b.input(1).shape)) >= 2, "it multiplies a vector")
    if not b.has_input(2) or b.input(2).tensor.value is not None:
        return b.result(_multiply(b, integer_operands_of(b, -1, b.constant_input(2)), b.shape))
    # A zero point that is found at run time takes itself times the weights' sum off each result.
    zero, operands = b.input(2), integer_operands_of(b, -1, None)
    require(zero.tensor.size == 1, "it has a zero point for each row")
    weights = operands.weights.array
    totals = b.derived.get("totals", [weights], lambda: weights.sum(axis=-2, keepdims=True, dtype=I32))
    totals = totals if operands.weight_zero is None else totals - operands.weight_zero * weights.shape[-2]
    correction = zero.over(zero.tensor.reshape(())).expression() * parameter(totals, I32)
    return b.result(_multiply(b, operands, b.shape) - correction)


def gemm(b: Builder) -> Value:
    x, w = (
        transposed(b.input(i), [1, 0] if b.attribute(flag) else [0, 1]) for i, flag in enumerate(("transA", "transB"))
    )
    alpha, beta = b.attribute("alpha", 1.0), b.attribute("beta", 1.0)
    result = _multiply(b, operands_of(b, x, w, -1), b.shape)
    if alpha != 1:
        result = result * parameter(alpha)
    if b.has_input(2) and beta:
        bias = b.input(2).expression()
        require(np.broadcast_shapes(bias.shape, b.shape) == b.shape, "its bias does not fit its result")
        result = result + (bias if beta == 1 else bias * parameter(beta))
    return b.result(result)


def _compute_multiply_integers(
    a: np.ndarray, b: np.ndarray, a_zero: np.ndarray | None = None, b_zero: np.ndarray | None = None
) -> np.ndarray:
    """Exact, where ONNX Runtime's sums can saturate."""
    if a_zero is not None and a_zero.size > 1:
        raise NotImplementedError
    left, right = (x.astype(np.float64) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero)))
    return np.matmul(left, right).astype(np.int32)


def _gemm_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    check_broadcast(shapes[2:], result)
    if shapes[1] is not None and len(shapes[0]) == len(shapes[1]) == 2:
        depths = shapes[0][0 if node.attributes.get("transA") else 1], shapes[1][node.attributes.get("transB", 0) != 0]
        if differ(*depths):
            raise MisfitError(f"it cannot multiply rows of {depths[0]} by columns of {depths[1]}")
    return result


_matmul = partial(Op, batch_rule=BatchRule.SHOWN_BY_SHAPES)

OPS = [
    _matmul("Gemm", gemm, shape_rule=_gemm_shape, has_weights=True, channel_axis=-1),
    _matmul(
        "MatMul", matmul, in_fp32(lambda a, b: np.matmul(a, b).astype(a.dtype)), role=Role.PRODUCT, has_weights=True
    ),
    _matmul("MatMulInteger", matmul_integer, _compute_multiply_integers),
    _matmul("QLinearMatMul"),
]
