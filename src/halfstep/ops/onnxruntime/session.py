"""Run a graph, or a part of one, in ONNX Runtime, so that no input ends the process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from halfstep.errors import DataError, ModelError
from halfstep.ir.graph import Feed, Graph, Node, TensorSpec
from halfstep.ir.onnx.proto import free_dimension, untyped
from halfstep.ir.structure import without_dead_nodes
from halfstep.ops.onnxruntime.bare_session import BareSession, NodeFailedError, is_foreign
from halfstep.ops.onnxruntime.guards import guarded, is_tripped
from halfstep.ops.onnxruntime.piecewise import Piecewise
from halfstep.ops.onnxruntime.stepwise import Stepwise
from halfstep.ops.plugins.calls import needs_python
from halfstep.ops.shapes import check_namesakes


class Session:
    """`outputs` may name any tensors. Only what they need is run, and only the inputs that they need are read.

    With `fuse_quantised`, the optimiser may merge and move quantisation steps, which changes results and breaks some
    graphs. With the optimiser off, MatMulInteger saturates on CPUs without VNNI. With `spin`, its threads
    wait for work busily for a moment, which would fight ours for the cores if both had work.

    A call in which ONNX Runtime cannot take an empty tensor is run again, one node at a time.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Iterable[str] | None = None,
        threads: int | None = None,
        optimize: bool = True,
        fuse_quantised: bool = True,
        spin: bool = False,
    ) -> None:
        self._outputs = list(dict.fromkeys((spec.name for spec in graph.outputs) if outputs is None else outputs))
        graph = _cut(graph, self._outputs)
        self._graph, self._inputs = graph, graph.inputs
        self._stepwise = Stepwise(graph, optimize)
        self._whole: BareSession | None = None
        self._pieces: Piecewise | None = None
        if any(map(needs_python, graph.nodes)):
            self._pieces = Piecewise(
                graph, optimize, lambda piece: Session(piece, None, threads, optimize, fuse_quantised).run
            )
        elif self._outputs:
            safe, block_channels = guarded(graph)
            try:
                self._whole = BareSession(safe, threads, optimize, fuse_quantised, spin, block_channels)
            except ModelError as error:
                if not is_tripped(error):  # By a tensor that is always empty.
                    raise

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        """A sequence is a list, a map a dict and an absent optional None."""
        try:
            given = {spec.name: feed[spec.name] for spec in self._inputs}
        except KeyError as missing:
            raise DataError(f"Input {missing} is missing.") from None
        check_namesakes(self._graph, {name: each.shape for name, each in given.items() if isinstance(each, np.ndarray)})
        try:
            results: list[Any] = (self._whole or self._pieces or self._stepwise).run(given)
        except NodeFailedError as error:
            if self._pieces:
                raise
            results = self._stepwise.run(given, error)
        return dict(zip(self._outputs, results, strict=True))

    def takes_as_given(self, names: Sequence[str]) -> bool:
        """Whether these are just the inputs that it reads, and all are of types that NumPy itself has."""
        return {spec.name for spec in self._inputs if not is_foreign(spec.dtype)} == set(names)

    def run_as_given(self, given: Feed) -> list[Any]:
        """The outputs in order, with no work spent on the inputs."""
        try:
            return self._whole.run_as_given(given) if self._whole else (self._pieces or self._stepwise).run(given)
        except NodeFailedError as error:
            if self._pieces:
                raise
            return self._stepwise.run(given, error)


def subgraph(
    graph: Graph,
    nodes: Iterable[Node],
    inputs: Mapping[str, np.dtype],
    outputs: Iterable[str],
    values: Mapping[str, np.ndarray],
    shapes: Mapping[str, Sequence[int | None] | None] | None = None,
) -> Graph:
    """`nodes`, in order, as a graph. What they read beside `inputs` comes from `values`.

    It takes any shapes, but for what `shapes` fixes. Some operators cannot be loaded unless their ranks are known.
    """
    nodes, outputs = tuple(nodes), tuple(outputs)
    made = {*inputs, *(name for node in nodes for name in node.outputs)}
    read = [name for name in (*(name for node in nodes for name in node.reads), *outputs) if name not in made]
    constants = {name: values[name] if name in values else graph.constants[name] for name in read}
    containers = {spec.name: spec for spec in graph.inputs if spec.onnx_type}

    def spec(name: str, dtype: np.dtype) -> TensorSpec:
        if (shape := (shapes or {}).get(name)) is None:
            return TensorSpec(name, dtype, None)
        sizes = (free_dimension(name, axis) if size is None else size for axis, size in enumerate(shape))
        return TensorSpec(name, dtype, tuple(sizes))

    specs = tuple(containers.get(name) or spec(name, np.dtype(dtype)) for name, dtype in inputs.items())
    return Graph(nodes, specs, tuple(map(untyped, outputs)), constants, graph.opsets)


@cache
def known_operators() -> frozenset[tuple[str, str]]:
    """The domain and name of each operator that ONNX Runtime defines."""
    from onnxruntime.capi import onnxruntime_pybind11_state as bindings

    return frozenset((schema.domain, schema.name) for schema in bindings.get_all_operator_schema())


def _cut(graph: Graph, outputs: Sequence[str]) -> Graph:
    inputs = {spec.name: spec for spec in graph.inputs}
    for name in outputs:
        if name not in graph.producers and name not in graph.constants and name not in inputs:
            raise ModelError(f"The model has no tensor named {name!r}.")
    graph = without_dead_nodes(replace(graph, outputs=tuple(inputs.get(name) or untyped(name) for name in outputs)))
    needed = {*graph.consumers, *outputs}
    return replace(graph, inputs=tuple(spec for spec in graph.inputs if spec.name in needed))
