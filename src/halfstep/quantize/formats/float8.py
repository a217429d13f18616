"""FP8 convolutions and linear layers: one static scale for the input, and one for each output's weights."""

import math
from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Node
from halfstep.ir.quantization import DEQUANTIZE, QUANTIZE
from halfstep.ir.tensors import onnx_type
from halfstep.quantize.formats.base import Format, Placement, Planning, Rewrite
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted

_FEWEST_CHANNELS = 16
_HEADROOM = 2
"""Values up to this many times the largest in calibration do not saturate. A float format loses little by it."""


class Float8(Format):
    needs_calibration = True
    has_scales = True
    weighted_only = True

    def prefers_fp16_storage(self, planning: Planning) -> bool:
        return True

    def why_no_form(self, structure: Structure, layer: Layer) -> str:
        if layer.anchor not in structure.weighted:
            return "only convolutions and linear layers with constant weights multiply in FP8"
        return _why_no_form(structure.weighted[layer.anchor])

    def why_layer_stays_float(self, planning: Planning, layer: Weighted, decision: Decision) -> str:
        return self.why_weights_stay_float(layer.weight) or planning.why_no_range(layer.source)

    def after_placement(self, planning: Planning, plan: Plan, placement: Placement) -> Plan:
        """A tensor that layers read in two 8-bit floats gets the larger scale, at which neither saturates."""
        scales = dict(plan.fp8_scales)
        for node, layer in planning.structure.weighted.items():
            if planning.nodes[node.name].precision == self.name:
                needed = self._scale_for(planning.statistics.tensors[layer.source].magnitude)
                scales[layer.source] = max(needed, scales.get(layer.source, 0))
        return replace(plan, fp8_scales=scales)

    def _scale_for(self, magnitude: float) -> float:
        """A power of two, so that dividing by it is exact and every device rounds alike."""
        _, largest = self.levels(self.dtype)
        return max(2.0 ** math.ceil(math.log2(_HEADROOM * magnitude / largest)), SMALLEST_SCALE)

    def why_plan_misfits(self, layer: Weighted, plan: Plan) -> str:
        unscaled = "" if layer.source in plan.fp8_scales else f"its input {layer.source!r} has no scale in 'fp8_scales'"
        return _why_no_form(layer) or unscaled or self.why_weights_stay_float(layer.weight)

    def write_node(self, rewrite: Rewrite, node: Node) -> None:
        if (layer := rewrite.structure.weighted.get(node)) is None:
            super().write_node(rewrite, node)
            return
        source = rewrite.rounded(layer.source, self.name)
        writer, blocks, (_, largest) = rewrite.writer, layer.blocks, self.levels(self.dtype)
        scales = np.maximum(np.abs(blocks).max(axis=(2, 3)).ravel() / largest, SMALLEST_SCALE).astype(np.float32)
        narrow = (blocks / scales.reshape(layer.groups, -1, 1, 1)).astype(self.dtype)
        weight = writer.insert(
            DEQUANTIZE,
            f"{node.inputs[1]}/dequantized",
            writer.constant(f"{node.inputs[1]}/{self.name}", layer.unblock(narrow)),
            writer.constant(f"{node.inputs[1]}/scale", scales),
            axis=layer.output_axis,
        )
        writer.keep(replace(node, inputs=(source, weight, *node.inputs[2:])))

    def write_copy(self, rewrite: Rewrite, tensor: str) -> str:
        """With no zero point: given one, ONNX Runtime's optimiser drops a ReLU that comes before."""
        writer = rewrite.writer
        scale = writer.constant(f"{tensor}/scale", np.float32(rewrite.plan.fp8_scales[tensor]))
        narrow = writer.insert(QUANTIZE, f"{tensor}/{self.name}", tensor, scale, output_dtype=onnx_type(self.dtype))
        return writer.insert(DEQUANTIZE, f"{tensor}/dequantized", narrow, scale)


def _why_no_form(layer: Weighted) -> str:
    if layer.recurrence:
        return "a recurrent layer has no FP8 form"
    if layer.node.op == "ConvTranspose" or layer.groups > 1:
        return "a grouped or transposed convolution has no FP8 form"
    if not layer.is_linear and layer.input_channels < _FEWEST_CHANNELS:
        return f"it has fewer than {_FEWEST_CHANNELS} input channels, too few for FP8 to pay"
    return ""
