"""Matrix products, and the attention that two of them make with a softmax between."""

import numpy as np

from halfstep.layers.builder import Builder, require
from halfstep.layers.expression import Expr, cast, load, parameter
from halfstep.layers.formula import flatten
from halfstep.layers.kinds import Attention, MatMul
from halfstep.layers.operators.products import Product, integer_product_of, product_of
from halfstep.layers.operators.registry import operator
from halfstep.layers.operators.views import transposed
from halfstep.layers.tensor import F32, FLOATS, I8, I32, constant
from halfstep.layers.value import Value, plain
from halfstep.model.graph import Node, Shape


def _multiply(b: Builder, product: Product, shape: Shape) -> Expr:
    core, x, w = MatMul(product.zero_point), product.x, product.weights
    require(x.shape[-1] == w.shape[-2], "its two sides do not fit")
    if product.weight_zero is None:
        return product.scaled(load(b.layer(core, (x, w), shape, product.dtype)), (-1,))
    # A weight zero point z takes z * sum(x - zero_point) off each result.
    totals = b.layer(core, (x, constant(np.ones((x.shape[-1], 1), I8))), (*x.shape[:-1], 1), I32)
    return product.scaled(
        load(b.layer(core, (x, w), shape, I32)) - load(totals) * parameter(product.weight_zero, I32), (-1,)
    )


@operator("MatMul")
def matmul(b: Builder) -> Value:
    x, w = b.input(0), b.input(1)
    if len(x.shape) == 1:
        x = b.uniform(x)
        x = x.over(x.tensor.reshape((1, *x.shape)))
    if len(w.shape) == 1:
        w = b.uniform(w)
        w = w.over(w.tensor.reshape((*w.shape, 1)))
    shape = (*np.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])
    result = _attention(b, w, shape) or _multiply(b, product_of(b, x, w, -1), shape)
    return plain(b.result(result, shape).tensor.reshape(b.shape))


@operator("MatMulInteger")
def matmul_integer(b: Builder) -> Value:
    require(min(len(b.input(0).shape), len(b.input(1).shape)) >= 2, "it multiplies a vector")
    return b.result(_multiply(b, integer_product_of(b, -1), b.shape))


@operator("Gemm")
def gemm(b: Builder) -> Value:
    x, w = (
        transposed(b.input(i), [1, 0] if b.attribute(flag) else [0, 1]) for i, flag in enumerate(("transA", "transB"))
    )
    alpha, beta = b.attribute("alpha", 1.0), b.attribute("beta", 1.0)
    result = _multiply(b, product_of(b, x, w, -1), b.shape)
    if alpha != 1:
        result = result * parameter(alpha)
    if b.has_input(2) and beta:
        bias = b.input(2).expression()
        require(np.broadcast_shapes(bias.shape, b.shape) == b.shape, "its bias does not fit its result")
        result = result + (bias if beta == 1 else bias * parameter(beta))
    return b.result(result)


def _attention(b: Builder, values: Value, shape: Shape) -> Expr | None:
    """This node's result as one attention layer, if its left side is the softmax of another float matmul."""
    softmax, zero_nan = _softmax_behind(b, b.node.inputs[0])
    if softmax is None or softmax.inputs[0] in b.inferred.values:
        return None
    scores = b.value(softmax.inputs[0])
    first = b.fuser.producers.get(scores.tensor)
    if first is None or not isinstance(first.core, MatMul) or first.inputs[0].dtype not in FLOATS:
        return None
    if softmax.attributes.get("axis", -1) not in (-1, len(shape) - 1) or scores.shape[:-1] != shape[:-1]:
        return None
    if scores.tensor.dtype not in FLOATS or first.inputs[1].value is not None:
        return None
    formula, operands = flatten([cast(first.outputs[scores.tensor], F32)])
    return load(b.layer(Attention(formula, zero_nan), (*first.inputs, b.floats(values), *operands), shape))


def _softmax_behind(b: Builder, name: str) -> tuple[Node | None, bool]:
    """The Softmax that makes a tensor, past float casts and Where(IsNaN(p), 0, p), and whether that guard is there."""
    guarded = False
    while (node := b.graph.producers.get(name)) and name in b.values and b.values[name].dtype in FLOATS:
        if node.op == "Softmax":
            return node, guarded
        if node.op == "Where" and _is_nan_guard(b, node):
            name, guarded = node.inputs[2], True
        elif node.op in ("Cast", "Identity"):
            name = node.inputs[0]
        else:
            break
    return None, False


def _is_nan_guard(b: Builder, where: Node) -> bool:
    test, fill = b.graph.producers.get(where.inputs[0]), b.inferred.values.get(where.inputs[1])
    return bool(
        test and test.op == "IsNaN" and test.inputs[0] == where.inputs[2] and fill is not None and not fill.any()
    )
