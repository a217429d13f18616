"""Operators that only change how a tensor is read."""

import itertools

import numpy as np

from halfstep.layers.value import Value
from halfstep.ops.builder import Builder, require
from halfstep.ops.operators.attention import split_scores
from halfstep.ops.operators.registry import operator


@operator("Identity")
def identity(b: Builder) -> Value:
    return b.input(0)


@operator("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return x.over(split_scores(b, x.tensor) or x.tensor.reshape(b.shape))


@operator("Expand")
def expand(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    return x.over(x.tensor.expand(b.shape))


def transposed(x: Value, axes: list[int]) -> Value:
    scale, zero = (part.transpose(axes) if part is not None and part.ndim else part for part in (x.scale, x.zero_point))
    return Value(x.tensor.transpose(axes), x.dtype, scale, zero)


@operator("Transpose")
def transpose(b: Builder) -> Value:
    return transposed(b.input(0), list(b.attribute("perm", reversed(range(len(b.shape))))))


@operator("Slice")
def slice_(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    starts, _, axes, steps = (b.constant_input(position) for position in range(1, 5))
    assert starts is not None
    tensor = x.tensor
    for index, start in enumerate(starts.tolist()):
        axis = (index if axes is None else int(axes[index])) % len(x.shape)
        size, count = x.shape[axis], b.shape[axis]
        step = 1 if steps is None else int(steps[index])
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        step = step if count > 1 else 1
        require(0 <= first + (count - 1) * step < size, "its bounds do not fit its input")
        tensor = tensor.slice(axis, range(first, first + count * step, step))
    return x.over(tensor)


@operator("Split")
def split(b: Builder) -> list[Value]:
    x = b.uniform(b.input(0))
    require(all(b.node.outputs), "an output is left out")
    axis = b.attribute("axis", 0) % len(x.shape)
    ends = np.cumsum([0] + [b.inferred.types[name].shape[axis] for name in b.node.outputs]).tolist()
    require(ends[-1] == x.shape[axis], "its sizes do not add up to its input's")
    return [x.over(x.tensor.slice(axis, range(start, end))) for start, end in itertools.pairwise(ends)]


@operator("Tile")
def tile(b: Builder) -> Value:
    x = b.uniform(b.input(0))
    spaced = [each for size in x.shape for each in (1, size)]
    repeated = [each for size, whole in zip(x.shape, b.shape, strict=True) for each in (whole // size, size)]
    return x.over(x.tensor.reshape(spaced).expand(repeated).reshape(b.shape))


@operator("DepthToSpace")
def depth_to_space(b: Builder) -> Value:
    x, block = b.uniform(b.input(0)), b.attribute("blocksize")
    n, _, height, width = x.shape
    if b.attribute("mode", "DCR") == "DCR":
        blocks = x.tensor.reshape((n, block, block, b.shape[1], height, width)).transpose((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.tensor.reshape((n, b.shape[1], block, block, height, width)).transpose((0, 1, 4, 2, 5, 3))
    return x.over(blocks.reshape(b.shape))


@operator("SpaceToDepth")
def space_to_depth(b: Builder) -> Value:
    x, block = b.uniform(b.input(0)), b.attribute("blocksize")
    blocks = x.tensor.reshape((*x.shape[:2], b.shape[2], block, b.shape[3], block))
    order = (0, 3, 5, 1, 2, 4) if b.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.over(blocks.transpose(order).reshape(b.shape))
