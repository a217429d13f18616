"""Lowers a graph, for one set of input shapes, to a network of fused layers."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from halfstep.ir.graph import Graph, Node, Shape
from halfstep.ir.quantization import DEQUANTIZE, QUANTIZE, WIDENING_OPS
from halfstep.layers.derived import Derived
from halfstep.layers.expression import ROW_OPS, core
from halfstep.layers.formula import flatten
from halfstep.layers.fusion import Draft
from halfstep.layers.kinds import Abilities, Elementwise, Layer, Network, Normalization, Segment
from halfstep.layers.tensor import F8, NATIVE_DTYPES, U8, Tensor, constant
from halfstep.layers.value import Value, plain
from halfstep.lowering.overflow import Watches, is_planned_rounding, overflowing_casts, overflows
from halfstep.lowering.partition import in_phases, small_islands
from halfstep.lowering.siblings import join_products
from halfstep.ops.builder import Builder, UnsupportedError
from halfstep.ops.evaluate import evaluate, is_repeatable
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import infer
from halfstep.ops.types import Inferred

_OLDEST_OPSET = 21  # Translators know only the forms that operators have from here on.
_MOST_GROWTH = 8  # A node of constants is folded unless its result has this many times the elements of its inputs.


@dataclass
class Lowerer:
    """Keeps what is derived from weights, so that all the networks of one graph share it."""

    graph: Graph
    byte_dtype: np.dtype = U8
    min_segment_size: int = 1
    abilities: Abilities = field(default_factory=Abilities)
    _derived: Derived = field(default_factory=Derived)

    def lower(self, shapes: Mapping[str, Shape], apart: Container[Node] = ()) -> Network:
        """The nodes in `apart` are for another processor: none of them joins a layer that another node began."""
        inferred = infer(self.graph, shapes, self._narrow_weights)
        if unfolded := overflowing_casts(self.graph, inferred.values):
            inferred = infer(self.graph, shapes, self._narrow_weights | unfolded)
        nodes = _nodes_to_run(self.graph, inferred)
        obstacles = {node: why for node in nodes if (why := _obstacle(node, self.graph, inferred, self.abilities))}
        foreign = {node: why for node, why in obstacles.items() if node in self._varying}
        attempt = self._attempt(inferred, nodes, obstacles, foreign, apart)
        if attempt.refused:  # Only now is it known which nodes are foreign, and so how to group them.
            attempt = self._attempt(inferred, nodes, obstacles, foreign | attempt.refused, apart)
        return attempt.network()

    def joined(self, network: Network) -> Network:
        return join_products(network, self._derived)

    @cached_property
    def _watches(self) -> Watches:
        return Watches(self.graph)

    @cached_property
    def _varying(self) -> set[Node]:
        """The nodes that depend on an input. Any other may yet be folded."""
        names, nodes = {spec.name for spec in self.graph.inputs}, set()
        for node in self.graph.nodes:
            if not names.isdisjoint(node.reads):
                nodes.add(node)
                names.update(node.outputs)
        return nodes

    @cached_property
    def _narrow_weights(self) -> frozenset[Node]:
        """The nodes that widen a layer's weights. However small, they are not folded, as that would widen the layer."""
        graph = self.graph
        weights = (node.inputs[1] for node in graph.nodes if op_of(node).has_weights)
        writers = (graph.producers[name] for name in weights if name in graph.producers)
        return frozenset(node for node in writers if node.op in WIDENING_OPS and node not in self._varying)

    def _attempt(
        self,
        inferred: Inferred,
        nodes: list[Node],
        obstacles: dict[Node, str],
        foreign: dict[Node, str],
        apart: Container[Node],
    ) -> "_Attempt":
        foreign = foreign | small_islands(nodes, foreign, self.min_segment_size, inferred)
        builder = Builder(self.graph, inferred, self.byte_dtype, self.abilities, self._derived, self._watches.of)
        attempt = _Attempt(builder, nodes, obstacles, self._watches)
        for index, phase in enumerate(in_phases(nodes, foreign) if foreign else [nodes]):
            if index % 2:
                attempt.add_segment({node: foreign[node] for node in phase})
            else:
                for node in phase:
                    attempt.builder.fuser.apart = node in apart
                    attempt.add_node(node)
        return attempt


def _nodes_to_run(graph: Graph, inferred: Inferred) -> list[Node]:
    wanted = {output.name for output in graph.outputs}
    nodes = []
    for node in reversed(graph.nodes):
        for name in node.outputs:
            if name in wanted and name not in inferred.values:
                nodes.append(node)
                wanted.update(node.reads)
                break
    return nodes[::-1]


def _obstacle(node: Node, graph: Graph, inferred: Inferred, abilities: Abilities) -> str:
    """Why a node cannot be native, as far as its operator and types tell."""
    op = op_of(node)
    if op.translate is None:
        return "there is no native layer for this operator"
    if (opset := graph.opsets.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        return f"the model could not be raised from opset {opset}"
    if not op.is_offered(abilities):
        return "there is no native layer for this operator on this device"
    for name in node.reads + node.outputs:
        if name and name not in inferred.values:
            if name not in inferred.types:
                return "a shape is not known until the model runs"
            dtype, shape = inferred.types[name]
            if dtype not in NATIVE_DTYPES and not (dtype == F8 and _is_only_dequantized(name, graph)):
                return f"it works on {dtype}"
            if 0 in shape and (node.op != "Concat" or name in node.outputs):
                return "it works on an empty tensor"
    return ""


def _is_only_dequantized(name: str, graph: Graph) -> bool:
    """Whether native layers are sure to be all that meet an FP8 tensor, as not every backend stores it as such."""
    writer = graph.producers.get(name)
    if (writer and writer.op != QUANTIZE) or any(name == spec.name for spec in graph.inputs + graph.outputs):
        return False
    readers = graph.consumers.get(name, [])
    scales = [graph.constants.get(node.inputs[1]) if node.op == DEQUANTIZE else None for node in readers]
    return all(scale is not None and (scale.size == 1 or writer is None) for scale in scales)


class _Attempt:
    def __init__(self, builder: Builder, nodes: list[Node], obstacles: dict[Node, str], watches: Watches) -> None:
        self.builder, self.graph, self.nodes = builder, builder.graph, nodes
        self.refused: dict[Node, str] = {}
        self._obstacles, self._watches = obstacles, watches
        self._owners: dict[Node, Draft] = {}
        self._output_names = {output.name for output in self.graph.outputs}
        self._inputs = tuple(self._given(spec.name) for spec in self.graph.inputs)
        builder.node = Node("", "", (), ("",))

    def _given(self, name: str) -> Tensor:
        """A tensor that comes from outside our kernels."""
        inferred = self.builder.inferred
        if known := inferred.types.get(name):
            tensor = Tensor(name, known.shape, known.dtype, opaque=known.dtype not in NATIVE_DTYPES or 0 in known.shape)
        else:
            tensor = Tensor(name, (), inferred.dtypes.get(name, np.dtype(object)), opaque=True)
        self.builder.values[name] = plain(tensor)
        return tensor

    def add_node(self, node: Node) -> None:
        builder = self.builder
        builder.node, builder.fuser.last = node, None
        try:
            results = self._folded(node) or self._translated(node)
        except UnsupportedError as refusal:
            self.refused[node] = str(refusal)
            self.add_segment({node: str(refusal)})
            return
        builder.values.update(zip(node.outputs, map(builder.shallow, results), strict=False))
        if builder.fuser.last:
            self._owners[node] = builder.fuser.last

    def _translated(self, node: Node) -> Sequence[Value]:
        translate = op_of(node).translate
        if translate is None or node in self._obstacles:
            raise UnsupportedError(self._obstacles[node])
        try:
            results = translate(self.builder)
        except (ValueError, IndexError) as error:  # onnx's shape rules let many an invalid node pass.
            raise UnsupportedError(f"its inputs and attributes do not fit each other: {error}") from error
        results = [results] if isinstance(results, Value) else results
        if not self._are_as_inferred(node, results):
            raise UnsupportedError("its result does not have the shape that its operator gives")
        return results

    def _are_as_inferred(self, node: Node, results: Sequence[Value | np.ndarray]) -> bool:
        """Later layers are sized by the inferred shapes."""
        types = self.builder.inferred.types
        pairs = zip(node.outputs, results, strict=False)
        return all(name not in types or types[name].shape == result.shape for name, result in pairs)

    def _folded(self, node: Node) -> Sequence[Value] | None:
        """The results of a node that reads only constants. Inference leaves those that read narrow weights."""
        builder, types = self.builder, self.builder.inferred.types
        for name in node.reads:
            if builder.value(name).tensor.value is None:
                return None
        if not is_repeatable(node) or not all(name in types for name in node.outputs):
            return None
        if _only_relabels(node) or node.op == "Gather":
            with suppress(UnsupportedError):
                results = self._translated(node)
                if all(result.tensor.value is not None for result in results):
                    return results
                if is_planned_rounding(node) and overflows(builder.input(0).tensor.array, builder.watch):
                    return results
        read = sum(builder.value(name).tensor.size for name in node.reads)
        if sum(math.prod(types[name].shape) for name in node.outputs) > _MOST_GROWTH * read:
            return None
        arrays = [builder.stored(builder.value(name)).array if name else None for name in node.inputs]
        sources = [array for array in arrays if array is not None]
        with suppress(IndexError):
            values = builder.derived.get(node, sources, lambda: evaluate(node, arrays, self.graph.opsets))
            if values and self._are_as_inferred(node, values):
                return [plain(constant(value, name)) for value, name in zip(values, node.outputs, strict=False)]
        return None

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
        for node in sorted(reasons, key=lambda node: node not in self._obstacles):
            causes.setdefault(reasons[node], node)
        why = "; ".join(f"{node.name} ({node.op}): {reason}" for reason, node in causes.items())
        inputs = [builder.stored(builder.value(name)) for name in input_names]
        segment = self._watches.in_segment(Segment(tuple(reasons), input_names, output_names, why))
        draft = builder.fuser.add_draft(segment, inputs, ())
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
            if node not in owners:
                readers = (reader for name in node.outputs for reader in self.graph.consumers.get(name, ()))
                if heir := next((owners[each] for each in readers if each in owners), None):
                    owners[node] = heir
        members: dict[Draft, list[Node]] = {draft: [] for draft in live}
        for node in self.nodes:
            if node not in owners:
                writers = (self.graph.producers.get(name) for name in node.reads)
                if heir := next((owners[each] for each in writers if each and each in owners), None):
                    owners[node] = heir
            if node in owners:
                members[owners[node]].append(node)
        for draft, nodes in members.items():  # A transposed convolution may be several layers, each for some phases.
            maker = self.graph.producers.get(next(iter(draft.outputs)).name)
            if not nodes and maker and maker.op == "ConvTranspose":
                nodes.append(maker)
        return members


_HEADS = (
    "Conv",
    "ConvTranspose",
    "Softmax",
    "Gemm",
    "MatMul",
    "MatMulInteger",
    "ConvInteger",
    "LayerNormalization",
    "GridSample",
)


def _only_relabels(node: Node) -> bool:
    """Whether the node's result can be the stored bytes of its input, read in another way."""
    return op_of(node).is_view or node.op in WIDENING_OPS


def _layer_name(nodes: list[Node], outputs: tuple[Tensor, ...]) -> str:
    """The name of the node that a user would look for."""
    if not nodes:
        return outputs[0].name

    def rank(node: Node) -> tuple[bool, int, bool]:
        return not node.user_names, _HEADS.index(node.op) if node.op in _HEADS else len(_HEADS), _only_relabels(node)

    return min(nodes, key=rank).name
