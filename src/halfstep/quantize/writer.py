"""Collects the nodes and constants of a rewritten graph, under names that clash with none of the user's."""

from dataclasses import replace
from typing import Any

import numpy as np

from halfstep.ir.graph import Graph, Node
from halfstep.ir.structure import Names


class GraphWriter:
    def __init__(self, original: Graph) -> None:
        self._original = original
        self._nodes: list[Node] = []
        self._constants = dict(original.constants)
        self._versions: dict[str, list[str]] = {}
        names = [*original.constants, *original.producers, *(each.name for each in original.inputs + original.nodes)]
        self.fresh = Names(names).fresh

    def constant(self, hint: str, value: np.ndarray | np.generic) -> str:
        """Equal values under one hint are stored once, so weights that layers share stay shared."""
        array = np.asarray(value)
        versions = self._versions.setdefault(hint, [])
        for name in versions:
            if self._constants[name].dtype == array.dtype and np.array_equal(self._constants[name], array):
                return name
        versions.append(self.fresh(hint))
        self._constants[versions[-1]] = array
        return versions[-1]

    def insert(self, op: str, hint: str, *inputs: str, **attributes: Any) -> str:
        """Add a node that stands for none of the user's, and return its output."""
        name = self.fresh(hint)
        self._nodes.append(Node(op, name, inputs, (name,), attributes, origins=()))
        return name

    def keep(self, node: Node) -> None:
        self._nodes.append(node)

    def follow_with(self, op: str, label: str, *operands: str | np.ndarray, **attributes: Any) -> None:
        """Pass the last node's result through one more node, which takes over the tensor's name."""
        last = self._nodes.pop()
        hint = f"{last.outputs[0]}/{label}"
        before = self.fresh(f"{last.outputs[0]}/before_{label}")
        names = [each if isinstance(each, str) else self.constant(f"{hint}/value", each) for each in operands]
        self._nodes.append(replace(last, outputs=(before,)))
        self._nodes.append(Node(op, self.fresh(hint), (before, *names), last.outputs, attributes, origins=()))

    def finish(self) -> Graph:
        read = {name for node in self._nodes for name in node.reads} | {spec.name for spec in self._original.outputs}
        constants = {name: value for name, value in self._constants.items() if name in read}
        return replace(self._original, nodes=tuple(self._nodes), constants=constants)
