"""The engines that a search builds, and what their scores allow."""

import math
from dataclasses import dataclass

from halfstep.build.repair.repairs import MeasuredPlan
from halfstep.measure.figures import AccuracyComparison, outputs_text
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.statistics import passes
from halfstep.search.ladder import Ladder

MISSES = "misses the budget"


@dataclass(frozen=True, kw_only=True)
class Candidate(NamedEngine):
    measured: MeasuredPlan
    ladder: Ladder


@dataclass(frozen=True, kw_only=True)
class ScoredCandidate(Candidate):
    metrics: dict[str, float]
    accuracy: AccuracyComparison

    @property
    def risk(self) -> float:
        """Divergence from the baseline on calibration data. Infinite if that cannot be told, which bars no plan."""
        return math.inf if self.accuracy.incomparable or self.accuracy.ruined else self.ladder.risk(self.measured)


def veto(accuracy: AccuracyComparison, strict: bool) -> str:
    """Why a score rules its candidate out, or nothing if it does not."""
    if passes(accuracy.budget, strict):
        return ""
    if accuracy.overflows:
        return "overflows FP16"
    if accuracy.non_finite:
        return "gives NaN or infinity where the baseline does not"
    if accuracy.ruined:
        return f"ruins {outputs_text(accuracy.ruined)}"
    if accuracy.unchecked:
        return "cannot be compared"
    return MISSES if accuracy.budget == "missed" else "is not proven to meet the budget"
