"""Winograd's kernel, whose filters are transformed ahead of time, and its variants for many filters and for bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.blocking import my_block
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import Ahead, Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.winograd.matrices import (
    POINTS,
    Matrix,
    apply_both_ways,
    transforms,
    whole_transforms,
)
from halfstep.backends.cpu.kernels.winograd.outliers import Energies, Patch, convolve_directly, stage_untransformed
from halfstep.backends.cpu.launch import KernelCode
from halfstep.ir.sizes.arithmetic import round_up
from halfstep.layers.tensor import BOOL, F32, I16, I32, I64

CHANNELS_AT_ONCE = 32  # The filters of this many channels stay in the first-level cache.


class Held(NamedTuple):
    """What scratch memory holds of one patch."""

    pixels: Pointer
    sums: Pointer
    is_direct: Value


@dataclass(frozen=True)
class Winograd:
    source: np.dtype
    ukernel: Microkernel
    size: int
    m: int
    tile: Tile
    unroll: int
    channels: int
    last_columns: int
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        return patch_pitch(self.size, self.channels, self.ukernel)

    def emit(self, code: KernelCode) -> None:
        tile, number, positions = self.tile, code.number, self.size**2
        _, (first, end), (first_panel, end_panel) = my_block(code, tile.rows)
        count, pitch = end - first, self._pitch
        # Scratch: the patches as [patch][position][channel], then one panel's sums as [patch][position][NR],
        # then whether each patch is computed by the definition.
        patches = code.scratch.of(self.ukernel.left)
        sums = (patches + number("most_rows") * pitch).of(self.ukernel.sums)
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
        ukernel, tile, pitch = self.ukernel, self.tile, self._pitch
        channels = code.value(ukernel.padded_run(self.channels), I64)
        tiles, size = (count + (tile.rows - 1)) // tile.rows, channels * tile.columns
        for position in code.range(self.size**2):
            packed = code.pointer("weights", ukernel.right) + (panel * self.size**2 + position) * size
            corner = patches + position * position_pitch(self.channels, ukernel)
            ahead = Ahead.shared(packed + size * 2, channels, tile.columns, tiles)
            for index in code.range(tiles):
                row = index * tile.rows
                a = Left(lambda i: corner + row * pitch + i * pitch, channels)  # noqa: B023
                target = sums._replace(target=sums.target + row * sums.pitch + position * tile.columns)
                for rows in code.cases(count - row, range(1, tile.rows + 1)):
                    b = Right(packed, tile.columns, ahead(index))
                    ukernel.multiply(Tile(rows, tile.columns), a, b, target, self.unroll if rows == tile.rows else 1)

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
            (target + position * position_pitch(self.channels, self.ukernel)).store(value)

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
        results = code.stack(self.ukernel.sums, self.m**2 * lanes)
        self._cores(patch, column, held, results)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for first in code.range(0, self.m**2, self.m):
                writes, line = patch.writes + first, results + first * lanes
                with code.when(writes[0] >= 0):
                    spots = [(writes[spot] >= 0).choose(spot, 0) for spot in range(self.m)]
                    cores = [(line + spot * lanes).load(Span(width)) for spot in spots]
                    finisher.several([writes[spot] for spot in spots], cores)


def position_pitch(channels: int, ukernel: Microkernel) -> int:
    """From one position's channels to the next: whole cache lines."""
    return round_up(channels, CACHE_LINE // ukernel.left.itemsize)


def patch_pitch(size: int, channels: int, ukernel: Microkernel) -> int:
    """From one patch to the next: an odd number of cache lines."""
    line = CACHE_LINE // ukernel.left.itemsize
    return (size**2 * position_pitch(channels, ukernel) // line | 1) * line


@dataclass(frozen=True)
class LeanWinograd(Winograd):
    """For 3 x 3 filters that are many and meet few patches. They stay as they are, a quarter of the size to fetch.

    A tile is one row of positions for a few patches, and that row of G w Gt is made in registers for each channel.
    G's rows are then (1, p, p squared) for each point p, as the patches take its divisors.
    """

    def _matrices(self) -> tuple[Matrix, Matrix]:
        b, g, a = transforms(self.size, self.m)
        return (np.array(b) * np.append(g[:-1, 0], 1)[:, None]).tolist(), a

    def _multiply(self, code: KernelCode, panel: Value, count: Value, patches: Pointer, sums: Sums) -> None:
        lanes, rows = code.isa.lanes, self.tile.rows
        tiles = (count + (rows - 1)) // rows
        for spare in code.range(count * self._pitch, tiles * rows * self._pitch, lanes):
            (patches + spare).store(code.value(0, F32), Span(lanes))
        for offset in code.range(0, tiles * rows * sums.pitch, lanes):
            (sums.target + offset).store(code.value(0, F32), Span(lanes))
        for first in code.range(0, self.channels, CHANNELS_AT_ONCE):
            filters = code.pointer("weights", F32) + (panel * self.channels + first) * (9 * lanes)
            ahead = Variable(code.value(2 * CHANNELS_AT_ONCE * 9 * lanes, I64))
            stride = (tiles * (2 * self.size) + (9 * lanes - 1)) // (tiles * (2 * self.size))
            for row in code.range(0, count, rows):
                for i in range(self.size):
                    a = patches + row * self._pitch + first + i * self.size * self.channels
                    c = sums.target + row * sums.pitch + i * self.size * lanes
                    self._row_of_positions(i, a, filters, sums._replace(target=c), ahead, stride)

    def _row_of_positions(self, i: int, a: Pointer, filters: Pointer, c: Sums, ahead: Variable, stride: Value) -> None:
        code, span, pitch = a.code, Span(a.code.isa.lanes), self._pitch
        spots = [(patch, j) for j in range(self.size) for patch in range(self.tile.rows)]
        places = {(patch, j): c.target + c.pitch * patch + j * span.width for patch, j in spots}
        totals = {spot: Variable(place.load(span)) for spot, place in places.items()}
        for channel in code.range(CHANNELS_AT_ONCE):
            for _ in range(2):
                (filters + ahead.get()).prefetch()
                ahead.set(ahead.get() + stride)
            w = [(filters + channel * (9 * span.width) + tap * span.width).load(span) for tap in range(9)]
            row = [_at_point(i, w[column::3]) for column in range(3)]
            for j in range(self.size):
                u = _at_point(j, row)
                for patch in range(self.tile.rows):
                    x = (a + channel)[patch * pitch + j * self.channels]
                    totals[patch, j].set(x.times_plus(u, totals[patch, j].get()))
                code.keep_order()
        for spot, place in places.items():
            place.store(totals[spot].get())


def _at_point(index: int, terms: Sequence[Value]) -> Value:
    """A quadratic's value, by Horner's rule. The last point is infinity."""
    constant, linear, square = terms
    if index == len(POINTS[6]):
        return square
    point = POINTS[6][index]
    return square.times_plus(point, linear).times_plus(point, constant) if point else constant


@dataclass(frozen=True)
class ExactWinograd(Winograd):
    """For bytes. Its matrices are whole numbers, so its sums equal those of a direct convolution exactly.

    Patches and filters fit 16 bits once transformed. Their sums wrap around in 32, which does no harm: the result is a
    known multiple of the true sum, modulo 2**32. An odd factor of that multiple has an inverse, and its factors of two
    cost as many of the high bits.
    """

    has_starts: bool

    def _matrices(self) -> tuple[Matrix, Matrix]:
        whole = whole_transforms(self.size)
        return whole.b, whole.a

    def _transform_input(self, patch: Patch, target: Pointer, is_direct: Pointer) -> None:
        """No patch is computed directly, as nothing is rounded. The bytes past the last channel meet zero weights."""
        width = 2 * patch.code.isa.lanes
        for lane in patch.code.range(0, round_up(self.channels, width), width):
            pixels = (patch.x + lane + patch.reads[spot] for spot in range(self.size**2))
            self._store_transformed([convert(each.load(Span(width)), I16) for each in pixels], target + lane)

    def _cores(self, patch: Patch, column: Value, held: Held, results: Pointer) -> None:
        code, whole = patch.code, whole_transforms(self.size)
        inverse = (pow(whole.odd, -1, 2**32) + 2**31) % 2**32 - 2**31
        cores = [each * inverse for each in self._transformed_back(held.sums)]
        if self.has_starts:
            start = (code.pointer("starts", I32) + column).load(Span(code.isa.lanes)) << whole.twos
            cores = [each + start for each in cores]
        for index, each in enumerate(cores):
            (results + index * code.isa.lanes).store(each.shifted_right(whole.twos))
