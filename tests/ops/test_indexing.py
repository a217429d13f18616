"""Scatters, running sums, rankings and integer arithmetic, on the reference and the CPU."""

import numpy as np
import pytest

import halfstep
from halfstep.errors import DataError
from halfstep.layers.tensor import F32, I32, I64
from tests.engines import engine_of, kinds_of, network_of
from tests.models import Net, run_onnxruntime
from tests.ops.indexing_cases import CASE_NAMES, case_named

on_both = pytest.mark.parametrize("device", ["reference", "cpu"])


def assert_same(got, expected):
    for name, want in expected.items():
        np.testing.assert_array_equal(got[name], want, name, strict=True)


@on_both
@pytest.mark.parametrize("name", CASE_NAMES)
def test_results_are_native_and_those_of_onnxruntime(name, device):
    case, graph = case_named(name)
    model = case.model(*case.outputs)

    assert "segment" not in kinds_of(network_of(graph))
    assert_same(engine_of(model, device).run(case.given), run_onnxruntime(model, case.given))


def free_model():
    """Every size is free, and K follows from one."""
    net = Net()
    x, places = net.input("x", ["n", "s"]), net.input("places", ["n", "m"], I64)
    updates, count = net.input("updates", ["n", "m"]), net.Shape(places, start=1)
    outputs = [net.ScatterElements(x, places, updates, axis=1, reduction=each) for each in ("none", "add")]
    outputs += [*net.TopK(x, count, outputs=2), net.ArgMax(x, axis=1), net.CumSum(places, np.int64(1), reverse=1)]
    return net, net.model(*outputs, net.OneHot(places, count, np.float32([0, 1])), net.ReduceSum(places, [1]))


def test_other_sizes_need_no_other_kernel(monkeypatch):
    net, model = free_model()
    engine = engine_of(model)
    for sizes in ({"n": 3, "s": 9, "m": 5}, {"n": 2, "s": 40, "m": 7}):
        engine.run(net.feed(**sizes))
    monkeypatch.setattr("halfstep.backends.cpu.backend.CpuBackend.compile", None)

    for sizes in ({"n": 1, "s": 4, "m": 1}, {"n": 4, "s": 700, "m": 33}, {"n": 2, "s": 17, "m": 17}):
        feed = net.feed(**sizes)
        assert_same(engine.run(feed), run_onnxruntime(model, feed))


@on_both
@pytest.mark.parametrize("bad", [[0, 3], [-5, 0], [2**62, 2**62]])
def test_a_bad_index_names_its_scatter(device, bad):
    net = Net()
    y = net.ScatterND(net.input("x", [4, 3]), net.input("at", [1, 2], I64), np.float32([7]), name="put")
    engine, x = engine_of(net.model(y), device), np.zeros((4, 3), F32)

    with pytest.raises(DataError, match=r"'put.*index outside"):
        engine.run({"x": x, "at": np.array([bad])})
    assert engine.run({"x": x, "at": np.array([[-1, 1]])})[y][3, 1] == 7


@on_both
def test_no_updates_leave_the_data(device):
    net = Net()
    y = net.ScatterND(net.input("x", [4, 3]), net.input("at", ["m", 1], I64), net.input("updates", ["m", 3]))
    feed = net.feed(m=0)

    assert "segment" not in kinds_of(network_of(net.graph(y), at=(0, 1), updates=(0, 3)))
    assert_same(engine_of(net.model(y), device).run(feed), {y: feed["x"]})


@on_both
@pytest.mark.parametrize("dtype", [I32, I64])
def test_no_division_traps(device, dtype):
    net, lowest = Net(), np.iinfo(dtype).min
    a, b = net.input("a", [3], dtype), net.input("b", [3], dtype)
    model = net.model(net.Div(a, b), net.Mod(a, b), net.Mod(a, b, fmod=1), net.Div(a, dtype.type(-1)))

    results = engine_of(model, device).run({"a": np.array([lowest, 7, -7], dtype), "b": np.array([-1, 9, 2], dtype)})

    assert [each.tolist() for each in results.values()] == [[lowest, 0, -3], [0, 7, 1], [0, 7, -1], [lowest, -7, 7]]


@on_both
@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("source", ["an input", "a size"])
def test_an_integer_division_by_zero_is_an_error(device, op, source):
    net = Net()
    a, b = net.input("a", [2, 1], I64), net.input("b", ["count"], I64)
    divisor = b if source == "an input" else net.Sub(net.Shape(b), [2])
    model = net.model(net.Neg(net.node(op, a, divisor, name="division")))
    engine, good = engine_of(model, device), {"a": np.int64([[7], [-9]]), "b": np.int64([2, 3, 4, 5])}

    for _ in range(2):
        np.testing.assert_equal(engine.run(good), run_onnxruntime(model, good))
        with pytest.raises(DataError, match="'division' divides an integer by zero"):
            engine.run(good | {"b": np.int64([3, 0])})


@on_both
def test_large_integers_are_reduced_exactly(device):
    net = Net()
    x = net.input("x", [3], I64)
    model = net.model(net.ReduceSum(x), net.ReduceMax(x), net.ArgMax(x))

    results = engine_of(model, device).run({"x": np.array([2**60, 2**60 + 1, 2])})

    assert [each.item() for each in results.values()] == [2**61 + 3, 2**60 + 1, 1]


@on_both
@pytest.mark.parametrize("length", [1, 3, 8, 9])
def test_extremes_are_numpys_with_ties_and_nan(device, length):
    net = Net()
    x, values = net.input("x", [60, length]), net.random.choice(np.float32([0, 1, 1, 2, -np.inf, np.nan]), (60, length))
    places = [net.node(op, x, axis=1, select_last_index=last) for last in (0, 1) for op in ("ArgMax", "ArgMin")]

    results = engine_of(net.model(*places, net.TopK(x, [1], outputs=2)[1]), device).run({"x": values})

    firsts = [values.argmax(1), values.argmin(1)]
    lasts = [length - 1 - values[:, ::-1].argmax(1), length - 1 - values[:, ::-1].argmin(1)]
    np.testing.assert_array_equal([each[:, 0] for each in results.values()], [*firsts, *lasts, firsts[0]])


@on_both
def test_nan_is_the_largest_and_the_earlier_of_equals_comes_first(device):
    net = Net()
    x = net.input("x", [6])
    orders = [net.TopK(x, [5], largest=largest, outputs=2)[1] for largest in (1, 0)]
    model = net.model(*orders, net.ArgMax(x), net.ArgMin(x, select_last_index=1))

    results = engine_of(model, device).run({"x": np.float32([0.0, np.nan, np.inf, -0.0, -np.nan, -np.inf])})

    assert [each.tolist() for each in results.values()] == [[1, 4, 2, 0, 3], [5, 0, 3, 2, 1], [1], [4]]


def test_the_data_may_give_a_running_sums_axis():
    net = Net()
    y = net.CumSum(net.input("x", [3], I32), net.input("axis", [], I64))
    engine, x = halfstep.build(net.model(y), threads=1, no_fallback=True), np.int32([1, 2, 3])

    assert engine.run({"x": x, "axis": np.array(-1)})[y].tolist() == [1, 3, 6]
    with pytest.raises(DataError, match="its axis, 1, is not one of the 1"):
        engine.run({"x": x, "axis": np.array(1)})


@pytest.mark.parametrize("limit", [np.inf, np.nan])
def test_a_range_needs_a_finite_limit(limit):
    net = Net()
    engine = engine_of(net.model(net.Range(0.0, net.input("limit", []), 1.0, name="steps")), "reference")
    with pytest.raises(DataError, match=r"'steps'.*must be finite"):
        engine.run({"limit": np.array(limit, F32)})
