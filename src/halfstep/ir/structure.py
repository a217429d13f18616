"""What makes a list of nodes a graph: unique names, one source for each tensor, an order, and nothing dead."""

import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from halfstep.errors import ModelError
from halfstep.ir.graph import Graph, Node
from halfstep.ir.onnx.nodes import describe


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


def name_nodes(nodes: Sequence[Node]) -> list[Node]:
    """An unnamed node is called after its operator and its place in the file, so the name is the same every time."""
    names = Names(node.name for node in nodes)
    seen = {""}
    named = []
    for index, node in enumerate(nodes):
        if node.name in seen:
            node = replace(node, name=names.fresh(node.name or f"{node.op}_{index}"))
        seen.add(node.name)
        named.append(node)
    return named


def sort_nodes(nodes: Sequence[Node], given: Collection[str], outputs: Iterable[str]) -> tuple[Node, ...]:
    """Topological order, as close to the present one as can be. `given` names the inputs and constants."""
    sources = _sources(nodes, given)
    for name in outputs:
        if name not in sources and name not in given:
            raise ModelError(f"Nothing in the model computes its output {name!r}. Export it again.")
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in sources:
                readers[sources[name]].append(index)
                waiting[index] += 1
            elif name not in given:
                raise ModelError(f"Node {describe(node)} reads {name!r}, which nothing makes. Export the model again.")
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        culprit = _node_on_cycle(nodes, sources, waiting)
        raise ModelError(f"The graph has a cycle through node {describe(culprit)}. Export the model again.")
    return tuple(order)


def downstream(nodes: Iterable[Node], sources: Iterable[str]) -> set[str]:
    """The sources, and the tensors that the nodes compute from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
    return reached


def live_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[Node, ...]:
    """The nodes that the outputs need."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            live.append(node)
    return tuple(reversed(live))


def without_dead_nodes(graph: Graph) -> Graph:
    """Only the nodes and constants that the outputs need."""
    nodes = live_nodes(graph.nodes, graph.output_names)
    needed = graph.output_names.union(*(node.reads for node in nodes))
    constants = {name: value for name, value in graph.constants.items() if name in needed}
    return replace(graph, nodes=nodes, constants=constants)


def _sources(nodes: Sequence[Node], given: Collection[str]) -> dict[str, int]:
    sources: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in sources or name in given:
                raise ModelError(
                    f"Node {describe(node)} writes {name!r}, which already exists. Export the model again."
                )
            sources[name] = index
    return sources


def _node_on_cycle(nodes: Sequence[Node], sources: dict[str, int], waiting: Sequence[int]) -> Node:
    index = next(index for index, count in enumerate(waiting) if count)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = next(sources[name] for name in nodes[index].reads if name in sources and waiting[sources[name]])
    return nodes[index]
