"""Reading maps at computed positions: grid sampling and deformable attention."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, channel_axis, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, flat_tile, without_axes
from halfstep.backends.cuda.values import Value, all_of, call, cast, fma, sum_of, where
from halfstep.backends.interpolation import Arithmetic, Tap, grid_position, grid_taps
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import DeformableAttention, GridSample
from halfstep.layers.tensor import F32, I32


class _Map(NamedTuple):
    """`origin` is each output's pixel (0, 0). Sizes and strides are those of x and then y."""

    tile: Tile
    origin: Strided
    sizes: tuple[int, int]
    strides: tuple[int, int]

    def pixel(self, x: Value, y: Value) -> Value:
        """The value at a whole position, and zero outside."""
        source = self.tile.source
        width, height, across, down = map(source.size, self.sizes + self.strides)
        inside = source.let((x >= 0) & (x < width) & (y >= 0) & (y < height))
        shift = source.index(x.to(I32)) * across + source.index(y.to(I32)) * down
        return self.tile.load_whole(self.origin, shift, inside).converted(F32)

    def add_bilinear(self, total: Value, x: Value, y: Value, weight: Value) -> None:
        source, sides = self.tile.source, []
        for position in (x, y):
            low = source.let(call("tl.floor", position))
            share = source.let(position - low)
            sides.append([(low, source.let(1.0 - share)), (source.let(low + 1.0), share)])
        for (column, across), (row, down) in itertools.product(*sides):
            source.assign(total, fma(self.pixel(column, row), across * down * weight, total))


def arithmetic_of(source: Source) -> Arithmetic:
    return Arithmetic(
        lambda number: source.full(number, F32),
        lambda x: source.let(call("tl.floor", x)),
        lambda x: source.let(call("hs.rint", x)),
        lambda x, y: source.let(call("tl.div_rn", x, y)),
        lambda mask, x, y: source.let(where(mask, x, y)),
    )


def real_size(source: Source, size: int) -> Value:
    return source.let(cast(source.size_value(size), F32))


def weighted_pixels(
    tile: Tile, origin: Strided, axes: Sequence[Sequence[Tap]], strides: Sequence[int], *shifts: Value
) -> Iterator[tuple[Value, Value]]:
    """For each way to take one tap from every axis."""
    source = tile.source
    scaled = [
        [Tap(*map(source.let, (source.index(index.to(I32)) * source.size(stride), *rest))) for index, *rest in taps]
        for taps, stride in zip(axes, strides, strict=True)
    ]
    for taps in itertools.product(*scaled):
        offsets, insides, weights = zip(*taps, strict=True)
        pixel = tile.load_whole(origin, sum_of((*shifts, *offsets)), all_of(insides))
        yield pixel.converted(F32), reduce(operator.mul, weights)


def _grid_launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    x, grid = placed.inputs
    assert isinstance(core, GridSample) and x and grid
    source, spatial = Source("grid_sample", machine, placed.places), range(2, len(shape))
    tile, block, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 4)
    points, axes = grid.with_axes(shape, (grid.strides[0], 0, *grid.strides[1:-1])), []
    for axis in spatial:
        unit = tile.load_whole(points, (len(shape) - 1 - axis) * grid.strides[-1]).converted(F32)
        size = real_size(source, x.shape[axis])
        axes.append(grid_taps(arithmetic_of(source), core, source.let(grid_position(core, unit, size)), size))
    total = source.full(0, F32, (block,))
    for pixel, weight in weighted_pixels(tile, without_axes(x, shape, spatial), axes, x.strides[2:]):
        source.assign(total, pixel if core.mode == "nearest" else fma(pixel, weight, total))
    finish(tile, placed, total)
    return [source.launch(programs)]


def _deformable_launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    value, locations, weights = placed.inputs
    assert isinstance(core, DeformableAttention) and value and locations and weights
    source = Source("deformable_attention", machine, placed.places)
    tile, block, programs = flat_tile(source, shape, range(4), 16 // value.dtype.itemsize)
    total, step = source.full(0, F32, (block,)), value.strides[1]

    def of_point(place: Strided, level: int, point: Value, extra: int = 0) -> Value:
        heads = place.with_axes(shape, (*place.strides[:3], 0))
        shift = point * source.size(place.strides[4]) + source.size(level * place.strides[3] + extra)
        return tile.load_whole(heads, shift).converted(F32)

    with source.repeat(weights.shape[4]) as point:
        for level, (height, width, start) in enumerate(core.levels):
            origin = without_axes(value, shape, [1])._replace(offset=value.offset + start * step)
            units = (of_point(locations, level, point, axis * locations.strides[5]) for axis in range(2))
            x, y = (source.let(fma(next(units), source.size(size * 1.0), -0.5)) for size in (width, height))
            pixels = _Map(tile, origin, (width, height), (step, width * step))
            pixels.add_bilinear(total, x, y, of_point(weights, level, point))
    finish(tile, placed, total)
    return [source.launch(programs)]


GRID_GENERATOR = KernelGenerator(
    lambda layer: Needs(channel_axis(layer), (Need(channel_axis(layer)), Need())),
    only_tactic("grid_sample"),
    _grid_launches,
)
DEFORMABLE_GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(-1), Need(), Need())), only_tactic("deformable_attention"), _deformable_launches
)
