"""The engines that `optimize` considers: one for each narrow precision that could be faster.

Only calibration data comes here. A finer search adds its engines to those of `propose`, and `optimize` times, scores
and chooses among them all in the same way.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfstep.api.builder import Builder
from halfstep.data.dataset import Dataset
from halfstep.measure.entrants import Entrant
from halfstep.measure.evaluation import Scoring, evaluate
from halfstep.precision.calibrators import CALIBRATORS, DEFAULT_CALIBRATOR
from halfstep.precision.plan import HALVES, Plan
from halfstep.precision.statistics import Statistics

_STEERING_SAMPLES = 64


@dataclass(frozen=True)
class Proposal(Entrant):
    calibrator: str | None
    risk: float
    """Divergence from the baseline on calibration data."""


@dataclass(frozen=True)
class Proposals:
    engines: list[Proposal]
    calibration_samples: int
    cut_short: bool


def propose(builder: Builder, baseline: Entrant, calibration: Dataset, by_metric: bool, deadline: float) -> Proposals:
    """`by_metric` says that the budget is in a metric, which no single output channel decides."""
    if time.monotonic() > deadline:
        return Proposals([], 0, cut_short=True)
    statistics = builder.calibrate(calibration, part_way_to(deadline, 0.3))
    cut_short = statistics.samples < len(calibration)
    building_ends = part_way_to(deadline, 0.7)
    built: list[tuple[Plan, Entrant]] = []
    for plan in _plans(builder, statistics):
        if built and time.monotonic() > building_ends:
            cut_short = True
            break
        built.append((plan, Entrant(plan.precision, builder.build(plan))))
    steering = calibration.subset(range(min(len(calibration), _STEERING_SAMPLES)))
    entrants = [baseline, *(entrant for _, entrant in built)]
    best: dict[str, Proposal] = {}
    if built:
        trial = evaluate(entrants, steering, Scoring(decode=False), deadline=deadline)
        for (plan, entrant), found in zip(built, trial.comparisons, strict=True):
            risk = found.mean_divergence if by_metric else found.divergence
            if entrant.name not in best or risk < best[entrant.name].risk:
                best[entrant.name] = Proposal(entrant.name, entrant.engine, plan.calibrator, risk)
    return Proposals(list(best.values()), min(statistics.samples, len(calibration)), cut_short)


def part_way_to(deadline: float, share: float) -> float:
    now = time.monotonic()
    return now + (deadline - now) * share


def _plans(builder: Builder, statistics: Statistics) -> Iterator[Plan]:
    """The most promising first. A plan that narrows nothing, or repeats another, is left out."""
    asked = builder.settings.calibrator
    others = [] if asked else [name for name in CALIBRATORS if name != DEFAULT_CALIBRATOR]
    fast = builder.target.open_backend(builder.graph).fast_precisions
    halves = [precision for precision in HALVES if precision in fast]
    recipes = [("int8", asked), *((half, asked) for half in halves), *(("int8", other) for other in others)]
    seen = []
    for precision, calibrator in recipes:
        plan = builder.plan(precision, statistics, calibrator)
        narrows = any(decision.precision == precision for decision in plan.nodes.values())
        if narrows and (content := replace(plan, calibrator=None)) not in seen:
            seen.append(content)
            yield plan
