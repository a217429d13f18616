"""Weights in blocks as TensorRT takes them: INT4, with no zero points, straight into a product of floats."""

from collections.abc import Hashable
from functools import cache

import numpy as np

from halfstep.ir.blocks import BlockedWeights, blocked_weights_of, store_blocks, write_blocked_weights
from halfstep.ir.graph import Graph
from halfstep.ir.nibbles import INT4
from halfstep.ir.quantization import Qdq
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.layers.tensor import identity_of
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.blocked import planned_weights, widened_weights
from halfstep.quantize.plan import Plan

_BLOCKS = (64, 128)


def with_weight_only_blocks(graph: Graph, plan: Plan) -> Graph:
    """TensorRT has no 8-bit blocks and no lookups in blocks, so those weights are floats with their rounded values."""
    if not (planned := planned_weights(graph, plan)):
        return graph
    writer, stored = GraphWriter(graph), dict[Hashable, tuple[str, ...]]()

    @cache
    def write(tensor: str, is_multiplied: bool) -> str:
        weights, hint = blocked_weights_of(graph, tensor), tensor.rpartition("/")[0]
        assert weights is not None
        is_narrow = weights.bits == 4 and is_multiplied
        if (key := (identity_of(weights.levels), is_narrow)) not in stored:
            stored[key] = _store(writer, hint, weights, is_narrow)
        if not is_narrow:
            return stored[key][0]
        return write_blocked_weights(writer, hint, stored[key], weights.axis, weights.block)

    for node in graph.nodes:
        tensor = planned.get(node)
        writer.keep(node.reading({tensor: write(tensor, op_of(node).has_weights)}) if tensor else node)
    return without_dead_nodes(writer.graph())


def _store(writer: GraphWriter, hint: str, weights: BlockedWeights, is_narrow: bool) -> tuple[str, ...]:
    """The scheme has no zero points."""
    if not is_narrow:
        return (writer.new_constant(f"{hint}/float", widened_weights(weights)),)
    assert weights.zero_points is None
    levels, scales = np.ascontiguousarray(weights.levels), np.ascontiguousarray(weights.scales, np.float32)
    return store_blocks(writer, hint, levels, scales, None)


def broken_rule_of_int4(qdq: Qdq) -> str:
    if qdq.dtype != INT4 or (qdq.zero_point is not None and qdq.zero_point.any()):
        return "has 4-bit weights with zero points"
    if qdq.block_size not in _BLOCKS:
        return f"has 4-bit weights in blocks of {qdq.block_size}, and not of {' or '.join(map(str, _BLOCKS))}"
    return ""
