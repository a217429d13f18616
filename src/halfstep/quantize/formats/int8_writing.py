"""Writes INT8 layers and tensors as ONNX nodes, and recognises the tensors that it scaled by channel."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import DEQUANTIZE, QDQ_OPS, QUANTIZE
from halfstep.ir.writer import GraphWriter
from halfstep.quantize.formats.base import Rewrite
from halfstep.quantize.formats.int8_rounding import flipped
from halfstep.quantize.formats.int8_scales import pools_by_channel
from halfstep.quantize.plan import ChannelEncoding, Vector
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted, along

_LARGEST_INTEGER_BIAS = 2.0**30
_NEGLIGIBLE_SUM = 2.0**-20


class _Rows(NamedTuple):
    values: str
    scale: str
    centre: str


def channel_factors(graph: Graph, node: Node) -> np.ndarray | None:
    """The constant by which a plan's node multiplies a copy of a tensor, to give each channel its own scale."""
    is_inserted = node.op == "Mul" and not node.user_names and node.name == node.outputs[0]
    return graph.constants.get(node.inputs[1]) if is_inserted else None


def counts_steps(graph: Graph, tensor: str) -> bool:
    """Whether a plan holds the tensor divided by its channels' scales, which its reader then makes up for."""
    if (writer := graph.producers.get(tensor)) is None:
        return False
    if writer.op == "MaxPool" or (writer.op in QDQ_OPS and not writer.user_names):
        return counts_steps(graph, writer.inputs[0])
    # A second multiplication restores the tensor's own units.
    return channel_factors(graph, writer) is not None and not counts_steps(graph, writer.inputs[0])


class Int8Writer:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.plan, self.writer = rewrite, rewrite.plan, rewrite.writer
        self.in_steps: dict[str, str] = {}
        """Pooled tensors that exist only divided by their channels' scales, and their names in that form."""
        # Each copy of a tensor is written when it is first read, and then shared.
        self.by_tensor = cache(self._write_by_tensor)
        self.by_channel = cache(self._write_by_channel)
        self.by_row = cache(self._write_by_row)

    def write(self, node: Node) -> bool:
        """False, with nothing written, for a node that needs no more than rounded inputs."""
        if layer := self.rewrite.structure.weighted.get(node):
            self._write_layer(layer, self.plan.nodes[node.name].scaling)
        elif pools_by_channel(self.plan.nodes, self.rewrite.placement, node):
            self._write_pool_in_steps(node)
        elif residual := self._residual_in_steps(node):
            self._write_sum_in_steps(node, residual)
        else:
            return False
        return True

    def copy(self, tensor: str) -> str:
        """The rounded tensor in its own units, for a reader that has no weights to take its channels' scales."""
        if tensor in self.plan.tensors and tensor not in self.in_steps:
            return self.by_tensor(tensor)
        if tensor not in self.plan.channels:
            return tensor
        scales = along(self._scales(tensor), self.plan.channels[tensor].axis)
        factors = self.writer.constant(f"{tensor}/channel_scales", scales)
        return self.writer.insert("Mul", f"{tensor}/restored", self.by_channel(tensor), factors)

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
        stored = self.rewrite.structure.stored_data(node)
        if node.op != "Add" or len(stored) != 1 or self.rewrite.placement.get(stored[0], {}).get(node) != "int8":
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

    def _write_by_row(self, tensor: str, stored: str) -> _Rows:
        return _write_rows(self.writer, tensor, stored, self._divisors(tensor))

    def _write_pair(self, tensor: str, scale: float, zero_point: int) -> str:
        byte = np.int8 if self.plan.scheme == "tensorrt" else np.uint8
        encoding = (
            self.writer.constant(f"{tensor}/scale", np.float32(scale)),
            self.writer.constant(f"{tensor}/zero_point", byte(zero_point)),
        )
        narrow = self.writer.insert(QUANTIZE, f"{tensor}/int8", tensor, *encoding)
        return self.writer.insert(DEQUANTIZE, f"{tensor}/dequantized", narrow, *encoding)

    def _scales(self, tensor: str) -> np.ndarray:
        return np.array(self.plan.channels[tensor].scales, np.float32)

    def _divisors(self, tensor: str) -> np.ndarray | None:
        return np.array(self.plan.smoothing[tensor], np.float32) if tensor in self.plan.smoothing else None

    def _write_layer(self, layer: Weighted, scaling: str | None) -> None:
        tensor, node = layer.source, layer.node
        layer, remainder = _corrected(self.writer, layer, self.plan.corrections.get(layer.node.name))
        if scaling == "row":
            _write_linear(
                self.writer, layer, self.by_row(tensor, self.rewrite.read(node, tensor)), self._divisors(tensor)
            )
        elif scaling == "channel":
            _write_static(self.writer, layer, self.by_channel(tensor), 1.0, self._scales(tensor))
        else:
            scale, flips = self.plan.tensors[tensor].scale, self.plan.flips.get(node.name)
            _write_static(self.writer, layer, self.by_tensor(tensor), scale, None, flips)
        if remainder is not None and not self._add_to_next_bias(node, remainder):
            self.writer.follow_with("Add", "correction", remainder)

    def _add_to_next_bias(self, node: Node, correction: np.ndarray) -> bool:
        """A MatMul's bias is a node of its own. False if none follows, or if others read the result without it."""
        structure, result = self.rewrite.structure, node.outputs[0]
        readers = structure.graph.consumers.get(result, [])
        if len(readers) != 1 or readers[0].op != "Add" or result in structure.outputs:
            return False
        for name in readers[0].inputs:
            if (bias := structure.graph.constants.get(name)) is not None and bias.shape == correction.shape:
                self.rewrite.replaced[readers[0], name] = self.writer.constant(f"{node.name}/bias", bias + correction)
                return True
        return False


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


def _write_static(
    writer: GraphWriter,
    layer: Weighted,
    source: str,
    scale: float,
    factors: np.ndarray | None,
    flips: bytes | None = None,
) -> None:
    """`source` is the input, dequantised with `scale`. `factors` are its channels' scales, which the weights take."""
    # The bias stays FP32. This floor keeps it inside INT32 for runtimes that turn it into an integer.
    floor = 0.0 if layer.bias is None else np.abs(layer.bias) / (scale * _LARGEST_INTEGER_BIAS)
    blocks, scales = layer.quantize(factors, np.maximum(np.nan_to_num(floor, posinf=0), SMALLEST_SCALE))
    blocks, node = flipped(layer, blocks, scales, flips), layer.node
    if layer.recurrence:
        recurrent = _write_weight(writer, layer.recurrence, *layer.recurrence.quantize())
        node = replace(node, inputs=(*node.inputs[:2], recurrent, *node.inputs[3:]))
    if node.op != "ConvTranspose" or layer.groups == 1:
        writer.keep(replace(node, inputs=(source, _write_weight(writer, layer, blocks, scales), *node.inputs[2:])))
        return
    # No axis of this weight runs over the output channels, so their scales follow the convolution.
    weight = _write_weight(writer, layer, blocks, np.ones(blocks.shape[1], np.float32))
    writer.keep(replace(node, inputs=(source, weight)))
    writer.follow_with("Mul", "weight_scale", along(scales, layer.channel_axis))
    if layer.bias is not None:
        writer.follow_with("Add", "bias", along(layer.bias, layer.channel_axis))


def _write_weight(writer: GraphWriter, layer: Weighted, blocks: np.ndarray, scales: np.ndarray) -> str:
    name = layer.node.inputs[1]
    return writer.insert(
        DEQUANTIZE,
        f"{name}/dequantized",
        writer.constant(f"{name}/int8", layer.unblock(blocks)),
        writer.constant(f"{name}/scale", scales),
        writer.constant(f"{name}/zero_point", np.zeros(len(scales), np.int8)),
        axis=layer.output_axis,
    )


def _write_rows(writer: GraphWriter, tensor: str, stored: str, divisors: np.ndarray | None) -> _Rows:
    """Finds each row's scale at run time. `stored` is the tensor, or a rounded copy of it.

    A row x is held as `scale * (q + centre)`, where q is int8 and `centre` is a whole number, so zero is exact.
    The bytes are signed because ONNX Runtime's uint8 by int8 GEMM saturates on CPUs without VNNI.
    """

    def insert(op: str, label: str, *inputs: str | float) -> str:
        names = [each if isinstance(each, str) else writer.constant("row/number", np.float32(each)) for each in inputs]
        return writer.insert(op, f"{tensor}/{label}", *names)

    rows = stored
    if divisors is not None:
        rows = insert("Mul", "smoothed", stored, writer.constant(f"{tensor}/smoothing", 1 / divisors))
    last_axis = writer.constant("row/axis", np.array([-1], np.int64))
    low = insert("Min", "row_low", insert("ReduceMin", "row_min", rows, last_axis), 0.0)
    # Measuring from `low` makes the second reduction follow the first, so both fuse into one layer.
    reach = insert("ReduceMax", "row_reach", insert("Sub", "above_low", rows, low), last_axis)
    width = insert("Max", "row_width", reach, insert("Neg", "row_depth", low))
    step = insert("Div", "row_step", width, 255.0)
    scale = insert("Max", "row_scale", step, SMALLEST_SCALE)
    lowest = insert("Round", "row_lowest_level", insert("Div", "row_low_in_steps", low, scale))
    centre = insert("Add", "row_centre", lowest, 128.0)
    centred = insert("Sub", "centred", insert("Div", "in_steps", rows, scale), centre)
    values = insert(QUANTIZE, "int8", centred, 1.0, writer.constant("row/zero_point", np.int8(0)))
    return _Rows(values, scale, centre)


def _write_linear(writer: GraphWriter, layer: Weighted, rows: _Rows, divisors: np.ndarray | None) -> None:
    """With c the column sums of Wq, `x @ W = (q @ Wq + centre * c) * scale * weight_scales`.

    It is written as `(q @ Wq / c + centre) * scale * (c * weight_scales)`, in which every step follows the GEMM and so
    fuses into it.
    """
    node = layer.node
    blocks, scales = layer.quantize(divisors)
    weight = np.ascontiguousarray(blocks[0, :, :, 0].T)
    sums = weight.sum(axis=0, dtype=np.int64)
    column_sums = np.where(sums == 0, _NEGLIGIBLE_SUM, sums).astype(np.float32)
    bias, beta = "".join(node.inputs[2:]), np.float32(node.attributes.get("beta", 1))
    if bias and beta != 1:
        bias = writer.insert("Mul", f"{bias}/times_beta", bias, writer.constant(f"{node.name}/beta", beta))

    # Not a static layer's name for them: ONNX Runtime cannot rewrite a constant that both kinds of layer read.
    operands = rows.values, writer.constant(f"{node.inputs[1]}/int8_for_rows", weight)
    writer.keep(replace(node, op="MatMulInteger", inputs=operands, attributes={}))
    writer.follow_with("Cast", "float", to=TensorProto.FLOAT)
    writer.follow_with("Mul", "per_column_sum", 1 / column_sums)
    writer.follow_with("Add", "centre", rows.centre)
    writer.follow_with("Mul", "row_scale", rows.scale)
    writer.follow_with("Mul", "weight_scale", column_sums * scales * np.float32(node.attributes.get("alpha", 1)))
    if bias:
        writer.follow_with("Add", "bias", bias)
