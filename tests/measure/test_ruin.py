import numpy as np
import pytest

from halfstep.ir.graph import TensorSpec
from halfstep.measure.accuracy.ruin import Ruin


@pytest.fixture
def random():
    return np.random.default_rng(0)


def worst(expected, got, precision="int8"):
    ruin = Ruin([TensorSpec("y", expected.dtype, (1, *expected.shape[1:]))], precision)
    for a, b in zip(expected, got, strict=True):
        ruin.add({"y": a[None]}, {"y": b[None]})
    return ruin.worst


def test_each_format_has_its_own_limit(random):
    expected = random.standard_normal((32, 64))
    assert [worst(expected, expected * 1.09, each).ruined for each in ("fp16", "bf16", "int8")] == [True, True, False]


def test_a_huge_sample_or_a_masks_constant_hides_nothing(random):
    expected = random.standard_normal((32, 64))
    got = expected * 1.5
    expected[0] = got[0] = 1e6 * expected[0]
    expected[:, -1] = got[:, -1] = -1e9
    assert worst(expected, got).ruined


def test_one_faint_channel_counts(random):
    expected = random.standard_normal((64, 100))
    expected[:, 7] *= 1e-3
    assert "one channel" in (harm := worst(expected, expected + 2e-3 * random.standard_normal((64, 100)))).description
    assert harm.ruined


def test_nan_counts_only_where_fp32_has_a_number(random):
    expected = random.standard_normal((8, 4))
    got = expected.copy()
    got[3, 1] = np.nan
    assert worst(expected, got).ruined
    assert not worst(got, expected).ruined


def test_pixels_may_be_one_level_off_and_labels_may_not(random):
    pixels = random.integers(20, 200, (8, 3, 8, 8)).astype(np.uint8)
    assert not worst(pixels, pixels + 1).ruined
    labels = random.integers(100, 200, (50,))
    assert worst(labels, labels + (np.arange(50) % 5 == 0)).ruined


@pytest.mark.parametrize("turn", [lambda table: table, lambda table: table.swapaxes(1, 2)])
def test_a_detector_is_judged_on_its_objects_and_not_on_its_background(random, turn):
    table = random.uniform(0, 1, (8, 400, 9))
    table[..., :4] *= 100
    table[:, 10:, 4] *= 1e-3
    background, scores = table.copy(), table.copy()
    background[:, 10:, [0, 1, 2, 3, 5, 6]] *= 0.3
    scores[:, :10, 4:] *= 0.6
    assert not worst(turn(table), turn(background)).ruined
    assert worst(turn(table), turn(scores)).ruined


@pytest.mark.parametrize(("samples", "least"), [(10, -np.inf), (64, 0)])
def test_a_faint_channel_counts_in_few_samples_and_after_a_relu(random, samples, least):
    expected = random.standard_normal((samples, 100))
    expected[:, 7] *= 1e-3
    got = expected + 5e-3 * random.standard_normal(expected.shape)
    assert worst(np.maximum(expected, least), np.maximum(got, least)).ruined


def test_a_large_negative_result_is_no_mask(random):
    expected = -3e4 + 1e3 * random.standard_normal((32, 1))
    assert worst(expected, 0.6 * expected).ruined
