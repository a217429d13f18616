import math
from types import SimpleNamespace

from halfstep.search.by_speed import choose


def candidate(name, speedup, risk, budget="met", verdict="faster"):
    speed = SimpleNamespace(speedup=speedup, verdict=verdict)
    accuracy = SimpleNamespace(budget=budget, overflows=False, non_finite=0, ruined=(), unchecked=())
    return SimpleNamespace(name=name, risk=risk, speed=speed, accuracy=accuracy)


def outcome(*candidates, strict=False):
    choice = choose(candidates, {each.name: each.speed for each in candidates}, strict)
    return choice.winner and choice.winner.name, choice.plans_scored


def test_the_fastest_within_the_budget_wins():
    assert outcome(candidate("bf16", 1.5, 1), candidate("int8", 3, 5, "unproven")) == ("int8", 1)


def test_after_a_miss_the_next_safer_plan_is_scored():
    assert outcome(candidate("int8", 3, 5, "missed"), candidate("bf16", 1.5, 1)) == ("bf16", 2)
    assert outcome(candidate("int8", 3, 5, "unproven"), candidate("bf16", 1.5, 1), strict=True) == ("bf16", 2)


def test_a_riskier_plan_cannot_win_by_luck():
    assert outcome(candidate("a", 3, 5, "missed"), candidate("b", 2, 6)) == (None, 1)


def test_a_speedup_must_be_measurable():
    assert outcome(candidate("int8", 1.2, 1, verdict="undecided")) == (None, 0)


def test_a_failed_plan_of_unknown_risk_bars_no_other():
    assert outcome(candidate("int8", 3, math.inf, "missed"), candidate("bf16", 2, math.inf)) == ("bf16", 2)
