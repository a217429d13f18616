"""95% intervals on the change between two engines, and the verdicts that they give. A positive change is a gain.

SciPy is imported where it is used, since running an engine needs these types but must not load it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

Interval = tuple[float, float]
Verdict = Literal["same", "better", "worse", "faster", "slower", "undecided"]
Budget = Literal["met", "unproven", "missed"]

ACCURACY_MARGIN = 0.5
TIME_MARGIN = 2.0

_TAIL = 0.025
_Z = 1.959963984540054
"""The normal distribution's quantile for that tail."""
_BISECTIONS = 50
_MIN_RESAMPLED = 10
_BLOCKS = 10
"""Neighbouring rounds are correlated, so the interval is over this many long runs of rounds."""
_MIN_BLOCK = 3
"""The fewest rounds whose median ignores one that lost its core to another process."""
MIN_ROUNDS = 2 * _MIN_BLOCK
_DEALT_BLOCKS = 11
"""A prime, so that no block keeps step with the engines' rotation or with a pattern in the data."""
_MAX_CORRELATION = 0.6
"""Ten blocks estimate their own correlation too roughly to trust a larger value."""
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


@dataclass(frozen=True)
class Change:
    """In points, with a gain positive."""

    estimate: float
    p_value: float | None
    samples: int
    interval_at: Callable[[int], Interval]
    """The 95% interval that this many such samples would give."""

    @property
    def interval(self) -> Interval:
        return self.interval_at(self.samples)


def change_in_hits(gained: int, lost: int, samples: int) -> Change:
    """From the samples that only the rival gets right, and those that only the baseline does."""

    def interval_at(count: int) -> Interval:
        up, down = gained * count / samples, lost * count / samples
        return 100 * _lower_bound(up, down, count), -100 * _lower_bound(down, up, count)

    return Change(100 * (gained - lost) / samples, mcnemar(gained, lost), samples, interval_at)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0


def change_from_bootstrap(estimate: float, replicates: np.ndarray, samples: int, most: float = 100.0) -> Change:
    """A percentile interval, and the p-value that agrees with it.

    A handful of samples shows nothing, so their interval is all that the metric can change by, which is `most`.
    """
    ordered = np.sort(replicates)
    tail = math.ceil(_TAIL * len(ordered))
    low, high = min(float(ordered[tail - 1]), estimate), max(float(ordered[-tail]), estimate)
    resampled = shrinking(estimate, (low, high), samples)

    def interval_at(count: int) -> Interval:
        return resampled(count) if count >= _MIN_RESAMPLED else (-most, most)

    beyond_zero = max(min(int(np.sum(replicates <= 0)), int(np.sum(replicates >= 0))), 1)
    p_value = min(1.0, 2 * beyond_zero / len(replicates)) if samples >= _MIN_RESAMPLED else 1.0
    return Change(estimate, p_value, samples, interval_at)


def resampling_weights(samples: int, replicates: int, seed: int | np.random.Generator) -> np.ndarray:
    """How often each sample is drawn in each bootstrap replicate: [replicates, samples]."""
    return np.random.default_rng(seed).multinomial(samples, np.full(samples, 1 / samples), replicates)


def small_sample_widening(samples: int) -> float:
    """A bootstrap of few samples is too narrow, by about as much as Student's t is wider than the normal."""
    return math.sqrt(samples / (samples - 1)) * (_student(samples) / _Z)


def widening_for_changed(changed: int, samples: int) -> float:
    """The same where only some samples differ between two engines, as only they tell how far the difference spreads.

    One degree of freedom more than there are of them comes close to the exact bound on a count of rare events.
    """
    return math.sqrt(samples / (samples - 1)) * _student(min(changed + 2, samples)) / _Z if samples > 1 else 1.0


def block_interval(rounds: np.ndarray) -> tuple[float, float]:
    """The centre and half-width for values that were measured one after another."""
    blocks = np.array([np.median(block) for block in np.array_split(rounds, min(_BLOCKS, len(rounds) // _MIN_BLOCK))])
    return float(blocks.mean()), _half_width(blocks)


def total_ratio_interval(baseline: np.ndarray, rival: np.ndarray) -> tuple[float, float]:
    """The log of the ratio of two totals, and its half-width by the delta method. Both are [rounds, calls].

    Blocks are whole rounds if there are enough. Otherwise the calls are dealt out in turn, so that each block has its
    share of the slow first ones.
    """
    rounds, calls = baseline.shape
    if rounds >= MIN_ROUNDS:
        block_of = np.repeat(np.arange(rounds) * min(_BLOCKS, rounds) // rounds, calls)
    else:
        block_of = np.arange(baseline.size) % _DEALT_BLOCKS
    first, second = (np.bincount(block_of, each.ravel()) for each in (baseline, rival))
    return math.log(first.sum() / second.sum()), _half_width(first / first.mean() - second / second.mean())


def _half_width(blocks: np.ndarray) -> float:
    """Of the interval on their mean."""
    deviations = blocks - blocks.mean()
    squares = float(deviations @ deviations)
    observed = float(deviations[1:] @ deviations[:-1]) / squares if squares else 0.0
    correlation = min(max(observed + 1 / len(blocks), 0), _MAX_CORRELATION)  # Centring biases it by that much.
    variance = squares / (len(blocks) - 1) / len(blocks) * (1 + correlation) / (1 - correlation)
    return _student(len(blocks)) * math.sqrt(variance)


def _student(samples: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(samples - 1, 1 - _TAIL))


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


def _lower_bound(gained: float, lost: float, samples: int) -> float:
    """Tango's score bound, which covers close to 95% even when few samples differ.

    Just short of significance it clears zero where the exact test does not. There the exact bound, conditional on the
    number of samples that differ, takes its place.
    """
    from scipy.special import betaincinv

    score = _score_bound(gained, lost, samples)
    least_share = float(betaincinv(gained, lost + 1, _TAIL)) if gained else 0.0
    exact = (gained + lost) / samples * (2 * least_share - 1)
    return score if (score > 0) == (exact > 0) else exact


def _score_bound(gained: float, lost: float, samples: int) -> float:
    low, high = -1.0, (gained - lost) / samples
    for _ in range(_BISECTIONS):
        trial = (low + high) / 2
        linear = (2 * samples - gained + lost) * trial - gained - lost
        root = math.sqrt(max(linear**2 + 8 * samples * lost * trial * (1 - trial), 0))
        loss_rate = (root - linear) / (4 * samples)  # The likeliest, if the true difference were `trial`.
        variance = max(samples * (2 * loss_rate + trial * (1 - trial)), 0)
        if gained - lost - samples * trial > _Z * math.sqrt(variance):
            low = trial
        else:
            high = trial
    return low
