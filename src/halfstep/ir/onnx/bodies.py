"""Reading and rewriting the bodies of If, Loop and Scan."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnx

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.nodes import node_from_proto, node_to_proto
from halfstep.ir.onnx.proto import untyped
from halfstep.ir.onnx.stored import all_nodes
from halfstep.ir.structure import name_nodes, sort_nodes
from halfstep.ir.tensors import to_array, to_dense


def inner_nodes(node: Node) -> Iterator[onnx.NodeProto]:
    """The nodes of a node's bodies, at any depth."""
    for body in node.bodies.values():
        yield from all_nodes(body.node)


def with_bodies_rewritten(
    node: Node, rewrite: Callable[[onnx.GraphProto], Iterable[Node] | None], opsets: Mapping[str, int]
) -> Node:
    """`rewrite` gives a body's new nodes, or None to leave it alone. Deeper bodies are its own business."""
    changed = {}
    for key, body in node.bodies.items():
        if (nodes := rewrite(body)) is not None:
            changed[key] = copy = onnx.GraphProto()
            copy.CopyFrom(body)
            copy.ClearField("node")
            copy.node.extend(node_to_proto(each, opsets) for each in nodes)
    return node.with_attributes(**changed) if changed else node


def body_graph(owner: Node, body: onnx.GraphProto, opsets: Mapping[str, int]) -> Graph:
    """The body also reads the owner's captures. Its inputs have no types, as runtimes do not hold them to any."""
    constants: dict[str, np.ndarray] = {tensor.name: to_array(tensor) for tensor in body.initializer}
    constants |= {sparse.values.name: to_dense(sparse) for sparse in body.sparse_initializer}
    inputs = [value.name for value in body.input if value.name not in constants]
    outputs = [value.name for value in body.output]
    nodes = name_nodes([node_from_proto(node) for node in body.node])
    captures = set(owner.captures).difference(*(node.outputs for node in nodes))
    order = sort_nodes(nodes, {*captures, *inputs, *constants}, outputs)
    return Graph(order, tuple(map(untyped, inputs)), tuple(map(untyped, outputs)), constants, opsets)
