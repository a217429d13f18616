"""A loaded engine leaves its large weights in the file, and needs no LLVM once its kernels are cached."""

import gc
import mmap
import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import halfstep
from halfstep.backends.cpu.codegen import elf_loader, jit
from halfstep.errors import ModelError
from halfstep.ir.onnx.mapped import _file_of
from halfstep.runtime.engine import compiler_of
from tests.models import Net

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="weights are mapped only on POSIX systems")
SHORT, LONG = ({"ids": np.arange(count)} for count in (3, 21))


@pytest.fixture
def saved(tmp_path):
    net = Net()
    rows = net.Gather(net.weight(200, 256), net.input("ids", ["length"], np.dtype(np.int64)))
    engine = halfstep.build(net.model(net.Sin(net.MatMul(rows, net.weight(256, 160)))), threads=1, shapes={"ids": (3,)})
    engine.save(tmp_path / "engine.onnx")
    return tmp_path / "engine.onnx", engine


def test_only_the_weights_of_products_stay_in_the_file(saved):
    constants = compiler_of(halfstep.load(saved[0])).file.graph.constants.values()
    assert [value.shape for value in constants if _file_of(value)] == [(256, 160)]


@pytest.mark.parametrize("content", [b"", b"\xff" * 400_000], ids=["emptied", "filled"])
def test_an_engine_whose_file_is_written_over_still_runs_and_refuses_to_pass_on_its_weights(saved, content, tmp_path):
    path, built = saved
    engine = halfstep.load(path, threads=1)
    path.write_bytes(content)

    for feed in (SHORT, LONG):
        np.testing.assert_equal(engine.run(feed), built.run(feed))
    for use in (
        lambda: engine.save(tmp_path / "copy.onnx"),
        lambda: pickle.dumps(engine),
        lambda: halfstep.verify(engine),
    ):
        with pytest.raises(ModelError, match="was written over"):
            use()


def test_replacing_or_deleting_the_file_does_no_harm(saved):
    path, built = saved
    engine = halfstep.load(path, threads=1)
    engine.save(path)
    path.unlink()
    engine.save(path)
    np.testing.assert_equal(halfstep.load(path, threads=1).run(LONG), built.run(LONG))


def test_a_freed_engine_leaves_no_file_open(saved):
    halfstep.load(saved[0])
    gc.collect()
    assert str(saved[0]) not in [os.path.realpath(each) for each in Path("/proc/self/fd").glob("*")]


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="others link with LLVM")
def test_cached_kernels_run_without_llvm(saved, tmp_path):
    script = (
        "import sys, halfstep, numpy as np\n"
        "(y,) = halfstep.load(sys.argv[1], threads=1).run({'ids': np.arange(3)}).values()\n"
        "print(float(y.sum()), 'llvmlite.binding' in sys.modules)"
    )
    command, environment = [sys.executable, "-c", script, saved[0]], {**os.environ, "HALFSTEP_CACHE": str(tmp_path)}
    cold, warm = (subprocess.check_output(command, env=environment, text=True).split() for _ in range(2))
    (expected,) = saved[1].run(SHORT).values()
    assert (cold, warm) == ([str(float(expected.sum())), "True"], [cold[0], "False"])


def test_llvm_links_what_the_loader_does_not(saved, monkeypatch):
    monkeypatch.setattr(elf_loader, "load", lambda *_: None)
    monkeypatch.setattr(jit, "_addresses", {})
    np.testing.assert_equal(halfstep.load(saved[0], threads=1).run(SHORT), saved[1].run(SHORT))
