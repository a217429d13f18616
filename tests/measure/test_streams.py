import threading
from types import SimpleNamespace

import numpy as np
import pytest

import halfstep
from halfstep.errors import DataError, UsageError
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed import latency
from halfstep.report.terminal import terminal_text
from tests.commands import classifier

FEED = {"x": np.zeros(1)}


def named(run):
    return NamedEngine("engine", SimpleNamespace(run=run))


def test_throughput_is_the_sum_of_the_streams_rates(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: getattr(clock, "now", 0)))

    def taking(seconds):
        return lambda feed: setattr(clock, "now", getattr(clock, "now", 0) + seconds)

    engines = [named(taking(0.25)), named(taking(2**-7))]
    timings, (slow, fast) = latency.time_under_load(engines, [FEED] * 2, 3, rounds=2)
    assert [each.median for each in timings] == [0.25, 2**-7]
    assert (slow.round_medians, fast.median) == (pytest.approx([0.25 / 3] * 2), pytest.approx(2**-7 / 3))


def test_calls_overlap_and_each_has_its_own_inputs():
    together, seen = threading.Barrier(3, timeout=30), set()

    def run(feed):
        if id(feed["x"]) not in seen:
            seen.add(id(feed["x"]))
            together.wait()

    latency.time_under_load([named(run)], [FEED], 3, rounds=1)
    assert len(seen) == 3


def test_one_streams_error_stops_them_all():
    failing = iter([False] * 5 + [True])

    def run(feed):
        if next(failing, False):
            raise DataError("Bad index.")

    with pytest.raises(DataError, match="Bad index"):
        latency.time_under_load([named(run)], [FEED], 4, rounds=1)


def test_bench_shares_out_the_cores_and_gives_an_interval(monkeypatch, tmp_path):
    monkeypatch.setattr("halfstep.api.bench.allowed_cores", lambda: 7)
    result = halfstep.bench(classifier(), classifier(), streams=3, rounds=6, batch=4, report=tmp_path / "r.html")
    for engine in result.engines:
        low, high = engine.throughput_interval
        assert engine.threads == 2 and low <= engine.throughput <= high
    assert all("3 streams of 2 threads" in each for each in (terminal_text(result), (tmp_path / "r.html").read_text()))
    for wrong in (0, 1000):
        with pytest.raises(UsageError, match="--streams"):
            halfstep.bench(classifier(), streams=wrong)
