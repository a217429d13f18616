"""The DLA's pooling and concatenation cannot change an INT8 scale."""

from dataclasses import replace

from halfstep.ops.op import Role
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.structure import Structure

_ONE_SCALE = ("Concat", "MaxPool", "AveragePool")


def with_shared_scales(plan: Plan, structure: Structure) -> Plan:
    """Tensors that must share a scale get the largest of theirs, so that none is clipped more."""
    groups = {name: {name} for name in plan.tensors}
    for node, role in structure.roles.items():
        names = [name for name in node.inputs + node.outputs if name in groups]
        is_free_move = role is Role.MOVE and len({plan.tensors[name] for name in names}) == 1
        if is_free_move or (node.op in _ONE_SCALE and plan.nodes[node.name].precision == "int8"):
            merged = set[str]().union(*(groups[name] for name in names))
            groups |= dict.fromkeys(merged, merged)
    tied = {name: max(map(plan.tensors.__getitem__, group), key=lambda e: e.scale) for name, group in groups.items()}
    return replace(plan, tensors=tied)
