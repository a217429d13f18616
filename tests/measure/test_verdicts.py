import pytest

from halfstep.measure.verdicts import count_to_settle, judge, judge_budget, passes, shrinking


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
