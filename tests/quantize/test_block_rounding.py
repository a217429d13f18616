import numpy as np
import pytest

from halfstep.ir.nibbles import INT4, UINT4
from halfstep.quantize.block_rounding import Grid, round_in_blocks
from halfstep.quantize.calibration.drift import InputDrift
from halfstep.quantize.compensation import Feedback
from tests.four_bit_models import WIDTH, correlated
from tests.models import relative_error

GRIDS = [Grid(UINT4, 32), Grid(INT4, 64), Grid(np.dtype(np.uint8), 16)]


def weights(outputs=48, seed=0):
    return np.random.default_rng(seed).standard_normal((WIDTH, outputs), np.float32)


def drift_of(read, exact=None):
    return InputDrift(np.split(read, 8), np.split(read if exact is None else exact, 8))


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e4])
def test_plain_rounding_errs_by_half_a_step_at_any_size(grid, size):
    given = weights(4100) * np.float32(size)
    given[:, 0], given[:32, 1], given[:, 2] = 0, 0, np.abs(given[:, 2])
    rounded = round_in_blocks(given, grid)

    steps = rounded.scales.astype(np.float32).repeat(grid.block, axis=1).T
    assert rounded.grid == grid and (steps > 0).all()
    assert rounded.scales.dtype == (np.float16 if size >= 1 else np.float32)
    assert (np.abs(rounded.values() - given) <= steps / 2 + np.abs(given) * 2.0**-9).all()
    assert not rounded.values()[given == 0].any()
    assert relative_error(rounded.values(), given) < (0.12 if grid.bits == 4 else 0.006)


@pytest.mark.parametrize("grid", GRIDS[:2])
def test_searched_scales_beat_the_extremes(grid):
    given, unrelated = weights(), Feedback.of(np.eye(WIDTH)[None], 0.01)
    plain, searched = (relative_error(round_in_blocks(given, grid, each).values(), given) for each in (None, unrelated))
    assert searched < 0.97 * plain


def test_compensation_helps_on_other_rows():
    given, (seen, unseen) = weights(), np.split(correlated(np.random.default_rng(0), 2048), 2)
    plain, compensated = (
        relative_error(unseen @ round_in_blocks(given, GRIDS[0], each).values(), unseen @ given)
        for each in (None, drift_of(seen).feedback)
    )
    assert compensated < plain / 2


def test_feedback_solves_the_damped_moments():
    rows = correlated(np.random.default_rng(0), 256)
    moments = rows.T @ rows
    damped = moments / np.diag(moments).mean() + 0.1 * np.eye(WIDTH)
    solved = Feedback.of(moments[None], 0.1).solved(weights()[None])[0]
    assert relative_error(damped @ solved, weights()) < 1e-4


def test_weights_undo_a_drift_that_their_input_predicts():
    random, given = np.random.default_rng(0), weights()
    exact = random.standard_normal((2048, WIDTH), np.float32)
    read = exact + exact @ weights(WIDTH, seed=1) / 60
    assert relative_error(read @ given, exact @ given) > 0.1
    assert relative_error(read @ drift_of(read, exact).corrected(given), exact @ given) < 0.01


@pytest.mark.parametrize("kind", ["noise", "other rows"])
def test_weights_do_not_follow_a_drift_that_is_chance(kind):
    random, given = np.random.default_rng(0), weights()
    read = random.standard_normal((128, WIDTH), np.float32)
    exact = read[::-1] if kind == "other rows" else read + random.standard_normal(read.shape, np.float32) / 4
    assert relative_error(drift_of(read, exact).corrected(given), given) < 0.02


@pytest.mark.parametrize("odd", [0, np.nan, np.inf, 1e15, 1e30])
def test_an_odd_row_does_not_spoil_the_others(odd):
    given, rows = weights(), correlated(np.random.default_rng(0), 1024)
    spoiled = rows.copy()
    spoiled[5, :] = odd
    usual, found = (
        relative_error(rows @ round_in_blocks(given, GRIDS[0], drift_of(each).feedback).values(), rows @ given)
        for each in (rows, spoiled)
    )
    assert found < 1.1 * usual


def test_rows_that_are_all_zero_leave_the_weights_near():
    drift, given = drift_of(np.zeros((8, WIDTH), np.float32)), weights()
    assert relative_error(round_in_blocks(drift.corrected(given), GRIDS[0], drift.feedback).values(), given) < 0.09


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-19, 1e25])
def test_rows_whose_squares_leave_fp32s_range_leave_the_weights_near(size):
    given, seen = weights(), correlated(np.random.default_rng(0), 256) * np.float32(size)
    drift = drift_of(seen)
    assert relative_error(round_in_blocks(drift.corrected(given), GRIDS[0], drift.feedback).values(), given) < 0.25
