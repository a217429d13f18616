"""Cuts a GEMM into tasks, and finds a task's block inside its kernel."""

from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Value
from halfstep.backends.cpu.kernels.microkernel import Tile
from halfstep.backends.cpu.launch import Argument, KernelCode
from halfstep.ir.sizes.arithmetic import arange, choose, divide_up, largest, smallest, upper_bound
from halfstep.ir.sizes.caches import size_cache
from halfstep.ir.sizes.terms import Term, is_one

_BYTES_PER_CYCLE = 8  # A core's bandwidth from beyond its own caches.
_CYCLES_PER_TASK = 400


class Problem(NamedTuple):
    """`outers` GEMMs of `rows` by `columns`. The bytes are those that each row and each column must fetch."""

    outers: int
    rows: int
    columns: int
    cycles_per_result: float
    row_bytes: float
    column_bytes: float

    @property
    def cycles(self) -> float:
        return self.outers * self.block_cycles(self.rows, self.columns)

    def block_cycles(self, rows: float, columns: float) -> float:
        fetched = rows * self.row_bytes + columns * self.column_bytes
        return rows * columns * self.cycles_per_result + fetched / _BYTES_PER_CYCLE + _CYCLES_PER_TASK


class Blocks(NamedTuple):
    tasks: int
    most_rows: int
    most_columns: int
    arguments: dict[str, Argument]


@size_cache(maxsize=1024)
def cut(problem: Problem, tile: Tile, most_rows: int, threads: int) -> Blocks:
    """Blocks of at most about `most_rows` rows, and the split among threads that should end soonest."""
    tiles, panels = divide_up(problem.rows, tile.rows), divide_up(problem.columns, tile.columns)
    row_blocks, column_blocks = divide_up(tiles, largest(1, most_rows // tile.rows)), 1
    if not is_one(threads):
        row_counts = smallest(row_blocks + arange(upper_bound(threads)), smallest(tiles, row_blocks + threads - 1))
        column_counts = smallest(1 + arange(min(upper_bound(panels), upper_bound(threads))), smallest(panels, threads))
        best = _durations(problem, tile, row_counts, column_counts[:, None], threads).argmin()
        more_columns, more_rows = divmod(best if isinstance(best, Term) else int(best), upper_bound(threads))
        row_blocks, column_blocks = row_blocks + more_rows, 1 + more_columns
    # A thread takes a range of tasks. It should keep whichever side is the larger, and share the other.
    keeps_columns = problem.columns * problem.column_bytes > problem.rows * problem.row_bytes
    arguments: dict[str, Argument] = {
        "rows": problem.rows,
        "columns": problem.columns,
        "tiles": tiles,
        "panels": panels,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "row_step": choose(keeps_columns, 1, column_blocks),
        "column_step": choose(keeps_columns, row_blocks, 1),
    }
    most = divide_up(tiles, row_blocks) * tile.rows, divide_up(panels, column_blocks) * tile.columns
    return Blocks(problem.outers * row_blocks * column_blocks, *most, arguments)


def _durations(problem: Problem, tile: Tile, row_blocks: np.ndarray, column_blocks: np.ndarray, threads: int) -> Any:
    waves = divide_up(problem.outers * row_blocks * column_blocks, threads)
    rows = divide_up(problem.rows, row_blocks * tile.rows) * tile.rows
    columns = divide_up(problem.columns, column_blocks * tile.columns) * tile.columns
    is_fine = waves > 4  # Many blocks to a thread average out, and idle threads steal the rest.
    return waves * problem.block_cycles(
        choose(is_fine, problem.rows / row_blocks, rows), choose(is_fine, problem.columns / column_blocks, columns)
    )


def my_block(code: KernelCode, tile_rows: int) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
    """This task's outer index, rows and panels, from the arguments that `Blocks` gives."""
    number = code.number
    row_blocks, column_blocks = number("row_blocks"), number("column_blocks")
    outer, block = code.task // (row_blocks * column_blocks), code.task % (row_blocks * column_blocks)
    first_tile, end_tile = code.share(number("tiles"), block // number("row_step") % row_blocks, row_blocks)
    panels = code.share(number("panels"), block // number("column_step") % column_blocks, column_blocks)
    return outer, (first_tile * tile_rows, (end_tile * tile_rows).at_most(number("rows"))), panels
