"""The plans of one narrow precision, from the fastest to the safest.

Which plans there are, and their order, follow from calibration data and timings alone. Held-out scores only decide how
far down the ladder to go.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from halfstep.build.repair.repairs import MeasuredPlan, repair
from halfstep.build.repair.row_scales import back_to_rows
from halfstep.build.repair.steering import Steering
from halfstep.build.repair.widening import Costs, Widening, widening_order
from halfstep.quantize.formats.table import FORMATS
from halfstep.quantize.plan import Adjustments
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer

_ERROR_KEPT = 0.55
"""The share of a failed plan's squared error that the next may keep, when the budget is in a metric."""
_HEADROOM = 0.9
"""When the budget is in divergence: the share of it, or of a failed plan's, that the next plan aims for."""
_WORTHWHILE_SAVING = 0.05
_MOST_RUNGS = 6


class Ladder:
    def __init__(self, precision: str, planner: Planner, steering: Steering, budget: float | None) -> None:
        """`budget` is the divergence allowed, or None if the budget is in a metric, which calibration data lacks."""
        self._planner, self._steering, self._budget = planner, steering, budget
        self.structure = planner.structure
        self.top = MeasuredPlan(planner.plan(precision), Adjustments())
        """The best plan so far that widens nothing."""
        self._latest: MeasuredPlan | None = None
        self._widening: Widening | None = None
        self._rungs = 1
        self._may_go_back_to_rows = True

    @property
    def narrows(self) -> bool:
        plan = self.top.plan
        return any(decision.precision == plan.precision for decision in plan.nodes.values())

    @property
    def hurried(self) -> bool:
        return self._steering.hurried

    def risk(self, measured: MeasuredPlan) -> float:
        if measured.divergence is None:
            return math.inf
        return measured.divergence.typical if self._budget is None else measured.divergence.worst

    def repair(self, other_calibrators: bool, deadline: float) -> None:
        """However this ends, `top` is the best that was found."""
        self.top = replace(self.top, divergence=self._steering.divergence(self.top.plan, deadline))
        if FORMATS[self.top.plan.precision].is_integer:
            self._measure_layers(deadline)
            for measured in repair(self.top, self._planner, self._steering, other_calibrators, deadline):
                self.top = measured

    def steer_by(self, steering: Steering, deadline: float) -> None:
        """Measure in another way from now on, unless the layers have been ordered already."""
        if self._widening is None:
            self._steering = steering
            self.top = replace(self.top, divergence=steering.divergence(self.top.plan, deadline), noise=None)

    def order_layers(self, wide: str, costs: Callable[[Sequence[Layer]], Costs], deadline: float) -> None:
        """Only the first call counts."""
        if self._widening is None:
            self._measure_layers(deadline)
            layers = [layer for layer in self.top.noise or () if layer not in self._planner.patterns]
            self._widening_of = partial(self._ordered, wide, costs(layers) if layers else Costs.in_work({}), layers)
            self._widening = self._widening_of(self.top)

    def faster(self, longest: float, deadline: float) -> MeasuredPlan | None:
        """The top plan without the layers that are slower narrow, if it would take well under `longest` of its time."""
        assert self._widening
        steps = self._widening.steps
        count = min(range(len(steps)), key=lambda index: steps[index].time, default=-1) + 1
        if self._latest or not 0 < count < len(steps) or steps[count - 1].time > longest - _WORTHWHILE_SAVING:
            return None
        self._latest = self._widening.plan(count, deadline)
        return self._latest

    def safer(self, longest: float, deadline: float) -> MeasuredPlan | None:
        """The next plan after a failure, unless it would take `longest` times the top plan's time, or more."""
        if with_rows := self._back_to_rows(deadline):
            return with_rows
        widening = self._widening
        assert widening
        failed, steps = self._latest or self.top, widening.steps
        done = len(failed.adjustments.widened)
        counts = [count for count in range(done + 1, len(steps)) if steps[count - 1].time < longest]
        if self._rungs == _MOST_RUNGS or not counts:
            return None
        if self._budget is None:
            aim = _ERROR_KEPT * (steps[done - 1].error_left if done else 1)
            index = min(bisect_left(counts, widening.predicted_count(aim)), len(counts) - 1)
        else:
            aim = _HEADROOM * min(self._budget, self.risk(failed))
            if self.risk(widening.plan(counts[-1], deadline)) > aim:
                return None
            index = widening.bisect(counts, lambda plan: self.risk(plan) <= aim, deadline)
        # Noise can make a plan that widens a little more look no safer.
        tried = (widening.plan(count, deadline) for count in counts[index :: max(len(counts) // _MOST_RUNGS, 1)])
        if found := next((measured for measured in tried if self.risk(measured) < self.risk(failed)), None):
            self._latest, self._rungs = found, self._rungs + 1
        return found

    def _back_to_rows(self, deadline: float) -> MeasuredPlan | None:
        """Where static scales were chosen for speed, this is the first safer plan, and the later ones widen it."""
        if not self._may_go_back_to_rows:
            return None
        harmless = _HEADROOM * min(self._budget or 0, self.risk(self.top))
        found = back_to_rows(self.top, self._planner, self._steering, self.risk, harmless, deadline)
        self._may_go_back_to_rows = False
        if found:
            self._latest, self._widening = found, self._widening_of(found)
        return found

    def _ordered(self, wide: str, costs: Costs, layers: Sequence[Layer], base: MeasuredPlan) -> Widening:
        noise = base.noise or {}
        steps = widening_order({layer: noise[layer].effect for layer in layers}, costs) if layers else []
        return Widening(base, steps, wide, self._planner, self._steering, "the search")

    def _measure_layers(self, deadline: float) -> None:
        if self.top.noise is None:
            self.top = replace(self.top, noise=self._steering.noise(self.top.plan, deadline, effects=True))
