"""Where a tensor's elements lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.onnx.mapped import in_memory
from halfstep.layers.tensor import View

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


class Halo(NamedTuple):
    """A border around a tensor, (before, after) on each axis, so that a window needs no test for the edge."""

    pads: tuple[tuple[int, int], ...]
    fill: float

    def covers(self, other: "Halo") -> bool:
        return self.fill == other.fill and self.joined(other) == self

    def joined(self, other: "Halo") -> "Halo":
        pairs = zip(self.pads, other.pads, strict=True)
        return Halo(tuple((max(mine[0], theirs[0]), max(mine[1], theirs[1])) for mine, theirs in pairs), self.fill)

    def transposed(self, axes: Sequence[int]) -> "Halo":
        return Halo(tuple(self.pads[axis] for axis in axes), self.fill)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of memory. It is part of a call's arena unless it holds constant `data`."""

    dtype: np.dtype
    size: int
    data: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Strided(NamedTuple):
    """The offset and strides count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    halo: Halo | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape, tuple(range(len(self.shape))))

    @property
    def order(self) -> Order:
        """Axes that do not move through memory count as outermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]) or -math.inf))

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Strided":
        moving = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])
        return Strided(self.buffer, self.offset + offset, tuple(shape), moving)

    def broadcast(self, shape: Shape) -> "Strided":
        if shape == self.shape:
            return self
        # Inside a halo, even an axis of size 1 has a stride.
        strides = self.with_axes(self.shape, self.strides).strides if self.halo else self.strides
        return self.with_axes(shape, (0,) * (len(shape) - len(self.shape)) + strides)

    def transposed(self, axes: Sequence[int]) -> "Strided":
        return self.with_axes([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def sliced(self, ranges: Sequence[range]) -> "Strided":
        pairs = list(zip(ranges, self.strides, strict=True))
        return self.with_axes([*map(len, ranges)], [r.step * s for r, s in pairs], sum(r.start * s for r, s in pairs))

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None if no strides give that shape."""
        runs = merged_axes(self.shape, [self.strides])
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.with_axes(shape, strides[::-1])

    def viewed(self, view: View) -> "Strided | None":
        if view.op == "reshape":
            return self.reshaped(view.shape)
        if view.op == "expand":
            return self.broadcast(view.shape)
        if view.op == "transpose" and self.halo:
            shape, strides = (tuple(each[axis] for axis in view.detail) for each in (self.shape, self.strides))
            return self._replace(shape=shape, strides=strides, halo=self.halo.transposed(view.detail))
        return self.transposed(view.detail) if view.op == "transpose" else self.sliced(view.detail)

    def unviewed(self, view: View, source_shape: Shape) -> "Strided | None":
        """Where a view's source must lie for the view to lie here."""
        if view.op == "transpose":
            return self.transposed([view.detail.index(axis) for axis in range(len(view.detail))])
        return self.reshaped(source_shape) if view.op == "reshape" else None


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def allocate(shape: Shape, dtype: np.dtype, order: Order, halo: Halo | None = None) -> Strided:
    if halo is None:
        return Strided(Buffer(dtype, math.prod(shape)), 0, shape, dense_strides(shape, order))
    whole = tuple(size + before + after for size, (before, after) in zip(shape, halo.pads, strict=True))
    strides = dense_strides(whole, order)
    corner = sum(before * stride for (before, _), stride in zip(halo.pads, strides, strict=True))
    return Strided(Buffer(dtype, math.prod(whole)), corner, shape, strides, halo)


def of_constant(array: np.ndarray, order: Order) -> Strided:
    """The array laid out in `order`. Broadcast axes stay broadcast, and one that is already so is not copied."""
    array = in_memory(array)
    if array.ndim < 2 and array.flags.c_contiguous and array.flags.aligned:
        return Strided(Buffer(array.dtype, array.size, array), 0, array.shape, (int(array.size > 1),) * array.ndim)
    compact = array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]
    data = np.require(compact.transpose(order), requirements=["C", "A"])
    strided = Strided(Buffer(array.dtype, data.size, data), 0, compact.shape, dense_strides(compact.shape, order))
    return strided.broadcast(array.shape)


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest loops that walk several tensors together: each loop's count, and its stride in each tensor."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(shape):
        if size > 1:
            steps = tuple(each[axis] for each in strides)
            if loops and loops[-1][1] == tuple(step * size for step in steps):
                size *= loops.pop()[0]
            loops.append((size, steps))
    return loops
