"""Widens a plan's layers in the order of most error removed for each unit of cost added."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import NamedTuple

from halfstep.build.repair.repairs import MeasuredPlan
from halfstep.build.repair.steering import Gauge
from halfstep.quantize.plan import Decision
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer

_LEAST_COST = 1e-4
_NOISE = 0.2
"""A cost under the first share of the engine's time, or the second of a typical layer's cost, is noise."""
_NEGLIGIBLE = 0.1
"""A layer waits while another has so much more error, however cheap it is: alone it would not end the search."""


@dataclass(frozen=True)
class Costs:
    """What widening costs: in milliseconds, or in work where nothing is timed."""

    total: float
    """Of all layers, when none is widened."""
    extra: Mapping[Layer, float]
    """Each layer's wide time less its narrow time."""
    edges: Mapping[Layer, Mapping[Layer, float]]
    """For neighbours that pass a narrow tensor: the time to convert it, once they differ in precision."""

    @classmethod
    def in_work(cls, work: Mapping[Layer, float]) -> "Costs":
        return cls(sum(work.values()), work, {layer: {} for layer in work})

    def of(self, layer: Layer, widened: Collection[Layer]) -> float:
        return self.extra[layer] + sum(-ms if other in widened else ms for other, ms in self.edges[layer].items())


class Step(NamedTuple):
    layer: Layer
    error_left: float
    """The share of the outputs' squared error that remains once this layer and those before it are wide."""
    time: float
    """The engine's predicted time then, as a multiple of its time with none widened."""
    block: str = ""
    """The name of the block that the layer is widened with, if any."""


class Widening:
    """The plans that widen the first so many layers of one order. Each is made and measured once."""

    def __init__(
        self, base: MeasuredPlan, steps: Sequence[Step], wide: str, planner: Planner, gauge: Gauge, chooser: str
    ) -> None:
        """`chooser` is named in each widened layer's reason."""
        self.base, self.steps = base, steps
        self._wide, self._planner, self._gauge, self._chooser = wide, planner, gauge, chooser
        self._plans: dict[tuple[int, str], MeasuredPlan] = {}

    def plan(self, count: int, deadline: float = math.inf, wide: str = "") -> MeasuredPlan:
        wide, base = wide or self._wide, self.base
        if (count, wide) not in self._plans:
            adjustments = replace(base.adjustments, widened=self._decisions(count, wide))
            plan = self._planner.plan(base.plan.precision, adjustments)
            divergence = self._gauge.divergence(plan, deadline)
            self._plans[count, wide] = MeasuredPlan(plan, adjustments, divergence, repairs=base.repairs)
        return self._plans[count, wide]

    def predicted_count(self, error_left: float) -> int:
        """How many layers should bring the squared error down to this share of what it is."""
        enough = (count for count, step in enumerate(self.steps, start=1) if step.error_left <= error_left)
        return next(enough, len(self.steps))

    def bisect(
        self, counts: Sequence[int], is_enough: Callable[[MeasuredPlan], bool], deadline: float = math.inf
    ) -> int:
        """The index of the first of `counts` whose plan is measured to be good enough, or their length."""
        return bisect_left(counts, True, key=lambda count: is_enough(self.plan(count, deadline)))

    def _decisions(self, count: int, wide: str) -> dict[str, Decision]:
        widened, left, precision = {}, 1.0, self.base.plan.precision
        for step in self.steps[:count]:
            share, left = left - step.error_left, step.error_left
            reason = f"widened by {self._chooser}, as it made {share:.1%} of the outputs' squared error in {precision}"
            if step.block:
                reason = f"widened by {self._chooser} with the rest of {step.block}, which errs much in {precision}"
            widened[step.layer.anchor.name] = Decision(wide, reason)
        return widened


def widening_order(
    effects: Mapping[Layer, float], costs: Costs, first: Mapping[Layer, str] | None = None
) -> list[Step]:
    """The layers in `first` begin the order, each with the name of its block or with none."""
    first = first or {}
    errors = {layer: effect**2 for layer, effect in effects.items()}
    total, unit = sum(errors.values()) or 1, costs.total or 1
    widened: set[Layer] = set()
    steps, time = [], 1.0
    least = max(_LEAST_COST, _NOISE * median(abs(costs.extra[layer]) for layer in errors) / unit)

    def worth(largest: float, layer: Layer) -> tuple[bool, bool, float]:
        """Layers that are faster wide come first, as they cost nothing."""
        cost = costs.of(layer, widened) / unit
        return cost < -least, errors[layer] >= _NEGLIGIBLE * largest, errors[layer] / max(cost, least)

    while errors:
        layer = next((each for each in first if each in errors), None)
        layer = layer or max(errors, key=partial(worth, max(errors.values())))
        time += costs.of(layer, widened) / unit
        widened.add(layer)
        del errors[layer]
        steps.append(Step(layer, sum(errors.values()) / total, time, first.get(layer, "")))
    return steps
