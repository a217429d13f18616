import os
from typing import Unpack

from halfstep.arguments.command import command
from halfstep.arguments.options import ExplainOptions
from halfstep.errors import UsageError
from halfstep.findings import Finding, about, ranked
from halfstep.overwrites import FilePath
from halfstep.results import ExplainResult
from halfstep.tensorrt.logs.comparison import compare_runs, hides_cause
from halfstep.tensorrt.logs.figures import figures_of
from halfstep.tensorrt.logs.findings import layers_unknown, run_findings
from halfstep.tensorrt.logs.reader import read_runs


@command
def explain(*files: FilePath, **options: Unpack[ExplainOptions]) -> ExplainResult:
    """Say what TensorRT's logs and exports show, and judge each run against the first. It needs no GPU."""
    if not files:
        raise UsageError("No file was given. Give a log, an export of trtexec, or a list of times.")
    runs = read_runs([os.fspath(file) for file in files])
    comparisons = []
    findings: list[Finding] = []
    own = {run.name: list(run_findings(run)) for run in runs}
    for rival in runs[1:]:
        comparison, found = compare_runs(runs[0], rival)
        comparisons += [comparison] if comparison.verdict or comparison.accuracy_verdict else []
        findings += found
        own[rival.name] += [layers_unknown()] * hides_cause(rival, comparison)
    for finding in dict.fromkeys(each for found in own.values() for each in found):
        names = ", ".join(name for name in own if finding in own[name])
        findings += about(names, [finding]) if len(runs) > 1 else [finding]
    result = ExplainResult(runs=tuple(map(figures_of, runs)), comparisons=tuple(comparisons), findings=ranked(findings))
    if options["report"] is not None:
        from halfstep.report.html import write_report

        write_report(result, options["report"])
    return result
