import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

from halfstep.errors import ModelError, OutputError
from halfstep.ops.onnxruntime.session import Session
from halfstep.runtime import file as engine_file
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file, write_engine_file
from tests.models import Net, run_onnxruntime

METADATA = Metadata(
    precision="int8",
    plan={"scale": 0.1},
    reasons={"a <b>": "asked for"},
    shapes={"x": (2, 4)},
    task={"name": "imagenet"},
    tactics={"cpu": {"layer": "6x16"}},
    evidence={"top1": 99.0},
)


def engine(width=4, seed=0):
    net = Net(seed=seed)
    weight = net.DequantizeLinear(net.random.integers(-9, 9, (4, width), dtype=np.int8), 0.5)
    bias = net.Cast(np.ones((1, width), ml_dtypes.bfloat16), to=1)
    graph = net.graph(net.Identity(net.Gemm(net.input("x", ["n", 4]), weight, bias), outputs=["y"]))
    inputs = (replace(graph.inputs[0], min_shape=(1, 4), max_shape=(8, 4)),)
    return EngineFile(replace(graph, inputs=inputs), METADATA)


def assert_same(actual, expected):
    assert (actual.metadata, actual.graph.inputs) == (expected.metadata, expected.graph.inputs)
    assert [vars(node) for node in actual.graph.nodes] == [vars(node) for node in expected.graph.nodes]
    for name, value in expected.graph.constants.items():
        np.testing.assert_array_equal(actual.graph.constants[name], value, strict=True)


@pytest.fixture(params=["inside", "beside"])
def weights(request, monkeypatch):
    if request.param == "beside":
        monkeypatch.setattr(engine_file, "_MAX_MESSAGE_BYTES", 1000)
    return request.param


def test_an_engine_is_ordinary_onnx_and_reads_back(tmp_path, weights):
    path, original = tmp_path / "e.onnx", engine(width=20_000)
    write_engine_file(original, path)
    assert len(list(tmp_path.iterdir())) == (1 if weights == "inside" else 2)
    onnx.checker.check_model(path, full_check=True)
    feed = {"x": np.ones((2, 4), np.float32)}
    assert np.array_equal(run_onnxruntime(path, feed, optimize=True)["y"], Session(original.graph).run(feed)["y"])
    assert_same(read_engine_file(path), original)
    assert_same(read_engine_file(onnx.load(path)), original)


def test_a_failed_write_leaves_the_old_engine_and_a_good_one_nothing_stale(tmp_path, weights, monkeypatch):
    path, old, new = tmp_path / "e.onnx", engine(20_000), engine(20_000, seed=1)
    write_engine_file(old, path)
    files = set(tmp_path.iterdir())

    def fill_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(engine_file, "write_model", fill_disk)
        for attempt in (new, old):
            with pytest.raises(OutputError, match="No space"):
                write_engine_file(attempt, path)
    assert set(tmp_path.iterdir()) == files
    assert_same(read_engine_file(path), old)
    write_engine_file(new, path)
    assert len(list(tmp_path.iterdir())) == len(files)
    assert_same(read_engine_file(path), new)


def test_every_cut_and_every_flipped_byte_is_an_error(tmp_path):
    path = tmp_path / "e.onnx"
    write_engine_file(engine(), path)
    whole = path.read_bytes()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ModelError, match=r"e\.onnx"):
                read_engine_file(path)


def test_a_newer_format_says_so(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine_file, "FORMAT_VERSION", 2)
        write_engine_file(engine(), tmp_path / "e.onnx")
    with pytest.raises(ModelError, match=r"version 2.*Upgrade"):
        read_engine_file(tmp_path / "e.onnx")


def test_a_plain_model_is_prepared():
    net = Net(opset=11)
    file = read_engine_file(net.model(net.Relu(net.Identity(net.input("x", [1])))))
    assert ([node.op for node in file.graph.nodes], file.metadata) == (["Relu"], Metadata())


def test_reading_and_inferring_import_nothing_heavy(tmp_path):
    write_engine_file(engine(), tmp_path / "e.onnx")
    script = """import sys
from halfstep.runtime.file import read_engine_file
from halfstep.ops.shapes import infer
infer(read_engine_file(sys.argv[1]).graph, {"x": (3, 4)})
assert not {"onnx_ir", "onnxruntime", "scipy", "torch"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "e.onnx"], check=True)
