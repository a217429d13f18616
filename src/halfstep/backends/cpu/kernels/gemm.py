"""The product of activations and packed weights, which serves every convolution and linear layer.

A row of A is one output pixel: a table gives its first tap, and another the offset of each further tap. A task takes
a block of rows against a range of panels. Each tile's sums pass through the stack to the epilogue, so that its code
is emitted once and not once a row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from halfstep.backends.cpu.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.kernels.products import Ahead, FoldedProduct, Left, Product, Right, Sums, Tile, TileProduct
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_run
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import BOOL, I32, I64


@dataclass(frozen=True)
class Gemm:
    product: Product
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
    has_zero_point: bool
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        tile, number = self.tile, code.number
        outer, rows, panels = my_block(code, tile.rows)
        self.product.begin(code)
        if self.is_staged:
            self._stage(code, outer, *rows)
        for panel in code.range(*panels):
            left = number("columns") - panel * tile.columns
            for columns in code.cases(left, [self.last_columns or tile.columns, tile.columns]):
                self._panel(code, outer, rows, panel, Span(columns))
        self.product.end(code)

    def _panel(self, code: KernelCode, outer: Value, rows: tuple[Value, Value], panel: Value, span: Span) -> None:
        product, tile, (first_row, end_row) = self.product, self.tile, rows
        k, column = code.number("k"), panel * tile.columns
        packed_column = code.pointer("first_columns")[outer] + column
        packed = code.pointer("weights", product.right) + packed_column * k
        tiles = (end_row - first_row + (tile.rows - 1)) // tile.rows
        ahead = Ahead.shared(packed + k * tile.columns, k, tile.columns, tiles)
        overlaps = isinstance(product, TileProduct)
        size = tile.rows * tile.columns
        buffers = code.stack(product.sums, (1 + overlaps) * size)
        start = code.pointer("starts", I32) + packed_column if self.has_zero_point else None

        finisher = self.epilogue.along(code, outer, column, span)
        # The tile that waits for its epilogue: its first row, its number of rows, how many are finished, and its sums.
        waiting, count, finished, held = (Variable(code.value(0, I64)) for _ in range(4))

        def finish_rows(most: Value | int) -> None:
            end = (finished.get() + most).at_most(count.get())
            finisher.rows(waiting.get(), finished.get(), end, buffers + held.get(), tile.columns, tile.rows)
            finished.set(end)

        meanwhile = None
        if overlaps:
            # The vector units finish one tile while the tile unit multiplies the next.
            group, work = finisher.group(tile.rows), k * math.ceil(span.width / 32)
            meanwhile = partial(
                finish_rows, (work + (math.ceil(tile.rows / group) * product.k_multiple - 1)) // work * group
            )
        left = self._left(code, outer, first_row, end_row)
        for index in code.range(tiles):
            row = first_row + index * tile.rows
            height, reach, split = (end_row - row).at_most(tile.rows), None, code.value(16, I64)
            if isinstance(product, TileProduct) and product.is_direct:
                row, middle, end = (code.pointer("block_starts")[row // 16 + each] for each in range(3))
                height, split = end - row, middle - row
                reach = end - middle + 16
            free = (index & 1) * size if overlaps else code.value(0, I64)
            a, b = left(row)._replace(split=split), Right(packed, tile.columns, ahead(index))
            self._multiply(code, a, b, Sums(buffers + free, tile.columns, start, meanwhile), row, reach or height, span)
            for variable, value in ((waiting, row), (count, height), (finished, code.value(0, I64)), (held, free)):
                variable.set(value)
            if not overlaps:
                finish_rows(tile.rows)
        if overlaps:
            finish_rows(tile.rows)

    def _multiply(self, code: KernelCode, a: Left, b: Right, sums: Sums, row: Value, rows: Value, span: Span) -> None:
        product = self.product
        tile = Tile(self.tile.rows, round_up(span.width, product.columns_in_vector(code.isa)))

        def by_table(unroll: int) -> None:
            for height in code.cases(rows, product.heights(tile)):
                product.multiply(tile._replace(rows=height), a, b, sums, unroll if height == tile.rows else least)

        least = self.unroll if isinstance(product, FoldedProduct) and product.singles else 1
        if not self.spacing:
            return by_table(self.unroll)
        is_even = code.pointer("even_from", BOOL)[row]
        with code.when(is_even):
            first = a.row(0)
            product.multiply(tile, a._replace(row=lambda i: first + i * self.spacing), b, sums, self.unroll)
        with code.when(~is_even):
            by_table(least)

    def _stage(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value) -> None:
        run, taps, start = code.number("run"), code.number("taps"), self.a.start(code, outer)
        for row in code.range(first_row, end_row):
            source, target = self.a.row_of(start, row), self._staged(code, row - first_row)
            for tap in code.range(taps):
                stage_run(source + code.pointer("tap_offsets")[tap], target + tap * run, run)
            clear_padding(target + taps * run, self.product)

    def _staged(self, code: KernelCode, row: Value) -> Pointer:
        return code.scratch.of(self.product.left) + row * code.number("pitch")

    def _left(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value) -> Callable[[Value], Left]:
        """The tile that starts at a row. Past the last row it reads others again, and their sums are dropped."""
        run, taps = code.number("run"), code.number("taps")
        if self.is_staged:
            last, length = end_row - first_row - 1, padded_length(run * taps, self.product)
            pitch, fixed = code.number("pitch"), code.value(self.short_run, I64) if self.short_run else length
            return lambda row: Left(lambda i: self._staged(code, (row - first_row + i).at_most(last)), fixed, pitch)
        start, table, offsets = self.a.start(code, outer), self.a.table(code), code.pointer("tap_offsets")
        run = code.value(self.short_run, I64) if self.short_run else run
        return lambda row: Left(lambda i: start + (table + row)[i], run, code.number("pitch"), taps, offsets)


def my_block(code: KernelCode, tile_rows: int) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
    """This task's outer index, rows and panels, from the arguments that `Blocks` gives."""
    number = code.number
    row_blocks, column_blocks = number("row_blocks"), number("column_blocks")
    outer, block = code.task // (row_blocks * column_blocks), code.task % (row_blocks * column_blocks)
    first_tile, end_tile = code.share(number("tiles"), block // number("row_step") % row_blocks, row_blocks)
    panels = code.share(number("panels"), block // number("column_step") % column_blocks, column_blocks)
    return outer, (first_tile * tile_rows, (end_tile * tile_rows).at_most(number("rows"))), panels
