"""The GEMM of activations and packed weights, which serves every convolution and linear layer.

A row of A is one output pixel: a table gives its first tap, and another the offset of each further tap. A task takes
a block of rows against a range of panels. Each tile's sums pass through the stack to the epilogue, so that its code
is emitted once and not once a row. A long K may pass in slices, with the sums kept in scratch memory between them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.amx import AmxMicrokernel
from halfstep.backends.cpu.kernels.blocking import Blocks, my_block
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue, Finisher
from halfstep.backends.cpu.kernels.microkernel import Ahead, FoldedMicrokernel, Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_run, staged_pitch
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import BOOL, I64

MOST_ROW_POINTERS = 6  # With more row pointers, the loop runs short of integer registers.


class Block(NamedTuple):
    """A task's rows against one of its panels, from some value of K on."""

    outer: Value
    first_row: Value
    end_row: Value
    panel: Value
    panels_before: Value
    first_k: Value
    packed_column: Value
    """The panel's first column, counted through all the matrices of weights."""


class _Backlog:
    """The tile whose sums wait for their epilogue."""

    def __init__(self, finisher: Finisher, buffers: Pointer, tile: Tile) -> None:
        self._finisher, self._buffers, self._tile = finisher, buffers, tile
        self._row, self._count, self._slot, self._finished = (Variable(buffers.code.value(0, I64)) for _ in range(4))

    def put(self, row: Value, count: Value, slot: Value) -> None:
        self._row.set(row)
        self._count.set(count)
        self._slot.set(slot)
        self._finished.set(row.code.value(0, I64))

    def share(self, steps: Value) -> Value:
        """How many rows to finish in each of so many steps."""
        group = self._finisher.group(self._tile.rows)
        return (steps + (math.ceil(self._tile.rows / group) - 1)) // steps * group

    def finish(self, most: Value | int) -> None:
        first, sums = self._finished.get(), self._buffers + self._slot.get()
        end = (first + most).at_most(self._count.get())
        self._finisher.rows(self._row.get(), first, end, sums, self._tile.columns, self._tile.rows)
        self._finished.set(end)


@dataclass(frozen=True)
class Gemm:
    ukernel: Microkernel
    tile: Tile
    unroll: int
    short_run: int
    """The length of a run that is unrolled whole, or else 0."""
    spacing: int
    """If not 0, the usual distance between rows. A narrow tile is quicker with one pointer than one for each row."""
    last_columns: int
    """How many the last panel has, if it is not full."""
    a: Access
    is_staged: bool
    has_starts: bool
    is_sliced: bool
    epilogue: Epilogue
    in_stretches: bool
    has_few_rows: bool = False
    """A block's rows are then shared evenly among its tiles, and each tile fetches more of the next panel."""
    copies_of_rows: ClassVar[int] = 1
    """That the cache must hold while a block's panels pass."""

    def emit(self, code: KernelCode) -> None:
        tile, number = self.tile, code.number
        outer, rows, panels = my_block(code, tile.rows)
        self.ukernel.begin(code)
        for first_k in code.range(0, number("k"), number("slice")) if self.is_sliced else [code.value(0, I64)]:
            self._prepare_rows(code, outer, *rows, first_k)
            for panel in code.range(*panels):
                column = panel * tile.columns
                block = Block(
                    outer, *rows, panel, panel - panels[0], first_k, code.pointer("first_columns")[outer] + column
                )
                for columns in code.cases(
                    number("columns") - column, [self.last_columns or tile.columns, tile.columns]
                ):
                    self._panel(code, block, Span(columns))
        self.ukernel.end(code)

    def _panel(self, code: KernelCode, block: Block, span: Span) -> None:
        ukernel, tile, (outer, first_row, end_row, panel, _, first_k, packed_column) = self.ukernel, self.tile, block
        k, column, length = code.number("k"), panel * tile.columns, self._slice_length(code, first_k)
        packed = code.pointer("weights", ukernel.right) + packed_column * k + first_k * tile.columns
        tiles = (end_row - first_row + (tile.rows - 1)) // tile.rows
        ahead = Ahead.shared(packed + k * tile.columns, length, tile.columns, tiles, self._lines_ahead)
        starts, start_pitch = self._starts(code, block)

        overlaps, size = isinstance(ukernel, AmxMicrokernel), tile.rows * tile.columns
        if self.is_sliced:
            buffers = code.scratch.of(ukernel.sums) + block.panels_before * tiles * size
        else:
            buffers = code.stack(ukernel.sums, (1 + overlaps) * size)
        backlog = _Backlog(self.epilogue.along(code, outer, column, span), buffers, tile)
        # The vector units finish one tile while the tile unit multiplies the next.
        steps = length // ukernel.k_multiple * math.ceil(span.width / 32)
        meanwhile = partial(backlog.finish, backlog.share(steps)) if overlaps else None

        left = self._left(code, block)
        for index in code.range(tiles):
            row, height, split, reach = self._rows(code, block, index, tiles)
            slot = index * size if self.is_sliced else (index & int(overlaps)) * size
            start = starts and starts + (row - first_row) * start_pitch
            sums = Sums(buffers + slot, tile.columns, start, start_pitch, meanwhile, self.in_stretches)
            if start and self.is_sliced:
                resumes = first_k > 0
                sums = sums._replace(
                    start=start.unless(resumes, sums.target), start_pitch=resumes.choose(tile.columns, 0)
                )
                height = (first_k + length < k).choose(0, height)
            a, b = left(row)._replace(split=split), Right(packed, tile.columns, ahead(index))
            self._multiply(block, row, reach, span, a, b, sums)
            backlog.put(row, height, slot)
            if not overlaps:
                backlog.finish(tile.rows)
        if overlaps:
            backlog.finish(tile.rows)

    @property
    def can_share_rows(self) -> bool:
        """Whether `has_few_rows` may be set."""
        return self.tile.rows <= MOST_ROW_POINTERS

    def scratch_bytes(self, blocks: Blocks, k: int, arguments: dict[str, Argument]) -> int:
        """For one block. Where that memory has several parts, their places join the arguments."""
        if self.is_staged:
            return blocks.most_rows * staged_pitch(k, self.ukernel) * self.ukernel.left.itemsize
        return self._sliced_sums(blocks) * self.ukernel.sums.itemsize

    def _sliced_sums(self, blocks: Blocks) -> int:
        return blocks.most_rows * blocks.most_columns if self.is_sliced else 0

    @property
    def _lines_ahead(self) -> int:
        return 1 + self.has_few_rows

    def _slice_length(self, code: KernelCode, first_k: Value) -> Value:
        return (code.number("k") - first_k).at_most(code.number("slice")) if self.is_sliced else code.number("k")

    def _starts(self, code: KernelCode, block: Block) -> tuple[Pointer | None, int]:
        """What the sums of the block's first row start from, if not zero, and how much further on the next row's is."""
        return code.pointer("starts", self.ukernel.sums) + block.packed_column if self.has_starts else None, 0

    def _rows(
        self, code: KernelCode, block: Block, index: Value, tiles: Value
    ) -> tuple[Value, Value, Value | int, Value]:
        """A tile's first row, how many it has, where AMX's second block starts, and how tall a microkernel it needs."""
        if self.has_few_rows:
            first, end = code.share(block.end_row - block.first_row, index, tiles)
            return block.first_row + first, end - first, 16, end - first
        row = block.first_row + index * self.tile.rows
        if isinstance(self.ukernel, AmxMicrokernel) and self.ukernel.is_direct:
            first, middle, end = (code.pointer("block_starts")[row // 16 + each] for each in range(3))
            return first, end - first, middle - first, end - middle + 16
        height = (block.end_row - row).at_most(self.tile.rows)
        return row, height, 16, height

    def _multiply(self, block: Block, row: Value, rows: Value, span: Span, a: Left, b: Right, sums: Sums) -> None:
        ukernel, code = self.ukernel, row.code
        assert isinstance(code, KernelCode)
        tile = Tile(self.tile.rows, round_up(span.width, ukernel.columns_in_vector(code.isa)))

        def by_table(unroll: int) -> None:
            for height in code.cases(rows, range(1, tile.rows + 1) if self.has_few_rows else ukernel.heights(tile)):
                ukernel.multiply(tile._replace(rows=height), a, b, sums, unroll if height == tile.rows else least)

        least = self.unroll if isinstance(ukernel, FoldedMicrokernel) and ukernel.singles else 1
        if not self.spacing:
            return by_table(self.unroll)
        is_even = code.pointer("even_from", BOOL)[row]
        with code.when(is_even):
            first = a.row(0)
            ukernel.multiply(tile, a._replace(row=lambda i: first + i * self.spacing), b, sums, self.unroll)
        with code.when(~is_even):
            by_table(least)

    def _prepare_rows(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value, first_k: Value) -> None:
        if not self.is_staged:
            return
        run, taps, start = code.number("run"), code.number("taps"), self.a.start(code, outer)
        for row in code.range(first_row, end_row):
            source, target = self.a.row_of(start, row), self._staged(code, row - first_row)
            for tap in code.range(taps):
                stage_run(source + code.pointer("tap_offsets")[tap], target + tap * run, run)
            clear_padding(target + taps * run, self.ukernel)

    def _staged(self, code: KernelCode, row: Value) -> Pointer:
        return code.scratch.of(self.ukernel.left) + row * code.number("pitch")

    def _left(self, code: KernelCode, block: Block) -> Callable[[Value], Left]:
        """The tile that starts at a row. Past the last row it reads others again, and their sums are dropped."""
        run, taps, (outer, first_row, end_row, *_) = code.number("run"), code.number("taps"), block
        if self.is_staged:
            last, length = end_row - first_row - 1, padded_length(run * taps, self.ukernel)
            pitch, fixed = code.number("pitch"), code.value(self.short_run, I64) if self.short_run else length
            return lambda row: Left(lambda i: self._staged(code, (row - first_row + i).at_most(last)), fixed, pitch)
        start, table, offsets = (
            self.a.start(code, outer) + block.first_k,
            self.a.table(code),
            code.pointer("tap_offsets"),
        )
        run = code.value(self.short_run, I64) if self.short_run else code.number("slice") if self.is_sliced else run
        return lambda row: Left(lambda i: start + (table + row)[i], run, code.number("pitch"), taps, offsets)
