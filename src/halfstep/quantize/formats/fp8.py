"""FP8 (E4M3) convolutions and linear layers: one static scale for the input, and one for each output's weights."""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from halfstep.layers.tensor import F8, LARGEST_F8
from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted
from halfstep.quantize.writer import GraphWriter

_HEADROOM = 2
"""Values up to this many times the largest in calibration do not saturate. A float format loses little by it."""


def scale_for(magnitude: float) -> float:
    """A power of two, so that dividing by it is exact and every device rounds alike."""
    return max(2.0 ** math.ceil(math.log2(_HEADROOM * magnitude / LARGEST_F8)), SMALLEST_SCALE)


def write_rounded(writer: GraphWriter, tensor: str, scale: float) -> str:
    """With no zero point: given one, ONNX Runtime's optimiser drops a ReLU that comes before."""
    step = writer.constant(f"{tensor}/scale", np.float32(scale))
    narrow = writer.insert("QuantizeLinear", f"{tensor}/fp8", tensor, step, output_dtype=TensorProto.FLOAT8E4M3FN)
    return writer.insert("DequantizeLinear", f"{tensor}/dequantized", narrow, step)


def write_layer(writer: GraphWriter, layer: Weighted, source: str) -> None:
    node, blocks = layer.node, layer.blocks
    scales = np.maximum(np.abs(blocks).max(axis=(2, 3)).ravel() / LARGEST_F8, SMALLEST_SCALE).astype(np.float32)
    narrow = (blocks / scales.reshape(layer.groups, -1, 1, 1)).astype(F8)
    weight = writer.insert(
        "DequantizeLinear",
        f"{node.inputs[1]}/dequantized",
        writer.constant(f"{node.inputs[1]}/fp8", layer.unblock(narrow)),
        writer.constant(f"{node.inputs[1]}/scale", scales),
        axis=layer.output_axis,
    )
    writer.keep(replace(node, inputs=(source, weight, *node.inputs[2:])))
