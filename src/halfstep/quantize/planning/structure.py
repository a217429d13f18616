"""A graph's fused layers, as far as precision needs to foresee them, and the tensors that may be rounded."""

from dataclasses import dataclass, field
from functools import cached_property

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.planning.masks import masked_tensors
from halfstep.quantize.planning.norms import statistic_products
from halfstep.quantize.planning.roles import RESHAPES, Role, data_inputs, role_of
from halfstep.quantize.weighted import Weighted, as_weighted

_LONGEST_ATTENTION_CHAIN = 8


@dataclass(eq=False)
class Layer:
    """A node, and the elementwise nodes that run before its result is stored."""

    role: Role
    position: int
    nodes: list[Node] = field(default_factory=list)

    @property
    def anchor(self) -> Node:
        return self.nodes[0]


class Structure:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.outputs = frozenset(spec.name for spec in graph.outputs)
        self.roles = {node: role_of(graph, node) for node in graph.nodes}
        self.weighted: dict[Node, Weighted] = {
            node: weighted for node in graph.nodes if (weighted := as_weighted(graph, node))
        }
        self.statistic_products = statistic_products(graph, self.roles)
        self._mark_fusing_reshapes()
        self.attention = [chain for node in graph.nodes if (chain := self._attention_around(node))]
        self.layer_of = self._fuse()
        self.layers = list(dict.fromkeys(self.layer_of[node] for node in graph.nodes))
        carried = self._find_features()
        self.masked = masked_tensors(graph, self.roles, carried)
        self.features = carried - self.masked
        """FP32 tensors that carry what weighted layers computed, as opposed to masks, indices and statistics."""
        self.downstream = self._find_downstream()
        """Every tensor that depends on a feature, in whatever way."""

    @cached_property
    def is_transformer(self) -> bool:
        marks = ("LayerNormalization", "RMSNormalization", "Attention")
        return bool(self.attention) or any(node.op in marks for node in self.graph.nodes)

    def is_stored_for(self, node: Node, tensor: str) -> bool:
        """Whether the node reads the tensor from memory, and not from the registers of its own layer."""
        producer = self.graph.producers.get(tensor)
        return producer is None or self.layer_of[producer] is not self.layer_of[node]

    def stored_data(self, node: Node) -> list[str]:
        """The inputs that the node could read in a narrow format."""
        layer = self.layer_of[node]
        if layer.role is Role.OTHER or (layer.role is Role.PRODUCT and self.roles[node] is not Role.PRODUCT):
            return []
        return [name for name in data_inputs(node, self.roles[node]) if self.is_stored_for(node, name)]

    @cached_property
    def stored_reads(self) -> frozenset[tuple[Node, str]]:
        """Each node with each of its `stored_data`."""
        return frozenset((node, name) for node in self.graph.nodes for name in self.stored_data(node))

    def has_feature_operands(self, layer: Layer) -> bool:
        products = [node for node in layer.nodes if self.roles[node] is Role.PRODUCT]
        return all(self.features.issuperset(self.stored_data(node)) for node in products)

    def _mark_fusing_reshapes(self) -> None:
        """Reshapes on the way to a multiplication by a scalar do not end a layer, as lowering hoists it."""
        for node in reversed(self.graph.nodes):
            readers = self._readers_of_values(node.outputs[0]) if node.op in RESHAPES else []
            if len(readers) != 1 or len(self._readers_of_values(node.inputs[0])) != 1:
                continue
            reader = readers[0]
            operands = [self.graph.constants.get(name) for name in reader.inputs if name != node.outputs[0]]
            scales = reader.op in ("Mul", "Div") and all(value is not None and value.size == 1 for value in operands)
            if self.roles[reader] is Role.ELEMENTWISE and (scales or reader.op in RESHAPES):
                self.roles[node] = Role.ELEMENTWISE

    def _readers_of_values(self, tensor: str) -> list[Node]:
        return [node for node in self.graph.consumers.get(tensor, []) if node.op not in ("Shape", "Size")]

    def _attention_around(self, softmax: Node) -> list[Node]:
        if softmax.op != "Softmax":
            return []
        before = self._path_to_product(softmax, upstream=True)
        after = self._path_to_product(softmax, upstream=False)
        return [*reversed(before), softmax, *after] if before and after else []

    def _path_to_product(self, start: Node, *, upstream: bool) -> list[Node]:
        """The shortest run of elementwise nodes from `start` that ends in a product."""
        paths = {start: list[Node]()}
        for _ in range(_LONGEST_ATTENTION_CHAIN):
            paths = {
                neighbour: [*path, neighbour]
                for node, path in paths.items()
                for neighbour in self._neighbours(node, upstream=upstream)
                if self.roles[neighbour] in (Role.ELEMENTWISE, Role.PRODUCT)
            }
            for node, path in paths.items():
                if self.roles[node] is Role.PRODUCT:
                    return path
        return []

    def _neighbours(self, node: Node, *, upstream: bool) -> list[Node]:
        if upstream:
            inputs = node.inputs[:1] if node.op in RESHAPES else node.inputs
            return [self.graph.producers[name] for name in inputs if name in self.graph.producers]
        return self.graph.consumers.get(node.outputs[0], [])

    def _fuse(self) -> dict[Node, Layer]:
        positions = {node: position for position, node in enumerate(self.graph.nodes)}
        layer_of: dict[Node, Layer] = {}
        for chain in self.attention:
            layer_of |= dict.fromkeys(chain, Layer(Role.PRODUCT, positions[chain[-1]]))
        for node, position in positions.items():
            if node not in layer_of:
                feeders = [layer_of[producer] for producer in self._neighbours(node, upstream=True)]
                latest = max(feeders, key=lambda layer: layer.position, default=None)
                if self.roles[node] is Role.ELEMENTWISE and latest and latest.role is not Role.MOVE:
                    layer_of[node] = latest
                else:
                    layer_of[node] = Layer(self.roles[node], position)
            layer_of[node].nodes.append(node)
        return layer_of

    def _find_downstream(self) -> set[str]:
        found = set(self.features)
        for node in self.graph.nodes:
            if node.op not in ("Shape", "Size") and not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
        return found

    def _find_features(self) -> set[str]:
        features: set[str] = set()
        for node, role in self.roles.items():
            if role in (Role.WEIGHTED, Role.EMBEDDING) or features.intersection(data_inputs(node, role)):
                features.update(node.outputs if node.op == "Split" else node.outputs[:1])
        return features
