import gc
import json
import os
import shlex
import signal
import sys

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.backend import CpuBackend
from halfstep.runtime.file import read_engine_file
from halfstep.runtime.introspect import file_of
from halfstep.timer import collector_paused
from tests.commands import call
from tests.devices import chain, chain_engine, noise, plant_fault
from tests.models import Net


def against_reference(engine, folder, **options):
    return halfstep.repro(engine, engine, folder, device_a="reference", threads=1, **options)


def large_constants(graph):
    return [value for value in graph.constants.values() if value.size > 1 and value.any()]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_fault_shrinks_to_its_layer_and_the_folder_shows_it_again(capsys, tmp_path, monkeypatch, precision):
    engine, folder = chain_engine(precision), tmp_path / "out"
    with monkeypatch.context() as patch:
        plant_fault(patch, "conv2")
        result = against_reference(engine, folder, data=noise(4), batch=2)
        assert set(result.nodes) <= {"conv2", "relu2"} and "conv2" in result.nodes
        assert list(result.shapes.values()) == [(1, 8, 1, 1)]
        monkeypatch.chdir(folder)
        assert call(capsys, "", *shlex.split(result.command.partition("halfstep ")[2])).status == 1
    assert call(capsys, "", *shlex.split(result.command.partition("halfstep ")[2])).status == 0
    assert result.command in (folder / "rerun.sh").read_text()
    assert json.loads((folder / "versions.json").read_text())["a"]["device"] == "reference"
    (right,), (wrong,) = (np.load(folder / f"outputs_{side}.npz").values() for side in "ab")
    (again,) = halfstep.load(folder / "a.onnx").run(dict(np.load(folder / "input.npz"))).values()
    np.testing.assert_allclose(again, right, atol=1e-5)
    assert not np.allclose(wrong, right, rtol=0.01)


def test_a_fault_that_later_layers_magnify_shrinks_to_its_source(tmp_path, monkeypatch):
    net = Net()
    y = net.MatMul(net.input("x", [1, 16]), net.weight(16, 16), name="source")
    y = net.MatMul(y, np.eye(16, dtype=np.float32) * 1000)
    plant_fault(monkeypatch, "source", factor=1.01)
    assert against_reference(net.model(net.Sin(y)), tmp_path).nodes == ("source",)


def test_the_worst_layer_of_a_narrow_engine_is_found_and_both_forms_are_scrambled_alike(tmp_path, monkeypatch):
    engine = chain_engine("int8")
    plant_fault(monkeypatch, "conv1")
    result = halfstep.repro(chain(), engine, tmp_path, data=noise(1), device_a="reference", scramble=True, threads=1)
    assert "conv1" in result.nodes and len(result.nodes) <= 2
    assert result.scrambled and result.difference == pytest.approx(10, abs=5) and not result.findings
    private = {
        value.tobytes()
        for graph in (file_of(engine).graph, read_engine_file(chain()).graph)
        for value in large_constants(graph)
    }
    for side in "ab":
        file = read_engine_file(tmp_path / f"{side}.onnx")
        assert private.isdisjoint(value.tobytes() for value in large_constants(file.graph))
        assert not file.metadata.plan and not file.metadata.evidence


def test_data_that_the_symptom_needs_is_kept_and_said_to_be(tmp_path):
    net = Net()
    model, x = net.model(net.MatMul(net.input("x", [1, 4096]), net.weight(4096, 2))), np.zeros((1, 4096), np.float32)
    x[0, 7] = 1e5  # Only this one value overflows FP16.
    result = halfstep.repro(
        model, halfstep.build(model, precision="fp16"), tmp_path, data={"x": x}, scramble=True, tolerance=5
    )
    assert not result.scrambled and "real values of x," in result.findings[0].message


@pytest.mark.parametrize("size", [4, 40])
def test_a_table_that_cannot_be_scrambled_is_owned_up_to(tmp_path, size):
    def model(factor):
        net = Net()
        return net.model(
            net.Gather(net.input("x", [1, size]), net.constant(np.arange(size)[::factor], "order"), axis=1)
        )

    result = halfstep.repro(model(1), model(-1), tmp_path, scramble=True, device="reference")
    assert not result.scrambled and "real values of order" in result.findings[0].message


def test_no_channel_scale_or_zero_point_of_another_tools_model_is_left(tmp_path, monkeypatch):
    net, scales = Net(), np.float32([0.011, 0.012, 0.017, 0.019])
    weights = net.random.integers(0, 256, (4, 8, 1, 1), np.uint8)
    weights = net.DequantizeLinear(weights, scales, np.uint8([100, 120, 130, 140]), axis=0)
    bias = net.DequantizeLinear(np.int32([11, -20, 35, 47]), scales * np.float32(0.1), axis=0)
    x = net.DequantizeLinear(net.QuantizeLinear(net.input("x", [1, 8, 4, 4]), 0.1, np.int8(0)), 0.1, np.int8(0))
    model = net.model(net.Conv(x, weights, bias, name="conv"))
    plant_fault(monkeypatch, "conv")
    assert against_reference(model, tmp_path, scramble=True).scrambled
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert not any(each.tobytes() in written for each in large_constants(read_engine_file(model).graph))


def test_a_single_integer_of_the_data_is_scrambled(tmp_path):
    def model(factor):
        net = Net()
        return net.model(net.Mul(net.input("customer", [1], np.int64), factor))

    data = {"customer": np.int64([123456789])}
    assert halfstep.repro(model(2), model(3), tmp_path, data=data, scramble=True, device="reference").scrambled
    assert np.load(tmp_path / "input.npz")["customer"] != data["customer"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise IndexError("no such tile")


@pytest.mark.skipif(sys.platform != "linux", reason="only there do the models run in a process of their own")
@pytest.mark.parametrize(("crash", "name"), [(die, "SIGKILL"), (fail, "IndexError: no such tile")])
def test_a_crash_that_needs_two_layers_shrinks_to_those(tmp_path, monkeypatch, crash, name):
    engine, compile_network = chain_engine("fp32"), CpuBackend.compile

    def crashing(self, network, tactics):
        if {"conv1", "conv2"} <= {layer.name for layer in network.layers}:
            crash()
        return compile_network(self, network, tactics)

    monkeypatch.setattr(CpuBackend, "compile", crashing)
    result = against_reference(engine, tmp_path)
    assert result.nodes == ("conv1", "relu1", "conv2")
    assert result.crashes[0] is None and result.crashes[1].startswith(name)
    assert "outputs_b.npz" not in result.files


@pytest.mark.skipif(sys.platform != "linux", reason="only there do the models run in a process of their own")
def test_the_callers_garbage_is_not_collected_in_a_child(tmp_path, monkeypatch):
    """An ONNX Runtime session would hang there."""

    class Garbage:
        def __init__(self):
            self.cycle, self.owner = self, os.getpid()

        def __del__(self):
            if self.owner != os.getpid():
                die()

    engine, compile_network = chain_engine("fp32"), CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: (gc.collect(), compile_network(*given))[1])
    with collector_paused():
        Garbage()
        assert not against_reference(engine, tmp_path).found


def test_an_honest_engine_has_nothing_to_shrink(capsys, tmp_path):
    chain_engine("int8").save(engine := tmp_path / "e.onnx")
    outcome = call(capsys, "repro --device-a reference --threads 1", engine, engine, "-o", tmp_path / "out")
    assert outcome.status == 0 and "nothing to shrink" in outcome.words and not (tmp_path / "out").exists()


def test_each_side_keeps_its_own_dla_in_the_folder(capsys, tmp_path, monkeypatch):
    a, b = (
        halfstep.load(chain_engine("int8"), device="dla-sim", dla_arithmetic=x) for x in ("gpu", "int16-accumulator")
    )
    result = halfstep.repro(a, b, tmp_path, data=noise(1), threads=1)
    monkeypatch.chdir(tmp_path)
    again = call(capsys, "", *shlex.split(result.command.partition("halfstep ")[2]), "--json", "-")
    assert again.status == 1 and again.json["difference"] == pytest.approx(result.difference)


def test_bad_usage(tmp_path):
    (tmp_path / "rerun.sh").write_text("mine")
    with pytest.raises(halfstep.OutputError, match="holds other files"):
        halfstep.repro(chain(), chain(), tmp_path)
    with pytest.raises(halfstep.UsageError, match="two forms of one model"):
        halfstep.repro(chain(2), chain(3), tmp_path / "out")
    with pytest.raises(halfstep.DeviceError, match="rule precision"):
        halfstep.repro(chain(), chain(), tmp_path / "out", device_b="dla-sim")
