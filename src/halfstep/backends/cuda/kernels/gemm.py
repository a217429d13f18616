"""The GEMM behind convolutions and matmuls. A convolution's left side is gathered as it is loaded."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.taps import Taps
from halfstep.backends.cuda.kernels.tiling import Tiling
from halfstep.backends.cuda.launch import LONGEST_FP8_SUM, Launch, Machine, Matrix, Pointer, common_factor, disguised
from halfstep.backends.cuda.source import PROGRAM_COUNT, Descriptor, Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, without_axes
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, all_of, arange, call, fma, literal, where
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided, merged_axes
from halfstep.ir.sizes.arithmetic import always, divide_up, smallest
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.tensor import BOOL, F8, I8

PADDING_SPREAD = 1 << 15
"""Padded taps read the zero point from this many bytes, as one address would queue them all at one slice of L2."""
_REGISTERS = 1 << 16  # Of an SM.
_MOST_BYTES_PRELOADED = 64  # Of each thread's registers.


@dataclass(frozen=True)
class GemmInputs:
    """The result's axes are `outer` ones that pick a GEMM of the batch, then those of its rows, then its columns."""

    outer: int
    arrange: Callable[[Strided], Strided]
    """Gives an epilogue's operand or output those axes."""
    a: Strided
    """[outer..., rows..., run], with a contiguous run for each tap."""
    b: Strided
    """[outer..., columns, taps * run]"""
    taps: Taps | None = None
    padding: Strided | None = None
    """Bytes that hold the zero point, if that is not 0."""
    correction: Strided | None = None
    """What the zero point adds to each column's sum, as an operand."""


class Gemm:
    def __init__(self, placed: PlacedLayer, inputs: GemmInputs, tiling: Tiling, machine: Machine) -> None:
        self._placed, self._inputs, self._tiling = placed, inputs, tiling
        self._dot = Dot.of(placed.layer.inputs, machine)
        uses_warp_groups = machine.hardware.capability == 90 and tiling.rows >= 64 and tiling.warps >= 4
        if self._dot.dtype == I8 and uses_warp_groups and machine.overlaps_int8:
            self._dot = self._dot._replace(is_overlapped=True)
            padding = inputs.padding and disguised(inputs.padding, F8)
            self._inputs = replace(inputs, a=disguised(inputs.a, F8), b=disguised(inputs.b, F8), padding=padding)
        if self._dot.dtype == F8 and not always(inputs.b.shape[-1] <= LONGEST_FP8_SUM):
            self._dot = self._dot._replace(flushed_every=tiling.depth)
        self._source = Source(placed.layer.core.kind, machine, [*placed.places, inputs.a, inputs.b])
        self._shape = inputs.arrange(outputs_of(placed)[0]).shape
        self._rows, self._columns = math.prod(self._shape[inputs.outer : -1]), self._shape[-1]
        self._run, self._depth = inputs.a.shape[-1], inputs.b.shape[-1]
        self._panels = divide_up(self._columns, tiling.columns)
        self._split_depth = self._depth // tiling.splits
        self._batch = math.prod(self._shape[: inputs.outer])
        self._tiles = self._batch * divide_up(self._rows, tiling.rows) * self._panels
        self._row_count = self._source.count(self._rows)

    def launch(self) -> Launch:
        source, tiling = self._source, self._tiling
        with self._each_tile() as number:
            tile = self._locate(number)
            whole = self._epilogue(tile, self._first_column, tiling.columns)
            if not tiling.persistent:
                self._preload(tile, whole)
            total = self._sums(tile)
            if tiling.persistent:
                self._preload(tile, whole)
            if tiling.pieces == 1:
                self._store(tile, self._first_column, whole.results(total))
            else:
                self._finish_in_pieces(tile, total, whole.values)
        slots = source.machine.hardware.sm_count * tiling.together
        programs = smallest(self._tiles, slots) if tiling.persistent else self._tiles
        return source.launch(programs, tiling.warps, tiling.stages, self._most_registers())

    def _most_registers(self) -> int | None:
        """Unchecked, the compiler fetches all the epilogue's operands at once, and fewer programs share an SM."""
        tiling = self._tiling
        if (share := _REGISTERS // (32 * tiling.warps * tiling.together)) < 256:
            return share
        return 128 if tiling.per_thread <= 64 and not tiling.persistent and not self._dot.fp32_precision else None

    def _sums(self, tile: Tile) -> Value:
        source, tiling, dot, correction = self._source, self._tiling, self._dot, self._inputs.correction
        load_a, load_b = self._left(tile), self._right(tile)
        total = source.full(0, dot.sum_dtype, (tiling.rows, *[tiling.depth] * tiling.is_direct, tiling.columns))
        if correction and not tiling.persistent:
            total = source.let(total + tile.load(correction))
        total = source.let(dot.begun(total))
        with source.repeat(divide_up(self._split_depth, tiling.depth)) as step:
            start = step * tiling.depth
            if tiling.splits > 1:
                start += self._first_column // (self._columns // tiling.splits) * self._split_depth
            a, b = dot.side(load_a(start)), dot.side(load_b(start))
            if tiling.is_direct:
                source.assign(total, fma(a[:, :, None], b[None, :, :], total))
            else:
                source.assign(total, dot.multiply_add(a, b, total))
        total = source.let(call("tl.sum", total, 1) if tiling.is_direct else dot.ended(total))
        return source.let(total + tile.load(correction)) if correction and tiling.persistent else total

    def _finish_in_pieces(self, tile: Tile, total: Value, preloaded: dict[int, Value]) -> None:
        source, totals, width = self._source, [total], self._tiling.columns // self._tiling.pieces
        while len(totals) < self._tiling.pieces:
            pairs = (source.let(call("hs.halves", each)) for each in totals)
            totals = [source.let(pair[side]) for pair in pairs for side in (0, 1)]
        end = self._columns if self._columns % self._tiling.columns == 0 else literal(self._columns)
        for number, part in enumerate(totals):
            first = source.let(self._first_column + number * width)
            columns = block_walk(source, first, width, tile.walks[2].axes, end, ACROSS)
            piece = replace(tile, walks=(*tile.walks[:2], columns))
            rendering = self._epilogue(piece, first, width)
            rendering.values |= preloaded
            self._store(piece, first, rendering.results(part))

    def _each_tile(self) -> AbstractContextManager[Value]:
        source = self._source
        if not self._tiling.persistent:
            return nullcontext(source.program)
        return source.loop(source.program, source.count(self._tiles), PROGRAM_COUNT, kind="tl.range", flatten=True)

    def _locate(self, number: Value) -> Tile:
        """Neighbouring programs share rows, so the left side is fetched from memory once."""
        source, tiling, outer, last = self._source, self._tiling, self._inputs.outer, len(self._shape) - 1
        strip, in_batch = number // source.size(self._panels), literal(0)
        if not is_one(self._batch):
            strips = source.let(call("tl.cdiv", self._row_count, tiling.rows))
            strip, in_batch = strip % strips, source.let(strip // strips)
        self._first_row = source.let(strip * tiling.rows)
        self._first_column = source.let(number % source.size(self._panels) * tiling.columns)
        walks = (
            Walk(in_batch, tuple(range(outer))),
            block_walk(source, self._first_row, tiling.rows, range(outer, last), self._row_count, DOWN),
            block_walk(source, self._first_column, tiling.columns, [last], self._columns, ACROSS),
        )
        return Tile(source, self._shape, walks, self._inputs.arrange)

    def _descriptor(self, place: Strided, block: tuple[int, int]) -> Descriptor | None:
        """The descriptor of an arranged place, or None if the TMA is not to move it."""
        if not self._tiling.tma or not is_one(self._batch) or place.dtype == BOOL or not is_one(place.strides[-1]):
            return None
        runs, itemsize = merged_axes(place.shape[:-1], [place.strides[:-1]]), place.dtype.itemsize
        if len(runs) != 1:
            return None
        ((rows, (stride,)),) = runs
        is_aligned = common_factor(place.offset, stride, place.shape[-1]) * itemsize % 16 == 0
        if not is_aligned or not always(stride >= place.shape[-1]) or rows >= 2**31:
            return None
        matrix = Matrix(Pointer(place.buffer, place.offset * itemsize), rows, place.shape[-1], stride)
        return self._source.descriptor(matrix, block)

    def _left(self, tile: Tile) -> Callable[[Value], Value]:
        """A function that loads the block of A at a depth."""
        source, inputs, depth = self._source, self._inputs, self._tiling.depth
        if inputs.taps is None and (matrix := self._descriptor(inputs.a, (self._tiling.rows, depth))):
            return lambda start: source.let(matrix.load(self._first_row, start))
        # Rows past the end repeat the last one, which spares every load a mask.
        row = source.let(call("tl.minimum", tile.walks[1].position, self._row_count - 1))
        rows = Tile(source, self._shape, (tile.walks[0], Walk(row, tile.walks[1].axes)))
        origin = source.let(rows.address(without_axes(inputs.a, self._shape, [len(self._shape) - 1]), whole=True))
        firsts = inputs.taps.firsts(rows, inputs.outer + 1) if inputs.taps else {}
        padding = None
        if inputs.padding and firsts:
            padding = source.let(source.pointer(inputs.padding) + row % (PADDING_SPREAD // 128) * 128)

        def load(start: Value) -> Value:
            along = block_walk(source, start, depth, (), self._depth, ACROSS)
            if inputs.taps is None:
                return source.load(origin + along.position, along.mask, 0)
            tap, channel = along.position // self._run, along.position % self._run
            if self._run % depth == 0:
                tap, channel = start // self._run, (start % self._run + arange(depth))[ACROSS]
            address, inside = origin + inputs.taps.shift(source, tap), inputs.taps.inside(source, firsts, tap)
            if padding:
                address, inside = where(inside, address, padding), None
            # Triton cannot work out the alignment through the remainders.
            steps = self._run, inputs.a.offset, *inputs.a.strides[:-1], *inputs.taps.steps
            alignment = math.gcd(16, common_factor(*steps) * inputs.a.dtype.itemsize)
            address = call("tl.multiple_of", address + channel, [1, alignment])
            return source.load(address, all_of([along.mask, inside]), 0)

        return load

    def _right(self, tile: Tile) -> Callable[[Value], Value]:
        """A function that loads the block of B at a depth."""
        source, b, tiling = self._source, self._inputs.b, self._tiling
        if matrix := self._descriptor(b, (tiling.columns, tiling.depth)):
            column = self._first_column % b.shape[-2] if tiling.splits > 1 else self._first_column
            return lambda start: source.let(matrix.load(column, start).transposed)
        outer = self._inputs.outer
        columns = tile.walks[2]._replace(axes=(outer,))

        def load(start: Value) -> Value:
            along = block_walk(source, start, tiling.depth, [outer + 1], self._depth, DOWN)
            return Tile(source, b.shape, (tile.walks[0], columns, along)).load_whole(b)

        return load

    def _epilogue(self, tile: Tile, first_column: Value, columns: int) -> Rendering:
        placed, tiling = self._placed, self._tiling

        def load(place: Strided) -> Value:
            if not tiling.persistent and (matrix := self._descriptor(tile.arranged(place), (tiling.rows, columns))):
                return self._source.let(matrix.load(self._first_row, first_column))
            return tile.load(place)

        rendering = Rendering(self._source, placed.layer.epilogue, placed.operands, load, tile.masks)
        rendering.may_contract |= placed.layer.is_scaled_by_row
        rendering.packs_bytes = tiling.per_thread // tiling.pieces >= 4
        return rendering

    def _preload(self, tile: Tile, rendering: Rendering) -> None:
        """Rows' scales, and a residual if there is room. Asked for before the main loop, they cost no wait."""
        placed, tiling, per_thread = self._placed, self._tiling, self._tiling.per_thread
        room = 0 if tiling.persistent or tiling.tma or per_thread > 64 else _MOST_BYTES_PRELOADED
        for position, step in enumerate(placed.layer.epilogue.steps):
            if step.op == "load" and (place := placed.operands[int(step.number)]).buffer.data is None:
                is_by_row = same(tile.arranged(place).strides[-1], 0)
                is_whole = same(place.shape, placed.layer.shape)
                if is_by_row or (is_whole and (room := room - per_thread * step.dtype.itemsize) >= 0):
                    rendering[position]

    def _store(self, tile: Tile, first_column: Value, results: list[Value]) -> None:
        block = self._tiling.rows, self._tiling.columns // self._tiling.pieces
        for place, value in zip(outputs_of(self._placed), results, strict=True):
            if matrix := self._descriptor(tile.arranged(place), block):
                matrix.store(self._first_row, first_column, value)
            else:
                tile.store(place, value)
