"""RoiAlign. A program takes some channels of one bin, so all its lanes visit the same samples.

A bad batch index reads the first image and sets the layer's status.
"""

import math

from halfstep.backends.cuda.formulas import finish
from halfstep.backends.cuda.kernels.generator import KernelGenerator, only_tactic
from halfstep.backends.cuda.kernels.sampling import arithmetic_of, real_size, weighted_pixels
from halfstep.backends.cuda.launch import Launch, Machine, Status, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, without_axes
from halfstep.backends.cuda.values import Value, cast, fma, literal, maximum, where
from halfstep.backends.interpolation import Bin, pooling_result, pooling_start
from halfstep.backends.layout import Need, Needs, PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up, upper_bound
from halfstep.layers.kinds import RoiAlign
from halfstep.layers.tensor import F32, I32

_WARP, _MOST_CHANNELS = 32, 256


def _launches(placed: PlacedLayer, tactic: None, machine: Machine) -> list[Launch]:
    core, shape, (x, boxes, images) = placed.layer.core, placed.layer.shape, placed.inputs
    assert isinstance(core, RoiAlign) and x and boxes and images
    source = Source("roi_align", machine, placed.places)
    block = max(_WARP, power_of_two(min(upper_bound(shape[1]), _MOST_CHANNELS)))
    blocks, a = divide_up(shape[1], block), arithmetic_of(source)
    bins = Walk(source.let(source.program // source.size(blocks)), (0, 2, 3))
    tile = Tile(
        source, shape, (bins, block_walk(source, source.program % source.size(blocks) * block, block, [1], shape[1]))
    )

    def of_box(place: Strided, shift: int = 0) -> Value:
        return source.load(tile.address(place.with_axes(shape, (place.strides[0], 0, 0, 0))) + source.size(shift), None)

    index = of_box(images)
    is_inside = source.let((index >= 0) & (index < source.size(x.shape[0])))
    source.store(source.pointer(Strided(Status(I32, 1), 0, (), ())), literal(1), ~is_inside)
    image = source.let(source.index(where(is_inside, index, 0).to(I32)) * source.size(x.strides[0]))
    left, top, right, bottom = (of_box(boxes, each * boxes.strides[1]).converted(F32) for each in range(4))
    rows, columns = (
        Bin.of(a, core, edges, cast(tile.coordinate(axis), F32), shape[axis], real_size(source, x.shape[axis]))
        for axis, edges in ((2, (top, bottom)), (3, (left, right)))
    )

    total = source.let(source.full(0, F32, (block,)) + pooling_start(a, core, rows, columns))
    with source.loop(core.sampling_ratio or rows.visits.to(I32)) as down:
        row_taps = rows.taps(a, cast(down, F32))
        with source.loop(core.sampling_ratio or columns.visits.to(I32)) as across:
            axes = row_taps, columns.taps(a, cast(across, F32))
            for pixel, weight in weighted_pixels(tile, without_axes(x, shape, (0, 2, 3)), axes, x.strides[2:], image):
                source.assign(
                    total, fma(pixel, weight, total) if core.mode == "avg" else maximum(total, pixel * weight)
                )
    finish(tile, placed, source.let(pooling_result(a, core, rows, columns, total)))
    return [source.launch(math.prod((shape[0], *shape[2:])) * blocks, warps=1)]


GENERATOR = KernelGenerator(lambda layer: Needs(-3, (Need(-3), Need(), Need())), only_tactic("roi_align"), _launches)
