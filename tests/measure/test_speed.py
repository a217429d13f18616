from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter

from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed.latency import compare_speed, find_instability
from halfstep.timer import Timing, time_interleaved


def wander(rng, count, correlation, spread):
    steps = rng.normal(0, spread * np.sqrt(1 - correlation**2), count + 200)
    return lfilter([1], [1, -correlation], steps)[200:]


def simulate(rng, speedup, rounds, noise=0.05, correlation=0.0, stalls=0.0):
    """Two engines on a machine whose speed drifts by 40%, each with noise and stalls of its own."""
    drift = 1.2 + 0.2 * np.sin(np.linspace(0, 5, rounds) + rng.uniform(0, 6))
    timings = []
    for latency in (1e-3, 1e-3 / speedup):
        stalled = np.where(rng.random(rounds) < stalls, rng.uniform(2, 10, rounds), 1)
        times = latency * drift * stalled * np.exp(wander(rng, rounds, correlation, noise))
        timings.append(Timing([], [[time] for time in times.tolist()]))
    return timings


def compare(timings, **options):
    return compare_speed(("a", "b"), *timings, **options)


@pytest.mark.parametrize(
    "machine",
    [{"rounds": 30}, {"rounds": 200}, {"rounds": 200, "correlation": 0.8}, {"rounds": 100, "stalls": 0.1}],
    ids=str,
)
def test_intervals_cover_about_95_per_cent(machine):
    rng = np.random.default_rng(0)
    intervals = [compare(simulate(rng, 1.3, **machine)).interval for _ in range(500)]
    assert 0.93 <= np.mean([low <= 1.3 <= high for low, high in intervals]) <= 0.985


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_an_engine_against_itself_is_almost_never_faster(correlation):
    rng = np.random.default_rng(1)
    verdicts = Counter(compare(simulate(rng, 1.0, 200, correlation=correlation)).verdict for _ in range(1500))
    assert max(verdicts["faster"], verdicts["slower"]) / 1500 < 0.04


@pytest.mark.parametrize(("speedup", "verdict"), [(1.05, "faster"), (0.95, "slower"), (1.008, "same")])
def test_small_differences_show_through_drift(speedup, verdict):
    comparison = compare(simulate(np.random.default_rng(2), speedup, 400, noise=0.02))
    assert comparison.verdict == verdict
    assert comparison.speedup == pytest.approx(speedup, abs=0.005)
    assert comparison.rounds_to_settle is None


def test_undecided_says_how_many_rounds_would_settle_it():
    comparison = compare(simulate(np.random.default_rng(3), 1.0, 20, noise=0.2))
    assert comparison.verdict == "undecided"
    assert comparison.rounds_to_settle > 20


def test_a_required_speedup_is_a_budget():
    timings = simulate(np.random.default_rng(4), 1.5, 40)
    found = compare(timings)
    required = [1.2, (found.interval[0] + found.speedup) / 2, 1.8]
    assert [compare(timings, min_speedup=each).budget for each in required] == ["met", "unproven", "missed"]


@pytest.mark.parametrize(("device", "threads"), [("cpu", 1), ("cpu", 2), ("cuda", 2)])
def test_drift_is_reported_and_fewer_threads_are_advised_only_where_they_can_help(device, threads):
    baseline = NamedEngine("a", SimpleNamespace(device=device, threads=threads))
    (finding,) = find_instability(simulate(np.random.default_rng(5), 1, 200), baseline)
    assert (finding.code, "--threads" in finding.advice) == ("unstable-timing", (device, threads) == ("cpu", 2))
    assert find_instability([Timing([], [[1.0], [1.1]] * 20)], baseline) == []


class Machine:
    """A clock that only calls move. It slows down steadily, and a first call is slow."""

    def __init__(self):
        self.now, self.log = 0.0, []

    def call(self, name, latency):
        def run():
            self.now += latency * (1 + 0.4 * self.now) * (1 if name in self.log else 50)
            self.log.append(name)

        return run

    def time(self, latencies, **options):
        calls = [self.call(name, latency) for name, latency in enumerate(latencies)]
        return time_interleaved(calls, clock=lambda: self.now, **options)


def test_interleaving_cancels_a_steady_slowdown():
    assert compare(Machine().time([1e-3, 5e-4])).speedup == pytest.approx(2, rel=0.002)
    assert compare(Machine().time([1e-3, 1e-3])).verdict == "same"


def test_the_order_rotates():
    machine = Machine()
    machine.time([0.01] * 3, rounds=3)
    assert machine.log[-9:] == [0, 1, 2, 1, 2, 0, 2, 0, 1]


def test_fast_calls_repeat_within_a_round_and_warm_up_is_kept_apart():
    fast, slow = Machine().time([1e-4, 1e-2], seconds=0.1)
    assert len(fast.rounds) == len(slow.rounds) == 30
    assert (len(fast.rounds[0]), len(slow.rounds[0])) == (20, 1)
    assert fast.warmup[0] == pytest.approx(5e-3)
    assert max(fast.round_medians) < 2e-4
