"""Runs segments in ONNX Runtime. An engine has one session for each, whatever the input shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from halfstep.errors import DataError
from halfstep.ir.feeds import format_shape
from halfstep.ir.graph import Graph, Shape
from halfstep.ir.onnx.mapped import in_memory
from halfstep.ir.sizes.arithmetic import is_fixed
from halfstep.layers.kinds import Layer, PluginCall, Segment
from halfstep.layers.tensor import Tensor
from halfstep.ops.onnxruntime.session import Session, subgraph
from halfstep.ops.plugins.calls import PluginCaller
from halfstep.ops.shapes import declared_shapes
from halfstep.ops.types import PartialShape

SegmentCall = Callable[[Sequence[Any]], list[Any]]


def check_result(tensor: Tensor, result: Any, shape: Shape) -> None:
    if tuple(result.shape) != shape:
        raise DataError(
            f"Tensor {tensor.name!r} came out as {format_shape(result.shape)}, where the model's types say "
            f"{format_shape(shape)}. Export the model again."
        )


class Segments:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._sessions: WeakKeyDictionary[Graph, dict[tuple, Session]] = WeakKeyDictionary()
        self._shapes: WeakKeyDictionary[Graph, dict[str, PartialShape | None]] = WeakKeyDictionary()

    def call_for(self, layer: Layer) -> SegmentCall:
        """A function from the layer's inputs to its outputs."""
        segment = layer.core
        assert isinstance(segment, Segment)
        if isinstance(segment, PluginCall):
            return PluginCaller(segment.nodes[0])

        # Where the types are known, an operator that nothing can run is an error now and not at the first call.
        is_typed = not any(tensor.dtype == object for tensor in layer.inputs)
        session = self._session(segment, layer.inputs) if is_typed else None
        plain = session if session and session.takes_as_given(segment.input_names) else None
        shaped = [(at, each) for at, each in enumerate(layer.outputs) if not each.opaque and is_fixed(*each.shape)]

        def call(inputs: Sequence[Any]) -> list[Any]:
            if plain:
                results = plain.run_as_given(dict(zip(segment.input_names, map(np.asarray, inputs), strict=False)))
            else:
                feed = dict(zip(segment.input_names, inputs, strict=True))
                results = list(self._session(segment, inputs).run(feed).values())
            for index, tensor in shaped:
                check_result(tensor, results[index], tensor.shape)
            return results

        return call

    def _session(self, segment: Segment, inputs: Sequence[Any]) -> Session:
        graph, key = segment.graph, (segment.nodes, segment.input_names, segment.output_names)
        sessions = self._sessions.setdefault(graph, {})
        if key not in sessions:
            if graph not in self._shapes:
                self._shapes[graph] = declared_shapes(graph)
            dtypes = (getattr(each, "dtype", np.dtype(object)) for each in inputs)
            named = dict(zip(segment.input_names, dtypes, strict=True))
            part = subgraph(graph, segment.nodes, named, segment.output_names, {}, self._shapes[graph])
            is_whole_model = len(segment.nodes) == len(graph.nodes) and graph.header.opset is not None
            part = replace(part, constants={name: in_memory(value) for name, value in part.constants.items()})
            sessions[key] = Session(part, threads=self._threads, fuse_quantised=False, spin=is_whole_model)
        return sessions[key]
