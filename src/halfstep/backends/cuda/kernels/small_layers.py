"""Small elementwise layers and copies, one after another in a kernel of one program.

Results pass through memory, with a barrier between the layers that depend on each other. That takes a fraction of
the time of a launch.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels.generator import Member
from halfstep.backends.cuda.launch import Launch, Machine, common_factor, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, block_walk, without_axes
from halfstep.backends.strided import Buffer
from halfstep.ir.graph import Shape
from halfstep.layers.kinds import Layer

_ELEMENTS_PER_WARP, _MOST_WARPS = 128, 32


def least_shape(layer: Layer) -> Shape:
    """Each size is a multiple of its number here."""
    return tuple(map(common_factor, layer.shape))


def small_layers_launch(members: Sequence[Member], machine: Machine) -> Launch:
    """For a call in which each layer has its `least_shape`."""
    source = Source("small_layers", machine, [place for each in members for place in each.placed.places])
    for number, level in enumerate(_levels(members)):
        if number:
            source.run("tl.debug_barrier")
        tiles = [_whole_tile(source, each) for each in level]
        renderings = [
            Rendering(source, placed.layer.epilogue, placed.operands, tile.load, tile.masks)
            for (placed, _), tile in zip(level, tiles, strict=True)
        ]
        for rendering in renderings:  # The compiler moves no load above a store.
            rendering.load_all()
        for (placed, source.ticket_shift), tile, rendering in zip(level, tiles, renderings, strict=True):
            for place, value in zip(outputs_of(placed), rendering.results(), strict=True):
                tile.store(place, value)
    largest = max(math.prod(least_shape(each.placed.layer)) for each in members)
    return source.launch(1, min(max(power_of_two(largest) // _ELEMENTS_PER_WARP, 1), _MOST_WARPS))


def _levels(members: Sequence[Member]) -> list[list[Member]]:
    """The layers of a level read only what earlier levels wrote."""
    levels: dict[int, list[Member]] = defaultdict(list)
    ready_at: dict[Buffer, int] = defaultdict(int)
    for member in members:
        level = max((ready_at[place.buffer] for place in member.placed.operands), default=0)
        levels[level].append(member)
        for place in outputs_of(member.placed):
            ready_at[place.buffer] = max(ready_at[place.buffer], level + 1)
    return [levels[level] for level in sorted(levels)]


def _whole_tile(source: Source, member: Member) -> Tile:
    layer, shape = member.placed.layer, least_shape(member.placed.layer)
    size = math.prod(shape)
    walk = block_walk(source, 0, power_of_two(size), outputs_of(member.placed)[0].order, size)
    single = [axis for axis, length in enumerate(shape) if length == 1]  # A free one has a stride, for other calls.
    return Tile(source, shape, (walk,), lambda place: without_axes(place.broadcast(layer.shape), shape, single))
