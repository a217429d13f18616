import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from halfstep.ir.onnx.mapped import in_memory, leaving_weights_in_files
from halfstep.runtime.file import EngineFile, read_engine_file, write_engine_file
from tests.engines import engine_of
from tests.models import Net, relative_error
from tests.quantize.models import feed_for, narrow, parse

RUN_WITH_DEFAULTS = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for stem in sys.argv[1:]:
    session = onnxruntime.InferenceSession(stem + ".onnx", options)
    numpy.save(stem + ".npy", session.run(None, dict(numpy.load(stem + ".npz")))[0])
"""


def large(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def convolutions():
    text = """(float[n,32,6,6] x) => (float[n,16] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  d = Conv<group=32>(r, depthwise)  p = Conv(d, v)  s = Add(p, d)
        f = Flatten(s)  g = Gemm<transB=1>(f, u)  h = Relu(g)  y = MatMul(h, t)
    }"""
    shapes = {"w": (32, 32, 3, 3), "depthwise": (32, 1, 3, 3), "v": (32, 32, 1, 1), "u": (64, 512), "t": (64, 16)}
    return parse(text, **{name: large(*shape) for name, shape in shapes.items()})


def transformer():
    text = """(float[n,8,64] x) => (float[n,8,64] y) {
        l = LayerNormalization(x, gain)  q = MatMul(l, wq)  k = MatMul(l, wk)  v = MatMul(l, wv)
        kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  small = Mul(s, factor)  p = Softmax(small)
        a = MatMul(p, v)  y = MatMul(a, wo)
    }"""
    weights = dict.fromkeys(("wq", "wk", "wv", "wo"), large(64, 64))
    return parse(text, gain=np.ones(64, np.float32), factor=np.float32(0.001), **weights)


def quantised_elsewhere(op):
    net = Net()
    weight = (large(64, 16) * 127).astype(np.int8)
    steps, scale, zero = net.DynamicQuantizeLinear(net.input("x", ["n", 64]), outputs=3)
    if op == "MatMulInteger":
        return net.graph(net.Mul(net.Cast(net.MatMulInteger(steps, weight, zero), to=1), scale, outputs=["y"]))
    product = net.QLinearMatMul(steps, scale, zero, weight, 0.01, np.int8(3), 0.2, np.uint8(128))
    return net.graph(net.DequantizeLinear(product, 0.2, np.uint8(128), outputs=["y"]))


ENGINES = {
    "static": lambda: narrow(convolutions())[1],
    "symmetric": lambda: narrow(convolutions(), scheme="tensorrt")[1],
    "rows": lambda: narrow(transformer())[1],
    "symmetric_transformer": lambda: narrow(transformer(), scheme="tensorrt")[1],
    "dynamic": lambda: quantised_elsewhere("MatMulInteger"),
    "integer": lambda: quantised_elsewhere("QLinearMatMul"),
}


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
def test_a_default_session_without_vnni_gives_the_engines_results(tmp_path):
    expected = {}
    for name, make in ENGINES.items():
        graph = make()
        feed = feed_for(graph, samples=4)
        write_engine_file(EngineFile(graph), tmp_path / f"{name}.onnx")
        np.savez(tmp_path / f"{name}.npz", **feed)
        expected[name] = engine_of(tmp_path / f"{name}.onnx", "reference").run(feed)["y"]
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_WITH_DEFAULTS, *ENGINES]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    errors = {name: relative_error(np.load(tmp_path / f"{name}.npy"), want) for name, want in expected.items()}
    assert max(errors.values()) < 0.01, errors


@pytest.mark.parametrize("name", ENGINES)
def test_the_graph_reads_back_signed_also_as_a_plain_model(tmp_path, name):
    graph, path = ENGINES[name](), tmp_path / "e.onnx"
    write_engine_file(EngineFile(graph), path)
    onnx.checker.check_model(path, full_check=True)
    found = read_engine_file(path).graph
    assert [vars(node) for node in found.nodes] == [vars(node) for node in graph.nodes]
    assert found.constants.keys() == graph.constants.keys()
    for key, value in graph.constants.items():
        np.testing.assert_array_equal(found.constants[key], value, strict=True)

    plain = onnx.load(path)
    plain.ClearField("producer_name")
    plain.ClearField("metadata_props")
    weights = [value for value in read_engine_file(plain).graph.constants.values() if value.size >= 1024]
    assert {value.dtype for value in weights} == {np.dtype(np.int8)}


def test_large_weights_stay_in_the_file(tmp_path):
    graph = narrow(parse("(float[n,512] x) => (float[n,512] y) { y = MatMul(x, w) }", w=(512, 512)))[1]
    write_engine_file(EngineFile(graph), tmp_path / "e.onnx")
    with leaving_weights_in_files():
        weight = read_engine_file(tmp_path / "e.onnx").graph.constants["w/int8"]
    assert in_memory(weight) is not weight
