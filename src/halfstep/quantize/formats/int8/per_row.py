"""INT8 linear layers whose input scales are found for each row at run time.

A row x is held as `scale * (q + centre)`, where q is int8 and `centre` is a whole number, so zero is exact. With
c the column sums of Wq, `x @ W = (q @ Wq + centre * c) * scale * weight_scales`. It is written as
`(q @ Wq / c + centre) * scale * (c * weight_scales)`, in which every step follows the GEMM and so fuses into it.

The bytes are signed because ONNX Runtime's uint8 by int8 GEMM saturates on CPUs without VNNI.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from halfstep.ir.quantization import QUANTIZE
from halfstep.ir.writer import GraphWriter
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted

_NEGLIGIBLE_SUM = 2.0**-20


class Rows(NamedTuple):
    values: str
    scale: str
    centre: str


def write_rows(writer: GraphWriter, tensor: str, stored: str, divisors: np.ndarray | None) -> Rows:
    """`stored` is the tensor, or a rounded copy of it."""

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
    return Rows(values, scale, centre)


def write_linear(writer: GraphWriter, layer: Weighted, rows: Rows, divisors: np.ndarray | None) -> None:
    node = layer.node
    blocks, scales = layer.quantize(divisors)
    weight = np.ascontiguousarray(blocks[0, :, :, 0].T)
    sums = weight.sum(axis=0, dtype=np.int64)
    column_sums = np.where(sums == 0, _NEGLIGIBLE_SUM, sums).astype(np.float32)
    bias, beta = "".join(node.inputs[2:]), np.float32(node.attributes.get("beta", 1))
    if bias and beta != 1:
        bias = writer.insert("Mul", f"{bias}/times_beta", bias, writer.constant(f"{node.name}/beta", beta))

    operands = rows.values, writer.constant(f"{node.inputs[1]}/int8", weight)
    writer.keep(replace(node, op="MatMulInteger", inputs=operands, attributes={}))
    writer.follow_with("Cast", "float", to=TensorProto.FLOAT)
    writer.follow_with("Mul", "per_column_sum", 1 / column_sums)
    writer.follow_with("Add", "centre", rows.centre)
    writer.follow_with("Mul", "row_scale", rows.scale)
    writer.follow_with("Mul", "weight_scale", column_sums * scales * np.float32(node.attributes.get("alpha", 1)))
    if bias:
        writer.follow_with("Add", "bias", bias)
