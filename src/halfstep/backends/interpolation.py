"""Which pixels GridSample and RoiAlign read along one axis, and with what weights, in any backend's float32 values."""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfstep.layers.kinds import GridSample, RoiAlign

Real = Any
"""A backend's value. It must be on the left of an operator whose other side is a Python number."""

_CUBIC_A = -0.75


class Arithmetic(NamedTuple):
    """What each backend spells in its own way."""

    number: Callable[[float], Real]
    floor: Callable[[Real], Real]
    rint: Callable[[Real], Real]
    divide: Callable[[Real, Real], Real]
    where: Callable[[Any, Real, Real | float], Real]

    def at_least(self, x: Real, bound: Real | float) -> Real:
        """NaN gives the bound."""
        return self.where(x > bound, x, bound)

    def at_most(self, x: Real, bound: Real | float) -> Real:
        """NaN gives the bound."""
        return self.where(x < bound, x, bound)


class Tap(NamedTuple):
    """A pixel that is not inside counts as zero, and its index may be anything."""

    index: Real
    is_inside: Any
    weight: Real


def grid_position(core: GridSample, unit: Real, size: Real) -> Real:
    return (unit + 1.0) * ((size - 1.0) * 0.5) if core.align_corners else ((unit + 1.0) * size - 1.0) * 0.5


def grid_taps(a: Arithmetic, core: GridSample, position: Real, size: Real) -> list[Tap]:
    """Padding applies to each tap. At a border, clamping the position is the same and cheaper, but for a cubic."""

    def clamped(x: Real) -> Real:
        return a.at_most(a.at_least(x, 0.0), size - 1.0)

    position = clamped(position) if core.padding == "border" and core.mode != "cubic" else position
    if core.mode == "nearest":
        indices, weights = [a.rint(position)], [a.number(1.0)]
    else:
        low = a.floor(position)
        share = position - low
        rest = a.number(1.0) - share
        indices, weights = [low, low + 1.0], [rest, share]
        if core.mode == "cubic":
            indices = [low - 1.0, *indices, low + 2.0]
            weights = [_far_weight(share, rest), _near_weight(share), _near_weight(rest), _far_weight(rest, share)]
    if core.padding == "reflection":
        indices = [_reflected(a, index, size, core.align_corners) for index in indices]
    elif core.padding == "border" and core.mode == "cubic":
        indices = [*map(clamped, indices)]
    return [Tap(index, (index >= 0.0) & (index < size), weight) for index, weight in zip(indices, weights, strict=True)]


def _near_weight(distance: Real) -> Real:
    return (distance * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * distance * distance + 1.0


def _far_weight(share: Real, rest: Real) -> Real:
    """At a distance of 1 + `share`."""
    return share * rest * rest * _CUBIC_A


def _reflected(a: Arithmetic, index: Real, size: Real, about_centres: bool) -> Real:
    period = a.at_least((size - 1.0) * 2.0, 1.0) if about_centres else size * 2.0
    phase = index - a.floor(a.divide(index, period)) * period
    return a.where(phase < size, phase, (period if about_centres else period - 1.0) - phase)


class Bin(NamedTuple):
    """One axis of one of a box's bins. It has `samples` evenly spaced, of which `visits` from `first` can count."""

    start: Real
    length: Real
    samples: Real
    first: Real
    visits: Real
    size: Real
    """Of the map."""

    @staticmethod
    def of(a: Arithmetic, core: RoiAlign, edges: tuple[Real, Real], index: Real, bins: int, size: Real) -> "Bin":
        """Whatever the edges are, `visits` is a whole number that the map's size or `sampling_ratio` bounds."""
        low, high = (edge * core.scale - (0.5 if core.half_pixel else 0.0) for edge in edges)
        length = a.divide(high - low if core.half_pixel else a.at_least(high - low, 1.0), a.number(bins))
        start = low + index * length
        if core.sampling_ratio:
            return Bin(start, length, a.number(core.sampling_ratio), a.number(0), a.number(core.sampling_ratio), size)
        samples = -a.floor(-length)
        step = a.divide(length, samples)  # More than half a pixel, if there are several.
        first = a.at_least(a.floor(a.divide(-start - 1.0, step)) - 1.0, 0.0)
        end = a.at_most(samples, a.floor(a.divide(size - start, step)) + 2.0)
        return Bin(start, length, samples, first, a.at_most(a.at_least(end - first, 0.0), size * 2.0 + 8.0), size)

    def taps(self, a: Arithmetic, visit: Real) -> list[Tap]:
        """A sample up to one pixel outside the map reads its edge."""
        position = self.start + a.divide((self.first + visit + 0.5) * self.length, self.samples)
        is_near = (position >= -1.0) & (position <= self.size)
        position = a.at_most(a.at_least(position, 0.0), self.size - 1.0)
        low = a.floor(position)
        share, high = position - low, a.at_most(low + 1.0, self.size - 1.0)
        is_inside = is_near & (high < self.size)  # Above 2**24, size - 1 may round to the size.
        return [Tap(low, is_inside, a.number(1.0) - share), Tap(high, is_inside, share)]


def pooling_start(a: Arithmetic, core: RoiAlign, rows: Bin, columns: Bin) -> Real:
    """A sample that is not visited is zero, and so is a bin that has none."""
    if core.mode == "avg":
        return a.number(0.0)
    down, across = ((each.visits >= each.samples) & (each.visits > 0.0) for each in (rows, columns))
    return a.where(down & across, a.number(float("-inf")), 0.0)


def pooling_result(a: Arithmetic, core: RoiAlign, rows: Bin, columns: Bin, total: Real) -> Real:
    if core.mode == "max":
        return total
    return total * a.divide(a.number(1.0), a.at_least(rows.samples * columns.samples, 1.0))
