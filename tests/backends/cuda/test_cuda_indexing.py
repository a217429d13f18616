"""Scatters, running sums, rankings and integer arithmetic on a GPU."""

from functools import partial

import numpy as np
import pytest

import halfstep
from halfstep.backends.cuda import compiler
from halfstep.backends.cuda.backend import CudaBackend
from halfstep.backends.cuda.kernels import sorting, top_k
from halfstep.errors import DataError
from halfstep.layers.tensor import F32, I64
from tests.backends import checks
from tests.backends.cuda import test_cuda_compiler
from tests.engines import engine_of
from tests.models import Net, run_onnxruntime
from tests.ops.indexing_cases import CASE_NAMES, case_named
from tests.ops.test_indexing import assert_same, free_model

_ALIKE = ("scatter-max-int8", "scatter-min-fp32", "scatter-nd", "divisions-int32", "top-k-short", "one-hot")


@pytest.mark.parametrize("name", CASE_NAMES)
def test_results_are_the_references(name, gpu, monkeypatch):
    if name in _ALIKE and "Emulated" not in gpu.name:
        pytest.skip("other cases compile its kernels")
    monkeypatch.setattr(checks, "case_named", case_named)
    checks.check_case(name, partial(CudaBackend, gpu=gpu, precision="fp32", processes=4))


def test_rows_that_need_several_merges(gpu, monkeypatch):
    """The interpreter gets shorter runs in place of longer rows."""
    length, count = 140_000, 9000
    if "Emulated" in gpu.name:
        length, count = 150, 70
        for module, name, value in ((sorting, "SHORT_RUN", 32), (top_k, "SHORT_RUN", 32), (sorting, "_RIVALS", 32)):
            monkeypatch.setattr(module, name, value)
        monkeypatch.setattr(sorting, "_RUNS_MERGED", 2)
    net = Net()
    model = net.model(*net.TopK(net.input("x", [length]), [count], outputs=2))
    feed = {"x": net.random.integers(-length // 4, length // 4, length).astype(F32)}

    assert_same(engine_of(model, "cuda").run(feed), run_onnxruntime(model, feed))


def test_free_sizes(emulated):
    net, model = free_model()
    engine = engine_of(model, "cuda")

    for sizes in ({"n": 2, "s": 9, "m": 5}, {"n": 1, "s": 520, "m": 3}, {"n": 2, "s": 4, "m": 1}):
        feed = net.feed(**sizes)
        assert_same(engine.run(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_bad_index_names_its_scatter(reduction, emulated):
    net = Net()
    y = net.ScatterND(
        net.input("x", [4]), net.input("at", [1, 1], I64), np.float32([7]), reduction=reduction, name="put"
    )
    engine, x = engine_of(net.model(y), "cuda"), np.zeros(4, F32)

    for bad in (4, -5, 2**32):
        with pytest.raises(DataError, match=r"'put.*index outside"):
            engine.run({"x": x, "at": np.array([[bad]])})
    assert engine.run({"x": x, "at": np.array([[-1]])})[y].tolist() == [0, 0, 0, 7]


def test_the_kernels_compile(monkeypatch):
    monkeypatch.setattr(test_cuda_compiler, "case_named", case_named)
    hardware = test_cuda_compiler.GPUS["H100"]
    names = ("scatter-none-fp16", "scatter-sums", "running-sums", "remainders")
    kernels = {each.kernel for name in names for each in test_cuda_compiler.launches_of(name, hardware)}

    binaries = compiler.compile_kernels(kernels, hardware.capability, 2)

    assert all(binaries[kernel].cubin.startswith(b"\x7fELF") for kernel in kernels)


def test_a_build_checks_its_kernels_with_indices_that_fit(emulated):
    net = Net()
    written = net.ScatterElements(net.input("x", [1, 9]), net.input("at", [2, 9], I64), net.input("updates", [2, 9]))
    model = net.model(net.GatherElements(written, "at"))
    feed = net.feed() | {"at": np.zeros((2, 9), I64)}

    assert_same(halfstep.build(model, device="cuda").run(feed), run_onnxruntime(model, feed))
