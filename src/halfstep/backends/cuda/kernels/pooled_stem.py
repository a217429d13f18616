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
    return _PooledStem(links, tiling, machine).launch()


class _PooledStem:
    def __init__(self, links: Sequence[Link], tiling: PoolTiling, machine: Machine) -> None:
        first, self._pool, self._tiling = links[0], links[1].placed, tiling
        assert first.staged and isinstance(self._pool.layer.core, Pool)
        self._stem, self._ticket_shift, self._tap_steps = first.placed, first.ticket_shift, first.staged.taps.steps
        self._window, self._dot = self._pool.layer.core.window, Dot.of(self._stem.layer.inputs, machine)
        self._inputs = inputs = inputs_of(self._stem, machine, Packing(), first.staged)
        self._source = source = Source("pooled_stem", machine, [*self._stem.places, *self._pool.places, inputs.a])
        count, channels, height, width = self._pool.layer.shape
        self._columns, self._run = max(power_of_two(channels), 16), inputs.a.shape[-1]
        self._depth = self._dot.depth_holding(self._run)

        sizes = count, divide_up(height, tiling.band), width
        self._programs, total = divide_up(math.prod(sizes), _ROWS), source.count(math.prod(sizes))
        self._items = block_walk(source, source.program * _ROWS, _ROWS, (), total, DOWN)
        last = source.let(call("tl.minimum", self._items.position, total - 1))
        self._sample, self._band, self._x = (source.let(each + last * 0) for each in digits(source, last, sizes))
        self._across = block_walk(source, 0, self._columns, [1], channels, ACROSS)
        self._along = block_walk(source, 0, self._depth, (), self._run, ACROSS)
        _, sample_step, *self._pixel_steps, _ = map(source.size, inputs.a.strides)
        self._origin = source.let(source.pointer(inputs.a) + self._sample * sample_step)
        self._weights = [*map(self._row_of_weights, range(inputs.depth // self._run))]

    def launch(self) -> Launch:
        """A window shares its last rows with the next, so two maxima are kept."""
        source, dtype, (tall, wide) = self._source, self._dot.sum_dtype, self._window.kernel
        band, stride = self._tiling.band, self._window.strides[0]
        lowest = source.full(identity_for("max", dtype), dtype, (_ROWS, self._columns))
        highest, in_next, shared = source.let(lowest), source.let(lowest), tall - stride
        with source.repeat((band * stride + shared) * wide) as step:
            row = source.let(step // wide)
            total = self._sums(self._nearest(0, self._band * band, row) + self._nearest(1, self._x, step % wide))
            source.assign(highest, maximum(highest, total))
            done = source.let((row + stride - shared) // stride - 1)  # The window that this row ends, if it ends one.
            if shared:
                with source.when((row >= stride) & (row % stride < shared)):
                    source.assign(in_next, maximum(in_next, total))
            ends_row = (step % wide).equals(wide - 1)
            with source.when(ends_row & (row >= tall - 1) & ((row + 1 + stride - shared) % stride).equals(0)):
                self._finish(source.let(self._band * band + done), highest)
                source.assign(highest, in_next)
                source.assign(in_next, lowest)
        return source.launch(self._programs, 4, self._tiling.stages, through_l1=True)

    def _row_of_weights(self, row: int) -> Value:
        spans = [range(1), range(self._pool.layer.shape[1]), range(row * self._run, (row + 1) * self._run)]
        inputs, zero = replace(self._inputs, b=self._inputs.b.sliced(spans)), literal(0)
        return right_loader(inputs, Walk(zero, (0,)), self._source, zero, (self._columns, self._depth))(zero)

    def _nearest(self, axis: int, output: Value, tap: Value) -> Value:
        """The offset along an axis of one of the pool's taps. One in the padding is moved to the nearest pixel."""
        position = output * self._window.strides[axis] + (tap - self._window.pads[axis][0])
        last = self._source.size(self._stem.layer.shape[2 + axis] - 1)
        return call("tl.minimum", call("tl.maximum", position, 0), last) * self._pixel_steps[axis]

    def _sums(self, offset: Value) -> Value:
        """The stem's, at one pixel for each row of the tile."""
        source, dot, a = self._source, self._dot, self._inputs.a
        alignment = math.gcd(16, common_factor(a.offset, *a.strides[:-1], *self._tap_steps) * dot.dtype.itemsize)
        corner = source.let(self._origin + offset)
        total = source.full(0, dot.sum_dtype, (_ROWS, self._columns))
        for row, weights in enumerate(self._weights):
            address = corner + source.size(row * self._tap_steps[0]) + self._along.position
            runs = source.load(call("tl.multiple_of", address, [1, alignment]), self._along.mask, 0)
            total = source.let(dot.multiply_add(runs, weights, total))
        return total

    def _finish(self, y: Value, sums: Value) -> None:
        """Both layers' epilogues, for the highest sums in a row of the pooled image."""
        source, shape, correction = self._source, self._pool.layer.shape, self._inputs.correction
        samples, rows = Walk(self._sample, (0,), self._items.mask), Walk(y, (2,), source.let(y < source.size(shape[2])))
        tile = Tile(source, shape, (samples, rows, Walk(self._x, (3,)), self._across))
        sums = source.let(sums + tile.load(correction)) if correction else sums
        source.ticket_shift = self._ticket_shift
        rendering = Rendering(source, self._stem.layer.epilogue, self._stem.operands, tile.load, tile.masks)
        (result,) = rendering.results(sums)
        source.ticket_shift = 0
        finish(tile, self._pool, result)
