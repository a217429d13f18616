"""Finds the patches of floats that the transforms would spoil, and computes those by the definition.

The transforms mix all of a patch's pixels, through terms that cancel. So each output's rounding error follows the
energy of the whole patch, where the definition's follows that of the output's own window.
"""

import itertools
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.codegen.convert import convert
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.tensor import BOOL, F32, I64

# A patch's energy over a window's. An even patch has up to 4, so errors grow at most 16-fold.
_MOST_ENERGY_RATIO = 1024
_LEAST_GAIN = 2.0**-40  # Energies then stay clear of subnormal numbers, which are slow.


def channel_gains(w: np.ndarray) -> np.ndarray:
    """What a unit of energy in each input channel adds to the outputs, as a share of the most that any adds."""
    gains = np.nan_to_num(np.einsum("mcyx,mcyx->c", *[w.astype(F32, copy=False)] * 2))
    return np.maximum(gains / (gains.max() or 1), _LEAST_GAIN).astype(F32)


class Patch(NamedTuple):
    """The pixels of one patch, and its part of the tables `reads` and `writes`."""

    code: KernelCode
    x: Pointer
    reads: Pointer
    writes: Pointer
    size: int
    m: int
    channels: int

    @property
    def side(self) -> int:
        """Of a window."""
        return self.size - self.m + 1

    def spans(self) -> Iterator[tuple[Value, Span]]:
        code, lanes = self.code, self.code.isa.lanes
        for lane, span in code.spans(self.channels, lanes):
            if span.width < lanes and code.isa.has("avx2") and self.x.dtype == F32:
                span = code.first_lanes(code.value(span.width, I64), lanes)
            yield lane, span

    def pixel(self, spot: Value | int, lane: Value, span: Span) -> Value:
        return convert((self.x + lane + self.reads[spot]).load(span), F32)

    def in_patch(self, index: Value, width: int) -> Value:
        """The spot of an output's first tap, or of a tap in the first window: an index into a square that wide."""
        return index // width * self.size + index % width


class Energies:
    """A quick test, made while the patch is transformed, which nearly all ordinary patches pass.

    Every window holds one of the four pixels at the centre, so it has at least the energy of the faintest of those.
    """

    def __init__(self, patch: Patch) -> None:
        code, size = patch.code, patch.size
        middle = size // 2 - 1, size // 2
        self._patch = patch
        self._whole = Variable(code.value(0, F32).spread(code.isa.lanes))
        self._centre = {y * size + x: Variable(self._whole.get()) for y, x in itertools.product(middle, repeat=2)}

    def add(self, lane: Value, square: list[Value]) -> None:
        code, size = self._patch.code, self._patch.size
        rows = (square[start : start + size] for start in range(0, size**2, size))
        whole = reduce(Value.__add__, (reduce(lambda s, x: x.times_plus(x, s), r[1:], r[0] * r[0]) for r in rows))
        totals = [(self._whole, whole), *((each, square[spot] * square[spot]) for spot, each in self._centre.items())]
        for total, squares in totals:
            total.set(_weighed(code, lane, squares, total.get()))

    def has_outlier(self) -> Value:
        """Whether the patch's energy is not finite, or would drown that of a window whose output is kept."""
        patch, code = self._patch, self._patch.code
        least = self._whole.get().fold(Value.__add__) * (1 / _MOST_ENERGY_RATIO)
        faintest = reduce(Value.at_most, (each.get().fold(Value.__add__) for each in self._centre.values()))
        is_finite = least < np.inf
        found = Variable(~is_finite)
        with code.when(is_finite & (faintest < least)):
            found.set(_has_fainter_window(patch, least))
        return found.get()


def _weighed(code: KernelCode, lane: Value, squares: Value, total: Value) -> Value:
    lanes = code.isa.lanes
    return squares.padded(lanes).times_plus((code.pointer("gains", F32) + lane).load(Span(lanes)), total)


def _has_fainter_window(patch: Patch, least: Value) -> Value:
    """A window's strongest pixel does not count, as it may meet a weight of zero."""
    code = patch.code
    energies = code.stack(F32, patch.size**2)
    for spot in code.range(patch.size**2):
        total = Variable(code.value(0, F32).spread(code.isa.lanes))
        for lane, span in patch.spans():
            x = patch.pixel(spot, lane, span)
            total.set(_weighed(code, lane, x * x, total.get()))
        (energies + spot).store(total.get().fold(Value.__add__))
    found = Variable(code.value(0, BOOL))
    for output in code.range(patch.m**2):
        corner = energies + patch.in_patch(output, patch.m)
        taps = [corner[y * patch.size + x] for y, x in itertools.product(range(patch.side), repeat=2)]
        energy = reduce(Value.__add__, taps) - reduce(Value.at_least, taps)
        found.set(found.get() | ((energy < least) & (patch.writes[output] >= 0)))
    return found.get()


def stage_untransformed(patch: Patch, target: Pointer) -> None:
    """As [C / lanes][position][lanes], which fits where the transformed patch would lie."""
    for lane, span in patch.spans():
        for spot in patch.code.range(patch.size**2):
            (target + lane * patch.size**2 + spot * patch.code.isa.lanes).store(patch.pixel(spot, lane, span))


def convolve_directly(patch: Patch, staged: Pointer, filters: Pointer, results: Pointer) -> None:
    """One vector of output channels. `filters` are [C][tap][lanes], and `results` [output][lanes]."""
    code, lanes, taps = patch.code, patch.code.isa.lanes, patch.side**2
    corners = [y * patch.size + x for y, x in itertools.product(range(patch.m), repeat=2)]
    totals = [Variable(code.value(0, F32).spread(lanes)) for _ in corners]
    for channel in code.range(patch.channels):
        pixels = staged + (channel & -lanes) * patch.size**2 + (channel & lanes - 1)
        for tap in code.range(taps):
            w = (filters + (channel * taps + tap) * lanes).load(Span(lanes))
            seen = pixels + patch.in_patch(tap, patch.side) * lanes
            for corner, total in zip(corners, totals, strict=True):
                total.set(seen[corner * lanes].times_plus(w, total.get()))
    for index, total in enumerate(totals):
        (results + index * lanes).store(total.get())
