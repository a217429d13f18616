import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.commands import classifier, pretend_speeds
from tests.models import relative_error, run_onnxruntime

INT8 = "build model.onnx -o int8.onnx --precision int8 --calib calib.npz"
EXAMPLE = Path(__file__).parents[2] / "examples" / "mnist"


def test_build_then_run(halfstep):
    built = halfstep(INT8)
    assert (built.status, built.words.startswith("Wrote int8.onnx: the engine is built for INT8")) == (0, True)
    ran = halfstep("run int8.onnx --input data.npz -o out.npz --batch 32")
    assert "Ran 120 samples" in ran.out
    expected = run_onnxruntime("model.onnx", {"x": np.load("data.npz")["x"]})["scores"]
    assert 1e-4 < relative_error(np.load("out.npz")["scores"], expected) < 0.05


def test_run_can_discard_its_outputs(halfstep):
    assert halfstep("run model.onnx --input data.npz -o", os.devnull).status == 0


def test_inspect_gives_the_reason_for_each_wide_layer(halfstep):
    halfstep(INT8, "--layer-precision", "co*=fp32", "--shapes", "x:4x3x8x8", "--max-shapes", "x:16x3x8x8")
    result = halfstep("inspect int8.onnx --json -").json
    layers = {node: layer for layer in result["layers"] for node in layer["nodes"] if node == layer["name"]}
    assert layers["head"].keys() >= {"name", "nodes", "kind", "precision", "backend", "tactic", "reason"}
    assert (layers["head"]["precision"], layers["head"]["backend"], layers["head"]["reason"]) == ("int8", "cpu", None)
    assert layers["conv"]["precision"] == "fp32"
    assert "co*" in layers["conv"]["reason"]
    assert sum(result["time_by_precision"].values()) == pytest.approx(100)
    assert (result["shapes"], result["inputs"][0]["max_shape"]) == ({"x": [4, 3, 8, 8]}, [16, 3, 8, 8])
    assert "co*" in halfstep("inspect int8.onnx").out


def test_building_an_engine_again_keeps_its_plan(halfstep):
    halfstep(INT8, "--max-shapes", "x:16x3x8x8", "--resize", "8x8")
    before = halfstep("inspect int8.onnx --json -").json
    after = halfstep("build int8.onnx -o again.onnx --threads 1 --json -").json
    assert all(after[key] == before[key] for key in ("precision", "inputs", "task", "shapes"))
    assert halfstep("eval int8.onnx again.onnx --data calib.npz --json -").json["comparisons"][0]["divergence"] == 0
    assert "original model" in halfstep("build int8.onnx -o half.onnx --precision fp16").err


def test_bench(halfstep):
    halfstep(INT8)
    shown = halfstep("bench model.onnx int8.onnx --rounds 12 --batch 4 --json bench.json")
    result = json.loads(Path("bench.json").read_text())
    assert (shown.status, result["schema_version"], result["rounds"]) == (0, 1, 12)
    assert [engine["name"] for engine in result["engines"]] == ["model.onnx", "int8.onnx"]
    for engine in result["engines"]:
        assert engine["throughput"] == pytest.approx(4000 / engine["median_ms"])
        assert list(engine["percentiles_ms"].values()) == sorted(engine["percentiles_ms"].values())
        assert engine["warmup_calls"] >= 2
        assert engine["time_by_backend"] == {"cpu": pytest.approx(100)}
    (comparison,) = result["comparisons"]
    assert comparison["interval"][0] <= comparison["speedup"] <= comparison["interval"][1]
    assert comparison["verdict"] in shown.out
    assert shown.width <= 80


@pytest.mark.parametrize(("required", "status"), [(1e-6, 0), (1e6, 1)])
def test_bench_is_a_gate(halfstep, required, status):
    assert halfstep("bench model.onnx model.onnx --rounds 6 --data data.npz --min-speedup", required).status == status


def test_eval(halfstep):
    outcome = halfstep("eval model.onnx other.onnx model.onnx --data data.npz --json -")
    result = outcome.json
    assert (outcome.status, result["samples"], result["findings"]) == (0, 120, [])
    assert result["engines"][0]["metrics"] == {"top1": 100, "top5": 100}
    other, same = result["comparisons"]
    assert other["difference"] == pytest.approx(result["engines"][1]["metrics"]["top1"] - 100)
    assert (other["verdict"], other["p_value"] < 0.001) == ("worse", True)
    assert (same["difference"], same["p_value"], same["verdict"]) == (0, 1, "undecided")
    assert 750 < same["samples_to_settle"] < 900


@pytest.mark.parametrize(
    ("arguments", "status", "budget"),
    [
        ("other.onnx --max-drop 1", 1, "missed"),
        ("model.onnx --max-drop 1 --no-strict", 0, "unproven"),
        ("model.onnx --max-drop 1", 1, "unproven"),
        ("model.onnx --max-drop 5 --strict", 0, "met"),
    ],
)
def test_eval_is_a_gate(halfstep, arguments, status, budget):
    outcome = halfstep(f"eval model.onnx {arguments} --data data.npz")
    assert outcome.status == status
    assert f" is {budget}" in outcome.words


def test_optimize_stores_its_evidence(halfstep, monkeypatch):
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    outcome = halfstep("optimize model.onnx --data data.npz --calib calib.npz --max-drop 20 -o best.onnx")
    assert outcome.words.startswith("Ship int8: it is 2.00x as fast as fp32, and top-1 changes by")
    assert outcome.width <= 80
    stored = halfstep("inspect best.onnx --json -").json
    assert (stored["precision"], stored["evidence"]["chosen"], stored["evidence"]["budget"]) == ("int8", "int8", "met")
    assert "said: Ship int8" in halfstep("inspect best.onnx").words


def test_the_demo(halfstep):
    Path("examples").symlink_to(EXAMPLE.parent)
    (demo,) = re.findall(r"/halfstep (.+)", (EXAMPLE.parents[1] / "Makefile").read_text())
    result = halfstep(f"{demo} --json - --quiet").json
    assert "<svg" in Path("lenet.report.html").read_text()
    candidates = {candidate["name"]: candidate for candidate in result["candidates"]}
    assert result["chosen"] in candidates
    assert result["samples"] + result["calibration_samples"] == len(np.load(EXAMPLE / "digits.npz")["labels"])
    assert candidates["fp32"]["metrics"]["top1"] > 95
    assert candidates["int8"]["eval"]["budget"] == "met"
    assert candidates["int8"]["bench"].keys() >= {"speedup", "interval", "verdict"}


def test_mnist_8_scores_the_same_in_int8(halfstep, shared):
    folder = shared / "data" / "mnist"
    model, digits = folder / "mnist-8.onnx", folder / "t10k-images-idx3-ubyte.gz"
    training = np.load(EXAMPLE / "digits.npz")
    pixels = next(training[name] for name in training if name != "labels")[:500].astype(np.float32)
    np.save("training.npy", pixels / pixels.max())
    halfstep("build -o int8.onnx --precision int8 --calib training.npy", model)
    labels = folder / "t10k-labels-idx1-ubyte.gz"
    result = halfstep("eval --json - --threads 1", model, "int8.onnx", "--data", digits, "--labels", labels).json
    assert result["samples"] == 10_000
    assert result["engines"][0]["metrics"]["top1"] == pytest.approx(98.90)
    assert abs(result["comparisons"][0]["difference"]) <= 0.1
    assert result["comparisons"][0]["verdict"] == "same"


def test_names_stay_text(halfstep):
    onnx.save(classifier(input_name="in:0", first_node="[red]\x1b[2J:smile:"), "[bold]x.onnx")
    outcome = halfstep("inspect [bold]x.onnx --shapes in:0:2x3x8x8")
    assert outcome.words.startswith("[bold]x.onnx ")
    assert "in:0 2x3x8x8" in outcome.words
    assert "[red]\\x1b[2J" in outcome.out
    assert "\x1b" not in outcome.out + halfstep("inspect", "\x1b[2Jgone.onnx").err
