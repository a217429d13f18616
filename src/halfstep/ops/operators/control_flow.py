"""If, Loop and Scan, and the two nodes between which the planner sees a body as part of the outer graph."""

from halfstep.ir.graph import Node
from halfstep.ops.op import Op
from halfstep.ops.types import OnnxRule, PartialType, Types, Values

DOMAIN, ENTER, LEAVE = "halfstep", "EnterBody", "LeaveBodies"
"""They are in no engine. `owner` is the model's operator. `sources` has the input that each output is like. `axes`
has, for each, the axis that a step takes from it or stacks it along, counted from 1 or from -1, or else 0."""


def _passed_types(node: Node, types: Types, values: Values, onnx_rule: OnnxRule) -> Types:
    """As if every step had the first one's shapes, and there were two steps."""

    def passed(known: PartialType | None, axis: int) -> PartialType | None:
        if known is None or known.shape is None or not axis:
            return known
        shape, is_stacked = list(known.shape), node.op == LEAVE
        place = (axis - (axis > 0)) % max(len(shape) + is_stacked, 1)
        shape[place : place + (not is_stacked)] = [2] * is_stacked
        return PartialType(known.dtype, tuple(shape))

    return [
        passed(types[at], axis) for at, axis in zip(node.attributes["sources"], node.attributes["axes"], strict=True)
    ]


OPS = [
    *(Op(name, has_bodies=True) for name in ("If", "Loop", "Scan", "SequenceMap")),
    *(Op(f"{DOMAIN}::{name}", type_rule=_passed_types, sized_by="shapes") for name in (ENTER, LEAVE)),
]
