import math

import numpy as np
import pytest

from halfstep.ir.graph import TensorSpec
from halfstep.measure.accuracy.divergence import Divergence
from halfstep.measure.statistics import judge


def diverge(baseline, rival):
    divergence = Divergence([TensorSpec("y", np.dtype("float32"), None)])
    for expected, found in zip(baseline, rival, strict=True):
        divergence.add({"y": expected[None]}, {"y": found[None]})
    return divergence


def worst_channel(baseline, rival, axis):
    expected, found = (np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1) for array in (baseline, rival))
    rms = np.sqrt(np.mean((found - expected) ** 2, 1)) / np.maximum(np.sqrt(np.mean(expected**2, 1)), 1e-6)
    return 100 * rms.max()


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((90, 12), 1), ((90, 7, 16), 1), ((90, 8, 12), 2), ((90, 6, 4, 4), 1), ((9, 32, 32, 3), 3), ((9, 5, 4, 4, 4), 1)],
)
def test_one_faint_ruined_channel_is_the_divergence(shape, axis):
    rng = np.random.default_rng(0)
    baseline = rng.normal(size=shape)
    np.moveaxis(baseline, axis, 0)[2] *= 0.01
    rival = baseline + rng.normal(0, 0.005, shape)
    divergence = diverge(baseline, rival)
    assert divergence.worst == pytest.approx(worst_channel(baseline, rival, axis))
    assert divergence.mean < divergence.worst
    assert judge(divergence.as_change(0).interval, 0.5) == "worse"


def test_a_silent_channel_has_a_floor():
    assert diverge(np.zeros((4, 2)), np.full((4, 2), 1e-8)).worst == pytest.approx(1)


def test_lengths_may_vary():
    baseline = [np.ones((length, 4)) for length in (3, 9, 5)]
    assert diverge(baseline, [each * [1, 1, 1.1, 1] for each in baseline]).worst == pytest.approx(10)


def test_identical_outputs_are_the_same():
    change = diverge(np.ones((5, 3)), np.ones((5, 3))).as_change(0)
    assert (change.estimate, change.interval) == (0, (0, 0))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_fails(fault):
    rival = np.ones((5, 3))
    rival[2, 1] = fault
    divergence = diverge(np.ones((5, 3)), rival)
    assert (divergence.worst, divergence.non_finite) == (math.inf, {"y": 1})
    assert judge(divergence.as_change(0).interval, 0.5) == "worse"
    assert diverge(rival, rival).worst == 0


def test_another_shape_fails():
    divergence = diverge([np.ones((2, 6))], [np.ones((3, 6))])
    assert (divergence.worst, divergence.misshapen) == (math.inf, {"y": 1})


def test_the_interval_covers_about_95_per_cent():
    rng = np.random.default_rng(0)
    covered = []
    for seed in range(150):
        baseline = rng.normal(size=(64, 2))
        low, high = diverge(baseline, baseline + rng.normal(size=(64, 2)) * [0.01, 0.03]).as_change(seed).interval
        covered.append(low <= -3 <= high)
    assert 0.9 <= np.mean(covered) <= 0.99
