"""Each operator's `Op` record, in the `OPS` list of its family's module."""

from halfstep.ir.graph import Node
from halfstep.ops.op import Op
from halfstep.ops.operators import (
    append,
    channel_norms,
    compaction,
    control_flow,
    convolution,
    cumulative_sum,
    elementwise,
    foreign,
    gather,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    ranking,
    recurrent,
    resize,
    sampling,
    scatter,
    slices,
    suppression,
    views,
)
from halfstep.ops.plugins.plugin import plugin_of

_FAMILIES = (
    append,
    channel_norms,
    compaction,
    control_flow,
    convolution,
    cumulative_sum,
    elementwise,
    foreign,
    gather,
    matmul,
    movement,
    normalization,
    pooling,
    quantization,
    ranking,
    recurrent,
    resize,
    sampling,
    scatter,
    slices,
    suppression,
    views,
)
_UNKNOWN = Op("")

OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.OPS}


def op_of(node: Node) -> Op:
    """TensorRT's plugins are known by name, in any domain."""
    if node.plugins and (plugin := plugin_of(node)):
        return plugin.op
    is_plain = not node.domain or node.op.endswith("_TRT")
    return OPS.get(node.op if is_plain else f"{node.domain}::{node.op}", _UNKNOWN)
