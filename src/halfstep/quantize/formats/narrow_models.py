"""Models that arrive narrow keep their own formats and scales."""

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.weighted import PRODUCTS

_INTEGER_PRODUCTS = frozenset({"MatMulInteger", "ConvInteger", "QLinearConv", "QLinearMatMul"})
_PRECISION_OF = {"int8": "int8", "uint8": "int8", "float8_e4m3fn": "fp8", "float16": "fp16", "bfloat16": "bf16"}


def is_quantised(graph: Graph) -> bool:
    """Whether another tool has already decided which layers run in integers."""
    return any(
        node.op in _INTEGER_PRODUCTS
        or (node.op in PRODUCTS and all(_is_dequantised(graph, name) for name in node.inputs[:2]))
        for node in graph.nodes
    )


def own_precision(graph: Graph, node: Node) -> str | None:
    """The narrow format that the model gives a convolution's or a matrix product's weights, if any."""
    if node.op in _INTEGER_PRODUCTS:
        return "int8"
    if node.op not in PRODUCTS or node.domain:
        return None
    name = node.inputs[1]
    producer = graph.producers.get(name)
    if producer and producer.op in ("DequantizeLinear", "Cast"):
        name = producer.inputs[0]
    if name not in graph.constants:
        return "int8" if _is_dequantised(graph, node.inputs[1]) else None
    dtype = graph.constants[name].dtype.name
    return _PRECISION_OF.get(dtype, dtype if _is_dequantised(graph, node.inputs[1]) else None)


def _is_dequantised(graph: Graph, tensor: str) -> bool:
    return tensor in graph.producers and graph.producers[tensor].op == "DequantizeLinear"
