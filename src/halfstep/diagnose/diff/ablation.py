"""Tries each of B's roundings alone in A, to learn which of them the outputs cannot bear."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time
from halfstep.diagnose.diff.channels import channel_axis
from halfstep.diagnose.diff.damage import Damage
from halfstep.diagnose.diff.error_sums import OutputSquares
from halfstep.diagnose.diff.layers import outputs_with
from halfstep.diagnose.diff.rounding import Rounding
from halfstep.ir.feeds import check_feed
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.structure import Names
from halfstep.layers.tensor import F32
from halfstep.ops.shapes import declared_shapes, infer
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import Probe, Stored, exposing, variant


@dataclass(frozen=True, eq=False)
class Ablation:
    rounding: Rounding
    damage: Damage
    output_errors: OutputSquares
    clipping_errors: OutputSquares
    """The same if values were only clipped to the scale's range, and not rounded."""


def try_roundings(a: Engine, roundings: Sequence[Rounding], dataset: Dataset, batch: int | None) -> list[Ablation]:
    graph = file_of(a).graph
    declared = declared_shapes(graph) if roundings else {}
    damages = {each: Damage(each, _channel_axes(graph, each.tensor, declared.get(each.tensor))) for each in roundings}
    ablations = [
        Ablation(each, damages[each], OutputSquares(a.outputs), OutputSquares(a.outputs)) for each in roundings
    ]
    bench: _Bench | None = None
    batches = dataset.batches(batch) if roundings else ()
    for samples in progress.track(batches, "Finding causes", len(dataset), lambda each: each.count):
        check_time()
        feed = samples.feed
        shapes = {name: np.shape(value) for name, value in feed.items()}
        if bench is None or bench.shapes != shapes:
            bench = _Bench(a, [each.tensor for each in roundings], shapes)
        with np.errstate(all="ignore"):
            bench.measure(check_feed(a.inputs, feed), ablations)
    return ablations


def _channel_axes(graph: Graph, tensor: str, declared: Sequence[object] | None) -> list[int]:
    """Where no node tells, a rank of 3 may have them on either axis, if its size is fixed."""
    if axis := channel_axis(graph, tensor):
        return [axis]
    return [axis for axis in (1, 2) if isinstance(declared[axis], int)] if declared and len(declared) == 3 else [1]


class _Bench:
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
            each.damage.add(values, rounded)
            each.output_errors.add(clean, self._outputs_with(name, values, rounded, stored))
            clipped = values if each.rounding.scale is None else each.rounding.clip(values)
            each.clipping_errors.add(clean, self._outputs_with(name, values, clipped, stored))

    def _outputs_with(self, tensor: str, values: np.ndarray, changed: np.ndarray, stored: Stored) -> Feed:
        offset = np.where(np.isfinite(values), changed - values, 0).astype(F32)
        return outputs_with(self._probe, {self._inputs[self._offsets[tensor]]: offset}, stored)


def _with_offsets(graph: Graph, sizes: Mapping[str, Shape]) -> tuple[Graph, dict[str, str], dict[str, str]]:
    """The graph, and for each tensor the names of its offset and of the sum that its readers now get."""
    fresh = Names([*graph.producers, *graph.constants, *(each.name for each in graph.inputs + graph.nodes)]).fresh
    offsets = {name: fresh(f"{name}/offset") for name in sizes}
    sums = {name: fresh(f"{name}/tried") for name in sizes}
    plain = {name: fresh(f"{name}/plain") for name in sizes if name in graph.producers}

    def add(name: str) -> Node:
        result = name if name in plain else sums[name]
        return Node("Add", sums[name], (plain.get(name, name), offsets[name]), (result,), origins=())

    given = {name: sums[name] for name in sizes if name not in plain}
    nodes = [add(name) for name in given]
    for node in graph.nodes:
        inputs = tuple(given.get(name, name) for name in node.inputs)
        nodes.append(replace(node, inputs=inputs, outputs=tuple(plain.get(name, name) for name in node.outputs)))
        nodes += [add(name) for name in node.outputs if name in plain]
    specs = tuple(TensorSpec(offsets[name], F32, shape) for name, shape in sizes.items())
    results = {name: given.get(name, name) for name in sizes}
    return replace(graph, nodes=tuple(nodes), inputs=graph.inputs + specs), offsets, results
