"""Resizing and padding by tables of taps."""

import math
import operator
from dataclasses import replace
from functools import reduce

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, common_factor
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import digits, flat_tile, vector_tile, without_axes
from halfstep.backends.cuda.values import Value, fma, literal, sum_of
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import Resample
from halfstep.layers.tensor import F32

_MOST_UNROLLED = 8


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape = placed.layer.core, placed.layer.shape
    x, *tables = filter(None, placed.inputs)
    assert isinstance(core, Resample)
    source = Source("resize", machine, placed.places)
    block: tuple[int, ...]
    order = outputs_of(placed)[0].order
    width = 1 if order[-1] in core.axes else common_factor(shape[order[-1]], 16 // x.dtype.itemsize)
    if width > 1:
        tile, block, programs = vector_tile(source, shape, order, width)
    else:
        tile, length, programs = flat_tile(source, shape, order, 8)
        block = (length,)
    rows = replace(tile, walks=tile.walks[:1])

    def entries(chosen: list[Strided], taps: list[Value]) -> list[Value]:
        values = []
        for axis, table, tap in zip(core.axes, chosen, taps, strict=True):
            along = table.with_axes(shape, [table.strides[0] * (each == axis) for each in range(len(shape))])
            values.append(rows.load_whole(along, tap * source.size(table.strides[1])))
        return values

    def seen(taps: list[Value]) -> Value:
        spots = zip(core.axes, entries(tables[::2], taps), strict=True)
        shift = sum_of(at * source.size(x.strides[axis]) for axis, at in spots)
        return tile.load_whole(without_axes(x, shape, core.axes), shift)

    if core.nearest:
        finish(tile, placed, seen([literal(0)] * len(core.axes)))
        return [source.launch(programs)]
    counts, total = [table.shape[1] for table in tables[::2]], source.full(0, F32, block)
    with source.repeat(math.prod(counts), unrolled=is_fixed(*counts) and math.prod(counts) <= _MOST_UNROLLED) as tap:
        taps = digits(source, tap, counts)
        value, weight = seen(taps).converted(F32), reduce(operator.mul, entries(tables[1::2], taps))
        source.assign(total, fma(value, weight, total))
    finish(tile, placed, total)
    return [source.launch(programs)]


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),) * len(layer.inputs)), only_tactic("resize"), _launches)
