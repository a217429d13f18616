"""Finds the patches of floats that the transforms would spoil, and computes those by the definition.

The transforms mix all of a patch's pixels, through terms that cancel. So each output's rounding error follows the
energy of the whole patch, where the definition's follows that of the output's own window.
"""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from halfstep.backends.cpu.codegen.code import Pointer, Span, Value, Variable
from halfstep.backends.cpu.kernels.winograd.patches import Axis, Patch, floats_at
from halfstep.backends.cpu.launch import KernelCode
from halfstep.layers.tensor import BOOL, F32

# A patch's energy over a window's. An even patch has up to 4, so errors grow at most 16-fold.
_MOST_ENERGY_RATIO = 1024
_LEAST_GAIN = 2.0**-40  # Energies then stay clear of subnormal numbers, which are slow.


def channel_gains(w: np.ndarray) -> np.ndarray:
    """What a unit of energy in each input channel adds to the outputs, as a share of the most that any adds."""
    flat = w.astype(F32, copy=False).reshape(*w.shape[:2], -1)
    gains = np.nan_to_num(np.einsum("mct,mct->c", flat, flat))
    return np.maximum(gains / (gains.max() or 1), _LEAST_GAIN).astype(F32)


class Energies:
    """A quick test, made while the patch is transformed, which nearly all ordinary patches pass.

    Every window holds one of a few pixels near the centre, so it has at least the energy of the faintest of those.
    """

    def __init__(self, patch: Patch) -> None:
        code, shape = patch.code, patch.shape
        self._patch = patch
        self._whole = Variable(code.value(0, F32).spread(code.isa.lanes))
        self._centre = {each: Variable(self._whole.get()) for each in shape.positions_of([*map(_centres, shape.axes)])}

    def add(self, lane: Value, positions: range, pixels: list[Value]) -> None:
        code = self._patch.code
        squares = reduce(lambda total, x: x.times_plus(x, total), pixels[1:], pixels[0] * pixels[0])
        self._whole.set(_weighed(code, lane, squares, self._whole.get()))
        for position, x in zip(positions, pixels, strict=True):
            if total := self._centre.get(position):
                total.set(_weighed(code, lane, x * x, total.get()))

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


def _centres(axis: Axis) -> list[int]:
    """Each window holds one of these in every group. There are two or more, so a lone outlier leaves one faint."""
    fewest_taps = axis.taps - (axis.groups - 1) * axis.side
    found: list[int] = []
    for start in range(0, axis.last_start + 1, axis.stride):
        if not found or found[-1] < start:
            found.append(min(start + fewest_taps - 1, axis.last_start))
    return (
        found if len(found) > 1 or axis.size == 1 else [*found, found[0] + (1 if 2 * found[0] < axis.size - 1 else -1)]
    )


def _each_tap(patch: Patch) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over the filter's taps, with the group and the position of each."""
    table = patch.code.pointer("tap_table")
    for tap in patch.code.range(math.prod(axis.taps for axis in patch.shape.axes)):
        yield tap, table[tap * 2], table[tap * 2 + 1]


def _has_fainter_window(patch: Patch, least: Value) -> Value:
    """A window's strongest pixel does not count, as it may meet a weight of zero."""
    code, shape = patch.code, patch.shape
    energies = code.stack(F32, shape.groups * shape.positions)
    for group, position, pixel in patch.each_pixel():
        total = Variable(code.value(0, F32).spread(code.isa.lanes))
        for lane, span in patch.spans():
            x = floats_at(pixel + lane, span)
            total.set(_weighed(code, lane, x * x, total.get()))
        (energies + group * shape.positions + position).store(total.get().fold(Value.__add__))
    sums, strongest = (Variable(code.value(0, F32).spread(len(shape.corners))) for _ in range(2))
    for _, group, position in _each_tap(patch):
        first = energies + group * shape.positions + position
        seen = first.load(Span(shape.corners[-1] + 1)).lanes(shape.corners)
        sums.set(sums.get() + seen)
        strongest.set(strongest.get().at_least(seen))
    others, found = code.stack(F32, len(shape.corners)), Variable(code.value(0, BOOL))
    others.store(sums.get() - strongest.get())
    for output in code.range(len(shape.corners)):
        found.set(found.get() | ((others[output] < least) & patch.output(output)[1]))
    return found.get()


def stage_untransformed(patch: Patch, target: Pointer, pitch: int) -> None:
    """Where the transformed patch would lie, with its positions `pitch` apart."""
    for group, position, pixel in patch.each_pixel():
        for lane, span in patch.spans():
            (target + position * pitch + group * patch.shape.channels + lane).store(floats_at(pixel + lane, span))


def convolve_directly(patch: Patch, staged: Pointer, pitch: int, filters: Pointer, results: Pointer) -> None:
    """One vector of output channels. `filters` are [C][tap][lanes], and `results` [output][lanes]."""
    code, shape, lanes = patch.code, patch.shape, patch.code.isa.lanes
    taps = math.prod(axis.taps for axis in shape.axes)
    totals = [Variable(code.value(0, F32).spread(lanes)) for _ in shape.corners]
    for tap, group, position in _each_tap(patch):
        seen = staged + position * pitch + group * shape.channels
        for channel in code.range(shape.channels):
            w = (filters + (channel * taps + tap) * lanes).load(Span(lanes))
            for corner, total in zip(shape.corners, totals, strict=True):
                total.set((seen + channel)[corner * pitch].times_plus(w, total.get()))
    for index, total in enumerate(totals):
        (results + index * lanes).store(total.get())
