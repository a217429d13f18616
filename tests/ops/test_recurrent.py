"""LSTM, GRU and RNN against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import halfstep
from halfstep.errors import DataError, ModelError
from halfstep.runtime.engine import compiler_of
from tests.engines import engine_of, kinds_of, network_of
from tests.models import Net, run_onnxruntime
from tests.recurrent_models import BOTH, CASES, Recurrent, assert_close, assert_native, check_recurrent

DEVICES = ("reference", "cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_layer_agrees_with_onnx_runtime(name, device):
    check_recurrent(name, device, [(5, 3), (1, 1), (4, 1), (2, 2), (3, 13), (2, 50)])


def test_threads_share_the_directions_and_the_samples():
    check_recurrent("gru-linear-before-reset", "cpu", [(9, 1), (9, 7), (3, 101)], threads=3)


@pytest.mark.parametrize("isa", ["generic", "avx2"])
def test_older_instruction_sets_agree(isa, monkeypatch):
    monkeypatch.setenv("HALFSTEP_ISA", isa)
    check_recurrent("gru", "cpu", [(4, 1), (3, 8)])


@pytest.mark.parametrize("device", DEVICES)
def test_the_batch_may_come_first(device):
    """ONNX Runtime refuses this layout, so it is given the other."""
    case = CASES["lstm-everything"]
    feed, engine = case.feed(4, 3), engine_of(case.model(layout=1), device)
    expected = run_onnxruntime(case.model(), feed)
    found = engine.run({name: value.swapaxes(0, 1) if value.ndim > 1 else value for name, value in feed.items()})
    assert_close(found, {name: np.moveaxis(value, -2, 0) for name, value in expected.items()})


def test_one_program_serves_every_length_and_batch():
    case = CASES["lstm-everything"]
    engine = engine_of(case.model())
    for sizes in [(5, 3), (1, 2), (70, 1), (2, 60)]:
        engine.run(case.feed(*sizes))
    assert len(compiler_of(engine).programs.guarded) == 1


def test_joining_the_directions_copies_nothing_and_an_activation_fuses():
    net = Recurrent("LSTM", 8, "b", BOTH, ("y",)).net()
    joined = net.Reshape(net.Transpose("y", perm=[0, 2, 1, 3]), [0, 0, -1])
    scores = net.MatMul(net.Relu(joined), net.weight(16, 3))
    assert kinds_of(network_of(net.graph(scores), x=(6, 2, 5))) == ["matmul", "recurrence", "matmul"]
    engine, feed = engine_of(net.model(scores)), net.feed(steps=6)
    assert_close(engine.run(feed), run_onnxruntime(net.model(scores), feed))
    assert [layer.core.kind for layer, _ in compiler_of(engine).layers_at(((6, 2, 5),))].count("copy") == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [-1, 5, 2**31 - 1])
def test_a_length_outside_the_sequence_is_an_error(length, device):
    engine, feed = engine_of(CASES["rnn"].model(), device), CASES["rnn"].feed(4, 2)
    with pytest.raises(DataError, match=r"'cell.*outside its data"):
        engine.run(feed | {"lengths": np.int32([2, length])})


def test_nan_stays_in_its_sample_and_padding_is_not_read():
    case = CASES["gru"]
    engine, feed = engine_of(case.model()), case.feed(4, 3) | {"lengths": np.int32([4, 2, 4])}
    clean = engine.run(feed)["y"]
    feed["x"][0, 0] = feed["x"][2:, 1] = np.nan
    found = engine.run(feed)["y"]
    assert np.isnan(found[:, 0, 0]).all()
    np.testing.assert_array_equal(found[:, :, 1:], clean[:, :, 1:])


@pytest.mark.parametrize("device", DEVICES)
def test_lengths_and_states_may_follow_from_sizes(device):
    """As exporters write them. The second layer reads the first's result, and starts from its last state."""
    net = Net()
    x = net.input("x", ["steps", "batch", 4])
    steps, batch = (net.Shape(x, start=axis, end=axis + 1) for axis in (0, 1))
    lengths = net.Cast(net.Expand(steps, batch), to=TensorProto.INT32)
    start = net.Expand(net.weight(1, 1, 4), net.Concat([1], batch, [4], axis=0))
    zeros = net.ConstantOfShape(net.Shape(start))
    weights = net.weight(1, 16, 4), net.weight(1, 16, 4)
    y, last = net.LSTM(x, *weights, None, lengths, zeros, start, hidden_size=4, direction="reverse", outputs=2)
    model = net.model(net.LSTM(net.Squeeze(y, [1]), *weights, None, None, last, zeros, hidden_size=4))
    assert_native(engine := engine_of(model, device))
    for feed in (net.feed(steps=1, batch=1), net.feed(steps=5, batch=3)):
        assert_close(engine.run(feed), run_onnxruntime(model, feed))


def test_silero_vad_is_native_at_both_rates(shared):
    path, random = shared / "data" / "models" / "silero_vad.onnx", np.random.default_rng(0)
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    engine = halfstep.build(path, shapes=shapes, threads=1, no_fallback=True)
    for batch, samples, rate in [(1, 576, 16000), (3, 288, 8000), (4, 576, 16000)]:
        sound, state = (random.normal(0, 0.1, size).astype(np.float32) for size in ((batch, samples), (2, batch, 128)))
        feed = {"input": sound, "state": state, "sr": np.array(rate)}
        assert_close(engine.run(feed), run_onnxruntime(path, feed))


def test_no_steps_need_no_segment():
    case = Recurrent("LSTM", 3, "c", BOTH, ("y", "last", "memory"))
    net = case.net()
    net.input("x", [0, "batch", 5])
    engine, feed = engine_of(net.model(*case.outputs)), net.feed()
    assert_native(engine)
    empty = np.zeros((0, 2, 2, 3), np.float32)
    assert_close(engine.run(feed), {"y": empty, "last": 0 * feed["c"], "memory": feed["c"]})


def test_inputs_that_do_not_fit_are_named():
    case = CASES["rnn"]
    with pytest.raises(DataError, match=r"initial_h must have the shape \[2, 3, 33\]|'batch' is 3"):
        engine_of(case.model()).run(case.feed(2, 3) | {"h": case.feed(2, 1)["h"]})
    net = Net()
    y = net.RNN(net.input("x", [2, 1, 3]), net.weight(1, 4, 3), net.weight(1, 4, 5), hidden_size=4)
    with pytest.raises(ModelError, match=r"its input R must have the shape \[1, 4, 4\]"):
        engine_of(net.model(y))


def test_a_float16_state_that_overflows_is_reported():
    net = Net()
    weights = np.full((1, 1, 1), 200, np.float16)
    y = net.RNN(net.input("x", [3, 1, 1], np.float16), weights, weights, hidden_size=1, activations=["Relu"])
    with pytest.raises(DataError, match="FP16"):
        engine_of(net.model(y)).run({"x": np.ones((3, 1, 1), np.float16)})


def test_a_chaotic_layer_passes_the_check_of_its_kernels():
    net = Net()
    weights = (net.random.standard_normal((1, 32, size)).astype(np.float16) for size in (4, 32))
    y = net.RNN(net.input("x", [300, 1, 4], np.float16), next(weights) / 99, next(weights), hidden_size=32)
    engine, feed = halfstep.build(net.model(y), threads=1, no_fallback=True), net.feed()
    assert_close({y: engine.run(feed)[y][:2]}, {y: run_onnxruntime(net.model(y), feed)[y][:2]})
