"""What calibration learns about tensors, and the fixed-size observers that learn it. Only finite values count."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from halfstep.precision.histogram import BINS, Histogram, add_counts, snap_outward

_SAMPLED_ROWS = 128


@dataclass(frozen=True, eq=False)
class ChannelStatistics:
    axis: int
    """Counted from the end."""
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray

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


@dataclass(frozen=True, eq=False)
class Statistics:
    tensors: Mapping[str, TensorStatistics]
    """Every float input of the model, and every tensor that a plan could give a scale."""
    samples: int = 0


class TensorObserver:
    def __init__(self, channel_axis: int | None = None, *, sample_rows: bool = False) -> None:
        self._axis = channel_axis
        self._counts = np.zeros(BINS, np.int64)
        self._moments: _Moments | None = None
        self._rows = _RowSample() if sample_rows else None
        self._non_finite = 0

    def observe(self, values: np.ndarray) -> None:
        if not values.size:
            return
        values = np.ascontiguousarray(values, np.float32)
        add_counts(self._counts, values)
        if self._axis is None:
            by_channel = values.reshape(1, 1, -1)
        else:
            by_channel = values.reshape(-1, values.shape[self._axis], int(np.prod(values.shape[self._axis :][1:])))
        moments = _Moments.of(by_channel)
        self._non_finite += values.size - int(moments.count.sum())
        self._moments = moments if self._moments is None else self._moments.merge(moments)
        if self._rows:
            self._rows.observe(values.reshape(-1, values.shape[-1]))

    def result(self) -> TensorStatistics:
        moments = self._moments
        if moments is None or not moments.count.any():
            return TensorStatistics(0.0, 0.0, non_finite=self._non_finite)
        seen, count = moments.count > 0, np.maximum(moments.count, 1)
        lows = np.where(moments.low < 0, snap_outward(moments.low), moments.low)
        highs = np.where(moments.high > 0, snap_outward(moments.high), moments.high)
        low, high = float(lows.min()), float(highs.max())
        channels = None
        if self._axis is not None:
            ends = np.where(seen, lows, 0), np.where(seen, highs, 0)
            channels = ChannelStatistics(self._axis, *ends, moments.total / count, moments.squares / count)
        histogram = Histogram.from_counts(self._counts, low, high)
        return TensorStatistics(
            low, high, histogram, channels, self._rows.rows if self._rows else None, self._non_finite
        )


@dataclass(frozen=True, eq=False)
class _Moments:
    """One value per channel in each field."""

    low: np.ndarray
    high: np.ndarray
    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Moments":
        """`values` is [outer, channel, inner]."""
        axes = (0, 2)
        low, high = values.min(axes), values.max(axes)
        count = np.full(len(low), values.size // len(low))
        if not (np.abs([low, high]) < 1e15).all():  # Not finite, or the squares might not be.
            finite = np.isfinite(values)
            low, high = values.min(axes, where=finite, initial=np.inf), values.max(axes, where=finite, initial=-np.inf)
            count, values = finite.sum(axes), np.where(finite, values, 0).astype(np.float64)
        total = np.einsum("oci->oc", values).sum(0, np.float64)
        return cls(low, high, count, total, np.einsum("oci,oci->oc", values, values).sum(0, np.float64))

    def merge(self, other: "_Moments") -> "_Moments":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Moments(low, high, self.count + other.count, self.total + other.total, self.squares + other.squares)


class _RowSample:
    """Keeps the distinct rows with the lowest keys.

    A key looks random but varies smoothly with the row, so neither order nor a last bit changes which rows stay.
    """

    def __init__(self) -> None:
        self.rows: np.ndarray | None = None
        self._keys = np.empty(0)

    def observe(self, rows: np.ndarray) -> None:
        rows = rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
        if not len(rows):
            return
        direction = np.random.default_rng(0).standard_normal(rows.shape[1])
        lengths = np.sqrt(np.einsum("rk,rk->r", rows, rows, dtype=np.float64))
        turns = 16 * np.einsum("rk,k->r", rows, direction) / lengths
        keys = np.concatenate([self._keys, np.abs(turns - np.rint(turns))])
        kept = np.unique(keys, return_index=True)[1][:_SAMPLED_ROWS]
        self._keys = keys[kept]
        self.rows = (rows if self.rows is None else np.concatenate([self.rows, rows]))[kept]
