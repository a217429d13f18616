"""The kind of a fault: from what a rounding does to a tensor's values, or else from a layer's weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from halfstep.diagnose.diff.alignment import Pair, only_converts
from halfstep.diagnose.diff.error_sums import channel_squares
from halfstep.diagnose.diff.layers import Row
from halfstep.diagnose.diff.rounding import Rounding
from halfstep.diagnose.figures import Distribution
from halfstep.ir.blocks import BlockedWeights, blocked_weights_of
from halfstep.ir.graph import Node
from halfstep.ir.quantization import FLOAT8, dequantizer_of
from halfstep.ops.operators import op_of
from halfstep.quantize.calibration.statistics import BINS, Histogram, add_counts
from halfstep.quantize.formats.int8_writing import counts_steps
from halfstep.quantize.formats.table import format_named, own_precision
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted, as_weighted

_FEW_STEPS = 16
"""A channel that spans fewer steps than this keeps under four of its eight bits."""
_MANY_CHANNELS = 0.2
_MOSTLY = 0.5
_UNUSED_RANGE = 8
_UNEVEN = 3
_MUCH_CLIPPED = 0.1
_BINS_SHOWN = 64
_FP16 = np.finfo(np.float16)


class Cause(NamedTuple):
    code: str
    evidence: str
    is_common: bool = False
    """Whether healthy tensors often show as much, so that it counts for no more than plain rounding."""


class RoundingStatistics:
    """What one rounding does to the values of a tensor."""

    def __init__(self, rounding: Rounding, channel_axes: Sequence[int]) -> None:
        """`channel_axes` are those that may hold the channels."""
        self._channel_axes = channel_axes
        self._rounding, self._has_even_steps = rounding, rounding.format.is_integer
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
        name, limits = self._rounding.format.name.upper(), ml_dtypes.finfo(self._rounding.dtype)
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
        spans = max(live, key=lambda each: np.mean(each < _FEW_STEPS), default=np.zeros(0))
        narrow = spans[spans < _FEW_STEPS]
        if narrow.size and len(narrow) / len(spans) >= _MANY_CHANNELS:
            return Cause(
                "mixed-ranges",
                f"has channels of very different size, and {covers}: {len(narrow):,} of {len(spans):,} channels "
                f"use under {_FEW_STEPS} of its 256 levels",
            )
        if self._lost_share > _MANY_CHANNELS:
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
        return Cause("sensitive-layer", f"changes by {error} in {self._rounding.format.name.upper()}, within its range")


def cause_in_layer(pair: Pair, row: Row) -> Cause:
    """For a layer whose error the rounding of the tensors around it does not explain."""
    own = f"{row.figures.own:.3g}%"
    known = {node.op for node in pair.graph_a.nodes}
    if row.figures.precision == "fp32" and all(node.op in known and not only_converts(node) for node in row.nodes):
        return Cause("layer-differs", f"is off by {own} given the right inputs, though it rounds nothing")
    plain = Cause("sensitive-layer", f"is off by {own} in {row.figures.precision.upper()}, given the right inputs")
    return next(_faults_in_weights(pair, row), plain)


def _faults_in_weights(pair: Pair, row: Row) -> Iterator[Cause]:
    in_a = {node.name: node for node in pair.graph_a.nodes}
    for node, twin in zip(row.nodes, pair.twins(row.nodes), strict=True):
        layer = as_weighted(pair.graph_a, in_a[twin.name]) if twin.name in in_a and op_of(node).has_weights else None
        precision = own_precision(pair.graph_b, node)
        if layer and precision == "fp16":
            yield from _outside_fp16(layer)
        elif layer and (blocks := blocked_weights_of(pair.graph_b, node.inputs[1])):
            yield from _in_blocks(layer, blocks)
        elif layer and format_named(precision).dtype not in FLOAT8:
            yield from _uneven(layer, _weight_scale(pair, node))


def _in_blocks(layer: Weighted, blocks: BlockedWeights) -> Iterator[Cause]:
    """One large input's weights set the scale of their block in every output, and its neighbours lose their levels."""
    if not layer.is_linear or blocks.levels.shape != layer.weight.shape:
        return
    by_output = np.abs(layer.matrix.T)
    steps = np.abs(blocks.scales if blocks.axis else blocks.scales.T).astype(np.float32)
    steps = steps.repeat(blocks.block, axis=1)[:, : layer.input_channels].clip(SMALLEST_SCALE)
    spans = np.median(by_output / steps, axis=0)
    if (lost := np.count_nonzero((spans > 0) & (spans < _MOSTLY))) > _MANY_CHANNELS * len(spans):
        yield Cause(
            "mixed-ranges",
            f"has weights of very different size in its blocks of {blocks.block}: those of {lost:,} of {len(spans):,} "
            "input channels mostly round to zero",
        )


def _outside_fp16(layer: Weighted) -> Iterator[Cause]:
    peaks = np.abs(layer.blocks).max(axis=(2, 3)).ravel()
    if peaks.max() > _FP16.max:
        yield Cause("overflow", f"has weights of up to {peaks.max():.3g}, and FP16 ends at {_FP16.max:.0f}")
    elif faint := np.count_nonzero((peaks > 0) & (peaks < _FP16.smallest_normal)):
        yield Cause(
            "underflow",
            f"has {faint:,} of {len(peaks):,} channels whose weights are all below {_FP16.smallest_normal:.2g}, "
            "where FP16 runs out of digits",
        )


def _uneven(layer: Weighted, scale: np.ndarray | None) -> Iterator[Cause]:
    if scale is None or scale.size not in (1, layer.output_channels):
        return
    scales = np.broadcast_to(scale.ravel(), layer.output_channels).reshape(layer.groups, -1, 1)
    steps = np.abs(layer.blocks).max(axis=3) / scales
    for side, spans in (("output", steps.max(axis=2).ravel()), ("input", steps.max(axis=1).ravel())):
        narrow = np.count_nonzero((spans > 0) & (spans < _FEW_STEPS))
        if narrow > _MANY_CHANNELS * len(spans):
            yield Cause(
                "mixed-ranges",
                f"has weights of very different size under one scale: those of {narrow:,} of {len(spans):,} "
                f"{side} channels use under {_FEW_STEPS} of the 256 levels",
            )


def _weight_scale(pair: Pair, node: Node) -> np.ndarray | None:
    """None too if gains or the input's channel scales are folded into the weights, which are then not A's."""
    graph, meanings = pair.graph_b, filter(None, map(pair.meanings_b.get, (node.inputs[0], node.outputs[0])))
    if counts_steps(graph, node.inputs[0]) or any(np.any(pair.factor_to_a(each) != 1) for each in meanings):
        return None
    return dequantizer.scale if (dequantizer := dequantizer_of(graph, node.inputs[1])) else None


def _per_cent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def range_text(low: float, high: float) -> str:
    return f"{_number(low)} to {_number(high)}"


def _number(value: float) -> str:
    """Three digits, with an exponent only for the tiny and the huge."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
