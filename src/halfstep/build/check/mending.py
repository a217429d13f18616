"""Mends a plan that failed its check: by the search's repairs, and then by widening the fewest layers.

Costs are counted in work and not timed, so that a build can be repeated.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfstep import progress
from halfstep.build.check.self_check import SelfCheck, Trouble
from halfstep.build.repair.repairs import MeasuredPlan, repair
from halfstep.build.repair.steering import Divergence, LayerNoise, Noise, ending_at
from halfstep.build.repair.widening import Costs, Widening, widening_order
from halfstep.diagnose.sample_budget import work_of
from halfstep.ir.graph import Graph
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.formats.table import FORMATS, format_named
from halfstep.quantize.plan import Adjustments, Plan
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer
from halfstep.runtime.introspect import describe_layers
from halfstep.runtime.probe import variant

_AIM = 0.7
"""The share of the ruin limit to get under. Repairs are chosen on the check's samples, so others fare worse."""
_SLACK = 1.1
"""The factor allowed over the harm that the layers which the user has set do on their own."""


class Mender:
    def __init__(self, check: SelfCheck, planner: Planner, plan: Plan, trouble: Trouble) -> None:
        def view(graph: Graph) -> Graph:
            return ending_at(trouble.outputs, check.comparable.view(graph))

        self._check, self._planner, self._plan = check, planner, plan
        shapes = {name: np.shape(value) for name, value in trouble.feeds[0].items()}
        baseline = variant(check.baseline, view(check.structure.graph))
        self._layer_noise = LayerNoise(baseline, check.structure, shapes, lambda: trouble.feeds, view)
        self._layers = [
            layer
            for layer in check.structure.layers
            if format_named(plan.nodes[layer.anchor.name].precision).is_narrow and layer not in planner.patterns
        ]
        work = {name: work_of(info) for info in describe_layers(check.baseline, shapes) for name in info.nodes}
        self._costs = Costs.in_work(
            {each: max((work.get(name, 0) for name in each.anchor.user_names), default=0) for each in self._layers}
        )

    def mend(self, other_calibrators: bool, widths: Sequence[str]) -> MeasuredPlan:
        """`widths` are the formats that a layer may be widened to, the quickest first."""
        measured = MeasuredPlan(self._plan, Adjustments(), self.divergence(self._plan))
        if self._harm(measured) <= _AIM or not self._layers:
            return measured
        measured = replace(measured, noise=self.noise(self._plan, math.inf, effects=True))
        if FORMATS[self._plan.precision].is_integer:
            for measured in repair(measured, self._planner, self, other_calibrators, math.inf):  # noqa: B020
                if self._harm(measured) <= _AIM:
                    return measured
        return self._widen(measured, widths)

    def share_widened(self, measured: MeasuredPlan) -> float:
        """Of the work in the layers that were narrow."""
        widened = [layer for layer in self._layers if layer.anchor.name in measured.adjustments.widened]
        return sum(self._costs.extra[layer] for layer in widened) / (self._costs.total or 1)

    def divergence(self, plan: Plan, deadline: float = math.inf) -> Divergence:
        """The check's own figure stands in for divergence, so that a repair is kept only if it helps there."""
        with progress.step("Trying a repair"):
            ratio = self._check.harm_of_graph(apply_plan(self._check.structure.graph, plan), plan.precision).ratio
        return Divergence(ratio, ratio)

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        return self._layer_noise.measure(plan, self._layers, deadline, effects=effects)

    def _widen(self, measured: MeasuredPlan, widths: Sequence[str]) -> MeasuredPlan:
        noise = measured.noise or {}
        steps = widening_order(
            {layer: noise[layer].effect if layer in noise else 0 for layer in self._layers}, self._costs
        )
        widening = Widening(measured, steps, widths[-1], self._planner, self, "the build's check")
        aim = max(_AIM, _SLACK * self._harm(widening.plan(len(steps)))) if self._planner.patterns else _AIM

        def is_mended(plan: MeasuredPlan) -> bool:
            return self._harm(plan) <= aim

        if is_mended(measured):
            return measured
        share = aim / self._harm(measured)
        low, high = 1, widening.predicted_count(share**2) if share > 0 else 1
        while high < len(steps) and not is_mended(widening.plan(high)):
            low, high = high + 1, min(2 * high, len(steps))
        count = low + widening.bisect(range(low, high), is_mended)
        return next(filter(is_mended, (widening.plan(count, wide=wide) for wide in widths)), widening.plan(count))

    @staticmethod
    def _harm(measured: MeasuredPlan) -> float:
        assert measured.divergence is not None
        return measured.divergence.worst
