"""Where a tensor's elements lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Shape
from halfstep.ir.onnx.mapped import in_memory
from halfstep.ir.sizes.arithmetic import all_indices, count_of, is_stretched, typical
from halfstep.ir.sizes.terms import hint_of, is_one, same
from halfstep.layers.tensor import Tensor, View

SLACK = 128
"""Bytes after each buffer that is not a plain constant. Kernels may read that far past the end of narrow values."""

_LONG_RUN = 64  # A window reads fewer channels quicker from a copy, in which its taps lie end to end.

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

    def survives(self, shape: Shape, ranges: Sequence[range]) -> bool:
        """Whether it is also a slice's border, as it is if only axes without one are cut, and not too short."""
        axes = zip(self.pads, shape, ranges, strict=True)
        cuts = [(pads, span) for pads, size, span in axes if not same(span, all_indices(size))]
        return all(pads == (0, 0) and typical(count_of(span)) >= _LONG_RUN for pads, span in cuts)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of memory. It is part of a call's arena unless it holds constant `data`, which may be a table."""

    dtype: np.dtype
    size: int
    data: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Strided(NamedTuple):
    """The offset and strides count elements. An axis whose size is always 1 has stride 0."""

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
    def bare(self) -> "Strided":
        """The same elements, with no word of a halo."""
        return self.with_axes(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return same(self.strides, dense_strides(self.shape, tuple(range(len(self.shape)))))

    @property
    def order(self) -> Order:
        """Axes that do not move through memory count as outermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(typical(self.strides[axis])) or -math.inf))

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Strided":
        moving = tuple([0 if is_one(size) else stride for size, stride in zip(shape, strides, strict=True)])
        return Strided(self.buffer, self.offset + offset, tuple(shape), moving)

    def broadcast(self, shape: Shape) -> "Strided":
        if same(shape, self.shape):
            return self
        # Inside a halo, even an axis of size 1 has a stride.
        missing = len(shape) - len(self.shape)
        axes = zip(self.shape, shape[missing:], self.strides, strict=True)
        return self.with_axes(shape, [0] * missing + [0 if is_stretched(*sizes) else step for *sizes, step in axes])

    def transposed(self, axes: Sequence[int]) -> "Strided":
        return self.with_axes([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def sliced(self, ranges: Sequence[range], keeps_halo: bool = False) -> "Strided":
        pairs = list(zip(ranges, self.strides, strict=True))
        strides = tuple(r.step * s for r, s in pairs)
        part = self.with_axes([*map(count_of, ranges)], strides, sum(r.start * s for r, s in pairs))
        if not (keeps_halo and self.halo and self.halo.survives(self.shape, ranges)):
            return part
        axes = zip(self.halo.pads, strides, part.strides, strict=True)
        return part._replace(strides=tuple(own if any(pads) else moving for pads, own, moving in axes), halo=self.halo)

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None if no strides give that shape."""
        runs = merged_axes(self.shape, [self.strides])
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if runs and is_one(left) and not is_one(size):
                left, (stride,) = runs.pop()
            if runs and not _divides(size, left):  # The sizes that are left must make up the last run.
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.with_axes(shape, strides[::-1])

    def split_to(self, shape: Shape) -> "Strided":
        """For a shape that only splits axes, which any strides allow."""
        place = self.reshaped(shape)
        assert place is not None
        return place

    def viewed(self, view: View) -> "Strided | None":
        if view.op == "reshape":
            return self.reshaped(view.shape)
        if view.op == "expand":
            return self.broadcast(view.shape)
        if view.op == "transpose" and self.halo:
            shape, strides = (tuple(each[axis] for axis in view.detail) for each in (self.shape, self.strides))
            return self._replace(shape=shape, strides=strides, halo=self.halo.transposed(view.detail))
        return self.transposed(view.detail) if view.op == "transpose" else self.sliced(view.detail, keeps_halo=True)

    def unviewed(self, view: View, source_shape: Shape) -> "Strided | None":
        """Where a view's source must lie for the view to lie here."""
        if view.op == "transpose":
            return self.transposed([view.detail.index(axis) for axis in range(len(view.detail))])
        return self.reshaped(source_shape) if view.op == "reshape" else None


def _divides(size: int, count: int) -> bool:
    """A guard decides what the terms do not, unless it would hold only by an accident of the hints."""
    rest = count % size
    return not hint_of(rest) and not typical(rest) and not rest


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = 0 if is_one(shape[axis]) else step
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


def of_known(tensor: Tensor) -> Strided:
    """A constant or a table as the root of views, which kernels take for a stored tensor, and may read past."""
    array, order = tensor.array, tuple(range(len(tensor.shape)))
    if tensor.value is not None:
        place = of_constant(array, order)
        if array.itemsize > 2 or (data := place.buffer.data) is None:
            return place
        padded = np.append(data, np.zeros(SLACK, data.dtype))
        return place._replace(buffer=Buffer(data.dtype, data.size, padded[: data.size]))
    return Strided(Buffer(tensor.dtype, tensor.size, array), 0, tensor.shape, dense_strides(tensor.shape, order))


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest loops that walk several tensors together: each loop's count, and its stride in each tensor."""
    loops: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(shape):
        if not is_one(size):
            steps = tuple(each[axis] for each in strides)
            if loops and same(loops[-1][1], tuple(step * size for step in steps)):
                size *= loops.pop()[0]
            loops.append((size, steps))
    return loops
