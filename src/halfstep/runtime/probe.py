"""Runs an engine one layer at a time, with its own fusion and tactics, so that tensors can be read and replaced."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from halfstep.backends.base import Program
from halfstep.backends.executor import read
from halfstep.backends.overflow import overflow_ignored
from halfstep.deadline import check_time
from halfstep.ir.graph import Feed, Graph, Shape, TensorSpec
from halfstep.layers.kinds import Attention, Blocked, Layer, MatMul, Network, Normalization, Remainder, Segment
from halfstep.layers.tensor import F32, Tensor
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine, compiler_of
from halfstep.runtime.file import EngineFile
from halfstep.runtime.flow.remainder import before_remainder
from halfstep.runtime.graph_compiler import GraphCompiler

Stored = Mapping[Tensor, Any]
"""The content of stored tensors, as bytes where they are quantised."""

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class _Step(NamedTuple):
    program: Program
    reads: tuple[Tensor, ...]
    turned: frozenset[Tensor]
    """Images cross the program's edge channels-last, as kernels keep them, which saves two transposes a layer."""


class Probe:
    def __init__(self, engine: Engine | GraphCompiler, shapes: Mapping[str, Shape], joined: bool = True) -> None:
        """Unless `joined`, GEMMs that the engine runs as one are kept apart, so that each has its own result."""
        self._compiler = compiler_of(engine) if isinstance(engine, Engine) else engine
        self.network = self._compiler.lower(shapes, joined)
        parts = {layer: _alone(layer) for layer in self.network.layers}
        tactics = self._compiler.tactics
        self._compiler.backend.precompile((before_remainder(network), tactics) for network, _, _ in parts.values())
        self._steps: dict[Layer, _Step] = {}
        for layer, (network, reads, turned) in parts.items():
            check_time()
            self._steps[layer] = _Step(self._compiler.compile(network), reads, turned)

    def inputs(self, feed: Feed) -> dict[Tensor, Any]:
        return {tensor: feed[tensor.name] for tensor in self.network.inputs}

    def outputs(self, stored: Stored) -> dict[str, Any]:
        return {name: read(tensor, stored) for name, tensor in self.network.outputs.items()}

    def run(self, feed: Feed) -> dict[Tensor, Any]:
        stored = self.inputs(feed)
        for layer in self.network.layers:
            stored |= self.run_layer(layer, stored)
        return stored

    @overflow_ignored()
    def run_layer(self, layer: Layer, stored: Stored) -> dict[Tensor, Any]:
        """An overflow gives its infinity, for the caller to see."""
        check_time()
        program, reads, turned = self._steps[layer]
        results = program.run([stored[t].transpose(_CHANNELS_LAST) if t in turned else stored[t] for t in reads])
        return {
            tensor: result.transpose(_CHANNELS_FIRST) if tensor in turned else result
            for tensor, result in zip(layer.outputs, results.values(), strict=True)
        }

    def outputs_with(self, changes: Stored, stored: Stored) -> dict[str, Any]:
        """The outputs of the run that left `stored`, had some tensors been different. Only what they reach is rerun."""
        changed = dict(changes)
        current = ChainMap(changed, dict(stored))
        for layer in self.network.layers:
            if not changed.keys().isdisjoint(self._steps[layer].reads):
                changed |= {t: result for t, result in self.run_layer(layer, current).items() if t not in changes}
        return self.outputs(current)


def _alone(layer: Layer) -> tuple[Network, tuple[Tensor, ...], frozenset[Tensor]]:
    """A network of this layer, and the rest of its step."""
    reads = tuple(dict.fromkeys(tensor.root for tensor in layer.reads if tensor.value is None))
    by_rows = isinstance(layer.core, Attention | Blocked | MatMul | Normalization | Remainder | Segment)
    turned = frozenset(t for t in reads + layer.outputs if len(t.shape) == 4 and not by_rows)
    given = {t: Tensor(t.name, t.transpose(_CHANNELS_LAST).shape, t.dtype) if t in turned else t for t in reads}

    def rebased(tensor: Tensor) -> Tensor:
        if tensor.root not in turned:
            return tensor
        return reduce(Tensor.viewed, tensor.views, given[tensor.root].transpose(_CHANNELS_FIRST))

    alone = replace(layer, inputs=tuple(map(rebased, layer.inputs)), operands=tuple(map(rebased, layer.operands)))
    outputs = {str(i): t.transpose(_CHANNELS_LAST) if t in turned else t for i, t in enumerate(layer.outputs)}
    return Network(tuple(given.values()), (alone,), outputs, {}), reads, turned


def overwritten(tensor: Tensor, content: np.ndarray, stored: Stored) -> np.ndarray:
    """The content that the tensor's root must have for the tensor, perhaps a view, to hold `content`."""
    source, view = tensor.source, tensor.view
    if source is None or view is None:
        return content
    if view.op == "reshape":
        return overwritten(source, content.reshape(source.shape), stored)
    if view.op == "transpose":
        return overwritten(source, content.transpose(np.argsort(view.detail)), stored)
    assert view.op == "slice", "an expanded tensor cannot be written"
    whole = np.array(read(source, stored))
    view.apply(whole)[...] = content
    return overwritten(source, whole, stored)


def variant(engine: Engine, graph: Graph, precision: str | None = None) -> Engine:
    """Another form of the engine's graph on the same target, untuned. In one precision they share packed weights."""
    original = compiler_of(engine)
    metadata = replace(original.file.metadata, precision=precision or engine.precision)
    backend = original.backend if metadata.precision == engine.precision else None
    return Engine(Compiler(EngineFile(graph, metadata), original.target, backend), None)


def exposing(graph: Graph, tensors: Iterable[str]) -> Graph:
    """The graph with these FP32 tensors as outputs too, so that fusion keeps them."""
    known = {spec.name for spec in graph.outputs}
    added = (TensorSpec(name, F32, None) for name in dict.fromkeys(tensors) if name not in known)
    return replace(graph, outputs=(*graph.outputs, *added))
