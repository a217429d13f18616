"""Matrix multiplications, the choice of their arithmetic, and the attention that two of them make with a softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain

import numpy as np

from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import broadcast_shapes, is_one, same
from halfstep.layers.expression import Expr, cast, core, flatten, load, parameter, substitute
from halfstep.layers.kinds import Attention, MatMul
from halfstep.layers.tensor import BYTES, F8, F16, F32, FLOATS, I8, I32, Tensor, View, constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role, in_fp32
from halfstep.ops.operators.blocked import blocked_product
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Sizing, Values, check_broadcast, differ, require_equal

_LONGEST_EXACT_SUM = 2**31 // (255 * 128)
_LEAST_FACTOR = 2**-10  # A smaller one may be what keeps the sums finite.


@dataclass(frozen=True)
class Operands:
    """result = sum((x - zero_point) * (weights - weight_zero)) * scale. The last two have an entry for each output."""

    x: Tensor
    weights: Tensor
    zero_point: int = 0
    weight_zero: np.ndarray | None = None
    scale: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return I32 if self.x.dtype in BYTES else F32

    def scaled(self, sums: Expr, channel_shape: tuple[int, ...]) -> Expr:
        return sums if self.scale is None else cast(sums, F32) * parameter(self.scale.reshape(channel_shape))


def operands_of(b: Builder, x: Value, w: Value, output_axis: int) -> Operands:
    """In INT8 or FP8 where both sides are dequantised from it and each output has one scale. Otherwise in float."""
    output_axis %= len(w.shape)
    outputs = w.shape[output_axis]
    per_output = w.scale is not None and all(
        size == 1 or axis == output_axis for axis, size in enumerate(w.scale.shape)
    )
    is_int8 = x.is_quantized and w.is_quantized and w.tensor.size // outputs <= _LONGEST_EXACT_SUM
    is_fp8 = x.scale is not None and x.tensor.dtype == w.tensor.dtype in (F8, F16)
    if not (per_output and x.tensor.value is None and w.tensor.value is not None and (is_int8 or is_fp8)):
        return Operands(b.floats(x), b.floats(w))
    assert x.scale is not None and w.scale is not None
    scale = np.broadcast_to(x.scale.astype(np.float64) * w.scale.ravel(), outputs)
    if is_fp8:
        return Operands(x.tensor, w.tensor, scale=scale)
    return _on_bytes(b, x, w.tensor, np.zeros(()) if w.zero_point is None else w.zero_point, outputs, scale)


def integer_operands_of(b: Builder, output_axis: int, x_zero: np.ndarray | None) -> Operands:
    """For ConvInteger and MatMulInteger, whose zero points are inputs."""
    x, w = b.input(0), b.stored(b.input(1))
    require(w.value is not None and x.tensor.value is None, "it does not multiply an activation by constant weights")
    x_zero, w_zero = (np.zeros(()) if zero is None else zero for zero in (x_zero, b.constant_input(3)))
    require(x_zero.size == 1 and w_zero.ndim <= 1, "it has a zero point for each row")
    shifted = Value(x.tensor, x.dtype, zero_point=np.array(x.zero + int(x_zero.item())))
    return _on_bytes(b, shifted, w, w_zero, w.shape[output_axis], None)


def _on_bytes(b: Builder, x: Value, w: Tensor, w_zero: np.ndarray, outputs: int, scale: np.ndarray | None) -> Operands:
    tensor, zero_point = x.tensor, x.zero
    if tensor.dtype != b.byte_dtype:
        shift = b.shift_of(tensor.dtype)
        tensor, zero_point = b.compute(cast(cast(load(tensor), I32) + shift, b.byte_dtype), x.shape), zero_point + shift
    zeros = np.broadcast_to(w_zero.astype(I32).ravel(), outputs)
    if w.dtype != I8:
        unsigned = w.array
        w, zeros = constant(b.derived.get("signed", [unsigned], lambda: (unsigned ^ 128).view(I8)), w.name), zeros - 128
    return Operands(tensor, w, zero_point, zeros if zeros.any() else None, scale)


def multiply(b: Builder, operands: Operands, shape: Shape) -> Expr:
    kind, x, w = MatMul(operands.zero_point), operands.x, operands.weights
    require(x.shape[-1] == w.shape[-2], "its two sides do not fit")
    if operands.weight_zero is None:
        return operands.scaled(load(b.layer(kind, (x, w), shape, operands.dtype)), (-1,))
    # A weight zero point z takes z * sum(x - zero_point) off each result.
    totals = b.layer(kind, (x, constant(np.ones((x.shape[-1], 1), I8))), (*x.shape[:-1], 1), I32)
    return operands.scaled(
        load(b.layer(kind, (x, w), shape, I32)) - load(totals) * parameter(operands.weight_zero, I32), (-1,)
    )


def matmul(b: Builder) -> Value:
    if product := blocked_product(b):
        return plain(b.result(load(product), product.shape).tensor.reshape(b.shape))
    x, w = b.input(0), b.input(1)
    if len(x.shape) == 1:
        x = b.uniform(x).reshape((1, *x.shape))
    if len(w.shape) == 1:
        w = b.uniform(w).reshape((*w.shape, 1))
    shape = (*broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])
    result = _attention(b, w, shape) or multiply(b, operands_of(b, x, w, -1), shape)
    return plain(b.result(result, shape).tensor.reshape(b.shape))


def matmul_integer(b: Builder) -> Value:
    require(min(len(b.input(0).shape), len(b.input(1).shape)) >= 2, "it multiplies a vector")
    if not b.has_input(2) or b.input(2).tensor.value is not None:
        return b.result(multiply(b, integer_operands_of(b, -1, b.constant_input(2)), b.shape))
    # A zero point that is found at run time takes itself times the weights' sum off each result.
    zero, operands = b.input(2), integer_operands_of(b, -1, None)
    require(zero.tensor.size == 1, "it has a zero point for each row")
    weights = operands.weights.array
    totals = b.derived.get("totals", [weights], lambda: weights.sum(axis=-2, keepdims=True, dtype=I32))
    totals = totals if operands.weight_zero is None else totals - operands.weight_zero * weights.shape[-2]
    correction = zero.reshape(()).expression() * parameter(totals, I32)
    return b.result(multiply(b, operands, b.shape) - correction)


def gemm(b: Builder) -> Value:
    if product := blocked_product(b):
        result = load(product)
    else:
        x, w = (
            b.input(i).transpose([1, 0] if b.attribute(flag) else [0, 1]) for i, flag in enumerate(("transA", "transB"))
        )
        result = multiply(b, operands_of(b, x, w, -1), b.shape)
    alpha, beta = b.attribute("alpha", 1.0), b.attribute("beta", 1.0)
    if alpha != 1:
        result = result * parameter(alpha)
    if b.has_input(2) and beta:
        bias = b.input(2).expression()
        require(broadcast_shapes(bias.shape, b.shape) == b.shape, "its bias does not fit its result")
        result = result + (bias if beta == 1 else bias * parameter(beta))
    return b.result(result)


def _attention(b: Builder, values: Value, shape: Shape) -> Expr | None:
    """This node's result as one attention layer, if its left side is the softmax of another float matmul."""
    softmax, zero_nan = _softmax_behind(b, b.node.inputs[0])
    if softmax is None or softmax.inputs[0] not in b.values:
        return None
    seen = b.value(softmax.inputs[0]).tensor
    scores = seen.before_reshape
    first = b.fuser.producers.get(scores)
    if first is None or not first.is_scores or scores.dtype not in FLOATS:
        return None
    if not is_fixed(first.inputs[0].shape[-1]):  # A head's depth is compiled into the kernel.
        return None
    is_along_rows = softmax.attributes.get("axis", -1) in (-1, len(seen.shape) - 1) and same(
        seen.shape[-1:], scores.shape[-1:]
    )
    weights = (*shape[:-1], values.shape[-2])
    if not is_along_rows or b.input(0).shape != weights or weights[-2:] != scores.shape[-2:]:
        return None
    (queries, query_factor), (keys, key_factor) = (_unscaled(b, side) for side in first.inputs)
    epilogue = cast(first.outputs[scores], F32)
    if (factor := query_factor * key_factor) != 1:
        epilogue = substitute(epilogue, lambda _: None, core(F32, scores.shape) * parameter(factor))
    formula, operands = flatten([epilogue])
    inputs = [queries, keys, _regrouped(b.floats(values), shape[:-2], batch := scores.shape[:-2]), *operands]
    once, values_once = (_unrepeated(side, batch) for side in inputs[1:3])
    if once and values_once and same(grouped := once.shape[:-2], values_once.shape[:-2]):
        masks = (_spread(each, batch, grouped) for each in operands)
        inputs = [_regrouped(queries, batch, grouped), once, values_once, *masks]
        batch = grouped
    return load(b.layer(Attention(formula, zero_nan), inputs, (*batch, scores.shape[-2], shape[-1])).reshape(shape))


def _unrepeated(matrices: Tensor, batch: Shape) -> Tensor | None:
    """Keys or values whose heads were repeated by an expansion and a reshape, with the repeats as an axis of their own.

    None unless they were. No strides give such a reshape, so it would copy the whole cache.
    """
    expanded, later = matrices, list[View]()
    while expanded.source and (view := expanded.view) and view.op in ("reshape", "transpose"):
        expanded, later = expanded.source, [view, *later]
    if not (later and expanded.source and expanded.view) or expanded.view.op != "expand":
        return None
    sizes = zip(expanded.source.shape[::-1], expanded.shape[::-1], strict=False)
    repeats = [new for old, new in sizes if is_one(old) and is_fixed(new) and new > 1]
    if len(repeats) != 1 or not batch or not same(matrices.shape[:-2], batch) or not same(batch[-1] % repeats[0], 0):
        return None
    shape = (*batch[:-1], batch[-1] // repeats[0], repeats[0], *matrices.shape[-2:])
    axes = _as_transpose(expanded.shape, [*later, View("reshape", shape)])
    return None if axes is None else expanded.transpose(axes).reshape(shape)


def _as_transpose(shape: Shape, views: Sequence[View]) -> list[int] | None:
    """The order that reshapes and transposes leave a tensor's axes in, if the last has them whole."""
    moving = [axis for axis, size in enumerate(shape) if not is_one(size)]
    parts = [[axis] if axis in moving else [] for axis in range(len(shape))]
    for view in views:
        if view.op == "transpose":
            parts = [parts[axis] for axis in view.detail]
            continue
        left, parts = [*chain(*parts)], []
        for size in view.shape:
            counts = (n for n in range(len(left) + 1) if same(math.prod(shape[axis] for axis in left[:n]), size))
            if (count := next(counts, None)) is None:
                return None
            parts, left = [*parts, left[:count]], left[count:]
    order = [*chain(*parts)]
    return [axis for axis in range(len(shape)) if axis not in moving] + order if max(map(len, parts)) == 1 else None


def _spread(operand: Tensor, old: Shape, new: Shape) -> Tensor:
    """An operand of the scores, for a batch whose last axis is split in two."""
    if len(operand.shape) > 2 and is_one(operand.shape[-3]):
        return operand.reshape((*operand.shape[:-2], 1, *operand.shape[-2:]))
    return _regrouped(operand, old, new)


def _unscaled(b: Builder, side: Tensor) -> tuple[Tensor, float]:
    """Queries or keys before a factor that would be a layer of its own, as on a slice of a GEMM, and that factor.

    The product is then never stored, so it is not rounded either.
    """
    root = side.root
    x, maker = b.fuser.definition(root), b.graph.producers.get(root.name)
    if x.op == "cast" and (x.only_for_storing or (maker and maker.op == "Cast" and not maker.user_names)):
        x = x.args[0]
    if x.op not in ("mul", "div"):
        return side, 1
    term, number = x.args[::-1] if x.op == "mul" and x.args[0].constant is not None else x.args
    source, known = _stored(b, root, term.args[0] if term.op == "cast" else term), number.constant
    if source is None or source.is_known or known is None or known.size != 1 or not known.item():
        return side, 1
    factor = known.item() if x.op == "mul" else 1 / known.item()
    if source.dtype != root.dtype or not same(source.shape, root.shape) or not _LEAST_FACTOR <= abs(factor) <= 1:
        return side, 1
    b.bypassed.add(root)
    return reduce(Tensor.viewed, side.views, source), factor


def _stored(b: Builder, root: Tensor, x: Expr) -> Tensor | None:
    """What an expression loads, or else the rounded copy of it that is made beside `root`, as a cache's is."""
    if x.op == "cast" and x.args[0].tensor is not None:
        return next((tensor for tensor, made in b.fuser.producers[root].outputs.items() if made is x), None)
    return x.tensor


def split_scores(b: Builder, scores: Tensor) -> Tensor | None:
    """The node's reshape as a GEMM of its own, if it splits the batch of scores, as into samples and heads.

    A mask of the new shape can then join that GEMM's epilogue.
    """
    first = b.fuser.producers.get(scores)
    if first is None or not first.is_scores or len(b.graph.consumers[b.node.inputs[0]]) > 1:
        return None
    if len(b.shape) <= len(scores.shape) or not same(b.shape[-2:], scores.shape[-2:]):
        return None
    old, new, epilogue = scores.shape[:-2], b.shape[:-2], first.outputs[scores]
    sums = b.layer(first.core, [_regrouped(side, old, new) for side in first.inputs], b.shape)
    # The core becomes a load, so that fusion puts the epilogue back and sees what it reads.
    return b.compute(substitute(epilogue, lambda operand: load(_regrouped(operand, old, new)), load(sums)), b.shape)


def _regrouped(matrices: Tensor, old: Shape, new: Shape) -> Tensor:
    """Matrices that broadcast against the batch `old`, for the same batch in the shape `new`."""
    last = matrices.shape[-2:]
    if same(old, new) or len(matrices.shape) <= 2:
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


def _matmul_sizes(s: Sizing) -> Shape:
    """A vector has no rows, or no columns."""
    x, w = s.shapes[0], s.shapes[3 if s.node.op == "QLinearMatMul" else 1]
    require_equal(x[-1], w[-2:][0])
    return *broadcast_shapes(x[:-2], w[:-2]), *x[-2:-1], *w[1:][-1:]


_matmul = partial(Op, batch_rule=BatchRule.SHOWN_BY_SHAPES)

OPS = [
    _matmul("Gemm", gemm, shape_rule=_gemm_shape, has_weights=True, channel_axis=-1),
    _matmul(
        "MatMul",
        matmul,
        in_fp32(lambda a, b: np.matmul(a, b).astype(a.dtype)),
        on_empty=lambda b: b.filled(0),
        size_rule=_matmul_sizes,
        role=Role.PRODUCT,
        has_weights=True,
    ),
    _matmul("MatMulInteger", matmul_integer, _compute_multiply_integers, size_rule=_matmul_sizes),
    _matmul("QLinearMatMul", size_rule=_matmul_sizes),
]
