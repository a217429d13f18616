"""Lowers a graph, for one set of input shapes, to a network of fused layers."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from halfstep.layers.builder import Builder, UnsupportedError, require
from halfstep.layers.expression import ROW_OPS, core
from halfstep.layers.formula import flatten
from halfstep.layers.fusion import Draft
from halfstep.layers.kinds import Elementwise, Layer, Network, Normalization, Segment
from halfstep.layers.operators import translator_of
from halfstep.layers.partition import in_phases, small_islands
from halfstep.layers.tensor import NATIVE_DTYPES, U8, Tensor
from halfstep.layers.value import Value, plain
from halfstep.model.graph import Graph, Node, Shape
from halfstep.model.shapes import Inferred, infer


@dataclass
class Lowerer:
    """Keeps what is derived from weights, so that all the networks of one graph share it."""

    graph: Graph
    byte_dtype: np.dtype = U8
    min_segment_size: int = 1
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def lower(self, shapes: Mapping[str, Shape]) -> Network:
        inferred = infer(self.graph, shapes)
        for name in _narrow_weights(self.graph):
            inferred.values.pop(name, None)
        nodes = _nodes_to_run(self.graph, inferred)
        attempt = self._attempt(inferred, nodes, {})
        if attempt.refused:
            # Only now is it known which nodes are foreign, and so how to group them.
            foreign = attempt.refused | small_islands(nodes, attempt.refused, self.min_segment_size)
            attempt = self._attempt(inferred, nodes, foreign)
        return attempt.network()

    def _attempt(self, inferred: Inferred, nodes: list[Node], foreign: dict[Node, str]) -> "_Attempt":
        attempt = _Attempt(Builder(self.graph, inferred, self.byte_dtype, self._derived), nodes)
        for index, phase in enumerate(in_phases(nodes, foreign)):
            if index % 2:
                attempt.add_segment({node: foreign[node] for node in phase})
            else:
                for node in phase:
                    attempt.add_node(node)
        return attempt


def _narrow_weights(graph: Graph) -> list[str]:
    """Weights that are widened on their way in. However small, they are not folded, as that would widen the layer."""
    weights = (node.inputs[1] for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul"))
    writers = {name: graph.producers[name] for name in weights if name in graph.producers}
    return [name for name, node in writers.items() if node.op in ("DequantizeLinear", "Cast")]


def _nodes_to_run(graph: Graph, inferred: Inferred) -> list[Node]:
    wanted = {output.name for output in graph.outputs}
    nodes = []
    for node in reversed(graph.nodes):
        if any(name in wanted and name not in inferred.values for name in node.outputs):
            nodes.append(node)
            wanted.update(node.reads)
    return nodes[::-1]


class _Attempt:
    def __init__(self, builder: Builder, nodes: list[Node]) -> None:
        self.builder, self.graph, self.nodes = builder, builder.graph, nodes
        self.refused: dict[Node, str] = {}
        self._owners: dict[Node, Draft] = {}
        self._output_names = {output.name for output in self.graph.outputs}
        self._inputs = tuple(self._given(spec.name) for spec in self.graph.inputs)
        builder.node = Node("", "", (), ("",))

    def _given(self, name: str) -> Tensor:
        """A tensor that comes from outside our kernels."""
        known = self.builder.inferred.types.get(name)
        if known is None:
            tensor = Tensor(name, (), np.dtype(object), opaque=True)
        else:
            tensor = Tensor(name, known.shape, known.dtype, opaque=known.dtype not in NATIVE_DTYPES or 0 in known.shape)
        self.builder.values[name] = plain(tensor)
        return tensor

    def add_node(self, node: Node) -> None:
        builder = self.builder
        builder.node, builder.fuser.last = node, None
        try:
            translate = translator_of(node, self.graph.opsets)
            self._require_static(node)
            results = translate(builder)
        except UnsupportedError as refusal:
            self.refused[node] = str(refusal)
            self.add_segment({node: str(refusal)})
            return
        builder.values.update(zip(node.outputs, [results] if isinstance(results, Value) else results, strict=False))
        if builder.fuser.last:
            self._owners[node] = builder.fuser.last

    def _require_static(self, node: Node) -> None:
        inferred = self.builder.inferred
        for name in (*node.reads, *filter(None, node.outputs)):
            if name in inferred.values:
                continue
            require(name in inferred.types, "a shape is not known until the model runs")
            dtype, shape = inferred.types[name]
            require(dtype in NATIVE_DTYPES, f"it works on {dtype}")
            require(0 not in shape, "it works on an empty tensor")

    def add_segment(self, reasons: dict[Node, str]) -> None:
        builder = self.builder
        made = [name for node in reasons for name in node.outputs if name]
        inside = set(made)
        needed = dict.fromkeys(name for node in reasons for name in node.reads)
        input_names = tuple(name for name in needed if name not in inside and name not in self.graph.constants)
        output_names = tuple(
            name
            for name in made
            if name in self._output_names or any(node not in reasons for node in self.graph.consumers.get(name, ()))
        )
        causes: dict[str, Node] = {}
        for node, reason in reasons.items():
            causes.setdefault(reason, node)
        why = "; ".join(f"{node.name} ({node.op}): {reason}" for reason, node in causes.items())
        inputs = [builder.stored(builder.value(name)) for name in input_names]
        draft = builder.fuser.add_draft(Segment(tuple(reasons), input_names, output_names, why), inputs, ())
        for name in output_names:
            tensor = self._given(name)
            builder.fuser.add_output(draft, tensor, core(tensor.dtype, ()))
        self._owners.update(dict.fromkeys(reasons, draft))

    def network(self) -> Network:
        builder = self.builder
        outputs = {spec.name: builder.stored(builder.value(spec.name)) for spec in self.graph.outputs}
        wanted = {tensor.root for tensor in outputs.values()}
        live: dict[Draft, tuple] = {}
        for draft in reversed(builder.fuser.drafts):
            kept = tuple(tensor for tensor in draft.outputs if tensor in wanted)
            if kept:
                kept = tuple(draft.outputs) if isinstance(draft.core, Segment) else kept
                epilogue, operands = flatten([draft.outputs[tensor] for tensor in kept])
                wanted.update(tensor.root for tensor in draft.inputs + operands)
                live[draft] = epilogue, operands, kept

        members = self._members(live)
        taken: Counter[str] = Counter()
        layers = []
        for draft, (epilogue, operands, kept) in reversed(live.items()):
            name = _layer_name(members[draft], kept)
            taken[name] += 1
            name += f" ({taken[name]})" if taken[name] > 1 else ""
            kind, shape = draft.core, draft.shape
            if isinstance(kind, Normalization) and not epilogue.uses(*ROW_OPS) and len({t.shape for t in kept}) == 1:
                kind, shape = Elementwise(), kept[0].shape
            layers.append(Layer(name, tuple(members[draft]), kind, draft.inputs, shape, epilogue, operands, kept))
        tensors = {name: value for name, value in builder.values.items() if value.tensor.root in wanted}
        return Network(self._inputs, tuple(layers), outputs, tensors)

    def _members(self, live: Mapping[Draft, object]) -> dict[Draft, list[Node]]:
        """The nodes that each layer stands for. One that left no layer of its own goes with a neighbour."""
        owners = {node: draft for node, draft in self._owners.items() if draft in live}
        for node in reversed(self.nodes):
            readers = (reader for name in node.outputs for reader in self.graph.consumers.get(name, ()))
            if node not in owners and (heir := next((owners[each] for each in readers if each in owners), None)):
                owners[node] = heir
        members: dict[Draft, list[Node]] = {draft: [] for draft in live}
        for node in self.nodes:
            writers = (self.graph.producers.get(name) for name in node.reads)
            if owner := owners.get(node) or next((owners[each] for each in writers if each and each in owners), None):
                owners[node] = owner
                members[owner].append(node)
        return members


_HEADS = ("Conv", "ConvTranspose", "Softmax", "Gemm", "MatMul", "MatMulInteger", "ConvInteger", "LayerNormalization")
_MINOR = ("DequantizeLinear", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Slice")


def _layer_name(nodes: list[Node], outputs: tuple[Tensor, ...]) -> str:
    """The name of the node that a user would look for."""
    if not nodes:
        return outputs[0].name

    def rank(node: Node) -> tuple[bool, int, bool]:
        return not node.user_names, _HEADS.index(node.op) if node.op in _HEADS else len(_HEADS), node.op in _MINOR

    return min(nodes, key=rank).name
