import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.diagnose.faults import chain, noise, one_huge_channel

HOSTILE = '=<script>alert("x")</script>\'\x1b[31m[bold]'


def test_diff_prints_a_verdict_and_writes_json(halfstep):
    assert halfstep("build model.onnx -o int8.onnx --precision int8 --calib calib.npz").status == 0
    outcome = halfstep("diff model.onnx int8.onnx --data data.npz --samples 4 --json d.json")
    assert (outcome.status, outcome.words.startswith("No layer of int8.onnx stands out")) == (0, True)
    result = json.loads(Path("d.json").read_text())
    assert (result["schema_version"], result["samples"], result["layer_samples"], result["findings"]) == (1, 120, 4, [])
    assert [1 < layer["own"] < 6 for layer in result["layers"] if layer["name"] in ("conv", "head")] == [True, True]


def test_names_stay_text_and_advice_stays_on_one_line(halfstep):
    onnx.save(chain(edit=one_huge_channel, prefix=HOSTILE), "=a\x1b[2J.onnx")
    np.savez("noise.npz", **noise(16))
    halfstep("build --precision int8 --scheme tensorrt --calib noise.npz --no-check -o b.onnx", "=a\x1b[2J.onnx")
    outcome = halfstep("diff --data noise.npz --batch 16", "=a\x1b[2J.onnx", "b.onnx")
    assert "\x1b" not in outcome.out + outcome.err
    (line,) = [line for line in outcome.out.splitlines() if "--layer-precision" in line]
    assert line.endswith("\\x1b[31m[bold]conv4=fp32'") and "<script>" in line
    words = subprocess.check_output(["bash", "-c", f'halfstep() {{ printf "%s\\n" "$@"; }}; {line}'], text=True)
    assert words.splitlines()[-1] == f"{HOSTILE}conv4=fp32"


def test_a_saved_plan_can_be_edited_and_replayed(halfstep):
    halfstep("build model.onnx -o a.onnx --precision int8 --calib calib.npz --save-plan plan.json")
    for name, plan in (("b", "plan.json"), ("c", "a.onnx")):
        assert halfstep(f"build model.onnx -o {name}.onnx --plan {plan}").status == 0
        assert halfstep(f"eval a.onnx {name}.onnx --data data.npz --json -").json["comparisons"][0]["divergence"] == 0
    text = Path("plan.json").read_text()
    Path("plan.json").write_text(text.replace('"head": {"precision": "int8"', '"head": {"precision": "fp32"'))
    layers = halfstep("build model.onnx -o d.onnx --plan plan.json --json -").json["layers"]
    assert {each["name"]: each["precision"] for each in layers}.items() >= {"conv": "int8", "head": "fp32"}.items()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("diff model.onnx --data data.npz", "two engines"),
        ("diff model.onnx other.onnx --data data.npz --samples 0", "--samples must be"),
        ("diff model.onnx other.onnx --data data.npz --device-b tpu", "no device 'tpu'"),
        ("diff model.onnx other.onnx --data data.npz --report other.onnx", "also uses that file"),
        ("diff model.onnx other.onnx --data data.npz --json other.onnx", "also uses that file"),
        ("bench model.onnx --report absent/r.html", "does not exist"),
        ("optimize model.onnx --data data.npz -o same --report same", "also uses that file"),
        ("build model.onnx -o e.onnx --plan absent.json", "Cannot read absent.json"),
        ("build model.onnx -o e.onnx --plan data.npz", "data.npz"),
        ("build model.onnx -o e.onnx --plan other.onnx --precision fp16", "Leave out --precision"),
    ],
)
def test_bad_usage(halfstep, command, words):
    outcome = halfstep(command)
    assert (outcome.status, outcome.out, words in outcome.err) == (2, "", True), outcome.err
