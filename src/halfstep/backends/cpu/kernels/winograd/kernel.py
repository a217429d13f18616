"""The kernel whose filters are transformed ahead of time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.code import CACHE_LINE, Pointer, Span, Value
from halfstep.backends.cpu.convert import convert
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.gemm import my_block
from halfstep.backends.cpu.kernels.products import Ahead, Left, Product, Right, Sums, Tile
from halfstep.backends.cpu.kernels.winograd.matrices import Matrix, apply_both_ways, transforms
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import F32, I64


@dataclass(frozen=True)
class Winograd:
    source: np.dtype
    product: Product
    size: int
    m: int
    tile: Tile
    unroll: int
    channels: int
    last_columns: int
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        return patch_pitch(self.size, self.channels, self.product)

    def emit(self, code: KernelCode) -> None:
        tile, number, positions = self.tile, code.number, self.size**2
        _, (first, end), (first_panel, end_panel) = my_block(code, tile.rows)
        count, pitch = end - first, self._pitch
        # Scratch: the patches as [patch][position][channel], then one panel's sums as [patch][position][NR].
        patches = code.scratch.of(self.product.left)
        sums = (patches + number("most_rows") * pitch).of(self.product.sums)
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
        product, tile, pitch = self.product, self.tile, self._pitch
        channels = code.value(product.padded_run(self.channels), I64)
        tiles, size = (count + (tile.rows - 1)) // tile.rows, channels * tile.columns
        for position in code.range(self.size**2):
            packed = code.pointer("weights", product.right) + (panel * self.size**2 + position) * size
            corner = patches + position * position_pitch(self.channels, product)
            ahead = Ahead.shared(packed + size * 2, channels, tile.columns, tiles)
            for index in code.range(tiles):
                row = index * tile.rows
                a = Left(lambda i: corner + row * pitch + i * pitch, channels)  # noqa: B023
                target = sums._replace(target=sums.target + row * sums.pitch + position * tile.columns)
                for rows in code.cases(count - row, range(1, tile.rows + 1)):
                    b = Right(packed, tile.columns, ahead(index))
                    product.multiply(Tile(rows, tile.columns), a, b, target, self.unroll if rows == tile.rows else 1)

    def _matrices(self) -> tuple[Matrix, Matrix]:
        """Bt and At."""
        return transforms(self.size, self.m)[::2]

    def _squares(self, code: KernelCode, spots: Pointer) -> Iterator[tuple[Value, list[Value]]]:
        """A patch, one vector of channels at a time."""
        x, lanes = code.pointer("x", self.source), code.isa.lanes
        for lane, span in code.spans(self.channels, lanes):
            if span.width < lanes and code.isa.has("avx2") and self.source == F32:
                span = code.first_lanes(code.value(span.width, I64), lanes)
            yield lane, [convert((x + lane + spots[spot]).load(span), F32) for spot in range(self.size**2)]

    def _cores(self, code: KernelCode, column: Value, results: list[Value]) -> list[Value]:
        return results

    def _transform_input(self, code: KernelCode, patch: Value, target: Pointer) -> None:
        for lane, square in self._squares(code, code.pointer("reads") + patch * self.size**2):
            for position, value in enumerate(apply_both_ways(self._matrices()[0], square)):
                (target + lane + position * position_pitch(self.channels, self.product)).store(value)

    def _transform_output(self, code: KernelCode, patch: Value, column: Value, sums: Pointer) -> None:
        lanes = code.isa.lanes
        square = [(sums + position * self.tile.columns).load(Span(lanes)) for position in range(self.size**2)]
        results = code.stack(self.product.sums, self.m**2 * lanes)
        for index, value in enumerate(self._cores(code, column, apply_both_ways(self._matrices()[1], square))):
            (results + index * lanes).store(value)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for first in code.range(0, self.m**2, self.m):
                writes, line = code.pointer("writes") + patch * self.m**2 + first, results + first * lanes
                with code.when(writes[0] >= 0):
                    spots = [(writes[spot] >= 0).choose(spot, 0) for spot in range(self.m)]
                    cores = [(line + spot * lanes).load(Span(width)) for spot in spots]
                    finisher.several([writes[spot] for spot in spots], cores)


def position_pitch(channels: int, product: Product) -> int:
    """From one position's channels to the next: whole cache lines."""
    return round_up(channels, CACHE_LINE // product.left.itemsize)


def patch_pitch(size: int, channels: int, product: Product) -> int:
    """From one patch to the next: an odd number of cache lines."""
    line = CACHE_LINE // product.left.itemsize
    return (size**2 * position_pitch(channels, product) // line | 1) * line
