"""`dla-sim` as a user meets it: placement, fallback and batches."""

from dataclasses import replace

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.backends.dla.options import DlaOptions
from halfstep.runtime.introspect import file_of, target_of
from tests.commands import call
from tests.devices import LENET, chain, digits, lenet, noise
from tests.models import Net, relative_error, run_onnxruntime

XAVIER = {"device": "dla-sim", "dla": "xavier", "allow_gpu_fallback": True, "threads": 1}


def backends(result):
    return {node: layer.backend for layer in result.layers for node in layer.nodes}


def test_xavier_gives_lenets_softmax_to_the_gpu_and_says_why(capsys, tmp_path):
    lenet("fp16").save(tmp_path / "e.onnx")
    refused = call(capsys, "inspect --device dla-sim --dla xavier", tmp_path / "e.onnx")
    assert refused.status == 2
    assert all(part in refused.err for part in ("/11/Softmax", "rule orin-only", "--allow-gpu-fallback"))
    command = "inspect --device dla-sim --dla xavier --allow-gpu-fallback"
    result = call(capsys, f"{command} --json -", tmp_path / "e.onnx").json
    ((name, reason),) = [(each["name"], each["reason"]) for each in result["layers"] if each["backend"] != "dla-sim"]
    assert name == "/11/Softmax" and "Xavier's DLA has no Softmax" in reason
    assert [each["backend"] for each in result["subgraphs"]] == ["dla-sim", "gpu"]
    assert [(each["tensor"], each["source"]) for each in result["transitions"]] == [("/10/Gemm_output_0", 0)]
    assert all(each["time_ms"] is None for each in result["layers"])
    assert "Transitions" in call(capsys, command, tmp_path / "e.onnx").out


def test_orin_takes_all_of_lenet():
    assert set(backends(halfstep.inspect(lenet("int8"), device="dla-sim")).values()) == {"dla-sim"}


def test_a_batch_above_the_limit_is_split_and_scores_the_same_samples(monkeypatch):
    whole = halfstep.run(lenet("fp16"), digits(200), batch=100, **XAVIER).outputs
    sizes, compile_network = [], CpuBackend.compile

    def noting(self, network, tactics):
        sizes.append(network.inputs[0].shape[0])
        return compile_network(self, network, tactics)

    monkeypatch.setattr(CpuBackend, "compile", noting)
    split = halfstep.run(lenet("fp16"), digits(200), batch=100, dla_max_batch=32, **XAVIER).outputs
    assert sizes == [1, 32, 4]
    np.testing.assert_allclose(split["probabilities"], whole["probabilities"], atol=2e-3)


def test_all_of_mnist_scores_the_same_under_a_limit_of_32(shared):
    mnist = shared / "data" / "mnist"
    data = {"data": mnist / "t10k-images-idx3-ubyte.gz", "labels": mnist / "t10k-labels-idx1-ubyte.gz", "batch": 100}
    limited, free = (halfstep.load(lenet("fp16"), dla_max_batch=limit, **XAVIER) for limit in (32, 4096))
    result = halfstep.eval(free, limited, **data)
    assert (result.samples, result.comparisons[0].agreement) == (10_000, 100)


def test_a_fixed_batch_is_split_too_unless_the_model_spells_it_out():
    def model(spelled_out):
        net = Net()
        y = net.MatMul(net.input("x", [8, 4]), net.weight(4, 4))
        return net.model(net.Reshape(y, [8, 2, 2]) if spelled_out else y), net.feed()

    (free, feed), options = model(False), {"precision": "fp16", "device": "dla-sim", "dla_max_batch": 3}
    (result,), (expected,) = halfstep.build(free, **options).run(feed).values(), run_onnxruntime(free, feed).values()
    assert relative_error(result, expected) < 2e-3
    with pytest.raises(halfstep.DeviceError, match="rule batch"):
        halfstep.build(model(True)[0], **options)


MIXING = {
    "softmax": lambda net, x: net.Softmax(x, axis=0),
    "mean": lambda net, x: net.Sub(x, net.ReduceMean(x, [0])),
    "products": lambda net, x: net.MatMul(net.MatMul(x, net.Transpose(x)), x),
    "reversed": lambda net, x: net.Slice(x, [-1], [-99], [0], [-1]),
    "running sum": lambda net, x: net.CumSum(x, 0),
    "size": lambda net, x: net.Div(x, net.Cast(net.Shape(x, end=1), to=1)),
    "folded": lambda net, x: net.Transpose(net.Reshape(x, [4, -1])),
    "no batch": lambda net, x: net.Add(x, net.input("bias", [4])),
}


@pytest.mark.parametrize("kind", MIXING)
def test_samples_that_affect_one_another_are_not_split(kind):
    net = Net()
    model, feed = net.model(y := MIXING[kind](net, net.input("x", ["n", 4]))), net.feed(n=4)
    options = {"device": "dla-sim", "dla_max_batch": 1, "allow_gpu_fallback": True, "threads": 1}
    result = halfstep.build(model, precision="fp16", **options).run(feed)
    assert relative_error(result[y], run_onnxruntime(model, feed)[y]) < 5e-3


def test_a_reshape_to_the_batchs_own_size_is_split():
    net = Net()
    x = net.input("x", ["n", 2, 2])
    y = net.MatMul(net.Reshape(x, net.Concat(net.Shape(x, end=1), [4], axis=0)), net.weight(4, 4))
    engine = halfstep.build(net.model(y), precision="fp16", device="dla-sim", dla_max_batch=2, threads=1)
    assert engine.run(net.feed(n=5))[y].shape == (5, 4)


def test_every_layer_on_the_gpu_has_a_reason():
    net = Net()
    y = net.Conv(net.input("x", [1, 8, 12, 12]), net.weight(8, 8, 1, 1), strides=[9, 9])
    layers = halfstep.inspect(halfstep.build(net.model(y), precision="int8", calib=noise(1), **XAVIER)).layers
    assert len(layers) > 1 and all(layer.reason for layer in layers if layer.backend == "gpu")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_refused_node_leaves_its_neighbours_on_the_dla(precision):
    net = Net()
    x = net.Conv(net.input("x", [1, 8, 12, 12]), net.weight(8, 8, 1, 1), name="first")
    x = net.Conv(net.Erf(x, name="erf"), net.weight(8, 8, 1, 1), name="second")
    x = net.Conv(net.Transpose(x, perm=[0, 1, 3, 2], name="turn"), net.weight(8, 8, 1, 1), name="third")
    engine, feed = halfstep.build(net.model(x), precision=precision, calib=noise(4), **XAVIER), noise(1)
    result = halfstep.inspect(engine)
    assert [node for node, backend in backends(result).items() if backend == "gpu"] == ["erf", "turn"]
    assert (len(result.subgraphs), len(result.transitions)) == (5, 4)
    assert {each.dtype for each in result.transitions} <= {"float16", "int8"}
    assert relative_error(engine.run(feed)[x], run_onnxruntime(net.model(x), feed)[x]) < 0.03


def test_an_fp16_engine_with_no_weights_runs_in_fp16():
    net = Net()
    engine = halfstep.build(net.model(net.Tanh(net.input("x", [1, 64]))), precision="fp16", device="dla-sim")
    (result,) = engine.run(net.feed()).values()
    np.testing.assert_array_equal(result, result.astype(np.float16))


def test_too_many_subgraphs_are_a_finding():
    net = Net()
    x, weights = net.input("x", [1, 4]), net.weight(4, 4)
    for _ in range(17):
        x = net.Erf(net.MatMul(x, weights))
    assert "dla-loadables" in [each.code for each in halfstep.build(net.model(x), precision="fp16", **XAVIER).findings]


def test_a_plan_for_the_dla_gives_pooling_and_concatenation_one_scale():
    net = Net()
    x = net.input("x", [1, 8, 12, 12])
    faint, strong = (net.Mul(net.Conv(x, net.weight(4, 8, 1, 1)), factor) for factor in (1.0, 20.0))
    pooled = net.AveragePool(net.Concat(faint, strong, axis=1), kernel_shape=[4, 4])
    model = net.model(net.Conv(pooled, net.weight(8, 8, 1, 1)))
    elsewhere = halfstep.build(model, precision="int8", calib=noise(2), scheme="tensorrt", device="reference")
    with pytest.raises(halfstep.DeviceError, match="share one scale"):
        halfstep.load(elsewhere, device="dla-sim")
    (result,) = halfstep.build(model, precision="int8", calib=noise(2), device="dla-sim").run(noise(1)).values()
    assert relative_error(result, *run_onnxruntime(model, noise(1)).values()) < 0.06


def test_the_device_implies_tensorrts_scheme():
    engine = halfstep.build(chain(1), precision="int8", calib=noise(2), device="dla-sim")
    assert file_of(engine).metadata.plan["scheme"] == "tensorrt"
    with pytest.raises(halfstep.UsageError, match="only --scheme tensorrt"):
        halfstep.build(chain(1), precision="int8", calib=noise(2), device="dla-sim", scheme="halfstep")


@pytest.mark.parametrize(("precision", "rule"), [("fp32", "precision"), ("bf16", "precision"), ("int8", "symmetric")])
def test_an_engine_for_another_device_is_refused_or_runs_as_on_the_gpu(precision, rule):
    engine = halfstep.build(chain(2), precision=precision, calib={"x": noise(2)["x"] + 1}, threads=1)
    with pytest.raises(halfstep.DeviceError, match=f"rule {rule}"):
        halfstep.load(engine, device="dla-sim")
    (expected,), (result,) = (each.run(noise(1)).values() for each in (engine, halfstep.load(engine, **XAVIER)))
    assert relative_error(result, expected) < 1e-5


def test_a_float_baseline_needs_no_fallback():
    result = halfstep.eval(LENET, lenet("int8"), data=digits(20), device="dla-sim", threads=1)
    assert result.comparisons[0].agreement == 100


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --device dla-sim", "no speed to report"),
        ("inspect --dla xavier", "Add --device dla-sim"),
        ("inspect --device dla-sim --dla thor", "Choose from xavier, orin"),
        ("inspect --device dla-sim --dla-arithmetic exact", "Choose from gpu, nvdla"),
        ("inspect --device dla-sim --dla-max-batch 0", "from 1 to 4096"),
        ("inspect --device dla-sim --dla-max-batch 4097", "from 1 to 4096"),
    ],
)
def test_bad_usage(capsys, command, message):
    outcome = call(capsys, command, LENET)
    assert outcome.status == 2 and message in outcome.err


def test_an_engine_remembers_its_dla_and_options_override_it(capsys, tmp_path):
    stored = DlaOptions("xavier", "fp16-rescale", 2, True)
    options = XAVIER | {"dla_arithmetic": "fp16-rescale", "dla_max_batch": 2}
    built = halfstep.build(LENET, path := tmp_path / "e.onnx", precision="fp16", **options)
    halfstep.build(path, moved := tmp_path / "moved.onnx", device="reference")
    for source in (path, moved, built, halfstep.load(path, device="reference")):
        assert target_of(halfstep.load(source, device="dla-sim", threads=1)).dla == stored
    retuned = halfstep.build(path, device="dla-sim", dla="orin", threads=1)
    assert file_of(retuned).metadata.dla == replace(stored, chip="orin")
    assert "Xavier's DLA has no Softmax" in call(capsys, "inspect --device dla-sim", path).words
    assert "rule orin-only" in call(capsys, "inspect --device dla-sim --no-gpu-fallback", path).err
    assert "Xavier's DLA" in call(capsys, "trtexec --useDLACore=0", f"--loadEngine={path}").err


def test_optimize_stores_the_options_that_it_was_given():
    result = halfstep.optimize(chain(1), noise(8), max_drop=20, device="dla-sim", dla="xavier", threads=1)
    assert file_of(result.engine).metadata.dla == target_of(result.engine).dla == DlaOptions("xavier")
