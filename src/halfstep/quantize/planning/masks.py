"""Finds the tensors that hold a mask's huge constant. No INT8 scale, and no FP16 number, can hold it beside data."""

from collections.abc import Mapping

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.planning.roles import Role

_HUGE = 1e3
_CARRIERS = frozenset(("Add", "Sub", "Mul", "Neg", "Cast", "Where", "ReduceMax", "ReduceMin"))


def masked_tensors(graph: Graph, roles: Mapping[Node, Role], features: set[str]) -> set[str]:
    """Masks, and the sums of a mask and data. `features` are the tensors that carry data."""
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
