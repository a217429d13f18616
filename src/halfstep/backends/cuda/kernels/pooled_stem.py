"""A stem and the max pooling after it in one kernel. The stem's results are never stored.

Each row of a tile goes down a band of one column of the pooled image, and the sums of each of the pool's taps are one
GEMM. The stem's epilogue never falls as its sum rises, so it is applied only to the highest.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from halfstep.backends.cuda.formula_facts import FormulaFacts
from halfstep.backends.cuda.formulas import Rendering, finish
from halfstep.backends.cuda.kernels import stem
from halfstep.backends.cuda.kernels.chain import Link
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.gemm_inputs import Packing, inputs_of
from halfstep.backends.cuda.kernels.gemm_operands import right_loader
from halfstep.backends.cuda.launch import Launch, Machine, common_factor, power_of_two
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, digits
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, call, literal, maximum
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import divide_up, is_fixed
from halfstep.ir.sizes.terms import same
from halfstep.layers.kinds import Pool, identity_for

_WIDEST = 64
_MOST_RUN_BYTES = 64
_ROWS = 64


class PoolTiling(NamedTuple):
    band: int
    """The pooled rows that a program goes down."""
    stages: int

    @property
    def name(self) -> str:
        return f"chain_pool_{self.band}_s{self.stages}"


def pool_tilings(first: PlacedLayer, second: PlacedLayer, machine: Machine) -> list[PoolTiling]:
    layer, pool = first.layer, second.layer.core
    assert isinstance(pool, Pool)
    if not stem.is_stem(layer) or len(layer.shape) != 4 or len(layer.outputs) > 1:
        return []
    window, dot = pool.window, Dot.of(layer.inputs, machine)
    # Every window holds a pixel, which is as good as the padding if that is the lowest value.
    axes = zip(window.pads, window.kernel, strict=True)
    is_plain = pool.op == "max" and max(window.dilations) == 1 and all(is_fixed(*p) and max(p) < k for p, k in axes)
    is_plain = is_plain and pool.fill <= identity_for("max", layer.outputs[0].dtype)
    is_narrow = layer.shape[1] <= _WIDEST and stem.run_length(layer) * dot.dtype.itemsize <= _MOST_RUN_BYTES
    by_channel = all(same(each.broadcast(layer.shape).strides[2:], (0, 0)) for each in first.operands)
    is_rising = by_channel and FormulaFacts(layer.epilogue, first.operands).is_rising(layer.epilogue.results[0])
    fits = window.strides[0] <= window.kernel[0] <= 2 * window.strides[0] and not dot.fp32_precision
    return (
        [PoolTiling(7, 3), PoolTiling(14, 2), PoolTiling(2, 3)] if is_plain and is_narrow and is_rising and fits else []
    )


def pooled_stem_launch(tiling: PoolTiling, machine: Machine, links: Sequence[Link]) -> Launch:
    (convolution, staged), pool = (links[0].placed, links[0].staged), links[1].placed
    assert staged and isinstance(pool.layer.core, Pool)
    inputs, dot = inputs_of(convolution, machine, Packing(), staged), Dot.of(convolution.layer.inputs, machine)
    source = Source("pooled_stem", machine, [*convolution.places, *pool.places, inputs.a])
    let, window, (count, channels, height, width) = source.let, pool.layer.core.window, pool.layer.shape
    (tall, wide), stride = window.kernel, window.strides[0]
    columns, run = max(power_of_two(channels), 16), inputs.a.shape[-1]
    depth = max(power_of_two(run), dot.least_depth)

    sizes = count, divide_up(height, tiling.band), width
    total_count = source.count(math.prod(sizes))
    items = block_walk(source, source.program * _ROWS, _ROWS, (), total_count, DOWN)
    last = let(call("tl.minimum", items.position, total_count - 1))
    sample, band, x = (let(each + last * 0) for each in digits(source, last, sizes))
    across = block_walk(source, 0, columns, [1], channels, ACROSS)
    along = block_walk(source, 0, depth, (), run, ACROSS)
    _, sample_step, *steps, _ = map(source.size, inputs.a.strides)
    origin = let(source.pointer(inputs.a) + sample * sample_step)
    alignment = math.gcd(
        16, common_factor(inputs.a.offset, *inputs.a.strides[:-1], *staged.taps.steps) * dot.dtype.itemsize
    )
    kernel_rows = range(inputs.depth // run)
    row_weights = (
        replace(inputs, b=inputs.b.sliced([range(1), range(channels), range(at * run, (at + 1) * run)]))
        for at in kernel_rows
    )
    weights = [
        right_loader(each, Walk(literal(0), (0,)), source, literal(0), (columns, depth))(literal(0))
        for each in row_weights
    ]

    def nearest(axis: int, output: Value, tap: Value) -> Value:
        position = output * window.strides[axis] + (tap - window.pads[axis][0])
        within = call("tl.minimum", call("tl.maximum", position, 0), source.size(convolution.layer.shape[2 + axis] - 1))
        return within * steps[axis]

    lowest = source.full(identity_for("max", dot.sum_dtype), dot.sum_dtype, (_ROWS, columns))
    highest, in_next = let(lowest), let(lowest)
    shared = tall - stride
    with source.repeat((tiling.band * stride + shared) * wide) as step:
        row = let(step // wide)
        corner = let(origin + (nearest(0, band * tiling.band, row) + nearest(1, x, step % wide)))
        total = source.full(0, dot.sum_dtype, (_ROWS, columns))
        for at, b in zip(kernel_rows, weights, strict=True):
            address = corner + source.size(at * staged.taps.steps[0]) + along.position
            a = source.load(call("tl.multiple_of", address, [1, alignment]), along.mask, 0)
            total = let(dot.multiply_add(a, b, total))
        source.assign(highest, maximum(highest, total))
        done = let((row + stride - shared) // stride - 1)  # The window that this row is the last of, if any is.
        if shared:
            with source.when((row >= stride) & (row % stride < shared)):
                source.assign(in_next, maximum(in_next, total))
        with source.when(
            (step % wide).equals(wide - 1) & (row >= tall - 1) & ((row + 1 + stride - shared) % stride).equals(0)
        ):
            y = let(band * tiling.band + done)
            walks = Walk(sample, (0,), items.mask), Walk(y, (2,), let(y < source.size(height))), Walk(x, (3,)), across
            _finish(Tile(source, pool.layer.shape, walks), links, highest, inputs.correction)
            source.assign(highest, in_next)
            source.assign(in_next, lowest)
    return source.launch(divide_up(math.prod(sizes), _ROWS), 4, tiling.stages, through_l1=True)


def _finish(tile: Tile, links: Sequence[Link], sums: Value, correction: Strided | None) -> None:
    source, (convolution, pool) = tile.source, (each.placed for each in links)
    sums = source.let(sums + tile.load(correction)) if correction else sums
    source.ticket_shift = links[0].ticket_shift
    (result,) = Rendering(source, convolution.layer.epilogue, convolution.operands, tile.load, tile.masks).results(sums)
    source.ticket_shift = 0
    finish(tile, pool, result)
