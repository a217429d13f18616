"""The body of an If, Loop or Scan as a graph."""

from collections.abc import Mapping

import numpy as np
import onnx

from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.nodes import node_from_proto
from halfstep.ir.onnx.proto import untyped
from halfstep.ir.structure import name_nodes, sort_nodes
from halfstep.ir.tensors import to_array, to_dense


def bodies_of(node: Node) -> dict[str, onnx.GraphProto]:
    """By attribute."""
    return {key: value for key, value in node.attributes.items() if isinstance(value, onnx.GraphProto)}


def body_graph(owner: Node, body: onnx.GraphProto, opsets: Mapping[str, int]) -> Graph:
    """Its nodes also read the owner's captures. Its inputs have no types, as runtimes do not hold them to any."""
    constants: dict[str, np.ndarray] = {tensor.name: to_array(tensor) for tensor in body.initializer}
    constants |= {sparse.values.name: to_dense(sparse) for sparse in body.sparse_initializer}
    inputs = [value.name for value in body.input if value.name not in constants]
    outputs = [value.name for value in body.output]
    nodes = name_nodes([node_from_proto(node) for node in body.node])
    captures = set(owner.captures).difference(*(node.outputs for node in nodes))
    order = sort_nodes(nodes, {*captures, *inputs, *constants}, outputs)
    return Graph(order, tuple(map(untyped, inputs)), tuple(map(untyped, outputs)), constants, opsets)
