"""Finds the attention that two GEMMs make with a softmax between."""

from halfstep.ir.graph import Node, Shape
from halfstep.layers.expression import Expr, cast, load, substitute
from halfstep.layers.formula import flatten
from halfstep.layers.kinds import Attention
from halfstep.layers.tensor import F32, FLOATS, Tensor
from halfstep.layers.value import Value
from halfstep.ops.builder import Builder


def attention(b: Builder, values: Value, shape: Shape) -> Expr | None:
    """This node's result as one attention layer, if its left side is the softmax of another float matmul."""
    softmax, zero_nan = _softmax_behind(b, b.node.inputs[0])
    if softmax is None or softmax.inputs[0] not in b.values:
        return None
    seen = b.value(softmax.inputs[0]).tensor
    scores = seen.before_reshape
    first = b.fuser.producers.get(scores)
    if first is None or not first.is_scores or scores.dtype not in FLOATS:
        return None
    is_along_rows = (
        softmax.attributes.get("axis", -1) in (-1, len(seen.shape) - 1) and seen.shape[-1:] == scores.shape[-1:]
    )
    weights = (*shape[:-1], values.shape[-2])
    if not is_along_rows or b.input(0).shape != weights or weights[-2:] != scores.shape[-2:]:
        return None
    formula, operands = flatten([cast(first.outputs[scores], F32)])
    inputs = (*first.inputs, _regrouped(b.floats(values), shape[:-2], scores.shape[:-2]), *operands)
    return load(b.layer(Attention(formula, zero_nan), inputs, (*scores.shape[:-1], shape[-1])).reshape(shape))


def split_scores(b: Builder, scores: Tensor) -> Tensor | None:
    """The node's reshape as a GEMM of its own, if it splits the batch of scores, as into samples and heads.

    A mask of the new shape can then join that GEMM's epilogue.
    """
    first = b.fuser.producers.get(scores)
    if first is None or not first.is_scores or len(b.graph.consumers[b.node.inputs[0]]) > 1:
        return None
    if len(b.shape) <= len(scores.shape) or b.shape[-2:] != scores.shape[-2:]:
        return None
    old, new, epilogue = scores.shape[:-2], b.shape[:-2], first.outputs[scores]
    sums = b.layer(first.core, [_regrouped(side, old, new) for side in first.inputs], b.shape)
    # The core becomes a load, so that fusion puts the epilogue back and sees what it reads.
    return b.compute(substitute(epilogue, lambda operand: load(_regrouped(operand, old, new)), load(sums)), b.shape)


def _regrouped(matrices: Tensor, old: Shape, new: Shape) -> Tensor:
    """Matrices that broadcast against the batch `old`, for the same batch in the shape `new`."""
    last = matrices.shape[-2:]
    if old == new or len(matrices.shape) <= 2:
        return matrices
    return matrices.expand(old + last).reshape(new + last)


def _softmax_behind(b: Builder, name: str) -> tuple[Node | None, bool]:
    """The Softmax that makes a tensor, past reshapes, float casts and Where(IsNaN(p), 0, p); and if that is there."""
    guarded = False
    while (node := b.graph.producers.get(name)) and name in b.values and b.values[name].dtype in FLOATS:
        if node.domain:
            break
        if node.op == "Softmax":
            return node, guarded
        if node.op == "Where" and _is_nan_guard(b, node):
            name, guarded = node.inputs[2], True
        elif node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            name = node.inputs[0]
        else:
            break
    return None, False


def _is_nan_guard(b: Builder, where: Node) -> bool:
    test, fill = b.graph.producers.get(where.inputs[0]), b.inferred.values.get(where.inputs[1])
    if test is None or test.op != "IsNaN" or test.inputs[0] != where.inputs[2] or fill is None:
        return False
    return not fill.any() and b.values[where.outputs[0]].shape == b.value(where.inputs[2]).shape
