"""The bodies of If, Loop and Scan as graphs that stand alone, and their way back into a node."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from halfstep.ir.graph import Graph, Node, TensorSpec
from halfstep.ir.onnx.nodes import node_from_proto, node_to_proto
from halfstep.ir.onnx.proto import body_graph
from halfstep.ir.onnx.stored import all_nodes, subgraphs
from halfstep.ir.structure import without_dead_nodes


def closed_body(outer: Graph, owner: Node, key: str, spec_of: Callable[[str], TensorSpec]) -> Graph:
    """Its inputs are its own, and then the outer tensors that it reads. Outer constants become its constants."""
    body = without_dead_nodes(body_graph(owner, owner.attributes[key], outer.opsets))
    stated = {node: node.attributes["value"] for node in body.nodes if _states_a_tensor(node)}
    own = body.tensor_names
    captured = [name for name in dict.fromkeys([*body.consumers, *(s.name for s in body.outputs)]) if name not in own]
    return replace(
        body,
        nodes=tuple(node for node in body.nodes if node not in stated),
        inputs=(*body.inputs, *(spec_of(name) for name in captured if name not in outer.constants)),
        constants={
            **{name: outer.constants[name] for name in captured if name in outer.constants},
            **{node.outputs[0]: value for node, value in stated.items()},
            **body.constants,
        },
    )


def _states_a_tensor(node: Node) -> bool:
    return (node.op, node.domain) == ("Constant", "") and isinstance(node.attributes.get("value"), np.ndarray)


def own_inputs(body: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    initializers = {tensor.name for tensor in body.initializer}
    return [value for value in body.input if value.name not in initializers]


def with_content(original: onnx.GraphProto, graph: Graph) -> onnx.GraphProto:
    """A body with the original's inputs and outputs, and the graph's nodes and constants."""
    return onnx.GraphProto(
        name=original.name,
        input=own_inputs(original),
        output=original.output,
        node=[node_to_proto(node, graph.opsets) for node in graph.nodes],
        initializer=[numpy_helper.from_array(value, name) for name, value in graph.constants.items()],
    )


def with_bodies(node: Node, bodies: Mapping[str, onnx.GraphProto], opsets: Mapping[str, int]) -> Node:
    """With the captures that these bodies have."""
    return node_from_proto(node_to_proto(node.with_attributes(**bodies), opsets), node.plugins)


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    """With these tensors renamed, in its bodies too."""
    bodies = {key: renamed_body(body, names) for key, body in node.bodies.items()}
    node = replace(node.reading(names).writing(names), captures=tuple(names.get(each, each) for each in node.captures))
    return node.with_attributes(**bodies)


def renamed_body(body: onnx.GraphProto, names: Mapping[str, str]) -> onnx.GraphProto:
    copy = onnx.GraphProto()
    copy.CopyFrom(body)
    for graph in _graphs_in(copy):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        sparse = (each.values for each in graph.sparse_initializer)
        for value in (*graph.input, *graph.output, *graph.initializer, *sparse, *graph.value_info):
            value.name = names.get(value.name, value.name)
    return copy


def names_in(body: onnx.GraphProto) -> set[str]:
    """Of the tensors that it defines, at any depth."""
    graphs = list(_graphs_in(body))
    given = {value.name for graph in graphs for value in (*graph.input, *graph.initializer)}
    return given | {name for graph in graphs for node in graph.node for name in node.output if name}


def all_tensor_names(graph: Graph) -> set[str]:
    return graph.tensor_names.union(*(names_in(body) for node in graph.nodes for body in node.bodies.values()))


def _graphs_in(body: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield body
    for node in all_nodes(body.node):
        yield from subgraphs(node)


def inlined_branch(
    node: Node, key: str, opsets: Mapping[str, int], fresh: Callable[[str], str], fresh_node_name: Callable[[str], str]
) -> Graph:
    """The nodes and constants that stand in for an If. Their names start with its own, as branches may share names."""
    branch = body_graph(node, node.attributes[key], opsets)
    names = {name: fresh(f"{node.name}/{name}") for name in (*branch.constants, *branch.producers)}
    nodes = [replace(renamed(each, names), name=fresh_node_name(each.name)) for each in branch.nodes]
    for result, name in zip(branch.outputs, node.outputs, strict=True):
        if name:
            source, label = names.get(result.name, result.name), fresh_node_name(f"{node.name}/Identity")
            nodes.append(Node("Identity", label, (source,), (name,), origins=node.user_names))
    return Graph(tuple(nodes), (), (), {names[name]: value for name, value in branch.constants.items()}, opsets)


def branch_taken(node: Node, condition: np.ndarray | None) -> str | None:
    """The attribute that holds it, if the node is a valid If and its condition is known."""
    if (node.op, node.domain) != ("If", "") or condition is None or condition.size != 1:
        return None
    key = "then_branch" if condition.item() else "else_branch"
    return key if len(node.attributes[key].output) == len(node.outputs) else None
