"""The Winograd kernel whose filters are transformed ahead of time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.gemm import my_block
from halfstep.backends.cpu.kernels.microkernel import Ahead, Left, Product, Right, Sums, Tile
from halfstep.backends.cpu.kernels.winograd.matrices import Matrix, apply_both_ways, transforms
from halfstep.backends.cpu.kernels.winograd.outliers import Energies, Patch, convolve_directly, stage_untransformed
from halfstep.backends.cpu.launch import KernelCode, round_up
from halfstep.layers.tensor import BOOL, F32, I64


class Held(NamedTuple):
    """What scratch memory holds of one patch."""

    pixels: Pointer
    sums: Pointer
    is_direct: Value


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
        # Scratch: the patches as [patch][position][channel], then one panel's sums as [patch][position][NR],
        # then whether each patch is computed by the definition.
        patches = code.scratch.of(self.product.left)
        sums = (patches + number("most_rows") * pitch).of(self.product.sums)
        sums_pitch = positions * tile.columns + code.isa.lanes
        are_direct = (sums + number("most_rows") * sums_pitch).of(BOOL)
        for row in code.range(count):
            self._transform_input(self._patch(code, first + row), patches + row * pitch, are_direct + row)

        for panel in code.range(first_panel, end_panel):
            self._multiply(code, panel, count, patches, Sums(sums, sums_pitch))
            column = panel * tile.columns
            for row in code.range(count):
                for lane in code.range(0, (number("columns") - column).at_most(tile.columns), code.isa.lanes):
                    held = Held(patches + row * pitch, sums + row * sums_pitch + lane, are_direct[row])
                    self._finish(self._patch(code, first + row), column + lane, held)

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

    def _patch(self, code: KernelCode, index: Value) -> Patch:
        reads, writes = code.pointer("reads") + index * self.size**2, code.pointer("writes") + index * self.m**2
        return Patch(code, code.pointer("x", self.source), reads, writes, self.size, self.m, self.channels)

    def _transform_input(self, patch: Patch, target: Pointer, is_direct: Pointer) -> None:
        energies = Energies(patch)
        for lane, span in patch.spans():
            square = [patch.pixel(spot, lane, span) for spot in range(self.size**2)]
            energies.add(lane, square)
            self._store_transformed(square, target + lane)
        is_direct.store(has_outlier := energies.has_outlier())
        with patch.code.when(has_outlier):
            stage_untransformed(patch, target)

    def _store_transformed(self, square: list[Value], target: Pointer) -> None:
        for position, value in enumerate(apply_both_ways(self._matrices()[0], square)):
            (target + position * position_pitch(self.channels, self.product)).store(value)

    def _transformed_back(self, sums: Pointer) -> list[Value]:
        span = Span(sums.code.isa.lanes)
        square = [(sums + position * self.tile.columns).load(span) for position in range(self.size**2)]
        return apply_both_ways(self._matrices()[1], square)

    def _cores(self, patch: Patch, column: Value, held: Held, results: Pointer) -> None:
        """Store a patch's sums for one vector of output channels, as [output][lanes]."""
        code = patch.code
        with code.when(held.is_direct):
            filters = code.pointer("plain_weights", F32) + column * (self.channels * patch.side**2)
            convolve_directly(patch, held.pixels, filters, results)
        with code.when(~held.is_direct):
            for index, value in enumerate(self._transformed_back(held.sums)):
                (results + index * code.isa.lanes).store(value)

    def _finish(self, patch: Patch, column: Value, held: Held) -> None:
        code, lanes = patch.code, patch.code.isa.lanes
        results = code.stack(self.product.sums, self.m**2 * lanes)
        self._cores(patch, column, held, results)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for first in code.range(0, self.m**2, self.m):
                writes, line = patch.writes + first, results + first * lanes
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
