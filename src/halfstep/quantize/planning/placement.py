"""Which nodes read which tensors in a narrow format, given each node's precision.

Weighted layers and attention must read narrow inputs. Residual additions, pooling and data movement do so where that
saves storing a float copy. Nothing is rounded inside a fused layer, and every other reader gets the float tensor.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto

from halfstep.ir.graph import Node
from halfstep.ops.op import Role
from halfstep.ops.operators import op_of
from halfstep.quantize.formats.base import Placement
from halfstep.quantize.formats.table import format_named, format_of
from halfstep.quantize.plan import Decision
from halfstep.quantize.planning.structure import Structure, data_inputs


class _Wish(Enum):
    FLOAT = auto()
    TOLERATE = auto()
    """Takes a narrow copy that exists anyway."""
    PREFER = auto()
    MUST = auto()


def place_rounding(
    structure: Structure, nodes: Mapping[str, Decision], has_range: Callable[[str], bool], storage: str = "fp32"
) -> Placement:
    return _Placer(structure, nodes, has_range, storage).place()


class _Placer:
    """Walks from the outputs to the inputs, so that a tensor's readers are settled before its producer."""

    def __init__(
        self, structure: Structure, nodes: Mapping[str, Decision], has_range: Callable[[str], bool], storage: str
    ) -> None:
        self.structure = structure
        self.graph = structure.graph
        self.nodes = nodes
        self.has_range = has_range
        self.storage = storage
        self.placement: Placement = {}
        self.kept_float: set[str] = set()
        self.leads_to: dict[str, set[str]] = {}
        """By tensor: the narrow precisions of the weighted layers that it flows into."""

    def place(self) -> Placement:
        for node in reversed(self.graph.nodes):
            for tensor in filter(None, node.outputs):
                self._settle(tensor)
            self._trace(node)
        for spec in self.graph.inputs:
            self._settle(spec.name)
        return self.placement

    def _settle(self, tensor: str) -> None:
        wishes = {
            node: self._wish(node, tensor)
            for node in self.graph.consumers.get(tensor, [])
            if self.structure.is_stored_for(node, tensor) and not op_of(node).reads_only_shapes
        }
        made = {self._precision(node) for node, wish in wishes.items() if wish in (_Wish.PREFER, _Wish.MUST)}
        if tensor in self.structure.outputs or any(
            wish is _Wish.FLOAT or self._precision(node) not in made for node, wish in wishes.items()
        ):
            self.kept_float.add(tensor)
            wishes = {node: wish for node, wish in wishes.items() if wish is _Wish.MUST}
        if wishes:
            self.placement[tensor] = {node: self._precision(node) for node in wishes}

    def _wish(self, node: Node, tensor: str) -> _Wish:
        role, precision = self.structure.roles[node], self._precision(node)
        if not self._is_narrow(node) or (node, tensor) not in self.structure.stored_reads:
            return _Wish.FLOAT
        decision = self.nodes[node.name]
        if node in self.structure.weighted and not format_of(decision).rounds_input(decision):
            # What comes straight from a model's input may be too large for the storage type.
            return _Wish.PREFER if tensor in self.structure.downstream else _Wish.FLOAT
        if role in (Role.WEIGHTED, Role.PRODUCT):
            return _Wish.MUST
        if tensor not in self.structure.features:
            return _Wish.FLOAT
        if role is Role.SAMPLING:  # It reads each value many times.
            return _Wish.PREFER
        if role is Role.MOVE:
            return _Wish.PREFER if self._results_are_read_as(node, precision) else _Wish.FLOAT
        if format_named(precision).is_integer and (not self.has_range(tensor) or self.structure.is_looked_up(tensor)):
            return _Wish.FLOAT
        return _Wish.PREFER if precision in self.leads_to.get(node.outputs[0], ()) else _Wish.TOLERATE

    def _trace(self, node: Node) -> None:
        role = self.structure.roles[node]
        if role in (Role.WEIGHTED, Role.PRODUCT):
            precision = self._precision(node)
            stored = self.storage if format_named(precision).weighted_only else precision
            precisions = {stored} if self._is_narrow(node) else set()
            if format_named(precision).is_integer:
                precisions.add(self.storage)
        else:
            precisions = {precision for tensor in node.outputs for precision in self.leads_to.get(tensor, ())}
        if role in (Role.NORMALISATION, Role.SAMPLING):
            precisions = {each for each in precisions if not format_named(each).is_integer}
        for tensor in data_inputs(node, role):
            self.leads_to.setdefault(tensor, set()).update(precisions)

    def _precision(self, node: Node) -> str:
        """The format in which the node would take its inputs."""
        precision, anchor = self.nodes[node.name].precision, self.structure.layer_of[node].anchor
        format = format_of(self.nodes[node.name])
        has_form = node in self.structure.weighted or not format.weighted_only
        return precision if has_form and format.rounds_input(self.nodes[anchor.name]) else self.storage

    def _is_narrow(self, node: Node) -> bool:
        """Whether the node takes its inputs in a format that is fixed before it runs."""
        layer, format = self.structure.layer_of[node], format_named(self._precision(node))
        if format.is_integer:
            return layer.role not in (Role.NORMALISATION, Role.SAMPLING, Role.PRODUCT)
        if self.structure.roles[node] is Role.PRODUCT and not self.structure.has_feature_operands(layer):
            return False
        return format.is_narrow

    def _results_are_read_as(self, node: Node, precision: str) -> bool:
        reads = [read for tensor in node.outputs for read in self.placement.get(tensor, {}).items()]
        return (
            bool(reads)
            and self.kept_float.isdisjoint(node.outputs)
            and all(read == precision for _, read in reads)
            and (
                not format_named(precision).is_integer
                or self._takes_one_encoding(node, [reader for reader, _ in reads])
            )
        )

    def _takes_one_encoding(self, move: Node, readers: list[Node]) -> bool:
        """Channel scales pass through a max pooling, if they then serve every reader on both sides of it."""
        by_channel = [reader for reader in readers if self.nodes[reader.name].scaling == "channel"]
        others = [reader for reader in readers if self.structure.roles[reader] is not Role.ELEMENTWISE]
        alone = len(self.graph.consumers[move.inputs[0]]) == 1
        return not by_channel or (move.op == "MaxPool" and alone and by_channel == others)
