"""From statistics to the scales and zero points of a plan."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.quantize.calibration.calibrators import Range, choose_range
from halfstep.quantize.calibration.statistics import ChannelStatistics, Statistics
from halfstep.quantize.calibration.unseen_ranges import find_unseen
from halfstep.quantize.plan import ChannelEncoding, Decision, Encoding, Vector
from halfstep.quantize.planning.adjustments import Memo, Adjustments
from halfstep.quantize.planning.placement import Placement, pools_by_channel
from halfstep.quantize.planning.roles import Role
from halfstep.quantize.planning.smoothing import depthwise_scales, equalise, static_error
from halfstep.quantize.planning.structure import Structure
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted

_MOST_WIDENING = 2.0
"""A tensor gives up at most one bit to share its bytes with others."""


class _Group(NamedTuple):
    """Tensors with one encoding."""

    tensors: frozenset[str]
    covered: Range
    narrowest: float

    def merge(self, other: "_Group") -> "_Group":
        covered = self.covered.union(other.covered)
        return _Group(self.tensors | other.tensors, covered, min(self.narrowest, other.narrowest))


class Scaler:
    def __init__(
        self,
        structure: Structure,
        statistics: Statistics,
        calibrator: str,
        adjustments: Adjustments,
        memo: Memo,
        *,
        symmetric: bool,
    ) -> None:
        self.structure = structure
        self.observed = statistics.tensors
        self.unseen = memo.recall(("unseen",), lambda: find_unseen(structure, self.observed))
        self.symmetric = symmetric
        self._calibrator, self._adjustments, self._memo = calibrator, adjustments, memo

    def range_of(self, tensor: str) -> Range:
        calibrator = self._adjustments.treatment(tensor).calibrator or self._calibrator
        return self._memo.recall(
            ("range", tensor, calibrator),
            lambda: choose_range(self.observed[tensor], calibrator, symmetric=self.symmetric),
        )

    def has_range(self, tensor: str) -> bool:
        return tensor in self.observed and self.observed[tensor].magnitude > 0 and tensor not in self.unseen

    def channel_encoding(self, tensor: str, readers: list[Weighted]) -> tuple[ChannelEncoding, list[Weighted]] | None:
        """Scales per channel, and the readers to use them: depthwise ones, and others that gain much."""
        channels, balanced = self.observed[tensor].channels, self._adjustments.treatment(tensor).balanced
        if channels is None or self.symmetric or balanced is False:
            return None
        readers = [reader for reader in readers if reader.channel_axis == channels.axis]
        if not readers:
            return None
        zero_point, needed = _channel_scales(channels)
        one_scale = self._encode(self.range_of(tensor)).scale
        if any(reader.is_depthwise for reader in readers):
            scales = depthwise_scales(channels, needed)
            readers = [
                reader
                for reader in readers
                if reader.is_depthwise
                or static_error(channels, reader, scales) <= static_error(channels, reader, one_scale)
            ]
        elif (best := equalise(channels, needed, readers, one_scale)).pays or balanced:
            scales = best.factors
        else:
            return None
        return ChannelEncoding(as_vector(scales), zero_point, channels.axis), readers

    def tensor_encodings(
        self, placement: Placement, nodes: Mapping[str, Decision], by_channel: Iterable[str]
    ) -> dict[str, Encoding]:
        """Values that are only moved keep one encoding from their producer to their readers."""
        graph, by_channel = self.structure.graph, set(by_channel)
        tensors = [*(spec.name for spec in graph.inputs), *graph.producers]
        groups: dict[str, _Group] = {}
        for tensor in reversed(tensors):
            readers = [
                node
                for node, precision in placement.get(tensor, {}).items()
                if precision == "int8"
                and nodes[node.name].scaling != "channel"
                and not pools_by_channel(nodes, placement, node)
            ]
            served = tensor in by_channel and all(self.structure.roles[node] is Role.ELEMENTWISE for node in readers)
            if readers and not served:
                self._join(tensor, readers, groups)
        return {tensor: self._encode(groups[tensor].covered) for tensor in tensors if tensor in groups}

    def _join(self, tensor: str, readers: list[Node], groups: dict[str, _Group]) -> None:
        """Group the tensor with those that it is moved into, unless their ranges are too far apart."""
        moves = [node for node in readers if self._is_move(node)]
        moved = [name for node in moves for name in node.outputs if name in groups]
        if len(moves) == len(readers):
            covered = reduce(Range.union, (groups[name].covered for name in moved))
        elif self.range_of(tensor).high > 0 and all(node.op == "Relu" for node in readers):
            covered = Range(0.0, self.range_of(tensor).high)
        else:
            covered = self.range_of(tensor)
        groups[tensor] = _Group(frozenset([tensor]), covered, covered.width)
        for name in moved:
            merged = groups[tensor].merge(groups[name])
            if merged.covered.width <= _MOST_WIDENING * merged.narrowest:
                groups |= dict.fromkeys(merged.tensors, merged)

    def _is_move(self, node: Node) -> bool:
        return self.structure.roles[node] is Role.MOVE

    def _encode(self, covered: Range) -> Encoding:
        if self.symmetric:
            return Encoding(_short(max(-covered.low, covered.high) / 127), 0)
        zero_point = round(-255 * covered.low / covered.width)
        return Encoding(_short(covered.width / 255), zero_point)


def as_vector(values: np.ndarray) -> Vector:
    return tuple(_short(value) for value in values)


def _short(scale: float) -> float:
    """The number with the fewest digits that gives the same FP32 scale."""
    return float(str(np.float32(max(scale, SMALLEST_SCALE))))


def _channel_scales(channels: ChannelStatistics) -> tuple[int, np.ndarray]:
    """The one zero point that wastes the fewest bits over all channels, and the scale that each then needs."""
    below, above = np.maximum(-channels.low, 0).astype(np.float64), np.maximum(channels.high, 0).astype(np.float64)
    zero_points = np.arange(int(below.any()), 256 - int(above.any()))[:, None]
    needed = np.maximum(below / np.maximum(zero_points, 1), above / np.maximum(255 - zero_points, 1))
    best = int(np.argmin(np.log(needed[:, below + above > 0]).sum(axis=1)))
    return int(zero_points[best, 0]), needed[best]
