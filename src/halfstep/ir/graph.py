"""The form in which a model travels between stages: ONNX's meaning, with weights as NumPy arrays.

Nothing edits a graph in place, so the candidates built from one model share its weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto

from halfstep.ir.lazy import cached_property
from halfstep.ir.plugins import Plugins

OPSET = 21
"""That of every prepared graph."""
Shape = tuple[int, ...]
"""From inference to a program, a term of `ir/sizes` may stand in for any size."""
Feed = Mapping[str, np.ndarray]
Attribute = int | float | str | np.ndarray | GraphProto | Sequence["Attribute"]


class ValueRange(NamedTuple):
    """The sizes that a shape tensor may hold, element by element."""

    least: Shape
    usual: Shape
    most: Shape


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a size or the name of a free one; `shape` is None if the rank is unknown."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    min_shape: Shape | None = None
    max_shape: Shape | None = None
    onnx_type: bytes | None = field(default=None, repr=False)
    """For a sequence, map or optional, whose `dtype` is object: its serialised `TypeProto`. Empty if not known."""
    value_range: ValueRange | None = field(default=None, repr=False)
    """For an input that holds sizes, if the engine was built with a profile for them."""
    fed_by: str = field(default="", repr=False)
    """For an input that `--state` names: the output that feeds it in the next call."""


@dataclass(frozen=True, eq=False)
class Node:
    """An absent optional input or output is ""."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Each is an `Attribute` of the kind that the operator's schema gives it, which is checked on loading."""
    domain: str = ""
    captures: tuple[str, ...] = ()
    """Outer tensors that the node's subgraphs read."""
    origins: tuple[str, ...] | None = None
    """The user's nodes that this one stands for: None for just itself, empty for a node that a plan inserted."""
    plugins: Plugins | None = field(default=None, repr=False)
    """Those that its model was read with, if it or a node in its bodies may use one."""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs + self.captures if name)

    @property
    def bodies(self) -> dict[str, GraphProto]:
        """The subgraphs of an If, Loop or Scan, by attribute."""
        return {key: value for key, value in self.attributes.items() if isinstance(value, GraphProto)}

    def padded_inputs(self, count: int) -> tuple[str, ...]:
        """The first `count` inputs, with "" for each that is left off the end."""
        return (*self.inputs, *[""] * count)[:count]

    def reading(self, renamed: Mapping[str, str]) -> "Node":
        """With those inputs renamed. It is this very node if it has none of them."""
        if renamed.keys().isdisjoint(self.inputs):
            return self
        return replace(self, inputs=tuple(renamed.get(name, name) for name in self.inputs))

    def writing(self, renamed: Mapping[str, str]) -> "Node":
        """With those outputs renamed."""
        return replace(self, outputs=tuple(renamed.get(name, name) for name in self.outputs))

    def with_attributes(self, **changes: Attribute | None) -> "Node":
        """An attribute that is given as None is removed."""
        merged = {**self.attributes, **changes}
        return replace(self, attributes={key: value for key, value in merged.items() if value is not None})

    @property
    def user_names(self) -> tuple[str, ...]:
        return (self.name,) if self.origins is None else self.origins


@dataclass(frozen=True)
class Header:
    """What the user's model says of itself, and how it was written."""

    properties: Mapping[str, str] = field(default_factory=dict)
    """Its `metadata_props`."""
    doc_string: str = ""
    domain: str = ""
    model_version: int = 0
    graph_name: str = "main"
    graph_doc_string: str = ""
    opset: int | None = None
    """None for an engine that does not record it."""
    operators: tuple[str, ...] = ()
    inputs_with_defaults: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in topological order and have unique names."""

    nodes: tuple[Node, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: Mapping[str, np.ndarray]
    opsets: Mapping[str, int]
    defaults: tuple[TensorSpec, ...] = ()
    """Inputs that a feed may leave out. They are not among `inputs`, and their values are among `constants`."""
    header: Header = field(default_factory=Header)

    @property
    def tensor_names(self) -> set[str]:
        return {*self.constants, *self.producers, *(spec.name for spec in self.inputs)}

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.outputs)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers.setdefault(name, []).append(node)
        return readers
