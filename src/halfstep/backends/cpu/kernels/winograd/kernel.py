"""Winograd's kernel, whose filters are transformed ahead of time, and its variants for many filters and for bytes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import CACHE_LINE, Pointer, Span, Value, Variable, power_of_two
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.kernels.blocking import my_block
from halfstep.backends.cpu.kernels.epilogue import Epilogue
from halfstep.backends.cpu.kernels.microkernel import Ahead, Left, Microkernel, Right, Sums, Tile
from halfstep.backends.cpu.kernels.winograd.matrices import (
    POINTS,
    Matrix,
    apply_along_axes,
    transforms,
    whole_multiple,
    whole_transforms,
)
from halfstep.backends.cpu.kernels.winograd.outliers import Energies, convolve_directly, stage_untransformed
from halfstep.backends.cpu.kernels.winograd.patches import Axis, Offsets, Patch, PatchShape, floats_at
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
    shape: PatchShape
    tile: Tile
    unroll: int
    last_columns: int
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        return patch_pitch(self.shape, self.ukernel)

    @property
    def _position_pitch(self) -> int:
        return position_pitch(self.shape, self.ukernel)

    @property
    def _axes(self) -> list[Axis]:
        """Those that are transformed."""
        return [axis for axis in self.shape.axes if axis.size > 1]

    def emit(self, code: KernelCode) -> None:
        tile, number, positions = self.tile, code.number, self.shape.positions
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
                patch = self._patch(code, first + row)
                for lane in code.range(0, (number("columns") - column).at_most(tile.columns), code.isa.lanes):
                    held = Held(patches + row * pitch, sums + row * sums_pitch + lane, are_direct[row])
                    self._finish(patch, column + lane, held)

    def _multiply(self, code: KernelCode, panel: Value, count: Value, patches: Pointer, sums: Sums) -> None:
        ukernel, tile, pitch = self.ukernel, self.tile, self._pitch
        channels = code.value(ukernel.padded_run(self.shape.k), I64)
        tiles, size = (count + (tile.rows - 1)) // tile.rows, channels * tile.columns
        for position in code.range(self.shape.positions):
            packed = code.pointer("weights", ukernel.right) + (panel * self.shape.positions + position) * size
            corner = patches + position * self._position_pitch
            ahead = Ahead.shared(packed + size, channels, tile.columns, tiles)
            for index in code.range(tiles):
                row, end = code.share(count, index, tiles)
                first = corner + row * pitch
                a = Left(lambda i: first + i * pitch, channels)  # noqa: B023
                target = sums._replace(target=sums.target + row * sums.pitch + position * tile.columns)
                for rows in code.cases(end - row, range(1, tile.rows + 1)):
                    b = Right(packed, tile.columns, ahead(index))
                    ukernel.multiply(Tile(rows, tile.columns), a, b, target, self.unroll if rows == tile.rows else 1)

    def _matrices(self, axis: Axis) -> tuple[Matrix, Matrix]:
        """Bt and At."""
        return transforms(axis.size, axis.m, axis.stride)[::2]

    def _patch(self, code: KernelCode, index: Value) -> Patch:
        return Patch(code, self.shape, self.source, index)

    def _transform_input(self, patch: Patch, target: Pointer, is_direct: Pointer) -> None:
        energies = Energies(patch)

        def load(pixels: list[Pointer], positions: range, lane: Value, span: Span) -> list[Value]:
            values = [floats_at(each, span) for each in pixels]
            energies.add(lane, positions, values)
            return values

        self._transform(patch, target, patch.spans, load)
        is_direct.store(has_outlier := energies.has_outlier())
        with patch.code.when(has_outlier):
            stage_untransformed(patch, target, self._position_pitch)

    def _transform(
        self,
        patch: Patch,
        target: Pointer,
        spans: Callable[[], Iterator[tuple[Value, Span]]],
        load: Callable[[list[Pointer], range, Value, Span], list[Value]],
    ) -> None:
        def transform(offsets: Offsets, lane: Value, span: Span, first: Pointer) -> None:
            apply_along_axes(
                [self._matrices(axis)[0] for axis in self._axes],
                lambda positions: load(patch.pixels(offsets, lane, positions), positions, lane, span),
                lambda position, value: (first + position * self._position_pitch).store(value),
            )

        for group in patch.groups():
            offsets = patch.offsets(group)
            for lane, span in spans():
                transform(offsets, lane, span, target + group * self.shape.channels + lane)

    def _transform_back(self, sums: Pointer, results: Pointer, finish: Callable[[Value], Value]) -> None:
        span = Span(sums.code.isa.lanes)
        apply_along_axes(
            [self._matrices(axis)[1] for axis in self._axes],
            lambda positions: [(sums + each * self.tile.columns).load(span) for each in positions],
            lambda output, value: (results + output * span.width).store(finish(value)),
        )

    def _cores(self, patch: Patch, column: Value, held: Held, results: Pointer) -> None:
        """Store a patch's sums for one vector of output channels, as [output][lanes]."""
        code = patch.code
        with code.when(held.is_direct):
            filters = code.pointer("plain_weights", F32) + column * code.number("filter_size")
            convolve_directly(patch, held.pixels, self._position_pitch, filters, results)
        with code.when(~held.is_direct):
            self._transform_back(held.sums, results, lambda total: total)

    def _finish(self, patch: Patch, column: Value, held: Held) -> None:
        code, lanes = patch.code, patch.code.isa.lanes
        outputs, m = len(self.shape.corners), self._axes[-1].m
        results = code.stack(self.ukernel.sums, outputs * lanes)
        self._cores(patch, column, held, results)
        for width in code.cases(code.number("columns") - column, [self.last_columns or lanes, lanes]):
            finisher = self.epilogue.along(code, code.value(0, I64), column, Span(width))
            for line in code.range(outputs // m):
                row, spacing, kept = patch.line(line)
                with code.when(kept[0]):
                    spots = [is_kept.choose(spot, 0) for spot, is_kept in enumerate(kept)]
                    cores = [(results + (line * m + spot) * lanes).load(Span(width)) for spot in spots]
                    finisher.several([row + spot * spacing for spot in spots], cores)


def position_pitch(shape: PatchShape, ukernel: Microkernel) -> int:
    """From one position's channels to the next: whole cache lines, with room for the last group's last vector."""
    line = CACHE_LINE // ukernel.left.itemsize
    return round_up(shape.k - shape.channels + round_up(shape.channels, line), line)


def patch_pitch(shape: PatchShape, ukernel: Microkernel) -> int:
    """From one patch to the next: an odd number of cache lines."""
    line = CACHE_LINE // ukernel.left.itemsize
    return (shape.positions * position_pitch(shape, ukernel) // line | 1) * line


@dataclass(frozen=True)
class LeanWinograd(Winograd):
    """For 3 x 3 filters that are many and meet few patches. They stay as they are, a quarter of the size to fetch.

    A tile is one row of positions for a few patches, and that row of G w Gt is made in registers for each channel.
    G's rows are then (1, p, p squared) for each point p, as the patches take its divisors.
    """

    @property
    def size(self) -> int:
        return self._axes[0].size

    @property
    def channels(self) -> int:
        return self.shape.channels

    def _matrices(self, axis: Axis) -> tuple[Matrix, Matrix]:
        b, g, a = transforms(axis.size, axis.m)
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

    def _matrices(self, axis: Axis) -> tuple[Matrix, Matrix]:
        whole = whole_transforms(axis.size)
        return whole.b, whole.a

    def _transform_input(self, patch: Patch, target: Pointer, is_direct: Pointer) -> None:
        """No patch is computed directly, as nothing is rounded. The bytes past the last channel meet zero weights."""
        channels = self.shape.channels
        width = min(2 * patch.code.isa.lanes, power_of_two(channels))
        self._transform(
            patch,
            target,
            lambda: ((lane, Span(width)) for lane in patch.code.range(0, round_up(channels, width), width)),
            lambda pixels, positions, lane, span: [convert(each.load(span), I16) for each in pixels],
        )

    def _cores(self, patch: Patch, column: Value, held: Held, results: Pointer) -> None:
        code, (odd, twos) = patch.code, whole_multiple(self.shape.sizes)
        inverse = (pow(odd, -1, 2**32) + 2**31) % 2**32 - 2**31
        start = (code.pointer("starts", I32) + column).load(Span(code.isa.lanes)) << twos if self.has_starts else 0
        self._transform_back(held.sums, results, lambda total: (total * inverse + start).shifted_right(twos))
