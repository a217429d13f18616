"""Deformable attention. A tile is of one head's points, by its queries, by its channels.

Each point's position is worked out once for all the channels that a thread holds, and neighbouring queries of a
head, which read neighbouring pixels, share an SM's cache.
"""

import itertools

import numpy as np

from halfstep.backends.cuda.formulas import finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator
from halfstep.backends.cuda.launch import Launch, Machine, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, without_axes
from halfstep.backends.cuda.values import ACROSS, DOWN, Spread, Value, all_of, call, fma
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.kinds import DeformableAttention
from halfstep.layers.tensor import F32, I32

_MOST_CHANNELS = 64
_POINTS, _QUERIES, _CHANNELS = np.s_[:, None, None], np.s_[None, :, None], np.s_[None, None, :]
_WARPS = 8
_TACTICS = {f"deformable_p{points}_x{held}": (points, held) for points, held in ((4, 16), (4, 8), (1, 8), (2, 16))}
"""The most points that neighbouring threads take, and the values that each thread holds."""


def _launches(placed: PlacedLayer, tactic: tuple[int, int], machine: Machine) -> list[Launch]:
    core, shape, (most_points, held) = placed.layer.core, placed.layer.shape, tactic
    value, locations, weights = placed.inputs
    assert isinstance(core, DeformableAttention) and value and locations and weights
    source = Source("deformable_attention", machine, placed.places)
    (samples, queries, heads, depth), points = shape, weights.shape[4]
    abreast, width = min(power_of_two(points), most_points), min(power_of_two(depth), _MOST_CHANNELS)
    height, panels = 32 * _WARPS * held // (abreast * width), divide_up(depth, width)
    strips, strip = divide_up(queries, height), source.program // source.size(panels)
    head = Walk(source.let(strip // source.size(strips)), (0, 2))

    def tile_of(down: Spread, across: Spread) -> Tile:
        rows = block_walk(source, strip % source.size(strips) * height, height, [1], queries, down)
        columns = block_walk(source, source.program % source.size(panels) * width, width, [3], depth, across)
        return Tile(source, shape, (head, rows, columns))

    tile, total = tile_of(_QUERIES, _CHANNELS), source.full(0, F32, (abreast, height, width))
    pixels = source.let(tile.address(without_axes(value, shape, [1])))
    with source.repeat(divide_up(points, abreast)) as step:
        point = block_walk(source, step * abreast, abreast, [3], points, _POINTS)
        of_points = Tile(source, (samples, queries, heads, points), (head, tile.walks[1], point))

        def of_level(place: Strided, level: int, shift: int = 0) -> Value:
            strides = (*place.strides[:3], place.strides[4])
            at_level = place.with_axes(of_points.shape, strides)
            return of_points.load_whole(at_level, level * place.strides[3] + shift).converted(F32)

        for level, (rows, columns, start) in enumerate(core.levels):
            xs, ys = (
                _neighbours(source, of_level(locations, level, axis * locations.strides[5]), size, core.is_centred)
                for axis, size in enumerate((columns, rows))
            )
            weight, pitch = of_level(weights, level), value.strides[1]
            for (y, has_y, down), (x, has_x, across) in itertools.product(ys, xs):
                offset = source.index(y * source.size(columns) + x + source.size(start)) * source.size(pitch)
                pixel = source.load(pixels + offset, all_of([has_x, has_y, point.mask, tile.walks[2].mask]), 0)
                source.assign(total, fma(pixel.converted(F32), across * (down * weight), total))
    finish(tile_of(DOWN, ACROSS), placed, source.let(call("tl.sum", total, 0)))
    return [source.launch(samples * heads * strips * panels, _WARPS)]


def _neighbours(source: Source, location: Value, size: int, is_centred: bool) -> list[tuple[Value, Value, Value]]:
    """The two pixels around a position along an axis: each one's index, whether it exists, and its share."""
    unit = fma(location, 0.5, 0.5) if is_centred else location
    position = source.let(fma(unit, source.size(size * 1.0), -0.5))
    low = source.let(call("tl.floor", position))
    index, share = source.let(low.to(I32)), source.let(position - low)
    end = source.size(size * 1.0)
    return [
        (index, source.let((low >= 0) & (low < end)), source.let(1.0 - share)),
        (source.let(index + 1), source.let((low >= -1) & (low + 1.0 < end)), share),
    ]


GENERATOR = KernelGenerator(
    lambda layer: Needs(-1, (Need(-1), Need(), Need())), lambda layer, machine: _TACTICS, _launches
)
