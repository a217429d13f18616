"""Native layers go on where the data decides a size or a branch."""

import _thread
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.diagnose.verify.verification import verify_engine
from halfstep.errors import DataError, ModelError
from halfstep.runtime.introspect import describe_layers, profile_layers
from tests.bodies import Body, branch
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.runtime.flow.flow_models import MODELS


def assert_as_onnxruntime(engine, model, feed):
    results, expected = engine.run(feed), run_onnxruntime(model, feed)
    assert list(results) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value, 1e-4, 1e-5, err_msg=name, strict=True)


def check_model(name, device):
    model, feeds = MODELS[name]()
    engine = engine_of(model, device, fallback=False)
    for feed in feeds:
        assert_as_onnxruntime(engine, model, feed)


@pytest.fixture
def compiled(monkeypatch):
    networks, compile_ = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: networks.append(given[1]) or compile_(*given))
    return networks


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_onnx_runtime_without_it(name, device):
    check_model(name, device)


@pytest.mark.parametrize("name", MODELS)
def test_an_engine_is_saved_verified_and_profiled(name, tmp_path):
    model, feeds = MODELS[name]()
    halfstep.build(model, tmp_path / "engine.onnx", threads=1)
    engine = pickle.loads(pickle.dumps(halfstep.load(tmp_path / "engine.onnx", threads=1)))

    assert_as_onnxruntime(engine, tmp_path / "engine.onnx", feeds[-1])
    assert_as_onnxruntime(engine, model, feeds[0])
    verified = verify_engine(engine, feeds[0], engine.run(feeds[0]))
    assert [layer.name for layer in verified.layers if layer.departure] == []
    assert {layer.backend for layer, _ in profile_layers(engine, feeds[0], 1)} == {"cpu"}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_share_memory_with_nothing(name):
    model, (feed, *_) = MODELS[name]()
    engine = engine_of(model)
    before, kept = engine.run(feed), {name: value.copy() for name, value in feed.items()}
    expected = {name: value.copy() for name, value in before.items()}
    for name, value in before.items():
        np.testing.assert_array_equal(value, expected[name])
        value[...] = 7

    out = {name: np.empty_like(value) for name, value in expected.items()}
    assert all(value is out[name] for name, value in engine.run(feed, out).items())
    np.testing.assert_equal(out, expected)
    np.testing.assert_equal(feed, kept)


def test_a_bodys_layers_are_fused_listed_and_checked():
    model, feeds = MODELS["branches_with_weights_and_shapes_of_their_own"]()
    engine = halfstep.build(model, threads=1)
    kinds = [layer.kind for layer in describe_layers(engine)]

    assert kinds == ["matmul", "control flow", "matmul", "elementwise", "matmul", "elementwise"]
    assert [layer.kind for layer in verify_engine(engine, feeds[0], engine.run(feeds[0])).layers] == ["matmul"] * 2 + [
        "elementwise"
    ]


def test_a_branch_that_a_size_decides_is_part_of_the_one_program():
    model, _ = MODELS["a_branch_that_a_size_decides"]()
    assert [layer.kind for layer in describe_layers(engine_of(model), {"x": (2, 9)})] == ["elementwise"]


def test_no_call_compiles_for_a_size_that_the_data_decides(compiled):
    model, _ = MODELS["a_range_as_long_as_a_sum"]()
    engine = halfstep.build(model, threads=1)
    compiled.clear()
    for lengths in ([3, 4], [100], [1], [9, 9, 9]):
        feed = {"x": np.ones((len(lengths), 6), np.float32), "lengths": np.int64(lengths)}
        assert_as_onnxruntime(engine, model, feed)
    assert compiled == []


def test_a_loop_needs_a_few_programs_however_long_it_runs(compiled):
    model, _ = MODELS["a_loop_whose_tensor_grows_and_that_slices_by_its_step"]()
    assert_as_onnxruntime(engine_of(model), model, {"x": np.ones((300, 3), np.float32)})
    assert len(compiled) < 8


def test_native_layers_go_on_after_a_node_that_only_onnx_runtime_can_size():
    net = Net()
    x = net.input("x", [12])
    values = net.Unique(net.Round(x), name="unique")
    model = net.model(net.MatMul(net.Unsqueeze(values, [1]), net.weight(1, 4), name="after"))
    engine = engine_of(model)

    assert {layer.name: layer.backend for layer in describe_layers(engine)}.items() >= {("after", "cpu")}
    for _ in range(3):
        assert_as_onnxruntime(engine, model, net.feed())
    with pytest.raises(ModelError, match=r"--no-fallback forbids\. unique"):
        engine_of(model, fallback=False)


def test_a_foreign_node_in_a_branch_is_refused_before_any_call():
    net = Net()
    x, flag = net.input("x", [2, 2]), net.input("flag", [], np.bool_)
    y = branch(net, flag, lambda b: b.ReduceSum(x, keepdims=0), lambda b: b.Det(x, name="det"))
    with pytest.raises(ModelError, match=r"--no-fallback forbids\. det"):
        engine_of(net.model(y), fallback=False)


def test_sequences_stay_in_one_segment_around_a_size_that_the_data_decides():
    net = Net()
    x, end = net.input("x", [6, 2]), net.input("end", [1], np.int64)
    rows = net.SplitToSequence(x, keepdims=1)
    more = net.SequenceInsert(rows, net.Slice(net.SequenceAt(rows, np.int64(0)), [0], end, [0]))
    model = net.model(net.MatMul(net.ConcatFromSequence(more, axis=0), net.weight(2, 3), name="after"))
    for end in (1, 0):
        assert_as_onnxruntime(engine_of(model), model, net.feed() | {"end": np.int64([end])})


def test_a_loop_of_no_steps_gives_its_starts_and_empty_stacks():
    model, (feed, *_) = MODELS["a_loop_that_carries_and_stacks"]()
    last, every = engine_of(model).run(feed | {"count": np.array(0)}).values()

    np.testing.assert_array_equal(last, np.maximum(feed["x"], 0))
    assert len(every) == 0 and every.dtype == np.float32


def test_steps_of_different_shapes_cannot_be_stacked():
    net = Net()
    x, body = net.input("x", [4]), Body(net, loop=True)
    part = body.Slice(x, [0], body.Unsqueeze(body.step, [0]))
    engine = engine_of(net.model(net.Loop(np.int64(3), None, body=body.of(body.condition, part), name="loop")))
    with pytest.raises(DataError, match=r"'loop'.*one step gave"):
        engine.run(net.feed())


def endless():
    net = Net()
    x, body = net.input("x", [4]), Body(net, loop=True)
    return net, net.model(net.Loop(None, None, x, body=body.of(body.condition, body.Neg(body.input("h")))))


def test_ctrl_c_stops_an_endless_loop_that_a_build_has_survived():
    net, model = endless()
    engine = halfstep.build(model, threads=1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        engine.run(net.feed())
    signal.signal(signal.SIGINT, before)


def test_threads_that_share_an_engine_each_go_their_own_way():
    model, feeds = MODELS["a_slice_that_may_keep_nothing"]()
    engine = engine_of(model)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda feed: assert_as_onnxruntime(engine, model, feed), feeds * 4))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_range_whose_step_is_zero_is_refused(dtype):
    net = Net()
    engine = engine_of(net.model(net.Neg(net.Range(dtype(0), dtype(6), net.input("step", [], dtype)))))
    np.testing.assert_array_equal(*engine.run({"step": np.array(2, dtype)}).values(), [0, -2, -4])
    with pytest.raises(DataError, match="its step is 0"):
        engine.run({"step": np.array(0, dtype)})
