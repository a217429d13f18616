import weakref

import numpy as np
import pytest

from halfstep.errors import DataError
from halfstep.quantize.calibration.batch_padding import PaddedFeed
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.quantize.calibration.calibrators import CALIBRATORS, choose_range
from halfstep.quantize.calibration.statistics import TensorObserver
from halfstep.quantize.planning.planner import make_plan
from tests.quantize.models import feed_for, residual_cnn, transformer


def observe(values, axis=None):
    observer = TensorObserver(axis)
    observer.observe(np.asarray(values, np.float32))
    return observer.result()


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("model", [residual_cnn, lambda: transformer(np.logspace(0, 3, 32, dtype="f"))])
def test_order_and_batching_do_not_change_a_plan(model, calibrator):
    graph = model()
    feed = feed_for(graph, 40)
    feed["x"] *= np.logspace(-1, 1, 40, dtype="f").reshape(-1, *[1] * (feed["x"].ndim - 1))
    batches = np.split(np.random.default_rng(0).permutation(40), [1, 2, 9, 20])
    shuffled = ({name: value[batch] for name, value in feed.items()} for batch in batches)

    whole, streamed = calibrate(graph, [feed]), calibrate(graph, shuffled)

    assert whole.samples == streamed.samples == 40
    assert make_plan(graph, "int8", whole, calibrator) == make_plan(graph, "int8", streamed, calibrator)


@pytest.mark.parametrize("model", [residual_cnn, transformer])
def test_the_filler_of_a_fixed_batch_does_not_change_a_plan(model):
    graph = model()
    feed = feed_for(graph, 3)
    padded = PaddedFeed({name: value[np.arange(8) % 3] for name, value in feed.items()}, 3, 8)

    plain, filled = calibrate(graph, [feed]), calibrate(graph, [padded])

    assert filled.samples == 3
    assert make_plan(graph, "int8", filled, "mse") == make_plan(graph, "int8", plain, "mse")


@pytest.mark.parametrize(
    "move",
    [lambda x: x, lambda x: x.swapaxes(0, 1), lambda x: x.reshape(-1, 4), lambda x: x.swapaxes(0, 1).reshape(-1, 4)],
)
def test_filler_is_found_wherever_the_batch_went(move):
    values, padded = np.random.default_rng(0).normal(size=(4, 4, 4)), PaddedFeed({}, 3, 4)
    np.testing.assert_array_equal(padded.without_padding(move(values[[0, 1, 2, 0]]), -1), move(values[:3]))
    np.testing.assert_array_equal(padded.without_padding(move(values), -1), move(values))


def test_feeds_are_not_kept():
    graph, earlier = transformer(), []

    def feeds():
        for seed in range(6):
            assert all(reference() is None for reference in earlier[:-1])
            feed = feed_for(graph, 2, seed)
            earlier.append(weakref.ref(feed["x"]))
            yield feed

    assert calibrate(graph, feeds()).samples == 12


def test_only_what_a_plan_could_use_is_observed():
    graph = residual_cnn()
    assert set(calibrate(graph, [feed_for(graph)]).tensors) == {"x", "stem", "pooled", "inner", "block", "flat"}


@pytest.mark.parametrize("feeds", [[], [{"wrong": np.zeros((1, 3, 12, 12), "f")}], [{"x": np.zeros((1, 3), "f")}]])
def test_empty_or_wrong_data_is_an_error(feeds):
    with pytest.raises(DataError):
        calibrate(residual_cnn(), feeds)


def test_only_finite_values_count():
    statistics = observe([[1, np.nan, np.nan], [np.inf, -2, np.nan], [3, 0, -np.inf]], axis=-1)

    assert (statistics.low, statistics.high, statistics.non_finite) == (-2, 3, 5)
    assert (statistics.histogram.counts.sum(), statistics.histogram.zeros) == (3, 1)
    np.testing.assert_array_equal(statistics.channels.high, [3, 0, 0])
    np.testing.assert_array_equal(statistics.channels.mean, [2, -1, 0])
    np.testing.assert_array_equal(statistics.channels.mean_square, [5, 2, 0])
    assert observe([np.nan]).magnitude == 0


def test_percentile_agrees_with_numpy():
    values = np.random.default_rng(0).laplace(size=400_000)
    chosen = choose_range(observe(values), "percentile", symmetric=False)
    np.testing.assert_allclose(chosen, np.percentile(values, [0.01, 99.99]), rtol=0.01)


@pytest.mark.parametrize("symmetric", [False, True])
def test_mse_is_as_good_as_a_search_on_the_values(symmetric):
    values = np.abs(np.random.default_rng(0).laplace(size=1_000_000))
    levels = 127 if symmetric else 255

    def error(high):
        return np.mean((np.minimum(np.rint(values * levels / high), levels) * high / levels - values) ** 2)

    chosen = error(choose_range(observe(values), "mse", symmetric=symmetric).high)

    assert chosen < 1.02 * min(map(error, np.linspace(6, values.max(), 20)))
    assert chosen < 0.95 * error(values.max())


def test_entropy_cuts_outliers_and_keeps_a_flat_distribution():
    random = np.random.default_rng(0)
    spiked = choose_range(observe(np.r_[random.standard_normal(200_000), 40]), "entropy", symmetric=True)
    flat = choose_range(observe(random.uniform(0, 1, 200_000)), "entropy", symmetric=False)

    assert 2.5 < spiked.high < 8
    assert flat.high > 0.98


@pytest.mark.parametrize("calibrator", CALIBRATORS)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("values", [[5], [-5], [0, 1], [-1, 0, 1], [1e-30], [-3e38, 3e38], list(range(256))])
def test_few_distinct_values_keep_their_range(values, calibrator, symmetric):
    chosen = choose_range(observe(values * 10), calibrator, symmetric=symmetric)

    assert chosen.low <= 0 <= chosen.high
    assert max(-chosen.low, chosen.high) == pytest.approx(np.abs(values).max(), rel=0.01, abs=0)
