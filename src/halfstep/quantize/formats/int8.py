"""INT8: a layer's input has one static scale, one for each channel, or one for each row that is found at run time."""

import math
from dataclasses import replace
from itertools import takewhile

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ops.op import Role
from halfstep.quantize.formats.base import Placement, Planning, Rewrite, WholeLevels
from halfstep.quantize.formats.int8_linear_inputs import fixed_scales
from halfstep.quantize.formats.int8_scales import Scaler
from halfstep.quantize.formats.int8_writing import Int8Writer
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer
from halfstep.quantize.weighted import WEIGHT_LEVELS, Weighted

_LARGEST_BF16_SCORE_TERM = 64  # Rounding one of its factors then moves a score by up to a quarter.
_LARGEST_WEIGHT_SUM = (2**31 - 1) // 255
_ARITHMETIC = (Role.ELEMENTWISE, Role.AVERAGE)


class Int8(WholeLevels):
    """A transformer has its attention in the device's fast half, and if that is FP16 its other float tensors too."""

    needs_calibration = True
    is_integer = True

    def rounds_input(self, decision: Decision) -> bool:
        return decision.scaling != "row"

    def prefers_fp16_storage(self, planning: Planning) -> bool:
        return planning.scales_by_row and planning.fast_half == "fp16"

    def decide(self, planning: Planning, layer: Layer, wanted: Decision) -> Decision:
        by_row = planning.scales_by_row
        if weighted := planning.structure.weighted.get(layer.anchor):
            by_row = by_row and not fixed_scales(planning, weighted.source)
            by_row = by_row or planning.adjustments.treatment(weighted.source).by_row
            return replace(wanted, scaling="row" if by_row and weighted.is_linear else "tensor")
        if by_row and planning.precision == self.name and planning.fast_half == "bf16" and _is_attention(layer):
            return _attention_in_bf16(planning, layer)
        return wanted

    def why_node_reads_floats(self, planning: Planning, node: Node) -> str:
        """Between linear layers with static scales, the residual stream would become bytes, as a CNN's does."""
        structure = planning.structure
        may_read_bytes = structure.layer_of[node].role in (Role.WEIGHTED, *_ARITHMETIC)
        if planning.prefers_static_scales and may_read_bytes and structure.roles[node] in _ARITHMETIC:
            return "" if structure.stream.isdisjoint(node.outputs) else "a transformer's residual stream stays float"
        return ""

    def why_layer_stays_float(self, planning: Planning, layer: Weighted, decision: Decision) -> str:
        if reason := self.why_weights_stay_float(layer.weight):
            return reason
        if _sum_may_overflow(layer):
            return "it adds so many products that an INT32 sum could overflow"
        return planning.why_no_range(layer.source) if self.rounds_input(decision) else ""

    def before_placement(self, planning: Planning, plan: Plan) -> Plan:
        return replace(plan, channels=Scaler(planning).scale_channels())

    def after_placement(self, planning: Planning, plan: Plan, placement: Placement) -> Plan:
        scaler = Scaler(planning)
        tensors = scaler.tensor_encodings(placement, plan.channels)
        gains = scaler.gains()
        flips, corrections = scaler.compensation(gains)
        return replace(
            plan,
            tensors=tensors,
            calibrator=planning.calibrator if tensors else None,
            smoothing=scaler.smoothing(),
            corrections=scaler.bias_corrections(plan.channels) | corrections,
            gains=gains,
            flips=flips,
        )

    def why_plan_misfits(self, layer: Weighted, plan: Plan) -> str:
        scaling, tensor, channels = plan.nodes[layer.node.name].scaling, layer.source, layer.input_channels
        correction = plan.corrections.get(layer.node.name)
        if correction and layer.recurrence:
            return "a recurrent layer takes no correction"
        if correction and len(correction) != layer.output_channels:
            return f"its correction does not have {layer.output_channels} values"
        if (flips := plan.flips.get(layer.node.name)) is not None and len(flips) != -(-layer.weight.size // 8):
            return f"its flips do not have a bit for each of its {layer.weight.size} weights"
        if scaling == "block":
            return 'only a layer that has a "block" can be scaled by block'
        if scaling == "row":
            if not layer.is_linear:
                return "only Gemm and MatMul can be scaled by row"
            if tensor in plan.smoothing and len(plan.smoothing[tensor]) != channels:
                return f"the smoothing of its input {tensor!r} does not have {channels} values"
        elif scaling == "channel":
            encoding = plan.channels.get(tensor)
            if encoding is None or (len(encoding.scales), encoding.axis) != (channels, layer.channel_axis):
                return f"its input {tensor!r} needs {channels} scales on axis {layer.channel_axis} in 'channels'"
        elif tensor not in plan.tensors:
            return f"its input {tensor!r} has no scale in 'tensors'"
        return self.why_weights_stay_float(layer.weight)

    def write_node(self, rewrite: Rewrite, node: Node) -> None:
        if not self._writer(rewrite).write(node):
            super().write_node(rewrite, node)

    def write_copy(self, rewrite: Rewrite, tensor: str) -> str:
        return self._writer(rewrite).copy(tensor)

    def _writer(self, rewrite: Rewrite) -> Int8Writer:
        return rewrite.memo.recall(self.name, lambda: Int8Writer(rewrite))


def _is_attention(layer: Layer) -> bool:
    return layer.role is Role.PRODUCT and any(node.op == "Softmax" for node in layer.nodes)


def _attention_in_bf16(planning: Planning, layer: Layer) -> Decision:
    """A softmax feels its scores' absolute errors, so a large bias that cancels in FP32 drowns the rest in BF16."""
    term = math.prod(planning.statistics.magnitudes.get(tensor, 0) for tensor in layer.anchor.inputs[:2])
    for node in takewhile(lambda node: node.op != "Softmax", layer.nodes):
        for value in map(planning.structure.graph.constants.get, node.inputs):
            if node.op in ("Mul", "Div") and value is not None and value.size == 1 and value.any():
                term *= abs(value.item()) ** (1 if node.op == "Mul" else -1)
    if term > _LARGEST_BF16_SCORE_TERM:
        reason = f"a query times a key could reach {term:.3g} in calibration, where BF16 is too coarse for a softmax"
        return Decision("fp32", reason)
    return Decision("bf16", "attention stays float in INT8 engines, and this processor is quickest at BF16")


def _sum_may_overflow(layer: Weighted) -> bool:
    if layer.blocks[0, 0].size * WEIGHT_LEVELS <= _LARGEST_WEIGHT_SUM:
        return False
    return bool(np.abs(layer.quantize()[0]).sum(axis=(2, 3), dtype=np.int64).max() > _LARGEST_WEIGHT_SUM)
