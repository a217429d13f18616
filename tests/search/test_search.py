import json
import time
from types import SimpleNamespace

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.runtime.program import CpuProgram
from halfstep.build.pipeline import Builder
from halfstep.build.repair.steering import Steering
from halfstep.build.repair.widening import Costs
from halfstep.runtime.introspect import file_of
from halfstep.search import by_speed, search, timing
from halfstep.timer import Timing
from tests.diagnose.faults import cancelled_offsets, codes, noise
from tests.models import Net, run_onnxruntime


def pretend(monkeypatch, cost=lambda name: 0.1, halves=()):
    """INT8 takes 1 ms, FP32 2 ms, and each widened layer adds its `cost`.

    Whatever the processor, the 16-bit formats that it has are `halves`, and they take 1.6 ms.
    """
    initialise = CpuBackend.__init__

    def with_halves(backend, *arguments, **options):
        initialise(backend, *arguments, **options)
        backend.fast_precisions = ("fp32", "int8", *halves)

    def milliseconds(candidate):
        if candidate.engine.precision in halves:
            return 1.6
        if candidate.engine.precision != "int8":
            return 2
        widened = candidate.measured.adjustments.widened
        return 1 + sum(map(cost, widened))

    def pretended_costs(*arguments):
        layers = arguments[-1]
        return Costs(1, {layer: cost(layer.anchor.name) for layer in layers}, {layer: {} for layer in layers})

    def timings(engines, feeds, **_):
        return [Timing([], [[milliseconds(each) / 1000]] * 30) for each in engines]

    monkeypatch.setattr(CpuBackend, "__init__", with_halves)
    monkeypatch.setattr(timing.SearchTimer, "layer_costs", pretended_costs)
    monkeypatch.setattr(timing, "time_engines", timings)


def optimize(model, data=None, **options):
    return halfstep.optimize(model, data or noise(48, seed=1), **{"calib": noise(32), "threads": 1} | options)


def chosen(result):
    return next(each for each in result.candidates if each.name == result.chosen)


def test_only_the_layers_at_fault_are_widened(monkeypatch):
    pretend(monkeypatch)
    result = optimize(cancelled_offsets(2, 6), max_drop=8)
    assert (result.chosen, result.budget, result.plans_scored) == ("int8+2xfp32", "met", 2)
    assert set(chosen(result).widened) == {"conv3", "conv7"}
    assert result.diagnosed == "int8"
    assert {finding.nodes for finding in result.findings[:2]} == {("conv2", "conv3"), ("conv6", "conv7")}
    assert "widened by the search" in file_of(result.engine).metadata.reasons["conv3"]


def test_with_labels_each_miss_leads_to_a_safer_plan(monkeypatch):
    pretend(monkeypatch)
    model = cancelled_offsets(2, 6)
    net = Net()
    net.nodes, net.initializers = list(model.graph.node), list(model.graph.initializer)
    net.input("x", ["batch", 8, 6, 6])
    model = net.model(net.Flatten(net.GlobalAveragePool(model.graph.output[0].name), outputs=["scores"]))
    data = noise(200, seed=1)
    data["labels"] = run_onnxruntime(model, data)["scores"].argmax(axis=1)
    result = optimize(model, data, max_drop=6)
    *missed, winner = result.candidates[1:]
    assert (winner.name, result.plans_scored) == (result.chosen, len(missed) + 1)
    assert {each.eval.budget for each in missed} == {"missed", "unproven"}
    assert (result.budget, result.unproven) == ("met", missed[-1].name)
    assert set(winner.widened[:2]) == {"conv3", "conv7"}
    assert all(winner.widened[: len(each.widened)] == each.widened for each in missed)


def test_the_plans_do_not_depend_on_the_held_out_data(monkeypatch):
    pretend(monkeypatch)
    plans = [
        file_of(optimize(cancelled_offsets(2), noise(48, seed), max_drop=8).engine).metadata.plan for seed in (1, 2)
    ]
    assert plans[0] == plans[1] != {}


def test_no_plan_is_built_that_would_be_slower_than_fp32(monkeypatch):
    pretend(monkeypatch, cost=lambda name: 0.6)
    result = optimize(cancelled_offsets(2, 6), max_drop=8)
    assert ([each.name for each in result.candidates], result.chosen) == (["fp32", "int8"], "fp32")
    assert "budget-missed" in codes(result)


@pytest.mark.parametrize(("cost", "winner"), [(0.1, "int8+1xfp16"), (0.9, "fp16")])
def test_a_sound_16_bit_format_is_both_a_candidate_and_the_wide_precision(monkeypatch, cost, winner):
    pretend(monkeypatch, cost=lambda name: cost, halves=("fp16",))
    result = optimize(cancelled_offsets(2), max_drop=15)
    assert (result.chosen, result.plans_scored) == (winner, 2)  # The plain INT8 plan, then the winner.


def test_a_layer_that_is_slower_in_int8_is_widened_for_speed(monkeypatch):
    pretend(monkeypatch, cost=lambda name: -0.3 if name == "conv5" else 0.1)
    assert chosen(optimize(cancelled_offsets(), max_drop=20)).widened == ("conv5",)


def test_a_layer_that_the_user_set_is_left_alone(monkeypatch):
    pretend(monkeypatch)
    result = optimize(cancelled_offsets(2), max_drop=8, layer_precision="conv3=int8")
    assert (result.chosen, "conv3" in result.candidates[-1].widened) == ("fp32", False)


def test_rounding_rows_counts_as_time_of_the_layer_that_reads_them(monkeypatch):
    timed = [(SimpleNamespace(nodes=nodes), ms) for nodes, ms in [((), 1), (("a",), 4), (("b",), 2)]]
    monkeypatch.setattr(timing, "profile_layers", lambda *_: timed)
    layers = [SimpleNamespace(anchor=SimpleNamespace(user_names=(name,))) for name in "ab"]
    assert timing._layer_times(None, layers, {}) == [5, 2, 7]


def outliers(bound):
    """A few large inputs stretch the range. Whether they matter depends on the clamp after the first layer."""
    net = Net()
    x = net.Conv(net.input("x", ["batch", 1, 48, 48]), net.weight(4, 1, 1, 1), name="first")
    x = net.Conv(net.Clip(x, -bound, bound), net.weight(4, 4, 1, 1), name="second")
    data = noise(64, shape=(1, 48, 48))["x"]
    data[::16, 0, 0, 0] = 300
    return net.model(x), {"x": data[:32]}, {"x": data[32:]}


@pytest.mark.parametrize(("bound", "is_repaired"), [(2.0, True), (1e4, False)])
def test_one_tensor_gets_another_calibrator_only_if_the_outputs_gain(monkeypatch, bound, is_repaired):
    pretend(monkeypatch)
    model, calib, data = outliers(bound)
    plain, searched = (
        optimize(model, data, calib=calib, max_drop=100, calibrator=name).candidates[1] for name in ("minmax", None)
    )
    clipped = [fix.tensors for fix in searched.repairs if fix.kind.endswith("calibration")]
    assert (clipped[:1] == [("x",)]) == is_repaired
    assert searched.eval.divergence <= plain.eval.divergence / (5 if is_repaired else 1)


def test_a_concat_of_mixed_ranges_gets_scales_by_channel(monkeypatch):
    """The pieces differ too little for the planner's own rule."""
    pretend(monkeypatch)
    net = Net()
    x = net.input("x", ["batch", 8, 6, 6])
    small, large = (net.random.standard_normal((8, 8, 1, 1)).astype(np.float32) * size for size in (1, 1.8))
    joined = net.Concat(net.Conv(x, small), net.Conv(x, large), axis=1, outputs=["joined"])
    weight = net.random.standard_normal((8, 16, 1, 1)) / np.repeat([1, 1.8], 8).reshape(16, 1, 1)
    (fix, *_) = chosen(optimize(net.model(net.Conv(joined, weight.astype(np.float32))), max_drop=20)).repairs
    assert (fix.kind, "joined" in fix.tensors) == ("channel scales", True)
    assert fix.divergence_after < 0.9 * fix.divergence_before


def interrupt(monkeypatch, owner, name, after):
    original, calls = getattr(owner, name), []

    def interrupted(*arguments, **options):
        calls.append(name)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    ("owner", "name", "after", "kept"),
    [
        (Builder, "calibrate", 0, "fp32"),
        (Steering, "noise", 1, "int8"),
        (search, "evaluate", 0, "int8"),
        (timing.SearchTimer, "layer_costs", 0, "int8"),
    ],
)
def test_ctrl_c_keeps_the_best_so_far(monkeypatch, tmp_path, owner, name, after, kept):
    pretend(monkeypatch)
    interrupt(monkeypatch, owner, name, after)
    result = optimize(cancelled_offsets(), max_drop=20, output=tmp_path / "best.onnx")
    assert (result.chosen, "interrupted" in codes(result)) == (kept, True)
    assert halfstep.load(tmp_path / "best.onnx").precision == kept


def test_repairs_that_run_out_of_time_leave_a_plan_to_judge(monkeypatch):
    pretend(monkeypatch)
    noise_of = Steering.noise
    monkeypatch.setattr(
        Steering, "noise", lambda self, plan, deadline, effects: noise_of(self, plan, 0, effects=effects)
    )
    result = optimize(cancelled_offsets(), max_drop=20, time_limit=1000)
    assert (result.chosen, result.samples, "time-limit" in codes(result)) == ("int8", 48, True)


def test_the_same_seed_and_timing_cache_give_the_same_plan_whatever_the_clock_says(monkeypatch, tmp_path):
    model, results = cancelled_offsets(2, depth=6), []
    monkeypatch.setattr(by_speed, "FORMATS", {"int8": by_speed.FORMATS["int8"]})
    for run, int8_ms in enumerate((0.001, 3)):

        def timings(engines, feeds, int8_ms=int8_ms, **_):
            return [Timing([], [[int8_ms if each.engine.precision == "int8" else 2]] * 30) for each in engines]

        monkeypatch.setattr(timing, "time_engines", timings)
        options = {"timing_cache": tmp_path / "times.json", "save_plan": tmp_path / f"{run}.json", "seed": 7}
        results.append(optimize(model, noise(96), calib=None, max_drop=8, **options))
    assert "conv3" in chosen(results[0]).widened
    assert [each.timings_cached for each in results] == [False, True]
    assert (tmp_path / "0.json").read_bytes() == (tmp_path / "1.json").read_bytes()

    replayed = halfstep.build(model, plan=tmp_path / "0.json", timing_cache=tmp_path / "times.json", threads=1)
    feed = noise(1, seed=5)
    np.testing.assert_equal(replayed.run(feed), results[0].engine.run(feed))
    assert json.loads((tmp_path / "0.json").read_text()) == file_of(replayed).metadata.plan


@pytest.mark.parametrize("limit", [2, 6, 60])
def test_the_time_limit_holds_at_every_stage(monkeypatch, limit):
    """On a clock that only running kernels advances."""
    pretend(monkeypatch)
    now, run = [0.0], CpuProgram.run

    def slowly(program, *arguments, **options):
        now[0] += 0.005 * len(program.layers)
        return run(program, *arguments, **options)

    monkeypatch.setattr(CpuProgram, "run", slowly)
    monkeypatch.setattr(CpuBackend, "shortcut", lambda *_: None)
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: now[0])
    result = optimize(cancelled_offsets(2), noise(1000, seed=1), max_drop=8, time_limit=limit)
    assert now[0] <= limit
    assert "time-limit" in codes(result)
    assert limit < 60 or result.chosen == "int8+1xfp32"
