"""From the layers' effects to the few places that matter, each with its cause.

Each of B's roundings near a suspect layer is tried alone in A, to learn which of them the outputs cannot bear.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from halfstep import progress
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time
from halfstep.diagnose.diff.ablation import LayerAblation, in_remainder
from halfstep.diagnose.diff.alignment import Pair, names_in_a
from halfstep.diagnose.diff.causes import RoundingStatistics, cause_in_layer
from halfstep.diagnose.diff.error_sums import Effect, OutputSquares, channel_axis
from halfstep.diagnose.diff.layers import Row, outputs_with
from halfstep.diagnose.diff.rounding import Rounding, find_roundings
from halfstep.diagnose.figures import Culprit
from halfstep.errors import UsageError
from halfstep.ir.feeds import check_feed, shapes_of
from halfstep.ir.graph import Feed, Graph, Node, Shape, TensorSpec
from halfstep.ir.writer import GraphWriter
from halfstep.layers.kinds import Remainder
from halfstep.layers.tensor import F32
from halfstep.measure.accuracy.padding import Padding
from halfstep.ops.shapes import declared_shapes, infer
from halfstep.quantize.apply import apply_plan, tied_to_weights
from halfstep.quantize.formats.base import WholeLevels
from halfstep.quantize.formats.table import format_named
from halfstep.quantize.plan import Plan
from halfstep.quantize.plan_migration import migrated
from halfstep.quantize.plan_reader import plan_from_json
from halfstep.quantize.planning.structure import Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.introspect import file_of
from halfstep.runtime.probe import Probe, Stored, exposing, variant

_LEAST_HARM = {"sensitive-layer": 8.0, "mixed-ranges": 4.0, "clipping": 3.0, "layer-differs": 0.1}
_LEAST_HARM_OF_A_FAULT = 1.0
"""Per cent. All rounding costs something, so it must cost more than a plain fault such as overflow to be reported."""
_WORST_CHANNEL_DISCOUNT = 5
"""Among a thousand channels, plain noise moves the worst about this many times as far as a typical one."""
_OVERSHADOWED = 10
"""A place that does this many times less harm than the worst is left for a later look."""
_MOST_SUSPECTS = 48
_UNEXPLAINED = 0.5
_DOMINANCE = 2
_MILD, _MILD_OVERALL = Effect(2.5, 4.0), 5.0
"""A layer that dominates is named from this effect on, if the worst output channel is off by this much."""


class Blame(NamedTuple):
    culprit: Culprit
    widen: tuple[str, ...]
    """The nodes that a plan of ours must keep wide."""
    least_harm: float

    @property
    def harm(self) -> float:
        return _harm(Effect(self.culprit.effect, self.culprit.worst_effect))


@dataclass(frozen=True, eq=False)
class _Ablation:
    rounding: Rounding
    statistics: RoundingStatistics
    output_errors: OutputSquares
    clipping_errors: OutputSquares
    """The same if values were only clipped to the scale's range, and not rounded."""


def find_culprits(
    pair: Pair, rows: Sequence[Row], signal: OutputSquares, overall: Effect, dataset: Dataset, batch: int | None
) -> list[Blame]:
    """The worst comes first, led by its origin.

    `signal` holds A's outputs, and `overall` is how far B's are from them on all the data.
    `dataset` leans towards the samples that changed most, so no place counts as more harmful than B is as a whole.
    """
    ceiling = _harm(overall)
    dominant = _dominant(rows, overall)
    later = [*_blame_remainder(pair, rows, signal, dataset, batch)] if ceiling >= _LEAST_HARM["sensitive-layer"] else []
    if not (suspects := _suspects(rows, ceiling) or dominant) and not later:
        return []
    shapes = shapes_of(next(dataset.batches(batch)).feed)
    roundings = [each for each in find_roundings(pair, shapes) if any(_touches(each, row) for row in suspects)]
    effects = {each: each.output_errors.against(signal) for each in _try_roundings(pair.a, roundings, dataset, batch)}
    inputs = {spec.name for spec in pair.a.inputs}
    found = [_blame_rounding(each, signal, each.rounding.tensor in inputs) for each in effects]
    found += [*_blame_layers(pair, suspects, effects), *later]
    found.sort(key=lambda each: (each.culprit.code != "data-mismatch", -each.harm))
    blamed = [each for each in found if min(each.harm, ceiling) >= each.least_harm]
    blamed = blamed or _mild_fault(found, {name for row in dominant for name in row.figures.nodes})
    worst = min(max((each.harm for each in blamed), default=0), 100)
    return _origin_first([each for each in blamed if each.harm * _OVERSHADOWED >= worst], pair.graph_a)


def _dominant(rows: Sequence[Row], overall: Effect) -> list[Row]:
    """The layer, with a neighbour that may share its fault, if it does far more harm than any other."""
    measured = [row for row in rows if row.figures.effect is not None]
    for figure, least in enumerate(_MILD) if measured and overall.worst >= _MILD_OVERALL else ():
        effects = [_effect_of(row)[figure] for row in measured]
        top = effects.index(max(effects))
        both = sorted(range(len(effects))[max(top - 1, 0) : top + 2], key=lambda place: -effects[place])[:2]
        others = [effect for place, effect in enumerate(effects) if place not in both]
        if min(effects[top], overall[figure]) >= least and effects[top] >= _DOMINANCE * max(others, default=0):
            return [measured[place] for place in both]
    return []


def _mild_fault(found: Sequence[Blame], nodes: set[str]) -> list[Blame]:
    near = [each for each in found if each.culprit.code == "data-mismatch" or nodes.intersection(each.culprit.nodes)]
    return [each for each in near if nodes and each.harm * _DOMINANCE >= near[0].harm]


def _origin_first(blamed: list[Blame], graph: Graph) -> list[Blame]:
    """A huge channel or a spike travels on, and harms each tensor that it passes. Its cause is where it begins."""
    positions = {name: place for place, node in enumerate(graph.nodes) for name in (node.name, *node.user_names)}

    def start(each: Blame) -> int:
        return min((positions.get(name, 0) for name in each.culprit.nodes), default=0)

    def feeds(earlier: Blame, later: Blame) -> bool:
        return (
            start(earlier) < start(later)
            and later.culprit.code in (earlier.culprit.code, "sensitive-layer")
            and not set(earlier.culprit.nodes).isdisjoint(later.culprit.nodes)
        )

    trail = blamed[:1]
    while trail and (earlier := next((each for each in blamed if feeds(each, trail[0])), None)):
        trail.insert(0, earlier)
    return trail + [each for each in blamed if not any(each is other for other in trail)]


def _least_harm(code: str) -> float:
    return _LEAST_HARM.get(code, _LEAST_HARM_OF_A_FAULT)


def _harm(effect: Effect) -> float:
    return max(effect.typical, effect.worst / _WORST_CHANNEL_DISCOUNT)


def _effect_of(row: Row) -> Effect:
    return Effect(row.figures.effect or 0, row.figures.worst_effect or 0)


def _touches(rounding: Rounding, row: Row) -> bool:
    return rounding.tensor == row.figures.tensor or not rounding.neighbours.isdisjoint(row.nodes)


def _suspects(rows: Sequence[Row], ceiling: float) -> list[Row]:
    ranked = sorted(rows, key=lambda row: -_harm(_effect_of(row)))[:_MOST_SUSPECTS]
    worst = min(_harm(_effect_of(ranked[0])), 100) if ranked else 0

    def matters(row: Row) -> bool:
        harm = _harm(_effect_of(row))
        format = format_named(row.figures.precision)
        least = _least_harm(
            "clipping" if isinstance(format, WholeLevels) else "overflow" if format.is_narrow else "layer-differs"
        )
        return min(harm, ceiling) >= least and harm * _OVERSHADOWED >= worst

    return list(filter(matters, ranked))


def _blame_rounding(ablation: _Ablation, signal: OutputSquares, is_input: bool) -> Blame:
    rounding, effect = ablation.rounding, ablation.output_errors.against(signal)
    whole, of_clipping = (min(_harm(each), 100) for each in (effect, ablation.clipping_errors.against(signal)))
    code, evidence, is_common = ablation.statistics.cause(is_input, (of_clipping / whole) ** 2 if whole else 0)
    nodes = () if code == "data-mismatch" else rounding.nodes
    histogram = ablation.statistics.distribution()
    culprit = Culprit(code, nodes, rounding.tensor, rounding.format.name, *effect, evidence, histogram)
    return Blame(culprit, rounding.readers or nodes, _least_harm("sensitive-layer" if is_common else code))


def _blame_layers(pair: Pair, suspects: Sequence[Row], effects: dict[_Ablation, Effect]) -> Iterator[Blame]:
    """Those whose effect is mostly left over once that of the roundings around them is taken off."""
    for row in suspects:
        around = [effect for each, effect in effects.items() if _touches(each.rounding, row)]
        effect = _effect_of(row)
        if sum(_harm(each) ** 2 for each in around) < _UNEXPLAINED * min(_harm(effect), 100) ** 2:
            code, evidence, _ = cause_in_layer(pair, row)
            nodes = names_in_a(pair.graph_a, pair.twins(row.nodes)) or (row.figures.name,)
            yield Blame(Culprit(code, nodes, None, row.figures.precision, *effect, evidence), nodes, _least_harm(code))


def _blame_remainder(
    pair: Pair, rows: Sequence[Row], signal: OutputSquares, dataset: Dataset, batch: int | None
) -> Iterator[Blame]:
    """The layers after a size or a branch that the data decides. They can be tried only by B's plan."""
    if all(row.figures.kind != Remainder.kind for row in rows) or not (plan := _plan_for_a(pair)):
        return
    precisions = {layer: plan.nodes[layer.anchor.name].precision for layer in Structure(pair.graph_a).layers}
    narrow = (layer for layer, precision in precisions.items() if format_named(precision).is_narrow)
    if not (layers := in_remainder(narrow, rows)):
        return
    feeds = [each.feed for each in dataset.batches(batch)]
    ablation = LayerAblation(pair.a, plan, partial(apply_plan, pair.graph_a), feeds, signal)
    for (layer, *others), effect in ablation.bisect(layers).items():
        if not others:
            code, nodes, precision = "sensitive-layer", (layer.anchor.name,), precisions[layer]
            evidence = f"was tried in {precision.upper()} with all other layers in FP32"
            yield Blame(Culprit(code, nodes, None, precision, *effect, evidence), nodes, _least_harm(code))


def _plan_for_a(pair: Pair) -> Plan | None:
    """B's plan, if A is the float model that it was made for."""
    if not (stored := file_of(pair.b).metadata.plan):
        return None
    try:
        plan = migrated(tied_to_weights(plan_from_json(stored), pair.graph_a), pair.graph_a)
        apply_plan(pair.graph_a, plan)
    except UsageError:
        return None
    return plan


def _try_roundings(a: Engine, roundings: Sequence[Rounding], dataset: Dataset, batch: int | None) -> list[_Ablation]:
    graph = file_of(a).graph
    declared = declared_shapes(graph) if roundings else {}
    ablations = [
        _Ablation(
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
        self._padding = Padding(graph)
        types = infer(graph, shapes).types
        self._sizes = {name: types[name].shape for name in tensors}
        graph, self._offsets, self._results = _with_offsets(graph, self._sizes)
        offset_shapes = {self._offsets[name]: shape for name, shape in self._sizes.items()}
        self._probe = Probe(variant(a, exposing(graph, self._results.values())), {**shapes, **offset_shapes})
        self._inputs = {tensor.name: tensor for tensor in self._probe.network.inputs}

    def measure(self, feed: Feed, ablations: Iterable[_Ablation]) -> None:
        zeros = {self._offsets[name]: np.zeros(shape, F32) for name, shape in self._sizes.items()}
        stored = self._probe.run({**feed, **zeros})
        clean = self._probe.outputs(stored)
        unpadded = partial(self._padding.strip, feed)
        expected = unpadded(clean)
        for each in ablations:
            name = each.rounding.tensor
            values = np.asarray(clean[self._results[name]])
            rounded = each.rounding.apply(values)
            each.statistics.add(values, rounded)
            each.output_errors.add(expected, unpadded(self._outputs_with(name, values, rounded, stored)))
            clipped = values if each.rounding.scale is None else each.rounding.clip(values)
            each.clipping_errors.add(expected, unpadded(self._outputs_with(name, values, clipped, stored)))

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
