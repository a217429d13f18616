"""What calibration learns about tensors, and the fixed-size observers that learn it. Only finite values count.

Histograms share one fixed grid, so that counts do not depend on the order or batching of the data. A value's bin is
the upper half of its FP32 bit pattern: 128 bins to each power of two, on both sides of zero.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Feed

BINS = 1 << 16
_SIGN = 1 << 15
_INFINITY = 0x7F80
_UPPER_HALF = slice(int(sys.byteorder == "little"), None, 2)
_CHUNK = 1 << 18
"""Values counted at a time: `bincount` widens them to 64 bits, and these still fit the cache."""
_SAMPLED_ROWS = 128
_LARGEST_TO_SQUARE = 1e15


@dataclass(frozen=True, eq=False)
class Histogram:
    """The occupied bins in ascending order. Zeros, which every encoding holds exactly, are counted apart."""

    lower: np.ndarray
    upper: np.ndarray
    counts: np.ndarray
    zeros: int

    @classmethod
    def from_counts(cls, counts: np.ndarray, low: float, high: float) -> "Histogram":
        """`low` and `high` are the extremes of the data, where the outermost bins are cut."""
        bins = np.r_[_SIGN + _INFINITY - 1 : _SIGN : -1, 1:_INFINITY]
        bins = bins[counts[bins] > 0]
        edges = (np.stack([bins, bins + 1]).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
        lower, upper = np.clip(np.sort(edges, axis=0), low, high)
        return cls(lower, upper, counts[bins], int(counts[0] + counts[_SIGN]))

    @property
    def centres(self) -> np.ndarray:
        return (self.lower + self.upper) / 2

    def count_below(self, values: np.ndarray) -> np.ndarray:
        """How many non-zero values lie below each of `values`, taking a bin's values as evenly spread."""
        totals = np.cumsum(self.counts)
        edges = np.column_stack([self.lower, self.upper]).ravel()
        return np.interp(values, edges, np.column_stack([totals - self.counts, totals]).ravel(), left=0)


def add_counts(counts: np.ndarray, values: np.ndarray) -> None:
    """Count contiguous FP32 values into `BINS` counters."""
    bins = values.reshape(-1).view(np.uint16)[_UPPER_HALF]
    for start in range(0, len(bins), _CHUNK):
        found = np.bincount(bins[start : start + _CHUNK])
        counts[: len(found)] += found


def _snap_outward(values: np.ndarray) -> np.ndarray:
    """Round away from zero to the grid, which hides the last bits in which two batch sizes' results differ."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    snapped = ((bits + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isfinite(snapped), snapped, values)


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    axis: int
    """Counted from the end."""
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray
    samples: int
    """Images, or rows for a linear layer."""
    peak_square: np.ndarray
    """The mean over samples of each one's largest square."""

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high).astype(np.float64)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.mean_square - self.mean**2, 0)


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """A range alone is enough for a per-tensor scale. Both ends are 0 if no value was finite."""

    low: float
    high: float
    histogram: Histogram | None = None
    channels: ChannelStatistics | None = None
    rows: np.ndarray | None = None
    """A sample of the rows that a transformer's linear layer read."""
    non_finite: int = 0

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


class Samples(NamedTuple):
    feeds: Sequence[Feed]
    threads: int | None


@dataclass(frozen=True, eq=False)
class Statistics:
    tensors: Mapping[str, TensorStatistics]
    """Every float input of the model, and every tensor that a plan could give a scale."""
    samples: int = 0
    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """The largest finite size in each tensor that a plan could store in FP16 between two layers."""
    source: Samples | None = None
    """The data, for what is too costly to measure before it is known to be needed."""


class TensorObserver:
    def __init__(self, channel_axis: int | None = None, *, sample_rows: bool = False) -> None:
        self.channel_axis = channel_axis
        self._bins, self._counts = np.empty(0, np.uint16), np.empty(0, np.int64)
        self._moments: _Moments | None = None
        self._rows = _RowSample() if sample_rows else None
        self._non_finite = 0

    def observe(self, values: np.ndarray) -> None:
        if not values.size:
            return
        values = np.ascontiguousarray(values, np.float32)
        add_counts(counts := self._all_counts(), values)
        self._keep_counts(counts)
        if self.channel_axis is None:
            by_channel = values.reshape(1, 1, -1)
        else:
            by_channel = values.reshape(
                -1, values.shape[self.channel_axis], int(np.prod(values.shape[self.channel_axis :][1:]))
            )
        moments = _Moments.of(by_channel)
        self._non_finite += values.size - int(moments.count.sum())
        self._moments = moments if self._moments is None else self._moments.merge(moments)
        if self._rows:
            self._rows.observe(values.reshape(-1, values.shape[-1]))

    @property
    def has_seen_values(self) -> bool:
        return self._moments is not None

    def blank(self) -> "TensorObserver":
        return TensorObserver(self.channel_axis, sample_rows=self._rows is not None)

    def merge(self, later: "TensorObserver") -> None:
        if later._moments is None:
            return
        counts = self._all_counts()
        counts[later._bins] += later._counts
        self._keep_counts(counts)
        self._non_finite += later._non_finite
        self._moments = later._moments if self._moments is None else self._moments.merge(later._moments)
        if self._rows and later._rows and later._rows.rows is not None:
            self._rows.keep(later._rows.rows, later._rows.keys)

    def _all_counts(self) -> np.ndarray:
        counts = np.zeros(BINS, np.int64)
        counts[self._bins] = self._counts
        return counts

    def _keep_counts(self, counts: np.ndarray) -> None:
        """Only the occupied bins, as a deep model has thousands of observers."""
        self._bins = np.flatnonzero(counts != 0).astype(np.uint16)
        self._counts = counts[self._bins]

    def result(self) -> TensorStatistics:
        moments = self._moments
        if moments is None or not moments.count.any():
            return TensorStatistics(0.0, 0.0, non_finite=self._non_finite)
        seen, count = moments.count > 0, np.maximum(moments.count, 1)
        lows = np.where(moments.low < 0, _snap_outward(moments.low), moments.low)
        highs = np.where(moments.high > 0, _snap_outward(moments.high), moments.high)
        low, high = float(lows.min()), float(highs.max())
        channels = None
        if self.channel_axis is not None:
            ends = np.where(seen, lows, 0), np.where(seen, highs, 0)
            means = moments.total / count, moments.squares / count
            channels = ChannelStatistics(
                self.channel_axis, *ends, *means, moments.samples, moments.peaks / moments.samples
            )
        histogram = Histogram.from_counts(self._all_counts(), low, high)
        return TensorStatistics(
            low, high, histogram, channels, self._rows.rows if self._rows else None, self._non_finite
        )


@dataclass(frozen=True, eq=False)
class _Moments:
    """Each array has one value per channel."""

    low: np.ndarray
    high: np.ndarray
    samples: int
    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    peaks: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Moments":
        """`values` is [sample, channel, position]."""
        lows, highs = values.min(2), values.max(2)
        count = np.full(values.shape[1], values.size // values.shape[1])
        if not np.maximum(-lows.min(), highs.max()) < _LARGEST_TO_SQUARE:  # NaN too.
            finite = np.isfinite(values)
            lows, highs = values.min(2, where=finite, initial=np.inf), values.max(2, where=finite, initial=-np.inf)
            count, values = finite.sum((0, 2)), np.where(finite, values, 0).astype(np.float64)
        peaks = np.maximum(-lows, highs).clip(0).astype(values.dtype, copy=False)
        sums = np.einsum("scp->sc", values), np.einsum("scp,scp->sc", values, values), peaks**2
        return cls(lows.min(0), highs.max(0), len(values), count, *(each.sum(0, np.float64) for each in sums))

    def merge(self, other: "_Moments") -> "_Moments":
        return _Moments(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.samples + other.samples,
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            self.peaks + other.peaks,
        )


class _RowSample:
    """Keeps the distinct rows with the lowest keys.

    A key looks random but varies smoothly with the row, so neither order nor a last bit changes which rows stay.
    """

    def __init__(self) -> None:
        self.rows: np.ndarray | None = None
        self.keys = np.empty(0)

    def observe(self, rows: np.ndarray) -> None:
        rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
        if not len(rows):
            return
        direction = np.random.default_rng(0).standard_normal(rows.shape[1])
        lengths = np.sqrt(np.einsum("rk,rk->r", rows, rows, dtype=np.float64))
        turns = 16 * np.einsum("rk,k->r", rows, direction) / lengths
        self.keep(rows, np.abs(turns - np.rint(turns)))

    def keep(self, rows: np.ndarray, keys: np.ndarray) -> None:
        keys = np.concatenate([self.keys, keys])
        kept = np.unique(keys, return_index=True)[1][:_SAMPLED_ROWS]
        self.keys = keys[kept]
        self.rows = (rows if self.rows is None else np.concatenate([self.rows, rows]))[kept]


def magnitude(values: np.ndarray) -> float:
    return float(np.maximum(-values.min(initial=0), values.max(initial=0)))


def finite_magnitude(values: np.ndarray) -> float:
    largest = magnitude(values)
    return largest if np.isfinite(largest) else float(np.abs(values).max(where=np.isfinite(values), initial=0))
