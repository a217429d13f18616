"""The GEMM behind convolutions and matmuls: its main loop and its epilogue."""

import math
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from halfstep.backends.cuda.formulas import Rendering, outputs_of
from halfstep.backends.cuda.kernels.dot import Dot
from halfstep.backends.cuda.kernels.gemm_operands import GemmInputs, Loader, descriptor_of, left_loader, right_loader
from halfstep.backends.cuda.kernels.register_order import RegisterOrder
from halfstep.backends.cuda.kernels.tiling import Tiling
from halfstep.backends.cuda.launch import LONGEST_FP8_SUM, Launch, Machine
from halfstep.backends.cuda.source import Descriptor, Source
from halfstep.backends.cuda.tile import Tile, Walk, block_walk, in_runs
from halfstep.backends.cuda.values import ACROSS, DOWN, Value, arange, call, fma, literal, where
from halfstep.backends.layout import PlacedLayer
from halfstep.backends.strided import Strided
from halfstep.ir.sizes.arithmetic import always, divide_up, smallest
from halfstep.ir.sizes.terms import is_one, same
from halfstep.layers.tensor import BOOL, F8, I8

_MOST_BYTES_PRELOADED = 64  # Of each thread's registers.


class Corner(NamedTuple):
    """Where a tile starts."""

    in_batch: Value
    row: Value
    column: Value


class Piece(NamedTuple):
    """Some of a tile's columns, as the epilogue takes them."""

    corner: Corner
    tile: Tile
    rendering: Rendering


def gemm_launch(
    placed: PlacedLayer, inputs: GemmInputs, tiling: Tiling, order: RegisterOrder | None, machine: Machine
) -> Launch:
    source = Source(placed.layer.core.kind, machine, [*placed.places, inputs.a, inputs.b])
    gemm = Gemm(source, placed, inputs, tiling, order)
    if tiling.holds_left:
        corner = gemm.corner_of(source.program, 1)
        held = gemm.held_left(corner)
        with source.repeat(gemm.panels, num_stages=tiling.stages) as panel:
            corner = corner._replace(column=source.let(panel * tiling.columns))
            gemm.finish(gemm.pieces(corner), gemm.sums(corner, held))
        return source.launch(gemm.strips, tiling.warps, tiling.stages, tiling.registers)
    with _each_tile(source, tiling, gemm.tiles) as number:
        corner = gemm.corner_of(number, gemm.panels)
        pieces = gemm.pieces(corner)
        if not tiling.persistent:
            gemm.preload(pieces)
        total = gemm.sums(corner, gemm.left(corner))
        if inputs.merged_floats > 1:
            gemm.keep_groups_apart(corner, total)
        if tiling.persistent:
            gemm.preload(pieces)
        gemm.finish(pieces, total)
    slots = machine.hardware.sm_count * tiling.together
    programs = smallest(gemm.tiles, slots) if tiling.persistent else gemm.tiles
    return source.launch(programs, tiling.warps, tiling.stages, _most_registers(tiling, gemm.dot), tiling.through_l1)


def _each_tile(source: Source, tiling: Tiling, tiles: int) -> AbstractContextManager[Value]:
    return source.shared_loop(tiles, flatten=True) if tiling.persistent else nullcontext(source.program)


def _most_registers(tiling: Tiling, dot: Dot) -> int | None:
    """Unchecked, the compiler fetches all the epilogue's operands at once, and fewer programs share an SM."""
    if tiling.registers < 256:
        return tiling.registers
    return 128 if tiling.per_thread <= 64 and not tiling.persistent and not dot.fp32_precision else None


class Gemm:
    """Writes the parts of one layer's GEMM into a kernel."""

    def __init__(
        self, source: Source, placed: PlacedLayer, inputs: GemmInputs, tiling: Tiling, order: RegisterOrder | None
    ) -> None:
        machine = source.machine
        self._source, self._placed, self._inputs, self._tiling, self._order = source, placed, inputs, tiling, order
        self.dot = Dot.of(placed.layer.inputs, machine)
        uses_warp_groups = machine.hardware.capability == 90 and tiling.rows >= 64 and tiling.warps >= 4
        if self.dot.dtype == I8 and uses_warp_groups and machine.overlaps_int8:
            self.dot, self._inputs = self.dot._replace(is_overlapped=True), inputs.as_fp8()
        if self.dot.dtype == F8 and not always(inputs.depth <= LONGEST_FP8_SUM):
            self.dot = self.dot._replace(flushed_every=tiling.depth)
        self._shape = inputs.arrange(outputs_of(placed)[0]).shape
        rows, self._columns = (
            math.prod(self._shape[inputs.outer : -inputs.inner]),
            math.prod(self._shape[-inputs.inner :]),
        )
        self._batch = math.prod(self._shape[: inputs.outer])
        self.strips, self.panels = self._batch * divide_up(rows, tiling.rows), divide_up(self._columns, tiling.columns)
        self.tiles = self.strips * self.panels
        self._row_count = source.count(rows)
        self._piece_width = order.width if order else tiling.columns // tiling.pieces

    def corner_of(self, number: Value, panels: int) -> Corner:
        """Neighbouring programs share rows, so the left side is fetched from memory once."""
        source, tiling = self._source, self._tiling
        strip, in_batch = number // source.size(panels), literal(0)
        if self._inputs.is_interleaved and not is_one(self._batch):
            strip, in_batch = strip // self._batch, source.let(strip % self._batch)
        elif not is_one(self._batch):
            strips = source.let(call("tl.cdiv", self._row_count, tiling.rows))
            strip, in_batch = strip % strips, source.let(strip // strips)
        return Corner(
            in_batch, source.let(strip * tiling.rows), source.let(number % source.size(panels) * tiling.columns)
        )

    def tile(self, corner: Corner, columns: int, order: RegisterOrder | None = None) -> Tile:
        source, tiling, outer = self._source, self._tiling, self._inputs.outer
        last = len(self._shape) - self._inputs.inner
        if order:
            position = source.let(corner.row + order.rows(tiling.rows))
            rows = Walk(position, tuple(range(outer, last)), source.let(position < self._row_count))
        else:
            rows = block_walk(source, corner.row, tiling.rows, range(outer, last), self._row_count, DOWN)
        end = self._columns if always(self._columns % tiling.columns == 0) else source.size_value(self._columns)
        across = block_walk(source, corner.column, columns, range(last, len(self._shape)), end, ACROSS)
        across = in_runs(source, across, order.run) if order else across
        return Tile(
            source, self._shape, (Walk(corner.in_batch, tuple(range(outer))), rows, across), self._inputs.arrange
        )

    def left(self, corner: Corner) -> Loader:
        source, inputs, tiling = self._source, self._inputs, self._tiling
        if inputs.taps is None and (matrix := self._descriptor(inputs.a, (tiling.rows, tiling.depth))):
            return lambda start: source.let(matrix.load(corner.row, start))
        return left_loader(inputs, self.tile(corner, tiling.columns), self._row_count, tiling.depth)

    def held_left(self, corner: Corner) -> list[Value]:
        return [*map(self.left(corner), map(literal, range(0, self._inputs.depth, self._tiling.depth)))]

    def sums(self, corner: Corner, left: Loader | Sequence[Value]) -> Value:
        """The left side is loaded in a loop over the depth, or else is held as its blocks."""
        source, tiling, dot = self._source, self._tiling, self.dot
        right, split_depth = self._right(corner), self._inputs.depth // tiling.splits
        total = source.full(0, dot.sum_dtype, (tiling.rows, *[tiling.depth] * tiling.is_direct, tiling.columns))
        if self._starts_corrected and (correction := self._inputs.correction):
            total = source.let(total + self.tile(corner, tiling.columns).load(correction))
        total = source.let(dot.begun(total))

        def add(a: Value, start: Value) -> None:
            a, b = dot.side(a), dot.side(right(start))
            is_direct = tiling.is_direct
            source.assign(
                total, fma(a[:, :, None], b[None, :, :], total) if is_direct else dot.multiply_add(a, b, total)
            )

        if isinstance(left, Sequence):
            for position, block in enumerate(left):
                add(block, literal(position * tiling.depth))
        else:
            with source.repeat(divide_up(split_depth, tiling.depth)) as step:
                start = step * tiling.depth
                if tiling.splits > 1:
                    start += corner.column // (self._columns // tiling.splits) * split_depth
                add(left(start), start)
        return source.let(call("tl.sum", total, 1) if tiling.is_direct else dot.ended(total))

    def keep_groups_apart(self, corner: Corner, total: Value) -> None:
        """An infinity or a NaN spreads to other groups' sums, so a tile with one is summed again group by group."""
        source, tiling, count, run = self._source, self._tiling, self._inputs.merged_floats, self._inputs.a.shape[-1]
        with source.when(call("hs.has_non_finite", total, returns=BOOL)), source.repeat(count) as group:
            left = self.left(corner)

            def own_channels(start: Value) -> Value:
                return where(
                    ((start + arange(tiling.depth)[ACROSS]) % run // (run // count)).equals(group), left(start), 0
                )

            is_own = ((corner.column + arange(tiling.columns)[ACROSS]) // (self._columns // count)).equals(group)
            source.assign(total, where(is_own, self.sums(corner, own_channels), total))

    def pieces(self, corner: Corner) -> list[Piece]:
        starts = range(0, self._tiling.columns, self._piece_width)
        return [self._piece(corner._replace(column=self._source.let(corner.column + start))) for start in starts]

    def preload(self, pieces: Sequence[Piece]) -> None:
        """Rows' scales, and a residual if there is room. Asked for before the main loop, they cost no wait."""
        placed, tiling, per_thread, first = self._placed, self._tiling, self._tiling.per_thread, pieces[0]
        room = 0 if tiling.persistent or self._moves_tiles or per_thread > 64 else _MOST_BYTES_PRELOADED
        for position, step in enumerate(placed.layer.epilogue.steps):
            if step.op == "load" and (place := placed.operands[int(step.number)]).buffer.data is None:
                if all(same(step, 0) for step in first.tile.arranged(place).strides[-self._inputs.inner :]):
                    for piece in pieces:
                        piece.rendering.values[position] = first.rendering[position]
                elif same(place.shape, placed.layer.shape) and (room := room - per_thread * step.dtype.itemsize) >= 0:
                    for piece in pieces:
                        piece.rendering[position]

    def finish(self, pieces: Sequence[Piece], total: Value, unstored: Container[int] = ()) -> list[list[Value]]:
        """Each piece's results. They are stored, but for the outputs at the positions in `unstored`."""
        source, totals, results = self._source, [total], []
        while len(totals) < len(pieces):
            pairs = (source.let(call("hs.halves", each)) for each in totals)
            totals = [source.let(pair[side]) for pair in pairs for side in (0, 1)]
        for (corner, tile, rendering), part in zip(pieces, totals, strict=True):
            part = source.let(self._order.in_memory_order(part)) if self._order else part
            if not self._starts_corrected and (correction := self._inputs.correction):
                part = source.let(part + tile.load(correction))
            results.append(rendering.results(part))
            for position, (place, value) in enumerate(zip(outputs_of(self._placed), results[-1], strict=True)):
                if position in unstored:
                    continue
                if matrix := self._piece_descriptor(tile, place):
                    matrix.store(corner.row, corner.column, value)
                else:
                    tile.store(place, value)
        return results

    @property
    def _starts_corrected(self) -> bool:
        return not self._tiling.persistent and not self._order

    @property
    def _moves_tiles(self) -> bool:
        """Whether the TMA also serves the epilogue."""
        return self._tiling.tma and not self._order

    def _descriptor(self, place: Strided, block: tuple[int, int]) -> Descriptor | None:
        return descriptor_of(self._source, place, block) if self._tiling.tma and is_one(self._batch) else None

    def _piece_descriptor(self, tile: Tile, place: Strided) -> Descriptor | None:
        block = self._tiling.rows, self._piece_width
        return self._descriptor(tile.arranged(place), block) if self._moves_tiles else None

    def _right(self, corner: Corner) -> Loader:
        source, b, tiling = self._source, self._inputs.b, self._tiling
        if matrix := self._descriptor(b, block := (tiling.columns, tiling.depth)):
            column = corner.column % b.shape[-2] if tiling.splits > 1 else corner.column
            return lambda start: source.let(matrix.load(column, start).transposed)
        in_batch = Walk(corner.in_batch, tuple(range(self._inputs.outer)))
        return right_loader(self._inputs, in_batch, source, corner.column, block)

    def _piece(self, corner: Corner) -> Piece:
        placed, tile = self._placed, self.tile(corner, self._piece_width, self._order)

        def load(place: Strided) -> Value:
            if not self._tiling.persistent and (matrix := self._piece_descriptor(tile, place)):
                return self._source.let(matrix.load(corner.row, corner.column))
            return tile.load(place)

        rendering = Rendering(self._source, placed.layer.epilogue, placed.operands, load, tile.masks)
        rendering.may_contract |= placed.layer.is_scaled_by_row
        return Piece(corner, tile, rendering)
