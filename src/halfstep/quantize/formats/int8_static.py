"""INT8 convolutions and linear layers whose input scales are fixed at build time."""

from dataclasses import replace

import numpy as np

from halfstep.quantize.weighted import SMALLEST_SCALE, Weighted, along
from halfstep.quantize.writer import GraphWriter

_LARGEST_INTEGER_BIAS = 2.0**30


def write_static(writer: GraphWriter, layer: Weighted, source: str, scale: float, factors: np.ndarray | None) -> None:
    """`source` is the input, dequantised with `scale`. `factors` are its channels' scales, which the weights take."""
    # The bias stays FP32. This floor keeps it inside INT32 for runtimes that turn it into an integer.
    floor = 0.0 if layer.bias is None else np.abs(layer.bias) / (scale * _LARGEST_INTEGER_BIAS)
    blocks, scales = layer.quantize(factors, np.maximum(np.nan_to_num(floor, posinf=0), SMALLEST_SCALE))
    node = layer.node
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
        "DequantizeLinear",
        f"{name}/dequantized",
        writer.constant(f"{name}/int8", layer.unblock(blocks)),
        writer.constant(f"{name}/scale", scales),
        writer.constant(f"{name}/zero_point", np.zeros(len(scales), np.int8)),
        axis=layer.output_axis,
    )
