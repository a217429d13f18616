"""What to run next, as a whole command with the user's own paths and options.

A finding that a command can cure gives the step. Otherwise the result does.
"""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from halfstep.data.saved import is_saved
from halfstep.findings import CAUSES, Finding
from halfstep.report.command_line import CommandLine, quoted, unused_path
from halfstep.report.document import Step
from halfstep.report.sentences import amount_text, split_advice
from halfstep.results import (
    BenchResult,
    BuildResult,
    DiffResult,
    EvalResult,
    ExplainResult,
    ExportResult,
    InspectResult,
    OptimizeResult,
    ReproResult,
    Result,
    RunResult,
    TaoResult,
    VerifyResult,
)
from halfstep.runtime.target import Target

_TASKS_WITH_ANSWERS = ("imagenet", "yolo", "yolox", "detr", "dino")
_MOST_BUDGETS = 3
"""A loss of more than this many times the budget is not offered as one to accept."""


def next_step(result: Result, line: CommandLine, findings: Sequence[Finding]) -> Step | None:
    """`findings` are those that the user sees."""
    cures = (cure(each, result, line) for each in findings if not _was_tried(each, result))
    if step := next(filter(None, cures), None):
        return step
    match result:
        case OptimizeResult():
            return _after_optimize(result, line)
        case BuildResult():
            return _after_build(result, line)
        case BenchResult():
            return _after_bench(result, line)
        case EvalResult():
            return _after_eval(result, line)
        case DiffResult():
            return _after_diff(result, line)
        case ReproResult():
            return _after_repro(result, line)
        case ExportResult():
            return Step(_USES.get(result.format, "to start it"), tuple(result.command.splitlines()))
        case ExplainResult() if "report" not in line.options and any(run.median_ms for run in result.runs):
            return _step("to see this as a page", line.again(report=unused_path(line.operands[0], ".html")))
        case TaoResult():
            return _timing(line.again(device=None if result.device == "cpu" else result.device), result.output)
        case InspectResult() | VerifyResult():
            return _timing(line, *line.operands)
        case RunResult():
            return _timing(line, *line.operands, data=line.options["input"])
    return None


_USES = {
    "qdq": "to build it with TensorRT",
    "cache": "to build it with TensorRT",
    "c": "to compile its example",
    "triton": "to serve it with Triton",
    "deepstream": "to prepare it for DeepStream",
}


def cure(finding: Finding, result: Result, line: CommandLine) -> Step | None:
    """The command that follows a finding's advice, if the command line holds all that it takes."""
    options, pasted = line.options, split_advice(finding.advice)[1]
    match finding.code, result:
        case "no-task", _:
            return _step("to judge the outputs by their own metric", line.again(task=pasted.split()[-1]))
        case "data-mismatch", OptimizeResult() if "calib" in options:
            return _step("to calibrate on a part of --data instead", line.again(calib=None))
        case "interrupted", _:
            return _step("to search to the end", line)
        case "time-limit", OptimizeResult() if result.chosen == result.candidates[0].name and not result.unproven:
            return _step("to search without the time limit", line.again(time_limit=None))
        case "unused-options", BuildResult() if result.precision == "fp32" and not options.keys() & {
            "plan",
            "layer_precision",
        }:
            return _step("to build in INT8", line.again(precision="int8")) if "calib" in options else None
        case "untuned-target", InspectResult() | VerifyResult() if line.name != "build":
            output = unused_path(line.operands[0], ".engine.onnx")
            return _step("to time the tactics here", line.then("build", *line.operands, output=output, **_shapes(line)))
        case "layer-departs" | "outputs-depart", _:
            shrink = line.then("repro", *line.operands * 2, device_a="reference", **_shapes(line))
            return _step("to shrink the fault to a small case", shrink.again(seed=options.get("seed")))
        case code, DiffResult() | OptimizeResult() if code in CAUSES and pasted.startswith("--layer-precision"):
            return _widening(finding, shlex.split(pasted)[1::2], result, line)
    return None


def _was_tried(finding: Finding, result: Result) -> bool:
    """The search has already tried the layers that a diagnosis names in a higher precision."""
    return isinstance(result, OptimizeResult) and finding.code in CAUSES


def _widening(
    finding: Finding, layers: list[str], result: DiffResult | OptimizeResult, line: CommandLine
) -> Step | None:
    purpose = (
        f"to keep {'that layer' if len(layers) == 1 else 'those layers'} in {layers[0].rpartition('=')[2].upper()}"
    )
    if isinstance(result, OptimizeResult):
        return _step(purpose, line.again(layer_precision=[*line.options.get("layer_precision", ()), *layers]))
    (model, engine), line = line.operands, line.again(device=_unless_cpu(result.devices[1]))
    output = unused_path(engine, ".engine.onnx")
    if all(each.tensor for each in result.culprits if set(each.nodes) & set(finding.nodes)):
        return _step(purpose, line.then("build", engine, output=output, layer_precision=layers))
    if result.engines[0].precision != "fp32":
        return None
    return _step(purpose, line.then("build", model, plan=engine, output=output, layer_precision=layers))


def _after_optimize(result: OptimizeResult, line: CommandLine) -> Step | None:
    data, task = line.options["data"], line.options.get("task")
    output = result.output or unused_path(line.operands[0], ".engine.onnx")
    if result.unproven:
        purpose = f"to take {result.unproven} on its estimate, if you have no more samples"
        return _step(purpose, line.again(strict=False, output=output))
    if step := _larger_budget(result, line.again(output=output)):
        return step
    if not result.output:
        return _step("to save the engine", line.again(output=output))
    if not Path(output).is_file():
        return None
    if line.options.get("scheme") == "tensorrt" and all(each.code != "not-exportable" for each in result.findings):
        return _step("to export it for TensorRT", line.then("export", output, output=unused_path(output, ".qdq.onnx")))
    if task in ("language", "segmentation"):  # Their outputs for a whole data set can fill a disk.
        return _timing(line, output, data=data)
    outputs = unused_path(output, ".answers.json" if task in _TASKS_WITH_ANSWERS else ".outputs.npz")
    return _step("to run it", line.then("run", output, input=data, output=outputs))


def _larger_budget(result: OptimizeResult, line: CommandLine) -> Step | None:
    """If the baseline stays, and a faster engine only just missed."""
    near_misses = [
        (math.ceil(-10 * each.eval.interval[0]) / 10, each.name, each.eval)
        for each in result.candidates
        if each.eval and each.eval.budget == "missed" and (not each.bench or each.bench.verdict == "faster")
        if not (each.eval.ruined or each.eval.overflows or each.eval.unchecked)
        if result.max_drop < -each.eval.interval[0] <= _MOST_BUDGETS * result.max_drop
    ]
    if result.chosen != result.candidates[0].name or not near_misses:
        return None
    loss, name, accuracy = min(near_misses, key=lambda each: each[0])
    return _step(
        f"if you can accept the loss of {name}, up to {amount_text(loss, accuracy)}", line.again(max_drop=loss)
    )


def _after_build(result: BuildResult, line: CommandLine) -> Step | None:
    (model,), engine, calib = line.operands, result.name, line.options.get("calib")
    if not Path(engine).is_file():
        return None
    if result.precision == "fp32" or line.options.get("raw_input"):
        return _timing(line, engine, data=calib)
    if calib and (line.options.get("no_check") or any(each.code == "ruined-output" for each in result.findings)):
        return _step("to see which layers lose accuracy", line.then("diff", model, engine, data=calib))
    return _timing(line, model, engine, data=calib)


def _after_bench(result: BenchResult, line: CommandLine) -> Step | None:
    unsure = [each.rounds_to_prove if each.budget else each.rounds_to_settle for each in result.comparisons]
    if (rounds := max(filter(None, unsure), default=0)) > result.rounds:
        return _step("to settle it with more rounds", line.again(rounds=rounds))
    last, data = line.operands[-1], line.options.get("data")
    if result.comparisons and result.passed and all(each.verdict == "faster" for each in result.comparisons):
        if data and all(each.code != "different-shapes" for each in result.findings):
            return _step("to compare their accuracy", line.then("eval", *line.operands, data=data))
    elif not result.profile:
        return _step("to see the time of every layer", line.again(profile=True))
    return _step(f"to check the kernels of {result.engines[-1].name}", line.then("verify", last, **_shapes(line)))


def _after_eval(result: EvalResult, line: CommandLine) -> Step | None:
    (baseline, *rivals), data = line.operands, line.options["data"]
    for rival, each in zip(rivals, result.comparisons, strict=True):
        has_failed = (each.budget or each.verdict) in ("missed", "worse")
        if has_failed and not (is_saved(baseline) and is_saved(rival)):
            return _step(f"to find where {each.name} goes wrong", line.then("diff", baseline, rival, data=data))
    if not result.passed:
        is_short = all(each.budget != "missed" for each in result.comparisons)
        return (
            _step("to pass on the estimate, if you have no more samples", line.again(strict=False))
            if is_short
            else None
        )
    return _timing(line, *(each for each in line.operands if not is_saved(each)), data=data)


def _after_diff(result: DiffResult, line: CommandLine) -> Step | None:
    (a, b), data, codes = line.operands, line.options["data"], {each.code for each in result.culprits}
    if "saved" in result.devices:
        return None
    is_float_model = result.engines[0].precision == "fp32"
    if len(set(result.devices)) > 1 or "layer-differs" in codes:
        sides = {key: line.options.get(key) for key in ("device_a", "device_b")}
        return _step("to shrink the difference to a small case", line.then("repro", a, b, data=data, **sides))
    line = line.again(device=_unless_cpu(result.devices[0]))
    if codes and is_float_model:
        search = line.then("optimize", a, data=data, output=unused_path(a, ".engine.onnx"))
        return _step("to have Halfstep calibrate on this data and choose each layer's precision", search)
    return _timing(line, a, b, data=data)


def _after_repro(result: ReproResult, line: CommandLine) -> Step | None:
    if result.output is not None:
        return Step("to run the small case", (f"sh {quoted(str(Path(result.output, 'rerun.sh')))}",))
    if result.found:
        return _step("to shrink it to a small case", line.again(check=None))
    return None


def _timing(line: CommandLine, *engines: str, data: str | None = None) -> Step:
    """A simulator has no speed, so there the step is to see where its layers run."""
    if Target(line.options.get("device", "cpu")).backend.is_simulated:
        name = "verify" if line.name == "inspect" else "inspect"
        purpose = "to check its layers" if name == "verify" else "to see which layers run on the DLA"
        return _step(purpose, line.then(name, engines[-1], **_shapes(line)))
    inputs = _shapes(line) if line.options.get("shapes") and not line.options.get("raw_input") else {"data": data}
    return _step(
        "to time it" if len(engines) == 1 else "to compare their speed", line.then("bench", *engines, **inputs)
    )


def _shapes(line: CommandLine) -> dict[str, object]:
    return {"shapes": None if line.options.get("raw_input") else line.options.get("shapes")}


def _unless_cpu(device: str) -> str | None:
    return None if device == "cpu" else device


def _step(purpose: str, line: CommandLine) -> Step:
    return Step(purpose, (str(line),))
