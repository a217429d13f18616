"""From statistics to the INT8 scales, zero points, smoothing and bias corrections of a plan.

Where it pays, the unevenness of a tensor's channels is moved into the weights that read it.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ops.op import Role
from halfstep.quantize.calibration.calibrators import Range, choose_range
from halfstep.quantize.calibration.statistics import ChannelStatistics, TensorStatistics
from halfstep.quantize.formats.base import Placement, Planning
from halfstep.quantize.plan import ChannelEncoding, Decision, Encoding, Vector, as_vector, short_scale
from halfstep.quantize.weighted import SMALLEST_SCALE, WEIGHT_LEVELS, Weighted

_MOST_WIDENING = 2.0
"""A tensor gives up at most one bit to share its bytes with others."""
_MEAN_LEVELS = 1 << 12
_STRENGTHS = (0.5, 0.75)
_ROW_GAIN = 2.0
"""How many times smoothing must shrink a linear layer's squared error on sampled rows."""
_STATIC_GAIN = 3.0
"""How many times scales per channel must shrink a static layer's predicted squared error."""
_MEASURED_OUTPUTS = 256
_DEPTHWISE_SUPPORT, _BALANCE_SUPPORT = 2.0, 8.0
"""The support at which a channel's range is half trusted: lower where one scale for all is no alternative."""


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
                best = self.memo.recall(("rows", *readers), partial(_smooth_rows, self.observed[tensor], readers))
                if best and (balanced or best.pays):
                    smoothing[tensor] = as_vector(best.factors)
        return smoothing

    def bias_corrections(self, encodings: Mapping[str, ChannelEncoding]) -> dict[str, Vector]:
        """Not in the `tensorrt` scheme, whose plans must come back whole from a calibration cache."""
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

    def _range_of(self, tensor: str) -> Range:
        calibrator = self.adjustments.treatment(tensor).calibrator or self.planning.calibrator
        return self.memo.recall(
            ("range", tensor, calibrator),
            lambda: choose_range(self.observed[tensor], calibrator, symmetric=self.symmetric),
        )

    def _channel_encoding(self, tensor: str, readers: list[Weighted]) -> tuple[ChannelEncoding, list[Weighted]] | None:
        """Scales per channel, and the readers to use them: depthwise ones, and others that gain much."""
        channels, balanced = self.observed[tensor].channels, self.adjustments.treatment(tensor).balanced
        if channels is None or self.symmetric or balanced is False:
            return None
        readers = [reader for reader in readers if reader.channel_axis == channels.axis]
        if not readers:
            return None
        zero_point, needed = _channel_scales(channels)
        one_scale = self._encode(self._range_of(tensor)).scale
        if any(reader.is_depthwise for reader in readers):
            scales = _depthwise_scales(channels, needed)
            readers = [
                reader
                for reader in readers
                if reader.is_depthwise
                or _static_error(channels, reader, scales) <= _static_error(channels, reader, one_scale)
            ]
        elif (best := _equalise(channels, needed, readers, one_scale)).pays or balanced:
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
            return Encoding(short_scale(max(-covered.low, covered.high) / 127), 0)
        zero_point = round(-255 * covered.low / covered.width)
        return Encoding(short_scale(covered.width / 255), zero_point)


def _channel_scales(channels: ChannelStatistics) -> tuple[int, np.ndarray]:
    """The one zero point that wastes the fewest bits over all channels, and the scale that each then needs."""
    below, above = np.maximum(-channels.low, 0).astype(np.float64), np.maximum(channels.high, 0).astype(np.float64)
    zero_points = np.arange(int(below.any()), 256 - int(above.any()))[:, None]
    needed = np.maximum(below / np.maximum(zero_points, 1), above / np.maximum(255 - zero_points, 1))
    best = int(np.argmin(np.log(needed[:, below + above > 0]).sum(axis=1)))
    return int(zero_points[best, 0]), needed[best]


def _bias_correction(layer: Weighted, channels: ChannelStatistics, factors: np.ndarray | None) -> Vector:
    """Rounding the weights, with `factors` folded in, shifts each output's mean. This is what shifts it back."""
    blocks, scales = layer.quantize(factors)
    # Rounding the means hides the last bits, which depend on how the data was batched.
    step = np.maximum(channels.magnitude / _MEAN_LEVELS, SMALLEST_SCALE)
    mean = np.rint(channels.mean / step) * step

    def response(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        return np.einsum("goi,gi->go", weights.sum(axis=3, dtype=np.float64), inputs.reshape(layer.groups, -1)).ravel()

    shift = response(layer.blocks, mean) - response(blocks, mean if factors is None else mean / factors) * scales
    shift *= layer.node.attributes.get("alpha", 1)
    if layer.node.op == "ConvTranspose":  # Each output meets only this share of the taps.
        shift /= np.prod(layer.node.attributes.get("strides", 1))
    return tuple(float(f"{value:.2e}") for value in shift)


class _Balance(NamedTuple):
    factors: np.ndarray
    pays: bool
    """Whether the readers are predicted to do much better with them than without."""


def _smooth_rows(statistics: TensorStatistics, readers: Sequence[Weighted]) -> _Balance | None:
    """A divisor for each channel of a per-row input, or None if calibration kept no rows of it."""
    channels, rows = statistics.channels, statistics.rows
    if channels is None or channels.axis != -1 or rows is None:
        return None
    weights = [reader.blocks[0, :, :, 0] for reader in readers]
    measured = np.concatenate([weight[:: -(-len(weight) // _MEASURED_OUTPUTS)] for weight in weights])
    candidates = _balanced(channels, channels.magnitude, readers)
    errors = [_row_error(rows / divisors, measured * divisors) for divisors in candidates]
    return _Balance(candidates[int(np.argmin(errors))], min(errors) * _ROW_GAIN < _row_error(rows, measured))


def _equalise(
    channels: ChannelStatistics, needed: np.ndarray, readers: Sequence[Weighted], one_scale: float
) -> _Balance:
    """Static scales, each at least what its channel needs, as rivals to `one_scale` for all."""
    candidates = [scales * (needed / scales).max() for scales in _balanced(channels, needed, readers)]
    errors = [sum(_static_error(channels, reader, scales) for reader in readers) for scales in candidates]
    plain = sum(_static_error(channels, reader, one_scale) for reader in readers)
    return _Balance(candidates[int(np.argmin(errors))], min(errors) * _STATIC_GAIN < plain)


def _depthwise_scales(channels: ChannelStatistics, needed: np.ndarray) -> np.ndarray:
    return _with_headroom(channels, needed, needed.max(), _DEPTHWISE_SUPPORT)


def _with_headroom(channels: ChannelStatistics, sizes: np.ndarray, fallback: np.ndarray, enough: float) -> np.ndarray:
    """Raise the sizes of channels that seldom or never fired towards `fallback`: calibration has not seen their range.

    A channel's support is about how many samples came near its extreme. Late in a classifier that is one or two, and
    a new image can go far beyond it.
    """
    support = channels.samples * channels.peak_square / np.maximum(channels.magnitude, SMALLEST_SCALE) ** 2
    support = 2 ** np.rint(np.log2(np.maximum(support, 1)))  # So that its last bits do not reach the scales.
    doubt = min(enough, channels.samples / 8) / support
    trust = np.where(sizes > 0, 1 / (1 + doubt**2), 0)
    return np.maximum(sizes, sizes**trust * fallback ** (1 - trust))


def _static_error(channels: ChannelStatistics, reader: Weighted, scales: np.ndarray | float) -> float:
    """The share of noise in a typical output channel, if channels and rounding errors were all independent."""
    blocks = reader.blocks[:, :: -(-reader.blocks.shape[1] // _MEASURED_OUTPUTS)]
    steps, power, variance = (
        vector.astype(np.float64).reshape(reader.groups, 1, -1)
        for vector in np.broadcast_arrays(scales, channels.mean_square, channels.variance)
    )
    energy = np.einsum("goit,goit->goi", blocks, blocks)
    weight_steps = (np.abs(blocks).max(axis=3) * steps).max(axis=2, keepdims=True) / WEIGHT_LEVELS / steps
    input_noise = energy * np.minimum(steps**2 / 12, power)
    weight_noise = np.minimum(blocks.shape[3] * weight_steps**2 / 12, energy) * power
    noise, signal = (input_noise + weight_noise).sum(axis=2), (energy * variance).sum(axis=2)
    return float(np.mean(noise / np.maximum(signal + noise, np.finfo(np.float64).tiny)))


def _balanced(channels: ChannelStatistics, sizes: np.ndarray, readers: Sequence[Weighted]) -> list[np.ndarray]:
    """SmoothQuant's factors at each strength, with a median of 1."""
    weights = _weight_magnitudes(readers)
    as_if_dominant = np.minimum((sizes * weights).max() / weights, sizes.max())
    sizes = _with_headroom(channels, sizes, as_if_dominant, _BALANCE_SUPPORT)
    candidates = [sizes**strength / weights ** (1 - strength) for strength in _STRENGTHS]
    return [np.clip(factors / np.median(factors), 2.0**-24, 2.0**24).astype(np.float32) for factors in candidates]


def _weight_magnitudes(readers: Sequence[Weighted]) -> np.ndarray:
    """For each input channel, the largest share of an output channel's range that one of its weights takes."""
    shares = []
    for reader in readers:
        magnitudes = np.abs(reader.blocks).max(axis=3)
        shares.append((magnitudes / np.maximum(magnitudes.max(axis=2, keepdims=True), SMALLEST_SCALE)).max(axis=1))
    return np.maximum(np.max([share.ravel() for share in shares], axis=0), 2.0**-24).astype(np.float64)


def _row_error(rows: np.ndarray, weight: np.ndarray) -> float:
    """The squared error that per-row INT8 makes in `rows @ weight.T`."""
    widths = np.maximum(rows.max(axis=1), 0) - np.minimum(rows.min(axis=1), 0)
    rounded = _round(rows, widths / 255) @ _round(weight, np.abs(weight).max(axis=1) / WEIGHT_LEVELS).T
    return float(np.square(rounded - rows @ weight.T, dtype=np.float64).sum())


def _round(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    steps = np.maximum(steps, SMALLEST_SCALE)[:, None]
    return np.rint(rows / steps) * steps
