import numpy as np
import pytest

from halfstep.measure.accuracy.classification import guessing_rate


def trial(seed, shares, count, skill):
    """Whether a model is taken for guessing if it knows `skill` of the labels, and draws the rest as they fall."""
    random = np.random.default_rng(seed)
    labels, guesses = random.choice(len(shares), (2, count), p=shares)
    answers = np.where(random.random(count) < skill, labels, guesses)
    return guessing_rate(answers.tolist(), labels.tolist(), len(shares)) is not None


@pytest.mark.parametrize("count", [60, 1000])
@pytest.mark.parametrize("shares", [[0.5] * 2, [0.85, 0.15], [0.7, 0.2, 0.1], [0.1] * 10, [0.001] * 1000], ids=len)
def test_guessing_is_told_from_skill_for_any_classes(shares, count):
    assert sum(trial(seed, shares, count, 0) for seed in range(100)) >= 96
    assert sum(trial(seed, shares, count, 0.8) for seed in range(100)) <= 2


def test_always_naming_the_commonest_class_is_guessing():
    assert guessing_rate([0] * 1000, [0] * 970 + [1] * 30, 2) == pytest.approx(0.97)


def test_a_model_below_the_commonest_class_can_have_skill():
    assert guessing_rate([0] * 900 + [1] * 100, [0] * 970 + [1] * 30, 2) is None


def test_labels_of_one_class_are_held_against_an_even_guess():
    assert guessing_rate([3] * 40, [3] * 40, 10) is None
    assert guessing_rate([0, 1] * 20, [1] * 40, 2) == 0.5
