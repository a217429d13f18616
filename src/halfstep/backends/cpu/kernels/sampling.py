"""GridSample and deformable attention. A position outside the map, or NaN, reads a row of zeros."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.launch import (
    Argument,
    KernelCode,
    KernelGenerator,
    Launch,
    Machine,
    channels_last,
    fixed_or_none,
    offsets_along,
    only_tactic,
)
from halfstep.backends.interpolation import Arithmetic, Tap, grid_position, grid_taps
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import joined
from halfstep.layers.kinds import DeformableAttention, GridSample, Layer
from halfstep.layers.tensor import F32, I32, I64

_OUTSIDE = -(2**62)
_FAR = 2.0**30


class _Map(NamedTuple):
    """Of one map, or in each lane of the map that a point falls in. `first` and the strides count elements."""

    height: Value
    width: Value
    first: Value
    row_stride: Value
    pixel_stride: Value

    def corners(self, x: Value, y: Value) -> list[tuple[Value, Value]]:
        """The offset and weight of each pixel around a position. One outside the map has the offset `_OUTSIDE`."""
        columns = _neighbours(x, self.width, self.pixel_stride)
        return [
            ((row_inside & inside).choose(self.first + row + column, _OUTSIDE), row_weight * weight)
            for row, row_inside, row_weight in _neighbours(y, self.height, self.row_stride)
            for column, inside, weight in columns
        ]


def _neighbours(position: Value, size: Value, stride: Value) -> list[tuple[Value, Value, Value]]:
    """The offset of each, whether it is inside, and its weight."""
    position = (position > -2).choose(position, -2).at_most(_FAR)
    whole, one = position.intrinsic("floor"), position.code.value(1, F32)
    taps = [(whole, one - (position - whole)), (whole + 1, position - whole)]
    return [
        (convert(each.converted("fptosi", I32), I64) * stride, (each >= 0) & (each < size), weight)
        for each, weight in taps
    ]


def pixel_at(image: Pointer, offset: Value, span: Span) -> Value:
    assert isinstance(image.code, KernelCode)
    pixel = (image + offset).unless(offset.compare("==", _OUTSIDE), image.code.pointer("zeros", image.dtype))
    return convert(pixel.load(span), F32)


def _add_pixel(total: Value, image: Pointer, offset: Value, weight: Value, span: Span) -> Value:
    return pixel_at(image, offset, span).times_plus(weight, total)


def arithmetic_of(code: KernelCode) -> Arithmetic:
    return Arithmetic(
        lambda number: code.value(number, F32),
        lambda x: x.intrinsic("floor"),
        lambda x: x.intrinsic("rint"),
        Value.__truediv__,
        Value.choose,
    )


def map_arguments(x: Strided, widest_span: int) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {"x": x, "channels": x.shape[1], "zeros": np.zeros(widest_span, x.dtype)}
    for axis, (size, stride) in enumerate(zip(x.shape[2:], x.strides[2:], strict=True)):
        arguments |= {f"size{axis}": size, f"stride{axis}": stride}
    return arguments


def map_size(code: KernelCode, axis: int) -> Value:
    return convert(code.number(f"size{axis}"), F32)


def weighted_offsets(code: KernelCode, axes: Sequence[Sequence[Tap]]) -> list[tuple[Value, Value]]:
    """For each way to take one tap from every axis."""
    scaled = [
        [tap._replace(index=tap.index.converted("fptosi", I64) * code.number(f"stride{axis}")) for tap in taps]
        for axis, taps in enumerate(axes)
    ]
    return [
        (
            reduce(Value.__and__, insides).choose(reduce(Value.__add__, offsets), _OUTSIDE),
            reduce(Value.__mul__, weights),
        )
        for offsets, insides, weights in (zip(*taps, strict=True) for taps in itertools.product(*scaled))
    ]


def my_rows(code: KernelCode) -> Iterator[tuple[Value, Value]]:
    """This task's share of all the outers' rows."""
    rows = code.number("rows")
    first, end = code.share(code.number("outers") * rows)
    for outer in code.range(first // rows, (end + rows - 1) // rows):
        for row in code.range((first - outer * rows).at_least(0), (end - outer * rows).at_most(rows)):
            yield outer, row


@dataclass(frozen=True)
class Grid:
    core: GridSample
    dtype: np.dtype
    channels: int | None
    rank: int
    grid: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        sizes = [map_size(code, axis) for axis in range(self.rank)]
        for outer, row in my_rows(code):
            image = code.pointer("x", self.dtype) + code.pointer("x.outers")[outer]
            units = self.grid.at(code, outer, row)
            axes = [self._taps(code, units[self.rank - 1 - axis], size) for axis, size in enumerate(sizes)]
            pixels = weighted_offsets(code, axes)
            for lane, span in code.spans(code.size("channels", self.channels), 2 * code.isa.lanes):
                total = code.value(0, F32)
                for offset, weight in pixels:
                    total = _add_pixel(total, image + lane, offset, weight, span)
                self.epilogue.along(code, outer, lane, span).row(row, total)

    def _taps(self, code: KernelCode, unit: Value, size: Value) -> list[Tap]:
        a, position = arithmetic_of(code), grid_position(self.core, convert(unit, F32), size)
        return grid_taps(a, self.core, a.at_most(a.at_least(position, -_FAR), _FAR), size)


def _launch_grid(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (count, channels, *sizes), (x, grid) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, GridSample) and x and grid
    arguments = map_arguments(x, 2 * machine.isa.lanes)
    arguments |= {"x.outers": offsets_along(x, 0, 1), "outers": count, "rows": math.prod(sizes)}
    kernel = Grid(
        core,
        x.dtype,
        fixed_or_none(channels),
        len(sizes),
        bind("grid", grid, 1, arguments),
        Epilogue.bound(placed, channels_last, 1, arguments),
    )
    taps = (4 if core.mode == "cubic" else 2) ** len(sizes)
    cycles = count * math.prod(sizes) * (taps // 4) * (30 + 6 * channels / machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(count * math.prod(sizes), cycles), cycles)]


def _grid_needs(layer: Layer) -> Needs:
    channels = 1 - len(layer.shape)
    return Needs(channels, (Need(channels), Need(-1)))


@dataclass(frozen=True)
class Deformable:
    """An outer is one head of one image, and a row is a query."""

    dtype: np.dtype
    depth: int
    points: int
    """Over all the levels."""
    is_centred: bool
    locations: Access
    weights: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        offsets, weights = code.stack(I64, 4 * self.points), code.stack(F32, 4 * self.points)
        for outer, row in my_rows(code):
            self._find_corners(code, outer, row, offsets, weights)
            head = code.pointer("value", self.dtype) + code.pointer("value.outers")[outer]
            for lane, span in code.spans(self.depth, 2 * code.isa.lanes):
                totals = [Variable(code.value(0, F32).spread(span.width)) for _ in range(4)]
                for point in code.range(self.points):
                    for corner, total in enumerate(totals):
                        at = point + corner * self.points
                        total.set(_add_pixel(total.get(), head + lane, offsets[at], weights[at], span))
                self.epilogue.along(code, outer, lane, span).row(row, reduce(Value.__add__, (t.get() for t in totals)))

    def _find_corners(self, code: KernelCode, outer: Value, row: Value, offsets: Pointer, weights: Pointer) -> None:
        """For a vector of points at a time."""
        for point, span in code.spans(self.points, code.isa.lanes):
            pairs = convert((self.locations.at(code, outer, row) + point * 2).load(Span(2 * span.width)), F32)
            pairs = pairs * 0.5 + 0.5 if self.is_centred else pairs
            attention = convert((self.weights.at(code, outer, row) + point).load(span), F32)
            height, width = ((code.pointer(name, F32) + point).load(span) for name in ("heights", "widths"))
            first, row_stride = ((code.pointer(name) + point).load(span) for name in ("firsts", "row_strides"))
            x, y = (pairs.lanes(range(i, pairs.width, 2)) * size - 0.5 for i, size in enumerate((width, height)))
            corners = _Map(height, width, first, row_stride, code.number("stride")).corners(x, y)
            for corner, (offset, weight) in enumerate(corners):
                (offsets + point + corner * self.points).store(offset)
                (weights + point + corner * self.points).store(weight * attention)


def _launch_deformable(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (count, queries, heads, depth) = placed.layer.core, placed.layer.shape
    value, locations, weights = placed.inputs
    assert isinstance(core, DeformableAttention) and value and locations and weights

    depth = int(depth)

    def by_head(place: Strided) -> Strided:
        return place.transposed([0, 2, 1, len(place.shape) - 1])

    arguments: dict[str, Argument] = {
        "value": value,
        "value.outers": offsets_along(by_head(value), 0, 2),
        "stride": value.strides[1],
    }
    points = [level for level in core.levels for _ in range(weights.shape[-1])]
    heights, widths, starts = map(joined, zip(*points, strict=True))
    arguments |= {"heights": heights.astype(F32), "widths": widths.astype(F32)}
    arguments |= {"firsts": starts * value.strides[1], "row_strides": widths * value.strides[1]}
    arguments |= {"outers": count * heads, "rows": queries, "zeros": np.zeros(depth, value.dtype)}
    kernel = Deformable(
        value.dtype,
        depth,
        len(points),
        core.is_centred,
        bind("locations", by_head(locations), 2, arguments),
        bind("weights", by_head(weights), 2, arguments),
        Epilogue.bound(placed, by_head, 2, arguments),
    )
    cycles = math.prod(weights.shape) * (10 + 6 * depth / machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(count * heads * queries, cycles), cycles)]


GRID_GENERATOR = KernelGenerator(_grid_needs, only_tactic("grid_sample"), _launch_grid)
DEFORMABLE_GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(-1), Need(dense=True), Need(dense=True))),
    only_tactic("deformable"),
    _launch_deformable,
)
