"""A rotary embedding as transformers writes it, x * cos + concat(-x2, x1) * sin, in one formula.

With the halves of x on an axis of their own, their swap is a view that runs backwards along it.
"""

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.sizes.arithmetic import all_indices, is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.expression import cast, parameter
from halfstep.layers.tensor import FLOATS, Tensor
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder


def rotation(b: Builder) -> Value | None:
    """The result of the present node, which is an Add, if it ends such an embedding."""
    products = [_made_by(b, name, "Mul") for name in b.node.inputs]
    if b.dtype not in FLOATS or not (b.abilities.moves_operands and products[0] and products[1]):
        return None
    for straight, turned in ((products[0], products[1]), (products[1], products[0])):
        for x, cos in (straight.inputs, straight.inputs[::-1]):
            for swapped, sin in (turned.inputs, turned.inputs[::-1]):
                if _is_turn_of(b, swapped, x) and (result := _rotated(b, *map(b.value, (x, cos, sin)))):
                    return result
    return None


def _made_by(b: Builder, name: str, op: str) -> Node | None:
    """The node behind a tensor that has one reader."""
    node = b.graph.producers.get(name)
    is_inner = len(b.graph.consumers.get(name, ())) == 1 and name not in b.graph.output_names
    return node if node and node.op == op and not node.domain and is_inner and name in b.values else None


def _is_turn_of(b: Builder, swapped: str, x: str) -> bool:
    concat = _made_by(b, swapped, "Concat")
    if concat is None or len(concat.inputs) != 2 or (negation := _made_by(b, concat.inputs[0], "Neg")) is None:
        return False
    whole, first, second = map(b.value, (x, concat.inputs[1], negation.inputs[0]))
    if not same(whole.shape, b.shape) or not same(b.value(swapped).shape, b.shape) or not is_fixed(b.shape[-1]):
        return False
    half, is_alike = b.shape[-1] // 2, whole.encoding == first.encoding == second.encoding
    spans = (first, range(half)), (second, range(half, 2 * half))
    return is_alike and all(_is_slice(part.tensor, whole.tensor, span) for part, span in spans)


def _is_slice(part: Tensor, whole: Tensor, span: range) -> bool:
    ranges = (*map(all_indices, whole.shape[:-1]), span)
    return part.source is whole and part.view is not None and part.view.op == "slice" and same(part.view.detail, ranges)


def _rotated(b: Builder, *operands: Value) -> Value | None:
    if not all(each.is_uniform and same(each.shape[-1:], b.shape[-1:]) for each in operands):
        return None
    x, cos, sin = (each.reshape((*each.shape[:-1], 2, b.shape[-1] // 2)) for each in operands)
    swapped = x.over(x.tensor.slice(len(x.shape) - 2, range(1, -1, -1)))
    turned = swapped.expression() * parameter(np.array([[-1], [1]]))
    result = x.expression() * cos.expression() + turned * sin.expression()
    return plain(b.compute(cast(result, b.dtype, only_for_storing=True, watch=b.watch), x.shape).reshape(b.shape))
