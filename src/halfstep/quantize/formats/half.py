"""FP16 and BF16: weights and stored tensors are cast, with no scales."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Node
from halfstep.ir.tensors import onnx_type
from halfstep.layers.tensor import F16
from halfstep.ops.op import Role
from halfstep.quantize.calibration.statistics import magnitude
from halfstep.quantize.formats.base import Format, Planning, Rewrite
from halfstep.quantize.plan import Decision, Plan
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.quantize.weighted import Weighted

_FP16_LARGEST = float(np.finfo(F16).max)
_FP16_SMALLEST_NORMAL = float(np.finfo(F16).smallest_normal)
_WEIGHT_POSITIONS = {Role.WEIGHTED: 1, Role.EMBEDDING: 0}


class Half(Format):
    def write_node(self, rewrite: Rewrite, node: Node) -> None:
        inputs = [rewrite.read(node, tensor) for tensor in node.inputs]
        if (index := _WEIGHT_POSITIONS.get(rewrite.structure.roles[node])) is not None:
            inputs[index] = rewrite.rounded(node.inputs[index], self.name)
        if (layer := rewrite.structure.weighted.get(node)) and layer.recurrence:
            inputs[2] = rewrite.rounded(node.inputs[2], self.name)
        rewrite.writer.keep(replace(node, inputs=tuple(inputs)))

    def write_copy(self, rewrite: Rewrite, tensor: str) -> str:
        writer = rewrite.writer
        if (constant := rewrite.structure.graph.constants.get(tensor)) is not None:
            narrow = writer.constant(f"{tensor}/{self.name}", constant.astype(self.dtype))
        else:
            narrow = writer.insert("Cast", f"{tensor}/{self.name}", tensor, to=onnx_type(self.dtype))
        return writer.insert("Cast", f"{tensor}/widened", narrow, to=TensorProto.FLOAT)


class Float16(Half):
    """Unlike BF16 it lacks FP32's range, so a layer whose values would leave it stays FP32."""

    def decide(self, planning: Planning, layer: Layer, wanted: Decision) -> Decision:
        inputs = [tensor for node in layer.nodes for tensor in planning.structure.stored_data(node)]
        reason = _why_out_of_range(max((planning.statistics.magnitudes.get(name, 0) for name in inputs), default=0))
        return Decision("fp32", reason) if reason else wanted

    def why_weights_stay_float(self, weight: np.ndarray) -> str:
        largest = magnitude(weight)
        if 0 < largest < _FP16_SMALLEST_NORMAL or _FP16_LARGEST < largest < np.inf:
            return f"its largest weight is {largest:.3g}, outside the range that FP16 holds in full"
        return super().why_weights_stay_float(weight)

    def why_layer_stays_float(self, planning: Planning, layer: Weighted, decision: Decision) -> str:
        seen = planning.statistics.tensors.get(layer.source)
        return self.why_weights_stay_float(layer.weight) or _why_out_of_range(seen.magnitude if seen else 0)

    def why_plan_misfits(self, layer: Weighted, plan: Plan) -> str:
        return self.why_weights_stay_float(layer.weight)


def why_not_stored_in_fp16(structure: Structure, magnitudes: Mapping[str, float], margin: int) -> str:
    """`magnitudes` are those of the tensors between layers in calibration, which may have met no padding."""
    for layer in structure.weighted.values():
        if layer.source in structure.masked and layer.source in structure.downstream:
            return f"{layer.source!r} can hold a mask's huge constant, which FP16 cannot"
    for tensor, largest in magnitudes.items():
        if largest and not _FP16_SMALLEST_NORMAL * margin <= largest <= _FP16_LARGEST / margin:
            return f"{tensor!r} reached {largest:.3g} in calibration, which is too near an end of FP16's range"
    return ""


def _why_out_of_range(largest: float) -> str:
    if largest > _FP16_LARGEST:
        return f"its input reached {largest:.3g} in calibration, and FP16 ends at {_FP16_LARGEST:.0f}"
    if 0 < largest < _FP16_SMALLEST_NORMAL:
        return f"its input stayed below {largest:.3g} in calibration, where FP16 loses digits"
    return ""
