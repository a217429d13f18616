"""Mends a plan that failed its check: by the search's repairs, and then by widening the fewest layers.

Costs are counted in work and not timed, so that a build can be repeated.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from halfstep import progress
from halfstep.build.check.self_check import SelfCheck, Trouble
from halfstep.build.repair.costs import estimate_costs
from halfstep.build.repair.repairs import Draft, repair
from halfstep.build.repair.steering import Divergence, LayerNoise, Noise, ending_at
from halfstep.build.repair.widening import Step, widened_by, widening_order
from halfstep.ir.graph import Graph
from halfstep.measure.accuracy.ruin import LIMITS
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.adjustments import Adjustments
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer
from halfstep.runtime.probe import variant

_AIM = 0.7
"""Of the limit. Repairs are chosen on the check's own samples, so other samples fare a little worse."""
_SLACK = 1.1
"""Over the harm that the layers which the user has set do on their own."""
_NEVER = math.inf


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
            if plan.nodes[layer.anchor.name].precision in LIMITS and layer not in planner.patterns
        ]
        self._costs = estimate_costs(check.baseline, shapes, self._layers)

    def mend(self, other_calibrators: bool, widths: Sequence[str]) -> Draft:
        """`widths` are the formats that a layer may be widened to, the quickest first."""
        draft = Draft(self._plan, Adjustments(), self.divergence(self._plan, _NEVER))
        if self._harm(draft) <= _AIM or not self._layers:
            return draft
        draft = replace(draft, noise=self.noise(self._plan, _NEVER, effects=True))
        if self._plan.precision == "int8":
            for draft in repair(draft, self._planner, self, other_calibrators, _NEVER):  # noqa: B020
                if self._harm(draft) <= _AIM:
                    return draft
        return self._widen(draft, widths)

    def share_widened(self, draft: Draft) -> float:
        """Of the work in the layers that were narrow."""
        widened = [layer for layer in self._layers if layer.anchor.name in draft.adjustments.widened]
        return sum(self._costs.extra[layer] for layer in widened) / (self._costs.total or 1)

    def divergence(self, plan: Plan, deadline: float) -> Divergence:
        """The check's own figure stands in for it, so that a repair is kept only if it helps there."""
        with progress.step("Trying a repair"):
            ratio = self._check.harm_of_graph(apply_plan(self._check.structure.graph, plan), plan.precision).ratio
        return Divergence(ratio, ratio)

    def noise(self, plan: Plan, deadline: float, *, effects: bool) -> dict[Layer, Noise]:
        return self._layer_noise.measure(plan, self._layers, deadline, effects=effects)

    def _widen(self, draft: Draft, widths: Sequence[str]) -> Draft:
        noise = draft.noise or {}
        steps = widening_order(
            {layer: noise[layer].effect if layer in noise else 0 for layer in self._layers}, self._costs
        )

        @cache
        def widened(count: int, wide: str = widths[-1]) -> Draft:
            precision = draft.plan.precision
            adjustments = replace(
                draft.adjustments, widened=widened_by(steps[:count], wide, precision, "the build's check")
            )
            plan = self._planner.plan(precision, adjustments)
            return Draft(plan, adjustments, self.divergence(plan, _NEVER), repairs=draft.repairs)

        aim = max(_AIM, _SLACK * self._harm(widened(len(steps)))) if self._planner.patterns else _AIM
        if self._harm(draft) <= aim:
            return draft
        low, high = 0, _predicted_count(steps, aim / self._harm(draft))
        while high < len(steps) and self._harm(widened(high)) > aim:
            low, high = high, min(2 * high, len(steps))
        count = bisect_left(range(high), True, lo=low + 1, key=lambda each: self._harm(widened(each)) <= aim)
        options = (widened(count, wide) for wide in widths)
        return next((option for option in options if self._harm(option) <= aim), widened(count))

    @staticmethod
    def _harm(draft: Draft) -> float:
        assert draft.divergence is not None
        return draft.divergence.worst


def _predicted_count(steps: Sequence[Step], share: float) -> int:
    """How many layers should bring the error down to this share of what it is."""
    if not share > 0:
        return 1
    return next((count for count, step in enumerate(steps, start=1) if step.error_left <= share**2), len(steps))
