"""Operators that only change how a tensor is read."""

import math
import operator
from functools import partial

import numpy as np

from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.terms import broadcast_shapes
from halfstep.layers.tensor import constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.operators.matmul import split_scores
from halfstep.ops.types import MaybeShape, MisfitError, PartialShape, Shapes, Sizing, Values, is_static, require_equal


def reshape(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return x.over(split_scores(b, x.tensor) or x.tensor.reshape(b.shape))


def expand(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return x.over(x.tensor.expand(b.shape))


def fill(b: Builder) -> Value:
    return plain(constant(b.attribute("value", np.zeros(1, b.dtype)).reshape(())).expand(b.shape))


def transpose(b: Builder) -> Value:
    return b.input(0).transpose(list(b.attribute("perm", reversed(range(len(b.shape))))))


def tile(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    spaced = [each for size in x.shape for each in (1, size)]
    repeated = [each for size, whole in zip(x.shape, b.shape, strict=True) for each in (whole // size, size)]
    return x.over(x.tensor.reshape(spaced).expand(repeated).reshape(b.shape))


def depth_to_space(b: Builder) -> Value:
    x, block = b.uniform(b.input(0)), b.attribute("blocksize")
    n, _, height, width = x.shape
    if b.attribute("mode", "DCR") == "DCR":
        blocks = x.tensor.reshape((n, block, block, b.shape[1], height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.tensor.reshape((n, b.shape[1], block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return x.over(blocks.reshape(b.shape))


def space_to_depth(b: Builder) -> Value:
    x, block = b.uniform(b.input(0)), b.attribute("blocksize")
    blocks = x.tensor.reshape((*x.shape[:2], b.shape[2], block, b.shape[3], block))
    order = (0, 3, 5, 1, 2, 4) if b.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.over(blocks.transpose(order).reshape(b.shape))


def _compute_reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape(
        [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.tolist())]
    )


def _reshape_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    if result is None:
        return (None,) * shapes[1][0] if shapes[1] and shapes[1][0] is not None and shapes[1][0] <= 64 else None
    if is_static(shapes[0]) and is_static(result) and math.prod(shapes[0]) != math.prod(result):
        raise MisfitError(f"{format_shape(shapes[0])} cannot be reshaped to {format_shape(result)}")
    return result


def _reshape_sizes(s: Sizing) -> Shape:
    x, copies = s.shapes[0], not s.attribute("allowzero")
    shape = [x[axis] if copies and size == 0 else size for axis, size in enumerate(s.numbers(1))]
    rest = math.prod(size for size in shape if size != -1)
    shape = [math.prod(x) // rest if size == -1 else size for size in shape]
    require_equal(math.prod(x), math.prod(shape))
    return tuple(shape)


def _flatten_sizes(s: Sizing) -> Shape:
    return math.prod(s.shapes[0][: s.attribute("axis", 1)]), math.prod(s.shapes[0][s.attribute("axis", 1) :])


def _squeeze_sizes(s: Sizing) -> Shape:
    x = s.shapes[0]
    axes = [axis % len(x) for axis in s.numbers(1)] or range(len(x))
    return tuple(size for axis, size in enumerate(x) if axis not in axes or size != 1)


def _check_whole_blocks(node: Node, shape: PartialShape) -> None:
    """For a size that is a term, this is its guard."""
    block = node.attributes["blocksize"]
    sizes, divisor = (shape[1:2], block**2) if node.op == "DepthToSpace" else (shape[2:], block)
    for size in sizes:
        if size is not None and size % divisor != 0:
            raise MisfitError(f"blocks of {block} need a multiple of {divisor}, and its input has a size of {size}")


def _blocks_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    _check_whole_blocks(node, shapes[0])
    return result


def _blocks_sizes(s: Sizing) -> Shape:
    _check_whole_blocks(s.node, s.shapes[0])
    (batch, channels, height, width), block = s.shapes[0], s.attribute("blocksize")
    if s.node.op == "DepthToSpace":
        return batch, channels // block**2, height * block, width * block
    return batch, channels * block**2, height // block, width // block


def _compute_fill(shape: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    return np.zeros(shape.tolist(), np.float32) if value is None else np.full(shape.tolist(), value.reshape(()))


def _compute_flatten(x: np.ndarray, axis: int = 1) -> np.ndarray:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _compute_squeeze(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.squeeze(x, None if axes is None else tuple(axes.ravel().tolist()) or None)


def _compute_expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


_move = partial(Op, role=Role.MOVE)
_rearrangement = partial(_move, is_view=True, rearranges=True, batch_rule=BatchRule.SHOWN_BY_SHAPES)
_reshape = partial(_rearrangement, batch_rule=BatchRule.RESHAPE)
_reshape_by_input = partial(_reshape, size_inputs=(1,))
_repetition = partial(_move, size_inputs=(1,), batch_rule=BatchRule.SHOWN_BY_SHAPES, takes_sizes=True)
_blocks = partial(_move, shape_rule=_blocks_shape, size_rule=_blocks_sizes, batch_rule=BatchRule.FIRST_AXIS)

OPS = [
    _rearrangement("Identity", lambda b: b.input(0), lambda x: x),
    _rearrangement("Transpose", transpose, lambda x, perm=None: np.transpose(x, perm)),
    _reshape("Flatten", reshape, _compute_flatten, size_rule=_flatten_sizes),
    _reshape_by_input(
        "Reshape", reshape, _compute_reshape, shape_rule=_reshape_shape, size_rule=_reshape_sizes, takes_sizes=True
    ),
    _reshape_by_input("Squeeze", reshape, _compute_squeeze, size_rule=_squeeze_sizes),
    _reshape_by_input("Unsqueeze", reshape, lambda x, axes: np.expand_dims(x, tuple(axes.ravel().tolist()))),
    _repetition(
        "Expand", expand, _compute_expand, size_rule=lambda s: broadcast_shapes(s.shapes[0], tuple(s.numbers(1)))
    ),
    _repetition(
        "Tile",
        tile,
        lambda x, repeats: np.tile(x, repeats.tolist()),
        size_rule=lambda s: tuple(map(operator.mul, s.shapes[0], s.numbers(1))),
    ),
    Op("ConstantOfShape", fill, _compute_fill, size_inputs=(0,), size_rule=lambda s: tuple(s.numbers(0))),
    _blocks("DepthToSpace", depth_to_space),
    _blocks("SpaceToDepth", space_to_depth),
]
