"""Brings up to date a plan of format 1 that was made when the passes still left some of the model's nodes whole."""

from dataclasses import replace

from halfstep.ir.graph import Graph, Node
from halfstep.lowering.flow.open_bodies import bodies_of
from halfstep.quantize.plan import Decision, Plan

_SINCE_REWRITTEN = frozenset(
    (
        *("Attention", "EmbedLayerNormalization", "GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding"),
        *("BatchNormalization", "GatherBlockQuantized", "MatMulNBits"),
    )
)
_FP32 = Decision("fp32")


def enters_bodies(plan: Plan, model: Graph) -> bool:
    return not bodies_of(model).inner.isdisjoint(plan.nodes)


def migrated(plan: Plan, model: Graph) -> Plan:
    """What the plan could not name stays FP32, as it was. Any other misfit is left for the plan's check to report."""
    if not _SINCE_REWRITTEN.isdisjoint(model.header.operators):
        plan = _with_present_nodes(plan, model)
    if enters_bodies(plan, model):
        return plan
    return replace(plan, nodes={**dict.fromkeys(bodies_of(model).inner, _FP32), **plan.nodes})


def _with_present_nodes(plan: Plan, model: Graph) -> Plan:
    """A digest of the weights cannot be checked once their nodes have been rewritten."""
    known = {node.name for node in bodies_of(model).graph_of(model).nodes}
    origins = {name for node in model.nodes for name in node.user_names}

    def is_part(name: str) -> bool:
        return name in origins or name.rpartition("/")[0] in origins

    def was_planned(node: Node) -> bool:
        return not plan.nodes.keys().isdisjoint(node.user_names)

    added = {node.name: _FP32 for node in model.nodes if node.name not in plan.nodes and was_planned(node)}
    kept = {name: decision for name, decision in plan.nodes.items() if name in known or not is_part(name)}
    return replace(plan, nodes=kept | added, weights=None) if added or len(kept) < len(plan.nodes) else plan
