"""Ways to choose the range that a tensor's 256 levels cover."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfstep.quantize.calibration.statistics import Histogram, TensorStatistics

DEFAULT_CALIBRATOR = "minmax"
_KEPT_SHARE = 0.9999
_ENTROPY_BINS = 2048
_SHRINKS = 2.0 ** -np.linspace(0, 6, 73)
"""The shares of an extreme at which a search tries to cut: twelve to each halving."""


class Range(NamedTuple):
    """It always holds zero."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def union(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))


def choose_range(statistics: TensorStatistics, calibrator: str, *, symmetric: bool) -> Range:
    full = Range(min(statistics.low, 0.0), max(statistics.high, 0.0))
    if statistics.histogram is not None and statistics.histogram.counts.size:
        return CALIBRATORS[calibrator](statistics.histogram, full, symmetric)
    return full


def _minmax(histogram: Histogram, full: Range, symmetric: bool) -> Range:
    return full


def _percentile(histogram: Histogram, full: Range, symmetric: bool) -> Range:
    """Cut at most 0.01% of the non-zero values off each end."""
    totals = np.cumsum(histogram.counts)
    first, last = np.searchsorted(totals, [totals[-1] * (1 - _KEPT_SHARE), totals[-1] * _KEPT_SHARE])
    return Range(min(float(histogram.lower[first]), 0.0), max(float(histogram.upper[last]), 0.0))


def _mse(histogram: Histogram, full: Range, symmetric: bool) -> Range:
    """The least squared error of rounding and clipping together, found for one end at a time."""
    centres, counts = histogram.centres, histogram.counts

    def best(lows: np.ndarray, highs: np.ndarray) -> Range:
        steps = (highs - lows)[:, None] / 255
        beyond = centres - np.clip(centres, lows[:, None], highs[:, None])
        rounding = np.minimum(steps**2 / 12, centres**2)
        index = np.argmin((np.where(beyond == 0, rounding, beyond**2 + steps**2 / 12) * counts).sum(axis=1))
        return Range(float(lows[index]), float(highs[index]))

    if symmetric:
        limits = max(-full.low, full.high) * _SHRINKS
        return best(-limits, limits)
    chosen = full
    for _ in range(2):
        chosen = best(np.full_like(_SHRINKS, chosen.low), full.high * _SHRINKS)
        chosen = best(full.low * _SHRINKS, np.full_like(_SHRINKS, chosen.high))
    return chosen


def _entropy(histogram: Histogram, full: Range, symmetric: bool) -> Range:
    """The cut in magnitude whose levels lose the least information, by Kullback-Leibler divergence."""
    edges = np.linspace(0, max(-full.low, full.high) * (1 + 1e-9), _ENTROPY_BINS + 1)
    counts = np.diff(histogram.count_below(edges) - histogram.count_below(-edges))
    counts[0] = counts[1]  # What lies this close to zero is not lost by rounding to it.

    def clipped(cut: int) -> Range:
        return Range(max(full.low, -float(edges[cut])), min(full.high, float(edges[cut])))

    def divergence(cut: int) -> float:
        levels = 128 if symmetric else int(256 * edges[cut] / clipped(cut).width)
        return _divergence(counts, cut, min(levels, cut))

    return clipped(min(range(_ENTROPY_BINS, 127, -8), key=divergence))


def _divergence(counts: np.ndarray, cut: int, levels: int) -> float:
    """Between the counts clipped to `cut` bins, and what `levels` levels keep of those that were not clipped."""
    kept = counts[:cut]
    reference = np.r_[kept[:-1], counts[cut - 1 :].sum()]
    occupied = reference > 0
    level = np.arange(cut) * levels // cut
    rounded = (np.bincount(level, kept) / np.maximum(np.bincount(level, occupied), 1))[level][occupied]
    if not rounded.size or not (rounded > 0).all():
        return np.inf
    shares = reference[occupied] / reference.sum()
    return float((shares * np.log(shares * reference.sum() / rounded)).sum())


CALIBRATORS: dict[str, Callable[[Histogram, Range, bool], Range]] = {
    "minmax": _minmax,
    "percentile": _percentile,
    "entropy": _entropy,
    "mse": _mse,
}
