"""No command replaces a file that it reads, or one that the user did not name."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from halfstep.runtime import file as engine_file
from tests.commands import call
from tests.models import Net

X = np.random.default_rng(0).standard_normal((4, 256), np.float32)
TASK = """
import pathlib, numpy, sizes_of_the_task
def prepare(path):
    return numpy.full((1, sizes_of_the_task.WIDTH), len(pathlib.Path("vocabulary").read_text()), "f")
"""


def linear(scale=1):
    net = Net()
    return net.model(net.MatMul(net.input("x", ["N", 256]), scale * X.T.repeat(16, 1), outputs=["y"]))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(linear(), "m.onnx", save_as_external_data=True, location="weights")
    Path("soft").symlink_to("weights")
    os.link("weights", "hard")
    for folder in ("feeds", "raw"):
        Path(folder).mkdir()
    for number in range(3):
        np.savez(f"feeds/{number}.npz", x=X[number : number + 1])
    texts = {"task.py": TASK, "sizes_of_the_task.py": "WIDTH = 256", "vocabulary": "a", "raw/a.bin": "a"}
    for name, text in (texts | {"labels.txt": "1\n2\n3\n"}).items():
        Path(name).write_text(text)
    yield partial(call, capsys)
    sys.modules.pop("sizes_of_the_task", None)


@pytest.mark.parametrize(
    "line",
    [
        "build m.onnx -o weights",
        "build m.onnx -o soft",
        "build m.onnx -o hard",
        "build m.onnx -o e --save-plan weights",
        "build m.onnx -o e --timing-cache weights",
        "build m.onnx -o e --timing-cache t --json t",
        "build m.onnx -o feeds/2.npz --precision int8 --calib feeds",
        "inspect m.onnx --json weights",
        "verify m.onnx --json hard",
        "export m.onnx -o weights",
        "run m.onnx --input feeds -o feeds/1.npz",
        "run m.onnx --input raw -o out.npz --json raw/a.bin --task task.py:prepare",
        "run m.onnx --input raw -o out.npz --json task.py --task task.py:prepare",
        "run m.onnx --input raw -o out.npz --json sizes_of_the_task.py --task task.py:prepare",
        "run m.onnx --input raw -o vocabulary --task task.py:prepare",
        "eval m.onnx --data feeds --labels labels.txt --report labels.txt",
        "eval m.onnx m.onnx --data feeds --report feeds/0.npz",
        "diff m.onnx m.onnx --data feeds --report weights",
        "bench m.onnx --report soft",
        "optimize m.onnx --data feeds -o e --save-plan feeds/0.npz",
        "trtexec --onnx=m.onnx --device=reference --saveEngine=e --exportTimes=weights",
    ],
)
def test_an_output_never_replaces_an_input(command, line):
    before = contents()
    outcome = command(line)
    assert (outcome.status, "also uses that file" in outcome.err) == (2, True)
    assert contents() == before


@pytest.mark.parametrize(
    "act",
    [
        lambda: halfstep.build("m.onnx", "weights"),
        lambda: halfstep.run("m.onnx", "feeds", output="feeds/1.npz"),
        lambda: halfstep.eval("m.onnx", "m.onnx", data="feeds", report="weights"),
        lambda: halfstep.diff("m.onnx", "m.onnx", data="feeds", report="weights"),
        lambda: halfstep.bench("m.onnx", report="weights"),
        lambda: halfstep.optimize("m.onnx", "feeds", report="weights"),
        lambda: halfstep.explain("labels.txt", report="labels.txt"),
    ],
)
def test_the_functions_refuse_too(command, act):
    with pytest.raises(halfstep.OutputError, match="also uses that file"):
        act()


def test_weights_that_are_found_by_name_are_not_replaced(command):
    layer = 'layer { name: "r" type: "ReLU" bottom: "x" top: "y" }'
    Path("net.prototxt").write_text('input: "x" input_shape { dim: 1 dim: 2 } ' + layer)
    Path("net.caffemodel").write_bytes(b"\x0a\x01n")
    assert "also uses that file" in command("build net.prototxt -o net.caffemodel").err


def test_a_named_output_is_replaced_even_in_a_data_folder(command):
    for _ in range(2):
        assert command("run m.onnx --input feeds -o out.npz --json feeds/run.json --device reference").status == 0
        assert command("trtexec --onnx=m.onnx --device=cpu --skipInference --timingCacheFile=t").status == 0
    assert command("run m.onnx --input feeds -o /dev/null --json /dev/null").status == 0


def test_a_cache_that_no_option_names_is_never_changed(command):
    engine = halfstep.build("m.onnx", precision="int8", scheme="tensorrt", calib={"x": X}, device="reference")
    for _ in range(2):
        halfstep.export(engine, "net.onnx", format="cache")
    Path("net.onnx").unlink()
    Path("net.cache").write_text("mine")
    with pytest.raises(halfstep.OutputError, match="Add --calib-cache"):
        halfstep.export(engine, "net.onnx", format="cache")
    assert (Path("net.cache").read_text(), Path("net.onnx").exists()) == ("mine", False)
    halfstep.export(engine, "net.onnx", calib_cache="net.cache")
    assert Path("net.cache").read_text().startswith("TRT-")


def test_a_copy_of_an_engine_keeps_the_weights_beside_it(command, monkeypatch):
    monkeypatch.setattr(engine_file, "_MAX_MESSAGE_BYTES", 1000)
    wanted = halfstep.build(linear(), "e", device="reference").run({"x": X})["y"]
    shutil.copy("e", "backup")
    for scale in (2, 3):
        halfstep.build(linear(scale), "e", device="reference")
    assert len(list(Path().glob("e.*.data"))) == 2
    np.testing.assert_array_equal(halfstep.load("backup", device="reference").run({"x": X})["y"], wanted)


def test_a_repro_replaces_neither_an_unnamed_folder_nor_its_own_inputs(command):
    def repro(*arguments):
        return halfstep.repro(*arguments, device="reference").output

    assert [repro(linear(), linear(2)) for _ in range(2)] == ["repro", "repro-2"]
    before = contents()
    with pytest.raises(halfstep.OutputError, match="also uses that file"):
        repro("repro/a.onnx", "repro/b.onnx", "repro")
    assert contents() == before
