"""What only a real GPU can show: the caller's tensors and streams, and real models."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import libraries
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.errors import DataError, DeviceError
from halfstep.runtime.introspect import describe_layers
from tests.backends.cuda.models import embedding, linear, with_segment
from tests.diagnose.faults import quantised
from tests.diagnose.test_traps import Trap
from tests.models import Net, relative_error, run_onnxruntime
from tests.quantize.models import worst_channel_error
from tests.quantize.test_traps import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real")]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


@pytest.mark.parametrize("batch", [2, 512])
def test_tensors_in_give_tensors_out(torch, batch):
    net, model = linear(256)
    engine, feeds = halfstep.load(model, device="cuda"), [net.feed(batch=batch) for _ in range(3)]
    plain, columns, shifted = (torch.from_numpy(feed["x"]).cuda() for feed in feeds)
    columns = columns.T.contiguous().T
    shifted = torch.cat([shifted.new_zeros(1), shifted.ravel()])[1:].view(shifted.shape)

    results = [engine.run({"x": x})["y"] for x in (plain, columns, shifted)]

    for feed, result in zip(feeds, results, strict=True):
        assert result.is_cuda
        np.testing.assert_array_equal(result.cpu().numpy(), engine.run(feed)["y"])
    assert engine.run({"x": plain}, out={"y": plain})["y"] is plain
    assert torch.equal(plain, results[0])


def test_any_dlpack_array_is_taken(torch):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    net, model = linear(256)
    engine, feed = halfstep.load(model, device="cuda"), net.feed()

    result = engine.run({"x": Foreign(torch.from_numpy(feed["x"]).cuda())})["y"]

    np.testing.assert_array_equal(result.cpu().numpy(), engine.run(feed)["y"])


def test_work_keeps_its_place_in_each_callers_stream(torch):
    net, model = linear(256)
    engine, feeds = halfstep.load(model, device="cuda"), [net.feed(batch=512) for _ in range(16)]
    expected = [engine.run(feed)["y"] for feed in feeds]

    def call(feed):
        with torch.cuda.stream(torch.cuda.Stream()):
            late, x = torch.from_numpy(feed["x"]).cuda(), torch.zeros(512, 256, device="cuda")
            torch.cuda._sleep(5_000_000)
            return (engine.run({"x": x.copy_(late)})["y"] * 1).cpu().numpy()

    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(call, feeds)), expected)


def test_tensors_pass_through_segments(torch):
    net, model = with_segment()
    feed = net.feed()

    results = halfstep.load(model, device="cuda").run({"x": torch.from_numpy(feed["x"]).cuda()})

    for name, expected in run_onnxruntime(model, feed).items():
        np.testing.assert_allclose(results[name].cpu().numpy(), expected, 1e-5)


def test_bad_tensors_are_explained(torch):
    engine = halfstep.load(embedding()[1], device="cuda")
    ids = torch.zeros(2, 5, dtype=torch.int64, device="cuda")
    for given, message in [
        (ids.float(), "has type torch.float32"),
        (ids[0], "has shape 5"),
        (ids + 9, "index outside"),
    ]:
        with pytest.raises(DataError, match=message):
            engine.run({"ids": given})


@pytest.mark.parametrize("library", ["cublaslt", "cudnn"])
def test_a_library_keeps_fp32_whatever_pytorch_is_set_to(torch, library, monkeypatch):
    tactics = CudaBackend.tactics
    monkeypatch.setattr(CudaBackend, "tactics", lambda *given: tactics(*given)[::-1])
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    net = Net()
    x = net.input("x", ["batch", 64, 32, 32] if library == "cudnn" else ["batch", 256, 256])
    y = net.Conv(x, net.weight(64, 64, 3, 3)) if library == "cudnn" else net.MatMul(x, net.weight(256, 256))
    model, feeds = net.model(y), [net.feed(batch=2) for _ in range(8)]
    engine = halfstep.load(model, device="cuda")

    def call(feed):
        with torch.cuda.stream(torch.cuda.Stream()):
            return engine.run({"x": torch.from_numpy(feed["x"]).cuda()})[y].cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, feeds))

    assert library in [layer.tactic for layer in describe_layers(engine)]
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    for feed, result in zip(feeds, results, strict=True):
        assert relative_error(result, run_onnxruntime(model, feed)[y]) < 1e-5


def test_a_library_that_fails_while_it_is_recorded_leaves_the_stream_usable(torch, monkeypatch):
    run, calls = libraries.run, []

    def run_once(*given):
        run(*given)
        calls.append(given[1].library)
        if len(calls) > 1:
            raise torch.OutOfMemoryError("no room for the workspace")

    def tune(backend, network, *settings):
        return {layer.name: "cublaslt" for layer in network.layers}

    monkeypatch.setattr(libraries, "run", run_once)
    monkeypatch.setattr("halfstep.runtime.tuning.tune", tune)
    net, model = linear(256)
    feed = net.feed(batch=512)

    result = halfstep.build(model, device="cuda", shapes={"x": (512, 256)}).run(feed)["y"]

    assert calls == ["cublaslt"] * 2
    assert relative_error(result, run_onnxruntime(model, feed)["y"]) < 1e-5


def test_running_out_of_memory_is_explained():
    net = Net()
    a, b = net.input("a", ["n", 1]), net.input("b", [1, "n"])
    tables = [net.Add(net.Mul(a, float(factor)), b) for factor in range(2, 22)]
    engine = halfstep.load(net.model(*tables), device="cuda")
    with pytest.raises(DeviceError, match="out of memory"):
        engine.run(net.feed(n=1 << 16))
    assert engine.run(net.feed(n=2))[tables[0]].shape == (2, 2)


@pytest.mark.parametrize("name", [*CASES, "hidden_tf32", "resize_ties"])
def test_the_traps_hold(shared, name):
    folder = shared / "traps" / name
    case = json.loads((folder / "case.json").read_text())
    engine = halfstep.build(
        folder / "model.onnx", precision=case["precision"], calib=folder / "calib.npz", device="cuda"
    )

    results = halfstep.run(engine, input=folder / "test.npz", batch=16).outputs

    assert (
        worst_channel_error(results, dict(np.load(folder / "expected.npz")), case["channel_axis"]) <= case["max_error"]
    )


def test_optimize_blames_calibration_at_another_scale(shared):
    trap = Trap(shared, "calibration_scale")

    result = halfstep.optimize(trap.model, trap.test, calib=trap.calib, device="cuda")

    assert trap.is_within(result.engine) and result.engine.device == "cuda"
    assert "data-mismatch" in [finding.code for finding in result.findings]


def test_diff_names_the_culprit(shared, tmp_path):
    trap = Trap(shared, "depthwise_ranges")
    rival = quantised(trap.model, trap.calib, tmp_path)

    first = halfstep.diff(trap.model, rival, data=trap.test, batch=32, device="cuda").findings[0]

    assert first.code == "mixed-ranges" and set(first.nodes) & set(trap.case["culprits"])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2), ("int8", 5e-2)])
def test_yolox_agrees_with_the_cpu(shared, precision, tolerance):
    feed = {"images": np.random.default_rng(0).uniform(0, 255, (1, 3, 416, 416)).astype(np.float32)}
    on_cpu = halfstep.build(
        shared / "data/models/yolox_nano.onnx", precision=precision, calib=[feed], device="reference"
    )

    results = halfstep.load(on_cpu, device="cuda").run(feed)

    for name, expected in on_cpu.run(feed).items():
        assert relative_error(results[name], expected) < tolerance
