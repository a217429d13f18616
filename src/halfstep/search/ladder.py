"""The plans of one narrow precision, from the fastest to the safest.

Which plans there are, and their order, follow from calibration data and timings alone. Held-out scores only decide how
far down the ladder to go.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from halfstep.build.repair.repairs import MeasuredPlan, repair
from halfstep.build.repair.row_scales import back_to_rows
from halfstep.build.repair.steering import Steering
from halfstep.build.repair.widening import Costs, Step, Widening, widening_order
from halfstep.quantize.formats.table import FORMATS
from halfstep.quantize.plan import Adjustments, Decision
from halfstep.quantize.planning.planner import Planner
from halfstep.quantize.planning.structure import Layer
from halfstep.search.block_order import paying_blocks, reweighed
from halfstep.search.blocks import Block, find_blocks

_ERROR_KEPT = 0.55
"""The share of a failed plan's squared error that the next may keep, when the budget is in a metric."""
_HEADROOM = 0.9
"""When the budget is in divergence: the share of it, or of a failed plan's, that the next plan aims for."""
_WORTHWHILE_SAVING = 0.05
_MOST_RUNGS = 6
"""A plan that only adds a whole block is not counted."""
_NEEDS_NO_REPAIR = 1 / 3
"""The share of a budget in a metric under which a plan's loss on calibration data is not worth measuring layers for."""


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
        self._with_rows: MeasuredPlan | None = None
        self._layers: Sequence[Layer] = ()
        """Those that the search may widen."""
        self._free: Sequence[Layer] = ()
        self._wide, self._costs = "", Costs.in_work({})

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

    def repair(self, other_calibrators: bool, max_drop: float, deadline: float) -> None:
        """However this ends, `top` is the best that was found. A plan that is far within the budget is left alone."""
        divergence = self._steering.divergence(self.top.plan, deadline)
        self.top = replace(self.top, divergence=divergence)
        if FORMATS[self.top.plan.precision].is_integer and not divergence.loss < _NEEDS_NO_REPAIR * max_drop:
            self._measure_layers(deadline)
            for measured in repair(self.top, self._planner, self._steering, other_calibrators, deadline):
                self.top = measured

    def steer_by(self, steering: Steering, deadline: float) -> None:
        """Measure in another way from now on, unless the layers have been ordered already."""
        if self._widening is None and self._latest is None:
            self._steering = steering
            self.top = replace(self.top, divergence=steering.divergence(self.top.plan, deadline), noise=None)

    def price_layers(self, wide: str, costs: Callable[[Sequence[Layer]], Costs]) -> None:
        """Only the first call counts."""
        if not self._wide:
            self._layers = [each for each in self._steering.layers(self.top.plan) if each not in self._planner.patterns]
            self._costs, self._wide = costs(self._layers) if self._layers else self._costs, wide

    def faster(self, longest: float, deadline: float) -> MeasuredPlan | None:
        """The top plan without the layers that are slower narrow, if it would take well under `longest` of its time."""
        steps = widening_order(self._effects(self.top), self._costs) if self._layers else []
        count = _quickest_count(steps)
        if self._latest or not 0 < count < len(steps) or steps[count - 1].time > longest - _WORTHWHILE_SAVING:
            return None
        self._measure_layers(deadline)
        self._free = [step.layer for step in steps[:count]]
        self._latest = self._widening_of(self.top, self._effects(self.top), {}).plan(count, deadline)
        return self._latest

    def safer(self, longest: float, deadline: float) -> MeasuredPlan | None:
        """The next plan after a failure, unless it would take `longest` times the top plan's time, or more."""
        if with_rows := self._back_to_rows(deadline):
            return with_rows
        widening = self._with_blocks_first(deadline)
        failed, steps = self._latest or self.top, widening.steps
        done = len(failed.adjustments.widened)
        counts = [
            count
            for count in range(done + 1, len(steps))
            if steps[count - 1].time < longest and not _splits_a_block(steps, count)
        ]
        if self._rungs == _MOST_RUNGS or not counts:
            return None
        if self._budget is None:
            aim = _ERROR_KEPT * (steps[done - 1].error_left if done else 1)
            index = min(bisect_left(counts, widening.predicted_count(aim)), len(counts) - 1)
            index = next((at for at, count in enumerate(counts[:index]) if steps[count - 1].block), index)
        else:
            aim = _HEADROOM * min(self._budget, self.risk(failed))
            if self.risk(widening.plan(counts[-1], deadline)) > aim:
                return None
            index = widening.bisect(counts, lambda plan: self.risk(plan) <= aim, deadline)
        # Noise can make a plan that widens a little more look no safer.
        tried = (widening.plan(count, deadline) for count in counts[index :: max(len(counts) // _MOST_RUNGS, 1)])
        if found := next((measured for measured in tried if self.risk(measured) < self.risk(failed)), None):
            self._latest = found
            self._rungs += not steps[len(found.adjustments.widened) - 1].block
        return found

    def _back_to_rows(self, deadline: float) -> MeasuredPlan | None:
        """Where static scales were chosen for speed, this is the first safer plan, and the later ones widen it."""
        if not self._may_go_back_to_rows:
            return None
        harmless = _HEADROOM * min(self._budget or 0, self.risk(self.top))
        found = back_to_rows(self.top, self._planner, self._steering, self.risk, harmless, deadline)
        self._may_go_back_to_rows = False
        if found:
            self._latest = self._with_rows = found
        return found

    def _with_blocks_first(self, deadline: float) -> Widening:
        """Measuring blocks takes a plan for each, so it waits until one has failed."""
        if self._widening:
            return self._widening
        if self._with_rows is None:
            self._measure_layers(deadline)
        base, blocks = self._with_rows or self.top, find_blocks(self.structure, self._layers)

        def risk_without(block: Block) -> float:
            widened = {layer.anchor.name: Decision(self._wide) for layer in block.layers}
            plan = self._planner.plan(base.plan.precision, replace(base.adjustments, widened=widened))
            return self._steering.divergence(plan, deadline).typical

        effects = self._effects(base)
        if self._steering.sees_answers:
            effects = reweighed(effects, blocks, self.risk(base), risk_without)
        paying = paying_blocks(effects, blocks, self._costs, self._steering.sees_answers)
        self._widening = self._widening_of(
            base, effects, {each: block.name for block in paying for each in block.layers}
        )
        return self._widening

    def _widening_of(self, base: MeasuredPlan, effects: Mapping[Layer, float], blocks: Mapping[Layer, str]) -> Widening:
        """Each plan widens all that those before it did, so the layers that were widened for speed lead."""
        first = dict.fromkeys(self._free, "") | {each: name for each, name in blocks.items() if each not in self._free}
        steps = widening_order(effects, self._costs, first) if effects else []
        return Widening(base, steps, self._wide, self._planner, self._steering, "the search")

    def _effects(self, base: MeasuredPlan) -> Mapping[Layer, float]:
        noise = base.noise or {}
        return {layer: noise[layer].effect if layer in noise else 0 for layer in self._layers}

    def _measure_layers(self, deadline: float) -> None:
        if self.top.noise is None:
            self.top = replace(self.top, noise=self._steering.noise(self.top.plan, deadline, effects=True))


def _quickest_count(steps: Sequence[Step]) -> int:
    return min(range(len(steps)), key=lambda index: steps[index].time, default=-1) + 1


def _splits_a_block(steps: Sequence[Step], count: int) -> bool:
    return bool(steps[count].block) and steps[count].block == steps[count - 1].block
