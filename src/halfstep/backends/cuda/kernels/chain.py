"""Two or three layers in one kernel, whose results pass from one to the next in registers.

A program takes a strip of rows through them all. The middle layer is a linear, depthwise or elementwise one, and is
computed a chunk of columns at a time. Before it may come a head, a narrow GEMM whose whole rows it holds. After it may
come a tail, a linear layer that adds up the chunks. Every value is rounded as it would be if it were stored.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels.chain_tilings import ChainTiling
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.gemm import Corner, Gemm
from halfstep.backends.cuda.kernels.gemm_inputs import Packing, inputs_of, problem_of
from halfstep.backends.cuda.kernels.gemm_operands import Loader
from halfstep.backends.cuda.kernels.gemm_tactics import order_of
from halfstep.backends.cuda.kernels.register_order import RegisterOrder
from halfstep.backends.cuda.kernels.stem import Staged
from halfstep.backends.cuda.kernels.strips import StripSums, taps_of
from halfstep.backends.cuda.kernels.tiling import Tiling
from halfstep.backends.cuda.launch import Launch, Machine
from halfstep.backends.cuda.source import Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, digits
from halfstep.backends.cuda.values import ACROSS, Mask, Value, call, literal, where
from halfstep.backends.layout import PlacedLayer
from halfstep.ir.sizes.terms import hint_of
from halfstep.layers.kinds import Convolution, Depthwise, Elementwise, MatMul
from halfstep.layers.tensor import F8, I8


class Link(NamedTuple):
    """A layer of a chain."""

    placed: PlacedLayer
    passed: int
    """Which of its outputs the next layer reads."""
    unstored: Container[int]
    ticket_shift: int
    staged: Staged | None = None


def chain_launch(tiling: ChainTiling, machine: Machine, links: Sequence[Link]) -> Launch:
    return _ChainKernel(links, tiling, machine).launch()


class _ChainKernel:
    def __init__(self, links: Sequence[Link], tiling: ChainTiling, machine: Machine) -> None:
        self._links, self._tiling = links, tiling
        places = [place for link in links for place in link.placed.places]
        places += [links[0].staged.taps.corner] if links[0].staged else []
        places += [taps_of(links[0].placed).corner] if isinstance(links[0].placed.layer.core, Depthwise) else []
        self._source = Source("chain", machine, places)
        self._middle = links[tiling.has_head]
        self._dot = Dot.of(links[-1].placed.layer.inputs, machine)

    def launch(self) -> Launch:
        source, tiling = self._source, self._tiling
        is_fed = not isinstance(self._middle.placed.layer.core, Convolution | MatMul)
        programs = self._fed_tail() if is_fed else self._around_a_gemm()
        return source.launch(programs, tiling.warps, tiling.stages, through_l1=tiling.has_head or is_fed)

    def _around_a_gemm(self) -> int:
        source, tiling, first = self._source, self._tiling, self._links[0]
        problem = problem_of(first.placed.layer, source.machine)
        if tiling.has_head:
            depth = self._depth_block(problem.depth, 256 if tiling.shares_chunks else 64)
            width = self._dot.depth_holding(problem.columns)
            head, head_order = self._gemm(first, width, depth)
            middle, order = self._gemm(self._middle, tiling.chunk, width, head_order)
        else:
            depth = max(self._depth_block(problem.depth & -problem.depth, 128), self._dot.least_depth)
            middle, order = self._gemm(first, tiling.chunk, depth)
        shares = middle.panels if tiling.shares_chunks else 1
        corner = middle.corner_of(source.program, shares)
        start = corner._replace(column=literal(0))
        if tiling.has_head:
            held = [self._passed_on(first, head, head_order, start, head.left(start))]
        else:
            held = middle.held_left(start)

        def chunk(column: Value) -> Value:
            return self._passed_on(self._middle, middle, order, corner._replace(column=column), held)

        if tiling.has_tail:
            tail, _ = self._gemm(self._links[-1], tiling.tail_columns, tiling.chunk, order)
            self._results(self._links[-1], tail, start, chunk)
        else:
            with source.repeat(middle.panels // shares, num_stages=tiling.stages) as step:
                self._results(self._middle, middle, corner._replace(column=corner.column + step * tiling.chunk), held)
        return middle.strips * shares

    def _fed_tail(self) -> int:
        source, tiling, (feeder, last) = self._source, self._tiling, self._links
        placed, layer, is_image = feeder.placed, feeder.placed.layer, isinstance(last.placed.layer.core, Convolution)
        # A strip then keeps to one sample, so that a gate for each sample and channel is a vector.
        by_sample = is_image and isinstance(layer.core, Elementwise) and hint_of(math.prod(layer.shape[2:])) >= 32
        tail, _ = self._gemm(last, tiling.tail_columns, tiling.chunk, by_sample=by_sample)
        corner = tail.corner_of(source.program, tail.panels)
        rows, channel_axis = tail.tile(corner, tiling.chunk).walks[1], 1 if is_image else len(layer.shape) - 1
        rows = rows._replace(axes=tuple(axis for axis in range(by_sample, len(layer.shape)) if axis != channel_axis))

        def chunk(start: Value) -> Value:
            source.ticket_shift = feeder.ticket_shift
            channels = block_walk(source, start, tiling.chunk, [channel_axis], layer.shape[channel_axis], ACROSS)
            tile = Tile(source, layer.shape, (*[Walk(corner.in_batch, (0,))] * by_sample, rows, channels))
            core = self._window_sums(rows, channels) if isinstance(layer.core, Depthwise) else None
            results = Rendering(source, layer.epilogue, placed.operands, tile.load, tile.masks).results(core)
            for position, (place, value) in enumerate(zip(outputs_of(placed), results, strict=True)):
                if position not in feeder.unstored:
                    tile.store(place, value)
            block = call("tl.broadcast_to", results[feeder.passed], (tiling.rows, tiling.chunk))
            return self._left_side(tail, self._cleared(block, channels.mask))

        self._results(last, tail, corner, chunk)
        return tail.tiles

    def _window_sums(self, rows: Walk, channels: Walk) -> Value:
        source, placed = self._source, self._middle.placed
        sizes = (placed.layer.shape[0], *placed.layer.shape[2:])
        row = source.let(call("tl.minimum", rows.position, source.count(math.prod(sizes)) - 1))
        sample, *spot = (source.let(each + row * 0) for each in digits(source, row, sizes))
        sums = StripSums(source, placed, (1,) * len(spot), sample, spot, channels)
        return next(iter(sums.totals((self._tiling.rows, self._tiling.chunk)).values()))

    def _depth_block(self, depth: int, most_bytes: int) -> int:
        return min(self._dot.depth_holding(depth), most_bytes // self._dot.dtype.itemsize)

    def _gemm(
        self, link: Link, columns: int, depth: int, depth_order: RegisterOrder | None = None, by_sample: bool = False
    ) -> tuple[Gemm, RegisterOrder | None]:
        machine, placed = self._source.machine, link.placed
        is_hopper = machine.hardware.capability == 90
        tiling = Tiling(self._tiling.rows, columns, depth, self._tiling.warps, 1, in_registers=is_hopper)
        order = order_of(placed, tiling)
        inputs = inputs_of(placed, machine, Packing(order, depth_order), link.staged)
        if by_sample:
            b = inputs.b.broadcast((1, placed.layer.shape[0], *inputs.b.shape[1:]))
            inputs = replace(inputs, outer=2, b=b, is_interleaved=False)
        return Gemm(self._source, placed, inputs, tiling, order), order

    def _results(
        self, link: Link, gemm: Gemm, corner: Corner, left: Loader | Sequence[Value]
    ) -> list[tuple[Value, Mask]]:
        """Of each piece, what the next layer reads, and which of its columns exist."""
        pieces = gemm.pieces(corner)
        if isinstance(left, Sequence):
            gemm.preload(pieces)
        total = gemm.sums(corner, left)
        self._source.ticket_shift = link.ticket_shift
        results = zip(gemm.finish(pieces, total, link.unstored), pieces, strict=True)
        return [(values[link.passed], piece.tile.walks[2].mask) for values, piece in results]

    def _passed_on(
        self, link: Link, gemm: Gemm, order: RegisterOrder | None, corner: Corner, left: Loader | Sequence[Value]
    ) -> Value:
        let = self._source.let
        blocks = [self._cleared(value, mask) for value, mask in self._results(link, gemm, corner, left)]
        blocks = [let(order.as_left_side(each)) for each in blocks] if order else blocks
        while len(blocks) > 1:
            blocks = [let(call("hs.side_by_side", *pair)) for pair in zip(blocks[::2], blocks[1::2], strict=True)]
        return self._left_side(gemm, blocks[0])

    def _cleared(self, block: Value, mask: Mask) -> Value:
        """Columns past the end meet weights of zero, which cancel any byte but not a NaN."""
        if mask is None or block.dtype == I8:
            return block
        bits = block.bits_as(I8) if block.dtype == F8 else block
        return self._source.let(where(mask, bits, self._source.full(0, bits.dtype)).bits_as(block.dtype))

    def _left_side(self, gemm: Gemm, block: Value) -> Value:
        return self._source.let(block.bits_as(F8) if gemm.dot.is_overlapped else block)
