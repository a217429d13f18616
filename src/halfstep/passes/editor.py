"""Rewrite a graph by rules, in time linear in its size."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from halfstep.ir.graph import Attribute, Graph, Node
from halfstep.ir.nibbles import Nibbles
from halfstep.ir.onnx.bodies import all_tensor_names
from halfstep.ir.structure import Names, without_dead_nodes
from halfstep.ir.tensors import onnx_type
from halfstep.ir.writer import GraphWriter
from halfstep.ops.plugins.plugin import plugin_of
from halfstep.ops.shapes import Walk
from halfstep.ops.types import InvalidNodeError, MisfitError

# Folding may grow the file by this much for each node. What is larger is worked out when the engine is loaded.
_MAX_GROWTH_BYTES = 1 << 16
_END = np.iinfo(np.int64).max

Rule = Callable[["Editor", Node], Sequence[Node] | None]
"""Returns nodes that compute the given node's outputs, or None to leave it alone."""


class Editor(GraphWriter):
    """A rule sees the graph above its node as already rewritten. Nodes that lose their last reader go at once, and
    their names join the `origins` of the node that replaced them."""

    def __init__(self, graph: Graph) -> None:
        graph = without_dead_nodes(graph)
        super().__init__(graph)
        self.nodes = list(graph.nodes)
        self.fresh = Names(all_tensor_names(graph)).fresh
        self.fresh_node_name = Names(node.name for node in graph.nodes).fresh
        self._producers: dict[str, Node] = {}
        self._dropped: set[Node] = set()
        self._aliases: dict[str, str] = {}
        self._absorbed: dict[str, list[str]] = {}
        self._pinned = graph.output_names | {name for node in graph.nodes for name in node.captures}
        self._readers = Counter(name for node in graph.nodes for name in node.reads)
        self._readers.update(spec.name for spec in graph.outputs)
        self.opset = graph.opsets[""]
        self.known = Walk(graph, {})

    def apply(self, rule: Rule, domains: Collection[str] = ("",)) -> None:
        """Offer the rule each valid node of those domains, in order, but for those that a Python plugin runs."""
        nodes = self._remaining()
        self.nodes, self._producers, self._dropped = [], {}, set()
        for original in nodes:
            node = original.reading(self._aliases)
            is_valid = self.learn(node)
            replacement = rule(self, node) if is_valid and node.domain in domains and not plugin_of(node) else None
            if replacement is None:
                self.keep(node)
            else:
                self._replace(node, replacement)

    def finish(self) -> Graph:
        nodes = []
        for node in self._remaining():
            origins = tuple(dict.fromkeys((*node.user_names, *self._absorbed.get(node.name, ()))))
            nodes.append(node if origins == node.user_names else replace(node, origins=origins))
        return without_dead_nodes(replace(self.graph(), nodes=tuple(nodes)))

    def producer(self, tensor: str, *ops: str) -> Node | None:
        """The node that makes a tensor, if it is one of the standard operators `ops`, or if none is named."""
        node = self._producers.get(tensor)
        return node if node and (not ops or (node.op in ops and not node.domain)) else None

    def sole_producer(self, tensor: str, *ops: str) -> Node | None:
        """As `producer`, if the tensor is read just once and the node makes nothing else that is."""
        node = self.producer(tensor, *ops)
        return node if node and sum(self._readers[name] for name in node.outputs) == 1 else None

    def is_read(self, tensor: str) -> bool:
        return self._readers[tensor] > 0

    def is_pinned(self, tensor: str) -> bool:
        """Whether the tensor's name must stay, as an output's or one that a subgraph reads."""
        return tensor in self._pinned

    def dtype(self, tensor: str) -> np.dtype | None:
        return self.known.types[tensor].dtype if tensor in self.known.types else None

    def rank(self, tensor: str) -> int | None:
        shape = self.known.shape(tensor)
        return None if shape is None else len(shape)

    def scalar(self, tensor: str) -> float | None:
        value = self.constants.get(tensor)
        return float(value.item()) if value is not None and value.size == 1 and value.dtype.kind in "fiub" else None

    def new_constant(self, hint: str, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = self.fresh(hint)
        is_packed = isinstance(value, Nibbles)
        self.constants[name] = cast(np.ndarray, value) if is_packed else np.asarray(value, dtype, order="C")
        self.known.set_value(name, self.constants[name])
        return name

    def keep(self, node: Node) -> None:
        self._producers.update((name, node) for name in node.outputs if name)
        super().keep(node)

    def alias(self, node: Node, sources: Sequence[str]) -> list[Node]:
        """Have the readers of a node's outputs read `sources` instead. The result is the node's replacement."""
        for name, source in zip(node.outputs, sources, strict=False):
            if name:
                self._aliases[name] = source
                self._readers[source] += self._readers.pop(name, 0)
        if survivor := self.producer(sources[0]):
            self._absorb(survivor, [node])
        return []

    def learn(self, node: Node) -> bool:
        """Infers its types, and says whether that worked.

        A node that fails here is left for `infer` to report, once the inputs' shapes are known.
        """
        if any(name in self.known.values for name in node.outputs):
            return True
        with suppress(MisfitError, InvalidNodeError):
            self.known.visit(node, _MAX_GROWTH_BYTES)
            return True
        return False

    def _remaining(self) -> list[Node]:
        return [node for node in self.nodes if node not in self._dropped]

    def _replace(self, old: Node, new: Sequence[Node]) -> None:
        self._readers.update(name for node in new for name in node.reads)
        gone = self._release(old)
        if new:
            self._absorb(next((node for node in new if node.name == old.name), new[-1]), reversed(gone))
        for node in new:
            self.learn(node)
            self.keep(node)

    def _absorb(self, survivor: Node, gone: Iterable[Node]) -> None:
        names = self._absorbed.setdefault(survivor.name, [])
        for node in gone:
            names += node.user_names
            if node.name != survivor.name:
                names += self._absorbed.pop(node.name, ())

    def _release(self, first: Node) -> list[Node]:
        """Drop what only `first` read, and return every node that goes."""
        gone = [first]
        for node in gone:
            for name in node.reads:
                self._readers[name] -= 1
                if self._readers[name] == 0:
                    self.constants.pop(name, None)
                    self.known.values.pop(name, None)
                    if (source := self.producer(name)) and not any(map(self.is_read, source.outputs)):
                        self._dropped.add(source)
                        for output in source.outputs:
                            self._producers.pop(output, None)
                        gone.append(source)
        return gone


class Steps:
    """The nodes that replace one node, written one after the other."""

    def __init__(self, editor: Editor, origin: Node) -> None:
        self._editor, self._origin = editor, origin
        self._nodes: list[Node] = []

    def add(self, op: str, *inputs: str, **attributes: Attribute) -> str:
        self._nodes.append(self._editor.part_of(self._origin, op, *inputs, **attributes))
        return self._nodes[-1].outputs[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None) -> str:
        return self._editor.new_constant(f"{self._origin.name}/constant", value, dtype)

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def cast(self, tensor: str, dtype: DTypeLike | None) -> str:
        return self.add("Cast", tensor, to=onnx_type(np.dtype(dtype)))

    def unsqueeze(self, tensor: str, *axes: int) -> str:
        return self.add("Unsqueeze", tensor, self.integers(*axes))

    def size(self, tensor: str, axis: int) -> str:
        """As a vector of one element."""
        return self.add("Shape", tensor, start=axis, **({} if axis == -1 else {"end": axis + 1}))

    def count_to(self, size: str) -> str:
        """The numbers from 0 up to a size, which has one element."""
        limit = self.add("Reshape", size, self.integers())
        return self.add("Range", self.constant(0, np.int64), limit, self.constant(1, np.int64))

    def slice(self, tensor: str, axis: int, start: int | str, end: int | str = _END, step: int = 1) -> str:
        """A bound is a number, or a vector of one element."""
        bounds = (each if isinstance(each, str) else self.integers(each) for each in (start, end, axis, step))
        return self.add("Slice", tensor, *bounds)

    def give(self, position: int, tensor: str) -> None:
        """Make one of the old node's later outputs, if anything reads it."""
        for name in filter(self._editor.is_read, self._origin.outputs[position : position + 1]):
            self.add("Identity", tensor)
            self.rename_last(name)

    def rename_last(self, output: str) -> str:
        self._nodes[-1] = replace(self._nodes[-1], outputs=(output,))
        return output

    def finish(self, main: str | None = None) -> list[Node]:
        """The last step makes the old node's output. The one that makes `main`, or else the last, takes its name."""
        main = main or self._nodes[-1].outputs[0]
        name, origins = self._origin.name, self._origin.origins
        nodes = [replace(node, name=name, origins=origins) if main in node.outputs else node for node in self._nodes]
        return [*nodes[:-1], replace(nodes[-1], outputs=self._origin.outputs[:1])]
