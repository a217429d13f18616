"""Finds what must stay FP32 whatever calibration saw: a mask's huge constant, and a normalisation's statistic."""

from collections.abc import Iterator, Mapping

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ops.op import Role

_HUGE = 1e3
_CARRIERS = frozenset(("Add", "Sub", "Mul", "Neg", "Cast", "Where", "ReduceMax", "ReduceMin"))
_LONGEST_PATH = 8
_SUMS = frozenset(("Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Cast", "ReduceSum", "ReduceMean"))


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


def statistic_products(graph: Graph, roles: Mapping[Node, Role]) -> set[Node]:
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
