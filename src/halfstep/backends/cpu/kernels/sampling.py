"""GridSample and deformable attention. A position outside the map, or NaN, reads a row of zeros."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, bind
from halfstep.backends.cpu.kernels.planner import Planner, only_tactic
from halfstep.backends.cpu.launch import Argument, KernelCode, Launch, Machine, channels_last, offsets_along
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import DeformableAttention, GridSample
from halfstep.layers.tensor import F32, I64


class _Map(NamedTuple):
    corner: Pointer
    height: Value
    width: Value
    row_stride: Value
    pixel_stride: Value
    zeros: Pointer

    def corners(self, x: Value, y: Value, nearest: bool) -> list[tuple[Pointer, Value]]:
        """The pixels around a position, and their weights."""
        columns = _neighbours(x, self.width, self.pixel_stride, nearest)
        return [
            (self.zeros.unless(row_inside & inside, self.corner + (row + column)), row_weight * weight)
            for row, row_inside, row_weight in _neighbours(y, self.height, self.row_stride, nearest)
            for column, inside, weight in columns
        ]


def _neighbours(position: Value, size: Value, stride: Value, nearest: bool) -> list[tuple[Value, Value, Value]]:
    """The offset of each, whether it is inside, and its weight."""
    position = (position > -2).choose(position, -2).at_most(2.0**30)
    whole = position.intrinsic("rint" if nearest else "floor")
    index, one = whole.converted("fptosi", I64), position.code.value(1, F32)
    taps = [(index, one)] if nearest else [(index, one - (position - whole)), (index + 1, position - whole)]
    return [(each * stride, (each >= 0) & (each < size), weight) for each, weight in taps]


def _add_pixels(total: Value, pixels: list[tuple[Pointer, Value]], lane: Value, span: Span) -> Value:
    for pixel, weight in pixels:
        total = convert((pixel + lane).load(span), F32).times_plus(weight, total)
    return total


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
        sizes = [code.number(name) for name in ("height", "width", "row_stride", "pixel_stride")]
        for outer, row in _my_rows(code):
            corner = code.pointer("x", self.dtype) + code.pointer("x.outers")[outer]
            image, unit = _Map(corner, *sizes, code.pointer("zeros", self.dtype)), self.grid.at(code, outer, row)  # type: ignore[call-arg, arg-type]
            x, y = (
                self._position(convert(unit[index], F32), size)
                for index, size in enumerate((image.width, image.height))
            )
            pixels = image.corners(x, y, self.core.nearest)
            for lane, span in code.spans(self.channels, 2 * code.isa.lanes):
                self.epilogue.along(code, outer, lane, span).row(
                    row, _add_pixels(code.value(0, F32), pixels, lane, span)
                )

    def _position(self, unit: Value, count: Value) -> Value:
        size = convert(count, F32)
        position = (unit + 1) * ((size - 1) * 0.5) if self.core.align_corners else ((unit + 1) * size - 1) * 0.5
        return position.at_least(0).at_most(size - 1) if self.core.padding == "border" else position


def _launch_grid(placed: PlacedLayer, tactic: str, machine: Machine) -> Launch:
    core, (count, channels, *sizes), (x, grid) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, GridSample) and x and grid
    arguments: dict[str, Argument] = {"x": x, "x.outers": offsets_along(x, 0, 1), "zeros": np.zeros(channels, x.dtype)}
    arguments |= dict(zip(("height", "width", "row_stride", "pixel_stride"), x.shape[2:] + x.strides[2:], strict=True))
    arguments |= {"outers": count, "rows": math.prod(sizes)}
    kernel = Grid(
        core, x.dtype, channels, bind("grid", grid, 1, arguments), Epilogue.bound(placed, channels_last, 1, arguments)
    )
    cycles = count * math.prod(sizes) * (30 + 6 * channels / machine.isa.lanes)
    return Launch(kernel, arguments, machine.tasks_for(count * math.prod(sizes), cycles), cycles)


@dataclass(frozen=True)
class Deformable:
    """An outer is one head of one image, and a row is a query."""

    dtype: np.dtype
    depth: int
    locations: Access
    weights: Access
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        stride, points = code.number("stride"), code.number("points")
        for outer, row in _my_rows(code):
            head = code.pointer("value", self.dtype) + code.pointer("value.outers")[outer]
            locations, weights = self.locations.at(code, outer, row), self.weights.at(code, outer, row)
            for lane, span in code.spans(self.depth, 4 * code.isa.lanes):
                total = Variable(code.value(0, F32).spread(span.width))
                for level in code.range(code.number("levels")):
                    height, width, start = (code.pointer("level_table")[level * 3 + index] for index in range(3))
                    image = _Map(
                        head + start * stride, height, width, width * stride, stride, code.pointer("zeros", self.dtype)
                    )
                    for point in code.range(level * points, level * points + points):
                        x, y = (
                            convert(locations[point * 2 + i], F32) * convert(size, F32) - 0.5
                            for i, size in enumerate((width, height))
                        )
                        sample = _add_pixels(code.value(0, F32), image.corners(x, y, False), lane, span)
                        total.set(sample.times_plus(convert(weights[point], F32), total.get()))
                self.epilogue.along(code, outer, lane, span).row(row, total.get())


def _launch_deformable(placed: PlacedLayer, tactic: str, machine: Machine) -> Launch:
    core, (count, queries, heads, depth) = placed.layer.core, placed.layer.shape
    value, locations, weights = placed.inputs
    assert isinstance(core, DeformableAttention) and value and locations and weights

    def by_head(place: Strided) -> Strided:
        return place.transposed([0, 2, 1, len(place.shape) - 1])

    arguments: dict[str, Argument] = {
        "value": value,
        "value.outers": offsets_along(by_head(value), 0, 2),
        "stride": value.strides[1],
    }
    arguments |= {"levels": len(core.levels), "level_table": np.array(core.levels, I64), "points": weights.shape[-1]}
    arguments |= {"outers": count * heads, "rows": queries, "zeros": np.zeros(depth, value.dtype)}
    kernel = Deformable(
        value.dtype,
        depth,
        bind("locations", by_head(locations), 2, arguments),
        bind("weights", by_head(weights), 2, arguments),
        Epilogue.bound(placed, by_head, 2, arguments),
    )
    cycles = math.prod(weights.shape) * (30 + 6 * depth / machine.isa.lanes)
    return Launch(kernel, arguments, machine.tasks_for(count * heads * queries, cycles), cycles)


GRID_PLANNER = Planner(lambda layer: Needs(-3, (Need(-3), Need(-1))), only_tactic("grid_sample"), _launch_grid)
DEFORMABLE_PLANNER = Planner(
    lambda layer: Needs(-1, (Need(-1), Need(dense=True), Need(dense=True))),
    only_tactic("deformable"),
    _launch_deformable,
)
