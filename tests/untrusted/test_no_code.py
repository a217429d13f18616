"""Opening a file runs no code from it. Each file here would leave a mark on the disk if it did."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from llvmlite import binding
from PIL import Image

import halfstep
from tests.commands import call, classifier, write_workspace
from tests.models import Net
from tests.untrusted.damage import as_engine
from tests.untrusted.kernels import check_marked_engine

TASK = "task.py:prepare"


class Marker:
    def __reduce__(self):
        return open, ("mark", "w")


def with_node(op, domain, **attributes):
    net = Net()
    return net.model(net.node(op, net.input("x", [1]), domain=domain, **attributes))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_DEBUG", "1")
    write_workspace(tmp_path)
    for name in ("pickle.pt", "pickle.npy"):
        Path(name).write_bytes(pickle.dumps(Marker()))
    with zipfile.ZipFile("zipped.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Marker()))
    np.save("objects.npy", np.array([Marker()]))
    np.savez("objects.npz", x=np.array([Marker()]))
    Path("spec.yaml").write_text("results_dir: !!python/object/apply:builtins.open [mark, w]\n")
    Path("task.py").write_text("open('mark', 'w').close()\ndef prepare(path): ...\n")
    Image.new("RGB", (8, 8)).save("image.png")
    Image.new("RGB", (8, 8)).save("postscript.png", "EPS")
    onnx.save(with_node("PyOp", "ai.onnx.contrib", module="task", class_name="prepare"), "python.onnx")
    onnx.save(with_node("EPContext", "com.microsoft", embed_mode=0, ep_cache_context="task.py"), "context.onnx")
    onnx.save(as_engine(classifier(), {"task": {"name": TASK, "decoder": TASK, "preprocessing": {}}}), "decoder.onnx")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect pickle.pt", "pickles are never loaded"),
        ("inspect zipped.pt", "zip archive"),
        ("inspect python.onnx", "Nothing can run"),
        ("run context.onnx --input one.npy -o out.npz", "Nothing can run"),
        ("run decoder.onnx --input image.png -o out.npz", "stored task is not valid"),
        ("run model.onnx --input postscript.png -o out.npz", "is not an image"),
        ("run model.onnx --input pickle.npy -o out.npz", "pickles are never loaded"),
        ("run model.onnx --input objects.npz -o out.npz", "pickled"),
        ("eval model.onnx --data data.npz --labels objects.npy", "pickled"),
        ("eval model.onnx objects.npz --data data.npz", "pickled"),
        ("build model.onnx -o out.onnx --precision int8 --calib-cache pickle.pt", "pickle.pt"),
        ("build model.onnx -o out.onnx --plan pickle.pt", "pickle.pt"),
        ("build model.onnx -o out.onnx --timing-cache pickle.pt", "pickle.pt"),
        ("tao dino gen_trt_engine -e spec.yaml", "not valid YAML"),
    ],
)
def test_code_in_a_file_is_refused(folder, capsys, command, cause):
    np.save("one.npy", np.ones(1, np.float32))
    outcome = call(capsys, command)
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not Path("mark").exists()


def test_a_task_file_named_in_an_engine_is_only_a_name(folder):
    engine = as_engine(classifier(), {"task": {"name": TASK, "decoder": "classes", "preprocessing": {}}})
    assert halfstep.run(engine, "image.png", device="reference").samples == 1
    assert not Path("mark").exists()
    with pytest.raises(halfstep.DataError):
        halfstep.run(engine, "image.png", task=TASK, device="reference")
    assert Path("mark").exists()


def test_no_text_from_an_engine_reaches_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path))
    sources, parse = [], binding.parse_assembly
    monkeypatch.setattr(binding, "parse_assembly", lambda text, *more: sources.append(text) or parse(text, *more))
    check_marked_engine("cpu", sources)
