"""Measures plans on calibration data, without labels. Repairs and widening see no other data."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from halfstep import progress
from halfstep.backends.overflow import overflow_ignored
from halfstep.data.dataset import Dataset
from halfstep.deadline import check_time, part_way, until
from halfstep.diagnose.diff.ablation import Group, LayerAblation, in_remainder
from halfstep.diagnose.diff.alignment import Pair
from halfstep.diagnose.diff.error_sums import OutputSquares
from halfstep.diagnose.diff.layers import LayerComparison
from halfstep.diagnose.sample_budget import affordable
from halfstep.ir.graph import Feed, Graph, Shape, TensorSpec
from halfstep.ir.structure import without_dead_nodes
from halfstep.measure.accuracy.evaluation import Memory, Scoring, evaluate
from halfstep.measure.named_engines import NamedEngine
from halfstep.ops.op import Role
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.probe import exposing, variant

_MOST_SAMPLES = 64
_MOST_LAYER_SAMPLES = 16
_SHARE_FOR_LAYERS = 0.3


class Divergence(NamedTuple):
    """Of the outputs from the baseline's, in per cent."""

    typical: float
    worst: float


@dataclass(frozen=True)
class Noise:
    """What rounding one layer's input and weights does, with all else in float."""

    own: float
    effect: float


class Gauge(Protocol):
    """What repairs are judged by."""

    def divergence(self, plan: Plan, deadline: float) -> Divergence: ...

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]: ...


class Steering:
    def __init__(
        self, baseline: NamedEngine, structure: Structure, calibration: Dataset, focus: tuple[TensorSpec, ...] = ()
    ) -> None:
        """With a `focus`, plans are measured at those tensors, in place of the model's outputs."""
        self._view = partial(ending_at, focus)
        if focus:
            baseline = NamedEngine(baseline.name, variant(baseline.engine, self._view(structure.model)))
        self._baseline, self._structure = baseline, structure
        engine, shapes = baseline.engine, calibration.shapes
        per_batch = next(calibration.batches()).size
        count = per_batch * affordable(engine, shapes, 2, _MOST_LAYER_SAMPLES, _MOST_SAMPLES)
        self._samples = samples = calibration.subset(range(min(count, len(calibration))))
        self._layer_noise = LayerNoise(
            engine, structure, shapes, lambda: (each.feed for each in samples.batches()), self._view
        )
        self._memory = Memory()

    @property
    def hurried(self) -> bool:
        return self._layer_noise.hurried

    @overflow_ignored()
    def divergence(self, plan: Plan, deadline: float) -> Divergence:
        with until(deadline):
            check_time()
            engine = variant(self._baseline.engine, self._view(apply_plan(self._structure.model, plan)), plan.precision)
            engines = [self._baseline, NamedEngine(plan.precision, engine)]
            trial = evaluate(engines, self._samples, Scoring(decode=False), memory=self._memory)
        return Divergence(trial.comparisons[0].mean_divergence, trial.comparisons[0].divergence)

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        """For each layer that multiplies in the plan's precision."""
        layers = [
            layer
            for layer in self._structure.layers
            if layer.role in (Role.WEIGHTED, Role.PRODUCT) and plan.nodes[layer.anchor.name].precision == plan.precision
        ]
        return self._layer_noise.measure(plan, layers, deadline, effects=effects)


def ending_at(focus: tuple[TensorSpec, ...], graph: Graph) -> Graph:
    return without_dead_nodes(replace(graph, outputs=focus)) if focus else graph


class LayerNoise:
    def __init__(
        self,
        baseline: Engine,
        structure: Structure,
        shapes: Mapping[str, Shape],
        feeds: Callable[[], Iterable[Feed]],
        view: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> None:
        """`view` does to a plan's graph whatever was done to the baseline's."""
        self._baseline, self._structure, self._feeds, self._view = baseline, structure, feeds, view
        self._layer_batches = affordable(baseline, shapes, 8, 4, _MOST_LAYER_SAMPLES)
        self._effect_batches = affordable(baseline, shapes, len(structure.weighted), 2, self._layer_batches)
        self.hurried = False

    @overflow_ignored()
    def measure(self, plan: Plan, layers: Sequence[Layer], deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        with until(deadline):
            check_time()
            by_name = {layer.anchor.name: layer for layer in layers}
            comparison = self._compare(plan, layers, effects, part_way(deadline, _SHARE_FOR_LAYERS))
            rows, found = comparison.rows(), dict[Layer, Noise]()
            for row in rows:
                for layer in (by_name[node.name] for node in row.nodes if node.name in by_name):
                    if row.figures.own is not None:
                        found.setdefault(layer, Noise(row.figures.own, row.figures.effect or 0))
            if later := in_remainder((layer for layer in layers if layer not in found), rows):
                found |= self._ablate(plan, later, comparison.signal, effects, part_way(deadline, _SHARE_FOR_LAYERS))
            return found

    def _graph_of(self, plan: Plan) -> Graph:
        return self._view(apply_plan(self._structure.model, plan))

    def _compare(self, plan: Plan, layers: Sequence[Layer], effects: bool, enough: float) -> LayerComparison:
        # With float results kept, the rounding of a tensor is charged to its readers, whose widening would end it.
        graph = self._graph_of(plan)
        results = [name for layer in layers for name in self._results(layer) if name in graph.producers]
        pair = Pair(self._baseline, variant(self._baseline, exposing(graph, results), plan.precision))
        comparison = LayerComparison(pair, inherited=False)
        batches = islice(self._feeds(), self._layer_batches)
        feeds = ((feed, effects and index < self._effect_batches) for index, feed in enumerate(batches))
        for index, _ in enumerate(progress.track(comparison.add_each(feeds), "Measuring layers", self._layer_batches)):
            check_time()
            if time.monotonic() > enough and index + 1 < self._layer_batches:
                # Later plans are measured on as few, or their errors could not be compared with these.
                self._layer_batches, self.hurried = index + 1, True
                break
        return comparison

    def _ablate(
        self, plan: Plan, layers: Group, signal: OutputSquares, effects: bool, enough: float
    ) -> dict[Layer, Noise]:
        """A group's layers share its effect. The effect of them all, from one trial, serves as each one's own error."""
        feeds = [*islice(self._feeds(), self._effect_batches)]
        ablation = LayerAblation(self._baseline, plan, self._graph_of, feeds, signal)
        own = ablation.effect_of(layers).typical
        if not effects:
            return dict.fromkeys(layers, Noise(own, 0))
        groups = ablation.bisect(layers, enough).items()
        return {layer: Noise(own, each.typical / math.sqrt(len(group))) for group, each in groups for layer in group}

    def _results(self, layer: Layer) -> list[str]:
        consumers = self._structure.graph.consumers
        return [
            name
            for node in layer.nodes
            for name in node.outputs
            if name in self._structure.features
            and any(self._structure.is_stored_for(r, name) for r in consumers.get(name, ()))
        ]
