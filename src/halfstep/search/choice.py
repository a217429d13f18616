"""Which candidate to ship.

The order of trial is fixed by speed and by divergence on calibration data. Scores on held-out data can only veto: to
pick the best of many scores would be to pick the luckiest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.measure.figures import AccuracyComparison, SpeedComparison, outputs_text
from halfstep.measure.verdicts import passes

MISSES = "misses the budget"
_NOT_FASTER = {"same": "is no faster", "slower": "is slower", "undecided": "is not measurably faster"}


@dataclass(frozen=True)
class Contender:
    name: str
    risk: float
    """Divergence from the baseline on calibration data. Infinite if that cannot be told, which bars no other plan."""
    speed: SpeedComparison
    accuracy: AccuracyComparison


@dataclass(frozen=True)
class Choice:
    winner: Contender | None
    """None if the baseline stays."""
    plans_scored: int
    reasons: dict[str, str]


def choose(contenders: Sequence[Contender], strict: bool) -> Choice:
    """The fastest that is measurably faster; if it misses the budget, the fastest of those that are safer."""
    winner, scored, reasons = None, 0, {}
    failed_risk = math.inf
    for contender in sorted(contenders, key=lambda each: -each.speed.speedup):
        if contender.speed.verdict != "faster":
            reason = _NOT_FASTER[contender.speed.verdict]
        elif winner:
            reason = f"is slower than {winner.name}"
        elif math.isfinite(failed_risk) and not contender.risk < failed_risk:
            reason = "is no safer than a plan that failed"
        else:
            scored += 1
            if reason := veto(contender.accuracy, strict):
                failed_risk = contender.risk
            else:
                winner, reason = contender, "is the fastest within the budget"
        reasons[contender.name] = reason
    return Choice(winner, scored, reasons)


def veto(accuracy: AccuracyComparison, strict: bool) -> str:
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
