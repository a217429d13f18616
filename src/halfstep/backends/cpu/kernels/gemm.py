"""The product of activations and packed weights, which serves every convolution and linear layer.

A row of A is one output pixel: a table gives its first tap, and another the offset of each further tap. A task takes
a block of rows against a range of panels. Each tile's sums pass through the stack to the epilogue, so that its code
is emitted once and not once a row.
"""

from dataclasses import dataclass

from halfstep.backends.cpu.code import Pointer, Span, Value
from halfstep.backends.cpu.kernels.epilogue import Access, Epilogue
from halfstep.backends.cpu.kernels.products import Left, Product, Right, Tile
from halfstep.backends.cpu.kernels.staging import clear_padding, padded_length, stage_run
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import I32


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
        outer, (first_row, end_row), (first_panel, end_panel) = my_block(code, tile.rows)
        self.product.begin(code)
        if self.product.needs_staging(self.a.dtype):
            self._stage(code, outer, first_row, end_row)

        weights = code.pointer("weights", self.product.right) + code.pointer("weights.outers")[outer]
        tiles = (end_row - first_row + (tile.rows - 1)) // tile.rows
        share = number("panel_size") // tiles
        sums = code.stack(self.product.sums, tile.rows * tile.columns)
        for panel in code.range(first_panel, end_panel):
            packed, column = weights + panel * number("panel_size"), panel * tile.columns
            start = (
                code.pointer("starts", I32) + (outer * number("panels") + panel) * tile.columns
                if self.has_zero_point
                else None
            )
            for columns in code.cases(number("columns") - column, [self.last_columns or tile.columns, tile.columns]):
                for index in code.range(tiles):
                    row = first_row + index * tile.rows
                    count = (end_row - row).at_most(tile.rows)
                    a = self._left(code, outer, row, first_row, end_row)
                    b = Right(packed, tile.columns, packed + number("panel_size") + share * index, tiles)
                    for rows in code.cases(count, self.product.heights(tile)):
                        part = Tile(rows, round_up(columns, code.isa.lanes))
                        self.product.multiply(
                            part, a, b, sums, tile.columns, start, self.unroll if rows == tile.rows else 1
                        )
                    finish = self.epilogue.along(code, outer, column, Span(columns))
                    for i in code.range(count):
                        finish(row + i, (sums + i * tile.columns).load(Span(columns)))
        self.product.end(code)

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
