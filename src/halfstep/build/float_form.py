"""The float model inside an engine: its graph without what the plan wrote, and with the weights as they were rounded.

The model's own weights are not in the file. Biases keep their corrections, which go with the rounded weights.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from halfstep.ir.blocks import blocked_weights_of
from halfstep.ir.graph import Graph, Node
from halfstep.ir.quantization import WIDENING_OPS, parse_qdq
from halfstep.ir.structure import without_dead_nodes
from halfstep.ir.writer import GraphWriter
from halfstep.layers.tensor import F32
from halfstep.lowering.flow.open_bodies import throughout
from halfstep.quantize.formats.blocked import planned_weights, widened_weights
from halfstep.quantize.formats.int8_writing import counts_steps
from halfstep.quantize.gains import without_gains
from halfstep.quantize.plan import Plan
from halfstep.quantize.weighted import Weighted


def float_form(engine: Graph, plan: Plan) -> Graph:
    """Weights come first, as one that several bodies share is a constant to them only once it has been widened."""
    widened = without_gains(throughout(engine, partial(_with_weights_widened, plan)))
    weights = [name for name in widened.constants if name not in engine.constants]
    return throughout(widened, lambda graph: _Unwriter(graph, plan, weights).graph())


def _is_added(plan: Plan, node: Node) -> bool:
    return not node.user_names and node.name not in plan.nodes


def _stem(name: str) -> str:
    """A plan names a copy of a tensor by adding a slash and a label."""
    return name.rpartition("/")[0]


def _with_weights_widened(plan: Plan, graph: Graph) -> Graph:
    writer, in_blocks = GraphWriter(graph), set(planned_weights(graph, plan).values())
    for node in graph.nodes:
        if node.name in in_blocks and (weights := blocked_weights_of(graph, node.name)):
            writer.constants[node.name] = widened_weights(weights)
            continue
        stored = graph.constants.get(node.inputs[0]) if node.op in WIDENING_OPS and _is_added(plan, node) else None
        if stored is None or stored.dtype == F32 or "block_size" in node.attributes:
            writer.keep(node)
        else:
            qdq = parse_qdq(node, graph.constants)
            scale, _ = (qdq and qdq.broadcast(stored.ndim)) or (np.float32(1), None)
            writer.constants[node.outputs[0]] = stored.astype(F32) * scale
    return without_dead_nodes(writer.graph())


class _Unwriter:
    """A plan adds copies of tensors, which have their nodes' names, and followers, which take over a node's result."""

    def __init__(self, graph: Graph, plan: Plan, weights: Sequence[str]) -> None:
        """`weights` have been widened for each reader, and are shared again where they are equal."""
        self._graph, self._plan, self._writer = graph, plan, GraphWriter(graph)
        self._originals = {
            name: self._writer.constant(_stem(name), graph.constants[name])
            for name in weights
            if name in graph.constants
        }

    def graph(self) -> Graph:
        for node in self._graph.nodes:
            if not _is_added(self._plan, node):
                self._writer.keep(self._restored(node))
            elif node.name in node.outputs:
                self._originals[node.name] = self._original(node.inputs[0])
        return without_dead_nodes(self._writer.graph())

    def _original(self, tensor: str) -> str:
        return self._originals.get(tensor, tensor)

    def _restored(self, written: Node) -> Node:
        node, followers = written.reading(self._originals), self._followers(written)
        if followers:
            node = replace(node, outputs=followers[-1].outputs)
        if node.op == "MaxPool" and counts_steps(self._graph, result := written.outputs[0]):
            self._originals[result] = _stem(result)
            return node.writing(self._originals)
        scaling = self._plan.nodes[node.name].scaling if node.name in self._plan.nodes else None
        if scaling == "row":
            return self._linear(node, followers)
        if scaling == "channel" or (node.op == "ConvTranspose" and followers):
            factors = self._plan.channels[node.inputs[0]].scales if scaling == "channel" else 1
            return self._unscaled(node, np.array(factors, F32), followers)
        return node

    def _followers(self, node: Node) -> list[Node]:
        for reader in self._graph.consumers.get(node.outputs[0], ()):
            if _is_added(self._plan, reader) and reader.name not in reader.outputs:
                return [reader, *self._followers(reader)]
        return []

    def _linear(self, node: Node, followers: Sequence[Node]) -> Node:
        """From a product of integers, whose rows were scaled at run time."""
        bias, source = _bias_among(followers), node.inputs[0]
        node = replace(node, op="Gemm" if bias else "MatMul")
        if (scaled := self._graph.producers.get(bias)) and _is_added(self._plan, scaled) and scaled.name == bias:
            node = node.with_attributes(beta=self._graph.constants[scaled.inputs[1]].item())
        divisors = np.array(self._plan.smoothing.get(source, 1), F32)
        return self._unscaled(node, divisors, followers)

    def _unscaled(self, node: Node, factors: np.ndarray, followers: Sequence[Node]) -> Node:
        """Takes the factors of the input's channels out of the weights, and puts in those that followed the node."""
        constants = self._writer.constants
        layer = Weighted(node, constants[node.inputs[1]].astype(F32), None)
        later = (constants[each.inputs[1]] for each in followers if each.op == "Mul" and each.inputs[1] in constants)
        scales = np.resize(math.prod(later), layer.output_channels).astype(F32).reshape(layer.groups, -1, 1, 1)
        factors = np.resize(factors, layer.input_channels).reshape(layer.groups, 1, -1, 1)
        name = self._writer.constant(f"{node.inputs[1]}/float", layer.unblock(layer.blocks * scales / factors))
        rest = node.inputs[2:]
        if bias := self._original(_bias_among(followers)):
            rest = (bias if node.op == "Gemm" else self._writer.constant(bias, constants[bias].ravel()),)
        return replace(node, inputs=(node.inputs[0], name, *rest))


def _bias_among(followers: Sequence[Node]) -> str:
    return next((each.inputs[1] for each in followers if each.name.rpartition("/")[2].startswith("bias")), "")
