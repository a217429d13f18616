"""Tries each of B's roundings alone in A, to learn which of them the outputs cannot bear."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time
from halfstep.diagnose.diff.causes import RoundingStatistics
from halfstep.diagnose.diff.error_sums import OutputSquares, channel_axis
from halfstep.diagnose.diff.layers import outputs_with
from halfstep.diagnose.diff.rounding import Rounding
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.writer import GraphWriter
from halfstep.layers.tensor import F32
from halfstep.ops.shapes import declared_shapes, infer
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import Probe, Stored, exposing, variant


@dataclass(frozen=True, eq=False)
class Ablation:
    rounding: Rounding
    statistics: RoundingStatistics
    output_errors: OutputSquares
    clipping_errors: OutputSquares
    """The same if values were only clipped to the scale's range, and not rounded."""


def try_roundings(a: Engine, roundings: Sequence[Rounding], dataset: Dataset, batch: int | None) -> list[Ablation]:
    graph = file_of(a).graph
    declared = declared_shapes(graph) if roundings else {}
    ablations = [
        Ablation(
            each,
            RoundingStatistics(each, _channel_axes(graph, each.tensor, declared.get(each.tensor))),
            OutputSquares(a.outputs),
            OutputSquares(a.outputs),
        )
        for each in roundings
    ]
    model: _OffsetModel | None = None
    batches = dataset.batches(batch) if roundings else ()
    for samples in progress.track(batches, "Finding causes", len(dataset), lambda each: each.count):
        check_time()
        feed = samples.feed
        shapes = {name: np.shape(value) for name, value in feed.items()}
        if model is None or model.shapes != shapes:
            model = _OffsetModel(a, [each.tensor for each in roundings], shapes)
        with np.errstate(all="ignore"):
            model.measure(check_feed(a.inputs, feed), ablations)
    return ablations


def _channel_axes(graph: Graph, tensor: str, declared: Sequence[object] | None) -> list[int]:
    """Where no node tells, a rank of 3 may have them on either axis, if its size is fixed."""
    if axis := channel_axis(graph, tensor):
        return [axis]
    return [axis for axis in (1, 2) if isinstance(declared[axis], int)] if declared and len(declared) == 3 else [1]


class _OffsetModel:
    """A, with an extra input added to each tensor under test. Fusion would otherwise hide most of them."""

    def __init__(self, a: Engine, tensors: Sequence[str], shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        graph = file_of(a).graph
        types = infer(graph, shapes).types
        self._sizes = {name: types[name].shape for name in tensors}
        graph, self._offsets, self._results = _with_offsets(graph, self._sizes)
        offset_shapes = {self._offsets[name]: shape for name, shape in self._sizes.items()}
        self._probe = Probe(variant(a, exposing(graph, self._results.values())), {**shapes, **offset_shapes})
        self._inputs = {tensor.name: tensor for tensor in self._probe.network.inputs}

    def measure(self, feed: Feed, ablations: Iterable[Ablation]) -> None:
        zeros = {self._offsets[name]: np.zeros(shape, F32) for name, shape in self._sizes.items()}
        stored = self._probe.run({**feed, **zeros})
        clean = self._probe.outputs(stored)
        for each in ablations:
            name = each.rounding.tensor
            values = np.asarray(clean[self._results[name]])
            rounded = each.rounding.apply(values)
            each.statistics.add(values, rounded)
            each.output_errors.add(clean, self._outputs_with(name, values, rounded, stored))
            clipped = values if each.rounding.scale is None else each.rounding.clip(values)
            each.clipping_errors.add(clean, self._outputs_with(name, values, clipped, stored))

    def _outputs_with(self, tensor: str, values: np.ndarray, changed: np.ndarray, stored: Stored) -> Feed:
        offset = np.where(np.isfinite(values), changed - values, 0).astype(F32)
        return outputs_with(self._probe, {self._inputs[self._offsets[tensor]]: offset}, stored)


def _with_offsets(graph: Graph, sizes: Mapping[str, Shape]) -> tuple[Graph, dict[str, str], dict[str, str]]:
    """The graph, and for each tensor the names of its offset and of the sum that its readers now get."""
    writer = GraphWriter(graph)
    offsets = {name: writer.fresh(f"{name}/offset") for name in sizes}
    inputs = [name for name in sizes if name not in graph.producers]
    given = {name: writer.insert("Add", f"{name}/tried", name, offsets[name]) for name in inputs}
    for node in graph.nodes:
        plain = {name: writer.fresh(f"{name}/plain") for name in node.outputs if name in sizes}
        writer.keep(node.reading(given).writing(plain))
        for name in plain:
            writer.keep(Node("Add", writer.fresh(f"{name}/tried"), (plain[name], offsets[name]), (name,), origins=()))
    specs = tuple(TensorSpec(offsets[name], F32, shape) for name, shape in sizes.items())
    results = {name: given.get(name, name) for name in sizes}
    return replace(writer.graph(), inputs=graph.inputs + specs), offsets, results
