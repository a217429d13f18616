"""What TensorRT demands of a model with Q/DQ nodes."""

from collections.abc import Iterator

import numpy as np

from halfstep.ir.graph import Graph, Node

_INTEGER_OPS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")


def broken_rules(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op in _INTEGER_OPS:
            yield f"node {node.name!r} is a {node.op}"
        elif node.op in ("QuantizeLinear", "DequantizeLinear") and (problem := _problem(graph, node)):
            yield f"node {node.name!r} {problem}"


def _problem(graph: Graph, node: Node) -> str:
    scale, zero_point = (graph.constants.get(name) for name in (*node.inputs, "")[1:3])
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        return "has a scale that is not a positive constant"
    if zero_point is None or zero_point.dtype != np.int8 or zero_point.any():
        return "has a zero point that is not an int8 0"
    if node.op == "QuantizeLinear":
        return "scales an activation by channel" if scale.size > 1 and node.inputs[0] not in graph.constants else ""
    axis = node.attributes.get("axis", 1)
    if scale.size > 1 and any(
        _output_axis(reader) not in (None, axis) for reader in graph.consumers.get(node.outputs[0], ())
    ):
        return "scales a weight along an axis that is not the output channels"
    return ""


def _output_axis(node: Node) -> int | None:
    return {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if node.attributes.get("transB") else 1}.get(node.op)
