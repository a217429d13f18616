"""The benchmarks run, and their checks of outputs can fail. No time is asserted."""

import importlib
import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from benchmarks import accuracy, race, self_check, traffic
from benchmarks.cases import Case, relative_l2
from tests.models import Net

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py") if "ArgumentParser" in path.read_text())
OPTIONS = Namespace(
    threads=1, samples=8, seconds=0.01, rounds=1, precision="int8",
    no_peers=True, versus_fp32=True, versus_one_thread=False, isa=None, profile=None,
)  # fmt: skip


@pytest.fixture
def case(tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [1, 3, 8, 8]), net.weight(8, 3, 3, 3)))
    (tmp_path / "models").mkdir()
    onnx.save(net.model(net.Conv(x, net.weight(4, 8, 1, 1))), tmp_path / "models/tiny.onnx")
    inputs = {"x": {"shape": [1, 3, 8, 8], "dtype": "float32", "range": [-1, 1]}}
    (tmp_path / "models/models.json").write_text(json.dumps({"tiny.onnx": {"inputs": inputs}}))
    return Case("tiny", tmp_path, tmp_path)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_starts_and_is_in_the_readme(name, monkeypatch):
    try:
        script = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "openvino", "nncf"):
            raise
        pytest.skip(f"it needs {error.name}")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit) as stopped:
        script.main()
    assert stopped.value.code == 0
    assert f"`python -m benchmarks.{name}`" in (FOLDER / "README.md").read_text()


def test_the_error_is_that_of_the_worst_output():
    expected = {"a": np.ones(4), "b": np.ones(4)}
    assert relative_l2({"a": np.ones(4), "b": np.full(4, 1.5)}, expected) == pytest.approx(0.5)
    assert relative_l2({"a": np.ones(4), "b": np.full(4, np.nan)}, expected) == np.inf
    assert relative_l2({"a": np.ones(3), "b": np.ones(4)}, expected) == np.inf


def test_a_race_passes_a_right_engine_and_marks_a_wrong_one(case, monkeypatch):
    row = race.race(case, "int8", 1, 1, OPTIONS)
    assert not row["wrong"]
    assert row["sides"][race.OUR_FP32]["error"] < 1e-5 < row["sides"][race.OURS]["error"] < 0.05
    run = halfstep.Engine.run
    monkeypatch.setattr(halfstep.Engine, "run", lambda *given: {name: 1.01 * x for name, x in run(*given).items()})
    assert race.race(case, "fp32", 1, 1, OPTIONS)["wrong"]


def test_traffic_passes_a_right_engine_and_marks_a_wrong_one(tmp_path, monkeypatch):
    net, engine = Net(), tmp_path / "engine.onnx"
    onnx.save(net.model(net.MatMul(net.input("x", ["rows", 8]), net.weight(8, 8))), tmp_path / "model.onnx")
    requests = [{"x": np.ones((rows, 8), np.float32)} for rows in (1, 2, 3, 1, 2, 3)]
    given = traffic.Traffic(tmp_path / "model.onnx", requests)
    monkeypatch.setattr(traffic, "wait_until_idle", lambda: None)
    traffic.build(given, 1, engine)
    row = traffic.race(given, 1, engine, 1)
    assert (row["requests"], row["shapes"], row["wrong"]) == (6, 3, False)
    run = halfstep.Engine.run
    monkeypatch.setattr(halfstep.Engine, "run", lambda *given: {name: 1.01 * x for name, x in run(*given).items()})
    assert traffic.race(given, 1, engine, 1)["wrong"]


def test_accuracy_and_the_builds_check_report_a_sound_model(case):
    row = accuracy.match(case, OPTIONS)
    assert row["relative_l2"] < 1e-5 and row["native_share"] == pytest.approx(100)
    row = self_check.measure(case, OPTIONS)
    assert row["same_plan"] and 0 < row["share_of_limit"] < 1
