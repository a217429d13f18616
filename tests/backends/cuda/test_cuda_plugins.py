import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import tensors
from halfstep.backends.cuda.call import CudaCall
from halfstep.build.pipeline import Builder
from halfstep.runtime.engine import open_engine
from tests.bodies import Body
from tests.models import Net, relative_error, run_onnxruntime
from tests.plugins import DOMAIN, as_roll, rolled

TRITON_PLUGIN = """
import numpy as np, torch, triton, triton.language as tl
import halfstep
from tests.models import Net

@triton.jit
def kernel(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, mask=at < count) * 3, mask=at < count)

@halfstep.plugin("com.example::Triple", outputs=lambda x: [x])
def triple(x):
    y = torch.empty_like(x)
    torch.cuda._sleep(2_000_000)
    kernel[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
    return y

net = Net()
model = net.model(net.Neg(net.Triple(net.Relu(net.input("x", [64, 512])), domain="com.example"), outputs=["y"]))
engine = halfstep.load(model, device="cuda", plugins=[triple], no_fallback=True)
x = net.feed()["x"]
np.testing.assert_array_equal(engine.run({"x": x})["y"], -3 * np.maximum(x, 0))
with torch.cuda.stream(torch.cuda.Stream()):
    y = engine.run({"x": torch.from_numpy(-x).cuda()})["y"]
    np.testing.assert_array_equal(y.cpu().numpy(), -3 * np.maximum(-x, 0))
"""


@pytest.fixture
def torch(gpu, request, monkeypatch):
    """The emulated GPU's memory is the host's, so the CPU's tensors stand in for CUDA's there."""
    torch = pytest.importorskip("torch")
    if request.node.callspec.params["gpu"] == "real":
        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no CUDA")
        return torch
    stand_in = SimpleNamespace(
        Tensor=torch.Tensor,
        cuda=SimpleNamespace(init=lambda: None, device=lambda index: nullcontext()),
        tensor=lambda array, device: torch.tensor(array),
        empty=lambda shape, dtype, device: torch.empty(shape, dtype=dtype),
        **{name: getattr(torch, name) for name in ("float16", "float32", "int16", "int64")},
    )
    monkeypatch.setattr(tensors, "cuda_torch", lambda: stand_in)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 0)
    return torch


def roll_on_gpu(x, by):
    assert x.is_cuda
    return x.roll(by, 1)


def linear_layers(standard=False):
    net = Net()
    x = net.Relu(net.MatMul(net.input("x", ["n", 16]), net.weight(16, 8)))
    return net.model(net.MatMul(rolled(net, x, standard), net.weight(8, 16), outputs=["y"]))


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, 16), np.float32)}


def error_of(engine, count=3):
    return relative_error(engine.run(rows(count))["y"], run_onnxruntime(linear_layers(True), rows(count))["y"])


def test_nothing_but_the_result_passes_through_the_host(torch, monkeypatch):
    engine = halfstep.load(linear_layers(), device="cuda", plugins=[as_roll(roll_on_gpu)], no_fallback=True)
    reads, read = [], CudaCall.read
    monkeypatch.setattr(CudaCall, "read", lambda self, place: reads.append(place) or read(self, place))
    monkeypatch.setattr(tensors, "to_host", None)
    for count in (1, 5, 3):
        assert (
            relative_error(engine.run(rows(count))["y"], run_onnxruntime(linear_layers(True), rows(count))["y"]) < 1e-5
        )
    assert len(reads) == 3


def test_it_may_keep_and_change_its_tensors(torch):
    kept = []

    def careless(x, weights):
        for tensor in kept:
            tensor.fill_(np.nan)
        x.mul_(weights)
        kept.extend((x, weights.zero_()))
        return x

    net = Net()
    x = net.Abs(net.input("x", [3]))
    model = net.model(net.Add(net.Roll(x, [2.0, 3, 4], domain=DOMAIN), x, outputs=["y"]))
    engine = halfstep.load(model, device="cuda", plugins=[as_roll(careless, lambda x, weights: [x])])
    assert [engine.run({"x": np.ones(3, np.float32)})["y"].tolist() for _ in range(3)] == [[3, 4, 5]] * 3


def test_a_wrong_result_names_the_node_and_the_engine_goes_on(torch):
    plugin = as_roll(lambda x, by: x.half() if len(x) == 2 else roll_on_gpu(x, by))
    engine = halfstep.load(linear_layers(), device="cuda", plugins=[plugin])
    with pytest.raises(halfstep.DataError, match=r"node 'roll' .* returned the type float16"):
        engine.run(rows(2))
    assert error_of(engine) < 1e-5


def test_in_a_loop(torch):
    net = Net()
    body = Body(net, loop=True)
    step = body.Neg(rolled(body, body.input("state")))
    model, feed = net.model(net.Loop(3, None, net.input("x", [2, 8]), body=body.of(body.condition, step))), net.feed()
    (y,) = halfstep.load(model, device="cuda", plugins=[as_roll(roll_on_gpu)], no_fallback=True).run(feed).values()
    np.testing.assert_array_equal(y, -np.roll(feed["x"], 6, 1))


def test_calibration_and_the_check_give_it_tensors_on_the_gpu_too(torch, monkeypatch):
    monkeypatch.setattr(
        sys.modules[Builder.__module__], "tune_engine", lambda file, target, *_, **__: open_engine(file, target)
    )
    options = {"device": "cuda", "plugins": [as_roll(roll_on_gpu)], "threads": 1}
    engine = halfstep.build(linear_layers(), precision="fp16", calib=rows(4), **options)
    assert error_of(engine) < 5e-3
    assert halfstep.verify(engine).passed


def test_without_pytorch_it_gets_numpy_arrays(emulated, monkeypatch):
    monkeypatch.setattr("halfstep.backends.cuda.tensors.has_torch", lambda: False)
    engine = halfstep.load(linear_layers(), device="cuda", plugins=[as_roll(lambda x, by: np.roll(x, by, 1))])
    assert error_of(engine) < 1e-5


@pytest.mark.gpu
def test_it_may_launch_its_own_triton_kernel(real, tmp_path):
    """In a process of its own, as this one's Triton only interprets."""
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    (script := tmp_path / "triple.py").write_text(TRITON_PLUGIN)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    finished = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
