"""The rules that the output of every command keeps."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from halfstep import build
from halfstep.cli.app import _program
from halfstep.diagnose.diff.culprits import Blame
from halfstep.diagnose.diff.error_sums import Effect
from halfstep.diagnose.diff.explanation import explain
from halfstep.diagnose.figures import Culprit
from halfstep.findings import Finding
from halfstep.report.command_line import CommandLine
from halfstep.report.terminal import terminal_text
from halfstep.results import RunResult
from tests.commands import classifier, pretend_speeds, samples
from tests.diagnose.faults import chain, noise, one_huge_channel
from tests.models import Net

HERE = "--device reference"
OPTIMIZE = "optimize 'my model.onnx' --data data.npz --calibrator minmax"
INT8 = "build 'my model.onnx' -o int8.onnx --precision int8 --calib calib.npz"
BROKEN = "build chain.onnx -o broken.onnx --precision int8 --scheme tensorrt --calib noise.npz --no-check"
STEPS = {
    "save": (f"{OPTIMIZE} --max-drop 30", "optimize", "-o 'my model.engine.onnx'"),
    "ship": (f"{OPTIMIZE} --max-drop 30 -o e.onnx --batch 8", "run e.onnx --input data.npz", "--batch 8"),
    "tensorrt": (f"{OPTIMIZE} --max-drop 30 -o e.onnx --scheme tensorrt", "export e.onnx", "-o e.qdq.onnx"),
    "unproven": (f"{OPTIMIZE} --max-drop 3 --calib calib.npz -o e.onnx", "optimize", "--no-strict"),
    "mismatch": (f"{OPTIMIZE} --calib bright.npz -o e.onnx", "optimize", "--data data.npz -o e.onnx"),
    "time limit": (f"{OPTIMIZE} --time-limit 1e-9 -o e.onnx", "optimize", "-o e.onnx --calibrator"),
    "build": (f"{INT8} --shapes x:2x3x8x8", "bench 'my model.onnx' int8.onnx", "--shapes x:2x3x8x8"),
    "unchecked": (BROKEN, "diff chain.onnx broken.onnx", "--data noise.npz"),
    "forgotten": ("build model.onnx -o e.onnx --calib calib.npz", "build", "--precision int8"),
    "run": ("run model.onnx --input data.npz -o out.npz --batch 4", "bench model.onnx", "--batch 4"),
    "bench": ("bench model.onnx --rounds 6", "bench", "--profile"),
    "worse": ("eval model.onnx other.onnx --data data.npz --max-drop 1", "diff model.onnx other.onnx", "--data"),
    "few samples": ("eval model.onnx model.onnx --data data.npz --max-drop 1", "eval", "--no-strict"),
    "diff": (f"{BROKEN}; diff chain.onnx broken.onnx --data noise.npz", "build broken.onnx", "conv4=fp32"),
    "no task": ("eval embed.onnx embed.onnx --data calib.npz", "eval", "--task embedding"),
    "inspect": ("inspect model.onnx", "bench model.onnx", ""),
    "verify": ("verify model.onnx --shapes x:2x3x8x8", "bench model.onnx", "--shapes x:2x3x8x8"),
}


def encoder(output):
    net = Net()
    return net.model(net.Gemm(net.Flatten(net.input("x", ["batch", 3, 8, 8])), net.weight(192, 32), outputs=[output]))


@pytest.fixture
def shell(halfstep, monkeypatch):
    """Takes a command as it is typed, without the program's name."""
    pretend_speeds(monkeypatch, fp32=2, int8=1)
    monkeypatch.setattr("halfstep.runtime.target.allowed_cores", lambda: 1)
    monkeypatch.setattr("halfstep.measure.speed.latency.time_engines.__defaults__", (None, 0.01))
    models = {"my model": classifier(), "chain": chain(edit=one_huge_channel), "embed": encoder("embedding")}
    for name, model in models.items():
        onnx.save(model, f"{name}.onnx")
    np.savez("noise.npz", **noise(16))
    np.savez("bright.npz", x=255 * samples(32, seed=1)["x"])
    return lambda line: halfstep(*shlex.split(line))


def findings_in(outcome):
    return re.findall(r"^([a-z]+(?:-[a-z]+)*): ", outcome.out, re.MULTILINE)


@pytest.mark.parametrize(("typed", "start", "part"), STEPS.values(), ids=STEPS)
def test_the_opening_ends_in_a_whole_command_that_runs(shell, typed, start, part):
    *_, outcome = (shell(f"{line} {HERE}") for line in typed.split("; "))
    step = outcome.next_step
    assert step in outcome.out.partition("\n\n")[0] and len(findings_in(outcome)) <= 3
    assert step.startswith(f"halfstep {start}") and part in step
    assert (HERE in step) == (not start.startswith("export"))
    followed = shell(step.removeprefix("halfstep "))
    assert followed.status == 0, followed.err
    assert followed.next_step != step


def test_a_next_step_overwrites_nothing(shell):
    Path("e.outputs.npz").touch()
    assert "-o e-2.outputs.npz" in shell(f"{OPTIMIZE} --max-drop 30 -o e.onnx {HERE}").next_step


def test_options_are_written_as_the_parser_takes_them():
    options = {"plugins": ["a b.py", "c.py"], "allow_gpu_fallback": False, "max_drop": 2.0, "mean": "-1,0,1"}
    words = shlex.split(str(CommandLine("eval", ("-a.onnx", "$b.onnx"), options)))
    assert words[:4] == ["halfstep", "eval", "./-a.onnx", "$b.onnx"]
    assert "|".join(words[4:]) == "--plugin|a b.py|--plugin|c.py|--no-gpu-fallback|--max-drop|2|--mean|-1,0,1"


def test_the_program_is_named_as_the_shell_finds_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", [".venv/bin/halfstep"])
    assert _program() == (".venv/bin/halfstep",)
    monkeypatch.setattr("shutil.which", lambda _: ".venv/bin/halfstep")
    assert _program() == ("halfstep",)


def test_what_was_written_is_told_in_its_own_precision(shell):
    kept = shell(f"{OPTIMIZE} --calib bright.npz -o e.onnx --report r.html {HERE}")
    assert kept.out.splitlines()[1:3] == ["Wrote e.onnx: an engine in FP32.", "Wrote r.html: the report."]
    assert findings_in(kept)[0] == "data-mismatch"
    shell(f"{INT8} --scheme tensorrt {HERE}")
    exported = shell("export int8.onnx -o qdq.onnx")
    assert "from an engine in INT8" in exported.words and exported.next_step.startswith("trtexec --onnx=qdq.onnx")


def test_an_engine_that_passes_keeps_its_faults_for_verbose_and_json(shell):
    line = f"optimize chain.onnx --data noise.npz --scheme tensorrt --calibrator minmax --max-drop 500 {HERE}"
    line += " --layer-precision conv1=fp32 --report r.html"
    brief, verbose, whole = (shell(f"{line} {flag}") for flag in ("", "--verbose", "--json -"))
    assert brief.words.startswith("Ship int8") and findings_in(brief) == [] and "--verbose adds" in brief.out
    assert findings_in(verbose) == [each["code"] for each in whole.json["findings"]] != []


def test_three_findings_are_given_in_full_and_the_rest_by_name():
    findings = tuple(Finding(f"code-{letter}", "It is so.", "`halfstep run` shows it. Mend it.") for letter in "abcde")
    result = RunResult(findings=findings, samples=1, output="o.npz", arrays=(), outputs={})
    brief, verbose = terminal_text(result), terminal_text(result, verbose=True)
    assert (brief.count("Mend it."), verbose.count("Mend it."), "halfstep run" in verbose) == (3, 5, False)
    assert brief.endswith("--verbose adds 2 more findings: code-d, code-e.\n")


def test_a_time_limit_is_not_said_to_have_run_out(shell):
    words = shell(f"{OPTIMIZE} --time-limit 1e-9 --verbose --device cpu").words
    assert "time-limit: To be sure to end within" in words and "ran out" not in words and "Building this" not in words


@pytest.mark.parametrize(("output", "is_shown"), [("features", False), ("logits", True)])
def test_the_argmax_of_features_is_no_class(shell, output, is_shown):
    onnx.save(encoder(output), "e.onnx")
    for command in ("eval", "diff"):
        printed = shell(f"{command} e.onnx e.onnx --data calib.npz --report r.html {HERE}").out
        assert ("Same class" in printed, "Same class" in Path("r.html").read_text()) == (is_shown, is_shown)


@pytest.mark.parametrize("precision", ["int8", None])
def test_a_diagnosis_lists_few_flags_and_no_error_above_the_whole(precision):
    options = {"precision": precision, "calib": noise(4), "no_check": True} if precision else {}
    engine = build(chain(2), device="reference", **options)
    culprits = (Culprit("mixed-ranges", (f"n{each}",), f"t{each}", "int8", 46, 50, "is uneven") for each in range(30))
    findings = explain([Blame(each, each.nodes, 1) for each in culprits], engine, Effect(20, 30))
    assert max(len(each.advice) for each in findings) < 120
    assert {node for each in findings for node in each.nodes} == {f"n{each}" for each in range(30)}
    assert not any("46%" in each.message or "50%" in each.message for each in findings)
