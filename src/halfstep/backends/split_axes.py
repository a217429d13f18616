"""Places in which one axis takes several strides, as a reshape of a transposed or padded tensor does."""

import math
from typing import NamedTuple

from halfstep.backends.strided import Order, Strided, merged_axes
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import count_of, typical
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.tensor import Tensor, View

_Axis = tuple[tuple[int, int], ...]
"""The size and the stride of each of its parts, from the outermost. It has at least one."""


class Split(NamedTuple):
    corner: Strided
    """Only its buffer and its offset count."""
    axes: tuple[_Axis, ...]

    @staticmethod
    def of(place: Strided) -> "Split":
        return Split(place, tuple((part,) for part in zip(place.shape, place.strides, strict=True)))

    @property
    def place(self) -> Strided:
        """With an axis for each part."""
        parts = [part for axis in self.axes for part in axis]
        return self.corner.with_axes([size for size, _ in parts], [stride for _, stride in parts])

    @property
    def order(self) -> Order:
        """By each axis's shortest stride."""
        strides = [min((abs(typical(stride)) or math.inf for _, stride in axis)) for axis in self.axes]
        return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))

    def reshaped(self, shape: Shape) -> "Split | None":
        """None if an axis would end inside a part that it does not divide, at some size. It adds no guard."""
        place = self.place
        runs, axes = merged_axes(place.shape, [place.strides]), []
        for size in reversed(shape):
            parts = []
            while runs and not is_one(size):
                count, (stride,) = runs.pop()
                if not same(size % count, 0):
                    if not same(count % size, 0):
                        return None
                    runs.append((count // size, (stride * size,)))
                    count = size
                parts.append((count, stride))
                size //= count
            if not is_one(size):
                return None
            axes.append(tuple(parts[::-1]) or ((1, 0),))
        return None if runs else Split(self.corner, tuple(axes[::-1]))

    def viewed(self, view: View) -> "Split | None":
        """An axis of several parts cannot be cut."""
        if view.op == "reshape":
            return self.reshaped(view.shape)
        if view.op == "transpose":
            return Split(self.corner, tuple(self.axes[axis] for axis in view.detail))
        axes, offset = [((1, 0),)] * (len(view.shape) - len(self.axes)) + list(self.axes), 0
        for index, (parts, size) in enumerate(zip(axes, view.shape, strict=True)):
            whole, stride = math.prod(count for count, _ in parts), parts[0][1]
            if view.op == "expand":
                if not (same(size, whole) or is_one(whole)):
                    return None
                axes[index] = ((size, 0),) if is_one(whole) else parts
            elif len(parts) == 1:
                span = view.detail[index]
                axes[index], offset = ((count_of(span), span.step * stride),), offset + span.start * stride
            elif not same((size, view.detail[index].step), (whole, 1)):
                return None
        return Split(self.corner.with_axes((), (), offset), tuple(axes))


def split_through_views(tensor: Tensor, home: Strided) -> Split | None:
    """Where a tensor lies if its root lies at `home`."""
    split: Split | None = Split.of(home)
    for view in tensor.views:
        split = split and split.viewed(view)
    return split
