"""Running sums. A program scans a few lines one block at a time, and carries their totals on."""

from halfstep.backends.cuda.formulas import finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk
from halfstep.backends.cuda.values import ACROSS, DOWN, call
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.layers.kinds import CumulativeSum
from halfstep.layers.tensor import F32, FLOATS

_TILE = 2048
_LINES_ABREAST = 32
_MOST_TERMS_IF_FREE = 512  # A length that is a term may well be short.


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape, (x,) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, CumulativeSum) and x
    source, (before, length, after) = Source("cumulative_sum", machine, placed.places), shape
    abreast = min(power_of_two(after), _LINES_ABREAST)
    terms = min(power_of_two(length), _TILE // abreast, _TILE if is_fixed(length) else _MOST_TERMS_IF_FREE)
    height, dtype = _TILE // terms, F32 if x.dtype in FLOATS else x.dtype
    lines = block_walk(source, source.program * height, height, (0, 2), source.count(before * after, after), DOWN)

    carried = source.full(0, dtype, (height, 1))
    with source.repeat(divide_up(length, terms)) as step:
        ahead = block_walk(source, step * terms, terms, (1,), source.size_value(length), ACROSS)
        position = source.let(source.size_value(length) - 1 - ahead.position) if core.reverse else ahead.position
        tile = Tile(source, shape, (lines, Walk(position, (1,), ahead.mask)))
        if core.exclusive:
            values = tile.load_whole(x, x.strides[1] if core.reverse else -x.strides[1], ahead.position > 0)
        else:
            values = tile.load_whole(x)
        values = source.let(values.converted(dtype))
        finish(tile, placed, source.let(carried + call("tl.cumsum", values, 1)))
        source.increase(carried, call("hs.row_sum", values))
    return [source.launch(divide_up(before * after, height))]


GENERATOR = KernelGenerator(lambda layer: Needs(None, (Need(),)), only_tactic("cumulative_sum"), _launches)
