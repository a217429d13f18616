"""An engine's graph as a float model, or with Q/DQ pairs where TensorRT expects them."""

from dataclasses import replace

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.structure import Names, without_dead_nodes

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Cast")


def float_graph(graph: Graph) -> Graph:
    """Without the rounding that a plan added. Weights keep their rounded values, so they round to the same again."""
    return _without(graph, _ROUNDING)


def qdq_graph(graph: Graph) -> Graph:
    """Weights are float, and pass through a Q and a DQ. Half precision is left to TensorRT's own flags."""
    graph = _without(graph, ("Cast",))
    fresh = Names([*graph.constants, *graph.producers, *(each.name for each in graph.nodes + graph.inputs)]).fresh
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if node.op == "DequantizeLinear" and _widens_int8_weight(graph, node):
            weight, narrow = fresh(f"{node.inputs[0]}/float"), fresh(f"{node.inputs[0]}/quantized")
            constants[weight] = _widened(graph, node)
            nodes.append(Node("QuantizeLinear", narrow, (weight, *node.inputs[1:]), (narrow,), node.attributes))
            node = replace(node, inputs=(narrow, *node.inputs[1:]))
        nodes.append(node)
    return without_dead_nodes(replace(graph, nodes=tuple(nodes), constants=constants))


def _widens_int8_weight(graph: Graph, node: Node) -> bool:
    """To FP32. Scales in half precision or by blocks need a TensorRT that takes int8 weights as they are."""
    if node.attributes.get("block_size") or not all(name in graph.constants for name in node.reads):
        return False
    return [graph.constants[name].dtype for name in node.inputs[:2]] == [np.int8, np.float32]


def _without(graph: Graph, ops: tuple[str, ...]) -> Graph:
    nodes, constants = [], dict(graph.constants)
    originals: dict[str, str] = {}
    for node in graph.nodes:
        node = replace(node, inputs=tuple(originals.get(name, name) for name in node.inputs))
        if node.origins != () or node.op not in ops:
            nodes.append(node)
        elif node.inputs[0] in graph.constants and node.inputs[0] not in graph.header.inputs_with_defaults:
            constants[node.outputs[0]] = _widened(graph, node)
        else:
            originals[node.outputs[0]] = node.inputs[0]
    return without_dead_nodes(replace(graph, nodes=tuple(nodes), constants=constants))


def _widened(graph: Graph, node: Node) -> np.ndarray:
    weight, *encoding = (graph.constants[name].astype(np.float32) for name in node.inputs if name)
    if not encoding:
        return weight
    trailing = weight.ndim - 1 - node.attributes.get("axis", 1) % max(weight.ndim, 1)
    scale, *zero_point = (each.reshape(-1, *[1] * trailing) if each.ndim else each for each in encoding)
    return (weight - sum(zero_point)) * scale
