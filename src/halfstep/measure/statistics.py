"""The change in a metric between two engines that saw the same samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr, betaincinv, ndtri

from halfstep.measure.verdicts import Interval, shrinking

_TAIL = 0.025
_Z = float(ndtri(1 - _TAIL))
_BISECTIONS = 50
_MIN_RESAMPLED = 10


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
    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0


def change_from_bootstrap(estimate: float, replicates: np.ndarray, samples: int) -> Change:
    """A percentile interval, and the p-value that agrees with it. A handful of samples shows nothing."""
    ordered = np.sort(replicates)
    tail = math.ceil(_TAIL * len(ordered))
    low, high = min(float(ordered[tail - 1]), estimate), max(float(ordered[-tail]), estimate)
    resampled = shrinking(estimate, (low, high), samples)

    def interval_at(count: int) -> Interval:
        return resampled(count) if count >= _MIN_RESAMPLED else (-100.0, 100.0)

    beyond_zero = max(min(int(np.sum(replicates <= 0)), int(np.sum(replicates >= 0))), 1)
    p_value = min(1.0, 2 * beyond_zero / len(replicates)) if samples >= _MIN_RESAMPLED else 1.0
    return Change(estimate, p_value, samples, interval_at)


def resampling_weights(samples: int, replicates: int, seed: int) -> np.ndarray:
    """How often each sample is drawn in each bootstrap replicate: [replicates, samples]."""
    return np.random.default_rng(seed).multinomial(samples, np.full(samples, 1 / samples), replicates)


def _lower_bound(gained: float, lost: float, samples: int) -> float:
    """Tango's score bound, which covers close to 95% even when few samples differ.

    Just short of significance it clears zero where the exact test does not. There the exact bound, conditional on the
    number of samples that differ, takes its place.
    """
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
