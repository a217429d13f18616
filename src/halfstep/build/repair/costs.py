"""What widening a layer costs in time, conversions at its edges included."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from halfstep import progress
from halfstep.build.repair.kept_timings import KeptTimings, Table
from halfstep.diagnose.sample_budget import work_of
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.layers.tensor import F32
from halfstep.ops.shapes import infer
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.roles import Role
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import describe_layers, profile_layers
from halfstep.runtime.probe import variant

_TURNS, _REPEATS = 3, 2
_CONVERTED_VALUES = 1 << 18


@dataclass(frozen=True)
class Costs:
    """In milliseconds."""

    total: float
    """Of all layers, when none is widened."""
    extra: Mapping[Layer, float]
    """Each layer's wide time less its narrow time."""
    edges: Mapping[Layer, Mapping[Layer, float]]
    """For neighbours that pass a narrow tensor: the time to convert it, once they differ in precision."""

    def of(self, layer: Layer, widened: Collection[Layer]) -> float:
        return self.extra[layer] + sum(-ms if other in widened else ms for other, ms in self.edges[layer].items())


def estimate_costs(wide: Engine, shapes: Mapping[str, Shape], layers: Sequence[Layer]) -> Costs:
    """In work instead of time."""
    by_node = {name: work_of(info) for info in describe_layers(wide, shapes) for name in info.nodes}
    extra = {layer: max((by_node.get(name, 0) for name in layer.anchor.user_names), default=0) for layer in layers}
    return Costs(sum(extra.values()), extra, {layer: {} for layer in layers})


def measure_costs(
    narrow: Engine,
    wide: Engine,
    plan: Plan,
    structure: Structure,
    feed: Feed,
    kept: KeptTimings,
    layers: Sequence[Layer],
) -> Costs:
    def measure() -> Table:
        """The least of a few turns each, since other work on the machine only ever adds time."""
        engines = progress.track([narrow, wide] * _TURNS, "Timing layers")
        turns = np.reshape([_layer_times(engine, layers, feed) for engine in engines], (_TURNS, 2, -1))
        per_value = _time_conversion(wide)
        return [[*row, per_value] for row in np.min(turns, axis=0).tolist()]

    ((*narrow_ms, total, per_value), (*wide_ms, _, _)), _ = kept.recall(
        f"{len(layers)} layers", [narrow, wide], measure
    )
    types = infer(structure.graph, {name: value.shape for name, value in feed.items()}).types
    edges: dict[Layer, dict[Layer, float]] = {layer: {} for layer in layers}
    for layer in layers:
        source = layer.anchor.inputs[0]
        if plan.nodes[layer.anchor.name].scaling != "row" and source in types:
            writers = [writer for writer in _writers(structure, source) if writer in edges and writer is not layer]
            for writer in writers:
                edges[layer][writer] = edges[writer][layer] = per_value * math.prod(types[source].shape) / len(writers)
    return Costs(total, {layer: b - a for layer, a, b in zip(layers, narrow_ms, wide_ms, strict=True)}, edges)


def _layer_times(engine: Engine, layers: Sequence[Layer], feed: Feed) -> list[float]:
    """With the copies and conversions made for each, and then the time of the whole engine."""
    timed = profile_layers(engine, feed, _REPEATS)
    by_node: dict[str, float] = {}
    unclaimed, heads = 0.0, {name for layer in layers for name in layer.anchor.user_names[:1]}
    for info, ms in timed:
        unclaimed += ms  # A layer with none of the user's nodes rounds the input of the next.
        joined = len(heads.intersection(info.nodes)) or 1  # A GPU runs sibling products as one layer.
        for name in info.nodes:
            by_node[name] = by_node.get(name, 0) + unclaimed / joined
        unclaimed = 0 if info.nodes else unclaimed
    times = [max((by_node.get(name, 0) for name in layer.anchor.user_names), default=0) for layer in layers]
    return [*times, sum(ms for _, ms in timed)]


def _time_conversion(like: Engine) -> float:
    """Milliseconds for each value that is rounded to a byte on the engine's device."""
    node = Node("QuantizeLinear", "round", ("x", "scale"), ("y",))
    x, y = TensorSpec("x", F32, (_CONVERTED_VALUES,)), TensorSpec("y", np.dtype(np.uint8), (_CONVERTED_VALUES,))
    engine = variant(like, Graph((node,), (x,), (y,), {"scale": np.array(0.5, F32)}, {"": 21}))
    timed = profile_layers(engine, {"x": np.ones(_CONVERTED_VALUES, F32)})
    return sum(ms for _, ms in timed) / _CONVERTED_VALUES


def _writers(structure: Structure, tensor: str) -> list[Layer]:
    """The layers that compute a tensor's values, looking past those that only move them."""
    found: dict[Layer, None] = {}
    waiting, seen = [tensor], {tensor}
    while waiting:
        if node := structure.graph.producers.get(waiting.pop()):
            if structure.roles[node] is Role.MOVE:
                waiting += [name for name in node.inputs if name not in seen]
                seen.update(node.inputs)
            else:
                found[structure.layer_of[node]] = None
    return list(found)
