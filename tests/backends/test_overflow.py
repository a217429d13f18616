"""A finite value that FP16 cannot hold is an error, and nothing else is."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import halfstep
from halfstep.backends.base import SCHEDULE
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.cpu.isa import host_isas
from halfstep.backends.cpu.schedule import bands, launches
from halfstep.backends.overflow import overflow_ignored
from halfstep.backends.reference.backend import ReferenceBackend
from halfstep.backends.segments import Segments
from halfstep.errors import DataError, Fp16OverflowError
from halfstep.layers.tensor import F16, F32
from halfstep.lowering.lower import Lowerer
from halfstep.lowering.overflow import is_watched
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.planning.planner import make_plan
from halfstep.runtime.introspect import describe_layers, profile_layers
from halfstep.runtime.probe import Probe
from tests.backends.cpu import arm
from tests.backends.overflows import CORES, check_model, perceptron, planned, programs_of, rows_of
from tests.engines import engine_of, network_of
from tests.models import Net, relative_error, run_onnxruntime

ISAS = host_isas()
DEVICES = pytest.mark.parametrize("device", ["cpu", "reference"])


def cpu(isa=ISAS[-1], threads=1):
    return partial(CpuBackend, threads=threads, isa=isa)


def fp16(model, device="cpu", **options):
    return halfstep.build(model, precision="fp16", device=device, threads=1, **options)


@pytest.mark.parametrize("name", CORES)
def test_each_kernel_notices_one_element_and_no_padding(name):
    turn = list(CORES).index(name)
    check_model(name, ReferenceBackend, is_stored=bool(turn % 2))
    check_model(name, cpu())
    check_model(name, cpu(ISAS[turn % min(2, len(ISAS))]), is_stored=False, most=1)


def test_a_plans_cast_inside_a_segment_rounds_and_is_watched():
    net = Net()
    x = net.Unsqueeze(net.Det(net.input("x", [2, 4, 4])), [0])
    model = net.model(net.Sinh(net.MatMul(x, net.weight(2, 4), name="product"), outputs=["y"]))
    engine, identities = fp16(model, min_segment_size=10), np.float32([np.eye(4)] * 2)
    feed = {"x": identities * 1.01}

    assert len(describe_layers(engine)) == 1
    assert 1e-5 < relative_error(engine.run(feed)["y"], run_onnxruntime(model, feed)["y"]) < 2e-3
    with pytest.raises(Fp16OverflowError, match="'product'"):
        engine.run({"x": identities * 20})


@pytest.mark.skipif(not arm.IS_INSTALLED, reason="needs the Debian packages that .ci/run names")
def test_arm_kernels_notice_it(tmp_path, monkeypatch):
    guest = arm.Guest("max", tmp_path)
    try:
        guest.take_over(monkeypatch)
        for name in ("linear", "rows", "depthwise", "scalar"):
            check_model(name, cpu(guest.isas[-1]), most=1)
    finally:
        guest.close()


@pytest.mark.parametrize("open_backend", [ReferenceBackend, *map(cpu, ISAS[:2])])
def test_the_limit_is_where_rounding_gives_infinity(open_backend):
    net = Net()
    graph = planned(net.graph(net.Cast(net.input("x", [2]), to=TensorProto.FLOAT16)))
    (program,) = programs_of(graph, {"x": (2,)}, open_backend)
    below = np.nextafter(F32.type(65520), F32.type(0))

    assert program.run([np.array([below, -below])]).popitem()[1].tolist() == [65504, -65504]
    for value in (65520, -65520, np.finfo(F32).max, np.finfo(F32).min):
        with pytest.raises(Fp16OverflowError):
            program.run([np.array([np.inf, value], F32)])


@DEVICES
@pytest.mark.parametrize(
    ("value", "place", "nodes", "readers"),
    [(1e5, "the input of layer 'first'", "first", "first"), (2e4, "layer 'first'", "first", "second")],
)
def test_the_error_names_the_layer_and_a_way_out_that_works(device, value, place, nodes, readers):
    _, model = perceptron()
    engine, feed = fp16(model, device), rows_of(value)

    with pytest.raises(DataError, match=f"FP16 overflow in {place}:.*--calib.*bf16") as caught:
        engine.run(feed)

    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.nodes[0], error.readers[0]) == (str(caught.value), nodes, readers)
    assert relative_error(engine.run(rows_of(2))["y"], run_onnxruntime(model, rows_of(2))["y"]) < 2e-3
    flags = dict(re.findall(r"--layer-precision '(\w+)=(fp32)'", str(error)))
    widened = fp16(model, device, layer_precision=flags | {"second": "fp32"})
    assert flags == {readers: "fp32"} and np.isfinite(widened.run(feed)["y"]).all()


def test_an_overflow_in_fp32_is_not_blamed_on_fp16():
    net = Net()
    x = net.input("x", ["batch", 16])
    tamed = net.Reciprocal(net.Exp(net.MatMul(x, np.eye(16, dtype=F32))))
    engine = fp16(net.model(net.MatMul(tamed, np.eye(16, dtype=F32), outputs=["y"])))

    for batch in (3, 3, 2000):
        feed = rows_of(100, batch)
        result = engine.run(feed, out={"y": feed["x"]})["y"]
        np.testing.assert_allclose(result[[0, -1], 0], [np.exp(-1), 0], atol=1e-3)
        with pytest.raises(Fp16OverflowError):
            engine.run(rows_of(-12, batch))


def test_a_saved_engine_is_watched_too(tmp_path):
    fp16(perceptron()[1]).save(tmp_path / "engine.onnx")
    with pytest.raises(Fp16OverflowError):
        halfstep.load(tmp_path / "engine.onnx").run(rows_of(1e5))


@DEVICES
def test_tuning_probes_and_profiles_go_on(device):
    engine, feed = fp16(perceptron(gain=1e4)[1], device), rows_of(9)

    assert len(profile_layers(engine, feed, repeats=1)) == len(describe_layers(engine))
    assert any(np.isinf(each).any() for each in Probe(engine, {"x": (3, 16)}).run(feed).values())
    with overflow_ignored():
        assert (engine.run(feed)["y"] == 1).all()
    with pytest.raises(Fp16OverflowError):
        engine.run(feed)


def test_concurrent_calls_hear_only_of_their_own(monkeypatch):
    monkeypatch.setattr("halfstep.backends.cpu.launch._CYCLES_PER_TASK", 1)
    engine = halfstep.build(perceptron()[1], precision="fp16", threads=2)

    def overflows(turn):
        try:
            return engine.run(rows_of(2e4 if turn % 3 == 0 else 1, batch=200)) is None
        except Fp16OverflowError:
            return True

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(overflows, range(60))) == [turn % 3 == 0 for turn in range(60)]


def test_a_chain_names_its_first_layer_to_overflow(monkeypatch):
    monkeypatch.setattr(launches, "is_worth_planning", lambda *_: True)
    monkeypatch.setattr(bands, "_spill", lambda size, beside=0: 0 if beside else size**2)
    monkeypatch.setattr(bands._CostModel, "band_counts", lambda self, end: {4} if self._links[end - 1] else set())
    monkeypatch.setattr("halfstep.backends.cpu.runtime.call.aligned_bytes", lambda size: np.full(size, 0x7B, np.uint8))
    net = Net()
    x = net.input("x", [2, 8, 40, 6])
    for name in "abc":
        x = net.Conv(x, np.ones((8, 8, 3, 3), F32), pads=[1] * 4, name=name)
    graph = net.graph(x)
    network = network_of(apply_plan(graph, make_plan(graph, "fp16")))
    program = CpuBackend(Segments(1), 1).compile(network, {SCHEDULE: "bands"})
    x = np.zeros((2, 8, 40, 6), F32)

    assert program._chains and not program.run([x]).popitem()[1].any()
    for row, value, name in ((1, 1e3, "b"), (38, 1e4, "a")):
        x[1, :, row, 2] = value
        with pytest.raises(Fp16OverflowError, match=f"in layer '{name}'"):
            program.run([x])


@DEVICES
def test_a_cast_after_a_size_that_the_data_decides_is_watched(device):
    net = Net()
    chosen = net.Compress(net.input("x", [3, 16]), net.input("keep", [3], bool), axis=0)
    model = net.model(net.Tanh(net.MatMul(chosen, net.weight(16, 8), name="product"), outputs=["y"]))
    engine, keep = fp16(model, device), np.array([True, False, True])

    with pytest.raises(Fp16OverflowError, match="'product=fp32'"):
        engine.run(rows_of(1e5) | {"keep": keep})
    assert engine.run(rows_of(np.inf) | {"keep": keep})["y"].shape == (2, 8)
    assert np.isfinite(engine.run(rows_of(1e5) | {"keep": ~keep})["y"]).all()


@DEVICES
def test_values_that_follow_from_a_shape_are_watched(device):
    net = Net()
    x = net.input("x", ["length", 4])
    positions = net.Cast(net.Range(0, net.Squeeze(net.Shape(x, end=1)), 1), to=TensorProto.FLOAT)
    angles = net.MatMul(net.Unsqueeze(net.Mul(positions, 1000.0), [1]), np.full((1, 4), 1e-4, F32))
    model = net.model(net.Add(x, net.Tanh(angles), outputs=["y"]))
    engine, short, long = fp16(model, device), net.feed(length=60), net.feed(length=70)

    assert relative_error(engine.run(short)["y"], run_onnxruntime(model, short)["y"]) < 2e-3
    with pytest.raises(Fp16OverflowError):
        engine.run(long)


def test_fp16_tensors_in_an_fp8_engine_are_watched():
    net = Net()
    x = net.input("x", ["batch", 4, 5, 5])
    model = net.model(net.Conv(net.Conv(x, net.weight(8, 4, 3, 3), name="stem"), net.weight(32, 8, 3, 3)))
    engine = halfstep.build(model, precision="fp8", calib=[net.feed(batch=8)], threads=1)

    with pytest.raises(Fp16OverflowError, match="'stem'"):
        engine.run({"x": net.feed()["x"] * 1e6})


def test_fp16_tensors_in_an_int8_engine_are_watched():
    net, model = perceptron()
    engine = halfstep.build(
        model, precision="int8", calib=[net.feed(batch=8)], layer_precision={"first": "fp16"}, threads=1
    )

    with pytest.raises(Fp16OverflowError, match="'first'"):
        engine.run(rows_of(1e5))


def test_the_dla_saturates_and_what_is_beside_it_does_not():
    engine = fp16(perceptron()[1], "dla-sim")

    assert np.isfinite(engine.run(rows_of(2e4))["y"]).all()
    with pytest.raises(Fp16OverflowError, match="input of layer"):
        engine.run(rows_of(1e5))


def test_a_result_that_is_bounded_is_not_watched():
    net = Net()
    x = net.input("x", [4, 8], F16)
    product = net.MatMul(x, np.ones((8, 8), F16))
    bounded = net.graph(net.Clip(product, F16.type(0), F16.type(6)), net.Sigmoid(product))

    assert not any(map(is_watched, network_of(bounded).layers))


def _half(value):
    return np.asarray(value, F16)


def _product(net, x):
    return net.MatMul(x, np.eye(8, dtype=F16) * 4)


def _own_masks(net, x):
    causal = np.triu(np.full((8, 8), -65504, F16), 1)
    padding = net.Mul(net.Cast(net.Less(x, _half(-65000)), to=TensorProto.FLOAT16), _half(-65504))
    hidden = net.Concat(*[net.Add(net.Add(padding, causal), causal)] * 2, axis=0)
    return net.Softmax(net.Add(net.Concat(*[net.Mul(x, _half(1e-3))] * 2, axis=0), hidden))


HARMLESS = {
    "cast": lambda net, x: net.Cast(net.Mul(net.Cast(x, to=TensorProto.FLOAT), 4.0), to=TensorProto.FLOAT16),
    "masks": _own_masks,
    "given mask": lambda net, x: net.Softmax(net.Transpose(net.Add(net.Min(x, _half(0)), net.Min(x, _half(0))))),
    "masked logits": lambda net, x: net.Add(net.Min(x, _half(0)), np.triu(np.full((8, 8), -65504, F16))),
    "clipped": lambda net, x: net.Clip(net.Concat(_product(net, x), x, axis=0), _half(-9), _half(9)),
    "tested": lambda net, x: net.Where(net.IsInf(y := net.Add(_product(net, x), x)), x, net.Min(net.Abs(y), x)),
    "dropped": lambda net, x: net.Mul(net.Slice(net.MatMul(x, np.eye(8, dtype=F16)), [2], [8], [1]), _half(4)),
}
HARMFUL = {
    "product": _product,
    "after a relu": lambda net, x: net.Relu(_product(net, x)),
    "sum": lambda net, x: net.Add(net.Min(x, _half(0)), net.Min(x, _half(0))),
    "reduction": lambda net, x: net.ReduceSumSquare(x),
    "scaled": lambda net, x: net.Mul(net.Abs(x), _half(-30000)),
    "above a mask": lambda net, x: net.Add(net.Add(x, x), np.triu(np.full((8, 8), -65504, F16), 2)),
}


def _float16_model(make):
    net = Net()
    x = np.ones((8, 8), F16)
    x[0, :2] = 60000, -60000
    return net.model(make(net, net.input("x", [8, 8], F16))), {"x": x}


@DEVICES
@pytest.mark.parametrize("name", HARMLESS)
def test_a_float16_model_keeps_the_infinities_that_it_expects(name, device):
    model, feed = _float16_model(HARMLESS[name])

    for got, want in zip(
        engine_of(model, device).run(feed).values(), run_onnxruntime(model, feed).values(), strict=True
    ):
        np.testing.assert_allclose(got, want, 2e-2, 1e-3)


@DEVICES
@pytest.mark.parametrize("name", HARMFUL)
def test_a_float16_model_is_told_of_any_other(name, device):
    model, feed = _float16_model(HARMFUL[name])

    with pytest.raises(Fp16OverflowError, match="model itself is float16"):
        engine_of(model, device).run(feed)


@DEVICES
def test_a_plan_may_round_a_given_mask_to_minus_infinity(device):
    net = Net()
    q, mask = net.input("q", [2, 8, 16]), net.input("mask", [2, 8, 8])
    narrowed = net.Cast(net.Cast(mask, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    graph = planned(
        net.graph(net.MatMul(net.Softmax(net.Add(net.MatMul(q, net.Transpose(q, perm=[0, 2, 1])), narrowed)), q))
    )
    open_backend = cpu() if device == "cpu" else ReferenceBackend
    program = open_backend(Segments(1)).compile(Lowerer(graph).lower({}), {})
    q, hidden = net.feed()["q"], np.triu(np.ones((2, 8, 8), F32), 1)

    np.testing.assert_array_equal(*(program.run([q, hidden * low]).popitem()[1] for low in (-3e38, -6e4)))
    with pytest.raises(Fp16OverflowError):
        program.run([q, hidden * 1e5])
