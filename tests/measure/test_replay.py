import json
import math
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.arguments.data import open_data
from halfstep.deadline import OutOfTimeError, until
from halfstep.errors import UsageError
from halfstep.measure.figures import Traffic
from halfstep.measure.named_engines import NamedEngine
from halfstep.measure.speed import replay
from halfstep.measure.statistics import total_ratio_interval
from halfstep.passes.load import load_model
from halfstep.report.terminal import terminal_text
from halfstep.runtime.shape_ranges import with_ranges
from halfstep.search.traffic import varied_requests
from tests.commands import call, pretend_speeds
from tests.models import Net

SIZES = [(1, 3), (2, 5), (1, 3), (3, 4), (2, 5), (1, 3)]


def encoder():
    net = Net()
    return net.model(net.MatMul(net.input("x", ["batch", "length", 16]), net.weight(16, 16)))


def feeds(sizes):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal((*size, 16), np.float32)} for size in sizes]


@pytest.fixture
def clock(monkeypatch):
    """Only calls advance it: by 2 ms in FP32, and else by 1 ms and `first_ms` more at a shape new to that engine."""
    clock, run = SimpleNamespace(now=0.0, first_ms=10, calls=[]), halfstep.Engine.run
    met = weakref.WeakKeyDictionary()

    def timed(engine, feed):
        shapes, shape = met.setdefault(engine, set()), feed["x"].shape[:2]
        clock.now += (2 if engine.precision == "fp32" else 1 + clock.first_ms * (shape not in shapes)) / 1000
        shapes.add(shape)
        clock.calls.append((id(engine), engine.precision, shape))
        return run(engine, feed)

    monkeypatch.setattr(halfstep.Engine, "run", timed)
    monkeypatch.setattr(replay, "time", SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now))
    monkeypatch.setattr(replay, "_MOST_ROUNDS", 6)
    return clock


@pytest.fixture(scope="module")
def engines():
    return [halfstep.build(encoder(), precision=each, threads=1) for each in ("fp32", "fp16")]


def test_first_calls_count_in_every_round_and_decide_the_gate(engines, clock):
    for engine in engines:
        engine.run(feeds(SIZES)[0])
    clock.calls.clear()
    result = halfstep.bench(*engines, data=feeds(SIZES), replay=True, min_speedup=1)
    assert (result.replay, result.rounds) == (Traffic(6, 10, 3), 6)
    assert [each.total_ms for each in result.engines] == pytest.approx([12, 36])
    assert result.engines[1].throughput == pytest.approx(10 / 0.036)
    assert (result.engines[1].percentiles_ms["min"], result.engines[1].percentiles_ms["max"]) == pytest.approx((1, 11))
    (comparison,) = result.comparisons
    assert comparison.interval == pytest.approx((1 / 3, 1 / 3))
    assert (comparison.verdict, comparison.budget, result.passed) == ("slower", "missed", False)
    assert [shape for _, precision, shape in clock.calls if precision == "fp16"] == SIZES * 7
    assert [precision for _, precision, _ in clock.calls[:4]] == ["fp32", "fp16", "fp16", "fp32"]
    assert not {id(each) for each in engines} & {engine for engine, _, _ in clock.calls}


@pytest.mark.parametrize(
    ("data", "batch", "shapes"),
    [
        (feeds([(3, 4), (1, 4), (1, 2)]), 2, [(2, 4), (2, 4), (1, 2)]),
        (feeds([(3, 4)])[0], None, [(1, 4)] * 3),
        (feeds([(1, 0), (2, 4)]), None, [(1, 0), (2, 4)]),
    ],
)
def test_what_a_request_is(engines, clock, data, batch, shapes):
    result = halfstep.bench(engines[0], data=data, batch=batch, replay=True, rounds=3)
    assert [shape for _, _, shape in clock.calls] == shapes * 4
    assert f"takes {2 * len(shapes)}.00 ms for a replay of {len(shapes)} requests" in terminal_text(result)


def test_the_terminal_json_and_html_say_that_it_was_a_replay(engines, clock, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "a.onnx")
    engines[1].save("b.onnx")
    (tmp_path / "data").mkdir()
    for number, feed in enumerate(feeds(SIZES)):
        np.savez(f"data/{number}.npz", **feed)
    outcome = call(capsys, "bench a.onnx b.onnx --data data --replay --threads 1 --json r.json --report r.html")
    for text in (outcome.words, (tmp_path / "r.html").read_text()):
        assert "a replay of 6 requests in 3 shapes" in text and "36.0 ms" in text
    written = json.loads((tmp_path / "r.json").read_text())
    assert written["replay"] == {"requests": 6, "samples": 10, "distinct_shapes": 3}
    assert written["engines"][0]["total_ms"] == pytest.approx(12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give them with --data"),
        ({"data": feeds(SIZES), "streams": 2}, "cannot go with --streams"),
        ({"data": feeds(SIZES[:2]), "rounds": 1}, "--rounds 3 or more"),
    ],
)
def test_what_cannot_be_replayed(engines, options, message):
    with pytest.raises(UsageError, match=message):
        halfstep.bench(*engines, replay=True, **options)


def test_endless_requests_are_not_held_and_end_in_time(engines, clock):
    held = []

    def requests():
        while True:
            assert sum(each() is not None for each in held) <= 1
            (feed,) = feeds([(1, 3)])
            held.append(weakref.ref(feed["x"]))
            yield replay.Request([feed], 1)

    named = [NamedEngine("fp32", engines[0])]
    timings, traffic = replay.replay_engines(named, requests, seconds=0.099)
    assert (traffic.requests, len(timings[0].rounds), clock.now) == (25, 1, pytest.approx(0.1))
    with until(-math.inf), pytest.raises(OutOfTimeError):
        replay.replay_engines(named, requests)


@pytest.mark.parametrize(("rounds", "calls"), [(1, 6), (1, 150), (3, 40), (6, 1), (10, 20)])
def test_the_interval_covers_the_ratio_of_totals_under_drift(rounds, calls):
    rng, covered = np.random.default_rng(0), 0
    work = rng.uniform(1, 5, calls)
    costs = np.array([work, work / 2 + 8 * (np.arange(calls) < calls // 10)])
    for _ in range(400):
        drift = np.exp(np.cumsum(rng.normal(0, 0.005, rounds * calls))).reshape(rounds, calls)
        centre, half_width = total_ratio_interval(*costs[:, None] * drift * rng.lognormal(0, 0.1, (2, rounds, calls)))
        covered += abs(centre - math.log(costs[0].sum() / costs[1].sum())) <= half_width < 0.5
    assert covered >= 0.92 * 400


@pytest.mark.parametrize(
    ("sizes", "most", "batches"),
    [
        ([(2, 4)] * 3, None, None),
        ([(4, 4), (4, 4), (1, 4)], None, None),
        ([(1, 4), (2, 4), (1, 4)], None, [1, 2, 1]),
        ([(2, 4), (2, 5)], None, [2, 2]),
        ([(2, 4), (2, 5)], (1, 8, 16), [1] * 4),
        ([(65, 4), (1, 5)], None, [1] * 66),
    ],
)
def test_which_data_optimize_replays(sizes, most, batches):
    graph = load_model(encoder())
    data = open_data(feeds(sizes), graph)
    requests = varied_requests(with_ranges(graph, {}, {"x": most} if most else {}), data, None, math.inf)
    assert (requests and [each.size for each in requests]) == batches


def optimize(**options):
    return halfstep.optimize(encoder(), feeds(SIZES * 4), max_drop=20, threads=1, **options)


def test_optimize_keeps_fp32_if_first_calls_cost_more_than_later_ones_win(clock, tmp_path):
    result = optimize(timing_cache=tmp_path / "times.json")
    assert (result.chosen, result.replay) == ("fp32", Traffic(24, 40, 3))
    assert [each.total_ms for each in result.candidates[:2]] == pytest.approx([48, 54])
    assert "total time for a replay of 24 requests in 3 shapes" in " ".join(terminal_text(result).split())
    clock.first_ms = 1
    again = optimize(timing_cache=tmp_path / "times.json")
    assert (again.chosen, again.replay, again.timings_cached) == ("fp32", result.replay, True)
    assert optimize().chosen != "fp32"


def test_optimize_times_one_shape_if_it_is_given(monkeypatch):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    result = optimize(shapes={"x": (1, 4, 16)})
    assert (result.chosen, result.replay, result.candidates[0].total_ms) == ("int8", None, None)
