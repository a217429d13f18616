"""The kernel whose filters are transformed ahead of time."""

from dataclasses import dataclass

from halfstep.backends.cpu.code import Pointer, Span, Value
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.gemm import my_block
from halfstep.backends.cpu.kernels.products import FLOAT, Ahead, Left, Right, Sums, Tile
from halfstep.backends.cpu.kernels.winograd.matrices import Matrix, apply_both_ways, transforms
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import F32, I64


@dataclass(frozen=True)
class Winograd:
    size: int
    m: int
    tile: Tile
    unroll: int
    channels: int
    last_columns: int
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        return patch_pitch(self.size, self.channels)

    def emit(self, code: KernelCode) -> None:
        tile, number, positions = self.tile, code.number, self.size**2
        _, (first, end), (first_panel, end_panel) = my_block(code, tile.rows)
        count, pitch = end - first, self._pitch
        # Scratch: the patches as [patch][position][channel], then one panel's sums as [patch][position][NR].
        patches = code.scratch.of(F32)
        sums = patches + number("most_rows") * pitch
        sums_pitch = positions * tile.columns + code.isa.lanes
        for patch in code.range(count):
            self._transform_input(code, first + patch, patches + patch * pitch)

        for panel in code.range(first_panel, end_panel):
            self._multiply(code, panel, count, patches, Sums(sums, sums_pitch))
            column = panel * tile.columns
            for patch in code.range(count):
                for lane in code.range(0, (number("columns") - column).at_most(tile.columns), code.isa.lanes):
                    self._transform_output(code, first + patch, column + lane, sums + patch * sums_pitch + lane)

    def _multiply(self, code: KernelCode, panel: Value, count: Value, patches: Pointer, sums: Sums) -> None:
        tile, channels, pitch = self.tile, code.value(self.channels, I64), self._pitch
        tiles, size = (count + (tile.rows - 1)) // tile.rows, channels * tile.columns
        for position in code.range(self.size**2):
            packed = code.pointer("weights", F32) + (panel * self.size**2 + position) * size
            corner = patches + position * round_up(self.channels, 16)
            ahead = Ahead.shared(packed + size * 2, channels, tile.columns, tiles)
            for index in code.range(tiles):
                row = index * tile.rows
                a = Left(lambda i: corner + row * pitch + i * pitch, channels)  # noqa: B023
                target = sums._replace(target=sums.target + row * sums.pitch + position * tile.columns)
                for rows in code.cases(count - row, range(1, tile.rows + 1)):
                    b = Right(packed, tile.columns, ahead(index))
                    FLOAT.multiply(Tile(rows, tile.columns), a, b, target, self.unroll if rows == tile.rows else 1)

    def _input_matrix(self) -> Matrix:
        return transforms(self.size, self.m)[0]

    def _transform_input(self, code: KernelCode, patch: Value, target: Pointer) -> None:
        size, lanes = self.size, code.isa.lanes
        x, spots = code.pointer("x", F32), code.pointer("reads") + patch * (size * size)
        for lane, span in code.spans(self.channels, lanes):
            if span.width < lanes and code.isa.has("avx2"):
                span = code.first_lanes(code.value(span.width, I64), lanes)
            square = [[(x + lane + spots[i * size + j]).load(span) for j in range(size)] for i in range(size)]
            for i, row in enumerate(apply_both_ways(self._input_matrix(), square)):
                for j, value in enumerate(row):
                    (target + lane + round_up(self.channels, 16) * (i * size + j)).store(value)

    def _transform_output(self, code: KernelCode, patch: Value, column: Value, sums: Pointer) -> None:
        size, lanes = self.size, code.isa.lanes
        square = [
            [(sums + (i * size + j) * self.tile.columns).load(Span(lanes)) for j in range(size)] for i in range(size)
        ]
        results = code.stack(F32, self.m**2 * lanes)
        for index, value in enumerate(
            value for row in apply_both_ways(transforms(self.size, self.m)[2], square) for value in row
        ):
            (results + index * lanes).store(value)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for first in code.range(0, self.m**2, self.m):
                writes, line = code.pointer("writes") + patch * self.m**2 + first, results + first * lanes
                with code.when(writes[0] >= 0):
                    spots = [(writes[spot] >= 0).choose(spot, 0) for spot in range(self.m)]
                    cores = [(line + spot * lanes).load(Span(width)) for spot in spots]
                    finisher.several([writes[spot] for spot in spots], cores)


def patch_pitch(size: int, channels: int) -> int:
    """From one patch to the next: an odd number of cache lines."""
    return (size**2 * round_up(channels, 16) // 16 | 1) * 16
