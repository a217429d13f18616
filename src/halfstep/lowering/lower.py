"""Lowers a graph, for input shapes that may have terms, to a network of fused layers and segments for ONNX Runtime."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfstep.ir.graph import OPSET, Graph, Node, Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx import bounded
from halfstep.ir.quantization import DEQUANTIZE, FLOAT8, QUANTIZE, WIDENING_OPS
from halfstep.ir.sizes.terms import is_one
from halfstep.ir.structure import downstream
from halfstep.layers.kinds import Abilities, Network
from halfstep.layers.tensor import NATIVE_DTYPES, U8, Derived
from halfstep.lowering.overflow import Watches, overflowing_casts
from halfstep.lowering.sibling_gemms import join_gemms
from halfstep.lowering.translation import Translation, gives_nothing, reads_nothing
from halfstep.ops.builder import Builder
from halfstep.ops.operators import op_of
from halfstep.ops.operators.blocked import BlockedReader, blocked_reader
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred


@dataclass
class Lowerer:
    """Keeps what is derived from weights, so that all the networks of one graph share it."""

    graph: Graph
    byte_dtype: np.dtype = U8
    min_segment_size: int = 1
    """With 0, no native node joins a segment."""
    abilities: Abilities = field(default_factory=Abilities)
    _derived: Derived = field(default_factory=Derived)

    def lower(self, shapes: Mapping[str, Shape], apart: Container[Node] = ()) -> Network:
        """The nodes in `apart` are for another device: none of them joins a layer that another node began."""
        return self.translate(shapes, apart).network()

    def translate(self, shapes: Mapping[str, Shape], apart: Container[Node] = ()) -> Translation:
        inferred = infer(self.graph, shapes, self._narrow_weights)
        if unfolded := overflowing_casts(self.graph, inferred.values):
            inferred = infer(self.graph, shapes, self._narrow_weights | unfolded)
        nodes = _nodes_to_run(self.graph, inferred)
        obstacles = {node: why for node in nodes if (why := _obstacle(node, self.graph, inferred))}
        foreign = {node: why for node, why in obstacles.items() if node in self._varying}
        attempt = self._attempt(inferred, nodes, obstacles, foreign, apart)
        if attempt.refused:  # Only now is it known which nodes are foreign, and so how to group them.
            attempt = self._attempt(inferred, nodes, obstacles, foreign | attempt.refused, apart)
        return attempt

    def joined(self, network: Network) -> Network:
        return join_gemms(network, self._derived)

    @cached_property
    def _watches(self) -> Watches:
        return Watches(self.graph)

    @cached_property
    def _varying(self) -> set[Node]:
        """The nodes that depend on an input. Any other may yet be folded."""
        varying = downstream(self.graph.nodes, (spec.name for spec in self.graph.inputs))
        return {node for node in self.graph.nodes if not varying.isdisjoint(node.reads)}

    @cached_property
    def _narrow_weights(self) -> frozenset[Node]:
        """The nodes that widen a layer's weights. However small, they are not folded, as that would widen the layer."""
        graph = self.graph
        weights = (node.inputs[1] for node in graph.nodes if op_of(node).has_weights)
        recurrent = (node.inputs[2] for node in graph.nodes if op_of(node).has_recurrent_weights)
        writers = (graph.producers[name] for name in (*weights, *recurrent) if name in graph.producers)
        blocked = (node for reader in self._blocked.values() for node in reader.weights.nodes)
        return frozenset(node for node in (*writers, *blocked) if node.op in WIDENING_OPS and node not in self._varying)

    @cached_property
    def _blocked(self) -> dict[Node, BlockedReader]:
        """The nodes that read weights in blocks as they are."""
        found = ((node, blocked_reader(self.graph, node, self.abilities)) for node in self._varying)
        return {node: reader for node, reader in found if reader}

    def _attempt(
        self,
        inferred: Inferred,
        nodes: list[Node],
        obstacles: dict[Node, str],
        foreign: dict[Node, str],
        apart: Container[Node],
    ) -> Translation:
        foreign = foreign | _small_islands(nodes, foreign, self.min_segment_size, inferred)
        builder = Builder(self.graph, inferred, self.byte_dtype, self.abilities, self._derived, self._watches.of)
        attempt = Translation(builder, nodes, obstacles, self._watches, self._blocked)
        for index, phase in enumerate(_in_phases(nodes, foreign) if foreign else [nodes]):
            if index % 2:
                attempt.add_segment({node: foreign[node] for node in phase})
            else:
                for node in phase:
                    builder.fuser.apart = node in apart
                    attempt.add_node(node)
        return attempt


def _nodes_to_run(graph: Graph, inferred: Inferred) -> list[Node]:
    wanted = set(graph.output_names)
    nodes = []
    for node in reversed(graph.nodes):
        for name in node.outputs:
            is_table = name in inferred.size_values and inferred.dtypes[name] in NATIVE_DTYPES
            if name in wanted and name not in inferred.values and not is_table:
                nodes.append(node)
                wanted.update(node.reads)
                break
    return nodes[::-1]


def _obstacle(node: Node, graph: Graph, inferred: Inferred) -> str:
    """Why a node cannot be native, as far as its operator and types tell."""
    op = op_of(node)
    if gives_nothing(node, inferred) or plugin_of(node):
        return ""
    if op.translate is None:
        return "there is no native layer for this operator"
    if (opset := graph.opsets.get("", OPSET)) < OPSET:  # Translators know no older form of an operator.
        return f"the model could not be raised from opset {opset}"
    for name in node.reads + node.outputs:
        if name and name not in inferred.values:
            if name not in inferred.types:
                return "a shape is not known until the model runs"
            dtype = inferred.types[name].dtype
            if dtype not in NATIVE_DTYPES and not (dtype in FLOAT8 and _is_only_dequantized(name, graph)):
                return f"it works on {dtype}"
    return "it works on an empty tensor" if reads_nothing(node, inferred) and not op.on_empty else ""


def _is_only_dequantized(name: str, graph: Graph) -> bool:
    """Whether native layers are sure to be all that meet an FP8 tensor, as not every backend stores it as such."""
    writer = graph.producers.get(name)
    if (writer and writer.op != QUANTIZE) or any(name == spec.name for spec in graph.inputs + graph.outputs):
        return False
    readers = graph.consumers.get(name, [])
    scales = [graph.constants.get(node.inputs[1]) if node.op == DEQUANTIZE else None for node in readers]
    return all(scale is not None and (scale.size == 1 or writer is None) for scale in scales)


def _in_phases(nodes: Sequence[Node], foreign: Mapping[Node, str]) -> list[list[Node]]:
    """Even phases are native and odd ones foreign. Each node goes in the earliest that it can, to save hand-overs."""
    ready: dict[str, int] = {}
    phases: list[list[Node]] = []
    for node in nodes:
        phase = max((ready.get(name, 0) for name in node.reads), default=0)
        phase += (phase + (node in foreign)) % 2
        phases.extend([] for _ in range(phase + 1 - len(phases)))
        phases[phase].append(node)
        ready.update(dict.fromkeys(node.outputs, phase))
    return phases


def _small_islands(
    nodes: Sequence[Node], foreign: Mapping[Node, str], least: int, inferred: Inferred
) -> dict[Node, str]:
    """The native nodes in connected groups that are not worth a hand-over, each with the reason."""

    def is_single(name: str) -> bool:
        return name in inferred.types and is_one(math.prod(inferred.types[name].shape))

    small: dict[Node, str] = {}
    for phase in _in_phases(nodes, foreign)[::2] if foreign and least else ():
        for island in _islands(phase):
            if any(node.domain == bounded.DOMAIN for node in island):
                continue
            if len(island) < least:
                reason = f"its native island has {len(island)} nodes, under the minimum segment size of {least}"
                small.update(dict.fromkeys(island, reason))
            elif all(is_single(name) for node in island for name in node.reads + node.outputs):
                small.update(dict.fromkeys(island, "it works on single numbers beside a segment"))
    return {node: reason for node, reason in small.items() if not plugin_of(node)}


def _islands(nodes: list[Node]) -> list[list[Node]]:
    producers = {name: node for node in nodes for name in node.outputs}
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in nodes:
        for name in node.reads:
            if name in producers:
                leaders[leader(node)] = leader(producers[name])
    islands: dict[Node, list[Node]] = {}
    for node in nodes:
        islands.setdefault(leader(node), []).append(node)
    return list(islands.values())
