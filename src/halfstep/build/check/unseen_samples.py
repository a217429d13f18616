"""Whether a plan's gains would serve samples that calibration has not seen.

Gains go by each channel's extremes, so they never clip a calibration sample, however badly they clip the next one.
"""

from halfstep import progress
from halfstep.build.check.self_check import SelfCheck
from halfstep.build.repair.repairs import MeasuredPlan
from halfstep.ir.lazy import cached_property
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.plan import Plan
from halfstep.quantize.planning.planner import Planner

_ONE_IN = 4
_MOST_GAP = 1.6
"""How many times more a sample may err for not having been calibrated on."""


class UnseenSamples:
    """Some of the check's samples, and a planner that was calibrated without them."""

    def __init__(self, check: SelfCheck, planner: Planner, sound: float) -> None:
        """`sound` is the share of the ruin limit under which a gap does no harm."""
        self._check, self._planner, self._sound = check, planner, sound
        self._places = sorted(check.cases)[1::_ONE_IN]

    def are_served(self, trial: MeasuredPlan, before: MeasuredPlan) -> bool:
        if not self._places:
            return True
        with progress.step("Trying a repair on other samples"):
            unseen = self._ratio(self._without_them.plan(trial.plan.precision, trial.adjustments))
            return unseen <= _MOST_GAP * self._ratio(trial.plan) or unseen <= min(self._sound, self._ratio(before.plan))

    @cached_property
    def _without_them(self) -> Planner:
        feeds = (feed for place, feed in enumerate(self._check.feeds) if place not in self._places)
        return self._planner.with_statistics(calibrate(self._check.structure.model, feeds, self._check.threads))

    def _ratio(self, plan: Plan) -> float:
        graph = apply_plan(self._check.structure.model, plan)
        return self._check.steady_ratios(graph, plan.precision, self._places)[0]
