"""Finds the products that only add up a normalisation's statistic, such as a mean square written as a MatMul."""

from collections.abc import Iterator, Mapping

from halfstep.ir.graph import Graph, Node
from halfstep.quantize.planning.roles import Role

_LONGEST_PATH = 8
_SUMS = frozenset(("Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Cast", "ReduceSum", "ReduceMean"))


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
