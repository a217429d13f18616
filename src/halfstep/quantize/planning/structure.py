"""The layers that a plan gives precisions to, and the tensors that it may round.

They are lowering's fused layers, but for three choices about precision. A move, such as a max pooling, stands alone,
as it can work on narrow values. So does a weighted node with its epilogue. An attention is one layer even where
lowering cannot fuse it. A mask's huge constant and a normalisation's statistic stay FP32, whatever calibration saw.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.lazy import cached_property
from halfstep.ir.quantization import QDQ_OPS
from halfstep.ir.state import cache_tensors, state_pairs
from halfstep.ir.structure import downstream, live_nodes
from halfstep.lowering.flow.open_bodies import bodies_of
from halfstep.lowering.grouping import Grouping, grouping_of
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.ops.shapes import declared_shapes
from halfstep.quantize.matrices import Matrix, find_matrices
from halfstep.quantize.weighted import Weighted, as_weighted

_HUGE = 1e3
_CARRIERS = frozenset(("Add", "Sub", "Mul", "Neg", "Cast", "Where", "ReduceMax", "ReduceMin"))
_LONGEST_PATH = 8
_FEWEST_TOKENS = 1000
_SUMS = frozenset(("Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Cast", "ReduceSum", "ReduceMean"))


def role_of(graph: Graph, node: Node) -> Role:
    if as_weighted(graph, node):
        return Role.WEIGHTED
    role = op_of(node).role
    return role if isinstance(role, Role) else role(graph, node)


def data_inputs(node: Node, role: Role) -> tuple[str, ...]:
    """The inputs in which a small error stays small: no index, size, condition, divisor, exponent or square."""
    if role in (Role.OTHER, Role.EMBEDDING) or (node.op == "Mul" and len(set(node.inputs)) == 1):
        return ()
    return node.inputs[: 3 if role is Role.PRODUCT else op_of(node).data_inputs]


@dataclass(eq=False)
class Layer:
    """Nodes that share one precision, as nothing is stored between them."""

    anchor: Node
    """The node that gives the layer its role, and its name in a plan."""
    role: Role
    nodes: list[Node] = field(default_factory=list)


class Structure:
    def __init__(self, model: Graph, scaled: Collection[str] = ()) -> None:
        """`scaled` are the tensors that have scales, if a plan is given."""
        self.model, self.bodies = model, bodies_of(model)
        self.graph = graph = self.bodies.graph_of(model)
        """With the nodes of the model's bodies among its own. It is for planning, and cannot be run."""
        self._caches = self.bodies.with_copies(cache_tensors(model))
        """They carry what weighted layers computed in earlier calls."""
        self.outputs = frozenset(spec.name for spec in graph.outputs)
        self.weighted: dict[Node, Weighted] = {
            node: weighted for node in graph.nodes if (weighted := as_weighted(graph, node))
        }
        self.roles = {node: role_of(graph, node) for node in graph.nodes}
        self.statistic_sums = _statistic_sums(graph, self.roles)
        """The weighted nodes that add up a normalisation's statistic."""
        carried = self._find_features()
        self.masked = masked_tensors(graph, self.roles, carried)
        self.features = carried - self.masked
        """FP32 tensors that carry what weighted layers computed, as opposed to masks, indices and statistics."""
        self.downstream = self._find_downstream()
        """Every tensor that depends on a feature, in whatever way."""

        # Another tool's rounding points are already fixed, and lowering its model could decode all the weights.
        self._grouping = Grouping() if any(node.op in QDQ_OPS for node in graph.nodes) else grouping_of(graph, scaled)
        self.roles |= {node: Role.ELEMENTWISE for node in self._grouping.layers if op_of(node).rearranges}
        self.quicker_in_fp32 = self._grouping.quicker_in_fp32
        self.layer_of: dict[Node, Layer] = {}
        self._take_lowered_layers()
        for softmax in (node for node in graph.nodes if node.op == "Softmax"):
            self._join_attention(self.layer_of[softmax])
        self.layers = list(dict.fromkeys(self.layer_of.values()))

    @cached_property
    def is_transformer(self) -> bool:
        marks = ("LayerNormalization", "RMSNormalization", "Attention")
        return any(node.op in marks for node in self.graph.nodes) or any(map(self._is_attention, self.layers))

    @cached_property
    def matrices(self) -> dict[Node, Matrix]:
        """By linear layer and by lookup."""
        return find_matrices(self.graph, self.roles, self.weighted)

    @cached_property
    def ranks(self) -> dict[str, int]:
        """Of the tensors whose rank follows from the model alone."""
        return {name: len(shape) for name, shape in declared_shapes(self.graph).items() if shape is not None}

    @cached_property
    def token_scores(self) -> frozenset[str]:
        """The outputs that have a score for each row of an embedding table, as a language model's logits do."""
        sizes = {matrix.weights.shape[1] for matrix in self.matrices.values() if matrix.lookups}
        sizes = {size for size in sizes if size >= _FEWEST_TOKENS}
        return frozenset(spec.name for spec in self.model.outputs if spec.shape and spec.shape[-1] in sizes)

    @cached_property
    def cache_readers(self) -> frozenset[Layer]:
        """The attentions that read state, and the layers through which it reaches them."""
        reached, passed = {*state_pairs(self.model), *self._caches}, []
        for node, role in self.roles.items():
            if role in (Role.MOVE, Role.ELEMENTWISE, Role.PRODUCT) and not reached.isdisjoint(data_inputs(node, role)):
                passed.append(node)
                reached.update(() if role is Role.PRODUCT else node.outputs)
        ends = (node.outputs[0] for node in passed if self._is_attention(self.layer_of[node]))
        return frozenset(self.layer_of[node] for node in live_nodes(passed, ends))

    @cached_property
    def stream(self) -> frozenset[str]:
        """A transformer's own tensors: what follows from its norms, products and tables, up to any convolution."""
        stream: set[str] = set()
        for node, role in self.roles.items():
            if weighted := self.weighted.get(node):
                belongs = weighted.is_linear
            else:
                starts = role in (Role.NORMALISATION, Role.PRODUCT, Role.EMBEDDING)
                belongs = starts or not stream.isdisjoint(node.inputs)
            if belongs and not op_of(node).reads_only_shapes:
                stream.update(filter(None, node.outputs))
        return frozenset(stream)

    def is_stored_for(self, node: Node, tensor: str) -> bool:
        """Whether the node reads the tensor from memory, and not from the registers of its own layer."""
        producer = self.graph.producers.get(tensor)
        return producer is None or self.layer_of[producer] is not self.layer_of[node]

    def is_looked_up(self, tensor: str) -> bool:
        """Whether the tensor holds rows of an embedding table."""
        producer = self.graph.producers.get(tensor)
        return producer is not None and self.layer_of[producer].role is Role.EMBEDDING

    def stored_data(self, node: Node) -> list[str]:
        """The inputs that the node could read in a narrow format."""
        layer = self.layer_of[node]
        if layer.role is Role.OTHER or (
            layer.role in (Role.PRODUCT, Role.SAMPLING) and self.roles[node] is not layer.role
        ):
            return []
        stored = [name for name in data_inputs(node, self.roles[node]) if self.is_stored_for(node, name)]
        if layer.role is not Role.WEIGHTED and self.roles[node] is Role.ELEMENTWISE:
            # Rounding a broadcast operand, such as a gate for each channel, would save nothing.
            return [name for name in stored if (node, name) not in self._grouping.broadcasts or self.is_looked_up(name)]
        return stored

    @cached_property
    def stored_reads(self) -> frozenset[tuple[Node, str]]:
        """Each node with each of its `stored_data`."""
        return frozenset((node, name) for node in self.graph.nodes for name in self.stored_data(node))

    def has_feature_operands(self, layer: Layer) -> bool:
        products = [node for node in layer.nodes if self.roles[node] is Role.PRODUCT]
        return all(self.features.issuperset(self.stored_data(node)) for node in products)

    def _take_lowered_layers(self) -> None:
        by_number: dict[int, Layer] = {}
        for node, role in self.roles.items():
            layer, number = Layer(node, role), self._grouping.layers.get(node)
            if number is None:
                layer = self._host_without_lowering(node) or layer
            elif role is Role.WEIGHTED:
                by_number[number] = layer
            elif role is not Role.MOVE:
                layer = by_number.setdefault(number, layer)
            if role.value < layer.role.value:
                layer.anchor, layer.role = node, role
            layer.nodes.append(node)
            self.layer_of[node] = layer

    def _host_without_lowering(self, node: Node) -> Layer | None:
        """An elementwise node that lowering gave no layer follows its latest input, or scores if it reads those."""
        sources = self._sources([node]) if self.roles[node] is Role.ELEMENTWISE else []
        host = max(sources, key=lambda layer: (layer.role is Role.PRODUCT, self._positions[layer.anchor]), default=None)
        return host if host and host.role is not Role.MOVE else None

    def _join_attention(self, middle: Layer) -> None:
        """Join the layer of a softmax to the products on both sides of it, if lowering left them apart."""
        first = next((layer for layer in self._sources(middle.nodes) if layer.role is Role.PRODUCT), None)
        readers = (reader for node in middle.nodes for reader in self.graph.consumers.get(node.outputs[0], ()))
        last = next((self.layer_of[reader] for reader in readers if self.roles[reader] is Role.PRODUCT), None)
        if first and last and middle.role is Role.OTHER:
            first.nodes = sorted({*first.nodes, *middle.nodes, *last.nodes}, key=self._positions.__getitem__)
            self.layer_of |= dict.fromkeys(first.nodes, first)

    def _is_attention(self, layer: Layer) -> bool:
        products = sum(self.roles[node] is Role.PRODUCT for node in layer.nodes)
        return products > 1 and any(node.op == "Softmax" for node in layer.nodes)

    def _sources(self, nodes: list[Node]) -> list[Layer]:
        producers = self.graph.producers
        return [self.layer_of[producers[name]] for node in nodes for name in node.inputs if name in producers]

    @cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.graph.nodes)}

    def _find_downstream(self) -> set[str]:
        readers = (node for node in self.graph.nodes if not op_of(node).reads_only_shapes)
        return downstream(readers, self.features) - {""}

    def _find_features(self) -> set[str]:
        features = {*self._caches}
        for node, role in self.roles.items():
            carried = node.inputs[1:] if node.op == "Where" else data_inputs(node, role)
            if role in (Role.WEIGHTED, Role.EMBEDDING) or features.intersection(carried):
                has_several = node.op == "Split" or op_of(node).has_recurrent_weights
                features.update(filter(None, node.outputs if has_several else node.outputs[:1]))
        return features


def masked_tensors(graph: Graph, roles: Mapping[Node, Role], features: set[str]) -> set[str]:
    """Masks, and the sums of a mask and data, which no INT8 scale or FP16 number can hold.

    `features` are the tensors that carry data.
    """
    masked: set[str] = set()
    filled: set[str] = set()
    """The masked tensors that hold data too."""
    for node, role in roles.items():
        if node.op in _CARRIERS or role is Role.MOVE:
            # A large factor or offset that meets all of the data is a change of units.
            selects = node.op == "Where" or features.isdisjoint(node.inputs)
            has_constant = selects and any(_is_huge(graph.constants.get(name)) for name in node.inputs)
            carries = not masked.isdisjoint(node.inputs) and (node.op != "Mul" or selects)
            gates = [name for name in node.inputs if name not in masked and name not in graph.constants]
            is_zeroed = node.op == "Mul" and bool(gates) and not filled.isdisjoint(node.inputs)
            if (has_constant or carries) and not is_zeroed:
                masked.update(node.outputs)
                if not (features.isdisjoint(node.inputs) and filled.isdisjoint(node.inputs)):
                    filled.update(node.outputs)
    return masked


def _is_huge(value: np.ndarray | None) -> bool:
    """One huge number, perhaps among zeros."""
    if value is None or value.dtype != np.float32 or not value.size:
        return False
    peak = max(value.min(), value.max(), key=abs)
    return bool(abs(peak) >= _HUGE and ((value == peak) | (value == 0)).all())


def _statistic_sums(graph: Graph, roles: Mapping[Node, Role]) -> set[Node]:
    """The weighted nodes on a short path from a square or an exponential to a root or a divisor."""

    def towards_power(tensor: str, passed: tuple[Node, ...]) -> Iterator[Node]:
        node = graph.producers.get(tensor)
        if node is None or len(passed) > _LONGEST_PATH:
            return
        if node.op in ("Pow", "Exp") or (node.op == "Mul" and len(set(node.inputs)) == 1):
            yield from (each for each in passed if roles[each] is Role.WEIGHTED)
        elif node.op in _SUMS or roles[node] in (Role.WEIGHTED, Role.MOVE, Role.AVERAGE):
            for name in node.inputs[:2]:
                yield from towards_power(name, (*passed, node))

    ends = (tensor for node in graph.nodes if (tensor := _root_or_divisor(graph, node)))
    return {node for tensor in ends for node in towards_power(tensor, ())}


def _root_or_divisor(graph: Graph, node: Node) -> str | None:
    if node.op == "Div":
        return node.inputs[1]
    exponent = graph.constants.get(node.inputs[1]) if node.op == "Pow" else None
    is_root = node.op in ("Sqrt", "Reciprocal") or (exponent is not None and (exponent < 1).all())
    return node.inputs[0] if is_root else None
