"""Operators that only change how a tensor is read."""

import itertools
import math
import operator
from functools import partial

import numpy as np

from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Node, Shape
from halfstep.ir.sizes.arithmetic import clamped, divide_up, indices
from halfstep.ir.sizes.terms import broadcast_shapes, is_one
from halfstep.layers.tensor import constant
from halfstep.layers.value import Value, plain
from halfstep.ops.builder import Builder, require
from halfstep.ops.op import BatchRule, Op, Role
from halfstep.ops.operators.matmul import split_scores
from halfstep.ops.types import MaybeShape, MisfitError, Shapes, Sizing, Values, is_static, require_equal

_TO_THE_END = 2**31 - 1, 2**63 - 1  # ONNX Runtime reads these so in either direction.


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


def slice_(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    starts, axes, steps = (b.sizes_input(position) for position in (1, 3, 4))
    tensor = x.tensor
    for index, start in enumerate(starts):
        axis = (axes[index] if axes else index) % len(x.shape)
        size, count = x.shape[axis], b.shape[axis]
        step = int(steps[index]) if steps and not is_one(count) else 1
        first = _bound(start, size, 0, size - (step < 0 or is_one(count)))
        require(0 <= first + (count - 1) * step < size, "its bounds do not fit its input")
        tensor = tensor.slice(axis, indices(first, count, step))
    return x.over(tensor)


def _bound(index: int, size: int, low: int, high: int) -> int:
    return clamped(index + size if index < 0 else index, low, high)


def split(b: Builder) -> list[Value]:
    x = b.uniform(b.input(0))
    require(all(b.node.outputs), "an output is left out")
    axis = b.attribute("axis", 0) % len(x.shape)
    ends = list(itertools.accumulate((b.inferred.types[name].shape[axis] for name in b.node.outputs), initial=0))
    require(ends[-1] == x.shape[axis], "its sizes do not add up to its input's")
    return [x.over(x.tensor.slice(axis, indices(start, end - start))) for start, end in itertools.pairwise(ends)]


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


def _slice_along(start: int, end: int, step: int, size: int) -> slice:
    """ONNX clamps a backward slice's start to the first element, where Python would give nothing."""
    if step < 0 and end in _TO_THE_END:
        end = -size - 1
    return slice(max(start, -size), end, step)


def _compute_reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    return x.reshape(
        [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.tolist())]
    )


def _compute_slice(
    x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray | None = None, steps: np.ndarray | None = None
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        index[axis] = _slice_along(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]), x.shape[axis])
    return x[tuple(index)]


def _compute_split(
    x: np.ndarray, sizes: np.ndarray | None = None, *, axis: int = 0, num_outputs: int = 1
) -> list[np.ndarray]:
    ends = np.arange(1, num_outputs + 1) * -(-x.shape[axis] // num_outputs) if sizes is None else np.cumsum(sizes)
    return np.split(x, ends[:-1], axis)


def _reshape_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    if result is None:
        return (None,) * shapes[1][0] if shapes[1] and shapes[1][0] is not None and shapes[1][0] <= 64 else None
    if is_static(shapes[0]) and is_static(result) and math.prod(shapes[0]) != math.prod(result):
        raise MisfitError(f"{format_shape(shapes[0])} cannot be reshaped to {format_shape(result)}")
    return result


def _slice_shape(node: Node, shapes: Shapes, values: Values, result: MaybeShape) -> MaybeShape:
    starts, ends, axes, steps = (*values, None, None)[1:5]
    known = [value is not None or not name for name, value in zip(node.inputs, values, strict=True)] + [True, True]
    if axes is None and starts is not None and known[3]:
        axes = np.arange(starts.size)
    if axes is None:
        return (None,) * len(shapes[0])
    shape = list(shapes[0])
    for i, axis in enumerate(axes.ravel().tolist()):
        if not -len(shape) <= axis < len(shape):
            raise MisfitError(f"it has no axis {axis}")
        if starts is not None and ends is not None and known[4] and (size := shape[axis]) is not None:
            step = 1 if steps is None else steps.item(i)
            shape[axis] = len(range(size)[_slice_along(starts.item(i), ends.item(i), step, size)])
        else:
            shape[axis] = None
    return tuple(shape)


def _reshape_sizes(s: Sizing) -> Shape:
    x, copies = s.shapes[0], not s.attribute("allowzero")
    shape = [x[axis] if copies and size == 0 else size for axis, size in enumerate(s.numbers(1))]
    rest = math.prod(size for size in shape if size != -1)
    shape = [math.prod(x) // rest if size == -1 else size for size in shape]
    require_equal(math.prod(x), math.prod(shape))
    return tuple(shape)


def _slice_sizes(s: Sizing) -> Shape:
    shape, (starts, ends, axes, steps) = list(s.shapes[0]), map(s.numbers, range(1, 5))
    for start, end, axis, step in zip(
        starts, ends, axes or itertools.count(), steps or itertools.repeat(1), strict=False
    ):
        size, is_backward = shape[axis], int(step) < 0
        end = -size - 1 if is_backward and end in _TO_THE_END else end
        first, last = _bound(start, size, 0, size - is_backward), _bound(end, size, -is_backward, size - is_backward)
        shape[axis] = count if (count := divide_up(last - first, int(step))) > 0 else 0
    return tuple(shape)


def _split_sizes(s: Sizing) -> list[Shape]:
    x, axis, parts = s.shapes[0], s.attribute("axis", 0) % len(s.shapes[0]), len(s.node.outputs)
    each = divide_up(x[axis], parts)
    sizes = s.numbers(1) or [*[each] * (parts - 1), x[axis] - each * (parts - 1)]
    require_equal(sum(sizes), x[axis])
    return [(*x[:axis], size, *x[axis + 1 :]) for size in sizes]


def _flatten_sizes(s: Sizing) -> Shape:
    return math.prod(s.shapes[0][: s.attribute("axis", 1)]), math.prod(s.shapes[0][s.attribute("axis", 1) :])


def _squeeze_sizes(s: Sizing) -> Shape:
    x = s.shapes[0]
    axes = [axis % len(x) for axis in s.numbers(1)] or range(len(x))
    return tuple(size for axis, size in enumerate(x) if axis not in axes or size != 1)


def _depth_to_space_sizes(s: Sizing) -> Shape:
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
_repetition = partial(_move, batch_rule=BatchRule.SHOWN_BY_SHAPES, takes_sizes=True)

OPS = [
    _rearrangement("Identity", lambda b: b.input(0), lambda x: x),
    _rearrangement("Transpose", transpose, lambda x, perm=None: np.transpose(x, perm)),
    _reshape("Flatten", reshape, _compute_flatten, size_rule=_flatten_sizes),
    _reshape(
        "Reshape", reshape, _compute_reshape, shape_rule=_reshape_shape, size_rule=_reshape_sizes, takes_sizes=True
    ),
    _reshape("Squeeze", reshape, _compute_squeeze, size_rule=_squeeze_sizes),
    _reshape("Unsqueeze", reshape, lambda x, axes: np.expand_dims(x, tuple(axes.ravel().tolist()))),
    _repetition(
        "Expand", expand, _compute_expand, size_rule=lambda s: broadcast_shapes(s.shapes[0], tuple(s.numbers(1)))
    ),
    _repetition(
        "Tile",
        tile,
        lambda x, repeats: np.tile(x, repeats.tolist()),
        size_rule=lambda s: tuple(map(operator.mul, s.shapes[0], s.numbers(1))),
    ),
    Op("ConstantOfShape", fill, _compute_fill, size_rule=lambda s: tuple(s.numbers(0))),
    _move(
        "Slice", slice_, _compute_slice, shape_rule=_slice_shape, size_rule=_slice_sizes, is_view=True, takes_sizes=True
    ),
    _move("Split", split, _compute_split, size_rule=_split_sizes, default_axis=0),
    _move("DepthToSpace", depth_to_space, size_rule=_depth_to_space_sizes, batch_rule=BatchRule.FIRST_AXIS),
    _move("SpaceToDepth", space_to_depth, size_rule=_depth_to_space_sizes, batch_rule=BatchRule.FIRST_AXIS),
]
