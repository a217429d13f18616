"""The Winograd kernel that transforms its filters as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.microkernel import Sums
from halfstep.backends.cpu.kernels.winograd.kernel import Winograd
from halfstep.backends.cpu.kernels.winograd.matrices import POINTS, Matrix, transforms
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.tensor import F32, I64

CHANNELS_AT_ONCE = 32  # The filters of this many channels stay in the first-level cache.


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
                (filters + ahead.get()).prefetch(level=2)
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
