"""From statistics to the INT8 scales, zero points, smoothing, gains, rounding and bias corrections of a plan."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ops.op import Role
from halfstep.quantize.calibration.calibrators import Range, choose_range
from halfstep.quantize.calibration.input_moments import InputMoments, input_moments
from halfstep.quantize.calibration.statistics import ChannelStatistics
from halfstep.quantize.formats.base import Placement, Planning
from halfstep.quantize.formats.int8_balance import channel_scales, depthwise_scales, equalise, smooth_rows, static_error
from halfstep.quantize.formats.int8_equalisation import choose_gains
from halfstep.quantize.formats.int8_linear_inputs import fixed_scales, with_headroom
from halfstep.quantize.formats.int8_rounding import can_compensate, choose_flips, flipped
from halfstep.quantize.gains import rescaled, shaped, spread
from halfstep.quantize.plan import ChannelEncoding, Decision, Encoding, Gains, Vector, as_vector, short_scale
from halfstep.quantize.planning.channel_groups import ChannelGroup
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted

_MOST_WIDENING = 2.0
"""A tensor gives up at most one bit to share its bytes with others."""
_MEAN_LEVELS = 1 << 12


class _Group(NamedTuple):
    """Tensors with one encoding."""

    tensors: frozenset[str]
    covered: Range
    narrowest: float

    def merge(self, other: "_Group") -> "_Group":
        covered = self.covered.union(other.covered)
        return _Group(self.tensors | other.tensors, covered, min(self.narrowest, other.narrowest))


def pools_by_channel(nodes: Mapping[str, Decision], placement: Placement, node: Node) -> bool:
    """Whether the node is a max pooling whose input has the channel scales that its readers want."""
    return (
        node.op == "MaxPool"
        and placement.get(node.inputs[0], {}).get(node) == "int8"
        and any(nodes[reader.name].scaling == "channel" for reader in placement[node.outputs[0]])
    )


class Scaler:
    def __init__(self, planning: Planning) -> None:
        self.planning, self.structure, self.nodes = planning, planning.structure, planning.nodes
        self.adjustments, self.memo = planning.adjustments, planning.memo
        self.observed = planning.statistics.tensors
        self.symmetric = planning.scheme == "tensorrt"

    def scale_channels(self) -> dict[str, ChannelEncoding]:
        """The readers that are to use them are marked so in the decisions."""
        encodings = {}
        for tensor, readers in self._readers("tensor").items():
            treatment = self.adjustments.treatment(tensor)
            key = "channels", *readers, treatment.calibrator, treatment.balanced
            if found := self.memo.recall(key, partial(self._channel_encoding, tensor, readers)):
                encodings[tensor], users = found
                for user in users:
                    self.nodes[user.node.name] = replace(self.nodes[user.node.name], scaling="channel")
        return encodings

    def smoothing(self) -> dict[str, Vector]:
        smoothing = {}
        for tensor, readers in self._readers("row").items():
            balanced = self.adjustments.treatment(tensor).balanced
            if self.planning.has_range(tensor) and balanced is not False:
                best = self.memo.recall(("rows", *readers), partial(smooth_rows, self.observed[tensor], readers))
                if best and (balanced or best.pays):
                    smoothing[tensor] = as_vector(best.factors)
        return smoothing

    def bias_corrections(self, encodings: Mapping[str, ChannelEncoding]) -> dict[str, Vector]:
        """Not in the `tensorrt` scheme, whose plain plans must come back whole from a calibration cache."""
        corrections = {}
        for node, layer in self.structure.weighted.items():
            scaling = self.nodes[node.name].scaling
            wanted = not self.symmetric and self.adjustments.treatment(layer.source).corrected
            if scaling in ("tensor", "channel") and wanted and not layer.recurrence:
                channels = self.observed[layer.source].channels
                scales = encodings[layer.source].scales if scaling == "channel" else None
                factors = None if scales is None else np.array(scales, np.float32)
                if channels and channels.axis == layer.channel_axis:
                    corrections[node.name] = self.memo.recall(
                        ("bias", layer, scales), partial(_bias_correction, layer, channels, factors)
                    )
        return corrections

    def gains(self) -> dict[str, Gains]:
        """The `tensorrt` scheme's way to even out channels."""
        gains: dict[str, Gains] = {}
        wanted = {tensor for tensor in self._readers("tensor") if self.adjustments.treatment(tensor).balanced}
        for group in self.planning.channel_groups if wanted and self.symmetric else ():
            if not wanted.isdisjoint(group.readers):
                gains |= self.memo.recall(("gains", group), partial(self._gains_of, group))
        return gains

    def compensation(self, gains: Mapping[str, Gains]) -> tuple[dict[str, bytes], dict[str, Vector]]:
        """The flips and the corrections of the layers that are to make up for the rounding of their weights."""
        by_tensor = spread(self.structure.model, shaped(gains))
        flips: dict[str, bytes] = {}
        corrections: dict[str, Vector] = {}
        for tensor, readers in self._readers("tensor").items():
            for layer in readers if self.adjustments.treatment(tensor).compensated else ():
                factors = by_tensor.get(tensor)
                key = "compensation", layer, None if factors is None else factors.tobytes()
                bits, correction = self.memo.recall(key, partial(self._compensate, layer, factors))
                flips |= {layer.node.name: bits} if bits else {}
                corrections |= {layer.node.name: correction} if correction else {}
        return flips, corrections

    def tensor_encodings(self, placement: Placement, by_channel: Container[str]) -> dict[str, Encoding]:
        """Values that are only moved keep one encoding from their producer to their readers."""
        graph, nodes = self.structure.graph, self.nodes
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

    def _readers(self, scaling: str) -> dict[str, list[Weighted]]:
        readers: dict[str, list[Weighted]] = {}
        for node, weighted in self.structure.weighted.items():
            if self.nodes[node.name].scaling == scaling:
                readers.setdefault(weighted.source, []).append(weighted)
        return readers

    def _gains_of(self, group: ChannelGroup) -> dict[str, Gains]:
        seen = {name: self.observed[name].channels for name in group.channels if name in self.observed}
        observed = {name: channels for name, channels in seen.items() if channels}
        if not (all(map(self.planning.has_range, seen)) and observed.keys() >= group.readers.keys()):
            return {}
        return choose_gains(group, observed, lambda name: self._calibrated(name, self.planning.calibrator).magnitude)

    def _compensate(self, layer: Weighted, gains: np.ndarray | None) -> tuple[bytes | None, Vector | None]:
        moments = self.memo.recall(("moments",), self._input_moments).get(layer.node.name)
        channels = self.observed[layer.source].channels
        layer = layer if gains is None else rescaled(layer, gains)
        flips = choose_flips(layer, moments, gains) if moments else None
        if layer.recurrence or not channels or channels.axis != layer.channel_axis:
            return flips, None
        return flips, _bias_correction(layer, channels, None, flips, 1 if gains is None else gains.ravel())

    def _input_moments(self) -> dict[str, InputMoments]:
        model, source = self.structure.model, self.planning.statistics.source
        outer = {node.name for node in model.nodes}
        layers = [each for node, each in self.structure.weighted.items() if node.name in outer and can_compensate(each)]
        return input_moments(model, layers, source) if source else {}

    def _calibrated(self, tensor: str, calibrator: str) -> Range:
        return self.memo.recall(
            ("range", tensor, calibrator),
            lambda: choose_range(self.observed[tensor], calibrator, symmetric=self.symmetric),
        )

    def _range_of(self, tensor: str) -> Range:
        treatment = self.adjustments.treatment(tensor)
        calibrator = treatment.calibrator or self.planning.calibrator
        seen = self._calibrated(tensor, calibrator)
        limit = seen.magnitude * treatment.kept_share
        seen = Range(max(seen.low, -limit), min(seen.high, limit))
        return with_headroom(seen, self.observed[tensor], calibrator) if fixed_scales(self.planning, tensor) else seen

    def _channel_encoding(self, tensor: str, readers: list[Weighted]) -> tuple[ChannelEncoding, list[Weighted]] | None:
        """Scales per channel, and the readers to use them: depthwise ones, and others that gain much."""
        channels, balanced = self.observed[tensor].channels, self.adjustments.treatment(tensor).balanced
        if channels is None or self.symmetric or balanced is False:
            return None
        readers = [reader for reader in readers if reader.channel_axis == channels.axis]
        if not readers:
            return None
        if fixed := fixed_scales(self.planning, tensor):
            return (fixed.channels, readers) if fixed.channels and (balanced or fixed.needs_channels) else None
        zero_point, needed = channel_scales(channels)
        one_scale = self._encode(self._range_of(tensor)).scale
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

    def _join(self, tensor: str, readers: list[Node], groups: dict[str, _Group]) -> None:
        """Group the tensor with those that it is moved into, unless their ranges are too far apart."""
        moves = [node for node in readers if self._is_move(node)]
        moved = [name for node in moves for name in node.outputs if name in groups]
        if len(moves) == len(readers):
            covered = reduce(Range.union, (groups[name].covered for name in moved))
        elif self._range_of(tensor).high > 0 and all(node.op == "Relu" for node in readers):
            covered = Range(0.0, self._range_of(tensor).high)
        else:
            covered = self._range_of(tensor)
        groups[tensor] = _Group(frozenset([tensor]), covered, covered.width)
        for name in moved:
            merged = groups[tensor].merge(groups[name])
            if merged.covered.width <= _MOST_WIDENING * merged.narrowest:
                groups |= dict.fromkeys(merged.tensors, merged)

    def _is_move(self, node: Node) -> bool:
        return self.structure.roles[node] is Role.MOVE

    def _encode(self, covered: Range) -> Encoding:
        if self.symmetric:
            return Encoding(short_scale(covered.magnitude / 127), 0)
        zero_point = round(-255 * covered.low / covered.width)
        return Encoding(short_scale(covered.width / 255), zero_point)


def _bias_correction(
    layer: Weighted,
    channels: ChannelStatistics,
    factors: np.ndarray | None,
    flips: bytes | None = None,
    gains: np.ndarray | float = 1,
) -> Vector:
    """Rounding the weights, with `factors` folded in, shifts each output's mean. This is what shifts it back."""
    blocks, scales = layer.quantize(factors)
    blocks = flipped(layer, blocks, scales, flips)
    # Rounding the means hides the last bits, which depend on how the data was batched.
    step = np.maximum(channels.magnitude / _MEAN_LEVELS, SMALLEST_SCALE)
    mean = np.rint(channels.mean / step) * step * gains

    def response(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return np.einsum("goi,gi->go", weights.sum(axis=3, dtype=np.float64), inputs.reshape(layer.groups, -1)).ravel()

    shift = response(layer.blocks, mean) - response(blocks, mean if factors is None else mean / factors) * scales
    shift *= layer.node.attributes.get("alpha", 1)
    if layer.node.op == "ConvTranspose":  # Each output meets only this share of the taps.
        shift /= np.prod(layer.node.attributes.get("strides", 1))
    return tuple(float(f"{value:.2e}") for value in shift)
