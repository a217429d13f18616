"""The one way to write new nodes and constants, under names that clash with none of a graph's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from halfstep.ir.graph import Attribute, Graph, Node
from halfstep.ir.structure import Names


class GraphWriter:
    """Starts with a graph's constants and none of its nodes: each is kept, changed or replaced in turn."""

    def __init__(self, original: Graph, reserved: Iterable[str] = ()) -> None:
        self.original = original
        self.nodes: list[Node] = []
        self.constants = dict(original.constants)
        self.origins: tuple[str, ...] = ()
        """The user's nodes that inserted nodes stand for."""
        names = Names([*original.tensor_names, *(node.name for node in original.nodes), *reserved])
        self.fresh = self.fresh_node_name = names.fresh
        self._versions: dict[str, list[str]] = {}

    def new_constant(self, hint: str, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = self.fresh(hint)
        self.constants[name] = np.asarray(value, dtype)
        return name

    def constant(self, hint: str, value: np.ndarray | np.generic) -> str:
        """Equal values under one hint are stored once, so weights that layers share stay shared."""
        versions = self._versions.setdefault(hint, [])
        for name in versions:
            if self.constants[name].dtype == value.dtype and np.array_equal(self.constants[name], value):
                return name
        versions.append(self.new_constant(hint, value))
        return versions[-1]

    def keep(self, node: Node) -> None:
        self.nodes.append(node)

    def insert(self, op: str, hint: str, /, *inputs: str, **attributes: Attribute) -> str:
        """Add a node whose one output has the node's name, and return that name."""
        name = self.fresh(hint)
        self.keep(Node(op, name, inputs, (name,), attributes, origins=self.origins))
        return name

    def part_of(self, origin: Node, op: str, /, *inputs: str, **attributes: Attribute) -> Node:
        """A node with one new output that does part of `origin`'s work. It is not yet in the graph."""
        name = self.fresh_node_name(f"{origin.name}/{op}")
        return Node(op, name, inputs, (self.fresh(f"{name}_output"),), attributes, origins=origin.user_names)

    def follow_with(self, op: str, label: str, /, *operands: str | np.ndarray, **attributes: Attribute) -> None:
        """Pass the last node's result through one more node, which takes over the tensor's name."""
        last = self.nodes.pop()
        hint = f"{last.outputs[0]}/{label}"
        before = self.fresh(f"{last.outputs[0]}/before_{label}")
        names = [each if isinstance(each, str) else self.constant(f"{hint}/value", each) for each in operands]
        self.keep(replace(last, outputs=(before,)))
        self.keep(Node(op, self.fresh(hint), (before, *names), last.outputs, attributes, origins=self.origins))

    @contextmanager
    def scope(self) -> Iterator[list[Node]]:
        """Collects the nodes written inside apart from the rest, as a subgraph's are."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def graph(self) -> Graph:
        return replace(self.original, nodes=tuple(self.nodes), constants=self.constants)

    def finish(self) -> Graph:
        """The graph, without the constants that nothing reads."""
        read = {name for node in self.nodes for name in node.reads} | self.original.output_names
        return replace(self.graph(), constants={name: value for name, value in self.constants.items() if name in read})
