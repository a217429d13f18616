"""The commands and Python examples of the README and of the main pages run as written."""

import re
import shlex
import shutil

import numpy as np
import pytest

from tests.commands import call, pretend_speeds
from tests.devices import LENET, digits
from tests.release.surface import ROOT

TIMED_GATE = "--min-speedup"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the example under each name that the pages use for a model and its data."""
    (tmp_path / "examples/mnist").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFSTEP_DEBUG", "1")
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    for name in ("model.onnx", "examples/mnist/lenet.onnx"):
        shutil.copy(LENET, name)
    np.savez("val.npz", **digits(80))
    shutil.copy(LENET.with_name("digits.npz"), "examples/mnist")  # The pages' gates need them all to be proven.
    return tmp_path


def run_page(name, capsys):
    """What each of its examples printed."""
    printed = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
            printed.append(capsys.readouterr().out)
        for line in re.findall(r"^halfstep (.+)", block, re.MULTILINE):
            outcome = call(capsys, *shlex.split(line, comments=True))
            assert outcome.status in ((0, 1) if TIMED_GATE in line else (0,)), outcome.err
            printed.append(outcome.out)
    return printed


def test_the_readme(folder, capsys):
    optimized, _ = run_page("README.md", capsys)
    assert "Wrote model.engine.onnx" in optimized and "<svg" in (folder / "report.html").read_text()
    assert run_page("docs/engine-format.md", capsys) in (["int8\n"], ["fp32\n"])


def test_the_page_of_commands_which_starts_with_the_demo(folder, capsys):
    printed = run_page("docs/commands.md", capsys)
    assert len(printed) >= 7 and all(printed)
    (demo,) = re.findall(r"/(halfstep .+)", (ROOT / "Makefile").read_text())
    assert f"```\n{demo} -o " in (ROOT / "docs/commands.md").read_text()


def test_the_page_of_the_api(folder, capsys):
    (printed,) = run_page("docs/api.md", capsys)
    assert printed.startswith("True")
