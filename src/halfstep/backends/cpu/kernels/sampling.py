"""GridSample and deformable attention. A position outside the map, or NaN, reads a row of zeros."""

import math
from collections.abc import Iterator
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
    offsets_along,
    only_tactic,
)
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import joined
from halfstep.layers.kinds import DeformableAttention, GridSample
from halfstep.layers.tensor import F32, I32, I64

_OUTSIDE = -(2**62)


class _Map(NamedTuple):
    """Of one map, or in each lane of the map that a point falls in. `first` and the strides count elements."""

    height: Value
    width: Value
    first: Value
    row_stride: Value
    pixel_stride: Value

    def corners(self, x: Value, y: Value, nearest: bool) -> list[tuple[Value, Value]]:
        """The offset and weight of each pixel around a position. One outside the map has the offset `_OUTSIDE`."""
        columns = _neighbours(x, self.width, self.pixel_stride, nearest)
        return [
            ((row_inside & inside).choose(self.first + row + column, _OUTSIDE), row_weight * weight)
            for row, row_inside, row_weight in _neighbours(y, self.height, self.row_stride, nearest)
            for column, inside, weight in columns
        ]


def _neighbours(position: Value, size: Value, stride: Value, nearest: bool) -> list[tuple[Value, Value, Value]]:
    """The offset of each, whether it is inside, and its weight."""
    position = (position > -2).choose(position, -2).at_most(2.0**30)
    whole, one = position.intrinsic("rint" if nearest else "floor"), position.code.value(1, F32)
    taps = [(whole, one)] if nearest else [(whole, one - (position - whole)), (whole + 1, position - whole)]
    return [
        (convert(each.converted("fptosi", I32), I64) * stride, (each >= 0) & (each < size), weight)
        for each, weight in taps
    ]


def _add_pixel(total: Value, image: Pointer, offset: Value, weight: Value, span: Span) -> Value:
    assert isinstance(image.code, KernelCode)
    pixel = (image + offset).unless(offset.compare("==", _OUTSIDE), image.code.pointer("zeros", image.dtype))
    return convert(pixel.load(span), F32).times_plus(weight, total)


def _my_rows(code: KernelCode) -> Iterator[tuple[Value, Value]]:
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
    channels: int
    grid: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        height, width = (convert(code.number(name), F32) for name in ("height", "width"))
        layout = _Map(height, width, code.value(0, I64), code.number("row_stride"), code.number("pixel_stride"))
        for outer, row in _my_rows(code):
            image, unit = (
                code.pointer("x", self.dtype) + code.pointer("x.outers")[outer],
                self.grid.at(code, outer, row),
            )
            x, y = (self._position(convert(unit[index], F32), size) for index, size in enumerate((width, height)))
            pixels = layout.corners(x, y, self.core.nearest)
            for lane, span in code.spans(self.channels, 2 * code.isa.lanes):
                total = code.value(0, F32)
                for offset, weight in pixels:
                    total = _add_pixel(total, image + lane, offset, weight, span)
                self.epilogue.along(code, outer, lane, span).row(row, total)

    def _position(self, unit: Value, size: Value) -> Value:
        position = (unit + 1) * ((size - 1) * 0.5) if self.core.align_corners else ((unit + 1) * size - 1) * 0.5
        return position.at_least(0).at_most(size - 1) if self.core.padding == "border" else position


def _launch_grid(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, (count, channels, *sizes), (x, grid) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, GridSample) and x and grid
    channels = int(channels)
    arguments: dict[str, Argument] = {"x": x, "x.outers": offsets_along(x, 0, 1), "zeros": np.zeros(channels, x.dtype)}
    arguments |= dict(zip(("height", "width", "row_stride", "pixel_stride"), x.shape[2:] + x.strides[2:], strict=True))
    arguments |= {"outers": count, "rows": math.prod(sizes)}
    kernel = Grid(
        core, x.dtype, channels, bind("grid", grid, 1, arguments), Epilogue.bound(placed, channels_last, 1, arguments)
    )
    cycles = count * math.prod(sizes) * (30 + 6 * channels / machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(count * math.prod(sizes), cycles), cycles)]


@dataclass(frozen=True)
class Deformable:
    """An outer is one head of one image, and a row is a query."""

    dtype: np.dtype
    depth: int
    points: int
    """Over all the levels."""
    locations: Access
    weights: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        offsets, weights = code.stack(I64, 4 * self.points), code.stack(F32, 4 * self.points)
        for outer, row in _my_rows(code):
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
            attention = convert((self.weights.at(code, outer, row) + point).load(span), F32)
            height, width = ((code.pointer(name, F32) + point).load(span) for name in ("heights", "widths"))
            first, row_stride = ((code.pointer(name) + point).load(span) for name in ("firsts", "row_strides"))
            x, y = (pairs.lanes(range(i, pairs.width, 2)) * size - 0.5 for i, size in enumerate((width, height)))
            corners = _Map(height, width, first, row_stride, code.number("stride")).corners(x, y, nearest=False)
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
        bind("locations", by_head(locations), 2, arguments),
        bind("weights", by_head(weights), 2, arguments),
        Epilogue.bound(placed, by_head, 2, arguments),
    )
    cycles = math.prod(weights.shape) * (10 + 6 * depth / machine.isa.lanes)
    return [Launch(kernel, arguments, machine.tasks_for(count * heads * queries, cycles), cycles)]


GRID_GENERATOR = KernelGenerator(
    lambda layer: Needs(-3, (Need(-3), Need(-1))), only_tactic("grid_sample"), _launch_grid
)
DEFORMABLE_GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(-1), Need(dense=True), Need(dense=True))),
    only_tactic("deformable"),
    _launch_deformable,
)
