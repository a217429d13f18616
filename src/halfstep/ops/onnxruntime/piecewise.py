"""Runs a graph that has Python plugins, with a session for each run of other nodes between them."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from halfstep.ir.graph import Feed, Graph, Node
from halfstep.ir.onnx.proto import untyped
from halfstep.ops.onnxruntime.stepwise import Stepwise, spec_of
from halfstep.ops.plugins.calls import needs_python

Run = Callable[[Feed], Mapping[str, Any]]


class Piecewise:
    """A piece is opened when it is first reached, as only then are its inputs' types known."""

    def __init__(
        self,
        graph: Graph,
        optimize: bool,
        open_session: Callable[[Graph], Run],
        kind_of: Callable[[Node], object] = needs_python,
    ) -> None:
        """Neighbours of one kind share a piece."""
        self._graph, self._optimize, self._open_session = graph, optimize, open_session
        self.pieces = [tuple(nodes) for _, nodes in groupby(graph.nodes, kind_of)]
        self._last_reads = {name: at for at, nodes in enumerate(self.pieces) for node in nodes for name in node.reads}
        self._last_reads |= dict.fromkeys(graph.output_names, len(self.pieces))
        self._runs: dict[tuple, Run] = {}

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        values = {name: np.asarray(each) if isinstance(each, np.generic) else each for name, each in given.items()}
        for at in range(len(self.pieces)):
            values = self.needed_after(at, {**values, **self.results(at, values)})
        constants = self._graph.constants
        return [values[spec.name] if spec.name in values else constants[spec.name] for spec in self._graph.outputs]

    def results(self, at: int, values: Mapping[str, Any]) -> Mapping[str, Any]:
        feed = {name: values[name] for node in self.pieces[at] for name in node.reads if name in values}
        specs = tuple(spec_of(name, value, np.dtype("f")) for name, value in feed.items())
        if (at, specs) not in self._runs:
            self._runs[at, specs] = self._open(at, specs)
        return self._runs[at, specs](feed)

    def needed_after(self, at: int, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self._last_reads.get(name, 0) > at}

    def close(self, at: int) -> None:
        """A session keeps the memory of its largest run."""
        self._runs = {key: run for key, run in self._runs.items() if key[0] != at}

    def _open(self, at: int, inputs: tuple) -> Run:
        nodes, whole = self.pieces[at], self._graph
        outputs = [name for node in nodes for name in node.outputs if self._last_reads.get(name, 0) > at]
        constants = {name: whole.constants[name] for node in nodes for name in node.reads if name in whole.constants}
        piece = Graph(nodes, inputs, tuple(map(untyped, outputs)), constants, whole.opsets)
        if not needs_python(nodes[0]):
            return self._open_session(piece)
        stepwise = Stepwise(piece, self._optimize)
        return lambda feed: dict(zip(outputs, stepwise.run(feed), strict=True))
