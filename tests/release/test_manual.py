"""The commands and Python examples of the manual run as written, on the example or on small stand-ins."""

import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

from tests.commands import call, pretend_speeds
from tests.devices import LENET, digits
from tests.release import stand_ins
from tests.release.surface import ROOT

NEEDS_A_GPU = "--device cuda"
COMPILES_FOR_A_GPU = "--target cuda"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the example under each name that the pages use for it, with a few of its digits."""
    (tmp_path / "examples/mnist").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_DEBUG", "1")
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    monkeypatch.setattr("halfstep.tensorrt.default_device._has_gpu", lambda: False)
    monkeypatch.setattr("halfstep.runtime.tuning.tune", lambda *_: {})  # It would take most of the time.
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    for name in ("model.onnx", "examples/mnist/lenet.onnx"):
        shutil.copy(LENET, name)
    for name in ("val.npz", "examples/mnist/digits.npz"):
        np.savez(name, **digits(80))
    return tmp_path


@pytest.fixture
def all_digits(folder):
    """A gate needs them all to be proven."""
    shutil.copy(LENET.with_name("digits.npz"), "examples/mnist")


def run_page(name, capsys):
    """What each of its examples printed, on one line."""
    printed = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
            printed.append(capsys.readouterr().out)
        for line in re.findall(r"^halfstep (.+)", block.replace("\\\n", ""), re.MULTILINE):
            if NEEDS_A_GPU in line or (COMPILES_FOR_A_GPU in line and not os.environ.get("HALFSTEP_TEST_ALL")):
                continue
            outcome = call(capsys, *(stand_ins.HUB.get(word, word) for word in shlex.split(line, comments=True)))
            assert outcome.status == 0, (line, outcome.out, outcome.err)
            printed.append(outcome.out)
    return [" ".join(each.split()) for each in printed]


def test_the_readme(folder, capsys):
    optimized, _ = run_page("README.md", capsys)
    assert "Wrote model.engine.onnx" in optimized and "<svg" in (folder / "report.html").read_text()


@pytest.mark.usefixtures("all_digits")
def test_a_first_engine(capsys):
    stand_ins.write_image_classifier()
    printed = run_page("docs/first-engine.md", capsys)
    assert printed[0].startswith("Ship int8") and str(digits(8)["labels"]) in printed


def test_a_detector(folder, capsys):
    stand_ins.write_detector()
    optimized, scored, *_ = run_page("docs/detector.md", capsys)
    assert "mAP" in optimized and "mAP" in scored
    assert {box["category_name"] for box in json.loads((folder / "boxes.json").read_text())} == {"cat", "owl"}
    assert len(list((folder / "drawn").iterdir())) == 12


def test_a_text_model(folder, capsys):
    stand_ins.write_text_models()
    embedded, *_, scored, timed, tokens = run_page("docs/text-model.md", capsys)
    assert "cosine" in embedded.lower() and "perplexity" in scored.lower() and "tokens" in timed.lower()
    assert len(tokens.split()) == 10


def test_finding_why_accuracy_fell(folder, capsys):
    _, _, scored, diagnosed, *_ = run_page("docs/accuracy.md", capsys)
    assert "worse" in scored and "data-mismatch" in diagnosed and (folder / "repro/rerun.sh").exists()


def test_deploying(folder, capsys):
    stand_ins.write_detector()
    run_page("docs/deployment.md", capsys)
    assert (folder / "models/lenet/config.pbtxt").exists() and (folder / "yolo/nvinfer.txt").exists()
    if shutil.which("cc"):
        (line,) = re.findall(r"^cc .+", (ROOT / "docs/deployment.md").read_text(), re.MULTILINE)
        subprocess.run(line, shell=True, check=True)


def test_coming_from_tensorrt(folder, capsys):
    stand_ins.write_tensorrt_files()
    printed = run_page("docs/coming-from-tensorrt.md", capsys)
    assert sum("&&&& PASSED" in each for each in printed) == 2 and (folder / "out/e.engine").exists()


@pytest.mark.usefixtures("all_digits")
def test_the_reference(capsys):
    assert run_page("docs/reference.md", capsys)[0].startswith("True")
