"""The product of staged rows and panels of weights in blocks.

A tile adds up each block's products apart, exactly if they are integers, and then scales them into FP32 totals.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.blocked.arithmetic import widened
from halfstep.backends.cpu.kernels.blocked.packing import Packing
from halfstep.backends.cpu.kernels.blocked.rows import StagedRows
from halfstep.backends.cpu.kernels.blocking import my_block
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.launch import KernelCode
from halfstep.ir.sizes.arithmetic import divide_up
from halfstep.layers.tensor import F32, I16, I32, I64, U8

_STREAM_AHEAD = 8192  # Bytes, which cover the latency of memory.
_MOST_UNROLLED = 8
_SIGN_BITS = 0x80808080 - 2**32
_CHAINS = 4  # Sums that are under way at once, at the least.


class _PackedRecord:
    """One block of a panel, whose words are taken apart in registers."""

    def __init__(self, rows: StagedRows, start: Pointer) -> None:
        self._rows, self._packing, self._start, self._span = rows, rows.packing, start, Span(start.code.isa.lanes)

    def parts(self, word: Value | int, column: int) -> Iterator[Value]:
        packing, arithmetic, zero = self._packing, self._rows.arithmetic, self._rows.zero
        levels, indices = packing.word(self._start, word, self._span, column), range(arithmetic.parts(packing.bits))
        if not arithmetic.rounds:
            zero_point = self.zero_point(column) if zero is None else self._start.code.value(zero, F32)
            if packing.is_signed:
                levels, zero_point = levels ^ _SIGN_BITS, zero_point + 128
            return (arithmetic.part(levels, packing.bits, index, zero_point) for index in indices)
        parts = (arithmetic.part(levels, packing.bits, index) for index in indices)
        if zero is None or not packing.has_zero_points:
            return parts
        # Each column's levels move to the zero point that they are all to share.
        shift = (-packing.zero_point(self._start, column, self._span, I32) + zero) * arithmetic.ones
        return (part + shift for part in parts)

    def scale(self, column: int) -> Value:
        return self._packing.scale(self._start, column, self._span)

    def zero_point(self, column: int) -> Value:
        return self._packing.zero_point(self._start, column, self._span)


class _UnpackedRecord:
    """The same in scratch memory, as instructions take it: each part, then the scales and zero points in FP32."""

    def __init__(self, rows: StagedRows, start: Pointer) -> None:
        self._packing, self._start, self._span = rows.packing, start.of(I32), Span(start.code.isa.lanes)
        self._parts = rows.arithmetic.parts(rows.packing.bits)
        self._scales, self._has_zero_points = self._packing.words * self._parts, rows.zero is None

    @staticmethod
    def size(rows: StagedRows) -> int:
        packing = rows.packing
        return 4 * packing.columns * (packing.words * rows.arithmetic.parts(packing.bits) + 1 + (rows.zero is None))

    def _line(self, index: Value | int, column: int) -> Pointer:
        return self._start + index * self._packing.columns + column

    def fill(self, record: _PackedRecord) -> None:
        columns = range(0, self._packing.columns, self._span.width)
        code, count = self._start.code, self._packing.words
        for word in range(count) if count <= _MOST_UNROLLED else code.range(count):
            for column in columns:
                for index, part in enumerate(record.parts(word, column)):
                    self._line(word * self._parts + index, column).store(part)
        for column in columns:
            self._line(self._scales, column).of(F32).store(record.scale(column))
            if self._has_zero_points:
                self._line(self._scales + 1, column).of(F32).store(record.zero_point(column))

    def parts(self, word: Value | int, column: int) -> Iterator[Value]:
        return (self._line(word * self._parts + index, column).load(self._span) for index in range(self._parts))

    def scale(self, column: int) -> Value:
        return self._line(self._scales, column).of(F32).load(self._span)

    def zero_point(self, column: int) -> Value:
        return self._line(self._scales + 1, column).of(F32).load(self._span)


_Record = _PackedRecord | _UnpackedRecord


class _Ahead:
    """Prefetches weights in step with a tile's products, as a burst would hold them up.

    Several tiles share out the next panel. A lone tile runs just ahead of itself.
    """

    def __init__(self, packing: Packing, panel: Pointer, tiles: Value | None, has_few_rows: bool) -> None:
        """Without `tiles` there is one. Its addresses are then constants, which is worth a twentieth of the speed."""
        self._packing, self._level, word = packing, 1 if has_few_rows else 2, 4 * packing.columns
        self._unit = min(word, CACHE_LINE) if has_few_rows else word
        self._start = panel + (
            _STREAM_AHEAD if tiles is None else (tiles > 1).choose(packing.panel_bytes, _STREAM_AHEAD)
        )
        self._spacing, self._per_block = (
            size if tiles is None else (tiles + (size - 1)) // tiles for size in (self._unit, packing.record_bytes)
        )
        self._offset = Variable(panel.code.value(0, I64))

    def begin_block(self, tile: Value, block: Value) -> None:
        self._offset.set((tile * self._packing.blocks + block) * self._per_block)

    def cover(self, nbytes: int) -> None:
        """Fetches this tile's share of so many bytes of a record."""
        for _ in range(divide_up(nbytes, self._unit)):
            (self._start + self._offset.get()).prefetch(self._level)
            self._offset.set(self._offset.get() + self._spacing)


@dataclass(frozen=True)
class BlockedGemm:
    rows: StagedRows
    tile_rows: int
    has_few_rows: bool
    """Every task then takes all the rows, and the weights pass once."""
    unpacks: bool
    """Whether a panel is taken apart once for all its tiles."""
    last_columns: int
    """How many the last panel has, if it is not full."""
    x: Access
    epilogue: Epilogue

    def scratch_bytes(self, rows: int) -> int:
        """The staged rows come first. After them is room to round them, and then for an unpacked panel."""
        panel = self.rows.packing.blocks * _UnpackedRecord.size(self.rows) * self.unpacks
        return rows * self.rows.pitch + max(panel, self.rows.working_bytes)

    def emit(self, code: KernelCode) -> None:
        packing, zero = self.rows.packing, code.value(0, I64)
        if self.has_few_rows:
            (first_row, end_row), panels = (zero, code.number("rows")), code.share(code.number("panels"))
        else:
            _, (first_row, end_row), panels = my_block(code, self.tile_rows)
        tiles = (end_row - first_row + (self.tile_rows - 1)) // self.tile_rows
        staged, totals = code.scratch, code.stack(F32, self.tile_rows * packing.columns)
        working = staged + tiles * (self.tile_rows * self.rows.pitch)
        for row in code.range(first_row, (code.number("is_staged") > 0).choose(first_row, end_row)):
            self.rows.stage(self.x.at(code, zero, row), staged + (row - first_row) * self.rows.pitch, working)

        # A height of 0 stands for a row that is the only one.
        heights = [1, (self.tile_rows + 1) // 2, self.tile_rows] * (self.tile_rows > 1) + [0] * self.has_few_rows
        is_one_row = (end_row - first_row).compare("==", 1)
        for panel in code.range(*panels):
            packed = code.pointer("weights", U8) + panel * packing.panel_bytes
            record_at, shared = (
                self._records(packed, working),
                _Ahead(packing, packed, tiles.at_least(1), self.has_few_rows),
            )
            for tile in code.range(tiles):
                height = (end_row - first_row - tile * self.tile_rows).at_most(self.tile_rows)
                for rows in code.cases(is_one_row.choose(0, height), heights):
                    ahead = shared if rows else _Ahead(packing, packed, None, self.has_few_rows)
                    self._multiply(record_at, ahead, tile, rows or 1, totals)
                column = panel * packing.columns
                for width in code.cases(
                    code.number("columns") - column, [self.last_columns or packing.columns, packing.columns]
                ):
                    finisher = self.epilogue.along(code, zero, column, Span(width))
                    finisher.rows(first_row + tile * self.tile_rows, 0, height, totals, packing.columns, self.tile_rows)

    def _records(self, packed: Pointer, working: Pointer) -> Callable[[Value], _Record]:
        rows, packing = self.rows, self.rows.packing

        def in_place(block: Value) -> _PackedRecord:
            return _PackedRecord(rows, packed + block * packing.record_bytes)

        def unpacked(block: Value) -> _UnpackedRecord:
            return _UnpackedRecord(rows, working + block * _UnpackedRecord.size(rows))

        if not self.unpacks:
            return in_place
        for block in packed.code.range(packing.blocks):
            unpacked(block).fill(in_place(block))
        return unpacked

    def _multiply(
        self, record_at: Callable[[Value], _Record], ahead: _Ahead, tile: Value, height: int, target: Pointer
    ) -> None:
        code, rows, packing = target.code, self.rows, self.rows.packing
        assert isinstance(code, KernelCode)
        staged = code.scratch + tile * (self.tile_rows * rows.pitch)
        lanes, rounds = code.isa.lanes, rows.arithmetic.rounds
        columns = range(0, packing.columns, lanes)
        totals = [[Variable(code.value(0, F32).spread(lanes)) for _ in columns] for _ in range(height)]
        for block in code.range(packing.blocks):
            ahead.begin_block(tile, block)
            record = record_at(block)
            facts = [staged + block * 4 + row * rows.pitch for row in range(height)]
            is_corrected_first = rounds and rows.zero
            nothing = code.value(0, I32 if rounds else F32)
            starts = [(each + rows.corrections_at).of(I32).load() if is_corrected_first else nothing for each in facts]
            sums = self._block_sums(record, ahead, staged.of(rows.arithmetic.values) + block * packing.block, starts)
            ahead.cover(packing.record_bytes - packing.scales_at)
            scales = [record.scale(column) for column in columns]
            zero_points = [record.zero_point(column) for column in columns] if rounds and rows.zero is None else []
            for fact, row_sums, row_totals in zip(facts, sums, totals, strict=True):
                step, correction = ((fact + at).of(F32) for at in (rows.steps_at, rows.corrections_at))
                for vector, (each, total) in enumerate(zip(row_sums, row_totals, strict=True)):
                    real, scale = convert(each, F32), scales[vector] * step.load() if rounds else scales[vector]
                    if zero_points:  # Whole numbers below 2**24, so this is exact too.
                        real = zero_points[vector].times_plus(correction.load(), real)
                    total.set(real.times_plus(scale, total.get()))
                code.keep_order()
        for row, row_totals in enumerate(totals):
            for column, total in zip(columns, row_totals, strict=True):
                (target + row * packing.columns + column).store(total.get())

    def _block_sums(self, record: _Record, ahead: _Ahead, values: Pointer, starts: list[Value]) -> list[list[Value]]:
        """For each row and each vector of columns."""
        code, packing, arithmetic = values.code, self.rows.packing, self.rows.arithmetic
        lanes, pitch = code.isa.lanes, self.rows.pitch // values.dtype.itemsize
        columns = range(0, packing.columns, lanes)
        places = [(row, vector) for row in range(len(starts)) for vector in range(len(columns))]
        chains = max(1, _CHAINS // len(places))
        nothing = code.value(0, starts[0].dtype)
        sums = [
            {(row, vector): Variable((nothing if chain else starts[row]).spread(lanes)) for row, vector in places}
            for chain in range(1 if arithmetic.sums == I16 else chains)
        ]
        turn = (16 if packing.block % 32 else 32) if arithmetic.depth == 4 else packing.fields
        words = turn // packing.fields
        for first in [0] if turn == packing.block else code.range(0, packing.words, words):
            under_way = sums
            if arithmetic.sums == I16:
                under_way = [{place: Variable(code.value(0, I16).spread(2 * lanes)) for place in places}]
            step = 0
            for word in range(words):
                ahead.cover(4 * packing.columns)
                for parts in zip(*(record.parts(first + word, column) for column in columns), strict=True):
                    at = values + first * packing.fields + step * arithmetic.depth
                    for row in range(len(starts)):
                        value = arithmetic.broadcast(at + row * pitch)
                        for vector, part in enumerate(parts):
                            each = under_way[step % len(under_way)][row, vector]
                            each.set(arithmetic.multiply_add(each.get(), value, part))
                        code.keep_order()
                    step += 1
            for place, shorts in under_way[0].items() if under_way is not sums else ():
                sums[0][place].set(sums[0][place].get() + widened(shorts.get()))
        return [
            [reduce(operator.add, (chain[row, vector].get() for chain in sums)) for vector in range(len(columns))]
            for row in range(len(starts))
        ]
