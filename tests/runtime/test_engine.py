import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.codegen import jit
from halfstep.errors import DataError, ModelError, UsageError
from halfstep.quantize.calibration.calibrate import calibrate
from halfstep.runtime.engine import compiler_of, open_engine
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file
from halfstep.runtime.introspect import describe_layers, file_of, profile_layers
from halfstep.runtime.target import Target, allowed_cores
from halfstep.runtime.tuning import tune_engine
from tests.engines import engine_of
from tests.models import Net, relative_error, run_onnxruntime

devices = pytest.mark.parametrize("device", ["cpu", "reference"])
# The CPU copies small inputs and outputs, and points its kernels at large ones.
sizes = pytest.mark.parametrize("rows", [3, 5000])


def linear():
    net = Net()
    return net, net.Relu(net.MatMul(net.input("x", ["rows", 16]), net.weight(16, 16)), outputs=["y"])


@pytest.fixture(scope="module")
def model():
    net, y = linear()
    return net.model(y)


def rows_of(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 16), np.float32)


def assert_right(model, feed, results):
    for name, want in run_onnxruntime(model, feed).items():
        assert relative_error(results[name], want) < 1e-5


@devices
def test_one_engine_takes_every_size(model, device):
    engine = engine_of(model, device)
    for count in (1, 7, 3000, 0, 2, 7):
        assert_right(model, {"x": rows_of(count)}, engine.run({"x": rows_of(count)}))


def test_a_new_size_compiles_and_packs_nothing(model):
    engine = engine_of(model)
    engine.run({"x": rows_of(2)})
    kernels, packed = len(jit._addresses), set(compiler_of(engine).backend._machine.weights._packed)
    for count in range(3, 40):
        engine.run({"x": rows_of(count)})
    assert (len(jit._addresses), set(compiler_of(engine).backend._machine.weights._packed)) == (kernels, packed)


def test_programs_that_were_dropped_are_made_again(model, monkeypatch):
    monkeypatch.setattr("halfstep.runtime.programs.MOST_PROGRAMS", 3)
    engine = engine_of(model, "reference")
    for count in [*range(1, 9)] * 2:
        assert_right(model, {"x": rows_of(count)}, engine.run({"x": rows_of(count)}))


def test_a_range_of_shapes_holds_after_saving(tmp_path):
    net, y = linear()
    halfstep.build(net.model(y), tmp_path / "e", threads=1, min_shapes={"x": (2, 16)}, max_shapes={"x": (4, 16)})
    engine = engine_of(tmp_path / "e")

    assert [len(engine.run({"x": rows_of(count)})["y"]) for count in (2, 4)] == [2, 4]
    for count, side in ((1, "minimum"), (5, "maximum")):
        with pytest.raises(DataError, match=f"'x' has shape {count}x16.*{side}"):
            engine.run({"x": rows_of(count)})


@devices
@sizes
def test_results_stay_the_callers(model, device, rows):
    engine = engine_of(model, device)
    first = engine.run({"x": rows_of(rows)})
    engine.run({"x": rows_of(rows, seed=1)})["y"][...] = 0
    assert_right(model, {"x": rows_of(rows)}, first)


@devices
@sizes
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outputs_share_memory_with_nothing(device, rows, dtype):
    net = Net()
    x, fixed = net.input("x", [rows, 16], dtype), net.constant(np.ones((rows, 16), dtype))
    y = net.Neg(x)
    engine = engine_of(net.model(x, fixed, y, net.Identity(y), net.Reshape(y, [-1]), net.Identity(x)), device)
    feed = net.feed()
    given = feed["x"].copy()

    for _ in range(2):
        results = list(engine.run(feed).values())
        for result, want in zip(
            results, [given, np.ones_like(given), -given, -given, -given.ravel(), given], strict=True
        ):
            np.testing.assert_array_equal(result, want)
            result[...] = 7


@devices
@sizes
@pytest.mark.parametrize("make", [np.empty_like, np.asfortranarray, lambda x: np.repeat(x, 2, axis=1)[:, ::2]])
def test_out_is_filled_and_returned(model, device, rows, make):
    feed, out = {"x": rows_of(rows)}, {"y": make(rows_of(rows))}
    assert engine_of(model, device).run(feed, out=out)["y"] is out["y"]
    assert_right(model, feed, out)


@devices
@sizes
def test_out_may_be_the_input(model, device, rows):
    x = rows_of(rows)
    assert engine_of(model, device).run({"x": x}, out={"y": x})["y"] is x
    assert_right(model, {"x": rows_of(rows)}, {"y": x})


@sizes
def test_out_of_another_size_is_left_alone(model, rows):
    out = {"y": np.zeros((2, 16), np.float32)}
    assert_right(model, {"x": rows_of(rows)}, engine_of(model).run({"x": rows_of(rows)}, out=out))
    assert not out["y"].any()


def read_only(x):
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("out", [{"z": rows_of(3)}, {"y": np.zeros((3, 16))}, {"y": read_only(rows_of(3))}, [1]])
def test_a_wrong_out_is_refused(model, out):
    with pytest.raises(DataError, match="out"):
        engine_of(model).run({"x": rows_of(3)}, out=out)


@sizes
@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, read_only, unaligned, lambda x: x[::-1], lambda x: np.broadcast_to(x[0], x.shape), np.float64],
)
def test_inputs_may_lie_in_memory_in_any_way(model, rows, form):
    engine, x = engine_of(model), form(rows_of(rows))
    for _ in range(2):  # The second call skips the checks.
        assert_right(model, {"x": np.array(x, np.float32, order="C")}, engine.run({"x": x}))


@devices
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("bad", [5, -6, 2**32, -(2**63)])
def test_an_index_outside_the_data_names_its_node(device, op, bad):
    net = Net()
    y = net.node(op, net.weight(5, 1), net.input("ids", [2, 1], np.int64), name="lookup")
    model = net.model(y)
    engine = engine_of(model, device)

    with pytest.raises(DataError, match="lookup"):
        engine.run({"ids": np.array([[0], [bad]])})
    assert_right(model, {"ids": np.array([[4], [-5]])}, engine.run({"ids": np.array([[4], [-5]])}))


@pytest.mark.parametrize("op", ["LayerNormalization", "Gemm"])
def test_a_size_that_does_not_fit_a_bias_is_refused(op):
    net = Net()
    x = net.input("x", ["rows", 16])
    weights = net.weight(16) if op == "LayerNormalization" else net.weight(16, 16)
    model = net.model(net.node(op, x, weights, net.weight(3, 16), name="biased", **{"axis": 0} if op != "Gemm" else {}))
    engine = engine_of(model)

    with pytest.raises(DataError, match="biased"):
        engine.run({"x": rows_of(2)})
    assert next(iter(engine.run({"x": rows_of(3)}).values())).shape == (3, 16)


def with_segments():
    net = Net()
    return net, net.Atan(net.Relu(net.Atan(net.input("x", ["rows", 16]), name="odd")))


def test_a_segment_is_reported_and_can_be_forbidden():
    net, y = with_segments()
    engine = engine_of(net.model(y))

    assert [layer.backend for layer in describe_layers(engine)] == ["onnxruntime", "cpu", "onnxruntime"]
    assert [finding.code for finding in engine.findings] == ["onnxruntime-segment"]
    assert len(describe_layers(engine_of(net.model(y), min_segment_size=2))) == 1
    with pytest.raises(ModelError, match=r"--no-fallback.*odd \(Atan\)"):
        engine_of(net.model(y), fallback=False)


@devices
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("height", [4, "height"])
def test_a_pool_may_be_larger_than_its_image(device, op, height):
    """In ONNX Runtime's blocked layout it divides by zero."""
    net = Net()
    features = net.Conv(net.input("x", [1, 16, height, 8]), net.weight(16, 16, 1, 1))
    y = net.Sigmoid(getattr(net, op)(features, kernel_shape=[5, 3]), outputs=["y"])
    feed = {"x": np.ones((1, 16, 4, 8), np.float32)}

    assert engine_of(net.model(y), device).run(feed)["y"].shape == (1, 16, 0, 6)
    assert calibrate(net.graph(y), [feed], threads=1).samples == 1


@devices
def test_a_profile_times_every_layer(device):
    net, y = with_segments()
    engine = engine_of(net.model(y), device)
    profile = profile_layers(engine, net.feed(rows=1), repeats=2)
    assert [layer for layer, _ in profile] == describe_layers(engine)


def test_a_saved_engine_keeps_its_tactics_and_results(tmp_path):
    net, y = linear()
    feed, target = net.feed(rows=9), Target(threads=1)
    built = tune_engine(EngineFile(net.graph(y), Metadata(shapes={"x": (9, 16)})), target)
    built.save(tmp_path / "engine.onnx")

    loaded = open_engine(read_engine_file(tmp_path / "engine.onnx"), target)

    assert file_of(loaded).metadata == file_of(built).metadata
    assert describe_layers(loaded) == describe_layers(built) and not loaded.findings
    np.testing.assert_array_equal(loaded.run(feed)[y], built.run(feed)[y])
    assert [finding.code for finding in engine_of(tmp_path / "engine.onnx", threads=2).findings] == ["untuned-target"]


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"threads": 0}, {"threads": 1.5}, {"min_segment_size": 0}])
def test_a_wrong_target_is_refused(options):
    with pytest.raises(UsageError):
        Target(**options)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "1000 100000"}, 1),
        ({"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu.max": "nonsense"}, 16),
    ],
)
def test_a_control_groups_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    texts = {"proc/self/cgroup": "0::/pod/job\n"} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert allowed_cores(tmp_path) == cores


def test_a_numpy_scalar_feeds_a_model_that_onnx_runtime_runs_whole():
    net = Net()
    engine = halfstep.load(net.model(net.Atan(net.input("x", []), outputs=["y"])))
    for x in (np.array(1, np.float32), np.float32(1)):
        assert engine.run({"x": x})["y"] == pytest.approx(np.pi / 4)


def test_one_weight_serves_convolutions_with_different_groups():
    net = Net()
    weight = net.weight(8, 4, 1, 1)
    model = net.model(*(net.Conv(net.input(f"x{g}", [1, 4 * g, 5, 5]), weight, group=g) for g in (1, 2)))
    feed = net.feed()
    got = halfstep.load(model, threads=1).run(feed)
    for name, want in run_onnxruntime(model, feed).items():
        assert relative_error(got[name], want) < 1e-5
