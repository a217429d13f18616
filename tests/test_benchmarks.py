"""The benchmarks run, and their checks of outputs can fail. No time is asserted."""

import importlib
import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import pytest

import halfstep
from benchmarks import accuracy, gpu_traffic, new_shapes, race, self_check, traffic, workloads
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
    given = workloads.Traffic(tmp_path / "model.onnx", requests)
    monkeypatch.setattr(traffic, "wait_until_idle", lambda: None)
    traffic.build(given, 1, engine)
    row = traffic.race(given, 1, engine, 1)
    assert (row["requests"], row["shapes"], row["wrong"]) == (6, 3, False)
    run = halfstep.Engine.run
    monkeypatch.setattr(halfstep.Engine, "run", lambda *given: {name: 1.01 * x for name, x in run(*given).items()})
    assert traffic.race(given, 1, engine, 1)["wrong"]


def test_each_side_of_a_generation_feeds_its_own_cache_back(tmp_path, monkeypatch):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        decoder (int64[1, new] input_ids, int64[1, total] attention_mask, int64[1, new] position_ids,
                 float[1, 1, past, 1] "past_key_values.0.key")
        => (float[1, 1, 1, 1] logits, float[1, 1, total, 1] "present.0.key") <int64[2] axes = {1, 3}> {
            tokens = Cast<to = 1>(input_ids)
            keys = Unsqueeze(tokens, axes)
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
            logits = ReduceMean<axes = [2]>("present.0.key")
        }"""
    model, engine = tmp_path / "model.onnx", tmp_path / "engine.onnx"
    onnx.save(onnx.parser.parse_model(text), model)
    requests = [workloads.decoder_request([1, 2], 0), *(workloads.decoder_request([7], past) for past in range(2, 7))]
    given = workloads.Traffic(model, requests, cache=workloads.empty_cache(model))
    assert given.median_shapes["past_key_values.0.key"] == (1, 1, 4, 1)
    monkeypatch.setattr(traffic, "wait_until_idle", lambda: None)
    traffic.build(given, 1, engine)
    assert not traffic.race(given, 1, engine, 1)["wrong"]
    run = halfstep.Engine.run

    def with_wrong_cache(*given):
        outputs = run(*given)
        return outputs | {"present.0.key": 2 * outputs["present.0.key"]}

    monkeypatch.setattr(halfstep.Engine, "run", with_wrong_cache)
    row = traffic.race(given, 1, engine, 1)
    assert row["wrong"] and all(side["error"] < 1e-5 for name, side in row["sides"].items() if name != race.OURS)


def test_the_shapes_that_count_as_new_all_differ():
    sizes = new_shapes.fewest_tokens(new_shapes.ALL_SHAPES, range(1, new_shapes.LONGEST + 1))
    assert len(set(sizes)) == new_shapes.ALL_SHAPES
    masks = [request["attention_mask"] for request in gpu_traffic.padded_requests(200)]
    assert len({mask.shape for mask in masks}) == 200
    assert all(mask[:, 0].all() and mask[:, -1].any() for mask in masks)


def test_the_arena_is_read_after_the_call(tmp_path):
    net = Net()
    hidden = net.MatMul(net.input("x", ["rows", 8]), net.weight(8, 64))
    onnx.save(net.model(net.MatMul(hidden, net.Transpose(hidden))), tmp_path / "model.onnx")
    engine = halfstep.load(tmp_path / "model.onnx", threads=1)
    assert new_shapes.arena_bytes(engine, {"x": np.ones((500, 8), np.float32)}) >= 500 * 64 * 4


@pytest.mark.parametrize(
    ("first_ms", "peer_ms", "error", "compiling", "verdict"),
    [
        (2, 4, 0, 0, "met"),
        (3, 9, 0, 0, "missed"),
        (2, 2, 0, 0, "missed"),
        (2, 4, 0, 1, "missed"),
        (2, 4, 1, 0, "WRONG"),
    ],
)
def test_gpu_traffic_must_meet_every_target(first_ms, peer_ms, error, compiling, verdict):
    ours = np.full((gpu_traffic.VISITS, 20), 1.5e-3)
    ours[0] = first_ms / 1000
    seconds = {race.OURS: ours, gpu_traffic.PEER: np.full_like(ours, peer_ms / 1000)}
    assert gpu_traffic.summary(seconds, {race.OURS: error}, compiling)["verdict"] == verdict


def test_accuracy_and_the_builds_check_report_a_sound_model(case):
    row = accuracy.match(case, OPTIONS)
    assert row["relative_l2"] < 1e-5 and row["native_share"] == pytest.approx(100)
    row = self_check.measure(case, OPTIONS)
    assert row["same_plan"] and 0 < row["share_of_limit"] < 1
