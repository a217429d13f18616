"""Models that arrive narrow keep their own formats and scales."""

from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import PRECISION_OF, WIDENING_OPS, dequantizer_of
from halfstep.ops.operators import op_of

_INTEGER_GEMMS = frozenset({"MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul"})


def is_quantised(graph: Graph) -> bool:
    """Whether another tool has already decided which layers run in integers."""
    return any(
        node.op in _INTEGER_GEMMS
        or (op_of(node).has_weights and all(dequantizer_of(graph, name) for name in node.inputs[:2]))
        for node in graph.nodes
    )


def own_precision(graph: Graph, node: Node) -> str | None:
    """The narrow format that the model gives a convolution's or a GEMM's weights, if any."""
    if node.op in _INTEGER_GEMMS:
        return "int8"
    if not op_of(node).has_weights:
        return None
    name = node.inputs[1]
    is_dequantised = dequantizer_of(graph, name) is not None
    if (producer := graph.producers.get(name)) and producer.op in WIDENING_OPS:
        name = producer.inputs[0]
    if name not in graph.constants:
        return "int8" if is_dequantised else None
    dtype = graph.constants[name].dtype
    return PRECISION_OF.get(dtype, dtype.name if is_dequantised else None)
