"""Every precision that a plan may ask for, and which of them a model already has."""

import numpy as np

from halfstep.ir.blocks import blocked_weights_of
from halfstep.ir.graph import Graph, Node
from halfstep.ir.nibbles import INT4
from halfstep.ir.quantization import PRECISION_OF, WIDENING_OPS, dequantizer_of
from halfstep.layers.tensor import BF16, F8, F16, F32, I8
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.base import Format
from halfstep.quantize.formats.blocked import Blocked
from halfstep.quantize.formats.float8 import Float8
from halfstep.quantize.formats.half import Float16, Half
from halfstep.quantize.formats.int4 import Int4
from halfstep.quantize.formats.int8 import Int8
from halfstep.quantize.plan import Decision

_INT8_BLOCKS = Blocked("int8", I8, tensorrt_type="fp32")
INT4_FORMAT = Int4(
    "int4", INT4, _INT8_BLOCKS, ruin_limit=40.0, kernel_tolerance=2.0, device_tolerance=10.0, tensorrt_type="int4"
)
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("fp32", F32, tensorrt_type="fp32"),
        Format("tf32", F32, kernel_tolerance=0.5, device_tolerance=2.0, tensorrt_type="fp32"),
        Float16("fp16", F16, ruin_limit=2.0, kernel_tolerance=0.5, device_tolerance=2.0, tensorrt_type="fp16"),
        Half("bf16", BF16, ruin_limit=8.0, kernel_tolerance=4.0, device_tolerance=10.0, tensorrt_type="bf16"),
        Float8("fp8", F8, ruin_limit=15.0, device_tolerance=30.0),
        Int8("int8", I8, ruin_limit=10.0, tensorrt_type="int8"),
        INT4_FORMAT,
    )
}
PRECISIONS = tuple(FORMATS)
HALVES = tuple(name for name, each in FORMATS.items() if isinstance(each, Half))
INTEGER_GEMMS = ("MatMulInteger", "ConvInteger")
"""They take bare integers, with no scales."""
_QUANTISED_GEMMS = (*INTEGER_GEMMS, "QLinearConv", "QLinearMatMul")


def format_named(precision: str | None) -> Format:
    """FP32's for a name that is no precision of ours, such as that of a node which the model itself has narrowed."""
    return FORMATS.get(precision or "", FORMATS["fp32"])


def format_of(decision: Decision) -> Format:
    """The one that writes a node. In blocks, INT8 is INT4's wider form."""
    is_in_blocks = decision.block and decision.precision == _INT8_BLOCKS.name
    return _INT8_BLOCKS if is_in_blocks else format_named(decision.precision)


def format_of_type(dtype: np.dtype) -> Format:
    return format_named(PRECISION_OF.get(dtype))


def is_quantised(graph: Graph) -> bool:
    """Whether another tool has already decided which layers run in integers."""
    return any(
        node.op in _QUANTISED_GEMMS
        or (op_of(node).has_weights and all(dequantizer_of(graph, name) for name in node.inputs[:2]))
        for node in graph.nodes
    )


def own_precision(graph: Graph, node: Node) -> str | None:
    """The narrow format that the model gives a convolution's or a GEMM's weights, if any."""
    if node.op in _QUANTISED_GEMMS:
        return "int8"
    if not op_of(node).has_weights:
        return None
    name = node.inputs[1]
    if blocked := blocked_weights_of(graph, name):
        return PRECISION_OF[blocked.levels.dtype]
    is_dequantised = dequantizer_of(graph, name) is not None
    if (producer := graph.producers.get(name)) and producer.op in WIDENING_OPS:
        name = producer.inputs[0]
    if name not in graph.constants:
        return "int8" if is_dequantised else None
    dtype = graph.constants[name].dtype
    return PRECISION_OF.get(dtype, dtype.name if is_dequantised else None)
