"""A GPU library builds with no GPU, and C programs call the driver as NVIDIA's header declares it."""

import ctypes.util
import platform
import shutil
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import halfstep
from benchmarks.c_driver import Driver, cuda_headers
from halfstep import DeviceError, UsageError
from halfstep.backends.cuda import program
from halfstep.export.c import linking
from halfstep.export.c.c_text import source
from halfstep.export.c.targets import GPU_TARGETS
from halfstep.runtime.engine import open_engine
from halfstep.runtime.file import Metadata, read_engine_file
from halfstep.runtime.target import Target
from tests.backends.cpu import arm
from tests.backends.cuda.models import linear
from tests.export.test_c_library import WRONG_DEVICE, valgrind
from tests.export.test_c_library import program as installed
from tests.models import Net

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not shutil.which("cc") or platform.machine() != "x86_64", reason="It needs x86 and cc")


def idle_driver(folder, compiler, capability):
    options = ["-shared", "-fPIC", "-w", f"-I{cuda_headers()}", f"-DSM={capability}", "-DVERSION=13000"]
    path, text = folder / "libcuda.so.1", Path(__file__).with_name("idle_driver.c")
    subprocess.run([*compiler, *options, "-Wl,-soname,libcuda.so.1", text, "-o", path], check=True)
    return path


def tuned_on(model, *gpus, shapes, tactics={}):  # noqa: B006
    """An engine on the CPU, whose file says that it was tuned on those."""
    timed = {f"cuda {name} driver 12.6 triton 3.6.0 fp32": tactics for name in gpus}
    file = replace(read_engine_file(model), metadata=Metadata(shapes=shapes, tactics=timed))
    return open_engine(file, Target("reference"))


def test_the_drivers_declarations_are_nvidias(tmp_path):
    """Where cuda.h turns a name into a later version's, the old symbol would take other arguments."""
    (tmp_path / "driver.h").write_text(source("cuda/driver.h"))
    (tmp_path / "check.c").write_text("""
        #include <cuda.h>
        #include <string.h>
        #include "driver.h"
        #define TEXT(name) #name
        #define CONSTANT(name, value) _Static_assert(name == value, #name);
        #define FUNCTION(name, ...) \\
            _Static_assert(__builtin_types_compatible_p(__typeof__(name), CUresult(__VA_ARGS__)), #name); \\
            if (strcmp(#name, TEXT(name))) return 1;
        DRIVER_CONSTANTS(CONSTANT)
        int main(void) { DRIVER_FUNCTIONS(FUNCTION) return 0; }""")
    subprocess.run(["cc", f"-I{cuda_headers()}", "check.c"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


@pytest.mark.skipif(not (arm.IS_INSTALLED and find_spec("ziglang")), reason="It needs QEMU and Zig")
def test_a_library_for_a_jetson_builds_here_and_runs_on_arm(tmp_path):
    net = Net()
    model = net.model(net.Softmax(net.Relu(net.input("x", [2, 16])), outputs=["y"]))
    result = halfstep.export(model, folder := tmp_path / "orin", format="c", target="cuda:sm_87")
    assert [each.code for each in result.findings] == ["untuned-target"]
    cubin = b"\x7fELF" + (folder / "orin.weights").read_bytes().partition(b"\x7fELF")[2]
    assert 87 in cubin[48:50], "its flags name the architecture"

    compiler, options = linking.find_compiler("aarch64"), ["-L.", "-lorin", "-Wl,-rpath,$ORIGIN", "-o", "example"]
    subprocess.run([*compiler, "example.c", *options], cwd=folder, check=True)
    command = [installed("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={tmp_path}"]
    alone = subprocess.run([*command, folder / "example"], capture_output=True, text=True, env={})
    assert alone.returncode == WRONG_DEVICE and "for cuda:sm_87, and there is no NVIDIA driver" in alone.stderr
    idle_driver(tmp_path, compiler, 87)
    printed = subprocess.check_output([*command, folder / "example"], text=True, env={})
    assert printed == "y: float32[2][16]\n1 kernels, 0 contexts\n"


def test_a_c_program_leaks_nothing_and_never_reads_the_gpus_memory(emulated, tmp_path, monkeypatch):
    """More shapes recur than keep their graphs."""
    monkeypatch.setattr(program, "_WORTH_BINDING", 1024)
    net = Net()
    rows = net.Gather(net.random.standard_normal((4, 64)).astype(np.float16), net.input("ids", ["batch"], np.int64))
    model = net.model(net.MatMul(rows, np.ones((64, 64), np.float16)), net.NonZero(rows))
    halfstep.export(tuned_on(model, shapes={"ids": (128,)}), tmp_path / "idle", format="c", target="cuda:sm_90")
    driver = Driver(tmp_path / "idle", libcuda=idle_driver(tmp_path, ["cc"], 90))
    calls = [[np.zeros(batch, np.int64)] for batch in (128, 128, *range(200, 130, -1)) for _ in range(4)]
    results = driver.run(calls, under=valgrind())
    assert [len(y) for y, _ in results] == [len(ids) for (ids,) in calls]
    kernels, _, contexts, _ = driver.process.stdout.split()
    assert int(kernels) > 2 * len(calls) and contexts == "0"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("NVIDIA A100-SXM4-80GB", "cuda:sm_80"),
        ("NVIDIA A10G", "cuda:sm_86"),
        ("NVIDIA RTX A6000", "cuda:sm_86"),
        ("Orin", "cuda:sm_87"),
        ("NVIDIA L40S", "cuda:sm_89"),
        ("NVIDIA RTX 3000 Ada Generation Laptop GPU", "cuda:sm_89"),
        ("NVIDIA GeForce RTX 4090", "cuda:sm_89"),
        ("NVIDIA H100 80GB HBM3", "cuda:sm_90"),
        ("NVIDIA H200", "cuda:sm_90"),
    ],
)
def test_an_architecture_takes_only_its_own_gpus_tactics(name, target):
    timed = ["cpu AMD EPYC avx2 x2", f"cuda {name} driver 12.6 triton 3.6.0 fp16"]
    assert {key: found for key, each in GPU_TARGETS.items() if (found := each.tuned_as(timed))} == {target: timed[1]}


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The target for which an export would make its library."""
    monkeypatch.setattr("halfstep.api.export.export_library", lambda file, output, target, threads: target)
    monkeypatch.setattr("halfstep.api.export._with_precision", lambda target, source: target)
    return lambda engine, **options: halfstep.export(engine, tmp_path / "chosen", format="c", **options)


def test_a_library_is_for_its_engines_device_by_default(emulated, chosen, tmp_path):
    _, model = linear(16)
    tuned_on(model, "Orin", shapes={"x": (1, 16)}).save(path := tmp_path / "orin.onnx")
    assert chosen(path) == chosen(model, device="cuda") == "cuda"
    assert chosen(halfstep.load(model, device="cuda:1")) == "cuda:1"
    assert chosen(model) is chosen(path, device="cpu") is chosen(halfstep.load(path)) is None
    assert chosen(path, target="aarch64") == "aarch64"
    for options in ({"device": "cpu", "target": "cuda:sm_87"}, {"device": "dla-sim"}):
        with pytest.raises(UsageError, match="--device"):
            chosen(path, **options)


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")) or bool(shutil.which("nvidia-smi")), reason="It has a GPU")
def test_with_no_gpu_the_export_asks_for_an_architecture(tmp_path):
    with pytest.raises(DeviceError, match=r"no NVIDIA driver.*--target: cuda:sm_80"):
        halfstep.export(linear(16)[1], tmp_path / "lost", format="c", device="cuda")
    assert not any(tmp_path.iterdir())


def test_a_librarys_tactic_is_replaced_with_a_finding(emulated, tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input("x", [64, 512]), net.weight(512, 512), name="wide"))
    engine = tuned_on(model, "NVIDIA H200", shapes={}, tactics={"wide": "cublaslt"})
    (finding,) = halfstep.export(engine, tmp_path / "own", format="c", target="cuda:sm_90").findings
    assert "cannot call cuBLASLt" in finding.message and finding.nodes == ("wide",)
