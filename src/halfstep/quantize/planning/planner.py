"""Decide each node's precision, and say why wherever it is not the one asked for."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from halfstep.errors import UsageError, check_choice
from halfstep.ir.graph import Graph, Node
from halfstep.quantize.calibration.calibrators import CALIBRATORS, DEFAULT_CALIBRATOR
from halfstep.quantize.calibration.statistics import Statistics
from halfstep.quantize.formats import fp8
from halfstep.quantize.formats.narrow_models import is_quantised, own_precision
from halfstep.quantize.plan import (
    AS_IT_IS,
    HALVES,
    PRECISIONS,
    SCHEMES,
    ChannelEncoding,
    Decision,
    Plan,
    Vector,
)
from halfstep.quantize.planning.adjustments import Memo, Adjustments
from halfstep.quantize.planning.bias_correction import bias_correction
from halfstep.quantize.planning.overrides import match_overrides
from halfstep.quantize.planning.placement import Placement, place_rounding
from halfstep.quantize.planning.reasons import (
    why_exact_input_is_needed,
    why_layer_reads_floats,
    why_no_fp8_form,
    why_not_attending_in_bf16,
    why_not_narrow,
    why_not_read_in_fp16,
    why_not_stored_in_fp16,
    why_weights_stay_float,
)
from halfstep.quantize.planning.roles import Role
from halfstep.quantize.planning.scales import Scaler, as_vector
from halfstep.quantize.planning.smoothing import smooth_rows
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import Weighted

_NARROW = (*HALVES, "fp8", "int8")


def make_plan(
    graph: Graph,
    precision: str,
    statistics: Statistics | None = None,
    calibrator: str | None = None,
    scheme: str | None = None,
    overrides: Mapping[str, str] | None = None,
) -> Plan:
    return Planner(graph, statistics, calibrator, scheme, overrides).plan(precision)


class Planner:
    """Makes any number of plans for one model. `overrides` maps patterns of node names to precisions; the last wins."""

    def __init__(
        self,
        graph: Graph,
        statistics: Statistics | None = None,
        calibrator: str | None = None,
        scheme: str | None = None,
        overrides: Mapping[str, str] | None = None,
        fast_half: str = "",
    ) -> None:
        """`fast_half` is the 16-bit format that the device multiplies quickly, if any.

        An INT8 transformer then has its attention in that format, and if it is FP16 its other float tensors too.
        """
        self.fast_half = fast_half
        self.structure = Structure(graph)
        self.statistics = statistics
        self.calibrator = check_choice("--calibrator", calibrator or DEFAULT_CALIBRATOR, CALIBRATORS)
        self.scheme = check_choice("--scheme", scheme or SCHEMES[0], SCHEMES)
        self.overrides = overrides or {}
        self.patterns = match_overrides(self.structure, self.overrides)
        """The layers whose precision the user has set."""
        self.memo = Memo()

    def with_statistics(self, statistics: Statistics) -> Self:
        other = copy(self)
        other.statistics, other.memo = statistics, Memo()
        return other

    def plan(self, precision: str, adjustments: Adjustments | None = None) -> Plan:
        check_choice("--precision", precision, PRECISIONS)
        return _Draft(self, adjustments or Adjustments(), precision).plan(precision, self.overrides)


def _is_attention(layer: Layer) -> bool:
    return layer.role is Role.PRODUCT and any(node.op == "Softmax" for node in layer.nodes)


class _Draft:
    def __init__(self, planner: Planner, adjustments: Adjustments, precision: str) -> None:
        self.patterns = planner.patterns
        self.structure = structure = planner.structure
        self.statistics = planner.statistics
        self.calibrator = planner.calibrator
        self.scheme = scheme = planner.scheme
        self.adjustments, self.memo = adjustments, planner.memo
        observed = self.statistics or Statistics({})
        self.scaler = Scaler(
            structure, observed, self.calibrator, adjustments, self.memo, symmetric=scheme == "tensorrt"
        )
        self.per_row = structure.is_transformer and scheme != "tensorrt"
        self.quantised = is_quantised(structure.graph)
        self.nodes: dict[str, Decision] = {}
        wants_fp16 = precision == "fp8" or (precision == "int8" and self.per_row and planner.fast_half == "fp16")
        self.attends_in_bf16 = precision == "int8" and self.per_row and planner.fast_half == "bf16"
        self.magnitudes = observed.magnitudes
        self.bar_to_fp16 = why_not_stored_in_fp16(structure, observed.magnitudes) if wants_fp16 else ""
        self.storage = "fp16" if wants_fp16 and observed.magnitudes and not self.bar_to_fp16 else "fp32"

    def plan(self, precision: str, overrides: Mapping[str, str]) -> Plan:
        patterns = self.patterns
        for layer in self.structure.layers:
            wanted = overrides[patterns[layer]] if layer in patterns else precision
            reason = f"set by the layer pattern {patterns[layer]!r}" if wanted != precision else ""
            decision = self._decide(layer, self.adjustments.widened.get(layer.anchor.name, Decision(wanted, reason)))
            if layer in patterns and decision.precision == AS_IT_IS and decision.reason:
                raise UsageError(
                    f"The layer pattern {patterns[layer]!r} cannot make {layer.anchor.name!r} {wanted}: "
                    f"{decision.reason}. Start from the float model."
                )
            self._assign(layer, decision)
        channels = self._scale_channels()
        placement = self._place(precision)
        tensors = self.scaler.tensor_encodings(placement, self.nodes, channels)
        nodes = {node.name: self.nodes[node.name] for node in self.structure.graph.nodes}
        calibrator = self.calibrator if tensors else None
        smoothing = self._smooth()
        corrections = self._correct_biases(channels)
        return Plan(
            precision,
            nodes,
            tensors,
            channels,
            smoothing,
            corrections,
            self.scheme,
            calibrator,
            self._fp8_scales(),
            self.storage,
        )

    def _place(self, precision: str) -> Placement:
        """A layer that cannot read INT8 is offered the storage type next."""
        placement = place_rounding(self.structure, self.nodes, self.scaler.has_range, self.storage)
        widened = self._widen_layers_that_read_floats(placement, precision)
        if self.storage == "fp32":
            return placement
        for layer in widened:
            if layer.role is not Role.EMBEDDING:
                self._assign(layer, replace(self.nodes[layer.anchor.name], precision=self.storage))
        placement = place_rounding(self.structure, self.nodes, self.scaler.has_range, self.storage)
        self._widen_layers_that_read_floats(placement, precision)
        return placement

    def _assign(self, layer: Layer, decision: Decision) -> None:
        self.nodes |= {node.name: replace(decision, scaling=None) for node in layer.nodes}
        self.nodes[layer.anchor.name] = decision

    def _decide(self, layer: Layer, wanted: Decision) -> Decision:
        if own := own_precision(self.structure.graph, layer.anchor):
            return Decision(AS_IT_IS, "" if own == wanted.precision else f"the model already stores it in {own}")
        if wanted.precision not in _NARROW:
            return wanted
        if self.quantised:
            left = layer.role is Role.WEIGHTED
            return Decision(AS_IT_IS, "the tool that quantised the model left it in float" if left else "")
        if wanted.precision == "fp8" and (obstacle := self._why_not_fp8(layer)):
            decision = self._decide(layer, Decision(self.storage, obstacle))
            return replace(decision, reason="; ".join(filter(None, [decision.reason, self.bar_to_fp16])))
        if layer not in self.patterns and (obstacle := why_exact_input_is_needed(self.structure, layer)):
            return Decision("fp32", obstacle)
        if wanted.precision == "fp16" and (obstacle := why_not_read_in_fp16(self.structure, layer, self.magnitudes)):
            return Decision("fp32", obstacle)
        if layer.role is Role.EMBEDDING:
            return self._decide_table(layer.anchor, wanted)
        if self.attends_in_bf16 and wanted.precision == "int8" and _is_attention(layer):
            if obstacle := why_not_attending_in_bf16(self.structure, layer, self.magnitudes):
                return Decision("fp32", obstacle)
            return Decision("bf16", "attention stays float in INT8 engines, and this processor is quickest at BF16")
        if layer.role is not Role.WEIGHTED:
            return wanted
        if layer.anchor in self.structure.statistic_products:
            return Decision("fp32", "it adds up a normalisation's statistic, which stays FP32")
        weighted = self.structure.weighted[layer.anchor]
        if wanted.precision in ("int8", "fp8") and self.statistics is None:
            raise UsageError(
                f"{wanted.precision.upper()} needs calibration data, because a range is never invented. "
                "Give typical inputs with --calib, or choose fp16, bf16 or fp32."
            )
        if wanted.precision == "int8":
            by_row = self.per_row or self.adjustments.treatment(weighted.source).by_row
            wanted = replace(wanted, scaling="row" if by_row and weighted.is_linear else "tensor")
        obstacle = why_not_narrow(weighted, wanted, self.scaler.observed.get(weighted.source), self.scaler.unseen)
        return Decision("fp32", obstacle) if obstacle else wanted

    def _why_not_fp8(self, layer: Layer) -> str:
        if layer.role is not Role.WEIGHTED:
            return "only convolutions and linear layers with constant weights multiply in FP8"
        return why_no_fp8_form(self.structure.weighted[layer.anchor])

    def _fp8_scales(self) -> dict[str, float]:
        layers = (layer for node, layer in self.structure.weighted.items() if self.nodes[node.name].precision == "fp8")
        return {layer.source: fp8.scale_for(self.scaler.observed[layer.source].magnitude) for layer in layers}

    def _decide_table(self, node: Node, wanted: Decision) -> Decision:
        obstacle = why_weights_stay_float(self.structure.graph.constants[node.inputs[0]], wanted.precision)
        return Decision("fp32", obstacle) if obstacle else wanted

    def _readers(self, scaling: str) -> dict[str, list[Weighted]]:
        readers: dict[str, list[Weighted]] = {}
        for node, weighted in self.structure.weighted.items():
            if self.nodes[node.name].scaling == scaling:
                readers.setdefault(weighted.source, []).append(weighted)
        return readers

    def _scale_channels(self) -> dict[str, ChannelEncoding]:
        encodings = {}
        for tensor, readers in self._readers("tensor").items():
            treatment = self.adjustments.treatment(tensor)
            key = "channels", *readers, treatment.calibrator, treatment.balanced
            if found := self.memo.recall(key, partial(self.scaler.channel_encoding, tensor, readers)):
                encodings[tensor], users = found
                for user in users:
                    self.nodes[user.node.name] = replace(self.nodes[user.node.name], scaling="channel")
        return encodings

    def _smooth(self) -> dict[str, Vector]:
        smoothing = {}
        for tensor, readers in self._readers("row").items():
            balanced = self.adjustments.treatment(tensor).balanced
            if self.scaler.has_range(tensor) and balanced is not False:
                best = self.memo.recall(("rows", *readers), partial(smooth_rows, self.scaler.observed[tensor], readers))
                if best and (balanced or best.pays):
                    smoothing[tensor] = as_vector(best.factors)
        return smoothing

    def _correct_biases(self, encodings: Mapping[str, ChannelEncoding]) -> dict[str, Vector]:
        """Not in the `tensorrt` scheme, whose plans must come back whole from a calibration cache."""
        corrections = {}
        for node, layer in self.structure.weighted.items():
            scaling = self.nodes[node.name].scaling
            wanted = self.scheme != "tensorrt" and self.adjustments.treatment(layer.source).corrected
            if scaling in ("tensor", "channel") and wanted:
                channels = self.scaler.observed[layer.source].channels
                scales = encodings[layer.source].scales if scaling == "channel" else None
                factors = None if scales is None else np.array(scales, np.float32)
                if channels and channels.axis == layer.channel_axis:
                    corrections[node.name] = self.memo.recall(
                        ("bias", layer, scales), partial(bias_correction, layer, channels, factors)
                    )
        return corrections

    def _widen_layers_that_read_floats(self, placement: Placement, precision: str) -> list[Layer]:
        widened = []
        narrow = {self.structure.layer_of[node] for readers in placement.values() for node in readers}
        for layer in self.structure.layers:
            wanted = self.nodes[layer.anchor.name].precision
            if wanted not in _NARROW or layer.role is Role.WEIGHTED:
                continue
            if layer.role is Role.EMBEDDING:
                stays = wanted in HALVES and any(node.outputs[0] in placement for node in layer.nodes)
            else:
                stays = layer in narrow
            if not stays:
                reason = why_layer_reads_floats(self.structure, layer, wanted) if precision != "fp32" else ""
                self._assign(layer, Decision("fp32", "; ".join(filter(None, [reason, self.bar_to_fp16]))))
                widened.append(layer)
        return widened
