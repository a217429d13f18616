"""Which tensors depend on more than the inputs' shapes, and where those decide a size or a branch."""

from collections.abc import Collection, Iterable
from enum import Enum, auto

from halfstep.ir.graph import Graph, Node
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.nodes import schema_of
from halfstep.ir.onnx.proto import inner_nodes
from halfstep.ops.bodies import is_control, typed_bodies
from halfstep.ops.evaluate import is_repeatable
from halfstep.ops.operators import op_of
from halfstep.ops.plugins.output_types import may_leave_sizes_open
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.shapes import declared_types
from halfstep.ops.types import PartialType

_CONTAINER_WORDS = ("Sequence", "Optional", "Map", "DictVectorizer")
# No result of these is smaller than an operand, so what they make a size from is as short as a size.
_SIZE_MOVES = frozenset(("Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze"))
_SIZE_ARITHMETIC = frozenset(("Add", "Cast", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub"))


class Decides(Enum):
    """What the data decides about a node."""

    NOTHING = auto()
    SIZES_BY_INPUTS = auto()
    """It has its sizes once the values of some inputs are read."""
    SIZES_BY_RUNNING = auto()
    BODY = auto()
    """Which body runs, or how often, or a size inside it."""


class Dependence:
    def __init__(self, graph: Graph, from_data: Iterable[str]) -> None:
        """`from_data` are those of the inputs that are more than sizes."""
        self.graph, self.from_data = graph, set(from_data)
        self.decided: dict[Node, Decides] = {}
        """The nodes of which the data decides anything."""
        for node in graph.nodes:
            self._visit(node)

    @cached_property
    def types(self) -> dict[str, PartialType]:
        return declared_types(self.graph)

    def size_inputs(self, node: Node) -> list[str]:
        """Those that depend on the data."""
        return self._from_data(node, op_of(node).size_inputs)

    def is_size_arithmetic(self, node: Node) -> bool:
        """Whether the node can be repeated on sizes that are terms, which keeps the fixed ones among them fixed."""
        if node.domain or node.op not in _SIZE_MOVES | _SIZE_ARITHMETIC:
            return False
        return node.op in _SIZE_MOVES or all(self._is_whole(name) for name in (*node.reads, *node.outputs))

    def size_sources(self, node: Node) -> set[str]:
        """The tensors whose values must be read to know the node's sizes."""
        waiting, seen, sources = self.size_inputs(node), set(), set()
        while waiting:
            if (name := waiting.pop()) in self.from_data and name not in seen:
                seen.add(name)
                if (writer := self.graph.producers.get(name)) and self.is_size_arithmetic(writer):
                    waiting += writer.reads
                else:
                    sources.add(name)
        return sources

    def _is_whole(self, name: str) -> bool:
        return name in self.types and self.types[name].dtype.kind == "i"

    def _from_data(self, node: Node, positions: Collection[int]) -> list[str]:
        return [name for at, name in enumerate(node.inputs) if at in positions and name in self.from_data]

    def _visit(self, node: Node) -> None:
        if op_of(node).reads_only_shapes or (self.from_data.isdisjoint(node.reads) and is_repeatable(node)):
            return
        if is_control(node) and node.op == "If" and (bodies := self._branches_by_sizes(node)):
            if any(not each.from_data.isdisjoint(each.graph.output_names) for each in bodies):
                self.from_data.update(filter(None, node.outputs))
            return
        self.from_data.update(filter(None, node.outputs))
        if (decides := self._decides(node)) is not Decides.NOTHING:
            self.decided[node] = decides

    def _branches_by_sizes(self, node: Node) -> list["Dependence"]:
        """Empty unless sizes decide the If's condition, and everything in its branches."""
        if node.inputs[0] in self.from_data or has_containers(self.graph, node):
            return []
        bodies = typed_bodies(self.graph, node, {}).values()
        branches = [Dependence(body, self.from_data.intersection(s.name for s in body.inputs)) for body in bodies]
        return [] if any(each.decided for each in branches) else branches

    def _decides(self, node: Node) -> Decides:
        op = op_of(node)
        if is_control(node) and not has_containers(self.graph, node):
            return Decides.BODY
        if plugin := plugin_of(node):
            is_open = may_leave_sizes_open(plugin.outputs, node, [*map(self.types.get, node.inputs)])
            return Decides.SIZES_BY_RUNNING if is_open else Decides.NOTHING
        has_rule = op.translate or op.type_rule or schema_of(node, self.graph.opsets)
        if op.has_bodies or op.is_sized_by_running or not has_rule or self._from_data(node, op.scale_inputs):
            return Decides.SIZES_BY_RUNNING
        if not op.translate and _is_for_containers(node.op):
            return Decides.SIZES_BY_RUNNING
        if not self.size_inputs(node):
            return Decides.NOTHING
        return Decides.SIZES_BY_INPUTS if op.translate or op.folds_unsized else Decides.SIZES_BY_RUNNING


def _is_for_containers(op: str) -> bool:
    return any(word in op for word in _CONTAINER_WORDS) and op != "ReverseSequence"


def has_containers(graph: Graph, node: Node) -> bool:
    """Whether it is seen to handle a sequence, an optional or a map, which only ONNX Runtime can hold."""
    named = [(node.domain, node.op), *((inner.domain, inner.op_type) for inner in inner_nodes(node))]
    ops = [op for domain, op in named if not (node.plugins and node.plugins.defines(domain, op))]
    if any(map(_is_for_containers, ops)):
        return True
    ends = {spec.name for spec in (*graph.inputs, *graph.outputs) if spec.onnx_type}
    values = (value for body in node.bodies.values() for value in (*body.input, *body.output))
    is_declared = any(value.type.WhichOneof("value") not in ("tensor_type", None) for value in values)
    return is_declared or not ends.isdisjoint((*node.reads, *node.outputs))
