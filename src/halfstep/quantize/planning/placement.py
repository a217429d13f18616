"""Which nodes read which tensors in a narrow format, given each node's precision.

Weighted layers and attention must read narrow inputs. Residual additions, pooling and data movement do so where that
saves storing a float copy. Nothing is rounded inside a fused layer, and every other reader gets the float tensor.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto

from halfstep.ir.graph import Node
from halfstep.quantize.plan import HALVES, Decision
from halfstep.quantize.planning.roles import Role, data_inputs
from halfstep.quantize.planning.structure import Structure

Placement = dict[str, dict[Node, str]]
"""By tensor: its narrow readers, and the precision in which each reads."""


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


def pools_by_channel(nodes: Mapping[str, Decision], placement: Placement, node: Node) -> bool:
    """Whether the node is a max pooling whose input has the channel scales that its readers want."""
    return (
        node.op == "MaxPool"
        and placement.get(node.inputs[0], {}).get(node) == "int8"
        and any(nodes[reader.name].scaling == "channel" for reader in placement[node.outputs[0]])
    )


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
            if self.structure.is_stored_for(node, tensor) and node.op not in ("Shape", "Size")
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
        if self.nodes[node.name].scaling == "row":  # What comes straight from an input may have any size.
            return _Wish.PREFER if tensor in self.structure.downstream else _Wish.FLOAT
        if role in (Role.WEIGHTED, Role.PRODUCT):
            return _Wish.MUST
        if tensor not in self.structure.features:
            return _Wish.FLOAT
        if role is Role.MOVE:
            return _Wish.PREFER if self._results_are_read_as(node, precision) else _Wish.FLOAT
        if precision == "int8" and not self.has_range(tensor):
            return _Wish.FLOAT
        return _Wish.PREFER if precision in self.leads_to.get(node.outputs[0], ()) else _Wish.TOLERATE

    def _trace(self, node: Node) -> None:
        role = self.structure.roles[node]
        if role in (Role.WEIGHTED, Role.PRODUCT):
            precision = self.storage if self._precision(node) == "fp8" else self._precision(node)
            precisions = {precision} if self._is_narrow(node) else set()
        else:
            precisions = {precision for tensor in node.outputs for precision in self.leads_to.get(tensor, ())}
        if role is Role.NORMALISATION:
            precisions.discard("int8")
        for tensor in data_inputs(node, role):
            self.leads_to.setdefault(tensor, set()).update(precisions)

    def _precision(self, node: Node) -> str:
        """The format in which the node would take its inputs."""
        precision, anchor = self.nodes[node.name].precision, self.structure.layer_of[node].anchor
        is_by_row = precision == "int8" and self.nodes[anchor.name].scaling == "row"
        return self.storage if is_by_row or (precision == "fp8" and node not in self.structure.weighted) else precision

    def _is_narrow(self, node: Node) -> bool:
        """Whether the node takes its inputs in a format that is fixed before it runs."""
        layer = self.structure.layer_of[node]
        if self._precision(node) == "int8":
            return layer.role not in (Role.NORMALISATION, Role.PRODUCT)
        if self.structure.roles[node] is Role.PRODUCT and not self.structure.has_feature_operands(layer):
            return False
        return self._precision(node) in (*HALVES, "fp8")

    def _results_are_read_as(self, node: Node, precision: str) -> bool:
        reads = [read for tensor in node.outputs for read in self.placement.get(tensor, {}).items()]
        return (
            bool(reads)
            and self.kept_float.isdisjoint(node.outputs)
            and all(read == precision for _, read in reads)
            and (precision != "int8" or self._takes_one_encoding(node, [reader for reader, _ in reads]))
        )

    def _takes_one_encoding(self, move: Node, readers: list[Node]) -> bool:
        """Channel scales pass through a max pooling, if they then serve every reader on both sides of it."""
        by_channel = [reader for reader in readers if self.nodes[reader.name].scaling == "channel"]
        others = [reader for reader in readers if self.structure.roles[reader] is not Role.ELEMENTWISE]
        alone = len(self.graph.consumers[move.inputs[0]]) == 1
        return not by_channel or (move.op == "MaxPool" and alone and by_channel == others)
