import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.runtime.engine import compiler_of
from halfstep.runtime.introspect import describe_layers
from tests.bodies import Body, branch
from tests.commands import call
from tests.models import Net, relative_error, run_onnxruntime
from tests.plugins import DOMAIN, SOURCE, as_roll, convolutions, images, roll, rolled

both_devices = pytest.mark.parametrize("device", ["cpu", "reference"])


def load(model, *plugins, device="cpu"):
    return halfstep.load(model, plugins=plugins, device=device, threads=1, no_fallback=True)


def assert_like_standard(engine, model, feed):
    for got, expected in zip(engine.run(feed).values(), run_onnxruntime(model, feed).values(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@both_devices
def test_native_layers_go_on_around_a_plugin(device):
    engine = load(convolutions(), roll, device=device)
    for batch in (1, 3, 0):
        assert_like_standard(engine, convolutions(standard=True), images(batch))
    layers = [(layer.name, layer.backend) for layer in describe_layers(engine) if not layer.conversion]
    assert layers == [("before", device), ("roll", "plugin"), ("after", device)]
    assert "onnxruntime-segment" not in [finding.code for finding in engine.findings]


def test_arithmetic_on_free_sizes_needs_no_program_for_each():
    def halves(x, scale):
        rows, columns = x.shape
        return [((2 * rows, math.ceil(columns / 2)), x.dtype), ((), np.int64)]

    @halfstep.plugin("com.example::HeatMap", outputs=halves)
    def heat_map(x, scale):
        return np.tile(x[:, ::2] * scale, (2, 1)), np.int64(x.size)

    net = Net()
    y, count = net.HeatMap(net.Relu(net.input("x", ["n", "m"])), 3.0, domain=DOMAIN, outputs=2)
    engine = load(net.model(net.Neg(y), count), heat_map)
    for size in range(2, 12):
        x = net.feed(n=size, m=size + 3)["x"]
        y, count = engine.run({"x": x}).values()
        np.testing.assert_array_equal(y, -np.tile(np.maximum(x, 0)[:, ::2] * 3, (2, 1)))
        assert count == x.size
    programs = compiler_of(engine).programs
    assert len(programs.guarded) <= 2
    assert len(programs.exact) == 1


def test_outputs_may_need_real_sizes():
    @halfstep.plugin("Head", outputs=lambda x: [np.empty(x.shape, x.dtype)[:3]])
    def head(x):
        return x[:3]

    net = Net(opset=13)
    engine = load(net.model(net.Abs(net.Head(net.input("x", ["n", 4])))), head)
    for size in (2, 5, 9):
        x = net.feed(n=size)["x"]
        np.testing.assert_array_equal(*engine.run({"x": x}).values(), abs(x[:3]))


@both_devices
def test_a_size_of_none_is_left_to_the_data(device):
    @halfstep.plugin("com.example::Positive", outputs=lambda x: [((None,), x.dtype)])
    def positive(x):
        return x[x > 0]

    net = Net()
    engine = load(net.model(net.Sqrt(net.Positive(net.input("x", [9]), domain=DOMAIN))), positive, device=device)
    for x in (net.feed()["x"], -np.ones(9, np.float32), np.ones(9, np.float32)):
        np.testing.assert_allclose(*engine.run({"x": x}).values(), np.sqrt(x[x > 0]), rtol=1e-6)


def test_a_plugin_takes_the_place_of_an_operator_of_onnxruntime():
    net, plugin = Net(), halfstep.plugin("com.microsoft::Gelu", outputs=lambda x: [x])(np.negative)
    model, feed = net.model(net.Gelu(net.input("x", [4]), domain="com.microsoft")), net.feed()
    np.testing.assert_array_equal(*load(model, plugin).run(feed).values(), -feed["x"])


def test_absent_inputs_are_none_and_attributes_come_by_name():
    seen = []

    @halfstep.plugin("com.example::Look", outputs=lambda x, absent, y, **attributes: [y])
    def look(x, absent, y, *, mode, sizes, table):
        seen.append((absent, mode, sizes))
        table += 1
        return x + y + table

    net = Net()
    x, table = net.input("x", [2]), onnx.numpy_helper.from_array(np.float32([1, 2]))
    engine = load(net.model(net.Look(x, None, x, domain=DOMAIN, mode="fast", sizes=[1, 2], table=table)), look)
    for _ in range(2):
        np.testing.assert_array_equal(*engine.run({"x": np.ones(2, np.float32)}).values(), [4, 5])
    assert seen[-1] == (None, "fast", (1, 2))


def with_bodies(standard):
    net = Net(opset=17)
    x, body = net.input("x", ["n", 8]), Body(net, loop=True)
    step = body.Tanh(body.MatMul(rolled(body, body.input("state"), standard, "inner"), body.weight(8, 8)))
    x = net.Loop(3, None, x, body=body.of(body.condition, step))
    is_positive = net.Greater(net.ReduceSum("x", keepdims=0), 0.0)
    y = branch(net, is_positive, lambda b: b.Relu(rolled(b, x, standard, "chosen")), lambda b: b.Neg(x))
    return net.model(net.Exp(rolled(net, y, standard), outputs=["y"]))


@both_devices
def test_in_the_bodies_of_if_and_loop(device, tmp_path):
    halfstep.build(with_bodies(False), path := tmp_path / "e.engine", plugins=[roll], device=device, threads=1)
    engine = load(path, roll, device=device)
    for sign, rows in ((1, 2), (-1, 5)):
        x = np.random.default_rng(0).random((rows, 8), np.float32) * sign
        assert_like_standard(engine, with_bodies(True), {"x": x})
    with pytest.raises(halfstep.ModelError, match=r"needs a plugin for com.example::Roll, first at node 'inner'"):
        load(path)


def test_calibration_reaches_into_bodies():
    feed = {"x": np.random.default_rng(0).standard_normal((16, 8), np.float32)}
    engine = halfstep.build(with_bodies(False), precision="int8", calib=feed, plugins=[roll], threads=1)
    assert relative_error(engine.run(feed)["y"], run_onnxruntime(with_bodies(True), feed)["y"]) < 0.05


def test_engines_and_threads_keep_their_own_plugins():
    barrier, net = threading.Barrier(2), Net()
    model = net.model(rolled(net, net.input("x", [2, 8])))

    def run(dtype):
        def outputs(x, by):
            return [(x.shape, dtype)]

        barrier.wait()
        engine = load(model, as_roll(lambda x, by: x.astype(dtype), outputs))
        barrier.wait()
        return engine.run(net.feed())["roll_out"].dtype

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(run, (np.float16, np.int32))] == [np.float16, np.int32]
    with pytest.raises(halfstep.ModelError, match=r"Give a plugin for com.example::Roll"):
        load(model)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x, by: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: x, "raised TypeError"),
        (lambda x, by: (x, x), "returned 2 results"),
        (lambda x, by: None, "returned a NoneType"),
        (lambda x, by: x[:, :1], "returned the shape 2x1x6x6 .* says 2x8x6x6"),
        (lambda x, by: x.astype(float), "returned the type float64 .* says float32"),
    ],
)
def test_a_faulty_function_gets_one_error_with_its_node(function, said):
    message = rf"^The plugin of node 'roll' \(com.example.Roll\) {said}"
    with pytest.raises(halfstep.DataError, match=message):
        load(convolutions(), as_roll(function)).run(images(2))
    with pytest.raises(halfstep.DataError, match="The plugin of node 'roll'"):
        halfstep.build(convolutions(), precision="int8", calib=images(4), plugins=[as_roll(function)], threads=1)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x, by: 1 / 0,
        lambda x, by: [x, x],
        lambda x, by: [x.shape],
        lambda x, by: None,
        lambda x, by: [((1.5,), x.dtype)],
        lambda x, by: [((-1,), x.dtype)],
    ],
)
def test_faulty_outputs_get_one_error_with_their_node(outputs):
    with pytest.raises(halfstep.HalfstepError, match=r"ode 'roll' .*`outputs`"):
        load(convolutions(batch=2), as_roll(roll, outputs))


@both_devices
def test_a_plugin_may_keep_and_change_its_arrays(device):
    kept = []

    def careless(x, weights):
        for array in kept:
            array[...] = np.nan
        x *= weights
        weights[...] = 0
        kept.extend((x, weights))
        return x

    net = Net()
    x, weights = net.input("x", [3]), net.constant([2.0, 3, 4])
    first = net.Roll(x, weights, domain=DOMAIN)
    model = net.model(first, net.Add(net.Roll(first, weights, domain=DOMAIN), net.Add(x, weights)))
    engine, feed = load(model, as_roll(careless, lambda x, weights: [x]), device=device), {"x": np.ones(3, np.float32)}
    results = [engine.run(feed) for _ in range(3)]
    assert [[each.tolist() for each in result.values()] for result in results] == [[[2, 3, 4], [7, 13, 21]]] * 3
    assert feed["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_narrow_engine_is_built_checked_compared_and_verified(precision, tmp_path):
    path, options = tmp_path / "e.engine", {"plugins": [roll], "threads": 1}
    engine = halfstep.build(convolutions(), path, precision=precision, calib=images(16), **options)
    assert [layer.precision for layer in describe_layers(engine) if layer.macs] == [precision] * 2
    assert relative_error(engine.run(images(4))["y"], run_onnxruntime(convolutions(True), images(4))["y"]) < 0.05
    assert halfstep.diff(convolutions(), path, data=images(8, seed=1), **options).layers
    assert halfstep.verify(path, **options).passed
    assert not halfstep.verify(path, plugins=[as_roll(lambda x, by: x)], threads=1).passed


def test_optimize_takes_plugins():
    result = halfstep.optimize(convolutions(), images(24), plugins=[roll], threads=1, time_limit=2)
    assert relative_error(result.engine.run(images(2))["y"], run_onnxruntime(convolutions(True), images(2))["y"]) < 0.05


def test_export_keeps_the_node_with_or_without_the_plugin(tmp_path):
    path, options = tmp_path / "e.engine", {"plugins": [roll], "threads": 1}
    halfstep.build(convolutions(), path, precision="int8", scheme="tensorrt", calib=images(8), **options)
    for plugins in ([roll], None):
        halfstep.export(path, tmp_path / "out.onnx", plugins=plugins)
        (node,) = [node for node in onnx.load(tmp_path / "out.onnx").graph.node if node.domain]
        assert (node.op_type, node.name, node.attribute[0].i) == ("Roll", "roll", 2)


def test_an_engine_is_pickled_with_its_plugin(tmp_path):
    (file := tmp_path / "roll.py").write_text(SOURCE)
    for plugin in (roll, file):
        engine = pickle.loads(pickle.dumps(load(convolutions(), plugin)))
        assert_like_standard(engine, convolutions(standard=True), images(2))


def test_only_the_flag_loads_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roll.py").write_text(SOURCE + "open('loaded', 'w').close()")
    onnx.save(convolutions(), "m.onnx")
    assert call(capsys, "build", "m.onnx", "-o", "e.engine", "--plugin", "roll.py", "--threads", "1").status == 0
    (tmp_path / "loaded").unlink()
    refused = call(capsys, "inspect", "e.engine")
    assert refused.status == 2
    assert "e.engine needs a plugin for com.example::Roll" in refused.err
    assert b"roll.py" not in (tmp_path / "e.engine").read_bytes()
    flags = ["--loadEngine=e.engine", "--skipInference"]
    with pytest.raises(halfstep.ModelError, match="needs a plugin"):
        halfstep.trtexec(*flags, "--plugins=roll.py")
    assert not (tmp_path / "loaded").exists()
    assert "PASSED" in halfstep.trtexec(*flags, "--plugin=roll.py").log
    assert call(capsys, "inspect", "e.engine", "--plugin", "roll.py").status == 0


@pytest.mark.parametrize(
    ("plugins", "said"),
    [
        ([np.roll], "none of those"),
        (["absent.py"], "does not exist"),
        (["empty.py"], "defines no plugin"),
        (["broken.py"], "failed to load: ZeroDivisionError"),
        (["notes.txt"], "not named as a plugin"),
        (["text.so"], "cannot load the plugin"),
        ([roll, as_roll(np.roll)], "Two plugins define com.example::Roll"),
    ],
)
def test_bad_plugins_are_refused(plugins, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty.py": "", "broken.py": "1 / 0", "notes.txt": "", "text.so": "text"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(halfstep.UsageError, match=said):
        halfstep.load(convolutions(), plugins=plugins)


@pytest.mark.parametrize("name", ["Relu", "ai.onnx::Conv", "com.example::", 3])
def test_bad_names_are_refused(name):
    with pytest.raises(halfstep.UsageError):
        halfstep.plugin(name, outputs=lambda x: [x])


def test_repro_takes_a_plugin_that_pickle_refuses(tmp_path):
    model, options = convolutions(), {"plugins": [as_roll(lambda x, by: np.roll(x, by, 1))], "threads": 1}
    narrow = halfstep.build(model, precision="bf16", **options)
    result = halfstep.repro(model, narrow, tmp_path / "repro", data=images(2), tolerance=0.01, **options)

    assert result.found and result.crashes == (None, None) and len(result.nodes) < result.original_nodes
