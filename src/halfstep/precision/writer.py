"""Collects the nodes and constants of a rewritten graph, under names that clash with none of the user's."""

from dataclasses import replace
from typing import Any

import numpy as np

from halfstep.model.graph import Graph, Node


class GraphWriter:
    def __init__(self, original: Graph) -> None:
        self._original = original
        self._nodes: list[Node] = []
        self._constants = dict(original.constants)
        self._versions: dict[str, list[str]] = {}
        self._taken = {*original.constants, *original.producers}
        self._taken |= {spec.name for spec in original.inputs} | {node.name for node in original.nodes}

    def fresh(self, hint: str) -> str:
        name, number = hint, 1
        while name in self._taken:
            number += 1
            name = f"{hint}_{number}"
        self._taken.add(name)
        return name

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

    def rename_last_output(self, tensor: str) -> None:
        self._nodes[-1] = replace(self._nodes[-1], outputs=(tensor,))

    def finish(self) -> Graph:
        read = {name for node in self._nodes for name in node.reads} | {spec.name for spec in self._original.outputs}
        constants = {name: value for name, value in self._constants.items() if name in read}
        return replace(self._original, nodes=tuple(self._nodes), constants=constants)
