"""A graph as steps. They hand each other tensors by name."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfstep.ir.graph import Graph, Node


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes whose sizes all follow from what the region is given. Its graph has an input for each of these."""

    graph: Graph
    arrays: tuple[str, ...]
    shapes: Mapping[str, str]
    """The tensors of which it reads only the shape. Each has its own name, or that of a vector that holds its shape."""
    sizes: tuple[str, ...]
    """The short tensors whose values are free dimensions to it."""

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.arrays, *self.shapes.values(), *self.sizes)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.graph.outputs)


@dataclass(frozen=True, eq=False)
class Control:
    """An If, Loop or Scan. A body's inputs are its own, and then those of the node's captures that it reads."""

    node: Node
    bodies: Mapping[str, "Flow"]

    @property
    def reads(self) -> tuple[str, ...]:
        return self.node.reads

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.node.outputs


@dataclass(frozen=True, eq=False)
class Flow:
    graph: Graph
    steps: tuple[Region | Control, ...]
    results: tuple[str, ...]
    """The tensor that each of the graph's outputs is. It may be an input or a constant."""
