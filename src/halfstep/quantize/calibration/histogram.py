"""Histograms on one fixed grid, so that counts do not depend on the order or batching of the data.

A value's bin is the upper half of its FP32 bit pattern: 128 bins to each power of two, on both sides of zero.
"""

import sys
from dataclasses import dataclass

import numpy as np

BINS = 1 << 16
_SIGN = 1 << 15
_INFINITY = 0x7F80
_UPPER_HALF = slice(int(sys.byteorder == "little"), None, 2)
_CHUNK = 1 << 18
"""Values counted at a time: `bincount` widens them to 64 bits, and these still fit the cache."""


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


def snap_outward(values: np.ndarray) -> np.ndarray:
    """Round away from zero to the grid, which hides the last bits in which two batch sizes' results differ."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    snapped = ((bits + np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isfinite(snapped), snapped, values)
