"""An engine's graph as a float model, or with Q/DQ pairs where TensorRT expects them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from halfstep.errors import ModelError
from halfstep.export.tensorrt.blocked_weights import broken_rule_of_int4, with_weight_only_blocks
from halfstep.export.tensorrt.fold_gains import with_gains_folded
from halfstep.ir.graph import Graph, Node
from halfstep.ir.nibbles import NIBBLE_TYPES
from halfstep.ir.quantization import CONVERSION_OPS, QUANTIZE, Qdq, parse_qdq
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.blocked import Blocked
from halfstep.quantize.formats.table import format_of
from halfstep.quantize.plan import Plan

_REBUILD = "Build it from the float model with --precision int8 --scheme tensorrt."
_REBUILD_IN_INT4 = _REBUILD.replace("int8", "int4")
_INTEGER_OPS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")


def exported_graph(name: str, graph: Graph, plan: Plan, format: str) -> Graph:
    """`name` is the engine's, for messages, and `format` is `qdq` or `cache`."""
    formats = {name: format_of(decision) for name, decision in plan.nodes.items()}
    weighted = (formats[node.name] for node in graph.nodes if op_of(node).has_weights and node.name in formats)
    if unwritable := next((each for each in weighted if not each.tensorrt_type), None):
        raise ModelError(
            f"{name} is an {unwritable.name.upper()} engine, which `export` cannot write. "
            "Build it in fp16, or in int8 with --scheme tensorrt."
        )
    if plan.scheme != "tensorrt" and any(isinstance(each, Blocked) for each in formats.values()):
        raise ModelError(f"{name} has weights in blocks of kinds that TensorRT does not take. {_REBUILD_IN_INT4}")
    if plan.scheme != "tensorrt" and any(each.is_integer for each in formats.values()):
        raise ModelError(f"{name} has INT8 scales of kinds that TensorRT does not take. {_REBUILD}")
    if format == "cache":
        if any(isinstance(each, Blocked) for each in formats.values()):
            raise ModelError(f"{name} has weights in blocks, which a calibration cache cannot hold. Use --format qdq.")
        if not plan.tensors:
            raise ModelError(f"{name} has no calibrated INT8 scales to put in a cache. {_REBUILD}")
        # Weights keep their rounded values, so they round to the same again.
        return with_gains_folded(_without(graph, CONVERSION_OPS))
    if found := next(_other_narrow_types(graph), None):
        raise ModelError(
            f"Node {found[0].name!r} of {name} holds {found[1]} values, which `export` cannot write. "
            "Give TensorRT the model that the engine was built from, or build from a float model."
        )
    graph = _qdq_graph(with_weight_only_blocks(graph, plan))
    if problem := next(_broken_rules(graph), None):
        has_4_bits = any(value.dtype in NIBBLE_TYPES for value in graph.constants.values())
        raise ModelError(f"TensorRT would refuse {name}: {problem}. {_REBUILD_IN_INT4 if has_4_bits else _REBUILD}")
    return graph


def _other_narrow_types(graph: Graph) -> Iterator[tuple[Node, np.dtype]]:
    """The Q/DQ nodes of another tool's floats and 4-bit activations, which TensorRT's rules here do not judge."""
    for node in graph.nodes:
        qdq = parse_qdq(node, graph.constants)
        if (
            qdq
            and qdq.dtype is not None
            and not np.issubdtype(qdq.dtype, np.integer)
            and not _is_4_bit_weight(graph, qdq)
        ):
            yield node, qdq.dtype


def _is_4_bit_weight(graph: Graph, qdq: Qdq) -> bool:
    return qdq.dtype in NIBBLE_TYPES and bool(qdq.block_size) and qdq.node.inputs[0] in graph.constants


def _qdq_graph(graph: Graph) -> Graph:
    """Weights are float, and pass through a Q and a DQ. Half precision is left to TensorRT's own flags."""
    graph = with_gains_folded(_without(graph, ("Cast",)))
    writer = GraphWriter(graph)
    for node in graph.nodes:
        if _widens_int8_weight(graph, node):
            stored, *encoding = node.inputs
            weight = writer.new_constant(f"{stored}/float", _widened(graph, node))
            narrow = writer.insert(QUANTIZE, f"{stored}/quantized", weight, *encoding, **node.attributes)
            node = replace(node, inputs=(narrow, *encoding))
        writer.keep(node)
    return without_dead_nodes(writer.graph())


def _widens_int8_weight(graph: Graph, node: Node) -> bool:
    """To FP32. Scales in half precision or by blocks need a TensorRT that takes int8 weights as they are."""
    qdq = parse_qdq(node, graph.constants)
    if not qdq or qdq.quantizes or qdq.block_size or not all(name in graph.constants for name in node.reads):
        return False
    return [graph.constants[name].dtype for name in node.inputs[:2]] == [np.int8, np.float32]


def _without(graph: Graph, ops: tuple[str, ...]) -> Graph:
    """Without the nodes of these operators that a plan added."""
    writer = GraphWriter(graph)
    originals: dict[str, str] = {}
    for node in graph.nodes:
        node = node.reading(originals)
        if node.origins != () or node.op not in ops:
            writer.keep(node)
        elif node.inputs[0] in graph.constants and node.inputs[0] not in graph.header.inputs_with_defaults:
            writer.constants[node.outputs[0]] = _widened(graph, node)
        else:
            originals[node.outputs[0]] = node.inputs[0]
    return without_dead_nodes(writer.graph())


def _widened(graph: Graph, node: Node) -> np.ndarray:
    weight = graph.constants[node.inputs[0]].astype(np.float32)
    qdq = parse_qdq(node, graph.constants)
    if not qdq or not (encoding := qdq.broadcast(weight.ndim)):
        return weight
    scale, zero_point = encoding
    return (weight - zero_point) * scale


def _broken_rules(graph: Graph) -> Iterator[str]:
    """What TensorRT would refuse in a model with Q/DQ nodes."""
    for node in graph.nodes:
        if node.op in _INTEGER_OPS:
            yield f"node {node.name!r} is a {node.op}"
        elif (qdq := parse_qdq(node, graph.constants)) and (problem := _broken_rule(graph, qdq)):
            yield f"node {node.name!r} {problem}"


def _broken_rule(graph: Graph, qdq: Qdq) -> str:
    node, scale, zero_point = qdq.node, qdq.scale, qdq.zero_point
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        return "has a scale that is not a positive constant"
    if _is_4_bit_weight(graph, qdq):
        return broken_rule_of_int4(qdq)
    if zero_point is None or zero_point.dtype != np.int8 or zero_point.any():
        return "has a zero point that is not an int8 0"
    if qdq.quantizes:
        return "scales an activation by channel" if scale.size > 1 and node.inputs[0] not in graph.constants else ""
    readers = graph.consumers.get(node.outputs[0], ())
    if scale.size > 1 and any(_output_axis(reader) not in (None, qdq.axis) for reader in readers):
        return "scales a weight along an axis that is not the output channels"
    return ""


def _output_axis(node: Node) -> int | None:
    return {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if node.attributes.get("transB") else 1}.get(node.op)
