"""Inputs that have default values, and what a model says of itself."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import halfstep
from halfstep.runtime.introspect import describe_layers
from tests.models import relative_error, run_onnxruntime

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((32, 16), np.float32)
WEIGHTS = {name: RANDOM.standard_normal((16, 16), np.float32) / 4 for name in ("w1", "w2")}


def model(inputs, body, ir_version=9, **constants):
    text = f'<ir_version: {ir_version}, opset_import: ["": 17]> g(float[N,16] x, {inputs}) => (float[?,?] y) {{{body}}}'
    parsed = parser.parse_model(text)
    parsed.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return parsed


def with_gain_and_bias():
    body = "a = MatMul(x, w1) b = Mul(a, gain) c = Relu(b) y = Gemm(c, w2, bias)"
    return model("float[1] gain, float[16] bias", body, gain=np.float32([2]), bias=np.ones(16, np.float32), **WEIGHTS)


def with_listed_weights(ir_version):
    body = "t = Transpose(w1) a = MatMul(x, t) b = Mul(a, gain) c = Relu(b) y = MatMul(c, w2)"
    inputs = "float[16,16] w1, float[16,16] w2, float[1] gain"
    return model(inputs, body, ir_version, gain=np.float32([2]), **WEIGHTS)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("bf16", 2e-2), ("int8", 5e-2)])
def test_a_default_is_overridden_in_the_engine_its_file_and_its_export(tmp_path, precision, tolerance):
    original = with_gain_and_bias()
    options = {"calib": {"x": X}, "scheme": "tensorrt"} if precision == "int8" else {}
    engine = halfstep.build(original, tmp_path / "e.onnx", precision=precision, threads=1, **options)
    exported = onnx.load(halfstep.export(tmp_path / "e.onnx", tmp_path / "out.onnx").output)
    engines = [engine, halfstep.load(tmp_path / "e.onnx", threads=1), pickle.loads(pickle.dumps(engine))]
    assert [spec.name for spec in engine.inputs] == ["x"]
    for extra in ({"gain": np.float32([1.5])}, {}, {"gain": np.float32([1]), "bias": np.zeros(16, np.float32)}):
        feed = {"x": X, **extra}
        results = [each.run(feed) for each in engines]
        results += [run_onnxruntime(each, feed) for each in (onnx.load(tmp_path / "e.onnx"), exported)]
        for result in results:
            assert relative_error(result["y"], run_onnxruntime(original, feed)["y"]) < tolerance


def test_a_default_may_decide_a_shape_or_have_no_reader():
    original = model("int64[2] to, float unused", "y = Reshape(x, to)", to=np.int64([-1, 8]), unused=np.float32(0))
    engine = halfstep.build(original, threads=1)
    assert engine.run({"x": X})["y"].shape == (64, 8)
    assert engine.run({"x": X, "to": np.int64([4, -1])})["y"].shape == (4, 128)
    assert engine.run({"x": X, "unused": np.float32(1)})["y"].shape == (64, 8)
    with pytest.raises(halfstep.DataError, match="'to' has shape 3"):
        engine.run({"x": X, "to": np.int64([4, 2, -1])})


@pytest.mark.parametrize("ir_version", [3, 9])
def test_a_model_that_lists_its_weights_builds_as_one_that_does_not(ir_version):
    listed, plain = with_listed_weights(ir_version), with_listed_weights(9)
    del plain.graph.input[1:]
    engines = [halfstep.build(each, precision="int8", calib={"x": X}, device="reference") for each in (listed, plain)]
    assert describe_layers(engines[0]) == describe_layers(engines[1])
    assert "int8" in {layer.precision for layer in describe_layers(engines[0])}
    np.testing.assert_array_equal(*(engine.run({"x": X})["y"] for engine in engines))


def test_a_listed_weight_is_overridden_unless_it_was_folded(tmp_path):
    original = with_listed_weights(9)
    halfstep.build(original, tmp_path / "e.onnx", threads=1)
    engine, feed = halfstep.load(tmp_path / "e.onnx", threads=1), {"x": X, "w2": WEIGHTS["w1"]}
    assert relative_error(engine.run(feed)["y"], run_onnxruntime(original, feed)["y"]) < 1e-5
    exported = onnx.load(halfstep.export(engine, tmp_path / "out.onnx").output)
    assert [value.name for value in exported.graph.input] == ["x"]
    narrow = halfstep.build(original, precision="fp16", threads=1)
    for each, name in ((engine, "w1"), (narrow, "w2")):
        with pytest.raises(halfstep.DataError, match=f"'{name}' has a default value"):
            each.run({"x": X, name: WEIGHTS["w1"]})


def test_the_models_metadata_stays_in_its_engines_and_exports(tmp_path):
    original = with_gain_and_bias()
    original.doc_string, original.domain, original.model_version = "Tells cats from dogs", "org.example", 7
    original.graph.doc_string = "Two layers"
    properties = {"names": "{0: 'Katze', 1: '犬'}", "stride": "32"}
    helper.set_model_props(original, properties)
    halfstep.build(original, tmp_path / "a", precision="int8", scheme="tensorrt", calib={"x": X}, device="reference")
    halfstep.build(tmp_path / "a", tmp_path / "b", threads=1)
    halfstep.export(tmp_path / "b", tmp_path / "c")
    halfstep.export(tmp_path / "b", tmp_path / "d", format="cache")
    for name in "abcd":
        saved = onnx.load(tmp_path / name)
        entries = [(each.key, each.value) for each in saved.metadata_props if not each.key.startswith("halfstep.")]
        assert entries == list(properties.items())
        assert (saved.doc_string, saved.domain, saved.model_version) == ("Tells cats from dogs", "org.example", 7)
        assert (saved.graph.name, saved.graph.doc_string) == ("g", "Two layers")


FED = {"x": X, "gain": np.float32([8])}
QUICK = {"device": "reference"}


def test_run_feeds_a_default_from_its_data():
    got = halfstep.run(with_gain_and_bias(), FED, **QUICK).outputs["y"]
    assert relative_error(got, run_onnxruntime(with_gain_and_bias(), FED)["y"]) < 1e-5


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_calibration_sees_the_value_that_its_data_gives(tmp_path, precision):
    engine = halfstep.build(with_gain_and_bias(), precision=precision, scheme="tensorrt", calib=FED, **QUICK)
    exported = halfstep.export(engine, tmp_path / "out.onnx").output
    assert relative_error(run_onnxruntime(exported, FED)["y"], engine.run(FED)["y"]) < 0.02
    assert relative_error(engine.run(FED)["y"], run_onnxruntime(with_gain_and_bias(), FED)["y"]) < 0.05
    assert [spec.name for spec in engine.inputs] == ["x"]


def test_diff_and_repro_take_such_data(tmp_path):
    narrow = halfstep.build(with_gain_and_bias(), precision="bf16", **QUICK)
    assert halfstep.diff(with_gain_and_bias(), narrow, data=FED, device_a="cpu", threads=1).layers
    assert halfstep.repro(with_gain_and_bias(), narrow, tmp_path / "r", data=FED).found


def test_optimize_and_bench_take_such_data():
    result = halfstep.optimize(with_gain_and_bias(), FED, time_limit=3, threads=1, strict=False)
    assert relative_error(result.engine.run(FED)["y"], run_onnxruntime(with_gain_and_bias(), FED)["y"]) < 0.05
    timed = halfstep.bench(with_gain_and_bias(), result.engine, data=FED, rounds=30).engines
    assert [each.shapes for each in timed] == [{"x": (1, 16), "gain": (1,)}] * 2


@pytest.mark.parametrize("form", ["list", "folder"])
def test_a_feed_that_leaves_a_default_out_gets_it(tmp_path, form):
    feeds = [{"x": X[:2]}, {**FED, "x": X[2:4]}, {"x": X[4:6]}]
    for number, feed in enumerate(feeds):
        np.savez(tmp_path / f"{number}.npz", **feed)
    got = halfstep.run(with_gain_and_bias(), feeds if form == "list" else tmp_path, batch=4, **QUICK).outputs["y"]
    assert relative_error(got, np.concatenate([run_onnxruntime(with_gain_and_bias(), f)["y"] for f in feeds])) < 1e-5
