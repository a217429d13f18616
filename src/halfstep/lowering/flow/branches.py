"""An If whose condition follows from sizes is replaced by the branch that it takes, under a guard."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from halfstep.ir.graph import OPSET, Graph, Node, Shape
from halfstep.ir.lazy import cached_property
from halfstep.ir.onnx.bodies import all_tensor_names, branch_taken, inlined_branch
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.ir.sizes.terms import Term, hint_of
from halfstep.ir.structure import Names
from halfstep.ops.shapes import Walk, infer

Choices = tuple[tuple[Node, str], ...]


class SizedBranches:
    """Each set of choices gives one graph, so the programs that make the same choices share what is derived from it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._has_ifs = graph.opsets.get("", OPSET) >= OPSET and any(node.op == "If" for node in graph.nodes)
        self._branches: dict[tuple[Node, str], Graph] = {}
        self._graphs: dict[Choices, Graph] = {(): graph}

    def graph_at(self, shapes: Mapping[str, Shape]) -> Graph:
        """`shapes` may have terms."""
        if not self._has_ifs:
            return self._graph
        nodes, choices = self._walk({name: tuple(map(hint_of, shape)) for name, shape in shapes.items()})
        if choices not in self._graphs:
            constants = {name: value for each in choices for name, value in self._branches[each].constants.items()}
            self._graphs[choices] = replace(self._graph, nodes=nodes, constants={**self._graph.constants, **constants})
        if choices and not all(is_fixed(*shape) for shape in shapes.values()):
            _guard(self._graphs[choices], shapes, choices)
        return self._graphs[choices]

    @cached_property
    def _names(self) -> tuple[Names, Names]:
        return Names(all_tensor_names(self._graph)), Names(node.name for node in self._graph.nodes)

    def _walk(self, shapes: Mapping[str, Shape]) -> tuple[tuple[Node, ...], Choices]:
        walk, waiting, nodes, choices = Walk(self._graph, shapes), [*reversed(self._graph.nodes)], [], []
        while waiting:
            node = waiting.pop()
            if key := branch_taken(node, walk.values.get(node.inputs[0]) if node.inputs else None):
                branch = self._branch(node, key)
                for name, value in branch.constants.items():
                    walk.set_value(name, value)
                waiting += reversed(branch.nodes)
                choices.append((node, key))
            else:
                nodes.append(node)
                with suppress(ValueError):  # Lowering reports a node that does not fit.
                    walk.visit_whole(node)
        return tuple(nodes), tuple(choices)

    def _branch(self, node: Node, key: str) -> Graph:
        if (node, key) not in self._branches:
            tensors, nodes = self._names
            self._branches[node, key] = inlined_branch(node, key, self._graph.opsets, tensors.fresh, nodes.fresh)
        return self._branches[node, key]


def _guard(graph: Graph, shapes: Mapping[str, Shape], choices: Choices) -> None:
    """The graph still has the nodes that compute the conditions. One that is no term holds every size."""
    inferred = infer(graph, shapes)
    for node, _ in choices:
        if (condition := inferred.size_values.get(node.inputs[0])) is not None:
            bool(condition if isinstance(condition, Term) else condition.item())
        elif node.inputs[0] not in inferred.values:
            for size in (size for shape in shapes.values() for size in shape if isinstance(size, Term)):
                size.pinned()
