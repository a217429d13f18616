"""Turns a 95% interval into a verdict. Here a positive change is always a gain."""

import math
from collections.abc import Callable
from typing import Literal

Interval = tuple[float, float]
Verdict = Literal["same", "better", "worse", "faster", "slower", "undecided"]
Budget = Literal["met", "unproven", "missed"]

ACCURACY_MARGIN = 0.5
TIME_MARGIN = 2.0

_MAX_COUNT = 10**8
_ROUNDING = 1e-9
"""A loss of exactly the budget is within it, however the subtraction rounded."""


def judge(interval: Interval, margin: float, gain: Verdict = "better", loss: Verdict = "worse") -> Verdict:
    low, high = interval
    if -margin <= low and high <= margin:
        return "same"
    if low > 0:
        return gain
    return loss if high < 0 else "undecided"


def judge_budget(estimate: float, interval: Interval, floor: float) -> Budget:
    if interval[0] >= floor - _ROUNDING:
        return "met"
    return "unproven" if estimate >= floor - _ROUNDING else "missed"


def passes(budget: Budget | None, strict: bool) -> bool:
    return budget != "missed" and not (strict and budget == "unproven")


def count_to_settle(interval_at: Callable[[int], Interval], count: int, margin: float) -> int | None:
    """About how many samples or rounds like these would end an `undecided`. None if it has ended, or never would."""
    return _count_until(lambda trial: judge(interval_at(trial), margin) != "undecided", count)


def count_to_prove(interval_at: Callable[[int], Interval], count: int, floor: float) -> int | None:
    """The same for an `unproven`: the count at which the whole interval would be within the budget."""
    return _count_until(lambda trial: interval_at(trial)[0] >= floor - _ROUNDING, count)


def shrinking(estimate: float, interval: Interval, count: int) -> Callable[[int], Interval]:
    """The interval at other counts, if its width goes as one over the count's root."""

    def interval_at(trial: int) -> Interval:
        factor = math.sqrt(count / trial)
        return estimate + (interval[0] - estimate) * factor, estimate + (interval[1] - estimate) * factor

    return interval_at


def _count_until(is_settled: Callable[[int], bool], count: int) -> int | None:
    if is_settled(count):
        return None
    while count < _MAX_COUNT:
        count = _round_up(count * 1.1)
        if is_settled(count):
            return count
    return None


def _round_up(count: float) -> int:
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return math.ceil(count / unit) * unit
