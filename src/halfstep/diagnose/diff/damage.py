"""What one rounding does to a tensor's values, and so what kind of fault it is."""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from halfstep.diagnose.diff.error_sums import channel_squares
from halfstep.diagnose.diff.rounding import Rounding
from halfstep.diagnose.figures import Distribution
from halfstep.quantize.calibration.histogram import BINS, Histogram, add_counts

FEW_STEPS = 16
"""A channel that spans fewer steps than this keeps under four of its eight bits."""
MANY_CHANNELS = 0.2
_MOSTLY = 0.5
_UNUSED_RANGE = 8
_UNEVEN = 3
_MUCH_CLIPPED = 0.1
_BINS_SHOWN = 64


class Cause(NamedTuple):
    code: str
    evidence: str
    is_common: bool = False
    """Whether healthy tensors often show as much, so that it counts for no more than plain rounding."""


class Damage:
    def __init__(self, rounding: Rounding, channel_axes: Sequence[int]) -> None:
        """`channel_axes` are those that may hold the channels."""
        self._channel_axes = channel_axes
        self._rounding, self._has_even_steps = rounding, rounding.precision == "int8"
        self._counts = np.zeros(BINS, np.int64)
        self._low, self._high = np.inf, -np.inf
        self._values = self._non_zero = self._lost = self._beyond = 0
        self._signal = self._error = 0.0
        self._spans: dict[tuple[int, int], np.ndarray] = {}
        """By axis and its size: the most steps from zero that each channel reached."""

    def add(self, values: np.ndarray, rounded: np.ndarray) -> None:
        if not (finite := np.isfinite(values)).all():
            values, rounded = np.where(finite, values, 0), np.where(finite, rounded, 0)
        add_counts(self._counts, np.ascontiguousarray(values))
        self._low, self._high = min(self._low, float(values.min())), max(self._high, float(values.max()))
        low, high = self._rounding.limits
        step = self._rounding.scale
        slack = 0 if step is None else step
        beyond = (values < low - slack) | (values > high + slack)
        errors = np.asarray(rounded - values)
        self._values += values.size
        self._non_zero += int(np.count_nonzero(values))
        self._lost += int(np.count_nonzero((rounded == 0) & (values != 0)))
        self._beyond += int(np.count_nonzero(beyond))
        self._signal += channel_squares(values, None)[0]
        self._error += channel_squares(errors, None)[0]
        if self._has_even_steps and step is not None and values.ndim > 1:
            steps = np.abs(values) / step
            for axis in {axis % values.ndim for axis in self._channel_axes}:
                spans = steps.max(axis=tuple(other for other in range(values.ndim) if other != axis))
                self._spans[axis, len(spans)] = np.maximum(self._spans.get((axis, len(spans)), 0), spans)

    def cause(self, is_input: bool, clipping_share: float) -> Cause:
        """`clipping_share` is the part of the outputs' squared error that clipping alone makes."""
        if self._rounding.scale is None:
            return self._cause_in_halves()
        clipped = clipping_share > _MOSTLY and self._beyond > 0
        low, high = self._limits
        unused = self._has_even_steps and (high - low) > _UNUSED_RANGE * (max(self._high, 0) - min(self._low, 0))
        ranges = f"spans {range_text(self._low, self._high)} here, and its scale covers {range_text(low, high)}"
        if is_input and (unused or (clipped and self._beyond > _MUCH_CLIPPED * self._non_zero)):
            return Cause("data-mismatch", f"{ranges}, so it was calibrated on data of another scale")
        if clipped:
            share = _per_cent(self._beyond / self._values)
            return Cause("clipping", f"{ranges}: {share} of its values are clipped")
        if unused:
            return Cause("mixed-ranges", f"{ranges}, a range set by values far larger than these")
        return self._mixed_ranges() or self._plain_rounding()

    def distribution(self) -> Distribution:
        clip_low, clip_high = self._limits
        low, high = self._low, self._high
        if self._rounding.scale is not None:
            low, high = min(low, clip_low), max(high, clip_high)
        high = high if high > low else low + max(abs(low), 1e-30)
        edges = np.linspace(low, high, _BINS_SHOWN + 1)
        histogram = Histogram.from_counts(self._counts, self._low, self._high)
        inner = histogram.count_below(edges[1:-1]) if histogram.counts.size else np.zeros(_BINS_SHOWN - 1)
        below = np.r_[0, inner + histogram.zeros * (edges[1:-1] > 0), self._values]
        return Distribution(low, high, tuple(np.diff(np.rint(below)).astype(int).tolist()), clip_low, clip_high)

    @property
    def _limits(self) -> tuple[float, float]:
        low, high = self._rounding.limits
        return float(low.min()), float(high.max())

    @property
    def _lost_share(self) -> float:
        return self._lost / max(self._non_zero, 1)

    def _cause_in_halves(self) -> Cause:
        name, limits = self._rounding.precision.upper(), ml_dtypes.finfo(self._rounding.dtype)
        peak = max(self._low, self._high, key=abs)
        if self._beyond:
            share = _per_cent(self._beyond / self._values)
            return Cause(
                "overflow",
                f"reaches {_number(peak)}, and {name} ends at {_number(float(limits.max))}: "
                f"{share} of its values are past that",
            )
        smallest = float(limits.smallest_normal)
        histogram = Histogram.from_counts(self._counts, self._low, self._high)
        faint = np.diff(histogram.count_below(np.array([-smallest, smallest])))[0] if histogram.counts.size else 0
        if (faint_share := max(faint, self._lost) / max(self._non_zero, 1)) > _MUCH_CLIPPED:
            return Cause(
                "underflow",
                f"has {_per_cent(faint_share)} of its non-zero values below {smallest:.2g}, where {name} runs out of "
                f"digits, and {_per_cent(self._lost_share)} become zero",
            )
        return self._plain_rounding()

    def _mixed_ranges(self) -> Cause | None:
        low, high = self._limits
        steps = "its scales cover" if self._rounding.limits[0].size > 1 else "one scale covers"
        covers = f"{steps} {range_text(low, high)}"
        axes = [axis for axis, _ in self._spans]  # An axis whose size changes with the data is a length.
        live = [each[each > 0] for (axis, _), each in self._spans.items() if each.any() and axes.count(axis) == 1]
        spans = max(live, key=lambda each: np.mean(each < FEW_STEPS), default=np.zeros(0))
        narrow = spans[spans < FEW_STEPS]
        if narrow.size and len(narrow) / len(spans) >= MANY_CHANNELS:
            return Cause(
                "mixed-ranges",
                f"has channels of very different size, and {covers}: {len(narrow):,} of {len(spans):,} channels "
                f"use under {FEW_STEPS} of its 256 levels",
            )
        if self._lost_share > MANY_CHANNELS:
            lost = _per_cent(self._lost_share)
            return Cause(
                "mixed-ranges", f"holds values of very different size, and {covers}: {lost} of them become zero"
            )
        if spans.size and (ratio := spans.max() / np.median(spans)) >= _UNEVEN:
            evidence = f"has a channel {ratio:.2g} times the size of a typical one, and {covers}"
            return Cause("mixed-ranges", evidence, is_common=True)
        return None

    def _plain_rounding(self) -> Cause:
        error = _per_cent(np.sqrt(self._error / (self._signal or 1)))
        return Cause("sensitive-layer", f"changes by {error} in {self._rounding.precision.upper()}, within its range")


def _per_cent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def range_text(low: float, high: float) -> str:
    return f"{_number(low)} to {_number(high)}"


def _number(value: float) -> str:
    """Three digits, with an exponent only for the tiny and the huge."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
