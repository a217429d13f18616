"""Measures plans on calibration data, without labels. Repairs and widening see no other data."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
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
from halfstep.errors import DataError
from halfstep.ir.graph import Feed, Graph, Shape, TensorSpec
from halfstep.ir.structure import without_dead_nodes
from halfstep.measure.accuracy.evaluation import Memory, Scoring, evaluate, find_meaning
from halfstep.measure.accuracy.metrics import Meaning
from halfstep.measure.named_engines import NamedEngine
from halfstep.ops.op import Role
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.structure import Layer, Structure
from halfstep.runtime.engine import Engine
from halfstep.runtime.probe import exposing, variant
from halfstep.tasks.task import Task

_MOST_SAMPLES = 64
_MOST_LAYER_SAMPLES = 16
_SHARE_FOR_LAYERS = 0.3
_PROBED_SAMPLES = 4
_NO_DISTANCE = 1e-3
_TIE_BREAK = 1e-4


class Divergence(NamedTuple):
    """Of the outputs from the baseline's, in per cent. With a task, both figures are the distance of its answers."""

    typical: float
    worst: float
    loss: float = math.inf
    """The most that the task's metric may fall, with the baseline's answers as labels. Infinite if that is unknown."""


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
        self,
        baseline: NamedEngine,
        structure: Structure,
        calibration: Dataset,
        focus: tuple[TensorSpec, ...] = (),
        task: Task | None = None,
    ) -> None:
        """With a `focus`, layers are measured at those tensors, in place of the model's outputs.

        So are whole plans, unless the `task` can tell how far its answers move.
        """
        view = partial(ending_at, focus)
        viewed = NamedEngine(baseline.name, variant(baseline.engine, view(structure.model))) if focus else baseline
        shapes, per_batch = calibration.shapes, next(calibration.batches()).size
        count = per_batch * affordable(viewed.engine, shapes, 2, _MOST_LAYER_SAMPLES, _MOST_SAMPLES)
        self._samples = samples = calibration.subset(range(min(count, len(calibration)))).without_labels()
        self._layer_noise = LayerNoise(
            viewed.engine, structure, shapes, lambda: (each.feed for each in samples.batches()), view
        )
        self._structure, self._memory = structure, Memory()
        self._meaning = _meaning_with_distance(baseline, samples, task) if task else None
        self._baseline, self._focus = (baseline, ()) if self._meaning else (viewed, focus)

    @property
    def sees_answers(self) -> bool:
        return self._meaning is not None

    @property
    def hurried(self) -> bool:
        return self._layer_noise.hurried

    @overflow_ignored()
    def divergence(self, plan: Plan, deadline: float) -> Divergence:
        with until(deadline):
            check_time()
            graph = ending_at(self._focus, apply_plan(self._structure.model, plan))
            engines = [
                self._baseline,
                NamedEngine(plan.precision, variant(self._baseline.engine, graph, plan.precision)),
            ]
            scoring = Scoring(decode=False, meaning=self._meaning)
            (found,) = evaluate(engines, self._samples, scoring, memory=self._memory).comparisons
        if found.answer_error is None:
            return Divergence(found.mean_divergence, found.divergence)
        # Answers that are choices can all stay as they were, and the outputs must then rank the plans.
        error = found.answer_error + _TIE_BREAK * min(found.mean_divergence, 100)
        has_metric = self._meaning and self._meaning.new_metric and not (found.ruined or found.unchecked)
        return Divergence(error, error, -found.interval[0] if has_metric else math.inf)

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        return self._layer_noise.measure(plan, self.layers(plan), deadline, effects=effects)

    def layers(self, plan: Plan) -> list[Layer]:
        """Those that multiply in the plan's precision."""
        return [
            layer
            for layer in self._structure.layers
            if layer.role in (Role.WEIGHTED, Role.PRODUCT) and plan.nodes[layer.anchor.name].precision == plan.precision
        ]


def _meaning_with_distance(baseline: NamedEngine, samples: Dataset, task: Task) -> Meaning | None:
    """None if the answers have no distance, if the model draws noise, or if the task cannot do without its labels."""
    with suppress(DataError):
        scoring = Scoring(decode=False, meaning=find_meaning(baseline, samples, task))
        first = samples.subset(range(min(len(samples), _PROBED_SAMPLES)))
        (again,) = evaluate([baseline, NamedEngine("again", baseline.engine)], first, scoring).comparisons
        if again.answer_error is not None and again.answer_error < _NO_DISTANCE:
            return scoring.meaning
    return None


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
