"""The product of activations and packed weights, which serves every convolution and linear layer.

A row of A is one output pixel: a table gives its first tap, and another the offset of each further tap. A task takes
a block of rows against a range of panels. Each tile's sums pass through the stack to the epilogue, so that its code
is emitted once and not once a row.
"""

from collections.abc import Callable
from dataclasses import dataclass

from halfstep.backends.cpu.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.kernels.products import Ahead, Left, Product, Right, Sums, Tile, TileProduct
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_run
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import I32, I64


@dataclass(frozen=True)
class Gemm:
    product: Product
    tile: Tile
    unroll: int
    last_columns: int
    """How many the last panel has, if it is not full."""
    a: Access
    has_zero_point: bool
    epilogue: Epilogue

    def emit(self, code: KernelCode) -> None:
        tile, number = self.tile, code.number
        outer, rows, panels = my_block(code, tile.rows)
        self.product.begin(code)
        if self.product.needs_staging(self.a.dtype):
            self._stage(code, outer, *rows)
        for panel in code.range(*panels):
            left = number("columns") - panel * tile.columns
            for columns in code.cases(left, [self.last_columns or tile.columns, tile.columns]):
                self._panel(code, outer, rows, panel, Span(columns))
        self.product.end(code)

    def _panel(self, code: KernelCode, outer: Value, rows: tuple[Value, Value], panel: Value, span: Span) -> None:
        product, tile, (first_row, end_row) = self.product, self.tile, rows
        k, column = code.number("k"), panel * tile.columns
        packed = code.pointer("weights", product.right) + code.pointer("weights.outers")[outer] + column * k
        tiles = (end_row - first_row + (tile.rows - 1)) // tile.rows
        ahead = Ahead.shared(packed + k * tile.columns, k, tile.columns, tiles)
        sums = Sums(code.stack(product.sums, tile.rows * tile.columns), tile.columns)
        if self.has_zero_point:
            sums = sums._replace(
                start=code.pointer("starts", I32) + outer * code.number("panels") * tile.columns + column
            )

        # The tile that waits for its epilogue: its first row, its number of rows, and how many are finished.
        waiting, count, finished = (Variable(code.value(0, I64)) for _ in range(3))

        def finish_rows(finish: Callable[[Value, Value], None], most: Value | int) -> None:
            end = (finished.get() + most).at_most(count.get())
            for i in code.range(finished.get(), end):
                finish(waiting.get() + i, (sums.target + i * tile.columns).load(span))
            finished.set(end)

        if overlaps := isinstance(product, TileProduct):
            # The vector units finish one tile while the tile unit multiplies the next.
            finish, per_step = (
                self.epilogue.along(code, outer, column, span),
                (k + (tile.rows * product.k_multiple - 1)) // k,
            )
            sums = sums._replace(meanwhile=lambda: finish_rows(finish, per_step))
        for index in code.range(tiles):
            row = first_row + index * tile.rows
            a, b = self._left(code, outer, row, first_row, end_row), Right(packed, tile.columns, ahead(index))
            for height in code.cases(end_row - row, product.heights(tile)):
                part = Tile(height, round_up(span.width, code.isa.lanes))
                product.multiply(part, a, b, sums, self.unroll if height == tile.rows else 1)
            waiting.set(row)
            count.set((end_row - row).at_most(tile.rows))
            finished.set(code.value(0, I64))
            if not overlaps:
                finish_rows(self.epilogue.along(code, outer, column, span), tile.rows)
        if overlaps:
            finish_rows(finish, tile.rows)

    def _stage(self, code: KernelCode, outer: Value, first_row: Value, end_row: Value) -> None:
        run, taps, start = code.number("run"), code.number("taps"), self.a.start(code, outer)
        for row in code.range(first_row, end_row):
            source, target = self.a.row_of(start, row), self._staged(code, row - first_row)
            for tap in code.range(taps):
                stage_run(source + code.pointer("tap_offsets")[tap], target + tap * run, run)
            clear_padding(target + taps * run, self.product)

    def _staged(self, code: KernelCode, row: Value) -> Pointer:
        return code.scratch.of(self.product.left) + row * code.number("pitch")

    def _left(self, code: KernelCode, outer: Value, row: Value, first_row: Value, end_row: Value) -> Left:
        """Rows past the end repeat the last one, and their sums are dropped."""
        run, taps = code.number("run"), code.number("taps")
        if self.product.needs_staging(self.a.dtype):
            last = end_row - first_row - 1
            length = padded_length(run * taps, self.product)
            return Left(lambda i: self._staged(code, (row - first_row + i).at_most(last)), length, code.number("pitch"))
        start = self.a.start(code, outer)
        return Left(
            lambda i: self.a.row_of(start, (row + i).at_most(end_row - 1)), run, None, taps, code.pointer("tap_offsets")
        )


def my_block(code: KernelCode, tile_rows: int) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
    """This task's outer index, rows and panels, from the arguments that `Blocks` gives."""
    number = code.number
    row_blocks, column_blocks = number("row_blocks"), number("column_blocks")
    outer, block = code.task // (row_blocks * column_blocks), code.task % (row_blocks * column_blocks)
    first_tile, end_tile = code.share(number("tiles"), block // number("row_step") % row_blocks, row_blocks)
    panels = code.share(number("panels"), block // number("column_step") % column_blocks, column_blocks)
    return outer, (first_tile * tile_rows, (end_tile * tile_rows).at_most(number("rows"))), panels
