"""Write a plan into a graph, so that every rounding point is an ordinary ONNX node."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.formats import fp8
from halfstep.quantize.formats.int8_per_row import Rows, write_linear, write_rows
from halfstep.quantize.formats.int8_static import write_static
from halfstep.quantize.plan import HALVES, ChannelEncoding, Plan, Vector
from halfstep.quantize.planning.placement import place_rounding, pools_by_channel
from halfstep.quantize.planning.plan_check import check_fit
from halfstep.quantize.planning.roles import Role
from halfstep.quantize.planning.structure import Structure
from halfstep.quantize.weighted import Weighted, along
from halfstep.quantize.writer import GraphWriter

_HALF_TYPES = {"fp16": (TensorProto.FLOAT16, np.float16), "bf16": (TensorProto.BFLOAT16, ml_dtypes.bfloat16)}
_WEIGHT_POSITIONS = {Role.WEIGHTED: 1, Role.EMBEDDING: 0}


def apply_plan(graph: Graph, plan: Plan) -> Graph:
    """The user's nodes and tensors keep their names; readers are pointed at rounded copies."""
    structure = Structure(graph)
    check_fit(structure, plan)
    return _Rewriter(structure, plan).rewrite()


class _Rewriter:
    def __init__(self, structure: Structure, plan: Plan) -> None:
        self.structure = structure
        self.plan = plan
        self.writer = GraphWriter(structure.graph)
        self.placement = place_rounding(
            structure, plan.nodes, (plan.tensors.keys() | plan.channels.keys()).__contains__, plan.storage
        )
        self.in_steps: dict[str, str] = {}
        """Pooled tensors that exist only divided by their channels' scales, and their names in that form."""
        # Each copy of a tensor is written when it is first read, and then shared.
        self.half = cache(self._write_half)
        self.by_tensor = cache(self._write_by_tensor)
        self.by_channel = cache(self._write_by_channel)
        self.by_channel_restored = cache(self._write_by_channel_restored)
        self.by_row = cache(self._write_by_row)
        self.in_fp8 = cache(self._write_in_fp8)

    def rewrite(self) -> Graph:
        for node in self.structure.graph.nodes:
            decision = self.plan.nodes[node.name]
            if node in self.structure.weighted and decision.precision == "int8":
                self._write_int8(self.structure.weighted[node], decision.scaling)
            elif node in self.structure.weighted and decision.precision == "fp8":
                fp8.write_layer(self.writer, self.structure.weighted[node], self.in_fp8(node.inputs[0]))
            elif pools_by_channel(self.plan.nodes, self.placement, node):
                self._write_pool_in_steps(node)
            elif residual := self._residual_in_steps(node):
                self._write_sum_in_steps(node, residual)
            else:
                self._write_with_rounded_inputs(node, decision.precision)
        return self.writer.finish()

    def _write_with_rounded_inputs(self, node: Node, precision: str) -> None:
        inputs = [self._read(node, tensor) for tensor in node.inputs]
        index = _WEIGHT_POSITIONS.get(self.structure.roles[node])
        if index is not None and precision in HALVES:
            inputs[index] = self.half(node.inputs[index], precision)
        self.writer.keep(replace(node, inputs=tuple(inputs)))

    def _read(self, node: Node, tensor: str) -> str:
        precision = self.placement.get(tensor, {}).get(node)
        if precision in HALVES:
            return self.half(tensor, precision)
        if precision and tensor in self.plan.tensors and tensor not in self.in_steps:
            return self.by_tensor(tensor)
        if precision and tensor in self.plan.channels:
            return self.by_channel_restored(tensor)
        return tensor

    def _write_half(self, tensor: str, precision: str) -> str:
        code, dtype = _HALF_TYPES[precision]
        if (constant := self.structure.graph.constants.get(tensor)) is not None:
            narrow = self.writer.constant(f"{tensor}/{precision}", constant.astype(dtype))
        else:
            narrow = self.writer.insert("Cast", f"{tensor}/{precision}", tensor, to=code)
        return self.writer.insert("Cast", f"{tensor}/widened", narrow, to=TensorProto.FLOAT)

    def _write_by_tensor(self, tensor: str) -> str:
        encoding = self.plan.tensors[tensor]
        return self._write_pair(tensor, encoding.scale, encoding.zero_point)

    def _write_by_channel(self, tensor: str) -> str:
        """The result counts steps: whoever reads it multiplies by the channels' scales."""
        encoding = self.plan.channels[tensor]
        return self._write_pair(
            self.in_steps.get(tensor) or self._write_steps(tensor, encoding), 1, encoding.zero_point
        )

    def _write_steps(self, tensor: str, encoding: ChannelEncoding) -> str:
        factors = along(1 / np.array(encoding.scales, np.float32), encoding.axis)
        return self.writer.insert(
            "Mul", f"{tensor}/in_steps", tensor, self.writer.constant(f"{tensor}/steps_per_unit", factors)
        )

    def _write_pool_in_steps(self, pool: Node) -> None:
        """Scaling a channel commutes with taking its maxima, so it is done before, and the pooling moves bytes."""
        result = pool.outputs[0]
        encoding = self.plan.channels[result]
        source = self._write_pair(self._write_steps(pool.inputs[0], encoding), 1, encoding.zero_point)
        self.in_steps[result] = self.writer.fresh(f"{result}/in_steps")
        self.writer.keep(replace(pool, inputs=(source,), outputs=(self.in_steps[result],)))

    def _residual_in_steps(self, node: Node) -> str | None:
        """For an Add inside a layer, its one stored operand, if that is only stored with channel scales."""
        stored = self.structure.stored_data(node)
        if node.op != "Add" or len(stored) != 1 or self.placement.get(stored[0], {}).get(node) != "int8":
            return None
        return stored[0] if stored[0] in self.plan.channels and stored[0] not in self.plan.tensors else None

    def _write_sum_in_steps(self, add: Node, residual: str) -> None:
        """As (a / s + steps) * s. A separate `steps * s` would fuse into its producer and be stored as floats."""
        encoding = self.plan.channels[residual]
        inputs = [
            self.by_channel(name) if name == residual else self._write_steps(name, encoding) for name in add.inputs
        ]
        self.writer.keep(replace(add, inputs=tuple(inputs)))
        self.writer.follow_with("Mul", "channel_scales", along(self._scales(residual), encoding.axis))

    def _write_by_channel_restored(self, tensor: str) -> str:
        scales = along(self._scales(tensor), self.plan.channels[tensor].axis)
        factors = self.writer.constant(f"{tensor}/channel_scales", scales)
        return self.writer.insert("Mul", f"{tensor}/restored", self.by_channel(tensor), factors)

    def _write_by_row(self, tensor: str, stored: str) -> Rows:
        return write_rows(self.writer, tensor, stored, self._divisors(tensor))

    def _write_in_fp8(self, tensor: str) -> str:
        return fp8.write_rounded(self.writer, tensor, self.plan.fp8_scales[tensor])

    def _write_pair(self, tensor: str, scale: float, zero_point: int) -> str:
        byte = np.int8 if self.plan.scheme == "tensorrt" else np.uint8
        encoding = (
            self.writer.constant(f"{tensor}/scale", np.float32(scale)),
            self.writer.constant(f"{tensor}/zero_point", byte(zero_point)),
        )
        narrow = self.writer.insert("QuantizeLinear", f"{tensor}/int8", tensor, *encoding)
        return self.writer.insert("DequantizeLinear", f"{tensor}/dequantized", narrow, *encoding)

    def _scales(self, tensor: str) -> np.ndarray:
        return np.array(self.plan.channels[tensor].scales, np.float32)

    def _divisors(self, tensor: str) -> np.ndarray | None:
        return np.array(self.plan.smoothing[tensor], np.float32) if tensor in self.plan.smoothing else None

    def _write_int8(self, layer: Weighted, scaling: str | None) -> None:
        tensor, node = layer.source, layer.node
        layer, remainder = _corrected(self.writer, layer, self.plan.corrections.get(layer.node.name))
        if scaling == "row":
            write_linear(self.writer, layer, self.by_row(tensor, self._read(node, tensor)), self._divisors(tensor))
        elif scaling == "channel":
            write_static(self.writer, layer, self.by_channel(tensor), 1.0, self._scales(tensor))
        else:
            write_static(self.writer, layer, self.by_tensor(tensor), self.plan.tensors[tensor].scale, None)
        if remainder is not None:
            self.writer.follow_with("Add", "correction", remainder)


def _corrected(writer: GraphWriter, layer: Weighted, correction: Vector | None) -> tuple[Weighted, np.ndarray | None]:
    """The layer with the correction in its bias; or, where it can have no such bias, the constant to add after it."""
    node = layer.node
    if not correction or not any(correction):
        return layer, None
    vector = np.array(correction, np.float32)
    if node.op == "MatMul" or node.attributes.get("beta", 1) != 1 or (any(node.inputs[2:]) and layer.bias is None):
        return layer, along(vector, layer.channel_axis)
    bias = vector if layer.bias is None else layer.bias + vector
    inputs = *node.inputs[:2], writer.constant(f"{node.name}/bias", bias)
    return Weighted(replace(node, inputs=inputs), layer.weight, bias), None
