"""Resizing and padding by tables of taps."""

import math

from halfstep.backends.cuda.formulas import converted, finish, outputs_of
from halfstep.backends.cuda.kernels.planner import Planner, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import digits, flat_tile, sum_of, without_axes
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.layers.kinds import Resample
from halfstep.layers.tensor import F32

_MOST_UNROLLED = 8


def _launches(placed: PlacedLayer, tactic: str, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    x, *tables = filter(None, placed.inputs)
    assert isinstance(core, Resample)
    source = Source("resize", machine, placed.places)
    tile, block, programs = flat_tile(source, shape, outputs_of(placed)[0].order, 8)

    def entries(chosen: list[Strided], taps: list[str]) -> list[str]:
        values = []
        for axis, table, tap in zip(core.axes, chosen, taps, strict=True):
            along = table.with_axes(shape, [table.strides[0] * (each == axis) for each in range(len(shape))])
            values.append(tile.load_whole(along, f"{tap} * {table.strides[1]}"))
        return values

    def seen(taps: list[str]) -> str:
        spots = zip(core.axes, entries(tables[::2], taps), strict=True)
        return tile.load_whole(without_axes(x, shape, core.axes), sum_of(f"{i} * {x.strides[a]}" for a, i in spots))

    if core.nearest:
        finish(tile, placed, seen(["0"] * len(core.axes)), x.dtype)
        return [source.launch(programs)]
    counts, total = [table.shape[1] for table in tables[::2]], source.full(0, F32, (block,))
    with source.repeat(math.prod(counts), unrolled=math.prod(counts) <= _MOST_UNROLLED) as tap:
        taps = digits(tap, counts)
        value, weight = converted(seen(taps), x.dtype, F32), " * ".join(entries(tables[1::2], taps))
        source.line(f"{total} = tl.fma({value}, {weight}, {total})")
    finish(tile, placed, total)
    return [source.launch(programs)]


PLANNER = Planner(lambda layer: Needs(None, (Need(),) * len(layer.inputs)), only_tactic("resize"), _launches)
