"""Why a layer errs when the rounding of the tensors around it does not explain it."""

from collections.abc import Iterator

import numpy as np

from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.damage import FEW_STEPS, MANY_CHANNELS, Cause
from halfstep.diagnose.diff.layers import Row
from halfstep.diagnose.diff.tensor_names import only_converts
from halfstep.ir.graph import Graph, Node
from halfstep.quantize.formats.narrow_models import own_precision
from halfstep.quantize.weighted import PRODUCTS, Weighted, as_weighted

_FP16 = np.finfo(np.float16)


def cause_in_layer(pair: Pair, row: Row) -> Cause:
    own = f"{row.figures.own:.3g}%"
    known = {node.op for node in pair.graph_a.nodes}
    if row.figures.precision == "fp32" and all(node.op in known and not only_converts(node) for node in row.nodes):
        return Cause("layer-differs", f"is off by {own} given the right inputs, though it rounds nothing")
    plain = Cause("sensitive-layer", f"is off by {own} in {row.figures.precision.upper()}, given the right inputs")
    return next(_faults_in_weights(pair, row), plain)


def _faults_in_weights(pair: Pair, row: Row) -> Iterator[Cause]:
    in_a = {node.name: node for node in pair.graph_a.nodes}
    for node, twin in zip(row.nodes, pair.twins(row.nodes), strict=True):
        layer = as_weighted(pair.graph_a, in_a[twin.name]) if twin.name in in_a and node.op in PRODUCTS else None
        precision = own_precision(pair.graph_b, node)
        if layer and precision == "fp16":
            yield from _outside_fp16(layer)
        elif layer and precision != "fp8" and (scale := _weight_scale(pair.graph_b, node)) is not None:
            yield from _uneven(layer, scale)


def _outside_fp16(layer: Weighted) -> Iterator[Cause]:
    peaks = np.abs(layer.blocks).max(axis=(2, 3)).ravel()
    if peaks.max() > _FP16.max:
        yield Cause("overflow", f"has weights of up to {peaks.max():.3g}, and FP16 ends at {_FP16.max:.0f}")
    elif faint := np.count_nonzero((peaks > 0) & (peaks < _FP16.smallest_normal)):
        yield Cause(
            "underflow",
            f"has {faint:,} of {len(peaks):,} channels whose weights are all below {_FP16.smallest_normal:.2g}, "
            "where FP16 runs out of digits",
        )


def _uneven(layer: Weighted, scale: np.ndarray) -> Iterator[Cause]:
    if scale.size not in (1, layer.output_channels):
        return
    scales = np.broadcast_to(scale.ravel(), layer.output_channels).reshape(layer.groups, -1, 1)
    steps = np.abs(layer.blocks).max(axis=3) / scales
    for side, spans in (("output", steps.max(axis=2).ravel()), ("input", steps.max(axis=1).ravel())):
        narrow = np.count_nonzero((spans > 0) & (spans < FEW_STEPS))
        if narrow > MANY_CHANNELS * len(spans):
            yield Cause(
                "mixed-ranges",
                f"has weights of very different size under one scale: those of {narrow:,} of {len(spans):,} "
                f"{side} channels use under {FEW_STEPS} of the 256 levels",
            )


def _weight_scale(graph: Graph, node: Node) -> np.ndarray | None:
    """None too if a plan has folded the input's channel scales into the weights, which are then not A's."""
    writer, source = (graph.producers.get(name) for name in node.inputs[1::-1])
    if writer is None or writer.op != "DequantizeLinear" or (source and "/in_steps" in source.name):
        return None
    return graph.constants.get(writer.inputs[1])
