"""Reading maps at computed positions, as grid sampling does."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, channel_axis, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, flat_tile, without_axes
from halfstep.backends.cuda.values import Value, all_of, call, cast, fma, sum_of, where
from halfstep.backends.interpolation import Arithmetic, Tap, grid_position, grid_taps
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import GridSample
from halfstep.layers.tensor import F32, I32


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


GENERATOR = KernelGenerator(
    lambda layer: Needs(channel_axis(layer), (Need(channel_axis(layer)), Need())),
    only_tactic("grid_sample"),
    _grid_launches,
)
