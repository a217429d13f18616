"""Cuts a GEMM into tasks, and finds a task's block inside its kernel."""

import math
from functools import lru_cache
from typing import NamedTuple

from halfstep.backends.cpu.codegen.code import Value
from halfstep.backends.cpu.kernels.microkernel import Tile
from halfstep.backends.cpu.launch import Argument, KernelCode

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


@lru_cache(maxsize=1024)
def cut(problem: Problem, tile: Tile, most_rows: int, threads: int) -> Blocks:
    """Blocks of at most about `most_rows` rows, and the split among threads that should end soonest."""
    tiles, panels = math.ceil(problem.rows / tile.rows), math.ceil(problem.columns / tile.columns)
    fewest = math.ceil(tiles / max(1, most_rows // tile.rows))

    def duration(split: tuple[int, int]) -> float:
        waves = math.ceil(problem.outers * split[0] * split[1] / threads)
        rows, columns = math.ceil(tiles / split[0]) * tile.rows, math.ceil(panels / split[1]) * tile.columns
        is_fine = waves > 4  # Many blocks to a thread average out, and idle threads steal the rest.
        return waves * problem.block_cycles(
            problem.rows / split[0] if is_fine else rows, problem.columns / split[1] if is_fine else columns
        )

    splits = [
        (row_blocks, column_blocks)
        for column_blocks in range(1, min(panels, threads) + 1)
        for row_blocks in range(fewest, min(tiles, fewest + threads - 1) + 1)
    ]
    row_blocks, column_blocks = min(splits, key=duration)
    # A thread takes a range of tasks. It should keep whichever side is the larger, and share the other.
    keeps_columns = problem.columns * problem.column_bytes > problem.rows * problem.row_bytes
    arguments: dict[str, Argument] = {
        "rows": problem.rows,
        "columns": problem.columns,
        "tiles": tiles,
        "panels": panels,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "row_step": 1 if keeps_columns else column_blocks,
        "column_step": row_blocks if keeps_columns else 1,
    }
    largest = math.ceil(tiles / row_blocks) * tile.rows, math.ceil(panels / column_blocks) * tile.columns
    return Blocks(problem.outers * row_blocks * column_blocks, *largest, arguments)


def my_block(code: KernelCode, tile_rows: int) -> tuple[Value, tuple[Value, Value], tuple[Value, Value]]:
    """This task's outer index, rows and panels, from the arguments that `Blocks` gives."""
    number = code.number
    row_blocks, column_blocks = number("row_blocks"), number("column_blocks")
    outer, block = code.task // (row_blocks * column_blocks), code.task % (row_blocks * column_blocks)
    first_tile, end_tile = code.share(number("tiles"), block // number("row_step") % row_blocks, row_blocks)
    panels = code.share(number("panels"), block // number("column_step") % column_blocks, column_blocks)
    return outer, (first_tile * tile_rows, (end_tile * tile_rows).at_most(number("rows"))), panels
