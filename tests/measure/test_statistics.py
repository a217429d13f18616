from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy.stats import binomtest

from halfstep.measure.statistics import (
    change_from_bootstrap,
    change_in_hits,
    count_to_settle,
    judge,
    judge_budget,
    mcnemar,
    passes,
    resampling_weights,
    shrinking,
)


@cache
def interval(gained, lost, samples):
    return change_in_hits(gained, lost, samples).interval


def simulated_intervals(gain_rate, loss_rate, samples):
    counts = np.random.default_rng(0).multinomial(samples, [gain_rate, loss_rate, 1 - gain_rate - loss_rate], 3000)
    return [interval(int(gained), int(lost), samples) for gained, lost, _ in counts]


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (5, 0), (6, 0), (12, 7), (30, 55), (9, 9)])
def test_the_p_value_is_the_exact_binomial_test(gained, lost):
    assert mcnemar(gained, lost) == pytest.approx(binomtest(gained, gained + lost).pvalue)


@pytest.mark.parametrize("samples", [6, 60, 10_000])
def test_the_interval_excludes_zero_exactly_when_mcnemar_does(samples):
    for gained in range(min(samples, 40) + 1):
        for lost in range(min(samples - gained, 40) + 1):
            change = change_in_hits(gained, lost, samples)
            low, high = change.interval
            assert (low > 0 or high < 0) == (change.p_value < 0.05), (gained, lost)
            assert -100 <= low <= change.estimate <= high <= 100


@pytest.mark.parametrize(
    ("gain_rate", "loss_rate", "samples"),
    [(0.002, 0.002, 10_000), (0.01, 0.02, 600), (0.0, 0.03, 600), (0.05, 0.3, 200), (0.1, 0.1, 100), (0.02, 0.9, 64)],
)
def test_intervals_cover_about_95_per_cent(gain_rate, loss_rate, samples):
    truth = 100 * (gain_rate - loss_rate)
    covered = np.mean([low <= truth <= high for low, high in simulated_intervals(gain_rate, loss_rate, samples)])
    assert 0.935 <= covered <= 0.98


def test_equally_good_engines_are_almost_never_told_apart():
    verdicts = Counter(judge(each, 0.5) for each in simulated_intervals(0.01, 0.01, 600))
    assert max(verdicts["better"], verdicts["worse"]) / 3000 < 0.025


def test_no_disagreement_on_few_samples_proves_little():
    assert interval(0, 0, 100) == pytest.approx((-3.7, 3.7), abs=0.01)
    assert judge(interval(0, 0, 100), 0.5) == "undecided"
    assert judge(interval(0, 0, 1000), 0.5) == "same"


@pytest.mark.parametrize("lost", [0, 3, 20, 400])
def test_five_more_hits_in_ten_thousand_are_not_better(lost):
    assert judge(interval(lost + 5, lost, 10_000), 0.5) in ("same", "undecided")


def test_the_count_that_settles_does_settle():
    change = change_in_hits(2, 6, 200)
    count = count_to_settle(change.interval_at, 200, 0.5)
    assert 200 < count < 800
    assert judge(change.interval_at(count), 0.5) == "worse"


def test_a_bootstrap_of_a_mean_covers_about_95_per_cent():
    rng, weights = np.random.default_rng(0), resampling_weights(150, 400, seed=0)
    changes = [change_from_bootstrap(x.mean(), weights @ x / 150, 150) for x in rng.normal(1, 20, (600, 150))]
    assert 0.92 <= np.mean([change.interval[0] <= 1 <= change.interval[1] for change in changes]) <= 0.98
    for change in changes:
        assert (change.interval[0] > 0 or change.interval[1] < 0) == (change.p_value < 0.05)


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((-0.4, 0.5), "same"),
        ((0.1, 0.3), "same"),
        ((-0.3, -0.1), "same"),
        ((0.1, 0.6), "better"),
        ((-0.6, -0.1), "worse"),
        ((0.0, 0.6), "undecided"),
        ((-0.6, 0.1), "undecided"),
    ],
)
def test_the_margin_comes_before_significance(interval, verdict):
    assert judge(interval, 0.5) == verdict


@pytest.mark.parametrize(
    ("estimate", "interval", "budget"),
    [(-0.2, (-0.9, 0.5), "met"), (-0.2, (-1.1, 0.7), "unproven"), (-1.1, (-3, 0.8), "missed")],
)
def test_budgets(estimate, interval, budget):
    assert judge_budget(estimate, interval, -1) == budget


def test_a_loss_of_exactly_the_budget_is_not_missed():
    assert judge_budget(-(0.1 + 0.2), (-1, 0), -0.3) == "unproven"


def test_strict_demands_met():
    assert [passes(budget, strict=False) for budget in ("met", "unproven", "missed")] == [True, True, False]
    assert [passes(budget, strict=True) for budget in ("met", "unproven", "missed")] == [True, False, False]


def test_halving_an_interval_takes_four_times_the_count():
    assert 400 <= count_to_settle(shrinking(0, (-1, 1), 100), 100, margin=0.5) <= 450
    assert 400 <= count_to_settle(shrinking(2, (-2, 6), 100), 100, margin=0.5) <= 450


def test_no_count_when_settled_or_hopeless():
    assert count_to_settle(shrinking(2, (1, 3), 100), 100, margin=0.5) is None
    assert count_to_settle(shrinking(0, (-1, 1), 100), 100, margin=0) is None
