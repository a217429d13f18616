"""INT8 linear layers whose input scales are found for each row at run time.

A row x is held as `scale * (q + centre)`, where q is int8 and `centre` is a whole number, so zero is exact. Then
`x @ W = (q @ Wq + centre * column_sums(Wq)) * scale * weight_scales`.

The bytes are signed because ONNX Runtime's uint8 by int8 product saturates on processors without VNNI.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.precision.weighted import SMALLEST_SCALE, Weighted
from halfstep.precision.writer import GraphWriter


class Rows(NamedTuple):
    values: str
    scale: str
    centre: str


def write_rows(writer: GraphWriter, tensor: str, divisors: np.ndarray | None) -> Rows:
    def insert(op: str, label: str, *inputs: str | float) -> str:
        names = [each if isinstance(each, str) else writer.constant("row/number", np.float32(each)) for each in inputs]
        return writer.insert(op, f"{tensor}/{label}", *names)

    rows = tensor
    if divisors is not None:
        rows = insert("Mul", "smoothed", tensor, writer.constant(f"{tensor}/smoothing", 1 / divisors))
    last_axis = writer.constant("row/axis", np.array([-1], np.int64))
    low = insert("Min", "row_low", insert("ReduceMin", "row_min", rows, last_axis), 0.0)
    high = insert("Max", "row_high", insert("ReduceMax", "row_max", rows, last_axis), 0.0)
    step = insert("Div", "row_step", insert("Sub", "row_width", high, low), 255.0)
    scale = insert("Max", "row_scale", step, SMALLEST_SCALE)
    lowest = insert("Round", "row_lowest_level", insert("Div", "row_low_in_steps", low, scale))
    centre = insert("Add", "row_centre", lowest, 128.0)
    centred = insert("Sub", "centred", insert("Div", "in_steps", rows, scale), centre)
    values = insert("QuantizeLinear", "int8", centred, 1.0, writer.constant("row/zero_point", np.int8(0)))
    return Rows(values, scale, centre)


def write_linear(writer: GraphWriter, layer: Weighted, rows: Rows, divisors: np.ndarray | None) -> None:
    node, weight_name = layer.node, layer.node.inputs[1]
    blocks, scales = layer.quantize(divisors)
    weight = np.ascontiguousarray(blocks[0, :, :, 0].T)
    column_sums = writer.constant(f"{weight_name}/column_sums", weight.sum(axis=0, dtype=np.int64).astype(np.float32))
    weight_scales = writer.constant(f"{weight_name}/scale", scales * np.float32(node.attributes.get("alpha", 1)))

    def insert(op: str, label: str, *inputs: str, **attributes: int) -> str:
        return writer.insert(op, f"{node.outputs[0]}/{label}", *inputs, **attributes)

    sums = writer.fresh(f"{node.outputs[0]}/int32")
    operands = rows.values, writer.constant(f"{weight_name}/int8", weight)
    writer.keep(replace(node, op="MatMulInteger", inputs=operands, outputs=(sums,), attributes={}))
    result = insert("Cast", "sums", sums, to=TensorProto.FLOAT)
    result = insert("Add", "uncentred", result, insert("Mul", "centre_term", rows.centre, column_sums))
    result = insert("Mul", "scaled", insert("Mul", "row_scaled", result, rows.scale), weight_scales)
    if any(node.inputs[2:]):
        bias, beta = node.inputs[2], np.float32(node.attributes.get("beta", 1))
        if beta != 1:
            bias = insert("Mul", "bias", bias, writer.constant(f"{node.name}/beta", beta))
        insert("Add", "biased", result, bias)
    writer.rename_last_output(node.outputs[0])
