"""INT8 weights as an engine file has them: stored signed, and shifted to uint8 by nodes that any runtime folds.

On x86 without VNNI, ONNX Runtime multiplies uint8 by int8 with an instruction that saturates, and uint8 by uint8
exactly. The stored bytes stay signed, so that a loaded engine can leave them in its file and pack them from there.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import DEQUANTIZE
from halfstep.ir.structure import Names, without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.ops.operators import control_flow, op_of
from halfstep.ops.shapes import declared_types

_SHIFT = 128
_SUFFIX = "/unsigned"
# Where each operator has its weights and their zero point.
_POSITIONS = {
    DEQUANTIZE: (0, 2),
    "ConvInteger": (1, 3),
    "MatMulInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}


def with_unsigned_weights(graph: Graph) -> Graph:
    """The same numbers, with 128 added to each GEMM's int8 weights and to their zero points."""
    if not (readers := _readers_of_signed_weights(graph)):
        return graph
    writer = GraphWriter(graph)
    amount = writer.new_constant("unsigned_shift", _SHIFT, np.int32)
    shifted: dict[str, str] = {}
    copies = Names(())

    def unsigned(node: Node) -> Node:
        weight, zero = _operands(node)
        if weight not in shifted:
            wide = writer.insert("Cast", f"{weight}/int32", weight, to=TensorProto.INT32)
            total = writer.insert("Add", f"{weight}/shifted", wide, amount)
            shifted[weight] = writer.insert("Cast", copies.fresh(weight) + _SUFFIX, total, to=TensorProto.UINT8)
        if zero:
            zero = writer.constant(zero + _SUFFIX, graph.constants[zero].view(np.uint8) ^ _SHIFT)
        else:
            shape = graph.constants[node.inputs[1]].shape if node.op == DEQUANTIZE else ()
            zero = writer.new_constant(f"{weight}/zero_point", np.full(shape, _SHIFT, np.uint8))
        return _with_operands(node, shifted[weight], zero)

    for node in graph.nodes:
        if node.domain == control_flow.DOMAIN:  # Each body shifts its own, or loading could not undo it.
            shifted.clear()
        writer.keep(unsigned(node) if node in readers else node)
    return without_dead_nodes(writer.graph())


def with_signed_weights(graph: Graph) -> Graph:
    """Undoes `with_unsigned_weights`, and copies no weight."""
    weights = {node: weight for node in graph.nodes if (weight := _weight_before_shift(graph, node))}
    if not weights:
        return graph
    writer = GraphWriter(graph)

    def signed(node: Node) -> Node:
        zero = _operands(node)[1]
        if not zero.endswith(_SUFFIX) and (graph.constants[zero] == _SHIFT).all():
            return _with_operands(node, weights[node], "")
        zero = writer.constant(zero.removesuffix(_SUFFIX), (graph.constants[zero] ^ _SHIFT).view(np.int8))
        return _with_operands(node, weights[node], zero)

    for node in graph.nodes:
        writer.keep(signed(node) if node in weights else node)
    return without_dead_nodes(writer.graph())


def _readers_of_signed_weights(graph: Graph) -> set[Node]:
    """An integer GEMM of int8 by int8 is exact as it is, and ONNX Runtime has none of int8 by uint8.

    Weights in blocks meet no such instruction.
    """
    readers = set()
    for node in graph.nodes:
        weight, zero = ("", "") if node.attributes.get("block_size") else _operands(node)
        if _is_constant(graph, weight, np.int8) and (not zero or _is_constant(graph, zero, np.int8)):
            readers.add(node)
    integer_gemms = {node for node in readers if node.op != DEQUANTIZE}
    types = declared_types(graph) if integer_gemms else {}
    return {
        node
        for node in readers
        if (
            (node.inputs[0] not in types or types[node.inputs[0]].dtype == np.uint8)
            if node in integer_gemms
            else node.inputs[1] in graph.constants and _is_multiplied(graph, node.outputs[0])
        )
    }


def _is_multiplied(graph: Graph, tensor: str) -> bool:
    """Also through a change of shape, which ONNX Runtime moves before the DQ."""
    return any(
        _is_multiplied(graph, node.outputs[0])
        if node.op in ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Identity")
        else op_of(node).has_weights or bool(node.captures)
        for node in graph.consumers.get(tensor, ())
    )


def _weight_before_shift(graph: Graph, node: Node) -> str | None:
    weight, zero = _operands(node)
    narrowing = _inserted(graph, weight, "Cast", TensorProto.UINT8)
    total = narrowing and _inserted(graph, narrowing.inputs[0], "Add")
    widening = total and _inserted(graph, total.inputs[0], "Cast", TensorProto.INT32)
    if not total or not widening or not np.array_equal(graph.constants.get(total.inputs[-1], ()), _SHIFT):
        return None
    source = widening.inputs[0]
    return source if _is_constant(graph, source, np.int8) and _is_constant(graph, zero, np.uint8) else None


def _inserted(graph: Graph, tensor: str, op: str, to: int | None = None) -> Node | None:
    node = graph.producers.get(tensor)
    is_match = node and node.inputs and (node.op, node.domain, node.attributes.get("to")) == (op, "", to)
    return node if is_match else None


def _is_constant(graph: Graph, name: str, dtype: type) -> bool:
    return name in graph.constants and graph.constants[name].dtype == dtype


def _operands(node: Node) -> tuple[str, str]:
    """The names of a node's weights and of their zero point, or "" where it has none."""
    if node.domain or node.op not in _POSITIONS:
        return "", ""
    weight, zero = ("".join(node.inputs[at : at + 1]) for at in _POSITIONS[node.op])
    return weight, zero


def _with_operands(node: Node, weight: str, zero: str) -> Node:
    weight_at, zero_at = _POSITIONS[node.op]
    inputs = [*node.inputs, *[""] * (zero_at + 1 - len(node.inputs))]
    inputs[weight_at], inputs[zero_at] = weight, zero
    while not inputs[-1]:
        inputs.pop()
    return replace(node, inputs=tuple(inputs))
