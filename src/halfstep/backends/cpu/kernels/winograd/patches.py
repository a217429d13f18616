"""How a convolution's windows are gathered into patches, and where a patch's pixels and outputs lie.

A transform takes only a few taps at once. The other taps, of a long filter or along an axis that is not transformed,
make further groups. Each group is the patch moved along, and the GEMMs take its channels after those of the one before.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.backends.strided import Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import arange, divide_up, smallest
from halfstep.ir.sizes.caches import size_cache
from halfstep.layers.kinds import Window
from halfstep.layers.tensor import F32, I64


class Axis(NamedTuple):
    """Along a spatial axis, `size` pixels give `m` outputs of a filter with so many `taps`."""

    taps: int
    size: int = 1
    m: int = 1
    stride: int = 1

    @property
    def last_start(self) -> int:
        """Where the last output's window starts."""
        return self.stride * (self.m - 1)

    @property
    def side(self) -> int:
        """The taps in a group. The last group is filled out with zeros."""
        return self.size - self.last_start

    @property
    def groups(self) -> int:
        return divide_up(self.taps, self.side)

    @property
    def multiplies(self) -> float:
        """For each output."""
        return self.groups * self.size / self.m


@dataclass(frozen=True)
class PatchShape:
    axes: tuple[Axis, ...]
    channels: int

    @property
    def sizes(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def positions(self) -> int:
        return math.prod(self.sizes)

    @property
    def groups(self) -> int:
        return math.prod(axis.groups for axis in self.axes)

    @property
    def k(self) -> int:
        """Of each position's GEMM."""
        return self.groups * self.channels

    @property
    def corners(self) -> list[int]:
        """For each output, the position of its first tap."""
        return self.positions_of([range(0, axis.last_start + 1, axis.stride) for axis in self.axes])

    def positions_of(self, places: list[range] | list[list[int]]) -> list[int]:
        return [int(np.ravel_multi_index(each, self.sizes)) for each in itertools.product(*places)]

    def tap_table(self) -> np.ndarray:
        """For each tap of the filter: its group, and its position in the first output's window."""
        taps = np.indices([axis.taps for axis in self.axes]).reshape(len(self.axes), -1)
        groups, places = np.divmod(taps, [[axis.side] for axis in self.axes])
        counts = [axis.groups for axis in self.axes]
        return np.stack([np.ravel_multi_index(groups, counts), np.ravel_multi_index(places, self.sizes)], axis=1)

    def grouped(self, w: np.ndarray) -> np.ndarray:
        """Filters as [M, K, tap of a group]."""
        missing = [(0, axis.groups * axis.side - axis.taps) for axis in self.axes]
        padded = np.pad(w, [(0, 0), (0, 0), *missing]) if np.any(missing) else w
        split = padded.reshape(*w.shape[:2], *(count for axis in self.axes for count in (axis.groups, axis.side)))
        order = 0, *range(2, split.ndim, 2), 1, *range(3, split.ndim, 2)
        return split.transpose(order).reshape(len(w), self.k, -1)

    def count(self, window: Window, shape: Shape) -> int:
        return shape[0] * math.prod(_counts(self.axes, window.dilations, shape))

    def arguments(self, x: Strided, window: Window, shape: Shape) -> dict[str, Argument]:
        corner = -sum(before * stride for (before, _), stride in zip(window.pads, x.strides[2:], strict=True))
        found: dict[str, Argument] = {"x": x, "corner": corner, "sample_stride": x.strides[0]}
        for index, (extent, stride, dilation) in enumerate(
            zip(shape[2:], x.strides[2:], window.dilations, strict=True)
        ):
            found |= {f"extent{index}": extent, f"stride{index}": stride, f"dilation{index}": dilation}
        tables = _first_outputs(self.axes, window.dilations, shape)
        return found | {f"first{index}": table for index, table in enumerate(tables, -1)}


def _counts(axes: tuple[Axis, ...], dilations: Shape, shape: Shape) -> list[int]:
    return [_count(axis.m, *each) for axis, *each in zip(axes, dilations, shape[2:], strict=True)]


def _count(m: int, dilation: int, extent: int) -> int:
    """A patch's outputs are as far apart as its taps, so that many patches interleave. None starts past the end."""
    if 1 in (m, dilation):
        return divide_up(extent, m)
    whole, rest = divmod(extent, m * dilation)
    return whole * dilation + smallest(rest, dilation)


@size_cache(maxsize=64)
def _first_outputs(axes: tuple[Axis, ...], dilations: Shape, shape: Shape) -> list[np.ndarray]:
    """Tables with an entry for each patch: its sample, and then its first output along each axis."""
    counts = shape[0], *_counts(axes, dilations, shape)
    tables = []
    for index, (m, dilation) in enumerate([(1, 1), *zip((axis.m for axis in axes), dilations, strict=True)]):
        along = arange(counts[index])
        firsts = along // dilation * (dilation * m) + along % dilation if m > 1 else along
        before, after = (arange(math.prod(each)) * 0 for each in (counts[:index], counts[index + 1 :]))
        tables.append(((before[:, None] + firsts)[:, :, None] + after).reshape((math.prod(counts),)))
    return tables


class Offsets(NamedTuple):
    """Each of a group's pixels lies at the sum of a line's offset and a column's."""

    lines: list[Value]
    columns: list[Value]


class Patch:
    """One patch, inside a kernel."""

    def __init__(self, code: KernelCode, shape: PatchShape, dtype: np.dtype, index: Value) -> None:
        self.code, self.shape, self.dtype = code, shape, dtype
        self._sample, *self._firsts = (code.pointer(f"first{axis}")[index] for axis in range(-1, len(shape.axes)))

    def spans(self) -> Iterator[tuple[Value, Span]]:
        code, lanes = self.code, self.code.isa.lanes
        for lane, span in code.spans(self.shape.channels, lanes):
            if span.width < lanes and code.isa.has("avx2") and self.dtype == F32:
                span = code.first_lanes(code.value(span.width, I64), lanes)
            yield lane, span

    def groups(self) -> Iterator[Value]:
        yield from self.code.range(self.shape.groups) if self.shape.groups > 1 else [self.code.value(0, I64)]

    def offsets(self, group: Value) -> Offsets:
        places = _unravelled(group, [axis.groups for axis in self.shape.axes])
        *leading, columns = (
            [self._offset(index, places[index], each) for each in range(axis.size)]
            for index, axis in enumerate(self.shape.axes)
        )
        return Offsets([reduce(Value.__add__, each, self._start()) for each in itertools.product(*leading)], columns)

    def pixels(self, offsets: Offsets, lane: Value, positions: range) -> list[Pointer]:
        x, (lines, columns) = self.code.pointer("x", self.dtype) + lane, offsets
        return [x + lines[each // len(columns)] + columns[each % len(columns)] for each in positions]

    def each_pixel(self) -> Iterator[tuple[Value, Value, Pointer]]:
        """A loop over the groups and the positions."""
        for group, position in (
            (group, each) for group in self.groups() for each in self.code.range(self.shape.positions)
        ):
            groups = _unravelled(group, [axis.groups for axis in self.shape.axes])
            places = _unravelled(position, self.shape.sizes)
            offset = sum(map(self._offset, itertools.count(), groups, places), self._start())
            yield group, position, self.code.pointer("x", self.dtype) + offset

    def output(self, number: Value) -> tuple[Value, Value]:
        """The pixel that one of the patch's outputs is, and whether it lies within the image."""
        row, is_kept = self._sample, []
        for index, place in enumerate(_unravelled(number, [axis.m for axis in self.shape.axes])):
            along, extent = self._firsts[index] + place * self._number("dilation", index), self._number("extent", index)
            row = row * extent + along
            is_kept.append(along < extent)
        return row, reduce(Value.__and__, is_kept)

    def line(self, number: Value) -> tuple[Value, Value, list[Value]]:
        """Outputs along the last transformed axis: the first one's pixel, their spacing, and which are kept."""
        axes = self.shape.axes
        index = max(index for index, axis in enumerate(axes) if axis.size > 1)
        row, is_kept = self.output(number * axes[index].m)
        dilation, room = self._number("dilation", index), self._number("extent", index) - self._firsts[index]
        spacing = reduce(
            Value.__mul__, (self._number("extent", each) for each in range(index + 1, len(axes))), dilation
        )
        return row, spacing, [is_kept, *(dilation * each < room for each in range(1, axes[index].m))]

    def _number(self, name: str, axis: int) -> Value:
        return self.code.number(f"{name}{axis}")

    def _start(self) -> Value:
        return self._sample * self.code.number("sample_stride") + self.code.number("corner")

    def _offset(self, index: int, group: Value, place: Value | int) -> Value:
        """Pixels past the halo, or past the last window, repeat the last one. No kept output depends on them."""
        axis, dilation = self.shape.axes[index], self._number("dilation", index)
        steps = (group * axis.side + place).at_most(axis.last_start + axis.taps - 1)
        last = (self._number("extent", index) - 1) * axis.stride + dilation * (axis.taps - 1)
        return (self._firsts[index] * axis.stride + steps * dilation).at_most(last) * self._number("stride", index)


def _unravelled(number: Value, counts: Shape | list[int]) -> list[Value]:
    zero = number.code.value(0, I64)
    return [
        number // math.prod(counts[index + 1 :]) % count if count > 1 else zero for index, count in enumerate(counts)
    ]


def floats_at(pixel: Pointer, span: Span) -> Value:
    return convert(pixel.load(span), F32)
