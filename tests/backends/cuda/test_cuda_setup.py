"""Which Tritons and drivers are taken, and arrays in memory that is not plainly the GPU's."""

import ctypes
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import compiler, libraries, tensors
from halfstep.errors import DataError, DeviceError
from halfstep.tensorrt.default_device import default_device
from tests.backends.cuda.models import linear
from tests.models import relative_error


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "4.0.0rc1"])
def test_an_untested_triton_is_refused(version, monkeypatch):
    monkeypatch.setattr(compiler.metadata, "version", lambda name: version)
    with pytest.raises(DeviceError, match=f"from 3.6 to 3.9, and {version} is installed"):
        compiler.triton_version.__wrapped__()


def test_the_extra_installs_only_a_triton_that_is_taken():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (_, oldest), (_, newest) = compiler._OLDEST_TRITON, compiler._NEWEST_TRITON
    assert f"triton>=3.{oldest},<3.{newest + 1}" in project["optional-dependencies"]["cuda"]


@pytest.mark.parametrize(
    ("capability", "message"),
    [(90, r"CUDA 13.*only those of CUDA 12.*driver 580.*'triton<3.9'"), (100, r"580 or newer\), or use --device")],
)
def test_a_driver_that_is_too_old_for_tritons_assembler_is_refused(emulated, capability, message):
    emulated.version, emulated.hardware = 12080, emulated.hardware._replace(capability=capability)
    with pytest.raises(DeviceError, match=f"too old for Triton 3.9.*{message}"):
        halfstep.load(linear(16)[1], device="cuda")


@pytest.mark.parametrize(
    ("triton", "capability", "driver"), [("3.9.0", 89, 12040), ("3.8.0", 90, 12040), ("3.9.0", 90, 13000)]
)
def test_a_driver_of_the_assemblers_major_version_is_taken(emulated, triton, capability, driver, monkeypatch):
    monkeypatch.setattr(compiler, "triton_version", lambda: triton)
    emulated.version, emulated.hardware = driver, emulated.hardware._replace(capability=capability)
    assert halfstep.load(linear(16)[1], device="cuda").inputs


def test_an_assembler_that_the_user_names_is_the_one_that_counts(emulated, monkeypatch, tmp_path):
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.8, V12.8.93'\n")
    ptxas.chmod(0o700)
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    emulated.version = 12040
    assert halfstep.load(linear(16)[1], device="cuda").inputs


def test_managed_memory_is_offered_to_pytorch_as_the_gpus():
    array = np.arange(3)
    capsule = tensors._ManagedArray(array, 1).__dlpack__(max_version=(1, 0))
    tensor = tensors._capsule_pointer(capsule, b"dltensor")
    assert ctypes.c_void_p.from_address(tensor).value == array.ctypes.data
    assert (ctypes.c_int32 * 2).from_address(tensor + 8)[:] == [2, 1]


@pytest.mark.parametrize(("strides", "message"), [((4,), "DLPack .it is read-only"), ((-4,), "negative stride")])
def test_an_array_that_cannot_be_shared_is_explained(strides, message):
    def refuse(array):
        raise BufferError("it is read-only")

    array = SimpleNamespace(strides=strides, __dlpack_device__=lambda: (2, 0))
    with pytest.raises(DataError, match=f"'x' .*{message}"):
        tensors._from_dlpack(SimpleNamespace(from_dlpack=refuse), array, "x", 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("real")
def test_managed_arrays_are_read_and_filled():
    cupy, _ = pytest.importorskip("cupy"), pytest.importorskip("torch")
    net, model = linear(256)
    engine, feed = halfstep.load(model, device="cuda"), net.feed()
    expected = engine.run(feed)["y"]
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x, y = cupy.asarray(feed["x"]), cupy.zeros(expected.shape, expected.dtype)
    assert x.__dlpack_device__()[0] == 13

    np.testing.assert_array_equal(engine.run({"x": x})["y"].cpu().numpy(), expected)
    assert engine.run({"x": x}, out={"y": y})["y"] is y
    np.testing.assert_array_equal(y.get(), expected)
    with pytest.raises(DataError, match="negative stride"):
        engine.run({"x": x[::-1]})


@pytest.mark.gpu
@pytest.mark.usefixtures("real")
def test_a_pinned_tensor_is_read_as_host_memory():
    torch = pytest.importorskip("torch")
    net, model = linear(256)
    engine, feed = halfstep.load(model, device="cuda"), net.feed()
    pinned = torch.from_numpy(feed["x"]).pin_memory()
    np.testing.assert_array_equal(engine.run({"x": pinned})["y"], engine.run(feed)["y"])


def test_a_host_array_that_speaks_only_dlpack_is_taken(gpu):
    net, model = linear(16)
    engine, x = halfstep.load(model, device="cuda"), net.feed()["x"]
    foreign = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    np.testing.assert_array_equal(engine.run({"x": foreign})["y"], engine.run({"x": x})["y"])


@pytest.fixture
def without_torch(monkeypatch):
    """As where it is not installed. Nothing may import it."""
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(tensors, "find_spec", lambda name: None)
    monkeypatch.setattr(tensors, "cuda_torch", tensors.cuda_torch.__wrapped__)
    monkeypatch.setattr(libraries, "are_installed", lambda: False)
    yield
    assert "torch" not in sys.modules


def test_an_engine_is_built_tuned_loaded_and_timed_without_pytorch(gpu, without_torch, tmp_path):
    net, model = linear(16)
    halfstep.build(model, path := tmp_path / "engine.onnx", precision="fp16", device="cuda")
    feed, engine = net.feed(), halfstep.load(path, device="cuda")
    assert relative_error(engine.run(feed)["y"], halfstep.load(model).run(feed)["y"]) < 1e-2

    result = halfstep.trtexec(f"--loadEngine={path}", "--device=cuda", "--duration=0", "--warmUp=0")
    assert result.device == "cuda" and "Without PyTorch for CUDA" in result.log and result.summary.queries


def test_triton_compiles_without_importing_pytorch():
    pytest.importorskip("triton")
    script = (
        "import sys; from halfstep.backends.cuda import backend, worker\n"
        "made = worker._binary(87, ['def f(a0):\\n    tl.store(a0, 1)\\n', [('*i32', 16)], 1, 1, None, False])\n"
        "print(made.get('error'), 'torch' in sys.modules)"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": os.environ["HALFSTEP_CACHE"]}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "None False\n"


@pytest.mark.parametrize(("status", "count", "device"), [(0, 1, "cuda"), (0, 0, "cpu"), (100, 1, "cpu")])
def test_tensorrts_tools_find_the_gpu_without_pytorch(status, count, device, without_torch, monkeypatch):
    pytest.importorskip("triton")
    library = SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=lambda at: setattr(at._obj, "value", count))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert default_device() == device
