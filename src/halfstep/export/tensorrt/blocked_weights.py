"""Weights in blocks as TensorRT takes them: INT4, with no zero points, straight into a product of floats."""

from functools import cache

import numpy as np

from halfstep.ir.blocks import blocked_weights_of, write_blocked_weights
from halfstep.ir.graph import Graph
from halfstep.ir.nibbles import INT4
from halfstep.ir.quantization import Qdq
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.blocked import planned_weights, widened_weights
from halfstep.quantize.plan import Plan

_BLOCKS = (64, 128)


def with_weight_only_blocks(graph: Graph, plan: Plan) -> Graph:
    """TensorRT has no 8-bit blocks and no lookups in blocks, so those weights are floats with their rounded values."""
    if not (planned := planned_weights(graph, plan)):
        return graph
    writer = GraphWriter(graph)

    @cache
    def write(tensor: str, is_multiplied: bool) -> str:
        weights, hint = blocked_weights_of(graph, tensor), tensor.rpartition("/")[0]
        assert weights is not None
        if weights.bits != 4 or not is_multiplied:
            return writer.new_constant(f"{hint}/float", widened_weights(weights))
        levels, scales = np.ascontiguousarray(weights.levels), np.ascontiguousarray(weights.scales, np.float32)
        zero_points = None if weights.zero_points is None else np.ascontiguousarray(weights.zero_points)
        return write_blocked_weights(writer, hint, levels, scales, zero_points, weights.axis, weights.block)

    for node in graph.nodes:
        tensor = planned.get(node)
        writer.keep(node.reading({tensor: write(tensor, op_of(node).has_weights)}) if tensor else node)
    return without_dead_nodes(writer.graph())


def broken_rule_of_int4(qdq: Qdq) -> str:
    if qdq.dtype != INT4 or (qdq.zero_point is not None and qdq.zero_point.any()):
        return "has 4-bit weights with zero points"
    if qdq.block_size not in _BLOCKS:
        return f"has 4-bit weights in blocks of {qdq.block_size}, and not of {' or '.join(map(str, _BLOCKS))}"
    return ""
