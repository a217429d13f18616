"""Layers that are all epilogue, and copies. Tensors may lie in any order."""

import math

from halfstep.backends.cuda.formulas import finish, outputs_of
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.kernels.rows import launch_by_rows
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.routing import RoutedLayer
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, block_walk, flat_tile
from halfstep.backends.cuda.values import ACROSS, DOWN, sum_of
from halfstep.backends.layout import Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.graph import Shape
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.ir.sizes.terms import is_one, same

_TRANSPOSED_TILE = 1024
_WIDEST_TRANSPOSED = 32


def elementwise_launch(placed: PlacedLayer, machine: Machine, *shares: Strided) -> Launch:
    """The layer's core, if it has one, is the sum of `shares`."""
    if isinstance(placed, RoutedLayer):
        return launch_by_rows(placed, machine)
    places = [*filter(None, [*shares, *placed.operands, *placed.outputs])]
    shape, source = placed.layer.shape, Source("elementwise", machine, places)
    order = outputs_of(placed)[0].order
    size = math.prod(shape)
    full = [place.broadcast(shape) for place in places if same(math.prod(place.shape), size) and not is_one(size)]
    across = next((place.order[-1] for place in full if place.order[-1] != order[-1]), None)
    if across is None:
        narrowest = min(place.dtype.itemsize for place in full or places)
        tile, _, programs = flat_tile(source, shape, order, max(16 // narrowest, 4))
    else:
        tile, programs = _transposing_tile(source, shape, order, across)
    finish(tile, placed, source.let(sum_of(map(tile.load, shares))) if shares else None)
    return source.launch(programs)


def _transposing_tile(source: Source, shape: Shape, order: Shape, across: int) -> tuple[Tile, int]:
    """A block that is contiguous along `across` in some tensors, and along the last of `order` in others."""
    width = shape[order[-1]]
    height, columns = math.prod(shape[axis] for axis in order[:-1]), min(power_of_two(width), _WIDEST_TRANSPOSED)
    rows, strips = _TRANSPOSED_TILE // columns, divide_up(width, columns)
    outer = (*(axis for axis in order[:-1] if axis != across), across)
    count = source.count(height, shape[across])
    walks = (
        block_walk(source, source.program // source.size(strips) * rows, rows, outer, count, DOWN),
        block_walk(source, source.program % source.size(strips) * columns, columns, order[-1:], width, ACROSS),
    )
    return Tile(source, shape, walks), divide_up(height, rows) * strips


GENERATOR = KernelGenerator(
    lambda layer: Needs(None, ()),
    only_tactic("elementwise"),
    lambda placed, _, machine: [elementwise_launch(placed, machine)],
)
